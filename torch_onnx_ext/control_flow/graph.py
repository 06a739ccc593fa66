"""A flat list of nodes, each of which runs under a path condition."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from ..passes.builder import Builder
from ..shapes import expr, real
from ..shapes.expr import Atom, Dim, Expr
from ..shapes.facts import Facts
from ..shapes.graph import SIZES, DType, Node, Term, next_order
from ..shapes.real import Number
from .axes import EqualAxes
from .bdd import TRUE, Predicate
from .conditions import PathConditions
from .result import SourceLocation

# Operators that structuring replaces.
PHI, PREDICATE, PARAMETER, LOOP, CHECK, UNTRANSLATED = (
    f"::{name}" for name in ("Phi", "Predicate", "Parameter", "Loop", "Check", "Untranslated")
)
_MAX_INLINED_VARIABLES = 2


@dataclass(frozen=True, slots=True)
class Failure:
    """Why a path ends in a runtime check. ``is_announced`` is false for an integer overflow."""

    reason: str
    location: SourceLocation
    is_announced: bool = True
    # It only enforces what the user has declared.
    is_declared: bool = False
    # The scalar that the path would need as a constant.
    specialized: Dim | None = None


@dataclass(frozen=True, slots=True)
class Checkpoint:
    lengths: tuple[int, ...]
    fact_count: int
    reachable: Predicate
    loop_depth: int
    order: int


class _NodeCache:
    """The builder's table of equal nodes, restricted to those that the current path has run."""

    def __init__(self, graph: PredicatedGraph) -> None:
        self._graph = graph
        self._entries: dict[Any, list[tuple[Predicate, Sequence[Term]]]] = {}
        self._found: Sequence[Term] = ()
        self.keys: list[Any] = []

    def __contains__(self, key: Any) -> bool:
        graph = self._graph
        for condition, self._found in self._entries.get(key, ()):  # noqa: B020
            if graph.conditions.implies(graph.condition, condition):
                return True
        return False

    def __getitem__(self, key: Any) -> Sequence[Term]:
        return self._found

    def __setitem__(self, key: Any, outputs: Sequence[Term]) -> None:
        self._entries.setdefault(key, []).append((self._graph.condition, outputs))
        self.keys.append(key)

    def truncate(self, length: int) -> None:
        while len(self.keys) > length:
            self._entries[self.keys.pop()].pop()


class PredicatedGraph(Builder):
    """A builder whose nodes and facts belong to the current path ``condition``."""

    def __init__(self, opset: int, rewrite: bool = True) -> None:
        super().__init__(opset, rewrite)
        self.conditions = PathConditions(self._require)
        self.condition: Predicate = TRUE
        # Everything but the paths that have ended, outside loops.
        self.reachable: Predicate = TRUE
        self._facts: Facts | None = None
        self.nodes: list[tuple[Node, Predicate]] = []
        self.loop_depth = 0
        # Changes whenever terms go out of scope, for those who cache them.
        self.epoch = 0
        self.equal_axes = EqualAxes()
        # Each input axis, with its size in the example.
        self.example_sizes: dict[Atom, int] = {}
        # The alternatives of each symbol that a scalar phi defines.
        self.cases: dict[Atom, list[tuple[Predicate, Number]]] = {}
        # What the current operator requires, where that is collected and not assumed.
        self.preconditions: list[Dim] | None = None
        self.is_contradicted = False
        # Entries for the report, which a rollback discards with the nodes.
        self.records: list[Any] = []
        self._cache = _NodeCache(self)
        self._scopes = [self._cache]  # type: ignore[list-item]

    def set_condition(self, condition: Predicate) -> None:
        self.condition, self._facts = condition, None

    @property
    def facts(self) -> Facts:
        """Derived on demand, since many paths only raise or rejoin."""
        if self._facts is None:
            self._facts = self.conditions.get_facts(self.condition)
        return self._facts

    @facts.setter
    def facts(self, facts: Facts) -> None:
        self._facts = facts

    @contextlib.contextmanager
    def enter_condition(self, condition: Predicate) -> Iterator[None]:
        previous = self.condition
        self.set_condition(condition)
        try:
            yield
        finally:
            self.set_condition(previous)

    @property
    def is_unconditional(self) -> bool:
        """Whether every accepted input comes here exactly once."""
        return not self.loop_depth and self.conditions.implies(self.reachable, self.condition)

    def assume(self, fact: Dim, condition: Predicate | None = None) -> None:
        self.conditions.log.append((self.condition if condition is None else condition, fact))
        self._facts = self.conditions.get_facts(self.condition)  # which updates them in place

    def decide(self, test: Dim) -> bool | None:
        """Relies on axes that share a name being equal, if that decides ``test``."""
        outcome = self.facts.decide(test)
        if outcome is None and (equalities := self.equal_axes.rely_on(self.facts, test)):
            for equality in equalities:
                self.assume(equality, TRUE)
            return self.facts.decide(test)
        return outcome

    def _require(self, precondition: Dim) -> None:
        # An equality that the operator itself requires needs no check of ours.
        is_equality = getattr(getattr(precondition, "atom", None), "op", "") == "eq"
        outcome = self.facts.decide(precondition) if is_equality else self.decide(precondition)
        self.is_contradicted |= outcome is False
        if outcome is None and self.preconditions is not None:
            self.preconditions.append(precondition)
        elif outcome is None:
            self.assume(precondition)

    def attach(self, node: Node, outputs: Sequence[Term]) -> Sequence[Term]:
        self.nodes.append((node, self.condition))
        return super().attach(node, outputs)

    def add_node(self, op: str, inputs: Sequence[Term], output: Term, **attributes: Any) -> Term:
        """A node that is neither inferred nor rewritten."""
        return self.attach(Node(op, tuple(inputs), attributes, self.origin), [output])[0]

    def create_term(self, dtype: DType, shape: Sequence[Dim | None], stem: str = "size") -> Term:
        """With a new symbol for each dimension that is None."""
        return Term(dtype, tuple(self.symbols.fresh(stem) if d is None else d for d in shape))

    def end_path(self, condition: Predicate, failure: Failure | None = None) -> None:
        """Without a ``failure``, PyTorch rejects the inputs that meet ``condition``."""
        if failure is not None:
            self.nodes.append((Node(CHECK, (), {"failure": failure}, self.origin), condition))
        if not self.loop_depth:
            self.reachable = self.conditions.subtract(self.reachable, condition)

    def express_predicate(self, predicate: Predicate) -> Dim:
        """0 or 1, as an expression."""
        predicate = self.conditions.restrict(predicate, self.condition)
        if len(self.conditions.get_support(predicate)) <= _MAX_INLINED_VARIABLES:
            return self.conditions.to_expression(predicate)
        value: Any = self.item(self.add_predicate(predicate))
        self.cases[value.atom] = [(predicate, 1), (self.conditions.negate(predicate), 0)]
        return value

    def add_predicate(self, predicate: Predicate) -> Term:
        return self.add_node(PREDICATE, (), Term(DType.BOOL, ()), predicate=predicate)

    def add_number(self, value: Number) -> Term:
        return self.sizes(value, DType.DOUBLE if real.is_real(value) else DType.INT64)

    def get_cases(self, value: Number) -> list[tuple[Predicate, Number]]:
        """The alternatives of ``value`` that the current path allows."""
        cases = self.cases.get(value.atom if isinstance(value, Expr) else value)  # type: ignore[arg-type]
        if cases is None:
            return [(TRUE, value)]
        return [case for case in cases if self.conditions.conjoin(case[0], self.condition)]

    def simplify(self, value: Number) -> Number:
        while len(cases := self.get_cases(value)) == 1 and cases[0][1] is not value:
            value = cases[0][1]
        return self.facts.simplify(value) if isinstance(value, Expr) else value

    def is_older(self, value: Term | Number, order: int) -> bool:
        """Whether ``value`` depends only on nodes that were added before ``order``."""
        if not isinstance(value, Term):
            sources = map(self.symbols.source, expr.symbols_of([value]))
            return all(self.is_older(source, order) for source in sources)
        node = value.node
        if node is not None and node.op == SIZES:
            return all(self.is_older(source, order) for source in node.inputs)
        return node is None or node.order < order

    def is_carried(self, symbol: Atom) -> bool:
        """Whether it is the value of a loop-carried scalar."""
        term = self.symbols.source(symbol)
        return term.shape == () and term.node is not None and "carried" in term.node.attrs

    def create_checkpoint(self) -> Checkpoint:
        lengths = len(self.nodes), len(self.records), len(self._cache.keys)
        fact_count = len(self.conditions.log)
        return Checkpoint(lengths, fact_count, self.reachable, self.loop_depth, next_order())

    def roll_back(self, checkpoint: Checkpoint) -> None:
        del self.records[checkpoint.lengths[1] :]
        self.take_nodes(checkpoint)
        self.reachable = checkpoint.reachable
        self.conditions.truncate_log(checkpoint.fact_count)
        self.conditions.log += [(TRUE, equality) for equality in self.equal_axes.get_relied()]

    def take_nodes(self, checkpoint: Checkpoint) -> list[tuple[Node, Predicate]]:
        """Removes the nodes that were added after ``checkpoint``."""
        taken = self.nodes[checkpoint.lengths[0] :]
        del self.nodes[checkpoint.lengths[0] :]
        self._cache.truncate(checkpoint.lengths[2])
        self.loop_depth, self.epoch = checkpoint.loop_depth, self.epoch + 1
        return taken

    def has_failed_since(self, checkpoint: Checkpoint) -> bool:
        return any(node.op == CHECK for node, _ in self.nodes[checkpoint.lengths[0] :])
