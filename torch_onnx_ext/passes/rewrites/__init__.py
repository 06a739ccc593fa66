"""Local rewrites, tried on each node as it is built. Importing a family registers it."""

from . import attention, elementwise, layout, rms_norm, rotary, slices
from .table import REWRITES

__all__ = ["REWRITES", "attention", "elementwise", "layout", "rms_norm", "rotary", "slices"]
