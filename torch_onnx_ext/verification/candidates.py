"""A table of candidate sizes: a row for each candidate, and a column for each dynamic axis."""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np
import torch

from ..control_flow.result import CaptureResult
from ..shapes import expr, real
from ..shapes.expr import Atom, Dim, Expr
from ..shapes.facts import Facts
from ..signature.example import Example

_DRAW_COUNT = 160
_DENSE_SWEEP_END = 72
_MAX_STRIDE = 32
_MAX_CONSTANT_COUNT = 32
# Above this size an axis is a length of which users never pass 1, unless it counts items or tokens.
_SHORT_AXIS_SIZE = 64


class Candidates:
    """Row 0 is the example. ``work`` estimates a run's cost as a multiple of the example's."""

    def __init__(self, example: Example, capture: CaptureResult | None) -> None:
        self.example, self.atoms = example, list(example.axes)
        axes = example.axes.values()
        self.base = np.array([axis.size for axis in axes], np.int64)
        self.strides = np.where(self.base >= 16, np.gcd(self.base, _MAX_STRIDE), 1)
        # For each axis, the first one with the same size in the example.
        self.twins = np.array([list(self.base).index(size) for size in self.base])
        self._low, self._high = np.array(list(map(self._find_realistic_range, self.atoms))).T
        preconditions = self.select_evaluable(capture.preconditions if capture else ())
        targets = (*capture.branch_conditions, *capture.trip_counts) if capture else ()
        rows = np.concatenate([self._draw_rows(), *self._sweep_axes(targets, preconditions)])
        rows = np.concatenate([self.base[None], rows, self._solve_equalities(rows, preconditions)])
        limits = np.array([(axis.low, axis.high) for axis in axes]).T
        self.rows = rows[((rows >= limits[0]) & (rows <= limits[1])).all(1)]
        self._columns = dict(zip(self.atoms, np.ascontiguousarray(self.rows.T)))
        self.is_changed = self.rows != self.base
        self.is_realistic = (
            ~self.is_changed | ((self.rows >= self._low) & (self.rows <= self._high))
        ).all(1)
        self.is_valid = np.ones(len(self.rows), bool)
        for condition in preconditions:
            self.is_valid &= self.evaluate(condition) != 0
        self.work, self.peak_elements = self._estimate_cost(capture)

    def select_evaluable(self, dims: Iterable[Dim]) -> list[Expr]:
        """Those that depend on the axes, and on nothing else."""
        axes = self.example.axes.keys()
        return [d for d in dict.fromkeys(dims) if isinstance(d, Expr) and d.symbols <= axes]

    def evaluate(self, dim: Dim) -> np.ndarray:
        return np.broadcast_to(real.evaluate(dim, self._columns), len(self.rows))

    def get_sizes(self, row: int) -> dict[Atom, int]:
        return dict(zip(self.atoms, self.rows[row].tolist()))

    def _find_realistic_range(self, atom: Atom) -> tuple[int, int]:
        size, is_count = self.example.axes[atom].size, False
        for item in self.example.inputs:
            is_dynamic = [not isinstance(dim, int) for dim in item.dims]
            holds_tokens = item.value.dtype in (torch.int32, torch.int64, torch.bool)
            for index, dim in enumerate(item.dims):
                if atom in expr.symbols_of([dim]):
                    is_spatial = index > 0 and sum(is_dynamic[1:]) > 1 and not holds_tokens
                    if is_spatial and size > 8:
                        return size // 2, 2 * size
                    is_count |= holds_tokens or (index == 0 and len(is_dynamic) > 1)
        return 1 if is_count or size <= _SHORT_AXIS_SIZE else size // 2, 2 * size + 8

    def _draw_rows(self) -> np.ndarray:
        generator, base = np.random.default_rng(0), self.base
        shape = (_DRAW_COUNT, len(base))
        uniform = generator.integers(self._low, self._high + 1, shape)
        nearby = np.maximum(base + generator.integers(-3, 4, shape) * self.strides, 1)
        aligned = np.maximum(uniform // self.strides, 1) * self.strides
        lowest = np.broadcast_to(self._low, shape)
        sources = [uniform, nearby, aligned, lowest, np.maximum(base + 1, 2), base]
        mixed = [np.choose(generator.integers(0, len(sources), shape), sources) for _ in range(3)]
        unit = np.maximum(base, 1)
        scaled = np.array([unit * 2, unit * 3, (unit + 1) // 2, unit * 3 // 2])
        rows = np.concatenate([uniform, nearby, aligned, *mixed, scaled])
        # One axis or one set of twins at a time, for models that restrict the others.
        few = np.concatenate([uniform[:12], nearby[:12], aligned[:12], lowest[:1], scaled])
        alone = [
            np.where(moved, few[:, moved.argmax(), None], base) for moved in self._list_groups()
        ]
        return np.concatenate([rows, rows[:, self.twins], *alone])

    def _list_groups(self) -> list[np.ndarray]:
        """Masks of the axes that move together: each axis, and each set of twins."""
        twins = [self.twins == first for first in np.unique(self.twins)]
        return [*np.eye(len(self.base), dtype=bool), *(mask for mask in twins if mask.sum() > 1)]

    def _sweep_axes(self, targets: Sequence[Dim], preconditions: list[Expr]) -> list[np.ndarray]:
        """Sizes around the constants in the conditions, with the other axes unchanged or lowest."""
        evaluable = self.select_evaluable(targets)
        tested = expr.symbols_of(evaluable)
        constants = sorted(_find_constants([*evaluable, *preconditions]))[-_MAX_CONSTANT_COUNT:]
        lowest, blocks = np.minimum(self._low, np.maximum(self.base, 1)), []
        for moved, start in itertools.product(self._list_groups(), (self.base, lowest)):
            if tested.isdisjoint(itertools.compress(self.atoms, moved)):
                continue
            others = int(start[~moved].prod()), *start[~moved].tolist()
            marks = {mark for c in constants for n in others for mark in (c, c // max(n, 1), c - n)}
            marks |= {*map(math.isqrt, constants), *(2**power + 1 for power in range(7, 14))}
            marks |= {a * b for a, b in itertools.combinations(constants[-8:], 2)}
            sizes = [*range(_DENSE_SWEEP_END), *(m + d for m in marks for d in (-1, 0, 1, 2))]
            blocks.append(np.where(moved, np.unique(np.clip(sizes, 0, 1 << 24))[:, None], start))
        return blocks

    def _solve_equalities(self, rows: np.ndarray, preconditions: list[Expr]) -> np.ndarray:
        """The same rows with each axis that the others determine set to its value."""
        equations = [c for c in preconditions if c.atom is not None and c.atom.op == "eq"]
        equalities = Facts().assuming(*equations).equalities
        columns = dict(zip(self.atoms, rows.T))
        solved = [(atom, dim) for atom, dim in equalities.items() if atom in columns]
        for atom, dim in reversed(solved):
            columns[atom] = np.broadcast_to(real.evaluate(dim, columns), len(rows))
        return np.stack(list(columns.values()), 1) if solved else rows[:0]

    def _estimate_cost(self, capture: CaptureResult | None) -> tuple[np.ndarray, np.ndarray]:
        shapes = [tuple(item.dims) for item in self.example.inputs]
        calls = capture.operator_calls if capture else ()
        shapes += [getattr(term, "shape", None) or () for call in calls for term in call.results]
        counts = self.select_evaluable(map(expr.product, dict.fromkeys(shapes)))
        # The example's largest tensors decide the cost, and the highest powers its growth.
        example_sizes = self.get_sizes(0)
        largest = sorted(counts, key=lambda count: -real.evaluate(count, example_sizes))[:6]
        steepest = sorted(counts, key=lambda count: -max(map(len, count.terms)))[:3]
        columns = {atom: column.astype(float) for atom, column in self._columns.items()}
        elements = np.abs(
            [np.ones(len(self.rows)), *(real.evaluate(c, columns) for c in largest + steepest)]
        )
        return elements.sum(0) / elements[:, 0].sum(), elements.max(0)


def _find_constants(values: Iterable[object]) -> set[int]:
    constants: set[int] = set()
    pending, visited = list(values), set()
    while pending:
        value = pending.pop()
        if isinstance(value, int | float):
            if abs(value) < 1 << 24:
                constants.add(int(abs(value)))
        elif isinstance(value, Expr | Atom) and value not in visited:
            visited.add(value)
            pending += (value.const, *value.atoms) if isinstance(value, Expr) else value.args
    return constants
