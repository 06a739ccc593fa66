"""OpenVINO, on any of its devices."""

import functools
from collections.abc import Mapping
from typing import Any

import torch

from ..errors import ArgumentError
from .base import Runtime, SessionError, to_onnx_layout, view_as_bits


class _OpenVinoSession:
    def __init__(self, openvino: Any, device: str, path: str) -> None:
        # By default some devices compute a float32 file in 16 bits.
        settings = {"EXECUTION_MODE_HINT": "ACCURACY"}
        try:
            self._model = openvino.Core().compile_model(path, device, settings)
        except RuntimeError as error:
            raise SessionError(" ".join(str(error).split())) from None
        self._openvino = openvino

    def _convert_input(self, tensor: torch.Tensor) -> Any:
        if tensor.dtype != torch.bfloat16:
            return tensor.numpy()
        return self._openvino.Tensor(
            view_as_bits(tensor).numpy(), tensor.shape, self._openvino.Type.bf16
        )

    def run(self, feed: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        inputs = {
            index: self._convert_input(to_onnx_layout(feed[name]))
            for index, port in enumerate(self._model.inputs)
            for name in port.get_names() & feed.keys()
        }
        try:
            arrays = self._model(inputs).to_tuple()
        except RuntimeError as error:
            raise SessionError(" ".join(str(error).split())) from None
        is_bfloat = (port.element_type == self._openvino.Type.bf16 for port in self._model.outputs)
        tensors = (torch.from_numpy(array.copy()) for array in arrays)
        return [x.view(torch.bfloat16) if flag else x for x, flag in zip(tensors, is_bfloat)]


def find_openvino(device: str) -> Runtime:
    try:
        import openvino
    except ImportError:
        raise ArgumentError(
            "OpenVINO is not installed; run: pip install 'torch_onnx_ext[openvino]'"
        ) from None
    devices = openvino.Core().available_devices
    if not any(device in (name, name.partition(".")[0]) for name in devices):
        raise ArgumentError(f"OpenVINO has no device {device!r} here, only {', '.join(devices)}")
    description = f"OpenVINO {openvino.__version__.partition('-')[0]} ({device})"
    return Runtime(
        "OpenVINO", description, functools.partial(_OpenVinoSession, openvino, device), False
    )
