"""Numbers inside the arguments that a call changes, such as a cache's count of tokens.

They are data and not settings, so they become inputs, and outputs wherever they are returned.
"""

from collections.abc import Collection
from typing import Any

import torch

from ..shapes import expr
from . import nested
from .example import Axis, Example, Input
from .nested import Path


def add_inputs(example: Example) -> None:
    """Runs the model, unless no argument holds a number. The new inputs come last."""
    leaves, rebuild = nested.flatten(example.arguments, torch.is_tensor, lambda _: True)
    known = {item.path for item in example.inputs}
    before = {p: n for p, n in leaves if type(n) in (int, float) and p[1:] and p not in known}
    if not before:
        return
    arguments = rebuild(leaf.clone() if torch.is_tensor(leaf) else leaf for _, leaf in leaves)
    example.call_with(arguments)
    after = dict(nested.flatten(arguments, torch.is_tensor, before.__contains__)[0])
    axes: dict[Any, Any] = {}
    for path, old in before.items():
        if type(new := after.get(path, old)) is type(old) and abs(new - old) > 0:
            value = torch.tensor(old, dtype=torch.int64 if type(old) is int else torch.float64)
            item = Input(".".join(map(str, path)), path, value, [], is_number=True)
            if type(old) is int and 0 <= old < new:
                # Each layer keeps its own copy of one count.
                if (key := (path[-1], old, new)) not in axes:
                    axes[key] = _counting_axis(example, str(path[-1]), old)
                item.count = axes[key]
            example.inputs.append(item)
            example.changing.add(path)


def _counting_axis(example: Example, name: str, start: int) -> expr.Atom:
    """As an axis, it is varied along with the sizes that it counts."""
    name = name if name.isidentifier() else "count"
    while any(axis.name == name for axis in example.axes.values()):
        name += "_"
    (atom,) = expr.symbol(name).atoms
    example.axes[atom] = Axis(name, start, is_counter=True)
    return atom


def drop_inputs(example: Example, needed: Collection[str]) -> bool:
    """Those not named stay as in the example. True if there were any."""
    counts = {item.count for item in example.inputs if item.name in needed} - {None}
    unneeded = [
        item.path in example.changing and item.name not in needed and item.count not in counts
        for item in example.inputs
    ]
    for item, is_unneeded in zip(example.inputs, unneeded):
        if is_unneeded and item.count is not None:
            example.axes.pop(item.count, None)
    example.inputs[:] = [item for item, drop in zip(example.inputs, unneeded) if not drop]
    return any(unneeded)


def is_returned_at(example: Example, path: Path) -> bool:
    return any(path[1 - len(given) :] == given[1:] for given in example.changing)
