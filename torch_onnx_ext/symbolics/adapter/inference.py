"""Infers shapes for the ONNX graph that PyTorch's exporter is building.

The sizes in TorchScript types cannot be trusted: where PyTorch's inference fails, it copies them
from the traced example. Only graph inputs and constants are read; all other sizes are derived.
"""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir
import onnx_ir.tensor_adapters as adapters
import torch

from ...passes.builder import Builder
from ...passes.read import Reader
from ...shapes.graph import DType, Term
from ...support import torch_adapter

type JitValue = Any
type JitNode = Any
_CACHE_KEY = "torch_onnx_ext.inference"


def get_inference(g: Any) -> ShapeInference:
    """The instance for the current export, cached in ``g.env``, which lives as long as that."""
    if _CACHE_KEY not in g.env:
        g.env[_CACHE_KEY] = ShapeInference(g.graph, g.opset)
    return g.env[_CACHE_KEY]


def get_dtype(value: JitValue) -> DType | None:
    """None unless ``value`` is a real, unquantized tensor of known dtype."""
    dtype = value.type().dtype() if value.type().kind() == "TensorType" else None
    if dtype is None or dtype.is_complex:
        return None
    try:
        return adapters.from_torch_dtype(dtype)
    except TypeError:
        return None


class ShapeInference:
    """Maps TorchScript values to terms. A term's shape is None if its rank may vary."""

    def __init__(self, graph: Any, opset: int) -> None:
        self.builder = Builder(opset, rewrite=False)
        self._main_block = graph.block()
        self._terms: dict[JitValue, Term] = {}
        has_dynamic_axes_applied = torch_adapter.exporter_globals().onnx_shape_inference
        for value in graph.inputs():
            self._terms[value] = self._create_term(value, has_dynamic_axes_applied)

    def infer_term(self, value: JitValue) -> Term:
        # Iterative, since a chain of producers can exceed the recursion limit.
        pending = [value]
        while pending:
            node = pending[-1].node()
            if pending[-1] in self._terms:
                pending.pop()
            elif missing := [x for x in node.inputs() if x not in self._terms]:
                pending += missing
            else:
                self._terms.update(zip(node.outputs(), self._infer_outputs(node)))
        return self._terms[value]

    def _create_term(self, value: JitValue, use_sizes: bool = False) -> Term:
        sizes = value.type().varyingSizes() if value.type().kind() == "TensorType" else None
        shape = sizes and [
            size if use_sizes and size is not None else self.builder.symbols.fresh("size")
            for size in sizes
        ]
        return self.builder.param(get_dtype(value), shape)

    def _infer_outputs(self, node: JitNode) -> list[Term]:
        inputs = [self._terms[value] for value in node.inputs()]
        inferred = self._apply_rule(node, inputs)
        has_variable_rank = _may_vary_rank(node) or any(
            term.shape is None and term.dtype is not None for term in inputs
        )
        terms = []
        for value, term in zip(node.outputs(), inferred or [Term()] * node.outputsSize()):
            dtype = get_dtype(value) or term.dtype
            if term.shape is None:
                term = Term(dtype) if has_variable_rank else self._create_term(value)
            elif term.dtype != dtype:
                # PyTorch inserts the casts for mixed dtypes later, so only the shape is valid.
                term = self.builder.param(dtype, term.shape)
            terms.append(term)
        return terms

    def _apply_rule(self, node: JitNode, inputs: list[Term]) -> Sequence[Term] | None:
        domain, _, op_type = node.kind().partition("::")
        # The preconditions of a node in a subgraph hold only when that subgraph runs.
        is_conditional = node.owningBlock() != self._main_block and op_type != "Constant"
        if domain != "onnx" or is_conditional or any(node.blocks()):
            return None
        values = [None if value.node().mustBeNone() else ir.Value() for value in node.inputs()]
        attributes = _read_attributes(node)
        if attributes is None:
            return None
        copy = ir.node(op_type, values, attributes, num_outputs=node.outputsSize())
        graph = ir.Graph([value for value in values if value], copy.outputs, nodes=[copy])
        parameters = [term for value, term in zip(values, inputs) if value]
        return Reader(ir.Model(graph, ir_version=10)).read(self.builder, graph, parameters)


def _may_vary_rank(node: JitNode) -> bool:
    """These two are how PyTorch exports ``squeeze`` on an axis of unknown size."""
    if node.kind() == "onnx::If":
        then_ranks, else_ranks = (
            [x.type().dim() if x.type().kind() == "TensorType" else None for x in block.outputs()]
            for block in node.blocks()
        )
        return then_ranks != else_ranks
    return node.kind() == "onnx::Squeeze" and node.inputsSize() == 1 and not node.hasAttributes()


def _read_attributes(node: JitNode) -> dict[str, Any] | None:
    """None if an attribute has no counterpart in ``onnx_ir``."""
    attributes = {}
    for name in node.attributeNames():
        kind = node.kindOf(name)
        if kind not in ("i", "is", "f", "fs", "s", "t"):
            return None
        value = torch_adapter.get_node_attribute(node, name)
        if isinstance(value, torch.Tensor):
            if value.is_quantized or value.layout != torch.strided:
                return None
            value = adapters.TorchTensor(value.detach())
        elif value == []:
            value = ir.AttrInt64s(name, []) if kind == "is" else ir.AttrFloat32s(name, [])
        attributes[name] = value
    return attributes
