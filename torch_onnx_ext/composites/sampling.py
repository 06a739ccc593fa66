"""Random draws from distributions that ONNX lacks."""

import torch
from torch import Tensor

from .table import composite


@composite("_standard_gamma")
def draw_gamma(x: Tensor) -> Tensor:
    """Marsaglia and Tsang's rejection method for ``x + 1``, scaled down to ``x``."""
    shift = x.double() + 2 / 3
    result, is_pending = shift, shift > 0
    while is_pending.any():
        normal = torch.randn_like(shift)
        cube = (1 + normal / (9 * shift).sqrt()) ** 3
        bound = normal * normal / 2 + shift * (1 - cube + cube.log())
        is_accepted = is_pending & ~((cube <= 0) | (torch.rand_like(shift).log() >= bound))
        result, is_pending = (
            torch.where(is_accepted, shift * cube, result),
            is_pending & ~is_accepted,
        )
    return (result * torch.rand_like(shift) ** (1 / x.double())).clamp(
        min=torch.finfo(x.dtype).tiny
    )


@composite("_sample_dirichlet")
def draw_dirichlet(x: Tensor) -> Tensor:
    draws, limits = draw_gamma(x.double()), torch.finfo(x.dtype)
    return (draws / draws.sum(-1, keepdim=True)).clamp(limits.tiny, 1 - limits.eps / 2)


@composite("poisson")
def draw_poisson(x: Tensor) -> Tensor:
    """Counts the arrivals up to time ``x``, so its time grows with the largest rate."""
    counts, time = torch.zeros_like(x), -torch.rand_like(x.double()).log()
    while (time < x).any():
        counts, time = counts + (time < x), time - torch.rand_like(time).log()
    return counts


@composite("binomial")
def draw_binomial(count: Tensor, prob: Tensor) -> Tensor:
    """One trial at a time, so its time grows with the largest count."""
    successes = torch.zeros_like(count * prob)
    for trial in range(int(count.max())):
        successes = successes + ((torch.rand_like(successes) < prob) & (trial < count))
    return successes
