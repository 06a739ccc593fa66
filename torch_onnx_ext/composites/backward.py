"""The kernels that derivative formulas call, where PyTorch has no decomposition of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..support.binding import per_axis
from .table import composite


def _fit_sizes(x: Tensor, sizes: Any) -> Tensor:
    """Crops the last axes of ``x`` to ``sizes``, or pads them with zeros."""
    pairs = zip(reversed(sizes), reversed(x.shape))
    return F.pad(x, [pad for size, present in pairs for pad in (0, size - present)])


def _convolve_transposed(x: Tensor, weight: Tensor, sizes: Any, settings: Any) -> Tensor:
    stride, padding, dilation, groups = settings
    zeros = [0] * len(sizes)
    full = torch.convolution(x, weight, None, stride, zeros, dilation, True, zeros, groups)
    index: Any = ..., *[slice(pad, None) for pad in padding]
    return _fit_sizes(full[index], sizes)


def _correlate(x: Tensor, y: Tensor, kernel: Any, settings: Any) -> Tensor:
    """The gradient of the weight of a convolution from ``x`` whose result has gradient ``y``."""
    stride, padding, dilation, groups = settings
    x = x.unflatten(1, (groups, x.size(1) // groups)).transpose(0, 2).flatten(1, 2)
    full = torch.convolution(
        x, y.transpose(0, 1), None, dilation, padding, stride, False, [0] * len(kernel), groups
    )
    return _fit_sizes(full.transpose(0, 1), kernel)


@composite("convolution_backward")
def pull_back_convolution(
    grad_output: Tensor,
    input: Tensor,
    weight: Tensor,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    groups: int,
    output_mask: Any,
) -> Any:
    rank = weight.dim() - 2
    settings: Any = *[per_axis(value, rank) for value in (stride, padding, dilation)], groups
    results = []
    if output_mask[0] and transposed:
        result = torch.convolution(
            grad_output,
            weight,
            None,
            settings[0],
            settings[1],
            settings[2],
            False,
            [0] * rank,
            groups,
        )
        results.append(_fit_sizes(result, input.shape[2:]))
    elif output_mask[0]:
        results.append(_convolve_transposed(grad_output, weight, input.shape[2:], settings))
    if output_mask[1]:
        pair = (grad_output, input) if transposed else (input, grad_output)
        results.append(_correlate(*pair, weight.shape[2:], settings))
    if output_mask[2]:
        results.append(grad_output.sum([0, *range(2, rank + 2)]))
    return results


def _define_max_pool(rank: int) -> None:
    @composite(f"max_pool{rank}d_with_indices_backward adaptive_max_pool{rank}d_backward")
    def pull_back_max_pool(grad_output: Tensor, x: Tensor, indices: Tensor) -> Tensor:
        zeros, rows = torch.zeros_like(x).flatten(-rank), grad_output.flatten(-rank)
        return zeros.scatter_add(-1, indices.flatten(-rank), rows).view(x.shape)


def _pull_back_separable(gradient: Tensor, sizes: Any, resize_axis: Any) -> Tensor:
    """For a linear map that treats each axis alone. The identity gives its matrix for an axis."""
    for index, size in enumerate(sizes):
        axis = index - len(sizes)
        identity = torch.eye(size, dtype=gradient.dtype, device=gradient.device)
        matrix = resize_axis(identity[None], index, gradient.size(axis))[0]
        gradient = (gradient.movedim(axis, -1) @ matrix.mT).movedim(-1, axis)
    return gradient


def _define_average_pool(rank: int) -> None:
    @composite(f"_adaptive_avg_pool{rank}d_backward")
    def pull_back_adaptive_pool(grad_output: Tensor, x: Tensor) -> Tensor:
        return _pull_back_separable(
            grad_output, x.shape[-rank:], lambda rows, _, size: F.adaptive_avg_pool1d(rows, size)
        )

    @composite(f"avg_pool{rank}d_backward")
    def pull_back_average_pool(
        grad_output: Tensor,
        x: Tensor,
        kernel_size: Any,
        stride: Any,
        padding: Any,
        ceil_mode: bool,
        count_include_pad: bool,
        divisor_override: Any,
    ) -> Tensor:
        if divisor_override is not None:
            raise NotImplementedError

        def pool_axis(rows: Tensor, index: int, _: int) -> Tensor:
            size, step, pad = [
                per_axis(v, rank)[index] for v in (kernel_size, stride or kernel_size, padding)
            ]
            return F.avg_pool1d(rows, size, step, pad, ceil_mode, count_include_pad)

        return _pull_back_separable(grad_output, x.shape[-rank:], pool_axis)


def _define_upsampling(name: str, kernel: Any, is_plane: bool = False) -> None:
    @composite(name)
    def pull_back_upsampling(
        grad_output: Tensor,
        input_size: Any,
        align_corners: Any = None,
        scales: Any = None,
        scales_d: Any = None,
        scales_h: Any = None,
        scales_w: Any = None,
    ) -> Tensor:
        rank, flags = len(input_size) - 2, [align_corners] * (align_corners is not None)
        factors = [scales] if rank == 1 else [scales_d, scales_h, scales_w][-rank:]

        def resize_axis(rows: Tensor, index: int, size: int) -> Tensor:
            if is_plane:
                return kernel(rows[:, :, None], [1, size], *flags, None, factors[index])[:, :, 0]
            return kernel(rows, [size], *flags, factors[index])

        return _pull_back_separable(grad_output, input_size[2:], resize_axis)


@composite("embedding_dense_backward")
def pull_back_embedding(
    grad_output: Tensor,
    indices: Tensor,
    num_weights: int,
    padding_idx: int,
    scale_grad_by_freq: bool,
) -> Tensor:
    if scale_grad_by_freq:
        raise NotImplementedError
    width = grad_output.size(-1)
    rows = grad_output.masked_fill((indices == padding_idx)[..., None], 0)
    zeros = grad_output.new_zeros(num_weights, width)
    return zeros.index_add(0, indices.flatten(), rows.reshape(indices.numel(), width))


@composite("hardshrink_backward softshrink_backward")
def pull_back_shrinkage(grad_output: Tensor, x: Tensor, lambd: float) -> Tensor:
    return grad_output.masked_fill(x.abs() <= lambd, 0)


@composite(" ".join(f"replication_pad{rank}d_backward" for rank in (1, 2, 3)))
def pull_back_replication(grad_output: Tensor, x: Tensor, padding: Any) -> Tensor:
    def pad_axis(rows: Tensor, index: int, _: int) -> Tensor:
        return F.pad(rows, padding[len(padding) - 2 * index - 2 :][:2], "replicate")

    return _pull_back_separable(grad_output, x.shape[-len(padding) // 2 :], pad_axis)


_aten = torch.ops.aten
for _rank in (2, 3):
    _define_max_pool(_rank)
    _define_average_pool(_rank)
_define_upsampling(
    "upsample_linear1d_backward upsample_bilinear2d_backward upsample_trilinear3d_backward",
    _aten.upsample_linear1d.default,
)
_define_upsampling(
    " ".join(f"upsample_nearest{rank}d_backward" for rank in (1, 2, 3)),
    _aten.upsample_nearest1d.default,
)
_define_upsampling("upsample_bicubic2d_backward", _aten.upsample_bicubic2d.default, True)
