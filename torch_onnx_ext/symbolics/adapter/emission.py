"""Appends the nodes of an ``onnx_ir`` graph to the graph that PyTorch's exporter is building."""

import itertools
from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import onnx_ir.tensor_adapters as adapters
import torch

from ...errors import Unsupported
from ...support import torch_adapter
from .inference import JitValue, ShapeInference

_ATTRIBUTE_SUFFIXES = {
    ir.AttributeType.INT: "i",
    ir.AttributeType.INTS: "i",
    ir.AttributeType.FLOAT: "f",
    ir.AttributeType.FLOATS: "f",
    ir.AttributeType.STRING: "s",
}


def emit_graph(
    g: Any, graph: ir.Graph, inputs: Sequence[JitValue], inference: ShapeInference
) -> list[JitValue]:
    """Returns the values that correspond to the outputs of ``graph``."""
    for node in graph:
        attribute_types = {attribute.type for attribute in node.attributes.values()}
        if None in node.inputs or not attribute_types <= _ATTRIBUTE_SUFFIXES.keys():
            raise Unsupported(f"{node.op_type} has an omitted input or an unsupported attribute")
    values: dict[ir.Value | None, JitValue] = dict(zip(graph.inputs, inputs))
    for value in graph.initializers.values():
        values[value] = g.op("Constant", value_t=_convert_constant(value))
    for node in graph:
        attributes = {
            f"{name}_{_ATTRIBUTE_SUFFIXES[attribute.type]}": attribute.value
            for name, attribute in node.attributes.items()
        }
        operands, count = [values[value] for value in node.inputs], len(node.outputs)
        if node.op_type == "Identity":
            values[node.outputs[0]] = operands[0]
            continue
        if node.op_type == "Reshape" and not attributes.get("allowzero_i"):
            if (
                target := _expand_reshape_target(g, operands[0], operands[1], inference)
            ) is not None:
                operands[1], attributes = target, {"allowzero_i": 1} if g.opset >= 14 else {}
        outputs = g.op(node.op_type, *operands, outputs=count, **attributes)
        for value, output in zip(node.outputs, [outputs] if count == 1 else outputs):
            values[value] = output
            _annotate_value(output, value, inference)
    return [values[value] for value in graph.outputs]


def _expand_reshape_target(
    g: Any, x: JitValue, target: JitValue, inference: ShapeInference
) -> JitValue | None:
    """Replaces each 0 in ``target`` with the size that it copies from ``x``, if that is needed.

    PyTorch's shape inference fails an assertion on a Reshape target that has a 0 and no -1.
    """
    data = inference.infer_term(target).data
    sizes = [] if data is None else list(data)
    if 0 not in sizes or -1 in sizes:
        return None
    shape, pieces = g.op("Shape", x), []
    for is_copied, group in itertools.groupby(range(len(sizes)), lambda axis: sizes[axis] == 0):
        axes = list(group)
        if not is_copied and all(isinstance(sizes[axis], int) for axis in axes):
            pieces.append(g.op("Constant", value_t=torch.tensor([sizes[axis] for axis in axes])))
        else:
            indices = g.op("Constant", value_t=torch.tensor(axes))
            pieces.append(g.op("Gather", shape if is_copied else target, indices, axis_i=0))
    return g.op("Concat", *pieces, axis_i=0)


def _convert_constant(value: ir.Value) -> torch.Tensor:
    tensor = value.const_value
    assert tensor is not None
    dtype = adapters.to_torch_dtype(tensor.dtype)
    return torch.tensor(tensor.numpy().tolist(), dtype=dtype).reshape(tensor.shape.numpy())


def _annotate_value(value: JitValue, source: ir.Value, inference: ShapeInference) -> None:
    """Adds the rank and the static sizes that PyTorch's inference missed.

    PyTorch gives a result of unknown rank the traced sizes, and then folds them into constants.
    """
    if source.dtype is None or source.shape is None:
        return
    current = value.type().varyingSizes()
    rank = len(source.shape)
    sizes = list(current) if current is not None and len(current) == rank else [None] * rank
    for shape in (source.shape, inference.infer_term(value).shape or ()):
        for axis, dim in enumerate(shape):
            if isinstance(dim, int):
                sizes[axis] = dim
    if sizes != current:
        value.setType(torch_adapter.jit_type((adapters.to_torch_dtype(source.dtype), sizes)))
