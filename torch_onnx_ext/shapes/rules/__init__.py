"""Inference rules by family. Importing a family registers it."""

from . import elementwise, indexing, layers, layout, reductions, sequences

__all__ = ["elementwise", "indexing", "layers", "layout", "reductions", "sequences"]
