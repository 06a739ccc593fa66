"""Whether the plugin handles ``torch.onnx.export`` and overrides the stock symbolics."""

import contextlib
import contextvars
from collections.abc import Iterator

_disabled = contextvars.ContextVar("torch_onnx_ext_disabled", default=False)
is_disabled = _disabled.get


@contextlib.contextmanager
def disabled() -> Iterator[None]:
    """Inside, PyTorch's exporters behave as without the plugin. Other threads are unaffected."""
    token = _disabled.set(True)
    try:
        yield
    finally:
        _disabled.reset(token)
