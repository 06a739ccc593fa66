"""What is known about the symbols, and what follows from it."""

import math
from typing import Any

from . import expr
from .expr import Atom, Dim, Expr, eq, ge, lift

Bounds = tuple[Any, Any]  # integers, or infinite floats
INF = math.inf
_SYMBOL_BOUNDS = {"size": (0, INF), "truth": (0, 1)}
_DEPTH = 3


def _times(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0 for x in a for y in b]
    return min(corners), max(corners)


def _meet(a: Bounds, b: Bounds) -> Bounds:
    return max(a[0], b[0]), min(a[1], b[1])


def _floor(x: Any, k: Any) -> Any:
    return x if abs(x) == INF else (-(x < 0) if k == INF else x // k)


def _inward(bounds: Bounds, k: int) -> Bounds:
    """Bounds on the integer ``x``, given bounds on ``k * x``."""
    low, high = bounds if k > 0 else (-bounds[1], -bounds[0])
    return -_floor(-low, abs(k)), _floor(high, abs(k))


class Facts:
    """Sound and incomplete: an answer is always true, and None means "cannot tell"."""

    def __init__(self) -> None:
        self.required: list[Dim] = []
        self._known: dict[Expr, Bounds] = {}
        # The known sums, each filed under one of its terms.
        self._sums: dict[expr.Monomial, tuple[Expr, ...]] = {}
        self.equalities: dict[Atom, Dim] = {}
        self._bounds: dict[tuple[Expr, int], Bounds] = {}
        self._simplified: dict[Expr, Dim] = {}

    def assuming(self, *conditions: Dim) -> Facts:
        child = Facts()
        child._known, child.equalities = self._known.copy(), self.equalities.copy()
        child._sums = self._sums.copy()
        for condition in conditions:
            child.assume(condition)
        return child

    def require(self, condition: Dim) -> None:
        """Note something that must hold for the graph to run at all."""
        if self.decide(condition) is None:
            self.required.append(condition)
            self.assume(condition)

    def assume(self, condition: Dim) -> None:
        for form in dict.fromkeys([self._decide_atoms(condition), self.simplify(condition)]):
            if isinstance(form, int):
                return
            for atom in form.atoms:
                for outcome in (0, 1):
                    if expr.is_truth(atom) and expr.substitute(form, atom, 1 - outcome) == 0:
                        self._restrict(lift(atom), outcome, outcome)
            if len(form.atoms) > 1:
                self._restrict(form, 1, 1)

    def decide(self, condition: Dim) -> bool | None:
        value = self.simplify(condition)
        return bool(value) if isinstance(value, int) else None

    def proves(self, condition: Dim) -> bool:
        return self.decide(condition) is True

    def equal(self, a: Dim, b: Dim) -> bool:
        return a == b or self.proves(eq(a, b))

    def same_shape(self, a: Any, b: Any) -> bool:
        return (
            a is not None
            and b is not None
            and len(a) == len(b)
            and all(map(self.equal, a, b, strict=False))
        )

    def at_least(self, a: Dim, b: Dim) -> bool:
        return self.bounds(a - b)[0] >= 0

    def minimum(self, *values: Dim) -> Dim:
        return self._extreme("min", values)

    def maximum(self, *values: Dim) -> Dim:
        return self._extreme("max", values)

    def where(self, condition: Dim, if_true: Dim, if_false: Dim) -> Dim:
        if (outcome := self.decide(condition)) is not None:
            return if_true if outcome else if_false
        sides = self.assuming(condition), self.assuming(1 - condition)
        for side, other in zip(sides, (if_false, if_true)):
            if side.equal(if_true, if_false):
                return other
        for op, sign in (("max", 1), ("min", -1)):  # `a if a > b else b`, however it was spelled
            lead = sign * (if_true - if_false)
            if sides[0].at_least(lead, 0) and sides[1].at_least(0, lead):
                return self._extreme(op, (if_true, if_false))
        condition = self.simplify(condition)
        rounded_up = self._as_rounding_up(condition, if_true, if_false)
        return expr.where(condition, if_true, if_false) if rounded_up is None else rounded_up

    def _as_rounding_up(self, condition: Any, if_true: Dim, if_false: Dim) -> Dim | None:
        """``x//k + 1 if x % k else x//k`` is ``(x + k - 1)//k``, and so for what is built on it."""
        atom, *others = condition.atoms
        found = (
            None if others or atom.op not in ("eq", "ge") else expr.split_remainder(atom.args[0])
        )
        if found is None:
            return None
        _, x, k, _ = found
        for divisible, exact, inexact in (
            (condition, if_true, if_false),
            (1 - condition, if_false, if_true),
        ):
            quotients = [
                a for a in getattr(x // k, "atoms", ()) if a.op == "floordiv" and a.args[1] == k
            ]
            when_exact, otherwise = self.assuming(divisible), self.assuming(1 - divisible)
            if quotients and when_exact.equal(x % k, 0) and otherwise.at_least(x % k, 1):
                quotient = lift(quotients[0])
                if when_exact.equal(expr.substitute(inexact, quotients[0], quotient - 1), exact):
                    return expr.substitute(inexact, quotients[0], quotient + (x - 1) // k - x // k)
        return None

    def simplify(self, value: Dim) -> Dim:
        if isinstance(value, int):
            return value
        if value not in self._simplified:
            result = expr.replace_atoms(value, self._simplify_atom)
            low, high = self.bounds(result)
            self._simplified[value] = low if low == high else result
        return self._simplified[value]

    def bounds(self, value: Dim, depth: int = _DEPTH) -> Bounds:
        if isinstance(value, int):
            return value, value
        if (value, depth) not in self._bounds:
            # Equalities may lead back here; until the answer is in, nothing is known.
            self._bounds[value, depth] = -INF, INF
            found = self._bounds[value, depth] = self._interval(value)
            if depth and found[0] < found[1]:
                found = _meet(found, self._refine(value, depth - 1))
            self._bounds[value, depth] = found
        return self._bounds[value, depth]

    def _extreme(self, op: str, values: tuple[Dim, ...]) -> Dim:
        kept: list[Dim] = []
        sign = 1 if op == "max" else -1
        for value in values:
            if not any(self.at_least(sign * other, sign * value) for other in kept):
                kept = [k for k in kept if not self.at_least(sign * value, sign * k)] + [value]
        return expr.extreme(op, *kept)

    def _decide_atoms(self, condition: Dim) -> Dim:
        def decided(atom: Atom) -> Dim:
            outcome = self.decide(lift(atom)) if expr.is_truth(atom) else None
            return lift(atom) if outcome is None else int(outcome)

        return expr.replace_atoms(condition, decided)

    def _simplify_atom(self, atom: Atom) -> Dim:
        low, high = self.bounds(lift(atom))
        if low == high:
            return low
        if atom.op not in expr.BUILDERS:
            other = self.equalities.get(atom)
            # t == 4*(t//4) helps proofs, but is no simpler.
            plain = other is None or atom in expr.symbols_of([other])
            return lift(atom) if other is None or plain else self.simplify(other)
        args = tuple(map(self.simplify, atom.args))
        if atom.op in ("min", "max"):
            return self._extreme(atom.op, args)
        if atom.op in ("floordiv", "mod") and args[1] == 0:
            return lift(atom)
        if atom.op == "mod" and self.at_least(args[0], 0) and self.at_least(args[1], args[0] + 1):
            return args[0]
        if atom.op == "floordiv" and isinstance(args[1], int):
            # t == 4*(t//4) makes (t + 3)//4 plain.
            for symbol in sorted(filter(self.equalities.__contains__, atom.symbols), key=repr):
                multiple = expr.substitute(args[0], symbol, self.equalities[symbol]) // args[1]
                if len(repr(multiple)) <= len(repr(lift(atom))):
                    return multiple
        return expr.BUILDERS[atom.op](*args)

    def _interval(self, value: Expr) -> Bounds:
        low = high = value.const
        for monomial, factor in value.terms.items():
            term = factor, factor
            for atom in monomial:
                term = _times(term, self._atom_bounds(atom))
            low, high = low + term[0], high + term[1]
        scale, core = expr.primitive(value)
        if core in self._known:
            a, b = _times((scale, scale), self._known[core])
            return _meet((low, high), (a + value.const, b + value.const))
        return low, high

    def _atom_bounds(self, atom: Atom) -> Bounds:
        return _meet(self._own_bounds(atom), self._known.get(lift(atom), (-INF, INF)))

    def _own_bounds(self, atom: Atom) -> Bounds:
        if atom.op == "symbol":
            return _SYMBOL_BOUNDS.get(atom.args[1], (-INF, INF))
        if atom.op == "trunc":
            return (0 if self._never_negative(atom.args[0]) else -INF), INF
        if atom.op not in expr.BUILDERS:
            return 0, 1
        args = [self.bounds(arg) for arg in atom.args]
        low, high = args[0]
        if atom.op in ("min", "max"):
            pick = min if atom.op == "min" else max
            return pick(a for a, _ in args), pick(b for _, b in args)
        if atom.op == "ge":
            return int(low >= 0), int(high >= 0)
        if atom.op == "eq":
            return int(low == high == 0), int(low <= 0 <= high)
        if args[1][0] < 0:
            return -INF, INF
        # A division by zero has no value to bound.
        divisors = max(args[1][0], 1), max(args[1][1], 1)
        if atom.op == "mod":
            return 0, min(divisors[1] - 1, high if low >= 0 else INF)
        corners = [_floor(x, k) for x in (low, high) for k in divisors]
        return min(corners), max(corners)

    def _never_negative(self, value: Any) -> bool:
        if isinstance(value, float):
            return value >= 0
        if value.op == "float":
            return self.at_least(value.args[0], 0)
        if value.op in ("add", "mul", "div", "pow", "floor", "ceil", "round", "single", "fmin"):
            return all(map(self._never_negative, value.args[: 1 if value.op == "pow" else 2]))
        return value.op in ("sqrt", "abs", "exp")

    def _refine(self, value: Expr, depth: int) -> Bounds:
        """Use what plain intervals lose: that terms share symbols, and known relations."""
        found: Bounds = (-INF, INF)
        for atom in value.atoms:
            if atom in self.equalities:
                replaced = expr.substitute(value, atom, self.equalities[atom])
                found = _meet(found, self.bounds(replaced, depth))
                break
        if len(value.terms) == 1:
            return found
        for atom in sorted(value.atoms, key=lambda a: -len(a.key)):
            if (opened := self._open(value, atom, depth)) is not None:
                found = _meet(found, opened)
                break
        for lead, factor in value.terms.items():
            for core in self._sums.get(lead, ()):
                if core.terms.keys() <= value.terms.keys():
                    scale = factor // core.terms[lead]
                    rest = self.bounds(value - scale * core, 0)
                    part = _times((scale, scale), self._known[core])
                    found = _meet(found, (rest[0] + part[0], rest[1] + part[1]))
        return found

    def _open(self, value: Expr, atom: Atom, depth: int) -> Bounds | None:
        """Bounds from looking inside one atom, if the rest of the expression depends on it."""
        if atom.op == "symbol" or any(m.count(atom) > 1 for m in value.terms):
            return None
        rest = expr.substitute(value, atom, 0)
        factor = expr.substitute(value, atom, 1) - rest
        if not atom.symbols & expr.symbols_of([rest, factor]):
            return None
        if atom.op == "floordiv" and isinstance(atom.args[1], int):
            top, k = atom.args
            main = self.bounds(factor * top + k * rest, depth)
            error = _times(self.bounds(factor, depth), (1 - k, 0))
            return _inward((main[0] + error[0], main[1] + error[1]), k)
        if atom.op in ("min", "max"):
            lows, highs = zip(*(self.bounds(rest + factor * a, depth) for a in atom.args))
            a, b = self.bounds(factor if atom.op == "max" else -factor, depth)
            return (max if a >= 0 else min)(lows), (min if b <= 0 else max)(highs)
        if expr.is_truth(atom):
            lows, highs = zip(self.bounds(rest, depth), self.bounds(rest + factor, depth))
            return min(lows), max(highs)
        return None

    def _restrict(self, value: Dim, low: Any, high: Any) -> None:
        if isinstance(value, int):
            return
        scale, core = expr.primitive(value)
        before = self._known.get(core, (-INF, INF))
        low, high = _meet(before, _inward((low - value.const, high - value.const), scale))
        current = self._interval(core)
        if (low, high) == before or max(low, current[0]) > min(high, current[1]):
            return
        if len(core.terms) > 1 and core not in self._known:
            # Any of its terms would do; the rarest keeps the look-up short.
            lead = min(core.terms, key=lambda monomial: len(self._sums.get(monomial, ())))
            self._sums[lead] = (*self._sums.get(lead, ()), core)
        self._known[core] = low, high
        self._bounds.clear()
        self._simplified.clear()
        low, high = _meet((low, high), current)
        if core.atom is not None:
            self._restrict_atom(core.atom, low, high)
        elif len(core.terms) == 1:
            (monomial,) = core.terms
            lows = [self._atom_bounds(atom)[0] for atom in monomial]
            for atom, own in zip(monomial, lows) if min(lows) >= 0 else ():
                if low >= 1 or lows.count(0) == (own == 0):  # the other factors are at least 1
                    self._restrict(lift(atom), min(low, 1), high)
        elif low == high:
            self._solve(core - low)

    def _solve(self, zero: Dim) -> None:
        assert isinstance(zero, Expr)
        if len(zero.terms) > 1 and all(
            c > 0 and self._interval(lift(a))[0] >= 0 for m, c in zero.terms.items() for a in m
        ):
            for monomial, factor in zero.terms.items():
                self._restrict(expr.polynomial({monomial: factor}), 0, -zero.const)
        for (atom, *others), factor in reversed(zero.terms.items()):
            if others or abs(factor) != 1 or atom.op != "symbol" or atom in self.equalities:
                continue
            solution = lift(atom) - zero * factor
            if self.equalities.keys().isdisjoint(expr.symbols_of([solution])):
                low, high = self._atom_bounds(atom)
                self.equalities[atom] = solution
                self._bounds.clear()
                self._simplified.clear()
                self._restrict(solution, low, high)
                return

    def _restrict_atom(self, atom: Atom, low: Any, high: Any) -> None:
        if atom.op == "floordiv" and isinstance(atom.args[1], int):
            top, k = atom.args
            self._restrict(top, low * k, high * k + k - 1)
        elif atom.op in ("min", "max"):
            sign, near, far = (1, low, high) if atom.op == "min" else (-1, -high, -low)
            reaching = [a for a in atom.args if self.bounds(sign * a)[0] <= far]
            for arg in atom.args:
                self._restrict(sign * arg, near, far if reaching == [arg] else INF)
        elif atom.op == "ge" and low == high:
            self._restrict(atom.args[0], *((0, INF) if low else (-INF, -1)))
        elif atom.op == "eq" and low == 1:
            self._restrict(atom.args[0], 0, 0)
        elif atom.op == "eq" and high == 0:
            self._exclude_zero(atom.args[0])

    def _exclude_zero(self, value: Expr) -> None:
        low, high = self.bounds(value)
        if low == 0:
            self.assume(ge(value, 1))
        elif high == 0:
            self.assume(ge(-1, value))
