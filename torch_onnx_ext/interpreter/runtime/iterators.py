"""Iterators over sequences and tables, as heap objects whose position a path can own."""

import collections
import gc
from collections.abc import Sequence
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING

import numpy as np

from ...shapes import expr
from ...shapes.expr import Dim
from ..polyfills import protocols
from ..registry import intrinsic, operation, primitive
from ..values import COPIED, Opaque, Raised, Span, Symbolic, Uncapturable, Value
from .attributes import find_in_type, find_special, get_lookup_type
from .scalars import get_number, make_integer, make_scalar

if TYPE_CHECKING:
    from ..machine import Interpreter

DICT_VIEWS = {
    type(getattr(cls(), kind)()): kind
    for cls in (dict, collections.OrderedDict)
    for kind in ("keys", "values", "items")
}
_INDEXED = (list, tuple, collections.deque, str, bytes, bytearray, range, np.ndarray)


class SequenceIterator:
    """Over ``source``. With a ``table``, that holds its keys, and ``kind`` is a view's name."""

    __slots__ = ("index", "initial_length", "kind", "source", "table")

    def __init__(self, source: Value, table: Value, kind: str) -> None:
        self.source, self.table, self.kind = source, table, kind
        self.index: Value = 0
        self.initial_length: Value = 0

    def __iter__(self) -> SequenceIterator:
        return self

    def __next__(self) -> Value:
        raise NotImplementedError


def make_iterator(vm: Interpreter, source: Value, table: Value = None, kind: str = "keys") -> Value:
    return vm.heap.register(SequenceIterator(source, table, kind))


def get_view_owner(view: Value) -> Value:
    return gc.get_referents(view)[0]


def get_items(value: Value) -> Sequence[Value]:
    """The items as they are stored, whatever methods a subclass overrides."""
    cls = type(value)
    if cls in _INDEXED and cls is not collections.deque:
        return value
    base: Value = next(base for base in _INDEXED if issubclass(cls, base))
    return tuple(base.__iter__(value))


def has_spans(vm: Interpreter, items: Sequence[Value]) -> bool:
    return vm.has_spans and type(items) in (list, tuple) and Span in map(type, items)


def count_items(vm: Interpreter, items: Sequence[Value]) -> Dim:
    if not has_spans(vm, items):
        return len(items)
    lengths = (get_number(vm, x.length) if type(x) is Span else 1 for x in items)
    return vm.graph.facts.simplify(expr.total(lengths))


@intrinsic(*(cls.__iter__ for cls in _INDEXED))
def _iterate_sequence(vm: Interpreter, sequence: Value) -> Value:
    return make_iterator(vm, vm.resolve(sequence))


@intrinsic(dict.__iter__, collections.OrderedDict.__iter__, *(v.__iter__ for v in DICT_VIEWS))
@intrinsic(MappingProxyType.__iter__)
def _iterate_table(vm: Interpreter, view: Value, step: int = 1) -> Value:
    view = vm.resolve(view)
    is_view = type(view) in DICT_VIEWS or type(view) is MappingProxyType
    table = vm.open(get_view_owner(view) if is_view else view)
    vm.note_read(table)
    base = collections.OrderedDict if isinstance(table, collections.OrderedDict) else dict
    keys = tuple(base.keys(table))[::step]
    return make_iterator(vm, keys, table, DICT_VIEWS.get(type(view), "keys"))


@intrinsic(*(vars(cls)["__reversed__"] for cls in (dict, collections.OrderedDict, *DICT_VIEWS)))
def _reverse_table(vm: Interpreter, view: Value) -> Value:
    return _iterate_table(vm, view, -1)


@intrinsic(set.__iter__, frozenset.__iter__)
def _iterate_set(vm: Interpreter, members: Value) -> Value:
    members = vm.open(vm.resolve(members))
    items = tuple((set if isinstance(members, set) else frozenset).__iter__(members))
    if len(items) > 1 and any(issubclass(type(i), Symbolic) and not vm.is_tensor(i) for i in items):
        raise Uncapturable("the order of a set depends on the hashes of numbers from the inputs")
    return make_iterator(vm, items)


@intrinsic(iter)
@operation
def get_iterator(vm: Interpreter, value: Value, *sentinel: Value) -> Value:
    if sentinel:
        return vm.call(protocols.iterate_until, (value, *sentinel))
    value = vm.resolve(value)
    if (method := find_special(vm, value, "__iter__")) is not None:
        return vm.call(method, ())
    if find_special(vm, value, "__getitem__") is not None:
        return vm.call(protocols.iterate_by_index, (value,))
    raise Raised(TypeError(f"{get_lookup_type(value).__name__!r} object is not iterable"))


def count_remaining(vm: Interpreter, iterator: Value) -> int | None:
    """How many items a static sequence has left; 0 unless a Loop could index it."""
    if type(iterator) is not SequenceIterator or type(iterator.index) is not int:
        return None
    source = iterator.source
    if issubclass(type(source), Symbolic) or id(source) in vm.heap.variants:
        return None
    if has_spans(vm, items := get_items(source)):
        return None
    return len(items) - iterator.index if _is_indexable(vm, items) else 0


def _is_indexable(vm: Interpreter, items: Sequence[Value]) -> bool:
    """Only the first item is tested, since this runs for each iteration."""
    return len(items) > 0 and (type(items[0]) in (int, float) or vm.is_tensor(items[0]))


@intrinsic(SequenceIterator.__next__)
def _advance_sequence(vm: Interpreter, iterator: SequenceIterator) -> Value:
    source, table = (vm.resolve(value) for value in (iterator.source, iterator.table))
    if type(source) is Opaque or type(table) is Opaque:
        raise Uncapturable((table if type(table) is Opaque else source).reason)
    items = get_items(vm.open(source))
    vm.note_read(source) if type(source) is list else None
    index, length = get_number(vm, iterator.index), count_items(vm, items)
    if not vm.decide(expr.lt(index, length)):
        raise Raised(StopIteration())
    if type(index) is int and not has_spans(vm, items):
        if index == 0:
            vm.open_for_write(iterator).initial_length = length
        limit = iterator.initial_length  # a list can grow while it is iterated
        if vm.graph.facts.bounds(get_number(vm, limit))[1] > index:
            birth = vm.heap.births.get(id(iterator), -1)
            if birth < vm.oldest_advanced:
                vm.oldest_advanced = birth
                vm.remaining_count = len(items) - index if _is_indexable(vm, items) else 0
    item, offset = find_item(vm, items, index)
    kind = vm.resolve(iterator.kind)
    if kind != "keys":
        if not dict.__contains__(vm.open(table), item := vm.resolve(item)):
            raise Raised(RuntimeError("dictionary changed size during iteration"))
        item = (
            dict.__getitem__(table, item)
            if kind == "values"
            else (item, dict.__getitem__(table, item))
        )
    vm.open_for_write(iterator).index = make_integer(vm, index + 1)
    return read_item(vm, item, offset)


def find_item(vm: Interpreter, items: Sequence[Value], index: Dim) -> tuple[Value, Dim]:
    """The item or span at ``index``, which is in range, and the offset into a span."""
    graph = vm.graph
    if type(items) is range:
        return make_integer(vm, items.start + items.step * index), 0
    if not has_spans(vm, items):
        if isinstance(index, int):
            return items[index], 0
        kinds = set(map(type, items))
        if kinds in ({int}, {float}) and all(abs(item) < 1 << 63 for item in items):
            table = graph.constant(np.array(items))
            number = graph.item(graph.op("Gather", table, graph.sizes(index), axis=0))
            return make_scalar(number, kinds.pop()), 0
        if vm.is_tensor(items[0]) and (span := vm.domain.find_rows(items)) is not None:
            return span, index
        if len(items) > 1:
            vm.reject_rolled_index(index)
        usage = "indexes a Python sequence"
        if len(graph.get_cases(index)) > 1:
            return items[vm.concretize_number(index, usage)], 0  # type: ignore[index]
        tests = [vm.express_truth(expr.eq(index, i)) for i in range(len(items))]
        remaining, alternatives = 1, []
        for test, item in zip(tests[:-1], items):
            predicate = getattr(test, "predicate", int(test is True))
            alternatives.append((vm.conditions.conjoin(remaining, predicate), item))
            remaining = vm.conditions.subtract(remaining, predicate)
        return vm.choose([*alternatives, (remaining, items[-1])]), 0
    for item in items[:-1]:
        length = get_number(vm, item.length) if type(item) is Span else 1
        if vm.decide(expr.lt(index, length)):
            return item, index
        index -= length
    return items[-1], index


def read_item(vm: Interpreter, item: Value, offset: Dim) -> Value:
    if type(item) is not Span:
        return item
    return vm.call(item.function, (make_integer(vm, offset), *item.arguments))


@operation
def advance_iterator(vm: Interpreter, iterator: Value) -> Value:
    iterator = vm.resolve(iterator)
    if type(iterator) is SequenceIterator:
        return _advance_sequence(vm, iterator)
    if type(iterator) is Opaque:
        raise Uncapturable(iterator.reason)
    method = find_in_type(vm, get_lookup_type(iterator), "__next__")
    if type(method) is FunctionType:
        return vm.call(method, (iterator,))
    if callable(method):
        raise Uncapturable("an iterator that existed before the call is advanced")
    raise Raised(TypeError(f"{get_lookup_type(iterator).__name__!r} object is not an iterator"))


@intrinsic(next)
def _get_next(vm: Interpreter, iterator: Value, *default: Value) -> Value:
    if default:
        return vm.call(protocols.next_or_default, (iterator, *default))
    return advance_iterator(vm, iterator)


@primitive
def mark_copy(vm: Interpreter, item: Value) -> Value:
    """For an item that a span makes anew on each read, so that it has no identity or state."""
    item = vm.resolve(item)
    if vm.is_tensor(item):
        vm.domain.record_merge(item, [])
    elif type(item) is list:
        vm.heap.freeze(item, COPIED)
    return item


@primitive
def make_span(vm: Interpreter, length: Value, function: Value, *arguments: Value) -> Span:
    """``length`` must not be negative."""
    vm.has_spans = True
    # If the model returns the span, this is the line to show.
    [*vm.frame.walk_stack()][-1].default_location = vm.frame.locate()
    return Span(vm.resolve(length), function, arguments)
