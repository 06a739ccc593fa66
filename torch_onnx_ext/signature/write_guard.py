"""Copies a parameter just before an eager run writes to it, so that no other needs a copy."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..support import torch_adapter
from .interception import CallInterceptor, find_tensors
from .state import Snapshot

_WRITES_FIRST_OPERAND = frozenset(
    [
        name
        for name in vars(operator)
        if name.startswith("__i") and name.replace("i", "", 1) in vars(operator)
    ]
    # The last five hand out the memory.
    + "__idiv__ __setitem__ numpy __array__ __dlpack__ storage untyped_storage".split()
)
# With one of these set, a function of torch.nn.functional updates an operand.
_WRITING_OPTIONS = ("inplace", "max_norm", "training", "use_input_stats")


class WriteGuard(CallInterceptor):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def intercept(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        for tensor in _find_written_operands(name, function, args, kwargs):
            self._snapshot.protect_parameters(tensor)
        return function(*args, **kwargs)


def _find_written_operands(
    name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Sequence[torch.Tensor]:
    is_in_place = name.endswith("_") and not name.endswith(("__", "requires_grad_"))
    if is_in_place or name in _WRITES_FIRST_OPERAND:
        return torch_adapter.tensors_in([*args, *kwargs.values()][:1])
    if "out" in kwargs:
        return torch_adapter.tensors_in(kwargs["out"])
    has_option = kwargs and any(kwargs.get(option) for option in _WRITING_OPTIONS)
    return find_tensors(args, kwargs) if has_option or torch_adapter.is_mutating(function) else ()
