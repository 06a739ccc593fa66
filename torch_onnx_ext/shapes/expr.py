"""Integer expressions over axis sizes, in a normal form.

An expression is a polynomial over atoms: symbols, floor divisions, minima and so on. Truth values
are the integers 0 and 1. Equal forms are one object, so ``==`` means "has the same form" and a
constant is always a plain ``int``.
"""

import math
import operator
import weakref
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, reduce
from typing import Any, NoReturn, Self

_cached = lru_cache(maxsize=8192)
TRUTH_OPS = frozenset({"ge", "eq", "less", "same"})


class NeedsConstant(Exception):
    """A plain number was needed where there is only an expression."""

    def __init__(self, value: Expr | Atom) -> None:
        self.value = value


class _Symbolic:
    __slots__ = ("__weakref__", "key", "symbols")
    key: str
    symbols: frozenset[Atom]

    def __repr__(self) -> str:
        return self.key

    def _refuse(self: Any, *_: object) -> NoReturn:
        raise NeedsConstant(self)

    __bool__ = __index__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


_interned: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()


def _key(value: object) -> str:
    return value.key if isinstance(value, _Symbolic) else repr(value)


class Atom(_Symbolic):
    """An operation that the polynomial form does not look into."""

    __slots__ = ("args", "op")
    op: str
    args: tuple[Any, ...]

    @classmethod
    def of(cls, op: str, *args: Any) -> Self:
        key = f"{op}({','.join(map(_key, args))})"
        if (found := _interned.get(key)) is None:
            new = cls()
            new.op, new.args, new.key = op, args, key
            new.symbols = frozenset([new]) if op == "symbol" else symbols_of(args)
            found = _interned.setdefault(key, new)
        return found


type Monomial = tuple[Atom, ...]


class Expr(_Symbolic):
    __slots__ = ("atom", "atoms", "const", "terms")
    terms: dict[Monomial, int]
    const: int
    atoms: tuple[Atom, ...]
    atom: Atom | None  # the atom that this expression is, if it is nothing more

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other)

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return _multiply(self, -1)

    def __sub__(self, other: Dim) -> Dim:
        return _add(self, -other)

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floordiv(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _floordiv(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return _mod(self, other)

    def __rmod__(self, other: Dim) -> Dim:
        return _mod(other, self)


type Dim = int | Expr


def symbols_of(values: Iterable[object]) -> frozenset[Atom]:
    return frozenset().union(*(v.symbols for v in values if isinstance(v, _Symbolic)))


def is_symbolic(value: object) -> bool:
    return isinstance(value, _Symbolic)


def polynomial(terms: Mapping[Monomial, int]) -> Dim:
    """The empty monomial holds the constant."""
    const = int(terms.get((), 0))
    named = sorted(("*".join([a.key for a in m]), m, c) for m, c in terms.items() if c and m)
    if not named:
        return const
    key = f"[{'+'.join([f'{c}*{name}' for name, _, c in named])}+{const}]"
    if (found := _interned.get(key)) is None:
        new = Expr()
        new.terms, new.const, new.key = {m: c for _, m, c in named}, const, key
        new.atoms = tuple(dict.fromkeys(atom for monomial in new.terms for atom in monomial))
        new.atom = new.atoms[0] if not const and new.terms == {new.atoms[:1]: 1} else None
        new.symbols = symbols_of(new.atoms)
        found = _interned.setdefault(key, new)
    return found


def terms_of(value: Dim) -> dict[Monomial, int]:
    terms, const = ({}, value) if isinstance(value, int) else (value.terms, value.const)
    return {**terms, (): const} if const else dict(terms)


@_cached
def lift(atom: Atom) -> Expr:
    result = polynomial({(atom,): 1})
    assert isinstance(result, Expr)
    return result


def symbol(name: str, kind: str = "size") -> Expr:
    """Kinds: "size" is never negative, "truth" is 0 or 1, "integer" is anything."""
    return lift(Atom.of("symbol", name, kind))


def is_truth(atom: Atom) -> bool:
    return atom.op in TRUTH_OPS or (atom.op == "symbol" and atom.args[1] == "truth")


@_cached
def _add(a: Expr, b: Dim) -> Dim:
    terms = terms_of(a)
    for monomial, factor in terms_of(b).items():
        terms[monomial] = terms.get(monomial, 0) + factor
    return polynomial(terms)


def _join(a: Monomial, b: Monomial) -> Monomial:
    return tuple(sorted([*a, *(x for x in b if not (x in a and is_truth(x)))], key=_key))


@_cached
def _multiply(a: Expr, b: Dim) -> Dim:
    terms: dict[Monomial, int] = {}
    for left, x in terms_of(a).items():
        for right, y in terms_of(b).items():
            monomial = _join(left, right)
            terms[monomial] = terms.get(monomial, 0) + x * y
    return polynomial(terms)


def without(monomial: Monomial, part: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in part:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@_cached
def primitive(value: Expr) -> tuple[int, Expr]:
    """``(scale, core)`` with ``value == scale * core + value.const``; one core for all scales."""
    factors = list(value.terms.values())
    scale = math.gcd(*factors) * (1 if factors[0] > 0 else -1)
    core = polynomial({m: c // scale for m, c in value.terms.items()})
    assert isinstance(core, Expr)
    return scale, core


def _leading(value: Dim) -> tuple[Monomial, int]:
    return max(terms_of(value).items(), key=lambda t: (len(t[0]), [a.key for a in t[0][::-1]]))


@_cached
def exact_quotient(value: Dim, divisor: Dim) -> Dim | None:
    """Long division, if it leaves nothing over."""
    quotient: Dim = 0
    lead, lead_factor = _leading(divisor)
    for _ in range(64):
        if value == 0:
            return quotient
        monomial, factor = _leading(value)
        rest = without(monomial, lead)
        if rest is None or factor % lead_factor:
            return None
        step = polynomial({rest: factor // lead_factor})
        quotient, value = quotient + step, value - step * divisor
    return None


def _common_factor(a: Dim, b: Dim) -> Dim:
    terms = [*terms_of(a).items(), *terms_of(b).items()]
    shared: Monomial = ()
    for atom in terms[0][0]:
        if all(without(m, (*shared, atom)) is not None for m, _ in terms):
            shared = (*shared, atom)
    return polynomial({shared: math.gcd(*(c for _, c in terms))})


@_cached
def _floordiv(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        assert isinstance(a, Expr)
        return _divide_by_constant(a, b) if b >= 0 else -a // -b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if (factor := _common_factor(a, b)) != 1:
        top, bottom = exact_quotient(a, factor), exact_quotient(b, factor)
        if top is not None and bottom is not None:
            return top // bottom
    return lift(Atom.of("floordiv", a, b))


def _divide_by_constant(a: Expr, k: int) -> Dim:
    whole = polynomial({m: c // k for m, c in a.terms.items() if c % k == 0}) + a.const // k
    rest = a - whole * k
    if isinstance(rest, int):
        return whole
    scale, core = primitive(rest)
    if scale < 0:
        return whole - (k - 1 - rest) // k
    if (shared := math.gcd(scale, k)) > 1:
        return whole + (core * (scale // shared) + rest.const // shared) // (k // shared)
    for (atom, *others), factor in rest.terms.items():
        if factor == 1 and not others and atom.op == "floordiv" and isinstance(atom.args[1], int):
            inner, divisor = atom.args
            return whole + (inner + (rest - lift(atom)) * divisor) // (divisor * k)
    return whole + lift(Atom.of("floordiv", rest, k))


def _mod(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        return a - b * (a // b)
    return 0 if exact_quotient(a, b) is not None else lift(Atom.of("mod", a, b))


def extreme(op: str, *values: Dim) -> Dim:
    """``min`` or ``max``, using no knowledge of ranges."""
    pick = min if op == "min" else max
    best: dict[Dim, int] = {}
    for value in values:
        inner = value.atom if isinstance(value, Expr) else None
        for item in inner.args if inner is not None and inner.op == op else (value,):
            const = item if isinstance(item, int) else item.const
            best[item - const] = pick(best.get(item - const, const), const)
    args = sorted((core + const for core, const in best.items()), key=_key, reverse=True)
    return args[0] if len(args) == 1 else lift(Atom.of(op, *args))


def _by_cases(value: Expr, test: Callable[[Dim, Dim], Dim]) -> Dim | None:
    """A test on one truth value is that value, its negation or a constant."""
    atom, *others = value.atoms
    if others or not is_truth(atom):
        return None
    return where(lift(atom), *(test(substitute(value, atom, case), 0) for case in (1, 0)))


@_cached
def ge(a: Dim, b: Dim) -> Dim:
    difference = a - b
    if isinstance(difference, int):
        return int(difference >= 0)
    if (plain := _by_cases(difference, ge)) is not None:
        return plain
    scale, core = primitive(difference)
    if scale < 0:
        return 1 - ge(b, a + 1)
    return lift(Atom.of("ge", core + difference.const // scale))


def lt(a: Dim, b: Dim) -> Dim:
    return 1 - ge(a, b)


@_cached
def eq(a: Dim, b: Dim) -> Dim:
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    if (plain := _by_cases(difference, eq)) is not None:
        return plain
    scale, core = primitive(difference)
    if difference.const % scale:
        return 0
    return lift(Atom.of("eq", core + difference.const // scale))


def either(*conditions: Dim) -> Dim:
    return 1 - product(1 - c for c in conditions)


def where(condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
    return if_false + condition * (if_true - if_false)


def product(values: Iterable[Dim]) -> Dim:
    return reduce(operator.mul, values, 1)


def total(values: Iterable[Dim]) -> Dim:
    return reduce(operator.add, values, 0)


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b if isinstance(b, int) and b > 0 else -(-a // b)


def replace_atoms(value: Dim, replacement: Callable[[Atom], Dim]) -> Dim:
    """Rebuild the polynomial with each outermost atom replaced."""
    if isinstance(value, int):
        return value
    new = {atom: replacement(atom) for atom in value.atoms}
    if all(isinstance(v, Expr) and v.atom is atom for atom, v in new.items()):
        return value
    return value.const + total(c * product(new[a] for a in m) for m, c in value.terms.items())


@_cached
def substitute(value: Dim, atom: Atom, by: Dim) -> Dim:
    return replace_atoms(value, lambda other: by if other is atom else lift(other))


def split_remainder(value: Expr) -> tuple[int, Dim, int, Dim] | None:
    """Find ``factor * (x % k) + rest``, which the normal form spells with a floor division."""
    for (atom, *others), factor in value.terms.items():
        if others or atom.op != "floordiv" or not isinstance(atom.args[1], int):
            continue
        x, k = atom.args
        rest = value + factor // k * (x % k)
        if factor % k == 0 and len(getattr(rest, "terms", ())) < len(value.terms) - 1:
            return -factor // k, x, k, rest
    return None


BUILDERS: dict[str, Callable[..., Dim]] = {
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "min": lambda *args: extreme("min", *args),
    "max": lambda *args: extreme("max", *args),
    "ge": lambda *args: ge(*args, 0),
    "eq": lambda *args: eq(*args, 0),
}
