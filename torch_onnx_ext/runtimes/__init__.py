"""The runtimes in which a file can be run, by name."""

from ..errors import ArgumentError
from .base import Runtime, Session, SessionError, to_onnx_layout
from .native import DEFAULT_RUNTIME, find_provider
from .openvino import find_openvino
from .web import find_web

__all__ = [
    "DEFAULT_RUNTIME",
    "Runtime",
    "Session",
    "SessionError",
    "find_runtime",
    "to_onnx_layout",
]


def find_runtime(name: object) -> Runtime:
    """Raises ArgumentError for a name that is unknown, or whose runtime is not installed."""
    if name == "onnxruntime":
        return DEFAULT_RUNTIME
    if name == "onnxruntime-web":
        return find_web()
    if isinstance(name, str) and name.partition(":")[0] == "openvino":
        return find_openvino(name.partition(":")[2] or "CPU")
    if isinstance(name, str) and name.endswith("ExecutionProvider"):
        return find_provider(name)
    raise ArgumentError(
        "runtime must be 'onnxruntime', a provider such as 'CUDAExecutionProvider', 'openvino', "
        f"'openvino:DEVICE' or 'onnxruntime-web', not {name!r}"
    )
