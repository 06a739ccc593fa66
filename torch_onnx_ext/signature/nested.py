"""Nested inputs and outputs: pytree's containers, and any other object that holds tensors."""

import copy
import types
from collections import UserDict, UserList
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..errors import ExportError
from ..interpreter.values import get_type
from ..support import torch_adapter

MAX_DEPTH = 32
Path = tuple[Any, ...]
Rebuild = Callable[[Iterator[Any]], Any]
_NOT_DATA = (type, types.ModuleType, types.FunctionType, torch.nn.Module)


def flatten(
    value: Any,
    is_leaf: Callable[[Any], bool],
    numbers: Callable[[Path], bool] = lambda _: False,
    prepare: Callable[[Any], Any] = lambda value: value,
) -> tuple[list[tuple[Path, Any]], Rebuild]:
    """The leaves with their paths, and a function that builds a fresh copy around new leaves.

    ``numbers`` says at which paths a number is a leaf, also inside an object. ``prepare`` replaces
    each value before it is looked at.
    """
    found: list[tuple[Path, Any]] = []
    return found, _walk(value, (), (), is_leaf, (numbers, prepare), found)


def _has_type(value: Any, classes: Any) -> bool:
    """A proxy has the type that it stands for."""
    return issubclass(get_type(value), classes)


def _walk(
    value: Any, path: Path, above: Path, is_leaf: Any, hooks: Any, found: list[Any]
) -> Rebuild:
    numbers, prepare = hooks
    is_number = _has_type(value := prepare(value), int | float)
    if is_leaf(value) or (is_number and numbers(path)):
        found.append((path, value))
        return next
    if len(above) > MAX_DEPTH:
        where = ".".join(map(str, path[:4]))
        raise ExportError(f"{where}... is nested more than {MAX_DEPTH} levels deep")
    if id(value) in above or value is None or is_number or isinstance(value, _NOT_DATA):
        return lambda _: value
    children, assemble = _open(tuple(value) if _has_type(value, torch.Size) else value)
    before = len(found)
    # Inside an object, numbers are settings and not data.
    plain = assemble is None
    inner = (lambda v: _has_type(v, torch.Tensor)) if plain else is_leaf
    parts = [
        _walk(child, (*path, key), (*above, id(value)), inner, hooks, found)
        for key, child in children
    ]
    if not plain:
        return lambda leaves: assemble([part(leaves) for part in parts])
    if len(found) == before and not any(isinstance(child, list | dict) for _, child in children):
        return lambda _: value

    def rebuild(leaves: Iterator[Any]) -> Any:
        new = copy.copy(value)
        for (key, _), part in zip(children, parts):
            object.__setattr__(new, key, part(leaves))
        return new

    return rebuild


def _open(value: Any) -> tuple[list[tuple[Any, Any]], Any]:
    """The children with their keys, and what assembles new ones; None for plain attributes."""
    tree = torch_adapter.pytree()
    if not tree.tree_is_leaf(value):
        children, spec = tree.tree_flatten(value, is_leaf=lambda child: child is not value)
        keys = _keys(value, children)
        return list(zip(keys, children)), lambda items: tree.tree_unflatten(items, spec)
    if isinstance(value, dict | UserDict | list | UserList):
        pairs = list(value.items() if isinstance(value, Mapping) else enumerate(value))
        return pairs, lambda items: _refilled(value, [key for key, _ in pairs], items)
    if isinstance(value, tuple):
        return list(enumerate(value)), lambda items: _retupled(value, items)
    slots = {
        name: getattr(value, name)
        for kind in reversed(type(value).__mro__)
        if "__slots__" in vars(kind)
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and hasattr(value, name)
    }
    return list((slots | getattr(value, "__dict__", {})).items()), None


def _keys(value: Any, children: list[Any]) -> Sequence[Any]:
    """What the code calls the children of a container that pytree knows."""
    if isinstance(value, Mapping):
        keys = list(value)
    else:
        keys = getattr(value, "_fields", None) or getattr(type(value), "__match_args__", [])
        if len(keys) != len(children):  # a registered dataclass leaves out fields that are None
            keys = [key for key in keys if getattr(value, key, None) is not None]
    return keys if len(keys) == len(children) else range(len(children))


def _refilled(container: Any, keys: list[Any], items: list[Any]) -> Any:
    new = copy.copy(container)
    for key, item in zip(keys, items):
        new[key] = item
    return new


def _retupled(value: Any, items: list[Any]) -> Any:
    return value if all(a is b for a, b in zip(value, items)) else type(value)(items)
