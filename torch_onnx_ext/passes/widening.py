"""The shapes assumed for loop-carried values, while a nest of loops seeks its fixed point."""

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from ..shapes.graph import Term
from ..shapes.rules.sequences import EMPTY


class Widening:
    """What each inner loop has widened so far.

    Only the outermost loop is rebuilt until nothing changes. Iterating at every level would take
    time exponential in the depth.
    """

    def __init__(self) -> None:
        self.changed = False
        self._patterns: dict[ir.Node, list[Term]] = {}

    def record(self, loop: ir.Node, patterns: list[Term]) -> None:
        self._patterns[loop], self.changed = patterns, True

    def apply(self, loop: ir.Node, patterns: Sequence[Term]) -> None:
        """Sets to None each dimension of ``patterns`` that an earlier pass found to vary."""
        for pattern, earlier in zip(patterns, self._patterns.get(loop, ())):
            pattern.shape = _mask_dimensions(pattern.shape, earlier.shape)
            if pattern.element == EMPTY and earlier.element not in (None, EMPTY):
                # The symbols of an earlier pass no longer have a source.
                pattern.element = tuple(d if isinstance(d, int) else None for d in earlier.element)
            elif earlier.element != EMPTY:
                pattern.element = _mask_dimensions(pattern.element, earlier.element)


def _mask_dimensions(dims: Any, mask: Any) -> Any:
    if dims is None or mask is None or len(dims) != len(mask):
        return None
    return tuple(None if kept is None else dim for dim, kept in zip(dims, mask))
