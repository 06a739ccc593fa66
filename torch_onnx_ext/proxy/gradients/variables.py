"""A tensor's part in autograd: ``requires_grad``, ``grad``, hooks and autograd functions.

Without a tape, no tensor that is computed requires a gradient.
"""

import dataclasses
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ...interpreter.registry import polyfill, primitive
from ...interpreter.runtime.generators import reject
from ...interpreter.values import GuardedUnion, Opaque, Uncapturable, Value
from ..aliasing import AutogradUse
from ..modes import BATCHED, FORWARD_DERIVATIVE, get_modes
from ..tensors import ProxyTensor, TensorValue
from .tape import DETACHED, LEAF, UNKNOWN, VARIABLE, HookHandle, collect_steps

if TYPE_CHECKING:
    from ..domain import TorchDomain

_UNCERTAIN = "it is not known here whether a tensor requires a gradient"


@primitive
def require_tape(vm: Any, use: AutogradUse = AutogradUse.DIFFERENTIATED) -> None:
    """Has the capture start again, unless it is prepared for ``use``."""
    if vm.domain.autograd < use:
        vm.domain.memory.plan.autograd = max(vm.domain.memory.plan.autograd, use)
        raise Uncapturable("the model uses autograd")


@primitive
def has_tape(vm: Any) -> bool:
    return vm.domain.tape is not None


@primitive
def get_edge(vm: Any, tensor: Value) -> Value:
    if vm.domain.tape is None:
        return DETACHED
    first, second = (vm.domain.tape.get_history(vm.domain.memory.read(tensor)) for _ in range(2))
    if first is not second:  # each read makes a new edge
        raise Uncapturable("a view takes part in autograd after its memory was written")
    while type(first) is GuardedUnion:
        first = vm.resolve(first)
    is_required = first is not DETACHED and (first.condition is None or vm.test(first.condition))
    return first if is_required else DETACHED


def _set_history(domain: TorchDomain, tensor: Value, history: Value) -> None:
    """Other tensors that share its memory keep theirs."""
    value = dataclasses.replace(domain.memory.read(tensor), history=history)
    copy = domain.memory.allocate_alias(tensor, value)
    domain.vm.open_for_write(domain.memory.adopt(domain.vm.resolve(tensor))).target = copy


@primitive
def _set_requirement(vm: Any, tensor: Value, flag: Value) -> None:
    if flag := vm.concretize(flag, "sets requires_grad"):
        require_tape(vm, AutogradUse.TRACKED)
    tensor, edge, tape = vm.resolve(tensor), get_edge(vm, tensor), vm.domain.tape
    if edge is not DETACHED and edge.step.kind is LEAF:
        tape.leaves[id(tensor)] = edge, tensor
    if flag != (edge is not DETACHED):
        _set_history(vm.domain, tensor, tape.get_own_leaf(tensor) if flag else DETACHED)


@polyfill(Tensor.requires_grad_)
def set_requires_grad(tensor: Tensor, requires_grad: bool = True) -> Tensor:
    _set_requirement(tensor, requires_grad)
    return tensor


polyfill(Tensor.detach_)(lambda tensor: set_requires_grad(tensor, False))
polyfill(torch.autograd.Variable)(
    lambda data, requires_grad=False, **_: set_requires_grad(data.detach(), requires_grad)
)


@primitive
def create_variable(vm: Any, tensor: Value) -> Value:
    """An alias that requires a gradient, and passes it on to ``tensor``."""
    memory, tape = vm.domain.memory, vm.domain.tape
    value = memory.read(tensor)
    (edge,) = tape.add_step(VARIABLE, [tape.get_history(value)])
    return memory.allocate_alias(tensor, dataclasses.replace(value, history=edge))


@primitive
def needs_history(vm: Any, tensor: Value, variables: Value) -> bool:
    """Whether ``tensor`` depends on more that requires a gradient than on ``variables``."""
    own = {get_edge(vm, variable).step for variable in vm.resolve(variables)}
    steps = collect_steps([get_edge(vm, tensor)]).values()
    return any(step.kind in (LEAF, UNKNOWN, VARIABLE) and step not in own for step in steps)


@primitive
def _get_gradient_holder(vm: Any, tensor: Value) -> Value:
    edge = get_edge(vm, tensor)
    return vm.domain.tape.get_own_leaf(vm.resolve(tensor)) if edge is DETACHED else edge


def read_property(name: str, domain: TorchDomain, tensor: Value) -> Value:
    if name == "grad_fn":
        require_tape(domain.vm)
    if domain.vm.open(domain.state) and torch.is_grad_enabled():
        require_tape(domain.vm, AutogradUse.TRACKED)
    if domain.tape is None and type(tensor) is not ProxyTensor:
        return getattr(tensor, name)
    edge = get_edge(domain.vm, tensor)
    if name == "grad" and edge is DETACHED and domain.tape is not None:
        edge = _get_gradient_holder(domain.vm, tensor)
    if edge is DETACHED:
        return {"requires_grad": False, "is_leaf": True}.get(name)
    if name == "requires_grad":
        return edge.condition is not None or domain.create_unknown_bool(name, _UNCERTAIN)
    if edge.condition is None:
        return Opaque(_UNCERTAIN)
    is_leaf = edge.step.kind is LEAF
    if name == "grad":
        return domain.vm.open(edge).grad
    return is_leaf if name == "is_leaf" else None if is_leaf else edge.step


def store_gradient(tensor: Tensor, gradient: Any) -> None:
    if gradient is not None:
        require_tape(AutogradUse.TRACKED)
    if has_tape():
        _get_gradient_holder(tensor).grad = gradient


@polyfill(Tensor.retain_grad)
def _retain_gradient(tensor: Tensor) -> None:
    if (edge := get_edge(tensor)) is not DETACHED:
        edge.retains_grad = edge.step.kind is not LEAF


@polyfill(Tensor.register_hook)
def _register_hook(tensor: Tensor, hook: Any) -> Any:
    if (edge := get_edge(tensor)) is DETACHED:
        return _UnusedHandle()
    if edge.step.kind is UNKNOWN:
        reject("a hook is registered on a tensor that a loop or vmap has made")
    edge.hooks += (hook,)
    return HookHandle(edge, hook)


class _UnusedHandle:
    def remove(self) -> None:
        """No backward pass reaches the hook."""


class FunctionContext:
    """What the methods of an autograd function get as ``ctx``."""

    materializes_grads = True
    non_differentiable: tuple[Tensor, ...] = ()
    saved_tensors: tuple[Tensor, ...] = ()

    def __init__(self, args: Any) -> None:
        is_recording = has_tape() and torch.is_grad_enabled()
        self.needs_input_grad = tuple(
            [is_recording and isinstance(x, Tensor) and x.requires_grad for x in args]
        )

    def save_for_backward(self, *tensors: Tensor) -> None:
        self.saved_tensors = tensors

    def mark_non_differentiable(self, *tensors: Tensor) -> None:
        self.non_differentiable = tensors

    def set_materialize_grads(self, value: bool) -> None:
        self.materializes_grads = value

    def mark_dirty(self, *_: Tensor) -> None:
        if has_tape():
            reject("an autograd function writes to its input, in a model that takes gradients")

    def save_for_forward(self, *_: Tensor) -> None:
        """Forward derivatives are derived from the backward ones."""


@primitive
def _record_function(vm: Any, cls: type, call: Value, inputs: Value, outputs: Value) -> None:
    memory, (inputs, outputs) = vm.domain.memory, map(vm.resolve, (inputs, outputs))
    values: list[list[TensorValue]] = [list(map(memory.read, group)) for group in (inputs, outputs)]
    for tensor, value in zip(outputs, vm.domain.tape.record(cls, values[0], call, values[1])):
        _set_history(vm.domain, tensor, value.history)


def run_function(cls: Any, args: Any, kwargs: Any, takes_context: bool) -> Any:
    if FORWARD_DERIVATIVE in get_modes():
        reject("a forward derivative is taken through an autograd function")
    if BATCHED in get_modes() and cls.vmap is not torch.autograd.Function.vmap:
        reject("an autograd function has its own rule for vmap")
    context = FunctionContext(args)
    if not has_tape():
        return cls.forward(*[context] * takes_context, *args, **kwargs)
    with torch.no_grad():
        result = cls.forward(*[context] * takes_context, *args, **kwargs)
        if not takes_context:
            cls.setup_context(context, (*args, *kwargs.values()), result)
    inputs = tuple([x for x in args if isinstance(x, Tensor)])
    outputs = tuple(
        [
            y.detach() if any([y is x for x in inputs]) else y
            for y in (result if isinstance(result, tuple) else (result,))
        ]
    )
    call = context, tuple([isinstance(x, Tensor) for x in args]), inputs, outputs
    _record_function(cls, call, inputs, tuple([y for y in outputs if isinstance(y, Tensor)]))
    for tensor in context.non_differentiable:
        tensor.detach_()
    return outputs if isinstance(result, tuple) else outputs[0]
