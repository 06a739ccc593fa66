"""Functions whose onnxruntime kernels stop at float32, from those that have a float64 kernel."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from .shaping import along
from .table import composite, composites

# Beyond this, adding 1 to the square of a float64 does not change it.
_LARGE = 1e9
_SELU_ALPHA, _SELU_SCALE = 1.6732632423543772, 1.0507009873554805


@composite("atan arctan")
def atan(x: Tensor) -> Tensor:
    """Corrects the float32 angle by the tangent of its error, which is small enough to equal it."""
    angle, x = x.float().atan().double(), x.clamp(-1e300, 1e300)
    sine, cosine = angle.sin(), angle.cos()
    return angle + (x * cosine - sine) / (cosine + x * sine)


@composite("asin arcsin")
def asin(x: Tensor) -> Tensor:
    return (x / ((1 - x) * (1 + x)).sqrt()).atan()


@composite("acos arccos")
def acos(x: Tensor) -> Tensor:
    return 2 * ((1 - x) / (1 + x)).sqrt().atan()


@composite("cosh")
def cosh(x: Tensor) -> Tensor:
    root = (x.abs() / 2).exp()  # exp(x) overflows before cosh(x) does
    return root / 2 * root + 0.5 / root / root


@composite("asinh arcsinh")
def asinh(x: Tensor) -> Tensor:
    magnitude = x.abs()
    moderate = (magnitude + x * x / (1 + (1 + x * x).sqrt())).log1p()
    return x.sign() * torch.where(magnitude > _LARGE, magnitude.log() + math.log(2), moderate)


@composite("acosh arccosh")
def acosh(x: Tensor) -> Tensor:
    moderate = (x - 1 + (x - 1).sqrt() * (x + 1).sqrt()).log1p()
    return torch.where(x > _LARGE, x.log() + math.log(2), moderate)


@composite("gelu")
def gelu(x: Tensor) -> Tensor:
    return x * 0.5 * (1 + (x * math.sqrt(0.5)).erf())


@composite("softplus")
def softplus(x: Tensor, beta: float, threshold: float) -> Tensor:
    return torch.where(x * beta > threshold, x, (x * beta).exp().log1p() / beta)


@composite("prelu")
def prelu(x: Tensor, weight: Tensor) -> Tensor:
    slope = along(weight.flatten(), 1, x.dim()) if x.dim() > 1 else weight.reshape(())
    return torch.where(x > 0, x, x * slope)


composites(
    tan=lambda x: x.sin() / x.cos(),
    sinh=lambda x: x.tanh() * x.cosh(),
    atanh=lambda x: (x.log1p() - (-x).log1p()) / 2,
    arctanh=lambda x: x.atanh(),
    selu=lambda x: _SELU_SCALE * F.elu(x, _SELU_ALPHA),
    hardsigmoid=lambda x: (x + 3).clamp(0, 6) / 6,
    hardswish=lambda x: x * (x + 3).clamp(0, 6) / 6,
    mish=lambda x: x * x.exp().log1p().tanh(),
)
