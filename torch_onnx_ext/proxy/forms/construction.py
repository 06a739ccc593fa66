"""Tensors made from Python data, which may hold symbolic scalars, tensors and spans."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...interpreter.polyfills.sequences import (
    create_span,
    list_segments,
    read_progression,
    read_repeated,
)
from ...interpreter.registry import polyfill, primitive
from ...interpreter.runtime.attributes import run_native
from ...interpreter.runtime.natives import Inspector
from ...interpreter.runtime.scalars import get_number, is_scalar
from ...interpreter.values import Opaque, Uncapturable
from ...shapes import real
from ...shapes.graph import DType
from ..kinds.arrays import is_computed
from ..tensors import TensorValue
from .sequences import read_column, read_list_item

_DTYPES = {bool: torch.bool, np.bool_: torch.bool, np.int32: torch.int32, np.float64: torch.float64}
_LEGACY_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()


@primitive
def _convert_plain(vm: Any, data: Any, dtype: Any) -> Any:
    """None if ``data`` holds a proxy."""
    inspector = Inspector(vm)
    if type(data := inspector.visit(data)) is Opaque:
        raise Uncapturable(data.reason)
    if inspector.is_symbolic or hasattr(type(data), "reported_type"):
        return None
    vm.open(vm.domain.state)
    tensor = run_native(torch.tensor, data, dtype=vm.resolve(dtype), device="cpu")
    return vm.domain.memory.allocate(TensorValue(None, tensor.dtype, tensor.device, tensor))


@primitive
def _convert_scalars(vm: Any, items: Any) -> Any:
    """A vector of int64 or float64. None unless every item is a scalar."""
    items = [vm.resolve(item) for item in vm.resolve(items)]
    if not all(map(is_scalar, items)):
        return None
    numbers = [get_number(vm, item) for item in items]
    dtype, stored = (
        (torch.float64, DType.DOUBLE)
        if any(map(real.is_real, numbers))
        else (torch.int64, DType.INT64)
    )
    return vm.domain.memory.allocate(
        TensorValue(vm.graph.sizes(numbers, stored), dtype, torch.device("cpu"))
    )


def _infer_dtype(cls: type) -> torch.dtype:
    if cls is float:
        return torch.get_default_dtype()
    return _DTYPES.get(cls, torch.int64)


def _build_span(length: Any, function: Any, arguments: Any, dtype: Any) -> Tensor:
    if function is read_progression:
        return (torch.arange(length) * arguments[1] + arguments[0]).to(dtype=dtype)
    if function is read_list_item:
        source = arguments[0]
        natural = (
            float if source.is_floating_point() else bool if source.dtype == torch.bool else int
        )
        return source.to(dtype or _infer_dtype(natural))
    if function is read_repeated:
        rows = _build_tensor(arguments[0], dtype)
        return rows.repeat(length // len(rows), *[1] * (rows.dim() - 1))
    column = read_column(function, arguments)
    if column is not None and isinstance(column[1], type):
        return column[0].to(dtype or _infer_dtype(column[1]))
    return torch.stack(
        [_build_tensor(item, dtype) for item in (create_span(length, function, *arguments),)]
    )


def _build_tensor(data: Any, dtype: Any) -> Tensor:
    if isinstance(data, Tensor):
        return data.reshape(()).to(dtype=dtype) if data.numel() == 1 else data.to(dtype=dtype)
    if (tensor := _convert_plain(data, dtype)) is not None:
        return tensor
    if isinstance(data, int | float | np.number):
        return _build_tensor((data,), dtype).reshape(())
    items = tuple(data)
    if (vector := _convert_scalars(items)) is not None:
        return vector.to(
            dtype or functools.reduce(torch.promote_types, [_infer_dtype(type(x)) for x in items])
        )
    pieces = []
    for item, function, arguments in list_segments(items):
        if function is None:
            pieces.append(_build_tensor(item, dtype).unsqueeze(0))
        elif is_vector(function, arguments) or item > 0:
            pieces.append(_build_span(item, function, arguments, dtype))
    tensor = torch.cat(pieces) if pieces else torch.zeros(0, dtype=dtype)
    if dtype is None and tensor.dtype != torch.get_default_dtype() and not len(items):
        return torch.zeros(0)
    return tensor


def is_vector(function: Any, arguments: Any) -> bool:
    """Whether a span gives a vector, which is then right for no items too."""
    if function is read_repeated:
        return all(isinstance(item, int | float) for item in arguments[0])
    if function is read_list_item:
        return arguments[0].dim() == 1
    column = read_column(function, arguments)
    return function is read_progression or (column is not None and isinstance(column[1], type))


@polyfill(torch.tensor)
def _copy_data(
    data: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False, **_: Any
) -> Tensor:
    data = torch.from_numpy(data) if is_computed(data) else data
    source = data if isinstance(data, Tensor) else _build_tensor(data, dtype)
    return source.to(dtype=dtype, device=device, copy=True).detach_().requires_grad_(requires_grad)


@polyfill(torch.as_tensor)
def _convert_data(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    if isinstance(data, np.ndarray):
        data = torch.from_numpy(data)
    return (
        data.to(dtype=dtype, device=device)
        if isinstance(data, Tensor)
        else _copy_data(data, dtype, device)
    )


@polyfill(torch.asarray)
def _convert_array(
    obj: Any, *, dtype: Any = None, device: Any = None, copy: Any = None, **_: Any
) -> Tensor:
    return (_copy_data if copy else _convert_data)(obj, dtype, device)


@polyfill(Tensor.new_tensor)
def _copy_data_like(
    x: Tensor, data: Any, dtype: Any = None, device: Any = None, **options: Any
) -> Tensor:
    return _copy_data(data, dtype or x.dtype, device or x.device, **options)


def _construct_legacy(dtype: Any, *args: Any, device: Any = None) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    if args and isinstance(args[0], Tensor) and len(args) == 1:
        return torch.ops.aten.alias.default(args[0])
    if args and (isinstance(args[0], int | np.integer | torch.Size) or len(args) > 1):
        return torch.empty(*args, dtype=dtype, device=device)
    return _convert_data(args[0] if args else (), dtype, device)


polyfill(Tensor)(functools.partial(_construct_legacy, None))
polyfill(Tensor.new)(
    lambda x, *args, device=None: _construct_legacy(x.dtype, *args, device=device or x.device)
)
for _name in _LEGACY_TYPES:
    _cls = getattr(torch, f"{_name}Tensor")
    polyfill(_cls)(functools.partial(_construct_legacy, _cls.dtype))
