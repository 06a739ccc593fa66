"""What the benchmarks share. Everything is measured on one thread."""

import os
import platform
import re
from importlib.metadata import version
from pathlib import Path

import onnxruntime as ort


def open_session(source: str | bytes) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def print_row(*cells: object) -> None:
    texts = [f"{c:.{3 if c < 100 else 4}g}" if isinstance(c, float) else str(c) for c in cells]
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*titles: str) -> None:
    print()
    print_row(*titles)
    print("|" + "---|" * len(titles), flush=True)


def describe_machine() -> str:
    info = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    packages = (f"{p} {version(p)}" for p in ("torch", "onnxruntime", "onnxslim", "transformers"))
    return (
        f"{name[1] if name else platform.machine()}, one thread of {os.cpu_count()}; "
        f"Python {platform.python_version()}, {', '.join(packages)}"
    )
