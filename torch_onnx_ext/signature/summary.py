"""Turns the predicated graph into a capture result, or into the error that prevents one."""

from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import numpy as np

from ..control_flow.bdd import FALSE, TRUE, Predicate
from ..control_flow.graph import CHECK, UNTRANSLATED, Failure
from ..control_flow.liveness import Liveness
from ..control_flow.result import CaptureResult, ControlFlowRecord, OperatorCall, RuntimeCheck
from ..control_flow.structure import Structurer
from ..errors import SpecializedAxisError, UntraceableError, UntranslatableError
from ..interpreter.paths import BranchRecord
from ..interpreter.widening import LoopRecord
from ..proxy.domain import TorchDomain
from ..shapes import expr, real, text
from ..shapes.expr import Atom, Dim
from ..shapes.facts import Facts
from ..shapes.graph import Node, Term
from .eager import EagerRunner

_LARGE_SIZE = 1 << 20
_SWEEP_LENGTH = 4096
_MAX_SWEPT_VARIABLES = 8


def reject_example(domain: TorchDomain, runner: EagerRunner) -> NoReturn:
    """For an example on whose path the capture does not reach the model's return."""
    runner.run(runner.example.values)  # the model's own error, if it is one
    graph = domain.vm.graph
    for node, condition in graph.nodes:
        if (
            node.op == CHECK
            and not node.attrs["failure"].is_declared
            and graph.conditions.evaluate(condition, graph.example_sizes) is not False
        ):
            failure = node.attrs["failure"]
            raise UntraceableError(
                RuntimeCheck("", failure.reason, failure.location).describe_as_error()
            )
    lines = ["The model runs in PyTorch, but raises in the capture."]
    for condition, exception, location in domain.vm.uncaught[::-1]:
        if graph.conditions.evaluate(condition, graph.example_sizes) is not False:
            message = next(
                (part for part in getattr(exception, "args", ()) if type(part) is str), ""
            )
            lines += [f"{type(exception).__name__}: {message}", *location.format_lines()]
            break
    raise UntraceableError("\n".join(lines))


class Summary:
    def __init__(self, domain: TorchDomain, runner: EagerRunner, strict: bool) -> None:
        self.domain, self.runner, self.strict = domain, runner, strict
        self.graph, self.conditions = domain.vm.graph, domain.vm.conditions
        self.returns, self.axes = self.graph.condition, runner.example.axes
        self.checks: dict[Node, RuntimeCheck] = {}

    def build(self, inputs: Sequence[Term], outputs: Sequence[Term]) -> CaptureResult:
        graph, conditions, vm = self.graph, self.conditions, self.domain.vm
        if conditions.evaluate(self.returns, graph.example_sizes) is False:
            reject_example(self.domain, self.runner)
        preconditions = self._list_preconditions()
        if not all(real.evaluate(test, graph.example_sizes) for test in preconditions):
            self.runner.run(self.runner.example.values)
        liveness = Liveness(graph, self.returns, outputs)
        self._reject_untranslated(liveness)
        self.checks = {n: self._describe_check(n) for n, _ in graph.nodes if n.op == CHECK}
        weights = [
            term for term, _ in (self.domain.translator.settings.weight_inputs or {}).values()
        ]
        structurer = Structurer(graph, liveness, lambda node: self.checks[node].message)
        body = structurer.build_body([*inputs, *weights], outputs, self.returns)
        branches = [record for record in graph.records if type(record) is BranchRecord]
        tests = [*(record.predicate for record in branches), *vm.speculated_branches]
        variables = sorted(
            {variable for test in tests for variable in conditions.get_support(test)}
        )
        loops = [
            r for r in graph.records if type(r) is LoopRecord and r.region.node in liveness.nodes
        ]
        assumed = [
            r
            for r in branches
            if conditions.restrict(r.predicate, conditions.conjoin(r.condition, self.returns))
            <= TRUE
        ]
        used = {term for terms in (liveness.outputs, *liveness.inputs.values()) for term in terms}
        return CaptureResult(
            body,
            graph.symbols,
            checks=tuple(self.checks.values()),
            branches=self._describe_branches([r for r in branches if r not in assumed], structurer),
            loops=tuple(dict.fromkeys(map(self._describe_loop, loops))),
            assumptions=tuple(dict.fromkeys(self._describe_assumptions(assumed))),
            ranges=self._find_ranges(preconditions),
            branch_conditions=self._over_axes([expr.lift(conditions.atoms[v]) for v in variables]),
            trip_counts=self._over_axes(
                [r.trip_count for r in loops if r.trip_count is not None and not r.is_internal]
            ),
            preconditions=self._over_axes(preconditions),
            operator_calls=tuple(self._list_calls(body.schedule)),
            skipped_calls=frozenset(vm.skipped_calls),
            limits=tuple(self.domain.limits),
            used_inputs=frozenset(str(term.name) for term in inputs if term in used),
            depends_on_announcement=self.domain.announces_export and self.domain.was_export_queried,
        )

    def _over_axes(self, values: Sequence[Any]) -> tuple[Dim, ...]:
        renamed = (self.graph.equal_axes.replace_symbols(value) for value in values)
        return tuple(
            dict.fromkeys(
                v for v in renamed if isinstance(v, expr.Expr) and v.symbols <= self.axes.keys()
            )
        )  # type: ignore[union-attr]

    def _list_preconditions(self) -> list[Dim]:
        """What holds wherever the model returns. A runtime check's condition is no precondition."""
        conditions = self.conditions
        accepted = conditions.disjoin(
            [self.returns, *(c for n, c in self.graph.nodes if n.op == CHECK)]
        )
        tests = [fact for when, fact in conditions.log if conditions.implies(self.returns, when)]
        tests += map(conditions.express_literal, sorted(conditions.get_literals(accepted)))
        return [
            test for test in tests if expr.symbols_of([test]) <= self.graph.example_sizes.keys()
        ]

    def _find_ranges(self, preconditions: Sequence[Dim]) -> dict[Atom, tuple[int, int | None]]:
        facts, ranges = self.conditions.get_facts(self.returns), {}
        tests = self._over_axes(preconditions)
        for atom in self.axes:
            own = [
                atom,
                *(other for other, first in self.graph.equal_axes.primary.items() if first is atom),
            ]
            lows, highs = zip(*(facts.bounds(expr.lift(symbol)) for symbol in own))
            high = min(
                *highs,
                *(
                    _find_upper_bound(test, atom)
                    for test in tests
                    if set(expr.symbols_of([test])) == {atom}
                ),
                float("inf"),
            )  # type: ignore[union-attr]
            ranges[atom] = int(max(lows)), high if isinstance(high, int) else None
        return ranges

    def _reject_untranslated(self, liveness: Liveness) -> None:
        nodes = sorted((n for n in liveness.nodes if n.op == UNTRANSLATED), key=lambda n: n.order)
        found = {
            (node.attrs["name"], node.attrs["location"]): node.attrs["reason"] for node in nodes
        }
        if found:
            lines = [
                f"The model uses operators that cannot be exported at opset {self.graph.opset}:"
            ]
            for (name, location), reason in found.items():
                lines += [f"{name}: {reason}", *location.format_lines()]
            lines.append(
                "Raise opset_version where one is named. Otherwise write the step with other "
                "operators, or register a symbolic with torch.onnx.register_custom_op_symbolic."
            )
            raise UntranslatableError("\n".join(lines))

    def _describe_check(self, node: Node) -> RuntimeCheck:
        graph, failure = self.graph, node.attrs["failure"]
        holds = self.conditions.negate(node.attrs["predicate"])
        condition = self.conditions.format_predicate(holds, graph.example_sizes)
        if (
            failure.is_announced
            and (atom := self._find_specialized_axis(holds, failure)) is not None
        ):
            axis = self.axes[atom]
            if not axis.is_counter and (self.strict or axis.optional):
                lines = [
                    f"The dynamic axis {axis.name!r} would be specialized to {axis.size}: "
                    f"the file would be right only where {condition}, because {failure.reason}.",
                    *failure.location.format_lines(),
                    "Keep the size in Python arithmetic and torch operators, and join a list of "
                    f"any length with torch.stack or torch.cat. Or make {axis.name!r} static, or "
                    "pass strict=False to torch_onnx_ext.export for a file that checks this at "
                    "runtime.",
                ]
                raise SpecializedAxisError("\n".join(lines), atom)
        is_announced = failure.is_announced
        if not is_announced and not failure.is_declared:  # an overflow, perhaps at no real size
            symbols = self.conditions.get_symbols(holds)
            large = {s: _LARGE_SIZE for s in symbols if not graph.is_carried(s)}
            is_announced = not self.conditions.evaluate(holds, large)
        return RuntimeCheck(
            failure.reason
            if failure.is_declared
            else condition or self._quote_test(holds) or "that the model does not reach this line",
            failure.reason,
            failure.location,
            is_announced,
            is_announced and self.conditions.evaluate(holds, graph.example_sizes) is None,
        )

    def _quote_test(self, predicate: Predicate) -> str | None:
        """The source of a branch's test that is ``predicate``, or its negation."""
        for record in self.graph.records:
            if type(record) is BranchRecord and record.source:
                if predicate == record.predicate:
                    return record.source
                if predicate == self.conditions.negate(record.predicate):
                    return f"not ({record.source})"
        return None

    def _find_specialized_axis(self, holds: Predicate, failure: Failure) -> Atom | None:
        """An axis at none of whose other sizes, up to a limit, the check holds."""
        conditions, sizes = self.conditions, self.graph.example_sizes
        symbols = conditions.get_symbols(holds)
        if not symbols <= sizes.keys() or len(conditions.get_support(holds)) > _MAX_SWEPT_VARIABLES:
            return None
        test = conditions.to_expression(holds)
        for atom in sorted(symbols, key=repr):
            declared = self.graph.equal_axes.primary.get(atom, atom)
            sweep = np.arange(1, max(_SWEEP_LENGTH, 2 * sizes[atom]))
            holds_elsewhere = np.any(
                real.evaluate(test, sizes | {atom: sweep[sweep != sizes[atom]]})
            )
            if (
                declared in self.axes
                and not holds_elsewhere
                and (len(symbols) == 1 or failure.specialized is not None)
            ):
                return declared
        return None

    def _format_test(self, predicate: Predicate, record: BranchRecord) -> str:
        found = self.conditions.format_predicate(predicate, self.graph.example_sizes)
        return found or self._quote_test(predicate) or f"the test at {record.location}"

    def _describe_branches(
        self, records: Sequence[BranchRecord], structurer: Structurer
    ) -> tuple[ControlFlowRecord, ...]:
        found = {}
        for record in records:
            if not record.is_iteration:
                is_if = self.conditions.get_support(record.predicate) & structurer.branch_variables
                test = self._format_test(record.predicate, record)
                found[test, str(record.location)] = ControlFlowRecord(
                    test, record.location, "If" if is_if else "arithmetic"
                )
        return tuple(found.values())

    def _describe_assumptions(self, records: Sequence[BranchRecord]) -> Iterator[ControlFlowRecord]:
        conditions = self.conditions
        failures = conditions.disjoin(c for node, c in self.graph.nodes if node.op == CHECK)
        for record in records:
            reached = conditions.conjoin(record.condition, self.returns)
            holds = (
                record.predicate
                if conditions.implies(reached, record.predicate)
                else conditions.negate(record.predicate)
            )
            if (
                reached
                and conditions.conjoin(conditions.subtract(record.condition, holds), failures)
                == FALSE
            ):
                yield ControlFlowRecord(
                    self._format_test(holds, record),
                    record.location,
                    "assumed: PyTorch raises otherwise",
                )

    def _describe_loop(self, record: LoopRecord) -> ControlFlowRecord:
        count = record.trip_count
        iterations = "until a condition" if count is None else f"{text.dimension(count)} iterations"
        return ControlFlowRecord(
            "the steps of one operator" if record.is_internal else iterations,
            record.location,
            "Loop",
        )

    def _list_calls(self, schedule: Any) -> Iterator[OperatorCall]:
        """The calls whose tensors the main graph computes."""
        defined = {
            term
            for node in schedule
            if type(node) is Node and node.op != "::Alias"
            for term in node.outputs
        }

        def is_defined(value: Any) -> bool:
            if type(value) is list:
                return all(map(is_defined, value))
            if type(value) is Term and value.node is not None:
                return value in defined or (
                    value.node.op == "::Sizes" and is_defined(list(value.node.inputs))
                )
            return type(value) is Term or all(
                is_defined(self.graph.symbols.source(s)) for s in expr.symbols_of([value])
            )

        for record in self.graph.records:
            if type(record) is OperatorCall and is_defined(
                [*record.results, *record.arguments.values()]
            ):
                yield record


def _find_upper_bound(test: Dim, atom: Atom) -> float:
    """The constant in ``test`` above which it cannot hold, as for a slice of a fixed table."""
    pending, constants = [test], set()
    while pending:
        if isinstance(item := pending.pop(), expr.Expr):
            pending += [item.const, *(argument for part in item.atoms for argument in part.args)]
        elif type(item) is int:
            constants.add(abs(item))
    above = (
        c
        for c in sorted(constants)
        if Facts().assuming(expr.ge(expr.lift(atom), c + 1)).decide(test) is False
    )
    return next(above, float("inf"))
