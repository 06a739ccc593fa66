"""Moments, norms, order statistics, scans and searches."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .arithmetic import INF, floating
from .shaping import along, count
from .table import composite, composites, is_constant, larger


def axes_of(x: Tensor, dim: Any) -> list[int]:
    axes = [dim] if isinstance(dim, int) else dim
    return list(axes or range(x.dim())) if x.dim() else []


def moments(
    root: bool,
    with_mean: bool,
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    correction: Any = None,
    keepdim: bool = False,
) -> Any:
    axes = axes_of(x, dim)
    wide = x if x.dtype == torch.float64 else x.float()
    freedom = math.prod(x.size(axis) for axis in axes) - (
        int(unbiased) if correction is None else correction
    )
    centred = wide - wide.mean(axes, keepdim=True)
    spread = (centred * centred).sum(axes, keepdim=keepdim) / larger(freedom, 0)
    spread = spread.sqrt() if root else spread
    return (spread, wide.mean(axes, keepdim=keepdim)) if with_mean else spread


@composite("linalg_vector_norm")
def vector_norm(
    x: Tensor, ord: Any, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    size, axes = x.abs().to(dtype or x.abs().dtype), axes_of(x, dim)
    if ord in (INF, -INF):
        return (size.amax if ord > 0 else size.amin)(axes, keepdim)
    return (
        (size != 0).sum(axes, keepdim) if ord == 0 else (size**ord).sum(axes, keepdim) ** (1 / ord)
    )


@composite("norm frobenius_norm")
def norm(
    x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False, dtype: Any = None
) -> Tensor:
    return torch.linalg.vector_norm(x, 2 if p is None else p, dim or None, keepdim, dtype=dtype)


@composite("linalg_matrix_norm")
def matrix_norm(x: Tensor, ord: Any, dim: list[int], keepdim: bool, dtype: Any = None) -> Tensor:
    x = x.to(dtype or x.dtype)
    if ord == "fro":
        return torch.linalg.vector_norm(x, 2, dim, keepdim)
    if ord in ("nuc", 2, -2):
        values = torch.linalg.svdvals(x.movedim(dim, (-2, -1)))
        result = values.sum(-1) if ord == "nuc" else values[..., 0 if ord == 2 else -1]
        return result[..., None, None].movedim((-2, -1), dim) if keepdim else result
    summed, other = dim if abs(ord) == 1 else dim[::-1]
    sums = x.abs().sum(summed, keepdim=True)
    result = (sums.amax if ord > 0 else sums.amin)(other, keepdim=True)
    return result if keepdim else result.squeeze(dim)


@composite("linalg_norm")
def linalg_norm(x: Tensor, ord: Any, dim: Any, keepdim: bool, dtype: Any) -> Tensor:
    if ord is not None and len(axes_of(x, dim)) == 2:
        return matrix_norm(x, ord, axes_of(x, dim), keepdim, dtype)
    return norm(x, ord, dim, keepdim, dtype)


@composite("renorm")
def renorm(x: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    length = torch.linalg.vector_norm(x, p, [a for a in range(x.dim()) if a != dim % x.dim()], True)
    return torch.where(length > maxnorm, x * (maxnorm / (length + 1e-7)), x)


@composite("cdist _cdist_forward")
def cdist(x1: Tensor, x2: Tensor, p: float) -> Tensor:
    if p != 2:
        return torch.linalg.vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), p, -1)
    # The expanded square cancels badly, which double precision absorbs.
    a, b = x1.double(), x2.double()
    squares = (a * a).sum(-1, keepdim=True) + (b * b).sum(-1).unsqueeze(-2) - 2 * a @ b.mT
    return squares.clamp(min=0).sqrt()


def scan(combine: Callable[..., Any], dim: int, *columns: Tensor) -> Any:
    """An inclusive scan in log2(n) rounds, each combining elements twice as far apart."""
    if not columns[0].dim():
        return columns
    size = columns[0].size(dim)
    before = (slice(None),) * (dim % columns[0].dim())
    # One round is harmless below size 2, and saves a branch around the loop.
    for turn in range(math.ceil(math.log2(larger(size, 2)))):
        reach = 2**turn
        earlier = [c[(*before, slice(-reach))] for c in columns]
        later = [c[(*before, slice(reach, None))] for c in columns]
        merged = combine(*earlier, *later)
        columns = tuple(c.slice_scatter(m, dim, reach) for c, m in zip(columns, merged))
    return columns


@composite("cumprod")
def cumprod(x: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """PyTorch multiplies in double precision, so a product may leave float32's range and return."""
    x = x.to(dtype or (x.dtype if x.is_floating_point() else torch.int64))
    if not x.is_floating_point() or not x.dim():
        return scan(lambda a, b: [a * b], dim, x)[0]

    def multiply(a: Tensor, b: Tensor) -> list[Tensor]:
        """A product that is 0 or infinite stays so, even if the later factors leave the range."""
        product = a * b
        return [torch.where(product.isnan(), torch.where(b.signbit(), -a, a), product)]

    products = scan(multiply, dim, x.double())[0]
    # The result is NaN from the first step at which the sequential product would be.
    previous = torch.cat([torch.ones_like(products.sum(dim, keepdim=True)), products], dim)
    is_nan = (previous.narrow(dim, 0, x.size(dim)) * x).isnan().cumsum(dim) > 0
    return products.masked_fill(is_nan, math.nan).to(x.dtype)


@composite("prod")
def multiply_integers(
    x: Tensor, dim: int | None = None, keepdim: bool = False, dtype: torch.dtype | None = None
) -> Tensor:
    rows = (x.flatten() if dim is None else x.movedim(dim, -1)).to(dtype or torch.int64)
    total = F.pad(rows, (1, 0), value=1).cumprod(-1)[..., -1]
    return total.unsqueeze(dim) if dim is not None and keepdim else total


def running_best(better: Any, x: Tensor, dim: int) -> Any:
    def combine(a: Tensor, i: Tensor, b: Tensor, j: Tensor) -> Any:
        later = b.isnan() | better(b, a)
        return torch.where(later, b, a), torch.where(later, j, i)

    places = (
        along(count(x, x.size(dim)), dim, x.dim()).expand(x.shape) if x.dim() else torch.tensor(0)
    )
    return scan(combine, dim, x, places)


def _nth(
    x: Tensor, dim: int, keepdim: bool, place: Callable[[Tensor], Any]
) -> tuple[Tensor, Tensor]:
    """``place`` gives the rank to pick along the last axis. NaN sorts last."""
    rows = torch.atleast_1d(x).movedim(dim, -1)
    order = rows.argsort(dim=-1, stable=True)
    index = order.gather(-1, torch.as_tensor(place(rows)).expand(*rows.shape[:-1], 1))
    found = rows.gather(-1, index), index
    return tuple(t.movedim(-1, dim) if keepdim and x.dim() else t[..., 0] for t in found)  # type: ignore[return-value]


def median(skip_nan: bool, x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    def place(rows: Tensor) -> Tensor:
        valid = (~rows.isnan()).sum(-1, keepdim=True)
        middle = (valid - 1).clamp(min=0) // 2
        return middle if skip_nan else torch.where(valid < rows.size(-1), valid, middle)

    return _nth(x.flatten(), 0, False, place)[0] if dim is None else _nth(x, dim, keepdim, place)


@composite("mode")
def mode(x: Tensor, dim: int, keepdim: bool) -> Any:
    def place(rows: Tensor) -> Tensor:
        ordered = rows.sort(-1).values
        ends = torch.searchsorted(ordered, ordered, right=True)
        longest = (ends - torch.searchsorted(ordered, ordered)).argmax(-1, keepdim=True)
        return ends.gather(-1, longest) - 1

    return _nth(x, dim, keepdim, place)


def quantile(
    skip_nan: bool, x: Tensor, q: Any, dim: int | None, keepdim: bool, interpolation: str
) -> Tensor:
    rows = x.flatten() if dim is None or not x.dim() else x.movedim(dim, -1)
    q = torch.as_tensor(q, dtype=x.dtype, device=x.device)
    valid = (~rows.isnan()).sum(-1, keepdim=True)
    rank = q.flatten() * (valid - 1).clamp(min=0)
    rounding = {"lower": torch.floor, "higher": torch.ceil, "nearest": torch.round}
    rank = rounding[interpolation](rank) if interpolation in rounding else rank
    ordered = rows.sort(-1).values
    low, high = ordered.gather(-1, rank.floor().long()), ordered.gather(-1, rank.ceil().long())
    weight = 0.5 if interpolation == "midpoint" else rank.frac()
    result = low if interpolation in rounding else low.lerp(high, weight)
    result = result.masked_fill(valid < (1 if skip_nan else rows.size(-1)), math.nan).movedim(-1, 0)
    if keepdim and x.dim():
        result = (
            result.reshape(q.numel(), *[1] * x.dim())
            if dim is None
            else result.unsqueeze(dim % x.dim() + 1)
        )
    return result if q.dim() else result[0]


@composite("searchsorted")
def searchsorted(
    sorted_sequence: Tensor, x: Any, right: bool, side: Any = None, sorter: Any = None
) -> Tensor:
    """A binary search for all values at once."""
    edges = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    x, size = torch.as_tensor(x), edges.size(-1)
    values = x.flatten() if edges.dim() == 1 else x
    low = torch.zeros_like(values, dtype=torch.int64)
    high = low + size
    for _ in range(math.ceil(math.log2(size + 1))):
        middle = (low + high).div(2, rounding_mode="trunc")
        edge = edges.gather(-1, middle.clamp(max=size - 1))
        stops = (edge > values if right or side == "right" else edge >= values) | (low == high)
        low, high = torch.where(stops, low, middle + 1), torch.where(stops, middle, high)
    return low.reshape(x.shape)


@composite("isin")
def isin(elements: Any, test_elements: Any, invert: bool) -> Tensor:
    values, known = torch.as_tensor(elements), torch.as_tensor(test_elements).flatten()
    if is_constant(known.size(0)) and known.size(0) <= 32:
        return (values.unsqueeze(-1) == known).any(-1) ^ invert
    known = known.sort().values
    return (
        torch.searchsorted(known, values) < torch.searchsorted(known, values, right=True)
    ) ^ invert


@composite("bincount")
def bincount(x: Tensor, weights: Any, minlength: int) -> Tensor:
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    bins = torch.cat([x.long() + 1, x.new_full((1,), minlength, dtype=torch.int64)]).max().item()
    return weights.new_zeros(bins).scatter_add(0, x.long(), weights)


def _range_of(x: Tensor, limits: Any, widen: float) -> tuple[Tensor, Tensor]:
    low, high = (x.min(), x.max()) if limits is None else (x.new_tensor(limit) for limit in limits)
    return low - widen * (low == high), high + widen * (low == high)


@composite("histc")
def histc(x: Tensor, bins: int, min: float, max: float) -> Tensor:
    x = x.flatten()
    low, high = _range_of(x, None if min == max else (min, max), 1)
    inside = (x >= low) & (x <= high)
    place = ((x - low) * bins / (high - low)).masked_fill(~inside, 0).long().clamp(max=bins - 1)
    return x.new_zeros(bins).scatter_add(0, place, inside.to(x.dtype))


@composite("histogram")
def histogram(
    x: Tensor, bins: Any, weight: Any, density: bool, range: Any = None
) -> tuple[Tensor, Tensor]:
    x = x.flatten()
    edges = (
        bins
        if isinstance(bins, Tensor)
        else torch.linspace(*_range_of(x, range, 0.5), bins + 1, dtype=x.dtype)
    )
    inside = ((x >= edges[0]) & (x <= edges[-1])).to(x.dtype)
    place = torch.searchsorted(edges[1:-1], x, right=True)
    counts = torch.zeros_like(edges[1:]).scatter_add(
        0, place, inside if weight is None else inside * weight.flatten()
    )
    return counts / counts.sum() / edges.diff() if density else counts, edges


@composite("_unique2")
def unique(x: Tensor, return_inverse: bool, return_counts: bool) -> Any:
    values, order = x.flatten().sort()
    values, positions, counts = unique_consecutive(values, True, True, None)
    inverse = positions.scatter(0, order, positions).reshape(x.shape)
    return values, inverse if return_inverse or return_counts else counts[:0], counts


@composite("unique_consecutive")
def unique_consecutive(
    x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> Any:
    rows = x.flatten() if dim is None else x.movedim(dim, 0)
    changed = (rows[1:] != rows[:-1]).unsqueeze(-1).flatten(1).any(1)
    first = torch.cat([changed.new_ones(1), changed])[: rows.size(0)]
    starts, inverse = first.nonzero()[:, 0], first.cumsum(0) - 1
    counts = starts.diff(append=starts.new_full((1,), rows.size(0)))
    if dim is not None:
        return rows[starts].movedim(0, dim), inverse, counts
    return (
        rows[starts],
        inverse.reshape(x.shape) if return_inverse else starts[:0],
        counts if return_counts else starts[:0],
    )


def _trapezoids(y: Tensor, x: Any, dx: Any, dim: int) -> Tensor:
    before = (slice(None),) * (dim % y.dim())
    if x is not None:
        x = along(x, dim, y.dim()) if x.dim() == 1 else x
        dx = x.diff(dim=dim % y.dim() - y.dim())
    return (y[(*before, slice(1, None))] + y[(*before, slice(-1))]) * dx / 2


def slopes(y: Tensor, spacing: Any, edge_order: int) -> Tensor:
    """Along the last axis, from the parabola through each point and its neighbours."""
    at_points = isinstance(spacing, Tensor) and spacing.dim()
    gaps = spacing.diff() if at_points else torch.ones(y.size(-1) - 1, device=y.device) * spacing
    chords = y.diff() / gaps
    bends = chords.diff() / (gaps[1:] + gaps[:-1])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * gaps[0], last + bends[..., -1:] * gaps[-1]
    return torch.cat([first, chords[..., :-1] + bends * gaps[:-1], last], -1)


@composite("cov")
def cov(x: Tensor, correction: int = 1, fweights: Any = None, aweights: Any = None) -> Tensor:
    rows = torch.atleast_2d(floating(x))
    ones = torch.ones_like(rows[0])
    importance = ones if aweights is None else aweights
    weights = importance if fweights is None else importance * fweights
    centred = rows - (rows * weights).sum(1, keepdim=True) / weights.sum()
    freedom = weights.sum() - correction * (weights * importance).sum() / weights.sum()
    return (centred @ (centred * weights).T / freedom.clamp(min=0)).squeeze()


@composite("corrcoef")
def corrcoef(x: Tensor) -> Tensor:
    c = cov(x)
    return (
        (c / c.diagonal().sqrt() / c.diagonal().sqrt()[:, None]).clamp(-1, 1) if c.dim() else c / c
    )


def _cosine_window(
    coefficients: Any,
    window_length: int,
    periodic: bool = True,
    alpha: Any = None,
    beta: float = 0.46,
) -> Tensor:
    phase = torch.arange(window_length, dtype=torch.float64) * (
        2 * math.pi / larger(window_length - 1 + periodic, 1)
    )
    coefficients = coefficients if alpha is None else (alpha, -beta)
    window = sum(c * (k * phase).cos() for k, c in enumerate(coefficients))
    return torch.where(torch.tensor(window_length == 1), 1.0, window)


def _without_nan(x: Tensor) -> Tensor:
    return x.masked_fill(x.isnan(), 0)


composites(
    var=functools.partial(moments, False, False),
    std=functools.partial(moments, True, False),
    var_mean=functools.partial(moments, False, True),
    std_mean=functools.partial(moments, True, True),
    median=functools.partial(median, False),
    nanmedian=functools.partial(median, True),
    quantile=functools.partial(quantile, False),
    nanquantile=functools.partial(quantile, True),
    kthvalue=lambda x, k, dim, keepdim: _nth(x, dim, keepdim, lambda _: k - 1),
    msort=lambda x: x.sort(0).values,
    aminmax=lambda x, dim, keepdim: (
        x.amin(axes_of(x, dim), keepdim),
        x.amax(axes_of(x, dim), keepdim),
    ),
    cummax=functools.partial(running_best, torch.ge),
    cummin=functools.partial(running_best, torch.le),
    logcumsumexp=lambda x, dim: scan(lambda a, b: [torch.logaddexp(a, b)], dim, x)[0],
    bucketize=lambda x, boundaries, right: searchsorted(boundaries, x, right),
    count_nonzero=lambda x, dim: (x != 0).sum(axes_of(x, dim)),
    nansum=lambda x, dim, keepdim, dtype: _without_nan(x).sum(
        axes_of(x, dim), keepdim, dtype=dtype
    ),
    nanmean=lambda x, dim, keepdim, dtype: (
        x.nansum(dim, keepdim, dtype=dtype) / (x == x).sum(axes_of(x, dim), keepdim)
    ),
    dist=lambda x, other, p: norm(x - other, p),
    nuclear_norm=lambda x, keepdim, dim=(-2, -1): matrix_norm(x, "nuc", dim, keepdim),
    pairwise_distance=lambda x1, x2, p, eps, keepdim: torch.linalg.vector_norm(
        x1 - x2 + eps, p, -1, keepdim
    ),
    pdist=lambda x, p: cdist(x, x, p)[tuple(torch.triu_indices(x.size(0), x.size(0), 1))],
    cosine_similarity=lambda x1, x2, dim, eps: torch.mul(
        *(F.normalize(t, dim=dim, eps=eps) for t in torch.broadcast_tensors(x1, x2))
    ).sum(dim),
    hann_window=functools.partial(_cosine_window, (0.5, -0.5)),
    hamming_window=functools.partial(_cosine_window, (0.54, -0.46)),
    blackman_window=functools.partial(_cosine_window, (0.42, -0.5, 0.08)),
    _is_all_true=lambda x: x.all(),
    _is_any_true=lambda x: x.any(),
)


def _integral(cumulative: bool, y: Tensor, points: Any, dim: int) -> Tensor:
    """The second argument is the sample points in one overload and their spacing in the other."""
    x, dx = (points, None) if isinstance(points, Tensor) else (None, points)
    areas = _trapezoids(y, x, dx, dim)
    return (areas.cumsum if cumulative else areas.sum)(dim % y.dim() - y.dim())


composite("trapz trapezoid")(functools.partial(_integral, False))
composite("cumulative_trapezoid")(functools.partial(_integral, True))
