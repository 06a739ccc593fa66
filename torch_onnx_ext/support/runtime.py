"""onnxruntime sessions, set up for checking and not for serving."""

from typing import Any

import onnxruntime as ort
from onnxruntime.capi import onnxruntime_pybind11_state as _binding

CPU_PROVIDER = "CPUExecutionProvider"
# onnxruntime's exceptions have no common base class.
ERRORS: tuple[type[Exception], ...] = (
    RuntimeError,
    ValueError,
    *(
        kind
        for kind in vars(_binding).values()
        if isinstance(kind, type) and issubclass(kind, Exception)
    ),
)


def open_session(
    model: str | bytes, optimize: bool = True, threads: int = 1, provider: str = CPU_PROVIDER
) -> Any:
    """Graph optimisation stays on where it is asked for, since fusions are where files break."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.add_session_config_entry("session.disable_prepacking", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(
        model, options, providers=[*dict.fromkeys((provider, CPU_PROVIDER))]
    )
