"""Reductions, sorting and matrix products."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..errors import Unsupported
from ..shapes.expr import Dim, ge, product
from ..shapes.graph import DType, Term
from .context import Context
from .elementwise import extreme, isolate_nan
from .indexing import at_least_1d
from .integers import multiply_integers, sum_integers
from .lookup import symbolic

_EXACT_INTEGER_REDUCTIONS = {"ReduceSum": sum_integers, "ReduceProd": multiply_integers}


def axes_of(x: Term, dim: Any) -> Sequence[int]:
    return range(x.rank) if dim is None or dim == [] else dim if isinstance(dim, list) else [dim]


def reduce(op: str, g: Context, x: Term, dim: Any = None, keepdim: bool = False) -> Term:
    x = g.cast(x)
    if not x.rank:
        return x
    axes = sorted(axis % x.rank for axis in axes_of(x, dim))
    if op in _EXACT_INTEGER_REDUCTIONS and x.dtype.is_integer():
        return _EXACT_INTEGER_REDUCTIONS[op](g, x, axes, keepdim)
    if op not in ("ReduceMax", "ReduceMin"):
        return g.reduce(op, x, axes, keepdim)
    for axis in axes:  # first, since rewrites of the node rely on it
        g.facts.require(ge(x.shape[axis], 1))
    result = g.reduce(op, x, axes, keepdim)
    if not x.dtype.is_floating_point():
        return result
    return g.op("Add", result, g.reduce("ReduceSum", isolate_nan(g, x), axes, keepdim))


for _name, _op in dict(sum="Sum", prod="Prod", amax="Max", amin="Min").items():
    symbolic(_name)(functools.partial(reduce, f"Reduce{_op}"))


@symbolic("mean")
def mean(g: Context, x: Term, dim: Any = None, keepdim: bool = False) -> Term:
    count = product(x.shape[axis] for axis in axes_of(x, dim)) if x.rank else 1
    if g.facts.at_least(count, 1):
        return reduce("ReduceMean", g, x, dim, keepdim)
    # The mean of nothing is NaN in PyTorch and 0 in onnxruntime.
    wide = DType.DOUBLE if g.dtype == DType.DOUBLE else DType.FLOAT
    return g.op("Div", g.reduce("ReduceSum", g.cast(x, wide), axes_of(x, dim), keepdim), count)


@symbolic("logsumexp special_logsumexp")
def logsumexp(g: Context, x: Term, dim: Any, keepdim: bool) -> Term:
    """Spelled out, since ReduceLogSumExp may overflow: its definition subtracts no maximum."""
    x, axes = g.cast(x), axes_of(x, dim)
    if not x.rank:
        return x
    peak = g.reduce("ReduceMax", x, axes, keep=True)
    peak = g.op("Where", g.op("Less", g.op("Abs", peak), math.inf), peak, 0)
    total = g.reduce("ReduceSum", g.op("Exp", g.op("Sub", x, peak)), axes, keep=True)
    result = g.op("Add", g.op("Log", total), peak)
    return result if keepdim else g.squeeze(result, *axes)


def quantifier(wanted: bool, g: Context, x: Term, dim: Any = None, keepdim: bool = False) -> Term:
    """Counting is right for an empty tensor, where a minimum or maximum is not."""
    x = g.cast(x, DType.BOOL)
    hits = g.cast(x if wanted else g.op("Not", x), DType.INT64)
    count = g.reduce("ReduceSum", hits, [] if dim == [] else axes_of(x, dim), keepdim)
    return g.cast(count, DType.BOOL) if wanted else g.op("Equal", count, 0)


symbolic("any")(functools.partial(quantifier, True))
symbolic("all")(functools.partial(quantifier, False))


def position(op: str, g: Context, x: Term, dim: Any = None, keepdim: bool = False) -> Term:
    if dim is None or not x.rank:
        return g.reshape(position(op, g, g.reshape(x, [x.numel]), 0, True), [1] * g.rank)
    g.facts.require(ge(x.shape[dim], 1))
    if not x.dtype.is_floating_point():
        return g.op(f"Arg{op}", x, axis=dim % x.rank, keepdims=int(keepdim))
    # PyTorch returns the first NaN. ArgMax and ArgMin skip NaN, while TopK ranks it highest.
    scores = x if op == "Max" else g.op("Neg", x)
    index = g.ops(2, "TopK", scores, [1], axis=dim % x.rank)[1]
    return index if keepdim else g.squeeze(index, dim)


def best(
    op: str, g: Context, x: Term, dim: Any = None, keepdim: bool = False, other: Any = None
) -> Any:
    if other is not None:
        return extreme(op, g, x, other)
    values = reduce(f"Reduce{op}", g, x, dim, keepdim)
    return values if dim is None else [values, position(op, g, x, dim, keepdim)]


for _op in ("Max", "Min"):
    symbolic(_op.lower())(functools.partial(best, _op))
    symbolic(f"arg{_op.lower()}")(functools.partial(position, _op))


@symbolic("cumsum")
def cumsum(g: Context, x: Term, dim: int) -> Term:
    return g.op("CumSum", g.cast(x), g.cast(dim % x.rank, DType.INT64)) if x.rank else g.cast(x)


@symbolic("topk")
def topk(g: Context, x: Term, k: Dim, dim: int, largest: bool) -> list[Term]:
    source = at_least_1d(g, x)
    found = g.ops(2, "TopK", source, [k], axis=dim % source.rank, largest=None if largest else 0)
    return found if x.rank else [g.squeeze(term, 0) for term in found]


@symbolic("sort argsort")
def sort(g: Context, x: Term, dim: int = -1, descending: bool = False) -> list[Term]:
    return topk(g, x, x.shape[dim] if x.rank else 1, dim, descending)[-g.count :]


@symbolic("linalg_vector_norm")
def vector_norm(g: Context, x: Term, ord: Any, dim: Any, keepdim: bool) -> Term:
    if ord not in (1, 2) or not x.rank:
        raise Unsupported
    return g.reduce(f"ReduceL{int(ord)}", g.cast(x), axes_of(x, dim), keepdim)


@symbolic("matmul mm bmm mv dot vdot linalg_matmul")
def matmul(g: Context, x: Term, other: Term) -> Term:
    return g.op("MatMul", g.cast(x), g.cast(other))


@symbolic("linear")
def linear(g: Context, x: Term, weight: Term, bias: Term | None) -> Term:
    x, weight, bias = g.cast(x), g.cast(weight), bias and g.cast(bias)
    if x.rank == weight.rank == 2 and x.dtype.is_floating_point() and (bias or g.opset >= 11):
        return g.op("Gemm", x, weight, bias, transB=1)
    result = g.op("MatMul", x, g.transpose(weight, range(weight.rank)[::-1]))
    return g.op("Add", result, bias) if bias else result


@symbolic("addmm baddbmm addmv")
def add_product(g: Context, x: Term, a: Term, b: Term, beta: Any, alpha: Any) -> Term:
    plain = all(isinstance(n, int | float) and n != 0 for n in (alpha, beta))
    if a.rank == b.rank == 2 and plain and g.dtype.is_floating_point():
        scales = {name: float(n) for name, n in dict(alpha=alpha, beta=beta).items() if n != 1}
        return g.op("Gemm", g.cast(a), g.cast(b), g.cast(x), **scales)
    scaled = g.op("Mul", matmul(g, a, b), alpha)
    return scaled if beta == 0 else g.op("Add", scaled, g.op("Mul", g.cast(x), beta))


@symbolic("linalg_det det")
def det(g: Context, x: Term) -> Term:
    return g.op("Det", x)


@symbolic("torch_onnx_ext::dft")
def dft(g: Context, x: Term, inverse: bool) -> Term:
    """On [batch, size, 2], for which every opset and runtime has the same default axis."""
    # onnxruntime's single precision loses too many digits unless the size is a power of two.
    is_power = isinstance(size := x.shape[1], int) and size.bit_count() == 1
    x = g.cast(x, DType.DOUBLE) if g.settings.has_double_dft and not is_power else x
    return g.op("DFT", x, inverse=int(inverse))
