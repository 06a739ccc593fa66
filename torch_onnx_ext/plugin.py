"""Takes over ``torch.onnx.export``. Nothing heavy is imported until an export runs."""

import functools
import inspect
import sys
from typing import Any

from .errors import ArgumentError
from .support.patching import after_import, clone, forwarding_code
from .support.switch import disabled, is_disabled

# Options that only PyTorch's default exporter has, with the values that ask for nothing.
_DYNAMO_ONLY = {
    "custom_translation_table": None,
    "report": False,
    "profile": False,
    "dump_exported_program": False,
    "artifacts_dir": ".",
}


def install() -> None:
    """Waits for ``torch.onnx``, so that work on ONNX files alone does not pay for loading torch."""
    after_import("torch.onnx", _take_over)
    after_import("torch.onnx", _register_overrides)


def _take_over() -> None:
    """Swaps the function's code, which catches an earlier ``from torch.onnx import export`` too."""
    function = inspect.unwrap(sys.modules["torch.onnx"].export)
    if not hasattr(function, "stock"):
        function.__signature__ = inspect.signature(function)
        function.stock = clone(function)
    function.__code__ = forwarding_code(functools.partial(_route, function.stock))


def _register_overrides() -> None:
    # A release without the TorchScript exporter has no registry of symbolics.
    if hasattr(sys.modules["torch.onnx"], "register_custom_op_symbolic"):
        from .overrides import register_overrides

        register_overrides()


def _is_for_stock(model: Any, options: dict[str, Any]) -> bool:
    import torch

    exported = (torch.export.ExportedProgram, getattr(torch.onnx, "ExportableModule", ()))
    if options.get("dynamo") or isinstance(model, exported):
        return True
    asked = any(
        options.get(name, unset) not in (unset, None) for name, unset in _DYNAMO_ONLY.items()
    )
    return asked and options.get("dynamo") is None


def _route(stock: Any, /, *args: Any, **options: Any) -> Any:
    given = {} if is_disabled() else inspect.signature(stock).bind(*args, **options).arguments
    if not given or _is_for_stock(given["model"], given):
        return stock(*args, **options)
    return export(**given)


def export(model: Any, args: Any = (), f: Any = None, **options: Any) -> Any:
    """``torch.onnx.export``, with more options. Returns an ``ONNXProgram`` that has a ``report``.

    check_inputs: more calls to compare on. With no axes declared, the dynamic axes are those on
        which these differ from the example.
    rtol, atol: tolerances for the comparison, in place of the automatic ones.
    strict: with False, an axis that would be specialized becomes a runtime check, not an error.
    state_as_io: tensors that the model changes on each call become inputs and outputs.
    dtype: converts the file to torch.float32, torch.float16 or torch.bfloat16.
    runtime: where to verify, such as "openvino" or "CUDAExecutionProvider".
    target: with "onnxruntime", attention and rotary embedding become that runtime's operators.
    max_traces: how often the model may be interpreted, to find which tensors share memory.
    """
    import torch

    from . import pipeline
    from .driver.request import Request

    known = [*inspect.signature(Request).parameters, *_DYNAMO_ONLY]
    if unknown := sorted(options.keys() - known):
        raise TypeError(f"export() got an unexpected keyword argument {unknown[0]!r}")
    if _is_for_stock(model, options):
        if ours := sorted(options.keys() - inspect.signature(torch.onnx.export).parameters.keys()):
            raise ArgumentError(
                f"this call goes to PyTorch's own exporter, which has no {', '.join(ours)}; "
                "check its file with torch_onnx_ext.verify"
            )
        with disabled():
            return torch.onnx.export(model, args, f, **options)
    ours_only = {name: value for name, value in options.items() if name not in _DYNAMO_ONLY}
    return pipeline.export(Request(model, args, f, **ours_only))
