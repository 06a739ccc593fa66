"""Interprets ``__torch_function__`` and ``__torch_dispatch__`` of tensor subclasses."""

import functools
from collections.abc import Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import torch

from ...interpreter.registry import intrinsic, polyfill, primitive
from ...interpreter.runtime.scalars import get_number
from ...interpreter.values import DECLINED, Value, get_type
from ...shapes.graph import Term
from ...support import torch_adapter
from ..gradients.formulas import Replay
from ..modes import NO_OVERRIDES, Mode, get_modes
from ..schemas import Operator
from ..tensors import UNKNOWN_LAYOUT, ProxyTensor, TensorValue, iterate_leaves

if TYPE_CHECKING:
    from ..domain import TorchDomain


def create_placeholder(domain: TorchDomain, cls: type, dtype: Any, shape: Sequence[Any]) -> Term:
    reason = "its elements are read outside its own operators"
    term = Term(domain.translator.settings.get_type(dtype), (*shape, *[2] * dtype.is_complex))
    return domain.translator.add_untranslated(cls.__name__, reason, [], [term])[0]


@primitive
def create_wrapper(vm: Any, cls: type, size: Value, dtype: Value, device: Value) -> ProxyTensor:
    """A tensor with no elements of its own. Its attributes hold them."""
    shape = [get_number(vm, vm.resolve(dim)) for dim in vm.resolve(size)]
    dtype, device = vm.resolve(dtype), vm.resolve(device)
    value = TensorValue(create_placeholder(vm.domain, cls, dtype, shape), dtype, device)
    wrapper = vm.domain.memory.allocate(value, [UNKNOWN_LAYOUT])
    wrapper.python_type = cls
    vm.domain.has_overrides |= torch_adapter.overrides_functions(cls)
    return wrapper


@polyfill(torch_adapter.get_tensor_method("_make_wrapper_subclass"))
def _make_wrapper(
    cls: type, size: Any, *_: Any, dtype: Any = None, device: Any = None, **__: Any
) -> Value:
    dtype = dtype or torch.get_default_dtype()
    return create_wrapper(cls, tuple(size), dtype, torch.device(device or "cpu"))


def _list_classes(vm: Any, values: Sequence[Value], overrides: Any) -> tuple[type, ...]:
    """From left to right, but each subclass before its bases."""
    classes: list[type] = []
    for value in values:
        value = vm.open(vm.resolve(value))
        for item in map(vm.resolve, value if type(value) in (list, tuple) else [value]):
            if vm.is_tensor(item) and overrides(cls := get_type(item)) and cls not in classes:
                bases = (index for index, base in enumerate(classes) if issubclass(cls, base))
                classes.insert(next(bases, len(classes)), cls)
    return tuple(classes)


def _call_overrides(method: str, classes: Any, function: Any, args: Any, kwargs: Any) -> Any:
    for cls in classes:
        result = getattr(cls, method)(function, classes, args, dict(kwargs))
        if result is not NotImplemented:
            return result
    raise TypeError(f"no {method} takes this call")


@functools.cache
def _list_overridable_functions() -> frozenset[int]:
    tables = torch.overrides.get_overridable_functions().values()
    return frozenset(id(function) for table in tables for function in table)


class _Probe(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func: Any, *_: Any, **__: Any) -> Any:
        return func


def _find_public_function(function: Any) -> Any:
    """An override sees ``a * b`` as ``Tensor.mul``, and so on."""
    is_special = getattr(function, "__name__", "").startswith("__")
    probe = torch.zeros(()).as_subclass(_Probe)
    return (
        function(probe, probe) if is_special and function.__name__ != "__deepcopy__" else function
    )


def call_function_override(
    domain: TorchDomain, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
) -> Value:
    vm = domain.vm
    is_overridable = (
        id(function) in _list_overridable_functions()
        or torch_adapter.is_operator_binding(function)
        or torch_adapter.is_operator_overload(function)
    )
    if not is_overridable or NO_OVERRIDES in get_modes(vm):
        return DECLINED
    classes = _list_classes(vm, [*args, *kwargs.values()], torch_adapter.overrides_functions)
    if not classes:
        return DECLINED
    call = (
        _find_public_function(function) if len(args) == 2 else function,
        tuple(args),
        tuple(kwargs.items()),
    )
    return vm.call(_call_overrides, ("__torch_function__", classes, *call))


def dispatch_operator(vm: Any, operator: Operator, arguments: dict[str, Value]) -> Value:
    if torch_adapter.is_decomposed_early(operator.function):
        return Replay(vm.domain, False).run_decomposed(operator, arguments)
    values = list(arguments.values())
    classes = _list_classes(vm, list(iterate_leaves(values)), torch_adapter.overrides_operators)
    args = values[: operator.positional_count]
    keywords = list(arguments.items())[operator.positional_count :]
    # Like the dispatcher, this leaves out the trailing arguments that have their defaults.
    for _, default in reversed(list(operator.parameters.values())[: len(args)]):
        if vm.is_tensor(args[-1]) or type(args[-1]) is not type(default) or args[-1] != default:
            break
        args.pop()
    given = tuple((n, value) for n, value in keywords if value is not operator.parameters[n][1])
    return vm.call(_dispatch_below_overrides, (classes, operator.function, tuple(args), given))


def _dispatch_below_overrides(classes: Any, *call: Any) -> Any:
    with Mode(NO_OVERRIDES):
        return _call_overrides("__torch_dispatch__", classes, *call)


def load_view_attribute(domain: TorchDomain, tensor: Value, name: str) -> Value:
    """An override sees a property that gives a tensor, such as ``T``."""
    classes = _list_classes(domain.vm, [tensor], torch_adapter.overrides_functions)
    if not classes or NO_OVERRIDES in get_modes(domain.vm):
        return DECLINED
    call = attrgetter(name), (tensor,), ()
    return domain.vm.call(_call_overrides, ("__torch_function__", classes, *call))


intrinsic(*torch_adapter.list_override_guards())(lambda vm: vm.call(Mode, (NO_OVERRIDES,)))
