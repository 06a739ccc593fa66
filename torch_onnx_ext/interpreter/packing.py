"""Holds a list whose length a loop changes as tensors, with no Sequence operator.

Each number or tensor in an item has a column. A column of tensors has one row for each element
along the axes on which the items differ, and a second tensor with each item's extents there.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from ..control_flow.graph import PredicatedGraph
from ..shapes import expr
from ..shapes.expr import Dim
from ..shapes.graph import DType, Term
from .decomposition import NUMBER_TYPES, decompose, is_same
from .registry import primitive
from .runtime.scalars import get_number, make_scalar
from .values import (
    COPIED,
    Contents,
    Description,
    GuardedUnion,
    Span,
    Tags,
    Uncapturable,
    Value,
    get_type,
    make_bool,
)

if TYPE_CHECKING:
    from .machine import Interpreter

_MAX_DEPTH = 12
_MAX_SHORT_DEQUE = 9


@dataclass(frozen=True)
class Column:
    """``dims`` has None for each ragged axis. ``build`` is None for a column of numbers."""

    key: object
    dtype: DType
    dims: tuple[Dim | None, ...]
    build: Callable[[list[Value]], Value] | None = field(compare=False)

    @property
    def ragged(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims) if dim is None]

    @property
    def order(self) -> list[int]:
        """The axes of an item as the column stores them."""
        return self.ragged + [axis for axis, dim in enumerate(self.dims) if dim is not None]

    @property
    def row_shape(self) -> list[Dim]:
        return [dim for dim in self.dims if dim is not None]


@dataclass(frozen=True)
class Schema(Description):
    """The form of the items. ``structure`` is None if they have no common one."""

    structure: object = None
    columns: tuple[Column, ...] = ()
    build: Callable[[Iterator[Value]], Value] | None = field(default=None, compare=False)


class _Irregular(Exception):
    """An item that columns cannot hold."""


def get_sequence_kind(value: Value) -> tuple[object, Sequence[Value]]:
    if type(value) is Contents:
        # A short deque has few lengths, each of which is a form of its own.
        is_long = value.kind is collections.deque and value.keys[0] not in range(_MAX_SHORT_DEQUE)
        return (value.kind, value.items) if value.kind is list or is_long else (None, ())
    return (tuple, value) if type(value) is tuple else (None, ())


def _flatten_item(
    vm: Interpreter, item: Value, clock: int, leaves: list[Value], depth: int = 0
) -> tuple[object, Callable[[Iterator[Value]], Value]]:
    """Adds the numbers and tensors to ``leaves``. Gives the structure, and what rebuilds it."""
    if type(item) is GuardedUnion or depth > _MAX_DEPTH:
        raise _Irregular
    if (is_new := vm.heap.is_born_since(item, clock)) and not vm.is_tensor(item):
        vm.heap.freeze(item, COPIED)
    parts = decompose(vm, item, clock)
    build = parts.build
    if vm.is_tensor(item) or type(item) is Term or parts.key is bool or parts.key in NUMBER_TYPES:
        leaves.append(item)
        return parts.key, next
    if build is None:
        if is_new:
            raise _Irregular
        return parts.key, lambda _: item
    children = [_flatten_item(vm, child, clock, leaves, depth + 1) for child in parts.children]

    def build_item(values: Iterator[Value]) -> Value:
        return build([child(values) for _, child in children])

    return (parts.key, *(structure for structure, _ in children)), build_item


def _split_leaf(vm: Interpreter, leaf: Value, clock: int) -> tuple[Column, Term, Tags]:
    if vm.is_tensor(leaf):
        parts = decompose(vm, leaf, clock)
        term, tags, *_ = parts.children
        return Column(parts.key, term.dtype, term.shape, parts.build), term, tags
    if type(leaf) is Term:  # a column of an inner list
        return Column(Term, leaf.dtype, leaf.shape, operator.itemgetter(0)), leaf, Tags()
    term = vm.graph.add_number(get_number(vm, leaf))
    return Column(get_type(leaf), term.dtype, (), None), term, Tags()


def _get_column(vm: Interpreter, column: Column, span: Span, index: int) -> list[Value]:
    """The rows, the extents and the tags."""
    rows, extents = span.arguments[1 + 2 * index : 3 + 2 * index]
    if type(rows) is Term:
        return [rows, extents, Tags()]
    term, tags, *_ = decompose(vm, rows).children
    return [term, extents, tags]


def _transpose(graph: PredicatedGraph, x: Term, order: list[int]) -> Term:
    return x if order == sorted(order) else graph.op("Transpose", x, perm=order)


def _convert_rows(graph: PredicatedGraph, rows: Term, old: Column, new: Column) -> list[Value]:
    """From items of one shape to the layout of ``new``."""
    count, sizes = rows.shape[0], [old.dims[axis] for axis in new.ragged]
    rows = _transpose(graph, rows, [0, *(axis + 1 for axis in new.order)])
    rows = graph.reshape(rows, [expr.product([count, *sizes]), *new.row_shape])  # type: ignore[list-item]
    extents = graph.expand(graph.sizes(sizes), [count, len(sizes)]) if sizes else None
    return [rows, extents]


class SequenceLayout:
    """The leading items that a loop never changes, and the schema of those that follow."""

    def __init__(self, prefix: Sequence[Value]) -> None:
        self.prefix = tuple(prefix)
        self.schema: Schema | None = None

    def _list_segments(self, vm: Interpreter, items: Sequence[Value]) -> Iterator[Value]:
        for item in items[len(self.prefix) :]:
            if type(item) is Span and item.function is not read_packed_item:
                packed = vm.call_purely(_collect_items, [item], lambda result: result)
                if type(packed) is not tuple:
                    raise _Irregular
                yield from packed
            else:
                yield item

    def _describe_segment(self, vm: Interpreter, segment: Value, clock: int) -> Schema:
        if type(segment) is Span:
            return segment.arguments[0]
        leaves: list[Value] = []
        structure, build = _flatten_item(vm, segment, clock, leaves)
        return Schema(structure, tuple(_split_leaf(vm, x, clock)[0] for x in leaves), build)

    def widen(self, vm: Interpreter, items: Sequence[Value], clock: int, order: int) -> bool:
        """True if the layout has changed."""
        before = len(self.prefix), self.schema
        same = [is_same(a, b) for a, b in zip(self.prefix, items)]
        self.prefix = self.prefix[: [*same, False].index(False)]
        try:
            for segment in self._list_segments(vm, items) if self.schema != Schema() else ():
                self._widen_schema(vm.graph, self._describe_segment(vm, segment, clock), order)
        except _Irregular:
            self.schema = Schema()
        return before != (len(self.prefix), self.schema)

    def _widen_schema(self, graph: PredicatedGraph, other: Schema, order: int) -> None:
        schema = self.schema or other
        if other.structure is None or other.structure != schema.structure:
            raise _Irregular

        def keep_dimension(a: Dim | None, b: Dim | None) -> Dim | None:
            is_known = a is not None and b is not None and graph.is_older(a, order)
            return a if is_known and graph.facts.equal(a, b) else None  # type: ignore[arg-type]

        columns = []
        for mine, theirs in zip(schema.columns, other.columns):
            dims = tuple(map(keep_dimension, mine.dims, theirs.dims, strict=True))
            columns.append(dataclasses.replace(mine, dims=dims))
            if theirs.ragged and theirs.ragged != columns[-1].ragged:
                raise _Irregular
        self.schema = dataclasses.replace(schema, columns=tuple(columns))

    def pack(self, vm: Interpreter, sequence: Value, clock: int) -> Value:
        """``sequence``, with one span for all that follows the prefix."""
        graph, schema, items = vm.graph, self.schema or Schema(), get_sequence_kind(sequence)[1]
        rest = items[len(self.prefix) :]
        length = expr.total(get_number(vm, x.length) if type(x) is Span else 1 for x in rest)
        segments = list(self._list_segments(vm, items)) if schema.columns else []
        pieces = [self._split_segment(vm, segment, clock) for segment in segments]
        arguments: list[Value] = [schema]
        for index, column in enumerate(schema.columns):
            rows, extents, tags = zip(*(piece[index] for piece in pieces)) if pieces else [()] * 3
            data = _concatenate(graph, rows, column.dtype, column.row_shape)
            merged = [data, Tags(frozenset().union(*tags))]
            arguments.append(column.build(merged) if column.build else data)
            count = len(column.ragged)
            arguments.append(_concatenate(graph, extents, DType.INT64, [count]) if count else None)
        vm.has_spans = True
        packed = *self.prefix, Span(make_scalar(length, int), read_packed_item, tuple(arguments))
        return packed if type(sequence) is tuple else sequence._replace(items=packed)

    def _split_segment(self, vm: Interpreter, segment: Value, clock: int) -> list[list[Value]]:
        assert self.schema is not None
        graph, found = vm.graph, []
        if type(segment) is Span:
            columns = segment.arguments[0].columns
            found = [(c, *_get_column(vm, c, segment, i)) for i, c in enumerate(columns)]
        else:
            leaves: list[Value] = []
            _flatten_item(vm, segment, clock, leaves)
            for column, term, tags in (_split_leaf(vm, leaf, clock) for leaf in leaves):
                found.append((column, graph.reshape(term, (1, *term.shape)), None, tags))
        return [
            [rows, extents, tags] if old.ragged else [*_convert_rows(graph, rows, old, new), tags]
            for (old, rows, extents, tags), new in zip(found, self.schema.columns)
        ]


def _concatenate(
    graph: PredicatedGraph, parts: Sequence[Term], dtype: DType, row: list[Dim]
) -> Term:
    if parts:
        return graph.op("Concat", *parts, axis=0) if len(parts) > 1 else parts[0]
    return graph.expand(graph.constant(np.zeros(()), dtype), [0, *row])


def _collect_items(span: Span) -> tuple[Value, ...]:
    return tuple([item for item in (span,)])  # noqa: C416


def _read_rows(graph: PredicatedGraph, column: Column, rows: Term, extents: Term, at: Dim) -> Term:
    if not column.ragged:
        return graph.op("Gather", rows, graph.sizes(at), axis=0)
    own = graph.op("Gather", extents, graph.sizes(at), axis=0)
    sizes: list[Value] = [
        graph.item(graph.op("Gather", own, graph.sizes(i), axis=0)) for i in range(own.shape[0])
    ]
    earlier = graph.op("Slice", extents, graph.sizes([0]), graph.sizes([at]), graph.sizes([0]))
    counts = graph.op("ReduceProd", earlier, graph.sizes([1]), keepdims=0)
    start: Value = graph.item(graph.op("ReduceSum", counts, graph.sizes([0]), keepdims=0))
    for size in (start, *sizes):
        graph.assume(expr.ge(size, 0))
    bounds = start, start + expr.product(sizes), 0
    item = graph.op("Slice", rows, *(graph.sizes([bound]) for bound in bounds))
    item = graph.reshape(item, [*sizes, *column.row_shape])
    return _transpose(graph, item, [column.order.index(axis) for axis in range(item.rank)])


@primitive
def read_packed_item(vm: Interpreter, index: Value, schema: Schema, *arguments: Value) -> Value:
    graph, span = vm.graph, Span(None, None, (schema, *arguments))
    if schema.build is None:
        raise Uncapturable("the items of a list that a loop builds differ in type or rank")
    leaves = []
    for position, column in enumerate(schema.columns):
        rows, extents, tags = _get_column(vm, column, span, position)
        term = _read_rows(graph, column, rows, extents, get_number(vm, index))
        if column.build is not None:
            leaves.append(column.build([term, tags]))
        elif column.key is bool:
            leaves.append(make_bool(vm.conditions.from_expression(graph.item(term))))  # type: ignore[arg-type]
        else:
            leaves.append(make_scalar(graph.item(term), column.key))
    return schema.build(iter(leaves))


def find_single_column(span: Span) -> tuple[Column, Value, Term | None] | None:
    """The column, its rows and its extents, if the items of ``span`` are numbers or tensors."""
    if span.function is read_packed_item and span.arguments[0].build is next:
        return span.arguments[0].columns[0], *span.arguments[1:]
    return None
