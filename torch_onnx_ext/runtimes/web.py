"""onnxruntime-web, in a Node.js process that exchanges one line of JSON for each run."""

import base64
import json
import shutil
import subprocess
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from ..errors import ArgumentError
from .base import Runtime, SessionError, to_onnx_layout, view_as_bits

_SCRIPT = Path(__file__).with_name("web.mjs")
_ADVICE = "install Node.js 26, and run in the working directory: npm install onnxruntime-web"


def _encode_tensor(tensor: torch.Tensor) -> dict[str, Any]:
    data = base64.b64encode(view_as_bits(tensor).numpy().tobytes()).decode()
    return {"type": str(tensor.dtype).removeprefix("torch."), "dims": tensor.shape, "data": data}


def _decode_tensor(item: dict[str, Any]) -> torch.Tensor:
    dtype, data = getattr(torch, item["type"]), bytearray(base64.b64decode(item["data"]))
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    return flat.reshape(item["dims"])


def _stop_process(process: subprocess.Popen[str]) -> None:
    process.kill()
    process.communicate()


class _WebSession:
    def __init__(self, path: str) -> None:
        pipes: dict[str, Any] = dict.fromkeys(("stdin", "stdout"), subprocess.PIPE)
        command = ["node", str(_SCRIPT), path]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, text=True, **pipes)
        weakref.finalize(self, _stop_process, self._process)
        self._input_names = self._read_reply()

    def _read_reply(self) -> Any:
        line = self._process.stdout.readline()  # type: ignore[union-attr]
        reply = json.loads(line) if line else {"error": "the Node.js process has ended"}
        if "error" in reply:
            raise SessionError(reply["error"])
        return reply["result"]

    def run(self, feed: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        inputs = {name: _encode_tensor(to_onnx_layout(feed[name])) for name in self._input_names}
        print(json.dumps(inputs), file=self._process.stdin, flush=True)
        return list(map(_decode_tensor, self._read_reply()))


def find_web() -> Runtime:
    if shutil.which("node") is None:
        raise ArgumentError(f"onnxruntime-web needs the node command; {_ADVICE}")
    probe = subprocess.run(["node", str(_SCRIPT)], capture_output=True, text=True)
    if probe.returncode:
        raise ArgumentError(f"onnxruntime-web is not installed; {_ADVICE}")
    version = json.loads(probe.stdout)["result"]
    return Runtime(
        "onnxruntime-web", f"onnxruntime-web {version} (WebAssembly)", _WebSession, False
    )
