"""Variables outside the frame, function definitions, imports, exceptions and pattern matching."""

import builtins
import sys
from types import CellType, CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING

from ..heap import read_cell
from ..polyfills import protocols
from ..registry import intrinsic, operation
from ..values import NULL, Opaque, Raised, Uncapturable, Value, get_type
from .attributes import load_attribute, read_entry, require_bound, run_native

if TYPE_CHECKING:
    from ..machine import Interpreter

_FUNCTION_ATTRIBUTES = {
    1: "__defaults__",
    2: "__kwdefaults__",
    4: "__annotations__",
    16: "__annotate__",
}
_CLOSURE = 8


@operation
def reject_opcode(vm: Interpreter, *operands: Value) -> None:
    raise Uncapturable(f"the instruction {operands[-1]} is not supported")


@operation
def load_global(vm: Interpreter, name: str) -> Value:
    function = vm.frame.function
    value = read_entry(vm, function.__globals__, name)
    if value is NULL and (value := function.__builtins__.get(name, NULL)) is NULL:  # type: ignore[attr-defined]
        raise Raised(NameError(f"name {name!r} is not defined"))
    return value.resolve() if type(value).__name__ == "lazy_import" else value


@operation
def store_global(vm: Interpreter, value: Value, name: str) -> None:
    table = vm.open_for_write(vm.frame.function.__globals__)
    if value is not NULL:
        table[name] = value
    elif table.pop(name, NULL) is NULL:
        raise Raised(NameError(f"name {name!r} is not defined"))


@operation
def make_cell(vm: Interpreter, value: Value) -> CellType:
    return vm.heap.register(CellType(value))


@intrinsic(vars(CellType)["cell_contents"])
def _read_cell_attribute(vm: Interpreter, cell: CellType) -> Value:
    return require_bound(vm, read_cell(cell), ValueError)


def _resolve_cell(vm: Interpreter, cell: Value) -> CellType:
    if type(cell := vm.resolve(cell)) is Opaque:
        raise Uncapturable(cell.reason)
    return vm.open(cell)


@operation
def load_cell(vm: Interpreter, cell: Value) -> Value:
    return require_bound(vm, read_cell(_resolve_cell(vm, cell)), NameError)


@intrinsic(protocols.write_cell)
@operation
def store_cell(vm: Interpreter, value: Value, cell: Value) -> None:
    vm.open_for_write(_resolve_cell(vm, cell)).cell_contents = value


@operation
def make_function(vm: Interpreter, code: CodeType) -> FunctionType:
    cells = tuple(CellType() for _ in code.co_freevars)
    return _register_function(vm, FunctionType(code, vm.frame.function.__globals__, closure=cells))


def _register_function(vm: Interpreter, function: FunctionType) -> FunctionType:
    vm.heap.register(vars(function))
    return vm.heap.register(function)


@operation
def set_function_attribute(
    vm: Interpreter, value: Value, function: FunctionType, flag: int
) -> Value:
    if flag != _CLOSURE:
        setattr(function, _FUNCTION_ATTRIBUTES[flag], vm.resolve(value))
        return function
    cells = tuple(_resolve_cell(vm, cell) for cell in value)
    return _register_function(
        vm, FunctionType(function.__code__, function.__globals__, closure=cells)
    )


@operation
def import_module(vm: Interpreter, level: int, names: Value, name: str) -> Value:
    return run_native(builtins.__import__, name, vm.frame.function.__globals__, None, names, level)


@operation
def import_from(vm: Interpreter, module: Value, name: str) -> Value:
    found = getattr(module, name, sys.modules.get(f"{module.__name__}.{name}", NULL))
    if found is NULL:
        raise Raised(ImportError(f"cannot import name {name!r} from {module.__name__!r}"))
    return found


@operation
def prepare_exception(vm: Interpreter, *operands: Value) -> Value:
    handled = vm.resolve(vm.handled_exception.cell_contents)
    if not operands:
        return RuntimeError("No active exception to reraise") if handled is None else handled
    exception, *cause = map(vm.resolve, operands)
    if any(isinstance(value, type) for value in (exception, *cause)):
        return vm.call(protocols.instantiate_exception, (exception, *cause))
    if not isinstance(exception, BaseException):
        return TypeError("exceptions must derive from BaseException")
    if cause:
        exception.__cause__ = cause[0]
    if handled is not exception:
        exception.__context__ = handled
    return exception


@operation
def swap_handled(vm: Interpreter, exception: Value) -> Value:
    previous = vm.handled_exception.cell_contents
    store_cell(vm, exception, vm.handled_exception)
    return previous


@intrinsic(sys.exception)
def _get_handled(vm: Interpreter) -> Value:
    return vm.handled_exception.cell_contents


@intrinsic(sys.exc_info)
def _describe_handled(vm: Interpreter) -> Value:
    exception = vm.resolve(vm.handled_exception.cell_contents)
    return None if exception is None else type(exception), exception, None


@operation
def match_exception(vm: Interpreter, classes: Value, exception: Value) -> bool:
    return run_native(isinstance, vm.resolve(exception), vm.concretize(classes, ""))


@operation
def call_exit(vm: Interpreter, method: Value, exception: Value) -> Value:
    exception = vm.resolve(exception)
    return vm.call(method, (type(exception), exception, None))


@operation
def match_flag(vm: Interpreter, subject: Value, flag: int) -> bool:
    if type(subject := vm.resolve(subject)) is Opaque:
        raise Uncapturable(subject.reason)
    return bool(get_type(subject).__flags__ & flag)


@operation
def match_keys(vm: Interpreter, subject: Value, keys: Value) -> Value:
    return vm.call(protocols.match_keys, (subject, keys))


@operation
def match_class(vm: Interpreter, subject: Value, cls: Value, names: Value, count: int) -> Value:
    return vm.call(protocols.match_class, (subject, cls, names, count))


@intrinsic(super)
def _make_super(vm: Interpreter, *args: Value) -> Value:
    if not args:
        frame = vm.frame
        names, variables = frame.code.variable_names, frame.state.variables
        is_cell = names[0] in frame.code.code.co_cellvars
        instance = load_cell(vm, variables[0]) if is_cell else variables[0]
        args = load_cell(vm, variables[names.index("__class__")]), instance
    return run_native(super, *map(vm.resolve, args))


@intrinsic(globals)
def _get_globals(vm: Interpreter) -> Value:
    return vm.frame.function.__globals__


@intrinsic(locals, vars)
def _get_variables(vm: Interpreter, *owner: Value) -> Value:
    if owner:
        return load_attribute(vm, owner[0], "__dict__")
    code, found = vm.frame.code, {}
    for name, value in zip(code.variable_names, vm.frame.state.variables):
        is_cell = name in code.code.co_cellvars or name in code.code.co_freevars
        found[name] = vm.resolve(read_cell(value) if is_cell else value)
    return vm.heap.register({name: value for name, value in found.items() if value is not NULL})


@intrinsic(FunctionType.__get__)
def _bind_function(vm: Interpreter, function: Value, instance: Value, _: Value = None) -> Value:
    return (
        function if (instance := vm.resolve(instance)) is None else MethodType(function, instance)
    )
