"""Bounds on a tensor's elements, which tell a translation when its cheapest form is exact."""

import math
from typing import NamedTuple

import numpy as np

from ..passes.folding import RESHAPES
from ..shapes.graph import DType, Term, is_static
from .context import Context

_REARRANGING = (*RESHAPES, "Gather", "GatherElements", "Slice", "Transpose", "Expand", "Tile")
_MAX_CONSTANT_ELEMENTS = 1 << 20
# Bounds the search, whose cost is exponential in the depth.
_MAX_DEPTH = 12


class ValueRange(NamedTuple):
    """Inclusive bounds on every element that is not NaN."""

    low: float
    high: float

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)


def get_dtype_range(dtype: DType) -> ValueRange:
    if dtype.is_floating_point():
        return ValueRange(-math.inf, math.inf)
    return ValueRange(0, 1) if dtype == DType.BOOL else ValueRange(int(dtype.min), int(dtype.max))


def find_index_limit(term: Term) -> int | None:
    """If the elements are indices that NonZero or ArgMax has found, the size that bounds them."""
    while term.node is not None and term.node.op in _REARRANGING:
        term = term.node.inputs[0]
    node = term.node
    if node is None or node.op not in ("NonZero", "ArgMax", "ArgMin"):
        return None
    shape = node.inputs[0].shape
    sizes = shape if node.op == "NonZero" else [shape[node.attrs.get("axis", 0)]]
    return max(sizes, default=None) if is_static(sizes) else None


def infer_range(g: Context, term: Term, depth: int = _MAX_DEPTH) -> ValueRange:
    limits = get_dtype_range(term.dtype)
    found = _propagate_range(g, term, depth) if depth else None
    if found is None:
        return limits
    if term.dtype.is_floating_point():
        largest = float(term.dtype.max)
        return found if found.magnitude <= largest else limits
    # An integer result beyond the limits has wrapped around.
    return found if limits.low <= found.low and found.high <= limits.high else limits


def _propagate_range(g: Context, term: Term, depth: int) -> ValueRange | None:
    is_float = term.dtype.is_floating_point()
    if (array := term.small_array(_MAX_CONSTANT_ELEMENTS)) is not None:
        array = array.astype(np.float64) if is_float else array
        return ValueRange(array.min().item(), array.max().item()) if array.size else None
    if term.data is not None and term.data.size and not is_float:
        lows, highs = zip(*map(g.facts.bounds, term.data.flat))
        return ValueRange(min(lows), min(max(highs), get_dtype_range(term.dtype).high))
    node = term.node
    if node is None or any(x is None or x.dtype is None for x in node.inputs[:1]):
        return None

    def infer_input_range(index: int) -> ValueRange:
        return infer_range(g, node.inputs[index], depth - 1)

    if node.op in _REARRANGING:
        return infer_input_range(0)
    if node.op == "Cast" and not node.inputs[0].dtype.is_floating_point():
        return None if is_float and term.dtype != DType.DOUBLE else infer_input_range(0)
    if node.op in ("Where", "Concat", "Range"):
        indices = {"Where": (1, 2), "Range": (0, 1)}.get(node.op, range(len(node.inputs)))
        lows, highs = zip(*map(infer_input_range, indices))
        return ValueRange(min(lows), max(highs))
    if node.op in ("Add", "Sub"):
        a, b = infer_input_range(0), infer_input_range(1)
        b = b if node.op == "Add" else ValueRange(-b.high, -b.low)
        return ValueRange(a.low + b.low, a.high + b.high)
    if node.op == "Mul" and not is_float:
        products = [a * b for a in infer_input_range(0) for b in infer_input_range(1)]
        return ValueRange(min(products), max(products))
    if node.op in ("ArgMax", "ArgMin", "NonZero") or (
        node.op == "TopK" and term is node.outputs[1]
    ):
        return ValueRange(0, term.dtype.max)
    return None
