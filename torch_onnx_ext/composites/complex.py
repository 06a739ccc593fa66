"""Complex tensors, which the file holds as real ones with a last axis of two."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..support.binding import call_by_name
from .table import find

# These act on the real and the imaginary part alike, in every tensor argument that is data.
_LINEAR = frozenset(
    """view reshape flatten unflatten squeeze unsqueeze permute transpose t mT numpy_T movedim
    expand repeat tile cat stack slice select narrow index index_select gather flip roll unfold
    diagonal split split_with_sizes chunk unbind sum mean cumsum neg pad constant_pad_nd where
    slice_scatter select_scatter index_put scatter copy add sub rsub masked_fill fill tril triu
    zeros_like empty_like fft_fftshift fft_ifftshift repeat_interleave ravel swapaxes
    broadcast_to""".split()
)
_DATA = frozenset("self input tensors other src values value".split())


def parts(z: Any) -> tuple[Any, Any]:
    if isinstance(z, list):
        real, imaginary = zip(*map(parts, z))
        return list(real), list(imaginary)
    if not isinstance(z, Tensor):
        return (z.real, z.imag) if isinstance(z, complex) else (z, None if z is None else 0)
    if not z.is_complex():
        return z, torch.zeros_like(z)
    pairs = torch.view_as_real(z.resolve_conj())
    return pairs[..., 0], pairs[..., 1]


def pair(real: Any, imag: Any) -> Tensor:
    dtype = torch.promote_types(torch.result_type(real, imag), torch.float32)
    return torch.view_as_complex(torch.stack(torch.broadcast_tensors(real, imag), -1).to(dtype))


def _is_complex(z: Any) -> bool:
    return z.is_complex() if isinstance(z, Tensor) else isinstance(z, complex)


def _product(multiply: Callable[[Any, Any], Tensor], x: Any, other: Any) -> Tensor:
    (a, b), (c, d) = parts(x), parts(other)
    if not _is_complex(other):
        return pair(multiply(a, c), multiply(b, c))
    if not _is_complex(x):
        return pair(multiply(a, c), multiply(a, d))
    return pair(multiply(a, c) - multiply(b, d), multiply(a, d) + multiply(b, c))


def _divide(x: Any, other: Any) -> Tensor:
    if not _is_complex(other):
        return _product(lambda a, b: a / b, x, other)
    c, d = parts(other)
    return x * (other.conj() if isinstance(other, Tensor) else other.conjugate()) / (c * c + d * d)


def _power(x: Tensor, exponent: Any) -> Tensor:
    if _is_complex(exponent):
        return (torch.as_tensor(x).log() * exponent).exp()
    return torch.polar(x.abs() ** exponent, x.angle() * exponent)


def _convert(result: torch.dtype, x: Tensor) -> Tensor:
    real, imag = parts(x)
    if result.is_complex:
        return pair(real.to(result.to_real()), imag.to(result.to_real()))
    return (real != 0) | (imag != 0) if result == torch.bool else real


def _einsum(equation: str, tensors: list[Tensor]) -> Tensor:
    index = next(i for i, t in enumerate(tensors) if t.is_complex())
    real, imag = (
        torch.einsum(equation, *_alike([*tensors[:index], p, *tensors[index + 1 :]]))
        for p in parts(tensors[index])
    )
    return real + imag * 1j


def _alike(tensors: list[Tensor]) -> list[Tensor]:
    dtype = functools.reduce(torch.promote_types, (t.dtype for t in tensors))
    return [t.to(dtype) for t in tensors]


def _conjugate(x: Tensor) -> Tensor:
    real, imag = parts(x)
    return pair(real, -imag)


def _equal(x: Any, other: Any) -> Tensor:
    (a, b), (c, d) = parts(x), parts(other)
    return (a == c) & (b == d)


_RULES: dict[str, Callable[..., Any]] = {
    "complex": pair,
    "polar": lambda abs, angle: pair(abs * angle.cos(), abs * angle.sin()),
    "real": lambda x: parts(x)[0],
    "imag": lambda x: parts(x)[1],
    **dict.fromkeys(("conj", "_conj", "conj_physical"), _conjugate),
    **dict.fromkeys(("mH", "adjoint", "matrix_H"), lambda x: x.mT.conj()),
    "abs": lambda x: torch.linalg.vector_norm(torch.view_as_real(x.resolve_conj()), dim=-1),
    "angle": lambda x: torch.atan2(*parts(x)[::-1]),
    "mul": functools.partial(_product, lambda a, b: a * b),
    **dict.fromkeys(
        ("matmul", "mm", "bmm", "mv", "dot"), functools.partial(_product, torch.matmul)
    ),
    **dict.fromkeys(("div", "true_divide"), _divide),
    "reciprocal": lambda x: _divide(1, x),
    "exp": lambda x: torch.polar(parts(x)[0].exp(), parts(x)[1]),
    "log": lambda x: pair(x.abs().log(), x.angle()),
    "sqrt": lambda x: _power(x, 0.5),
    "sgn": lambda x: x / x.abs().clamp(min=torch.finfo(x.dtype).tiny),
    "pow": _power,
    "einsum": _einsum,
    "eq": _equal,
    "ne": lambda x, other: ~_equal(x, other),
    "view_as": lambda x, other: x.reshape(other.shape),
    "reshape_as": lambda x, other: x.reshape(other.shape),
    "expand_as": lambda x, other: x.expand(other.shape),
}
_FILLS = {
    "zeros": 0,
    "new_zeros": 0,
    "empty": 0,
    "new_empty": 0,
    "ones": 1,
    "new_ones": 1,
    "ones_like": 1,
}


def _part_by_part(op: Any, args: Mapping[str, Any]) -> Any:
    split = {n: parts(v) if n in _DATA else (v, v) for n, v in args.items() if n != "dtype"}
    names = list(split)
    real, imag = (op(split[names[0]][i], **{n: split[n][i] for n in names[1:]}) for i in (0, 1))
    return (
        pair(real, imag) if isinstance(real, Tensor) else list(map(pair, real, imag, strict=False))
    )


def _filled(value: int, dtype: torch.dtype, x: Any = None, size: Any = None) -> Tensor:
    real = torch.full(x.shape if size is None else size, value, dtype=dtype.to_real())
    return pair(real, torch.zeros_like(real))


def find_complex(name: str, op: Any, result: torch.dtype) -> Callable[..., Any] | None:
    """A function of the operator's arguments by name."""
    short = name.partition("::")[2]
    if short in ("to", "type_as", "_to_copy"):
        return lambda args: _convert(result, args["self"])
    if short in _FILLS:
        return functools.partial(call_by_name, functools.partial(_filled, _FILLS[short], result))
    if short in _RULES:
        return functools.partial(call_by_name, _RULES[short])
    return functools.partial(_part_by_part, op) if short in _LINEAR else find(name)
