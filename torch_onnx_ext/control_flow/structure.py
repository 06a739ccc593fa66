"""Groups the live predicated nodes into If and Loop nodes.

A term that is read outside the branch that computes it leaves the If as an output, for which the
other branch gives a placeholder. The path conditions ensure that no placeholder is used.
"""

import functools
from collections import ChainMap
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..shapes import expr
from ..shapes.graph import ALIAS, Body, Check, DType, Node, Origin, Term
from .bdd import FALSE, TRUE, Predicate
from .graph import CHECK, LOOP, PARAMETER, PHI, PREDICATE, PredicatedGraph
from .liveness import Liveness
from .loops import LoopRegion
from .phis import WHERE_TYPES

# Deeper branches are flattened, since protobuf limits nesting.
_MAX_IF_DEPTH = 3


@dataclass
class _Scope:
    """A graph under construction. ``context`` is what its enclosing If nodes have tested."""

    context: Predicate
    # What holds on the paths through it that no runtime check stops.
    holds: Predicate
    depth: int = 0
    defined: ChainMap[Any, Term] = field(default_factory=ChainMap)
    schedule: list[Node | Check] = field(default_factory=list)


class Structurer:
    def __init__(
        self, graph: PredicatedGraph, liveness: Liveness, describe_check: Callable[[Node], str]
    ) -> None:
        self.graph, self.conditions, self.liveness = graph, graph.conditions, liveness
        self._describe_check = describe_check
        self.branch_variables: set[int] = set()
        self._list_uses = functools.cache(self._find_uses)

    def build_body(self, inputs: Sequence[Term], outputs: Sequence[Term], holds: Predicate) -> Body:
        scope = _Scope(TRUE, holds)
        self._schedule_nodes(self._filter_live(self.graph.nodes), scope, set(self.liveness.outputs))
        return self._close_scope(scope, inputs, outputs)

    def _filter_live(self, nodes: Sequence[tuple[Node, Predicate]]) -> list[Node]:
        return [n for n, _ in nodes if n in self.liveness.nodes and n.op != PARAMETER]

    def _close_scope(self, scope: _Scope, inputs: Sequence[Term], outputs: Sequence[Term]) -> Body:
        self._define_missing(scope, self.liveness.expand_sizes(outputs))
        facts = self.conditions.get_facts(scope.holds).assuming()
        checks = [step for step in scope.schedule if isinstance(step, Check)]
        return Body(list(inputs), list(outputs), facts, checks, schedule=scope.schedule)

    def _find_uses(self, node: Node) -> set[Term]:
        uses = set(self.liveness.inputs[node])
        if node.op == LOOP:
            region: LoopRegion = node.attrs["region"]
            uses.update(*map(self._list_uses, self._filter_live(region.nodes)))
            uses.update(self._list_loop_uses(region))
            uses.update(self.liveness.expand_sizes(v.initial for v in self._list_carried(region)))
        return uses

    def _list_definitions(self, node: Node) -> list[Term]:
        if node.op != LOOP:
            return list(node.outputs)
        region: LoopRegion = node.attrs["region"]
        if region.trip_count is not None:
            finals = [value.final for value in region.carried if value.final]
            return [*finals, *(stacked for _, stacked in region.scans)]
        inner = [n for n, _ in region.nodes if n in self.liveness.nodes and "loop" not in n.attrs]
        return [term for other in inner for term in self._list_definitions(other)]

    def _list_carried(self, region: LoopRegion) -> list[Any]:
        return [value for value in region.carried if value.parameter.node in self.liveness.nodes]

    def _list_loop_uses(self, region: LoopRegion) -> list[Term]:
        """What the results of the body and the trip count read."""
        terms = [value.following for value in self._list_carried(region)]
        terms += [piece for piece, stacked in region.scans if stacked.node in self.liveness.nodes]
        if region.tests:
            terms += region.tests
        elif region.trip_count is None:
            terms += self.liveness.get_sources(
                self.conditions.restrict(region.repeats, region.entry)
            )
        else:
            terms.append(self.graph.sizes(region.trip_count))
        return self.liveness.expand_sizes(terms)

    def _schedule_nodes(self, nodes: Sequence[Node], scope: _Scope, needed: set[Term]) -> None:
        last_use = {term: i for i, node in enumerate(nodes) for term in self._list_uses(node)}

        def list_escaping(start: int, end: int) -> list[Term]:
            defined = (term for node in nodes[start:end] for term in self._list_definitions(node))
            return [term for term in defined if term in needed or last_use.get(term, -1) >= end]

        index = 0
        while index < len(nodes):
            node, end = nodes[index], index + 1
            test = self.conditions.restrict(self.liveness.run_conditions[node], scope.context)
            if test == TRUE and node.op == PHI and not self._is_scalar(node.outputs[0]):
                test = self.conditions.restrict(node.attrs["predicate"], scope.context) or TRUE
            if test == TRUE and node.op == LOOP:
                self._schedule_loop(node, scope, list_escaping(index, end))
            elif test == TRUE:
                self._schedule_node(node, scope)
            elif test != FALSE:
                test, branches, end = self._group_branches(nodes, index, test, scope)
                self._schedule_if(node.origin, test, branches, scope, list_escaping(index, end))
            index = end

    def _is_scalar(self, term: Term) -> bool:
        return term.shape == () and term.dtype in WHERE_TYPES

    def _group_branches(
        self, nodes: Sequence[Node], start: int, test: Predicate, scope: _Scope
    ) -> tuple[Predicate, tuple[list[Node], list[Node]], int]:
        """The test of one If, the nodes of its branches, and the index of the node after it."""
        conditions, is_flat = self.conditions, scope.depth >= _MAX_IF_DEPTH
        variable, low, high = conditions.nodes[test]
        if FALSE in (low, high) and not is_flat and self._is_nested(nodes, start, test, scope):
            test = conditions.make_node(variable)
        contexts = conditions.conjoin(scope.context, test), conditions.subtract(scope.context, test)
        branches: tuple[list[Node], list[Node]] = [], []
        end = start
        for node in nodes[start:]:
            runs = [conditions.conjoin(self.liveness.run_conditions[node], c) for c in contexts]
            if all(runs) and not (
                node.op == PHI
                and any(conditions.restrict(node.attrs["predicate"], r) <= TRUE for r in runs)
            ):
                break
            if is_flat and end > start and any(r not in (FALSE, c) for r, c in zip(runs, contexts)):
                break
            for branch, condition in zip(branches, runs):
                branch += [node] * bool(condition)
            end += 1
        return test, branches, end

    def _is_nested(self, nodes: Sequence[Node], start: int, test: Predicate, scope: _Scope) -> bool:
        """Whether a conjunction is better tested one variable at a time.

        It is not if the nodes that follow run under just that conjunction or its negation.
        """
        conditions = self.conditions
        for node in nodes[start:]:
            own = conditions.restrict(self.liveness.run_conditions[node], scope.context)
            if own == TRUE:
                return False
            if own not in (test, conditions.negate(test), FALSE):
                return True
        return False

    def _schedule_if(
        self,
        origin: Origin,
        test: Predicate,
        branches: Sequence[Sequence[Node]],
        scope: _Scope,
        escaping: list[Term],
    ) -> None:
        if not escaping:
            return
        conditions, bodies, totals = self.conditions, [], set(escaping)
        condition = self._compute_predicate(test, scope)
        self.branch_variables |= conditions.get_support(test)
        for nodes, literal in zip(branches, (test, conditions.negate(test))):
            context, holds = (conditions.conjoin(c, literal) for c in (scope.context, scope.holds))
            inner = _Scope(context, holds or context, scope.depth + 1, scope.defined.new_child())
            self._schedule_nodes(nodes, inner, set(escaping))
            results = [inner.defined.get(t) or self._create_placeholder(t) for t in escaping]
            totals &= {term for term, result in zip(escaping, results) if term is result}
            bodies.append(self._close_scope(inner, [], results))
        outputs = [term if term in totals else self._create_untyped(term) for term in escaping]
        attributes = {"then_branch": bodies[0], "else_branch": bodies[1]}
        scope.schedule.append(Node("If", (condition,), attributes, origin, outputs))
        self._define_outputs(scope, outputs, escaping)

    def _schedule_loop(self, node: Node, scope: _Scope, escaping: list[Term]) -> None:
        graph, region = self.graph, node.attrs["region"]
        is_counted, carried = region.trip_count is not None, self._list_carried(region)
        holds = region.repeats if is_counted else region.completes
        inner = _Scope(scope.context, holds, scope.depth, scope.defined.new_child())
        going, typed = Term(DType.BOOL, ()), [value.parameter for value in carried]
        parameters = [
            self._create_untyped(value.parameter) if value.is_partial else value.parameter
            for value in carried
        ]
        self._define_outputs(inner, [region.index, *parameters], [region.index, *typed])
        # What the last iteration computes leaves a do-while loop as further loop-carried values.
        extra = [] if is_counted else escaping
        needed = {*extra, *self._list_loop_uses(region)}
        self._schedule_nodes(self._filter_live(region.nodes), inner, needed)
        scans = [pair for pair in region.scans if pair[1].node in self.liveness.nodes]
        repeats = self.conditions.restrict(region.repeats, region.entry)
        first_test, next_test = region.tests or (graph.constant(True), going)
        results = [
            next_test if is_counted else self._compute_predicate(repeats, inner),
            *(self._find_value(inner, v.following, v.parameter) for v in carried),
            *(self._find_value(inner, term, term) for term in extra),
            *(piece for piece, _ in scans),
        ]
        parameters += map(self._create_untyped, extra)
        body = self._close_scope(inner, [region.index, going, *parameters], results)
        inputs = [
            graph.sizes(region.trip_count) if is_counted and not region.tests else None,
            first_test,
            *(self._find_value(scope, value.initial, value.parameter) for value in carried),
            *map(self._create_placeholder, extra),
        ]
        self._define_missing(scope, self.liveness.expand_sizes(inputs))
        finals = [value.final if value.final in escaping else None for value in carried] + extra
        partial_flags = [value.is_partial for value in carried] + [True] * len(extra)
        outputs = [
            final if final and is_counted and not is_partial else self._create_untyped(term)
            for is_partial, final, term in zip(partial_flags, finals, [*typed, *extra])
        ]
        stacked = [term for _, term in scans]
        loop = Node("Loop", tuple(inputs), {"body": body}, node.origin, outputs + stacked)
        facts = self.conditions.get_facts(region.entry)
        if stacked and not facts.at_least(region.trip_count, 1):
            runs = (
                first_test
                if region.tests
                else graph.sizes([expr.ge(region.trip_count, 1)], DType.BOOL)
            )
            loop = self._skip_when_empty(loop, runs, scope)
        scope.schedule.append(loop)
        self._define_outputs(scope, outputs + stacked, finals + stacked)

    def _skip_when_empty(self, loop: Node, runs: Term, scope: _Scope) -> Node:
        """After no iteration, OpenVINO fails on a scan output or returns that of an earlier run."""
        outputs, initial, constant = list(loop.outputs), list(loop.inputs[2:]), self.graph.constant
        loop.outputs = list(map(self._create_untyped, outputs))
        # It also takes an empty constant for a scalar.
        empty = [Term(x.dtype, (0,) * x.rank) for x in outputs[len(initial) :]]
        fills = [
            Node("Expand", (constant(0, x.dtype), constant([0] * x.rank)), {}, loop.origin, [x])
            for x in empty
        ]
        facts = self.conditions.get_facts(scope.holds).assuming()
        branches = {
            "then_branch": Body([], list(loop.outputs), facts, [], schedule=[loop]),
            "else_branch": Body([], initial + empty, facts, [], schedule=[*fills]),
        }
        return Node("If", (runs,), branches, loop.origin, outputs)

    def _schedule_node(self, node: Node, scope: _Scope) -> None:
        if node.op not in (PHI, PREDICATE, CHECK):
            self._define_missing(scope, self.liveness.inputs[node], node)
            scope.schedule.append(node)
            scope.defined.update(zip(node.outputs, node.outputs))
            return
        test = self.conditions.restrict(node.attrs["predicate"], scope.context)
        if node.op == CHECK:
            fails = self._add_node(scope, "Cast", self._compute_predicate(test, scope), DType.INT64)
            scope.schedule.append(
                Check(fails, self._describe_check(node), node.attrs["failure"].is_declared)
            )
        elif node.op == PREDICATE:
            shape = self.graph.constant(np.zeros(0, np.int64))
            inputs: tuple[Term, ...] = self._compute_predicate(test, scope), shape
            scope.schedule.append(Node("Reshape", inputs, {}, node.origin, node.outputs))
            scope.defined.update(zip(node.outputs, node.outputs))
        elif test <= TRUE:
            chosen = node.inputs[TRUE - test]
            self._define_missing(scope, self.liveness.expand_sizes([chosen]))
            scope.schedule.append(Node(ALIAS, (chosen,), {}, node.origin, node.outputs))
            scope.defined.update(zip(node.outputs, node.outputs))
        else:
            self._define_missing(scope, self.liveness.expand_sizes(node.inputs))
            inputs = self._compute_predicate(test, scope, ()), *node.inputs
            scope.schedule.append(Node("Where", inputs, {}, node.origin, node.outputs))
            scope.defined.update(zip(node.outputs, node.outputs))

    def _compute_predicate(self, predicate: Predicate, scope: _Scope, shape: Any = (1,)) -> Term:
        conditions, key = self.conditions, (predicate, shape)
        if key in scope.defined:
            return scope.defined[key]
        if len(conditions.get_support(predicate)) <= 1:
            value = conditions.to_expression(predicate)
            self._define_missing(scope, map(self.graph.symbols.source, expr.symbols_of([value])))
            return self.graph.sizes([value] if shape else value, DType.BOOL)
        variable, low, high = conditions.nodes[predicate]
        test = conditions.make_node(variable)
        negated = conditions.negate(test)
        if FALSE in (low, high):
            op, operands = "And", (test, high) if high else (negated, low)
        elif TRUE in (low, high):
            op, operands = "Or", (test, low) if high == TRUE else (negated, high)
        else:
            op, operands = "Or", (conditions.conjoin(test, high), conditions.conjoin(negated, low))
        inputs = tuple(self._compute_predicate(operand, scope, shape) for operand in operands)
        scope.defined[key] = output = Term(DType.BOOL, shape)
        scope.schedule.append(Node(op, inputs, {}, Origin(), [output]))
        return output

    def _add_node(self, scope: _Scope, op: str, x: Term, dtype: DType) -> Term:
        output = Term(dtype, x.shape)
        scope.schedule.append(Node(op, (x,), {"to": int(dtype)}, Origin(), [output]))
        return output

    def _define_outputs(self, scope: _Scope, outputs: list[Term], terms: Sequence[Any]) -> None:
        for output, term in zip(outputs, terms, strict=True):
            if term is not None:
                scope.defined[term] = output
                if output is not term:
                    scope.schedule.append(Node(ALIAS, (output,), {}, Origin(), [term]))

    def _define_missing(self, scope: _Scope, terms: Any, user: Node | None = None) -> None:
        """A term that no node in scope computes is read only where its value does not matter."""
        for term in terms:
            if term.node is not None and term.node is not user and term not in scope.defined:
                self._define_outputs(scope, [self._create_placeholder(term)], [term])

    def _find_value(self, scope: _Scope, term: Term | None, like: Term) -> Term:
        return self._create_placeholder(like) if term is None else scope.defined.get(term, term)

    def _create_placeholder(self, like: Term) -> Term:
        """Not empty, since OpenVINO takes an empty constant for a scalar."""
        return self.graph.constant(np.zeros([1] * len(like.shape or ())), like.dtype)

    def _create_untyped(self, like: Term) -> Term:
        """A term that claims nothing about its dimensions, since it may be a placeholder."""
        if like.shape is None:
            return Term(like.dtype)
        return self.graph.create_term(like.dtype, [1 if d == 1 else None for d in like.shape])
