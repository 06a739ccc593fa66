"""Convolution, pooling, resizing and the other layers whose sizes follow a formula."""

from collections.abc import Sequence

import numpy as np

from .. import real
from ..expr import Dim, ceil_div, ge, product
from ..graph import DType, Term
from ..infer import Site, Unknown, rule
from ..precision import is_exact


def _window(site: Site, kernel: Sequence[Dim]) -> list[tuple[Dim, int, int, int]]:
    """For each spatial axis: the dilated kernel, the stride and both pads."""
    count = len(kernel)
    strides, dilations = site.attr("strides", [1] * count), site.attr("dilations", [1] * count)
    explicit = site.attr("auto_pad", "") in ("", "NOTSET")
    pads = site.attr("pads", [0] * 2 * count) if explicit else [0] * 2 * count
    spans = [(k - 1) * d + 1 for k, d in zip(kernel, dilations, strict=True)]
    return list(zip(spans, strides, pads[:count], pads[count:], strict=True))


def _is_same_padded(site: Site) -> bool:
    return site.attr("auto_pad", "").startswith("SAME")


def _slide(site: Site, kernel: Sequence[Dim]) -> list[Dim]:
    dims: list[Dim] = []
    for size, (span, stride, before, after) in zip(site.shape()[2:], _window(site, kernel)):
        room = size + before + after - span
        if _is_same_padded(site):
            # onnxruntime's pooling ignores dilations here, and rounds negative padding its own way.
            is_certain = site.op == "Conv" or (
                span >= stride and set(site.attr("dilations", [1])) == {1}
            )
            dims.append(ceil_div(size, stride) if is_certain else site.fresh())
        elif site.attr("ceil_mode"):
            # The last window must start inside the input or its left padding.
            last = site.facts.minimum(ceil_div(room, stride), (size + before - 1) // stride)
            site.facts.require(ge(last, -1 if site.is_from_file else 0))
            dims.append(last + 1)
        elif site.is_from_file and site.op != "Conv":
            # onnx and onnxruntime truncate the quotient, so a window may exceed its input.
            partial = site.facts.minimum(ceil_div(room, stride), 0)
            site.facts.require(ge(partial, -1))
            dims.append(site.facts.maximum(room // stride, site.facts.simplify(partial)) + 1)
        else:
            site.facts.require(ge(room, 0))
            dims.append(room // stride + 1)
    return dims


@rule("Conv")
def conv(site: Site) -> Term:
    weight = site.shape(1)
    site.unify(site.shape()[1], weight[1] * site.attr("group", 1))
    return site.like((site.shape()[0], weight[0], *_slide(site, weight[2:])))


@rule("ConvTranspose")
def conv_transpose(site: Site) -> Term:
    source, weight = site.shape(), site.shape(1)
    extra = site.attr("output_padding", [0] * len(weight[2:]))
    dims: list[Dim] = []
    for size, more, (span, stride, left, right) in zip(
        source[2:], extra, _window(site, weight[2:])
    ):
        if not _is_same_padded(site):
            dims.append((size - 1) * stride + span + more - left - right)
        else:  # the standard allows negative padding, and onnxruntime does not
            dims.append(size * stride if site.facts.at_least(span + more, stride) else site.fresh())
    if site.attr("output_shape"):
        dims = site.attr("output_shape")[-len(dims) :]
    for dim in dims:
        site.facts.require(ge(dim, 1))
    return site.like((source[0], weight[1] * site.attr("group", 1), *dims))


@rule("MaxPool", "AveragePool", "LpPool")
def pool(site: Site) -> list[Term]:
    shape = (*site.shape()[:2], *_slide(site, site.attr("kernel_shape")))
    return [site.like(shape), Term(DType.INT64, shape)]


@rule("MaxUnpool")
def max_unpool(site: Site) -> Term:
    if not site.given(2):
        raise Unknown
    return site.like(site.values_or_fresh(2))


@rule("Resize", "Upsample")
def resize(site: Site) -> Term:
    dims = list(site.shape())
    axes = site.attr("axes", range(len(dims)))
    if site.attr("keep_aspect_ratio_policy", "stretch") != "stretch":
        raise Unknown
    if site.given(3) and site.shape(3) != (0,):
        for axis, size in zip(axes, site.values_or_fresh(3), strict=True):
            dims[axis] = size
        return site.like(dims)
    scales = site.attr("scales") or site.values(min(len(site.inputs) - 1, 2))
    cropped = site.attr("coordinate_transformation_mode") == "tf_crop_and_resize"
    for axis, scale in zip(axes, scales, strict=True):
        size = dims[axis]
        found: Dim | None
        if cropped or not isinstance(scale, float):
            found = None
        elif isinstance(size, int):
            # Runtimes multiply in either precision.
            single, double = int(np.float32(size) * np.float32(scale)), int(size * scale)
            found = single if single == double else None
        else:
            scaled = real.apply("mul", size, scale)
            found = real.exactly_rounded("floor", scaled)
            # That is the standard's formula, but onnxruntime evaluates it in float32.
            is_rewritten = site.is_from_file and site.rewrite and scale != 1
            if is_rewritten and not is_exact(scaled, DType.FLOAT, site.facts):
                found = None
        dims[axis] = site.fresh() if found is None else found
    return site.like(dims)


@rule("GridSample")
def grid_sample(site: Site) -> Term:
    return site.like((*site.shape()[:2], *site.shape(1)[1:-1]))


@rule("AffineGrid")
def affine_grid(site: Site) -> Term:
    batch, _, *spatial = site.values_or_fresh(1)
    return site.like((batch, *spatial, len(spatial)))


@rule("Col2Im")
def col2im(site: Site) -> Term:
    batch, columns, _ = site.shape()
    return site.like((batch, columns // product(site.values(2)), *site.values_or_fresh(1)))


@rule("DFT")
def dft(site: Site) -> Term:
    dims = list(site.shape())
    axis = site.values(2, [-2])[0] if site.opset >= 20 else site.attr("axis", 1)
    inverse, onesided = site.attr("inverse"), site.attr("onesided")
    length = site.values(1, [2 * (dims[axis] - 1) if inverse and onesided else dims[axis]])[0]
    dims[axis] = length // 2 + 1 if onesided and not inverse else length
    return site.like((*dims[:-1], 1 if inverse and onesided else 2))


@rule("STFT")
def stft(site: Site) -> Term:
    (batch, length, _), (step,) = site.shape(), site.values(1)
    (frame,) = site.values(3) if site.given(3) else site.shape(2)
    site.facts.require(ge(length, frame))
    bins = frame // 2 + 1 if site.attr("onesided", 1) else frame
    return site.like((batch, (length - frame) // step + 1, bins, 2))


@rule("Attention")
def attention(site: Site) -> list[Term]:
    def by_head(index: int, heads: str) -> Sequence[Dim]:
        if len(dims := site.shape(index)) == 4:
            return dims
        return dims[0], site.attr(heads), dims[1], dims[2] // site.attr(heads)

    batch, heads, length, _ = by_head(0, "q_num_heads")
    key, value = by_head(1, "kv_num_heads"), by_head(2, "kv_num_heads")
    seen = key[2] + (site.shape(4)[2] if site.given(4) else 0)
    merged = len(site.shape()) == 3
    return [
        site.like(
            (batch, length, heads * value[3]) if merged else (batch, heads, length, value[3])
        ),
        site.like((*key[:2], seen, key[3])),
        Term(site.inputs[2].dtype, (*value[:2], seen, value[3])),
        site.like((batch, heads, length, seen)),
    ]


@rule("com.microsoft::MultiHeadAttention")
def multi_head_attention(site: Site) -> Term:
    (batch, length, _), (_, _, width) = site.shape(0), site.shape(2)
    return site.like((batch, length, width))


@rule("com.microsoft::GroupQueryAttention")
def group_query_attention(site: Site) -> list[Term]:
    (batch, _, width), heads = site.shape(2), site.attr("kv_num_heads")
    cache = batch, heads, site.fresh(), width // heads
    return [site.like(site.shape()), site.like(cache), site.like(cache)]


@rule("com.microsoft::RotaryEmbedding")
def rotary_embedding(site: Site) -> Term:
    return site.like(site.shape())
