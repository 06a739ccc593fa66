"""The order of instructions, the loops among them, and which variables are live."""

import functools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from .instructions import (
    APPLY,
    BRANCH,
    JUMP,
    LOAD,
    ON_STOP,
    RAISE,
    RETURN,
    STORE,
    YIELD,
    Instruction,
)


class Handler(NamedTuple):
    target: int
    stack_depth: int
    pushes_offset: bool


def list_normal_successors(instructions: Sequence[Instruction], index: int) -> list[int]:
    opcode, target, _ = instructions[index]
    if opcode in (RETURN, RAISE):
        return []
    if opcode == JUMP:
        return [target]
    return [target, index + 1] if opcode in (BRANCH, ON_STOP) else [index + 1]


class ControlFlow:
    """``ranks`` is a reverse postorder. ``loops`` has the instructions of each natural loop.

    Offsets give neither, since the compiler moves exception handlers to the end.
    """

    def __init__(
        self, instructions: Sequence[Instruction], handlers: Mapping[int, Handler], all_live: bool
    ) -> None:
        self._instructions, self._all_live = instructions, all_live
        self._successors = [
            [handlers[index].target] * (opcode in (APPLY, RAISE, YIELD))
            + list_normal_successors(instructions, index)
            if index in handlers
            else list_normal_successors(instructions, index)
            for index, (opcode, _, _) in enumerate(instructions)
        ]
        self._postorder = self._sort_instructions()
        self.ranks = {index: -rank for rank, index in enumerate(self._postorder)}
        predecessors: dict[int, list[int]] = {index: [] for index in self._postorder}
        back_edges: dict[int, list[int]] = {}
        for index in self._postorder:
            for successor in self._successors[index]:
                predecessors[successor].append(index)
                if self.ranks[successor] <= self.ranks[index]:
                    back_edges.setdefault(successor, []).append(index)
        self.loops: dict[int, set[int]] = {}
        for head, pending in back_edges.items():
            body = self.loops[head] = {head}
            while pending:
                if (index := pending.pop()) not in body:
                    body.add(index)
                    pending += predecessors[index]

    def _sort_instructions(self) -> list[int]:
        order, visited = [], {0}
        stack = [(0, iter(self._successors[0]))]
        while stack:
            index, successors = stack[-1]
            successor = next((s for s in successors if s not in visited), None)
            if successor is None:
                order.append(stack.pop()[0])
            else:
                visited.add(successor)
                stack.append((successor, iter(self._successors[successor])))
        return order

    @functools.cached_property
    def returning(self) -> set[int]:
        """The instructions from which the frame can return or yield."""
        found = {i for i in self._postorder if self._instructions[i][0] in (RETURN, YIELD)}
        count = 0
        while count < (count := len(found)):
            found.update(i for i in self._postorder if not found.isdisjoint(self._successors[i]))
        return found

    @functools.cached_property
    def live_variables(self) -> list[int]:
        """For each instruction, a bit set of the variables that are read before they are set."""
        live = [-1 if self._all_live else 0] * len(self._instructions)
        has_changed = not self._all_live
        while has_changed:
            has_changed = False
            for index in self._postorder:
                opcode, variable, _ = self._instructions[index]
                mask = 0
                for successor in self._successors[index]:
                    mask |= live[successor]
                if opcode == STORE:
                    mask &= ~(1 << variable)
                elif opcode == LOAD:
                    mask |= 1 << variable
                has_changed |= mask != live[index]
                live[index] = mask
        return live
