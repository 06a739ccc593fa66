"""Runs a symbolic written for PyTorch's exporter on one node, and reads back its nodes."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import onnx
import onnx_ir as ir
import onnx_ir.tensor_adapters as adapters
import torch

from ..errors import Unsupported
from ..passes.read import Reader
from ..shapes.expr import Expr, NeedsConstant
from ..shapes.graph import Term
from ..shapes.real import Real
from ..support import registry, torch_adapter

if TYPE_CHECKING:
    from .context import Context

_FUNCTION = "torch_onnx_ext::autograd_function"
# Symbolics read small constants as attributes; larger ones stay out of PyTorch's passes.
_INLINED = 16


class _OneNode:
    def __init__(self, g: Context) -> None:
        self.g, self.graph = g, torch_adapter.new_graph()
        self.terms: list[Term] = []
        self.numbers: list[Expr | Real] = []

    def value(self, arg: Any) -> Any:
        graph = self.graph
        if isinstance(arg, list):
            items = list(map(self.value, arg))
            kind = "Tensor" if any(isinstance(a, Term) for a in arg) else "Int"
            kind = "Float" if any(isinstance(a, float | Real) for a in arg) else kind
            node = graph.insertNode(graph.create("prim::ListConstruct", items))
            return node.output().setType(torch_adapter.jit_type(kind))
        if isinstance(arg, Expr | Real):
            self.numbers.append(arg)
            arg = self.g.builder.sizes(
                arg, ir.DataType.INT64 if isinstance(arg, Expr) else ir.DataType.DOUBLE
            )
        if not isinstance(arg, Term):
            return graph.insertConstant(arg)
        if arg.name is None and (array := arg.small_array(_INLINED)) is not None:
            return graph.insertConstant(torch.from_numpy(array.copy()))
        self.terms.append(arg)
        sizes = [dim if isinstance(dim, int) else None for dim in arg.shape]
        type_ = torch_adapter.jit_type((adapters.to_torch_dtype(arg.dtype), sizes))
        return graph.addInput().setType(type_).setDebugName(f"bridged_{len(self.terms) - 1}")

    def convert(
        self, name: str, function: Callable[..., Any], args: list[Any], as_list: bool
    ) -> list[Term]:
        g, graph = self.g, self.graph
        node = graph.insertNode(
            graph.create(name, list(map(self.value, args)), 1 if as_list else g.count)
        )
        if as_list:
            node.output().setType(torch_adapter.jit_type("Tensor"))
            node = graph.insertNode(graph.create("prim::ListUnpack", [node.output()], g.count))
        for output, type_ in zip(node.outputs(), g.types):
            output.setType(torch_adapter.jit_type((type_.dtype, [None] * type_.rank)))
            graph.registerOutput(output)
        opset = min(g.opset, torch_adapter.newest_stock_opset())
        # PyTorch dispatches on its global opset, which an earlier export may have left behind.
        is_training = torch_adapter.exporter_globals().export_training
        try:
            with (
                torch_adapter.exporting(opset, is_training),
                registry.force_dispatch(name, function, opset),
            ):
                data = torch_adapter.graph_to_onnx(graph, opset, dict(g.settings.custom_opsets))
        except Exception as error:
            if self.numbers:  # most likely it wanted one of them as an attribute
                raise NeedsConstant(self.numbers[0]) from error
            reason = str(error).strip().partition("\n")[0].partition("[Caused by")[0].strip()
            raise Unsupported(f"its symbolic raised {type(error).__name__}: {reason}") from error
        return self._read(ir.serde.deserialize_model(onnx.load_from_string(data)))

    def _read(self, model: ir.Model) -> list[Term]:
        g, origin = self.g, self.g.builder.origin
        for node in model.graph.all_nodes():
            if node.domain in ("aten", "prim", "org.pytorch.aten", "org.pytorch.prim"):
                raise Unsupported(f"its symbolic leaves {node.op_type} untranslated")
        g.settings.domains.update({d: v for d, v in model.opset_imports.items() if d})
        params = [
            self.terms[int(str(value.name).rpartition("_")[2])] for value in model.graph.inputs
        ]
        results = Reader(model, origin=origin).read(g.builder, model.graph, params)
        g.builder.origin = origin
        return results


def _is_list_result(name: str) -> bool:
    namespace, op = name.split("::")
    packet = getattr(getattr(torch.ops, namespace), op)
    returns = getattr(packet, packet.overloads()[0])._schema.returns
    return len(returns) == 1 and "List" in str(returns[0].type)


@functools.lru_cache(maxsize=256)
def of_operator(name: str, function: Callable[..., Any]) -> Any:
    def translate(g: Context, args: Mapping[str, Any]) -> list[Term]:
        return _OneNode(g).convert(name, function, list(args.values()), _is_list_result(name))

    return translate


@functools.lru_cache(maxsize=256)
def of_autograd_function(function: Callable[..., Any]) -> Any:
    """Its symbolic takes tensors as values, and everything else as it was passed."""

    def translate(g: Context, args: Mapping[str, Any]) -> list[Term]:
        traced = [name for name, arg in args.items() if isinstance(arg, Term | Expr | Real)]

        def call(context: Any, *values: Any) -> Any:
            return function(context, *({**args} | dict(zip(traced, values))).values())

        return _OneNode(g).convert(_FUNCTION, call, [args[name] for name in traced], False)

    return translate
