"""Finds the outputs of a graph that depend on certain nodes."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import onnx_ir as ir

from ..shapes.schemas import RANDOM

# The index of the first input whose values determine the shape of a result.
_FIRST_SHAPE_OPERAND = {
    **dict.fromkeys("NonZero Unique NonMaxSuppression Range ConstantOfShape Loop".split(), 0),
    **dict.fromkeys("Reshape Expand Tile Slice Pad Split TopK Resize Compress OneHot".split(), 1),
}


class DependentOutputs(NamedTuple):
    """Indices of the outputs whose values, and whose shapes, are dependent."""

    values: set[int]
    shapes: set[int]


def find_random_outputs(model: ir.Model) -> DependentOutputs:
    return _Propagation(model, _is_random, has_dependent_shape=False).find_outputs()


def find_outputs_of_custom_operators(model: ir.Model) -> set[int]:
    def is_custom(node: ir.Node) -> bool:
        return bool(node.domain) and node.op_identifier() not in model.functions

    return _Propagation(model, is_custom, has_dependent_shape=True).find_outputs().values


def _is_random(node: ir.Node) -> bool:
    if node.domain or node.op_type not in RANDOM:
        return False
    if node.op_type != "Dropout":
        return True
    if len(node.inputs) < 3 or (training_mode := node.inputs[2]) is None:
        return False
    constant = ir.convenience.get_const_tensor(training_mode)
    return constant is None or bool(constant.numpy().any())


class _Propagation:
    """``has_dependent_shape``: whether that holds for the results of a source node itself."""

    def __init__(
        self, model: ir.Model, is_source: Callable[[ir.Node], bool], has_dependent_shape: bool
    ) -> None:
        self._model, self._is_source = model, is_source
        self._has_dependent_shape = has_dependent_shape
        self._values: set[ir.Value | None] = set()
        self._shapes: set[ir.Value | None] = set()

    def find_outputs(self) -> DependentOutputs:
        bodies: list[ir.Graph | ir.Function] = [self._model.graph, *self._model.functions.values()]
        if any(self._is_source(node) for body in bodies for node in body.all_nodes()):
            self._visit_nodes(self._model.graph)
        outputs = list(enumerate(self._model.graph.outputs))
        return DependentOutputs(
            *({i for i, value in outputs if value in s} for s in (self._values, self._shapes))
        )

    def _visit_nodes(self, nodes: Iterable[ir.Node]) -> None:
        for node in nodes:
            if function := self._model.functions.get(node.op_identifier()):
                self._copy_marks(node.inputs, function.inputs)
                self._visit_nodes(function)
                self._copy_marks(function.outputs, node.outputs)
            else:
                self._visit_operator(node)

    def _visit_operator(self, node: ir.Node) -> None:
        operands = list(node.inputs)
        for attribute in node.attributes.values():
            if attribute.type == ir.AttributeType.GRAPH:
                self._visit_nodes(attribute.value)
                if node.op_type == "If":
                    self._copy_marks(attribute.value.outputs, node.outputs)
                else:
                    operands += list(attribute.value.outputs)
        first = 0 if node.op_type == "If" else _FIRST_SHAPE_OPERAND.get(node.op_type, len(operands))
        is_source = self._is_source(node)
        if (
            (is_source and self._has_dependent_shape)
            or not self._shapes.isdisjoint(operands)
            or not self._values.isdisjoint(operands[first:])
        ):
            self._shapes.update(node.outputs)
            self._values.update(node.outputs)
        elif is_source or not (
            node.op_type in ("Shape", "Size") or self._values.isdisjoint(operands)
        ):
            self._values.update(node.outputs)

    def _copy_marks(self, sources: Iterable[ir.Value | None], targets: Iterable[ir.Value]) -> None:
        for source, target in zip(sources, targets):
            for marked in (self._values, self._shapes):
                if source in marked:
                    marked.add(target)
