"""Convolution, pooling and normalisation."""

import functools
from collections.abc import Sequence
from typing import Any

from ..errors import Unsupported
from ..shapes.expr import Dim, eq, ge, product
from ..shapes.graph import DType, Term, is_static
from ..support.binding import per_axis
from .context import Context
from .layout import pad
from .lookup import symbolic


@symbolic("_convolution")
def convolution(
    g: Context,
    x: Term,
    weight: Term,
    bias: Term | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Term:
    attrs = dict(strides=stride, pads=padding * 2, dilations=dilation, group=groups)
    attrs |= {"kernel_shape": weight.shape[2:] if is_static(weight.shape[2:]) else None}
    if transposed:
        if any(extra >= step for extra, step in zip(output_padding, stride)):
            raise Unsupported
        attrs |= {"output_padding": output_padding}
    operands = [term and g.cast(term) for term in (x, weight, bias)]
    return g.op("ConvTranspose" if transposed else "Conv", *operands, **attrs)


def _end_pads(
    spans: Sequence[int], stride: Sequence[int], padding: Sequence[int], ceil: bool
) -> list[int]:
    """Padding the end gives ceil_mode's extra window, on which runtimes otherwise disagree."""
    return [max(min(p + s - 1, k - 1), p) if ceil else p for k, s, p in zip(spans, stride, padding)]


def _covers_everything(
    g: Context, x: Term, kernel: list[Dim], padding: list[int]
) -> list[int] | None:
    """The axes to reduce, if each window side is the whole axis or, stepping by one, a point."""
    axes = range(x.rank - len(kernel), x.rank)
    whole = [axis for axis, k in zip(axes, kernel) if g.facts.equal(k, x.shape[axis])]
    return (
        whole
        if all(p == 0 for p in padding) and all(a in whole or k == 1 for a, k in zip(axes, kernel))
        else None
    )


def max_pool(
    count: int,
    g: Context,
    x: Term,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> list[Term]:
    kernel, padding, dilation = (per_axis(v, count) for v in (kernel_size, padding, dilation))
    stride = per_axis(stride, count) or kernel
    if not is_static(kernel) and g.count == 1 and stride == kernel and set(dilation) == {1}:
        if whole := _covers_everything(g, x, kernel, padding):
            return [g.reduce("ReduceMax", x, whole, keep=True)]
    ends = _end_pads(
        [d * (k - 1) + 1 for k, d in zip(kernel, dilation)], stride, padding, ceil_mode
    )
    if any(end >= k for end, k in zip(ends, kernel)):
        raise Unsupported
    batched = x.rank == count + 2
    attrs = dict(kernel_shape=kernel, strides=stride, pads=padding + ends)
    spread = dilation if set(dilation) != {1} else None
    found = g.ops(
        g.count, "MaxPool", x if batched else g.unsqueeze(x, 0), dilations=spread, **attrs
    )
    # ONNX counts positions through the whole tensor, PyTorch through one channel.
    found[1:] = [g.op("Mod", where, product(x.shape[-count:])) for where in found[1:]]
    return found if batched else [g.squeeze(term, 0) for term in found]


def avg_pool(
    count: int,
    g: Context,
    x: Term,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any = None,
) -> Term:
    kernel, padding = per_axis(kernel_size, count), per_axis(padding, count)
    stride = per_axis(stride, count) or kernel
    if divisor_override is not None:
        raise Unsupported
    if (
        not is_static(kernel)
        and stride == kernel
        and (whole := _covers_everything(g, x, kernel, padding))
    ):
        return g.reduce("ReduceMean", x, whole, keep=True)
    ends = _end_pads(kernel, stride, padding, ceil_mode)
    if count_include_pad and any(padding) and ends != padding:
        raise Unsupported  # real padding counts, and the ceiling's does not
    batched = x.rank == count + 2
    attrs = dict(kernel_shape=kernel, strides=stride, pads=padding + ends)
    counted = int(count_include_pad and any(padding))
    result = g.op(
        "AveragePool", x if batched else g.unsqueeze(x, 0), count_include_pad=counted, **attrs
    )
    return result if batched else g.squeeze(result, 0)


def adaptive_avg_pool(count: int, g: Context, x: Term, output_size: Any) -> Term:
    sizes, source = per_axis(output_size, count), x.shape[-count:]
    for dim in source:
        g.facts.require(ge(dim, 1))
    if set(sizes) == {1} and x.rank == count + 2:
        return g.op("GlobalAveragePool", x)
    if all(size == 1 or g.facts.equal(size, dim) for size, dim in zip(sizes, source)):
        return g.reduce(
            "ReduceMean", x, [i - count for i, n in enumerate(sizes) if n == 1], keep=True
        )
    if not all(size != 0 and g.facts.proves(eq(dim % size, 0)) for size, dim in zip(sizes, source)):
        raise Unsupported
    return avg_pool(
        count, g, x, [dim // size for size, dim in zip(sizes, source)], [], 0, False, False
    )


for _n in (1, 2, 3):
    symbolic(f"max_pool{_n}d max_pool{_n}d_with_indices")(functools.partial(max_pool, _n))
    symbolic(f"avg_pool{_n}d")(functools.partial(avg_pool, _n))
    symbolic(f"adaptive_avg_pool{_n}d _adaptive_avg_pool{_n}d")(
        functools.partial(adaptive_avg_pool, _n)
    )


def _padded(mode: str, g: Context, x: Term, padding: list[Dim]) -> Term:
    return pad(g, x, padding, mode)


for _prefix, _mode in dict(reflection="reflect", replication="replicate").items():
    symbolic(" ".join(f"{_prefix}_pad{n}d" for n in (1, 2, 3)))(functools.partial(_padded, _mode))


def _scale_and_shift(
    g: Context, shape: Sequence[Dim], weight: Any, bias: Any, dtype: Any
) -> list[Term]:
    return [g.cast(t, dtype) if t else g.full(shape, n, dtype) for t, n in ((weight, 1), (bias, 0))]


@symbolic("batch_norm")
def batch_norm(
    g: Context,
    x: Term,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    eps: float,
) -> Term:
    if training:
        raise Unsupported
    affine = _scale_and_shift(g, running_mean.shape, weight, bias, x.dtype)
    return g.op(
        "BatchNormalization", x, *affine, g.cast(running_mean), g.cast(running_var), epsilon=eps
    )


@symbolic("instance_norm")
def instance_norm(
    g: Context, x: Term, weight: Any, bias: Any, use_input_stats: bool, eps: float
) -> Term:
    if not use_input_stats or x.rank < 3:
        raise Unsupported
    return g.op(
        "InstanceNormalization",
        x,
        *_scale_and_shift(g, x.shape[1:2], weight, bias, x.dtype),
        epsilon=eps,
    )


@symbolic("group_norm")
def group_norm(g: Context, x: Term, num_groups: Dim, weight: Any, bias: Any, eps: float) -> Term:
    grouped = g.reshape(
        x, (x.shape[0], num_groups, x.shape[1] // num_groups * product(x.shape[2:]))
    )
    result = g.reshape(instance_norm(g, grouped, None, None, True, eps), x.shape)
    for op, term in (("Mul", weight), ("Add", bias)):
        result = (
            g.op(op, result, g.unsqueeze(g.cast(term), *range(1, x.rank - 1))) if term else result
        )
    return result


@symbolic("layer_norm")
def layer_norm(
    g: Context, x: Term, normalized_shape: list[Dim], weight: Any, bias: Any, eps: float
) -> Term:
    x, count = g.cast(x), len(normalized_shape)
    scale, shift = _scale_and_shift(g, x.shape[-count:], weight, bias, x.dtype)
    if g.opset >= 17:
        return g.op(
            "LayerNormalization", x, scale, shift if bias else None, axis=-count, epsilon=eps
        )
    wide = g.cast(x, DType.DOUBLE if x.dtype == DType.DOUBLE else DType.FLOAT)
    centred = g.op("Sub", wide, g.reduce("ReduceMean", wide, range(-count, 0), keep=True))
    return g.op("Add", g.op("Mul", g.cast(_unit_rms(g, centred, count, eps)), scale), shift)


def _unit_rms(g: Context, x: Term, count: int, eps: Any) -> Term:
    power = g.reduce("ReduceMean", g.op("Pow", x, 2), range(-count, 0), keep=True)
    return g.op("Div", x, g.op("Sqrt", g.op("Add", power, eps)))


@symbolic("rms_norm")
def rms_norm(g: Context, x: Term, normalized_shape: list[Dim], weight: Any, eps: Any) -> Term:
    count, double = len(normalized_shape), x.dtype == DType.DOUBLE
    eps = (2.0**-52 if double else 2.0**-23) if eps is None else eps
    scale, _ = _scale_and_shift(g, x.shape[-count:], weight, None, g.dtype)
    if g.opset >= 23 and not double:
        return g.op("RMSNormalization", g.cast(x), scale, axis=-count, epsilon=eps)
    wide = g.cast(x, DType.DOUBLE if double else DType.FLOAT)
    return g.op("Mul", g.cast(_unit_rms(g, wide, count, eps)), scale)


@symbolic("pixel_shuffle")
def pixel_shuffle(g: Context, x: Term, upscale_factor: int) -> Term:
    if x.rank != 4:
        raise Unsupported
    return g.op("DepthToSpace", x, blocksize=upscale_factor, mode="CRD")


@symbolic("torchvision::deform_conv2d", 19)
def deform_conv(
    g: Context,
    x: Term,
    weight: Term,
    offset: Term,
    mask: Term,
    bias: Term,
    stride_h: int,
    stride_w: int,
    pad_h: int,
    pad_w: int,
    dilation_h: int,
    dilation_w: int,
    groups: int,
    offset_groups: int,
    use_mask: bool,
) -> Term:
    settings = {"strides": [stride_h, stride_w], "dilations": [dilation_h, dilation_w]}
    inputs = x, weight, offset, bias, mask if use_mask else None
    result = g.op(
        "DeformConv",
        *inputs,
        pads=[pad_h, pad_w] * 2,
        group=groups,
        offset_group=offset_groups,
        **settings,
    )
    return g.reshape(result, (x.shape[0], weight.shape[0], *offset.shape[2:]))
