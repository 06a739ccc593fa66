"""Runs one of our translations as a symbolic of PyTorch's TorchScript exporter.

The inverse of ``bridge.py``. The node's inputs become the parameters of a small graph, the
translation builds that graph, and its nodes are appended to PyTorch's graph.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from ...errors import Unsupported, UntranslatableError
from ...passes.write import write_graph
from ...shapes.expr import NeedsConstant
from ...shapes.graph import Term
from .. import lookup
from ..context import Context, Settings
from .arguments import ArgumentReader
from .emission import emit_graph
from .inference import JitNode, JitValue, get_inference

_BROADCASTING = ("aten::floor_divide", "aten::slice_scatter", "aten::select_scatter")


@dataclass(frozen=True)
class _ResultType:
    """The dtype and rank of a traced result. A scripted graph may record neither."""

    value: JitValue
    # The operator's data, whose promotion is the result's type wherever a translation asks.
    operands: Sequence[Term]

    @property
    def dtype(self) -> torch.dtype:
        if (dtype := self.value.type().dtype()) is not None:
            return dtype
        if not self.operands:
            raise Unsupported("the result's dtype is unknown")
        samples = [torch.ones([1] * x.rank, dtype=to_torch_dtype(x.dtype)) for x in self.operands]
        return functools.reduce(torch.mul, samples).dtype

    @property
    def rank(self) -> int:
        if (rank := self.value.type().dim()) is None and self.value.node().kind() in _BROADCASTING:
            return max(x.rank for x in self.operands)
        if rank is None and self.value.node().kind() == "aten::column_stack":
            return max(2, *(x.rank for x in self.operands))
        if rank is None:
            raise Unsupported("the result's rank is unknown")
        return rank

    @property
    def traced_shape(self) -> list[int] | None:
        """For runtime checks only: these sizes need not hold for other inputs."""
        return self.value.type().sizes()


def translate_node(
    name: str, g: Any, inputs: Sequence[JitValue], attributes: Mapping[str, Any]
) -> JitValue | list[JitValue]:
    """Translates ``g.original_node``. Raises Unsupported, with no node added, if it cannot."""
    node, inference = g.original_node, get_inference(g)
    results, is_list = _find_results(node)
    reader = ArgumentReader(inference)
    if name == "prim::ConstantChunk":
        name, arguments = "aten::chunk", {"self": reader.read_tensor(inputs[0]), **attributes}
    else:
        arguments = reader.bind_arguments(name, list(node.inputs()), inputs)
    translation = lookup.own(name, g.opset)
    assert translation is not None, name
    data = [arguments.get(key) for key in ("self", "other")] + arguments.get("tensors", [])
    operands = [x for x in data if isinstance(x, Term)]
    types = [_ResultType(x, operands) for x in results]
    context = Context(reader.builder, Settings(g.opset), types)
    try:
        translated = translation(context, arguments | {"is_count_traced": True})
        terms = translated if isinstance(translated, list) else [translated]
        if len(terms) != len(results):
            raise Unsupported(f"the translation has {len(terms)} results, not {len(results)}")
        body = reader.builder.body(list(reader.parameters.values()), terms)
        names = [f"result_{index}" for index in range(len(terms))]
        graph = write_graph(body, reader.builder.symbols, g.opset, names)
    except (NeedsConstant, UntranslatableError) as error:
        raise Unsupported("a size must be a constant at this opset") from error
    outputs = emit_graph(g, graph, list(reader.parameters), inference)
    if is_list:
        return g.op("prim::ListConstruct", *outputs).setType(node.output().type())
    return outputs


def _find_results(node: JitNode) -> tuple[list[JitValue], bool]:
    """The node's tensor results, and whether it returns them as one list."""
    outputs = list(node.outputs())
    if not outputs or outputs[0].type().kind() != "ListType":
        return outputs, False
    for use in outputs[0].uses():
        if use.user.kind() == "prim::ListUnpack" and len(outputs[0].uses()) == 1:
            return list(use.user.outputs()), True
    raise Unsupported("the length of the result is not fixed")
