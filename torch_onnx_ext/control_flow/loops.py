"""A loop in the predicated graph: its body, its loop-carried values and its trip count."""

import collections
from dataclasses import dataclass, field
from typing import Any

from ..shapes import expr
from ..shapes.expr import Atom, Dim
from ..shapes.graph import DType, Node, Term, objects
from .bdd import TRUE, Predicate
from .graph import CHECK, LOOP, PARAMETER, Checkpoint, PredicatedGraph


@dataclass(eq=False, slots=True)
class CarriedValue:
    """``initial`` and ``following`` are None where there is no value, and it is not read."""

    parameter: Term
    is_partial: bool
    initial: Term | None = None
    following: Term | None = None
    final: Term | None = None


@dataclass(eq=False)
class LoopRegion:
    """A do-while loop. After it, each term of the body has its value in the last iteration.

    With a ``trip_count``, only whole iterations run, and only the final values are visible.
    """

    graph: PredicatedGraph
    checkpoint: Checkpoint
    entry: Predicate
    carried: list[CarriedValue] = field(default_factory=list)
    nodes: list[tuple[Node, Predicate]] = field(default_factory=list)
    repeats: Predicate = TRUE
    # The paths of the body that repeat or leave the loop normally.
    completes: Predicate = TRUE
    trip_count: Dim | None = None
    # Where the exit test is moved to the end of the body: its first and its following value.
    tests: list[Term] = field(default_factory=list)
    # Each value that is stacked over the iterations, with the result.
    scans: list[tuple[Term, Term]] = field(default_factory=list)

    def __post_init__(self) -> None:
        graph = self.graph
        graph.loop_depth += 1
        self.iteration = graph.symbols.fresh("step")
        self.index = graph.add_node(PARAMETER, (), Term(DType.INT64, ()))
        self.index.data = objects([self.iteration], ())
        graph.symbols.value_of[self.iteration.atoms[0]] = self.index

    def add_parameter(self, term: Term, is_partial: bool) -> CarriedValue:
        value = CarriedValue(term, is_partial)
        self.graph.add_node(PARAMETER, (), term, carried=value)
        self.carried.append(value)
        return value

    def find_trip_count(self) -> Dim | None:
        """The number of whole iterations, if the loop repeats while the index is below bounds."""
        graph, conditions = self.graph, self.graph.conditions
        test = conditions.restrict(self.repeats, self.completes)
        literals = conditions.get_literals(test)
        if len(literals) < len(conditions.get_support(test)) or not literals:
            return None
        if graph.has_failed_since(self.checkpoint):
            return None
        counts = []
        for variable, holds in sorted(literals):
            atom = conditions.atoms[variable]
            if atom.op != "ge":
                return None
            margin = atom.args[0] if holds else -1 - atom.args[0]
            step = -margin.terms.get(self.iteration.atoms, 0)
            start = margin + step * self.iteration
            if step <= 0 or not graph.is_older(start, self.checkpoint.order):
                return None
            counts.append(start // step + 1)
        facts = conditions.get_facts(self.entry)
        return facts.maximum(facts.minimum(*counts), 0)

    def move_exit_test(self) -> None:
        """If loop-carried scalars and shapes alone decide whether an iteration repeats, the one
        before can test that. The body then needs no If, and counts its iterations."""
        graph = self.graph
        parameters = {value.parameter for value in self.carried if not value.is_partial}
        test = graph.conditions.restrict(self.repeats, self.completes)
        atoms = [graph.conditions.atoms[v] for v in graph.conditions.get_support(test)]
        if graph.has_failed_since(self.checkpoint) or not atoms:
            return
        for symbol in expr.symbols_of(atoms):
            source = graph.symbols.source(symbol)
            if not (
                source in parameters
                or source is self.index
                or graph.is_older(source, self.checkpoint.order)
            ):
                return
        if all(map(_is_integral, atoms)):
            graph.set_condition(self.repeats)
            self._counter = self.add_parameter(Term(DType.INT64, ()), False)
            self._counter.initial = graph.add_number(0)
            self._counter.following = graph.add_number(self.iteration + 1)
            self.tests = [graph.add_predicate(self.express_test("following", self.iteration + 1))]

    def express_test(self, stage: str, iteration: Dim) -> Predicate:
        """Whether the body repeats, on the "initial", "following" or "final" carried values."""
        graph, conditions = self.graph, self.graph.conditions
        test = conditions.restrict(self.repeats, self.completes)
        values = {value.parameter: getattr(value, stage) for value in self.carried}
        replacements = {self.iteration.atoms[0]: iteration}
        for symbol in conditions.get_symbols(test):
            if (source := graph.symbols.source(symbol)) in values:
                term, (_, axis) = values[source], graph.symbols.axis_of.get(symbol, (None, None))
                replacements[symbol] = graph.item(term) if axis is None else term.shape[axis]  # type: ignore[assignment]

        def replace_atom(atom: Atom) -> Dim:
            if atom.op == "symbol":
                return replacements.get(atom, expr.lift(atom))
            return expr.BUILDERS[atom.op](*(expr.replace_atoms(a, replace_atom) for a in atom.args))

        return conditions.from_expression(
            expr.replace_atoms(conditions.to_expression(test), replace_atom)
        )

    def close(self) -> None:
        """Replaces the body's nodes by one node. Its runtime checks follow that node."""
        graph = self.graph
        nodes = graph.take_nodes(self.checkpoint)
        self.nodes = [item for item in nodes if item[0].op != CHECK]
        self.node = Node(LOOP, (), {"region": self}, graph.origin)
        graph.set_condition(self.entry)
        if self.tests:
            self.tests.insert(0, graph.add_predicate(self.express_test("initial", 0)))
        graph.attach(self.node, [])
        if self.tests:
            count: Any = graph.item(self.add_final_value(self._counter, Term(DType.INT64, ())))
            graph.assume(expr.ge(count, 0))
            self.trip_count = count
        for node, condition in nodes:
            if node.op == CHECK:
                graph.end_path(condition, node.attrs["failure"])

    def add_final_value(self, value: CarriedValue, term: Term) -> Term:
        """Defines ``term`` as what a loop with a trip count leaves in ``value``."""
        graph, count = self.graph, self.trip_count
        if (piece := self._find_appended(value)) is None or value.initial is None:
            value.final = graph.add_node(PARAMETER, (), term, final=value, loop=self.node)
            return term
        # Concatenating in each iteration would take quadratic time.
        stacked = graph.create_term(piece.dtype, [None] * (piece.rank + 1), "scan")
        self.scans.append(
            (piece, graph.add_node(PARAMETER, (), stacked, scan=piece, loop=self.node))
        )
        # Not inferred, which would equate the trip count with the scan output's dimensions.
        shape = (count * piece.shape[0], *piece.shape[1:])
        inputs = stacked, graph.sizes(shape)
        rows = graph.add_node("Reshape", inputs, Term(piece.dtype, shape), allowzero=1)
        return graph.op("Concat", value.initial, rows, axis=0)

    def _find_appended(self, value: CarriedValue) -> Term | None:
        """The rows that each iteration appends to ``value``, if the body does not read them."""
        node = value.following and value.following.made_by("Concat")
        if not node or value.is_partial or node.attrs["axis"] or len(node.inputs) != 2:
            return None
        previous, piece = node.inputs
        uses = collections.Counter(self._list_inputs())
        is_unread = uses[previous] == uses[node.outputs[0]] == 1 and not any(
            self.graph.symbols.source(symbol) is previous
            for symbol in expr.symbols_of(previous.shape)
        )
        is_uniform = all(self.graph.is_older(dim, self.checkpoint.order) for dim in piece.shape)
        return piece if previous is value.parameter and is_unread and is_uniform else None

    def _list_inputs(self) -> list[Term | None]:
        inputs = [value.following for value in self.carried]
        for node, _ in self.nodes:
            inputs += node.inputs
            if node.op == LOOP:
                inner: LoopRegion = node.attrs["region"]
                inputs += [*inner._list_inputs(), *(value.initial for value in inner.carried)]
        return inputs


def _is_integral(atom: Atom) -> bool:
    """Whether no floating-point expression is inside."""
    inner = (other for argument in atom.args for other in getattr(argument, "atoms", ()))
    return atom.op == "symbol" or atom.op in expr.BUILDERS and all(map(_is_integral, inner))
