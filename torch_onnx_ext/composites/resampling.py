"""Resizing one axis at a time, with PyTorch's own coordinates."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from ..symbolics.resampling import KINDS
from .shaping import along, count
from .table import composite, is_constant, larger, smaller

# The largest sum of output height and width that PyTorch's CPU kernels treat as a small image.
_SMALL_IMAGE_EXTENT = 128


def _cubic(distance: Tensor, a: float) -> Tensor:
    d = distance.abs()
    near, far = ((a + 2) * d - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return torch.where(d < 1, near, torch.where(d < 2, far, 0.0))


def _resize_axis(kind: str, x: Tensor, dim: int, wanted: int, scale: Any, corners: bool) -> Tensor:
    ratio: Any
    size, precise = x.size(dim), torch.float64 if x.dtype == torch.float64 else torch.float32
    if corners:
        ratio = (size - 1) / larger(wanted - 1, 1) * smaller(wanted - 1, 1)
    else:
        ratio = size / wanted if scale is None else 1 / scale
    mode, _, variant = kind.partition("-")
    index = count(x, wanted).to(torch.float32 if mode == "nearest" else precise)
    if mode == "nearest":
        return x.index_select(
            dim, ((index + 0.5 * bool(variant)) * ratio).long().clamp(max=size - 1)
        )
    if (mode == "linear" or variant) and scale is not None:
        ratio = ratio + (1 - ratio) * (size == wanted)  # an axis that keeps its size is copied
    centre = index * ratio if corners and not variant else (index + 0.5) * ratio - 0.5
    stretch = larger(ratio, 1.0) if variant else 1
    reach = math.ceil(stretch * (1 if mode == "linear" else 2))
    places = centre.floor()[:, None] + (count(x, 2 * reach) + 1 - reach)
    distance = (places - centre[:, None]) / stretch
    weights = (
        (1 - distance.abs()).clamp(min=0)
        if mode == "linear"
        else _cubic(distance, -0.5 if variant else -0.75)
    )
    if variant:
        weights = weights * ((places >= 0) & (places < size))
        weights = weights / weights.sum(1, keepdim=True)
    taken = x[(slice(None),) * dim + (places.long().clamp(0, size - 1),)]
    return (taken * weights.reshape(*weights.shape, *[1] * (x.dim() - dim - 1))).sum(dim + 1)


def _snap_scale(scale: float, input_size: int, output_size: int, output_extent: int) -> float:
    """PyTorch's nearest kernel for small images ignores the scale of a kept or doubled axis."""
    snapped = scale
    for factor in (1, 2):
        # A constant scale outside this interval keeps or doubles only an axis of size 1.
        if not is_constant(scale) or factor < scale < factor + 0.5:
            is_ignored = (output_extent <= _SMALL_IMAGE_EXTENT) & (
                output_size == factor * input_size
            )
            snapped = snapped + (factor - scale) * is_ignored
    return snapped


def resize(
    kind: str,
    x: Tensor,
    output_size: Any,
    align_corners: bool = False,
    scale_factors: Any = None,
    scales: Any = None,
    scales_d: Any = None,
    scales_h: Any = None,
    scales_w: Any = None,
) -> Tensor:
    factors = (
        scale_factors or [scales_d, scales_h, scales_w if scales is None else scales][2 - x.dim() :]
    )
    sizes = output_size or [math.floor(size * s) for size, s in zip(x.shape[2:], factors)]
    for dim, (wanted, scale) in enumerate(zip(sizes, factors), 2):
        if kind == "nearest" and x.dim() == 4 and scale is not None:
            scale = _snap_scale(scale, x.size(dim), wanted, sum(sizes))
        x = _resize_axis(kind, x, dim, wanted, scale, align_corners)
    return x


for _name, _kind in KINDS.items():
    composite(_name)(functools.partial(resize, _kind))


@composite("affine_grid_generator")
def affine_grid(theta: Tensor, size: list[int], align_corners: bool) -> Tensor:
    rank = len(size) - 2
    grid = theta[:, :, rank].reshape(theta.size(0), *[1] * rank, rank)
    for axis, extent in enumerate(size[2:]):
        steps = (2 * count(theta, extent) + 1 - extent).to(theta.dtype)
        steps = steps / (larger(extent - 1, 1) if align_corners else extent)
        column = theta[:, :, rank - 1 - axis].reshape(theta.size(0), *[1] * rank, rank)
        grid = grid + along(steps, axis, rank + 1) * column
    return grid


@composite("grid_sampler grid_sampler_2d")
def bicubic_grid_sample(
    x: Tensor, grid: Tensor, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Tensor:
    if interpolation_mode != 2:
        raise NotImplementedError
    taps = []
    for axis, size in enumerate((x.size(3), x.size(2))):
        centre = (grid[..., axis, None] + 1) / 2 * (size - align_corners) - 0.5 * (
            not align_corners
        )
        places = centre.floor() + (count(x, 4) - 1)
        weights = _cubic(places - centre, -0.75)
        if padding_mode == 0:
            weights = weights * ((places >= 0) & (places < size))
        elif padding_mode == 2:
            span, edge = larger(size - align_corners, 1), 0.5 * (not align_corners)
            places = span - ((places + edge) % (2 * span) - span).abs() - edge
        taps.append((places.clamp(0, size - 1).long(), weights))
    (columns, across), (rows, down) = taps
    places = (rows[..., None] * x.size(3) + columns[..., None, :]).flatten(1)
    taken = x.flatten(2).gather(2, places[:, None].expand(-1, x.size(1), -1))
    weights = (down[..., None] * across[..., None, :]).flatten(-2)
    return (taken.unflatten(2, weights.shape[1:]) * weights[:, None]).sum(-1)
