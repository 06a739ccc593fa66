"""The tables of what the interpreter runs in place of an instruction or a function."""

from collections.abc import Callable
from typing import Any

from .values import Value

type Function = Callable[..., Any]

# By name. Each takes the interpreter and the instruction's operands.
OPERATIONS: dict[str, Function] = {}
# By the id of the function that each replaces, like the tables below.
INTRINSICS: dict[int, Function] = {}
FALLBACKS: dict[int, Function] = {}
# Intrinsics that pass keywords on unread. Each takes the interpreter, a tuple and a dict.
FORWARDERS: dict[int, Function] = {}
_REPLACED: list[Value] = []


def operation(function: Function) -> Function:
    OPERATIONS[function.__name__] = function
    return function


def intrinsic(*targets: Value) -> Callable[[Function], Function]:
    """A host function, which takes the interpreter before the call's arguments.

    It may fork only before it has an effect. It cannot catch what interpreted code raises, so an
    interpreted call must be the last thing that it does. Other cases need a polyfill.
    """

    def register(function: Function) -> Function:
        _REPLACED.extend(targets)
        INTRINSICS.update(dict.fromkeys(map(id, targets), function))
        return function

    return register


def primitive(function: Function) -> Function:
    """An intrinsic that polyfills call by its own name, without the interpreter argument."""
    return intrinsic(function)(function)


def polyfill(*targets: Value) -> Callable[[Function], Function]:
    """Python code that is interpreted in place of ``targets``."""

    def register(function: Function) -> Function:
        intrinsic(*targets)(lambda vm, /, *args, **kwargs: vm.call(function, args, kwargs))
        return function

    return register


def fallback(*targets: Value) -> Callable[[Function], Function]:
    """A polyfill for calls with an argument that native code must not see."""

    def register(function: Function) -> Function:
        _REPLACED.extend(targets)
        FALLBACKS.update(dict.fromkeys(map(id, targets), function))
        return function

    return register
