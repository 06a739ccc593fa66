"""PyTorch's own exporters, for what only they can do. Their files get the same numerical check."""

import contextlib
import io
import logging
import os
import tempfile
from collections.abc import Iterator
from typing import Any

import onnx_ir as ir
import torch

from .. import files
from ..errors import ArgumentError, ExportError, UntraceableError, UntranslatableError
from ..report import Report
from ..shapes import text
from ..support import torch_adapter
from ..support.switch import disabled
from ..tools import annotate
from ..verification.verifier import Mismatch
from .program import Program
from .request import Request
from .stages import Export

_SHARED = ["export_params", "keep_initializers_as_inputs"]
_TRACER_ONLY = [
    "training",
    "operator_export_type",
    "do_constant_folding",
    "custom_opsets",
    "export_modules_as_functions",
    "autograd_inlining",
]


def needs_stock_tracer(request: Request) -> bool:
    modules = request.model.modules() if isinstance(request.model, torch.nn.Module) else ()
    return (
        bool(request.export_modules_as_functions)
        or request.operator_export_type != torch.onnx.OperatorExportTypes.ONNX
        or any(map(torch_adapter.is_quantized_script, modules))
        or any(value.is_quantized for value in request.example.values)
    )


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


class _Flat(torch.nn.Module):
    """The model as a function from tensors to tensors, which every exporter takes."""

    def __init__(self, job: Export) -> None:
        super().__init__()
        self.model, self.runner = job.request.model, job.runner
        self.training = getattr(self.model, "training", False)

    def forward(self, *values: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(tensor for _, tensor in self.runner.call_model(values))


def _export(job: Export, dynamo: bool, folder: str) -> ir.Model:
    request, inputs = job.request, job.example.inputs
    outputs = job.output_names(job.runner.find_output_names())
    axes = [
        {i: text.dimension(d) for i, d in enumerate(item.dims) if not isinstance(d, int)}
        for item in inputs
    ]
    options: dict[str, Any] = {
        name: getattr(request, name) for name in _SHARED + _TRACER_ONLY * (not dynamo)
    }
    options |= {
        "input_names": [item.name for item in inputs],
        "output_names": outputs,
        "opset_version": request.opset,
        "dynamo": dynamo,
    }
    model, values = _Flat(job), tuple(value.clone() for value in job.example.values)
    with (
        job.progress.stage("trace"),
        _quiet(),
        disabled(),
        job.runner.snapshot.fresh(request.is_training),
    ):
        if dynamo:
            program = torch.onnx.export(
                model, values, dynamic_shapes=(tuple(axes),), verbose=False, **options
            )
            assert program is not None
            return program.model
        path = os.path.join(folder, "stock.onnx")
        torch.onnx.export(
            model,
            values,
            path,
            dynamic_axes={i.name: a for i, a in zip(inputs, axes) if a}
            | request.output_axes(outputs),
            **options,
        )
        return ir.external_data.load_to_model(files.load(path))


def _name_weights(job: Export, model: ir.Model) -> dict[str, torch.Tensor]:
    """Takes the wrapper out of the weights' names. Gives the weights that are inputs."""
    graph, source = model.graph, job.request.model
    state: dict[str, torch.Tensor] = {}
    if isinstance(source, torch.nn.Module):
        state = dict(source.named_parameters(remove_duplicate=False))
        state |= dict(source.named_buffers(remove_duplicate=False))
    taken = {value.name for node in graph.all_nodes() for value in node.outputs}
    taken |= {value.name for value in graph.inputs}
    weights = graph.inputs[len(job.example.inputs) :]
    for value in [*weights, *graph.initializers.values()]:
        name = (value.name or "").removeprefix("model.")
        if name in state and name not in taken and name not in graph.initializers:
            value.name = name
    return {v.name: state[v.name] for v in weights if v.const_value is None and v.name in state}


def export_with_stock(
    job: Export, dynamo: bool, cause: UntranslatableError | None = None
) -> Program:
    if job.request.dtype is not None:
        raise ArgumentError("this call goes to PyTorch's TorchScript exporter, which has no dtype")
    which = "PyTorch's default exporter" if dynamo else "PyTorch's TorchScript exporter"
    job.report = Report(which, seconds=job.report.seconds)
    job.warnings = []
    job.report.ranges = {
        axis.name: (axis.low, axis.high if isinstance(axis.high, int) else None)
        for axis in job.example.axes.values()
    }
    if isinstance(cause, UntraceableError):
        job.report.note(f"Written by {which} (dynamo=True), since the capture fails on the model.")
    elif cause is not None:
        operators = [
            line.partition(": ")[0] for line in str(cause).splitlines()[1:-1] if line[0] != " "
        ]
        job.report.note(
            f"Written by {which} (dynamo=True), "
            f"since there is no translation for {', '.join(operators)}."
        )
    try:
        with tempfile.TemporaryDirectory() as folder:
            model = _export(job, dynamo, folder)
        if model.opset_imports.get("") != job.request.opset:
            raise ExportError(f"it cannot write opset {job.request.opset}")
        model = model if dynamo else annotate(model)
        weights = _name_weights(job, model)
        job.report.describe(model)
        job.save(model)
        job.verify(model, None, weights)
    except ArgumentError, OSError:
        raise
    except Exception as error:
        reason = str(error).strip().partition("\n")[0]
        if cause is not None:
            raise UntranslatableError(f"{cause}\n{which} was tried too: {reason}") from None
        raise ExportError(
            f"{which}, which these options need, failed: "
            f"{error if isinstance(error, Mismatch) else reason}"
        ) from error
    return Program(model, job.report, job.example)
