"""Folds nodes on large constants, wherever that does not make the file larger."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from .folding import NEVER, RESHAPES, SMALL, evaluate

# Folding anything but a layout holds inputs and result in memory.
LARGEST_COMPUTED = 64 << 20
_BLOCK = 16
# For each lazily folded tensor: the stored tensor that it comes from, and the layout changes.
type Layouts = dict[Any, tuple[Any, tuple[Callable[[np.ndarray], np.ndarray], ...]]]


def is_constant(value: ir.Value | None) -> bool:
    return value is not None and value.const_value is not None and not value.is_graph_input()


def replace_with_constant(graph: ir.Graph, value: ir.Value, tensor: Any, name: str) -> None:
    while name in graph.initializers:
        name += "_"
    constant = ir.Value(name=name, type=value.type, shape=value.shape, const_value=tensor)
    graph.initializers.add(constant)
    value.replace_all_uses_with(constant)


def fold_weights(graph: ir.Graph, opset: int) -> None:
    layouts: Layouts = {}
    for node in list(graph.all_nodes()):
        given = [value for value in node.inputs if value is not None]
        if node.domain or node.op_type in NEVER or not given or not all(map(is_constant, given)):
            continue
        if any(
            v.is_graph_output() or v.shape is None or not v.shape.is_static() for v in node.outputs
        ):
            continue
        if any(a.type == ir.AttributeType.GRAPH for a in node.attributes.values()):
            continue
        freed = sum(_bytes(v) for v in set(given) if v.consumers() == (node,))
        if sum(map(_bytes, node.outputs)) > freed + 4 * SMALL:
            continue
        if tensors := _fold(node, given, opset, layouts):
            for value, tensor in zip(node.outputs, tensors):
                replace_with_constant(
                    graph, value, tensor, f"{given[0].name}.{node.op_type.lower()}"
                )
            node.graph.remove(node, safe=True)  # type: ignore[union-attr]
    remove_unused_initializers(graph)


def remove_unused_initializers(graph: ir.Graph) -> None:
    for name, value in list(graph.initializers.items()):
        if not value.uses() and not value.is_graph_input() and not value.is_graph_output():
            del graph.initializers[name]


def _bytes(value: Any) -> int:
    return (
        math.prod(value.shape) * max(value.dtype.bitwidth // 8, 1)
        if _is_numeric(value)
        else 1 << 62
    )


def _is_numeric(value: Any) -> bool:
    return isinstance(value.type, ir.TensorType) and value.dtype != ir.DataType.STRING


def _fold(node: ir.Node, given: list[Any], opset: int, layouts: Layouts) -> list[Any] | None:
    result: Any = node.outputs[0]
    if not all(map(_is_numeric, (*given, *node.outputs))):
        return None
    if node.op_type in (*RESHAPES, "Transpose"):
        if _bytes(given[0]) != _bytes(result):  # in a branch that is never taken
            return None
        source, steps = layouts.get(given[0].const_value, (given[0].const_value, ()))
        if node.op_type == "Transpose":
            order = node.attributes.get_ints("perm")
            steps += (lambda array: _contiguous(array.transpose(order)),)
        else:
            steps += (lambda array: array.reshape(result.shape),)
        # A flat list of steps, since nested lazy tensors would recurse on a long chain.
        tensor = lazy(result, lambda: functools.reduce(lambda x, f: f(x), steps, source.numpy()))
        layouts[tensor] = source, steps
        return [tensor]
    if sum(map(_bytes, given)) > LARGEST_COMPUTED:
        return None
    tensors = [value and value.const_value for value in node.inputs]
    arrays = evaluate(
        node.op_type, list(node.attributes.values()), tensors, len(node.outputs), opset
    )
    return None if arrays is None else [ir.Tensor(array) for array in arrays]


def lazy(like: Any, compute: Any) -> ir.LazyTensor:
    """Computed when it is written, and not kept, so that only one weight is in memory at a time."""
    return ir.LazyTensor(lambda: ir.Tensor(compute(), like.dtype), like.dtype, like.shape)


def _contiguous(array: np.ndarray) -> np.ndarray:
    if array.ndim != 2:
        return np.asarray(array, order="C")
    # Copying a few columns at a time stays in the cache.
    result = np.empty(array.shape, array.dtype)
    for start in range(0, array.shape[1], _BLOCK):
        result[:, start : start + _BLOCK] = array[:, start : start + _BLOCK]
    return result
