"""Rebuilds the nodes that compute one item of a batch, so that they compute all items at once.

A batched term has the batch as a further first axis.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ..errors import Unsupported
from ..shapes.expr import Dim
from ..shapes.graph import SIZES, DType, Node, Term
from .builder import Builder

_ELEMENTWISE = frozenset(
    """Abs Acos Add And Asin Atan BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil Clip Cos Cosh
    Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish Identity IsInf
    IsNaN LeakyRelu Less LessOrEqual Log Max Min Mod Mul Neg Not Or Pow Reciprocal Relu Round
    Sigmoid Sign Sin Sinh Softplus Sqrt Sub Tan Tanh Where Xor""".split()
)
# The position of the input that lists the axes; the other inputs but the first stay as they are.
_AXES_INPUT = {
    **dict.fromkeys("ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1".split(), 1),
    **dict.fromkeys("ReduceL2 ReduceLogSumExp ReduceSumSquare CumSum".split(), 1),
    "Slice": 3,
}
_AXIS_ATTRIBUTE = "Softmax LogSoftmax ArgMax ArgMin TopK Split LayerNormalization".split()


def _shift_axis(axis: int) -> int:
    return axis + (axis >= 0)


class Vectorizer:
    """``batched`` has the batched term for each placeholder of an item."""

    def __init__(self, builder: Builder, size: Dim, batched: Mapping[Term, Term]) -> None:
        self.builder, self.size, self._batched = builder, size, dict(batched)

    def vectorize(self, nodes: Sequence[Node], results: Sequence[Term]) -> list[Term]:
        """``nodes`` are in execution order. Raises Unsupported for one that has no rule."""
        needed = set(results)
        for node in reversed(nodes):
            if not node.outputs:  # a loop, whose inputs are not listed
                raise Unsupported("it contains a loop or a runtime check")
            if not needed.isdisjoint(node.outputs):
                needed.update(self._list_sources(node.inputs))
        for node in nodes:
            inputs = self._list_sources(node.inputs)
            if not needed.isdisjoint(node.outputs) and not self._batched.keys().isdisjoint(inputs):
                self._batched.update(zip(node.outputs, self._rebuild_node(node)))
        return list(map(self._broadcast, results))

    def _list_sources(self, terms: Sequence[Any]) -> list[Term]:
        sizes = [term.node.inputs for term in terms if term and term.made_by(SIZES)]
        return [*filter(None, terms), *(source for sources in sizes for source in sources)]

    def _find_batched(self, term: Term | None) -> Term | None:
        node = term and term.made_by(SIZES)
        if node and not self._batched.keys().isdisjoint(node.inputs):  # an index that was an item
            if [*node.attrs["values"].flat] != [self.builder.item(node.inputs[0])]:
                raise Unsupported("it computes with a batched index in Python")
            source = self.builder.op(
                "Cast", self._batched[node.inputs[0]], to=int(node.outputs[0].dtype)
            )
            return self.builder.reshape(source, (self.size, *node.outputs[0].shape))
        return self._batched.get(term)  # type: ignore[arg-type]

    def _broadcast(self, term: Term) -> Term:
        return self._find_batched(term) or self.builder.expand(term, (self.size, *term.shape))

    def _align(self, term: Term | None, rank: int) -> Term | None:
        """For an operator that broadcasts to ``rank`` axes of an item."""
        if term is None or (batched := self._find_batched(term)) is None:
            return term
        return self.builder.reshape(batched, (self.size, *[1] * (rank - term.rank), *term.shape))

    def _rebuild_node(self, node: Node) -> Sequence[Term]:
        builder, op, attrs, (x, *rest) = self.builder, node.op, dict(node.attrs), node.inputs
        output, count = node.outputs[0], len(node.outputs)
        shape, is_other_batched = (self.size, *output.shape), any(map(self._find_batched, rest))
        if op in _ELEMENTWISE and not (op == "Clip" and is_other_batched):
            return builder.add(op, [self._align(t, output.rank) for t in node.inputs], attrs)
        if op in ("MatMul", "Gemm"):
            return [builder.reshape(self._multiply(node), shape)]
        if op in ("Concat", "GatherElements"):
            attrs["axis"] = _shift_axis(attrs.get("axis", 0))
            return builder.add(op, list(map(self._broadcast, node.inputs)), attrs)
        if op == "Gather" and is_other_batched:
            return [self._gather(x, rest[0], attrs.get("axis", 0) % x.rank)]
        batched = self._find_batched(x)
        if is_other_batched or batched is None:
            raise Unsupported(f"a setting of {op} is batched")
        if op in ("Reshape", "Unsqueeze", "Squeeze", "Flatten"):
            return [builder.reshape(batched, shape)]
        if op == "Expand":
            return [builder.expand(self._align(x, output.rank) or x, shape)]
        if op == "Transpose":
            attrs["perm"] = [0, *map(_shift_axis, attrs["perm"])]
        elif op in _AXIS_ATTRIBUTE or op == "Gather":
            attrs["axis"] = _shift_axis(attrs.get("axis", 0 if op in ("Gather", "Split") else -1))
        elif (
            op in _AXES_INPUT and len(rest) >= (position := _AXES_INPUT[op]) and rest[position - 1]
        ):
            axes = np.vectorize(_shift_axis, otypes=[np.int64])(rest[position - 1].data)
            rest[position - 1] = builder.constant(axes)
        elif op not in ("Trilu", "Det"):
            raise Unsupported(f"{op} has no batching rule")
        return builder.add(op, [batched, *rest], attrs, count)

    def _multiply(self, node: Node) -> Term:
        builder, (a, b, *bias) = self.builder, node.inputs
        if node.attrs.get("transA") or {node.attrs.get(k, 1) for k in ("alpha", "beta")} != {1}:
            raise Unsupported("Gemm has no batching rule")
        rank = max(a.rank, b.rank, 2)
        left, right = (self._find_batched(term) for term in (a, b))
        row, column = (1, *a.shape)[a.rank > 1 :], (*b.shape, 1)[: max(b.rank, 2)]
        left, right = (
            builder.reshape(batched, (self.size, *[1] * (rank - len(dims)), *dims))
            if batched
            else builder.reshape(term, dims)
            for term, batched, dims in ((a, left, row), (b, right, column))
        )
        if node.attrs.get("transB"):
            order = [*range(right.rank - 2), right.rank - 1, right.rank - 2]
            right = builder.op("Transpose", right, perm=order)
        product = builder.op("MatMul", left, right)
        return builder.op("Add", product, self._align(bias[0], rank)) if bias else product

    def _gather(self, x: Term, index: Term, axis: int) -> Term:
        builder, indices = self.builder, self._broadcast(index)
        others = [i for i in range(x.rank) if i != axis]
        if (batched := self._find_batched(x)) is None:
            rows = builder.op("Gather", builder.op("Transpose", x, perm=[axis, *others]), indices)
        else:
            data = builder.op("Transpose", batched, perm=[0, *(i + 1 for i in (axis, *others))])
            indices = builder.reshape(
                builder.op("Cast", indices, to=int(DType.INT64)), (*indices.shape, 1)
            )
            rows = builder.op("GatherND", data, indices, batch_dims=1)
        start = 1 + index.rank
        order = [0, *range(start, start + axis), *range(1, start), *range(start + axis, rows.rank)]
        return builder.op("Transpose", rows, perm=order)
