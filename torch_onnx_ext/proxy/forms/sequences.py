"""Operators that give or take a number of tensors, which may depend on a size."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...interpreter.packing import find_single_column
from ...interpreter.polyfills.sequences import (
    create_span,
    fix_length,
    is_symbolic,
    list_segments,
    make_sequence,
)
from ...interpreter.registry import polyfill, primitive
from ...interpreter.runtime.iterators import mark_copy
from ...interpreter.values import Span
from ..tensors import TensorValue
from .table import call_directly, form, span_form

aten = torch.ops.aten
_NUMBER_TYPES = {"BOOL": torch.bool, "INT64": torch.int64, "DOUBLE": torch.float64}


def select_row(index: Any, x: Tensor, dim: int) -> Tensor:
    return mark_copy(x.select(dim, index))


def _slice_piece(index: Any, x: Tensor, dim: int, step: Any, longer: Any) -> Tensor:
    """The first ``longer`` pieces have one more element."""
    start, stop = index * step + min(index, longer), (index + 1) * step + min(index + 1, longer)
    return mark_copy(aten.slice.Tensor(x, dim, start, stop))


@form("unbind")
def _unbind(x: Tensor, dim: int) -> Any:
    if is_symbolic(x.size(dim)):
        return make_sequence(x.size(dim), select_row, aten.alias.default(x), dim)
    return call_directly(aten.unbind.int, x, dim)


def _split_evenly(x: Tensor, step: Any, count: Any, dim: int) -> Any:
    if is_symbolic(count):
        return make_sequence(count, _slice_piece, aten.alias.default(x), dim, step, 0)
    return x.split_with_sizes([*[step] * (count - 1), x.size(dim) - step * (count - 1)], dim)


@form("split unsafe_split")
def _split(x: Tensor, size: Any, dim: int) -> Any:
    if isinstance(size, list):
        return x.split_with_sizes(size, dim)
    return _split_evenly(x, size, max((x.size(dim) + size - 1) // max(size, 1), 1), dim)


@form("chunk unsafe_chunk")
def _chunk(x: Tensor, chunks: Any, dim: int) -> Any:
    length = x.size(dim)
    step = (length + chunks - 1) // chunks
    if not is_symbolic(chunks) and chunks <= 2:
        count = chunks - (chunks - 1) * (length == 1)
    elif not is_symbolic(remainder := length % chunks) and remainder == 0:
        count = chunks
    else:
        count = (length + step - 1) // max(step, 1) * (length > 0) + chunks * (length == 0)
    return _split_evenly(x, step, count, dim)


@form("tensor_split")
def _split_at(x: Tensor, cuts: Any, dim: int) -> Any:
    cuts = cuts.tolist() if isinstance(cuts, Tensor) else cuts
    if isinstance(cuts, list):
        edges = [0, *fix_length(cuts), None]
        return tuple([aten.slice.Tensor(x, dim, a, b) for a, b in zip(edges, edges[1:])])
    if cuts <= 0:
        raise RuntimeError("number of sections must be larger than 0")
    return make_sequence(cuts, _slice_piece, aten.alias.default(x), dim, *divmod(x.size(dim), cuts))


form("_reshape_from_tensor")(lambda x, shape: x.reshape(shape.tolist()))
form("hsplit")(lambda x, cuts: _split_at(x, cuts, min(x.dim() - 1, 1)))
form("vsplit")(lambda x, cuts: _split_at(x, cuts, 0))
form("dsplit")(lambda x, cuts: _split_at(x, cuts, 2))
form("split_copy")(lambda x, *rest: _split(x.clone(), *rest))
form("unbind_copy")(lambda x, dim: _unbind(x.clone(), dim))
form("split_with_sizes_copy unsafe_split_with_sizes")(lambda x, *rest: _split(x.clone(), *rest))
form("squeeze_copy")(lambda *args: _squeeze(*args).clone())


@form("squeeze")
def _squeeze(x: Tensor, dims: Any = None) -> Tensor:
    """Whether an axis goes is a branch on its size."""
    axes = range(x.dim()) if dims is None else dims if isinstance(dims, list) else [dims]
    for axis in sorted([axis % x.dim() for axis in axes] if x.dim() else [], reverse=True):
        x = call_directly(aten.squeeze.dims, x, [axis]) if x.size(axis) == 1 else x
    return aten.alias.default(x)


def _define_minimum_rank(rank: int, pad: Any) -> None:
    """As forms, since whether the result is a view depends on the rank."""

    def extend_rank(x: Any) -> Any:
        if isinstance(x, list):
            return tuple([extend_rank(item) for item in x])
        return x if x.dim() >= rank else extend_rank(x.unsqueeze(pad(x)))

    form(f"atleast_{rank}d")(extend_rank)


for _rank in (1, 2, 3):
    _define_minimum_rank(_rank, lambda x: 2 * (x.dim() == 2))


def read_list_item(index: Any, x: Tensor) -> Any:
    return mark_copy(x[index].tolist())


@primitive
def _read_constant_list(vm: Any, x: Any) -> Any:
    constant = vm.domain.memory.read(x).constant
    return None if constant is None else _register_lists(vm, constant.tolist())


def _register_lists(vm: Any, value: Any) -> Any:
    if type(value) is list and value and type(value[0]) is list:
        value[:] = [_register_lists(vm, row) for row in value]
    return vm.heap.register(value) if type(value) is list else value


@polyfill(Tensor.tolist)
def _convert_to_list(x: Tensor) -> Any:
    if not x.dim():
        return x.item()
    items = _read_constant_list(x)
    if items is None and not is_symbolic(x.size(0)):
        return [x[index].tolist() for index in range(x.size(0))]
    return list(make_sequence(x.size(0), read_list_item, x.clone())) if items is None else items


def _slice_by_sizes(index: Any, x: Tensor, dim: int, sizes: Tensor, ends: Tensor) -> Tensor:
    start, stop = (ends[index] - sizes[index]).item(), ends[index].item()
    return mark_copy(aten.slice.Tensor(x, dim, start, stop))


@span_form("split_with_sizes")
def _split_by_sizes(x: Tensor, split_sizes: Any, dim: int = 0) -> Any:
    sizes = torch.tensor(split_sizes, dtype=torch.int64)
    return make_sequence(
        len(split_sizes), _slice_by_sizes, aten.alias.default(x), dim, sizes, sizes.cumsum(0)
    )


@primitive
def read_column(vm: Any, function: Any, arguments: Any) -> Any:
    """The rows of a list that a loop has built, and the axes on which its items differ; or None."""
    found = find_single_column(Span(None, function, vm.resolve(arguments)))
    if found is None:
        return None
    column, rows, _ = found
    if column.build is None:
        value = TensorValue(rows, _NUMBER_TYPES[rows.dtype.name], torch.device("cpu"))
        return vm.domain.memory.allocate(value), column.key
    return rows, tuple(column.ragged)


def _join_span(length: Any, function: Any, arguments: Any, dim: int, stacks: bool) -> Tensor:
    """``cat`` or ``stack`` of a span that is not empty, or whose items have one shape."""
    if function is select_row and stacks:
        return arguments[0].movedim(arguments[1], dim)
    items = (create_span(length, function, *arguments),)
    if (column := read_column(function, arguments)) is None:
        return _join_tensors(stacks, [item.clone() for item in items], dim)
    rows, ragged = column
    dim %= rows.dim() - 1 + len(ragged) + stacks
    if not ragged:
        return rows.movedim(0, dim) if stacks else rows.movedim(0, dim).flatten(dim, dim + 1)
    if ragged == (dim,) and not stacks:
        return rows.movedim(0, dim)
    joined = items[0].unsqueeze(dim) if stacks else items[0]
    for index in range(1, length):
        joined = torch.cat([joined, items[index].unsqueeze(dim) if stacks else items[index]], dim)
    return joined


@primitive
def _fits_when_empty(
    vm: Any, pieces: Any, function: Any, arguments: Any, dim: int, stacks: bool
) -> bool:
    """Whether the rows of an empty span could be joined with the first of ``pieces``."""
    found = find_single_column(Span(None, function, vm.resolve(arguments)))
    if found is None or not (pieces := vm.open(vm.resolve(pieces))) or found[0].build is None:
        return False
    column, memory = found[0], vm.domain.memory
    shape, dims = list(memory.read_shape(pieces[0])), list(column.dims)
    if (
        len(shape) != len(dims) + stacks
        or memory.get_proxy(pieces[0]).dtype != memory.get_proxy(found[1]).dtype
    ):
        return False
    del shape[dim]
    if not stacks:
        del dims[dim]
    return None not in dims and vm.graph.facts.same_shape(shape, dims)


def _join_tensors(stacks: bool, tensors: Any, dim: int = 0, axis: int | None = None) -> Tensor:
    dim, pieces = dim if axis is None else axis, []
    for item, function, arguments in list_segments(tensors):
        if function is None:
            pieces.append(item.unsqueeze(dim) if stacks else item)
        elif _fits_when_empty(pieces, function, arguments, dim, stacks) or item > 0:
            pieces.append(_join_span(item, function, arguments, dim, stacks))
    return torch.cat(pieces, dim)


span_form("cat concat concatenate")(functools.partial(_join_tensors, False))
span_form("stack")(functools.partial(_join_tensors, True))
span_form("vstack row_stack")(lambda tensors: torch.cat([torch.atleast_2d(x) for x in tensors]))
span_form("dstack")(lambda tensors: torch.cat([torch.atleast_3d(x) for x in tensors], 2))
span_form("hstack")(
    lambda tensors: torch.cat([torch.atleast_1d(x) for x in tensors], int(tensors[0].dim() > 1))
)
span_form("column_stack")(
    lambda tensors: torch.cat([x if x.dim() > 1 else x.reshape(-1, 1) for x in tensors], 1)
)


@span_form("pad_sequence")
def _pad_sequences(
    sequences: Any,
    batch_first: bool = False,
    padding_value: float = 0.0,
    padding_side: str = "right",
) -> Tensor:
    longest = max([len(sequence) for sequence in sequences])
    rows = []
    for sequence in sequences:
        filler = sequence.new_full((longest - len(sequence), *sequence.shape[1:]), padding_value)
        row = torch.cat([sequence, filler] if padding_side == "right" else [filler, sequence])
        rows.append(row.view(longest, *sequence.shape[1:]))
    return torch.stack(rows, int(not batch_first))
