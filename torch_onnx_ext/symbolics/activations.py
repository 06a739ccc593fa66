"""Activations that ONNX has an operator for."""

import math
from typing import Any

from ..errors import Unsupported
from ..shapes.graph import DType, Term
from ..shapes.real import apply
from .context import Context
from .elementwise import clamp
from .lookup import symbolic


@symbolic("gelu")
def gelu(g: Context, x: Term, approximate: str = "none") -> Term:
    if g.opset >= 20 and x.dtype != DType.DOUBLE:
        return g.op("Gelu", x, approximate=approximate)
    if approximate == "tanh":
        inner = g.op("Add", x, g.op("Mul", g.op("Pow", x, 3), 0.044715))
        curve = g.op("Tanh", g.op("Mul", inner, math.sqrt(2 / math.pi)))
    else:
        curve = g.op("Erf", g.op("Div", x, math.sqrt(2)))
    return g.op("Mul", g.op("Mul", x, g.op("Add", curve, 1)), 0.5)


@symbolic("silu")
def silu(g: Context, x: Term) -> Term:
    return g.op("Mul", x, g.op("Sigmoid", x))


@symbolic("hardsigmoid")
def hardsigmoid(g: Context, x: Term) -> Term:
    return g.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@symbolic("hardswish")
def hardswish(g: Context, x: Term) -> Term:
    return g.op("HardSwish", x) if g.opset >= 14 else g.op("Mul", x, hardsigmoid(g, x))


@symbolic("hardtanh relu6")
def hardtanh(g: Context, x: Term, min_val: Any = 0, max_val: Any = 6) -> Term:
    return clamp(g, x, min_val, max_val)


@symbolic("leaky_relu")
def leaky_relu(g: Context, x: Term, negative_slope: float) -> Term:
    return g.op("LeakyRelu", x, alpha=float(negative_slope))


@symbolic("prelu")
def prelu(g: Context, x: Term, weight: Term) -> Term:
    return g.op("PRelu", x, g.reshape(weight, [weight.numel, *[1] * (x.rank - 2)][: x.rank]))


@symbolic("elu")
def elu(g: Context, x: Term, alpha: float, scale: float, input_scale: float) -> Term:
    if input_scale != 1:
        raise Unsupported
    return g.op("Mul", g.op("Elu", x, alpha=float(alpha)), scale)


@symbolic("selu")
def selu(g: Context, x: Term) -> Term:
    return g.op("Selu", x)


@symbolic("softplus")
def softplus(g: Context, x: Term, beta: Any = 1, threshold: Any = 20) -> Term:
    scaled = g.op("Mul", x, beta)
    smooth = g.op("Div", g.op("Softplus", scaled), beta)
    if threshold >= 20:  # from there on the two are equal to within rounding
        return smooth
    return g.op("Where", g.op("Greater", scaled, threshold), x, smooth)


@symbolic("mish")
def mish(g: Context, x: Term) -> Term:
    return g.op("Mul", x, g.op("Tanh", g.op("Softplus", x)))


def _along(g: Context, op: str, x: Term, dim: int) -> Term:
    x = g.cast(x)
    if not x.rank:
        return g.squeeze(_along(g, op, g.unsqueeze(x, 0), 0), 0)
    if g.opset >= 13:
        return g.op(op, x, axis=-1 if dim % x.rank == x.rank - 1 else dim % x.rank)
    # Before opset 13 the operator works on everything from the axis on.
    return g.swap(g.op(op, g.swap(x, dim, -1), axis=x.rank - 1), dim, -1)


@symbolic("softmax _softmax special_softmax")
def softmax(g: Context, x: Term, dim: int) -> Term:
    return _along(g, "Softmax", x, dim)


@symbolic("log_softmax _log_softmax special_log_softmax")
def log_softmax(g: Context, x: Term, dim: int) -> Term:
    if g.dtype != DType.DOUBLE:
        return _along(g, "LogSoftmax", x, dim)
    # onnxruntime's float64 kernel returns finite values for a row that holds NaN or infinity.
    shifted = g.op("Sub", g.cast(x), g.reduce("ReduceMax", g.cast(x), [dim], keep=True))
    total = g.reduce("ReduceSum", g.op("Exp", shifted), [dim], keep=True)
    return g.op("Sub", shifted, g.op("Log", total))


@symbolic("dropout")
def dropout(g: Context, x: Term, p: float, train: bool = True) -> Term:
    if not train or p == 0:
        return x
    if p == 1:
        return g.op("Mul", x, 0)
    # onnxruntime's optimizer deletes a Dropout between two nodes, even in training mode.
    noise = g.op("RandomUniformLike", g.cast(x, DType.FLOAT))
    scaled = g.op("Mul", x, apply("div", 1, apply("sub", 1, p)))
    return g.op("Where", g.op("Less", noise, p), g.cast(0, x.dtype), scaled)
