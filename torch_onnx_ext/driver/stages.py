"""One export's state, and what each stage does to it."""

import json
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import torch

from .. import files
from ..control_flow.result import CaptureResult
from ..errors import ArgumentError, ExportError, SpecializedAxisError, UntraceableError
from ..passes.finish import finish
from ..passes.half_precision import convert_to_half
from ..passes.transformer_forms import keep_norms_apart, respell_transformer_steps
from ..passes.unsigned_weights import store_weights_unsigned
from ..passes.write import write_graph
from ..report import Report
from ..runtimes import DEFAULT_RUNTIME, SessionError
from ..runtimes.native import NativeSession
from ..signature import changing
from ..signature.capture import CaptureOptions, capture_model
from ..signature.eager import EagerRunner
from ..symbolics.context import Settings, onnx_type
from ..tools import input_axes, name_output_axes
from ..verification.compare import Tolerance
from ..verification.verifier import cast_feed, verify_model
from . import findings
from .progress import Progress
from .request import Request


class Export:
    def __init__(self, request: Request, staging: files.Staging) -> None:
        self.request, self.staging, self.example = request, staging, request.example
        as_inputs = request.has_replaceable_weights
        self.folds = request.do_constant_folding and request.optimize and not as_inputs
        custom = dict(request.custom_opsets or {})
        self.settings = Settings(
            request.opset, self.folds, custom, {} if as_inputs else None, dict(custom)
        )
        self.settings.has_contrib_operators = request.target == "onnxruntime"
        self.settings.widens_half = request.dtype is not None
        self.settings.has_double_dft = request.verifying_runtime.has_double_dft
        self.runner = EagerRunner(self.example, request.opset, request.is_training)
        self.tolerance = Tolerance(request.rtol, request.atol, request.dtype)
        self.report = Report()
        self.progress = Progress(self.report.seconds, silent=request.verbose is False)
        self.warnings: list[str] = []

    def close(self) -> None:
        self.progress.close()

    def check_names(self) -> None:
        """A key of ``dynamic_axes`` that the caller gave to nothing can only be an output's own."""
        given = list(self.request.output_names or ())
        keys = self.request.dynamic_axes or ()
        known = {*given, *(item.find_key(keys) for item in self.example.inputs)}
        if not known.issuperset(keys):
            self.request.output_axes(self.output_names(self.runner.find_output_names()))

    def capture(self, announces_export: bool) -> CaptureResult:
        """Each capture that changes the inputs or their axes is followed by another."""
        request = self.request
        options = CaptureOptions(
            self.settings, request.optimize, request.strict, request.max_traces, announces_export
        )
        while True:
            try:
                with self.progress.stage("trace"):
                    capture = capture_model(self.runner, options)
            except SpecializedAxisError as error:
                if not self._make_static(error.axis):
                    raise
            else:
                if not self._revise_inputs(capture):
                    break
        self.report = Report(seconds=self.report.seconds)
        changed_state = () if request.is_training else capture.changed_state
        self.warnings = findings.describe_capture(
            self.report, capture, self.settings, changed_state
        )
        return capture

    def _revise_inputs(self, capture: CaptureResult) -> bool:
        if self.example.changing and changing.drop_inputs(self.example, capture.used_inputs):
            return True
        fixed = [atom for atom, (low, high) in capture.ranges.items() if low == high]
        if any([self._make_static(atom) for atom in fixed]):
            return True
        state = capture.changed_state if self.request.state_as_io else ()
        return bool(state) and self.runner.add_state_inputs(state)

    def _make_static(self, axis: Any) -> bool:
        if self.example.axes[axis].optional:
            self.example.make_static(axis)
            return True
        return False

    def output_names(self, found: Sequence[str]) -> list[str]:
        given = list(self.request.output_names or ())
        if len(given) > len(found):
            raise ArgumentError(f"output_names has {len(given)} names for {len(found)} outputs")
        if not found:
            raise ExportError(
                "The model returns no tensor or number, so there is nothing to export."
            )
        for item in self.example.inputs:
            item.name += "_input" * (item.name in given)
        taken = {
            *given,
            *(item.name for item in self.example.inputs),
            *(self.settings.weight_inputs or ()),
        }
        interface = [*given, *(item.name for item in self.example.inputs)]
        for name in set(interface).intersection(self.settings.weight_inputs or ()):
            raise ArgumentError(
                f"{name!r} also names a weight; pass other input_names or output_names"
            )
        for name in found[len(given) :]:
            while name in taken:
                name += ".out"
            taken.add(name)
            given.append(name)
        return given

    def write(self, capture: CaptureResult) -> ir.Model:
        request, names = self.request, self.output_names(capture.output_names)
        for item, param in zip(self.example.inputs, capture.body.params):
            param.name = item.name
        with self.progress.stage("simplify"):
            graph = write_graph(capture.body, capture.symbols, request.opset, names)
            if self.folds and request.opset >= 14 and not self.settings.has_integer_kernels:
                store_weights_unsigned(graph)
            if request.optimize:
                respell_transformer_steps(graph, request.opset)
                finish(graph, request.opset, self.folds)
                if request.verifying_runtime is DEFAULT_RUNTIME:
                    keep_norms_apart(graph)
            if request.dtype in (torch.float16, torch.bfloat16):
                convert_to_half(graph, onnx_type(request.dtype), request.opset)
        for name, axes in request.output_axes(names).items():
            value = graph.outputs[names.index(name)]
            rank = len(value.shape) if value.shape is not None else 0
            if value.shape is not None and not all(
                isinstance(a, int) and -rank <= a < rank for a in axes
            ):
                raise ArgumentError(
                    f"dynamic_axes names axes {list(axes)} of {name}, which has rank {rank}"
                )
            name_output_axes(value, axes, input_axes(graph))
        for value in graph.inputs[len(self.example.inputs) :] if request.export_params else ():
            value.const_value = (self.settings.weight_inputs or {})[value.name or ""][1]
            graph.initializers.add(value)
        while not request.exposes_weights and len(graph.inputs) > len(self.example.inputs):
            graph.inputs.pop()
        model = files.as_model(graph, request.opset, self.settings.domains)
        summary = self.report.to_dict()
        for key in ("ranges", "conditions"):
            if summary[key]:
                model.metadata_props[f"torch_onnx_ext.{key}"] = json.dumps(summary[key])
        if request.dtype is not None:
            model.metadata_props[files.DTYPE_KEY] = str(request.dtype).removeprefix("torch.")
        self.report.describe(model)
        return model

    def save(self, model: ir.Model, is_needed: bool = False) -> None:
        if self.request.f is not None or self.request.verify or is_needed:
            with self.progress.stage("save"):
                files.write(model, self.staging.path, self.request.wants_data_file)

    def require_example_passes(self, model: ir.Model, capture: CaptureResult) -> None:
        """Only the file can tell whether the example's values fail one of its runtime checks."""
        feed = {item.name: item.value for item in self.example.inputs} | self._get_weights()
        try:
            NativeSession(self.staging.path, False).run(cast_feed(feed, model.graph))
        except SessionError as error:
            for check in capture.checks:
                if check.message in str(error):
                    self.runner.run(self.example.values)  # the model's own error, if it is one
                    raise UntraceableError(check.describe_as_error()) from None

    def _get_weights(self) -> dict[str, Any]:
        stored = self.settings.weight_inputs or {}
        return {name: tensor.raw for name, (_, tensor) in stored.items()}

    def verify(
        self, model: ir.Model, capture: CaptureResult | None, weights: dict[str, Any] | None = None
    ) -> None:
        if not self.request.verify:
            return
        with self.progress.stage("verify"):
            self.warnings += verify_model(
                self.runner,
                model,
                self.staging.path,
                self.report,
                capture,
                runtime=self.request.verifying_runtime,
                tolerance=self.tolerance,
                check_inputs=self.request.checks,
                weights=weights or self._get_weights(),
            )
