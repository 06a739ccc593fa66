"""The current path: deciding predicates on it, forking it, and making values concrete."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ..control_flow.bdd import FALSE, TRUE, Predicate
from ..control_flow.graph import PredicatedGraph
from ..control_flow.phis import MAX_CASES
from ..control_flow.result import SourceLocation
from ..shapes import expr, real
from ..shapes.expr import Dim
from ..shapes.real import Number
from .domain import TensorDomain
from .frames import Frame
from .heap import Heap, Version
from .values import (
    Fork,
    GuardedUnion,
    Opaque,
    SymbolicBool,
    SymbolicScalar,
    Uncapturable,
    Value,
    make_bool,
)

MAX_ALTERNATIVES = 512


@dataclass(frozen=True, slots=True)
class BranchRecord:
    predicate: Predicate
    condition: Predicate
    location: SourceLocation
    # It tests whether an iterator is exhausted, which is reported as a loop.
    is_iteration: bool
    # The expression that `predicate` is the truth value of, if it is known.
    source: str | None


class PathContext:
    frame: Frame

    def __init__(self, graph: PredicatedGraph, domain: TensorDomain) -> None:
        self.graph, self.conditions, self.domain = graph, graph.conditions, domain
        self.heap = Heap()
        # The indices of loops that have a constant trip count.
        self.rolled_indices: set[object] = set()

    def activate(self, version: Version, condition: Predicate) -> None:
        self.heap.activate(version)
        self.graph.set_condition(condition)

    @contextlib.contextmanager
    def enter_scratch_version(self) -> Iterator[None]:
        """What happens inside changes neither the heap nor the path condition."""
        version, condition = self.heap.current, self.graph.condition
        self.heap.activate(self.heap.fork(version))
        try:
            yield
        finally:
            self.activate(version, condition)

    def is_tensor(self, value: Value) -> bool:
        return issubclass(type(value), self.domain.tensor_types)

    def is_feasible(self, predicate: Predicate) -> bool:
        conditions, graph = self.conditions, self.graph
        if conditions.conjoin(predicate, graph.condition) == FALSE:
            return False
        literals = conditions.get_literals(conditions.restrict(predicate, graph.condition))
        tests = map(conditions.express_literal, sorted(literals))
        return all(graph.facts.decide(test) is not False for test in tests)

    def choose(self, alternatives: Sequence[tuple[Predicate, Value]]) -> Value:
        """The alternative that the current path takes. Forks unless there is only one."""
        feasible = [item for item in alternatives if self.is_feasible(item[0])]
        if len(feasible) <= 1:
            return (feasible or alternatives)[0][1]
        condition = self.graph.condition
        parts = [self.conditions.conjoin(predicate, condition) for predicate, _ in feasible]
        raise Fork(self.conditions.partition(parts))

    def test(self, predicate: Predicate) -> bool:
        if predicate <= TRUE:
            return bool(predicate)
        try:
            return self.choose([(predicate, True), (self.conditions.negate(predicate), False)])
        except Fork:
            frame = self.frame
            operation = getattr(frame.code.instructions[frame.index][1], "__name__", "")
            is_iteration = operation == "advance_iterator" or frame.function.__name__ == "__next__"
            details = frame.locate(), is_iteration, frame.read_test_source()
            self.graph.records.append(BranchRecord(predicate, self.graph.condition, *details))
            raise

    def express_truth(self, test: Dim) -> Value:
        """``test``, which is 0 or 1, as a bool."""
        outcome = self.graph.decide(test)
        if outcome is not None:
            return outcome
        return make_bool(self.conditions.from_expression(self.graph.facts.simplify(test)))

    def decide(self, test: Dim) -> bool:
        truth = self.express_truth(test)
        return truth if type(truth) is bool else self.test(truth.predicate)

    def resolve(self, value: Value) -> Value:
        return self.choose(value.alternatives) if type(value) is GuardedUnion else value

    def open[T](self, target: T) -> T:
        """Makes a mutable object hold the current path's contents."""
        if id(target) in self.heap.variants:
            contents = self.resolve(self.heap.variants[id(target)])
            if type(contents) is Opaque:
                raise Uncapturable(contents.reason)
            self.heap.write(target, contents)
        return target

    def open_for_write[T](self, target: T) -> T:
        if frozen := self.heap.frozen.get(id(target)):
            raise Uncapturable(f"an object is changed after {frozen[1]}")
        self.heap.prepare_write(self.open(target))
        return target

    def concretize(self, value: Value, usage: str, limit: int = MAX_CASES) -> Value:
        """A scalar or a text as a constant. ``usage`` completes "a number that ..."."""
        value = self.resolve(value)
        cls = type(value)
        if cls is SymbolicBool:
            return self.test(value.predicate)
        if cls is SymbolicScalar:
            return value.python_type(self.concretize_number(value.value, usage, limit))
        if cls is Opaque:
            if value.recipe is None:
                raise Uncapturable(value.reason)
            function, *args = value.recipe
            return function(*(self.concretize(a, "is turned into text", limit) for a in args))
        if issubclass(cls, tuple):
            items = [self.concretize(item, usage, limit) for item in value]
            is_same = all(a is b for a, b in zip(items, value))
            return value if is_same else self.domain.build_tuple(cls, items)
        return value

    def reject_rolled_index(self, number: Number) -> None:
        """Ends the attempt to capture a Loop, so that it is unrolled."""
        if not self.rolled_indices.isdisjoint(expr.symbols_of([number])):
            raise Uncapturable("the index of a loop selects a Python object")

    def concretize_number(self, number: Number, usage: str, limit: int = MAX_CASES) -> Number:
        """Forks on a few possible values. Otherwise only the example's value is captured."""
        graph = self.graph
        number = graph.simplify(number)
        if not expr.is_symbolic(number):
            return number
        self.reject_rolled_index(number)
        if len(cases := graph.get_cases(number)) > 1:
            return self.concretize_number(self.choose(cases), usage, limit)
        if isinstance(number, expr.Expr):
            if all(map(expr.is_truth, number.atoms)):
                atom = number.atoms[0]
                case = expr.substitute(number, atom, int(self.decide(expr.lift(atom))))
                return self.concretize_number(case, usage, limit)
            low, high = graph.facts.bounds(number)
            if high - low < limit:
                values = (v for v in range(low, high) if self.decide(expr.eq(number, v)))
                return next(values, high)
        if expr.symbols_of([number]) <= graph.example_sizes.keys():
            example = (float if real.is_real(number) else int)(
                real.evaluate(number, graph.example_sizes)
            )
            if self.decide(real.compare("same", number, example)):
                return example
        raise Uncapturable(f"a number that depends on the inputs {usage}", number)  # type: ignore[arg-type]
