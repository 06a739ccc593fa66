"""Elementwise functions that ONNX lacks, written to keep their accuracy near zero and infinity."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import composite, composites, is_constant, larger

INF = math.inf


def floating(x: Any) -> Tensor:
    x = torch.as_tensor(x)
    return x if x.is_floating_point() else x.to(torch.get_default_dtype())


@composite("log1p special_log1p")
def log1p(x: Tensor) -> Tensor:
    """Dividing by the increment that really arrived undoes the rounding of ``1 + x``."""
    x = floating(x)
    u = 1 + x
    return torch.where((u == 1) | (u == INF), x, u.log() * (x / (u - 1)))


@composite("expm1 special_expm1")
def expm1(x: Tensor) -> Tensor:
    x = floating(x)
    u = x.exp()
    return torch.where(x.abs() > 0.5, u - 1, torch.where(u == 1, x, (u - 1) * x / u.log()))


@composite("logaddexp")
def logaddexp(x: Tensor, other: Tensor) -> Tensor:
    gap = torch.where(x == other, 0.0, (x - other).abs())
    return torch.maximum(x, other) + (-gap).exp().log1p()


def signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


@composite("atan2 arctan2")
def atan2(x: Tensor, other: Tensor) -> Tensor:
    y, x = floating(x), floating(other)
    ratio = torch.where(y.abs() == x.abs(), y.sign() * x.sign(), y / x)
    half_turn = (1 - 2 * signbit(y).to(ratio.dtype)) * math.pi
    return ratio.atan() + signbit(x) * half_turn


@composite("hypot")
def hypot(x: Tensor, other: Tensor) -> Tensor:
    large, small = torch.maximum(x.abs(), other.abs()), torch.minimum(x.abs(), other.abs())
    result = torch.where(small == 0, large, large * (1 + (small / large) ** 2).sqrt())
    return result.masked_fill(x.isinf() | other.isinf(), INF)


@composite("nan_to_num")
def nan_to_num(x: Tensor, nan: Any, posinf: Any, neginf: Any) -> Tensor:
    if not x.is_floating_point():
        return x
    limit = torch.finfo(x.dtype).max
    y = x.masked_fill(x.isnan(), 0 if nan is None else nan)
    y = y.masked_fill(x == INF, limit if posinf is None else posinf)
    return y.masked_fill(x == -INF, -limit if neginf is None else neginf)


@composite("isclose")
def isclose(x: Tensor, other: Tensor, rtol: float, atol: float, equal_nan: bool) -> Tensor:
    gap = (floating(x) - floating(other)).abs()
    close = (x == other) | ((gap < INF) & (gap <= atol + rtol * floating(other).abs()))
    return close | (x.isnan() & other.isnan()) if equal_nan else close


@composite("logit special_logit")
def logit(x: Tensor, eps: float | None) -> Tensor:
    x = floating(x)
    x = x if eps is None else torch.where(x < eps, eps, x.clamp(max=1 - eps))
    return (x / (1 - x)).log()


def _times_log(x: Any, y: Any, log: Any) -> Tensor:
    x, y = floating(x), floating(y)
    return torch.where((x == 0) & ~y.isnan(), 0.0, x * log(y))


@composite("frexp")
def frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    ordinary = (x != 0) & x.isfinite()
    wide = torch.where(ordinary, x.double().abs(), 0.5)
    exponent = (wide.log() / math.log(2)).round()
    exponent = exponent + (wide >= 2.0**exponent)
    half = (exponent / 2).floor()  # 2**1024 overflows
    return x.double() / 2.0**half / 2.0 ** (exponent - half), exponent


@composite("gcd")
def gcd(x: Tensor, other: Tensor) -> Tensor:
    a, b = torch.broadcast_tensors(x.abs().long(), other.abs().long())
    while (b != 0).any():
        a, b = torch.where(b == 0, a, b), a % b.clamp(min=1) * (b != 0)
    return a


@composite("pow")
def raise_integer(x: Tensor | int, exponent: Tensor | int) -> Tensor:
    """Exponentiation by squaring, which wraps around as PyTorch does."""
    dtype = torch.result_type(x, exponent)
    if dtype.is_floating_point:
        raise NotImplementedError
    base, powers = (torch.as_tensor(operand).to(dtype) for operand in (x, exponent))
    base, powers = torch.broadcast_tensors(base, powers)
    # A negative exponent gives 0, except that its parity decides for a base of 1 or -1.
    result = ((powers >= 0) | (base.abs() == 1)).to(dtype)
    bits = torch.where(powers < 0, powers % 2, powers)
    while (bits != 0).any():
        result = torch.where(bits % 2 == 1, result * base, result)
        base, bits = base * base, bits // 2
    return result


def take_logarithm(base: int, x: Tensor) -> Tensor:
    """Exact at the powers of ``base``, where a rounded quotient may fall below the integer."""
    x = floating(x)
    quotient = x.double().log() / math.log(base)
    if x.dtype != torch.float64:
        return quotient
    nearest = quotient.round()
    return torch.where(float(base) ** nearest == x, nearest, quotient)


@composite("lerp")
def lerp(x: Tensor, end: Tensor, weight: Any) -> Tensor:
    """Steps from the nearer endpoint, so that weights of 0 and 1 give it exactly."""
    if is_constant(weight):
        return x + weight * (end - x) if abs(weight) < 0.5 else end + (weight - 1) * (end - x)
    weight = torch.as_tensor(weight, dtype=x.dtype)
    is_near_start = weight.abs() < 0.5
    step = torch.where(is_near_start, weight, weight - 1) * (end - x)
    return torch.where(is_near_start, x, end) + step


@composite("linspace")
def linspace(start: Any, end: Any, steps: int, dtype: Any, device: Any) -> Tensor:
    index = torch.arange(steps, dtype=torch.float64, device=device)
    step = (torch.as_tensor(end, dtype=torch.float64) - start) / larger(steps - 1, 1)
    return torch.where(
        index < larger(steps // 2, 1), start + step * index, end - step * (steps - 1 - index)
    )


@composite("randint randint_like")
def randint(high: int, low: int = 0, x: Any = None, size: Any = None) -> Tensor:
    noise = torch.rand(x.shape if size is None else size, dtype=torch.float64)
    return (noise * (high - low)).floor().clamp(max=high - low - 1) + low


@composite("normal")
def normal(x: Any = None, mean: Any = 0.0, std: Any = 1.0, size: Any = None) -> Tensor:
    like = x if x is not None else torch.empty(size) if size is not None else mean + std
    return torch.randn_like(like) * std + mean


@composite("multinomial")
def multinomial(x: Tensor, num_samples: int, replacement: bool) -> Tensor:
    if not replacement:
        return (x / -torch.rand_like(x).log()).topk(num_samples).indices
    edges = x.cumsum(-1)
    draws = torch.rand(*x.shape[:-1], num_samples, dtype=x.dtype) * edges[..., -1:]
    return torch.searchsorted(edges, draws, right=True).clamp(max=x.size(-1) - 1)


def _drop_channels(x: Tensor, p: float) -> Tensor:
    return x * F.dropout(x.new_ones(*x.shape[:2], *[1] * (x.dim() - 2)), p)


composites(
    log2=functools.partial(take_logarithm, 2),
    log10=functools.partial(take_logarithm, 10),
    exp2=lambda x: 2.0 ** floating(x),
    special_exp2=lambda x: x.exp2(),
    logaddexp2=lambda x, other: torch.logaddexp(x * math.log(2), other * math.log(2)) / math.log(2),
    square=lambda x: x * x,
    frac=lambda x: x - x.trunc(),
    signbit=signbit,
    copysign=lambda x, other: floating(x).abs() * (1 - 2 * signbit(floating(other)).int()),
    deg2rad=lambda x: x * (math.pi / 180),
    rad2deg=lambda x: x * (180 / math.pi),
    angle=lambda x: torch.where(x.isnan(), x, (x < 0).to(floating(x).dtype) * math.pi),
    sinc=lambda x: torch.where(x == 0, 1.0, (x * math.pi).sin() / (x * math.pi)),
    isinf=lambda x: x.abs() == INF if x.is_floating_point() else x != x,
    isposinf=lambda x: floating(x) == INF,
    isneginf=lambda x: floating(x) == -INF,
    isfinite=lambda x: floating(x).abs() < INF,
    isreal=lambda x: torch.ones_like(x, dtype=torch.bool),
    fmax=lambda x, other: torch.where((x > other) | other.isnan(), x, other),
    fmin=lambda x, other: torch.where((x < other) | other.isnan(), x, other),
    heaviside=lambda x, values: torch.where(x == 0, values, (x > 0).to(x.dtype)),
    float_power=lambda x, exponent: (
        torch.as_tensor(x, dtype=torch.float64) ** torch.as_tensor(exponent, dtype=torch.float64)
    ),
    ldexp=lambda x, other: x * 2.0**other,
    lcm=lambda x, other: (x // torch.gcd(x, other).clamp(min=1) * other).abs(),
    addcmul=lambda x, tensor1, tensor2, value: x + value * tensor1 * tensor2,
    addcdiv=lambda x, tensor1, tensor2, value: x + value * tensor1 / tensor2,
    xlogy=lambda x, other: _times_log(x, other, torch.log),
    special_xlogy=lambda x, other: _times_log(x, other, torch.log),
    special_xlog1py=lambda x, other: _times_log(x, other, torch.log1p),
    special_entr=lambda x: torch.where(x < 0, -INF, -torch.xlogy(x, x)),
    logspace=lambda start, end, steps, base, device: (
        base ** linspace(start, end, steps, None, device)
    ),
    elu=lambda x, alpha, scale, input_scale: (
        scale * torch.where(x > 0, x, alpha * (x * input_scale).expm1())
    ),
    celu=lambda x, alpha: torch.where(x > 0, x, alpha * (x / alpha).expm1()),
    leaky_relu=lambda x, negative_slope: torch.where(x > 0, x, x * negative_slope),
    log_sigmoid=lambda x: -F.softplus(-x),
    threshold=lambda x, threshold, value: x.masked_fill(x <= threshold, value),
    hardshrink=lambda x, lambd: x.masked_fill(x.abs() <= lambd, 0),
    softshrink=lambda x, lambd: x - x.clamp(-lambd, lambd),
    glu=lambda x, dim: (
        x.narrow(dim, 0, x.size(dim) // 2)
        * x.narrow(dim, x.size(dim) // 2, x.size(dim) // 2).sigmoid()
    ),
    rrelu=lambda x, lower, upper, training: torch.where(
        x > 0,
        x,
        x * (torch.rand_like(x) * (upper - lower) + lower if training else (lower + upper) / 2),
    ),
    uniform=lambda x, low, to: torch.rand_like(x) * (to - low) + low,
    bernoulli=lambda x, p=None: torch.rand_like(floating(x)) < (x if p is None else p),
    exponential=lambda x, lambd: -(1 - torch.rand_like(x)).log() / lambd,
    randperm=lambda n: torch.rand(n, dtype=torch.float64).argsort(),
    feature_dropout=_drop_channels,
)
