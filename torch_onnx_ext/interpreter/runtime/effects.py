"""State and side effects outside the heap: output, files, clocks, random numbers and locks."""

import _random
import _thread
import contextvars
import inspect
import io
import logging
import os
import random
import sys
import time
import traceback
import warnings
import weakref
from types import CellType
from typing import TYPE_CHECKING

import numpy as np

from ..frames import Owner
from ..heap import read_cell
from ..registry import intrinsic, primitive
from ..values import DECLINED, NULL, Opaque, Uncapturable, Value
from .attributes import run_native
from .natives import make_constant

if TYPE_CHECKING:
    from ..machine import Interpreter

_LOG_METHODS = "debug info warning error exception critical log _log".split()
_CLOCKS = (time.time, time.perf_counter, time.monotonic, time.process_time)


@intrinsic(print, warnings.warn, warnings.warn_explicit, traceback.print_exc, traceback.print_stack)
@intrinsic(
    *(
        getattr(owner, name)
        for owner in (logging.Logger, logging)
        for name in _LOG_METHODS
        if hasattr(owner, name)
    )
)
@intrinsic(io.TextIOWrapper.write, io.TextIOWrapper.flush, time.sleep)
@intrinsic(warnings.simplefilter, warnings.filterwarnings)
def skip_call(vm: Interpreter, /, *_: Value, **options: Value) -> None:
    """For output that no result can depend on."""
    if isinstance(vm.resolve(options.get("file")), io.StringIO):
        raise Uncapturable("print() writes to a buffer that the model can read")
    frame = next((f for f in vm.frame.walk_stack() if f.owner != Owner.PLUGIN), None)
    if frame is not None and not vm.graph.is_unconditional:
        vm.skipped_calls.add((frame.code.code, frame.offset))


@intrinsic(np.save, np.savez, np.savez_compressed, np.savetxt, os.mkdir, os.makedirs)
def skip_write(vm: Interpreter, /, *_: Value, **__: Value) -> None:
    vm.has_skipped_write = True
    skip_call(vm)


class _DiscardedFile:
    """What the model gets when it opens a file for writing."""

    def __enter__(self) -> _DiscardedFile:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def write(self, data: Value) -> Value:
        return _get_unknown_count()

    def flush(self, *_: object) -> None:
        pass

    close = writelines = flush


@primitive
def _get_unknown_count(vm: Interpreter) -> Opaque:
    return Opaque("the result of a skipped write is used", int)


@intrinsic(open)
def _open_file(vm: Interpreter, file: Value, mode: Value = "r", *_: Value, **__: Value) -> Value:
    mode = vm.concretize(mode, "")
    if "r" not in mode and "+" not in mode:
        skip_write(vm)
        return vm.heap.register(_DiscardedFile())
    if "+" in mode:
        raise Uncapturable("a file is opened for both reading and writing")
    return check_file_read(vm)


@intrinsic(np.load, np.loadtxt, np.fromfile, os.stat, os.listdir, os.path.exists, os.path.isfile)
def check_file_read(vm: Interpreter, /, *_: Value, **__: Value) -> Value:
    if vm.has_skipped_write:
        raise Uncapturable("a file is read after the model has written one")
    return DECLINED


for _query in (
    io.text_encoding,
    os.fspath,
    os.getpid,
    _thread.get_ident,
    logging.getLogger,
    sys.getfilesystemencoding,
):
    intrinsic(_query)(
        lambda vm, *args, query=_query: run_native(query, *make_constant(vm, args, ""))
    )


@intrinsic(*_CLOCKS)
def _read_clock(vm: Interpreter) -> Opaque:
    return Opaque("the result depends on the time", float)


@intrinsic(sys._getframe, inspect.currentframe, inspect.stack, traceback.extract_stack)
def _inspect_stack(vm: Interpreter, *_: Value) -> Opaque:
    return Opaque("the result depends on the interpreter's frames")


@intrinsic(warnings.catch_warnings.__enter__, warnings.catch_warnings.__exit__)
@intrinsic(
    _thread.LockType.__exit__,
    _thread.LockType.release,
    _thread.RLock.__exit__,
    _thread.RLock.release,
)
def _ignore_call(vm: Interpreter, *_: Value) -> None:
    pass


@intrinsic(
    _thread.LockType.__enter__,
    _thread.LockType.acquire,
    _thread.RLock.__enter__,
    _thread.RLock.acquire,
)
def _acquire_lock(vm: Interpreter, *_: Value, **__: Value) -> bool:
    return True


@intrinsic(weakref.ref.__call__)
def _dereference(vm: Interpreter, reference: Value) -> Value:
    if vm.frame.owner == Owner.USER and vm.heap.is_born_since(reference(), 0):
        raise Uncapturable("it is not known when the target of a weak reference is freed")
    return reference()


def _get_shadow(vm: Interpreter, owner: Value) -> CellType:
    return vm.shadows.setdefault(id(owner), (CellType(NULL), owner))[0]


def _define_random_method(method: Value) -> None:
    @intrinsic(method)
    def draw_number(vm: Interpreter, generator: Value, *args: Value) -> Value:
        """The shared generator gives other numbers on each call, unless the model seeds it."""
        generator, args = vm.resolve(generator), make_constant(vm, args, "seeds a generator")
        seeded = _get_shadow(vm, generator)
        if method is _random.Random.seed:
            vm.open_for_write(seeded).cell_contents = args[0] is not None
        is_seeded = vm.resolve(read_cell(seeded))
        if is_seeded is False or (is_seeded is NULL and generator is random.random.__self__):  # type: ignore[attr-defined]
            cls = float if method is _random.Random.random else int
            return Opaque("the result depends on a random number that Python draws", cls)
        return run_native(method, vm.open_for_write(generator), *args)


for _method in (_random.Random.random, _random.Random.getrandbits, _random.Random.seed):
    _define_random_method(_method)


@intrinsic(contextvars.ContextVar.get)
def _get_context_value(vm: Interpreter, variable: Value, *default: Value) -> Value:
    value = vm.resolve(read_cell(_get_shadow(vm, variable := vm.resolve(variable))))
    return run_native(variable.get, *default) if value is NULL else value


@intrinsic(contextvars.ContextVar.set)
def _set_context_value(vm: Interpreter, variable: Value, value: Value) -> Value:
    """The token is the previous value, so any number of paths can reset with it."""
    cell = vm.open_for_write(_get_shadow(vm, vm.resolve(variable)))
    token, cell.cell_contents = (read_cell(cell),), value
    return token


@intrinsic(contextvars.ContextVar.reset)
def _reset_context_value(vm: Interpreter, variable: Value, token: Value) -> None:
    _set_context_value(vm, variable, vm.resolve(token)[0])
