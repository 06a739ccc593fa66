"""Keeps generated offsets that would crash the process from ``embedding_bag``."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from ..signature.interception import find_tensors


def has_valid_offsets(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """PyTorch's kernels read out of bounds unless the offsets put each index in one bag."""
    operands = find_tensors(args, kwargs) if "embedding_bag" in name else ()
    integers = [x for x in operands if x.dtype in (torch.int32, torch.int64)]
    if len(integers) < 2:
        return True
    indices, offsets = integers[0], integers[1].flatten()
    bounds = torch.cat([offsets.new_zeros(1), offsets, offsets.new_tensor([indices.numel()])])
    if kwargs.get("include_last_offset") and offsets[-1:].tolist() != [indices.numel()]:
        return False
    return (offsets.numel() > 0 or indices.numel() == 0) and bool((bounds.diff() >= 0).all())
