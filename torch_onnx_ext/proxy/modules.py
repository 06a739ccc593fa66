"""Calls of modules, autograd functions, script functions and PyTorch's own wrappers."""

import inspect
from collections.abc import Sequence
from types import FunctionType
from typing import TYPE_CHECKING, Any

import torch

from ..interpreter.registry import FORWARDERS, intrinsic
from ..interpreter.runtime.attributes import get_instance_dict, read_entry, run_native
from ..interpreter.values import DECLINED, NULL, Raised, Value
from ..support import torch_adapter
from ..symbolics import lookup
from . import transforms
from .gradients.variables import run_function
from .schemas import Operator
from .script import compile_script

if TYPE_CHECKING:
    from .domain import TorchDomain

_HOOKED_CALL = torch_adapter.get_hooked_call()
_MEMBER_TABLES = ("_parameters", "_buffers", "_modules")


@intrinsic(torch.nn.Module.__getattr__)
def _get_member(vm: Any, module: Value, name: str) -> Value:
    attributes = get_instance_dict(module := vm.resolve(module))
    for key in _MEMBER_TABLES:
        table: Value = vm.resolve(read_entry(vm, attributes, key))
        if type(table) is not dict and table is not NULL:
            return DECLINED
        if table is not NULL and (member := read_entry(vm, table, name)) is not NULL:
            if member is None:
                vm.note_read(table, name)
            return member
    raise Raised(AttributeError(f"{type(module).__name__!r} object has no attribute {name!r}"))


def _call_forward(module: Value, args: Value, kwargs: Value) -> Value:
    return module.forward(*args, **kwargs)


def _call_with_hooks(module: Value, args: Value, kwargs: Value) -> Value:
    return _HOOKED_CALL(module, *args, **kwargs)


def _call_module(vm: Any, args: tuple[Value, ...], kwargs: Value) -> Value:
    module, args = torch_adapter.uncompiled_module(vm.resolve(args[0])), args[1:]
    attributes, frame = get_instance_dict(module), vm.frame
    names = torch_adapter.HOOK_TABLES[: 2 if vm.domain.tape is None else None]
    tables = [read_entry(vm, attributes, name) for name in names]  # type: ignore[arg-type]
    has_hooks = any(
        vm.open(vm.resolve(table))
        for table in (*tables, *torch_adapter.get_global_hooks(names))
        if table is not NULL
    )
    outer, frame.module = frame.module, vm.domain.module_paths.get(id(module), frame.module)
    try:
        return vm.call(_call_with_hooks if has_hooks else _call_forward, (module, args, kwargs))
    finally:
        frame.module = outer


FORWARDERS[id(torch.nn.Module.__call__)] = _call_module
intrinsic(torch.nn.Module.__call__)(lambda vm, /, *args, **kwargs: _call_module(vm, args, kwargs))


def _run_checkpointed(function: Value, *args: Value, **kwargs: Value) -> Value:
    options = (
        "use_reentrant context_fn determinism_check debug preserve_rng_state early_stop".split()
    )
    return function(*args, **{name: value for name, value in kwargs.items() if name not in options})


_REPLACEMENTS = {
    "torch.utils.checkpoint:checkpoint": _run_checkpointed,
    "torch.nn.attention.flex_attention:flex_attention": transforms.run_flex_attention,
    f"{torch_adapter.HIGHER_ORDER}.scan:scan": transforms.run_scan,
    f"{torch_adapter.HIGHER_ORDER}.associative_scan:associative_scan": transforms.accumulate_items,
}


def call_python(
    domain: TorchDomain, function: FunctionType, args: Sequence[Value], kwargs: Any
) -> Value:
    """For functions of PyTorch that may not have been imported when the intrinsics were."""
    vm, name = domain.vm, f"{function.__globals__['__name__']}:{function.__code__.co_qualname}"
    if name.startswith(torch_adapter.MODULE_TRACKER) and name.endswith(".tag"):
        return None
    if name in torch_adapter.NATIVE_LOOKUPS:
        return run_native(function, *map(vm.resolve, args))
    if name.startswith(torch_adapter.COMPILER_MODULES) and "<locals>" in name:
        inner = torch_adapter.unwrap_compiled(function)
        return DECLINED if inner is None else vm.call(inner, args, kwargs)
    return vm.call(_REPLACEMENTS[name], args, kwargs) if name in _REPLACEMENTS else DECLINED


def call_script(domain: TorchDomain, function: Value, args: Sequence[Value], kwargs: Any) -> Value:
    vm, scripts = domain.vm, domain.memory.plan.scripts
    if id(function) not in scripts:
        scripts[id(function)] = compile_script(function), function
    schema = function.schema
    values = [function.owner, *args] if hasattr(function, "owner") else [*args]
    values += [
        kwargs.get(item.name, item.default_value) for item in schema.arguments[len(values) :]
    ]
    return vm.call(scripts[id(function)][0], values)


@intrinsic(inspect.getattr_static(torch.autograd.Function, "apply"))
def _apply_function(vm: Any, cls: Any, /, *args: Value, **kwargs: Value) -> Value:
    """One with a ``symbolic`` is an operator. Others are interpreted."""
    if not hasattr(cls, "symbolic"):
        takes_context = cls.setup_context is torch.autograd.Function.setup_context
        return vm.call(run_function, (cls, args, kwargs, takes_context))
    values = [vm.open(vm.resolve(value)) for value in (*args, *kwargs.values())]
    arguments = {
        str(i): list(v) if isinstance(v, list | tuple) else v for i, v in enumerate(values)
    }
    parameters = dict.fromkeys(arguments, ("Any", None))
    kinds = [tuple if isinstance(value, tuple) else None for value in values]

    def apply_function(*samples: Value) -> Value:
        samples = tuple(x.clone() if isinstance(x, torch.Tensor) else x for x in samples)
        return cls.apply(*(x if kind is None else kind(x) for x, kind in zip(samples, kinds)))

    symbolic = lookup.of_function(cls.symbolic)
    operator = Operator(cls.__name__, apply_function, parameters, len(values), symbolic=symbolic)
    return vm.domain.operators.call_operator(operator, arguments)
