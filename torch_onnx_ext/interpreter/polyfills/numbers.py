"""The functions of math and numpy on symbolic scalars."""

import math
import operator

import numpy as np

from ..registry import fallback, primitive
from ..runtime.generators import reject
from ..runtime.natives import call_with_constants
from ..runtime.scalars import compute_real, is_caught, require, retype_scalar, round_to_integer
from ..values import Value
from .sequences import fix_length, is_symbolic

_MAX_FACTORED = 1 << 16


def _is_number(value: Value) -> bool:
    return isinstance(value, int | float | np.number | np.bool_)


def _define_rounding(mode: str) -> None:
    @fallback(getattr(math, mode))
    def round_number(value: Value) -> Value:
        if not _is_number(value) and hasattr(type(value), f"__{mode}__"):
            return getattr(value, f"__{mode}__")()
        return round_to_integer(mode, value if _is_number(value) else float(value))


for _mode in ("floor", "ceil", "trunc"):
    _define_rounding(_mode)


@fallback(round)
def _round_number(number: Value, ndigits: Value = None) -> Value:
    if not _is_number(number):
        return number.__round__(*[ndigits] * (ndigits is not None))
    return (
        round_to_integer("round", number)
        if ndigits is None
        else call_with_constants(round, number, ndigits)
    )


@fallback(divmod)
def _divide_with_remainder(a: Value, b: Value) -> Value:
    return a // b, a % b


@fallback(pow)
def _raise_to_power(base: Value, exp: Value, mod: Value = None) -> Value:
    if mod is None:
        return base**exp
    if exp < 0:
        return call_with_constants(pow, base, exp, mod)
    result, base = 1 % mod, base % mod
    while exp:
        result, base, exp = result * base % mod if exp % 2 else result, base * base % mod, exp // 2
    return result


@fallback(math.isclose)
def _test_closeness(a: Value, b: Value, *, rel_tol: Value = 1e-9, abs_tol: Value = 0.0) -> Value:
    a, b = float(a), float(b)
    limit = max(rel_tol * max(abs(a), abs(b)), float(abs_tol))
    return (a == b) | (abs(a - b) <= limit) & (abs(a - b) < math.inf)


def _compute_log1p(x: Value) -> Value:
    """The quotient corrects the rounding of ``1 + x``."""
    rounded = (x := float(x)) + 1
    return x if rounded in (1, math.inf) else _compute_logarithm(rounded) * (x / (rounded - 1))


def _require_finite(result: Value, *operands: Value) -> Value:
    """The math module raises where finite operands give NaN or infinity."""
    is_special = False
    for operand in operands:
        is_special |= not abs(operand) < math.inf
    require((result == result) | is_special, ValueError("math domain error"))
    require((abs(result) < math.inf) | is_special, OverflowError("math range error"))
    return result


def _define_real(name: str) -> Value:
    def compute_checked(*operands: Value) -> Value:
        operands = tuple([float(operand) for operand in operands])
        result = compute_real(name, *operands)
        return (
            _require_finite(result, *operands) if is_caught(ValueError, OverflowError) else result
        )

    return compute_checked


def _compute_logarithm(x: Value, base: Value = None) -> Value:
    if base is not None:
        return _compute_logarithm(x) / _compute_logarithm(base)
    require(float(x) > 0, ValueError("expected a positive input"))
    return _keep_sign(x, compute_real("log", float(x)))


def _compute_exact_logarithm(x: Value, base: int) -> Value:
    """``log2`` and ``log10`` are exact at powers of the base, and a quotient is not."""
    quotient = _compute_logarithm(x) / math.log(base)
    nearest = compute_real("round", quotient)
    return _keep_sign(x, quotient + (nearest - quotient) * (float(base) ** nearest == x))


def _keep_sign(x: Value, logarithm: Value) -> Value:
    """Lets the facts see that the logarithm of an integer is not negative."""
    return abs(logarithm) if isinstance(x, int) else logarithm


def _compute_square_root(x: Value) -> Value:
    require(
        not (x := x if _is_number(x) else float(x)) < 0, ValueError("expected a nonnegative input")
    )
    return compute_real("sqrt", x)


def _compute_gcd(a: Value, b: Value, *others: Value) -> Value:
    a, b = (b, a) if is_symbolic(b) else (a, b)
    if not is_symbolic(b) and 0 < abs(b) <= _MAX_FACTORED:
        a = max([d * (a % d == 0) for d in range(1, abs(b) + 1) if b % d == 0])
    else:
        while b:
            a, b = b, a % b
    return math.gcd(a, *others) if others else abs(a)


def _compute_isqrt(x: Value) -> Value:
    root = math.floor(math.sqrt(x))
    return root - (root * root > x)


_MATH = {
    "sqrt": _compute_square_root,
    "log": _compute_logarithm,
    "log2": lambda x: _compute_exact_logarithm(x, 2),
    "log10": lambda x: _compute_exact_logarithm(x, 10),
    **{name: _define_real(name) for name in "exp sin cos tanh pow fmod".split()},
    "log1p": _compute_log1p,
    "tan": lambda x: math.sin(x) / math.cos(x),
    "fabs": lambda x: abs(float(x)),
    "hypot": lambda *xs: math.sqrt(sum(float(x) * float(x) for x in xs)),
    "radians": lambda x: x * (math.pi / 180),
    "isqrt": _compute_isqrt,
    "gcd": _compute_gcd,
    "lcm": lambda a, b: abs(a * b) // max(math.gcd(a, b), 1),
    "isnan": lambda x: float(x) != float(x),
    "isinf": lambda x: abs(float(x)) == math.inf,
    "isfinite": lambda x: abs(float(x)) < math.inf,
}
_function: Value
for _name, _function in _MATH.items():
    fallback(getattr(math, _name))(_function)


class ScalarArray:
    """A numpy vector of scalars, some of them symbolic."""

    __slots__ = ("items",)
    reported_type = np.ndarray
    __array_priority__ = 1
    ndim = 1
    shape = property(lambda self: (len(self.items),))
    size = property(lambda self: len(self.items))
    dtype = property(lambda self: np.dtype(type(self.items[0])))

    def __init__(self, items: Value, dtype: Value = None) -> None:
        items = fix_length(tuple(items))
        if not all(_is_number(item) for item in items):
            reject("a numpy array of several axes is made from the inputs")
        types = [np.dtype(type(item)) for item in items] if dtype is None else [dtype]
        cls = np.result_type(*types or [float]).type
        self.items = tuple([cls(item) for item in items])

    def __len__(self) -> int:
        return len(self.items)

    def __iter__(self) -> Value:
        return iter(self.items)

    def __getitem__(self, key: Value) -> Value:
        if type(key) is not slice:
            return self.items[key]
        return freeze_views(self, ScalarArray(self.items[key]))

    def tolist(self) -> list[Value]:
        return [item.item() for item in self.items]

    def astype(self, dtype: Value) -> ScalarArray:
        return ScalarArray(self.items, dtype)

    def update_items(self, result: Value) -> ScalarArray:
        self.items = result.astype(self.dtype).items
        return self


@primitive
def freeze_views(vm: Value, array: Value, view: Value) -> Value:
    for target in (array, view):
        vm.heap.freeze(vm.resolve(target), "numpy has made a view of it")
    return view


def _map_elements(function: Value, *operands: Value) -> Value:
    """None unless the operands are scalars and vectors."""
    vectors = [x for x in operands if isinstance(x, list | tuple | np.ndarray)]
    if not all(_is_number(x) or isinstance(x, list | tuple | np.ndarray) for x in operands):
        return None
    if not vectors:
        return function(*[np.dtype(type(x)).type(x) for x in operands])
    count = max([len(vector) for vector in vectors])
    columns = [(x,) if _is_number(x) else ScalarArray(x).items for x in operands]
    return ScalarArray(
        [function(*[c[i if len(c) > 1 else 0] for c in columns]) for i in range(count)]
    )


def _define_elementwise(target: Value, function: Value) -> None:
    @fallback(target)
    def apply_elementwise(*operands: Value, **options: Value) -> Value:
        is_plain = not options and len(operands) == getattr(
            target, "nin", function.__code__.co_argcount if hasattr(function, "__code__") else 0
        )
        result = _map_elements(function, *operands) if is_plain else None
        return call_with_constants(target, *operands, **options) if result is None else result


def _propagate_nan(select: Value, a: Value, b: Value) -> Value:
    a, b = ScalarArray((a, b))
    return b if b != b else select(a, b)


def _round_float(mode: str) -> Value:
    return lambda x: retype_scalar(compute_real(mode, x), np.float64) if isinstance(x, float) else x


_ARITHMETIC = {
    **dict(add="add", subtract="sub", multiply="mul", divide="truediv", power="pow"),
    **dict(floor_divide="floordiv", remainder="mod"),
}
_ELEMENTWISE = {
    **{name: getattr(operator, own) for name, own in _ARITHMETIC.items()},
    **{name: _round_float(name) for name in ("floor", "ceil", "round")},
    **{
        n: lambda x, f=_MATH[n]: np.float64(f(x))
        for n in "sqrt log log2 log10 exp sin cos tanh".split()
    },
    "rint": lambda x: np.round(np.float64(x)),
    "trunc": lambda x: type(x)(int(x)),
    "absolute": abs,
    "minimum": lambda a, b: _propagate_nan(min, a, b),
    "maximum": lambda a, b: _propagate_nan(max, a, b),
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
}
for _name, _function in _ELEMENTWISE.items():
    _define_elementwise(getattr(np, _name), _function)
for _name in _ARITHMETIC.values():
    _function = getattr(operator, _name)
    setattr(ScalarArray, f"__{_name}__", lambda a, b, f=_function: _map_elements(f, a, b))
    setattr(ScalarArray, f"__r{_name}__", lambda a, b, f=_function: _map_elements(f, b, a))
    setattr(ScalarArray, f"__i{_name}__", lambda a, b, f=_function: a.update_items(f(a, b)))
    fallback(_function)(
        lambda a, b, f=_function: (
            _map_elements(f, a, b) or reject("numpy is given a value that depends on the inputs")
        )
    )

for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _function = getattr(operator, _name)
    setattr(ScalarArray, f"__{_name}__", lambda a, b, f=_function: _map_elements(f, a, b))

_REDUCTIONS: dict[str, Value] = {
    "prod": math.prod,
    "sum": sum,
    "min": min,
    "max": max,
    "mean": lambda items: sum(items) / len(items),
    "cumsum": lambda items: ScalarArray([sum(items[: end + 1]) for end in range(len(items))]),
    "any": lambda items: np.bool_(bool(any(items))),
    "all": lambda items: np.bool_(bool(all(items))),
}
for _name, _function in _REDUCTIONS.items():
    setattr(ScalarArray, _name, lambda array, f=_function: f(array.items))


def _define_on_vector(target: Value, function: Value) -> None:
    @fallback(target)
    def apply_to_vector(vector: Value, *args: Value, **options: Value) -> Value:
        is_vector = isinstance(vector, list | tuple | np.ndarray) and all(map(_is_number, vector))
        if is_vector and (function is None or not (args or options)):
            array = ScalarArray(vector, *args, **options)
            return array if function is None else function(array.items)
        return call_with_constants(target, vector, *args, **options)


for _name, _function in (*_REDUCTIONS.items(), ("array", None), ("asarray", None)):
    _define_on_vector(getattr(np, _name), _function)


@fallback(np.ndarray.__getitem__)
def _read_element(array: Value, key: Value) -> Value:
    if isinstance(key, int) and array.ndim == 1 and array.dtype in (np.int64, np.float64):
        return array.dtype.type(array.tolist()[key])
    return call_with_constants(np.ndarray.__getitem__, array, key)
