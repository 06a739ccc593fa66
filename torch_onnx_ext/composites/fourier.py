"""Fourier transforms, all through one complex DFT along one axis."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .arithmetic import floating
from .shaping import count
from .table import composite, composites, is_constant


@torch.library.custom_op("torch_onnx_ext::dft", mutates_args=())
def dft(x: Tensor, inverse: bool) -> Tensor:
    transform = torch.fft.ifft if inverse else torch.fft.fft
    return torch.view_as_real(transform(torch.view_as_complex(x.contiguous())))


def _resized(x: Tensor, dim: int, size: Any) -> Tensor:
    return x if size is None else F.pad(x, (0, 0) * (x.dim() - 1 - dim) + (0, size - x.size(dim)))


def _transform(x: Tensor, n: Any, dim: int, norm: str | None, inverse: bool) -> Tensor:
    dim %= x.dim()
    x = x if x.is_complex() else torch.complex(floating(x), torch.zeros_like(floating(x)))
    pairs = _resized(torch.view_as_real(x.resolve_conj()), dim, n)
    moved = pairs.to(torch.promote_types(pairs.dtype, torch.float32)).movedim(dim, -2)
    rows = moved.reshape(moved.shape[:-2].numel(), *moved.shape[-2:])
    result = dft(rows, inverse).view(moved.shape).movedim(-2, dim)
    if norm in ("ortho", "forward"):
        scale = math.sqrt(pairs.size(dim)) if norm == "ortho" else pairs.size(dim)
        result = result * scale if inverse else result / scale
    return torch.view_as_complex(result.to(pairs.dtype).contiguous())


def _from_real(x: Tensor, n: Any, dim: int, norm: str | None, inverse: bool) -> Tensor:
    full = _transform(x, n, dim, norm, inverse)
    return full.narrow(dim, 0, full.size(dim) // 2 + 1)


def _to_real(x: Tensor, n: Any, dim: int, norm: str | None, inverse: bool) -> Tensor:
    dim %= x.dim()
    n = 2 * (x.size(dim) - 1) if n is None else n
    half = _resized(x, dim, n // 2 + 1)
    mirrored = half.narrow(dim, 1, (n - 1) // 2).flip(dim).conj()
    return _transform(torch.cat([half, mirrored], dim), None, dim, norm, inverse).real


def _one_axis(step: Any, inverse: bool, x: Tensor, n: Any, dim: int, norm: str | None) -> Tensor:
    return step(x, n, dim, norm, inverse)


def _many_axes(last: Any, inverse: bool, x: Tensor, s: Any, dim: Any, norm: str | None) -> Tensor:
    dims = list(range(x.dim()))[-len(s) if s else 0 :] if dim is None else dim
    sizes = [None if is_constant(n) and n == -1 else n for n in s or [None] * len(dims)]
    steps = [(_transform, n, d) for n, d in zip(sizes[:-1], dims)] + [(last, sizes[-1], dims[-1])]
    for step, n, d in steps[:: -1 if last is _from_real else 1]:
        x = step(x, n, d, norm, inverse)
    return x


for _name, _how in {
    "fft": (_transform, False),
    "ifft": (_transform, True),
    "rfft": (_from_real, False),
    "ihfft": (_from_real, True),
    "irfft": (_to_real, True),
    "hfft": (_to_real, False),
}.items():
    composite(f"fft_{_name}")(functools.partial(_one_axis, *_how))
    composite(f"fft_{_name}2 fft_{_name}n")(functools.partial(_many_axes, *_how))


def _shift(sign: int, x: Tensor, dim: Any) -> Tensor:
    dims = list(range(x.dim())) if dim is None else dim
    return x.roll([sign * (x.size(d) // 2) for d in dims], dims) if dims else x


composites(
    fft_fftshift=functools.partial(_shift, 1),
    fft_ifftshift=functools.partial(_shift, -1),
    fft_fftfreq=lambda n, d: ((torch.arange(n) + n // 2) % n - n // 2).double() / (n * d),
    fft_rfftfreq=lambda n, d: torch.arange(n // 2 + 1).double() / (n * d),
)


def _frame_window(like: Tensor, n_fft: int, win_length: Any, window: Any) -> Tensor:
    length = n_fft if win_length is None else win_length
    window = (
        torch.ones(length, dtype=like.real.dtype, device=like.device) if window is None else window
    )
    return F.pad(window, ((n_fft - length) // 2, (n_fft - length + 1) // 2))


@composite("stft")
def stft(
    x: Tensor,
    n_fft: int,
    hop_length: Any,
    win_length: Any,
    window: Any,
    normalized: bool,
    onesided: Any,
    return_complex: Any,
) -> Tensor:
    frames = x.unfold(-1, n_fft, n_fft // 4 if hop_length is None else hop_length)
    frames = frames * _frame_window(x, n_fft, win_length, window)
    step = _from_real if (not frames.is_complex() if onesided is None else onesided) else _transform
    result = step(frames, None, -1, "ortho" if normalized else None, False).transpose(-1, -2)
    return (
        result
        if return_complex or (return_complex is None and frames.is_complex())
        else torch.view_as_real(result)
    )


@composite("istft")
def istft(
    x: Tensor,
    n_fft: int,
    hop_length: Any,
    win_length: Any,
    window: Any,
    center: bool,
    normalized: bool,
    onesided: Any,
    length: Any,
    return_complex: bool,
) -> Tensor:
    hop, window = (
        n_fft // 4 if hop_length is None else hop_length,
        _frame_window(x, n_fft, win_length, window),
    )
    spectra, norm = x.transpose(-1, -2), "ortho" if normalized else None
    frames = (_transform if return_complex else _to_real)(spectra, n_fft, -1, norm, True) * window
    places = (count(x, frames.size(-2))[:, None] * hop + count(x, n_fft)).flatten()
    total = n_fft + hop * (frames.size(-2) - 1)

    def overlap_add(pieces: Tensor) -> Tensor:
        if pieces.is_complex():
            return torch.complex(overlap_add(pieces.real), overlap_add(pieces.imag))
        return pieces.new_zeros(*pieces.shape[:-2], total).index_add(-1, places, pieces.flatten(-2))

    start = n_fft // 2 * center
    stop = total - start if length is None else start + length
    signal = (
        overlap_add(frames)[..., start:stop]
        / overlap_add((window * window).expand(frames.shape[-2:]))[start:stop]
    )
    return _resized(signal, signal.dim() - 1, length)
