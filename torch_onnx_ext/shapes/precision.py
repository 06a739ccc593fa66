"""Whether a dtype holds a tracked value exactly. Expressions neither wrap around nor round.

Sizes are unbounded in the algebra, so this assumes one limit: an axis, and a product of distinct
dynamic axes, is at most ``MAX_SIZE``.
"""

import math
from collections import Counter

from . import real
from .expr import Atom, Dim, ge, lift
from .facts import Facts
from .graph import DType

MAX_SIZE = (1 << 31) - 1
_MAX_EXACT_INTEGER = {
    DType.FLOAT: 1 << 24,
    DType.DOUBLE: 1 << 53,
    DType.INT32: (1 << 31) - 1,
    DType.INT64: (1 << 63) - 1,
    DType.BOOL: 1,
}


def is_exact(value: real.Number, dtype: DType, facts: Facts) -> bool:
    """For a floating-point value, whether the numerator of its fraction is exact."""
    if (fraction := real.to_fraction(value)) is None:
        return False
    numerator, limit = fraction[0], _MAX_EXACT_INTEGER[dtype]
    if isinstance(numerator, int):
        return abs(numerator) <= limit
    coefficient, degrees = _bound_magnitude(numerator, facts)
    if coefficient * MAX_SIZE ** max(degrees.values(), default=0) <= limit:
        return True
    # Intervals see that terms cancel, as in n - 1, and use the known relations.
    bounded = facts.assuming(*(ge(MAX_SIZE, lift(size)) for size in sorted(degrees, key=repr)))
    return max(map(abs, bounded.bounds(numerator))) <= limit


def _bound_magnitude(value: Dim, facts: Facts) -> tuple[float, Counter[Atom]]:
    """A coefficient, and for each unbounded size the highest power in which it occurs."""
    if isinstance(value, int):
        return abs(value), Counter()
    total: float = abs(value.const)
    degrees: Counter[Atom] = Counter()
    for monomial, factor in value.terms.items():
        bounds = [_bound_atom(atom, facts) for atom in monomial]
        total += abs(factor) * math.prod(max(coefficient, 1) for coefficient, _ in bounds)
        degrees |= sum((powers for _, powers in bounds), Counter())
    return total, degrees


def _bound_atom(atom: Atom, facts: Facts) -> tuple[float, Counter[Atom]]:
    magnitude = max(map(abs, facts.bounds(lift(atom))))
    if atom.op == "symbol" and atom.args[1] == "size" and magnitude > MAX_SIZE:
        return 1, Counter([atom])
    if magnitude < math.inf or atom.op not in ("floordiv", "mod", "min", "max"):
        return magnitude, Counter()
    operands = {"floordiv": atom.args[:1], "mod": atom.args[1:]}.get(atom.op, atom.args)
    bounds = [_bound_magnitude(operand, facts) for operand in operands]
    degrees: Counter[Atom] = Counter()
    for _, powers in bounds:
        degrees |= powers
    return max(coefficient for coefficient, _ in bounds), degrees
