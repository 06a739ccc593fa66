"""Stores int8 weights as uint8 where their products with 8-bit activations could saturate.

On x86 without VNNI, onnxruntime adds pairs of uint8 by int8 products in 16 bits. Its kernel for two
uint8 operands is exact. Activations of 7 bits cannot saturate, and so keep their weights.
"""

import numpy as np
import onnx_ir as ir

from .editing import GraphEditor, read_constant
from .folding import RESHAPES

_UINT8 = ir.DataType.UINT8
_PRODUCTS = ("Conv", "ConvTranspose", "Gemm", "MatMul")


def _find_dequantization(value: ir.Value | None) -> ir.Node | None:
    while (node := value and value.producer()) and node.op_type in (*RESHAPES, "Transpose"):
        value = node.inputs[0]
    is_found = isinstance(node, ir.Node) and node.op_type == "DequantizeLinear"
    return node if is_found and len(node.inputs) == 3 else None  # type: ignore[return-value, union-attr]


def _has_eight_bits(activation: ir.Node) -> bool:
    source = activation.inputs[0].producer()  # type: ignore[union-attr]
    limit = read_constant(source.inputs[-1]) if source and source.op_type == "Clip" else None
    return limit is None or limit.dtype != np.uint8 or bool(limit > 127)


def store_weights_unsigned(graph: ir.Graph) -> None:
    """The nodes that it adds are on constants, and are folded afterwards."""
    for node in [node for node in graph.all_nodes() if node.op_type in _PRODUCTS]:
        activation, weight = map(_find_dequantization, node.inputs[:2])
        if not (activation and weight and _has_eight_bits(activation)):
            continue
        for index in (0, 2) if weight.inputs[0].dtype == ir.DataType.INT8 else ():  # type: ignore[union-attr]
            editor, value = GraphEditor(weight), weight.inputs[index]
            # In two's complement, adding 128 to the bits gives the code on the shifted grid.
            bits = editor.add("Cast", value, like=value, dtype=_UINT8, to=_UINT8)
            weight.replace_input_with(index, editor.add("Add", bits, np.uint8(128), like=bits))
