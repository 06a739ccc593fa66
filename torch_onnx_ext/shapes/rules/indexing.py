"""Operators that pick elements."""

from typing import Any

import numpy as np

from ..expr import Dim, ceil_div, ge, lt, product, symbols_of
from ..facts import Facts
from ..graph import DType, Term, is_static
from ..infer import Site, rule

# Runtimes read bounds from here on as "to the end".
FAR = (1 << 31) - 1


def slice_range(facts: Facts, size: Dim, start: Dim, end: Dim, step: Dim) -> tuple[Dim, Dim]:
    """The first index and the length of a slice, with ONNX's clamping."""
    forward = facts.at_least(step, 0)
    if not forward:
        int(step)

    def place(bound: Dim, low: Dim, high: Dim) -> Dim:
        if isinstance(bound, int) and abs(bound) >= FAR:
            return high if bound > 0 else facts.minimum(low, high)
        from_end = facts.minimum(facts.maximum(bound + size, low), high)
        return facts.where(lt(bound, 0), from_end, facts.minimum(bound, high))

    if forward:
        first, last = place(start, 0, size), place(end, 0, size)
    else:
        first, last = place(start, 0, size - 1), place(end, -1, size - 1)
    return first, facts.maximum(ceil_div(last - first, step), 0)


def slice_arguments(site: Site) -> list[tuple[int, Any, Any, Any]]:
    """``(axis, start, end, step)`` for each sliced axis; None where it is data."""
    count = site.inputs[1].shape[0]
    axes = site.axes(3, len(site.shape()), range(count))

    def column(index: int) -> Any:
        if not site.given(index):
            return [1] * count
        return [None] * count if site.inputs[index].data is None else site.inputs[index].data

    return list(zip(axes, column(1), column(2), column(4), strict=True))


def _has_unknown_sign(facts: Facts, bound: Any) -> bool:
    from_data = any(symbol.args[1] == "integer" for symbol in symbols_of([bound]))
    return from_data and not facts.at_least(bound, 0)


@rule("Slice")
def slice_(site: Site) -> Term:
    dims, data = list(site.shape()), site.inputs[0].data
    for axis, start, end, step in slice_arguments(site):
        if step == 1 and None not in (start, end) and site.facts.equal(start, end):
            dims[axis], data = 0, None
            continue
        ambiguous = isinstance(step, int) and step < 0 and isinstance(end, int) and end >= FAR
        # Spelling out both signs of a value from data helps no reader, and slows proofs.
        ambiguous |= any(_has_unknown_sign(site.facts, bound) for bound in (start, end))
        if ambiguous or start is None or end is None or step is None:
            dims[axis], data = site.fresh(), None
            continue
        first, dims[axis] = slice_range(site.facts, dims[axis], start, end, step)
        if data is not None and is_static([first, dims[axis], step]):
            data = data.take([first + step * i for i in range(dims[axis])], axis)
        else:
            data = None
    return site.like(dims, data)


@rule("Gather")
def gather(site: Site) -> Term:
    dims, axis = site.shape(), site.axis()
    shape = (*dims[:axis], *site.shape(1), *dims[axis + 1 :])
    data, indices = site.inputs[0].data, site.inputs[1].data
    if indices is None or not is_static(indices.flat):
        return site.like(shape)
    for index in {max(i, ~i) for i in indices.flat}:
        site.facts.require(ge(dims[axis], index + 1))
    if data is None:
        return site.like(shape)
    return site.like(shape, data.take(indices.astype(np.int64).ravel(), axis).reshape(shape))


@rule("GatherElements")
def gather_elements(site: Site) -> Term:
    return site.like(site.shape(1))


@rule("GatherND")
def gather_nd(site: Site) -> Term:
    *lead, depth = site.shape(1)
    return site.like((*lead, *site.shape()[site.attr("batch_dims", 0) + int(depth) :]))


def _at_most(site: Site, limit: Dim) -> Dim:
    count, high = site.fresh(), site.facts.bounds(limit)[1]
    for bound in (limit, high) if isinstance(high, int) else (limit,):
        site.facts.assume(ge(bound, count))
    return count


@rule("NonZero")
def nonzero(site: Site) -> Term:
    dims = site.shape()
    return Term(DType.INT64, (len(dims) if dims else site.fresh(), _at_most(site, product(dims))))


@rule("Compress")
def compress(site: Site) -> Term:
    if site.attr("axis") is None:
        return site.like([site.fresh()])
    return site.like(site.fresh() if i == site.axis() else d for i, d in enumerate(site.shape()))


@rule("TopK")
def top_k(site: Site) -> list[Term]:
    dims, axis, (k,) = list(site.shape()), site.axis(-1), site.values_or_fresh(1)
    site.facts.require(ge(dims[axis], k))
    site.facts.require(ge(k, 0))
    dims[axis] = k
    return [site.like(dims), Term(DType.INT64, tuple(dims))]


@rule("Unique")
def unique(site: Site) -> list[Term]:
    dims, count = list(site.shape()), site.fresh()
    if site.attr("axis") is None:
        length, dims = product(dims), [count]
    else:
        length, dims[site.axis()] = dims[site.axis()], count
    return [site.like(dims), *(Term(DType.INT64, (n,)) for n in (count, length, count))]


@rule("OneHot")
def one_hot(site: Site) -> Term:
    dims = list(site.shape())
    known = site.inputs[1].data is not None and site.inputs[1].dtype.is_integer()
    dims.insert(site.axis(-1, len(dims) + 1), site.values(1)[0] if known else site.fresh())
    return Term(site.inputs[2].dtype, tuple(dims))


@rule("NonMaxSuppression")
def non_max_suppression(site: Site) -> Term:
    return Term(DType.INT64, (_at_most(site, product(site.shape(1))), 3))
