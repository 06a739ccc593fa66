"""PyTorch's global state, and the functions that ask about the export."""

import contextlib
from typing import Any

import torch

from ..interpreter.heap import ExternalState
from ..interpreter.registry import intrinsic, polyfill
from ..interpreter.runtime import effects
from ..interpreter.runtime.attributes import run_native
from ..interpreter.runtime.natives import make_constant
from ..interpreter.values import Contents, Opaque, Uncapturable, Value
from ..support import torch_adapter

_DEVICE_TYPES = ("cpu", "cuda")
_QUERY_PREFIXES = (
    "_get",
    "get_",
    "_is_",
    "is_",
    "_has",
    "_are_",
    "_len_",
    "_cuda_get",
    "_cuda_is",
    "_dispatch_has",
)
_PURE_CLASSES = (torch.dtype, torch.device, torch.finfo, torch.iinfo, torch.Size, torch.Generator)


class TorchState(ExternalState):
    is_seeded = False
    modes: tuple[str, ...] = ()

    def read_contents(self) -> Contents:
        autocast = [
            f(kind)
            for kind in _DEVICE_TYPES
            for f in (torch.is_autocast_enabled, torch.get_autocast_dtype)
        ]
        return Contents(
            TorchState,
            (
                self.is_seeded,
                self.modes,
                torch.is_grad_enabled(),
                torch.get_default_dtype(),
                *autocast,
            ),
            (),
        )

    def write_contents(self, contents: Contents) -> None:
        self.is_seeded, self.modes, is_grad_enabled, dtype, *autocast = contents.keys
        torch.set_grad_enabled(is_grad_enabled)
        torch.set_default_dtype(dtype)
        for kind, is_enabled, dtype in zip(_DEVICE_TYPES, autocast[::2], autocast[1::2]):
            torch.set_autocast_enabled(kind, is_enabled)
            torch.set_autocast_dtype(kind, dtype)

    def is_autocast_enabled(self) -> bool:
        return any(map(torch.is_autocast_enabled, _DEVICE_TYPES))


def is_pure(function: Value) -> bool:
    """Whether a C function of PyTorch only answers a question."""
    owner = getattr(function, "__objclass__", function)
    if isinstance(owner, type) and (
        issubclass(owner, _PURE_CLASSES) or torch_adapter.is_enumeration(owner)
    ):
        return owner is function or owner is not torch.Generator
    module, name = (str(getattr(function, key, "")) for key in ("__module__", "__name__"))
    is_query = name.startswith(_QUERY_PREFIXES) or name in (
        "__getattr__",
        "_log_api_usage_once",
        "__eq__",
        "__hash__",
    )
    return module.partition(".")[0] == "torch" and is_query


def _define_accessor(function: Any, writes: bool) -> None:
    @intrinsic(function)
    def access_state(vm: Any, *args: Value) -> Value:
        args = make_constant(vm, args, "sets PyTorch's state")
        (vm.open_for_write if writes else vm.open)(vm.domain.state)
        return run_native(function, *args)


_function: Value
for _function in (
    torch.is_grad_enabled,
    torch.get_default_dtype,
    torch.is_autocast_enabled,
    torch.get_autocast_dtype,
):
    _define_accessor(_function, False)
for _function in (
    *torch_adapter.list_state_setters(),
    torch.set_autocast_enabled,
    torch.set_autocast_dtype,
):
    _define_accessor(_function, True)


@intrinsic(torch.manual_seed, torch.random.manual_seed)
def _set_seed(vm: Any, seed: Value) -> Value:
    seed = make_constant(vm, seed, "seeds a generator")
    vm.open_for_write(vm.domain.state).is_seeded = True
    return torch.manual_seed(seed) if vm.graph.is_unconditional else _forget_seed(vm)


def _forget_seed(vm: Any) -> Value:
    raise Uncapturable("the model sets a seed on some paths only")


@intrinsic(torch.compiler.is_compiling, torch.compiler.is_exporting)
def _is_exporting(vm: Any) -> bool:
    """Libraries answer this by leaving out shortcuts that look at values."""
    vm.domain.was_export_queried = True
    if vm.domain.announces_export:  # verification tests both branches of what that skips
        vm.speculate(False)
    return vm.domain.announces_export


@intrinsic(*torch_adapter.list_override_queries())
def _has_override(vm: Any, *_: Value) -> bool:
    return False


@intrinsic(
    torch.autocast_increment_nesting, torch.autocast_decrement_nesting, torch.clear_autocast_cache
)
@intrinsic(torch.set_autocast_cache_enabled, torch.cuda.empty_cache, torch.cuda.synchronize)
def _ignore_call(vm: Any, *_: Value, **__: Value) -> int:
    return 0


@polyfill(torch.inference_mode.__enter__)
def _enter_inference(context: Any) -> None:
    context.was_grad_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(not context.mode)


@polyfill(torch.inference_mode.__exit__)
def _leave_inference(context: Any, *_: Value) -> None:
    torch.set_grad_enabled(context.was_grad_enabled)


@intrinsic(torch.profiler.record_function)
def _ignore_profiling(vm: Any, *_: Value, **__: Value) -> Value:
    return contextlib.nullcontext()


intrinsic(torch.save)(effects.skip_write)
_RANDOM_STATE = "the result depends on the generator's state"
intrinsic(torch.seed)(lambda vm: Opaque(_RANDOM_STATE))
intrinsic(torch.get_rng_state)(
    lambda vm: vm.domain.create_unknown_tensor("get_rng_state", _RANDOM_STATE, torch.uint8, 1)
)


@intrinsic(torch.load)
def _load_file(vm: Any, *args: Value, **kwargs: Value) -> Value:
    effects.check_file_read(vm)
    if not vm.graph.is_unconditional:
        raise Uncapturable("torch.load() may have a side effect, and is not called on every path")
    args, kwargs = make_constant(vm, (args, kwargs), "is passed to torch.load()")
    return run_native(torch.load, *args, **kwargs)


def _define_check(name: str, error: type[Exception]) -> None:
    @polyfill(torch_adapter.builtin(name))
    def check_condition(cond: Value, message: Value = None, **_: Value) -> None:
        if not cond:
            raise error(message() if callable(message) else message)


for _name, _error in dict(
    check=RuntimeError,
    check_index=IndexError,
    check_value=ValueError,
    check_type=TypeError,
    check_not_implemented=NotImplementedError,
    assert_async=RuntimeError,
).items():
    _define_check(_name, _error)
_define_check("assert", AssertionError)
polyfill(torch_adapter.builtin("check_with"))(
    lambda error, cond, message=None: None if cond else _raise(error)
)
polyfill(torch_adapter.builtin("check_tensor_all"))(
    lambda cond, message=None: None if cond.all() else _raise(RuntimeError)
)


def _raise(error: type[Exception]) -> None:
    raise error


@polyfill(torch.sym_max)
def _find_maximum(a: Value, b: Value) -> Value:
    return max(float(a), float(b)) if isinstance(a, float) or isinstance(b, float) else max(a, b)


@polyfill(torch.sym_min)
def _find_minimum(a: Value, b: Value) -> Value:
    return min(float(a), float(b)) if isinstance(a, float) or isinstance(b, float) else min(a, b)
