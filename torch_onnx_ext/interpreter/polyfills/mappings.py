"""Dicts and sets, where keys or values must be handled one at a time."""

import collections
import operator
from collections.abc import Mapping

from ..registry import fallback, polyfill
from ..values import Value

_Ordered, _Default = collections.OrderedDict, collections.defaultdict


def update_table(store: Value, target: Value, source: Value, keywords: Mapping[str, Value]) -> None:
    if isinstance(source, dict) and type(source).__iter__ is dict.__iter__:
        source = dict.items(source)
    elif hasattr(source, "keys"):
        source = [(key, source[key]) for key in source.keys()]
    for key, value in source:
        store(target, key, value)
    for key, value in keywords.items():
        store(target, key, value)


def merge_keywords(target: dict[str, Value], source: Value) -> None:
    for key in source.keys():
        if key in target:
            raise TypeError(f"got multiple values for keyword argument {key!r}")
        target[key] = source[key]


@polyfill(_Ordered.update, _Ordered.__init__)
def _update_ordered(target: Value, source: Value = (), /, **keywords: Value) -> None:
    update_table(type(target).__setitem__, target, source, keywords)


def set_default_factory(table: Value, factory: Value) -> None:
    raise NotImplementedError


@polyfill(_Default.__init__)
def _initialize_default(
    target: Value, factory: Value = None, /, *args: Value, **keywords: Value
) -> None:
    set_default_factory(target, factory)
    dict.update(target, *args, **keywords)


@polyfill(_Default.__missing__)
def _add_default(target: Value, key: Value) -> Value:
    if target.default_factory is None:
        raise KeyError(key)
    target[key] = value = target.default_factory()
    return value


@polyfill(vars(dict)["fromkeys"], vars(_Ordered)["fromkeys"])
def _make_from_keys(cls: Value, keys: Value, value: Value = None) -> Value:
    table = cls()
    for key in keys:
        table[key] = value
    return table


@polyfill(collections._count_elements)  # type: ignore[attr-defined]
def _count_elements(table: Value, items: Value) -> None:
    for item in items:
        table[item] = table.get(item, 0) + 1


@polyfill(dict.__ior__, _Ordered.__ior__)
def _merge_in_place(target: Value, source: Value) -> Value:
    target.update(source)
    return target


@polyfill(dict.__or__, _Ordered.__or__)
def _merge_tables(first: Value, second: Value) -> Value:
    return _merge_in_place(first.copy(), second) if isinstance(second, dict) else NotImplemented


@fallback(dict.__eq__, _Ordered.__eq__)
def _compare_tables(a: Value, b: Value) -> Value:
    if not isinstance(b, dict):
        return NotImplemented
    if isinstance(a, _Ordered) and isinstance(b, _Ordered):
        return list(a.items()) == list(b.items())
    return len(a) == len(b) and all(k in b and (v is b[k] or v == b[k]) for k, v in a.items())


@fallback(dict.__ne__, _Ordered.__ne__)
def _distinguish_tables(a: Value, b: Value) -> Value:
    return not _compare_tables(a, b) if isinstance(b, dict) else NotImplemented


@polyfill(set.update, set.__init__)
def _update_set(target: Value, *sources: Value) -> None:
    for source in sources:
        for item in list_members(source):
            set.add(target, item)


def list_members(source: Value) -> Value:
    """For a use to which the order of a set does not matter."""
    raise NotImplementedError


@fallback(set.issubset, set.__le__, frozenset.issubset, frozenset.__le__)
def _is_subset(a: Value, b: Value) -> bool:
    members = set(b)
    return all(item in members for item in list_members(a))


def _define_set_methods(cls: type, names: str, function: Value) -> None:
    def apply_operator(a: Value, b: Value) -> Value:
        return function(a, b) if isinstance(b, set | frozenset) else NotImplemented

    for name in names.split():
        fallback(getattr(cls, name))(apply_operator if name.startswith("__") else function)


def _filter_members(a: Value, b: Value, keeps_shared: bool) -> Value:
    members = set(b)
    return type(a)([item for item in list_members(a) if (item in members) == keeps_shared])


for _cls in (set, frozenset):
    _define_set_methods(_cls, "__eq__", lambda a, b: len(a) == len(b) and _is_subset(a, b))
    _define_set_methods(_cls, "__ne__", lambda a, b: not operator.eq(a, b))
    _define_set_methods(_cls, "__ge__ issuperset", lambda a, b: _is_subset(b, a))
    _define_set_methods(
        _cls, "__or__ union", lambda a, b: type(a)([*list_members(a), *list_members(b)])
    )
    _define_set_methods(_cls, "__and__ intersection", lambda a, b: _filter_members(a, b, True))
    _define_set_methods(_cls, "__sub__ difference", lambda a, b: _filter_members(a, b, False))


def _define_in_place(function: Value, *methods: Value) -> None:
    @fallback(*methods)
    def update_members(target: Value, other: Value) -> Value:
        members = list_members(function(target, set(other)))
        target.clear()
        target.update(members)
        return target


_define_in_place(operator.or_, set.__ior__)
_define_in_place(operator.and_, set.__iand__, set.intersection_update)
_define_in_place(operator.sub, set.__isub__, set.difference_update)


def _define_view_operator(name: str) -> None:
    function, view = getattr(operator, f"__{name}__"), type({0: 0}.keys())
    fallback(getattr(view, f"__{name}__"))(lambda a, b: function(set(a), set(b)))
    if reflected := getattr(view, f"__r{name}__", None):
        fallback(reflected)(lambda a, b: function(set(b), set(a)))


for _name in ("and", "or", "sub", "xor", "eq", "ne", "le", "ge", "lt", "gt"):
    _define_view_operator(_name)
