"""Whether the model would continue after an exception, read from the handlers on the stack.

The answer errs towards yes, which only costs a branch or a runtime check.
"""

import contextlib
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING

from .code import instructions as code
from .code.flow import list_normal_successors
from .code.lowering import LoweredCode
from .frames import Frame
from .runtime.generators import Generator
from .values import Contents, Value

if TYPE_CHECKING:
    from .machine import Interpreter

# The exact classes that the exception may have; None once a handler has raised another.
type Classes = tuple[type, ...] | None
# What a handler runs to find that it does not apply.
_DISPATCH_OPERATIONS = frozenset(
    """swap_handled load_global build_tuple match_exception wrap_stop_iteration delegate_throw
    get_stop_value""".split()
)


def is_caught(vm: Interpreter, frame: Frame | None, classes: Classes) -> bool:
    if frame is None or frame.parent is None:
        return False
    escaping = _follow_handlers(vm, frame.function, frame.index, frame.state.stack, classes)
    if escaping is None:
        return True
    for outer in escaping - frame.caught.keys():  # the callers stay where they are
        frame.caught[outer] = is_caught(vm, frame.parent, outer)
    return any(frame.caught[outer] for outer in escaping)


def must_raise(vm: Interpreter, frame: Frame) -> bool:
    """Whether the model raises whatever happens next, as while it builds an error message."""
    frames = list(frame.walk_stack())[:-1]
    doomed = (f for f in reversed(frames) if f.index not in f.code.flow.returning)
    return (found := next(doomed, None)) is not None and not is_caught(vm, found.parent, None)


def has_pending_cleanup(vm: Interpreter, frame: Frame) -> bool:
    """Whether closing a generator at this ``yield`` would run its code. contextlib never does."""
    if frame.parent and frame.parent.function.__globals__ is vars(contextlib):
        return False
    operations: set[str] = set()
    _follow_handlers(vm, frame.function, frame.index, [], (GeneratorExit,), operations)
    return not operations <= _DISPATCH_OPERATIONS


def _follow_handlers(
    vm: Interpreter,
    function: FunctionType,
    index: int,
    stack: list[Value],
    classes: Classes,
    operations: set[str] | None = None,
) -> set[Classes] | None:
    """What can leave the frame. None if a handler can lead back to normal execution.

    The names of the operations that the handlers may run are added to ``operations``.
    """
    lowered = vm.lower_code(function.__code__)
    if index not in lowered.handlers:
        return {classes}
    escaping: set[Classes] = set()
    handler = lowered.handlers[index]
    # (instruction, classes, the handler's stack depth, the value of the next test)
    pending: list[tuple[int, Classes, int, bool | None]] = [
        (handler.target, classes, handler.stack_depth, None)
    ]
    visited = set()
    while pending:
        if (item := pending.pop()) in visited:
            continue
        visited.add(item)
        index, classes, depth, verdict = item
        opcode, first, second = lowered.instructions[index]
        successors = list_normal_successors(lowered.instructions, index)
        if opcode == code.APPLY and operations is not None:
            operations.add(first.__name__)
        if opcode in (code.RETURN, code.YIELD):
            return None
        if opcode == code.RAISE:
            classes = classes if first else None
            if (outer := lowered.handlers.get(index)) is None:
                escaping.add(classes)
            else:
                successors, depth = [outer.target], outer.stack_depth
        elif opcode == code.BRANCH and verdict is not None:
            successors, verdict = [first if verdict is second else index + 1], None
        elif opcode == code.APPLY and first.__name__ == "match_exception":
            verdict = _match(classes, _read_clause(function, lowered, index))
        elif opcode == code.APPLY and first.__name__ == "delegate_throw" and operations:
            successors = [lowered.handlers[index].target]
        elif opcode == code.APPLY and first.__name__ == "call_exit":
            is_known = 2 <= depth <= len(stack)
            verdict = (
                None if not is_known or _can_suppress(vm, stack[depth - 2], classes) else False
            )
        elif opcode == code.APPLY and first.__name__ == "swap_handled":
            # Leaving a handler resumes normal execution, unless the cleanup raises again.
            is_leaving = lowered.instructions[index + 1][0] == code.POP
            if is_leaving and lowered.instructions[index + 2][0] != code.RAISE:
                return None
        pending += [(successor, classes, depth, verdict) for successor in successors]
    return escaping


def _match(classes: Classes, clause: Value) -> bool | None:
    if classes is None or clause is None:
        return None
    if all(issubclass(cls, clause) for cls in classes):
        return True
    return None if any(issubclass(cls, clause) for cls in classes) else False


def _read_clause(function: FunctionType, lowered: LoweredCode, index: int) -> Value:
    """The classes of an ``except`` clause, if they are global names or members of modules."""

    def get_operation(at: int) -> str:
        return getattr(lowered.instructions[at][1], "__name__", "")

    position, count, classes = index - 2, 1, []
    if get_operation(position) == "build_tuple":
        position, count = position - 1, lowered.instructions[position][2]
    for _ in range(count):
        start = next(i for i in range(position, -2, -2) if get_operation(i) != "load_attribute")
        if get_operation(start) != "load_global":
            return None
        name, *members = (lowered.instructions[i - 1][1] for i in range(start, position + 1, 2))
        found = function.__globals__.get(name, function.__builtins__.get(name))  # type: ignore[attr-defined]
        for member in members:
            found = vars(found).get(member) if isinstance(found, ModuleType) else None
        classes.append(found)
        position = start - 2
    return tuple(classes) if all(isinstance(cls, type) for cls in classes) else None


def _can_suppress(vm: Interpreter, exit_method: Value, classes: Classes) -> bool:
    if type(exit_method) is not MethodType:
        return True
    function, manager = exit_method.__func__, exit_method.__self__
    if function is contextlib.suppress.__exit__:
        return _match(classes, manager._exceptions) is not False  # type: ignore[attr-defined]
    if function is contextlib._GeneratorContextManager.__exit__:
        generator: Value = vars(manager).get("gen")
        if type(generator) is not Generator or type(generator.saved) is not Contents:
            return True
        index, stack, _ = generator.split_saved(generator.saved)
        return _follow_handlers(vm, generator.function, index, stack, classes) is None
    if type(function) is not FunctionType:
        return False
    instructions = vm.lower_code(function.__code__).instructions
    return not all(
        previous[0] == code.CONST and not previous[1]
        for previous, following in zip(instructions, instructions[1:])
        if following[0] == code.RETURN
    )
