"""Special functions, from their series and recurrences, in double precision."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .shaping import count
from .table import composite, composites

_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730)
# Arguments are moved up by this much, to where the asymptotic series converge well.
_SHIFT = 10


def _wide(x: Any) -> Tensor:
    return torch.as_tensor(x, dtype=torch.float64)


def _shifted(x: Tensor) -> Tensor:
    return x.unsqueeze(-1) + count(x, _SHIFT)


def _is_pole(x: Tensor) -> Tensor:
    return (x <= 0) & (x == x.floor())


@composite("lgamma special_gammaln")
def lgamma(x: Tensor) -> Tensor:
    x = _wide(x)
    y = torch.where(x < 0.5, 1 - x, x)
    z = y + _SHIFT
    series = sum(b / (2 * k * (2 * k - 1)) * z ** (1 - 2 * k) for k, b in enumerate(_BERNOULLI, 1))
    value = (
        (z - 0.5) * z.log() - z + 0.5 * math.log(2 * math.pi) + series - _shifted(y).log().sum(-1)
    )
    reflected = math.log(math.pi) - (math.pi * (x - x.round())).sin().abs().log() - value
    return torch.where(x < 0.5, reflected, value).masked_fill(x.isinf() | _is_pole(x), math.inf)


@composite("digamma special_digamma special_psi")
def digamma(x: Tensor) -> Tensor:
    x = _wide(x)
    y = torch.where(x < 0, 1 - x, x)
    z = y + _SHIFT
    series = sum(b / (2 * k) * z ** (-2 * k) for k, b in enumerate(_BERNOULLI, 1))
    value = z.log() - 0.5 / z - series - _shifted(y).reciprocal().sum(-1)
    turn = math.pi * (x - x.round())
    reflected = (value - math.pi * turn.cos() / turn.sin()).masked_fill(_is_pole(x), math.nan)
    return torch.where(x < 0, reflected, torch.where(x == 0, -x.reciprocal(), value))


def _hurwitz(s: Tensor, q: Tensor) -> Tensor:
    """Euler-Maclaurin summation."""
    z = q + _SHIFT
    total = (_shifted(q) ** -s.unsqueeze(-1)).sum(-1) + z ** (1 - s) / (s - 1) + 0.5 * z**-s
    rising = s
    for k, b in enumerate(_BERNOULLI, 1):
        total = total + b / math.factorial(2 * k) * rising * z ** (1 - s - 2 * k)
        rising = rising * (s + 2 * k - 1) * (s + 2 * k)
    return total


def _zeta_any_offset(s: Tensor, q: Tensor) -> Tensor:
    """Terms below zero are a difference of two sums over positive offsets."""
    up = q - q.floor().clamp(max=0)
    below = (_hurwitz(s, 1 - up) - _hurwitz(s, 1 - q)) * (-1.0) ** s
    return _hurwitz(s, up) + below.masked_fill(q >= 0, 0)


@composite("special_zeta")
def zeta(x: Any, other: Any) -> Tensor:
    s, q = torch.broadcast_tensors(_wide(x), _wide(other))
    value = _zeta_any_offset(s, q).masked_fill(_is_pole(q), math.inf)
    return value.masked_fill(s < 1, math.nan).masked_fill(s == 1, math.inf)


@composite("polygamma special_polygamma")
def polygamma(n: int, x: Tensor) -> Tensor:
    return digamma(x) if n == 0 else (-1) ** (n + 1) * math.factorial(n) * zeta(n + 1, x)


@composite("mvlgamma special_multigammaln")
def mvlgamma(x: Tensor, p: int) -> Tensor:
    return lgamma(_wide(x).unsqueeze(-1) - count(x, p) / 2).sum(-1) + p * (p - 1) / 4 * math.log(
        math.pi
    )


def _compute_scaled_erf(x: Tensor) -> Tensor:
    """exp(x*x) * erf(x), by a power series that converges for |x| <= 2."""
    series = torch.ones_like(x)
    for k in range(30, 0, -1):
        series = 1 + series * (x * x * (2 / (2 * k + 1)))
    return 2 / math.sqrt(math.pi) * x * series


def _scaled_tail(x: Tensor) -> Tensor:
    """exp(x*x) * erfc(x) for x >= 0: a continued fraction far out, a power series near zero."""
    far, near = x.clamp(min=2), x.clamp(max=2)
    fraction = far
    for k in range(30, 0, -1):
        fraction = far + (k / 2) / fraction
    close = (near * near).exp() - _compute_scaled_erf(near)
    return torch.where(x < 2, close, 1 / math.sqrt(math.pi) / fraction)


@composite("erf")
def erf(x: Tensor) -> Tensor:
    """For float64, which onnxruntime's Erf does not take."""
    near = _compute_scaled_erf(x.abs().clamp(max=2)) * (-x * x).exp()
    return x.sign() * torch.where(x.abs() < 2, near, 1 - erfc(x.abs()))


@composite("erfc special_erfc")
def erfc(x: Tensor) -> Tensor:
    x = _wide(x)
    tail = _scaled_tail(x.abs()) * (-x * x).exp()
    return torch.where(x < 0, 2 - tail, tail)


@composite("special_erfcx")
def erfcx(x: Tensor) -> Tensor:
    x = _wide(x)
    tail = _scaled_tail(x.abs())
    return torch.where(x < 0, 2 * (x * x).exp() - tail, tail)


@composite("special_log_ndtr")
def log_ndtr(x: Tensor) -> Tensor:
    t = _wide(x) / math.sqrt(2)
    tail = (_scaled_tail(t.abs()) / 2).log() - t * t
    return torch.where(t < 0, tail, (-tail.exp()).log1p())


def _inverse_tail(p: Tensor) -> Tensor:
    """The x >= 0 with erfc(x) == p: Newton's method on the logarithm, from a closed-form guess."""
    goal, squeeze = p.log(), (p * (2 - p)).log()
    middle = 2 / (math.pi * 0.147) + squeeze / 2
    x = ((middle * middle - squeeze / 0.147).sqrt() - middle).clamp(min=0).sqrt()
    for _ in range(2):
        tail = _scaled_tail(x)
        x = x + (tail.log() - x * x - goal) * tail * (math.sqrt(math.pi) / 2)
    return x.masked_fill(p == 0, math.inf)


def _bessel_i(order: int, scaled: bool, x: Tensor) -> Tensor:
    """The integral of exp(x cos t) cos(order t) near zero, the asymptotic series far out."""
    size = _wide(x).abs()
    angles = (count(x, 32).double() + 0.5) * (math.pi / 32)
    near = ((size.unsqueeze(-1) * (angles.cos() - 1)).exp() * (order * angles).cos()).mean(-1)
    term, far = torch.ones_like(size), torch.ones_like(size)
    for k in range(1, 7):
        term = term * (((2 * k - 1) ** 2 - 4 * order**2) / (8 * k)) / size
        far = far + term
    value = (
        torch.where(size < 50, near, far / math.sqrt(2 * math.pi) / size.sqrt())
        * _wide(x).sign() ** order
    )
    return value if scaled else value * size.exp()


composites(
    special_erf=lambda x: x.erf(),
    erfinv=lambda x: _wide(x).sign() * _inverse_tail(1 - _wide(x).abs()),
    special_erfinv=lambda x: x.erfinv(),
    special_ndtr=lambda x: (1 + (x * math.sqrt(0.5)).erf()) / 2,
    special_ndtri=lambda x: (
        (_wide(x) - 0.5).sign()
        * math.sqrt(2)
        * _inverse_tail(2 * torch.minimum(_wide(x), 1 - _wide(x)))
    ),
    special_sinc=lambda x: x.sinc(),
    special_round=lambda x, decimals: x.round(decimals=decimals),
    special_spherical_bessel_j0=lambda x: torch.where(x == 0, 1.0, x.sin() / x).masked_fill(
        x.isinf(), 0
    ),
)
for _names, _how in {
    "i0 special_i0 special_modified_bessel_i0": (0, False),
    "special_i0e": (0, True),
    "special_i1 special_modified_bessel_i1": (1, False),
    "special_i1e": (1, True),
}.items():
    composite(_names)(functools.partial(_bessel_i, *_how))
