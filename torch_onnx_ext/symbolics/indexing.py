"""Reading parts of a tensor."""

import functools
from collections.abc import Sequence
from typing import Any

from ..errors import Unsupported
from ..passes.rewrites.slices import counts_up
from ..shapes.expr import Dim, eq, ge, lt, product
from ..shapes.graph import DType, Term
from .context import END, Context
from .lookup import symbolic


@symbolic("slice slice_copy")
def slice_(g: Context, x: Term, dim: int, start: Any, end: Any, step: Dim) -> Term:
    g.facts.require(ge(step, 1))
    return g.slice(x, dim, 0 if start is None else start, END if end is None else end, step)


def from_start(g: Context, index: Dim, size: Dim) -> Dim:
    return g.facts.where(lt(index, 0), index + size, index)


@symbolic("narrow narrow_copy")
def narrow(g: Context, x: Term, dim: int, start: Any, length: Dim) -> Term:
    start = g.builder.item(start) if isinstance(start, Term) else start
    start = from_start(g, start, x.shape[dim])
    for needed in (ge(start, 0), ge(length, 0), ge(x.shape[dim], start + length)):
        g.facts.require(needed)
    return g.slice(x, dim, start, start + length)


@symbolic("select select_copy")
def select(g: Context, x: Term, dim: int, index: Dim) -> Term:
    behind = index - x.shape[dim]
    if (
        isinstance(behind, int)
        and not isinstance(index, int)
        and (behind == -1 or g.facts.at_least(index, 0))
    ):
        index = behind
    return g.select(x, dim, index)


def as_indices(g: Context, index: Term) -> Term:
    return index if index.dtype in (DType.INT32, DType.INT64) else g.cast(index, DType.INT64)


@symbolic("embedding")
def embedding(g: Context, weight: Term, indices: Term) -> Term:
    return g.op("Gather", weight, indices, axis=0)


@symbolic("index_select")
def index_select(g: Context, x: Term, dim: int, index: Term) -> Term:
    return g.op("Gather", x, g.reshape(index, [index.numel]), axis=dim % x.rank) if x.rank else x


def at_least_1d(g: Context, x: Term) -> Term:
    return x if x.rank else g.unsqueeze(x, 0)


@symbolic("gather")
def gather(g: Context, x: Term, dim: int, index: Term) -> Term:
    if 0 in index.shape:
        return g.full(index.shape, 0)
    x = at_least_1d(g, x)
    return g.reshape(
        g.op("GatherElements", x, at_least_1d(g, index), axis=dim % x.rank), index.shape
    )


@symbolic("nonzero argwhere")
def nonzero(g: Context, x: Term) -> Term:
    found = g.transpose(g.op("NonZero", at_least_1d(g, g.cast(x, DType.BOOL))), (1, 0))
    return found if x.rank else g.slice(found, 1, 0, 0)


@symbolic("nonzero_numpy")
def nonzero_columns(g: Context, x: Term) -> list[Term]:
    return _columns(g, at_least_1d(g, g.cast(x, DType.BOOL)))


def _columns(g: Context, mask: Term) -> list[Term]:
    found = g.op("NonZero", mask)
    return [g.select(found, 0, axis) for axis in range(mask.rank)]


def by_axis(g: Context, x: Term, indices: Sequence[Term | None]) -> dict[int, Term]:
    """The index for each indexed axis, with masks turned into positions."""
    found: dict[int, Term] = {}
    axis = 0
    for index in indices:
        columns = [index]
        if index is not None and index.dtype in (DType.BOOL, DType.UINT8):
            for dim, own in zip(index.shape, x.shape[axis:]):
                g.facts.require(eq(dim, own))
            columns = [*_columns(g, index)]
        found |= {axis + i: column for i, column in enumerate(columns) if column is not None}
        axis += len(columns)
    return found


def are_adjacent(axes: Sequence[int]) -> bool:
    return axes[-1] - axes[0] + 1 == len(axes)


def coordinates(g: Context, indices: Sequence[Term]) -> Term:
    """The broadcast indices, side by side along a new last axis."""
    shape = g.broadcast(*(index.shape for index in indices))
    return g.concat([g.unsqueeze(g.full(shape, index, DType.INT64), -1) for index in indices], -1)


def _as_slices(g: Context, x: Term, found: dict[int, Term]) -> Term | None:
    """Ranges that each run along their own axis, in order, pick a block."""
    spans = [counts_up(index) for index in found.values()]
    shape = g.broadcast(*(index.shape for index in found.values()))
    along = [[i - t.rank for i, dim in enumerate(t.shape) if dim != 1] for t in found.values()]
    if None in spans or any(len(axes) != 1 for axes in along) or not are_adjacent(list(found)):
        return None
    if any(a >= b for a, b in zip(along, along[1:])) or not all(
        s and g.facts.at_least(s[0], 0) for s in spans
    ):
        return None
    result = (*x.shape[: min(found)], *shape, *x.shape[max(found) + 1 :])
    for axis, span in zip(found, spans):
        assert span is not None
        x = g.slice(x, axis, *span)
    return g.reshape(x, result)


@symbolic("index _unsafe_index")
def index(g: Context, x: Term, indices: list[Term | None]) -> Term:
    found = by_axis(g, x, indices)
    axes = list(found)
    if len(axes) == 1:
        return g.op("Gather", x, as_indices(g, found[axes[0]]), axis=axes[0])
    if (block := _as_slices(g, x, found)) is not None:
        return block
    rest = [axis for axis in range(x.rank) if axis not in found]
    where = coordinates(g, list(found.values()))
    result = g.op("GatherND", g.transpose(x, axes + rest), where)
    if not are_adjacent(axes):
        return result
    count = where.rank - 1
    moved = [*range(count, count + axes[0]), *range(count), *range(count + axes[0], result.rank)]
    return g.transpose(result, moved)


@symbolic("masked_select")
def masked_select(g: Context, x: Term, mask: Term) -> Term:
    shape = g.broadcast(x.shape, mask.shape)
    flat = [g.reshape(g.expand(t, shape), [product(shape)]) for t in (x, mask)]
    return g.op("Compress", *flat, axis=0)


def triangle(upper: bool, g: Context, x: Term, diagonal: Dim) -> Term:
    if g.opset >= 14:
        return g.op("Trilu", x, g.cast(diagonal, DType.INT64), upper=int(upper))
    rows, columns = (
        g.unsqueeze(g.arange(x.shape[-2] + diagonal, diagonal), 1),
        g.arange(x.shape[-1]),
    )
    return g.op("Where", g.op("Greater" if upper else "Less", rows, columns), 0, x)


symbolic("triu")(functools.partial(triangle, True))
symbolic("tril")(functools.partial(triangle, False))


@symbolic("_unique2 unique_dim")
def unique(
    g: Context,
    x: Term,
    dim: int | None = None,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> list[Term]:
    if dim is None and x.dtype.is_floating_point():
        raise Unsupported  # onnxruntime's Unique loses elements beside NaN
    axis = None if dim is None else dim % x.rank
    values, _, inverse, counts = g.ops(4, "Unique", at_least_1d(g, x), axis=axis, sorted=1)
    inverse = inverse if dim is not None else g.reshape(inverse, x.shape)
    nothing = g.full([0], 0, DType.INT64)
    return [values, inverse if g.types[1].rank == inverse.rank else nothing, counts]
