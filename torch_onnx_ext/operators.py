"""Shape helpers that work eagerly, with autograd, under the JIT tracer and in every exporter."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .support import torch_adapter

__all__ = ["concat", "dynamic_slice", "reshape_from_tensor_shape", "shape_as_tensor", "split"]
Integers = Tensor | int | Sequence[Tensor | int]


def _integers(values: Integers, name: str) -> list[Any]:
    """Under the JIT tracer the elements stay tensors, since it records numbers as constants."""
    is_tracing = torch.jit.is_tracing()
    if isinstance(values, Tensor):
        if values.dim() > 1 or values.is_floating_point():
            raise ValueError(
                f"{name} must hold integers on at most one axis, "
                f"not {values.dtype}{list(values.shape)}"
            )
        if not is_tracing:
            return values.reshape(-1).tolist()
        return list(values.long().unbind()) if values.dim() else [values.long()]
    items = values if isinstance(values, Sequence) else [values]
    if is_tracing:
        return [item.long().reshape(()) if isinstance(item, Tensor) else item for item in items]
    return [item.item() if isinstance(item, Tensor) else item for item in items]


def _vector(sizes: Sequence[Any]) -> Tensor:
    if not torch.jit.is_tracing():
        return torch.tensor(list(sizes), dtype=torch.int64)
    scalars = [
        size.cpu() if isinstance(size, Tensor) else torch.full((), size, dtype=torch.int64)
        for size in sizes
    ]
    return torch.stack(scalars) if scalars else torch.zeros(0, dtype=torch.int64)


def _as_vector(values: Integers | None, elements: Sequence[Any]) -> Tensor:
    """Prefers ``values`` to its ``elements``, so that the graph does not reassemble a vector."""
    if not isinstance(values, Tensor):
        return _vector(elements)
    return (values if values.dim() else values.unsqueeze(0)).long()


def _axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise IndexError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def shape_as_tensor(x: Tensor) -> Tensor:
    """The sizes of ``x`` as an int64 vector. Exports as Shape."""
    if torch.jit.is_tracing():
        return torch_adapter.builtin("shape_as_tensor")(x)
    return _vector(x.shape)


def reshape_from_tensor_shape(x: Tensor, shape: Tensor) -> Tensor:
    """``x`` reshaped to the sizes in a vector, one of which may be -1. Exports as Reshape."""
    sizes = _integers(shape, "shape")
    if torch.jit.is_tracing():
        vector = _as_vector(shape, sizes).cpu()
        return torch_adapter.builtin("reshape_from_tensor")(x, vector)
    for size in sizes:
        if not isinstance(size, int):  # under dynamo=True, where a size read from data cannot be -1
            torch._check(size >= 0)
    return x.reshape(sizes)


def dynamic_slice(
    x: Tensor,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Tensor:
    """A copy of ``x[start:end:step]`` on each axis, by default the first. Exports as one Slice.

    Bounds count from the end when negative and are clamped. A negative step goes backwards,
    and then a start before the first element means the first, as in ONNX.
    """
    first, last = _integers(starts, "starts"), _integers(ends, "ends")
    dims = range(len(first)) if axes is None else _integers(axes, "axes")
    strides = [1] * len(first) if steps is None else _integers(steps, "steps")
    if not len(first) == len(last) == len(dims) == len(strides):
        raise ValueError("starts, ends, axes and steps must have the same length")
    dims = [_axis(int(dim), x.dim()) for dim in dims]
    if len(set(dims)) < len(dims):
        raise ValueError(f"axes must differ, but are {dims}")
    if torch.jit.is_tracing() or not _can_write_slice():
        return _slice(x, first, last, dims, strides).clone()
    given = (starts, first), (ends, last), (dims, dims), (steps, strides)
    return _Slice.apply(x, *[_as_vector(values, elements) for values, elements in given])


def _can_write_slice() -> bool:
    """Whether an export is running, at an opset whose Slice takes its bounds as inputs."""
    if torch.compiler.is_dynamo_compiling():
        return False
    state = torch_adapter.exporter_globals()
    return state.in_onnx_export and state.export_onnx_opset_version >= 10


def _slice(x: Tensor, *bounds: Sequence[Any]) -> Tensor:
    for start, end, dim, step in zip(*bounds):
        if isinstance(step, Tensor):
            x = _slice_either_direction(x, dim, start, end, step)
        elif type(step) is int and step == 0:
            raise ValueError("a step cannot be 0")
        elif type(step) is int and step < 0:
            x = _slice_backward(x, dim, start, end, -step)
        else:
            torch._check(step > 0, lambda: "with dynamo=True a step from a tensor must be positive")
            x = _slice_forward(x, dim, start, end, step)
    return x


def _slice_forward(x: Tensor, dim: int, start: Any, end: Any, step: Any) -> Tensor:
    if torch.jit.is_tracing():  # the tracer records tensor bounds only through indexing
        return x[(*[slice(None)] * dim, slice(start, end, step))]
    return torch.ops.aten.slice.Tensor(x, dim, start, end, step)


def _slice_backward(x: Tensor, dim: int, start: Any, end: Any, stride: Any) -> Tensor:
    """Slices the flipped tensor, in which index ``i`` has become ``-1 - i``."""
    last_index: Any = x.size(dim) - 1
    if torch.jit.is_tracing():
        start = last_index.clamp(max=-1 - start)
    else:
        start = torch.sym_min(-1 - start, last_index)
    return _slice_forward(x.flip(dim), dim, start, -1 - end, stride)


def _slice_either_direction(x: Tensor, dim: int, start: Any, end: Any, step: Tensor) -> Tensor:
    """A trace cannot branch on the sign of ``step``, so one of two slices is made empty."""
    is_forward = (step > 0).long()
    forward = _slice_forward(x, dim, start, end * is_forward, step.abs())
    backward = _slice_backward(x, dim, start, end * (1 - is_forward) - is_forward, step.abs())
    return torch.cat([forward, backward], dim)


class _Slice(torch.autograd.Function):
    """Keeps the bounds as vectors, where aten would take them apart, an axis at a time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *bounds: Tensor) -> Tensor:
        ctx.save_for_backward(x, *bounds)
        return _slice(x, *[vector.tolist() for vector in bounds]).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        """Needed by eager calls on other threads, since the export flag is process-wide."""
        x, *bounds = ctx.saved_tensors
        integers = [vector.tolist() for vector in bounds]
        pullback = torch.func.vjp(lambda x: _slice(x, *integers), x)[1]
        return *pullback(gradient), *[None] * len(bounds)

    @staticmethod
    def symbolic(g: Any, x: Any, *bounds: Any) -> Any:
        return g.op("Slice", x, *bounds)


def concat(
    tensors: Sequence[Tensor],
    axis: int = 0,
    add_axis: bool = False,
    return_split_info: bool = False,
) -> Any:
    """Joins along an axis, or with ``add_axis`` along a new one.

    ``split_info`` is an int64 vector of each input's extent on that axis, which ``split`` takes.
    """
    if not tensors:
        raise ValueError("concat needs at least one tensor")
    axis = _axis(axis, tensors[0].dim() + add_axis)
    result = torch.stack(tensors, axis) if add_axis else torch.cat(tensors, axis)  # type: ignore[arg-type]
    if not return_split_info:
        return result
    return result, _vector([1 if add_axis else tensor.size(axis) for tensor in tensors])


def split(
    x: Tensor, split_info: Integers, axis: int = 0, add_axis: bool = False
) -> tuple[Tensor, ...]:
    """The inverse of ``concat``. With ``add_axis`` each extent is 1, and the axis is removed."""
    axis, sizes = _axis(axis, x.dim()), _integers(split_info, "split_info")
    if not add_axis:
        return tuple(x.split(sizes, axis))
    if any(type(size) is int and size != 1 for size in sizes):
        raise ValueError(f"with add_axis every extent must be 1, but split_info is {sizes}")
    return tuple(piece.squeeze(axis) for piece in x.split([1] * len(sizes), axis))
