"""Edits of a written graph."""

import itertools
from typing import Any

import numpy as np
import onnx_ir as ir

from .fold_weights import is_constant


def read_constant(value: ir.Value | None) -> np.ndarray | None:
    return value.const_value.numpy() if is_constant(value) else None  # type: ignore[union-attr]


class GraphEditor:
    """Adds nodes before ``anchor``, with names that are derived from its own."""

    def __init__(self, anchor: ir.Node) -> None:
        assert isinstance(anchor.graph, ir.Graph)
        self.anchor, self.graph = anchor, anchor.graph
        self._counter = anchor.meta.setdefault("edits", itertools.count())

    def _create_name(self, kind: str) -> str:
        return f"{self.anchor.name}.{kind}_{next(self._counter)}"

    def add_constant(self, data: Any) -> ir.Value:
        tensor: Any = data if isinstance(data, ir.LazyTensor) else ir.tensor(np.asarray(data))
        value = ir.val(self._create_name("const"), tensor.dtype, tensor.shape, const_value=tensor)
        self.graph.initializers.add(value)
        return value

    def add_node(self, op: str, inputs: Any, count: int = 1, **attributes: Any) -> ir.Node:
        """``op`` may start with ``domain::``. An input that is not a value becomes a constant."""
        domain, _, op_type = op.rpartition("::")
        name = self._create_name(op_type)
        values = [
            x if x is None or isinstance(x, ir.Value) else self.add_constant(x) for x in inputs
        ]
        outputs = [ir.val(f"{name}_output_{index}") for index in range(count)]
        node = ir.node(op_type, values, attributes, domain=domain, outputs=outputs, name=name)
        self.anchor.prepend(node)
        return node

    def add(
        self,
        op: str,
        *inputs: Any,
        like: Any,
        shape: Any = None,
        dtype: Any = None,
        **attributes: Any,
    ) -> ir.Value:
        """The one result has the type of ``like``, except for a given ``shape`` or ``dtype``."""
        (output,) = self.add_node(op, inputs, **attributes).outputs
        output.type = ir.TensorType(dtype or like.dtype)
        output.shape = like.shape if shape is None else ir.Shape(shape)
        return output

    def replace(self, old: ir.Value, new: ir.Value) -> None:
        """Also removes the nodes that only ``old`` needed."""
        if old.is_graph_output():
            old.name, new.name = new.name, old.name
        old.replace_all_uses_with(new, replace_graph_outputs=True)
        pending = [old.producer()]
        while pending:
            node = pending.pop()
            if (
                node
                and node.graph
                and not any(v.uses() or v.is_graph_output() for v in node.outputs)
            ):
                if node is not self.anchor or old in node.outputs:
                    pending += [value.producer() for value in node.inputs if value is not None]
                    node.graph.remove(node, safe=True)
