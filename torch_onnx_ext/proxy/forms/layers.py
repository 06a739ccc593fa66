"""Layers in terms of the operators that have translations."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...composites.statistics import corrcoef, cov, slopes
from ...composites.table import is_constant
from ...interpreter.registry import polyfill
from ...interpreter.runtime.generators import reject
from ...support import torch_adapter
from ...support.binding import per_axis
from .table import call_directly, form

_convolve = torch_adapter.builtin("convolution")


@form("convolution")
def _run_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    transposed: bool,
    output_padding: Any,
    groups: Any,
) -> Tensor:
    count = weight.dim() - 2
    stride, dilation = per_axis(stride, count), per_axis(dilation, count)
    if isinstance(padding, str):
        spans = [d * (k - 1) * (padding == "same") for d, k in zip(dilation, weight.shape[2:])]
        x = F.pad(x, [pad for span in reversed(spans) for pad in (0, span % 2)])
        padding = [span // 2 for span in spans]
    is_batched = x.dim() == weight.dim()
    settings = (
        stride,
        per_axis(padding, count),
        dilation,
        transposed,
        per_axis(output_padding, count),
    )
    result = _convolve(
        x if is_batched else x.unsqueeze(0),
        weight,
        bias,
        *settings,
        groups,
        False,
        False,
        True,
        True,
    )
    return result if is_batched else result.squeeze(0)


@form("conv1d conv2d conv3d")
def _run_conv(
    x: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, dilation: Any, groups: Any
) -> Tensor:
    return _run_convolution(x, weight, bias, stride, padding, dilation, False, 0, groups)


@form("conv_transpose1d conv_transpose2d conv_transpose3d")
def _run_conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: Any,
    dilation: Any,
) -> Tensor:
    return _run_convolution(
        x, weight, bias, stride, padding, dilation, True, output_padding, groups
    )


@form("lstm_cell")
def _run_lstm_cell(x: Tensor, state: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any) -> Any:
    write, forget, new, read = (F.linear(x, w_ih, b_ih) + F.linear(state[0], w_hh, b_hh)).chunk(
        4, 1
    )
    memory = forget.sigmoid() * state[1] + write.sigmoid() * new.tanh()
    return read.sigmoid() * memory.tanh(), memory


@form("gru_cell")
def _run_gru_cell(
    x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> Tensor:
    sizes = [2 * w_hh.size(1), w_hh.size(1)]
    fed_gates, fed_new = F.linear(x, w_ih, b_ih).split(sizes, 1)
    kept_gates, kept_new = F.linear(hidden, w_hh, b_hh).split(sizes, 1)
    reset, update = (fed_gates + kept_gates).sigmoid().chunk(2, 1)
    new = (fed_new + reset * kept_new).tanh()
    return new + update * (hidden - new)


def _run_rnn_cell(
    activate: Any, x: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any, b_hh: Any
) -> Tensor:
    return activate(F.linear(x, w_ih, b_ih) + F.linear(hidden, w_hh, b_hh))


form("rnn_tanh_cell")(functools.partial(_run_rnn_cell, torch.tanh))
form("rnn_relu_cell")(functools.partial(_run_rnn_cell, torch.relu))


# Their rank depends on a size, which a composite's cannot.
form("cov")(cov)
form("corrcoef")(corrcoef)


@form("torchvision::roi_align torchvision::roi_pool", takes_operator=True)
def _pool_regions(operator: Any, arguments: dict[str, Any]) -> Any:
    """ONNX takes the scale as an attribute, so a symbolic one is applied to the boxes."""
    x, boxes, scale, *rest = arguments.values()
    if not is_constant(scale):
        boxes, scale = torch.cat([boxes[:, :1], boxes[:, 1:] * scale], 1), 1.0
    return call_directly(operator.function, x, boxes, scale, *rest)


@form("fused_moving_avg_obs_fake_quant")
def _observe_and_quantize(x: Tensor, observes: Tensor, quantizes: Tensor, *rest: Any) -> Tensor:
    _, _, scale, zero_point, _, low, high, axis, is_per_channel, _ = rest
    if observes:
        reject("an observer still updates its range; apply disable_observer to the model")
    if not quantizes:
        return x.clone()
    if is_per_channel:
        return torch.fake_quantize_per_channel_affine(x, scale, zero_point, axis, low, high)
    return torch.fake_quantize_per_tensor_affine(x, scale, zero_point, low, high)


@form("torchaudio::_lfilter_core_loop")
def _filter_recursively(signal: Tensor, coefficients: Tensor, padded: Tensor) -> None:
    """Writes each output sample from the earlier ones. ``coefficients`` has the oldest first."""
    order, samples = coefficients.size(1), []
    history = padded[..., : order - 1].clone()
    for index in range(signal.size(2)):
        sample = signal[..., index] - (history * coefficients[:, :-1]).sum(-1)
        history = torch.cat([history, sample[..., None]], -1)[..., 1:]
        samples.append(sample)
    if samples:
        padded[..., order - 1 :] = torch.stack(samples, -1)


@polyfill(torch.gradient)
def _estimate_gradient(
    input: Tensor, spacing: Any = 1, dim: Any = None, edge_order: int = 1
) -> Any:
    dims = range(input.dim()) if dim is None else per_axis(dim, 1)
    steps = per_axis(1 if spacing is None else spacing, len(dims))
    return tuple(
        [slopes(input.movedim(d, -1), s, edge_order).movedim(-1, d) for d, s in zip(dims, steps)]
    )


@polyfill(torch_adapter.builtin("C._infer_size"), torch.broadcast_shapes)
def _broadcast_shapes(*shapes: Any) -> Any:
    tensors = [torch.zeros(()).expand(shape) for shape in shapes] or [torch.zeros(())]
    return torch.broadcast_tensors(*tensors)[0].shape
