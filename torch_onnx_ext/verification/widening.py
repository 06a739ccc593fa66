"""Runs a half-precision model in float32, without changing it."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..signature.interception import CallInterceptor
from ..support import torch_adapter

_HALF_DTYPES = (torch.float16, torch.bfloat16)


def _widen(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _HALF_DTYPES else value
    return torch.float32 if any(value is dtype for dtype in _HALF_DTYPES) else value


class WideRun(CallInterceptor):
    def intercept(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if name == "__get__":  # a property of a weight, such as its dtype
            return function(*args, **kwargs)
        args, kwargs = torch_adapter.pytree().tree_map(_widen, (args, kwargs))
        return (torch.Tensor.float if name in ("half", "bfloat16") else function)(*args, **kwargs)
