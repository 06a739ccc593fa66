"""Generators, whose suspended frames are heap objects like any other."""

from types import FunctionType, GeneratorType
from typing import TYPE_CHECKING, NamedTuple

from ...control_flow.bdd import Predicate
from ...control_flow.result import SourceLocation
from ..frames import Frame, State
from ..registry import intrinsic, operation, primitive
from ..values import Contents, Raised, Uncapturable, Value

if TYPE_CHECKING:
    from ..machine import Interpreter


class Generator:
    """``saved`` is None once it has finished."""

    __slots__ = ("function", "needs_cleanup", "saved")
    reported_type = GeneratorType

    def __init__(self, function: FunctionType) -> None:
        self.function, self.needs_cleanup = function, False
        self.saved: Value = None

    def suspend(self, vm: Interpreter, index: int, state: State) -> None:
        keys = index, len(state.stack)
        vm.open_for_write(self).saved = Contents(Generator, keys, (*state.stack, *state.variables))

    def finish(self, vm: Interpreter) -> None:
        vm.open_for_write(self).saved = None

    @staticmethod
    def split_saved(saved: Contents) -> tuple[int, list[Value], list[Value]]:
        """The index of the instruction that suspended it, the stack and the variables."""
        index, depth = saved.keys
        return index, list(saved.items[:depth]), list(saved.items[depth:])

    # The model calls these, so they are interpreted.

    def __iter__(self) -> Generator:
        return self

    def __next__(self) -> Value:
        raise NotImplementedError

    def send(self, value: Value) -> Value:
        return resume_generator(self, value)

    def throw(self, exception: Value, *_: Value) -> Value:
        return resume_generator(
            self, exception() if isinstance(exception, type) else exception, True
        )

    def close(self) -> Value:
        try:
            resume_generator(self, GeneratorExit(), True)
        except GeneratorExit:
            return None
        except StopIteration as stop:
            return stop.value
        raise RuntimeError("generator ignored GeneratorExit")


class CleanupRecord(NamedTuple):
    """``generator`` is suspended inside a ``try`` or ``with`` at ``location``, or else resumed."""

    generator: Generator
    condition: Predicate
    location: SourceLocation | None


def check_abandoned_generators(vm: Interpreter) -> None:
    """CPython closes a generator with its last reference, and references are not counted here."""
    conditions, pending = vm.conditions, dict[Generator, Value]()
    for generator, condition, location in (r for r in vm.graph.records if type(r) is CleanupRecord):
        known, earlier = pending.get(generator, (0, None))
        known = (
            conditions.disjoin([known, condition])
            if location
            else conditions.subtract(known, condition)
        )
        pending[generator] = known, location or earlier
    for known, location in pending.values():
        vm.frame.default_location = location or vm.frame.default_location
        vm.end_path("a generator is left unfinished inside `try` or `with`", known)


@intrinsic(Generator.__next__)
@primitive
def resume_generator(
    vm: Interpreter, generator: Generator, value: Value = None, throws: bool = False
) -> Value:
    generator = vm.resolve(generator)
    saved = vm.resolve(generator.saved)
    if saved is None:
        raise Raised(vm.resolve(value) if throws else StopIteration())
    if type(saved) is not Contents:
        raise Uncapturable(saved.reason)
    function = vm.resolve(generator.function)
    if type(function) is not FunctionType:
        raise Uncapturable(function.reason)
    index, stack, variables = generator.split_saved(saved)
    frame = Frame(function, vm.lower_code(function.__code__), vm.frame)
    frame.generator = generator
    if generator.needs_cleanup:
        vm.graph.records.append(CleanupRecord(generator, vm.graph.condition, None))
    return vm.run_frame(frame, [*stack, value, throws], variables, index + 1)


@operation
def send_value(vm: Interpreter, value: Value, receiver: Value) -> Value:
    if value is None:
        return vm.call(next, (receiver,))
    return vm.call(_send_to, (receiver, value))


def _send_to(receiver: Value, value: Value) -> Value:
    return next(receiver) if value is None else receiver.send(value)


@operation
def get_stop_value(vm: Interpreter, receiver: Value, stop: Value) -> Value:
    return vm.resolve(stop).value


@operation
def delegate_throw(vm: Interpreter, sent: Value, exception: Value, receiver: Value) -> Value:
    return vm.call(_throw_into, (receiver, exception))


def _throw_into(receiver: Value, exception: BaseException) -> StopIteration:
    if isinstance(exception, GeneratorExit) and hasattr(receiver, "close"):
        receiver.close()
    elif hasattr(receiver, "throw"):
        try:
            receiver.throw(exception)
        except StopIteration as stop:
            return stop
        reject("a generator under `yield from` continues after an exception was thrown into it")
    raise exception


@primitive
def reject(vm: Interpreter, reason: str) -> None:
    raise Uncapturable(reason)


@operation
def raise_if_thrown(vm: Interpreter, value: Value, throws: bool) -> Value:
    if throws:
        raise Raised(vm.resolve(value))
    return value


@operation
def wrap_stop_iteration(vm: Interpreter, exception: Value) -> Value:
    exception = vm.resolve(exception)
    if isinstance(exception, StopIteration):
        return RuntimeError("generator raised StopIteration")
    return exception
