"""Checks a file that any exporter wrote."""

import io
import os
import tempfile
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
import torch

from .. import files
from ..errors import ArgumentError, ExportWarning
from ..report import Report
from ..runtimes import find_runtime
from ..signature import changing
from ..signature.eager import EagerRunner
from ..signature.example import Example
from ..support import torch_adapter
from ..symbolics.context import onnx_type
from ..verification.compare import FLOAT_DTYPES, Tolerance
from ..verification.dependence import find_random_outputs
from ..verification.verifier import verify_model
from .exclusive import exclusive
from .request import convert_check_inputs


def verify_file(
    model: Any,
    args: Any,
    onnx_file: Any,
    *,
    kwargs: Mapping[str, Any] | None = None,
    check_inputs: Sequence[Any] = (),
    rtol: float | None = None,
    atol: float | None = None,
    runtime: str = "onnxruntime",
) -> Report:
    chosen = find_runtime(runtime)
    with exclusive(), tempfile.TemporaryDirectory() as folder:
        stored, path = _stored(onnx_file, folder)
        example = Example.of(torch_adapter.uncompiled(model), args, kwargs)
        # A file that draws random numbers may have kept the model's dropout.
        training = None if find_random_outputs(stored).values else False
        runner = EagerRunner(example, torch_adapter.default_opset(), training)
        runner.add_changing_numbers()
        changing.drop_inputs(example, {str(value.name) for value in stored.graph.inputs})
        example.changing &= {item.path for item in example.inputs}
        _match_inputs(example, stored.graph, files.DTYPE_KEY in stored.metadata_props)
        report = Report(stored.producer_name or "unknown exporter")
        report.describe(stored)
        given = convert_check_inputs(example, check_inputs, kwargs)
        tolerance = Tolerance(rtol, atol, _read_precision(stored))
        lines = verify_model(
            runner, stored, path, report, runtime=chosen, tolerance=tolerance, check_inputs=given
        )
    report.ranges = dict.fromkeys((axis.name for axis in example.axes.values()), (0, None))
    if lines:
        warnings.warn("\n".join(lines), ExportWarning, stacklevel=3)
    return report


def _stored(source: Any, folder: str) -> tuple[ir.Model, str]:
    path = os.path.join(folder, "model.onnx")
    source = getattr(source, "model", source)
    if isinstance(source, onnx.ModelProto):
        source = ir.serde.deserialize_model(source)
    if isinstance(source, ir.Model):
        return source, files.write(source, path, external=True)
    if isinstance(source, bytes):
        source = io.BytesIO(source)
    if hasattr(source, "read"):
        with open(path, "wb") as copy:
            copy.write(source.getvalue() if hasattr(source, "getvalue") else source.read())
        source = path
    try:
        return files.load(source), os.fspath(source)
    except (ValueError, OSError) as error:
        raise ArgumentError(str(error)) from None


def _read_precision(model: ir.Model) -> torch.dtype | None:
    """The ``dtype`` that the file was exported with."""
    dtypes = {str(dtype): dtype for dtype in FLOAT_DTYPES}
    return dtypes.get(f"torch.{model.metadata_props.get(files.DTYPE_KEY)}")


def _match_inputs(example: Example, graph: ir.Graph, is_converted: bool) -> None:
    """By name if the file uses the model's names; otherwise in order, skipping unused inputs."""
    wanted = [value for value in graph.inputs if value.const_value is None]
    by_name = {item.name: item for item in example.inputs}
    named = all(value.name in by_name for value in wanted)
    remaining = iter(example.inputs)
    for unmatched in example.inputs:
        unmatched.name = f"unused {unmatched.name}"
    labels = []
    for value in wanted:
        candidates = [by_name[value.name or ""]] if named else remaining
        item = next((item for item in candidates if _fits(item.value, value, is_converted)), None)
        if item is None:
            raise ArgumentError(
                f"no example input fits the file's input {value.name}, {value.dtype}{value.shape}"
            )
        item.name = value.name or ""
        for index, dim in enumerate(value.shape or ()):
            if not isinstance(dim, int):
                labels.append((item, index, dim.value))
    example.declare_labels(labels)


def _fits(tensor: Any, value: ir.Value, is_converted: bool) -> bool:
    shape = [*tensor.shape, *[2] * tensor.is_complex()]
    dims = shape if value.shape is None else value.shape
    same = len(dims) == len(shape) and all(
        d == n for d, n in zip(dims, shape) if isinstance(d, int)
    )
    is_cast = (
        is_converted
        and tensor.dtype in FLOAT_DTYPES
        and bool(value.dtype and value.dtype.is_floating_point())
    )
    return same and (is_cast or onnx_type(tensor.dtype) == value.dtype)
