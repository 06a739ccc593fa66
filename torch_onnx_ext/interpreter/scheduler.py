"""Runs the paths through a frame in an order that lets them merge, and decides what is a Loop."""

import itertools
from typing import TYPE_CHECKING

from .code.instructions import COPY, ON_STOP
from .frames import Frame, State, Target, clear_dead_variables
from .joins import merge_states
from .runtime.iterators import count_remaining
from .widening import LoopWidening

if TYPE_CHECKING:
    from .machine import Interpreter

type Pending = dict[Target, list[State]]

# A loop over a longer range becomes a Loop if the inputs decide when it ends.
_MAX_UNROLLED_EXITS = 16
# A loop with a constant trip count becomes a Loop from this many iterations and nodes on.
_MIN_ROLLED_COUNT = 4
_MAX_UNROLLED_NODES = 2000
# How often a loop may raise on an undecided condition, as its only way out, before it is a Loop.
_MAX_UNROLLED_RAISES = 64
# A `while` loop that is still running after this many iterations may never end.
_MAX_UNROLLED_ITERATIONS = 1024


def _merge_at(vm: Interpreter, frame: Frame, target: Target, states: list[State]) -> State:
    if len(states) == 1:
        return states[0]
    for state in states if type(target) is int else ():
        clear_dead_variables(frame, state, target)  # type: ignore[arg-type]
    return merge_states(vm, states)


def run_frame(vm: Interpreter, frame: Frame, state: State, index: int) -> dict[Target, State]:
    """One state for each way to leave the frame."""
    pending: Pending = {index: [state]}
    if frame.code.has_backward_jump and frame.generator is not None:
        # A generator can resume inside loops, whose current iterations end first.
        loops = frame.code.flow.loops
        for head in sorted(loops, key=lambda head: len(loops[head])):
            if index in loops[head] and index != head:
                pending = _run_region(vm, frame, pending, head)
    exits = _run_region(vm, frame, pending, None)
    return {target: _merge_at(vm, frame, target, states) for target, states in exits.items()}


def _run_region(
    vm: Interpreter, frame: Frame, arrivals: Pending, head: int | None, starts: bool = False
) -> Pending:
    """Runs the body of the loop at ``head``, or the whole frame. Gives the paths that leave it."""
    code = frame.code
    loops = code.flow.loops if code.has_backward_jump else {}
    pending: dict[int, list[State]] = {}
    exits: Pending = {}
    while True:
        for target, states in arrivals.items():
            is_inside = type(target) is int and (
                head is None or (target in loops[head] and (starts or target != head))
            )
            (pending if is_inside else exits).setdefault(target, []).extend(states)  # type: ignore[arg-type]
        if not pending:
            return exits
        index = min(pending, key=code.flow.ranks.__getitem__) if len(pending) > 1 else [*pending][0]
        state = _merge_at(vm, frame, index, pending.pop(index))
        if index in loops and not starts:
            arrivals = _run_loop(vm, frame, state, index)
        else:
            arrivals = {}
            vm.run_block(frame, state, index, arrivals, not pending and not loops)
        starts = False


def _run_loop(vm: Interpreter, frame: Frame, state: State, head: int) -> Pending:
    """Unrolls while the number of iterations is known."""
    graph, heap = vm.graph, vm.heap
    exits: Pending = {}
    (opcode, depth, _), (following, _, _) = frame.code.instructions[head : head + 2]
    is_for_loop = opcode == COPY and following == ON_STOP
    may_peel, may_widen, raise_count = True, True, 0

    def run_iteration(start: State) -> tuple[State | None, Pending]:
        leaving = _run_region(vm, frame, {head: [start]}, head, starts=True)
        repeating = leaving.pop(head, None)
        return repeating and _merge_at(vm, frame, head, repeating), leaving  # type: ignore[return-value]

    for count in itertools.count():
        heap.activate(state.version)
        remaining = count_remaining(vm, state.stack[-depth]) if is_for_loop else None
        may_roll = may_widen and vm.may_roll and count <= 1 - may_peel
        limit = _MIN_ROLLED_COUNT - 1 if may_roll else _MAX_UNROLLED_EXITS
        if remaining is not None and (remaining <= limit or not may_widen):
            repeated, leaving = run_iteration(state)
        else:
            clear_dead_variables(frame, state, head)
            checkpoint, clock = graph.create_checkpoint(), heap.clock
            outer, vm.oldest_advanced = (vm.oldest_advanced, vm.remaining_count), clock
            repeated, leaving = run_iteration(vm.fork_state(state))
            is_finite = is_for_loop and (remaining is not None or vm.oldest_advanced < clock)
            raise_count += repeated is not None and repeated.condition != state.condition
            if is_finite:
                length = vm.remaining_count if remaining is None else remaining
                node_count = length * (len(graph.nodes) - checkpoint.lengths[0])
                is_long = (
                    may_roll and length >= _MIN_ROLLED_COUNT and node_count > _MAX_UNROLLED_NODES
                )
                has_exits = bool(leaving) and (remaining or 0) > _MAX_UNROLLED_EXITS
                needs_loop = is_long or has_exits
            else:
                may_not_end = count > _MAX_UNROLLED_ITERATIONS and not graph.is_unconditional
                needs_loop = bool(leaving) or raise_count > _MAX_UNROLLED_RAISES or may_not_end
            if repeated is not None and needs_loop:
                clear_dead_variables(frame, repeated, head)
                widening = LoopWidening(vm, frame, head, state, checkpoint, clock)
                if widening.widen(repeated) and may_peel:
                    may_peel = False  # the first iteration changes a type, so it stays apart
                else:
                    is_optional = is_finite and not has_exits
                    leaving, is_exact = widening.run_to_fixed_point(run_iteration, is_optional)
                    repeated, vm.oldest_advanced = None, clock
                    vm.has_rolled |= is_optional and is_exact
                    if is_finite and not is_exact:
                        graph.roll_back(checkpoint)
                        repeated, leaving, may_widen = state, {}, False
            if outer[0] <= vm.oldest_advanced:
                vm.oldest_advanced, vm.remaining_count = outer
        for target, states in leaving.items():
            exits.setdefault(target, []).extend(states)
        if repeated is None:
            break
        state = repeated
    return exits
