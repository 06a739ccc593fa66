"""Converts a float32 graph to float16 or bfloat16, except for the steps that could overflow.

Products are narrow. Layout and cheap elementwise operators follow their operands. Everything else,
such as norms, softmax and whatever reads a constant beyond the narrow range, stays in float32.
"""

from typing import Any

import numpy as np
import onnx_ir as ir

from ..shapes.graph import DType
from .editing import GraphEditor
from .fold_weights import is_constant, lazy, remove_unused_initializers
from .folding import RESHAPES, SMALL
from .kernels import has_kernel

_PRODUCTS = frozenset("MatMul Gemm Conv ConvTranspose Einsum LSTM GRU RNN".split())
_FOLLOWERS = frozenset(RESHAPES) | frozenset(
    """Transpose Concat Split Slice Gather GatherElements GatherND Expand Tile Pad Identity Where
    Shape DepthToSpace Add Sub Mul Neg Abs Min Max Clip Relu LeakyRelu PRelu Sigmoid Tanh Gelu
    HardSigmoid HardSwish MaxPool AveragePool GlobalAveragePool BatchNormalization""".split()
)
_MAX_STEPS_TO_SOFTMAX = 4


def _reaches_softmax(value: ir.Value, steps: int = _MAX_STEPS_TO_SOFTMAX) -> bool:
    return steps > 0 and any(
        user.op_type == "Softmax"
        or (user.op_type not in _PRODUCTS and _reaches_softmax(user.outputs[0], steps - 1))
        for user in value.consumers()
    )


class _Narrowing:
    def __init__(self, graph: ir.Graph, dtype: DType, opset: int) -> None:
        self.graph, self.dtype, self.opset = graph, dtype, opset
        # The values that were float32, each with its copy in the other dtype once there is one.
        self._copies: dict[ir.Value, ir.Value | None] = {}
        self._fitting: dict[ir.Value, bool] = {}

    def _is_converted(self, value: ir.Value | None) -> bool:
        return value is not None and (value.dtype == DType.FLOAT or value in self._copies)

    def _fits(self, constant: Any) -> bool:
        """Whether no element overflows, and a scalar, such as an epsilon, keeps its digits."""
        if constant not in self._fitting:
            array = constant.const_value.numpy()
            largest = np.abs(array).max(initial=0, where=np.isfinite(array))
            is_tiny = array.size == 1 and 0 < largest < self.dtype.tiny
            self._fitting[constant] = largest <= float(self.dtype.max) / 2 and not is_tiny
        return self._fitting[constant]

    def _is_narrow(self, node: ir.Node, operands: list[Any]) -> bool:
        op, variables = node.op_type, [x for x in operands if not is_constant(x)]
        if node.domain or op not in _PRODUCTS | _FOLLOWERS:
            return False
        inputs, outputs = (
            tuple(self.dtype if self._is_converted(x) else x and x.dtype for x in values)
            for values in (node.inputs, node.outputs)
        )
        if not has_kernel(op, self.opset, inputs, outputs):  # type: ignore[arg-type]
            return False
        if not all(self._fits(x) for x in operands if is_constant(x)):
            return False
        if op in _PRODUCTS:  # attention scores are scaled only after their product
            return len(variables) < 2 or not _reaches_softmax(node.outputs[0])
        if not variables:  # a table of embeddings, and not one of positions or masks
            return op == "Gather" and operands[0].const_value.size > SMALL
        is_square = op == "Mul" and node.inputs[0] is node.inputs[1]
        return not is_square and all(x.dtype == self.dtype for x in variables)

    def _convert(self, value: ir.Value, dtype: DType, user: ir.Node) -> ir.Value:
        if is_constant(value) and dtype == DType.FLOAT:
            is_large = value.const_value.size > SMALL  # type: ignore[union-attr]
            if is_large and self._fits(value) and user.op_type in _PRODUCTS | {"Gather"}:
                value = self._convert(value, self.dtype, user)  # it is stored narrow all the same
        if value.dtype == dtype:
            return value
        if (copy := self._copies.get(value)) is None:
            copy = self._copies[value] = self._create_copy(value, dtype)
            self._copies[copy] = None
        return copy

    def _create_copy(self, value: ir.Value, dtype: DType) -> ir.Value:
        copy = ir.val(f"{value.name}.{dtype.name.lower()}", dtype, value.shape)
        if is_constant(value) and dtype == self.dtype:
            source: Any = value.const_value
            copy.const_value = lazy(copy, lambda: source.numpy().astype(dtype.numpy()))
            self.graph.initializers.add(copy)
            return copy
        cast = ir.node("Cast", [value], {"to": dtype}, outputs=[copy], name=f"{copy.name}.Cast")
        if (producer := value.producer()) is not None:
            producer.append(cast)
        else:
            value.graph[0].prepend(cast)  # type: ignore[index]
        return copy

    def _convert_outputs(self, graph: ir.Graph, dtype: DType) -> None:
        for index, value in enumerate(graph.outputs):
            if self._is_converted(value) and value.dtype != dtype:
                editor = GraphEditor(value.producer())  # type: ignore[arg-type]
                graph.outputs[index] = new = editor.add(
                    "Cast", value, like=value, dtype=dtype, to=dtype
                )
                graph.append(new.producer())  # type: ignore[arg-type]
                value.name, new.name = new.name, value.name

    def convert_graph(self) -> None:
        for value in self.graph.inputs:
            if value.dtype == DType.FLOAT:
                value.type, self._copies[value] = ir.TensorType(self.dtype), None
        for node in list(self.graph.all_nodes()):
            operands = list(filter(self._is_converted, node.inputs))
            is_narrow = bool(operands) and self._is_narrow(node, operands)
            for index, operand in enumerate(node.inputs):
                if operand is not None and operand in operands:
                    dtype = self.dtype if is_narrow else DType.FLOAT
                    node.replace_input_with(index, self._convert(operand, dtype, node))
            for value in node.outputs if is_narrow else ():
                if value.dtype == DType.FLOAT:
                    value.type, self._copies[value] = ir.TensorType(self.dtype), None
        for subgraph in self.graph.subgraphs():
            self._convert_outputs(subgraph, DType.FLOAT)
        self._convert_outputs(self.graph, self.dtype)
        remove_unused_initializers(self.graph)


def convert_to_half(graph: ir.Graph, dtype: DType, opset: int) -> None:
    """The graph's float32 inputs and outputs get ``dtype`` too."""
    _Narrowing(graph, dtype, opset).convert_graph()
