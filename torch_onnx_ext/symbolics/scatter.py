"""Writing parts of a tensor."""

from typing import Any

from ..errors import Unsupported
from ..shapes.expr import Dim, ge, product
from ..shapes.graph import DType, Term
from .context import Context
from .elementwise import isolate_nan
from .indexing import are_adjacent, at_least_1d, by_axis, coordinates, from_start
from .lookup import symbolic

_REDUCTIONS = {
    "add": "add",
    "sum": "add",
    "multiply": "mul",
    "prod": "mul",
    "amax": "max",
    "amin": "min",
}


@symbolic("slice_scatter")
def slice_scatter(g: Context, x: Term, src: Term, dim: int, start: Any, step: Dim) -> Term:
    dim %= x.rank
    g.facts.require(ge(step, 1))
    if g.facts.equal(src.shape[dim], 0):
        return x
    before, src = g.slice(x, dim, 0, 0 if start is None else start), g.cast(src)
    first, length = before.shape[dim], src.shape[dim]
    if step == 1:
        result = g.concat([before, src, g.slice(x, dim, first + length)], dim)
        if result.made_by("Concat") and result is not src:
            result.shape = x.shape  # shorter than the sum of the parts, and equal to it
        return result
    places = g.arange(first + length * step, first, step)
    places = g.unsqueeze(places, *(axis for axis in range(x.rank) if axis != dim))
    return g.op("ScatterElements", x, g.expand(places, src.shape), src, axis=dim)


@symbolic("select_scatter")
def select_scatter(g: Context, x: Term, src: Term, dim: int, index: Dim) -> Term:
    index = from_start(g, index, x.shape[dim])
    g.facts.require(ge(index, 0))
    g.facts.require(ge(x.shape[dim], index + 1))
    return slice_scatter(g, x, g.unsqueeze(src, dim), dim, index, 1)


def _scatter_elements(
    g: Context, x: Term, index: Term, src: Term, axis: int, how: str | None
) -> Term:
    if how in ("max", "min") and g.opset < 18:
        raise Unsupported("it needs opset 18, for ScatterElements with max or min")
    if how and x.dtype in (DType.FLOAT16, DType.BFLOAT16, DType.BOOL):  # no kernel reduces these
        x, src = g.cast(x, DType.FLOAT), g.cast(src, DType.FLOAT)
    result = g.op("ScatterElements", x, index, src, axis=axis, reduction=how)
    if how in ("max", "min") and g.dtype.is_floating_point():
        nans = isolate_nan(g, x), index, isolate_nan(g, src)
        result = g.op("Add", result, g.op("ScatterElements", *nans, axis=axis, reduction="add"))
    return g.cast(result)


@symbolic("scatter scatter_reduce")
def scatter(
    g: Context,
    x: Term,
    dim: int,
    index: Term,
    src: Any,
    reduce: str | None = None,
    include_self: bool = True,
) -> Term:
    if reduce == "mean" or not include_self:
        raise Unsupported
    if 0 in index.shape:
        return x
    target, index, src = at_least_1d(g, x), at_least_1d(g, index), g.cast(src)
    for axis in range(src.rank):
        src = g.slice(src, axis, 0, index.shape[axis])
    how = reduce and _REDUCTIONS[reduce]
    result = _scatter_elements(g, target, index, g.expand(src, index.shape), dim % target.rank, how)
    return g.reshape(result, x.shape)


@symbolic("scatter_add")
def scatter_add(g: Context, x: Term, dim: int, index: Term, src: Term) -> Term:
    return scatter(g, x, dim, index, src, "add")


def _masked_write(g: Context, x: Term, indices: list[Any], values: Term) -> Term | None:
    """One mask, and values that are the same for everything it selects."""
    given = [axis for axis, index in enumerate(indices) if index is not None]
    mask = indices[given[0]]
    if len(given) > 1 or mask.dtype != DType.BOOL:
        return None
    trailing = x.rank - given[0] - mask.rank
    if any(dim != 1 for dim in values.shape[: max(values.rank - trailing, 0)]):
        return None
    values = g.squeeze(values, *range(values.rank - trailing))
    return g.op("Where", g.unsqueeze(mask, *range(mask.rank, mask.rank + trailing)), values, x)


@symbolic("index_put _index_put_impl _unsafe_index_put")
def index_put(
    g: Context, x: Term, indices: list[Any], values: Any, accumulate: bool = False
) -> Term:
    values = g.cast(values)
    if not accumulate and (result := _masked_write(g, x, indices, values)) is not None:
        return result
    found = by_axis(g, x, indices)
    axes = list(found)
    order = axes + [axis for axis in range(x.rank) if axis not in found]
    front = g.transpose(x, order)
    picked, rest = g.broadcast(*(index.shape for index in found.values())), front.shape[len(axes) :]
    before, count = axes[0] if are_adjacent(axes) else 0, len(picked)
    values = g.squeeze(values, *range(values.rank - count - len(rest)))
    values = g.expand(values, (*rest[:before], *picked, *rest[before:]))
    values = g.transpose(
        values,
        [*range(before, before + count), *range(before), *range(before + count, values.rank)],
    )
    if accumulate:
        # ScatterND runs in parallel in onnxruntime, and loses updates to a repeated index.
        flat = g.cast(0, DType.INT64)
        for axis, index in found.items():
            size = g.facts.maximum(x.shape[axis], 1)
            flat = g.op(
                "Add", g.op("Mul", flat, size), g.op("Mod", g.cast(index, DType.INT64), size)
            )
        rows = (product(picked), product(rest))
        table = g.reshape(front, (product(front.shape[: len(axes)]), rows[1]))
        places = g.expand(g.reshape(flat, (rows[0], 1)), rows)
        written = g.reshape(
            _scatter_elements(g, table, places, g.reshape(values, rows), 0, "add"), front.shape
        )
    else:
        written = g.op("ScatterND", front, coordinates(g, list(found.values())), values)
    return g.transpose(written, [order.index(axis) for axis in range(x.rank)])
