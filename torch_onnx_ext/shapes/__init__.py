"""Dimension algebra and shape inference. Nothing here imports torch."""

from . import rules  # importing the rules registers them

__all__ = ["rules"]
