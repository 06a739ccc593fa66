"""The instruction set. It keeps CPython's stack layout, so the exception table applies as it is."""

from collections.abc import Callable
from types import CodeType
from typing import Any

# (opcode, first operand, second operand)
type Instruction = tuple[int, Any, Any]
# Takes the code object, the argument and the jump target's offset.
type Lowering = Callable[[CodeType, int, int], list[Instruction]]

(
    LOAD,  # variable
    APPLY,  # operation, argument count: replaces the arguments by the result
    CONST,  # value
    STORE,  # variable
    POP,
    JUMP,  # target
    BRANCH,  # target, truth value on which to jump
    COPY,  # depth
    SWAP,  # depth
    SPREAD,  # replaces a tuple by its items, the first on top
    ON_STOP,  # target of a StopIteration from the next APPLY; it has no effect of its own
    RETURN,
    RAISE,  # whether the exception is the one being handled
    YIELD,
    MAKE_GENERATOR,
) = range(15)


def apply(operation: str, count: int, *constants: object) -> list[Instruction]:
    """Calls ``operation`` on ``count`` stack items followed by ``constants``."""
    pushes = [(CONST, constant, None) for constant in constants]
    return [*pushes, (APPLY, operation, count + len(constants))]


def emit(opcode: int, first: object = None, second: object = None) -> list[Instruction]:
    return [(opcode, first, second)]
