"""The forms that one operator takes at different opsets."""

from collections.abc import Sequence
from typing import Any

import onnx

from ..errors import Unsupported
from ..shapes.graph import Node
from ..shapes.schemas import MOVED_ATTRIBUTES

SINGLE_VALUED = ("k", "min", "max", "value")


def ir_version(opset: int) -> int:
    imports = [onnx.helper.make_opsetid("", opset)]
    return max(onnx.helper.find_min_ir_version_for(imports, ignore_unknown=True), 4)


def standard_form(node: Node, opset: int) -> tuple[Sequence[Any], dict[str, Any]]:
    """The node's inputs and attributes, with inputs turned back into attributes at old opsets."""
    since, names = MOVED_ATTRIBUTES.get(node.op, (0, ()))
    if opset >= since:
        if node.op == "Reshape" and opset < 14:
            return node.inputs, {k: v for k, v in node.attrs.items() if k != "allowzero"}
        return node.inputs, node.attrs
    attrs = dict(node.attrs)
    for index, term in enumerate(node.inputs[1:]):
        if term is None or (node.op == "Slice" and index == 3 and term.is_filled_with(1)):
            continue
        if term.tensor is None or index >= len(names):
            raise Unsupported(f"{node.op} with these arguments needs opset {since}")
        values = term.tensor.numpy().ravel().tolist()
        attrs[names[index]] = values[0] if names[index] in SINGLE_VALUED else values
    return node.inputs[:1], attrs
