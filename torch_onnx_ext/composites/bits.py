"""``view(dtype)`` between a float and the integer of its size, in arithmetic.

A NaN loses its sign and its payload.
"""

import math

import torch
from torch import Tensor

from .table import composite

# The integer dtype, and the numbers of exponent and fraction bits.
_FORMATS = {
    torch.float32: (torch.int32, 8, 23),
    torch.float16: (torch.int16, 5, 10),
}


@composite("view")
def reinterpret(x: Tensor, dtype: torch.dtype) -> Tensor:
    if not isinstance(dtype, torch.dtype):
        raise NotImplementedError
    if x.dtype in _FORMATS and _FORMATS[x.dtype][0] == dtype:
        return _encode(x, *_FORMATS[x.dtype][1:])
    if dtype in _FORMATS and _FORMATS[dtype][0] == x.dtype:
        return _decode(x.long(), *_FORMATS[dtype][1:])
    if {x.dtype, dtype} == {torch.int8, torch.uint8} or (x.dtype, dtype) == (
        torch.bool,
        torch.uint8,
    ):
        return x
    raise NotImplementedError


def _encode(x: Tensor, exponent_bits: int, fraction_bits: int) -> Tensor:
    bias, magnitude = 2 ** (exponent_bits - 1) - 1, x.double().abs()
    # The offset is below the spacing of the format, and above the logarithm's rounding error.
    exponent = (magnitude.log() / math.log(2) + 1e-10).floor().clamp(1 - bias, bias)
    bits = (magnitude * 2.0 ** (fraction_bits - exponent)).round()
    bits = bits + (exponent + bias - 1) * 2**fraction_bits
    special = (2 * bias + 1 + x.isnan().double() / 2) * 2**fraction_bits
    bits = torch.where(magnitude < math.inf, bits, special)
    return (bits - x.signbit().double() * 2 ** (exponent_bits + fraction_bits)).long()


def _decode(bits: Tensor, exponent_bits: int, fraction_bits: int) -> Tensor:
    bias, unit = 2 ** (exponent_bits - 1) - 1, 2**fraction_bits
    exponent, fraction = bits // unit % 2**exponent_bits, bits % unit
    scale = 2.0 ** (exponent.clamp(min=1) - bias - fraction_bits).double()
    magnitude = (fraction + (exponent > 0) * unit) * scale
    special = torch.where(fraction == 0, math.inf, math.nan)
    return torch.where(exponent > 2 * bias, special, magnitude) * (1 - 2 * (bits < 0))
