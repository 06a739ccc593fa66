"""Quantized tensors. A proxy holds the integer codes, and has its grid as an attribute.

An operator is its float form between DequantizeLinear and QuantizeLinear, which runtimes fuse.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...interpreter.registry import polyfill, primitive
from ...interpreter.runtime.attributes import run_native
from ...interpreter.runtime.generators import reject
from ...interpreter.values import Uncapturable, Value
from ...symbolics import quantization
from ..forms.table import call_operator, call_symbolic, form
from ..tensors import ProxyTensor, map_leaves

CODE_TYPES = {torch.quint8: torch.uint8, torch.qint8: torch.int8, torch.qint32: torch.int32}
_MOVE_CODES = frozenset("clone contiguous to cpu index index_select flip repeat".split())
_ACTIVATIONS = "relu relu6 hardtanh hardsigmoid leaky_relu gelu threshold".split()
_KEEP_GRID = (
    *("max_pool", "quantized_max_pool", "avg_pool", "adaptive_avg_pool", "upsample", "mean"),
    *("pad", "constant_pad", "reflection_pad", "replication_pad", "cat", "stack", "dropout"),
    *("channel_shuffle", "pixel_"),
)


class Grid(NamedTuple):
    scale: Any
    zero_point: Any
    axis: int | None = None


def read_grid(tensor: Tensor) -> Grid:
    """Of a real tensor."""
    if tensor.qscheme() == torch.per_tensor_affine:
        return Grid(tensor.q_scale(), tensor.q_zero_point())
    scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return Grid(scales, zero_points, tensor.q_per_channel_axis())


@primitive
def _retype(vm: Any, tensor: Value, dtype: Value) -> ProxyTensor:
    proxy = vm.domain.memory.get_proxy(tensor)
    return vm.heap.register(ProxyTensor(proxy.storage, vm.resolve(dtype), proxy.views))


@primitive
def get_grid(vm: Any, tensor: Value) -> Value:
    """None for anything but a quantized tensor."""
    if not vm.is_tensor(tensor := vm.resolve(tensor)):
        return None
    proxy = vm.domain.memory.get_proxy(tensor)
    grid = vm.open(vars(proxy)).get("grid")
    if grid is None and proxy.dtype in CODE_TYPES:
        raise Uncapturable("a loop collects quantized tensors in a list")
    return grid


def get_codes(x: Tensor) -> Tensor:
    return _retype(x, CODE_TYPES[x.dtype])


def _attach_grid(codes: Any, grid: Grid, dtype: torch.dtype) -> Any:
    if isinstance(codes, tuple):
        return tuple([_attach_grid(item, grid, dtype) for item in codes])
    tensor = _retype(codes, dtype)
    tensor.grid = grid
    return tensor


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in (torch.quint8, torch.qint8):
        reject(f"ONNX cannot quantize to {dtype}")


def quantize(x: Tensor, grid: Grid, dtype: torch.dtype) -> Tensor:
    _check_dtype(dtype)
    limits = torch.iinfo(CODE_TYPES[dtype])
    arguments = x, grid.scale, grid.zero_point, limits.min, limits.max, grid.axis
    codes = call_symbolic(quantization.quantize, CODE_TYPES[dtype], x.dim(), *arguments)
    return _attach_grid(codes, grid, dtype)


def dequantize(x: Any) -> Any:
    if isinstance(x, list | tuple):
        return [dequantize(item) for item in x]
    if (grid := get_grid(x)) is None:
        return x
    return call_symbolic(quantization.dequantize, torch.float32, x.dim(), get_codes(x), *grid)


@form("quantize_per_tensor")
def _quantize_tensor(x: Tensor, scale: Any, zero_point: Any, dtype: torch.dtype) -> Tensor:
    return quantize(x, Grid(float(scale), int(zero_point)), dtype)


@form("quantize_per_channel")
def _quantize_channels(x: Tensor, scales: Any, zero_points: Any, axis: int, dtype: Any) -> Tensor:
    if zero_points.is_floating_point():
        reject("ONNX has no grid with fractional zero points")
    return quantize(x, Grid(scales, zero_points, axis), dtype)


form("dequantize")(lambda x: x.float())
polyfill(Tensor.q_scale, torch.q_scale)(lambda x: get_grid(x).scale)
polyfill(Tensor.q_zero_point, torch.q_zero_point)(lambda x: get_grid(x).zero_point)
polyfill(Tensor.qscheme)(
    lambda x: torch.per_tensor_affine if get_grid(x).axis is None else torch.per_channel_affine
)


@primitive
def probe_grid(vm: Any, function: Any, *args: Value, **kwargs: Value) -> Value:
    """The grid of an elementwise kernel's result, which no element affects; or None."""

    def create_sample(value: Value) -> Value:
        if not vm.is_tensor(value := vm.resolve(value)):
            return vm.concretize(value, "sets the grid of a quantized tensor")
        dtype, grid = vm.domain.memory.get_proxy(value).dtype, get_grid(vm, value)
        if grid is None or grid.axis is not None:
            raise Uncapturable("an operator mixes quantized tensors with others")
        scale, zero_point = map(create_sample, grid[:2])
        return torch.quantize_per_tensor(torch.zeros(1), scale, zero_point, dtype)

    keywords = {name: create_sample(value) for name, value in kwargs.items()}
    result = run_native(function, *map_leaves(create_sample, list(args)), **keywords)
    return read_grid(result) if result.is_quantized else None


def run_quantized(operator: Any, arguments: dict[str, Any]) -> Any:
    name, (x, *rest) = operator.short_name, arguments.values()
    if name in ("dequantize", "int_repr"):
        return dequantize(x) if name == "dequantize" else get_codes(x).clone()
    source = x[0] if isinstance(x, list) else x
    grid, first = get_grid(source), next(iter(arguments))
    if grid is None or grid.axis is not None:
        reject(f"{name} is applied to a quantized tensor that has no single grid")
    if (operator.returns_view or name in _MOVE_CODES) and arguments.get("dtype") is None:
        codes = call_operator(operator, arguments | {first: get_codes(x)})
        return _attach_grid(codes, grid, x.dtype)
    if not name.startswith(_KEEP_GRID):
        if not operator.is_pointwise and name not in _ACTIVATIONS:
            reject(f"{name} of a quantized tensor has no translation")
        count = operator.positional_count
        grid = probe_grid(
            operator.function, *[x, *rest][:count], **dict([*arguments.items()][count:])
        )
    result = call_operator(operator, {key: dequantize(value) for key, value in arguments.items()})
    if grid is None:
        return result
    result = quantize(result, grid, source.dtype)
    if operator.written:
        get_codes(x).copy_(get_codes(result))
        x.grid = grid
    return x if operator.written else result
