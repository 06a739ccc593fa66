"""``torch.Size``, which cannot hold a symbolic scalar."""

import math
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from ..composites.table import is_constant
from ..interpreter.registry import intrinsic, polyfill, primitive
from ..interpreter.runtime.scalars import get_number, is_scalar
from ..interpreter.runtime.sequences import get_sequence_item
from ..interpreter.values import Value
from ..shapes import expr

if TYPE_CHECKING:
    from ..interpreter.machine import Interpreter


def make_size(items: Sequence[Value]) -> Value:
    return torch.Size(items) if all(type(item) is int for item in items) else SymbolicSize(items)


@primitive
def _wrap_size(vm: Interpreter, items: Value) -> Value:
    return make_size(vm.resolve(items))


@polyfill(torch.Size)
def _construct_size(items: Value = ()) -> Value:
    return _wrap_size(tuple([operator.index(item) for item in items]))


@polyfill(torch.Size.__add__)
def _append_sizes(size: Value, other: Value) -> Value:
    return _construct_size((*size, *other)) if isinstance(other, tuple) else NotImplemented


@polyfill(torch.Size.__radd__)  # type: ignore[attr-defined]
def _prepend_sizes(size: Value, other: Value) -> Value:
    return _construct_size((*other, *size)) if isinstance(other, tuple) else NotImplemented


@polyfill(torch.Size.__mul__, torch.Size.__rmul__)
def _repeat_sizes(size: Value, count: Value) -> Value:
    return _construct_size(tuple(size) * count)


def _define_comparison(name: str) -> None:
    """torch.Size has its own slots, which would pass symbolic scalars to native code."""

    @polyfill(getattr(torch.Size, name))
    def compare_sizes(size: Value, other: Value) -> Value:
        is_tuple = isinstance(other, tuple)
        return getattr(tuple, name)(tuple(size), tuple(other)) if is_tuple else NotImplemented


for _name in {"__eq__", "__ne__", "__lt__", "__le__", "__gt__", "__ge__"} & vars(torch.Size).keys():
    _define_comparison(_name)


def _slice_sizes(size: Value, key: slice) -> Value:
    return _wrap_size(tuple(size)[key])


class SymbolicSize(tuple[Value, ...]):
    __slots__ = ()
    reported_type = torch.Size
    __add__, __radd__, __mul__, __rmul__ = (
        _append_sizes,
        _prepend_sizes,
        _repeat_sizes,
        _repeat_sizes,
    )

    def __getitem__(self, key: Value) -> Value:
        return tuple.__getitem__(self, key)

    def numel(self) -> Value:
        return math.prod(self)


@intrinsic(torch.Size.__getitem__, SymbolicSize.__getitem__)
def _get_size_item(vm: Interpreter, size: Value, key: Value) -> Value:
    if type(key := vm.resolve(key)) is slice:
        return vm.call(_slice_sizes, (size, key))
    return get_sequence_item(vm, size, key)


@intrinsic(is_constant)
def _is_constant(vm: Interpreter, *values: Value) -> bool:
    values = tuple(map(vm.resolve, values))
    return all(is_scalar(v) and not expr.is_symbolic(get_number(vm, v)) for v in values)
