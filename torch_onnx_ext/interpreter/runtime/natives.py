"""Calls that are not interpreted. They see no proxy, and have no effect on an undecided path."""

import collections
import enum
import functools
import itertools
import operator
import sys
import weakref
from collections.abc import Iterator, Sequence
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GeneratorType,
    MappingProxyType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import TYPE_CHECKING

import numpy as np

from ..frames import Owner, find_owner
from ..heap import read_object
from ..polyfills import protocols
from ..registry import FALLBACKS, INTRINSICS, primitive
from ..values import DECLINED, Contents, Span, Symbolic, Uncapturable, Value
from .attributes import find_in_type, get_instance_dict, run_native
from .iterators import DICT_VIEWS, SequenceIterator, get_view_owner, make_iterator

if TYPE_CHECKING:
    from ..machine import Interpreter

# Packages whose functions change nothing but their arguments.
_PURE_C = frozenset(
    """builtins math cmath operator _operator itertools _functools functools collections
    _collections re _sre _struct unicodedata _abc _weakref weakref types typing _typing zlib _bisect
    _heapq _json _string binascii _codecs _statistics datetime decimal numpy _opcode""".split()
)
# Packages in Python that run natively, since they use C heavily and hold no model code.
_PURE_PYTHON = frozenset(
    """abc annotationlib enum genericpath importlib inspect json numpy packaging platform posixpath
    re scipy sympy textwrap typing typing_extensions""".split()
)
# Those of them that are interpreted where they hold a proxy.
_INTROSPECTIVE = ("typing", "typing_extensions", "inspect")
_IMPURE_PYTHON = frozenset(
    "asyncio concurrent multiprocessing queue shutil socket subprocess tempfile threading".split()
)
_IMPURE_NAMES = frozenset(
    """input breakpoint save savez savez_compressed savetxt tofile dump load loadtxt
    fromfile memmap open_memmap write_array setflags set_printoptions seterr""".split()
)
_PURE_FUNCTIONS = frozenset(map(id, (collections.namedtuple, sys.intern, sys.getrecursionlimit)))
# These store their arguments, or compare their types, and never look into them.
_STRUCTURAL = frozenset(
    map(
        id,
        (
            *(slice, property, classmethod, staticmethod, MethodType, functools.partial, CellType),
            *(SimpleNamespace, MappingProxyType, weakref.ref, weakref.proxy, object.__init__, id),
            *(BaseException.__init__, BaseException.with_traceback, BaseException.add_note),
            *(type(functools.cache(abs)), operator.itemgetter, __build_class__, issubclass),
            *(property.setter, property.getter, object.__hash__, object.__eq__, object.__ne__),
            *(BuiltinFunctionType.__eq__, BuiltinFunctionType.__ne__),
            *(object.__reduce_ex__, object.__dir__, tuple.__new__),
        ),
    )
)
_ATOMIC = (
    str,
    bytes,
    int,
    float,
    complex,
    type(None),
    type,
    ModuleType,
    range,
    np.generic,
    enum.Enum,
)
_MUTABLE = (list, dict, set, collections.deque, bytearray)
_PROTOCOL = (
    "__eq__ __hash__ __lt__ __repr__ __str__ __format__ __iter__ __getitem__ __float__".split()
)
_MAX_DRAINED_ITEMS = 1 << 20
_MAX_WATCHED_ARRAY_SIZE = 1 << 16
_ARRAY_WRITERS = frozenset("fill put sort partition copyto place putmask at fill_diagonal".split())


class Inspector:
    """Resolves each guarded union that a value reaches, and notes what native code must not see."""

    def __init__(self, vm: Interpreter, is_shallow: bool = False, enters_all: bool = False) -> None:
        self.vm, self._is_shallow, self._enters_all = vm, is_shallow, enters_all
        self.is_symbolic = self.has_callback = False
        self._visited: set[int] = set()

    def visit(self, value: Value) -> Value:
        vm = self.vm
        value = vm.resolve(value)
        cls = type(value)
        if issubclass(cls, _ATOMIC):
            return value
        is_replacement = "reported_type" in vars(cls) and not issubclass(cls, tuple)
        if is_replacement or issubclass(cls, (Symbolic, SequenceIterator, *vm.domain.tensor_types)):
            self.is_symbolic = True
        elif cls is FunctionType or cls is MethodType or cls is functools.partial:
            self.has_callback = True
        elif cls is slice:
            return slice(*map(self.visit, (value.start, value.stop, value.step)))
        elif issubclass(cls, tuple):
            items = [self.visit(item) for item in tuple.__iter__(value)]
            if not all(map(operator.is_, items, tuple.__iter__(value), strict=True)):
                return vm.domain.build_tuple(cls, items)
        elif cls is frozenset:
            self.visit(tuple(value))
        elif id(value) not in self._visited and not self._is_shallow:
            self._visited.add(id(value))
            self._visit_object(value)
        return value

    def _visit_object(self, value: Value) -> None:
        vm, cls = self.vm, type(value)
        if issubclass(cls, np.ndarray):
            vm.open(get_array_owner(value))
        elif cls in DICT_VIEWS or cls is MappingProxyType:
            self.visit(get_view_owner(value))
        elif issubclass(cls, BaseException):
            self.visit(value.args)
        elif issubclass(cls, _MUTABLE):
            self._visit_contents(value)
        elif vm.domain.is_data(value) if self._enters_all else self._has_protocol(cls):
            self._visit_contents(value)
            if (table := get_instance_dict(value)) is not None:
                self._visit_contents(table)

    def _has_protocol(self, cls: type) -> bool:
        """Whether native code can reach the attributes, through a special method in Python."""
        methods = (find_in_type(self.vm, cls, name) for name in _PROTOCOL)
        return cls is SimpleNamespace or any(type(method) is FunctionType for method in methods)

    def _visit_contents(self, container: Value) -> None:
        vm = self.vm
        contents = read_object(vm.open(container))
        vm.note_read(container)
        self.visit(contents.keys)
        if (items := self.visit(contents.items)) is not contents.items:
            vm.heap.write(container, Contents(contents.kind, contents.keys, items))


def get_array_owner(array: Value) -> Value:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _get_package(function: Value) -> str:
    owner = getattr(function, "__objclass__", None) or function
    if getattr(owner, "__module__", None) is None:
        owner = getattr(function, "__self__", None)
        owner = owner if isinstance(owner, type) else type(function if owner is None else owner)
    module = str(owner.__module__)
    return "numpy.random" if module.startswith("numpy.random") else module.partition(".")[0]


def is_library_class(cls: type) -> bool:
    package = _get_package(cls)
    is_native = package in _PURE_PYTHON or package in _IMPURE_PYTHON
    return is_native and package not in _INTROSPECTIVE or issubclass(cls, enum.Enum)


def is_interpreted(function: FunctionType) -> bool:
    """Whether it is the model's own code, or that of a library which holds model code."""
    package = function.__globals__.get("__name__", "?").partition(".")[0]
    is_native = package in _PURE_PYTHON or package in _IMPURE_PYTHON
    return not is_native and find_owner(function.__code__.co_filename) >= Owner.LIBRARY


def call_library_function(
    vm: Interpreter, function: FunctionType, args: Sequence[Value], kwargs: Value
) -> Value:
    """DECLINED for a function to interpret."""
    package = function.__globals__.get("__name__", "?").partition(".")[0]
    if package == vm.domain.package:
        return vm.domain.call_python(function, args, kwargs)
    is_native = (
        package in _PURE_PYTHON or package in _IMPURE_PYTHON or id(function) in _PURE_FUNCTIONS
    )
    if not is_native or find_owner(function.__code__.co_filename) == Owner.USER:
        return DECLINED
    if package in _INTROSPECTIVE:
        inspector = Inspector(vm, is_shallow=True)
        inspector.visit((*args, *kwargs.values()))
        if inspector.is_symbolic:
            return DECLINED
        return run_native(
            function, *map(vm.resolve, args), **{k: vm.resolve(v) for k, v in kwargs.items()}
        )
    return call_native(vm, function, args, kwargs)


def make_constant(vm: Interpreter, value: Value, usage: str) -> Value:
    """A copy with constants in place of proxies, on a path that is specialized if it must be."""
    cls = type(value := vm.resolve(value))
    if vm.is_tensor(value):
        return vm.domain.get_constant(value)
    if cls is slice:
        return slice(*make_constant(vm, (value.start, value.stop, value.step), usage))
    if cls is dict:
        return dict(make_constant(vm, tuple(vm.open(value).items()), usage))
    if issubclass(cls, tuple) or cls is list:
        items = [make_constant(vm, item, usage) for item in expand_spans(vm, vm.open(value))]
        return items if cls is list else vm.domain.build_tuple(cls, items)
    return vm.concretize(value, usage)


def expand_spans(vm: Interpreter, items: Sequence[Value]) -> Iterator[Value]:
    """The items one by one, for a use that must know how many there are."""
    usage = "is the length of a sequence that is used whole"
    lengths = [vm.concretize(item.length, usage) if type(item) is Span else 0 for item in items]
    for item, length in zip(items, lengths):
        if type(item) is not Span:
            yield item
        for index in range(length):
            yield vm.call_purely(item.function, (index, *item.arguments), lambda result: result)


def _is_iterator(vm: Interpreter, value: Value) -> bool:
    return type(find_in_type(vm, type(value), "__next__")) is FunctionType


@primitive
def call_with_constants(
    vm: Interpreter, function: Value, /, *args: Value, **kwargs: Value
) -> Value:
    """For a fallback that does not cover the call."""
    return call_native(vm, function, args, kwargs, uses_fallback=False)


def call_native(
    vm: Interpreter,
    function: Value,
    args: Sequence[Value],
    kwargs: dict[str, Value],
    uses_fallback: bool = True,
) -> Value:
    name = getattr(function, "__name__", type(function).__name__)
    is_exception = isinstance(function, type) and issubclass(function, BaseException)
    is_allocator = name in ("__new__", "__init__") and _get_package(function) in (
        "builtins",
        "collections",
    )
    owner = getattr(function, "__self__", None) or getattr(function, "__objclass__", None)
    is_allocator = (
        is_allocator
        and isinstance(owner, type)
        and issubclass(owner, (*_MUTABLE, BaseException, property))
    )
    # Storing or ignoring an iterator must not advance it.
    is_structural = id(function) in _STRUCTURAL or is_exception or function is object.__new__
    args = [vm.resolve(arg) for arg in args] if not is_exception else args
    if any(_is_iterator(vm, arg) for arg in args) and id(function) not in FALLBACKS:
        if function is tuple.__new__ or not (is_structural or is_allocator):
            return vm.call(protocols.call_with_lists, (function, tuple(args), kwargs))
    if is_structural or is_allocator:
        if function is tuple.__new__ or function is object.__reduce_ex__:
            for store in (*args[-1:], args[0], get_instance_dict(args[0])):
                vm.open(store)
        return _adopt_result(vm, [run_native(function, *args, **kwargs)])
    inspector = Inspector(vm)
    args, kwargs = inspector.visit(tuple(args)), {k: inspector.visit(v) for k, v in kwargs.items()}
    if (
        (inspector.is_symbolic or inspector.has_callback)
        and uses_fallback
        and id(function) in FALLBACKS
    ):
        return vm.call(FALLBACKS[id(function)], args, kwargs)
    package = _get_package(function)
    is_pure = package in _PURE_C or package in _PURE_PYTHON or id(function) in _PURE_FUNCTIONS
    is_pure = (
        is_pure
        and name not in _IMPURE_NAMES
        or type(function) is enum.EnumType
        or vm.domain.is_pure(function)
    )
    if function is eval or function is exec or function is np.ndarray.resize:
        raise Uncapturable(f"{name}() is not modelled")
    if not is_pure and not vm.graph.is_unconditional:
        raise Uncapturable(f"{name}() may have a side effect, and is not called on every path")
    if (
        inspector.has_callback
        and any(map(callable, (*args, *kwargs.values())))
        and package != "abc"
    ):
        raise Uncapturable(f"{name}() is given a function, which would run outside the capture")
    if inspector.is_symbolic:
        if issubclass(type(args[0]), _MUTABLE) and hasattr(function, "__objclass__"):
            raise Uncapturable(f"{name}() is called on a container that depends on the inputs")
        args, kwargs = make_constant(vm, (args, kwargs), f"is passed to {name}()")
        inspector = Inspector(vm)
        inspector.visit((args, kwargs))
        if (
            inspector.is_symbolic
            and not any(map(vm.is_tensor, args))
            and not _holds_only_tensors(vm, args)
        ):
            raise Uncapturable(f"an object that depends on the inputs is passed to {name}()")
    return _call_and_log(
        vm, function, args, kwargs, name in _ARRAY_WRITERS or name.startswith(("__i", "__set"))
    )


def _holds_only_tensors(vm: Interpreter, value: Value) -> bool:
    if type(value) in (tuple, list):
        return all(_holds_only_tensors(vm, item) for item in value)
    return issubclass(type(value), _ATOMIC) or vm.is_tensor(value)


def _call_and_log(
    vm: Interpreter, function: Value, args: Sequence[Value], kwargs: Value, writes: bool
) -> Value:
    """Records the arguments that the call may change."""
    watched = [arg for arg in args[:2] if issubclass(type(arg), _MUTABLE)]
    operands = [x.base if type(x) is np.flatiter else x for x in (*args, *kwargs.values())]
    for array in (operand for operand in operands if issubclass(type(operand), np.ndarray)):
        if writes or array is kwargs.get("out") or array.size <= _MAX_WATCHED_ARRAY_SIZE:
            watched += [owner := get_array_owner(array)] * (not owner.dtype.hasobject)
    before = [(target, read_object(target)) for target in watched if id(target) in vm.heap.frozen]
    for target in watched:
        vm.heap.prepare_write(target)
    result = [run_native(function, *args, **kwargs)]
    for target, contents in before:
        if read_object(target) != contents:
            vm.open_for_write(target)
    return _adopt_result(vm, result)


def _count_references(holder: list[Value]) -> int:
    return sys.getrefcount(holder[0])


_UNSHARED = _count_references([[]])


def _adopt_result(vm: Interpreter, holder: list[Value]) -> Value:
    """Registers a result that nothing else refers to as new. A native iterator is read out."""
    cls = type(holder[0])
    if issubclass(cls, _ATOMIC) or cls is tuple or _count_references(holder) > _UNSHARED:
        return holder[0]
    result = holder[0]
    is_native_iterator = cls is GeneratorType or (
        hasattr(cls, "__next__")
        and cls.__module__ in ("builtins", "itertools", "collections", "re")
    )
    if is_native_iterator:
        items = run_native(tuple, itertools.islice(result, _MAX_DRAINED_ITEMS))
        if len(items) == _MAX_DRAINED_ITEMS:
            raise Uncapturable(f"a native iterator has {_MAX_DRAINED_ITEMS} items or more")
        return make_iterator(vm, items)
    if (table := get_instance_dict(result)) is not None:
        vm.heap.register(table)
    return vm.heap.register(result)


def is_general(function: Value) -> bool:
    """Whether a C function has neither an intrinsic nor a fallback."""
    return id(function) not in INTRINSICS and id(function) not in FALLBACKS
