"""aten to ONNX, a file for each family. Importing a family registers its overrides."""

from . import (
    activations,
    attention,
    einsum,
    elementwise,
    factories,
    indexing,
    integers,
    layers,
    layout,
    quantization,
    recurrent,
    reductions,
    resampling,
    scatter,
)

__all__ = [
    "activations",
    "attention",
    "einsum",
    "elementwise",
    "factories",
    "indexing",
    "integers",
    "layers",
    "layout",
    "quantization",
    "recurrent",
    "reductions",
    "resampling",
    "scatter",
]
