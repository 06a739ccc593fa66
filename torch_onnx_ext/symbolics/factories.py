"""Tensors made from sizes."""

import functools
from typing import Any

from ..errors import Unsupported
from ..shapes import real
from ..shapes.expr import Dim, ge
from ..shapes.graph import DType, Term
from ..shapes.real import apply
from .context import Context
from .lookup import symbolic


def filled(value: Any, g: Context, x: Any = None, size: Any = None, fill_value: Any = None) -> Term:
    shape = x.shape if size is None else size
    for dim in shape:
        g.facts.require(ge(dim, 0))
    return g.full(shape, value if fill_value is None else fill_value)


for _value, _names in {
    0: "zeros zeros_like new_zeros empty empty_like new_empty empty_strided new_empty_strided zero",
    1: "ones ones_like new_ones full full_like new_full",
}.items():
    symbolic(_names)(functools.partial(filled, _value))


@symbolic("scalar_tensor")
def scalar_tensor(g: Context, s: Any) -> Term:
    return g.cast(s)


@symbolic("arange")
def arange(g: Context, end: Any, start: Any = 0, step: Any = 1) -> Term:
    bounds = [int(n) if isinstance(n, float) and n.is_integer() else n for n in (end, start, step)]
    if not any(map(real.is_real, bounds)):
        g.facts.require(ge((bounds[0] - bounds[1]) * bounds[2], 0))
        return g.cast(g.arange(*bounds))
    count = real.rounded("ceil", apply("div", apply("sub", end, start), step))
    if not g.dtype.is_floating_point():
        raise Unsupported("an integer arange with fractional bounds has no translation")
    return g.op("Add", g.op("Mul", g.cast(g.arange(count), DType.DOUBLE), step), start)


def random(op: str, g: Context, x: Any = None, size: list[Dim] | None = None) -> Term:
    dtype = DType.DOUBLE if g.dtype == DType.DOUBLE else DType.FLOAT
    return g.op(op, g.full(x.shape if size is None else size, 0, dtype))


symbolic("rand rand_like")(functools.partial(random, "RandomUniformLike"))
symbolic("randn randn_like")(functools.partial(random, "RandomNormalLike"))
