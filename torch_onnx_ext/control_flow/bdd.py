"""Boolean functions as reduced ordered binary decision diagrams."""

import functools
from collections.abc import Iterable, Sequence

# A node's index. Equal functions have equal indices.
type Predicate = int
# A variable's index, and the value that it has.
type Literal = tuple[int, bool]

FALSE, TRUE = 0, 1
_TERMINAL = 1 << 60


class DecisionDiagram:
    """Variables with lower indices are nearer the root."""

    def __init__(self) -> None:
        # (variable, else-branch, then-branch)
        self.nodes = [(_TERMINAL, FALSE, FALSE), (_TERMINAL, TRUE, TRUE)]
        self._indices: dict[tuple[int, int, int], Predicate] = {}
        self.negate = functools.cache(self._negate)
        self.restrict = functools.cache(self._restrict)
        self.get_literals = functools.cache(self._get_literals)
        self.get_support = functools.cache(self._get_support)
        self._conjoin_ordered = functools.cache(self._conjoin_nodes)

    def make_node(self, variable: int, low: Predicate = FALSE, high: Predicate = TRUE) -> Predicate:
        if low == high:
            return low
        key = variable, low, high
        if key not in self._indices:
            self._indices[key] = len(self.nodes)
            self.nodes.append(key)
        return self._indices[key]

    def conjoin(self, a: Predicate, b: Predicate) -> Predicate:
        if a > b:
            a, b = b, a
        if a <= TRUE or a == b:
            return b if a else FALSE
        return self._conjoin_ordered(a, b)

    def disjoin(self, predicates: Iterable[Predicate]) -> Predicate:
        return self.negate(functools.reduce(self.conjoin, map(self.negate, predicates), TRUE))

    def subtract(self, a: Predicate, b: Predicate) -> Predicate:
        return self.conjoin(a, self.negate(b))

    def select(self, test: Predicate, if_true: Predicate, if_false: Predicate) -> Predicate:
        return self.disjoin([self.conjoin(test, if_true), self.subtract(if_false, test)])

    def implies(self, a: Predicate, b: Predicate) -> bool:
        return a == b or b == TRUE or self.subtract(a, b) == FALSE

    def partition(self, predicates: Sequence[Predicate]) -> list[Predicate]:
        """Disjoint predicates that cover everything, and equal the given ones on their union."""
        care, remaining, parts = self.disjoin(predicates), TRUE, []
        for predicate in predicates[:-1]:
            test = self.restrict(predicate, care)
            parts.append(self.conjoin(remaining, test))
            remaining, care = self.subtract(remaining, test), self.subtract(care, predicate)
        return [*parts, remaining]

    def _split(self, predicate: Predicate, variable: int) -> tuple[Predicate, Predicate]:
        own, low, high = self.nodes[predicate]
        return (low, high) if own == variable else (predicate, predicate)

    def _conjoin_nodes(self, a: Predicate, b: Predicate) -> Predicate:
        variable = min(self.nodes[a][0], self.nodes[b][0])
        (a_low, a_high), (b_low, b_high) = self._split(a, variable), self._split(b, variable)
        return self.make_node(variable, self.conjoin(a_low, b_low), self.conjoin(a_high, b_high))

    def _negate(self, predicate: Predicate) -> Predicate:
        if predicate <= TRUE:
            return TRUE - predicate
        variable, low, high = self.nodes[predicate]
        return self.make_node(variable, self.negate(low), self.negate(high))

    def _restrict(self, predicate: Predicate, care: Predicate) -> Predicate:
        """A simpler function that equals ``predicate`` on ``care``, and has no new variable."""
        if care == FALSE:
            return FALSE
        if predicate <= TRUE or care == TRUE:
            return predicate
        variable, low, high = self.nodes[predicate]
        if self.nodes[care][0] < variable:
            return self.restrict(predicate, self.disjoin(self.nodes[care][1:]))
        care_low, care_high = self._split(care, variable)
        if care_low == FALSE:
            return self.restrict(high, care_high)
        if care_high == FALSE:
            return self.restrict(low, care_low)
        if self.implies(care, predicate):
            return TRUE
        if self.conjoin(care, predicate) == FALSE:
            return FALSE
        return self.make_node(
            variable, self.restrict(low, care_low), self.restrict(high, care_high)
        )

    def _get_literals(self, predicate: Predicate) -> frozenset[Literal]:
        """The literals that ``predicate`` implies."""
        if predicate <= TRUE:
            return frozenset()
        variable, low, high = self.nodes[predicate]
        if FALSE in (low, high):
            return self.get_literals(low or high) | {(variable, low == FALSE)}
        return self.get_literals(low) & self.get_literals(high)

    def _get_support(self, predicate: Predicate) -> frozenset[int]:
        if predicate <= TRUE:
            return frozenset()
        variable, low, high = self.nodes[predicate]
        return self.get_support(low) | self.get_support(high) | {variable}
