"""Inputs at other sizes, made from the example's own values so that ids and masks stay valid."""

from collections.abc import Mapping

import torch

from ..shapes import real
from ..shapes.expr import Atom
from ..signature.example import Example


def inputs_at(example: Example, sizes: Mapping[Atom, int], variant: str = "") -> list[torch.Tensor]:
    """``variant`` selects other values. Two keep invariants that the default values may break.

    "within" keeps indices and lengths within the axes. "slices" keeps the linear relations along
    static axes, such as the order of a box's corners.
    """
    generator = torch.Generator().manual_seed(sum(sizes.values()) + len(variant))
    values = []
    for item in example.inputs:
        shape = [int(real.evaluate(dim, sizes)) for dim in item.dims]
        if item.count is not None:
            value = torch.tensor(sizes[item.count])
        elif variant == "slices":
            is_dynamic = [not isinstance(dim, int) for dim in item.dims]
            value = _blend_slices(
                _stretch(item.value.cpu(), shape, generator), is_dynamic, generator
            )
        else:
            source = item.value.cpu()
            value = _blend_elements(_stretch(source, shape, generator), source, generator)
            if item.is_number and variant == "shuffled" and value.dtype != torch.bool:
                value = value + 1
            elif variant and value.numel():
                value = _varied(value, variant, min(sizes.values(), default=1), generator)
        values.append(value.to(item.value.device))
    return values


def _stretch(x: torch.Tensor, shape: list[int], generator: torch.Generator) -> torch.Tensor:
    """Repeats or drops slices, which keeps sorted values sorted and padding at the end."""
    if not x.numel():
        if x.is_floating_point() or x.is_complex():
            return torch.randn(shape, generator=generator).to(x.dtype)
        return torch.ones(shape, dtype=x.dtype)
    for axis, size in enumerate(shape):
        if size != x.size(axis):
            x = x.index_select(axis, torch.arange(size) * x.size(axis) // max(size, 1))
    return x.contiguous()


def _sample_continuous_values(x: torch.Tensor) -> torch.Tensor | None:
    """None for a mask or for counts, which a blend would make invalid."""
    if not x.is_floating_point() or x.element_size() < 2:
        return None
    sample = x.flatten()[:: x.numel() // 4096 | 1].float()
    return sample if sample.isfinite().all() and not (sample == sample.round()).all() else None


def _blend_elements(
    x: torch.Tensor, source: torch.Tensor, generator: torch.Generator
) -> torch.Tensor:
    """Copies would tie, and hide a wrong index. A blend with another value stays in range."""
    if (sample := _sample_continuous_values(source)) is None:
        return x
    others = sample[torch.randint(len(sample), x.shape, generator=generator)]
    share = torch.rand(x.shape, generator=generator) * 0.4
    return (x * (1 - share) + others * share).to(x.dtype)


def _blend_slices(
    x: torch.Tensor, is_dynamic: list[bool], generator: torch.Generator
) -> torch.Tensor:
    if _sample_continuous_values(x) is None:
        return x
    axes = [axis for axis in range(x.dim()) if is_dynamic[axis]] or list(range(x.dim()))[:1]
    others = x
    for axis in axes:
        others = others.index_select(axis, torch.randperm(x.size(axis), generator=generator))
    shape = [size if axis in axes else 1 for axis, size in enumerate(x.shape)]
    share = torch.rand(shape, generator=generator) * 0.4
    return (x * (1 - share) + others * share).to(x.dtype)


def _varied(
    x: torch.Tensor, variant: str, shortest: int, generator: torch.Generator
) -> torch.Tensor:
    floating = x.is_floating_point()
    if x.is_complex() or (floating and x.element_size() < 2):
        return x
    if variant == "shuffled":
        if floating and x.min() == x.max():  # a dummy of zeros or ones tests little
            return x + torch.rand(x.shape, generator=generator).to(x.dtype)
        return x.flatten()[torch.randperm(x.numel(), generator=generator)].reshape(x.shape)
    if variant == "negated":
        return -x if floating else ~x if x.dtype == torch.bool else x
    if variant == "scaled":
        return x if x.dtype == torch.bool else x * 8 if floating else x + 3
    # "within": indices and lengths that fit the shortest axis
    return x if floating or x.dtype == torch.bool else x.clamp(max=max(shortest - 1, 0))
