"""Path conditions over scalar expressions, and the facts that hold under each."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..shapes import expr, real, text
from ..shapes.expr import Atom, Dim
from ..shapes.facts import Facts
from .bdd import FALSE, TRUE, DecisionDiagram, Literal, Predicate

# How many recent path conditions are searched for one whose facts can be extended.
_RECENT_COUNT = 12
_MAX_TEXT_TERMS = 6


class _ReportingFacts(Facts):
    """Hands each operator precondition to ``on_require``."""

    on_require: Callable[[Dim], None]

    def require(self, condition: Dim) -> None:
        self.on_require(condition)


@dataclass(slots=True)
class _KnownFacts:
    facts: _ReportingFacts
    literals: frozenset[Literal] = frozenset()
    # Log entries before `cursor` are assumed in `facts`, except those in `skipped`.
    cursor: int = 0
    skipped: list[tuple[Predicate, Dim]] = field(default_factory=list)


class PathConditions(DecisionDiagram):
    """Each variable stands for a truth atom. ``log`` lists what holds under which predicate."""

    def __init__(self, on_require: Callable[[Dim], None]) -> None:
        super().__init__()
        self.atoms: list[Atom] = []
        self.log: list[tuple[Predicate, Dim]] = []
        self._variables: dict[Atom, int] = {}
        self._known: dict[Predicate, _KnownFacts] = {}
        self._on_require = on_require
        self.from_expression = functools.cache(self._from_expression)

    def _from_expression(self, value: Dim) -> Predicate:
        """The predicate ``value != 0``."""
        if isinstance(value, int):
            return TRUE if value else FALSE
        if not all(map(expr.is_truth, value.atoms)):
            return self.negate(self.from_expression(expr.eq(value, 0)))
        atom = value.atoms[0]
        if atom not in self._variables:
            self._variables[atom] = len(self.atoms)
            self.atoms.append(atom)
        branches = (self.from_expression(expr.substitute(value, atom, case)) for case in (1, 0))
        return self.select(self.make_node(self._variables[atom]), *branches)

    def to_expression(self, predicate: Predicate) -> Dim:
        """A polynomial, whose size can be exponential in the number of variables."""
        if predicate <= TRUE:
            return predicate
        variable, low, high = self.nodes[predicate]
        test = expr.lift(self.atoms[variable])
        return expr.where(test, self.to_expression(high), self.to_expression(low))

    def express_literal(self, literal: Literal) -> Dim:
        test = expr.lift(self.atoms[literal[0]])
        return test if literal[1] else 1 - test

    def get_symbols(self, predicate: Predicate) -> frozenset[Atom]:
        return expr.symbols_of(self.atoms[variable] for variable in self.get_support(predicate))

    def evaluate(self, predicate: Predicate, values: Mapping[Atom, int]) -> bool | None:
        """None if the result depends on a symbol that ``values`` lacks."""
        for variable in sorted(self.get_support(predicate)):
            atom = self.atoms[variable]
            if atom.symbols <= values.keys():
                test = self.make_node(variable)
                holds = real.evaluate(expr.lift(atom), values)
                predicate = self.restrict(predicate, test if holds else self.negate(test))
        return bool(predicate) if predicate <= TRUE else None

    def format_predicate(self, predicate: Predicate, axes: Mapping[Atom, object]) -> str | None:
        """Python source, if ``predicate`` is short and depends on ``axes`` alone."""
        is_short = len(self.get_support(predicate)) <= _MAX_TEXT_TERMS
        if is_short and self.get_symbols(predicate) <= axes.keys():
            return text.condition(self.to_expression(predicate))
        return None

    def get_facts(self, condition: Predicate) -> Facts:
        known = self._known.pop(condition, None) or self._derive_facts(condition)
        self._known[condition] = known
        if known.cursor < len(self.log):
            pending, known.cursor = self.log[known.cursor :], len(self.log)
            self._assume_entries(known, condition, pending)
        return known.facts

    def truncate_log(self, length: int) -> None:
        """Also forgets the cached facts, to which the builder adds without logging."""
        del self.log[length:]
        self._known.clear()

    def _derive_facts(self, condition: Predicate) -> _KnownFacts:
        recent = [*list(self._known)[-_RECENT_COUNT:], *[TRUE] * (TRUE in self._known)]
        weaker = [self._known[other] for other in recent if self.implies(condition, other)]
        base = max(weaker, key=lambda known: (len(known.literals), known.cursor), default=None)
        known = _KnownFacts(_ReportingFacts(), self.get_literals(condition))
        known.facts.on_require = self._on_require
        if base is not None:
            vars(known.facts).update(vars(base.facts.assuming()))
            known.cursor = base.cursor
            self._assume_entries(known, condition, base.skipped)
        else:  # the declared ranges go first, since they help to read the literals
            known.cursor = len(self.log)
            self._assume_entries(known, condition, self.log)
        for literal in sorted(known.literals - (base.literals if base else frozenset())):
            known.facts.assume(self.express_literal(literal))
        return known

    def _assume_entries(
        self, known: _KnownFacts, condition: Predicate, entries: list[tuple[Predicate, Dim]]
    ) -> None:
        for entry in entries:
            if self.implies(condition, entry[0]):
                known.facts.assume(entry[1])
            elif self.conjoin(condition, entry[0]):
                known.skipped.append(entry)
