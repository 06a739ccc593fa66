"""Normalisation from batch statistics, embedding bags, projected LSTMs and losses."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .shaping import along, count
from .table import composite, composites


def _standardised(x: Tensor, axes: list[int], eps: float) -> tuple[Tensor, Tensor, Tensor]:
    variance, mean = torch.var_mean(x, axes, correction=0, keepdim=True)
    scale = (variance + eps).rsqrt()
    return (x - mean) * scale, mean, scale


def _affine(x: Tensor, weight: Any, bias: Any, dim: int | None = 1) -> Tensor:
    weight, bias = (
        t if t is None or dim is None else along(t, dim, x.dim()) for t in (weight, bias)
    )
    x = x if weight is None else x * weight
    return x if bias is None else x + bias


@composite("native_batch_norm _native_batch_norm_legit")
def native_batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    training: bool,
    eps: float,
    running_mean: Any = None,
    running_var: Any = None,
) -> Any:
    if not training:
        scale = (running_var + eps).rsqrt()
        return (
            _affine(_affine(x, scale, -running_mean * scale), weight, bias),
            x.new_empty(0),
            x.new_empty(0),
        )
    result, mean, scale = _standardised(x, [0, *range(2, x.dim())], eps)
    return _affine(result, weight, bias), mean.flatten(), scale.flatten()


@composite("batch_norm")
def batch_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    eps: float,
) -> Tensor:
    return native_batch_norm(x, weight, bias, training, eps, running_mean, running_var)[0]


@composite("instance_norm")
def instance_norm(
    x: Tensor,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    use_input_stats: bool,
    eps: float,
) -> Tensor:
    if use_input_stats:
        return _affine(
            _standardised(x.unsqueeze(-1), list(range(2, x.dim() + 1)), eps)[0][..., 0],
            weight,
            bias,
        )
    return F.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


@composite("native_layer_norm")
def native_layer_norm(
    x: Tensor, normalized_shape: list[int], weight: Any, bias: Any, eps: float
) -> Any:
    result, mean, scale = _standardised(x, list(range(-len(normalized_shape), 0)), eps)
    return _affine(result, weight, bias, None), mean, scale


@composite("native_group_norm")
def native_group_norm(
    x: Tensor, weight: Any, bias: Any, N: int, C: int, HxW: int, group: int, eps: float
) -> Any:
    result, mean, scale = _standardised(x.reshape(N, group, C // group * HxW), [2], eps)
    return _affine(result.reshape(x.shape), weight, bias), mean[..., 0], scale[..., 0]


@composite("group_norm")
def group_norm(x: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Tensor:
    batch_size, channel_count, area = x.size(0), x.size(1), math.prod(x.shape[2:])
    return native_group_norm(x, weight, bias, batch_size, channel_count, area, num_groups, eps)[0]


@composite("embedding_renorm")
def embedding_renorm(x: Tensor, indices: Tensor, max_norm: float, norm_type: float) -> Tensor:
    rows = indices.flatten().long()
    return x.index_copy(0, rows, x[rows].renorm(norm_type, 0, max_norm))


@composite("embedding_bag")
def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    mode: int,
    per_sample_weights: Any,
    include_last_offset: bool,
    padding_idx: Any = None,
) -> Tensor:
    bags = offsets.size(0) - include_last_offset
    bag = torch.searchsorted(offsets.long(), count(indices, indices.size(0)), right=True) - 1
    bag = bag % (bags + 1)  # an index that no offset precedes goes to a spare bag
    if padding_idx is not None:  # and so does padding
        bag = bag.masked_fill(indices == padding_idx % weight.size(0), bags)
    rows = (
        weight[indices]
        if per_sample_weights is None
        else weight[indices] * per_sample_weights[:, None]
    )
    blank, where = rows.new_zeros(bags + 1, rows.size(1)), bag[:, None].expand(rows.shape)
    return blank.scatter_reduce(0, where, rows, ("sum", "mean", "amax")[mode], include_self=False)[
        :bags
    ]


@composite("lstm")
def projected_lstm(
    x: Tensor,
    hx: list[Tensor],
    params: list[Tensor],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Any:
    x, sides, each = x.transpose(0, 1) if batch_first else x, 1 + bidirectional, 3 + 2 * has_biases
    finals = []
    for layer in range(num_layers):
        outputs = []
        for index in range(layer * sides, (layer + 1) * sides):
            *cell, projection = params[index * each :][:each]
            backwards = index % sides == 1
            steps, state = _run_cell(
                x.flip(0) if backwards else x, hx[0][index], hx[1][index], cell, projection
            )
            outputs.append(steps.flip(0) if backwards else steps)
            finals.append(state)
        x = F.dropout(torch.cat(outputs, -1), dropout, train and layer + 1 < num_layers)
    return x.transpose(0, 1) if batch_first else x, *map(torch.stack, zip(*finals))


def _run_cell(
    x: Tensor, hidden: Tensor, memory: Tensor, cell: list[Tensor], projection: Tensor
) -> Any:
    assert x.size(0) > 0
    steps = []
    for row in x:
        gates = F.linear(row, *cell[::2]) + F.linear(hidden, *cell[1::2])
        write, forget, new, read = gates.chunk(4, 1)
        memory = forget.sigmoid() * memory + write.sigmoid() * new.tanh()
        hidden = F.linear(read.sigmoid() * memory.tanh(), projection)
        steps.append(hidden)
    return torch.stack(steps), (hidden, memory)


def _reduced(loss: Tensor, reduction: int, weight: Any = None) -> Tensor:
    loss = loss if weight is None else loss * weight
    return loss if reduction == 0 else loss.mean() if reduction == 1 else loss.sum()


def _class_axis(x: Tensor) -> int:
    return min(x.dim() - 1, 1)


@composite("nll_loss nll_loss_nd nll_loss2d")
def nll_loss(
    x: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignore_index: int,
    smoothing: float = 0.0,
) -> Tensor:
    dim, counted = _class_axis(x), target != ignore_index
    picks = (target * counted).long()
    share = counted.to(x.dtype) if weight is None else weight[picks] * counted
    loss = -x.gather(dim, picks.unsqueeze(dim)).squeeze(dim) * share
    if smoothing:
        spread = -(x if weight is None else x * along(weight, dim, x.dim())).mean(dim)
        loss = (1 - smoothing) * loss + smoothing * spread
    loss = loss.masked_fill(~counted, 0)
    return loss.sum() / share.sum() if reduction == 1 else _reduced(loss, reduction)


@composite("cross_entropy_loss")
def cross_entropy(
    x: Tensor,
    target: Tensor,
    weight: Any,
    reduction: int,
    ignore_index: int,
    label_smoothing: float,
) -> Tensor:
    dim = _class_axis(x)
    if not target.is_floating_point():
        return nll_loss(
            x.log_softmax(dim), target, weight, reduction, ignore_index, label_smoothing
        )
    target = target * (1 - label_smoothing) + label_smoothing / x.size(dim)
    return _reduced(-_affine(x.log_softmax(dim) * target, weight, None, dim).sum(dim), reduction)


@composite("binary_cross_entropy_with_logits")
def bce_with_logits(
    x: Tensor, target: Tensor, weight: Any, pos_weight: Any, reduction: int
) -> Tensor:
    boost = 1 if pos_weight is None else 1 + (pos_weight - 1) * target
    return _reduced((1 - target) * x - boost * F.logsigmoid(x), reduction, weight)


def _huber(gap: Tensor, knee: float) -> Tensor:
    return torch.where(gap.abs() < knee, 0.5 * gap * gap / knee, gap.abs() - 0.5 * knee)


@composite("poisson_nll_loss")
def poisson_nll_loss(
    x: Tensor, target: Tensor, log_input: bool, full: bool, eps: float, reduction: int
) -> Tensor:
    loss = x.exp() - target * x if log_input else x - target * (x + eps).log()
    stirling = target * target.log() - target + 0.5 * (2 * torch.pi * target).log()
    return _reduced(loss + stirling.masked_fill(target <= 1, 0) if full else loss, reduction)


@composite("cosine_embedding_loss")
def cosine_embedding_loss(
    input1: Tensor, input2: Tensor, target: Tensor, margin: float, reduction: int
) -> Tensor:
    lengths = ((input1 * input1).sum(-1) + 1e-12) * ((input2 * input2).sum(-1) + 1e-12)
    cosine = (input1 * input2).sum(-1) / lengths.sqrt()
    return _reduced(
        (target == 1) * (1 - cosine) + (target == -1) * (cosine - margin).relu(), reduction
    )


@composite("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Tensor,
    positive: Tensor,
    negative: Tensor,
    margin: float,
    p: float,
    eps: float,
    swap: bool,
    reduction: int,
) -> Tensor:
    far = F.pairwise_distance(anchor, negative, p, eps)
    far = torch.minimum(far, F.pairwise_distance(positive, negative, p, eps)) if swap else far
    return _reduced(
        (margin + F.pairwise_distance(anchor, positive, p, eps) - far).relu(), reduction
    )


@composite("multilabel_margin_loss multilabel_margin_loss_forward")
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int) -> Tensor:
    scores, labels = torch.atleast_1d(x), torch.atleast_1d(target)
    is_listed = (labels < 0).cumsum(-1) == 0  # the first negative label ends the list
    is_other = labels.masked_fill(~is_listed, -1).unsqueeze(-1) != count(x, scores.size(-1))
    is_counted = is_listed.unsqueeze(-1) & is_other.all(-2, keepdim=True)
    margins = 1 - scores.gather(-1, labels * is_listed).unsqueeze(-1) + scores.unsqueeze(-2)
    losses = torch.where(is_counted & (margins > 0), margins, 0).sum((-2, -1))
    return _reduced(losses / scores.size(-1), reduction)


@composite("bilinear")
def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Any) -> Tensor:
    mixed = (input1 @ weight.transpose(0, 1).flatten(1)).unflatten(
        -1, (weight.size(0), weight.size(2))
    )
    return _affine((mixed * input2.unsqueeze(-2)).sum(-1), None, bias, None)


def _weight_norm(v: Tensor, g: Tensor, dim: int) -> Tensor:
    return v * (g / _norm_except(v, 2, dim))


def _norm_except(v: Tensor, pow: int, dim: int) -> Tensor:
    if dim == -1:
        return torch.linalg.vector_norm(v, pow)
    axes = [axis for axis in range(v.dim()) if axis != dim % v.dim()]
    return torch.linalg.vector_norm(v, pow, axes, keepdim=True) if axes else v.abs()


composites(
    layer_norm=lambda x, normalized_shape, weight, bias, eps: native_layer_norm(
        x, normalized_shape, weight, bias, eps
    )[0],
    _weight_norm=_weight_norm,
    norm_except_dim=_norm_except,
    mse_loss=lambda x, target, reduction: _reduced((x - target) ** 2, reduction),
    l1_loss=lambda x, target, reduction: _reduced((x - target).abs(), reduction),
    smooth_l1_loss=lambda x, target, reduction, beta: _reduced(_huber(x - target, beta), reduction),
    huber_loss=lambda x, target, reduction, delta: _reduced(
        delta * _huber(x - target, delta), reduction
    ),
    soft_margin_loss=lambda x, target, reduction: _reduced(F.softplus(-x * target), reduction),
    binary_cross_entropy=lambda x, target, weight, reduction: _reduced(
        (target - 1) * (-x).log1p().clamp(min=-100) - target * x.log().clamp(min=-100),
        reduction,
        weight,
    ),
    kl_div=lambda x, target, reduction, log_target: _reduced(
        target.exp() * (target - x) if log_target else target.xlogy(target) - target * x, reduction
    ),
    margin_ranking_loss=lambda input1, input2, target, margin, reduction: _reduced(
        (margin - target * (input1 - input2)).relu(), reduction
    ),
    hinge_embedding_loss=lambda x, target, margin, reduction: _reduced(
        torch.where(target != 1, (margin - x).relu(), 0) + torch.where(target != -1, x, 0),
        reduction,
    ),
)
