"""Moving elements about."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .table import composite, composites, is_constant, larger, smaller


def count(x: Tensor, stop: Any) -> Tensor:
    return torch.arange(stop, device=x.device)


def along(vector: Tensor, dim: int, rank: int) -> Tensor:
    """Shaped to broadcast along one axis."""
    return vector.reshape(vector.size(0), *[1] * (rank - 1 - dim % rank))


def _at_least(rank: int, x: Any) -> Any:
    if not isinstance(x, Tensor):
        return [_at_least(rank, item) for item in x]
    if rank == 3 and x.dim() < 3:
        return _at_least(2, x).unsqueeze(-1)
    return x.reshape(*[1] * (rank - x.dim()), *x.shape) if x.dim() < rank else x


@composite("roll")
def roll(x: Tensor, shifts: list[int], dims: list[int]) -> Tensor:
    if not dims:
        return x.flatten().roll(shifts, 0).reshape(x.shape)
    for shift, dim in zip(shifts, dims):
        size = x.size(dim)
        if is_constant(shift) and abs(shift) <= 1:
            cut = -shift
        else:
            cut = -shift % larger(size, 1)
        before = (slice(None),) * (dim % x.dim())
        x = torch.cat([x[(*before, slice(cut, None))], x[(*before, slice(cut))]], dim)
    return x


@composite("rot90")
def rot90(x: Tensor, k: int, dims: list[int]) -> Tensor:
    for _ in range(k % 4):
        x = x.flip(dims[1]).transpose(*dims)
    return x


@composite("pad")
def pad_by_index(x: Tensor, pad: list[int], mode: str, value: Any) -> Tensor:
    for axis, (before, after) in enumerate(zip(pad[::2], pad[1::2])):
        dim, size = -1 - axis, x.size(-1 - axis)
        place = count(x, size + before + after) - before
        if mode == "circular":
            first = larger(-before, 0)
            period = size - first - larger(-after, 0)
            assert larger(before, after) <= period  # or PyTorch reads uninitialized memory
            place = (place - first) % period + first
        elif mode == "reflect":
            place = size - 1 - (size - 1 - place.abs()).abs()
        else:
            inside = along((place >= 0) & (place < size), dim, x.dim())
            place = place.clamp(0, size - 1)
        x = x.index_select(dim, place)
        x = x.masked_fill(~inside, value or 0) if mode == "constant" else x
    return x


@composite("unfold unfold_copy")
def unfold(x: Tensor, dimension: int, size: int, step: int) -> Tensor:
    if not x.dim():
        return x.reshape(1)[:size]
    dim = dimension % x.dim()
    assert x.size(dim) >= size
    places = count(x, (x.size(dim) - size) // step + 1)[:, None] * step + count(x, size)
    return x[(slice(None),) * dim + (places,)].movedim(dim + 1, -1)


def _strided_places(x: Tensor, size: Sequence[int], stride: Sequence[int], offset: Any) -> Tensor:
    places = torch.tensor(0 if offset is None else offset, device=x.device)
    for extent, step in zip(size, stride):
        places = places.unsqueeze(-1) + count(x, extent) * step
    return places


@composite("as_strided as_strided_copy")
def as_strided(x: Tensor, size: list[int], stride: list[int], storage_offset: Any) -> Tensor:
    return memory_of(x)[_strided_places(x, size, stride, storage_offset).flatten()].reshape(size)


def memory_of(x: Tensor) -> Tensor:
    """The elements in the order they are stored, for a tensor that fills its memory."""
    order = list(range(x.dim())) if x.is_contiguous() else list(x.dim_order())
    dense = x.permute(order)
    if not dense.is_contiguous() or x.storage_offset():
        raise NotImplementedError("as_strided reads memory outside the tensor")
    return dense.flatten()


@composite("as_strided_scatter")
def as_strided_scatter(
    x: Tensor, src: Tensor, size: list[int], stride: list[int], storage_offset: Any
) -> Tensor:
    places = _strided_places(x, size, stride, storage_offset)
    return x.flatten().scatter(0, places.flatten(), src.flatten()).reshape(x.shape)


def _diagonal_places(x: Tensor, offset: int) -> tuple[Tensor, Tensor]:
    row, column = larger(-offset, 0), larger(offset, 0)
    steps = count(x, larger(smaller(x.size(-2) - row, x.size(-1) - column), 0))
    return steps + row, steps + column


@composite("diagonal diagonal_copy linalg_diagonal")
def diagonal(x: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = _diagonal_places(x, offset)
    return x.flatten(-2).index_select(-1, rows * x.size(-1) + columns)


@composite("diagonal_scatter")
def diagonal_scatter(x: Tensor, src: Tensor, offset: int, dim1: int, dim2: int) -> Tensor:
    x = x.movedim((dim1, dim2), (-2, -1))
    rows, columns = _diagonal_places(x, offset)
    flat = x.flatten(-2).scatter(-1, (rows * x.size(-1) + columns).expand(src.shape), src)
    return flat.reshape(x.shape).movedim((-2, -1), (dim1, dim2))


@composite("diag_embed")
def diag_embed(x: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    side = x.size(-1) + abs(offset)
    square = diagonal_scatter(x.new_zeros(*x.shape[:-1], side, side), x, offset, -2, -1)
    return square.movedim((-2, -1), (dim1, dim2))


@composite("fill_diagonal")
def fill_diagonal(x: Tensor, fill_value: Any, wrap: bool) -> Tensor:
    first, *others = (along(count(x, size), dim, x.dim()) for dim, size in enumerate(x.shape))
    first = first % (x.size(1) + 1) if wrap and x.dim() == 2 else first
    return x.masked_fill(
        functools.reduce(torch.logical_and, (first == o for o in others)), fill_value
    )


@composite("block_diag")
def block_diag(tensors: list[Tensor]) -> Tensor:
    blocks = _at_least(2, tensors)
    widths = [block.size(1) for block in blocks]
    return torch.cat(
        [F.pad(b, (sum(widths[:i]), sum(widths[i + 1 :]))) for i, b in enumerate(blocks)]
    )


@composite("kron")
def kron(x: Tensor, other: Tensor) -> Tensor:
    rank = max(x.dim(), other.dim())
    left, right = ([*[1] * (rank - t.dim()), *t.shape] for t in (x, other))
    a = x.reshape([n for size in left for n in (size, 1)])
    b = other.reshape([n for size in right for n in (1, size)])
    return (a * b).reshape([m * n for m, n in zip(left, right)])


@composite("meshgrid")
def meshgrid(tensors: list[Tensor], indexing: str = "ij") -> list[Tensor]:
    axes = list(range(len(tensors)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shape = [tensors[axis].numel() for axis in axes]
    return [along(t.flatten(), axis, len(axes)).expand(shape) for t, axis in zip(tensors, axes)]


@composite("cartesian_prod")
def cartesian_prod(tensors: list[Tensor]) -> Tensor:
    columns = [grid.flatten() for grid in meshgrid(tensors)]
    return torch.stack(columns, 1) if len(columns) > 1 else columns[0]


@composite("combinations")
def combinations(x: Tensor, r: int, with_replacement: bool) -> Tensor:
    if r == 0:
        return x.new_empty(0)
    picks = meshgrid([count(x, x.size(0))] * r)
    ordered = torch.ones_like(picks[0], dtype=torch.bool)
    for a, b in zip(picks, picks[1:]):
        ordered = ordered & (a < b + with_replacement)
    return x[ordered.nonzero()]


@composite("repeat_interleave")
def repeat_interleave(repeats: Any, x: Any = None, dim: int | None = None) -> Tensor:
    if x is None:
        ends = repeats.cumsum(0)
        total = repeats.sum().item()
        assert total >= 0
        # Each run starts one index further than the last; empty runs start where the next does.
        starts = ends.new_zeros(total + 1).scatter_add(0, ends, torch.ones_like(ends))
        return starts[:total].cumsum(0)
    x, dim = (x.flatten(), 0) if dim is None else (x, dim % x.dim())
    if isinstance(repeats, Tensor) and repeats.dim():
        return x.index_select(dim, repeat_interleave(repeats.expand(x.size(dim))))
    times = repeats.item() if isinstance(repeats, Tensor) else repeats
    shape = [*x.shape[: dim + 1], times, *x.shape[dim + 1 :]]
    return x.unsqueeze(dim + 1).expand(shape).flatten(dim, dim + 1)


@composite("take_along_dim")
def take_along_dim(x: Tensor, indices: Tensor, dim: int | None) -> Tensor:
    if dim is None:
        return x.flatten()[indices.flatten()]

    def stretched(a: Tensor, b: Tensor) -> Tensor:
        shape = [1 if axis == dim % a.dim() else size for axis, size in enumerate(b.shape)]
        return torch.broadcast_tensors(a, a.new_empty(shape))[0]

    return stretched(x, indices).gather(dim, stretched(indices, x) % x.size(dim))


@composite("masked_scatter")
def masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    supply = torch.cat([source.new_zeros(1), source.flatten()])
    return torch.where(mask, supply[mask.flatten().cumsum(0)].reshape(x.shape), x)


def _spread(index: Tensor, dim: int, like: Tensor) -> Tensor:
    return (
        along(index.flatten().long(), dim, like.dim()).expand(like.shape)
        if like.dim()
        else index.reshape(())
    )


@composite("index_fill")
def index_fill(x: Tensor, dim: int, index: Tensor, value: Any) -> Tensor:
    size = x.size(dim) if x.dim() else 1
    hit = x.new_zeros(size, dtype=torch.bool).scatter(0, index.flatten() % size, True)
    return x.masked_fill(along(hit, dim, x.dim()) if x.dim() else hit[0], value)


@composite("diff")
def diff(x: Tensor, n: int, dim: int, prepend: Any, append: Any) -> Tensor:
    x = torch.cat([part for part in (prepend, x, append) if part is not None], dim) if n else x
    before = (slice(None),) * (dim % x.dim())
    for _ in range(n):
        later, earlier = x[(*before, slice(1, None))], x[(*before, slice(-1))]
        x = later ^ earlier if x.dtype == torch.bool else later - earlier
    return x


@composite("pad_sequence")
def pad_sequence(
    sequences: Any, batch_first: bool, padding_value: float, padding_side: str = "right"
) -> Tensor:
    longest = max([item.size(0) for item in sequences])
    padded = []
    for item in sequences:
        gap = (0, longest - item.size(0))[:: 1 if padding_side == "right" else -1]
        padded.append(F.pad(item, (0, 0) * (item.dim() - 1) + gap, value=padding_value))
    return torch.stack(padded, 0 if batch_first else 1)


@composite("_pack_padded_sequence")
def pack_padded(x: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    x = x.transpose(0, 1) if batch_first else x
    valid = torch.arange(lengths[0].item())[:, None] < lengths
    return x[valid.to(x.device).nonzero(as_tuple=True)], valid.sum(1)


@composite("_pad_packed_sequence")
def pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: Any, total_length: int
) -> Any:
    sizes = F.pad(batch_sizes, (0, larger(total_length - batch_sizes.size(0), 0)))
    valid = torch.arange(sizes[0].item()) < sizes[:, None]
    rows = torch.cat([data.new_full((1, *data.shape[1:]), padding_value), data])
    padded = rows[(valid.flatten().cumsum(0).reshape(valid.shape) * valid).to(data.device)]
    return padded.transpose(0, 1) if batch_first else padded, valid.sum(0)


@composite("pixel_shuffle")
def pixel_shuffle(x: Tensor, upscale_factor: int) -> Tensor:
    *lead, channels, height, width = x.shape
    k = upscale_factor
    blocks = x.reshape(*lead, channels // k**2, k, k, height, width).movedim((-4, -3), (-3, -1))
    return blocks.reshape(*lead, channels // k**2, height * k, width * k)


@composite("pixel_unshuffle")
def pixel_unshuffle(x: Tensor, downscale_factor: int) -> Tensor:
    *lead, channels, height, width = x.shape
    k = downscale_factor
    blocks = x.reshape(*lead, channels, height // k, k, width // k, k).movedim((-3, -1), (-4, -3))
    return blocks.reshape(*lead, channels * k**2, height // k, width // k)


@composite("sum_to_size")
def sum_to_size(x: Tensor, size: list[int]) -> Tensor:
    lead = x.dim() - len(size)
    axes = [*range(lead), *(lead + i for i, extent in enumerate(size) if extent == 1)]
    return (x.sum(axes, keepdim=True) if axes else x).reshape(size)


@composite("nonzero_static")
def nonzero_static(x: Tensor, size: int, fill_value: int) -> Tensor:
    found = x.nonzero()[:size]
    return torch.cat([found, found.new_full((size - found.size(0), x.dim()), fill_value)])


def _triangle_indices(keep: Any, row: int, col: int, offset: int) -> Tensor:
    return keep(torch.ones(row, col, dtype=torch.bool), offset).nonzero().T


def _one_hot(x: Tensor, num_classes: int) -> Tensor:
    classes = x.max().item() + 1 if num_classes == -1 else num_classes
    return x.unsqueeze(-1) == count(x, classes)


def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    return x.flatten().index_put((index.flatten(),), source.flatten(), accumulate).reshape(x.shape)


composites(
    **{f"atleast_{n}d": functools.partial(_at_least, n) for n in (1, 2, 3)},
    hstack=lambda tensors: torch.cat(_at_least(1, tensors), int(tensors[0].dim() > 1)),
    vstack=lambda tensors: torch.cat(_at_least(2, tensors)),
    row_stack=lambda tensors: torch.vstack(tensors),
    dstack=lambda tensors: torch.cat(_at_least(3, tensors), 2),
    column_stack=lambda tensors: torch.cat(
        [t if t.dim() > 1 else t.reshape(t.numel(), 1) for t in tensors], 1
    ),
    fliplr=lambda x: x.flip(1),
    flipud=lambda x: x.flip(0),
    diag=lambda x, diagonal: diag_embed(x, diagonal) if x.dim() == 1 else x.diagonal(diagonal),
    diagflat=lambda x, offset: diag_embed(x.flatten(), offset),
    trace=lambda x: x.diagonal().sum(),
    eye=lambda n, m=None: torch.arange(n)[:, None] == torch.arange(n if m is None else m),
    tril_indices=functools.partial(_triangle_indices, torch.tril),
    triu_indices=functools.partial(_triangle_indices, torch.triu),
    one_hot=_one_hot,
    take=lambda x, index: x.flatten()[index.flatten()].reshape(index.shape),
    put=_put,
    index_add=lambda x, dim, index, source, alpha: x.scatter_add(
        dim, _spread(index, dim, source), source * alpha if alpha != 1 else source
    ),
    index_copy=lambda x, dim, index, source: x.scatter(dim, _spread(index, dim, source), source),
    index_reduce=lambda x, dim, index, source, reduce, include_self: x.scatter_reduce(
        dim, _spread(index, dim, source), source, reduce, include_self=include_self
    ),
    channel_shuffle=lambda x, groups: (
        x.unflatten(1, (groups, x.size(1) // groups)).transpose(1, 2).flatten(1, 2)
    ),
    native_channel_shuffle=lambda x, groups: F.channel_shuffle(x, groups),
    _dim_arange=lambda like, dim: count(like, like.size(dim)),
)
