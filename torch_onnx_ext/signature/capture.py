"""Interprets the model on proxies, and gives the graph with what was found on the way."""

import dataclasses
import inspect
from dataclasses import dataclass
from typing import Any

import torch

from ..control_flow.graph import PredicatedGraph
from ..control_flow.result import CaptureResult, SourceLocation
from ..errors import UntraceableError, UntranslatableError
from ..interpreter.runtime.generators import check_abandoned_generators
from ..interpreter.runtime.natives import get_array_owner
from ..interpreter.values import BudgetExceeded, PathEnded
from ..proxy.aliasing import AliasPlan, AutogradUse
from ..proxy.domain import TorchDomain
from ..symbolics.context import Settings
from . import outputs, state_io, summary
from .eager import EagerRunner, name_outputs
from .inputs import GraphInputs
from .state_changes import find_changed_state


@dataclass(frozen=True)
class CaptureOptions:
    settings: Settings
    rewrite: bool
    strict: bool
    max_traces: int
    # Whether `torch.compiler.is_compiling()` is true.
    announces_export: bool = True
    # Whether a long loop with a constant trip count becomes a Loop.
    rolls_loops: bool = True


def capture_model(runner: EagerRunner, options: CaptureOptions) -> CaptureResult:
    plan, tensors = AliasPlan(), list[torch.Tensor]()
    for _ in range(options.max_traces):
        runner.autograd = plan.autograd
        capture = _Capture(runner, options, plan)
        capture.interpret_model(tensors)
        if not capture.groups and plan.autograd is AutogradUse.TRACKED is runner.autograd:
            plan.autograd = AutogradUse.DIFFERENTIATED  # it may have failed for `no_grad` alone
        if plan.autograd != runner.autograd:
            plan, tensors = AliasPlan(autograd=plan.autograd), []
            continue
        if not plan.resolve_conflicts():
            return _summarize_or_retry(capture)
        tensors = [tensor for tensor, _ in capture.domain.memory.adopted.values()]
    raise UntraceableError(
        f"The model must be interpreted more than max_traces={options.max_traces} times, to find "
        "which of the tensors that it writes in place share memory. Raise max_traces."
    )


def _summarize_or_retry(capture: _Capture) -> CaptureResult:
    """Two choices of the capture are optional, and are revoked if they may be the obstacle."""
    options, domain = capture.options, capture.domain
    unrolled = dataclasses.replace(options, rolls_loops=False)
    try:
        result = capture.summarize()
    except UntranslatableError:
        if domain.vm.has_rolled:
            return capture_model(capture.runner, unrolled)
        if not (options.announces_export and domain.was_export_queried):
            raise
        # Code that asks whether it is being exported may have taken a path that it need not.
        return capture_model(capture.runner, dataclasses.replace(options, announces_export=False))
    if domain.vm.has_rolled and any(check.is_announced for check in result.checks):
        other = capture_model(capture.runner, unrolled)
        return other if len(other.checks) < len(result.checks) else result
    return result


def locate_entry(model: Any) -> SourceLocation:
    function = getattr(model, "forward", model)
    code = getattr(
        inspect.unwrap(function) if inspect.isroutine(function) else function, "__code__", None
    )
    return (
        SourceLocation(code.co_filename, code.co_firstlineno)
        if code
        else SourceLocation("model.py", 1)
    )


class _Capture:
    def __init__(self, runner: EagerRunner, options: CaptureOptions, plan: AliasPlan) -> None:
        self.runner, self.example, self.options = runner, runner.example, options
        self.graph = PredicatedGraph(options.settings.opset, options.rewrite)
        self.graph.has_contrib_operators = options.settings.has_contrib_operators
        names, paths = runner.snapshot.names, runner.snapshot.modules
        self.domain = TorchDomain(
            self.graph, options.settings, plan, names, paths, options.announces_export
        )
        self.domain.has_overrides = runner.snapshot.has_overrides
        self.domain.vm.may_roll = options.rolls_loops
        if options.settings.weight_inputs is not None:
            options.settings.weight_inputs.clear()
        self.inputs = GraphInputs(self.graph, self.example, options.settings)
        self.state_names = [item.path[0] for item in self.example.inputs if item.state]
        self.groups: dict[Any, Any] = {}
        self.changed_state: list[str] = []

    def interpret_model(self, pooled: list[torch.Tensor]) -> None:
        vm, example, snapshot = self.domain.vm, self.example, self.runner.snapshot
        with self.runner.enter_run(), vm.enter_session(locate_entry(example.model)):
            self.domain.memory.pool_constants(pooled)
            for tensor, array in snapshot.list_shared_arrays():
                self.domain.share_array(self.domain.memory.adopt(tensor), get_array_owner(array))
            proxies = self.inputs.create_proxies(self.domain)
            try:
                result = vm.call(
                    outputs.call_model,
                    (example, *example.arrange_arguments(proxies), tuple(proxies)),
                )
                check_abandoned_generators(vm)
            except PathEnded:
                return
            except BudgetExceeded as budget:
                lines = [
                    f"The capture is over its budget: {budget.reason}.",
                    *budget.location.format_lines(),
                ]
                raise UntraceableError("\n".join(lines)) from None
            self.groups = outputs.group_outputs(vm, result)
            self.changed_state = find_changed_state(self.domain, snapshot, self.inputs.terms)

    def summarize(self) -> CaptureResult:
        runner, entry = self.runner, locate_entry(self.example.model)
        if not self.groups:
            summary.reject_example(self.domain, runner)
        paths, terms = outputs.select_outputs(
            self.graph,
            self.groups,
            lambda: tuple(t.dtype for t in runner.run(self.example.values)),
            entry,
        )
        self.inputs.check_equal_axes(entry)
        names = name_outputs(self.example, [*paths, *state_io.list_output_paths(self.example)])
        result = summary.Summary(self.domain, runner, self.options.strict).build(
            self.inputs.terms, terms
        )
        changed = tuple(name for name in self.changed_state if name not in self.state_names)
        return dataclasses.replace(result, output_names=tuple(names), changed_state=changed)
