"""Scatters that reduce, for opsets whose ScatterElements can only overwrite."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .shaping import along, count
from .statistics import scan
from .table import composite

type Reduction = Callable[[Tensor, Tensor], Tensor]

_REDUCTIONS: dict[str, Reduction] = {
    "add": torch.add,
    "sum": torch.add,
    "multiply": torch.mul,
    "prod": torch.mul,
    "amax": torch.maximum,
    "amin": torch.minimum,
}


def _reduce_into(x: Tensor, offsets: Tensor, values: Tensor, reduction: Reduction) -> Tensor:
    """Sorts the updates by their offset in ``x``, and scans each segment of equal offsets."""

    def combine(a: Tensor, a_offset: Tensor, b: Tensor, b_offset: Tensor) -> list[Tensor]:
        return [torch.where(a_offset == b_offset, reduction(a, b), b), b_offset]

    offsets, order = offsets.flatten().sort()
    totals = scan(combine, 0, values.flatten()[order], offsets)[0]
    next_offsets = torch.cat([offsets, offsets.new_full((1,), -1)])[1:]
    segment_ends = (offsets != next_offsets).nonzero()[:, 0]
    flat, targets = x.flatten(), offsets[segment_ends]
    return flat.scatter(0, targets, reduction(flat[targets], totals[segment_ends])).reshape(x.shape)


@composite("scatter scatter_add")
def scatter_by_sorting(
    x: Tensor, dim: int, index: Tensor, src: Tensor | float, reduce: str = "sum"
) -> Tensor:
    target, index = torch.atleast_1d(x), torch.atleast_1d(index).long()
    if isinstance(src, Tensor):
        values = torch.atleast_1d(src)[tuple(slice(size) for size in index.shape)]
    else:
        values = x.new_full(index.shape, src)
    offsets = torch.zeros_like(index)
    for axis in range(target.dim()):
        coordinate = along(count(x, index.size(axis)), axis, target.dim())
        coordinate = index if axis == dim % target.dim() else coordinate
        offsets = offsets * target.size(axis) + coordinate
    return _reduce_into(x, offsets, values, _REDUCTIONS[reduce])


@composite("index_put _index_put_impl _unsafe_index_put")
def accumulate_by_sorting(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool
) -> Tensor:
    if not accumulate:
        raise NotImplementedError("index_put needs opset 11")
    offsets = count(x, math.prod(x.shape)).reshape(x.shape)
    offsets = offsets[tuple(slice(None) if index is None else index for index in indices)]
    values = torch.broadcast_tensors(values, offsets)[0]
    return _reduce_into(x, offsets, values.to(x.dtype), torch.add)


@composite("scatter_reduce")
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, include_self: bool
) -> Tensor:
    if include_self and reduce != "mean":
        return scatter_by_sorting(x, dim, index, src, reduce)
    if not include_self:  # start from what leaves the reduction unchanged
        seed = {"sum": 0, "mean": 0, "prod": 1}.get(reduce)
        x = x.scatter(dim, index, src) if seed is None else x.scatter(dim, index, seed)
    if reduce != "mean":
        return x.scatter_reduce(dim, index, src, reduce)
    counts = (
        torch.full_like(x, int(include_self))
        .scatter_add(dim, index, torch.ones_like(src))
        .clamp(min=1)
    )
    total = x.scatter_add(dim, index, src)
    return total / counts if x.is_floating_point() else total // counts
