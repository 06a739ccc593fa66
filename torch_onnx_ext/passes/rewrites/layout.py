"""Chains of reshapes, transposes, expansions and joins."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...shapes.expr import Dim
from ...shapes.graph import Term, is_static
from ...shapes.infer import Site
from ..folding import RESHAPES
from ..reshape_targets import best_target
from .table import rewrite

if TYPE_CHECKING:
    from ..builder import Builder


@rewrite(*RESHAPES, "Expand", "Tile", "Concat", "Split")
def drop_if_shape_is_kept(builder: Builder, site: Site, out: Term) -> Term | None:
    candidates = site.inputs if site.op == "Concat" else site.inputs[:1]
    return next((x for x in candidates if builder.facts.same_shape(x.shape, out.shape)), None)


@rewrite("Pad")
def drop_zero_padding(builder: Builder, site: Site, out: Term) -> Term | None:
    pads = site.inputs[1].data
    unpadded = pads is not None and all(builder.facts.equal(pad, 0) for pad in pads)
    return site.inputs[0] if unpadded else None


@rewrite("Resize")
def drop_resize_to_same_size(builder: Builder, site: Site, out: Term) -> Term | None:
    mode = site.attr("coordinate_transformation_mode", "half_pixel")
    if site.given(3) and site.shape(3) != (0,) and not mode.startswith("tf_"):
        return drop_if_shape_is_kept(builder, site, out)
    return None


def _inserted_ones(short: Sequence[Dim], long: Sequence[Dim]) -> list[int] | None:
    axes, rest = [], list(short)
    for axis, dim in enumerate(long):
        if rest and rest[0] == dim:
            rest.pop(0)
        elif dim == 1:
            axes.append(axis)
        else:
            return None
    return None if rest else axes


def _reshape_if_cheap(
    builder: Builder, x: Term, shape: Sequence[Dim], any_target: bool
) -> Term | None:
    if builder.facts.same_shape(x.shape, shape):
        return x
    if axes := _inserted_ones(x.shape, shape):
        return builder.op("Unsqueeze", x, builder.sizes(axes))
    if axes := _inserted_ones(shape, x.shape):
        return builder.op("Squeeze", x, builder.sizes(axes))
    target = best_target(builder.facts, x.shape, shape, builder.opset)
    if target is not None and (any_target or is_static(target[0])):
        return builder.reshape(x, shape)
    return None


@rewrite(*RESHAPES)
def merge_reshapes(builder: Builder, site: Site, out: Term) -> Term | None:
    inner = site.inputs[0].made_by(*RESHAPES)
    if inner and inner.inputs[0].shape is not None:
        return _reshape_if_cheap(builder, inner.inputs[0], out.shape, site.op == "Reshape")
    return None


@rewrite("Transpose")
def merge_transposes(builder: Builder, site: Site, out: Term) -> Term | None:
    (x,) = site.inputs
    backwards = tuple(range(x.rank))[::-1]
    order = site.attr("perm", backwards)
    if inner := x.made_by("Transpose"):
        first = inner.attrs.get("perm", backwards)
        return builder.op("Transpose", inner.inputs[0], perm=[first[axis] for axis in order])
    moved = [axis for axis in order if x.shape[axis] != 1]
    return _reshape_if_cheap(builder, x, out.shape, False) if moved == sorted(moved) else None


@rewrite("Expand")
def merge_expands(builder: Builder, site: Site, out: Term) -> Term | None:
    x = site.inputs[0]
    if inner := x.made_by("Expand"):
        return builder.expand(inner.inputs[0], out.shape)
    if axes := _inserted_ones(x.shape, out.shape):
        if axes == list(range(len(axes))):
            return builder.op("Unsqueeze", x, builder.sizes(axes))
    return None


@rewrite("Concat")
def merge_concats(builder: Builder, site: Site, out: Term) -> Term | None:
    axis = site.axis()
    parts: list[Term] = []
    for x in site.inputs:
        inner = x.made_by("Concat")
        # A long chain of joins would otherwise cost its length squared.
        if inner and inner.attrs["axis"] % out.rank == axis and len(inner.inputs) < 8:
            parts += inner.inputs
        elif x.rank != out.rank or not builder.facts.equal(x.shape[axis], 0):
            parts.append(x)
    return (
        builder.op("Concat", *parts, axis=axis) if parts and tuple(parts) != site.inputs else None
    )
