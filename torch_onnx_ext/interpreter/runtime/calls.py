"""Calls: binding arguments, unwrapping callables and constructing objects."""

import collections
import functools
import inspect
import operator
import sys
import weakref
from collections.abc import Sequence
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
)
from typing import TYPE_CHECKING

from ..decomposition import identify, list_alternatives
from ..frames import Owner, State, find_owner
from ..polyfills import protocols
from ..registry import FORWARDERS, INTRINSICS, intrinsic, operation
from ..values import (
    DECLINED,
    NULL,
    Contents,
    Opaque,
    Raised,
    Signal,
    Span,
    Symbolic,
    Uncapturable,
    Value,
)
from . import natives
from .attributes import find_in_type, get_lookup_type, run_native

if TYPE_CHECKING:
    from ..machine import Interpreter

_MEMOIZED = type(functools.cache(abs))
_GETTERS = {
    operator.itemgetter: protocols.call_item_getter,
    operator.attrgetter: protocols.call_attribute_getter,
}
_CONTAINERS = (list, dict, set, collections.deque, collections.OrderedDict, collections.defaultdict)
_ASYNCHRONOUS = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_MONITORING_TOOL = 3


def bind_arguments(
    vm: Interpreter, function: FunctionType, args: Sequence[Value], kwargs: dict[str, Value]
) -> list[Value]:
    """The variables of a new frame."""
    code, closure = function.__code__, function.__closure__ or ()
    count, names = code.co_argcount, vm.lower_code(code).variable_names
    named_count = index = count + code.co_kwonlyargcount
    variables = [
        *args[:count],
        *[NULL] * (len(names) - len(closure) - min(count, len(args))),
        *closure,
    ]

    def reject_call(problem: str) -> Signal:
        if find_owner(code.co_filename) == Owner.PLUGIN:
            return Uncapturable(f"the replacement of a built-in function {problem}")
        return Raised(TypeError(f"{function.__qualname__}() {problem}"))

    if code.co_flags & inspect.CO_VARARGS:
        variables[index], index = tuple(args[count:]), index + 1
    elif len(args) > count:
        raise reject_call(f"takes {count} positional arguments but {len(args)} were given")
    extra: dict[str, Value] | None = None
    if code.co_flags & inspect.CO_VARKEYWORDS:
        extra = variables[index] = vm.heap.register({})
    keywords = names[code.co_posonlyargcount : named_count] if kwargs else ()
    for name, value in kwargs.items():
        if name in keywords:
            if variables[index := names.index(name)] is not NULL:
                raise reject_call(f"got multiple values for argument {name!r}")
            variables[index] = value
        elif extra is None:
            raise reject_call(f"got an unexpected keyword argument {name!r}")
        else:
            extra[name] = value
    defaults = function.__defaults__ or ()
    for index in range(min(count, len(args)), named_count):
        if variables[index] is NULL:
            if index >= count:
                variables[index] = (function.__kwdefaults__ or {}).get(names[index], NULL)
            elif count - index <= len(defaults):
                variables[index] = defaults[index - count]
            if variables[index] is NULL:
                raise reject_call(f"missing required argument: {names[index]!r}")
    return variables


def call_value(
    vm: Interpreter, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
) -> Value:
    function = vm.resolve(function)
    cls = type(function)
    if cls is MethodType:
        return call_value(vm, function.__func__, (function.__self__, *args), kwargs)
    if vm.domain.has_overrides:
        if (result := vm.domain.call_override(function, args, kwargs)) is not DECLINED:
            return result
    if (handler := INTRINSICS.get(id(function))) is not None:
        if (result := handler(vm, *args, **kwargs)) is not DECLINED:
            return result
    if cls is FunctionType:
        if (result := natives.call_library_function(vm, function, args, kwargs)) is not DECLINED:
            return result
        if function.__code__.co_flags & _ASYNCHRONOUS:
            raise Uncapturable("a coroutine is called")
        return vm.run_function(function, bind_arguments(vm, function, args, kwargs))
    if cls is BuiltinFunctionType or cls is MethodWrapperType:
        owner = function.__self__
        if owner is not None and not issubclass(type(owner), ModuleType):
            is_class = issubclass(type(owner), type) and cls is BuiltinFunctionType
            member = find_in_type(vm, owner if is_class else type(owner), function.__name__)
            if (
                id(member) in INTRINSICS
                and member is not function
                or (not is_class and inspect.ismethoddescriptor(member) and callable(member))
            ):
                return call_value(vm, member, (owner, *args), kwargs)
    elif cls is Opaque:
        if function.python_type is not BuiltinFunctionType:  # not a method of an immutable value
            raise Uncapturable(function.reason)
        return Opaque(function.reason, str)
    elif cls is functools.partial:
        keywords = vm.open(function.keywords) | kwargs
        return call_value(vm, function.func, (*function.args, *args), keywords)
    elif cls is weakref.ref:
        return call_value(vm, cls.__call__, (function,), kwargs)
    elif cls is staticmethod:
        return call_value(vm, function.__func__, args, kwargs)
    elif cls is _MEMOIZED:
        return _call_memoized(vm, function, args, kwargs)
    elif cls in _GETTERS:
        return vm.call(_GETTERS[cls], (*args, function.__reduce__()[1]))
    elif (result := vm.domain.call_native(function, args, kwargs)) is not DECLINED:
        return result
    elif type(method := find_in_type(vm, get_lookup_type(function), "__call__")) is FunctionType:
        if not issubclass(cls, type) or not natives.is_library_class(function):
            return call_value(vm, method, (function, *args), kwargs)
    elif method is NULL:
        raise Raised(TypeError(f"{get_lookup_type(function).__name__!r} object is not callable"))
    elif issubclass(cls, type):
        return construct_object(vm, function, *args, **kwargs)
    if cls is BuiltinFunctionType or cls is MethodWrapperType:
        if (result := vm.domain.call_native(function, args, kwargs)) is not DECLINED:
            return result
    return natives.call_native(vm, function, args, kwargs)


def construct_object(vm: Interpreter, cls: type, /, *args: Value, **kwargs: Value) -> Value:
    methods = [find_in_type(vm, cls, name) for name in ("__new__", "__init__")]
    is_python = any(type(method) in (FunctionType, staticmethod) for method in methods)
    finalizer = getattr(find_in_type(vm, cls, "__del__"), "__code__", None)
    if finalizer and find_owner(finalizer.co_filename) == Owner.USER:
        raise Uncapturable(f"it is not known when {cls.__name__}.__del__ runs")
    is_plain = methods == [object.__new__, object.__init__]
    if (
        issubclass(cls, _CONTAINERS)
        or is_plain
        or (is_python and not natives.is_library_class(cls))
    ):
        return vm.call(protocols.construct_object, (cls, args, kwargs))
    return natives.call_native(vm, cls, args, kwargs)


INTRINSICS[id(type.__call__)] = construct_object


class _CacheMiss(Signal):
    pass


def _read_cache(function: Value, args: Sequence[Value], kwargs: dict[str, Value]) -> Value:
    """What ``lru_cache`` holds for these arguments, or NULL. The wrapped function does not run."""
    monitoring, code = sys.monitoring, function.__wrapped__.__code__

    def stop_call(*_: Value) -> None:
        raise _CacheMiss

    monitoring.use_tool_id(_MONITORING_TOOL, __name__)
    try:
        monitoring.register_callback(_MONITORING_TOOL, monitoring.events.PY_START, stop_call)
        monitoring.set_local_events(_MONITORING_TOOL, code, monitoring.events.PY_START)
        return run_native(function, *args, **kwargs)
    except _CacheMiss:
        return NULL
    finally:
        monitoring.free_tool_id(_MONITORING_TOOL)


def _call_memoized(
    vm: Interpreter, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
) -> Value:
    """A miss is interpreted, and its result kept on our heap, so the real cache sees no proxy."""
    wrapped = function.__wrapped__
    inspector = natives.Inspector(vm, is_shallow=True)
    args, kwargs = inspector.visit(tuple(args)), {k: inspector.visit(v) for k, v in kwargs.items()}
    is_plain = (
        type(wrapped) is FunctionType and not wrapped.__code__.co_flags & inspect.CO_GENERATOR
    )
    if inspector.is_symbolic or not is_plain:
        return vm.call(protocols.call_and_freeze, (wrapped, args, kwargs))
    if (
        function.cache_info().currsize
        and (found := _read_cache(function, args, kwargs)) is not NULL
    ):
        return found
    key = id(function), identify((*args, *kwargs.items()))
    cell = vm.shadows.setdefault(key, (CellType(), function, args, kwargs))[0]
    return vm.call(protocols.call_once, (cell, wrapped, args, kwargs))


@intrinsic(_MEMOIZED.cache_clear)
def _clear_cache(vm: Interpreter, function: Value) -> None:
    raise Uncapturable("the cache of a function is cleared")


def _call_from_stack(
    vm: Interpreter, function: Value, owner: Value, args: Sequence[Value], kwargs: Value
) -> Value:
    return call_value(vm, function, args if owner is NULL else (owner, *args), kwargs)


@operation
def call_positional(vm: Interpreter, function: Value, owner: Value, *args: Value) -> Value:
    return _call_from_stack(vm, function, owner, args, {})


@operation
def call_with_keywords(vm: Interpreter, function: Value, owner: Value, *args: Value) -> Value:
    split = -1 - len(args[-1])
    return _call_from_stack(vm, function, owner, args[:split], dict(zip(args[-1], args[split:])))


def _call_with_varying_keywords(
    vm: Interpreter, function: Value, args: tuple[Value, ...], kwargs: Value
) -> Value:
    """Merges the paths after binding, since forking would capture the whole callee for each."""
    cases = [
        case
        for outer, table in list_alternatives(vm, kwargs, vm.graph.condition)
        for case in list_alternatives(vm, vm.heap.read(table), outer)
    ]
    if len(cases) < 2 or any(type(contents) is not Contents for _, contents in cases):
        return DECLINED
    function = vm.resolve(function)
    if type(method := find_in_type(vm, type(function), "__call__")) is FunctionType:
        function = MethodType(method, function)
    while type(function) is MethodType:
        function, args = function.__func__, (function.__self__, *args)
    if id(function) in FORWARDERS:
        return FORWARDERS[id(function)](vm, args, kwargs)
    is_plain = type(function) is FunctionType and id(function) not in INTRINSICS
    if not is_plain or not natives.is_interpreted(function):
        return DECLINED
    version, condition, states = vm.heap.current, vm.graph.condition, []
    try:
        for case, contents in cases:
            vm.activate(vm.heap.fork(version), case)
            variables = bind_arguments(vm, function, args, dict(zip(contents.keys, contents.items)))
            states.append(State(case, vm.heap.current, [], variables))
    except Signal:
        vm.activate(version, condition)
        return DECLINED
    merged = vm.merge_states(states)
    vm.activate(merged.version, condition)
    return vm.run_function(function, merged.variables)


@operation
def call_unpacked(vm: Interpreter, function: Value, _: Value, args: Value, kwargs: Value) -> Value:
    args = vm.open(vm.resolve(args))
    if kwargs is not NULL and type(args) is tuple and Span not in map(type, args):
        if (result := _call_with_varying_keywords(vm, function, args, kwargs)) is not DECLINED:
            return result
    keywords = {} if kwargs is NULL else dict(vm.open(vm.resolve(kwargs)))
    if type(args) not in (tuple, list) or (vm.has_spans and Span in map(type, args)):
        return vm.call(protocols.call_with_iterable, (function, args, keywords))
    if any(issubclass(type(name), Symbolic) for name in keywords):
        raise Uncapturable("the name of a keyword argument depends on the inputs")
    return call_value(vm, function, tuple(args), keywords)


@operation
def call_builtin(vm: Interpreter, value: Value, function: Value) -> Value:
    return call_value(vm, function, (value,), {})
