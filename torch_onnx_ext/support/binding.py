"""Calling a translation with an operator's arguments by name, so one serves all its overloads."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any


@functools.cache
def _plan(function: Callable[..., Any], names: tuple[str, ...], skip: int) -> dict[str, str]:
    plan = {}
    parameters = list(inspect.signature(function).parameters.values())[skip:]
    for position, parameter in enumerate(parameters):
        spellings = ("self", "input") if parameter.name == "x" else (parameter.name,)
        if found := [name for name in spellings if name in names]:
            plan[parameter.name] = found[0]
        elif parameter.default is parameter.empty and position < len(names):
            plan[parameter.name] = names[position]
    return plan


def call_by_name(function: Callable[..., Any], args: Mapping[str, Any], *leading: Any) -> Any:
    """``x`` is the schema's ``self``. A required parameter with another name goes by position."""
    plan = _plan(function, tuple(args), len(leading))
    return function(*leading, **{name: args[source] for name, source in plan.items()})


def per_axis(setting: Any, count: int) -> list[Any]:
    """PyTorch lets one value, bare or in a list, stand for every axis."""
    values = list(setting) if isinstance(setting, list | tuple) else [setting]
    return values * count if len(values) == 1 else values
