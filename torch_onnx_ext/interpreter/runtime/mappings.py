"""Dicts and sets. A symbolic key is compared with each stored one, since its hash is unknown."""

import collections
from collections.abc import Iterable
from types import FunctionType, MappingProxyType
from typing import TYPE_CHECKING

from ...control_flow.bdd import FALSE, TRUE, Predicate
from ..paths import MAX_ALTERNATIVES
from ..polyfills import mappings as polyfills
from ..registry import intrinsic, operation
from ..values import NULL, Opaque, Raised, SymbolicBool, Value
from . import natives
from .attributes import find_in_type, run_native
from .iterators import DICT_VIEWS, get_view_owner
from .scalars import compute_binary, get_number, get_predicate, is_scalar, is_symbolic_scalar

if TYPE_CHECKING:
    from ..machine import Interpreter

_Ordered = collections.OrderedDict


def _has_symbolic_part(vm: Interpreter, key: Value) -> bool:
    if issubclass(type(key), tuple):
        return any(_has_symbolic_part(vm, part) for part in tuple.__iter__(key))
    return (
        is_symbolic_scalar(key) or vm.is_tensor(key) and vm.domain.list_identities(key) is not None
    )


def _test_keys(vm: Interpreter, a: Value, b: Value) -> Predicate:
    if a is b:
        return TRUE
    if issubclass(type(a), tuple) and issubclass(type(b), tuple):
        holds = TRUE if tuple.__len__(a) == tuple.__len__(b) else FALSE
        for x, y in zip(tuple.__iter__(a), tuple.__iter__(b)):
            holds = holds and vm.conditions.conjoin(holds, _test_keys(vm, x, y))
        return holds
    if vm.is_tensor(a) and vm.is_tensor(b):
        return get_predicate(vm.domain.test_identity(a, b))
    if is_symbolic_scalar(a) or is_symbolic_scalar(b):
        return get_predicate(is_scalar(a) and is_scalar(b) and compute_binary(vm, "eq", a, b))
    return int(
        not any(map(vm.is_tensor, (a, b)))
        and not (_has_symbolic_part(vm, a) or _has_symbolic_part(vm, b))
        and hash(a) == hash(b)
        and a == b
    )


def _normalize_key(vm: Interpreter, key: Value) -> Value:
    key = vm.resolve(key)
    if type(key) is Opaque or type(key) is SymbolicBool:
        return vm.concretize(key, "is a key", MAX_ALTERNATIVES)
    if issubclass(type(key), tuple):
        items = [
            _normalize_key(vm, item) for item in natives.expand_spans(vm, [*tuple.__iter__(key)])
        ]
        is_same = len(items) == tuple.__len__(key) and all(
            a is b for a, b in zip(items, tuple.__iter__(key))
        )
        return key if is_same else vm.domain.build_tuple(type(key), items)
    if type(find_in_type(vm, type(key), "__eq__")) is FunctionType and not vm.is_tensor(key):
        natives.Inspector(vm).visit(key)
    return key


def find_key(vm: Interpreter, keys: Iterable[Value], key: Value) -> Value:
    """The stored key that equals ``key`` on the current path, or else ``key``."""
    if type(key) is str:
        return key
    key = _normalize_key(vm, key)
    is_symbolic = _has_symbolic_part(vm, key)
    if not is_symbolic and not vm.has_symbolic_keys:
        return key
    if is_symbolic_scalar(key):
        vm.reject_rolled_index(get_number(vm, key))
    vm.has_symbolic_keys = True
    remaining, alternatives = TRUE, []
    for stored in [k for k in keys if is_symbolic or _has_symbolic_part(vm, k)]:
        equal = _test_keys(vm, key, stored)
        alternatives.append((vm.conditions.conjoin(remaining, equal), stored))
        remaining = vm.conditions.subtract(remaining, equal)
    return vm.choose([*alternatives, (remaining, key)])


def _get_base(container: Value) -> Value:
    return next(base for base in (dict, set, frozenset) if isinstance(container, base))


def _define_keyed(method: Value, writes: bool) -> None:
    @intrinsic(method)
    def call_with_key(
        vm: Interpreter, container: Value, key: Value, *args: Value, **kwargs: Value
    ) -> Value:
        container = vm.open(vm.resolve(container))
        key = find_key(vm, _get_base(container).__iter__(container), key)
        name = key if type(key) is str else None
        if writes and name is not None:
            vm.note_write(container, name)
        if method.__name__ not in ("__setitem__", "__contains__", "add") or not (
            writes or name is not None and name in _get_base(container).__iter__(container)
        ):
            vm.note_read(container, name)
        if method is dict.__getitem__ and not run_native(dict.__contains__, container, key):
            if (missing := find_in_type(vm, type(container), "__missing__")) is not NULL:
                return vm.call(missing, (container, key))
            raise Raised(KeyError(key))
        return run_native(
            method, vm.open_for_write(container) if writes else container, key, *args, **kwargs
        )


def _define_structural(method: Value, writes: bool) -> None:
    @intrinsic(method)
    def call_method(vm: Interpreter, container: Value, *args: Value, **kwargs: Value) -> Value:
        container = vm.resolve(container)
        is_view = type(container) in DICT_VIEWS
        (vm.open_for_write if writes else vm.open)(
            get_view_owner(container) if is_view else container
        )
        result = run_native(method, container, *args, **kwargs)
        return vm.heap.register(result) if method.__name__ == "copy" else result


def _list_methods(classes: Iterable[type], names: str) -> list[Value]:
    return [vars(cls)[name] for cls in classes for name in names.split() if name in vars(cls)]


_TABLES = (dict, _Ordered, collections.defaultdict, set, frozenset)
for _method in _list_methods(_TABLES, "__getitem__ __contains__ get"):
    _define_keyed(_method, False)
for _method in _list_methods(
    _TABLES, "__setitem__ __delitem__ setdefault move_to_end add discard remove"
):
    _define_keyed(_method, True)
for _method in (dict.pop, _Ordered.pop):
    _define_keyed(_method, True)
for _method in _list_methods((*_TABLES, *DICT_VIEWS), "__len__ keys values items copy"):
    _define_structural(_method, False)
for _method in _list_methods(_TABLES, "clear popitem"):
    _define_structural(_method, True)


def _define_forwarded(owner: type, name: str) -> None:
    @intrinsic(vars(owner)[name])
    def call_on_table(vm: Interpreter, view: Value, *args: Value) -> Value:
        return vm.call(vars(dict)[name], (get_view_owner(vm.resolve(view)), *args))


for _name in "__getitem__ __contains__ __len__ get keys values items copy".split():
    _define_forwarded(MappingProxyType, _name)
_define_forwarded(type({}.keys()), "__contains__")


@operation
def build_dict(vm: Interpreter, *items: Value) -> Value:
    if all(type(key) is str for key in items[::2]):
        return vm.heap.register(dict(zip(items[::2], items[1::2])))
    return vm.call(dict, (tuple(zip(items[::2], items[1::2])),))


@operation
def build_set(vm: Interpreter, *items: Value) -> Value:
    return vm.call(set, (items,)) if items else vm.heap.register(set())


@operation
def add_to_dict(vm: Interpreter, key: Value, value: Value, target: Value) -> None:
    vm.call(dict.__setitem__, (target, key, value))


@operation
def add_to_set(vm: Interpreter, item: Value, target: Value) -> None:
    vm.call(set.add, (target, item))


@operation
def update_set(vm: Interpreter, source: Value, target: Value) -> None:
    vm.call(set.update, (target, source))


@intrinsic(dict.update, dict.__init__)
def _update_dict(vm: Interpreter, target: Value, source: Value = (), /, **kwargs: Value) -> None:
    target, source = vm.resolve(target), vm.resolve(source)
    is_empty = type(source) is tuple and not source
    if is_empty or (type(source) is dict and not vm.has_symbolic_keys):
        return dict.update(vm.open_for_write(target), vm.open(source), **kwargs)
    return vm.call(polyfills.update_table, (dict.__setitem__, target, source, kwargs))


@operation
def update_dict(vm: Interpreter, source: Value, target: Value) -> None:
    _update_dict(vm, target, source)


@operation
def merge_keywords(vm: Interpreter, source: Value, target: Value) -> None:
    source, target = vm.open(vm.resolve(source)), vm.open(vm.resolve(target))
    if type(source) is not dict:
        return vm.call(polyfills.merge_keywords, (target, source))
    if repeated := source.keys() & target.keys():
        raise Raised(TypeError(f"got multiple values for keyword argument {repeated.pop()!r}"))
    return vm.open_for_write(target).update(source)


@intrinsic(polyfills.set_default_factory)
def _set_default_factory(vm: Interpreter, table: Value, factory: Value) -> None:
    table.default_factory = vm.resolve(factory)


@intrinsic(polyfills.list_members)
def _list_members(vm: Interpreter, source: Value) -> Value:
    source = vm.resolve(source)
    return tuple(vm.open(source)) if type(source) in (set, frozenset) else source
