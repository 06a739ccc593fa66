"""``x[index]`` and ``x[index] = value`` as views followed by at most one advanced index."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...interpreter.polyfills.sequences import fix_length, list_segments
from ...interpreter.registry import polyfill, primitive
from .construction import is_vector

aten = torch.ops.aten
_slice, _select, _unsqueeze = aten.slice.Tensor, aten.select.int, aten.unsqueeze.default
# PyTorch reads a list that is shorter than this as a tuple, if it holds more than numbers.
_MAX_TUPLE_LIKE = 32


def _normalize_part(x: Tensor, part: Any) -> Any:
    if part is None or part is Ellipsis or type(part) in (int, slice):
        return part
    if isinstance(part, Tensor):
        if part.dtype == torch.uint8:
            return part.bool()
        return part if part.dim() or part.dtype == torch.bool else operator.index(part)
    if isinstance(part, range | list | tuple | bool | np.ndarray):
        is_range = isinstance(part, range)
        index = torch.as_tensor(part, device=x.device, dtype=torch.int64 if is_range else None)
        return _normalize_part(x, index.long() if index.is_floating_point() else index)
    return operator.index(part)


def _count_axes(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype == torch.bool:
        return part.dim()
    return 0 if part is None or part is Ellipsis else 1


@primitive
def _is_tuple_like(vm: Any, index: Any) -> bool:
    index = vm.open(vm.resolve(index))
    if type(index) is not list:
        return (
            issubclass(type(index), tuple)
            and "reported_type" not in vars(type(index))
            or type(index).__name__ == "SymbolicSize"
        )
    parts = [vm.resolve(part) for part in index]
    return len(parts) < _MAX_TUPLE_LIKE and any(
        part is None or part is ... or vm.is_tensor(part) or type(part) in (slice, list, tuple)
        for part in parts
    )


def _apply_views(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    for _, function, arguments in list_segments(index) if type(index) is list else ():
        if (
            function is not None
            and not is_vector(function, arguments)
            and len(index) < _MAX_TUPLE_LIKE
        ):
            index = list(fix_length(index))  # which PyTorch may read as a tuple
            break
    parts = [_normalize_part(x, part) for part in (index if _is_tuple_like(index) else (index,))]
    skipped = x.dim()
    for part in parts:
        skipped -= _count_axes(part)
    if skipped < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    advanced: list[Tensor | None] = []
    axis = used = 0
    for part in parts:
        if part is Ellipsis:
            advanced += [None] * skipped
            axis += skipped
        elif part is None:
            x, axis = _unsqueeze(x, axis), axis + 1
            advanced.append(None)
        elif type(part) is slice:
            if not (part.start is None and part.stop is None and part.step is None):
                x = _slice(x, axis, part.start, part.stop, 1 if part.step is None else part.step)
            advanced.append(None)
            axis += 1
        elif not isinstance(part, Tensor):
            x = _select(x, axis, part)
        else:
            if not part.dim():
                x, part = _unsqueeze(x, axis), _unsqueeze(part, 0)
            advanced.append(part)
            axis, used = axis + _count_axes(part), len(advanced)
    return x, advanced[:used]


@polyfill(Tensor.__getitem__)
def _load_index(x: Tensor, index: Any) -> Tensor:
    view, advanced = _apply_views(x, index)
    if advanced:
        return aten.index.Tensor(view, advanced)
    return aten.alias.default(view) if _is_same_object(view, x) else view


@primitive
def _is_same_object(vm: Any, a: Any, b: Any) -> bool:
    return vm.resolve(a) is vm.resolve(b)


@primitive
def _is_same_view(vm: Any, a: Any, b: Any) -> bool:
    a, b = map(vm.domain.memory.get_proxy, (a, b))
    first, second = (
        [
            (v.operator, v.index, *v.arguments.values())
            for v in x.views
            if v.operator.short_name != "alias"
        ]
        for x in (a, b)
    )
    return a.storage is b.storage and first == second


@polyfill(Tensor.__setitem__)
def _store_index(x: Tensor, index: Any, value: Any) -> None:
    view, advanced = _apply_views(x, index)
    if not isinstance(value, Tensor):
        value = torch.as_tensor(value, dtype=x.dtype, device=x.device)
    rank = view.dim()
    if advanced:
        indices = [part for part in advanced if part is not None]
        rank += max([1 if i.dtype == torch.bool else i.dim() for i in indices]) - sum(
            map(_count_axes, indices)
        )
    if value.dim() > rank:
        value = value.reshape(value.shape[value.dim() - rank :])
    if advanced:
        aten.index_put_.default(view, advanced, value.to(x.dtype) if not value.dim() else value)
    elif not _is_same_view(view, value):  # x[i] += 1 ends by assigning a view to itself
        view.copy_(value)
