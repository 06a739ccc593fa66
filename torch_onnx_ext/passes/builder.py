"""Adds nodes one at a time, each inferred, simplified and shared with its equals as it comes."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from ..errors import Unsupported
from ..shapes import expr, real
from ..shapes.expr import Dim
from ..shapes.facts import Facts
from ..shapes.graph import (
    SIZES,
    TRACKED_ELEMENTS,
    Body,
    Check,
    DType,
    Node,
    Origin,
    Term,
    is_static,
    next_order,
    objects,
)
from ..shapes.infer import Site, Symbols, infer
from ..shapes.real import Number, Real
from ..shapes.rules.elementwise import FLOATS, INTEGERS
from ..shapes.schemas import RANDOM
from . import folding
from .kernels import has_kernel
from .rewrites import REWRITES
from .rewrites.table import Rewrite
from .widening import Widening

# A rewrite's nodes are rewritten in turn, which could follow a long chain back to its start.
_MAX_REWRITE_DEPTH = 32


class Builder:
    """One graph or subgraph. With ``rewrite`` off, every node stays as it was given."""

    def __init__(self, opset: int, rewrite: bool = True) -> None:
        self.opset, self.rewrite = opset, rewrite
        self.symbols, self.facts = Symbols(), Facts()
        self.origin = Origin()
        self.checks: list[Check] = []
        self.start = -1
        # Whether rewrites may use the operators of onnxruntime's own domain.
        self.has_contrib_operators = False
        self.widening: Widening | None = None
        self._rewrite_depth = 0
        self._leaves: dict[Any, Term] = {}
        self._scopes: list[dict[Any, Sequence[Term]]] = [{}]

    def child(self, *conditions: Dim) -> Builder:
        child = copy.copy(self)
        child.facts, child.checks = self.facts.assuming(*conditions), []
        child.start, child._scopes = next_order(), [{}, *self._scopes]
        return child

    def body(self, params: Sequence[Term], results: Sequence[Term]) -> Body:
        return Body(list(params), list(results), self.facts, self.checks, self.start)

    def param(self, dtype: Any, shape: Any, name: str | None = None) -> Term:
        term = Term(dtype, None if shape is None else tuple(shape), name=name)
        self.symbols.locate(term)
        return term

    def constant(self, value: Any, dtype: Any = None) -> Term:
        array = np.asarray(value, None if dtype is None else dtype.numpy())
        return self.initializer(ir.Tensor(array))

    def initializer(self, tensor: Any, name: str | None = None) -> Term:
        shape = tuple(tensor.shape)
        if tensor.size > TRACKED_ELEMENTS or tensor.dtype == DType.STRING:
            return Term(tensor.dtype, shape, tensor=tensor, name=name)
        key = (tensor.dtype, shape, tensor.numpy().tobytes())
        if key not in self._leaves:
            term = self._leaves[key] = Term(tensor.dtype, shape, tensor=tensor, name=name)
            if tensor.dtype in INTEGERS:
                term.data = tensor.numpy().astype(np.int64).astype(object)
            elif tensor.dtype in FLOATS:
                term.data = tensor.numpy().astype(object)
        return self._leaves[key]

    def sizes(self, values: Any, dtype: Any = DType.INT64) -> Term:
        """A tensor from a number or a sequence of numbers, constant or not."""
        if isinstance(values, np.ndarray):
            data = values
        else:
            data = objects(values) if isinstance(values, list | tuple) else objects([values], ())
        key = (SIZES, dtype, data.shape, *data.flat)
        if key not in self._leaves:
            if not any(map(expr.is_symbolic, data.flat)):
                return (
                    self.constant(data.tolist(), dtype) if data.size else self._empty(data, dtype)
                )
            used = sorted(expr.symbols_of(data.flat), key=repr)
            node = Node(SIZES, tuple(map(self.symbols.source, used)), {}, self.origin)
            exact = dtype in INTEGERS and not any(map(real.is_real, data.flat))
            node.attrs["values"] = data
            node.outputs = [Term(dtype, data.shape, data if exact else None, node)]
            self._leaves[key] = node.outputs[0]
        return self._leaves[key]

    def _empty(self, data: np.ndarray, dtype: Any) -> Term:
        return self.constant(np.zeros(data.shape), dtype)

    def item(self, term: Term) -> Number:
        """The one element of a tensor, as a number to compute with."""
        floating = term.dtype.is_floating_point()
        if term.data is not None and (term.tensor is not None or not floating):
            return term.data.item()
        key = ("item", term)
        if key not in self._leaves:
            name = self.symbols.name("value")
            if floating:
                value: Any = Real.of("symbol", name, "real")
            else:
                value = expr.symbol(name, "truth" if term.dtype == DType.BOOL else "integer")
            self.symbols.value_of[value if floating else value.atom] = term
            self._leaves[key] = value
        return self._leaves[key]  # type: ignore[return-value]

    def decide(self, test: Dim) -> bool | None:
        return self.facts.decide(test)

    def is_readable(self, values: Any) -> bool:
        """Whether every symbol can already be read from some tensor."""
        known = self.symbols
        return all(s in known.axis_of or s in known.value_of for s in expr.symbols_of(values))

    def op(self, op: str, *inputs: Term | None, **attrs: Any) -> Term:
        return self.add(op, inputs, attrs)[0]

    def add(
        self, op: str, inputs: Sequence[Term | None], attrs: dict[str, Any], count: int = 1
    ) -> Sequence[Term]:
        inputs = tuple(inputs)
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        attrs = {k: tuple(v) if type(v) is list else v for k, v in attrs.items() if v is not None}
        key = (op, inputs, count, *map(_hashable, sorted(attrs.items())))
        for scope in self._scopes:
            if key in scope:
                return scope[key]
        node = Node(op, inputs, attrs, self.origin)
        site = Site(node, count, self.facts, self.symbols, self.opset, self.rewrite)
        outputs = infer(site)
        found = self._simplify(site, outputs) if self.rewrite else None
        if found is None and self._rewrite_depth and "::" not in op:
            dtypes = tuple(term and term.dtype for term in inputs)
            if not has_kernel(op, self.opset, dtypes, tuple(term.dtype for term in outputs)):
                raise Unsupported(f"{op} has no kernel for {dtypes}")
        result = found or self.attach(node, outputs)
        if self.rewrite and op not in RANDOM and "::" not in op:
            self._scopes[0][key] = result
        return result

    def attach(self, node: Node, outputs: Sequence[Term]) -> Sequence[Term]:
        node.outputs, node.order = outputs, next_order()
        for term in outputs:
            term.node = node
            self.symbols.locate(term)
        return outputs

    def _simplify(self, site: Site, outputs: list[Term]) -> Sequence[Term] | None:
        if all(t.data is not None and t.dtype in INTEGERS for t in outputs):
            return [self.sizes(term.data, term.dtype) for term in outputs]
        if all(is_static(t.shape) for t in outputs):
            if (arrays := folding.fold_small(site.node, outputs, self.opset)) is not None:
                return [self.constant(array) for array in arrays]
        if len(outputs) == 1 and all(t is None or t.shape is not None for t in site.inputs):
            (output,) = outputs
            if output.shape is not None and self.is_readable(output.shape):
                for rewrite in REWRITES.get(site.op, ()):
                    if (found := self._try_rewrite(rewrite, site, output)) is not None:
                        return [found]
        return None

    def _try_rewrite(self, rewrite: Rewrite, site: Site, output: Term) -> Term | None:
        """None also if the replacement needs a node that has no kernel for its dtypes."""
        if self._rewrite_depth >= _MAX_REWRITE_DEPTH:
            return None
        self._rewrite_depth += 1
        try:
            return rewrite(self, site, output)
        except Unsupported:
            return None
        finally:
            self._rewrite_depth -= 1

    def reshape(self, x: Term, shape: Sequence[Dim]) -> Term:
        """To exactly this shape: a 0 is a 0, at any opset."""
        for dim in shape:
            if not self.facts.at_least(dim, 0):
                self.facts.assume(expr.ge(dim, 0))
        return self.op("Reshape", x, self.sizes(tuple(shape)), allowzero=1)

    def expand(self, x: Term, shape: Sequence[Dim]) -> Term:
        return self.op("Expand", x, self.sizes(tuple(shape)))


def _hashable(item: tuple[str, Any]) -> Any:
    name, value = item
    if isinstance(value, float):
        return name, repr(value)
    if isinstance(value, ir.Tensor | ir.serde.TensorProtoTensor) and value.size == 1:
        return name, value.dtype, value.tobytes()
    if isinstance(value, ir.Attr):
        return name, object()  # a rare kind, so such a node equals no other
    return item
