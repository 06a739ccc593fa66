"""From terms to an ``onnx_ir`` graph, with every value named and annotated."""

import functools
from collections import ChainMap
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import UntranslatableError
from ..shapes import expr, text
from ..shapes.expr import Dim
from ..shapes.facts import Facts
from ..shapes.graph import ALIAS, SIZES, Body, DType, Node, Origin, Term, objects
from ..shapes.infer import Symbols
from ..shapes.schemas import first_opset, make_attributes, schema_of
from .checks import CheckWriter
from .opsets import standard_form
from .reshape_targets import best_target, spell_out_empty_axes
from .sizes import SizeWriter

SOURCE_KEY = "source"
_MAX_DECLARED_DEPENDENTS = 4


class Annotator:
    """Writes a term's type onto a value."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self.dimension = functools.cache(self._dimension)

    def _dimension(self, dim: Dim) -> int | ir.SymbolicDim:
        if isinstance(dim, int):
            return dim if dim >= 0 else ir.SymbolicDim(None)
        readable = text.is_arithmetic(dim)
        return ir.SymbolicDim(text.dimension(dim) if readable else self._symbols.name("size"))

    def annotate(self, value: ir.Value, term: Term) -> ir.Value:
        if term.container is not None:
            value.type = term.container
        elif term.dtype is not None:
            value.type = ir.TensorType(term.dtype)
            value.shape = None if term.shape is None else ir.Shape(map(self.dimension, term.shape))
        return value


class _Shared:
    """What the main graph and its subgraphs have in common."""

    def __init__(self, symbols: Symbols, opset: int, reserved: Iterable[str]) -> None:
        self.symbols, self.opset, self.annotator = symbols, opset, Annotator(symbols)
        self.initializers: dict[Any, ir.Value] = {}
        self.cones: dict[Body, tuple[list[Node], list[Term]]] = {}
        self._value_names = dict.fromkeys(reserved, 0)
        self._node_names: dict[str, int] = {}

    def name(self, wanted: str, for_node: bool = False) -> str:
        taken, name = self._node_names if for_node else self._value_names, wanted
        while name in taken:
            taken[wanted] += 1
            name = f"{wanted}_{taken[wanted]}"
        taken[name] = 0
        return name

    def cone(self, body: Body) -> tuple[list[Node], list[Term]]:
        """The nodes that a body needs of its own, and what it reads from outside."""
        if body not in self.cones:
            nodes: dict[Node, None] = {}
            captured: dict[Term, None] = {}
            pending = [*body.results, *(check.fails for check in body.checks)]
            while pending:
                term = pending.pop()
                node = term.node
                if node is None or node in nodes:
                    continue
                if node.order < body.start and node.op != SIZES:
                    captured[term] = None
                    continue
                nodes[node] = None
                pending += list_dependencies(node, self.symbols)
                for inner in node.bodies:
                    pending += self.cone(inner)[1]
            self.cones[body] = [node for node in nodes if node.op != SIZES], list(captured)
        return self.cones[body]


def list_dependencies(node: Node, symbols: Symbols) -> list[Term]:
    """The terms that writing ``node`` may read."""
    if not _has_known_target(node):
        return list(filter(None, node.inputs))
    used = expr.symbols_of([*node.outputs[0].shape, *node.inputs[1].data])
    return [node.inputs[0], *map(symbols.source, sorted(used, key=repr))]


def _has_known_target(node: Node) -> bool:
    return (
        node.op in ("Reshape", "Expand")
        and node.inputs[0].shape is not None
        and node.inputs[1].data is not None
        and node.outputs[0].shape is not None
    )


class GraphWriter:
    def __init__(self, shared: _Shared, body: Body, parent: GraphWriter | None = None) -> None:
        self.shared, self.body, self.facts = shared, body, body.facts
        self.opset, self.symbols = shared.opset, shared.symbols
        self.values: ChainMap[Term, ir.Value] = parent.values.new_child() if parent else ChainMap()
        self.sizes: SizeWriter = SizeWriter(self, parent.sizes if parent else None)
        self.nodes: list[ir.Node] = []
        self.origin = Origin()
        self.checks = CheckWriter(self) if body.checks else None

    def write(self, name: str, output_names: Sequence[str] | None = None) -> ir.Graph:
        inputs = []
        for param in self.body.params:
            given = param.name if output_names is not None else None
            value = ir.Value(name=given or self.shared.name(param.name or f"{name}_input"))
            inputs.append(self._define(param, value))
        steps = self.body.schedule
        if steps is None:
            steps = [*self.shared.cone(self.body)[0], *self.body.checks]
            steps.sort(key=lambda step: step.order)
        unwritten_checks = sum(not check.is_declared for check in self.body.checks)
        for step in steps:
            # The body's facts may assume a check's condition, so they cannot help to compute it.
            self.sizes.facts = Facts() if unwritten_checks else self.facts
            if isinstance(step, Node):
                self._write_node(step)
            elif self.checks:
                self.checks.write_check(self.value(step.fails), step.message)
                unwritten_checks -= not step.is_declared
        self.sizes.facts = self.facts
        outputs = [self.value(term) for term in self.body.results]
        if self.checks and output_names is None:
            outputs = self.checks.schedule_outputs(outputs)
        elif self.checks:
            # Invalidating copies, which for the tensors of a returned cache would slow every step.
            is_declared = all(check.is_declared for check in self.body.checks)
            count = _MAX_DECLARED_DEPENDENTS if is_declared else len(outputs)
            outputs[:count] = self.checks.invalidate_outputs(outputs[:count], count < len(outputs))
        own = {value for node in self.nodes for value in node.outputs}
        for index, value in enumerate(outputs):
            if output_names is None:  # older opsets have no Identity for a sequence
                is_passed_on = value in inputs and not isinstance(value.type, ir.TensorType)
            else:
                is_passed_on = output_names[index] == value.name
            if output_names and (first := output_names.index(output_names[index])) < index:
                outputs[index] = outputs[first]
            elif value in own:
                own.remove(value)
            elif not is_passed_on:
                outputs[index] = self.op("Identity", value, dtype=None, shape=value.shape)
                outputs[index].type = value.type
        for value, output_name in zip(outputs, output_names or ()):
            value.name = output_name
        for value, term in zip(outputs, self.body.results if output_names else ()):
            if term.shape is None and term.container is None and term.element is not None:
                self.shared.annotator.annotate(value, Term(term.dtype, term.element))
        return ir.Graph(inputs, outputs, nodes=self.nodes, name=name)

    def value(self, term: Term) -> ir.Value:
        if term.tensor is not None:
            return self._initializer(term, term.tensor, term.name)
        if term.node is not None and term.node.op == SIZES:
            return self.sizes.tensor(term.node.attrs["values"], term.dtype)
        return self.values[term]

    def constant(self, array: np.ndarray) -> ir.Value:
        return self._initializer(
            (array.dtype, array.shape, array.tobytes()), ir.Tensor(array), None
        )

    def op(self, op: str, *inputs: ir.Value, dtype: Any, shape: Any, **attrs: Any) -> ir.Value:
        """A node that no term stands for."""
        if schema_of(op, self.opset) is None:
            raise UntranslatableError(
                f"Computing a size needs opset {first_opset(op)}, for {op} ({self.origin.line})."
            )
        self.nodes.append(self._make_node(op, inputs, attrs, 1, Origin(self.origin.scope)))
        (output,) = self.nodes[-1].outputs
        output.type = None if dtype is None else ir.TensorType(dtype)
        output.shape = None if shape is None else ir.Shape(shape)
        return output

    def _initializer(self, key: Any, tensor: Any, name: str | None) -> ir.Value:
        if key not in self.shared.initializers:
            self.shared.initializers[key] = ir.Value(
                name=self.shared.name(name or "const"),
                type=ir.TensorType(tensor.dtype),
                shape=ir.Shape(tensor.shape),
                const_value=tensor,
            )
        return self.shared.initializers[key]

    def _define(self, term: Term, value: ir.Value) -> ir.Value:
        self.values[term] = self.shared.annotator.annotate(value, term)
        self.sizes.observe(value, term.shape)
        return value

    def _define_alias(self, term: Term, value: ir.Value) -> None:
        """Only the dimensions that ``term`` introduces may be read from ``value``."""
        self.values[term] = value
        own = [
            dim if self.symbols.axis_of.get(getattr(dim, "atom", None)) == (term, axis) else -1  # type: ignore[arg-type]
            for axis, dim in enumerate(term.shape or ())
        ]
        self.sizes.observe(value, tuple(own))

    def _append(self, op: str, inputs: Any, attrs: Any, count: int, origin: Origin) -> ir.Node:
        node = self._make_node(op, inputs, attrs, count, origin)
        if self.checks:
            self.checks.schedule_node(node)
        self.nodes.append(node)
        return node

    def _make_node(self, op: str, inputs: Any, attrs: Any, count: int, origin: Origin) -> ir.Node:
        domain, _, op_type = op.rpartition("::")
        old = origin.node if origin.node is not None and origin.node.op_type == op_type else None
        name = self.shared.name(old and old.name or f"{origin.scope}/{op_type}", for_node=True)
        kept = [value.name for value in old.outputs] if old else []
        names = [*kept, *[None] * count][:count]
        outputs = [
            ir.Value(name=self.shared.name(given or f"{name}_output_{index}"))
            for index, given in enumerate(names)
        ]
        attributes = make_attributes(op, attrs, self.opset) if attrs else ()
        node = ir.Node(domain, op_type, inputs, attributes, outputs=outputs, name=name)
        if origin.line:
            node.meta[SOURCE_KEY] = origin.line
        if old is not None:
            node.doc_string = old.doc_string
            node.metadata_props.update(old.metadata_props)
        return node

    def _write_node(self, node: Node) -> None:
        if node.op == ALIAS:
            return self._define_alias(node.outputs[0], self.value(node.inputs[0]))
        self.origin = node.origin
        terms, attrs = standard_form(node, self.opset)
        if _has_known_target(node) and (written := self._write_with_best_target(node)):
            outputs: Sequence[ir.Value] = [written]
        else:
            inputs = [None if term is None else self.value(term) for term in terms]
            attrs = {
                name: GraphWriter(self.shared, v, self).write(name) if isinstance(v, Body) else v
                for name, v in attrs.items()
            }
            outputs = self._append(node.op, inputs, attrs, len(node.outputs), node.origin).outputs
        for term, value in zip(node.outputs, outputs):
            self._define(term, value)

    def _write_with_best_target(self, node: Node) -> ir.Value | None:
        source, shape = node.inputs[0].shape, node.outputs[0].shape
        if not all(self.symbols.source(s).node is not node for s in expr.symbols_of(shape)):
            return None
        x = self.value(node.inputs[0])

        def write(op: str, x: ir.Value, target: Sequence[Dim], **attrs: Any) -> ir.Value:
            inputs = [x, self.sizes.tensor(objects(target), DType.INT64)]
            return self._append(op, inputs, attrs, 1, node.origin).outputs[0]

        if node.op == "Expand":
            padded = [*[1] * (len(shape) - len(source)), *source]
            return write("Expand", x, [1 if a == b else b for a, b in zip(padded, shape)])
        if node.inputs[1].tensor is not None and not node.attrs.get("allowzero"):
            return None
        if found := best_target(self.facts, source, shape, self.opset):
            return write("Reshape", x, found[0], **({"allowzero": 1} if found[1] else {}))
        if not node.attrs.get("allowzero"):
            return write(
                "Reshape", x, spell_out_empty_axes(self.facts, source, node.inputs[1].data)
            )
        # Without allowzero: the first 0 is left to -1, and later ones pass through 1.
        target: list[Dim] = []
        nonempty: Dim = 1
        for dim in shape:
            empty = self.facts.simplify(expr.eq(dim, 0))
            target.append(dim + empty * (1 - 2 * nonempty))
            nonempty = nonempty * (1 - empty)
        result = write("Reshape", x, target)
        if sum(not self.facts.at_least(dim, 1) for dim in shape) < 2:
            return result
        dims = tuple(d if self.facts.at_least(d, 1) else self.symbols.fresh("size") for d in shape)
        self.shared.annotator.annotate(result, Term(node.outputs[0].dtype, dims))
        return write("Expand", result, shape)


def write_graph(
    body: Body, symbols: Symbols, opset: int, output_names: Sequence[str], name: str = "main_graph"
) -> ir.Graph:
    reserved = [*(param.name or "" for param in body.params), *output_names]
    shared = _Shared(symbols, opset, reserved)
    graph = GraphWriter(shared, body).write(name, output_names)
    for value in shared.initializers.values():
        if value.uses():
            graph.initializers.add(value)
    return graph
