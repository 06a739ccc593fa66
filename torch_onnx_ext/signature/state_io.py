"""The model's state as inputs and outputs of the graph."""

from collections.abc import Sequence
from typing import Any

import torch

from .example import Example, Input, StateSlot


def add_state_input(example: Example, name: str, slot: StateSlot, after_call: Any) -> None:
    """State that the first call gives another type, as from None, also gets a flag ``is_set``."""
    is_lazy = _describe_type(after_call) != _describe_type(slot.initial)
    sample = after_call if is_lazy else slot.initial
    if not isinstance(sample, torch.Tensor | int | float) or is_lazy and len(slot.keys) > 1:
        return
    dtype = torch.float64 if isinstance(sample, float) else None
    value = torch.as_tensor(sample, dtype=dtype).detach().clone()
    item = Input(name, (name,), value, list(value.shape), not torch.is_tensor(sample), slot)
    example.inputs.append(item)
    for axis in range(value.dim()):
        if is_lazy or after_call.size(axis) != value.size(axis):
            example.declare(item, axis, torch.export.Dim.AUTO)
    if is_lazy:
        flag = Input(f"{name}.is_set", (name, "is_set"), torch.tensor(False), [], True, slot)
        example.inputs.append(flag)


def _describe_type(value: Any) -> object:
    return (value.dtype, value.dim()) if isinstance(value, torch.Tensor) else type(value)


def call_with_state(
    example: Example, args: Any, kwargs: Any, values: Sequence[Any]
) -> tuple[Any, tuple[Any, ...]]:
    """The model's result, and each state input's next value. It is also interpreted."""
    given: dict[StateSlot, list[Any]] = {}
    for item, value in zip(example.inputs, values):
        if item.state:
            given.setdefault(item.state, []).append(value)
    for slot, (value, *flag) in given.items():
        if isinstance(slot.initial, torch.Tensor) and not flag:
            slot.initial.data = value  # which every other reference to it sees
        else:
            slot.container[slot.keys[0]] = slot.initial if flag and not flag[0] else value
    result, following = example.model(*args, **kwargs), []
    for slot, (value, *flag) in given.items():
        current = slot.read_value()
        is_set = not flag or _describe_type(current) == _describe_type(value)
        dtype = torch.float64 if isinstance(value, float) else None
        following += [torch.as_tensor(current if is_set else value, dtype=dtype)]
        following += [torch.as_tensor(is_set)] * len(flag)
    return result, tuple(following)


def list_output_paths(example: Example) -> list[tuple[str]]:
    return [(".".join(map(str, (*i.path, "next"))),) for i in example.inputs if i.state]
