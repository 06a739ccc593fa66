"""Spellings that decide what onnxruntime and its transformer optimizer fuse."""

import numpy as np
import onnx_ir as ir

from .editing import GraphEditor, read_constant

_HIGHEST_MASK_VALUE = -1e4


def _respell_padding_mask(node: ir.Node) -> None:
    """``Where(mask, 0, lowest)`` gets its condition from ``1 - rows[:, None, None].expand()``."""
    condition, mask = node.inputs[0], node.outputs[0]
    kept, lowest = map(read_constant, node.inputs[1:])
    if kept is None or lowest is None or kept.ndim or lowest.ndim or kept != 0:
        return
    shape = list(mask.shape or ())
    sums = [user.outputs[0] for user in mask.consumers() if user.op_type == "Add"]
    is_added = any(user.op_type == "Softmax" for total in sums for user in total.consumers())
    if is_added and shape[1:-1] == [1, 1] and -np.inf < lowest <= _HIGHEST_MASK_VALUE:
        editor, (batch, _, _, length) = GraphEditor(node), shape
        x = editor.add("Squeeze", condition, [1, 2], like=condition, shape=(batch, length))
        x = editor.add("Unsqueeze", x, [1], like=condition, shape=(batch, 1, length))
        x = editor.add("Unsqueeze", x, [2], like=condition)
        sizes = editor.add("Shape", condition, like=mask, shape=(4,), dtype=ir.DataType.INT64)
        x = editor.add("Expand", x, sizes, like=condition)
        x = editor.add("Cast", x, like=mask, to=mask.dtype)
        x = editor.add("Sub", np.ones_like(lowest), x, like=mask)
        x = editor.add("Cast", x, like=condition, to=ir.DataType.BOOL)
        editor.replace(mask, editor.add("Where", x, *node.inputs[:0:-1], like=mask))


def _respell_position_count(node: ir.Node) -> None:
    """In ``positions[:, :ids.shape[1]]``, the size is read with Shape, Gather and Unsqueeze."""
    table, end = read_constant(node.inputs[0]), node.inputs[2]
    read = end and end.producer()
    if table is None or table.dtype != np.int64 or table.shape[:-1] != (1,) or not end or not read:
        return
    bounds = [read.attributes.get_int(name) for name in ("start", "end")]
    if read.op_type == "Shape" and bounds == [1, 2] and read.inputs[0] in node.graph.inputs:  # type: ignore[union-attr]
        editor = GraphEditor(read)
        x = editor.add("Shape", read.inputs[0], like=end, shape=(len(read.inputs[0].shape),))  # type: ignore[union-attr, arg-type]
        x = editor.add("Gather", x, 1, like=end, shape=())
        editor.replace(end, editor.add("Unsqueeze", x, [0], like=end))


def respell_transformer_steps(graph: ir.Graph, opset: int) -> None:
    for node in list(graph) if opset >= 13 else ():
        if node.op_type == "Where":
            _respell_padding_mask(node)
        elif node.op_type == "Slice":
            _respell_position_count(node)


def keep_norms_apart(graph: ir.Graph) -> None:
    """onnxruntime's CPU kernel for a sum and its norm takes five times as long as the two alone.

    A session fuses them only if the operands' dimensions are spelled alike, so one gets the
    spelling ``1*n``. The transformer optimizer infers its own shapes, and still fuses them.
    """
    norms = (node for node in graph.all_nodes() if node.op_type == "LayerNormalization")
    for total in (norm.inputs[0].producer() for norm in norms):  # type: ignore[union-attr]
        if total is None or total.op_type != "Add" or len(total.outputs[0].uses()) > 1:
            continue
        for value in filter(None, total.inputs):
            source, shape = value.producer(), value.shape
            if source and source.op_type == "Add" and shape and len(shape) == 3:
                axis = next((i for i, dim in enumerate(shape) if str(dim).isidentifier()), None)
                if axis is not None and not value.is_graph_output():
                    value.shape = shape.copy()
                    value.shape[axis] = f"1*{shape[axis]}"
                    break
