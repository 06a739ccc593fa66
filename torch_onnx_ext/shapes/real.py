"""Floating-point values computed from sizes, and their ways back to integers."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .expr import Atom, Dim, Expr, ceil_div, eq, ge, is_symbolic, lift, lt, where

# Operation: its ONNX operator and the numpy function that evaluates it.
FUNCTIONS: dict[str, tuple[str, Callable[..., Any]]] = {
    "add": ("Add", np.add),
    "sub": ("Sub", np.subtract),
    "mul": ("Mul", np.multiply),
    "div": ("Div", np.divide),
    "pow": ("Pow", np.float_power),
    "abs": ("Abs", np.abs),
    "sqrt": ("Sqrt", np.sqrt),
    "log": ("Log", np.log),
    "exp": ("Exp", np.exp),
    "sin": ("Sin", np.sin),
    "cos": ("Cos", np.cos),
    "tanh": ("Tanh", np.tanh),
    "floor": ("Floor", np.floor),
    "ceil": ("Ceil", np.ceil),
    "round": ("Round", np.rint),
    "fmin": ("Min", np.minimum),
    "fmax": ("Max", np.maximum),
    "fmod": ("Mod", np.fmod),
    "pick": ("Where", np.where),
    "less": ("Less", lambda a, b: np.less(a, b).astype(np.int64)),
    "same": ("Equal", lambda a, b: np.equal(a, b).astype(np.int64)),
    "float": ("Cast", lambda a: np.asarray(a, np.float64)),
    "single": ("Cast", lambda a: np.asarray(a, np.float32).astype(np.float64)),
    "trunc": ("Cast", lambda a: np.asarray(a).astype(np.int64)),
}
_INTEGER_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "floordiv": np.floor_divide,
    "mod": np.mod,
    "min": lambda *args: np.min(np.broadcast_arrays(*args), axis=0),
    "max": lambda *args: np.max(np.broadcast_arrays(*args), axis=0),
    "ge": lambda a: np.greater_equal(a, 0).astype(np.int64),
    "eq": lambda a: np.equal(a, 0).astype(np.int64),
}
_SHORT_FRACTION = 1 << 10


class Real(Atom):
    """A double. Its operations are never reordered, since that would change the rounding."""

    __slots__ = ()


type Float = float | Real
type Number = int | Expr | float | Real


def is_real(value: object) -> bool:
    return isinstance(value, float | Real)


def to_real(value: Number) -> Float:
    if isinstance(value, Expr):
        return Real.of("float", value)
    return value if isinstance(value, Real) else float(value)


def apply(op: str, *operands: Number) -> Float:
    args = [to_real(operand) for operand in operands]
    if any(map(is_symbolic, args)):
        return Real.of(op, *args)
    with np.errstate(all="ignore"):
        return float(FUNCTIONS[op][1](*args))


def pick(condition: Dim, if_true: Number, if_false: Number) -> Number:
    if isinstance(condition, int):
        return if_true if condition else if_false
    if isinstance(if_true, int | Expr) and isinstance(if_false, int | Expr):
        return where(condition, if_true, if_false)
    return Real.of("pick", condition, to_real(if_true), to_real(if_false))


def _exact(value: Number) -> tuple[Dim, int] | None:
    """The value as a fraction, if no rounding can have touched it."""
    if isinstance(value, int | Expr):
        return value, 1
    if isinstance(value, float):
        if not abs(value) < 1 << 24:
            return None
        top, bottom = value.as_integer_ratio()
        return (top, bottom) if bottom <= _SHORT_FRACTION else None
    if value.op == "float":
        return value.args[0], 1
    if value.op in ("floor", "ceil"):
        whole = exactly_rounded(value.op, value.args[0])
        return None if whole is None else (whole, 1)
    found = _one_rounding(value)
    if found and isinstance(found[1], int) and 0 < found[1] <= _SHORT_FRACTION:
        return (found[0], found[1]) if found[1].bit_count() == 1 else None
    return None


def _one_rounding(value: Real) -> tuple[Dim, Dim] | None:
    if value.op not in ("add", "sub", "mul", "div"):
        return None
    left, right = map(_exact, value.args)
    if left is None or right is None:
        return None
    (a, b), (c, d) = left, right
    if value.op == "div":
        return None if c == 0 else (a * d, b * c)
    return {"add": a * d + c * b, "sub": a * d - c * b, "mul": a * c}[value.op], b * d


def to_fraction(value: Number) -> tuple[Dim, Dim] | None:
    """One correctly rounded division never crosses an integer, so it may be read exactly."""
    return _exact(value) or (_one_rounding(value) if isinstance(value, Real) else None)


def exactly_rounded(mode: str, value: Number) -> Dim | None:
    """``floor``, ``ceil`` or ``trunc`` in integer arithmetic, where that is the same."""
    if isinstance(value, float):
        return getattr(math, mode)(value) if math.isfinite(value) else None
    if (found := to_fraction(value)) is None:
        return None
    top, bottom = found
    if mode == "trunc":
        return where(ge(top * bottom, 0), top // bottom, ceil_div(top, bottom))
    return top // bottom if mode == "floor" else ceil_div(top, bottom)


def rounded(mode: str, value: Number) -> Dim:
    if isinstance(value, int | Expr):
        return value
    if mode != "round" and (whole := exactly_rounded(mode, value)) is not None:
        return whole
    value = value if mode == "trunc" else apply(mode, value)
    return int(value) if isinstance(value, float) else lift(Atom.of("trunc", value))


def compare(op: str, a: Number, b: Number) -> Dim:
    """``less`` or ``same``, for any two numbers."""
    left, right = _exact(a), _exact(b)
    if left and right:
        return (lt if op == "less" else eq)(left[0] * right[1], right[0] * left[1])
    a, b = to_real(a), to_real(b)
    if isinstance(a, float) and isinstance(b, float):
        return int(a < b if op == "less" else a == b)
    return lift(Atom.of(op, a, b))


def evaluate(value: Number | Atom, sizes: Mapping[Atom, Any]) -> Any:
    """The value at the given sizes, which may be arrays. KeyError if a symbol is missing."""
    known: dict[Any, Any] = dict(sizes)

    def visit(item: Any) -> Any:
        if not is_symbolic(item):
            return item
        if isinstance(item, Expr):
            terms = item.terms.items()
            return sum((math.prod(map(visit, m), start=c) for m, c in terms), item.const)
        if item not in known and item.op != "symbol":
            function = _INTEGER_FUNCTIONS.get(item.op) or FUNCTIONS[item.op][1]
            known[item] = function(*map(visit, item.args))
        return known[item]

    with np.errstate(all="ignore"):
        result = visit(value)
    known.clear()  # `visit` refers to itself, so its arrays would wait for the collector
    return result
