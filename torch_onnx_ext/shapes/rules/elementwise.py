"""Operators that keep or broadcast shapes, and the arithmetic that sizes go through."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .. import real
from ..expr import Dim, Expr, ceil_div, either, eq, ge, lt, product
from ..facts import Facts
from ..graph import DType, Term, objects
from ..infer import Site, rule

INTEGERS = (DType.INT64, DType.INT32, DType.BOOL)
FLOATS = (DType.FLOAT, DType.DOUBLE)
COMPARISONS = "Equal Less LessOrEqual Greater GreaterOrEqual".split()
BROADCASTING = [
    *COMPARISONS,
    *"Add Sub Mul Div Mod Pow Min Max Sum Mean And Or Xor Where BitShift".split(),
    *"BitwiseAnd BitwiseOr BitwiseXor".split(),
]
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh BitwiseNot Ceil Celu Cos Cosh Elu Erf Exp Floor Gelu
HardSigmoid HardSwish LeakyRelu Log Mish Neg Not Reciprocal Relu Round Selu Shrink Sigmoid Sign Sin
Sinh Softplus Softsign Sqrt Swish Tan Tanh ThresholdedRelu""".split()


def _truncating_div(facts: Facts, a: Dim, b: Dim) -> Dim:
    if facts.at_least(a, 0) and facts.at_least(b, 0):
        return a // b
    return facts.where(ge(a * b, 0), a // b, ceil_div(a, b))


def _power(_: Facts, base: Dim, exponent: Dim) -> Dim | None:
    return product([base] * int(exponent)) if exponent in range(5) else None


_ON_INTEGERS: dict[str, Callable[..., Any]] = {
    "Add": lambda _, a, b: a + b,
    "Sub": lambda _, a, b: a - b,
    "Mul": lambda _, a, b: a * b,
    "Div": _truncating_div,
    "Mod": lambda _, a, b: a % b,
    "fmod": lambda facts, a, b: a - b * _truncating_div(facts, a, b),
    "Pow": _power,
    "Neg": lambda _, a: -a,
    "Abs": lambda facts, a: facts.maximum(a, -a),
    "Relu": lambda facts, a: facts.maximum(a, 0),
    "Min": Facts.minimum,
    "Max": Facts.maximum,
    "Where": Facts.where,
    "Equal": lambda _, a, b: eq(a, b),
    "Less": lambda _, a, b: lt(a, b),
    "Greater": lambda _, a, b: lt(b, a),
    "LessOrEqual": lambda _, a, b: ge(b, a),
    "GreaterOrEqual": lambda _, a, b: ge(a, b),
    "Not": lambda _, a: 1 - a,
    "And": lambda _, a, b: a * b,
    "Or": lambda _, a, b: either(a, b),
    "Xor": lambda _, a, b: a + b - 2 * a * b,
}
_ON_FLOATS = ("Add", "Sub", "Mul", "Div", "Floor", "Ceil")


def _map(function: Callable[..., Any], terms: Any, facts: Facts) -> np.ndarray | None:
    if any(term.data is None for term in terms):
        return None
    arrays = np.broadcast_arrays(*(term.data for term in terms))
    try:
        results = [function(*items) for items in zip(*(array.flat for array in arrays))]
    except ZeroDivisionError:
        return None
    if any(result is None for result in results):
        return None
    tidy = [facts.simplify(r) if isinstance(r, Expr) else r for r in results]
    return objects(tidy, arrays[0].shape)


def _propagate(site: Site) -> np.ndarray | None:
    if site.inputs[0].data is None:
        return None
    op = "fmod" if site.attr("fmod") else site.op
    if op in _ON_INTEGERS and all(term.dtype in INTEGERS for term in site.inputs):
        return _map(lambda *args: _ON_INTEGERS[op](site.facts, *args), site.inputs, site.facts)
    if op in _ON_FLOATS and site.dtype in FLOATS:
        if all(term.tensor is not None for term in site.inputs):
            return None  # folding rounds it as the dtype does
        return _map(lambda *args: real.apply(op.lower(), *args), site.inputs, site.facts)
    return None


@rule(*BROADCASTING)
def broadcasting(site: Site) -> Term:
    dtype = DType.BOOL if site.op in COMPARISONS else site.inputs[site.op == "Where"].dtype
    if site.attr("broadcast"):  # before opset 7, the second operand takes the first one's shape
        return Term(dtype, site.inputs[0].shape)
    if any(term.shape is None for term in site.inputs):
        return Term(dtype)
    return Term(dtype, site.broadcast(*(term.shape for term in site.inputs)), _propagate(site))


@rule(*UNARY)
def unary(site: Site) -> Term:
    return Term(site.dtype, site.inputs[0].shape, _propagate(site))


@rule(
    *"""Softmax LogSoftmax Hardmax PRelu CumSum CumProd Trilu LRN LpNormalization
    InstanceNormalization GroupNormalization MeanVarianceNormalization ReverseSequence Scatter
    ScatterElements ScatterND RotaryEmbedding BatchNormalization LayerNormalization""".split()
)
def same_shape(site: Site) -> Term:
    return Term(site.dtype, site.inputs[0].shape)


@rule("RMSNormalization")
def rms_normalization(site: Site) -> Term:
    return Term(site.inputs[1].dtype, site.inputs[0].shape)


@rule("Clip")
def clip(site: Site) -> Term:
    data = None
    if site.dtype in INTEGERS:
        term = site.inputs[0]
        for bound, pick in zip(site.inputs[1:], (site.facts.maximum, site.facts.minimum)):
            if bound is not None:
                term = Term(data=_map(pick, [term, bound], site.facts))
        data = term.data
    return Term(site.dtype, site.inputs[0].shape, data)


@rule("Identity")
def identity(site: Site) -> Term:
    x = site.inputs[0]
    return Term(x.dtype, x.shape, x.data, container=x.container, element=x.element)


@rule("IsNaN", "IsInf")
def predicate(site: Site) -> Term:
    return Term(DType.BOOL, site.inputs[0].shape)


@rule("Cast", "CastLike")
def cast(site: Site) -> Term:
    x = site.inputs[0]
    to = DType(site.attr("to")) if site.op == "Cast" else site.inputs[1].dtype

    def convert(value: Any) -> Any:
        if to in FLOATS:
            exact = x.dtype in INTEGERS or to == DType.DOUBLE or x.dtype == to
            return real.to_real(value) if exact and x.tensor is None else None
        if x.dtype in FLOATS:
            return None if to == DType.BOOL else real.exactly_rounded("trunc", value)
        if to == DType.INT32 and isinstance(value, int) and abs(value) >= 1 << 31:
            return None
        return 1 - eq(value, 0) if to == DType.BOOL and x.dtype != to else value

    tracked = to in INTEGERS + FLOATS and x.dtype in INTEGERS + FLOATS
    return Term(to, x.shape, _map(convert, [x], site.facts) if tracked else None)
