"""Integer arithmetic that is exact over the whole dtype.

onnxruntime computes an integer Pow, ReduceSum or ReduceProd in float64, and saturates the result.
Tensors of sizes keep those operators, since shape inference evaluates them symbolically.
"""

import functools
from collections.abc import Sequence

import numpy as np

from ..errors import Unsupported
from ..shapes.expr import product
from ..shapes.graph import DType, Term
from .context import Context, Operand
from .lookup import symbolic
from .value_ranges import get_dtype_range, infer_range

# float64 holds the sum of up to 2**36 elements of this magnitude exactly.
_MAX_SUMMAND = 1 << 17
_MAX_UNROLLED_FACTORS = 8


def _are_sizes(*terms: Term) -> bool:
    return all(term.data is not None for term in terms) and any(t.tensor is None for t in terms)


def floor_divide_integers(g: Context, a: Term, b: Term) -> Term:
    dividend, divisor = infer_range(g, a), infer_range(g, b)
    if dividend.low >= 0 and divisor.low >= 0:
        return g.op("Div", a, b)
    # Subtracting the remainder is shorter, but may leave the dtype's range.
    lowest = get_dtype_range(a.dtype).low
    divides_lowest = divisor.low == divisor.high > 0 and lowest % divisor.low == 0
    if (
        divides_lowest
        or _are_sizes(a, b)
        or (divisor.low >= 0 and dividend.low - divisor.high >= lowest)
    ):
        return g.op("Div", g.op("Sub", a, g.op("Mod", a, b)), b)
    truncated = g.op("Div", a, b)
    multiple = g.op("Mul", truncated, b)
    if divisor.low >= 0:
        rounded_up = g.op("Greater", multiple, a)
    else:
        rounded_up = g.op("Not", g.op("Equal", g.op("Sub", a, multiple), g.op("Mod", a, b)))
    return g.op("Sub", truncated, g.cast(rounded_up, a.dtype))


def _look_up_power(g: Context, base: int, exponent: Term) -> Term:
    """For an even ``base``, whose powers wrap around to 0. A negative ``exponent`` gives 0."""
    width = g.dtype.bitwidth
    powers = np.array([pow(base, n, 1 << 64) for n in range(width + 1)], np.uint64)
    index = g.cast(exponent, DType.INT64)
    if g.opset < 12:
        index = g.op("Where", g.op("Greater", index, width), width, index)
        index = g.op("Where", g.op("Less", index, 0), width, index)
    else:
        index = g.op("Clip", index, -1, width)
    return g.op("Gather", g.builder.constant(powers.astype(g.dtype.numpy())), index, axis=0)


def raise_integer(g: Context, base: Term, exponent: Term) -> Term:
    if _are_sizes(base, exponent):
        return g.op("Pow", base, exponent)
    bases, exponents = infer_range(g, base), infer_range(g, exponent)
    shape = g.broadcast(base.shape, exponent.shape)
    if exponents.low == exponents.high >= 0:
        result = g.cast(1)
        for bit in f"{exponents.low:b}":
            result = g.op("Mul", result, result)
            result = g.op("Mul", result, base) if bit == "1" else result
        return g.expand(result, shape)
    if bases.low == bases.high and bases.low % 2 == 0 and (bases.low or exponents.low >= 0):
        return g.expand(_look_up_power(g, int(bases.low), exponent), shape)
    if 0 <= exponents.low and exponents.high < 64:
        if bases.magnitude**exponents.high <= min(1 << 53, g.dtype.max):
            return g.op("Pow", base, exponent)
    raise Unsupported


@symbolic("bitwise_left_shift __lshift__")
def left_shift(g: Context, x: Operand, other: Operand) -> Term:
    return g.op("Mul", g.cast(x), _look_up_power(g, 2, g.cast(other)))


@symbolic("bitwise_right_shift __rshift__")
def right_shift(g: Context, x: Operand, other: Operand) -> Term:
    x, divisor = g.cast(x), _look_up_power(g, 2, g.cast(other))
    # Where the divisor has wrapped around, only the sign remains.
    in_range = g.op("Greater", divisor, 0)
    quotient = floor_divide_integers(g, x, g.op("Where", in_range, divisor, 1))
    return g.op("Where", in_range, quotient, g.op("Sub", 0, g.cast(g.op("Less", x, 0))))


def _move_axes_to_end(g: Context, x: Term, axes: Sequence[int]) -> Term:
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = (*(x.shape[axis] for axis in kept), product(x.shape[axis] for axis in axes))
    return g.reshape(g.transpose(x, (*kept, *axes)), shape)


def sum_integers(g: Context, x: Term, axes: Sequence[int], keepdim: bool) -> Term:
    """``axes`` are sorted and not negative."""
    is_small = x.dtype == DType.INT64 and infer_range(g, x).magnitude <= _MAX_SUMMAND
    if is_small or _are_sizes(x) or g.opset < 11:
        return g.reduce("ReduceSum", x, axes, keepdim)
    x, axis = (x, axes[0]) if len(axes) == 1 else (_move_axes_to_end(g, x, axes), -1)
    axis %= x.rank
    if not g.facts.at_least(x.shape[axis], 1):
        x = g.op("Pad", x, [int(index == axis) for index in range(2 * x.rank)])
    total = g.select(g.op("CumSum", x, g.cast(axis, DType.INT64)), axis, -1)
    return g.unsqueeze(total, *axes) if keepdim else total


def multiply_integers(g: Context, x: Term, axes: Sequence[int], keepdim: bool) -> Term:
    """``axes`` are sorted and not negative."""
    if _are_sizes(x) or infer_range(g, x).magnitude <= 1:
        return g.reduce("ReduceProd", x, axes, keepdim)
    x = _move_axes_to_end(g, x, axes)
    factor_count = x.shape[-1]
    if not isinstance(factor_count, int) or not 0 < factor_count <= _MAX_UNROLLED_FACTORS:
        raise Unsupported
    factors = [g.select(x, -1, index) for index in range(factor_count)]
    total = functools.reduce(functools.partial(g.op, "Mul"), factors)
    return g.unsqueeze(total, *axes) if keepdim else total
