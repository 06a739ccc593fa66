"""Truth, identity, and unary and binary operators."""

import collections
import operator
from types import FunctionType
from typing import TYPE_CHECKING

import numpy as np

from ...shapes import real
from ..decomposition import list_alternatives
from ..polyfills import protocols
from ..registry import intrinsic, operation
from ..values import (
    COPIED,
    NULL,
    GuardedUnion,
    Opaque,
    Raised,
    SymbolicBool,
    SymbolicScalar,
    Uncapturable,
    Value,
    get_type,
    make_bool,
)
from . import natives, scalars
from .attributes import find_in_type, find_special, get_lookup_type, run_native

if TYPE_CHECKING:
    from ..machine import Interpreter

_PLAIN: frozenset[type] = frozenset((int, float, bool, str, bytes, type(None), complex))
_NUMBERS = (int, float, bool, complex)
_SEQUENCES = (list, tuple, str, bytes, collections.deque)
_REFLECTED = {"eq": "eq", "ne": "ne", "lt": "gt", "gt": "lt", "le": "ge", "ge": "le"}
_BINARY = "add and floordiv lshift matmul mul mod or pow rshift sub truediv xor".split()


@intrinsic(bool, operator.truth)
@operation
def convert_to_bool(vm: Interpreter, value: Value = False) -> Value:
    if type(value) in _PLAIN:
        return bool(value)
    value = vm.resolve(value)
    if type(value) is SymbolicBool:
        return value
    if type(value) is SymbolicScalar:
        return scalars.compute_binary(vm, "ne", value, 0)
    if type(value) is Opaque:
        return bool(vm.concretize(value, "is tested"))
    if (method := find_special(vm, value, "__bool__")) is not None:
        return vm.call(method, ())
    if find_special(vm, value, "__len__") is None:
        return True
    return vm.call(protocols.has_length, (value,))


@operation
def negate_bool(vm: Interpreter, flag: Value) -> Value:
    if type(flag) is bool:
        return not flag
    flag = vm.resolve(flag)
    if type(flag) is Opaque:
        raise Uncapturable(flag.reason)
    return make_bool(vm.conditions.negate(scalars.get_predicate(flag)))


@intrinsic(operator.is_)
@operation
def test_identity(vm: Interpreter, a: Value, b: Value) -> Value:
    if a is b:
        return True
    if type(a) is GuardedUnion and b is None:  # the most common test of a union needs no fork
        alternatives = list(list_alternatives(vm, a, vm.graph.condition))
        if not any(type(value) is Opaque for _, value in alternatives):
            holds = vm.conditions.disjoin(test for test, value in alternatives if value is None)
            return make_bool(vm.conditions.restrict(holds, vm.graph.condition))
    a, b = vm.resolve(a), vm.resolve(b)
    if vm.is_tensor(a) and vm.is_tensor(b):
        return vm.domain.test_identity(a, b)
    for value, other in ((a, b), (b, a)):
        if type(value) is Opaque and value.python_type in (object, get_type(other)):
            raise Uncapturable(value.reason)
        if scalars.is_symbolic_scalar(value) and get_type(value) is get_type(other):
            return scalars.compute_binary(vm, "eq", a, b)
        if type(a) is type(b) and vm.heap.frozen.get(id(value), (None, None))[1] == COPIED:
            raise Uncapturable(f"an object's identity is tested after {COPIED}")
    return a is b


@operation
def apply_unary(vm: Interpreter, value: Value, name: str) -> Value:
    value = vm.resolve(value)
    if scalars.is_symbolic_scalar(value):
        number = scalars.get_number(vm, value)
        if name == "abs":
            is_real = real.is_real(number)
            result = (
                real.apply("abs", number) if is_real else vm.graph.facts.maximum(number, -number)
            )
            return scalars.make_scalar(result, type(abs(get_type(value)(1))))
        operands = {
            "neg": ("mul", value, -1),
            "pos": ("mul", value, 1),
            "invert": ("sub", -1, value),
        }
        return scalars.compute_binary(vm, *operands[name])
    if (method := find_special(vm, value, f"__{name}__")) is None:
        raise Raised(TypeError(f"bad operand type for {name}: {get_type(value).__name__!r}"))
    return vm.call(method, ())


def _list_methods(vm: Interpreter, a: Value, b: Value, name: str, in_place: bool) -> list[Value]:
    """The methods that Python tries, in its order, each with its two arguments."""
    left, right = get_lookup_type(a), get_lookup_type(b)
    is_comparison = name in _REFLECTED
    reflected = f"__{_REFLECTED[name]}__" if is_comparison else f"__r{name}__"
    methods = [(find_in_type(vm, left, f"__{name}__"), a, b)]
    if left is not right or is_comparison:
        method = find_in_type(vm, right, reflected)
        overrides = is_comparison or method is not find_in_type(vm, left, reflected)
        is_first = left is not right and issubclass(right, left) and overrides
        methods.insert(0 if is_first else 1, (method, b, a))
    if in_place:
        methods.insert(0, (find_in_type(vm, left, f"__i{name}__"), a, b))
    # A symbolic scalar has no method for a non-scalar. Concatenation and repetition come last.
    methods = [m for m in methods if m[0] is not NULL and not scalars.is_symbolic_scalar(m[1])]
    methods = [m for m in methods if m[1] is not None]  # it compares by identity, the default
    methods = [m for m in methods if type(m[1]) not in _NUMBERS or isinstance(m[2], _NUMBERS)]
    if vm.is_tensor(a) or vm.is_tensor(b):
        methods = [m for m in methods if not isinstance(m[1], (*_PLAIN, np.generic, np.ndarray))]

    def is_sequence_method(method: Value) -> bool:
        return name in ("add", "mul") and getattr(method[0], "__objclass__", None) in _SEQUENCES

    return sorted(methods, key=is_sequence_method)


@operation
def apply_binary(vm: Interpreter, a: Value, b: Value, name: str, in_place: bool) -> Value:
    if type(a) in _PLAIN and type(b) in _PLAIN:
        return run_native(getattr(operator, f"__{name}__"), a, b)
    a, b = vm.resolve(a), vm.resolve(b)
    function = getattr(operator, f"__{'i' * in_place}{name}__")
    if scalars.is_scalar(a) and scalars.is_scalar(b):
        if scalars.is_symbolic_scalar(a) or scalars.is_symbolic_scalar(b):
            return scalars.compute_binary(vm, name, a, b)
        return run_native(function, a, b)
    if opaque := [value for value in (a, b) if type(value) is Opaque]:
        return _apply_to_opaque(vm, opaque[0], function, a, b)
    methods = _list_methods(vm, a, b, name, in_place)
    if all(type(m[0]) is not FunctionType and natives.is_general(m[0]) for m in methods):
        if not any(map(vm.is_tensor, (a, b))):
            is_numpy = any(isinstance(value, np.ndarray | np.generic) for value in (a, b))
            if is_numpy or not any(map(scalars.is_symbolic_scalar, (a, b))):
                if (
                    is_numpy
                    or name not in ("eq", "ne")
                    or not all(map(_compares_by_identity, methods))
                ):
                    return natives.call_native(vm, function, (a, b), {})
            methods = (
                [m for m in methods if not isinstance(m[1], tuple(_PLAIN))]
                if name not in ("mul", "mod")
                else methods
            )
    if name in ("eq", "ne"):
        return vm.call(protocols.try_methods, (tuple(methods), name, (a is b) == (name == "eq")))
    return vm.call(protocols.try_methods, (tuple(methods), name, NotImplemented))


def _compares_by_identity(method: Value) -> bool:
    return getattr(method[0], "__objclass__", None) in (object, type(abs))


def _apply_to_opaque(vm: Interpreter, opaque: Opaque, function: Value, a: Value, b: Value) -> Value:
    """Arithmetic on a text or on a time stays opaque, and a comparison needs the value."""
    name = function.__name__.strip("_")
    is_immutable = all(get_type(value) in _PLAIN for value in (a, b))
    if name in _REFLECTED or not (is_immutable or get_type(a) is str):
        return natives.call_native(vm, function, (a, b), {})
    cls = str if str in (get_type(a), get_type(b)) else float
    return Opaque(opaque.reason, cls, (function, a, b) if is_immutable else None)


@intrinsic(object.__ne__)
def _negate_equality(vm: Interpreter, a: Value, b: Value) -> Value:
    return vm.call(protocols.negate_equality, (a, b))


def _register_functions() -> None:
    for name in (*_BINARY, *_REFLECTED):
        for prefix in ("", "i") if name in _BINARY else ("",):
            target = getattr(operator, f"__{prefix}{name}__")
            intrinsic(target)(lambda vm, a, b, n=name, p=prefix: apply_binary(vm, a, b, n, bool(p)))
    for name in ("neg", "pos", "invert", "abs"):
        targets = [getattr(operator, name), *[abs] * (name == "abs")]
        intrinsic(*targets)(lambda vm, value, n=name: apply_unary(vm, value, n))


_register_functions()
