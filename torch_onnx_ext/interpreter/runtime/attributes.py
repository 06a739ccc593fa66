"""Attribute lookup and the descriptor protocol."""

import threading
import weakref
from types import (
    BuiltinFunctionType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import TYPE_CHECKING

import numpy as np

from ..decomposition import list_alternatives
from ..frames import Owner
from ..heap import list_slots
from ..polyfills import protocols
from ..polyfills.scalar_methods import ScalarMethods
from ..registry import INTRINSICS, intrinsic, operation
from ..values import (
    NULL,
    Contents,
    GuardedUnion,
    Opaque,
    Raised,
    Symbolic,
    Uncapturable,
    Value,
    get_type,
)

if TYPE_CHECKING:
    from ..machine import Interpreter

_METHOD_TYPES = frozenset((FunctionType, MethodDescriptorType, WrapperDescriptorType))
_STATE_TYPES = frozenset((int, float, bool, type(None)))
_TEXT_METHODS = frozenset("format join lower lstrip replace rstrip strip upper".split())
# A class that replaces another must define each of that class's members but these.
_UNOBSERVED = frozenset(
    f"__{name}__" for name in "getattribute new init del repr str format hash dict".split()
)
_HEAP_TYPE = 1 << 9
_read_mro, _read_vars = (vars(type)[name].__get__ for name in ("__mro__", "__dict__"))


def find_in_type(vm: Interpreter, cls: type, name: str) -> Value:
    """NULL if no class in the method resolution order has it."""
    if vm.heap.variants:
        for base in _read_mro(cls):
            vm.open(base)
    cache = vm.heap.type_attributes.setdefault(cls, {})
    if name not in cache:
        found = _find_in_bases(_read_mro(cls), name)
        if (real := _read_vars(cls).get("reported_type")) and found is vars(object).get(name, NULL):
            if name not in _UNOBSERVED and _find_in_bases(real.__mro__, name) is not found:
                raise Uncapturable(
                    f"{real.__module__}.{real.__name__}.{name} is not modelled".removeprefix(
                        "builtins."
                    )
                )
        cache[name] = found
    found = cache[name]
    return vm.resolve(found) if type(found) is GuardedUnion else found


def _find_in_bases(bases: tuple[type, ...], name: str) -> Value:
    return next((members[name] for members in map(_read_vars, bases) if name in members), NULL)


def get_lookup_type(value: Value) -> type:
    return value.python_type if issubclass(type(value), Symbolic) else type(value)


def find_special(vm: Interpreter, value: Value, name: str) -> Value:
    """The bound special method, or None."""
    if type(value) is Opaque:
        raise Uncapturable(value.reason)
    cls = get_lookup_type(value)
    method = find_in_type(vm, cls, name)
    return None if method is NULL or method is None else bind_descriptor(vm, method, value, cls)


def run_native(function: Value, *args: Value, **kwargs: Value) -> Value:
    """For arguments that native code may see. Its exception is the model's."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        types = map(type, (*args, *kwargs.values()))
        if type(error) is TypeError and any(issubclass(cls, Symbolic) for cls in types):
            raise Uncapturable("a value that depends on the inputs reaches native code") from None
        raise Raised(error.with_traceback(None)) from None


def bind_descriptor(vm: Interpreter, attribute: Value, instance: Value, owner: type) -> Value:
    """``instance`` is NULL for an attribute of the class itself."""
    cls = type(attribute)
    if cls in _METHOD_TYPES and instance is not None:
        return attribute if instance is NULL else MethodType(attribute, instance)
    if cls is staticmethod:
        return attribute.__func__
    if cls is classmethod:
        return MethodType(attribute.__func__, owner)
    getter = find_in_type(vm, cls, "__get__")
    if getter is NULL:
        return attribute
    if type(getter) is FunctionType:
        return vm.call(getter, (attribute, None if instance is NULL else instance, owner))
    if instance is NULL:
        return run_native(getter, attribute, None, owner)
    if getter is property.__get__ and attribute.fget is not None:
        return vm.call(attribute.fget, (instance,))
    if attribute is vars(object)["__class__"]:
        return get_type(instance)
    if id(attribute) in INTRINSICS and cls is GetSetDescriptorType:
        return vm.call(attribute, (instance,))
    if issubclass(type(instance), np.ndarray):
        vm.open(instance if instance.base is None else instance.base)
    if instance is None:
        return run_native(getattr, None, attribute.__name__)
    return require_bound(
        vm, run_native(getter, attribute, vm.open(instance), owner), AttributeError
    )


@operation
def require_bound(vm: Interpreter, value: Value, error: type = UnboundLocalError) -> Value:
    if type(value) is GuardedUnion and any(item is NULL for _, item in value.alternatives):
        value = vm.resolve(value)
    if value is NULL:
        raise Raised(error("a variable is read before it is assigned"))
    return value


def get_instance_dict(value: Value) -> dict[str, Value] | None:
    if isinstance(value, threading.local):
        return threading.local.__getattribute__(value, "__dict__")
    has_dict = type(value).__dictoffset__ and not issubclass(type(value), type)
    return object.__getattribute__(value, "__dict__") if has_dict else None


def read_entry(vm: Interpreter, table: Value, name: str) -> Value:
    """Forks only if the paths disagree on this entry. NULL if there is none."""
    variants = vm.heap.variants.get(id(table))
    if type(variants) is GuardedUnion:
        found = [
            dict(zip(contents.keys, contents.items)).get(name, NULL)
            if type(contents) is Contents
            else contents
            for _, contents in list_alternatives(vm, variants, vm.graph.condition)
        ]
        if all(item is found[0] for item in found):
            return found[0]
    return dict.get(table if variants is None else vm.open(table), name, NULL)


def _is_data_descriptor(vm: Interpreter, attribute: Value) -> bool:
    cls = type(attribute)
    return (
        attribute is not NULL
        and cls is not FunctionType
        and find_in_type(vm, cls, "__set__") is not NULL
    )


def _raise_missing(value: Value, name: str) -> Raised:
    return Raised(AttributeError(f"{get_type(value).__name__!r} object has no attribute {name!r}"))


def load_generic(vm: Interpreter, value: Value, name: str) -> Value:
    """``object.__getattribute__`` or ``type.__getattribute__``, but NULL for a missing name."""
    cls = type(value)
    attribute = find_in_type(vm, cls, name)
    if _is_data_descriptor(vm, attribute):
        return bind_descriptor(vm, attribute, value, cls)
    if issubclass(cls, type):
        if (own := find_in_type(vm, value, name)) is not NULL:
            return bind_descriptor(vm, own, NULL, value)
    elif (table := get_instance_dict(value)) is not None:
        own = read_entry(vm, table, name)
        if type(attribute if own is NULL else own) in _STATE_TYPES:
            vm.note_read(table, name)
        if own is not NULL:
            return own
    return attribute if attribute is NULL else bind_descriptor(vm, attribute, value, cls)


@intrinsic(object.__getattribute__, type.__getattribute__, dict.__getattribute__)
@intrinsic(ModuleType.__getattribute__, list.__getattribute__, tuple.__getattribute__)
def _load_without_hooks(vm: Interpreter, value: Value, name: str) -> Value:
    value = vm.resolve(value)
    if vm.is_tensor(value):
        return vm.domain.load_attribute(value, name)
    if (found := load_generic(vm, value, name)) is NULL:
        raise _raise_missing(value, name)
    return found


def _load_from_super(vm: Interpreter, cls: type, instance: Value, name: str) -> Value:
    is_class = issubclass(type(instance), type) and cls in _read_mro(instance)
    owner = instance if is_class else get_lookup_type(instance)
    bases = _read_mro(owner)
    attribute = vm.resolve(_find_in_bases(bases[bases.index(cls) + 1 :], name))
    if attribute is NULL:
        raise Raised(AttributeError(f"'super' object has no attribute {name!r}"))
    return bind_descriptor(vm, attribute, NULL if is_class else instance, owner)


@operation
def load_super_attribute(vm: Interpreter, _: Value, cls: type, instance: Value, name: str) -> Value:
    return _load_from_super(vm, vm.resolve(cls), vm.resolve(instance), name)


def _load_from_proxy(vm: Interpreter, value: Value, name: str) -> Value:
    if type(value) is Opaque:
        if value.python_type is str and name in _TEXT_METHODS:
            return Opaque(value.reason, BuiltinFunctionType)
        return run_native(getattr, vm.concretize(value, ""), name)
    if name == "__class__":
        return value.python_type
    if not hasattr(value.python_type, name):
        raise _raise_missing(value, name)
    if name in vars(ScalarMethods):
        return bind_descriptor(vm, vars(ScalarMethods)[name], value, value.python_type)
    return getattr(vm.concretize(value, f"is asked for its {name}"), name)


@operation
def load_attribute(vm: Interpreter, value: Value, name: str, default: Value = NULL) -> Value:
    value = vm.resolve(value)
    cls = type(value)
    if cls is weakref.ProxyType or cls is weakref.CallableProxyType:
        value = run_native(getattr, value, "__repr__").__self__
        cls = type(value)
    is_special = issubclass(cls, (Symbolic, *vm.domain.tensor_types))
    reader = None if is_special else find_in_type(vm, cls, "__getattribute__")
    hook = NULL if is_special else find_in_type(vm, cls, "__getattr__")
    attribute = NULL if is_special else find_in_type(vm, cls, name)
    runs_code = type(reader) is FunctionType or (
        type(attribute) not in _METHOD_TYPES
        and find_in_type(vm, type(attribute), "__get__") is not NULL
    )
    if default is not NULL and (is_special or runs_code or cls is super or issubclass(cls, type)):
        return vm.call(protocols.load_or_default, (value, name, default))
    if is_special:
        is_tensor = vm.is_tensor(value)
        return (
            vm.domain.load_attribute(value, name)
            if is_tensor
            else _load_from_proxy(vm, value, name)
        )
    if cls is super:
        return _load_from_super(vm, value.__thisclass__, value.__self__, name)
    if runs_code and hook is not NULL:
        return vm.call(protocols.load_with_hook, (reader, hook, value, name))
    if type(reader) is FunctionType:
        return vm.call(reader, (value, name))
    if (found := load_generic(vm, value, name)) is not NULL:
        return found
    arguments = (value, name)
    if issubclass(cls, ModuleType) and hook is NULL:
        hook, arguments = read_entry(vm, vars(value), "__getattr__"), (name,)  # type: ignore[assignment]
    if cls is MethodType:
        return load_attribute(vm, value.__func__, name, default)
    if hook is not NULL:
        if default is not NULL:
            return vm.call(protocols.call_or_default, (hook, arguments, default))
        return vm.call(hook, arguments)
    if not cls.__flags__ & _HEAP_TYPE or reader is not object.__getattribute__:
        found = getattr(value, name, NULL)  # a C type may have its own lookup
    if found is NULL and default is NULL:
        raise _raise_missing(value, name)
    return default if found is NULL else found


@operation
def load_special(vm: Interpreter, value: Value, name: str) -> Value:
    value = vm.resolve(value)
    if (method := find_special(vm, value, name)) is None:
        raise Raised(TypeError(f"{get_type(value).__name__!r} object has no {name} method"))
    return method


@intrinsic(object.__setattr__, type.__setattr__, threading.local.__setattr__)
@intrinsic(object.__delattr__, type.__delattr__, threading.local.__delattr__)
def _store_generic(vm: Interpreter, target: Value, name: str, value: Value = NULL) -> None:
    """With no ``value``, it deletes."""
    target, name = vm.resolve(target), vm.concretize(name, "names an attribute")
    if vm.is_tensor(target):
        return vm.domain.store_attribute(target, name, value)
    cls, values = type(target), () if value is NULL else (value,)
    attribute = find_in_type(vm, cls, name)
    if _is_data_descriptor(vm, attribute):
        setter = find_in_type(vm, type(attribute), "__set__" if values else "__delete__")
        accessor = getattr(attribute, "fset" if values else "fdel", None)
        if type(setter) is FunctionType:
            return vm.call(setter, (attribute, target, *values))
        if isinstance(attribute, property) and accessor is not None:
            return vm.call(accessor, (target, *values))
        is_slot = type(attribute) is MemberDescriptorType and attribute in list_slots(cls)
        if is_slot and not isinstance(target, dict | list | set):
            vm.open_for_write(target)
        elif name == "__dict__" and values:
            source = dict(vm.open(vm.resolve(value)))
            return vm.heap.write(
                get_instance_dict(target), Contents(dict, (*source,), (*source.values(),))
            )
        elif not isinstance(attribute, property) and not _is_private(vm, target):
            raise Uncapturable(f"the attribute {name} of a {cls.__name__} is assigned")
        return run_native(setter, attribute, target, *values)
    if issubclass(cls, type):
        return run_native(
            type.__setattr__ if values else type.__delattr__,
            vm.open_for_write(target),
            name,
            *values,
        )
    table = get_instance_dict(target)
    if table is None or (not values and read_entry(vm, table, name) is NULL):
        raise _raise_missing(target, name)
    vm.open_for_write(table)
    vm.note_write(table, name)
    return table.__setitem__(name, value) if values else table.__delitem__(name)


def _is_private(vm: Interpreter, target: Value) -> bool:
    """Whether no other path, and nothing outside the capture, has seen ``target``."""
    started_at = vm.heap.current.started_at
    return isinstance(target, BaseException) or vm.heap.is_born_since(target, started_at)


@operation
def store_attribute(vm: Interpreter, value: Value, target: Value, name: str) -> None:
    target = vm.resolve(target)
    if issubclass(type(target), Symbolic) and not vm.is_tensor(target):
        raise Uncapturable(f"the attribute {name} of a value that is not modelled is assigned")
    hook = find_in_type(vm, type(target), "__delattr__" if value is NULL else "__setattr__")
    if type(hook) is FunctionType:
        return vm.call(hook, (target, name) if value is NULL else (target, name, value))
    return _store_generic(vm, target, name, value)


@operation
def delete_attribute(vm: Interpreter, target: Value, name: str) -> None:
    store_attribute(vm, NULL, target, name)


def _get_name(vm: Interpreter, name: Value) -> str:
    name = vm.concretize(name, "names an attribute", 512)
    if not isinstance(name, str):
        raise Raised(TypeError("attribute name must be string"))
    return name


@intrinsic(getattr)
def _get_attribute(vm: Interpreter, value: Value, name: Value, default: Value = NULL) -> Value:
    name = _get_name(vm, name)
    if default is not NULL:
        note_optional_read(vm, value, name)
    return load_attribute(vm, value, name, default)


def note_optional_read(vm: Interpreter, value: Value, name: Value) -> None:
    """That an attribute is missing is state too, if the model itself asks."""
    if vm.frame.owner >= Owner.LIBRARY and type(name) is str:
        table = get_instance_dict(vm.resolve(value))
        if table is not None and name not in table:
            vm.note_read(table, name)


@intrinsic(setattr, delattr)
def _set_attribute(vm: Interpreter, target: Value, name: Value, value: Value = NULL) -> None:
    store_attribute(vm, value, target, _get_name(vm, name))
