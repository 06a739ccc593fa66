"""Resizing and grid sampling, where ONNX's operators give PyTorch's numbers."""

import functools
from typing import Any

from ..errors import Unsupported
from ..shapes.expr import exact_quotient, ge
from ..shapes.graph import DType, Term
from .context import Context
from .lookup import symbolic

KINDS = {
    **{f"upsample_nearest{n}d": "nearest" for n in (1, 2, 3)},
    **{f"_upsample_nearest_exact{n}d": "nearest-exact" for n in (1, 2, 3)},
    **dict.fromkeys(("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"), "linear"),
    "upsample_bicubic2d": "cubic",
    "_upsample_bilinear2d_aa": "linear-antialiased",
    "_upsample_bicubic2d_aa": "cubic-antialiased",
}


def resize(
    kind: str,
    g: Context,
    x: Term,
    output_size: Any,
    align_corners: bool = False,
    scale_factors: Any = None,
    scales: Any = None,
    scales_w: Any = None,
) -> Term:
    mode, _, variant = kind.partition("-")
    # OpenVINO ignores the attributes that antialiasing needs.
    if scales is not None or scales_w is not None or variant == "antialiased":
        raise Unsupported
    for dim in (*x.shape[1:], *(output_size or ())):
        g.facts.require(ge(dim, 1))
    if mode == "nearest":
        # Which neighbour is nearest hangs on float rounding, unless each is repeated whole.
        scale_factors = scale_factors or list(
            map(exact_quotient, output_size, x.shape[2:], strict=False)
        )
        if not all(isinstance(s, int | float) and s == int(s) for s in scale_factors):
            raise Unsupported
        attrs = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        attrs = {
            "coordinate_transformation_mode": "align_corners" if align_corners else "half_pixel"
        }
    nothing = None if g.opset >= 13 else g.full([0], 0, DType.FLOAT)
    if scale_factors:
        # ONNX takes scales in single precision, so only short fractions give the same sizes.
        if not all(isinstance(s, int | float) and (s * 64) % 1 == 0 for s in scale_factors):
            raise Unsupported
        if (
            mode != "nearest"
            and not all(s == int(s) for s in scale_factors)
            and (align_corners or min(scale_factors) > 0.99)
        ):
            raise Unsupported
        target: list[Any] = [g.builder.constant([1, 1, *scale_factors], DType.FLOAT)]
    else:
        target = [nothing, g.builder.sizes([*x.shape[:2], *output_size])]
    return g.op("Resize", x, nothing, *target, mode=mode, **attrs)


for _name, _kind in KINDS.items():
    symbolic(_name)(functools.partial(resize, _kind))


@symbolic("grid_sampler grid_sampler_2d grid_sampler_3d", since=16)
def grid_sampler(
    g: Context, x: Term, grid: Term, interpolation_mode: int, padding_mode: int, align_corners: bool
) -> Term:
    if x.rank == 5 and g.opset < 20:
        raise Unsupported("it needs opset 20, for GridSample on volumes")
    if interpolation_mode == 2 and padding_mode != 0:
        raise Unsupported  # onnxruntime moves the point inside, where PyTorch moves each tap
    mode = ("linear", "nearest", "cubic")[interpolation_mode]
    return g.op(
        "GridSample",
        x,
        grid,
        mode=mode if g.opset >= 20 or mode == "nearest" else f"bi{mode}",
        padding_mode=("zeros", "border", "reflection")[padding_mode],
        align_corners=int(align_corners),
    )


@symbolic("col2im")
def col2im(
    g: Context,
    x: Term,
    output_size: Any,
    kernel_size: Any,
    dilation: Any,
    padding: Any,
    stride: Any,
) -> Term:
    batched = x if x.rank == 3 else g.unsqueeze(x, 0)
    result = g.op(
        "Col2Im",
        batched,
        output_size,
        kernel_size,
        dilations=dilation,
        pads=padding * 2,
        strides=stride,
    )
    return result if x.rank == 3 else g.squeeze(result, 0)
