"""Sees the torch calls of an eager run."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from ..support import torch_adapter


class CallInterceptor(TorchFunctionMode):
    """Passes each call to ``intercept``, with the name of its function or operator."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "").partition(".")[0]
        return self.intercept(name, func, args, kwargs or {})

    def intercept(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        raise NotImplementedError


def find_tensors(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[torch.Tensor]:
    return torch_adapter.tensors_in([*args, *kwargs.values()])
