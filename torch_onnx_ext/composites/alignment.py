"""Connectionist temporal classification, as a loop over time."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import composite


@composite("ctc_loss")
def compute_ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int,
    reduction: int,
    zero_infinity: bool,
) -> Tensor:
    scores = log_probs.double() if log_probs.dim() == 3 else log_probs.double()[:, None]
    frames, counts = (
        torch.as_tensor(lengths, device=scores.device).long().reshape(-1, 1)
        for lengths in (input_lengths, target_lengths)
    )
    # State 2k + 1 is label k, and the even states are the blanks around the labels.
    states = torch.arange(2 * counts.max().item() + 1, device=scores.device)
    starts = counts.cumsum(0) - counts
    if targets.dim() == 2:
        starts = torch.arange(len(targets), device=scores.device)[:, None] * targets.size(1)
    is_label = (states % 2 == 1) & (states < 2 * counts)
    table = F.pad(targets.flatten().long(), (0, 1), value=blank)
    labels = table[torch.where(is_label, starts + states // 2, -1)]
    may_skip = labels != F.pad(labels, (2, 0), value=blank)[:, :-2]
    totals = torch.where(states == 0, 0, -math.inf).double().expand(labels.shape)
    for time in range(len(scores)):
        shifted = F.pad(totals, (2, 0), value=-math.inf)
        sources = totals, shifted[:, 1:-1], shifted[:, :-2].masked_fill(~may_skip, -math.inf)
        following = torch.stack(sources).logsumexp(0) + scores[time].gather(1, labels)
        totals = torch.where(time < frames, following, totals)
    is_final = (states == 2 * counts) | (states == 2 * counts - 1)
    losses = -totals.masked_fill(~is_final, -math.inf).logsumexp(1)
    losses = losses.masked_fill(losses == math.inf, 0) if zero_infinity else losses
    if reduction == 1:
        return (losses / counts[:, 0].clamp(min=1)).mean()
    return losses.sum() if reduction or log_probs.dim() == 2 else losses
