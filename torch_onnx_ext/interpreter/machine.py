"""Executes instructions on one path, until it forks, jumps or leaves the frame."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CellType, CodeType, FunctionType

from ..control_flow.bdd import Predicate
from ..control_flow.graph import Failure, PredicatedGraph
from ..control_flow.result import SourceLocation
from ..shapes.expr import Dim
from . import handlers, joins, runtime, scheduler
from .code import instructions as code
from .code.lowering import LoweredCode, check_release
from .domain import TensorDomain
from .frames import RETURNED, Frame, Owner, State, Target, clear_dead_variables
from .paths import BranchRecord, PathContext
from .polyfills import iteration, numbers  # noqa: F401  (they register themselves)
from .registry import OPERATIONS
from .runtime.generators import CleanupRecord, Generator
from .values import (
    BudgetExceeded,
    Fork,
    PathEnded,
    Raised,
    Signal,
    Uncapturable,
    Value,
    get_type,
)

MAX_STEPS = 20_000_000
_MAX_CALL_DEPTH = 400
# How deep a function may recurse under conditions that the inputs decide.
_MAX_UNDECIDED_RECURSION = 24
_HOST_FRAMES_PER_CALL = 60
_SPECULATION_STEPS = 3000
_SPECULATION_FRAMES = 4


@functools.lru_cache(maxsize=4096)
def _lower_code(original: CodeType, file: str) -> LoweredCode:
    """Code objects from different files can be equal."""
    return LoweredCode(original, OPERATIONS)


class Interpreter(PathContext):
    def __init__(self, graph: PredicatedGraph, domain: TensorDomain | None = None) -> None:
        check_release()
        super().__init__(graph, domain or TensorDomain())
        self.steps_left = MAX_STEPS
        self.handled_exception = CellType(None)
        # The birth of the oldest iterator of known length that the current iteration has advanced.
        self.oldest_advanced = 0
        # How many items it had left, if a Loop could index them.
        self.remaining_count = 0
        # Whether a long loop with a constant trip count may become a Loop, and whether one has.
        self.may_roll, self.has_rolled = True, False
        # Until these are set, sequences and keys need no inspection.
        self.has_spans = self.has_symbolic_keys = False
        # The attributes and containers that are read before they are written, with the paths.
        self.initial_reads: dict[tuple[int, str | None], Predicate] = {}
        self.writes: dict[tuple[int, str | None], Predicate] = {}
        self.skipped_calls: set[tuple[CodeType, int]] = set()
        self.has_skipped_write = False
        # Interpreted state for what has none on the heap: context variables, memo tables.
        self.shadows: dict[object, Value] = {}
        self.uncaught: list[tuple[Predicate, Value, SourceLocation]] = []
        self.speculated_branches: list[Predicate] = []
        self._code: dict[int, LoweredCode] = {}
        self._speculated: set[object] = set()
        self._returned_frames = self._barriers = 0

    @property
    def is_in_helper(self) -> bool:
        return self._barriers > 0

    def lower_code(self, original: CodeType) -> LoweredCode:
        if id(original) not in self._code:
            self.shadows[id(original)] = original
            self._code[id(original)] = _lower_code(original, original.co_filename)
        return self._code[id(original)]

    @contextlib.contextmanager
    def enter_session(self, entry: SourceLocation) -> Iterator[None]:
        """Afterwards, every object is as it was."""
        limit, base = sys.getrecursionlimit(), _start_session
        self.frame = Frame(base, self.lower_code(base.__code__), None)  # type: ignore[arg-type]
        self.frame.default_location = entry
        sys.setrecursionlimit(limit + _MAX_CALL_DEPTH * _HOST_FRAMES_PER_CALL)
        try:
            yield
        finally:
            self.heap.activate(self.heap.root)
            sys.setrecursionlimit(limit)

    def call(self, function: Value, args: Sequence[Value], kwargs: Value = None) -> Value:
        return runtime.calls.call_value(self, function, args, kwargs or {})

    def call_purely[T](
        self, function: Value, args: Sequence[Value], read: Callable[[Value], T]
    ) -> T:
        """For a helper with no effects, after which the instruction may still fork."""
        with self.enter_helper():
            return read(self.call(function, args))

    @contextlib.contextmanager
    def enter_helper(self) -> Iterator[list[tuple[type, State]]]:
        """Calls inside leave the heap as it was. Paths on which they raise end in the list."""
        frame, count = self.frame, self._returned_frames
        outer, frame.raised = frame.raised, []
        self._barriers += 1
        try:
            with self.enter_scratch_version():
                yield frame.raised
        finally:
            frame.raised, self._barriers, self._returned_frames = outer, self._barriers - 1, count

    def run_function(
        self, function: FunctionType, variables: list[Value], module: str = ""
    ) -> Value:
        frame = Frame(function, self.lower_code(function.__code__), self.frame)
        frame.module = module or frame.module
        return self.run_frame(frame, [], variables, 0)

    def run_frame(
        self, frame: Frame, stack: list[Value], variables: list[Value], index: int
    ) -> Value:
        """Continues on the path that returns. Those that raise are left with the calling frame."""
        caller, graph = self.frame, self.graph
        if frame.depth > _MAX_UNDECIDED_RECURSION:
            self._check_depth(frame)
        state = frame.state = State(graph.condition, self.heap.current, stack, variables)
        self.frame = frame
        try:
            outcomes = scheduler.run_frame(self, frame, state, index)
        finally:
            self.frame = caller
        self._returned_frames += 1
        returned = outcomes.pop(RETURNED, None)
        caller.raised += outcomes.items()  # type: ignore[arg-type]
        if returned is None:
            raise PathEnded
        self.activate(returned.version, returned.condition)
        return returned.stack[0]

    def _check_depth(self, frame: Frame) -> None:
        if frame.depth > _MAX_CALL_DEPTH:
            raise Uncapturable(f"calls nest more than {_MAX_CALL_DEPTH} deep")
        if not self.graph.is_unconditional:
            outer = self.frame.walk_stack()
            conditions = {other.state.condition for other in outer if other.code is frame.code}
            if len(conditions) > _MAX_UNDECIDED_RECURSION:
                raise Uncapturable(
                    f"the inputs make a function recurse more than {_MAX_UNDECIDED_RECURSION} deep"
                )

    def fork_state(self, state: State, predicate: Predicate = 1) -> State:
        condition = self.conditions.conjoin(state.condition, predicate)
        return State(condition, self.heap.fork(state.version), state.stack[:], state.variables[:])

    def merge_states(self, states: Sequence[State]) -> State:
        return joins.merge_states(self, states)

    def require(self, test: Dim, exception: BaseException) -> None:
        """Raises ``exception`` in the model unless ``test`` holds."""
        if self.graph.decide(test) is None and not self.is_caught((type(exception),)):
            self.graph.assume(test)
        elif not self.decide(test):
            raise Raised(exception)

    def is_caught(self, classes: tuple[type, ...]) -> bool:
        return handlers.is_caught(self, self.frame, classes)

    def note_read(self, container: Value, name: str | None = None) -> None:
        key = id(container), name
        unwritten = self.conditions.subtract(self.graph.condition, self.writes.get(key, 0))
        if (known := self.initial_reads.get(key, 0)) != unwritten:
            self.initial_reads[key] = self.conditions.disjoin([known, unwritten])

    def note_write(self, container: Value, name: str | None = None) -> None:
        key = id(container), name
        self.writes[key] = self.conditions.disjoin([self.writes.get(key, 0), self.graph.condition])

    def add_failure(self, reason: str) -> None:
        self.graph.end_path(self.graph.condition, Failure(reason, self.frame.locate()))

    def end_path(self, reason: str, predicate: Predicate = 1, **details: Value) -> None:
        """Adds a runtime check that fails on the current path, where ``predicate`` holds."""
        condition = self.conditions.conjoin(self.graph.condition, predicate)
        if condition:
            self.graph.end_path(condition, Failure(reason, self.frame.locate(), **details))
            self.graph.set_condition(self.conditions.subtract(self.graph.condition, predicate))
        if not self.graph.condition:
            raise PathEnded

    def speculate(self, result: Value) -> None:
        """Notes what the callers would soon branch on, if the current call gave ``result``."""
        frames = list(self.frame.walk_stack())[:-1][:_SPECULATION_FRAMES]
        site = tuple((id(frame.code), frame.index) for frame in frames)
        if site in self._speculated or self.steps_left < _SPECULATION_STEPS:
            return
        self._speculated.add(site)
        graph, current, steps, skipped = self.graph, self.frame, self.steps_left, self.skipped_calls
        checkpoint, reads, count = (
            graph.create_checkpoint(),
            self.initial_reads,
            self._returned_frames,
        )
        self.steps_left, self.skipped_calls, self.initial_reads = _SPECULATION_STEPS, set(), {}
        graph.loop_depth += 1  # so that no call has a side effect
        with self.enter_scratch_version(), contextlib.suppress(Signal):
            for frame in frames:
                opcode, function, argument_count = frame.code.instructions[frame.index]
                if opcode != code.APPLY or "call_" not in function.__name__ or frame.generator:
                    break
                self.frame = Frame(frame.function, frame.code, None)
                self.frame.state, self.frame.default_location = frame.state, frame.locate()
                stack = [*frame.state.stack[:-argument_count], result]
                copy = Frame(frame.function, frame.code, self.frame)
                result = self.run_frame(copy, stack, frame.state.variables[:], frame.index + 1)
        records = graph.records[checkpoint.lengths[1] :]
        self.speculated_branches += [r.predicate for r in records if type(r) is BranchRecord]
        graph.roll_back(checkpoint)
        graph.set_condition(graph.condition)
        self.frame, self.steps_left, self.skipped_calls = current, steps, skipped
        self.initial_reads, self._returned_frames = reads, count

    def run_block(
        self,
        frame: Frame,
        state: State,
        index: int,
        successors: scheduler.Pending,
        follows_jumps: bool = False,
        is_retry: bool = False,
    ) -> None:
        """Adds each path that continues to ``successors``. A retry runs just one instruction."""
        self.activate(state.version, state.condition)
        frame.state, stack, variables = state, state.stack, state.variables
        instructions, start = frame.code.instructions, index
        target: Target
        while True:
            opcode, first, second = instructions[index]
            if opcode == code.CONST:
                stack.append(first)
            elif opcode == code.APPLY:
                frame.index, split, count = index, len(stack) - second, self._returned_frames
                try:
                    result = first(self, *stack[split:])
                except Signal as signal:
                    self._handle_signal(frame, signal, successors, count)
                    return
                if frame.raised:
                    self._route_raised(frame, successors)
                stack[split:] = (result,)
                if is_retry:
                    target = index + 1
                    break
            elif opcode == code.LOAD:
                stack.append(variables[first])
            elif opcode == code.STORE:
                variables[first] = stack.pop()
            elif opcode == code.POP:
                stack.pop()
            elif opcode == code.JUMP or opcode == code.BRANCH:
                frame.index = index
                self.steps_left -= index + 1 - start
                if self.steps_left < 0:
                    raise BudgetExceeded(
                        f"the capture has run {MAX_STEPS:,} instructions", frame.locate()
                    )
                flag = stack[-1] if opcode == code.BRANCH else None
                try:
                    flag = flag if flag is None or type(flag) is bool else self.concretize(flag, "")
                except Signal as signal:
                    self._handle_signal(frame, signal, successors, self._returned_frames)
                    return
                del stack[len(stack) - (opcode == code.BRANCH) :]
                target = start = index = first if flag is second else index + 1
                if follows_jumps and not successors:
                    continue
                break
            elif opcode == code.COPY:
                stack.append(stack[-first])
            elif opcode == code.SWAP:
                stack[-1], stack[-first] = stack[-first], stack[-1]
            elif opcode == code.SPREAD:
                stack += reversed(stack.pop())
            elif opcode != code.ON_STOP:
                frame.index = index
                self.steps_left -= index + 1 - start
                try:
                    target = self._leave_frame(frame, state, opcode)
                except Signal as signal:
                    self._handle_signal(frame, signal, successors, self._returned_frames)
                    return
                break
            index += 1
        state.condition, state.version = self.graph.condition, self.heap.current
        successors.setdefault(target, []).append(state)

    def _leave_frame(self, frame: Frame, state: State, opcode: int) -> Target:
        if opcode == code.RAISE:
            raise Raised(self.resolve(state.stack[-1]))
        generator, target = frame.generator, RETURNED
        if opcode == code.MAKE_GENERATOR:
            generator = result = self.heap.register(Generator(frame.function))
        else:
            result = state.stack.pop()
        if generator is not None and opcode == code.RETURN:
            generator.finish(self)
            result, target = StopIteration(result), StopIteration  # type: ignore[assignment]
        elif generator is not None:
            clear_dead_variables(frame, state, frame.index)
            generator.suspend(self, frame.index, state)
            if opcode == code.YIELD and handlers.has_pending_cleanup(self, frame):
                generator.needs_cleanup = True
                self.graph.records.append(
                    CleanupRecord(generator, self.graph.condition, frame.locate())
                )
        state.stack, state.variables = [result], []
        return target

    def _handle_signal(
        self, frame: Frame, signal: Signal, successors: scheduler.Pending, frame_count: int
    ) -> None:
        index, state = frame.index, frame.state
        state.condition, state.version = self.graph.condition, self.heap.current
        if type(signal) is Fork and frame_count != self._returned_frames:
            signal = Uncapturable("an instruction depends on a condition after it has made a call")
        if type(signal) is Raised:
            cls = get_type(signal.exception)
            if cls is StopIteration or self._barriers or self.is_caught((cls,)):
                frame.raised.append(
                    (cls, State(state.condition, state.version, [signal.exception], []))
                )
            elif self._may_be_own_error(frame, cls):
                reason = f"the replacement of a built-in function raises {cls.__name__}"
                self.graph.end_path(state.condition, Failure(reason, frame.locate()))
            else:
                self.uncaught.append((state.condition, signal.exception, frame.locate()))
                self.graph.end_path(state.condition)
        elif type(signal) is Uncapturable:
            failure = Failure(signal.reason, frame.locate(), specialized=signal.specialized)
            is_rejected = not self._barriers and handlers.must_raise(self, frame)
            self.graph.end_path(state.condition, None if is_rejected else failure)
        elif type(signal) not in (Fork, PathEnded):
            raise signal
        self._route_raised(frame, successors)
        if type(signal) is Fork:
            for child in [self.fork_state(state, predicate) for predicate in signal.predicates]:
                if child.condition:
                    self.run_block(frame, child, index, successors, is_retry=True)

    def _may_be_own_error(self, frame: Frame, cls: type) -> bool:
        """A path may be dropped only if PyTorch raises too, and a polyfill may be incomplete."""
        is_explicit = frame.code.instructions[frame.index][0] == code.RAISE
        is_suspect = frame.owner == Owner.PLUGIN and cls in (TypeError, AttributeError, NameError)
        return is_suspect and not is_explicit and not handlers.must_raise(self, frame)

    def _route_raised(self, frame: Frame, successors: scheduler.Pending) -> None:
        """Sends each path that has raised to its handler, or out of the frame."""
        index, current = frame.index, frame.state
        previous, handler = frame.code.instructions[index - 1], frame.code.handlers.get(index)
        version, condition = self.heap.current, self.graph.condition
        target: Target
        while frame.raised:
            target, state = frame.raised.pop(0)
            if previous[0] == code.ON_STOP and issubclass(target, StopIteration):
                target, below = previous[1], current.stack[: -frame.code.instructions[index][2]]
            elif handler is not None:
                below = current.stack[: handler.stack_depth] + [0] * handler.pushes_offset
                target = handler.target
            elif frame.generator is not None:
                self.activate(state.version, state.condition)
                frame.generator.finish(self)
                self.activate(version, condition)
            if type(target) is int:
                state.stack, state.variables = below + state.stack, current.variables[:]
            successors.setdefault(target, []).append(state)


def _start_session() -> None:
    """The function of the outermost frame, which never runs."""
