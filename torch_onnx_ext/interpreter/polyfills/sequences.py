"""Lists, tuples, deques and ranges, where items must be compared or spans taken apart."""

import bisect
import collections
import heapq
import itertools
import operator
from collections.abc import Iterator, Sequence

from ..registry import fallback, polyfill
from ..values import Value

_Deque = collections.deque


# The runtime registers intrinsics for these four.


def is_symbolic(value: Value) -> bool:
    """Whether a scalar depends on the inputs."""
    raise NotImplementedError


def create_span(length: Value, function: Value, *arguments: Value) -> Value:
    raise NotImplementedError


def list_segments(sequence: Value) -> tuple[Value, ...]:
    raise NotImplementedError


def fix_length(sequence: Value) -> tuple[Value, ...]:
    """The items without spans, on a path that is specialized to their number."""
    raise NotImplementedError


def expand_segments(segments: Value, lengths: tuple[int | None, ...]) -> tuple[Value, ...]:
    items = []
    for index in range(len(lengths)):
        item, function, arguments = segments[index]
        length = lengths[index]
        items += [item] if length is None else [function(i, *arguments) for i in range(length)]
    return tuple(items)


def make_sequence(length: Value, function: Value, *arguments: Value) -> tuple[Value, ...]:
    """The tuple of ``function(index, *arguments)``, which is lazy if ``length`` is symbolic."""
    if is_symbolic(length):
        return (create_span(length, function, *arguments),)
    return tuple([function(index, *arguments) for index in range(length)])


def read_progression(index: Value, start: Value, step: Value, stop: Value = None) -> Value:
    return start + index * step


def read_repeated(index: Value, items: Sequence[Value]) -> Value:
    return items[index % len(items)]


def _read_strided(index: Value, items: Sequence[Value], start: Value, step: Value) -> Value:
    return items[start + index * step]


class SymbolicRange(tuple[Value]):
    """Holds one span."""

    __slots__ = ()
    reported_type = range
    start = property(lambda self: list_segments(self)[0][2][0])
    step = property(lambda self: list_segments(self)[0][2][1])

    stop = property(lambda self: list_segments(self)[0][2][2])

    def __reversed__(self) -> Value:
        return iter(self[::-1])

    def __eq__(self, other: Value) -> Value:
        return isinstance(other, range) and tuple(self) == tuple(other)

    def __ne__(self, other: Value) -> Value:
        return not self == other

    def __contains__(self, item: Value) -> Value:
        index, remainder = divmod(item - self.start, self.step)
        return (remainder == 0) & (index >= 0) & (index < len(self))


def make_range(*bounds: Value) -> Value:
    start, stop, step = map(
        operator.index, (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    )
    if not (is_symbolic(start) or is_symbolic(stop) or is_symbolic(step)):
        return range(start, stop, step)
    if step == 0:
        raise ValueError("range() arg 3 must not be zero")
    span = create_span(max(-((start - stop) // step), 0), read_progression, start, step, stop)
    return tuple.__new__(SymbolicRange, (span,))


@fallback(range.__contains__)
def _range_contains(values: range, item: Value) -> Value:
    index, remainder = divmod(item - values.start, values.step)
    return (remainder == 0) & (index >= 0) & (index < len(values))


def _convert_key(key: Value) -> Value:
    if type(key) is not slice:
        return operator.index(key)
    return slice(*[b if b is None else operator.index(b) for b in (key.start, key.stop, key.step)])


def load_converted(items: Value, key: Value) -> Value:
    return items[_convert_key(key)]


def repeat_converted(sequence: Value, count: Value) -> Value:
    return sequence * operator.index(count)


@fallback(slice.indices)
def clamp_slice(key: slice, length: Value) -> tuple[Value, Value, Value]:
    key = _convert_key(key)
    step = 1 if key.step is None else key.step
    if step == 0:
        raise ValueError("slice step cannot be zero")
    low, high = (0, length) if step > 0 else (-1, length - 1)
    bounds = []
    for bound, default in (
        (key.start, low if step > 0 else high),
        (key.stop, high if step > 0 else low),
    ):
        if bound is not None:
            default = min(max(bound + length if bound < 0 else bound, low), high)
        bounds.append(default)
    return bounds[0], bounds[1], step


def slice_lazily(like: Value, items: Value, key: slice) -> Value:
    start, stop, step = clamp_slice(key, len(items))
    length, segments = (
        max(-((start - stop) // step), 0),
        list_segments(items if type(items) is tuple else ()),
    )
    if type(items) is range or (len(segments) == 1 and segments[0][1] is read_progression):
        first, stride = segments[0][2][:2] if segments else (items.start, items.step)
        if isinstance(like, range):
            return range(first + start * stride, first + stop * stride, stride * step)
        result = make_sequence(length, read_progression, first + start * stride, stride * step)
    else:
        result = make_sequence(length, _read_strided, items, start, step)
    return list(result) if isinstance(like, list) else result


def write_by_slices(
    method: Value, target: Value, key: Value, values: Value, has_spans: bool
) -> Value:
    key, name = _convert_key(key), method.__name__
    is_slice = type(key) is slice
    if not has_spans:
        return method(target, key, *[tuple(value) if is_slice else value for value in values])
    items, result = tuple(target), None
    if is_slice:
        start, stop, step = clamp_slice(key, len(items))
        if step != 1:
            target[:] = fix_length(items)
            return method(target, key, *values)
        stop, values = max(start, stop), values and tuple(values[0])
    elif name == "insert":
        start = stop = clamp_slice(slice(key), len(items))[1]
    else:
        result, start = items[key], key + len(items) if key < 0 else key
        stop = start + 1
    list.clear(target)
    list.extend(target, items[:start] + values + items[stop:])
    return result if name == "pop" else None


def extend_list(target: list[Value], source: Value) -> None:
    iterator = iter(source)
    if (rest := take_remaining(iterator)) is not None:
        return list.extend(target, rest)
    for item in iterator:
        list.append(target, item)


def take_remaining(iterator: Value) -> Value:
    """Empties an unused iterator over a tuple, and gives that tuple with its spans; or None."""
    if type(iterator).__name__ != "SequenceIterator" or type(iterator.source) is not tuple:
        return None
    if is_symbolic(iterator.index) or iterator.index or iterator.table is not None:
        return None
    items, iterator.source = iterator.source, ()
    return items


def collect_list(source: Value) -> list[Value]:
    items: list[Value] = []
    extend_list(items, source)
    return items


def collect_tuple(source: Value) -> tuple[Value, ...]:
    return tuple(collect_list(source))


@polyfill(list.__init__)
def _initialize_list(target: list[Value], source: Value = ()) -> None:
    list.clear(target)
    list.extend(target, source)


@polyfill(list.__iadd__)
def _extend_in_place(target: list[Value], source: Value) -> list[Value]:
    list.extend(target, source)
    return target


@polyfill(list.__imul__)
def _repeat_in_place(target: list[Value], count: Value) -> list[Value]:
    _initialize_list(target, tuple(target) * count)
    return target


@polyfill(list.reverse)
def _reverse_list(target: list[Value]) -> None:
    _initialize_list(target, tuple(target)[::-1])


@polyfill(_Deque)
def _make_deque(iterable: Value = (), maxlen: Value = None) -> Value:
    new = _Deque.__new__(_Deque)
    _Deque.__init__(new, (), maxlen)
    _extend_deque(new, iterable)
    return new


@polyfill(_Deque.extend)
def _extend_deque(target: Value, source: Value) -> None:
    for item in source:
        _Deque.append(target, item)


@polyfill(_Deque.extendleft)
def _extend_deque_left(target: Value, source: Value) -> None:
    for item in source:
        _Deque.appendleft(target, item)


def unpack_items(source: Value, before: int, after: int | None) -> tuple[Value, ...]:
    if after is None and hasattr(type(source), "__next__"):
        source = itertools.islice(source, before + 1)
    items = collect_tuple(source)
    if len(items) != before if after is None else len(items) < before + after:
        raise ValueError(f"wrong number of values to unpack (expected {before + (after or 0)})")
    head = [items[index] for index in range(before)]
    if after is None:
        return tuple(head)
    rest = list(items[before : -after or None])
    return (*head, rest, *[items[index] for index in range(-after, 0)])


class _Reversed:
    __slots__ = ("count", "length", "sequence")
    count: Value
    length: Value
    sequence: Value

    def __iter__(self) -> Value:
        return self

    def __next__(self) -> Value:
        if self.count >= self.length:
            raise StopIteration
        self.count += 1
        return self.sequence[self.length - self.count]


def iterate_backwards(sequence: Value) -> Iterator[Value]:
    if isinstance(sequence, tuple | range):
        return iter(sequence[::-1])
    iterator: Value = _Reversed()
    iterator.sequence, iterator.length, iterator.count = sequence, len(sequence), 0
    return iterator


@fallback(list.__contains__, tuple.__contains__, _Deque.__contains__)
def contains_item(items: Value, item: Value) -> bool:
    return any(other is item or other == item for other in items)


@fallback(list.index, tuple.index, _Deque.index)
def _find_index(items: Value, item: Value, start: Value = 0, stop: Value = None) -> Value:
    for index in range(*clamp_slice(slice(start, stop), len(items))):
        if items[index] is item or items[index] == item:
            return index
    raise ValueError("the item is not in the sequence")


@fallback(list.count, tuple.count, _Deque.count)
def _count_item(items: Value, item: Value) -> Value:
    return sum(other is item or bool(other == item) for other in items)


@fallback(list.remove)
def _remove_item(items: list[Value], item: Value) -> None:
    del items[_find_index(items, item)]


def _define_comparison(cls: type[Value], name: str) -> None:
    compare = getattr(operator, name)

    @fallback(getattr(cls, f"__{name}__"))
    def compare_sequences(a: Value, b: Value) -> Value:
        if not isinstance(b, cls):
            return NotImplemented
        if name in ("eq", "ne") and len(a) != len(b):
            return name == "ne"
        for x, y in zip(a, b):
            if x is not y and not x == y:
                return name == "ne" if name in ("eq", "ne") else compare(x, y)
        return compare(len(a), len(b))


for _cls in (list, tuple, _Deque):
    for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
        _define_comparison(_cls, _name)


@fallback(list.sort)
def _sort_list(items: list[Value], *, key: Value = None, reverse: Value = False) -> None:
    """A stable insertion sort, whose paths merge after each comparison."""
    values = list(fix_length(items))
    keys = values[:] if key is None else [key(value) for value in values]
    if all(type(k) in (int, float, str) and not is_symbolic(k) for k in keys):
        order = sorted([(k, -i if reverse else i) for i, k in enumerate(keys)], reverse=reverse)
        return _initialize_list(items, [values[abs(index)] for _, index in order])
    for end in range(1, len(values)):
        for i in range(end, 0, -1):
            if keys[i - 1] < keys[i] if reverse else keys[i] < keys[i - 1]:
                keys[i - 1], keys[i] = keys[i], keys[i - 1]
                values[i - 1], values[i] = values[i], values[i - 1]
    _initialize_list(items, values)


@polyfill(sorted)
def _sort_items(source: Value, **options: Value) -> list[Value]:
    items = list(source)
    items.sort(**options)
    return items


def _define_bisection(function: Value, is_right: bool) -> None:
    @fallback(function)
    def find_position(
        a: Value, x: Value, lo: Value = 0, hi: Value = None, key: Value = None
    ) -> int:
        hi = len(a) if hi is None else hi
        while lo < hi:
            middle = (lo + hi) // 2
            item = a[middle] if key is None else key(a[middle])
            lo, hi = (middle + 1, hi) if (not x < item if is_right else item < x) else (lo, middle)
        return lo


_define_bisection(bisect.bisect_left, False)
_define_bisection(bisect.bisect_right, True)


@fallback(heapq.heappush)
def _push_heap(heap: list[Value], item: Value) -> None:
    heap.append(item)
    heapq._siftdown(heap, 0, len(heap) - 1)  # type: ignore[attr-defined]


@fallback(heapq.heappop)
def _pop_heap(heap: list[Value]) -> Value:
    smallest = heap.pop()
    if heap:
        smallest, heap[0] = heap[0], smallest
        heapq._siftup(heap, 0)  # type: ignore[attr-defined]
    return smallest


def change_deque(method: Value, target: Value, args: tuple[Value, ...]) -> Value:
    """For one that holds a span. It is changed as a list."""
    items, name, limit, result = list(target), method.__name__, target.maxlen, None
    if name == "append":
        items = [*items, *args][-limit if limit else 0 :]
    elif name == "appendleft":
        items = [*args, *items][:limit]
    elif name in ("pop", "popleft"):
        result = items.pop(-1 if name == "pop" else 0)
    elif name != "clear":
        return method(refill_deque(target, fix_length(items)), *args)
    refill_deque(target, tuple(items) * (name != "clear"))
    return result


def refill_deque(target: Value, items: tuple[Value, ...]) -> Value:
    raise NotImplementedError
