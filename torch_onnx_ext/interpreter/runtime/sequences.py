"""Lists, tuples and deques, whose items may be proxies and whose length may be symbolic."""

import collections
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...shapes import expr
from ..paths import MAX_ALTERNATIVES
from ..polyfills import sequences as polyfills
from ..registry import intrinsic, operation, primitive
from ..values import Raised, Span, SymbolicBool, SymbolicScalar, Uncapturable, Value, get_type
from . import natives
from .attributes import find_in_type, find_special, get_lookup_type, run_native
from .iterators import (
    count_items,
    find_item,
    get_items,
    has_spans,
    make_span,
    read_item,
)
from .scalars import get_number, is_scalar, make_integer

if TYPE_CHECKING:
    from ..machine import Interpreter

_Deque = collections.deque
_STORED = (list, tuple, _Deque)


def _call_special(vm: Interpreter, name: str, target: Value, *args: Value) -> Value:
    target = vm.resolve(target)
    if (method := find_special(vm, target, name)) is not None:
        return vm.call(method, args)
    if name == "__getitem__" and isinstance(target, type):
        return run_native(operator.getitem, target, natives.Inspector(vm).visit(args[0]))
    raise Raised(TypeError(f"{get_lookup_type(target).__name__!r} object has no {name} method"))


@intrinsic(operator.getitem)
@operation
def load_item(vm: Interpreter, container: Value, key: Value) -> Value:
    if type(container) is tuple and type(key) is int and not has_spans(vm, container):
        return run_native(container.__getitem__, key)
    return _call_special(vm, "__getitem__", container, key)


@operation
def store_item(vm: Interpreter, value: Value, container: Value, key: Value) -> None:
    _call_special(vm, "__setitem__", container, key, value)


@operation
def delete_item(vm: Interpreter, container: Value, key: Value) -> None:
    _call_special(vm, "__delitem__", container, key)


@intrinsic(len)
def _get_length(vm: Interpreter, container: Value) -> Value:
    return _call_special(vm, "__len__", container)


@operation
def test_membership(vm: Interpreter, item: Value, container: Value) -> Value:
    container = vm.resolve(container)
    if (method := find_special(vm, container, "__contains__")) is not None:
        return vm.call(method, (item,))
    return vm.call(polyfills.contains_item, (container, item))


@operation
def build_tuple(vm: Interpreter, *items: Value) -> Value:
    return items


@operation
def build_list(vm: Interpreter, *items: Value) -> Value:
    return vm.heap.register(list(items))


@operation
def build_slice(vm: Interpreter, *bounds: Value) -> slice:
    return slice(*bounds)


def _open_items(vm: Interpreter, sequence: Value) -> tuple[Value, Sequence[Value]]:
    sequence = vm.open(vm.resolve(sequence))
    if type(sequence) is list or type(sequence) is _Deque:
        vm.note_read(sequence)
    return sequence, get_items(sequence)


def _is_stored(vm: Interpreter, value: Value) -> bool:
    """Whether iterating gives the stored items."""
    method = find_in_type(vm, type(value), "__iter__")
    return any(method is cls.__iter__ for cls in _STORED)


def _rebuild(vm: Interpreter, like: Value, items: Sequence[Value]) -> Value:
    return tuple(items) if issubclass(type(like), tuple) else vm.heap.register(list(items))


@intrinsic(*(cls.__len__ for cls in _STORED))
def _count_items(vm: Interpreter, sequence: Value) -> Value:
    return make_integer(vm, count_items(vm, _open_items(vm, sequence)[1]))


def _get_index(vm: Interpreter, key: Value) -> Value:
    """An expression, a slice of them, or None if ``__index__`` must be called first."""
    key = vm.resolve(key)
    if type(key) is slice:
        bounds = [vm.resolve(bound) for bound in (key.start, key.stop, key.step)]
        numbers = [bound if bound is None else _get_index(vm, bound) for bound in bounds]
        is_converted = all(n is not None or b is None for n, b in zip(numbers, bounds))
        return slice(*numbers) if is_converted else None
    return get_number(vm, key) if is_scalar(key) and not issubclass(get_type(key), float) else None


def _find_static_slice(items: Sequence[Value], key: slice) -> slice | None:
    """``key``, if no span lies between either bound and the end that it counts from."""
    if key.step not in (None, 1):
        return None
    for bound in (key.start, key.stop):
        passed = () if bound is None else items[:bound] if bound >= 0 else items[bound:]
        if Span in map(type, passed):
            return None
    return key


def _is_symbolic(index: Value) -> bool:
    parts = (index.start, index.stop, index.step) if type(index) is slice else (index,)
    return any(map(expr.is_symbolic, parts))


def _fix_slice(vm: Interpreter, key: slice, length: int) -> slice:
    """Forks on each bound, of whose values only those within ``length`` differ."""
    facts, usage = vm.graph.facts, "bounds a slice of a Python sequence"

    def fix_bound(bound: Value) -> Value:
        if expr.is_symbolic(bound):
            bound = facts.maximum(facts.minimum(bound, length + 1), -length - 1)
        return vm.concretize_number(bound, usage, MAX_ALTERNATIVES)

    return slice(*map(fix_bound, (key.start, key.stop, key.step)))


def _is_direct(vm: Interpreter, items: Sequence[Value], index: Value) -> bool:
    """Whether ``index`` means the same for the stored items as for the sequence."""
    if index is None or _is_symbolic(index):
        return False
    if not has_spans(vm, items):
        return True
    if type(index) is slice:
        return _find_static_slice(items, index) is not None
    return Span not in map(type, items[: index + 1] if index >= 0 else items[index:])


@intrinsic(*(cls.__getitem__ for cls in (*_STORED, str, range)))
def get_sequence_item(vm: Interpreter, sequence: Value, key: Value) -> Value:
    sequence, items = _open_items(vm, sequence)
    index = _get_index(vm, key)
    if index is None:
        return vm.call(polyfills.load_converted, (items, key))
    is_range = type(index) is slice and type(sequence) is polyfills.SymbolicRange
    if _is_direct(vm, items, index) and not is_range:
        result = run_native(operator.getitem, items, index)
        return (
            _rebuild(vm, sequence, result)
            if type(index) is slice and isinstance(sequence, _STORED)
            else result
        )
    if type(index) is slice:
        if (
            isinstance(sequence, str)
            or not has_spans(vm, items)
            and type(sequence) is not range
            and not all(map(is_scalar, items))
        ):
            return get_sequence_item(vm, sequence, _fix_slice(vm, index, len(items)))
        return vm.call(
            polyfills.slice_lazily, (sequence, items if type(items) is range else tuple(items), key)
        )
    length = count_items(vm, items)
    index = index + length if vm.decide(expr.lt(index, 0)) else index
    for test in (expr.ge(index, 0), expr.lt(index, length)):
        vm.require(test, IndexError(f"{get_type(sequence).__name__} index out of range"))
    return read_item(vm, *find_item(vm, items, index))


def _define_indexed_write(method: Value) -> None:
    @intrinsic(method)
    def write_at_index(vm: Interpreter, sequence: Value, key: Value = -1, *values: Value) -> Value:
        sequence, items = _open_items(vm, sequence)
        index = _get_index(vm, key)
        if index is not None and not has_spans(vm, items):
            index = (
                natives.make_constant(vm, key, "indexes a Python sequence")
                if _is_symbolic(index) and type(index) is slice
                else index
            )
            index = (
                index
                if type(index) is slice
                else vm.concretize_number(
                    _clamp_for_write(vm, method, index, len(items)),
                    "indexes a Python sequence",
                    512,
                )
            )
        probe = slice(index, index) if method.__name__ == "insert" else index
        if type(index) is slice and values:
            values = (vm.open(vm.resolve(values[0])),)
        is_ready = type(index) is not slice or not values or type(values[0]) in (list, tuple)
        if is_ready and index is not None and _is_direct(vm, items, probe):
            return run_native(method, vm.open_for_write(sequence), index, *values)
        return vm.call(
            polyfills.write_by_slices, (method, sequence, key, values, has_spans(vm, items))
        )


def _clamp_for_write(vm: Interpreter, method: Value, index: Value, length: int) -> Value:
    if not expr.is_symbolic(index):
        return index
    if method.__name__ == "insert":
        return vm.graph.facts.maximum(vm.graph.facts.minimum(index, length), -length)
    for test in (expr.ge(index, -length), expr.lt(index, length)):
        vm.require(test, IndexError("index out of range"))
    return index


def _define_structural(method: Value, writes: bool) -> None:
    """For a method that moves items without looking at them."""

    @intrinsic(method)
    def call_method(vm: Interpreter, sequence: Value, *args: Value) -> Value:
        sequence = vm.resolve(sequence)
        if writes and type(sequence) is _Deque and has_spans(vm, get_items(vm.open(sequence))):
            return vm.call(polyfills.change_deque, (method, sequence, args))
        result = run_native(
            method, vm.open_for_write(sequence) if writes else vm.open(sequence), *args
        )
        return result if writes else vm.heap.register(result)


_method: Value
for _method in (list.__setitem__, list.__delitem__, list.pop, list.insert, _Deque.__setitem__):
    _define_indexed_write(_method)
for _method in (
    list.append,
    list.clear,
    _Deque.append,
    _Deque.appendleft,
    _Deque.pop,
    _Deque.popleft,
    _Deque.clear,
    _Deque.rotate,
    _Deque.reverse,
):
    _define_structural(_method, True)
for _method in (list.copy, _Deque.copy):
    _define_structural(_method, False)


@operation
def append_to_list(vm: Interpreter, item: Value, target: Value) -> None:
    vm.open_for_write(vm.resolve(target)).append(item)


@intrinsic(list.extend)
def _extend_list(vm: Interpreter, target: Value, source: Value) -> None:
    target, source = vm.resolve(target), vm.resolve(source)
    if not _is_stored(vm, source):
        return vm.call(polyfills.extend_list, (target, source))
    items = tuple(_open_items(vm, source)[1])
    return list.extend(vm.open_for_write(target), items)


@operation
def extend_list(vm: Interpreter, source: Value, target: Value) -> None:
    _extend_list(vm, target, source)


@intrinsic(list)
def _make_list(vm: Interpreter, source: Value = ()) -> Value:
    source = vm.resolve(source)
    if not _is_stored(vm, source):
        return vm.call(polyfills.collect_list, (source,))
    return vm.heap.register(list(_open_items(vm, source)[1]))


@intrinsic(tuple)
def _make_tuple(vm: Interpreter, source: Value = ()) -> Value:
    source = vm.resolve(source)
    if not _is_stored(vm, source):
        return vm.call(polyfills.collect_tuple, (source,))
    return tuple(_open_items(vm, source)[1])


@intrinsic(list.__add__, tuple.__add__)
def _concatenate(vm: Interpreter, first: Value, second: Value) -> Value:
    (first, items), second = _open_items(vm, first), vm.resolve(second)
    if not issubclass(type(second), list if isinstance(first, list) else tuple):
        return NotImplemented
    return _rebuild(vm, first, [*items, *_open_items(vm, second)[1]])


@intrinsic(list.__mul__, list.__rmul__, tuple.__mul__, tuple.__rmul__)
def _repeat(vm: Interpreter, sequence: Value, count: Value) -> Value:
    sequence, items = _open_items(vm, sequence)
    number = _get_index(vm, count)
    if number is None:
        return vm.call(polyfills.repeat_converted, (sequence, count))
    if not expr.is_symbolic(number) or not items:
        return _rebuild(vm, sequence, tuple(items) * (number if items else 0))
    length = make_integer(vm, vm.graph.facts.maximum(number, 0) * count_items(vm, items))
    return _rebuild(vm, sequence, [make_span(vm, length, polyfills.read_repeated, tuple(items))])


@operation
def unpack_sequence(vm: Interpreter, source: Value, before: int, after: int | None) -> Value:
    source = vm.resolve(source)
    if _is_stored(vm, source):
        items = _open_items(vm, source)[1]
        if after is None and len(items) == before and not has_spans(vm, items):
            return tuple(items)
    return vm.call(polyfills.unpack_items, (source, before, after))


@intrinsic(polyfills.fix_length)
def _fix_length(vm: Interpreter, sequence: Value) -> tuple[Value, ...]:
    items = tuple(_open_items(vm, sequence)[1])
    usage = "is the length of a sequence that is used whole"
    lengths = [vm.concretize(item.length, usage) if type(item) is Span else None for item in items]
    return vm.call(polyfills.expand_segments, (list_segments(vm, items), tuple(lengths)))


@intrinsic(polyfills.list_segments)
@primitive
def list_segments(vm: Interpreter, sequence: Value) -> tuple[Value, ...]:
    """(item, None, None) for each item, and (length, function, arguments) for each span."""
    items = _open_items(vm, sequence)[1]
    return tuple(
        (x.length, x.function, x.arguments) if type(x) is Span else (x, None, None) for x in items
    )


@intrinsic(polyfills.refill_deque)
def _refill_deque(vm: Interpreter, target: Value, items: Value) -> Value:
    target, items = vm.resolve(target), vm.resolve(items)
    if target.maxlen is not None and len(items) > target.maxlen:
        raise Uncapturable("a deque holds more runs of items than its maxlen")
    vm.open_for_write(target).clear()
    target.extend(items)
    return target


@intrinsic(polyfills.is_symbolic)
def _is_symbolic_scalar(vm: Interpreter, value: Value) -> bool:
    value = vm.resolve(value)
    return type(value) in (SymbolicScalar, SymbolicBool) and expr.is_symbolic(get_number(vm, value))


@intrinsic(polyfills.create_span)
def _create_span(vm: Interpreter, *args: Value) -> Span:
    return make_span(vm, *args)


@intrinsic(range)
def _make_range(vm: Interpreter, *bounds: Value) -> Value:
    numbers = [_get_index(vm, bound) for bound in bounds]
    if all(type(number) is int for number in numbers):
        return run_native(range, *numbers)
    return vm.call(polyfills.make_range, bounds)


@intrinsic(reversed)
def _reverse(vm: Interpreter, sequence: Value) -> Value:
    method = find_special(vm, sequence := vm.resolve(sequence), "__reversed__")
    if method is not None and not isinstance(sequence, (*_STORED, range)):
        return vm.call(method, ())
    return vm.call(polyfills.iterate_backwards, (sequence,))
