"""The autograd graph of tensor values. It is recorded only for a model that asks for a gradient.

A value's ``history`` is an ``Edge``, ``DETACHED``, or a guarded union of those. A value that no
recorded operator has made gets an unknown edge, through which a gradient is refused.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ...control_flow.bdd import FALSE, TRUE, Predicate
from ...interpreter.decomposition import list_alternatives
from ...interpreter.values import GuardedUnion, Uncapturable, Value
from ...support import torch_adapter
from ..modes import FORWARD_DERIVATIVE, get_modes
from ..schemas import Operator
from ..tensors import TensorValue, iterate_leaves

if TYPE_CHECKING:
    from ...interpreter.machine import Interpreter

DETACHED = "detached"
# The kinds of step besides an operator and an autograd function.
LEAF, IDENTITY, UNKNOWN = "leaf", "identity", "unknown"
# An identity that is also an argument of a function transform.
VARIABLE = "variable"


class Step:
    """What ``grad_fn`` gives. ``call`` has what ``kind`` needs for its backward pass."""

    __slots__ = ("call", "hooks", "inputs", "kind", "outputs", "serial")

    def __init__(self, kind: Any, inputs: tuple[Value, ...], call: Any, serial: int) -> None:
        self.kind, self.inputs, self.call, self.serial = kind, inputs, call, serial
        self.outputs: tuple[Edge, ...] = ()
        self.hooks: tuple[Value, ...] = ()

    def name(self) -> str:
        return f"{getattr(self.kind, '__name__', 'Operator')}Backward"

    def register_hook(self, hook: Value) -> HookHandle:
        self.hooks += (hook,)
        return HookHandle(self, hook)


class Edge:
    """One output of ``step``. ``condition`` is where it requires a gradient, or None."""

    __slots__ = ("grad", "hooks", "condition", "retains_grad", "step")

    def __init__(self, step: Step, condition: Predicate | None) -> None:
        self.step, self.condition = step, condition
        self.grad: Value = None
        self.hooks: tuple[Value, ...] = ()
        self.retains_grad = False


class HookHandle:
    def __init__(self, owner: Step | Edge, hook: Value) -> None:
        self.owner, self.hook = owner, hook

    def remove(self) -> None:
        self.owner.hooks = tuple([hook for hook in self.owner.hooks if hook is not self.hook])


def list_edges(histories: Iterable[Value]) -> Iterator[Edge]:
    for history in histories:
        if type(history) is GuardedUnion:
            yield from list_edges(item for _, item in history.alternatives)
        elif type(history) is Edge:
            yield history


def collect_steps(histories: Iterable[Value]) -> dict[int, Step]:
    """Each step that they depend on, by its serial number."""
    steps: dict[int, Step] = {}
    pending = list(list_edges(histories))
    while pending:
        if (step := pending.pop().step).serial not in steps:
            steps[step.serial] = step
            pending += list_edges(step.inputs)
    return steps


def is_differentiable(value: TensorValue) -> bool:
    return value.dtype.is_floating_point or value.dtype.is_complex


class Tape:
    def __init__(self, vm: Interpreter) -> None:
        self.vm, self._serials = vm, itertools.count()
        # Real tensors are older than every step, whenever they are first used.
        self._adoptions = itertools.count(-1, -1)
        self._recording: bool | None = None
        # The storages that `.data` has given. A write to one changes what older steps have saved.
        self.data_aliases: set[object] = set()
        self.oldest_valid_serial = 0
        self.leaves: dict[int, tuple[Edge, Value]] = {}

    @property
    def is_recording(self) -> bool:
        self.vm.open(self.vm.domain.state)  # type: ignore[attr-defined]
        return torch.is_grad_enabled() if self._recording is None else self._recording

    @contextlib.contextmanager
    def set_recording(self, is_recording: bool) -> Iterator[None]:
        """Overrides the grad mode."""
        outer, self._recording = self._recording, is_recording
        try:
            yield
        finally:
            self._recording = outer

    def invalidate_steps(self) -> None:
        self.oldest_valid_serial = next(self._serials)

    def note_write(self, storage: object, old: TensorValue, new: TensorValue) -> Value:
        """The history that ``storage`` has afterwards."""
        if storage in self.data_aliases:
            self.invalidate_steps()
        history = self.get_history(new if self.is_recording else old)
        for edge in list_edges([old.history]) if history is not old.history else ():
            if self.vm.open(edge).retains_grad is not False:  # the tensor keeps that setting
                self.vm.open_for_write(history).retains_grad = edge.retains_grad
        return history

    def adopt_tensor(self, tensor: torch.Tensor) -> Value:
        """The history of a real tensor. It exists on every path, so it is not registered."""
        if not tensor.requires_grad:
            return DETACHED
        step = Step(LEAF if tensor.is_leaf else UNKNOWN, (), None, next(self._adoptions))
        step.outputs = (edge := Edge(step, TRUE),)
        edge.hooks = torch_adapter.get_tensor_hooks(tensor)
        edge.grad = tensor.grad if tensor.is_leaf else None
        return edge

    def add_step(
        self, kind: Any, inputs: Sequence[Value] = (), call: Any = None, count: int = 1
    ) -> tuple[Edge, ...]:
        register = self.vm.heap.register
        step = register(Step(kind, tuple(inputs), call, next(self._serials)))
        condition = TRUE if kind in (LEAF, VARIABLE) else self._find_condition(inputs or [None])
        step.outputs = tuple(register(Edge(step, condition)) for _ in range(count))
        return step.outputs

    def _find_condition(self, histories: Sequence[Value]) -> Predicate | None:
        conditions, known, is_unknown = self.vm.conditions, FALSE, False
        for history in histories:
            for when, edge in list_alternatives(self.vm, history, TRUE):
                own = FALSE if edge is DETACHED else edge and edge.condition
                is_unknown |= own is None
                known = conditions.disjoin([known, conditions.conjoin(when, own or FALSE)])
        return None if is_unknown and known != TRUE else known

    def get_own_leaf(self, tensor: Value) -> Edge:
        """It holds the tensor's ``grad``, also while that requires no gradient."""
        if id(tensor) not in self.leaves:
            self.leaves[id(tensor)] = self.add_step(LEAF)[0], tensor
        return self.leaves[id(tensor)][0]

    def get_history(self, value: TensorValue) -> Value:
        if value.history is not None:
            return value.history
        is_detached = value.constant is not None or not is_differentiable(value)
        return DETACHED if is_detached else self.add_step(UNKNOWN)[0]

    def record(
        self, kind: Any, inputs: Sequence[TensorValue], call: Any, results: Sequence[TensorValue]
    ) -> list[TensorValue]:
        """``results``, as the outputs of a new step if one of ``inputs`` requires a gradient."""
        histories = list(map(self.get_history, inputs))
        edges: Sequence[Value] = [DETACHED] * len(results)
        if any(list_edges(histories)) and not self.is_recording:
            if get_modes(self.vm)[-1:] == (FORWARD_DERIVATIVE,):
                raise Uncapturable("a forward derivative is taken through no_grad")
        elif any(list_edges(histories)):
            edges = self.add_step(kind, histories, call, len(results))
        return [
            dataclasses.replace(value, history=edge if is_differentiable(value) else DETACHED)
            for value, edge in zip(results, edges)
        ]

    def record_operator(
        self, operator: Operator, arguments: dict[str, Any], results: list[TensorValue]
    ) -> list[TensorValue]:
        inputs = [x for x in iterate_leaves(arguments.values()) if type(x) is TensorValue]
        name, recorded = operator.short_name, list[TensorValue]()
        is_factory = name.startswith("new_") or name.endswith("_like")
        recorded += self.record(operator, inputs * (not is_factory), (arguments, recorded), results)
        return recorded
