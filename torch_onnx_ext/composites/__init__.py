"""Operators restated in plain PyTorch, and captured like the model's own code.

A composite is used where no symbolic covers a call. It may read sizes, branch and loop.
"""

from . import (
    alignment,
    arithmetic,
    backward,
    bits,
    double_precision,
    factorizations,
    fourier,
    layers,
    linalg,
    polynomials,
    resampling,
    sampling,
    segments,
    shaping,
    special,
    statistics,
    windows,
)
from .complex import find_complex
from .table import COMPOSITES, find

__all__ = [
    "COMPOSITES",
    "alignment",
    "arithmetic",
    "backward",
    "bits",
    "double_precision",
    "find",
    "find_complex",
    "factorizations",
    "fourier",
    "layers",
    "linalg",
    "polynomials",
    "resampling",
    "sampling",
    "segments",
    "shaping",
    "special",
    "statistics",
    "windows",
]
