"""The operators of ``torch.ops.quantized``, whose weights are packed in native objects."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...interpreter.registry import polyfill, primitive
from ...interpreter.runtime.generators import reject
from ...interpreter.values import Value
from ...symbolics import quantization
from ..forms.table import call_symbolic, form
from .quantized import Grid, dequantize, get_codes, get_grid, probe_grid, quantize

_ops = torch.ops.quantized
_CONVOLUTION_SETTINGS = "stride padding dilation transpose output_padding groups".split()
_ENDS = "ReduceMin", "ReduceMax"
# The dynamic kernels never use a finer grid.
_MIN_DYNAMIC_SCALE = 6.1e-5


@primitive
def _unpack(vm: Any, packed: Value) -> Value:
    """The weight, the bias and any settings. One object gives the same tensors each time."""
    if id(packed := vm.resolve(packed)) not in vm.shadows:
        vm.domain.translator.settings.has_integer_kernels = True
        kind = packed._type().name()
        if kind.startswith("Embedding"):
            parts: Value = (_ops.embedding_bag_unpack(packed),)
        elif kind.startswith("Cell"):
            _, biases, _, flags, weights = packed.__getstate__()[0]
            parts = *weights, *biases, bool(flags and flags[0])
        else:
            settings = _CONVOLUTION_SETTINGS * kind.startswith("Conv")
            parts = *packed.unpack(), *(getattr(packed, name)() for name in settings)
        vm.shadows[id(packed)] = parts, packed
    return vm.shadows[id(packed)][0]


def _replace(names: str) -> Callable[[Any], Any]:
    packets = [getattr(_ops, name) for name in names.split()]
    return polyfill(*packets, *(getattr(p, name) for p in packets for name in p.overloads()))


def _define_static(names: str, function: Any, grid_index: int, has_relu_form: bool = False) -> None:
    """The scale and the zero point of the result are the arguments from ``grid_index`` on."""

    def run_layer(activate: Any, *args: Any, **kwargs: Any) -> Tensor:
        args = (*args, *[kwargs.pop(key) for key in _KEYWORDS if key in kwargs])
        x, *rest = args[:grid_index] + args[grid_index + 2 :]
        scale, zero_point = args[grid_index : grid_index + 2]
        source = x[0] if isinstance(x, list | tuple) else x
        grid = get_grid(source) if scale is None else Grid(float(scale), int(zero_point))
        result = function(dequantize(x), *[dequantize(value) for value in rest], **kwargs)
        return quantize(result if activate is None else activate(result), grid, source.dtype)

    _replace(names)(functools.partial(run_layer, None))
    if has_relu_form:
        _replace(names.replace(" ", "_relu ") + "_relu")(functools.partial(run_layer, torch.relu))


def _run_linear(x: Tensor, packed: Any) -> Tensor:
    weight, bias = _unpack(packed)
    return F.linear(x, dequantize(weight), bias)


def _run_convolution(x: Tensor, packed: Any) -> Tensor:
    weight, bias, stride, padding, dilation, is_transposed, extra, groups = _unpack(packed)
    weight, rank = dequantize(weight), x.dim() - 2
    weight = weight.squeeze(2) if weight.dim() > x.dim() else weight  # 1-d is packed as 2-d
    settings = stride[-rank:], padding[-rank:], dilation[-rank:], bool(is_transposed), extra[-rank:]
    return torch.convolution(x, weight, bias, *settings, groups)


def _run_batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, var: Any, eps: float) -> Tensor:
    return F.batch_norm(x, mean, var, weight, bias, eps=eps)


_KEYWORDS = "dim weight bias eps scale output_scale zero_point output_zero_point".split()
_define_static("linear", _run_linear, 2, True)
_define_static("conv1d conv2d conv3d", _run_convolution, 2, True)
_define_static("conv_transpose1d conv_transpose2d conv_transpose3d", _run_convolution, 2)
_define_static("batch_norm batch_norm1d batch_norm2d batch_norm3d", _run_batch_norm, 6, True)
_define_static("cat", torch.cat, 2, True)
_define_static("matmul", torch.matmul, 2)
_define_static("softmax", torch.softmax, 2)
_define_static("hardswish", F.hardswish, 1)
_define_static("sigmoid", torch.sigmoid, 1)
_define_static("elu", F.elu, 1)
_define_static("celu", F.celu, 1)
_define_static("prelu", F.prelu, 2)
_define_static("leaky_relu", lambda x, slope, _: F.leaky_relu(x, slope), 3)
_define_static("layer_norm", F.layer_norm, 5)
_define_static("group_norm", F.group_norm, 5)
_define_static(
    "instance_norm", lambda x, w, b, eps: F.instance_norm(x, None, None, w, b, eps=eps), 4
)
_replace("relu6")(lambda x, inplace=False: F.hardtanh(x, 0.0, 6.0, inplace))


def _define_arithmetic(name: str, function: Any) -> None:
    @_replace(name)
    def compute(a: Any, b: Any, scale: Any = None, zero_point: Any = None) -> Tensor:
        grid = probe_grid(packet, a, b) if scale is None else Grid(float(scale), int(zero_point))
        result = function(dequantize(a), dequantize(b))
        dtype = (a if isinstance(a, Tensor) else b).dtype
        return quantize(result.relu() if name.endswith("relu") else result, grid, dtype)

    packet = getattr(_ops, name)


for _suffix in ("", "_relu", "_scalar", "_scalar_relu"):
    _define_arithmetic(f"add{_suffix}", operator.add)
    _define_arithmetic(f"mul{_suffix}", operator.mul)


def _choose_grid(x: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
    """The range of ``x`` and 0, in ``step_count`` steps."""
    values = torch.cat([x.flatten(), x.new_zeros(1)])
    low, high = (call_symbolic(quantization.find_extreme, x.dtype, 0, values, end) for end in _ENDS)
    scale = (high.double() - low.double()) / step_count
    zero_point = (-low / scale).round().clamp(0, step_count).masked_fill(scale == 0, 0)
    return scale.clamp(min=_MIN_DYNAMIC_SCALE).float(), zero_point.to(torch.uint8)


@form("quantize_per_tensor_dynamic")
def _quantize_dynamically(x: Tensor, dtype: torch.dtype, reduce_range: bool) -> Tensor:
    if dtype != torch.quint8:
        reject(f"dynamic quantization to {dtype} has no translation")
    scale, zero_point = _choose_grid(x, 127 if reduce_range else 255)
    return quantize(x, Grid(scale.item(), zero_point.item()), dtype)


@_replace("linear_dynamic linear_dynamic_fp16")
def _run_dynamic_linear(x: Tensor, packed: Any, reduce_range: bool = False) -> Tensor:
    weight, bias = _unpack(packed)
    if not weight.is_quantized:
        return F.linear(x, weight.half().float(), bias)
    is_reduced = reduce_range and torch.backends.quantized.engine != "qnnpack"
    arguments = x, *_choose_grid(x, 127 if is_reduced else 255), get_codes(weight).T
    result = call_symbolic(
        quantization.multiply_codes, torch.float32, x.dim(), *arguments, *get_grid(weight)[:2]
    )
    return result if bias is None else result + bias


_replace("linear_relu_dynamic linear_relu_dynamic_fp16")(
    lambda *args, **kwargs: _run_dynamic_linear(*args, **kwargs).relu()
)


def _read_rows(packed: Any, indices: Any) -> Tensor:
    (weight,) = _unpack(packed)
    scales, zero_points, _ = get_grid(weight)
    scales, zero_points = scales[indices, None].float(), zero_points[indices, None].float()
    return (get_codes(weight)[indices].float() - zero_points) * scales


_replace("embedding_byte")(
    lambda packed, indices, pruned_weights=False: _read_rows(packed, indices)
)


@_replace("embedding_bag_byte")
def _sum_bags(
    packed: Any, indices: Tensor, offsets: Any, _: bool, mode: int, is_pruned: bool, *rest: Any
) -> Tensor:
    weights, _, includes_last = rest
    if mode or is_pruned:
        reject("a quantized EmbeddingBag is pruned, or does not sum")
    positions = torch.arange(indices.numel(), dtype=indices.dtype).view(indices.shape)
    options = {"per_sample_weights": weights, "include_last_offset": includes_last}
    return F.embedding_bag(
        positions, _read_rows(packed, indices.flatten()), offsets, mode="sum", **options
    )


def _step_lstm(fed: Tensor, kept: Tensor, state: Any) -> Any:
    write, forget, new, read = (fed + kept).unflatten(-1, (4, -1)).unbind(-2)
    memory = forget.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return read.sigmoid() * memory.tanh(), memory


def _step_gru(fed: Tensor, kept: Tensor, state: Any) -> Any:
    fed, kept = [x.unflatten(-1, (3, -1)).unbind(-2) for x in (fed, kept)]
    reset, update = (fed[0] + kept[0]).sigmoid(), (fed[1] + kept[1]).sigmoid()
    new = (fed[2] + reset * kept[2]).tanh()
    return (new + update * (state[0] - new),)


def _run_direction(step: Any, x: Tensor, state: Any, cell: Any) -> Any:
    input_weight, hidden_weight, *_, reduce_range = _unpack(cell)
    outputs = []
    for fed in _run_dynamic_linear(x, input_weight, reduce_range):
        state = step(fed, _run_dynamic_linear(state[0], hidden_weight, reduce_range), state)
        outputs.append(state[0])
    return torch.stack(outputs), state


def _run_recurrent(
    step: Any, x: Tensor, initial: Any, cells: Any, *settings: Any, **options: Any
) -> Any:
    if isinstance(initial, Tensor) and not initial.is_floating_point():
        reject("a quantized recurrent layer is given a packed sequence")
    _, layer_count, _, _, is_bidirectional, is_batch_first = settings
    initial = (initial,) if isinstance(initial, Tensor) else initial
    x = x.transpose(0, 1) if is_batch_first else x
    finals: list[Any] = []
    for _ in range(layer_count):
        directions = []
        for is_reversed in (False, True)[: 1 + is_bidirectional]:
            state = tuple([part[len(finals)] for part in initial])
            y, state = _run_direction(
                step, x.flip(0) if is_reversed else x, state, cells[len(finals)]
            )
            directions.append(y.flip(0) if is_reversed else y)
            finals.append(state)
        x = torch.cat(directions, -1)
    return x.transpose(0, 1) if is_batch_first else x, *[torch.stack(c) for c in zip(*finals)]


def _run_cell(
    step: Any, x: Tensor, state: Any, input_weight: Any, hidden_weight: Any, *_: Any
) -> Any:
    state = (state,) if isinstance(state, Tensor) else state
    fed = _run_dynamic_linear(x, input_weight, True)
    state = step(fed, _run_dynamic_linear(state[0], hidden_weight, True), state)
    return state if len(state) > 1 else state[0]


polyfill(torch.quantized_lstm)(functools.partial(_run_recurrent, _step_lstm))  # type: ignore[attr-defined]
polyfill(torch.quantized_gru)(functools.partial(_run_recurrent, _step_gru))  # type: ignore[attr-defined]
_replace("quantized_lstm_cell_dynamic")(functools.partial(_run_cell, _step_lstm))
_replace("quantized_gru_cell_dynamic")(functools.partial(_run_cell, _step_gru))
