"""``x / sqrt(mean(x**2) + epsilon) * weight`` as one RMSNormalization."""

from itertools import permutations
from typing import TYPE_CHECKING

from ...shapes.graph import DType, Term
from ...shapes.infer import Site
from .elementwise import unexpanded
from .table import rewrite

if TYPE_CHECKING:
    from ..builder import Builder


@rewrite("Mul", "Div")
def fuse_rms_norm(builder: Builder, site: Site, out: Term) -> Term | None:
    # The operator computes in float32, so any other type would round differently.
    if builder.opset < 23 or out.dtype != DType.FLOAT or not out.shape:
        return None
    if not isinstance(width := out.shape[-1], int) or width < 2:
        return None
    for x, other in permutations(site.inputs) if site.op == "Mul" else [site.inputs]:
        root = _inverted(other) if site.op == "Mul" else other
        if root and x.shape == out.shape and (epsilon := _epsilon(root, x)) is not None:
            ones = builder.op("Expand", builder.constant(1, out.dtype), builder.sizes([width]))
            return builder.op("RMSNormalization", x, ones, axis=-1, epsilon=epsilon)
    return None


@rewrite("Mul")
def absorb_weight(builder: Builder, site: Site, out: Term) -> Term | None:
    for normalized, weight in permutations(site.inputs):
        node = normalized.made_by("RMSNormalization")
        if node and weight.tensor is not None and weight.shape == node.inputs[1].shape:
            if out.dtype == DType.FLOAT and unexpanded(builder, node.inputs[1]).is_filled_with(1):
                return builder.op("RMSNormalization", node.inputs[0], weight, **node.attrs)
    return None


def _is_scalar(term: Term, value: float) -> bool:
    return term.is_filled_with(value) and term.numel == 1


def _inverted(term: Term) -> Term | None:
    node = term.made_by("Reciprocal", "Div")
    if node and (node.op == "Reciprocal" or _is_scalar(node.inputs[0], 1)):
        return node.inputs[-1]
    return None


def _epsilon(root: Term, x: Term) -> float | None:
    """The constant, if ``root`` is ``sqrt(mean(x**2) + constant)`` over the last axis."""
    if not (node := root.made_by("Sqrt")) or not (total := node.inputs[0].made_by("Add")):
        return None
    for mean, constant in permutations(total.inputs):
        array = constant.small_array(1)
        if array is not None and array.size and _is_mean_square(mean, x):
            return float(array.item())
    return None


def _is_mean_square(term: Term, x: Term) -> bool:
    mean = term.made_by("ReduceMean")
    if mean is None or len(mean.inputs) != 2 or not mean.attrs.get("keepdims", 1):
        return False
    square = mean.inputs[0].made_by("Pow", "Mul")
    if square is None or square.inputs[0] is not x or mean.inputs[0].shape != x.shape:
        return False
    squared = square.inputs[1] is x if square.op == "Mul" else _is_scalar(square.inputs[1], 2)
    return squared and any(_is_scalar(mean.inputs[1], axis) for axis in (-1, x.rank - 1))
