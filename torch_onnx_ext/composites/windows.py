"""Pooling, unfolding and convolution with windows that are only known at runtime."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support import torch_adapter
from ..support.binding import per_axis
from .shaping import along, count
from .table import composite, is_constant, smaller

# For one axis: the positions that each window reads [windows, taps], and which of them count.
Window = tuple[Tensor, Tensor]


def _sliding(
    x: Tensor, size: int, kernel: int, stride: int, padding: int, dilation: int, ceil: bool
) -> Window:
    room = size + 2 * padding - dilation * (kernel - 1) - 1
    last = (
        smaller((room + stride - 1) // stride, (size + padding - 1) // stride)
        if ceil
        else room // stride
    )
    places = count(x, last + 1)[:, None] * stride - padding + count(x, kernel) * dilation
    return places, (places >= 0) & (places < size)


def _adaptive(x: Tensor, size: int, wanted: int) -> Window:
    index = count(x, wanted)[:, None]
    places = index * size // wanted + count(x, size // wanted + 2)
    return places, places < ((index + 1) * size + wanted - 1) // wanted


def _taps(x: Tensor, dim: int, window: Window, fill: Any) -> Tensor:
    """The axis becomes (windows, taps). ``dim`` is negative."""
    places, valid = window
    index: Any = (..., places.clamp(0, x.size(dim) - 1), *[slice(None)] * (-1 - dim))
    taken = x[index]
    return taken.masked_fill(~valid.reshape(*valid.shape, *[1] * (-1 - dim)), fill)


def _maxima(x: Tensor, windows: Sequence[Window]) -> tuple[Tensor, Tensor]:
    spatial = x.shape[-len(windows) :]
    where = count(x, math.prod(spatial)).reshape(spatial).expand(x.shape)
    lowest = -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    # The last axis goes first, so that the earliest of equal values wins.
    for dim, window in zip(range(-1, -9, -1), reversed(windows)):
        x, best = _taps(x, dim, window, lowest).max(dim, keepdim=True)
        x, where = x.squeeze(dim), _taps(where, dim, window, 0).gather(dim, best).squeeze(dim)
    return x, where


def _sliding_windows(
    n: int, x: Tensor, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool
) -> list[Window]:
    settings = (
        per_axis(v, n) for v in (kernel, kernel if stride == [] else stride, padding, dilation)
    )
    return [
        _sliding(x, size, k, s, p, d, ceil) for size, k, s, p, d in zip(x.shape[-n:], *settings)
    ]


def max_pool(
    n: int,
    both: bool,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> Any:
    found = _maxima(x, _sliding_windows(n, x, kernel_size, stride, padding, dilation, ceil_mode))
    return found if both else found[0]


def avg_pool(
    n: int,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any = None,
) -> Tensor:
    windows = _sliding_windows(n, x, kernel_size, stride, padding, 1, ceil_mode)
    divisor: Tensor | int = 1
    for dim, window, pad in zip(range(-n, 0), windows, per_axis(padding, n)):
        counted = window[0] < x.size(dim) + pad if count_include_pad else window[1]
        x = _taps(x, dim, window, 0).sum(dim)
        divisor = divisor * along(counted.sum(1), dim, x.dim())
    divisor = divisor if divisor_override is None else divisor_override
    return x / divisor if x.is_floating_point() else x.div(divisor, rounding_mode="trunc")


def adaptive_avg_pool(n: int, x: Tensor, output_size: Any) -> Tensor:
    for dim, wanted in zip(range(-n, 0), per_axis(output_size, n)):
        window = _adaptive(x, x.size(dim), wanted)
        x = _taps(x, dim, window, 0).sum(dim) / along(window[1].sum(1), dim, x.dim())
    return x


def adaptive_max_pool(n: int, x: Tensor, output_size: Any) -> Any:
    if all(is_constant(size) and size == 1 for size in per_axis(output_size, n)):
        return [t.reshape(*t.shape, *[1] * n) for t in x.flatten(-n).max(-1)]
    return _maxima(x, [_adaptive(x, *pair) for pair in zip(x.shape[-n:], per_axis(output_size, n))])


for _n in (1, 2, 3):
    composite(f"max_pool{_n}d")(functools.partial(max_pool, _n, False))
    composite(f"max_pool{_n}d_with_indices")(functools.partial(max_pool, _n, True))
    composite(f"avg_pool{_n}d")(functools.partial(avg_pool, _n))
    composite(f"adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d")(
        functools.partial(adaptive_avg_pool, _n)
    )
    composite(f"adaptive_max_pool{_n}d")(functools.partial(adaptive_max_pool, _n))


@composite("max_unpool2d max_unpool3d")
def max_unpool(x: Tensor, indices: Tensor, output_size: list[int]) -> Tensor:
    n = len(output_size)
    blank = x.new_zeros(*x.shape[:-n], math.prod(output_size))
    return blank.scatter(-1, indices.flatten(-n), x.flatten(-n)).unflatten(-1, output_size)


def _patch_places(x: Tensor, size: Sequence[int], *settings: Any) -> tuple[Tensor, list[int]]:
    """[taps, windows] positions in the padded image, and that image's size."""
    kernel, dilation, padding, stride = (per_axis(v, 2) for v in settings)
    padded = [extent + 2 * pad for extent, pad in zip(size, padding)]
    rows, columns = (
        _sliding(x, n, k, s, 0, d, False)[0].T
        for n, k, s, d in zip(padded, kernel, stride, dilation)
    )
    places = rows[:, None, :, None] * padded[1] + columns[:, None]
    return places.flatten(2).flatten(0, 1), padded


@composite("im2col")
def im2col(x: Tensor, kernel_size: Any, dilation: Any, padding: Any, stride: Any) -> Tensor:
    places, _ = _patch_places(x, x.shape[-2:], kernel_size, dilation, padding, stride)
    top, left = per_axis(padding, 2)
    return F.pad(x, (left, left, top, top)).flatten(-2)[..., places].flatten(-3, -2)


@composite("col2im")
def col2im(
    x: Tensor, output_size: Any, kernel_size: Any, dilation: Any, padding: Any, stride: Any
) -> Tensor:
    places, padded = _patch_places(x, output_size, kernel_size, dilation, padding, stride)
    values = x.unflatten(-2, (-1, places.size(0))).flatten(-2)
    blank = x.new_zeros(*values.shape[:-1], math.prod(padded))
    image = blank.scatter_add(-1, places.flatten().expand(values.shape), values).unflatten(
        -1, padded
    )
    top, left = per_axis(padding, 2)
    return image.narrow(-2, top, output_size[0]).narrow(-1, left, output_size[1])


@composite("_convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    n = weight.dim() - 2
    # onnxruntime convolves in float32, which does not hold these dtypes.
    has_kernel = x.dtype not in (torch.float64, torch.int64, torch.int32)
    if transposed and not has_kernel:
        for dim, step in enumerate(stride, 2):  # insert zeros between the elements
            spread = F.pad(x.movedim(dim, -1).unsqueeze(-1), (0, step - 1)).flatten(-2)
            x = spread.movedim(-1, dim)
        margins = [d * (k - 1) - p for d, k, p in zip(dilation, weight.shape[2:], padding)]
        pads = [
            (m, m + extra - step + 1) for m, extra, step in zip(margins, output_padding, stride)
        ]
        x = F.pad(x, [amount for pair in reversed(pads) for amount in pair])
        weight = weight.unflatten(0, (groups, weight.size(0) // groups)).transpose(1, 2)
        weight = weight.flatten(0, 1).flip(list(range(2, 2 + n)))
        return convolution(x, weight, bias, [1] * n, [0] * n, dilation, False, [0] * n, groups)
    if transposed:  # compute it whole, then crop and extend
        settings = (
            list(map(int, stride)),
            [0] * n,
            list(map(int, dilation)),
            True,
            [0] * n,
            int(groups),
        )
        result = torch_adapter.convolution(x, weight, None, *settings)
        result = F.pad(
            result,
            [v for p, more in zip(padding[::-1], output_padding[::-1]) for v in (-p, more - p)],
        )
    elif has_kernel and is_constant(groups, *stride, *dilation):
        x = F.pad(x, [p for p in padding[::-1] for _ in range(2)])
        result = torch_adapter.convolution(
            x, weight, None, stride, [0] * n, dilation, False, [0] * n, groups
        )
    else:  # one matrix product for each group
        windows = _sliding_windows(n, x, list(weight.shape[2:]), stride, padding, dilation, False)
        for axis, window in enumerate(windows):
            x = _taps(x, axis - n, window, 0).movedim(axis - n, 2 + axis)
        columns = (
            x.flatten(-n).flatten(1, 1 + n).unflatten(1, (groups, math.prod(weight.shape[1:])))
        )
        result = (
            (weight.flatten(1).unflatten(0, (groups, -1)) @ columns)
            .flatten(1, 2)
            .unflatten(-1, x.shape[-n:])
        )
    return result if bias is None else result + along(bias, 1, result.dim())
