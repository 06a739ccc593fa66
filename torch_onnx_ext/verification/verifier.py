"""The entry point of verification: compares a saved file with PyTorch on several inputs."""

import contextlib
import math
import os
import tempfile
from collections.abc import Mapping, Sequence
from enum import Enum, auto

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common
import onnx_ir.tensor_adapters as adapters
import torch

from .. import files
from ..control_flow.result import CHECK_PREFIX, CaptureResult
from ..errors import ExportError
from ..report import Comparison, Report
from ..runtimes import DEFAULT_RUNTIME, Runtime, Session, SessionError, to_onnx_layout
from ..shapes.expr import Atom
from ..signature.eager import EagerRunner
from ..signature.interception import CallInterceptor
from . import dependence
from .compare import FLOAT_DTYPES, TensorComparison, Tolerance, Verdict, compare_tensors, to_array
from .inputs import inputs_at
from .locate import describe_entry_point, describe_first_difference
from .noise import FixedNoise, replace_random_nodes
from .perturbation import PerturbedRuns
from .sizes import SizeSearch
from .supervision import RunAbandoned, Supervisor, abandon_before
from .widening import WideRun

type Values = Sequence[torch.Tensor]

# A loop may never end on a generated input, so its run has a budget of calls into torch.
_MIN_CALL_LIMIT = 50_000
_CALL_LIMIT_FACTOR = 16
# Results above this magnitude suggest an input outside the model's domain, as a singular matrix.
_DIVERGENT_MAGNITUDE = 1e5


class Mismatch(ExportError):
    """The file differs from PyTorch. ``values`` are the inputs; none if the file does not load."""

    def __init__(self, message: str, values: Values = (), atol: float | None = None) -> None:
        super().__init__(message)
        self.values, self.sufficient_atol = values, atol


class _Outcome(Enum):
    COMPARED = auto()
    REJECTED = auto()  # by PyTorch, or before a side effect
    EXCLUDED = auto()  # by a runtime check or a contract, or the result is too unstable


def verify_model(
    runner: EagerRunner,
    model: ir.Model,
    path: str,
    report: Report,
    capture: CaptureResult | None = None,
    *,
    runtime: Runtime = DEFAULT_RUNTIME,
    tolerance: Tolerance | None = None,
    check_inputs: Sequence[Values] = (),
    weights: Mapping[str, torch.Tensor] | None = None,
) -> list[str]:
    """Compares ``model``, saved at ``path``, with PyTorch. Raises Mismatch on a difference.

    ``weights`` are fed to the graph inputs of those names. Adds the comparisons, notes and unvaried
    axes to ``report``, and returns the lines of the warning.
    """
    verifier = _Verifier(
        runner, model, report, capture, runtime, tolerance or Tolerance(), weights or {}
    )
    report.runtime = runtime.description
    try:
        with tempfile.TemporaryDirectory() as directory, contextlib.closing(verifier):
            if verifier.open_session(path, directory):
                verifier.fix_random_draws(directory)
                verifier.compare_all(check_inputs)
    except Mismatch as mismatch:
        raise Mismatch(verifier.explain_mismatch(mismatch), mismatch.values) from None
    return verifier.warnings


def cast_feed(feed: Mapping[str, torch.Tensor], graph: ir.Graph) -> dict[str, torch.Tensor]:
    """For a file that the option ``dtype`` has converted."""
    dtypes = {v.name: adapters.to_torch_dtype(v.dtype) for v in graph.inputs if v.dtype}
    return {
        name: x.to(dtypes.get(name, x.dtype)) if x.dtype in FLOAT_DTYPES else x
        for name, x in feed.items()
    }


class _Verifier:
    def __init__(
        self,
        runner: EagerRunner,
        model: ir.Model,
        report: Report,
        capture: CaptureResult | None,
        runtime: Runtime,
        tolerance: Tolerance,
        weights: Mapping[str, torch.Tensor],
    ) -> None:
        self.runner, self.example, self.model, self.report = runner, runner.example, model, report
        self.capture, self.tolerance, self.weights = capture, tolerance, weights
        self.runtime = runtime
        self.warnings: list[str] = []
        self._names = [str(value.name) for value in model.graph.outputs]
        self._output_indices = list(range(len(self._names)))
        self._random = dependence.find_random_outputs(model)
        self._has_checks = bool(capture and capture.checks) or any(
            CHECK_PREFIX in (node.name or "") for node in model.graph.all_nodes()
        )
        self._sessions: list[Session] = []
        self._noise: tuple[CallInterceptor, ...] = ()
        self._example_run = Supervisor()
        self._is_example_finite = False
        self._accepted_size_count = 0
        self._nonempty_outputs: set[int] = set()

    def close(self) -> None:
        self._sessions = []

    def _load_file(self, path: str) -> None:
        """Only onnxruntime names a failed check, so it runs such a file first."""
        self._sessions = []  # so that the weights are not loaded twice
        is_gated = self._has_checks and self.runtime is not DEFAULT_RUNTIME
        runtimes = [DEFAULT_RUNTIME] * is_gated + [self.runtime]
        self._sessions = [runtime.open_session(path) for runtime in runtimes]

    def open_session(self, path: str, directory: str) -> bool:
        """Without a kernel for a custom operator, the outputs that do not need it are compared."""
        try:
            self._load_file(path)
            return True
        except SessionError as error:
            skipped = dependence.find_outputs_of_custom_operators(self.model)
            if not skipped or len(self._output_indices) < len(self._names):
                raise Mismatch(f"{self.runtime.name} cannot load the file: {error}") from None
        custom = {f"{n.domain}::{n.op_type}" for n in self.model.graph.all_nodes() if n.domain}
        self.report.note(
            f"Not compared: {self._join_names(skipped)}. "
            f"{self.runtime.name} could not load {', '.join(sorted(custom))}."
        )
        self._output_indices = [index for index in self._output_indices if index not in skipped]
        if not self._output_indices:
            return False
        part = self.model.clone()
        part.graph.outputs[:] = [part.graph.outputs[index] for index in self._output_indices]
        ir.passes.common.RemoveUnusedNodesPass()(part)
        part_path = files.write(part, os.path.join(directory, "part.onnx"), True)
        return self.open_session(part_path, directory)

    def fix_random_draws(self, directory: str) -> None:
        """Continues on a copy of the file with fixed draws, if PyTorch's can all be fixed too."""
        if self.capture is None or len(self._output_indices) < len(self._names):
            return
        fixed = replace_random_nodes(self.model) if self._random.values else None
        if fixed is None or dependence.find_random_outputs(fixed).values:
            return
        self.runner.run(self.example.values, counter := Supervisor())
        supervisor = Supervisor(max(_MIN_CALL_LIMIT, _CALL_LIMIT_FACTOR * counter.call_count))
        if self._run_eagerly(self.example.values, supervisor, FixedNoise()) is None:
            return  # a rejection loop does not end on fixed draws
        if not (supervisor.uses_generator or self.runner.has_drawn_random_numbers):
            self._load_file(files.write(fixed, os.path.join(directory, "fixed.onnx"), True))
            self._noise = (FixedNoise(),)
            self.report.note("PyTorch and the file were given the same random draws.")

    def compare_all(self, check_inputs: Sequence[Values]) -> None:
        example = self.example
        self._compare_input(example.values, self._example_run)
        for values in check_inputs:
            self._compare_input(values, Supervisor())
        if example.axes:
            weights = (value.const_value for value in self.model.graph.initializers.values())
            count = sum(weight.size for weight in weights if weight is not None)
            SizeSearch(example, self.capture, self._example_run, count, self._compare_at).run()
        else:  # other values expose a tensor that became a constant
            self._compare_at({})
        sizes = example.sizes_of(example.values)
        for variant in ("scaled", "negated"):
            if self._find_empty_outputs():
                self._compare_generated(inputs_at(example, sizes, variant))
        self._warn_of_missing_evidence()

    def _compare_at(self, sizes: dict[Atom, int]) -> bool:
        """Tries variants of the values, since PyTorch may reject those and not the sizes."""
        tried, outcome = [self.example.values], None
        # Shuffled values are rejected more often, so other sizes are accepted first.
        shuffles = not sizes or self._accepted_size_count == 1
        for variant in (*["shuffled"] * shuffles, "", "within", "slices"):
            if variant == "slices" and outcome is _Outcome.REJECTED:
                break  # it differs in floating-point values only, which PyTorch rarely rejects
            values = inputs_at(self.example, sizes, variant)
            if not any(_is_identical(values, earlier) for earlier in tried):
                tried.append(values)
                if (outcome := self._compare_generated(values)) is _Outcome.COMPARED:
                    self._accepted_size_count += 1
                    return True
        return False

    def _compare_generated(self, values: Values) -> _Outcome:
        limit = max(_MIN_CALL_LIMIT, _CALL_LIMIT_FACTOR * self._example_run.call_count)
        return self._compare_input(values, Supervisor(limit))

    def _run_eagerly(
        self, values: Values, supervisor: Supervisor, *modes: CallInterceptor
    ) -> list[torch.Tensor] | None:
        """None if the run fails, unless it is the plain run of an input that the user gave."""
        if supervisor.call_limit == math.inf:
            return self.runner.run(values, *self._noise, supervisor)
        with abandon_before(self.capture.skipped_calls if self.capture else ()) as monitor:
            try:
                outputs = self.runner.run(values, *self._noise, *modes, supervisor)
            except Exception, RunAbandoned:  # the model's own error
                return None
        return None if monitor.is_triggered else outputs

    def _run_file(self, values: Values) -> list[torch.Tensor] | SessionError:
        feed = self._make_feed(values)
        try:
            return [session.run(feed) for session in self._sessions][-1]
        except SessionError as error:
            return error

    def _make_feed(self, values: Values) -> dict[str, torch.Tensor]:
        feed = {item.name: value for item, value in zip(self.example.inputs, values)}
        return cast_feed(feed | dict(self.weights), self.model.graph)

    def _is_announced(self, error: SessionError) -> bool:
        return CHECK_PREFIX in str(error) and (
            self.capture is None
            or any(f"{c.condition} ({c.location})" in str(error) for c in self.capture.checks)
        )

    def _compare_input(self, values: Values, supervisor: Supervisor) -> _Outcome:
        is_generated, sizes = supervisor.call_limit < math.inf, self._format_sizes(values)
        # Past a failing check the model may do anything, so the file runs first. Without checks
        # PyTorch does, and keeps from onnxruntime the inputs that would crash it or never end.
        actual = self._run_file(values) if self._has_checks and not self._noise else None
        if isinstance(actual, SessionError) and self._is_announced(actual):
            if not is_generated:
                self.report.note(f"Not compared at {sizes}: a runtime check of the file fails.")
            if supervisor is not self._example_run:
                return _Outcome.EXCLUDED
        if (expected := self._run_eagerly(values, supervisor)) is None:
            return _Outcome.REJECTED
        actual = self._run_file(values) if actual is None else actual
        try:
            if not isinstance(actual, SessionError):
                return self._compare_outputs(values, actual, expected, supervisor)
            if self._noise and is_generated and self._is_announced(actual):
                return _Outcome.EXCLUDED
            if (
                is_generated
                and CHECK_PREFIX not in str(actual)
                and not all(map(torch.numel, values))
            ):
                self.warnings.append(
                    f"{self.runtime.name} cannot run the file on empty inputs ({sizes}): {actual}"
                )
                return _Outcome.EXCLUDED
            raise Mismatch(
                f"{self.runtime.name} fails at {sizes}, where PyTorch does not: {actual}", values
            )
        except Mismatch:
            if is_generated and (supervisor.violates_contract or self._diverges(actual, expected)):
                return _Outcome.EXCLUDED
            raise

    def _diverges(self, actual: Values | SessionError, expected: Values) -> bool:
        if isinstance(actual, SessionError) or not self._is_example_finite:
            return False
        return not _is_bounded([*actual, *expected], np.inf) and not _is_bounded(
            expected, _DIVERGENT_MAGNITUDE
        )

    def _compare_outputs(
        self, values: Values, actual: Values, expected: Values, supervisor: Supervisor
    ) -> _Outcome:
        sizes = self._format_sizes(values)
        if len(expected) != len(self._names):
            counts = f"the model has {len(expected)} outputs and the file {len(self._names)}"
            raise Mismatch(f"At {sizes}, {counts}.", values)
        if supervisor is self._example_run:
            self._is_example_finite = _is_bounded(expected, np.inf)
        limit = max(_MIN_CALL_LIMIT, _CALL_LIMIT_FACTOR * supervisor.call_count)
        expected, modes = self._choose_reference(values, actual, expected, limit)
        perturbed = PerturbedRuns(
            lambda m: self._run_eagerly(values, Supervisor(limit), m, *modes) or (),
            self.tolerance.precision,
        )
        is_random = supervisor.uses_generator or self.runner.has_drawn_random_numbers
        comparisons: dict[int, TensorComparison] = {}
        for index, tensor in zip(self._output_indices, actual):
            reference = to_onnx_layout(expected[index])
            if (
                is_random
                and index in self._random.values
                and tensor.dtype in (reference.dtype, self.tolerance.precision)
            ):
                if tensor.shape == reference.shape or index in self._random.shapes:
                    names = self._join_names(self._random.values)
                    self.report.note(f"Only the shapes of {names} were compared: they are random.")
                    reference = tensor
            comparisons[index] = compare_tensors(
                tensor, reference, self.tolerance, perturbed.iterate_results(index)
            )
        return self._record_comparisons(values, actual, comparisons)

    def _choose_reference(
        self, values: Values, actual: Values, expected: Values, call_limit: float
    ) -> tuple[Values, tuple[CallInterceptor, ...]]:
        """A converted file lacks a half-precision model's rounding errors, which may be large."""

        def measure_error(references: Values) -> float:
            pairs = zip(actual, (references[index] for index in self._output_indices))
            results = [compare_tensors(a, b, self.tolerance, ()) for a, b in pairs]
            return sum(r.sufficient_atol or math.inf for r in results if r.description)

        if self.tolerance.precision and self.tolerance.is_automatic and measure_error(expected):
            wide = self._run_eagerly(values, Supervisor(call_limit), WideRun()) or ()
            if len(wide) == len(expected) and measure_error(wide) < measure_error(expected):
                self.report.note("The model was run in float32, since its own rounding is coarser.")
                return wide, (WideRun(),)
        return expected, ()

    def _record_comparisons(
        self, values: Values, actual: Values, comparisons: Mapping[int, TensorComparison]
    ) -> _Outcome:
        def select(verdict: Verdict) -> list[str]:
            prefix = f"At {self._format_sizes(values)}, the output"
            matching = ((i, c) for i, c in comparisons.items() if c.verdict is verdict)
            return [f"{prefix} {self._names[i]} {c.description}" for i, c in matching]

        if different := select(Verdict.DIFFERENT):
            errors = [c.sufficient_atol for c in comparisons.values() if c.description]
            atol = None if None in errors else max(filter(None, errors))
            raise Mismatch(f"{different[0]}.", values, atol)
        if inconclusive := select(Verdict.INCONCLUSIVE):
            self.report.note(
                f"{inconclusive[0]}. PyTorch's own rounding changes too many elements to judge "
                "that, so this input does not count."
            )
            return _Outcome.EXCLUDED
        for line in select(Verdict.UNSTABLE):
            self.report.note(f"{line}; PyTorch's own rounding or order of ties changes the same.")
        self._nonempty_outputs.update(i for i, x in zip(self._output_indices, actual) if x.numel())
        sizes = {atom.args[0]: size for atom, size in self.example.sizes_of(values).items()}
        max_error = max((c.max_error for c in comparisons.values()), default=0.0)
        self.report.comparisons.append(Comparison(sizes, max_error))
        return _Outcome.COMPARED

    def _find_empty_outputs(self) -> set[int]:
        """Outputs that have been empty on every input, though their declared shape is not."""
        outputs = self.model.graph.outputs
        empty = set(self._output_indices) - self._nonempty_outputs
        return {index for index in empty if 0 not in list(outputs[index].shape or ())}

    def _warn_of_missing_evidence(self) -> None:
        report, option = self.report, "torch_onnx_ext.export(..., check_inputs=[...])"
        if not report.comparisons:
            self.warnings.append(
                "No input gave a result that is stable enough to compare, so the file is not "
                f"verified. Give a realistic input with {option}."
            )
            return
        if empty := self._find_empty_outputs():
            report.note(f"No value of {self._join_names(empty)} was compared: it was always empty.")
            self.warnings.append(f"{report.notes[-1]} Give an input that fills it with {option}.")
        report.unvaried += [
            axis.name
            for axis in self.example.axes.values()
            if axis.low < axis.high and not (axis.optional or axis.is_counter)
            if all(row.sizes.get(axis.name) == axis.size for row in report.comparisons)
        ]
        if report.unvaried:
            self.warnings.append(
                f"No other size was found for {', '.join(report.unvaried)} at which the model "
                f"runs, so the file was checked at the example's only. Give one with {option}, "
                "or make the axis static."
            )

    def explain_mismatch(self, mismatch: Mismatch) -> str:
        lines = []
        is_plain = self.runtime is DEFAULT_RUNTIME and self.tolerance.precision is None
        if self.capture is not None and mismatch.values and is_plain:
            feed = self._make_feed(mismatch.values)
            lines = describe_first_difference(
                self.capture, self.model, self.example, feed, self.tolerance
            )
        if lines:
            lines.append(
                "Write that step with other operators, or register a symbolic for it with "
                "torch.onnx.register_custom_op_symbolic."
            )
        lines = [str(mismatch), *(lines or describe_entry_point(self.example.model))]
        if mismatch.sufficient_atol is not None:
            lines.append(
                "If the difference is acceptable, pass a tolerance to torch_onnx_ext.export or "
                f"verify; this input needs atol={1.05 * mismatch.sufficient_atol:.3g}."
            )
        return "\n".join(lines)

    def _join_names(self, indices: set[int]) -> str:
        return ", ".join(self._names[index] for index in sorted(indices))

    def _format_sizes(self, values: Values) -> str:
        sizes = self.example.sizes_of(values).items()
        return ", ".join(f"{atom.args[0]}={size}" for atom, size in sizes) or "the example's sizes"


def _is_bounded(tensors: Values, limit: float) -> bool:
    return all((np.abs(to_array(x)) < limit).all() for x in tensors if x.is_floating_point())


def _is_identical(first: Values, second: Values) -> bool:
    return all(np.array_equal(to_array(a), to_array(b)) for a, b in zip(first, second))
