"""Moves the nodes of a Loop whose inputs no iteration changes to before the Loop.

The Loop may run zero times, so only nodes that cannot fail on their annotated inputs are moved.
"""

import itertools
from typing import Any

import onnx_ir as ir

_UNARY = frozenset(
    """Abs Cast Cos Erf Exp IsNaN Log Neg Not Reciprocal Relu Shape Sigmoid Sin Sqrt Tanh Transpose
    Unsqueeze ReduceSum""".split()
)
_BROADCASTING = frozenset(
    "Add Sub Mul And Or Xor Equal Less Greater LessOrEqual GreaterOrEqual Where Min Max".split()
)


def hoist_invariants(graph: ir.Graph) -> None:
    for node in list(graph):
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                hoist_invariants(attribute.value)
        if node.op_type == "Loop" and not node.domain:
            body = node.attributes["body"].value
            for inner in list(body):
                if _is_invariant(inner, body) and _cannot_fail(inner):
                    body.remove(inner)
                    graph.insert_before(node, inner)


def _is_invariant(node: ir.Node, body: ir.Graph) -> bool:
    is_result = any(value.is_graph_output() for value in node.outputs)
    return not is_result and all(value is None or value.graph is not body for value in node.inputs)


def _cannot_fail(node: ir.Node) -> bool:
    shapes: list[Any] = [value and value.shape for value in (*node.inputs, *node.outputs)]
    if node.domain or any(shape is None or shape.has_unknown_dim() for shape in shapes):
        return False
    *inputs, output = (list(shape) for shape in shapes)
    # Any other dimension was inferred from what holds inside the Loop.
    if node.op_type != "Shape" and not set(output) <= {1, *itertools.chain(*inputs)}:
        return False
    if node.op_type in _UNARY:
        return all(value and value.const_value is not None for value in node.inputs[1:])
    if node.op_type == "MatMul" and min(map(len, inputs)) > 1:
        return inputs[0][-1] == inputs[1][-2] and _are_broadcastable([s[:-2] for s in inputs])
    if node.op_type == "Reshape":  # one that only adds or removes axes of size 1
        target = node.inputs[1]
        is_constant = target is not None and target.const_value is not None
        is_same = [d for d in inputs[0] if d != 1] == [d for d in output if d != 1]
        return is_constant and is_same and all(isinstance(d, int) for d in output)
    return node.op_type in _BROADCASTING and _are_broadcastable(inputs)


def _are_broadcastable(shapes: list[list[Any]]) -> bool:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return all(len(set(column) - {1}) <= 1 for column in columns)
