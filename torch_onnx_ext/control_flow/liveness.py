"""Which predicated nodes the outputs and the runtime checks need, and when each must run."""

from collections.abc import Iterable, Sequence
from typing import Any

from ..passes.write import list_dependencies
from ..shapes import expr
from ..shapes.graph import SIZES, Node, Term
from .bdd import TRUE, Predicate
from .graph import CHECK, LOOP, PARAMETER, PredicatedGraph
from .loops import LoopRegion


class Liveness:
    """``returns`` is the path condition under which the model returns ``outputs``."""

    def __init__(self, graph: PredicatedGraph, returns: Predicate, outputs: Sequence[Term]) -> None:
        self.graph, self.conditions = graph, graph.conditions
        self.nodes: set[Node] = set()
        # The simplest condition under which each node can run, within its loop.
        self.run_conditions: dict[Node, Predicate] = {}
        self.inputs: dict[Node, list[Term]] = {}
        self._scopes: dict[Node, tuple[Predicate, Predicate, Predicate, Node | None]] = {}
        checks = [item for item in graph.nodes if item[0].op == CHECK]
        self._failures = self.conditions.disjoin(condition for _, condition in checks)
        self._index_nodes(graph.nodes, returns, None)
        accepted = self.conditions.disjoin([returns, self._failures])
        for node, condition in checks:  # an earlier check has stopped the paths that it covers
            node.attrs["predicate"] = self.conditions.restrict(condition, accepted)
            accepted = self.conditions.subtract(accepted, condition)
        self.outputs = self.expand_sizes(outputs)
        self._mark_live([*(node for node, _ in checks), *(term.node for term in self.outputs)])

    def expand_sizes(self, terms: Iterable[Term | None]) -> list[Term]:
        """Sizes are computed where they are used, from the terms that hold their symbols."""
        found: list[Any] = []
        for term in terms:
            if term is not None and term.tensor is None:
                is_size = term.node is not None and term.node.op == SIZES
                found += term.node.inputs if is_size else [term]  # type: ignore[union-attr]
        return found

    def get_sources(self, predicate: Predicate) -> list[Term]:
        symbols = sorted(self.conditions.get_symbols(predicate), key=repr)
        return list(map(self.graph.symbols.source, symbols))

    def _index_nodes(
        self, nodes: Sequence[tuple[Node, Predicate]], completes: Predicate, loop: Node | None
    ) -> None:
        accepted = self.conditions.disjoin([completes, self._failures])
        for node, condition in nodes:
            self._scopes[node] = condition, completes, accepted, loop
            if node.op == LOOP:
                region: LoopRegion = node.attrs["region"]
                is_counted = region.trip_count is not None
                inner = region.repeats if is_counted else region.completes
                self._index_nodes(region.nodes, inner, node)

    def _simplify_condition(self, node: Node) -> Predicate:
        """A node may run where a runtime check fails, but must run where one needs it."""
        conditions = self.conditions
        condition, completes, accepted, loop = self._scopes[node]
        if node.op in (CHECK, PARAMETER) and (loop is not None or node.op == CHECK):
            return (
                TRUE if "loop" not in node.attrs else self._simplify_condition(node.attrs["loop"])
            )
        if loop is not None and loop.attrs["region"].trip_count is not None:
            accepted = completes
        simple = conditions.restrict(condition, completes)
        if conditions.implies(conditions.conjoin(condition, accepted), simple):
            return simple
        return conditions.restrict(condition, accepted)

    def _mark_live(self, pending: list[Node | None]) -> None:
        while pending:
            node = pending.pop()
            if node is None or node in self.nodes:
                continue
            self.nodes.add(node)
            condition = self.run_conditions[node] = self._simplify_condition(node)
            inputs = list_dependencies(node, self.graph.symbols) + self.get_sources(condition)
            if "predicate" in node.attrs:
                inputs += self.get_sources(node.attrs["predicate"])
            self.inputs[node] = self.expand_sizes(inputs)
            pending += [self._scopes[node][3], node.attrs.get("loop")]
            indirect = self.expand_sizes(self._list_loop_inputs(node))
            pending += [term.node for term in self.inputs[node] + indirect]

    def _list_loop_inputs(self, node: Node) -> list[Term | None]:
        if node.op == LOOP:
            region: LoopRegion = node.attrs["region"]
            if region.tests:
                return [*region.tests]
            if region.trip_count is None:
                return [*self.get_sources(self.conditions.restrict(region.repeats, region.entry))]
            return list(map(self.graph.symbols.source, expr.symbols_of([region.trip_count])))
        if node.op != PARAMETER:
            return []
        if value := node.attrs.get("carried"):
            return [value.initial, value.following]
        return [value.parameter if (value := node.attrs.get("final")) else node.attrs.get("scan")]
