"""Operators that make, rearrange or join tensors without computing on their elements."""

from collections.abc import Iterable
from itertools import accumulate
from typing import Any

import numpy as np

from .. import real
from ..expr import Dim, ceil_div, eq, ge, is_symbolic, product, total
from ..graph import TRACKED_ELEMENTS, DType, Term, is_static, objects
from ..infer import Site, Unknown, rule
from ..precision import is_exact
from .elementwise import INTEGERS


def _reshaped(site: Site, dims: Iterable[Dim]) -> Term:
    shape, data = tuple(dims), site.inputs[0].data
    return site.like(shape, data.reshape(shape) if data is not None and is_static(shape) else None)


def _is_small(shape: Any) -> bool:
    return is_static(shape) and product(shape) <= TRACKED_ELEMENTS


@rule("Shape")
def shape(site: Site) -> Term:
    dims = site.shape()[site.attr("start", 0) : site.attr("end")]
    return Term(DType.INT64, (len(dims),), objects(dims))


@rule("Size")
def size(site: Site) -> Term:
    return Term(DType.INT64, (), objects([product(site.shape())], ()))


@rule("Reshape")
def reshape(site: Site) -> Term:
    facts, source = site.facts, site.inputs[0].shape
    if site.inputs[1].data is None:
        return site.like(site.values_or_fresh(1))
    dims: list[Any] = []
    for axis, dim in enumerate(site.values(1)):
        if dim != -1 and not facts.at_least(dim, 0):
            dim = site.fresh()
        elif dim != -1 and not site.attr("allowzero") and not facts.at_least(dim, 1):
            if source is None:
                dim = site.fresh()
            elif axis < len(source):
                dim = facts.where(eq(dim, 0), source[axis], dim)
        dims.append(dim)
    if source is None:
        return site.like(site.fresh() if dim == -1 else dim for dim in dims)
    # Cancel equal factors first: that keeps the quotient and the requirement short.
    left, right = list(source), [dim for dim in dims if dim != -1]
    if -1 in dims:
        for dim in right:  # beside a 0, the standard gives -1 no meaning
            facts.require(ge(dim, 1))
    for dim in list(right):
        if dim in left and facts.at_least(dim, 1):
            left.remove(dim)
            right.remove(dim)
    if -1 in dims:
        facts.require(eq(product(left) % product(right), 0))
        dims[dims.index(-1)] = product(left) // product(right)
    else:
        facts.require(eq(product(left), product(right)))
    return _reshaped(site, dims)


@rule("Flatten")
def flatten(site: Site) -> Term:
    dims, axis = site.shape(), site.attr("axis", 1)
    return _reshaped(site, (product(dims[:axis]), product(dims[axis:])))


@rule("Squeeze")
def squeeze(site: Site) -> Term:
    dims = site.shape()
    axes = site.axes(1, len(dims))
    if not axes:
        ones = [site.facts.decide(eq(dim, 1)) for dim in dims]
        if None in ones or (axes == [] and any(ones)):
            return Term(site.dtype)
        axes = [axis for axis, one in enumerate(ones) if one]
    for axis in axes:
        site.facts.require(eq(dims[axis], 1))
    return _reshaped(site, (dim for axis, dim in enumerate(dims) if axis not in axes))


@rule("Unsqueeze")
def unsqueeze(site: Site) -> Term:
    dims = list(site.shape())
    for axis in sorted(site.axes(1, len(dims) + len(site.values(1)))):
        dims.insert(axis, 1)
    return _reshaped(site, dims)


@rule("Transpose")
def transpose(site: Site) -> Term:
    dims, data = site.shape(), site.inputs[0].data
    order = site.attr("perm", range(len(dims))[::-1])
    return site.like(
        (dims[axis] for axis in order), None if data is None else data.transpose(order)
    )


@rule("Expand")
def expand(site: Site) -> Term:
    dims, data = site.broadcast(site.shape(), tuple(site.values_or_fresh(1))), site.inputs[0].data
    if site.inputs[1].data is None:  # the symbols above stand for nothing that can be read
        return site.like(d if isinstance(d, int) else site.fresh() for d in dims)
    keep = data is not None and _is_small(dims)
    return site.like(dims, np.broadcast_to(data, dims) if keep else None)  # type: ignore[arg-type]


@rule("Tile")
def tile(site: Site) -> Term:
    if site.inputs[1].data is None:
        return site.like(site.fresh() for _ in site.shape())
    repeats, data = site.values(1), site.inputs[0].data
    dims = tuple(dim * count for dim, count in zip(site.shape(), repeats, strict=True))
    return site.like(dims, np.tile(data, repeats) if data is not None and _is_small(dims) else None)


@rule("Concat")
def concat(site: Site) -> Term:
    shapes = [site.shape(i) for i in range(len(site.inputs))]
    axis = site.axis()
    # onnxruntime lets an empty operand have any other dimensions.
    possible = [s for s in shapes if 0 not in s] or shapes
    dims = list(possible[0])
    for other in possible[1:]:
        dims = [a if i == axis else site.unify(a, b) for i, (a, b) in enumerate(zip(dims, other))]
    dims[axis] = total(s[axis] for s in shapes)
    if any(term.data is None for term in site.inputs):
        return site.like(dims)
    return site.like(dims, np.concatenate([term.data for term in site.inputs], axis))


@rule("Split")
def split(site: Site) -> list[Term]:
    dims, axis, data = site.shape(), site.axis(), site.inputs[0].data
    if site.given(1):
        sizes = site.values_or_fresh(1)
    else:
        step = ceil_div(dims[axis], site.count)
        sizes = [*[step] * (site.count - 1), dims[axis] - step * (site.count - 1)]
    if not site.given(1) or site.inputs[1].data is not None:
        site.facts.require(eq(total(sizes), dims[axis]))
        for extent in sizes:
            site.facts.require(ge(extent, 0))
    pieces: list[Any] = [None] * site.count
    if data is not None and is_static(sizes):
        pieces = np.split(data, list(accumulate(map(int, sizes[:-1]))), axis)
    return [site.like((*dims[:axis], n, *dims[axis + 1 :]), p) for n, p in zip(sizes, pieces)]


@rule("Pad")
def pad(site: Site) -> Term:
    dims = list(site.shape())
    axes = site.axes(3, len(dims), range(len(dims)))
    pads = site.inputs[1].data
    for index, axis in enumerate(axes):
        if pads is None:
            dims[axis] = site.fresh()
        else:
            dims[axis] += pads[index] + pads[index + len(axes)]
            site.facts.require(ge(dims[axis], 0))
    return site.like(dims)


@rule("ConstantOfShape")
def constant_of_shape(site: Site) -> Term:
    dims, fill = tuple(site.values_or_fresh(0)), site.attr("value")
    for dim in dims:
        site.facts.require(ge(dim, 0))
    if fill is None or fill.dtype not in INTEGERS or not _is_small(dims):
        return Term(DType.FLOAT if fill is None else fill.dtype, dims)
    return Term(fill.dtype, dims, objects([int(fill.numpy().item())] * product(dims), dims))


@rule("Range")
def range_(site: Site) -> Term:
    (start,), (stop,), (step,) = (site.values(i) for i in range(3))
    if site.dtype not in INTEGERS:
        steps = real.apply("div", real.apply("sub", stop, start), step)
        exact = real.exactly_rounded("ceil", steps) if is_symbolic(steps) else None
        if exact is None or not is_exact(steps, site.dtype, site.facts):
            raise Unknown
        return site.like([site.facts.maximum(exact, 0)])
    count = site.facts.maximum(ceil_div(stop - start, step), 0)
    if not _is_small([count]):
        return site.like([count])
    return site.like([count], objects(start + step * i for i in range(count)))


@rule("DepthToSpace", "SpaceToDepth")
def move_blocks(site: Site) -> Term:
    (batch, channels, height, width), k = site.shape(), site.attr("blocksize")
    if site.op == "DepthToSpace":
        return site.like((batch, channels // (k * k), height * k, width * k))
    site.facts.require(eq(height % k, 0) * eq(width % k, 0))
    return site.like((batch, channels * k * k, height // k, width // k))
