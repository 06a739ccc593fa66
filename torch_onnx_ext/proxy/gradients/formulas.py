"""Runs PyTorch's derivative formula for one operator, on wrappers that forward to proxies.

The wrappers have symbolic sizes, and each test that C++ makes on one is decided by the interpreter.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from ...control_flow.graph import UNTRANSLATED
from ...interpreter.runtime.scalars import get_number, is_symbolic_scalar, make_scalar
from ...interpreter.values import Raised, Signal, Uncapturable, Value
from ...shapes import expr, real
from ...shapes.graph import next_order
from ...support import torch_adapter
from ..schemas import Operator, get_operator
from ..tensors import TensorValue, iterate_leaves, map_leaves
from .tape import DETACHED, Step, list_edges

if TYPE_CHECKING:
    from ..domain import TorchDomain

_COMPUTED = "branches on a value that it computes"


class _AssumptionFailed(Signal):
    """A check on sizes fails. Unless the replay is exact, the cause may be an assumption."""


class _SizeNode:
    """The node behind a ``torch.SymInt``, ``SymFloat`` or ``SymBool``."""

    def __init__(self, replay: Replay, value: Any, cls: type) -> None:
        self.replay, self.value, self.cls = replay, value, cls

    def __getattr__(self, name: str) -> Any:
        if name.startswith("wrap_"):
            return lambda value: _SizeNode(self.replay, value + 0, type(value))
        if name not in _OPERATIONS:
            raise Uncapturable(f"a derivative formula applies {name} to a size")
        function, cls = _OPERATIONS[name]

        def compute(*others: _SizeNode) -> _SizeNode:
            values = [node.value for node in (self, *others)]
            if self.cls is float and name in ("add", "sub", "mul"):
                return _SizeNode(self.replay, real.apply(name, *values), float)
            return _SizeNode(self.replay, function(*values), cls or self.cls)

        return compute

    def is_int(self) -> bool:
        return self.cls is int

    def is_float(self) -> bool:
        return self.cls is float

    def is_bool(self) -> bool:
        return self.cls is bool

    def is_nested_int(self) -> bool:
        return False

    has_hint = is_nested_int

    def maybe_as_int(self) -> int | None:
        return self.value if type(self.value) is int and self.cls is int else None

    def guard_bool(self, *_: object) -> bool:
        return self.replay.vm.decide(self.replay.check_age(self.value))

    def guard_int(self, *_: object) -> Any:
        return self.replay.vm.concretize_number(
            self.replay.check_age(self.value), "is read by a derivative formula"
        )

    bool_, int_, guard_float = guard_bool, guard_int, guard_int

    def statically_known_true(self, *_: object) -> bool:
        return self.replay.vm.graph.decide(self.value) is True

    def guard_or_false(self, *_: object) -> bool:
        """C++ takes a general path, and states what that needs with ``expect_true``."""
        return self.guard_bool() if self.replay.is_exact else self.statically_known_true()

    def guard_or_true(self, *_: object) -> bool:
        return not self.sym_not().guard_or_false()

    def expect_true(self, *_: object) -> bool:
        if not self.guard_bool():
            raise _AssumptionFailed
        return True

    def str(self) -> Any:
        return repr(self.value)


_OPERATIONS: dict[str, tuple[Any, type | None]] = {
    **{name: (getattr(operator, name), None) for name in "add sub mul floordiv mod".split()},
    **dict.fromkeys(
        ("truediv", "int_truediv", "float_truediv"), (functools.partial(real.apply, "div"), float)
    ),
    "int_floordiv": (operator.floordiv, None),
    "neg": (lambda a: real.apply("mul", a, -1) if real.is_real(a) else -a, None),
    "clone": (lambda a: a, None),
    "sym_float": (real.to_real, float),
    "sym_min": (lambda a, b: expr.extreme("min", a, b), None),
    "sym_max": (lambda a, b: expr.extreme("max", a, b), None),
    "sym_and": (operator.mul, None),
    "sym_or": (expr.either, None),
    "sym_not": (lambda a: 1 - a, None),
    "eq": (lambda a, b: real.compare("same", a, b), bool),
    "ne": (lambda a, b: 1 - real.compare("same", a, b), bool),
    "lt": (lambda a, b: real.compare("less", a, b), bool),
    "ge": (lambda a, b: 1 - real.compare("less", a, b), bool),
    "gt": (lambda a, b: real.compare("less", b, a), bool),
    "le": (lambda a, b: 1 - real.compare("less", b, a), bool),
}


class Replay:
    """With ``is_exact``, every test of a size is a branch."""

    def __init__(self, domain: TorchDomain, is_exact: bool) -> None:
        self.domain, self.vm, self.memory, self.is_exact = (
            domain,
            domain.vm,
            domain.memory,
            is_exact,
        )
        # Results after an operator's first, which autograd may mark as not differentiable.
        self._side_results: list[Any] = []
        self._start = next_order()

    def check_age(self, number: Any) -> Any:
        """A branch runs the formula again, which would replace each symbol that it has made."""
        graph = self.vm.graph
        if not graph.is_older(number := graph.simplify(number), self._start):
            if graph.decide(number) is None:
                nodes = [graph.symbols.source(x).node for x in expr.symbols_of([number])]
                names = sorted(n.attrs["name"] for n in nodes if n and n.op == UNTRANSLATED)
                cause = f"needs {names[0]}, which has no translation" if names else _COMPUTED
                raise Uncapturable(f"a derivative formula {cause}")
        return number

    def _wrap_number(self, number: Any) -> Any:
        if not expr.is_symbolic(number):
            return number
        node: Any = _SizeNode(self, number, float if real.is_real(number) else int)
        return torch.SymFloat(node) if node.is_float() else torch.SymInt(node)

    def _wrap(self, value: Value, cell: list[Value] | None = None) -> Any:
        """Wrappers of one tensor share ``cell``, which holds its proxy."""
        value = self.vm.resolve(value)
        if type(value) in (list, tuple):
            return type(value)(map(self._wrap, value))
        if is_symbolic_scalar(value):
            return self._wrap_number(get_number(self.vm, value))
        if not self.vm.is_tensor(value):
            return value
        shape = [self.vm.graph.simplify(dim) for dim in self.memory.read_shape(value)]
        strides = [expr.product(shape[axis + 1 :]) for axis in range(len(shape))]  # type: ignore[arg-type]
        sizes, strides = ([self._wrap_number(dim) for dim in dims] for dims in (shape, strides))
        wrapper = torch_adapter.create_wrapper(sizes, strides, self.memory.get_proxy(value).dtype)
        wrapper.cell = cell or [value]
        return wrapper

    def _unwrap(self, value: Any) -> Value:
        if isinstance(value, list | tuple):
            return list(map(self._unwrap, value))
        if isinstance(value, torch.SymInt | torch.SymFloat):
            node: Any = value.node
            return make_scalar(node.value, node.cls)
        return getattr(value, "cell", [value])[0] if isinstance(value, torch.Tensor) else value

    def _handle_call(self, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        called = get_operator(overload)
        if called.short_name == "detach":  # autograd saves a tensor, which keeps its history
            return self._wrap(self._unwrap(args[0]), getattr(args[0], "cell", None))
        if called.short_name.startswith("as_strided"):
            raise Uncapturable("a derivative formula depends on strides")
        if called.short_name in ("is_same_size", "_local_scalar_dense", "equal"):
            function = getattr(torch.Tensor, called.short_name, torch.Tensor.item)
            value = self.vm.call(function, self._unwrap(args))
            if is_symbolic_scalar(value):
                self.check_age(get_number(self.vm, value))
            return self.vm.concretize(value, "selects a formula")
        keywords = {name: self._unwrap(value) for name, value in kwargs.items()}
        result = self.domain.operators.call_overload(overload, self._unwrap(args), keywords)
        mask = called.bind(args, kwargs).get("output_mask")
        if mask is not None:  # a result that is not asked for may be missing
            results = list(result) if type(result) is tuple else [result]
            is_full = len(results) == len(mask)
            result = tuple(results.pop(0) if is_full or is_given else None for is_given in mask)
        if torch.Tag.inplace_view in overload.tags:
            torch_adapter.update_metadata(overload, args, kwargs)
        wrapped = args[0] if called.written else self._wrap(result)
        self._side_results += wrapped[1:] if type(wrapped) is tuple else ()
        return wrapped

    def run_decomposed(self, called: Operator, arguments: dict[str, Value]) -> Value:
        """For an operator that C++ implements with others."""
        values = {name: self._wrap(value) for name, value in arguments.items()}
        try:
            with torch_adapter.intercept_dispatch(self._handle_call):
                result = self._unwrap(called.run(values))
        except (RuntimeError, _AssumptionFailed) as error:
            raise Uncapturable(f"{called.name} cannot be decomposed: {error}") from None
        return tuple(result) if type(result) is list else result

    def _wrap_seed(self, gradient: Value, result: TensorValue) -> Any:
        """A gradient has the shape of its result, even where a join has hidden that."""
        value = self.memory.read(gradient)
        if value.shape != result.shape:
            reshape = torch.ops.aten.reshape.default
            value = self.domain.translator.apply(reshape, value, list(result.shape))
        return self._wrap(self.memory.allocate(value))

    def _run_forward(self, called: Operator, values: dict[str, Any], result: TensorValue) -> Any:
        if "scale_factors" not in values:
            return called.run(values)
        # This overload of upsampling would specialize the sizes, in order to compute the result's.
        x, _, *flags, scales = values.values()
        sizes = list(map(self._wrap_number, result.shape[2:]))
        return called.function.overloadpacket.default(x, sizes, *flags, *(scales or ()))

    def pull_back(
        self, step: Step, gradients: Sequence[Value], needs: Sequence[bool]
    ) -> list[Value]:
        """The gradient of each input of ``step`` for which ``needs`` is true.

        It is a new value, or one of ``gradients`` itself.
        """
        called, (arguments, recorded), allocate = step.kind, step.call, self.memory.allocate
        creates_graph = torch.is_grad_enabled()

        def wrap_leaf(leaf: Any) -> Any:
            is_tensor = type(leaf) is TensorValue
            return self._wrap(allocate(leaf)) if is_tensor else self._wrap_number(leaf)

        values = {name: map_leaves(wrap_leaf, value) for name, value in arguments.items()}
        inputs = [x for x in iterate_leaves(values.values()) if isinstance(x, torch.Tensor)]
        variables = [x for x, is_needed in zip(inputs, needs) if is_needed]
        for x, history in zip(inputs, step.inputs):
            x.requires_grad_(any(list_edges([history])))
        seeds = [g if g is None else self._wrap_seed(g, y) for g, y in zip(gradients, recorded)]
        with torch_adapter.enter_replay(self._handle_call):
            values |= {name: map_leaves(torch.clone, values[name]) for name in called.written}
            outputs = torch_adapter.tensors_in(self._run_forward(called, values, recorded[0]))
            for output, value in zip(outputs, recorded):  # what the formula reads as `result`
                output.cell[0] = allocate(value)  # type: ignore[attr-defined]
            for x in self._side_results:
                if x is not None and not x.requires_grad:
                    x.cell[0] = allocate(replace(self.memory.read(x.cell[0]), history=DETACHED))
            pairs = [(y, g) for y, g in zip(outputs, seeds) if g is not None and y.requires_grad]
            if not pairs:
                return [None] * len(needs)
            roots, given = zip(*pairs)
            found = iter(torch_adapter.run_backward(roots, given, variables, creates_graph))
        results = [next(found) if is_needed else None for is_needed in needs]
        passed = {id(seed): given for seed, given in zip(seeds, gradients)} | {id(None): None}
        return [
            passed[id(x)] if id(x) in passed else self.memory.read(self._unwrap(x)) for x in results
        ]


def apply_formula(
    domain: TorchDomain, step: Step, gradients: Sequence[Value], needs: Sequence[bool]
) -> list[Value]:
    vm, name = domain.vm, step.kind.name
    if step.kind.symbolic is not None or step.kind.draws_random_numbers(step.call[0]):
        raise Uncapturable(f"a gradient flows through {name}, which cannot be run again")
    with vm.enter_helper() as raised:
        try:
            try:
                results = Replay(domain, False).pull_back(step, gradients, needs)
            except _AssumptionFailed:
                results = Replay(domain, True).pull_back(step, gradients, needs)
        except _AssumptionFailed:
            raise Raised(RuntimeError(f"{name} rejects these sizes")) from None
        except (RuntimeError, Raised) as error:
            if (own := domain.translator.kernels.find_error(step.kind, step.call[0])) is not None:
                raise Raised(own) from None  # the operator itself rejects this path's sizes
            reason = str(getattr(error, "exception", error)).strip().partition("\n")[0]
            raise Uncapturable(f"the derivative of {name} raises: {reason}") from None
    for cls, state in raised:
        vm.end_path(f"the derivative of {name} raises {cls.__name__}", state.condition)
    return results
