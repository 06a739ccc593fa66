"""Lowers a code object to our instructions."""

import dis
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import NamedTuple

from ...errors import ExportError
from . import cpython314, cpython315
from .flow import ControlFlow, Handler
from .instructions import APPLY, BRANCH, JUMP, ON_STOP, Instruction, apply, emit

_RELEASES = {(3, 14): cpython314.LOWERINGS, (3, 15): cpython315.LOWERINGS}
_JUMPS = frozenset(dis.hasjump)
_BACKWARD = frozenset(code for name, code in dis.opmap.items() if "BACKWARD" in name)
# These read variables that no instruction loads.
_INTROSPECTION = frozenset(("locals", "vars", "super"))


class _Opcode(NamedTuple):
    offset: int
    name: str
    argument: int
    target: int | None
    # Where its first EXTENDED_ARG is, which is where jumps go.
    start: int


def check_release() -> None:
    release = sys.version_info[0], sys.version_info[1]
    if sys.implementation.name != "cpython" or release not in _RELEASES:
        raise ExportError(
            f"torch_onnx_ext interprets the bytecode of CPython 3.14 and 3.15, and this is "
            f"{sys.implementation.name} {release[0]}.{release[1]}. Export with one of those."
        )


def _decode(code: CodeType) -> Iterator[_Opcode]:
    """Several times faster than ``dis.get_instructions``."""
    raw, argument, start = code.co_code, 0, 0
    offsets = [offset for offset in range(0, len(raw), 2) if raw[offset]]
    for offset, following in zip(offsets, [*offsets[1:], len(raw)]):
        opcode, argument = raw[offset], argument << 8 | raw[offset + 1]
        if opcode != dis.EXTENDED_ARG:
            distance = -2 * argument if opcode in _BACKWARD else 2 * argument
            target = following + distance if opcode in _JUMPS else None
            yield _Opcode(offset, dis.opname[opcode], argument, target, start)
            argument, start = 0, following


class LoweredCode:
    """``operations`` has the function for each name that an APPLY instruction uses."""

    def __init__(self, code: CodeType, operations: Mapping[str, Callable[..., object]]) -> None:
        self.code = code
        self.instructions: list[Instruction] = []
        self.offsets: list[int] = []
        self.handlers: dict[int, Handler] = {}
        lowerings, opcodes = _RELEASES[sys.version_info[:2]], list(_decode(code))
        table = dis._parse_exception_table(code)  # type: ignore[attr-defined]
        labels = {item.target for item in (*opcodes, *table)}
        indices, self.has_backward_jump = {}, False
        for item in opcodes:
            if item.start in labels:  # every join is reached by a jump, where paths can merge
                self.instructions += emit(JUMP, item.start)
            indices[item.start] = len(self.instructions)
            if item.name in lowerings:
                self.instructions += lowerings[item.name](code, item.argument, item.target or 0)
            else:
                self.instructions += apply("reject_opcode", 0, item.name)
            self.offsets += [item.offset] * (len(self.instructions) - len(self.offsets))
            self.has_backward_jump |= item.name.startswith("JUMP_BACKWARD")
        for index, (opcode, first, second) in enumerate(self.instructions):
            if opcode in (JUMP, BRANCH, ON_STOP):
                self.instructions[index] = opcode, indices[first], second
            elif opcode == APPLY:
                self.instructions[index] = opcode, operations[first], second
        for entry in table:
            handler = Handler(indices[entry.target], entry.depth, entry.lasti)
            covered = (i for i, at in enumerate(self.offsets) if entry.start <= at < entry.end)
            self.handlers.update(dict.fromkeys(covered, handler))
        cells = [name for name in code.co_cellvars if name not in code.co_varnames]
        self.variable_names = (*code.co_varnames, *cells, *code.co_freevars)

    @functools.cached_property
    def flow(self) -> ControlFlow:
        is_introspective = not _INTROSPECTION.isdisjoint(self.code.co_names)
        return ControlFlow(self.instructions, self.handlers, is_introspective)

    @functools.cached_property
    def lines(self) -> dict[int, int]:
        """The source line of each offset."""
        spans = self.code.co_lines()
        first = self.code.co_firstlineno
        return {at: line or first for start, end, line in spans for at in range(start, end, 2)}
