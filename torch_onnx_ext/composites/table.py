import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..support.binding import call_by_name

Function = TypeVar("Function", bound=Callable[..., Any])
# max and min for sizes, with no branch.
larger: Callable[[Any, Any], Any] = torch.sym_max
smaller: Callable[[Any, Any], Any] = torch.sym_min
COMPOSITES: dict[str, Callable[..., Any]] = {}


def is_constant(*values: Any) -> bool:
    """Whether all are numbers. In a capture, an intrinsic gives False for a symbolic scalar."""
    return all(isinstance(value, int | float) for value in values)


def composite(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        COMPOSITES.update({f"aten::{name}": function for name in names.split()})
        return function

    return register


def composites(**functions: Callable[..., Any]) -> None:
    for name, function in functions.items():
        composite(name)(function)


def find(name: str) -> Callable[..., Any] | None:
    """A function of the operator's arguments by name."""
    return functools.partial(call_by_name, COMPOSITES[name]) if name in COMPOSITES else None
