"""Turns a loop into a Loop node, by widening what it changes until that reaches a fixed point."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ..control_flow.bdd import Predicate
from ..control_flow.graph import Checkpoint
from ..control_flow.loops import LoopRegion
from ..control_flow.result import SourceLocation
from ..shapes.expr import Dim
from .decomposition import is_same, list_alternatives, make_union
from .frames import Frame, State, Target, clear_dead_variables
from .heap import list_changed
from .templates import Instantiation, Observation, Template
from .values import BudgetExceeded, Contents, GuardedUnion, Value

if TYPE_CHECKING:
    from .machine import Interpreter

type Exits = dict[Target, list[State]]
# ("stack", position), ("variables", index) or ("heap", id)
type Slot = tuple[str, int]

_MAX_PASSES = 32


@dataclass(frozen=True, slots=True)
class LoopRecord:
    region: LoopRegion
    trip_count: Dim | None
    location: SourceLocation
    # It is inside a composite or a polyfill.
    is_internal: bool


class LoopWidening:
    """``clock`` is the heap's when ``entry`` reached the loop at ``head``."""

    def __init__(
        self, vm: Interpreter, frame: Frame, head: int, entry: State, start: Checkpoint, clock: int
    ) -> None:
        self.vm, self.frame, self.head = vm, frame, head
        self.entry, self.checkpoint, self.clock = entry, start, clock
        self.templates: dict[Slot, Template] = {}
        self._objects: dict[int, Value] = {}
        self._region: LoopRegion | None = None
        self._has_grown = False

    def widen(self, repeated: State) -> bool:
        """Covers the state at the back edge. True if a slot has a form at the entry only."""
        vm, entry = self.vm, self.entry
        path = vm.heap.find_paths(repeated.version, entry.version)[1]
        old = {k: t for k, t in list_changed(path) if not vm.heap.is_born_since(t, self.clock)}
        self._objects |= old
        slots = [
            *(("stack", index) for index in range(len(entry.stack))),
            *(("variables", index) for index in range(len(entry.variables))),
            *(("heap", key) for key in old),
        ]
        before, after = (self._read_slots(state, slots) for state in (entry, repeated))
        for slot in slots:
            if slot not in self.templates and not is_same(before[slot], after[slot]):
                self.templates[slot] = Template()
        self._has_grown, has_changed = False, True
        while has_changed:  # a template that has changed must take both states in again
            observations = [self._observe(state) for state in (entry, repeated)]
            has_changed = any(observation.has_changed for observation in observations)
            self._has_grown |= has_changed
        for template in self.templates.values():
            template.finish_pass()
        return any(template.has_initial_form() for template in self.templates.values())

    def _read_slots(self, state: State, slots: list[Slot]) -> dict[Slot, Value]:
        self.vm.activate(state.version, state.condition)
        return {
            (kind, key): self.vm.heap.read(self._objects[key])
            if kind == "heap"
            else getattr(state, kind)[key]
            for kind, key in slots
        }

    def _create_observation(self, state: State) -> Observation:
        iteration = self._region.iteration if self._region else 0
        order = self.checkpoint.order
        return Observation(self.vm, self.clock, order, state is self.entry, iteration)

    def _observe(self, state: State) -> Observation:
        observation = self._create_observation(state)
        for slot, value in self._read_slots(state, list(self.templates)).items():
            self.templates[slot].widen(observation, value, state.condition)
        return observation

    def _instantiate(self, instantiation: Instantiation) -> State:
        vm = self.vm
        state = vm.fork_state(self.entry)
        vm.activate(state.version, state.condition)
        for (kind, key), template in self.templates.items():
            value = template.instantiate(instantiation, False)
            if kind == "heap":
                vm.heap.write(self._objects[key], value)
            else:
                getattr(state, kind)[key] = value
        return state

    def _bind_values(self, state: State) -> None:
        observation = self._create_observation(state)
        for slot, value in self._read_slots(state, list(self.templates)).items():
            self.templates[slot].bind(observation, [(state.condition, value)])

    def run_to_fixed_point(
        self, run_iteration: Callable[[State], tuple[State | None, Exits]], is_optional: bool
    ) -> tuple[Exits, bool]:
        """The paths that leave the loop, and whether none in it ends in a runtime check.

        With ``is_optional`` the loop can be unrolled, which is better than a fork on its index.
        """
        vm, graph, entry = self.vm, self.vm.graph, self.entry
        for _ in range(_MAX_PASSES):
            graph.roll_back(self.checkpoint)
            graph.set_condition(entry.condition)
            self._region = None
            for template in self.templates.values():
                template.reset()
            self._bind_values(entry)
            region = self._region = LoopRegion(graph, graph.create_checkpoint(), entry.condition)
            if is_optional:
                vm.rolled_indices.update(region.iteration.atoms)
            repeated, exits = run_iteration(self._instantiate(Instantiation(vm, region, False)))
            if repeated is None:
                break
            clear_dead_variables(self.frame, repeated, self.head)
            self.widen(repeated)
            if not self._has_grown:
                self._bind_values(repeated)
                break
        else:
            raise BudgetExceeded(
                f"a loop's state has no fixed point after {_MAX_PASSES} passes", self.frame.locate()
            )
        leaving = [state for states in exits.values() for state in states]
        region.repeats = repeated.condition if repeated else 0
        region.completes = vm.conditions.disjoin([region.repeats, *(s.condition for s in leaving)])
        is_exact = not graph.has_failed_since(region.checkpoint)
        trip_count = region.trip_count = region.find_trip_count()
        if trip_count is None:
            region.move_exit_test()
        region.close()
        self.frame.index = self.head
        graph.records.append(LoopRecord(region, trip_count, self.frame.locate(), vm.is_in_helper))
        if region.trip_count is not None:  # the iteration that leaves runs after the Loop node
            final = self._instantiate(Instantiation(vm, region, True))
            if region.tests:
                repeats = region.express_test("final", region.trip_count)
                graph.end_path(vm.conditions.conjoin(final.condition, repeats))
                final.condition = vm.conditions.subtract(final.condition, repeats)
            checkpoint = graph.create_checkpoint()
            repeated, exits = run_iteration(final)
            if repeated is not None:
                graph.end_path(repeated.condition)
            is_exact = not graph.has_failed_since(checkpoint)
        else:
            self._forget_loop_conditions(leaving)
        return exits, is_exact

    def _forget_loop_conditions(self, leaving: list[State]) -> None:
        """The loop has ended, so the exits need only be told apart from each other."""
        vm = self.vm
        parts = vm.conditions.partition([state.condition for state in leaving]) if leaving else []
        for state, part in zip(leaving, parts):
            vm.activate(state.version, state.condition)
            for values in (state.stack, state.variables):
                values[:] = [self._narrow(value, state.condition) for value in values]
            path = vm.heap.find_paths(state.version, self.entry.version)[1]
            for target in dict(list_changed(path)).values():
                contents = vm.heap.read(target)
                if (narrowed := self._narrow(contents, state.condition)) is not contents:
                    vm.heap.write(target, narrowed)
            state.condition = vm.conditions.conjoin(self.entry.condition, part)

    def _narrow(self, value: Value, condition: Predicate) -> Value:
        """Drops the alternatives that ``condition`` rules out."""
        if type(value) is GuardedUnion:
            alternatives = list_alternatives(self.vm, value, condition)
            return make_union(self.vm, [(c, self._narrow(v, c)) for c, v in alternatives])
        if type(value) is not tuple and type(value) is not Contents:
            return value
        old = value.items if isinstance(value, Contents) else value
        items = tuple(self._narrow(item, condition) for item in old)
        if all(a is b for a, b in zip(items, old)):
            return value
        return value._replace(items=items) if isinstance(value, Contents) else items
