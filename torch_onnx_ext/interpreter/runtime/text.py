"""Text. One that is made from a proxy is opaque, and so costs nothing unless it is used."""

import functools
from types import FunctionType
from typing import TYPE_CHECKING

from ..registry import intrinsic, operation
from ..values import DECLINED, Opaque, Value, get_type
from . import natives
from .attributes import find_in_type, run_native
from .scalars import is_scalar

if TYPE_CHECKING:
    from ..machine import Interpreter

_REASON = "a text that is made from the inputs is used"
_METHODS = {str: ("__str__", "__repr__"), repr: ("__repr__",), format: ("__format__",)}


def _is_immutable(value: Value) -> bool:
    if type(value) is tuple:
        return all(map(_is_immutable, value))
    return is_scalar(value) or get_type(value) is str


def _make_text(function: Value, vm: Interpreter, /, *args: Value, **kwargs: Value) -> Value:
    if args and (value := vm.resolve(args[0])) is not None and not vm.is_tensor(value):
        methods = (find_in_type(vm, type(value), name) for name in _METHODS.get(function, ()))
        method = next((m for m in methods if m is not object.__str__), None)
        if type(method) is FunctionType and type(value).__module__ not in (
            "enum",
            Opaque.__module__,
        ):
            return vm.call(method, (value, *(args[1:] or ("",) * (function is format))))
    if function is format and vm.is_tensor(value := vm.resolve(args[0])):
        args = vm.domain.get_formatted(value), *args[1:]
    if function is str.join and not isinstance(vm.resolve(args[1]), list | tuple | str):
        return DECLINED
    inspector = natives.Inspector(vm)
    values, keywords = inspector.visit((args, tuple(kwargs.items())))
    if not inspector.is_symbolic:
        return run_native(function, *values, **dict(keywords))
    if function is str.join and type(values[1]) is list:
        values = values[0], tuple(values[1])
    return Opaque(
        _REASON, str, (function, *values) if _is_immutable(values) and not kwargs else None
    )


for _function in (str, repr, ascii, format, str.format, str.__mod__, str.join, bin, hex, oct):
    intrinsic(_function)(functools.partial(_make_text, _function))


@operation
def format_value(vm: Interpreter, value: Value, specification: Value) -> Value:
    if type(value) is str and specification == "":
        return value
    return vm.call(format, (value, specification))


@operation
def build_string(vm: Interpreter, *parts: Value) -> Value:
    return _make_text(str.join, vm, "", parts)
