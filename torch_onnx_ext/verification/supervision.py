"""Measures an eager run, and abandons one on a generated input before it does harm."""

import contextlib
import math
import sys
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from types import CodeType
from typing import Any

import torch

from ..errors import ExportError
from ..signature.interception import CallInterceptor, find_tensors
from .offsets import has_valid_offsets

# The tool ids that CPython does not reserve come first.
_MONITORING_TOOL_IDS = (4, 3, 5, 2, 1, 0)


class RunAbandoned(BaseException):
    """Not an ``Exception``, so that the model's own handlers let it pass."""


class Supervisor(CallInterceptor):
    """With ``call_limit``, the input is a generated one, and the run may be abandoned."""

    def __init__(self, call_limit: float = math.inf) -> None:
        super().__init__()
        self.call_limit = call_limit
        self.call_count = self.element_count = 0
        self.uses_generator = False
        # Whether an operator got arguments for which its result is unspecified.
        self.violates_contract = False

    def intercept(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        self.call_count += 1
        if self.call_count > self.call_limit:
            raise RunAbandoned
        if self.call_limit < math.inf and not has_valid_offsets(name, args, kwargs):
            raise RunAbandoned
        if name == "nms":
            boxes = find_tensors(args, kwargs)[0]
            self.violates_contract |= bool((boxes[..., :2] > boxes[..., 2:]).any())
        if kwargs.get("generator") is not None:
            self.uses_generator = True
        result = function(*args, **kwargs)
        if type(result) is torch.Tensor:
            self.element_count += result.numel()
        return result


@dataclass
class CallMonitor:
    """Records the exception, which a bare ``except`` in the model may catch."""

    is_triggered: bool = False


@contextlib.contextmanager
def abandon_before(calls: Collection[tuple[CodeType, int]]) -> Iterator[CallMonitor]:
    """Raises RunAbandoned in place of each call, given as (code, offset of the instruction)."""
    monitor = CallMonitor()
    if not calls:
        yield monitor
        return
    monitoring, thread = sys.monitoring, threading.get_ident()
    tool = next((i for i in _MONITORING_TOOL_IDS if monitoring.get_tool(i) is None), None)
    if tool is None:
        raise ExportError("Verification needs a sys.monitoring tool id, and all are in use.")

    def check_call(code: CodeType, offset: int, *_: object) -> None:
        if (code, offset) in calls and threading.get_ident() == thread:
            monitor.is_triggered = True
            raise RunAbandoned

    monitoring.use_tool_id(tool, "torch_onnx_ext verification")
    try:
        monitoring.register_callback(tool, monitoring.events.CALL, check_call)
        for code, _ in calls:
            monitoring.set_local_events(tool, code, monitoring.events.CALL)
        yield monitor
    finally:
        for code, _ in calls:
            monitoring.set_local_events(tool, code, 0)
        monitoring.free_tool_id(tool)
