"""Times the stages, and shows the current one on a terminal once an export gets long."""

import contextlib
import sys
import time
from collections.abc import Iterator

_PATIENCE = 1.0


class Progress:
    def __init__(self, seconds: dict[str, float], silent: bool) -> None:
        self.seconds, self._start, self._shown = seconds, time.perf_counter(), False
        self._stream = (
            None if silent or sys.stderr is None or not sys.stderr.isatty() else sys.stderr
        )

    @contextlib.contextmanager
    def stage(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        if self._stream and start - self._start > _PATIENCE:
            print(
                f"\r\033[Ktorch_onnx_ext: {name} ({start - self._start:.0f} s)",
                end="",
                file=self._stream,
                flush=True,
            )
            self._shown = True
        try:
            yield
        finally:
            self.seconds[name] = self.seconds.get(name, 0.0) + time.perf_counter() - start

    def close(self) -> None:
        if self._shown:
            print("\r\033[K", end="", file=self._stream, flush=True)
