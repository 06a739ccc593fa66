"""Products and dense linear algebra. Eliminations loop over columns, in double precision."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .shaping import count
from .table import composite, composites


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.size(-1), dtype=like.dtype, device=like.device).expand(like.shape)


def _no_errors(like: Tensor) -> Tensor:
    return like.new_zeros(like.shape[:-2], dtype=torch.int32)


def _eliminate(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Gauss-Jordan with partial pivoting: the solution, and the determinant's sign and log."""
    batch = torch.broadcast_tensors(a[..., :1, :1], b[..., :1, :1])[0].shape[:-2]
    table = torch.cat([t.double().expand(*batch, *t.shape[-2:]) for t in (a, b)], -1)
    rows = count(a, a.size(-1))[:, None]
    sign, size = table.new_ones(batch), table.new_zeros(batch)
    for k in range(a.size(-1)):
        best = table[..., k, None].abs().masked_fill(rows < k, -1).argmax(-2, keepdim=True)
        chosen = table.gather(-2, best.expand(*batch, 1, table.size(-1)))
        table = torch.where(rows == best, table[..., k, None, :], table)
        pivot = chosen[..., 0, k]
        chosen = chosen / pivot.masked_fill(pivot == 0, 1)[..., None, None]
        table = torch.where(rows == k, chosen, table - table[..., k, None] * chosen)
        sign, size = (
            sign * pivot.sign() * (1 - 2 * (best[..., 0, 0] != k)),
            size + pivot.abs().log(),
        )
    return table[..., a.size(-1) :], sign, size


@composite("linalg_solve")
def solve(A: Tensor, B: Tensor, left: bool = True) -> Tensor:
    if B.dim() == 1 or (B.dim() == A.dim() - 1 and B.shape == A.shape[:-1]):
        return solve(A, B[..., None], left)[..., 0]
    return _eliminate(A, B)[0] if left else _eliminate(A.mT, B.mT)[0].mT


@composite("linalg_inv inverse")
def inverse(A: Tensor) -> Tensor:
    return _eliminate(A, _identity(A))[0]


@composite("linalg_slogdet slogdet")
def slogdet(A: Tensor) -> tuple[Tensor, Tensor]:
    return _eliminate(A, A[..., :1])[1:]


@composite("linalg_det det")
def compute_determinant(x: Tensor) -> Tensor:
    """For float64, which onnxruntime's Det does not take."""
    sign, log_magnitude = slogdet(x)
    return sign * log_magnitude.exp()


@composite("logdet")
def logdet(x: Tensor) -> Tensor:
    sign, size = slogdet(x)
    return size.masked_fill(sign < 0, math.nan)


@composite("linalg_solve_triangular")
def solve_triangular(x: Tensor, B: Tensor, upper: bool, left: bool, unitriangular: bool) -> Tensor:
    a = x.triu(int(unitriangular)) if upper else x.tril(-int(unitriangular))
    a = a + _identity(a) if unitriangular else a
    return _eliminate(a, B)[0] if left else _eliminate(a.mT, B.mT)[0].mT


@composite("triangular_solve")
def triangular_solve(
    x: Tensor, A: Tensor, upper: bool, transpose: bool, unitriangular: bool
) -> Any:
    solution = solve_triangular(
        A.mT if transpose else A, x, upper != transpose, True, unitriangular
    )
    return solution, A.expand(*solution.shape[:-2], *A.shape[-2:])


@composite("linalg_cholesky cholesky")
def cholesky(x: Tensor, upper: bool) -> Tensor:
    rest = (x.mT if upper else x).double()
    factor, index = torch.zeros_like(rest), count(x, x.size(-1))
    for k in range(x.size(-1)):
        column = (rest[..., k, None] / rest[..., k, k, None, None].sqrt()).masked_fill(
            index[:, None] < k, 0
        )
        factor, rest = torch.where(index == k, column, factor), rest - column * column.mT
    return factor.mT if upper else factor


def _from_factor(factor: Tensor, upper: bool) -> Tensor:
    lower = (factor.mT if upper else factor).tril().double()
    return lower @ lower.mT


@composite("linalg_matrix_power matrix_power")
def matrix_power(x: Tensor, n: int) -> Tensor:
    base, result = inverse(x) if n < 0 else x, None
    for bit in bin(abs(n))[:1:-1]:
        result = result if bit == "0" else base if result is None else result @ base
        base = base @ base
    return _identity(x) if result is None else result


@composite("matrix_exp linalg_matrix_exp")
def matrix_exp(x: Tensor) -> Tensor:
    """A Taylor series of the matrix scaled down by 2**20, then squared back up."""
    small = x.double() / 2**20
    excess = small  # the exponential less the identity, which keeps its digits
    for order in range(6, 1, -1):
        excess = small + small @ excess / order
    for _ in range(20):
        excess = 2 * excess + excess @ excess
    return excess + _identity(x)


@composite("linalg_svdvals")
def svdvals(A: Tensor) -> Tensor:
    tall = (A if A.size(-2) >= A.size(-1) else A.mT).double()
    return _eigenvalues(tall.mT @ tall).flip(-1).clamp(min=0).sqrt()


def _eigenvalues(a: Tensor) -> Tensor:
    return diagonalize(a)[0].sort(-1).values


def diagonalize(a: Tensor) -> tuple[Tensor, Tensor]:
    """Jacobi rotations on a symmetric matrix, each aimed at its largest off-diagonal element."""
    n, eye = a.size(-1), _identity(a)
    vectors = eye
    limit = 1e-14 * a.abs().amax((-2, -1), keepdim=True)
    while (a.triu(1).abs() > limit).any():
        largest = a.triu(1).abs().flatten(-2).argmax(-1)[..., None, None]
        p, q = ((count(a, n)[:, None] == i).double() for i in (largest // n, largest % n))
        off = p.mT @ a @ q
        cotangent = (q.mT @ a @ q - p.mT @ a @ p) / (2 * off)  # of twice the angle
        tangent = (1 - 2 * (cotangent < 0)) / (cotangent.abs() + (1 + cotangent**2).sqrt())
        tangent = tangent.masked_fill((off == 0) | (largest == 0), 0)
        cosine = (1 + tangent * tangent).rsqrt()
        turn = eye + (cosine - 1) * (p * p.mT + q * q.mT) + tangent * cosine * (p * q.mT - q * p.mT)
        a, vectors = turn.mT @ a @ turn, vectors @ turn
    return a.diagonal(0, -2, -1), vectors


@composite("linalg_eigvalsh")
def eigvalsh(x: Tensor, UPLO: str) -> Tensor:
    lower = (x.mT if UPLO.upper() == "U" else x).double().tril()
    return _eigenvalues(lower + lower.tril(-1).mT)


@composite("tensordot")
def tensordot(x: Tensor, other: Tensor, dims_self: list[int], dims_other: list[int]) -> Tensor:
    n = len(dims_self)
    left = list("abcdefghijklm"[: x.dim()])
    right = list("nopqrstuvwxyz"[: other.dim()])
    for a, b in zip(dims_self, dims_other):
        right[b] = left[a]
    kept = "".join(c for c in left + right if (left + right).count(c) == 1)
    return (
        torch.einsum(f"{''.join(left)},{''.join(right)}->{kept}", x, other)
        if n
        else x.reshape(*x.shape, *[1] * other.dim()) * other
    )


@composite("_grouped_mm")
def grouped_mm(x: Tensor, mat2: Tensor, offs: Any, bias: Any) -> Tensor:
    if offs is None or x.dim() != 2 or mat2.dim() != 3 or bias is not None:
        raise NotImplementedError
    edges = [0, *offs.tolist()]
    groups = [x[start:stop] @ weight for start, stop, weight in zip(edges, edges[1:], mat2)]
    return torch.cat([*groups, x.new_zeros(x.size(0), mat2.size(2))])[: x.size(0)]


@composite("cross linalg_cross")
def cross(x: Tensor, other: Tensor, dim: int | None) -> Tensor:
    dim = next(axis for axis, size in enumerate(x.shape) if size == 3) if dim is None else dim
    (a, b, c), (d, e, f) = x.unbind(dim), other.unbind(dim)
    return torch.stack([b * f - c * e, c * d - a * f, a * e - b * d], dim)


@composite("linalg_tensorinv")
def tensorinv(x: Tensor, ind: int) -> Tensor:
    return inverse(x.flatten(ind).flatten(0, -2)).reshape(*x.shape[ind:], *x.shape[:ind])


@composite("linalg_tensorsolve")
def tensorsolve(x: Tensor, other: Tensor, dims: Any) -> Tensor:
    x = x.movedim(dims, list(range(-len(dims), 0))) if dims else x
    return solve(x.reshape(other.numel(), other.numel()), other.flatten()).reshape(
        x.shape[other.dim() :]
    )


def _scaled_sum(x: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    return alpha * product if beta == 0 else beta * x + alpha * product


def _vander(x: Tensor, N: int | None, increasing: bool = True) -> Tensor:
    powers = count(x, x.size(-1) if N is None else N)
    return x.unsqueeze(-1) ** (powers if increasing else powers.flip(0))


composites(
    linalg_inv_ex=lambda A: (inverse(A), _no_errors(A)),
    linalg_solve_ex=lambda A, B, left: (solve(A, B, left), _no_errors(A)),
    linalg_cholesky_ex=lambda x, upper: (cholesky(x, upper), _no_errors(x)),
    cholesky_inverse=lambda x, upper: inverse(_from_factor(x, upper)),
    cholesky_solve=lambda x, input2, upper: _eliminate(_from_factor(input2, upper), x)[0],
    outer=lambda x, vec2: x[:, None] * vec2,
    ger=lambda x, vec2: x[:, None] * vec2,
    inner=lambda x, other: (
        tensordot(x, other, [-1], [-1]) if x.dim() and other.dim() else x * other
    ),
    linalg_vecdot=lambda a, b, dim: (a.conj() * b).sum(dim),
    linalg_multi_dot=lambda tensors: functools.reduce(torch.matmul, tensors),
    addr=lambda x, vec1, vec2, beta, alpha: _scaled_sum(x, vec1[:, None] * vec2, beta, alpha),
    addbmm=lambda x, batch1, batch2, beta, alpha: _scaled_sum(
        x, (batch1 @ batch2).sum(0), beta, alpha
    ),
    linalg_vander=_vander,
    vander=_vander,
)
