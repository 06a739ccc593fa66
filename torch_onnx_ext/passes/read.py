"""From an ``onnx_ir`` model, whoever wrote it, to terms."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.passes.common

from ..shapes.expr import Dim, symbol
from ..shapes.graph import Body, Check, DType, Node, Origin, Term, is_static
from ..shapes.schemas import MOVED_ATTRIBUTES, schema_of
from . import control
from .builder import Builder
from .checks import is_runtime_check
from .expansion import check_function_expansion, check_nesting

_PLAIN = {ir.AttributeType[name] for name in "INT FLOAT STRING TENSOR INTS FLOATS STRINGS".split()}


class Reader:
    """``terms`` ends up with a term for each value that was read."""

    def __init__(self, model: ir.Model, depth: int = 0, origin: Origin | None = None) -> None:
        self.model, self.depth, self.origin = model, depth, origin
        self.terms: dict[ir.Value, Term] = {}
        self.call_attributes: Mapping[str, ir.Attr] = {}
        self.root = self

    def read_model(self, builder: Builder) -> Body:
        check_function_expansion(self.model)
        graph = self.model.graph
        for value in (*graph.inputs, *graph.outputs):
            builder.symbols.taken.update(str(dim) for dim in value.shape or ())
        # Before IR version 4 every initializer had to be listed as an input.
        inputs = [v for v in graph.inputs if self.model.ir_version >= 4 or v.const_value is None]
        params = [self._param(builder, value) for value in inputs]
        self.terms.update(zip(inputs, params))
        return builder.body(params, self.read(builder, graph, []))

    def read(self, builder: Builder, graph: Any, params: Sequence[Any]) -> list[Term]:
        check_nesting(self.depth)
        self.terms.update(zip(graph.inputs, params))
        self.depth += 1
        for node in _live_nodes(graph) if builder.rewrite else graph:
            builder.origin = self.origin or Origin((node.name or "").rpartition("/")[0], node=node)
            self.terms.update(zip(node.outputs, self._read_node(builder, node)))
        self.depth -= 1
        return [self._term(builder, value) for value in graph.outputs]

    def _param(self, builder: Builder, value: ir.Value) -> Term:
        def dimension(dim: Any) -> Dim:
            if isinstance(dim, int) and dim >= 0:
                return dim
            named = not isinstance(dim, int) and dim.value not in (None, "", "?")
            return symbol(dim.value) if named else builder.symbols.fresh("axis")

        if not isinstance(value.type, ir.TensorType):
            return Term(value.dtype, name=value.name, container=value.type)
        shape = None if value.shape is None else map(dimension, value.shape)
        return builder.param(value.dtype, shape, value.name)

    def _term(self, builder: Builder, value: ir.Value | None) -> Any:
        if value is None:
            return None
        if value not in self.terms:
            if value.const_value is None:
                raise ValueError(f"the value {value.name!r} is used before any node computes it")
            self.terms[value] = builder.initializer(value.const_value, value.name)
        return self.terms[value]

    def _attributes(self, node: ir.Node) -> dict[str, ir.Attr]:
        found = {
            name: self.call_attributes.get(a.ref_attr_name or "") if a.is_ref() else a
            for name, a in node.attributes.items()
        }
        return {n: ir.Attr(n, a.type, a.value) for n, a in found.items() if a is not None}

    def _read_node(self, builder: Builder, node: ir.Node) -> Sequence[Term]:
        inputs = [self._term(builder, value) for value in node.inputs]
        if is_runtime_check(node):
            return [self._read_check(builder, node, inputs[1])]
        attributes = self._attributes(node) if node.attributes else {}
        if function := self.model.functions.get(node.op_identifier()):
            callee = Reader(self.model, self.depth, self.origin)
            defaults = {n: a for n, a in function.attributes.items() if a.value is not None}
            callee.call_attributes, callee.root = defaults | attributes, self.root
            return callee.read(builder, function, inputs + [None] * len(function.inputs))
        op = f"{node.domain}::{node.op_type}" if node.domain else node.op_type
        attrs = {
            name: _plain(attribute, op, builder.opset) for name, attribute in attributes.items()
        }
        if op == "Constant" and (tensor := _constant(attrs)) is not None:
            return [builder.initializer(tensor, node.outputs[0].name)]
        if any(attribute.type == ir.AttributeType.GRAPH for attribute in attributes.values()):
            results = self._read_control_flow(builder, node, op, inputs, attrs)
            return _adopt_declared_types(results, node.outputs)
        since, names = MOVED_ATTRIBUTES.get(op, (0, ()))
        if builder.opset < since and any(name in attrs for name in names):
            inputs = inputs[:1] + [_moved(builder, inputs[0], n, attributes) for n in names]
            attrs = {name: value for name, value in attrs.items() if name not in names}
        count = len(node.outputs)
        if op in ("Dropout", "MaxPool", "LayerNormalization") and builder.rewrite:
            count = 1 + max((i for i, v in enumerate(node.outputs) if _is_used(v)), default=0)
        outputs = builder.add(op, inputs, attrs, count)
        return _adopt_declared_types(outputs, node.outputs)

    def _read_check(self, builder: Builder, node: ir.Node, fails: Term) -> Term:
        """Past a check its flag is 0, so the nodes that enforce it fold and are written anew."""
        builder.checks.append(Check(fails, node.name or "runtime check"))
        zero, flag = builder.sizes([0]), node.inputs[1]
        if flag is not None and flag.graph is node.graph and flag.producer() is not None:
            self.terms[flag] = zero
        return zero

    def _read_control_flow(
        self, builder: Builder, node: ir.Node, op: str, inputs: list[Any], attrs: dict[str, Any]
    ) -> Sequence[Term]:
        origin = builder.origin

        def subgraph(name: str) -> Any:
            def build(child: Builder, params: Sequence[Term] = ()) -> list[Term]:
                graph = attrs[name].value
                if op == "Loop":
                    _adopt_declared_ranks(params[:2], graph.inputs)
                results = self.read(child, graph, _adopt_declared_types(params, graph.inputs))
                child.origin = origin
                return results

            return build

        if op == "If" and inputs[0].dtype is not None:
            return control.add_if(
                builder, inputs[0], *map(subgraph, ("then_branch", "else_branch"))
            )
        if op == "Loop":
            limit, condition, *initial = inputs
            if limit is not None:
                limit.dtype = DType.INT64  # also where an unknown operator computes it
            results = control.add_loop(builder, limit, condition, initial, subgraph("body"))
            for index in range(len(initial), len(results)):
                self._keep_empty_scan_shape(builder, attrs["body"].value, results[index], index + 1)
            return results
        if op == "Scan" and builder.opset >= 9:
            return control.add_scan(builder, inputs, attrs, subgraph("body"))
        bodies = {}
        for name, value in attrs.items():
            if isinstance(value, ir.Attr) and value.type == ir.AttributeType.GRAPH:
                child = builder.child()
                params = [self._param(child, param) for param in value.value.inputs]
                bodies[name] = child.body(params, subgraph(name)(child, params))
        outputs = [
            Term(v.dtype, container=None if isinstance(v.type, ir.TensorType) else v.type)
            for v in node.outputs
        ]
        return builder.attach(Node(op, tuple(inputs), attrs | bodies, origin), outputs)

    def _keep_empty_scan_shape(
        self, builder: Builder, graph: ir.Graph, stacked: Any, index: int
    ) -> None:
        """After no iteration, runtimes take a scan output's shape from the body's annotation.

        Its constants are written back, but never trusted, since exporters write guesses there.
        """
        body, value = stacked.node.attrs["body"], graph.outputs[index]
        item = body.results[index]
        if is_static(item.shape) or (stacked.shape and builder.facts.at_least(stacked.shape[0], 1)):
            return
        declared = self.root._onnx_shapes.get(value, value.shape)
        if declared is None or (item.shape is not None and item.rank != len(declared)):
            return
        inferred = item.shape or [builder.symbols.fresh("loop") for _ in declared]
        shape = tuple(
            given if isinstance(given, int) and not isinstance(dim, int) else dim
            for dim, given in zip(inferred, declared)
        )
        if shape != item.shape:
            node = Node("Identity", (item,), {}, Origin(builder.origin.scope))
            (body.results[index],) = builder.attach(node, [Term(item.dtype, shape)])
            if value.producer() is not None and value.graph is graph:
                self.terms[value] = body.results[index]

    @functools.cached_property
    def _onnx_shapes(self) -> dict[ir.Value, ir.Shape | None]:
        """The subgraphs' output shapes as a runtime sees them, after onnx's own inference."""
        copy = self.model.clone()
        ir.passes.common.ShapeInferencePass(False, False, False)(copy)
        return {
            value: inferred.shape
            for graph, other in zip(self.model.graph.subgraphs(), copy.graph.subgraphs())
            for value, inferred in zip(graph.outputs, other.outputs)
        }


def _adopt_declared_types(terms: Sequence[Term], values: Sequence[ir.Value]) -> Sequence[Term]:
    """Where inference has no type, the declared one is used. Declared sizes may be guesses."""
    for term, value in zip(terms, values):
        if term.dtype is None and term.container is None and value.type is not None:
            term.dtype = value.dtype
            term.container = None if isinstance(value.type, ir.TensorType) else value.type
    return terms


def _adopt_declared_ranks(params: Sequence[Term], values: Sequence[ir.Value]) -> None:
    """A Loop passes its index and condition with rank 1 to a body that declares them so."""
    for term, value in zip(params, values):
        if value.shape is not None and len(value.shape) > 0:
            term.shape = (1,)
            term.data = None if term.data is None else term.data.reshape(1)


def _is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def _live_nodes(graph: Any) -> list[ir.Node]:
    """A dead node need not be able to run, so nothing may be learned from it."""
    live: dict[ir.Node, None] = {}
    for node in reversed(graph):
        for value in node.outputs:
            if (
                value in graph.outputs
                if value.is_graph_output()
                else any(user in live or user.graph is not node.graph for user, _ in value.uses())
            ):
                live[node] = None
    return list(reversed(live))


def _plain(attribute: ir.Attr, op: str, opset: int) -> Any:
    """A Python value, unless that would lose the attribute's type."""
    value = attribute.value
    empty = isinstance(value, list | tuple) and not value
    if attribute.type not in _PLAIN or (empty and schema_of(op, opset) is None):
        return attribute
    return tuple(value) if isinstance(value, list) else value


def _constant(attrs: dict[str, Any]) -> Any:
    ((name, value),) = attrs.items()
    if name.startswith(("value_int", "value_float")):
        return ir.Tensor(np.array(value, np.int64 if "int" in name else np.float32))
    return value if name == "value" else None


def _moved(builder: Builder, x: Term, name: str, attributes: dict[str, ir.Attr]) -> Term | None:
    if name not in attributes:
        return None
    value = attributes[name].value
    if isinstance(value, float):
        return builder.constant(value, x.dtype or DType.FLOAT)
    return builder.constant(np.reshape(value, -1), DType.INT64)
