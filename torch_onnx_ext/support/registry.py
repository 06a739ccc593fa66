"""Entries in PyTorch's registry of symbolics that coexist with the user's entries."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch  # not torch.onnx, whose import imports this module

from . import torch_adapter

OLDEST_OPSET = 9
type StockSymbolic = Callable[..., Any]
_serial_numbers = itertools.count()


class OpsetKey(int):
    """An opset version that equals only itself and sorts above earlier keys of the same value.

    The registry holds one function per name and key, and dispatches to the highest key that does
    not exceed the target opset. With plain ints, our entries and the user's would replace each
    other, and ``unregister_custom_op_symbolic`` would remove ours.
    """

    def __init__(self, opset: int) -> None:
        self._serial_number = next(_serial_numbers)

    def __hash__(self) -> int:
        return id(self)

    def __eq__(self, other: object) -> bool:
        return self is other

    def __lt__(self, other: int) -> bool:
        return _get_sort_key(self) < _get_sort_key(other)

    def __gt__(self, other: int) -> bool:
        return _get_sort_key(self) > _get_sort_key(other)


def _get_sort_key(key: int) -> tuple[int, int]:
    return int(key), key._serial_number if isinstance(key, OpsetKey) else -1


def register_at_every_opset(name: str, function: StockSymbolic) -> None:
    """A single entry would lose to any stock symbolic that is registered at a higher opset."""
    for opset in range(OLDEST_OPSET, torch_adapter.newest_stock_opset() + 1):
        torch.onnx.register_custom_op_symbolic(name, function, OpsetKey(opset))


@contextlib.contextmanager
def force_dispatch(name: str, function: StockSymbolic, opset: int) -> Iterator[None]:
    """Makes PyTorch dispatch ``name`` to ``function`` at ``opset``, whatever else is registered."""
    key = OpsetKey(opset)
    torch.onnx.register_custom_op_symbolic(name, function, key)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, key)


def get_user_symbolics(name: str) -> dict[int, StockSymbolic]:
    entries = torch_adapter.custom_symbolics(name)
    return {key: function for key, function in entries.items() if type(key) is int}


def find_user_symbolic(name: str, opset: int) -> StockSymbolic | None:
    """The user's newest symbolic for ``opset``, even if a stock symbolic is newer."""
    return torch_adapter.dispatch_symbolic(get_user_symbolics(name), opset)


def resolve_without_plugin(name: str, opset: int) -> StockSymbolic:
    """The symbolic that PyTorch selects without our entries. Raises its error if there is none."""
    functions = torch_adapter.stock_symbolics(name) | get_user_symbolics(name)
    if (function := torch_adapter.dispatch_symbolic(functions, opset)) is None:
        raise torch.onnx.errors.UnsupportedOperatorError(name, opset, min(functions, default=None))
    return function
