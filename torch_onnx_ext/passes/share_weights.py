"""Stores equal initializers once."""

from typing import Any

import numpy as np
import onnx_ir as ir

from .fold_weights import is_constant, remove_unused_initializers

_SAMPLE = 256


def share_weights(graph: ir.Graph) -> None:
    """Only tensors that begin alike are read in full."""
    seen: dict[Any, list[ir.Value]] = {}
    for value in list(graph.initializers.values()):
        tensor: Any = value.const_value
        if not is_constant(value) or tensor.dtype == ir.DataType.STRING or not tensor.size:
            continue
        alike = seen.setdefault(
            (tensor.dtype, tuple(tensor.shape), _raw(value)[:_SAMPLE].tobytes()), []
        )
        twin = next((other for other in alike if np.array_equal(_raw(other), _raw(value))), None)
        if twin is None:
            alike.append(value)
        elif not value.is_graph_output():
            value.replace_all_uses_with(twin)
    remove_unused_initializers(graph)


def _raw(value: Any) -> np.ndarray:
    return value.const_value.numpy().reshape(-1).view(np.uint8)
