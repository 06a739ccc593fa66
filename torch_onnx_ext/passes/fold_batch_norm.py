"""Folds per-channel scales and shifts into the convolution or Gemm before them."""

from typing import Any

import numpy as np
import onnx_ir as ir

from .fold_weights import is_constant, lazy, remove_unused_initializers

_FLOATS = (ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.FLOAT16)


def fold_batch_norm(graph: ir.Graph) -> None:
    with np.errstate(all="ignore"):
        for layer in list(graph.all_nodes()):
            if (axis := _channel_axis(layer)) is not None:
                _fold_consumers(graph, layer, axis)
    remove_unused_initializers(graph)


def _fold_consumers(graph: ir.Graph, layer: Any, axis: int) -> None:
    """Composes the whole chain first, so that the weight is scaled and rounded once."""
    weight, output = layer.inputs[1], layer.outputs[0]
    channels = weight.shape[axis]
    scale, bias, peaks = None, np.zeros(channels), None
    while (node := _get_sole_consumer(output)) and (affine := _as_affine(node, channels)):
        if peaks is None:
            peaks = _measure_channel_peaks(weight, axis)
            bias = bias + _double(layer.inputs[2]) if len(layer.inputs) > 2 else bias
        next_scale = affine[0] if scale is None else scale * affine[0]
        next_bias = bias * affine[0] + affine[1]
        if not _is_representable(peaks, next_scale, next_bias, weight.dtype.numpy()):
            break
        scale, bias = next_scale, next_bias
        name = node.outputs[0].name
        node.outputs[0].replace_all_uses_with(output, replace_graph_outputs=True)
        node.graph.remove(node, safe=True)
        if output.is_graph_output():
            output.name = name
    if scale is not None:
        _replace_parameters(graph, layer, axis, scale, bias)


def _get_sole_consumer(value: Any) -> Any:
    if len(value.uses()) != 1 or value.is_graph_output():
        return None
    ((node, index),) = value.uses()
    if node.op_type not in ("BatchNormalization", "Mul", "Add") or node.domain:
        return None
    is_local = node.graph is value.producer().graph and index == 0 and len(node.outputs) == 1
    return node if is_local and all(map(is_constant, node.inputs[1:])) else None


def _measure_channel_peaks(weight: Any, axis: int) -> np.ndarray:
    array = weight.const_value.numpy()
    others = tuple(index for index in range(array.ndim) if index != axis)
    peaks = np.maximum(array.max(others, initial=0), -array.min(others, initial=0))
    return peaks.astype(np.float64)


def _is_representable(peaks: np.ndarray, scale: np.ndarray, bias: np.ndarray, dtype: Any) -> bool:
    """No parameter overflows, and no channel's weights underflow."""
    limits, factor_limits = np.finfo(dtype), np.finfo(np.promote_types(dtype, np.float32))
    scale = np.abs(scale)
    in_range = (limits.tiny <= peaks * scale) & (peaks * scale <= limits.max)
    in_range &= (factor_limits.tiny <= scale) & (scale <= factor_limits.max)
    is_zero = np.isfinite(peaks) & (scale <= factor_limits.max) & ((peaks == 0) | (scale == 0))
    return bool(((in_range | is_zero) & (np.abs(bias) <= limits.max)).all())


def _channel_axis(layer: ir.Node) -> int | None:
    """The axis of the weight that runs over output channels, if the weight is the layer's own."""
    attribute = layer.attributes.get
    if layer.domain or layer.op_type not in ("Conv", "ConvTranspose", "Gemm"):
        return None
    weight: Any = layer.inputs[1]
    if not all(map(is_constant, layer.inputs[1:])) or len(weight.uses()) > 1:
        return None
    if weight.dtype not in _FLOATS or weight.is_graph_output():
        return None
    if layer.op_type == "Gemm":
        plain = attribute("beta") is None and all(len(v.shape) == 1 for v in layer.inputs[2:])  # type: ignore[union-attr, arg-type]
        return 1 - layer.attributes.get_int("transB", 0) if plain else None
    if layer.op_type == "ConvTranspose":
        return 1 if layer.attributes.get_int("group", 1) == 1 else None
    return 0


def _as_affine(node: Any, channels: int) -> tuple[np.ndarray, np.ndarray] | None:
    shape, rank = tuple(node.inputs[1].shape), node.inputs[0].shape and len(node.inputs[0].shape)
    if node.op_type == "BatchNormalization":
        if node.attributes.get_int("training_mode", 0) or shape != (channels,):
            return None
        scale, shift, mean, variance = (_double(value) for value in node.inputs[1:])
        scale = scale / np.sqrt(variance + node.attributes.get_float("epsilon", 1e-5))
        affine = scale, shift - mean * scale
    elif rank and (1,) * (rank - len(shape)) + shape == (1, channels) + (1,) * (rank - 2):
        values = _double(node.inputs[1]).ravel()
        affine = (values, 0 * values) if node.op_type == "Mul" else (np.ones(channels), values)
    else:
        return None
    return affine if np.isfinite(affine).all() else None


def _double(value: Any) -> np.ndarray:
    return value.const_value.numpy().astype(np.float64)


def _replace_parameters(
    graph: ir.Graph, layer: Any, axis: int, scale: np.ndarray, bias: np.ndarray
) -> None:
    weight = layer.inputs[1]
    tensor, dtype = weight.const_value, weight.dtype.numpy()
    factor = scale.reshape([-1 if i == axis else 1 for i in range(len(weight.shape))])
    factor = factor.astype(np.promote_types(dtype, np.float32))
    weight.const_value = lazy(weight, lambda: (tensor.numpy() * factor).astype(dtype, copy=False))
    name = f"{weight.name}.bias"
    while name in graph.initializers:
        name += "_"
    value = ir.Value(name=name, type=weight.type, shape=ir.Shape(bias.shape))
    value.const_value = ir.Tensor(bias.astype(dtype))
    graph.initializers.add(value)
    layer.resize_inputs(3)
    layer.replace_input_with(2, value)
