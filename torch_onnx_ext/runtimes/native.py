"""onnxruntime, with any of its execution providers."""

import ctypes
import functools
from collections.abc import Mapping, Sequence

import onnx_ir as ir
import onnx_ir.tensor_adapters as adapters
import onnxruntime as ort
import torch

from ..errors import ArgumentError
from ..support import runtime
from .base import Runtime, SessionError, to_onnx_layout, view_as_bits


class NativeSession:
    def __init__(
        self, model: str | bytes, optimize: bool = True, provider: str = runtime.CPU_PROVIDER
    ) -> None:
        try:
            self._session = runtime.open_session(model, optimize, torch.get_num_threads(), provider)
        except runtime.ERRORS as error:
            raise SessionError(str(error)) from None
        if provider not in self._session.get_providers():  # it falls back without an error
            raise SessionError(f"{provider} is installed, but cannot start")
        self._input_names = {item.name for item in self._session.get_inputs()}

    def run(
        self, feed: Mapping[str, torch.Tensor], output_names: Sequence[str] | None = None
    ) -> list[torch.Tensor]:
        inputs = {name: to_onnx_layout(feed[name]) for name in feed if name in self._input_names}
        try:
            outputs = self._session.run_with_ort_values(
                output_names, {name: _to_ort_value(tensor) for name, tensor in inputs.items()}
            )
        except runtime.ERRORS as error:
            raise SessionError(str(error)) from None
        return list(map(_to_tensor, outputs))


def find_provider(provider: str) -> Runtime:
    if provider not in (available := ort.get_available_providers()):
        raise ArgumentError(
            f"this onnxruntime has no {provider}, only {', '.join(available)}; install a build "
            "that has it, such as onnxruntime-gpu for CUDA and TensorRT, in place of onnxruntime"
        )
    description = f"onnxruntime {ort.__version__} ({provider})"
    return Runtime("onnxruntime", description, functools.partial(NativeSession, provider=provider))


DEFAULT_RUNTIME = find_provider(runtime.CPU_PROVIDER)


def _to_ort_value(tensor: torch.Tensor) -> ort.OrtValue:
    bits = view_as_bits(tensor).numpy()
    onnx_type = int(adapters.from_torch_dtype(tensor.dtype))
    return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, onnx_type)


def _to_tensor(value: ort.OrtValue) -> torch.Tensor:
    if not value.is_tensor():
        raise SessionError(f"an output is a {value.data_type()}, not a tensor")
    dtype = adapters.to_torch_dtype(ir.DataType(value.element_type()))
    tensor = torch.empty(value.shape(), dtype=dtype, device="cpu")
    if tensor.numel():
        ctypes.memmove(tensor.data_ptr(), value.data_ptr(), tensor.nbytes)
    return tensor
