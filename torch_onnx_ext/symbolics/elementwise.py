"""Arithmetic, comparison and logic, with PyTorch's type promotion."""

import functools
from typing import Any

import onnx_ir.tensor_adapters as adapters
import torch

from ..shapes import real
from ..shapes.graph import DType, Term
from .context import Context, Operand, onnx_type
from .integers import floor_divide_integers, raise_integer
from .lookup import symbolic
from .value_ranges import infer_range

_HALVES = (DType.FLOAT16, DType.BFLOAT16)


def _category(dtype: torch.dtype) -> int:
    return 2 if dtype.is_floating_point else int(dtype != torch.bool)


def common_type(*operands: Operand) -> DType:
    """A number or a 0-d tensor widens the others only if it is of a higher kind."""
    tiers: dict[int, torch.dtype] = {}
    for x in operands:
        if isinstance(x, Term):
            tier, dtype = int(not x.rank), adapters.to_torch_dtype(x.dtype)
        else:
            whole = torch.bool if isinstance(x, bool) else torch.int64
            tier, dtype = 2, torch.get_default_dtype() if real.is_real(x) else whole
        tiers[tier] = torch.promote_types(tiers.get(tier, dtype), dtype)
    return onnx_type(max((tiers[tier] for tier in sorted(tiers)), key=_category))


def _operands(g: Context, *operands: Operand) -> list[Term]:
    dtype = g.dtype
    if dtype in _HALVES:  # PyTorch keeps a Python number in single precision
        numbers = [x for x in operands if not isinstance(x, Term)]
        if not all(isinstance(x, int | float) and (x == 0 or 1e-4 < abs(x) < 6e4) for x in numbers):
            dtype = DType.FLOAT
    return [g.cast(x, dtype) for x in operands]


def unary(op: str, g: Context, x: Term) -> Term:
    rounds = op in ("Floor", "Ceil") and not x.dtype.is_floating_point()
    return x if rounds else g.op(op, g.cast(x))


for _op in """Abs Neg Sqrt Exp Log Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf
Sigmoid Reciprocal Floor Ceil""".split():
    _alias = {"Abs": "absolute", "Neg": "negative", "Sigmoid": "special_expit"}.get(_op, "")
    _alias = f"arc{_op[1:]}" if _op[1:4] in ("sin", "cos", "tan") and _op[0] == "A" else _alias
    symbolic(f"{_op.lower()} {_alias}")(functools.partial(unary, _op))


@symbolic("relu")
def relu(g: Context, x: Term) -> Term:
    return g.op("Relu", g.cast(x)) if g.dtype.is_floating_point() else extreme("Max", g, x, 0)


@symbolic("sign sgn")
def sign(g: Context, x: Term) -> Term:
    result = g.op("Sign", x)
    return g.op("Where", g.op("IsNaN", x), 0, result) if x.dtype.is_floating_point() else result


@symbolic("rsqrt")
def rsqrt(g: Context, x: Term) -> Term:
    return g.op("Reciprocal", g.op("Sqrt", g.cast(x)))


@symbolic("round")
def round_(g: Context, x: Term, decimals: int = 0) -> Term:
    if not x.dtype.is_floating_point():
        return x
    grow, shrink = ("Mul", "Div") if decimals > 0 else ("Div", "Mul")
    scale = 10.0 ** abs(decimals)
    x = g.cast(x, DType.FLOAT) if decimals and x.dtype == DType.FLOAT16 else x
    return g.op(shrink, g.op("Round", g.op(grow, x, scale)), scale)


@symbolic("trunc fix")
def trunc(g: Context, x: Term) -> Term:
    if not x.dtype.is_floating_point():
        return x
    return g.op("Where", g.op("Less", x, 0), g.op("Ceil", x), g.op("Floor", x))


@symbolic("add")
def add(g: Context, x: Operand, other: Operand, alpha: Any = 1) -> Term:
    if g.dtype == DType.BOOL:
        return g.op("Or", g.cast(x), g.op("And", g.cast(other), alpha))
    a, b = _operands(g, x, other)
    return g.op("Add", a, b if alpha == 1 else g.op("Mul", b, alpha))


@symbolic("sub subtract")
def sub(g: Context, x: Operand, other: Operand, alpha: Any = 1) -> Term:
    a, b = _operands(g, x, other)
    return g.op("Sub", a, b if alpha == 1 else g.op("Mul", b, alpha))


@symbolic("rsub")
def rsub(g: Context, x: Term, other: Operand, alpha: Any = 1) -> Term:
    return sub(g, other, x, alpha)


@symbolic("mul multiply")
def mul(g: Context, x: Operand, other: Operand) -> Term:
    return g.op("And" if g.dtype == DType.BOOL else "Mul", *_operands(g, x, other))


@symbolic("div divide true_divide")
def div(g: Context, x: Operand, other: Operand, rounding_mode: str | None = None) -> Term:
    if rounding_mode == "floor":
        return floor_divide(g, x, other)
    quotient = g.op("Div", *_operands(g, x, other))
    return trunc(g, quotient) if rounding_mode else quotient


@symbolic("floor_divide")
def floor_divide(g: Context, x: Operand, other: Operand) -> Term:
    a, b = g.cast(x), g.cast(other)
    if not g.dtype.is_floating_point():
        return floor_divide_integers(g, a, b)
    rest = g.op("Mod", a, b, fmod=1)
    truncated = g.op("Round", g.op("Div", g.op("Sub", a, rest), b))
    floored = g.op("Sub", truncated, g.cast(_have_opposite_signs(g, rest, b)))
    return g.op("Where", g.compare("Equal", b, g.cast(0)), g.op("Div", a, b), floored)


def _have_opposite_signs(g: Context, a: Term, b: Term) -> Term:
    return g.op("Less", g.op("Mul", a, g.op("Sign", b)), 0)


@symbolic("remainder")
def remainder(g: Context, x: Operand, other: Operand) -> Term:
    a, b = g.cast(x), g.cast(other)
    if not g.dtype.is_floating_point():
        return g.op("Mod", a, b)
    rest = g.op("Mod", a, b, fmod=1)
    return g.op("Where", _have_opposite_signs(g, rest, b), g.op("Add", rest, b), rest)


@symbolic("fmod")
def fmod(g: Context, x: Operand, other: Operand) -> Term:
    a, b = g.cast(x), g.cast(other)
    if g.dtype.is_floating_point():
        return g.op("Mod", a, b, fmod=1)
    return g.op("Sub", a, g.op("Mul", g.op("Div", a, b), b))


@symbolic("pow")
def power(g: Context, x: Operand, exponent: Operand) -> Term:
    base = g.cast(x)
    if not g.dtype.is_floating_point():
        return raise_integer(g, base, g.cast(exponent))
    if isinstance(exponent, float) and abs(exponent) == 0.5:
        return g.op("Sqrt", base) if exponent > 0 else rsqrt(g, base)
    return g.op("Pow", base, g.cast(exponent))


def extreme(op: str, g: Context, x: Operand, other: Operand) -> Term:
    a, b = g.cast(x), g.cast(other)
    if g.opset < 12 and not g.dtype.is_floating_point():  # Max and Min take only floats
        return g.op("Where", g.op("Greater" if op == "Max" else "Less", a, b), a, b)
    return g.op(op, a, b)


symbolic("maximum")(functools.partial(extreme, "Max"))
symbolic("minimum")(functools.partial(extreme, "Min"))


@symbolic("clamp clip clamp_min clamp_max")
def clamp(g: Context, x: Term, min: Any = None, max: Any = None) -> Term:
    x = g.cast(x)
    bounds = [None if bound is None else g.cast(bound) for bound in (min, max)]
    scalar = all(b is None or (b.rank == 0 and (g.opset >= 11 or b.tensor)) for b in bounds)
    # Clip's missing bound is the largest finite number, which would change an infinity.
    scalar = scalar and not any(isinstance(b, float) and b != b for b in (min, max))
    if scalar and None not in bounds and (g.opset >= 12 or x.dtype.is_floating_point()):
        return g.op("Clip", x, *bounds)
    for op, bound in zip(("Max", "Min"), bounds):
        x = x if bound is None else extreme(op, g, x, bound)
    return x


def comparison(op: str, g: Context, x: Operand, other: Operand) -> Term:
    dtype = common_type(x, other)
    a, b = g.cast(x, dtype), g.cast(other, dtype)
    if op == "GreaterOrEqual" and dtype == DType.INT64 and b.shape == ():
        if infer_range(g, a).low >= infer_range(g, b).high:  # as in a mask that allows everything
            return g.full(a.shape, True)
    result = g.compare(op.removeprefix("Not"), a, b)
    return g.op("Not", result) if op == "NotEqual" else result


for _names, _op in {
    "eq": "Equal",
    "ne not_equal": "NotEqual",
    "lt less": "Less",
    "le less_equal": "LessOrEqual",
    "gt greater": "Greater",
    "ge greater_equal": "GreaterOrEqual",
}.items():
    symbolic(_names)(functools.partial(comparison, _op))


def logical(op: str, g: Context, x: Operand, other: Operand | None = None) -> Term:
    return g.op(op, *(g.cast(a, DType.BOOL) for a in (x, other) if a is not None))


def bitwise(op: str, g: Context, x: Operand, other: Operand | None = None) -> Term:
    if g.dtype == DType.BOOL:
        return logical(op, g, x, other)
    if other is None:
        return g.op("Sub", -1, g.cast(x))
    return g.op(f"Bitwise{op}", g.cast(x), g.cast(other))


for _op in ("And", "Or", "Xor", "Not"):
    symbolic(f"logical_{_op.lower()}")(functools.partial(logical, _op))
    symbolic(f"bitwise_{_op.lower()} __{_op.lower()}__")(functools.partial(bitwise, _op))


@symbolic("isnan")
def isnan(g: Context, x: Term) -> Term:
    return g.op("IsNaN", x) if x.dtype.is_floating_point() else g.full(x.shape, False)


def isolate_nan(g: Context, x: Term) -> Term:
    """NaN where ``x`` is NaN and 0 elsewhere. Its sum restores the NaN that a maximum skips."""
    return g.op("Clip", x, 0, 0)


@symbolic("where")
def where(g: Context, condition: Term, x: Any = None, other: Any = None) -> Any:
    condition = g.cast(condition, DType.BOOL)
    if x is None:
        found = g.op("NonZero", condition if condition.rank else g.unsqueeze(condition, 0))
        return [g.select(found, 0, axis) for axis in range(g.count)]
    return g.op("Where", condition, g.cast(x), g.cast(other))


@symbolic("masked_fill")
def masked_fill(g: Context, x: Term, mask: Term, value: Operand) -> Term:
    return where(g, mask, value, x)


@symbolic("to _to_copy type_as _autocast_to_reduced_precision _autocast_to_full_precision")
def to(g: Context, x: Term) -> Term:
    return g.cast(x)


@symbolic("copy")
def copy(g: Context, x: Term, src: Operand) -> Term:
    return g.full(x.shape, src)


@symbolic("fill")
def fill(g: Context, x: Term, value: Operand) -> Term:
    return g.full(x.shape, value)
