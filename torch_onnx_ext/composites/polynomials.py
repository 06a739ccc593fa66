"""Orthogonal polynomials, by their three-term recurrences."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .table import composite

# Takes x, the degree k, and the polynomials of degrees k and k - 1; gives that of degree k + 1.
type Recurrence = Callable[[Tensor, Any, Tensor, Tensor], Tensor]


def evaluate(first: Callable[[Tensor], Tensor], step: Recurrence, x: Any, n: Any) -> Tensor:
    x, degrees = torch.broadcast_tensors(torch.as_tensor(x).double(), torch.as_tensor(n).long())
    previous, current = torch.ones_like(x), first(x)
    result = (degrees == 0).double()
    for k in range(1, int(torch.cat([degrees.flatten(), degrees.new_zeros(1)]).max()) + 1):
        result = torch.where(degrees == k, current, result)
        previous, current = current, step(x, k, current, previous)
    return result


def _define(name: str, first: Callable[[Tensor], Tensor], step: Recurrence) -> None:
    composite(f"special_{name}")(functools.partial(evaluate, first, step))


def _define_chebyshev(kind: str, slope: int, offset: int) -> None:
    for prefix, scale, shift in (("", 1, 0), ("shifted_", 2, -1)):
        _define(
            f"{prefix}chebyshev_polynomial_{kind}",
            lambda x, a=scale, b=shift: slope * (a * x + b) + offset,  # type: ignore[misc]
            lambda x, _, p, q, a=scale, b=shift: 2 * (a * x + b) * p - q,  # type: ignore[misc]
        )


for _kind, _slope, _offset in (("t", 1, 0), ("u", 2, 0), ("v", 2, -1), ("w", 2, 1)):
    _define_chebyshev(_kind, _slope, _offset)
_define("hermite_polynomial_h", lambda x: 2 * x, lambda x, k, p, q: 2 * x * p - 2 * k * q)
_define("hermite_polynomial_he", lambda x: x, lambda x, k, p, q: x * p - k * q)
_define(
    "laguerre_polynomial_l",
    lambda x: 1 - x,
    lambda x, k, p, q: ((2 * k + 1 - x) * p - k * q) / (k + 1),
)
_define(
    "legendre_polynomial_p", lambda x: x, lambda x, k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1)
)
