"""Chooses a few sizes that together are likely to expose a specialized or confused axis.

Each goal, such as "this axis is odd" or "this branch is taken", is a mask over the candidates.
A greedy search meets the most goals for the least work. Budgets count runs and elements.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from ..control_flow.result import CaptureResult
from ..shapes.expr import Atom
from ..signature.example import Example
from .candidates import Candidates
from .supervision import Supervisor

_MIN_GENERAL_RUNS = 2
_MAX_GENERAL_RUNS = 4
_MAX_BRANCH_RUNS = 10
_MAX_REJECTIONS = 24
_MAX_LOOP_COUNT = 4
# All generated inputs together may cost this multiple of the example, or _FREE_ELEMENTS.
_WORK_BUDGET = 3.0
_FREE_ELEMENTS = 1 << 25
# Each run reads the weights and makes the calls, however small its input.
_MIN_WORK = 0.5
# A call into torch costs about as much as computing this many elements.
_CALL_ELEMENTS = 512
_MAX_TENSOR_ELEMENTS = 1 << 24
_LONG_RUN_CALLS = 20_000

type Goal = tuple[float, np.ndarray]


class SizeSearch:
    """``compare_at`` compares the file at some sizes, and returns False if PyTorch rejects them."""

    def __init__(
        self,
        example: Example,
        capture: CaptureResult | None,
        example_run: Supervisor,
        weight_count: int,
        compare_at: Callable[[dict[Atom, int]], bool],
    ) -> None:
        self._capture, self._example_run, self._compare_at = capture, example_run, compare_at
        self._table = table = Candidates(example, capture)
        self._accepted, self._rejection_count = [0], 0
        self._is_untried = table.is_changed.any(1)
        self._fits_memory = table.peak_elements <= max(
            _MAX_TENSOR_ELEMENTS, 8 * table.peak_elements[0]
        )
        self._is_nonempty = (table.rows > 0).all(1)
        example_cost = example_run.element_count + _CALL_ELEMENTS * example_run.call_count
        example_cost += weight_count
        self._free_work = _FREE_ELEMENTS / max(example_cost, _CALL_ELEMENTS)
        self._remaining_work = max(_WORK_BUDGET, self._free_work)
        self._branch_goals = list(self._list_branch_goals())
        self._goals = [*self._list_axis_goals(), *self._branch_goals]

    def run(self) -> None:
        self._vary_axes()
        self._cover_branches()
        self._lengthen_loops()

    def _list_axis_goals(self) -> Iterator[Goal]:
        rows, base = self._table.rows, self._table.base
        # An axis of size 1 hides a confusion with any other axis.
        yield 8 * len(base), ((rows != base) & (rows > 1)).all(1)
        for column, size in zip(rows.T, base):
            yield 8, (column != size) & ((column > 1) | (size > 1))
            yield 5, column > size
            if self._free_work > 16:
                yield 3, column >= max(2 * size, 8)
            yield 3, column == 1
            yield 2, (column % 2 == 1) & (column > 1)
            yield 1, (column != size) & (column > 1)
        for first, second in itertools.combinations(rows.T[:12], 2):
            yield 2, (first != second) & (first > 1) & (second > 1)

    def _list_branch_goals(self) -> Iterator[Goal]:
        table = self._table
        conditions = table.select_evaluable(
            self._capture.branch_conditions if self._capture else ()
        )
        goals: dict[bytes, Goal] = {}
        for atom in dict.fromkeys(a for c in conditions for a in c.atoms if a.op == "ge"):
            distance = table.evaluate(atom.args[0])
            for mask in (distance == 0, distance == -1):
                goals[mask.tobytes()] = 1, mask & self._is_nonempty
        for condition in conditions:
            holds = table.evaluate(condition) != 0
            for mask in (holds, ~holds):
                nonempty = mask & self._is_nonempty & table.is_valid
                goals[mask.tobytes()] = 4, nonempty if nonempty.any() else mask
        yield from goals.values()

    def _compute_gains(self, goals: list[Goal]) -> np.ndarray:
        gains = np.zeros(len(self._table.rows), np.float32)
        for weight, mask in goals:
            if not mask[self._accepted].any():
                gains += np.float32(weight) * mask
        return gains

    def _select_row(self, allowed: np.ndarray, gains: np.ndarray) -> int | None:
        """The best gain for the work, where work that is negligible counts as equal."""
        table = self._table
        allowed = allowed & self._is_untried & self._fits_memory & (gains > 0)
        if not allowed.any():
            return None
        scores = gains / (table.work + max(2.0, self._free_work / 8)) * (1 + table.is_realistic)
        return int(np.argmax(np.where(allowed, scores, -1)))

    def _try_row(self, row: int) -> bool:
        table = self._table
        self._is_untried &= (table.rows != table.rows[row]).any(1)
        if is_accepted := self._compare_at(table.get_sizes(row)):
            self._accepted.append(row)
            self._remaining_work -= max(table.work[row], _MIN_WORK)
        else:
            self._rejection_count += 1
        return is_accepted

    def _iterate_families(self) -> Iterator[np.ndarray]:
        """From the freest sizes to those that nearly every model accepts."""
        table = self._table
        rows, base = table.rows, table.base
        valid = table.is_valid & table.is_realistic
        has_equal_twins = (rows == rows[:, table.twins]).all(1)
        is_aligned = (rows % table.strides == 0).all(1)
        is_multiple = (rows % np.maximum(base, 1) == 0).all(1)
        yield valid
        yield valid & is_aligned
        yield valid & has_equal_twins & is_aligned
        yield valid & has_equal_twins & is_aligned & (rows >= base).all(1)
        yield valid & has_equal_twins & is_aligned & (rows <= base).all(1)
        for axis, first in enumerate(table.twins):
            for moved in (table.twins == first, np.arange(len(base)) == axis):
                alone = (table.is_changed == moved).all(1) & (np.ptp(rows[:, moved], axis=1) == 0)
                is_smaller = valid & is_aligned & (rows <= base).all(1)
                for family in (valid & is_aligned, is_smaller, table.is_valid & is_multiple):
                    if self._find_unvaried()[axis]:
                        yield alone & family
        yield (rows == 2 * base).all(1)
        # Preconditions that leave an axis no other size may themselves be the fault.
        for axis in np.flatnonzero(self._find_unvaried()).tolist():
            yield (table.is_changed.sum(1) == 1) & table.is_changed[:, axis] & table.is_realistic

    def _vary_axes(self) -> None:
        for family in self._iterate_families():
            while self._rejection_count < _MAX_REJECTIONS:
                row = self._select_general_row(family & self._is_nonempty)
                if row is None or not self._try_row(row):
                    break
            if len(self._accepted) > _MIN_GENERAL_RUNS and not self._find_unvaried().any():
                return

    def _find_unvaried(self) -> np.ndarray:
        return ~self._table.is_changed[self._accepted].any(0)

    def _select_general_row(self, allowed: np.ndarray) -> int | None:
        table, gains = self._table, self._compute_gains(self._goals)
        run_count, is_unvaried = len(self._accepted) - 1, self._find_unvaried()
        if run_count < _MIN_GENERAL_RUNS:
            return self._select_row(allowed, gains + 1)
        if is_unvaried.any():
            return self._select_row(allowed & table.is_changed[:, is_unvaried].any(1), gains + 1)
        if run_count >= _MAX_GENERAL_RUNS:
            return None
        # A further run must be free, or cheap and worthwhile.
        is_worthwhile = (table.work <= 0.75) & (gains >= 3)
        is_free = table.work <= min(self._free_work, self._remaining_work) / 2
        return self._select_row(allowed & (is_worthwhile | is_free), gains)

    def _cover_branches(self) -> None:
        table = self._table
        allowed = table.is_valid.copy()
        for _ in range(_MAX_BRANCH_RUNS):
            gains = self._compute_gains(self._branch_goals)
            row = self._select_row(allowed & (table.work <= self._remaining_work), gains)
            if row is None:
                return
            if not self._try_row(row):  # sizes next to rejected ones tend to be rejected too
                allowed &= (np.abs(table.rows - table.rows[row]) > table.rows[row] // 4).any(1)

    def _lengthen_loops(self) -> None:
        """State that a loop accumulates may differ only after many iterations."""
        table, run = self._table, self._example_run
        counts = table.select_evaluable(self._capture.trip_counts if self._capture else ())
        for trip_counts in map(table.evaluate, counts[:_MAX_LOOP_COUNT]):
            growth = trip_counts / max(trip_counts[0], 1)
            allowed = table.is_valid & self._is_nonempty
            allowed &= trip_counts > 2 * trip_counts[self._accepted].max()
            allowed &= growth * run.call_count <= _LONG_RUN_CALLS
            # Tensors that grow faster than the trip count make each iteration slower too.
            work = np.maximum(table.work**2 / np.maximum(growth, 1), growth)
            allowed &= work <= max(self._remaining_work, self._free_work)
            if allowed.any():
                longest = allowed & (trip_counts == trip_counts[allowed].max())
                if (row := self._select_row(longest, np.ones(len(allowed)))) is not None:
                    self._try_row(row)
