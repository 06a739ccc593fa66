"""Traced ONNX export that gives PyTorch's answer at every size. Importing this installs it."""

import importlib
from typing import TYPE_CHECKING, Any

from . import plugin
from .errors import ExportError, ExportWarning
from .plugin import export
from .support.switch import disabled

if TYPE_CHECKING:
    from . import operators, testing
    from .report import Report
    from .tools import infer_shapes, simplify

__version__ = "0.1.0"
__all__ = [
    "ExportError",
    "ExportWarning",
    "Report",
    "disabled",
    "export",
    "infer_shapes",
    "operators",
    "simplify",
    "testing",
    "verify",
]
_LAZY = {"Report": "report", "infer_shapes": "tools", "simplify": "tools"}


def verify(model: Any, args: Any, onnx_file: Any, **options: Any) -> Report:
    """Compares a file from any exporter with the model, at the example's sizes and at others.

    Takes ``kwargs``, ``check_inputs``, ``rtol``, ``atol`` and ``runtime``. Raises ExportError on a
    difference.
    """
    from .driver.foreign import verify_file

    return verify_file(model, args, onnx_file, **options)


def __getattr__(name: str) -> Any:
    if name in ("operators", "testing"):
        return importlib.import_module(f".{name}", __name__)
    if name in _LAZY:
        return getattr(importlib.import_module(f".{_LAZY[name]}", __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


plugin.install()
