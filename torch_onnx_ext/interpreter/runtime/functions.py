"""Builtins that ask about a value's type, or convert it."""

import abc
import operator
import typing
from types import FunctionType, UnionType
from typing import TYPE_CHECKING

import numpy as np

from ..frames import Owner
from ..polyfills import protocols
from ..registry import intrinsic
from ..values import DECLINED, NULL, Opaque, Raised, Symbolic, Uncapturable, Value, get_type
from . import scalars
from .attributes import (
    find_in_type,
    find_special,
    get_instance_dict,
    get_lookup_type,
    note_optional_read,
    run_native,
)

if TYPE_CHECKING:
    from ..machine import Interpreter


def _get_known_type(vm: Interpreter, value: Value) -> type:
    value = vm.resolve(value)
    if type(value) is Opaque and value.python_type is object:
        raise Uncapturable(value.reason)
    return get_type(value)


@intrinsic(type)
def _get_type(vm: Interpreter, *args: Value, **_: Value) -> Value:
    return _get_known_type(vm, args[0]) if len(args) == 1 else DECLINED


def _list_classes(vm: Interpreter, classes: Value) -> list[Value]:
    classes = vm.resolve(classes)
    if type(classes) is UnionType or type(classes) is tuple:
        parts = typing.get_args(classes) if type(classes) is UnionType else classes
        return [cls for part in parts for cls in _list_classes(vm, part)]
    return [classes]


@intrinsic(isinstance)
def _test_instance(vm: Interpreter, value: Value, classes: Value) -> Value:
    value, checks = vm.resolve(value), []
    actual = _get_known_type(vm, value)
    for cls in _list_classes(vm, classes):
        check = find_in_type(vm, type(cls), "__instancecheck__")
        if check is type.__instancecheck__ or check is abc.ABCMeta.__instancecheck__:
            if issubclass(actual, cls):
                return True
        elif type(check) is FunctionType and check.__module__ != "typing":
            checks.append((check, cls))
        elif (
            run_native(issubclass, actual, cls)
            if actual is not type(value)
            else run_native(isinstance, value, cls)
        ):
            return True
    if checks:
        return vm.call(protocols.run_instance_checks, (value, tuple(checks)))
    if (
        actual is type(value)
        and find_in_type(vm, actual, "__class__") is not vars(object)["__class__"]
    ):
        return run_native(isinstance, value, tuple(_list_classes(vm, classes)))
    return False


@intrinsic(type.__instancecheck__, abc.ABCMeta.__instancecheck__)
def _test_plain_instance(vm: Interpreter, cls: type, value: Value) -> bool:
    return issubclass(_get_known_type(vm, value), cls)


@intrinsic(callable)
def _test_callable(vm: Interpreter, value: Value) -> bool:
    return find_in_type(vm, get_lookup_type(vm.resolve(value)), "__call__") is not NULL


@intrinsic(hasattr)
def _test_attribute(vm: Interpreter, value: Value, name: Value) -> Value:
    note_optional_read(vm, value, name)
    return vm.call(protocols.has_attribute, (value, name))


def _define_conversion(target: Value, *names: str) -> None:
    is_float = names[0] == "__float__"
    cls = target if isinstance(target, type) else int

    @intrinsic(target)
    def convert(vm: Interpreter, *args: Value, **kwargs: Value) -> Value:
        if len(args) != 1 or kwargs:
            return DECLINED
        value = vm.resolve(args[0])
        if scalars.is_symbolic_scalar(value):
            if target is operator.index and issubclass(get_type(value), float):
                raise Raised(TypeError("'float' object cannot be interpreted as an integer"))
            value = value if is_float else scalars.round_to_integer(vm, "trunc", value)
            return scalars.retype_scalar(vm, value, cls)
        methods = () if type(value) is Opaque else (find_special(vm, value, name) for name in names)
        method = next(filter(None, methods), None)
        if method is not None and (
            vm.is_tensor(value) or type(getattr(method, "__func__", None)) is FunctionType
        ):
            return vm.call(protocols.convert_result, (target, method))
        return run_native(target, value) if scalars.is_scalar(value) else DECLINED


for _target in (int, np.int64, np.int32):
    _define_conversion(_target, "__int__", "__index__")
for _target in (float, np.float64):  # type: ignore[assignment]
    _define_conversion(_target, "__float__", "__index__")
_define_conversion(operator.index, "__index__")


@intrinsic(hash)
def _compute_hash(vm: Interpreter, value: Value) -> Value:
    return _get_identity(vm, value) if vm.is_tensor(vm.resolve(value)) else DECLINED


@intrinsic(id)
def _get_identity(vm: Interpreter, value: Value) -> Value:
    value = vm.resolve(value)
    # The standard library only uses it to share copies, which is then missed at worst.
    if vm.is_tensor(value) and vm.frame.owner != Owner.RUNTIME:
        if sources := vm.domain.list_identities(value):
            return _get_identity(vm, vm.choose(sources))
        if sources is not None:
            return Opaque("the result depends on which object a tensor is", int)
    return id(value)


@intrinsic(dir)
def _list_attributes(vm: Interpreter, value: Value) -> Value:
    value = vm.resolve(value)
    if issubclass(type(value), Symbolic):
        return dir(_get_known_type(vm, value))
    vm.open(get_instance_dict(value))
    return vm.heap.register(run_native(dir, value))
