"""Matrix factorizations and what follows from them, as loops over columns in double precision."""

from typing import Any

import torch
from torch import Tensor

from .linalg import diagonalize, inverse, solve_triangular, svdvals
from .shaping import count
from .table import composite, composites, larger, smaller


def _create_identity(like: Tensor, size: int) -> Tensor:
    eye = torch.eye(size, dtype=torch.float64, device=like.device)
    return eye.expand(*like.shape[:-2], size, size)


def _reflect_rows(x: Tensor, packed: Tensor, factors: Tensor, k: int) -> Tensor:
    """Applies Householder reflection ``k``, whose vector is below the diagonal of ``packed``."""
    rows = count(packed, packed.size(-2))[:, None]
    vector = packed[..., k, None].double().masked_fill(rows < k, 0).masked_fill(rows == k, 1)
    return x - factors[..., k, None, None] * vector @ (vector.mT @ x)


@composite("geqrf")
def factorize_householder(x: Tensor) -> tuple[Tensor, Tensor]:
    """With LAPACK's signs."""
    a, steps = x.double(), smaller(x.size(-2), x.size(-1))
    rows, columns = count(x, x.size(-2))[:, None], count(x, x.size(-1))
    factors = a.new_zeros(*a.shape[:-2], steps)
    for k in range(steps):
        head, tail = a[..., k, k, None, None], a[..., k, None].masked_fill(rows <= k, 0)
        is_done = (tail == 0).all(-2, keepdim=True)
        length = (head * head + (tail * tail).sum(-2, keepdim=True)).sqrt()
        pivot = torch.where(is_done, head, torch.where(head < 0, length, -length))
        factor = ((pivot - head) / pivot).masked_fill(is_done, 0)
        factors = torch.where(count(x, steps) == k, factor[..., 0], factors)
        column = torch.where(
            rows > k, (tail / (head - pivot)).masked_fill(is_done, 0), a[..., k, None]
        )
        a = torch.where(columns == k, torch.where(rows == k, pivot, column), a)
        a = torch.where(columns > k, _reflect_rows(a, a, factors, k), a)
    return a, factors


def _apply_reflections(packed: Tensor, factors: Tensor, x: Tensor, is_transposed: bool) -> Tensor:
    x, steps = x.double(), factors.size(-1)
    for k in range(steps):
        x = _reflect_rows(x, packed, factors, k if is_transposed else steps - 1 - k)
    return x


@composite("linalg_householder_product orgqr")
def multiply_reflections(x: Tensor, tau: Tensor) -> Tensor:
    return _apply_reflections(x, tau, _create_identity(x, x.size(-2))[..., : x.size(-1)], False)


@composite("ormqr")
def multiply_by_q(x: Tensor, input2: Tensor, input3: Tensor, left: bool, transpose: bool) -> Tensor:
    if left:
        return _apply_reflections(x, input2, input3, transpose)
    return _apply_reflections(x, input2, input3.mT, not transpose).mT


@composite("linalg_qr")
def factorize_qr(A: Tensor, mode: str) -> tuple[Tensor, Tensor]:
    packed, factors = factorize_householder(A)
    size = A.size(-2) if mode == "complete" else factors.size(-1)
    q = _apply_reflections(packed, factors, _create_identity(A, A.size(-2))[..., :size], False)
    return A.new_empty(0) if mode == "r" else q, packed[..., :size, :].triu()


def _swap_rows(x: Tensor, k: int, other: Tensor) -> Tensor:
    rows = count(x, x.size(-2))[:, None]
    order = torch.where(rows == k, other, torch.where(rows == other, k, rows))
    return x.gather(-2, order.expand(x.shape))


@composite("linalg_lu_factor linalg_lu_factor_ex _lu_with_info")
def factorize_lu(A: Tensor, pivot: bool) -> tuple[Tensor, Tensor, Tensor]:
    a, steps = A.double(), smaller(A.size(-2), A.size(-1))
    rows, columns = count(a, a.size(-2))[:, None], count(a, a.size(-1))
    pivots = a.new_zeros(*a.shape[:-2], steps, dtype=torch.int64)
    first_zero = a.new_zeros(a.shape[:-2], dtype=torch.int64)
    for k in range(steps):
        best = a[..., k, None].abs().masked_fill(rows < k, -1).argmax(-2, keepdim=True)
        a, pivots = (
            _swap_rows(a, k, best),
            torch.where(count(a, steps) == k, best[..., 0] + 1, pivots),
        )
        head = a[..., k, k, None, None]
        first_zero = first_zero.masked_fill((first_zero == 0) & (head[..., 0, 0] == 0), k + 1)
        factors = a[..., k, None] / head.masked_fill(head == 0, 1)
        reduced = torch.where(columns == k, factors, a - factors * a[..., k, None, :])
        a = torch.where((rows > k) & (columns >= k), reduced, a)
    return a, pivots, first_zero


@composite("lu_unpack")
def unpack_lu(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> Any:
    size, nothing = smaller(LU_data.size(-2), LU_data.size(-1)), LU_data.new_empty(0)
    order = _create_identity(LU_data, LU_data.size(-2))
    lower = LU_data[..., :size].tril(-1) + order[..., :size]
    for k in range(size if unpack_pivots else 0):
        order = _swap_rows(order, k, LU_pivots[..., k, None, None].long() - 1)
    factors = (lower, LU_data[..., :size, :].triu()) if unpack_data else (nothing, nothing)
    return order.mT if unpack_pivots else nothing, *factors


@composite("linalg_lu_solve")
def solve_lu(
    LU: Tensor, pivots: Tensor, B: Tensor, left: bool = True, adjoint: bool = False
) -> Tensor:
    order, lower, upper = unpack_lu(LU.double(), pivots)
    solution = solve_triangular(lower, order.mT, False, True, False)
    solution = solve_triangular(upper, solution, True, True, False)
    solution = solution.mT if adjoint else solution
    return solution @ B.double() if left else B.double() @ solution


def _diagonalize_gram(a: Tensor) -> tuple[Tensor, Tensor]:
    """The singular values and right singular vectors. Squaring halves the number of digits."""
    if a.dtype == torch.float64:
        raise NotImplementedError
    values, vectors = diagonalize(a.double().mT @ a.double())
    return values.clamp(min=0).sqrt(), vectors


def _sort_vectors(values: Tensor, vectors: Tensor, descending: bool) -> tuple[Tensor, Tensor]:
    values, order = values.sort(descending=descending)
    return values, vectors.gather(-1, order[..., None, :].expand(vectors.shape))


@composite("linalg_eigh")
def factorize_symmetric(x: Tensor, UPLO: str) -> tuple[Tensor, Tensor]:
    matrix = _read_matrix(x.mT if UPLO.upper() == "U" else x, True)
    return _sort_vectors(*diagonalize(matrix.double()), False)


@composite("linalg_svd")
def factorize_singular(A: Tensor, full_matrices: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The left vectors come from a QR factorization, so they are orthonormal at any rank."""
    if A.size(-2) < A.size(-1):
        left, values, right = factorize_singular(A.mT, full_matrices)
        return right.mT, values, left.mT
    right = _sort_vectors(*_diagonalize_gram(A), True)[1]
    left, upper = factorize_qr(A.double() @ right, "complete" if full_matrices else "reduced")
    values = upper.diagonal(0, -2, -1)
    return left, values.abs(), torch.where(values[..., None, :] < 0, -right, right).mT


@composite("svd")
def factorize_singular_transposed(x: Tensor, some: bool, compute_uv: bool) -> Any:
    left, values, right = factorize_singular(x, not some or not compute_uv)
    return left * compute_uv, values, right.mT * compute_uv


def _find_significant(a: Tensor, values: Tensor, atol: Any, rtol: Any) -> Tensor:
    default = torch.finfo(a.dtype).eps * larger(a.size(-2), a.size(-1))
    atol = torch.as_tensor(0.0 if atol is None else atol).double()[..., None]
    rtol = default * (atol <= 0) if rtol is None else torch.as_tensor(rtol).double()[..., None]
    return values > torch.maximum(atol, rtol * values.amax(-1, keepdim=True))


def _read_matrix(x: Tensor, hermitian: bool) -> Tensor:
    return x.tril() + x.tril(-1).mT if hermitian else x


@composite("linalg_pinv pinverse")
def compute_pseudoinverse(
    x: Tensor, atol: Any = None, rtol: Any = None, rcond: Any = None, hermitian: bool = False
) -> Tensor:
    a = _read_matrix(x, hermitian)
    if a.size(-2) < a.size(-1):
        return compute_pseudoinverse(a.mT, atol, rtol, rcond).mT
    values, vectors = _diagonalize_gram(a)
    is_kept = _find_significant(a, values, atol, rtol if rcond is None else rcond)
    return vectors * torch.where(is_kept, values**-2, 0)[..., None, :] @ vectors.mT @ a.double().mT


@composite("linalg_matrix_rank")
def compute_rank(
    x: Tensor, atol: Any = None, rtol: Any = None, tol: Any = None, hermitian: bool = False
) -> Tensor:
    a = _read_matrix(x, hermitian)
    values = _diagonalize_gram(a.mT if a.size(-2) < a.size(-1) else a)[0]
    return _find_significant(a, values, *(atol, rtol) if tol is None else (tol, 0.0)).sum(-1)


@composite("linalg_lstsq")
def solve_least_squares(x: Tensor, b: Tensor, rcond: Any, driver: Any) -> Any:
    if driver not in (None, "gelsy"):  # the others also return residuals, in a shape that varies
        raise NotImplementedError
    is_vector = b.dim() == 1 or (b.dim() == x.dim() - 1 and b.shape == x.shape[:-1])
    solution = compute_pseudoinverse(x, None, rcond) @ (b[..., None] if is_vector else b).double()
    nothing = x.new_empty(0)
    return (
        solution[..., 0] if is_vector else solution,
        nothing,
        compute_rank(x, None, rcond),
        nothing,
    )


@composite("linalg_cond")
def compute_condition(x: Tensor, p: Any) -> Tensor:
    if p in (None, 2, -2):
        values = svdvals(x)
        return (values[..., 0] / values[..., -1]) ** (-1 if p == -2 else 1)
    return torch.linalg.matrix_norm(x.double(), p) * torch.linalg.matrix_norm(inverse(x), p)


@composite("linalg_polar")
def factorize_polar(A: Tensor) -> tuple[Tensor, Tensor]:
    values, vectors = _diagonalize_gram(A)
    return (
        A.double() @ (vectors / values[..., None, :]) @ vectors.mT,
        vectors * values[..., None, :] @ vectors.mT,
    )


@composite("linalg_matrix_sqrth")
def compute_square_root(x: Tensor) -> Tensor:
    values, vectors = diagonalize(_read_matrix(x, True).double())
    return vectors * values.clamp(min=0).sqrt()[..., None, :] @ vectors.mT


composites(
    linalg_lu=lambda A, pivot: unpack_lu(*factorize_lu(A, pivot)[:2]),
    lu_solve=lambda x, LU_data, LU_pivots: solve_lu(LU_data, LU_pivots, x),
)
