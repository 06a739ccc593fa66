"""Builtins and itertools functions that consume or combine iterators.

The common iterators are classes and not generators, so that their state has one form in a loop.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator

from ..registry import fallback, polyfill
from ..runtime.scalars import select_extreme
from ..values import Value
from .sequences import fix_length

_MISSING = object()


class _Iterator:
    __slots__ = ()

    def __iter__(self) -> Value:
        return self


@polyfill(enumerate)
class _Enumerate(_Iterator):
    __slots__ = ("count", "source")
    reported_type = enumerate

    def __init__(self, iterable: Value, start: Value = 0) -> None:
        self.source, self.count = iter(iterable), operator.index(start)

    def __next__(self) -> Value:
        item = next(self.source)
        self.count += 1
        return self.count - 1, item


@polyfill(zip)
class _Zip(_Iterator):
    __slots__ = ("sources", "strict")
    reported_type = zip

    def __init__(self, *iterables: Value, strict: bool = False) -> None:
        self.sources, self.strict = tuple([iter(source) for source in iterables]), strict

    def __next__(self) -> Value:
        items: tuple[Value, ...] = ()
        try:
            for source in self.sources:
                items += (next(source),)
        except StopIteration:
            if self.strict and (
                items or any(next(s, _MISSING) is not _MISSING for s in self.sources)
            ):
                raise ValueError("zip() arguments have different lengths") from None
            raise
        if not items:
            raise StopIteration
        return items


@polyfill(map)
class _Map(_Iterator):
    __slots__ = ("function", "source")
    reported_type = map

    def __init__(self, function: Value, *iterables: Value, strict: bool = False) -> None:
        self.function, self.source = function, _Zip(*iterables, strict=strict)

    def __next__(self) -> Value:
        return self.function(*next(self.source))


@polyfill(itertools.count)
class _Count(_Iterator):
    __slots__ = ("following", "step")

    def __init__(self, start: Value = 0, step: Value = 1) -> None:
        self.following, self.step = start, step

    def __next__(self) -> Value:
        item, self.following = self.following, self.following + self.step
        return item


@polyfill(itertools.islice)
class _Slice(_Iterator):
    __slots__ = ("index", "skipped", "source", "step", "stop")

    def __init__(self, iterable: Value, *bounds: Value) -> None:
        key = slice(*bounds)
        self.source, self.index, self.stop = iter(iterable), 0, key.stop
        self.skipped, self.step = key.start or 0, key.step or 1

    def __next__(self) -> Value:
        for _ in range(self.skipped):
            next(self.source)
        self.index, self.skipped = self.index + self.skipped + 1, 0
        if self.stop is not None and self.index > self.stop:
            raise StopIteration
        if self.step != 1:
            self.skipped = self.step - 1
            if self.stop is not None:
                self.skipped = min(self.skipped, self.stop - self.index)
        return next(self.source)


@polyfill(filter)
def _filter_items(function: Value, iterable: Value) -> Iterator[Value]:
    return (item for item in iterable if (item if function is None else function(item)))


@polyfill(itertools.filterfalse)
def _filter_false(function: Value, iterable: Value) -> Iterator[Value]:
    return (item for item in iterable if not (item if function is None else function(item)))


@polyfill(itertools.chain)
def _chain_iterables(*iterables: Value) -> Iterator[Value]:
    return (item for iterable in iterables for item in iterable)


@polyfill(vars(itertools.chain)["from_iterable"])
def _flatten_iterables(_: type, iterables: Value) -> Iterator[Value]:
    return (item for iterable in iterables for item in iterable)


@polyfill(itertools.repeat)
def _repeat_item(object: Value, times: Value = None) -> Iterator[Value]:
    return (object for _ in _Count()) if times is None else iter((object,) * times)


@polyfill(itertools.cycle)
def _cycle_items(iterable: Value) -> Iterator[Value]:
    items = tuple(iterable)
    return (items[index % len(items)] for index in (_Count() if items else ()))


@polyfill(itertools.starmap)
def _map_unpacked(function: Value, iterable: Value) -> Iterator[Value]:
    return (function(*item) for item in iterable)


@polyfill(itertools.takewhile)
def _take_while(function: Value, iterable: Value) -> Iterator[Value]:
    for item in iterable:
        if not function(item):
            return
        yield item


@polyfill(itertools.dropwhile)
def _drop_while(predicate: Value, iterable: Value) -> Value:
    is_dropping = True
    for item in iterable:
        if not (is_dropping := is_dropping and predicate(item)):
            yield item


@polyfill(itertools.compress)
def _select_items(data: Value, selectors: Value) -> Value:
    return (item for item, is_kept in zip(data, selectors) if is_kept)


@polyfill(itertools.pairwise)
def _pair_items(iterable: Value) -> Iterator[Value]:
    iterator = iter(iterable)
    previous = next(iterator, None)
    for item in iterator:
        yield previous, item
        previous = item


@polyfill(itertools.batched)
def _batch_items(iterable: Value, n: Value, *, strict: bool = False) -> Iterator[Value]:
    if n < 1:
        raise ValueError("n must be at least one")
    iterator = iter(iterable)
    while batch := tuple(itertools.islice(iterator, n)):
        if strict and len(batch) != n:
            raise ValueError("batched(): incomplete batch")
        yield batch


@polyfill(itertools.groupby)
def _group_items(iterable: Value, key: Value = None) -> Iterator[Value]:
    """Each group is read before it is yielded, and stays readable."""
    label, group = None, list[Value]()
    for item in iterable:
        current = item if key is None else key(item)
        if group and current is not label and current != label:
            yield label, iter(group)
            group = []
        label = label if group else current
        group.append(item)
    if group:
        yield label, iter(group)


@polyfill(itertools.accumulate)
def _accumulate_items(
    iterable: Value, func: Value = None, *, initial: Value = None
) -> Iterator[Value]:
    iterator = iter(iterable)
    total = next(iterator, _MISSING) if initial is None else initial
    if total is not _MISSING:
        yield total
        for item in iterator:
            total = total + item if func is None else func(total, item)
            yield total


@polyfill(itertools.zip_longest)
def _zip_longest(*iterables: Value, fillvalue: Value = None) -> Iterator[Value]:
    iterators = [iter(iterable) for iterable in iterables]
    while True:
        row = [next(iterator, _MISSING) for iterator in iterators]
        if all([item is _MISSING for item in row]):
            return
        yield tuple([fillvalue if item is _MISSING else item for item in row])


@fallback(itertools.product)
def _multiply_iterables(*iterables: Value, repeat: int = 1) -> Iterator[Value]:
    rows: list[tuple[Value, ...]] = [()]
    for column in [tuple(iterable) for iterable in iterables] * repeat:
        rows = [(*row, item) for row in rows for item in column]
    return iter(rows)


def _define_selection(function: Value) -> None:
    @fallback(function)
    def select_items(iterable: Value, *args: Value, **kwargs: Value) -> Iterator[Value]:
        items = fix_length(tuple(iterable))
        picks = function(range(len(items)), *args, **kwargs)
        return iter([tuple([items[index] for index in pick]) for pick in picks])


for _function in (itertools.combinations, itertools.permutations):
    _define_selection(_function)


@polyfill(functools.reduce)
def _reduce_items(function: Value, iterable: Value, initial: Value = _MISSING) -> Value:
    iterator = iter(iterable)
    if initial is _MISSING and (initial := next(iterator, _MISSING)) is _MISSING:
        raise TypeError("reduce() of empty iterable with no initial value")
    for item in iterator:
        initial = function(initial, item)
    return initial


@polyfill(any)
def _test_any(iterable: Value) -> bool:
    for item in iterable:
        if item:
            return True
    return False


@polyfill(all)
def _test_all(iterable: Value) -> bool:
    for item in iterable:
        if not item:
            return False
    return True


@polyfill(sum)
def _sum_items(iterable: Value, /, start: Value = 0) -> Value:
    """Like CPython, it keeps the rounding errors of a run of floats, and adds them at its end."""
    error = 0.0
    for item in iterable:
        if type(start) is float and type(item) in (float, int, bool):
            total = start + item
            error += (start - (total - (total - start))) + (item - (total - start))
            start = total
        else:
            start, error = _add_error(start, error) + item, 0.0
    return _add_error(start, error)


def _add_error(total: Value, error: float) -> Value:
    return total + error if type(total) is float and abs(error) < math.inf else total


@polyfill(math.prod)
def _multiply_items(iterable: Value, /, *, start: Value = 1) -> Value:
    for item in iterable:
        start = start * item
    return start


def _find_extreme(name: str, args: Value, key: Value, default: Value) -> Value:
    iterator = iter(args[0] if len(args) == 1 else args)
    best = next(iterator, _MISSING)
    if best is _MISSING:
        if default is _MISSING:
            raise ValueError(f"{name}() iterable argument is empty")
        return default
    best_rank = best if key is None else key(best)
    for item in iterator:
        rank = item if key is None else key(item)
        if key is None and (selected := select_extreme(name, best, item)) is not None:
            best = best_rank = selected
        elif rank < best_rank if name == "min" else rank > best_rank:
            best, best_rank = item, rank
    return best


@polyfill(min)
def _find_minimum(*args: Value, key: Value = None, default: Value = _MISSING) -> Value:
    return _find_extreme("min", args, key, default)


@polyfill(max)
def _find_maximum(*args: Value, key: Value = None, default: Value = _MISSING) -> Value:
    return _find_extreme("max", args, key, default)


@polyfill(operator.not_)
def _negate_truth(value: Value) -> bool:
    return not value


@polyfill(operator.is_not)
def _distinguish_objects(a: Value, b: Value) -> bool:
    return a is not b


@polyfill(operator.contains)
def _test_membership(container: Value, item: Value) -> bool:
    return item in container


@polyfill(operator.setitem)
def _store_item(container: Value, key: Value, value: Value) -> None:
    container[key] = value
