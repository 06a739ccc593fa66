"""Compares one tensor with PyTorch's, element by element."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
import torch

from ..runtimes import to_onnx_layout

# What the option `dtype` converts between.
FLOAT_DTYPES = (torch.float32, torch.float16, torch.bfloat16)
_AUTOMATIC_RTOL = {
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
    torch.float32: 2e-4,
    torch.float64: 1e-5,
}
_FLOAT8_RTOL = 0.2
# The documented (rtol, atol) of torch.testing.assert_close.
_TORCH_TESTING_DEFAULTS = {
    torch.float16: (1e-3, 1e-5),
    torch.bfloat16: (1.6e-2, 1e-5),
    torch.float32: (1.3e-6, 1e-5),
    torch.float64: (1e-7, 1e-7),
}


@dataclass(frozen=True)
class Tolerance:
    """As in ``torch.testing``. With neither given, ``atol`` scales with the expected values."""

    rtol: float | None = None
    atol: float | None = None
    # The dtype that the file has been converted to.
    precision: torch.dtype | None = None

    @property
    def is_automatic(self) -> bool:
        return self.rtol is None and self.atol is None

    @property
    def coarsest_rtol(self) -> float:
        return _AUTOMATIC_RTOL[self.precision] if self.precision else 0

    def compute_limits(self, expected: np.ndarray, dtype: torch.dtype) -> np.ndarray:
        """The largest acceptable error of each element."""
        if self.is_automatic and not dtype.is_floating_point:
            return np.zeros(())
        magnitudes = np.abs(expected if dtype.is_floating_point else expected.astype(float))
        if self.is_automatic:
            rtol = max(_AUTOMATIC_RTOL.get(dtype, _FLOAT8_RTOL), self.coarsest_rtol)
            # Masked entries such as -1e9 must not widen the tolerance for the others.
            sample = magnitudes.ravel()[:: max(magnitudes.size // 2048, 1)]
            sample = sample[(sample < 1e4) & (sample > 0)]
            atol = rtol * max(float(np.sqrt(np.mean(sample**2))) if sample.size else 0, 1e-3)
        else:
            rtol, atol = _TORCH_TESTING_DEFAULTS.get(dtype, (0, 0))
            rtol = rtol if self.rtol is None else self.rtol
            atol = atol if self.atol is None else self.atol
        with np.errstate(all="ignore"):
            return atol + rtol * magnitudes


class Verdict(Enum):
    CLOSE = auto()
    UNSTABLE = auto()  # it differs only in elements that PyTorch's own perturbed runs change
    INCONCLUSIVE = auto()  # those runs are too few to find all of the unstable elements
    DIFFERENT = auto()


@dataclass(frozen=True)
class TensorComparison:
    """``sufficient_atol`` is an ``atol`` that accepts the tensor, if there is one."""

    verdict: Verdict
    max_error: float = 0.0
    description: str = ""
    sufficient_atol: float | None = None


def compare_tensors(
    actual: torch.Tensor,
    expected: torch.Tensor,
    tolerance: Tolerance,
    perturbed_results: Iterable[torch.Tensor],
) -> TensorComparison:
    """``perturbed_results`` are PyTorch's under other rounding errors; they are read on demand."""
    dtype = to_onnx_layout(expected).dtype
    if actual.dtype != dtype and not (
        actual.dtype == tolerance.precision and dtype in FLOAT_DTYPES
    ):
        description = f"is {actual.dtype} in the file and {dtype} in PyTorch"
        return TensorComparison(Verdict.DIFFERENT, description=description)
    actual_array, expected_array = to_array(actual), to_array(expected)
    limits = tolerance.compute_limits(expected_array, dtype)
    errors = compute_errors(actual_array, expected_array)
    is_outside = exceeds(errors, limits)
    max_error = float(errors.max(initial=0))
    if actual_array.shape != expected_array.shape:
        shapes = list(actual_array.shape), list(expected_array.shape)
        description = f"has shape {shapes[0]} in the file and {shapes[1]} in PyTorch"
        max_error = np.inf
    elif is_outside.any():
        count = f"{is_outside.sum()} of {errors.size} elements"
        description = f"differs from PyTorch's by up to {max_error:.3g}, in {count}"
    else:
        return TensorComparison(Verdict.CLOSE, max_error)
    verdict = Verdict.DIFFERENT
    if tolerance.is_automatic and actual_array.ndim == expected_array.ndim:
        instability = _Instability(expected_array, limits)
        for result in perturbed_results:
            instability.add_result(to_array(result))
            if (verdict := instability.judge(actual_array.shape, errors)) is Verdict.UNSTABLE:
                break
    finite_error = float(errors[np.isfinite(errors)].max(initial=0))
    return TensorComparison(
        verdict, finite_error, description, max_error if np.isfinite(max_error) else None
    )


class _Instability:
    """How far each element and each dimension of a result moves between perturbed runs."""

    def __init__(self, expected: np.ndarray, limits: np.ndarray) -> None:
        self._expected, self._limits = expected, limits
        self._deviations = np.zeros(expected.shape)
        self._change_counts = np.zeros(expected.shape, np.uint8)
        self._shape_deviations = np.zeros(expected.ndim, int)
        # A few runs underestimate a continuous spread.
        self._margin = 2 if expected.dtype.kind == "f" else 1

    def add_result(self, result: np.ndarray) -> None:
        if result.ndim == self._expected.ndim:
            deviations = compute_errors(result, self._expected)
            self._deviations = np.maximum(self._deviations, deviations)
            self._change_counts += exceeds(deviations, self._limits)
            shape_deviations = np.abs(np.subtract(result.shape, self._expected.shape))
            self._shape_deviations = np.maximum(self._shape_deviations, shape_deviations)

    def judge(self, shape: tuple[int, ...], errors: np.ndarray) -> Verdict:
        if (np.abs(np.subtract(shape, self._expected.shape)) > self._shape_deviations).any():
            return Verdict.DIFFERENT
        # An unstable element may take the value of any other, as when two ties swap.
        largest = self._deviations[np.isfinite(self._deviations)].max(initial=0)
        deviations = np.maximum(self._deviations, largest * (self._change_counts > 0))
        is_unexplained = exceeds(errors, self._limits + self._margin * deviations)
        is_unexplained &= np.isfinite(deviations)
        if not is_unexplained.any():
            return Verdict.UNSTABLE
        # Elements that changed in one run only estimate how many no run has changed yet.
        undiscovered_count = (self._change_counts == 1).sum() / 2
        return (
            Verdict.INCONCLUSIVE
            if is_unexplained.sum() <= undiscovered_count
            else Verdict.DIFFERENT
        )


def to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = to_onnx_layout(tensor)
    is_narrow = tensor.is_floating_point() and tensor.element_size() < 4
    return (tensor.float() if is_narrow else tensor).numpy()


def compute_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """In the shape of ``expected``. Infinite where an element is missing, or only one is NaN."""
    if actual.shape != expected.shape:
        errors = np.full(expected.shape, np.inf)
        if actual.ndim == expected.ndim:
            overlap = tuple(map(slice, np.minimum(actual.shape, expected.shape)))
            errors[overlap] = compute_errors(actual[overlap], expected[overlap])
        return errors
    if expected.dtype.kind != "f":  # float64 cannot tell large integers apart
        distances = np.abs(actual.astype(float) - expected.astype(float))
        return np.asarray((actual != expected) * np.maximum(distances, 1))
    with np.errstate(all="ignore"):
        errors = np.asarray(np.abs(actual - expected))
    if np.isfinite(errors).all():
        return errors
    is_equal = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    return np.where(is_equal, 0, np.nan_to_num(errors, nan=np.inf, posinf=np.inf))


def exceeds(errors: np.ndarray, limits: np.ndarray) -> np.ndarray:
    return (errors > limits) | np.isinf(errors)
