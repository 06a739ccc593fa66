"""Judges an export from outside: onnxruntime against eager PyTorch, at the test's own sizes."""

import copy

import numpy as np
import onnxruntime as ort
import torch
from torch.utils._pytree import tree_leaves

import torch_onnx_ext

SIZES = {
    "b": (2, 3, 1, 5),
    "t": (6, 11, 1, 18),
    "s": (9, 4, 3, 7),
    "h": (12, 7, 9, 25),
    "w": (8, 13, 9, 6),
}
FILLS = {
    "": torch.randn,
    "positive": lambda shape: torch.rand(shape) + 0.5,
    "ids": lambda shape: torch.randint(0, 10, shape),
    "counts": lambda shape: torch.randint(1, 4, shape),
    "bool": lambda shape: torch.rand(shape) > 0.5,
}


def make_inputs(specs, sizes):
    """A spec is dimensions and an optional fill: ``"b t 8"``, ``"b t:ids"``."""
    parts = [spec.partition(":") for spec in specs]
    return tuple(
        FILLS[fill]([int(d) if d.isdigit() else sizes[d] for d in dims.split()])
        for dims, _, fill in parts
    )


def export(model, specs, sizes, convert=lambda x: x, **options):
    names = [f"in{i}" for i in range(len(specs))]
    dims = [spec.partition(":")[0].split() for spec in specs]
    axes = {
        name: {i: d for i, d in enumerate(ds) if not d.isdigit()} for name, ds in zip(names, dims)
    }
    inputs = tuple(map(convert, make_inputs(specs, sizes)))
    return torch_onnx_ext.export(
        model, inputs, input_names=names, dynamic_axes=axes, dynamo=False, **options
    )


def session_of(model):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    source = model.model_proto.SerializeToString() if hasattr(model, "model_proto") else str(model)
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run(session, inputs):
    return session.run(
        None, {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs, strict=True)}
    )


def assert_agrees(session, model, inputs, tolerance=1e-4):
    with torch.no_grad():
        outputs = tree_leaves(copy.deepcopy(model)(*(x.clone() for x in inputs)))
    wanted = [torch.as_tensor(output).numpy() for output in outputs if output is not None]
    for got, want in zip(run(session, inputs), wanted, strict=True):
        slack = tolerance if want.dtype.kind == "f" else 0
        np.testing.assert_allclose(got, want, rtol=slack, atol=slack, strict=True)


def check(model, *specs, example=0, tolerance=1e-4, convert=lambda x: x, options=None, **sizes):
    """Export at one point and compare at all. A keyword gives an axis its own sizes."""
    used = {d for spec in specs for d in spec.partition(":")[0].split() if not d.isdigit()}
    table = {name: values for name, values in (SIZES | sizes).items() if name in used}
    points = [dict(zip(table, values)) for values in zip(*table.values())] or [{}] * 4
    program = export(model, specs, points[example], convert, **(options or {}))
    session = session_of(program)
    for point in points:
        assert_agrees(session, model, tuple(map(convert, make_inputs(specs, point))), tolerance)
    return program


def op_types(program):
    return [node.op_type for node in program.model.graph.all_nodes()]
