"""Reshaping, joining and splitting."""

import itertools
from collections.abc import Sequence
from typing import Any

from ..errors import Unsupported
from ..shapes.expr import Dim, ceil_div, eq, ge, product
from ..shapes.graph import DType, Term
from .context import END, Context
from .lookup import symbolic


def resolve(g: Context, shape: Sequence[Dim], whole: Sequence[Dim]) -> list[Dim]:
    """A shape with its -1 worked out. PyTorch rejects a -1 beside a 0."""
    dims = list(shape)
    unknown = [axis for axis, dim in enumerate(dims) if dim == -1]
    for axis, dim in enumerate(dims):
        if axis not in unknown and not g.facts.at_least(dim, 0):
            if unknown:
                g.facts.require(ge(dim, 0))
            else:  # a computed size may turn out to be -1
                others = product(shape[:axis]) * product(shape[axis + 1 :])
                dims[axis] = g.facts.where(
                    eq(dim, -1), product(whole) // g.facts.maximum(others, 1), dim
                )
                g.facts.require(ge(dims[axis], 0))
    for axis in unknown:
        left, right = list(whole), dims[:axis] + dims[axis + 1 :]
        for dim in list(right):
            g.facts.require(ge(dim, 1))
            if twins := [other for other in left if g.facts.equal(dim, other)]:
                left.remove(twins[0])
                right.remove(dim)
        g.facts.require(eq(product(left) % product(right), 0))
        dims[axis] = product(left) // product(right)
    return dims


@symbolic("view reshape view_copy _unsafe_view")
def reshape(g: Context, x: Term, shape: Any) -> Term:
    if not isinstance(shape, list):
        if g.dtype == x.dtype:
            return x
        raise Unsupported("viewing a tensor as another dtype has no translation")
    if (vector := _read_from(g, shape)) is not None and g.opset >= 14:
        return g.op("Reshape", x, vector, allowzero=1)
    return g.reshape(x, resolve(g, shape, x.shape))


def _read_from(g: Context, sizes: Sequence[Any]) -> Term | None:
    """The int64 vector whose elements these numbers are, if the model took one apart."""
    sources = [g.builder.symbols.value_of.get(getattr(size, "atom", None)) for size in sizes]  # type: ignore[arg-type]
    picks = [source and source.made_by("Gather") for source in sources]
    if not picks or not picks[0]:
        return None
    vector = picks[0].inputs[0]
    whole = all(
        p and p.inputs[0] is vector and p.inputs[1].is_filled_with(i) for i, p in enumerate(picks)
    )
    return (
        vector if whole and vector.shape == (len(sizes),) and vector.dtype == DType.INT64 else None
    )


@symbolic("view_as reshape_as")
def reshape_as(g: Context, x: Term, other: Term) -> Term:
    return g.reshape(x, other.shape)


@symbolic("_shape_as_tensor")
def shape_as_tensor(g: Context, x: Term) -> Term:
    return g.builder.sizes(x.shape)


@symbolic("_reshape_from_tensor")
def reshape_from_tensor(g: Context, x: Term, shape: Term) -> Term:
    return reshape(g, x, [g.builder.item(g.select(shape, 0, i)) for i in range(shape.shape[0])])


@symbolic("flatten ravel")
def flatten(g: Context, x: Term, start_dim: int = 0, end_dim: int = -1) -> Term:
    first, last = start_dim % max(x.rank, 1), end_dim % max(x.rank, 1) + 1
    shape = (*x.shape[:first], product(x.shape[first:last]), *x.shape[last:])
    if (first, last) == (1, x.rank) and x.rank > 2 and any(dim != 1 for dim in x.shape[2:]):
        return g.op("Flatten", x, axis=1)
    return g.reshape(x, shape)


@symbolic("unflatten")
def unflatten(g: Context, x: Term, dim: int, sizes: list[Dim]) -> Term:
    dim %= x.rank
    return g.reshape(x, (*x.shape[:dim], *resolve(g, sizes, [x.shape[dim]]), *x.shape[dim + 1 :]))


@symbolic("squeeze squeeze_copy")
def squeeze(g: Context, x: Term, dim: Any = None) -> Term:
    axes = range(x.rank) if dim is None else dim if isinstance(dim, list) else [dim]
    if len(axes) != x.rank - g.rank:  # some of them stay
        axes = [axis for axis in axes if x.rank and bool(g.facts.simplify(eq(x.shape[axis], 1)))]
    return g.squeeze(x, *axes)


@symbolic("unsqueeze unsqueeze_copy")
def unsqueeze(g: Context, x: Term, dim: int) -> Term:
    return g.unsqueeze(x, int(dim))


@symbolic("permute permute_copy")
def permute(g: Context, x: Term, dims: list[int]) -> Term:
    return g.transpose(x, map(int, dims))


@symbolic("transpose transpose_copy swapaxes swapdims")
def transpose(g: Context, x: Term, dim0: int, dim1: int) -> Term:
    return g.swap(x, dim0, dim1) if x.rank else x


@symbolic("t t_copy numpy_T matrix_H")
def reverse_axes(g: Context, x: Term) -> Term:
    return g.transpose(x, range(x.rank)[::-1])


@symbolic("mT mH adjoint")
def matrix_transpose(g: Context, x: Term) -> Term:
    return transpose(g, x, -2, -1)


@symbolic("movedim moveaxis")
def movedim(g: Context, x: Term, source: Any, destination: Any) -> Term:
    if not x.rank:
        return x
    pairs = zip(destination, source) if isinstance(source, list) else [(destination, source)]
    placed = {to % x.rank: axis % x.rank for to, axis in pairs}
    rest = (axis for axis in range(x.rank) if axis not in placed.values())
    return g.transpose(x, [placed[to] if to in placed else next(rest) for to in range(x.rank)])


@symbolic("expand expand_copy broadcast_to")
def expand(g: Context, x: Term, size: list[Dim]) -> Term:
    own = [*[1] * (len(size) - x.rank), *x.shape]
    dims = [g.facts.where(eq(dim, -1), mine, dim) for dim, mine in zip(size, own)]
    result = g.expand(x, dims)
    for dim, got in zip(dims, result.shape):  # unlike ONNX, PyTorch does not broadcast the target
        g.facts.require(eq(dim, got))
    return result


@symbolic("expand_as")
def expand_as(g: Context, x: Term, other: Term) -> Term:
    return expand(g, x, list(other.shape))


@symbolic("broadcast_tensors")
def broadcast_tensors(g: Context, tensors: list[Term]) -> list[Term]:
    shape = g.broadcast(*(x.shape for x in tensors))
    return [g.expand(x, shape) for x in tensors]


@symbolic("repeat tile")
def repeat(g: Context, x: Term, repeats: list[Dim]) -> Term:
    x = _add_leading_axes(g, x, g.rank)
    repeats = [*[1] * (x.rank - len(repeats)), *repeats]
    if all(1 in pair for pair in zip(x.shape, repeats)):
        return g.expand(x, repeats)
    return g.op("Tile", x, repeats)


@symbolic("cat concat concatenate")
def cat(g: Context, tensors: Any, dim: int) -> Term:
    # An empty vector joins with anything.
    return g.concat([g.cast(x) for x in tensors if x.rank == g.rank], dim)


@symbolic("stack")
def stack(g: Context, tensors: Any, dim: int) -> Term:
    dim %= g.rank
    parts = [g.cast(x) for x in tensors]
    if len(parts) < 2 or dim == g.rank - 1 or all(x.data is not None for x in parts):
        return g.concat([g.unsqueeze(x, dim) for x in parts], dim)
    shape = parts[0].shape
    for x in parts:
        g.facts.require(eq(x.shape[dim], shape[dim]))
    return g.reshape(g.concat(parts, dim), (*shape[:dim], len(parts), *shape[dim:]))


def _as_fixed_list(tensors: Any) -> Sequence[Term]:
    if not isinstance(tensors, list | tuple):
        raise Unsupported
    return tensors


def _add_leading_axes(g: Context, x: Term, rank: int) -> Term:
    return g.unsqueeze(x, *range(rank - x.rank))


@symbolic("hstack")
def hstack(g: Context, tensors: Any) -> Term:
    parts = [_add_leading_axes(g, x, 1) for x in _as_fixed_list(tensors)]
    return cat(g, parts, min(parts[0].rank - 1, 1))


@symbolic("vstack row_stack")
def vstack(g: Context, tensors: Any) -> Term:
    return cat(g, [_add_leading_axes(g, x, 2) for x in _as_fixed_list(tensors)], 0)


@symbolic("dstack")
def dstack(g: Context, tensors: Any) -> Term:
    parts = [_add_leading_axes(g, x, 2) for x in _as_fixed_list(tensors)]
    return cat(g, [g.unsqueeze(x, *range(x.rank, 3)) for x in parts], 2)


@symbolic("column_stack")
def column_stack(g: Context, tensors: Any) -> Term:
    return cat(g, [g.unsqueeze(x, *range(x.rank, 2)) for x in _as_fixed_list(tensors)], 1)


@symbolic("split_with_sizes split_with_sizes_copy unsafe_split_with_sizes")
def split_with_sizes(g: Context, x: Term, split_sizes: list[Dim], dim: int) -> list[Term]:
    if not split_sizes:
        return []
    if g.opset >= 13 or all(isinstance(size, int) for size in split_sizes):
        return g.ops(len(split_sizes), "Split", x, split_sizes, axis=dim % x.rank)
    starts = [sum(split_sizes[:i]) for i in range(len(split_sizes))]
    return [g.slice(x, dim, start, start + size) for start, size in zip(starts, split_sizes)]


@symbolic("split split_copy unsafe_split")
def split(
    g: Context, x: Term, split_size: Dim | list[Dim], dim: int, is_count_traced: bool = False
) -> list[Term]:
    """With ``is_count_traced``, no path condition guarantees that there are ``g.count`` results."""
    if isinstance(split_size, list):
        return split_with_sizes(g, x, split_size, dim)
    last_size = x.shape[dim] - (g.count - 1) * split_size
    sizes = [*[split_size] * (g.count - 1), last_size]
    if not is_count_traced:
        return split_with_sizes(g, x, sizes, dim)
    is_valid = ge(split_size, last_size) * ge(last_size, min(g.count - 1, 1))
    # The tracer silently records a computed split_size as a constant, valid at one size only.
    if isinstance(split_size, int) and (traced_shape := g.types[-1].traced_shape):
        is_valid = eq(last_size, traced_shape[dim])
    return _split_or_fail(g, x, sizes, dim, is_valid)


def _split_or_fail(g: Context, x: Term, sizes: list[Dim], dim: int, condition: Dim) -> list[Term]:
    """Adds an output of size ``1 - condition``, so that Split fails unless the condition holds."""
    if g.facts.proves(condition):
        return split_with_sizes(g, x, sizes, dim)
    return g.ops(len(sizes) + 1, "Split", x, [*sizes, 1 - condition], axis=dim % x.rank)[:-1]


@symbolic("chunk unsafe_chunk")
def chunk(g: Context, x: Term, chunks: Dim, dim: int, is_count_traced: bool = False) -> list[Term]:
    size = x.shape[dim]
    chunk_size = ceil_div(size, chunks)
    if not is_count_traced:
        return split(g, x, chunk_size, dim)
    # Where PyTorch returns fewer chunks than were traced, the surplus chunks are empty.
    starts = [g.facts.minimum(index * chunk_size, size) for index in range(g.count)]
    sizes = [end - start for start, end in itertools.pairwise([*starts, size])]
    is_count_valid = 1 if chunks == g.count else ge(g.count * chunk_size, size)
    return _split_or_fail(g, x, sizes, dim, is_count_valid)


@symbolic("tensor_split")
def tensor_split(g: Context, x: Term, indices_or_sections: Any, dim: int = 0) -> list[Term]:
    cuts = indices_or_sections
    if isinstance(cuts, Term) and cuts.rank:
        cuts = [g.builder.item(g.select(cuts, 0, index)) for index in range(int(cuts.shape[0]))]
    if isinstance(cuts, list):
        return [g.slice(x, dim, start, end) for start, end in itertools.pairwise([0, *cuts, END])]
    sections: Any = g.builder.item(cuts) if isinstance(cuts, Term) else cuts
    sizes = [ceil_div(x.shape[dim] - index, g.count) for index in range(g.count)]
    return _split_or_fail(g, x, sizes, dim, eq(sections, g.count))


@symbolic("hsplit")
def hsplit(g: Context, x: Term, indices_or_sections: Any) -> list[Term]:
    return tensor_split(g, x, indices_or_sections, min(x.rank - 1, 1))


@symbolic("vsplit")
def vsplit(g: Context, x: Term, indices_or_sections: Any) -> list[Term]:
    return tensor_split(g, x, indices_or_sections, 0)


@symbolic("dsplit")
def dsplit(g: Context, x: Term, indices_or_sections: Any) -> list[Term]:
    return tensor_split(g, x, indices_or_sections, 2)


@symbolic("unbind unbind_copy")
def unbind(g: Context, x: Term, dim: int, is_count_traced: bool = False) -> list[Term]:
    if not is_count_traced:
        int(g.facts.simplify(x.shape[dim]))  # raises NeedsConstant for a dynamic axis
    return [g.squeeze(piece, dim) for piece in split_with_sizes(g, x, [1] * g.count, dim)]


@symbolic("flip")
def flip(g: Context, x: Term, dims: list[int]) -> Term:
    if not dims or not x.rank:
        return x
    count = len(dims)
    return g.op(
        "Slice", x, [-1] * count, [-(1 << 63) + 1] * count, [d % x.rank for d in dims], [-1] * count
    )


@symbolic("rot90")
def rot90(g: Context, x: Term, k: Dim, dims: list[int]) -> Term:
    flipped = [[], dims[1:], dims, dims[:1]][int(k % 4)]
    return g.swap(flip(g, x, flipped), *dims) if int(k % 2) else flip(g, x, flipped)


@symbolic("roll")
def roll(g: Context, x: Term, shifts: list[Dim], dims: list[int]) -> Term:
    if not dims:
        return g.reshape(roll(g, g.reshape(x, [x.numel]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, map(int, dims)):
        # Slice clamps its bounds, so a shift of at most 1 is right at every size without Mod.
        cut = -shift if shift in (-1, 0, 1) else -shift % g.facts.maximum(x.shape[dim], 1)
        x = g.concat([g.slice(x, dim, cut), g.slice(x, dim, 0, cut)], dim)
    return x


@symbolic("unfold unfold_copy")
def unfold(g: Context, x: Term, dimension: int, size: Dim, step: Dim) -> Term:
    if not x.rank:
        return g.slice(g.unsqueeze(x, 0), 0, 0, size)
    axis = int(dimension) % x.rank
    g.facts.require(ge(x.shape[axis], size))
    g.facts.require(ge(step, 1))
    starts = g.arange(x.shape[axis] - size + 1, 0, step)
    indices = g.op("Add", g.unsqueeze(starts, 1), g.arange(size))
    return movedim(g, g.op("Gather", x, indices, axis=axis), axis + 1, -1)


@symbolic(
    "view_as_real view_as_complex real conj _conj conj_physical resolve_conj alias_copy detach_copy"
)
def same(g: Context, x: Term) -> Term:
    return x


def _pad_circular(g: Context, x: Term, pad: list[Dim]) -> Term:
    if not all(g.facts.at_least(amount, 0) for amount in pad):
        raise Unsupported
    for index, (before, after) in enumerate(itertools.batched(pad, 2, strict=True)):
        axis = -1 - index
        for amount in (before, after):
            g.facts.require(ge(x.shape[axis], amount))
        tail, head = g.slice(x, axis, x.shape[axis] - before), g.slice(x, axis, 0, after)
        x = g.concat([tail, x, head], axis)
    return x


@symbolic("pad constant_pad_nd")
def pad(g: Context, x: Term, pad: list[Dim], mode: str = "constant", value: Any = None) -> Term:
    if mode == "circular":
        return _pad_circular(g, x, pad)
    pads = [*pad, *[0] * (2 * x.rank - len(pad))]
    pads = [*pads[-2::-2], *pads[::-2]]
    if all(g.facts.equal(amount, 0) for amount in pads):
        return x
    # A negative pad crops, and runtimes get the mix of the two wrong.
    grow = [g.facts.maximum(amount, 0) for amount in pads]
    onnx_mode = {"replicate": "edge"}.get(mode, mode)
    fill = (
        g.cast(value, x.dtype) if mode == "constant" and value is not None and value != 0 else None
    )
    padded = g.op("Pad", x, grow, fill, mode=onnx_mode)
    for axis in range(x.rank):
        before, after = pads[axis], pads[axis + x.rank]
        if (before, after) != (grow[axis], grow[axis + x.rank]):
            start, length = grow[axis] - before, x.shape[axis] + before + after
            g.facts.require(ge(length, 0))
            padded = g.slice(padded, axis, start, start + length)
    return padded
