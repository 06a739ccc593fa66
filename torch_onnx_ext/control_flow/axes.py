"""Input axes that share a name. Each has its own symbol until the graph relies on equality."""

from ..shapes import expr
from ..shapes.expr import Atom, Dim
from ..shapes.facts import Facts


class EqualAxes:
    def __init__(self) -> None:
        # Each further symbol of a name, with the first one.
        self.primary: dict[Atom, Atom] = {}
        self.relied: list[Atom] = []
        self._pending: set[Atom] = set()

    def create_symbol(self, primary: Atom) -> Atom:
        """A symbol that prints like ``primary``."""
        atom = Atom.of("symbol", *primary.args, len(self.primary))
        self.primary[atom] = primary
        self._pending.add(atom)
        return atom

    def rely_on(self, facts: Facts, test: Dim) -> list[Dim]:
        """The equalities that decide ``test``, which become relied on; none if they do not."""
        symbols = expr.symbols_of([test])
        names = [self.primary.get(symbol, symbol) for symbol in symbols]
        shared = [a for a in symbols & self._pending if names.count(self.primary[a]) > 1]
        shared.sort(key=repr)
        if not shared or facts.assuming(*map(self._equate, shared)).decide(test) is None:
            return []
        self._pending.difference_update(shared)
        self.relied += shared
        return list(map(self._equate, shared))

    def get_relied(self) -> list[Dim]:
        return list(map(self._equate, self.relied))

    def replace_symbols(self, value: Dim) -> Dim:
        """``value`` over the first symbol of each name."""
        facts = Facts()
        facts.equalities.update({atom: expr.lift(first) for atom, first in self.primary.items()})
        return facts.simplify(value)

    def _equate(self, atom: Atom) -> Dim:
        return expr.eq(expr.lift(atom), expr.lift(self.primary[atom]))
