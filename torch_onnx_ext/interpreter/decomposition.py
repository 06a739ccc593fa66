"""Takes values apart, so that joins and loops can treat every kind in one way."""

import collections
import functools
from collections.abc import Iterator, Sequence
from types import CellType, MethodType, SimpleNamespace

import numpy as np

from ..control_flow.bdd import Predicate
from ..shapes.graph import Term
from .heap import list_slots
from .paths import PathContext
from .values import (
    Contents,
    Description,
    GuardedUnion,
    Opaque,
    Parts,
    Span,
    SymbolicBool,
    SymbolicScalar,
    Tags,
    Value,
    get_type,
)

NUMBER_TYPES = frozenset((int, float, np.int32, np.int64, np.float64))
_EQUATABLE = frozenset((int, bool, str, bytes, range, np.int64))
# The C classes whose objects can be rebuilt, with the settings that their constructors take.
_ALLOCATORS: dict[type, tuple[str, ...]] = {
    **dict.fromkeys((object, list, set, dict, collections.OrderedDict, SimpleNamespace), ()),
    CellType: (),
    collections.deque: ("maxlen",),
    collections.defaultdict: ("default_factory",),
}
_IMMUTABLE_TYPE, _HEAP_TYPE = 1 << 8, 1 << 9


def identify(value: Value) -> object:
    """A key that two values share only if the model cannot tell them apart."""
    cls = type(value)
    if cls in _EQUATABLE or cls.__base__ is Description:
        return cls, value
    if cls is float or cls is complex or issubclass(cls, np.generic):
        return cls, repr(value)
    if cls is tuple or cls is frozenset:
        return cls, tuple(map(identify, value))
    if cls is SymbolicScalar:
        return value.python_type, value.value
    return (cls, value.predicate) if cls is SymbolicBool else id(value)


def is_same(a: Value, b: Value) -> bool:
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if type(a) is Contents:
        return a.kind is b.kind and is_same(a.keys, b.keys) and is_same(a.items, b.items)
    if type(a) is Span:
        return is_same((a.length, a.function, a.arguments), (b.length, b.function, b.arguments))
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_same, a, b, strict=True))
    return a == b if type(a) is Tags else identify(a) == identify(b)


def list_alternatives(
    vm: PathContext, value: Value, condition: Predicate
) -> Iterator[tuple[Predicate, Value]]:
    """Each value that is possible under ``condition``, with its own path condition."""
    if type(value) is not GuardedUnion:
        yield condition, value
        return
    for predicate, alternative in value.alternatives:
        if narrowed := vm.conditions.conjoin(predicate, condition):
            yield narrowed, alternative


def make_union(vm: PathContext, alternatives: list[tuple[Predicate, Value]]) -> Value:
    if len(alternatives) == 1:
        return alternatives[0][1]
    predicates = vm.conditions.partition([condition for condition, _ in alternatives])
    return GuardedUnion([(p, value) for p, (_, value) in zip(predicates, alternatives)])


def _outline_items(items: Sequence[Value]) -> object:
    """A span stands for many items, so it merges only with a span of its kind at its index."""
    if Span not in map(type, items):
        return len(items)
    return tuple((x.function, len(x.arguments)) if type(x) is Span else None for x in items)


def decompose(vm: PathContext, value: Value, loop_start: int | None = None) -> Parts:
    """With ``loop_start``, objects that were allocated since are taken apart too."""
    cls = type(value)
    if cls is bool or cls is SymbolicBool:
        return Parts(bool)
    if cls in NUMBER_TYPES or cls is SymbolicScalar:
        return Parts(get_type(value))
    if cls is Term:
        return Parts((Term, value.dtype, value.rank))
    if cls is Tags:
        return Parts(Tags)
    if cls is Opaque:
        return Parts((Opaque, value.python_type))
    if cls is Contents:
        kind, keys, items = value
        key = Contents, kind, identify(keys), _outline_items(items)
        return Parts(key, items, lambda new: Contents(kind, keys, tuple(new)))
    if issubclass(cls, tuple):
        key = tuple, get_type(value), _outline_items([*tuple.__iter__(value)])  # type: ignore[assignment]
        return Parts(key, [*tuple.__iter__(value)], functools.partial(vm.domain.build_tuple, cls))
    if cls is Span:
        key = Span, value.function, len(value.arguments)  # type: ignore[assignment]
        children = [value.length, *value.arguments]
        return Parts(key, children, lambda new: Span(new[0], value.function, tuple(new[1:])))
    if cls is slice:
        return Parts(slice, [value.start, value.stop, value.step], lambda new: slice(*new))
    if cls is MethodType:  # its owner stays a union, since a method cannot be bound to one
        return Parts((MethodType, id(value.__func__), identify(value.__self__)))
    if (parts := vm.domain.decompose(value, loop_start)) is not None:
        return parts
    if loop_start is not None and vm.heap.is_born_since(value, loop_start):
        return _decompose_object(vm, value) or Parts(identify(value))
    return Parts(identify(value))


def _is_native(cls: type) -> bool:
    return not cls.__flags__ & _HEAP_TYPE or bool(cls.__flags__ & _IMMUTABLE_TYPE)


def _decompose_object(vm: PathContext, value: Value) -> Parts | None:
    cls, heap = type(value), vm.heap
    base: Value = next(filter(_is_native, cls.__mro__))
    if base not in _ALLOCATORS or "__new__" in vars(cls) and list_slots(cls):
        return None
    settings = [getattr(value, name) for name in _ALLOCATORS[base]]
    has_dict, frozen = cls.__dictoffset__ != 0, heap.frozen.get(id(value))

    def list_stores(instance: Value) -> list[Value]:
        return [instance, *([object.__getattribute__(instance, "__dict__")] if has_dict else [])]

    def build_object(contents: list[Value]) -> Value:
        new = base.__new__(cls)
        if settings:
            base.__init__(new, *[()] * (base is collections.deque), *settings)
        for store, item in zip(list_stores(new), contents):
            heap.write(heap.register(store), item)
        if frozen:
            heap.freeze(new, frozen[1])
        return new

    children = list(map(heap.read, list_stores(value)))
    return Parts((object, cls, bool(frozen), *map(identify, settings)), children, build_object)
