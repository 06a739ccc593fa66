"""What a capture gives to the later stages."""

import linecache
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import CodeType

from ..shapes.expr import Atom, Dim
from ..shapes.graph import Body, Term
from ..shapes.infer import Symbols

CHECK_PREFIX = "torch_onnx_ext check failed"


@dataclass(frozen=True, slots=True)
class SourceLocation:
    """A line of the model. For a line in a library, ``caller`` is the user's line above it."""

    file: str
    line: int
    module: str = ""
    caller: SourceLocation | None = None

    def __str__(self) -> str:
        """Without the directory, since this goes into exported files."""
        return f"{os.path.basename(self.file)}:{self.line}"

    def format_lines(self, prefix: str = "at") -> list[str]:
        source = linecache.getline(self.file, self.line).strip()
        lines = [f"  {prefix} {self.file}:{self.line}", *[f"    {source}"] * bool(source)]
        return lines + (self.caller.format_lines("called from") if self.caller else [])


@dataclass(frozen=True, slots=True)
class RuntimeCheck:
    """A condition that the file tests."""

    condition: str
    reason: str
    location: SourceLocation
    is_announced: bool = True
    # The example's sizes do not say whether it passes.
    depends_on_values: bool = False

    @property
    def message(self) -> str:
        return f"{CHECK_PREFIX}: it requires {self.condition} ({self.location})"

    def describe_as_error(self) -> str:
        lines = [f"The example's own path cannot be captured: {self.reason}."]
        advice = "Compute this step with torch operators and Python arithmetic."
        return "\n".join([*lines, *self.location.format_lines(), advice])


@dataclass(frozen=True, slots=True)
class ControlFlowRecord:
    """A branch, a loop or an assumption of the model, and what it became in the graph."""

    text: str
    location: SourceLocation
    became: str


@dataclass(frozen=True, slots=True)
class OperatorCall:
    """One operator of the main graph. ``overload`` is the torch ``OpOverload``, if there is one.

    ``arguments`` go by schema name, and hold terms, scalar expressions, literals and lists of them.
    """

    name: str
    overload: object
    arguments: Mapping[str, object]
    results: tuple[Term, ...]
    location: SourceLocation


@dataclass(frozen=True)
class CaptureResult:
    """The graph with its runtime checks and its source map. Conditions are over the input axes."""

    body: Body
    symbols: Symbols
    output_names: tuple[str, ...] = ()
    ranges: Mapping[Atom, tuple[int, int | None]] = field(default_factory=dict)
    checks: tuple[RuntimeCheck, ...] = ()
    branches: tuple[ControlFlowRecord, ...] = ()
    loops: tuple[ControlFlowRecord, ...] = ()
    assumptions: tuple[ControlFlowRecord, ...] = ()
    # What the model branches on, and the trip counts of its loops.
    branch_conditions: tuple[Dim, ...] = ()
    trip_counts: tuple[Dim, ...] = ()
    # Necessary, and not sufficient, for PyTorch to accept an input.
    preconditions: tuple[Dim, ...] = ()
    # In execution order.
    operator_calls: tuple[OperatorCall, ...] = field(default=(), repr=False)
    # The model's tensors that a call reads and changes.
    changed_state: tuple[str, ...] = ()
    # Calls with side effects that the capture skipped, as (code, instruction offset).
    skipped_calls: frozenset[tuple[CodeType, int]] = frozenset()
    # Where the file can fail though PyTorch does not, with no runtime check to name the cause.
    limits: tuple[tuple[str, SourceLocation], ...] = ()
    used_inputs: frozenset[str] = frozenset()
    # The model asked `torch.compiler.is_compiling()`, and was told that it is true.
    depends_on_announcement: bool = False
