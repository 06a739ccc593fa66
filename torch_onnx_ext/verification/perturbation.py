"""Runs PyTorch with other rounding errors and other orders of ties, to find unstable elements."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from ..signature.interception import CallInterceptor, find_tensors
from ..support import torch_adapter

# (seed, amplitude). Opposite amplitudes cross a nearby threshold from either direction.
# Seed 0 adds no rounding error, and orders ties by index as ONNX does.
_SCHEDULE = [(seed, s * size) for seed, size in enumerate((1, 1, 4, 16, 16)) for s in (-1, 1)]
_UNIT_ERROR = 2.0**-22
SORTS = frozenset({"topk", "sort", "argsort", "kthvalue", "median"})
_ACCUMULATES = re.compile(r"conv|linear$|matmul|mm$|mv$|dot$|sum$|mean$|norm$|attention|fft")
_INTERPOLATES = re.compile(r"interpolate|upsample_(?!nearest)|grid_sample")
_QUANTIZES_INPUT = re.compile(r"linear.*_dynamic$|^quantized_(lstm|gru)|^quantize_per")
# The position of the scale among the arguments.
_FAKE_QUANTIZERS = {"fake_quantize_per_tensor_affine": 1, "fused_moving_avg_obs_fake_quant": 5}
_SAMPLE_SIZE = 24


class PerturbedRuns:
    """Runs lazily, since each run is slow. ``run`` gives no results if it fails."""

    def __init__(
        self,
        run: Callable[[CallInterceptor], Sequence[torch.Tensor]],
        precision: torch.dtype | None = None,
    ) -> None:
        self._run, self._epsilon = run, torch.finfo(precision or torch.float64).eps / 2
        self._results: list[Sequence[torch.Tensor]] = []

    def iterate_results(self, output_index: int) -> Iterator[torch.Tensor]:
        for run_index, (seed, amplitude) in enumerate(_SCHEDULE):
            if run_index == len(self._results):
                self._results.append(self._run(_Perturbation(seed, amplitude, self._epsilon)))
            yield from self._results[run_index][output_index : output_index + 1]


class _Perturbation(CallInterceptor):
    def __init__(self, seed: int, amplitude: int, epsilon: float) -> None:
        super().__init__()
        self._epsilon = epsilon
        self._generator = torch.Generator().manual_seed(seed)
        self._seed, self._amplitude, self._sign = seed, amplitude, 1 if amplitude > 0 else -1

    def intercept(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if self._seed and _QUANTIZES_INPUT.search(name) and _is_writable(args[0]):
            args = args[0].clone(), *args[1:]
            self._add_rounding_error(args[0], name, False)
        result = function(*args, **kwargs)
        operands = find_tensors(args, kwargs)
        if name in SORTS and operands and not kwargs.get("stable") and "out" not in kwargs:
            if name == "argsort" or not torch.is_tensor(result):
                untied = self._break_ties(operands[0])
                other = _call_on(
                    function, args, kwargs, lambda x: untied if x is operands[0] else x
                )
                return other if name == "argsort" else type(result)((result[0], other[1]))
        elif not self._seed or not operands:
            return result
        elif getattr(result, "is_quantized", False) is True:
            return self._shift_levels(result) if operands[0].is_quantized else result
        elif len(args) > _FAKE_QUANTIZERS.get(name, len(args)):
            if not isinstance(args[0], torch.nn.Parameter):
                return self._round_differently(args[0], result, args[_FAKE_QUANTIZERS[name]])
        else:
            is_nearest = "nearest" in str(kwargs.get("mode", ""))
            interpolates = bool(_INTERPOLATES.search(name)) and not is_nearest
            for tensor in filter(_is_writable, torch_adapter.tensors_in(result)):
                if any(torch_adapter.shares_memory(tensor, operand) for operand in operands):
                    continue
                if tensor.dtype == torch.uint8 and interpolates:
                    # PyTorch's fixed-point kernels are exact to one level only.
                    tensor.copy_((tensor + self._draw_signs(tensor)).clamp(0, 255))
                elif _is_rounded(tensor, function, args, kwargs):
                    self._add_rounding_error(tensor.data, name, interpolates)
        return result

    def _draw_signs(self, like: torch.Tensor) -> torch.Tensor:
        bits = torch.randint(2, like.shape, generator=self._generator, device="cpu")
        return ((bits * 2 - 1) * self._sign).to(like.device)

    def _shift_levels(self, result: torch.Tensor) -> torch.Tensor:
        """Integer kernels differ by a level, as they round biases and multipliers differently."""
        if result.qscheme() != torch.per_tensor_affine or result.dtype == torch.qint32:
            return result
        scale = result.q_scale()
        shifted = result.dequantize() + self._draw_signs(result) * scale
        return torch.quantize_per_tensor(shifted, scale, result.q_zero_point(), result.dtype)

    def _round_differently(
        self, x: torch.Tensor, result: torch.Tensor, scale: torch.Tensor | float
    ) -> torch.Tensor:
        """Runtimes fuse fake quantization into integer kernels, which moves its thresholds."""
        if torch.as_tensor(scale).numel() > 1:
            return result
        signs = self._draw_signs(result)
        remainders = (x - result) / scale * signs
        is_near = (remainders > 0.5 - abs(self._amplitude) / 64) & (remainders < 0.51)
        return (result + is_near * signs * scale).to(result.dtype).reshape(result.shape)

    def _break_ties(self, x: torch.Tensor) -> torch.Tensor:
        count = x.numel()
        order = (
            torch.randperm(count, generator=self._generator) if self._seed else torch.arange(count)
        )
        offsets = order.reshape(x.shape).to(x.device, torch.float64) * self._sign / max(count, 1)
        wide = x.double().clamp(-1e300, 1e300)
        return wide + offsets * (wide.abs() * 1e-8 + 1e-60 if x.is_floating_point() else 0.25)

    def _add_rounding_error(self, tensor: torch.Tensor, name: str, interpolates: bool) -> None:
        scale = tensor.abs()
        if _ACCUMULATES.search(name):  # cancellation leaves the error of the larger terms
            scale = scale + _sample_elements(scale, 256).median()
        if interpolates:  # a rounded coordinate moves the result towards its neighbor
            for axis in range(2, tensor.dim()):
                scale = scale + (tensor.roll(1, axis) - tensor).abs() * (tensor.size(axis) / 8)
        size = max(_UNIT_ERROR * abs(self._amplitude), torch.finfo(tensor.dtype).eps, self._epsilon)
        error = (scale * size * self._draw_signs(tensor)).nan_to_num(0, 0, 0)
        # Integral values are counts and masks, which are exact.
        tensor += torch.where(tensor.frac() == 0, 0, error)


def _call_on(
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    convert: Callable[[torch.Tensor], torch.Tensor],
) -> Any:
    args, kwargs = torch_adapter.pytree().tree_map_only(torch.Tensor, convert, (args, kwargs))
    return function(*args, **kwargs)


def _is_writable(x: torch.Tensor) -> bool:
    is_dense = x.layout == torch.strided and not x.is_nested and not x.is_meta
    return is_dense and x.numel() > 0 and 0 not in x.stride()


def _sample_elements(x: torch.Tensor, count: int) -> torch.Tensor:
    return x.flatten()[:: max(x.numel() // count, 1) | 1]


def _is_rounded(
    result: torch.Tensor, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> bool:
    """False if the operator only selects or moves elements, which every runtime does exactly."""
    if not result.is_floating_point() or result.element_size() < 2:
        return False
    if result.element_size() == 2:  # with so few values, an operand holds any of them by chance
        wide = _call_on(
            function, args, kwargs, lambda x: x.float() if x.dtype == result.dtype else x
        )
        candidates = torch_adapter.tensors_in(wide)
        return not any(torch.equal(result.to(other.dtype), other) for other in candidates)
    operands = [x for x in find_tensors(args, kwargs) if x.is_floating_point() and _is_dense(x)]
    if len(operands) > _SAMPLE_SIZE:
        operands = [torch.cat([x.flatten().to(result) for x in operands])]
    sample = _sample_elements(result[result.frac().abs() > 0], _SAMPLE_SIZE)
    return not all(any((x == value).any() for x in operands) for value in sample.tolist())


def _is_dense(x: torch.Tensor) -> bool:
    return x.layout == torch.strided and not x.is_nested and x.element_size() > 1
