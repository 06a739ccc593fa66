"""Inference for one node: our rule if there is one, otherwise onnx's own."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from .expr import Atom, Dim, Expr, either, eq, symbol
from .facts import Facts
from .graph import TRACKED_ELEMENTS, Body, DType, Node, Shape, Term, is_static, objects
from .precision import is_exact
from .schemas import make_attributes, schema_of

Rule = Callable[["Site"], "Term | list[Term]"]
RULES: dict[str, Rule] = {}
# Longer expressions help no reader and slow every proof.
LONGEST_EXPRESSION = 1500
# The operators whose result may not fit a dtype that holds their operands.
_ARITHMETIC = frozenset("Add Sub Mul Pow Neg Abs ReduceSum ReduceProd Cast CastLike".split())
_STAND_IN = 5040  # has many divisors, as operators that split an axis need
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError)


class Unknown(Exception):
    """A rule lacks a rank or a value that it needs."""


def rule(*ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


class Symbols:
    """Hands out names, and remembers where each symbol can be read at runtime."""

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._counts: dict[str, int] = {}
        self.axis_of: dict[Atom, tuple[Term, int]] = {}
        self.value_of: dict[Atom, Term] = {}
        # A symbol that only appears inside an input's dimension, as n does in 2*n.
        self.derived: dict[Atom, Expr] = {}

    def name(self, stem: str) -> str:
        while True:
            count = self._counts[stem] = self._counts.get(stem, -1) + 1
            if (name := f"{stem}_{count}") not in self.taken:
                self.taken.add(name)
                return name

    def fresh(self, stem: str) -> Expr:
        return symbol(self.name(stem))

    def locate(self, term: Term) -> None:
        for axis, dim in enumerate(term.shape or ()):
            if isinstance(dim, Expr) and dim.atom is not None and dim.atom.op == "symbol":
                if dim.atom not in self.value_of:
                    self.axis_of.setdefault(dim.atom, (term, axis))

    def source(self, atom: Atom) -> Term:
        return self.value_of[atom] if atom in self.value_of else self.axis_of[atom][0]


class Site:
    """One node, as a rule sees it."""

    def __init__(
        self,
        node: Node,
        count: int,
        facts: Facts,
        symbols: Symbols,
        opset: int,
        rewrite: bool = False,
    ) -> None:
        self.node, self.op, self.inputs, self.count = node, node.op, node.inputs, count
        self.facts, self.symbols, self.opset = facts, symbols, opset
        self.rewrite = rewrite
        # Such a node runs wherever onnxruntime runs it, not only where PyTorch would.
        self.is_from_file = node.origin.node is not None
        self.attr: Callable[..., Any] = node.attrs.get

    @property
    def dtype(self) -> Any:
        return self.inputs[0].dtype

    def given(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def shape(self, index: int = 0) -> Shape:
        if self.inputs[index].shape is None:
            raise Unknown
        return self.inputs[index].shape

    def values(self, index: int, default: Any = None) -> Any:
        if not self.given(index):
            return default
        term = self.inputs[index]
        if term.data is not None:
            return list(term.data.flat)
        if (array := term.small_array()) is None:
            raise Unknown
        return array.ravel().tolist()

    def values_or_fresh(self, index: int) -> list[Dim]:
        """The sizes in a tensor; where they are data, a symbol for each."""
        try:
            return self.values(index)
        except Unknown:
            return [self.fresh() for _ in range(self.inputs[index].numel)]

    def axes(self, index: int, rank: int, default: Any = None) -> Any:
        found = self.values(index)
        return default if found is None else [int(axis) % rank for axis in found]

    def axis(self, default: int = 0, rank: int | None = None) -> int:
        return self.attr("axis", default) % (len(self.shape()) if rank is None else rank)

    def fresh(self) -> Expr:
        return self.symbols.fresh(self.op.rpartition(":")[2].lower())

    def like(self, shape: Iterable[Dim], data: Any = None) -> Term:
        return Term(self.dtype, tuple(shape), data)

    def unify(self, a: Dim, b: Dim) -> Dim:
        """Two dimensions that the operator needs to be equal."""
        if a != b:
            self.facts.require(eq(a, b))
        return b if _length(b) < _length(a) else a

    def broadcast(self, *shapes: Shape) -> Shape:
        result = max(shapes, key=len)
        for shape in shapes:
            if shape is not result:
                lead = len(result) - len(shape)
                result = (*result[:lead], *map(self._broadcast, result[lead:], shape, strict=False))
        return result

    def _broadcast(self, a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        facts = self.facts
        if facts.equal(a, b):
            return min(a, b, key=_length)
        facts.require(either(eq(a, b), eq(a, 1), eq(b, 1)))
        for kept, other in sorted([(a, b), (b, a)], key=lambda pair: _length(pair[0])):
            # The result is `kept` unless `kept` is 1 and the other is not.
            if facts.decide(eq(kept, 1)) is False or facts.assuming(eq(kept, 1)).equal(other, 1):
                return kept
        return facts.maximum(a, b) * facts.minimum(a, b, 1)


def _length(dim: Dim) -> int:
    return 0 if isinstance(dim, int) else len(dim.key)


def infer(site: Site) -> list[Term]:
    """The node's outputs. Never raises: what cannot be worked out is left unknown."""
    outputs: list[Term] | None = None
    if site.op in RULES:
        try:
            found = RULES[site.op](site)
            outputs = found if isinstance(found, list) else [found]
        except Exception:  # a missing rank or value, or a node that could never run
            outputs = None
    if outputs is None or len(outputs) < site.count:
        outputs = _infer_with_onnx(site)
    for term in outputs[: site.count]:
        if term.shape is not None and not is_static(term.shape):
            term.shape = tuple(_tidy(dim, site) for dim in term.shape)
        if term.data is not None and term.dtype == DType.FLOAT:
            term.data = objects(map(_round_to_float32, term.data.flat), term.data.shape)
        if term.data is not None and not _is_trackable(term, site):
            term.data = None
    return outputs[: site.count]


def _round_to_float32(value: Any) -> Any:
    with np.errstate(over="ignore"):
        return float(np.float32(value)) if isinstance(value, float) else value


def _is_trackable(term: Term, site: Site) -> bool:
    """Tracked numbers neither wrap around nor round, as a tensor's elements may."""
    if term.data.size > TRACKED_ELEMENTS:
        return False
    is_computed = site.op in _ARITHMETIC or term.dtype.is_floating_point()
    for item in term.data.flat:
        if isinstance(item, float):
            continue
        if not isinstance(item, int) and len(item.key) > LONGEST_EXPRESSION:
            return False
        # The coefficients are written as int64 constants.
        if isinstance(item, Expr) and sum(map(abs, item.terms.values()), abs(item.const)) >> 63:
            return False
        if is_computed and not is_exact(item, term.dtype, site.facts):
            return False
    return True


def _tidy(dim: Dim, site: Site) -> Dim:
    if isinstance(dim, int) or (dim.atom is not None and dim.atom.op == "symbol"):
        return dim
    return site.fresh() if len(dim.key) > LONGEST_EXPRESSION else site.facts.simplify(dim)


def _infer_with_onnx(site: Site) -> list[Term]:
    unknown = [Term() for _ in range(site.count)]
    schema = schema_of(site.op, site.opset)
    if schema is None or any(isinstance(value, Body) for value in site.node.attrs.values()):
        return unknown
    dims: dict[str, Dim] = {}
    names = ["" if term is None else f"in{i}" for i, term in enumerate(site.inputs)]
    given = [(name, term) for name, term in zip(names, site.inputs) if name]
    if any(term.dtype is None for _, term in given):
        return unknown
    node = onnx.helper.make_node(schema.name, names, [f"out{i}" for i in range(site.count)])
    node.domain = schema.domain
    for attribute in make_attributes(site.op, site.node.attrs, site.opset):
        ir.serde.serialize_attribute_into(node.attribute.add(), attribute)
    types = {name: _type_proto(term, dims) for name, term in given}
    data = {n: ir.serde.serialize_tensor(t.tensor) for n, t in given if t.small_array() is not None}
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except _REFUSALS:
        return unknown
    if schema.domain:  # onnx's rules for the other domains differ from onnxruntime's kernels
        for proto in found.values():
            if proto.HasField("tensor_type"):
                proto.tensor_type.ClearField("shape")
    elif dims:
        _forget_false_constants(found, schema, node, types, data)
    read = functools.partial(_read_type, dims=dims, site=site)
    return [read(found[name]) if name in found else Term() for name in node.output]


def _forget_false_constants(
    found: dict[str, onnx.TypeProto], schema: Any, node: Any, types: Any, data: Any
) -> None:
    """Some of onnx's rules read a symbol as 0. A second run, on numbers, exposes that."""
    for proto in types.values():
        for dim in proto.tensor_type.shape.dim:
            if dim.dim_param:
                dim.dim_value = _STAND_IN
    try:
        concrete = onnx.shape_inference.infer_node_outputs(schema, node, types, data)
    except _REFUSALS:
        return
    for name in found.keys() & concrete.keys():
        for dim, other in zip(*(p[name].tensor_type.shape.dim for p in (found, concrete))):
            if other.HasField("dim_value") and dim.dim_value != other.dim_value:
                dim.ClearField("dim_value")


def _type_proto(term: Term, dims: dict[str, Dim]) -> onnx.TypeProto:
    proto = onnx.TypeProto()
    ir.serde.serialize_type_into(proto, term.container or ir.TensorType(term.dtype))
    if term.shape is not None and term.container is None:
        dims.update({dim.key: dim for dim in term.shape if isinstance(dim, Expr)})
        shape = ir.Shape([dim if isinstance(dim, int) else dim.key for dim in term.shape])
        ir.serde.serialize_shape_into(proto, shape)
    return proto


def _read_type(proto: onnx.TypeProto, dims: dict[str, Dim], site: Site) -> Term:
    if not proto.HasField("tensor_type"):
        try:
            container = ir.serde.deserialize_type_proto_for_type(proto)
        except ir.serde.SerdeError, NotImplementedError:
            return Term()
        return Term(container.dtype if container else None, container=container)
    tensor = proto.tensor_type
    term = Term(DType(tensor.elem_type) if tensor.elem_type else None)
    if tensor.HasField("shape"):
        term.shape = tuple(
            d.dim_value
            if d.HasField("dim_value")
            else (dims[d.dim_param] if d.dim_param in dims else site.fresh())
            for d in tensor.shape.dim
        )
    return term
