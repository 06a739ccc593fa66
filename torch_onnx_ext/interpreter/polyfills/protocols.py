"""The steps of Python's protocols that call the model's code repeatedly, or catch its errors."""

from collections.abc import Iterator, Mapping
from types import CellType

from ..registry import primitive
from ..values import Value
from .sequences import fix_length, is_symbolic

_MISSING = object()
_SELF_MATCHING = (bool, bytearray, bytes, dict, float, frozenset, int, list, set, str, tuple)


def load_or_default(value: Value, name: str, default: Value) -> Value:
    try:
        return getattr(value, name)
    except AttributeError:
        return default


def call_or_default(function: Value, args: tuple[Value, ...], default: Value) -> Value:
    try:
        return function(*args)
    except AttributeError:
        return default


def has_attribute(value: Value, name: str) -> bool:
    return getattr(value, name, _MISSING) is not _MISSING


def load_with_hook(reader: Value, hook: Value, value: Value, name: str) -> Value:
    try:
        return reader(value, name)
    except AttributeError:
        pass
    return hook(value, name)


def construct_object(cls: Value, args: tuple[Value, ...], kwargs: Mapping[str, Value]) -> Value:
    new = cls.__new__(cls, *args, **kwargs)
    if "reported_type" in vars(cls):
        cls.__init__(new, *args, **kwargs)
    elif isinstance(new, cls) and type(new).__init__ is not object.__init__:
        type(new).__init__(new, *args, **kwargs)
    return new


def call_with_iterable(function: Value, args: Value, kwargs: Mapping[str, Value]) -> Value:
    args = tuple(args)
    if function is zip and is_symbolic(len(args)) and args and not kwargs:  # a transposition
        rows = [tuple(row) for row in args]
        width = min([len(row) for row in rows])
        return iter([tuple([row[index] for row in rows]) for index in range(width)])
    return function(*fix_length(args), **kwargs)


def call_with_lists(function: Value, args: tuple[Value, ...], kwargs: Mapping[str, Value]) -> Value:
    return function(*[list(a) if hasattr(type(a), "__next__") else a for a in args], **kwargs)


def write_cell(value: Value, cell: CellType) -> None:
    raise NotImplementedError


def call_once(cell: CellType, function: Value, args: Value, kwargs: Mapping[str, Value]) -> Value:
    try:
        return cell.cell_contents
    except ValueError:
        pass
    write_cell(result := function(*args, **kwargs), cell)
    return result


def call_and_freeze(function: Value, args: Value, kwargs: Mapping[str, Value]) -> Value:
    result = function(*args, **kwargs)
    freeze_result((*args, *kwargs.values()))
    return freeze_result(result)


@primitive
def freeze_result(vm: Value, result: Value) -> Value:
    """For what a cache would share between calls, though here each call has its own."""
    result = vm.resolve(result)
    for item in result if type(result) is tuple else (result,):
        if vm.is_tensor(item) or type(item) in (list, dict, set):
            target = vm.domain.get_storage(item) if vm.is_tensor(item) else item
            vm.heap.freeze(target, "functools.lru_cache has stored it")
    return result


def call_item_getter(value: Value, keys: tuple[Value, ...]) -> Value:
    return value[keys[0]] if len(keys) == 1 else tuple([value[key] for key in keys])


def call_attribute_getter(value: Value, paths: tuple[str, ...]) -> Value:
    results = []
    for path in paths:
        results.append(value)
        for name in path.split("."):
            results[-1] = getattr(results[-1], name)
    return results[0] if len(paths) == 1 else tuple(results)


def try_methods(methods: tuple[Value, ...], name: str, default: Value) -> Value:
    for method, first, second in methods:
        result = method(first, second)
        if result is not NotImplemented:
            return result
    if default is NotImplemented:
        raise TypeError(f"unsupported operand types for {name}")
    return default


def negate_equality(a: Value, b: Value) -> Value:
    result = type(a).__eq__(a, b)  # type: ignore[call-arg]
    return result if result is NotImplemented else not result


def has_length(value: Value) -> bool:
    return len(value) != 0


def convert_result(convert: Value, method: Value) -> Value:
    return convert(method())


def run_instance_checks(value: Value, checks: tuple[Value, ...]) -> bool:
    return any(check(cls, value) for check, cls in checks)


def next_or_default(iterator: Value, default: Value) -> Value:
    try:
        return next(iterator)
    except StopIteration:
        return default


def iterate_by_index(sequence: Value) -> Iterator[Value]:
    index = 0
    while True:
        try:
            item = sequence[index]
        except IndexError, StopIteration:
            return
        yield item
        index += 1


def iterate_until(function: Value, sentinel: Value) -> Iterator[Value]:
    while (item := function()) is not sentinel and item != sentinel:
        yield item


def instantiate_exception(exception: Value, *causes: Value) -> Value:
    exception = exception() if isinstance(exception, type) else exception
    for cause in causes:
        exception.__cause__ = cause() if isinstance(cause, type) else cause
    return exception


def match_keys(subject: Value, keys: tuple[Value, ...]) -> tuple[Value, ...] | None:
    values = tuple([subject.get(key, _MISSING) for key in keys])
    return None if any(value is _MISSING for value in values) else values


def match_class(subject: Value, cls: Value, names: tuple[str, ...], count: int) -> Value:
    if not isinstance(subject, cls):
        return None
    values, positional = [], getattr(cls, "__match_args__", None)
    if count and positional is None and issubclass(cls, _SELF_MATCHING):
        values, count = [subject], count - 1
    if count > len(positional or ()):
        raise TypeError(f"{cls.__name__}() accepts fewer positional sub-patterns")
    values += [getattr(subject, name, _MISSING) for name in (*(positional or ())[:count], *names)]
    return None if any(value is _MISSING for value in values) else tuple(values)
