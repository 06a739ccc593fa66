"""Frames, the state of one path through a frame, and where in the model a frame is."""

import enum
import functools
import linecache
import os
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from types import FunctionType

from ..control_flow.bdd import Predicate
from ..control_flow.result import SourceLocation
from .code.lowering import LoweredCode
from .heap import Version
from .values import NULL, Value

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_STANDARD_LIBRARY = sysconfig.get_path("stdlib") + os.sep
# Where a path goes when it leaves a frame. One that raises goes to the exception's class.
RETURNED = "returned"
type Target = int | str | type


class Owner(enum.IntEnum):
    PLUGIN, RUNTIME, LIBRARY, USER = range(4)


@functools.lru_cache(maxsize=4096)
def find_owner(file: str) -> Owner:
    if file.startswith(_PACKAGE):
        return Owner.PLUGIN
    for directory in ("site-packages", "dist-packages"):
        if found := file.partition(f"{os.sep}{directory}{os.sep}")[2]:
            return Owner.RUNTIME if found.startswith(f"torch{os.sep}") else Owner.LIBRARY
    return Owner.RUNTIME if file.startswith((_STANDARD_LIBRARY, "<frozen")) else Owner.USER


@dataclass(eq=False, slots=True)
class State:
    condition: Predicate
    version: Version
    stack: list[Value]
    variables: list[Value]


class Frame:
    __slots__ = (
        "call_path",
        "caught",
        "code",
        "default_location",
        "depth",
        "function",
        "generator",
        "index",
        "module",
        "parent",
        "raised",
        "state",
    )
    state: State
    # Of the outermost frame: what to show when no frame is the model's.
    default_location: SourceLocation

    def __init__(self, function: FunctionType, code: LoweredCode, parent: Frame | None) -> None:
        self.function, self.code, self.parent = function, code, parent
        self.index, self.generator = 0, None
        self.depth: int = parent.depth + 1 if parent else 0
        # The path of the innermost module, as in "/encoder/layers/0".
        self.module: str = parent.module if parent else ""
        self.call_path: int = hash((parent.call_path, parent.index, id(code))) if parent else 0
        # Paths on which a callee of the current instruction has raised.
        self.raised: list[tuple[type, State]] = []
        self.caught: dict[object, bool] = {}

    def walk_stack(self) -> Iterator[Frame]:
        frame: Frame | None = self
        while frame is not None:
            yield frame
            frame = frame.parent

    @property
    def owner(self) -> Owner:
        return find_owner(self.code.code.co_filename)

    @property
    def offset(self) -> int:
        return self.code.offsets[self.index]

    def locate(self) -> SourceLocation:
        """The innermost line of the model, and the user's own line if that is in a library."""
        frames = list(self.walk_stack())
        shown = next((f for f in frames if f.owner >= Owner.LIBRARY), None)
        shown = shown or next((f for f in frames if f.owner >= Owner.RUNTIME), None)
        if shown is None:
            return frames[-1].default_location
        user = next((f for f in shown.walk_stack() if f.owner == Owner.USER), shown)
        caller = None if user is shown else user._get_location("", None)
        return shown._get_location(self.module.strip("/").replace("/", "."), caller)

    def read_test_source(self) -> str | None:
        """What the current branch tests. It goes into the file, so it has no comment or string."""
        code = self.code.code
        operation = getattr(self.code.instructions[self.index - 1][1], "__name__", "")
        if self.owner < Owner.LIBRARY or operation != "convert_to_bool":
            return None
        line, last_line, start, end = [*code.co_positions()][self.code.offsets[self.index - 1] // 2]
        source = linecache.getline(code.co_filename, line or 0).encode()[start:end].decode()
        return source if line == last_line and set(source).isdisjoint("#'\"") else None

    def _get_location(self, module: str, caller: SourceLocation | None) -> SourceLocation:
        code = self.code
        return SourceLocation(code.code.co_filename, code.lines[self.offset], module, caller)


def clear_dead_variables(frame: Frame, state: State, index: int) -> None:
    live = frame.code.flow.live_variables[index]
    state.variables = [v if live >> i & 1 else NULL for i, v in enumerate(state.variables)]
