"""Symbolic strides, which decide whether ``reshape`` and ``contiguous`` give a view or a copy."""

from collections.abc import Callable, Sequence
from typing import Any

from ..shapes import expr
from ..shapes.expr import Dim
from ..shapes.facts import Facts
from .tensors import UNKNOWN_LAYOUT, ProxyTensor, TensorValue, View

type Strides = tuple[Dim, ...]

RESHAPES = frozenset("view view_as reshape reshape_as flatten ravel unflatten _unsafe_view".split())
_SAME_ORDER = frozenset("alias detach squeeze unsqueeze".split())
# These give contiguous results from contiguous arguments. Those of the second set always do.
_FOLLOW_INPUTS = frozenset(
    """to clone cat stack copy fill zero zeros_like ones_like empty_like full_like rand_like
    randn_like _convolution batch_norm group_norm instance_norm max_pool2d avg_pool2d pad where
    adaptive_avg_pool2d masked_fill dropout gelu silu hardtanh leaky_relu rsub""".split()
)
_ALWAYS_CONTIGUOUS = frozenset(
    """contiguous zeros ones full empty arange linspace eye rand randn randint scalar_tensor
    new_zeros new_ones new_full new_empty linear mm bmm addmm baddbmm embedding layer_norm softmax
    log_softmax sum mean cumsum gather index_select repeat tile""".split()
)


def has_contiguous_result(
    operator: Any, arguments: dict[str, Any], inputs_are_contiguous: bool
) -> bool:
    if "channels_last" in str(arguments.get("memory_format")):
        return False
    name = operator.short_name
    follows = operator.is_pointwise or name in _FOLLOW_INPUTS or name == "matmul"
    is_requested = "contiguous" in str(arguments.get("memory_format"))
    return is_requested or name in _ALWAYS_CONTIGUOUS or (follows and inputs_are_contiguous)


def is_known_contiguous(proxy: ProxyTensor, stored: TensorValue) -> bool:
    """At every size. A vector that is not a view is, whatever made it."""
    return proxy.views[-1].is_contiguous if proxy.views else UNKNOWN_LAYOUT not in stored.tags


def keeps_contiguity(name: str, arguments: dict[str, Any], rank: int) -> bool:
    if name in ("select", "slice", "narrow", "unbind", "split_with_sizes"):
        return arguments["dim"] in (0, -rank) and arguments.get("step", 1) == 1
    return name in RESHAPES or name in _SAME_ORDER


def get_dense_strides(shape: Sequence[Dim], facts: Facts) -> Strides:
    sizes = [facts.maximum(size, 1) for size in shape]
    return tuple(expr.product(sizes[axis + 1 :]) for axis in range(len(shape)))


def compute_strides(
    proxy: ProxyTensor, stored: TensorValue, facts: Facts, symbols: Strides = ()
) -> tuple[Strides, Dim | None] | None:
    """The strides and the offset into the storage. None for what is not known.

    For a storage of unknown layout, ``symbols`` may stand for its strides and then its offset.
    """
    if UNKNOWN_LAYOUT in stored.tags and not symbols:
        return None
    shape = stored.shape
    strides = symbols[:-1] if symbols else get_dense_strides(shape, facts)
    offset: Dim | None = symbols[-1] if symbols else 0
    for view in proxy.views:
        shift = _compute_shift(view, shape, strides, facts)
        offset = None if offset is None or shift is None else offset + shift
        found = view.strides or _apply_view(view, shape, strides)
        if found is None and not view.is_contiguous:
            return None
        shape = view.value.shape
        strides = get_dense_strides(shape, facts) if found is None else found
    return strides, offset


def _compute_shift(view: View, shape: Sequence[Dim], strides: Strides, facts: Facts) -> Dim | None:
    name, arguments = view.operator.short_name, view.arguments
    if name not in ("select", "slice", "narrow", "unbind", "split_with_sizes"):
        return None if name in ("diagonal", "as_strided", "imag") else 0
    size = shape[arguments["dim"]]
    start = arguments.get("index", arguments.get("start"))
    start = 0 if start is None else start
    if name == "split_with_sizes":
        start = expr.total(arguments["split_sizes"][: view.index])
    start = facts.where(expr.lt(start, 0), start + size, start) if name != "unbind" else view.index
    return facts.minimum(facts.maximum(start, 0), size) * strides[arguments["dim"]]


def _apply_view(view: View, shape: Sequence[Dim], old: Strides) -> Strides | None:
    name, arguments, strides = view.operator.short_name, view.arguments, list(old)
    if name in ("alias", "detach", "narrow", "split_with_sizes"):
        return old
    if name == "slice":
        strides[arguments["dim"]] *= arguments["step"]
    elif name in ("select", "unbind"):
        del strides[arguments["dim"]]
    elif name == "squeeze":
        strides = [
            s for axis, s in enumerate(old) if axis not in [d % len(old) for d in arguments["dim"]]
        ]
    elif name == "unsqueeze":
        axis = arguments["dim"] % (len(old) + 1)
        strides.insert(axis, old[axis] * shape[axis] if axis < len(old) else 1)
    elif name == "permute":
        strides = [old[axis] for axis in arguments["dims"]]
    elif name in ("transpose", "mT") and old:
        first, second = arguments.get("dim0", -2), arguments.get("dim1", -1)
        strides[first], strides[second] = old[second], old[first]
    elif name in ("t", "numpy_T"):
        strides.reverse()
    elif name == "as_strided":
        strides = arguments["stride"]
    elif name in RESHAPES and not view.is_contiguous:
        return _split_axis(shape, old, view.value.shape)
    else:
        return None
    return tuple(strides)


def _split_axis(shape: Sequence[Dim], strides: Strides, new: Sequence[Dim]) -> Strides | None:
    """The strides of ``new``, if it differs from ``shape`` only in dividing one axis."""
    added = len(new) - len(shape)
    for axis in range(len(shape) if added >= 0 else 0):
        end = axis + added + 1
        if (*new[:axis], *new[end:]) == (*shape[:axis], *shape[axis + 1 :]):
            inner = [strides[axis] * expr.product(new[i + 1 : end]) for i in range(axis, end)]
            return *strides[:axis], *inner, *strides[axis + 1 :]
    return None


def test_contiguity(shape: Sequence[Dim], strides: Strides, facts: Facts) -> list[Dim]:
    """Tests that all hold if a tensor with elements is contiguous."""
    expected = get_dense_strides(shape, facts)
    tests = (expr.either(expr.eq(n, 1), expr.eq(a, b)) for n, a, b in zip(shape, strides, expected))
    return list(map(facts.simplify, tests))


def find_view_strides(
    shape: Sequence[Dim], strides: Strides, new_shape: Sequence[Dim], decide: Callable[[Dim], bool]
) -> Strides | None:
    """The strides of ``new_shape`` on the same memory, or None if that takes a copy.

    Axes that are contiguous with each other form runs, and no new axis may span two.
    """
    runs: list[list[Dim]] = []
    for size, stride in reversed(list(zip(shape, strides))):
        if decide(expr.ge(1, size)):
            continue
        if runs and decide(expr.eq(stride, runs[-1][0] * runs[-1][1])):
            runs[-1][0] *= size
        else:
            runs.append([size, stride])
    found: list[Dim] = []
    covered: Dim = 1
    for size in reversed(new_shape):
        found.insert(0, covered * runs[0][1] if runs else 1)
        covered *= size
        if runs and decide(expr.eq(covered, runs[0][0])):
            runs, covered = runs[1:], 1
    return None if runs else tuple(found)
