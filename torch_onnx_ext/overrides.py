"""Registers our translations with PyTorch's TorchScript exporter, under their operator names.

This module is imported with ``torch.onnx``. The translations are imported on their first call.
"""

import contextlib
import functools
from typing import Any

from .errors import Unsupported
from .support import registry
from .support.switch import is_disabled

_ATEN_OPERATORS = """
    view reshape view_as reshape_as _reshape_from_tensor flatten ravel unflatten
    movedim moveaxis swapaxes swapdims mT rot90 roll unfold pad constant_pad_nd
    cat concat concatenate stack hstack vstack row_stack dstack column_stack
    split unsafe_split split_with_sizes unsafe_split_with_sizes chunk unsafe_chunk unbind
    tensor_split hsplit vsplit dsplit
    slice narrow select slice_scatter select_scatter
    view_copy narrow_copy slice_copy select_copy split_copy split_with_sizes_copy unbind_copy
    unfold_copy floor_divide
""".split()
# PyTorch rewrites aten::chunk to prim::ConstantChunk before it calls any symbolic.
OPERATOR_NAMES = (*(f"aten::{name}" for name in _ATEN_OPERATORS), "prim::ConstantChunk")


def register_overrides() -> None:
    for name in OPERATOR_NAMES:
        registry.register_at_every_opset(name, functools.partial(_dispatch_node, name))


def _dispatch_node(name: str, g: Any, /, *inputs: Any, **attributes: Any) -> Any:
    """Calls the user's symbolic, else our translation, else the stock symbolic."""
    if not is_disabled() and g.opset >= registry.OLDEST_OPSET:
        if user_symbolic := registry.find_user_symbolic(name, g.opset):
            return user_symbolic(g, *inputs, **attributes)
        from .symbolics.adapter import translate_node

        with contextlib.suppress(Unsupported):
            return translate_node(name, g, inputs, attributes)
    return registry.resolve_without_plugin(name, g.opset)(g, *inputs, **attributes)
