"""``x*cos + concat(-x2, x1)*sin`` as one RotaryEmbedding."""

from itertools import permutations
from typing import TYPE_CHECKING, Any

import numpy as np

from ...shapes.graph import DType, Node, Term
from ...shapes.infer import Site
from ...shapes.rules.elementwise import BROADCASTING, UNARY
from ...shapes.rules.indexing import slice_range
from ..folding import RESHAPES
from .slices import cuts_of
from .table import rewrite

if TYPE_CHECKING:
    from ..builder import Builder

_DEPTH = 10
_LARGEST_TABLE = 1 << 24


@rewrite("Add")
def fuse_rotary_embedding(builder: Builder, site: Site, out: Term) -> Term | None:
    has_operator = builder.opset >= (13 if builder.has_contrib_operators else 23)
    if not has_operator or out.rank != 4 or out.dtype not in (DType.FLOAT, DType.FLOAT16):
        return None
    products = [node for term in site.inputs if (node := term.made_by("Mul"))]
    for straight, crossed in permutations(products, 2):
        for x, cos in permutations(straight.inputs):
            for rotated, sin in permutations(crossed.inputs):
                if x.shape == out.shape and _is_rotation(builder, rotated, x):
                    return _embed(builder, x, cos, sin)
    return None


def _embed(builder: Builder, x: Term, cos: Term, sin: Term) -> Term | None:
    batch, heads, length, width = x.shape
    tables = []
    for term in (cos, sin):
        # The operator has one angle for both halves and all heads.
        half = _half(builder, term, width, _DEPTH)
        if half is None or (half.rank > 2 and half.shape[-3] != 1):
            return None
        if half.rank == 4:
            half = builder.op("Squeeze", half, builder.sizes([1]))
        tables.append(builder.expand(half, (batch, length, width // 2)))
    if not builder.facts.at_least(heads, 1):
        return None
    if builder.opset >= 23:
        return builder.op("RotaryEmbedding", x, *tables)
    rows = builder.op("Range", *map(builder.sizes, (0, batch * length, 1)))
    flat = [builder.reshape(table, (batch * length, width // 2)) for table in tables]
    return builder.op(
        "com.microsoft::RotaryEmbedding", x, builder.reshape(rows, (batch, length)), *flat
    )


def _on_last_axis(node: Node) -> bool:
    return node.attrs.get("axis", 0) in (-1, len(node.inputs[0].shape or ()) - 1)


def _is_rotation(builder: Builder, term: Term, x: Term) -> bool:
    join, width = term.made_by("Concat"), x.shape[-1]
    if not join or len(join.inputs) != 2 or not _on_last_axis(join):
        return False
    if not (negation := join.inputs[0].made_by("Neg")) or not isinstance(width, int) or width % 2:
        return False
    first, second = (_span(builder, part, x) for part in (join.inputs[1], negation.inputs[0]))
    return width > 0 and first == (0, width // 2) and second == (width // 2, width // 2)


def _span(builder: Builder, part: Term, x: Term) -> tuple[Any, Any] | None:
    """The start and length of a run cut from the last axis of ``x``."""
    node = part.made_by("Slice", "Split")
    if node is None or node.inputs[0] is not x or part.shape is None:
        return None
    if node.op == "Split":
        earlier = node.outputs[: node.outputs.index(part)]
        return (sum(t.shape[-1] for t in earlier), part.shape[-1]) if _on_last_axis(node) else None
    match cuts_of(builder, node):
        case [(3, start, end, 1)]:
            return slice_range(builder.facts, x.shape[-1], start, end, 1)
    return None


def _half(builder: Builder, term: Term, width: int, depth: int) -> Term | None:
    """The first half of the last axis, if the second provably equals it."""
    if not depth or not term.shape or term.shape[-1] != width:
        return None
    if term.tensor is not None:
        table = term.small_array(_LARGEST_TABLE)
        if table is None or not np.array_equal(table, np.roll(table, width // 2, -1)):
            return None
        return builder.op("Slice", term, *(builder.sizes([n]) for n in (0, width // 2, -1)))
    node = term.node
    if node is None or any(t is not None and t.shape is None for t in node.inputs):
        return None
    if node.op == "Concat" and len(node.inputs) == 2 and _on_last_axis(node):
        return node.inputs[0] if node.inputs[0] is node.inputs[1] else None
    if node.op in (*BROADCASTING, *UNARY, "Cast"):
        operands = [
            t if t.shape[-1:] in ((), (1,)) else _half(builder, t, width, depth - 1)
            for t in node.inputs
        ]
        return None if None in operands else builder.add(node.op, operands, node.attrs)[0]
    if not _keeps_rows(builder, node) or not builder.is_readable(term.shape):
        return None
    if (half := _half(builder, node.inputs[0], width, depth - 1)) is None:
        return None
    if node.op in ("Reshape", "Expand"):
        rearrange = builder.reshape if node.op == "Reshape" else builder.expand
        return rearrange(half, (*term.shape[:-1], width // 2))
    return builder.add(node.op, [half, *node.inputs[1:]], node.attrs)[0]


def _keeps_rows(builder: Builder, node: Node) -> bool:
    """Whether the node moves whole rows of the last axis, given that their length is kept."""
    if node.op == "Slice":
        cuts = cuts_of(builder, node)
        return cuts is not None and all(cut[0] < node.inputs[0].rank - 1 for cut in cuts)
    return not _on_last_axis(node) if node.op == "Gather" else node.op in (*RESHAPES, "Expand")
