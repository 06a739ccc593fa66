"""Quantization, as QuantizeLinear and DequantizeLinear, so that integer weights stay integers."""

from typing import Any

import numpy as np

from ..errors import Unsupported
from ..shapes.graph import DType, Term
from .context import Context
from .lookup import symbolic

_CODE_TYPES = (DType.INT8, DType.UINT8)


def _convert_grid(g: Context, scale: Any, zero_point: Any, dtype: DType) -> tuple[Term, Term]:
    if dtype not in (*_CODE_TYPES, DType.INT32):
        raise Unsupported
    scale = g.cast(scale, DType.FLOAT)
    return scale, g.expand(g.cast(0 if zero_point is None else zero_point, dtype), scale.shape)


def _quantize(g: Context, x: Term, grid: tuple[Term, Term], axis: Any, low: int, high: int) -> Term:
    codes = g.op("QuantizeLinear", g.cast(x, DType.FLOAT), *grid, axis=axis)
    limits = np.iinfo(codes.dtype.numpy())
    return codes if (low, high) == (limits.min, limits.max) else g.op("Clip", codes, low, high)


@symbolic(
    "quantized_decomposed::quantize_per_tensor quantized_decomposed::quantize_per_channel", 13
)
def quantize(
    g: Context,
    x: Term,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> Term:
    return _quantize(g, x, _convert_grid(g, scale, zero_point, g.dtype), axis, quant_min, quant_max)


@symbolic(
    "quantized_decomposed::dequantize_per_tensor quantized_decomposed::dequantize_per_channel", 13
)
def dequantize(g: Context, x: Term, scale: Any, zero_point: Any, axis: int | None = None) -> Term:
    return g.op("DequantizeLinear", x, *_convert_grid(g, scale, zero_point, x.dtype), axis=axis)


@symbolic("fake_quantize_per_tensor_affine fake_quantize_per_channel_affine")
def fake_quantize(
    g: Context,
    x: Term,
    scale: Any,
    zero_point: Any,
    quant_min: int,
    quant_max: int,
    axis: int | None = None,
) -> Term:
    shape = [scale.numel] if axis is not None else []
    scale, zero_point = (g.reshape(v, shape) if type(v) is Term else v for v in (scale, zero_point))
    dtype = DType.INT8 if quant_min < 0 else DType.UINT8
    limits = np.iinfo(dtype.numpy())
    is_integral = type(zero_point) is not Term or not zero_point.dtype.is_floating_point()
    if g.opset >= 13 and limits.min <= quant_min and quant_max <= limits.max and is_integral:
        grid = _convert_grid(g, scale, zero_point, dtype)
        codes = _quantize(g, x, grid, axis, quant_min, quant_max)
        return g.op("DequantizeLinear", codes, *grid, axis=axis)
    trailing = [] if axis is None else [1] * (x.rank - 1 - axis % x.rank)
    scale, zero_point = (g.reshape(g.cast(v), [*shape, *trailing]) for v in (scale, zero_point))
    steps = g.op("Mul", x, g.op("Reciprocal", scale))
    if is_integral:
        codes = g.op("Add", g.op("Round", steps), zero_point)
    else:
        codes = g.op("Round", g.op("Add", steps, zero_point))
    return g.op("Mul", g.op("Sub", g.op("Clip", codes, quant_min, quant_max), zero_point), scale)


def find_extreme(g: Context, x: Term, op: str) -> Term:
    """A plain reduction, since quantization has no use for a NaN."""
    return g.reduce(op, x, range(x.rank))


def multiply_codes(
    g: Context, x: Term, scale: Term, zero_point: Term, codes: Term, *weight_grid: Any
) -> Term:
    """Quantizes ``x`` and multiplies it with a matrix of ``codes``, in integers."""
    weight_scale, weight_zero_point = _convert_grid(g, *weight_grid, codes.dtype)  # type: ignore[call-arg]
    own = g.op("QuantizeLinear", x, scale, zero_point)
    product = g.op("MatMulInteger", own, codes, zero_point, weight_zero_point)
    return g.op("Mul", g.cast(product, DType.FLOAT), g.op("Mul", scale, weight_scale))


@symbolic("_int_mm", 10)
def multiply_integers(g: Context, x: Term, mat2: Term) -> Term:
    return g.op("MatMulInteger", x, mat2)
