"""Python's arithmetic on symbolic scalars."""

import operator
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ...control_flow import phis
from ...control_flow.bdd import Predicate
from ...shapes import expr, real
from ...shapes.expr import Dim
from ...shapes.graph import DType
from ...shapes.real import Number, apply, compare
from ...shapes.schemas import schema_of
from ..frames import Owner
from ..registry import primitive
from ..values import Raised, SymbolicBool, SymbolicScalar, Uncapturable, Value, get_type, make_bool

if TYPE_CHECKING:
    from ..machine import Interpreter
    from ..paths import PathContext

SCALAR_TYPES = frozenset(
    (int, float, bool, SymbolicScalar, SymbolicBool, np.int64, np.int32, np.float64, np.bool_)
)
COMPARISONS = frozenset("eq ne lt le gt ge".split())
_INT64_LIMIT = 1 << 63
_LARGE_FACTOR = 1 << 24
_MAX_UNCHECKED_DEGREE = 2
_MAX_EXPANDED_POWER = 8
_MAX_KEY_LENGTH = 2000


def is_scalar(value: Value) -> bool:
    return type(value) in SCALAR_TYPES


def is_symbolic_scalar(value: Value) -> bool:
    return type(value) is SymbolicScalar or type(value) is SymbolicBool


def get_predicate(flag: Value) -> Predicate:
    return flag.predicate if type(flag) is SymbolicBool else int(flag)


def get_number(vm: PathContext, value: Value) -> Value:
    """An int, a float or an expression, as simple as the current path allows."""
    if type(value) is SymbolicScalar:
        return vm.graph.simplify(value.value)
    if type(value) is SymbolicBool:
        return vm.graph.simplify(vm.graph.express_predicate(value.predicate))
    return float(value) if isinstance(value, float) else int(value)


def make_scalar(number: Number, python_type: Value) -> Value:
    return SymbolicScalar(number, python_type) if expr.is_symbolic(number) else python_type(number)


def make_integer(vm: PathContext, number: Dim) -> Value:
    return make_scalar(vm.graph.simplify(number), int)


def _compare(name: str, a: Number, b: Number) -> Dim:
    if name in ("gt", "ge"):
        name, a, b = name.replace("g", "l"), b, a
    for side, (constant, other) in enumerate(((a, b), (b, a))):
        if not real.is_real(other) and not expr.is_symbolic(constant):
            if not abs(constant) < _INT64_LIMIT:  # type: ignore[arg-type,operator]
                return int(getattr(operator, name)(*((constant, 0), (0, constant))[side]))
    if name in ("eq", "ne"):
        return compare("same", a, b) if name == "eq" else 1 - compare("same", a, b)
    if name == "lt":
        return compare("less", a, b)
    if real.is_real(a) or real.is_real(b):  # NaN is neither less, equal nor greater
        return expr.either(compare("less", a, b), compare("same", a, b))
    return 1 - compare("less", b, a)


def _remainder(a: Number, b: Number) -> Number:
    rest = apply("fmod", a, b)
    return real.pick(compare("less", apply("mul", rest, b), 0.0), apply("add", rest, b), rest)


_FLOAT_OPERATIONS: dict[str, Callable[..., Number]] = {
    "truediv": lambda a, b: apply("div", a, b),
    "floordiv": lambda a, b: apply("round", apply("div", apply("sub", a, _remainder(a, b)), b)),
    "mod": _remainder,
}


def _compute_bitwise_and(vm: Interpreter, a: Dim, b: Dim) -> Dim:
    graph = vm.graph
    for value, mask in ((a, b), (b, a)):
        if isinstance(mask, int) and mask >= 0 and mask & (mask + 1) == 0:
            return value % (mask + 1)
        if isinstance(mask, int) and mask < 0 and ~mask & -mask == 0:
            return value - value % -mask
    if all(low >= 0 and high <= 1 for low, high in map(graph.facts.bounds, (a, b))):
        return a * b
    if schema_of("BitwiseAnd", graph.opset) is None:
        raise Uncapturable("a bitwise operation on sizes needs opset 18")
    return graph.item(graph.op("BitwiseAnd", graph.sizes(a), graph.sizes(b)))  # type: ignore[return-value]


def _check_overflow(vm: Interpreter, estimate: Number) -> None:
    """Python's integers are unbounded, and the graph's have 64 bits."""
    if vm.is_in_helper:  # a composite's integers are bounded by sizes
        return
    fits = vm.express_truth(compare("less", apply("abs", estimate), float(_INT64_LIMIT)))
    overflows = vm.conditions.negate(get_predicate(fits))
    vm.end_path("a Python integer does not fit in 64 bits", overflows, is_announced=False)


def _is_carried(vm: Interpreter, number: Dim) -> bool:
    return any(map(vm.graph.is_carried, expr.symbols_of([number])))


def _add(vm: Interpreter, a: Dim, b: Dim) -> Dim:
    """Only a sum of loop-carried values can grow exponentially."""
    if vm.frame.owner != Owner.PLUGIN and _is_carried(vm, a) and _is_carried(vm, b):
        _check_overflow(vm, apply("add", a, b))
    return a + b


def _multiply(vm: Interpreter, a: Dim, b: Dim) -> Dim:
    """A product of sizes counts elements, and a small multiple of an index stays near one."""
    product = a * b
    factors = [max(map(abs, vm.graph.facts.bounds(factor))) for factor in (a, b)]
    terms = getattr(product, "terms", {})
    values = [s for s in expr.symbols_of([product]) if s.args[1] == "integer"]
    is_large = (
        min(factors) >= _LARGE_FACTOR
        and values
        or any(
            abs(scale) >= _LARGE_FACTOR
            or max(map(monomial.count, monomial)) > _MAX_UNCHECKED_DEGREE
            for monomial, scale in terms.items()
        )
    )
    is_growing = _is_carried(vm, product) and min(factors) > 1
    if (is_growing or is_large) and factors[0] * factors[1] >= _INT64_LIMIT:
        _check_overflow(vm, apply("mul", a, b))
    return product


def _raise_to_power(vm: Interpreter, base: Dim, exponent: Dim) -> Dim:
    if isinstance(exponent, int) and exponent <= _MAX_EXPANDED_POWER:
        result: Dim = 1
        for _ in range(exponent):
            result = _multiply(vm, result, base)
        return result
    power = apply("pow", base, exponent)
    # A double holds every power of two, and other integers up to 2**53.
    if base != 2 or not vm.graph.facts.at_least(62, exponent):
        _check_overflow(vm, power if base == 2 else apply("mul", power, 1024.0))
    return real.rounded("round", power)


_INTEGER_OPERATIONS: dict[str, Callable[..., Dim]] = {
    "mul": _multiply,
    "pow": _raise_to_power,
    "and": _compute_bitwise_and,
    "or": lambda vm, a, b: a + b - _compute_bitwise_and(vm, a, b),
    "xor": lambda vm, a, b: a + b - 2 * _compute_bitwise_and(vm, a, b),
    "lshift": lambda vm, a, b: _multiply(vm, a, _raise_to_power(vm, 2, b)),
    "rshift": lambda vm, a, b: a // _raise_to_power(vm, 2, vm.graph.facts.minimum(b, 62)),
    "add": _add,
}


def _combine_bools(vm: Interpreter, name: str, a: Value, b: Value) -> Value:
    conditions, p, q = vm.conditions, get_predicate(a), get_predicate(b)
    if_true = {"and": q, "or": 1, "eq": q}.get(name, conditions.negate(q))
    if_false = {"and": 0, "eq": conditions.negate(q)}.get(name, q)
    return make_bool(conditions.select(p, if_true, if_false))


def _map_cases(vm: Interpreter, name: str, operands: Sequence[Number], cls: Value) -> Value:
    """Computes with each of a few constants, so that the result has few cases too."""
    graph, conditions = vm.graph, vm.conditions
    left, right = map(graph.get_cases, operands)
    if min(len(left), len(right)) > 1 or any(expr.is_symbolic(v) for _, v in left + right):
        return None
    function = getattr(operator, f"__{name}__")
    try:
        cases = [(conditions.conjoin(p, q), function(x, y)) for p, x in left for q, y in right]
    except ArithmeticError:
        return None
    if name in COMPARISONS:
        return make_bool(conditions.disjoin(test for test, holds in cases if holds))
    if any(type(value) is not cls or not abs(value) < _INT64_LIMIT for _, value in cases):
        return None
    cases = [(conditions.conjoin(test, graph.condition), value) for test, value in cases]
    return make_scalar(phis.select_number(graph, cases), cls)


def compute_binary(vm: Interpreter, name: str, a: Value, b: Value) -> Value:
    """``name`` is as in the operator module. At least one operand is symbolic."""
    types, function = (get_type(a), get_type(b)), getattr(operator, f"__{name}__")
    if types == (bool, bool) and name in ("and", "or", "xor", "eq", "ne"):
        return _combine_bools(vm, name, a, b)
    try:
        cls = type(function(types[0](1), types[1](1)))
    except TypeError as error:
        raise Raised(error) from None
    x, y = get_number(vm, a), get_number(vm, b)
    if not expr.is_symbolic(x) and not expr.is_symbolic(y):
        return vm.call(function, (types[0](x), types[1](y)))
    if cls is np.bool_ and name in COMPARISONS:  # whose arithmetic is not that of a bool
        return cls(vm.decide(_compare(name, x, y)))
    if (result := _map_cases(vm, name, (x, y), cls)) is not None:
        return result
    if name in COMPARISONS:
        return vm.express_truth(_compare(name, x, y))
    if issubclass(cls, np.integer) and name in ("floordiv", "mod") and vm.decide(expr.eq(y, 0)):
        return cls(0)
    if cls not in (int, float, np.int32, np.int64, np.float64):
        raise Uncapturable(f"arithmetic on sizes gives a {cls.__name__}")
    if name in ("truediv", "floordiv", "mod") and cls in (int, float):
        vm.require(_compare("ne", y, 0), ZeroDivisionError("division by zero"))
    if name in ("lshift", "rshift"):
        vm.require(expr.ge(y, 0), ValueError("negative shift count"))
    if name == "pow" and cls is int and not vm.decide(expr.ge(y, 0)):
        cls = float
    if issubclass(cls, float):
        if name == "pow" and cls is float and vm.is_caught((ZeroDivisionError,)):
            is_defined = expr.either(_compare("ne", x, 0), _compare("ge", y, 0))
            vm.require(is_defined, ZeroDivisionError("zero to a negative power"))
        if name == "pow" and cls is float and not (isinstance(y, float) and y.is_integer()):
            if real.is_real(y) and vm.decide(_compare("lt", x, 0)):
                raise Uncapturable("a power of a negative number may be complex")
        number = _FLOAT_OPERATIONS[name](x, y) if name in _FLOAT_OPERATIONS else apply(name, x, y)
        return make_scalar(_shorten(vm, number), cls)
    if any(isinstance(n, int) and not -_INT64_LIMIT <= n < _INT64_LIMIT for n in (x, y)):
        raise Uncapturable("a Python integer does not fit in 64 bits")
    number = _INTEGER_OPERATIONS[name](vm, x, y) if name in _INTEGER_OPERATIONS else function(x, y)
    return make_scalar(_shorten(vm, vm.graph.simplify(number)), cls)


def _shorten(vm: Interpreter, number: Number) -> Number:
    """Expressions can double in length with each step, so a long one gets its own symbol."""
    if not expr.is_symbolic(number) or len(number.key) <= _MAX_KEY_LENGTH:  # type: ignore[union-attr]
        return number
    graph = vm.graph
    term = graph.create_term(DType.DOUBLE if real.is_real(number) else DType.INT64, ())
    return graph.item(graph.add_node("Identity", [graph.add_number(number)], term))


@primitive
def compute_real(vm: Interpreter, name: str, *operands: Value) -> Value:
    """A function of ``shapes.real`` on floats."""
    return make_scalar(apply(name, *(get_number(vm, vm.resolve(x)) for x in operands)), float)


@primitive
def round_to_integer(vm: Interpreter, mode: str, value: Value) -> Value:
    number = get_number(vm, vm.resolve(value))
    if real.is_real(number) and vm.is_caught((ValueError, OverflowError)):
        vm.require(compare("same", number, number), ValueError("cannot convert float NaN"))
        is_finite = compare("less", apply("abs", number), float("inf"))
        vm.require(is_finite, OverflowError("cannot convert float infinity"))
    return make_integer(vm, real.rounded(mode, number))


@primitive
def retype_scalar(vm: Interpreter, value: Value, cls: type) -> Value:
    """Between Python's scalar types and numpy's. An integer may become a float."""
    number = get_number(vm, vm.resolve(value))
    return make_scalar(real.to_real(number) if issubclass(cls, float) else number, cls)


@primitive
def select_extreme(vm: Interpreter, name: str, a: Value, b: Value) -> Value:
    """``min`` or ``max`` without a branch. None unless they are scalars of one type."""
    a, b = vm.resolve(a), vm.resolve(b)
    cls = get_type(a)
    if not (is_scalar(a) and is_scalar(b)) or cls is not get_type(b) or cls is bool:
        return None
    x, y = get_number(vm, a), get_number(vm, b)
    if real.is_real(x):
        wins = compare("less", *((y, x) if name == "min" else (x, y)))
        return make_scalar(real.pick(wins, y, x), cls)
    if any(isinstance(n, int) and abs(n) >= _INT64_LIMIT for n in (x, y)):
        return None
    facts = vm.graph.facts
    return make_scalar(facts.minimum(x, y) if name == "min" else facts.maximum(x, y), cls)


@primitive
def require(vm: Interpreter, condition: Value, exception: BaseException) -> None:
    """``if not condition: raise exception``, with no branch unless the model catches it."""
    vm.require(get_number(vm, vm.resolve(condition)), exception)


@primitive
def is_caught(vm: Interpreter, *classes: type) -> bool:
    return vm.is_caught(classes)
