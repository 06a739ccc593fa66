"""Merges the states of paths that reach the same instruction."""

import collections
import functools
from collections.abc import Sequence
from typing import NamedTuple

from ..control_flow import phis
from ..control_flow.bdd import Predicate
from ..shapes.graph import Term
from .decomposition import NUMBER_TYPES, decompose, is_same, list_alternatives, make_union
from .frames import State
from .heap import Version, list_changed
from .paths import MAX_ALTERNATIVES, PathContext
from .runtime.scalars import get_number, get_predicate, make_scalar
from .values import Opaque, Parts, Tags, Value, make_bool


class _Operand(NamedTuple):
    condition: Predicate
    value: Value
    parts: Parts


class Join:
    """Joins values of the heap version ``versions[0]`` with those of ``versions[1]``."""

    def __init__(self, vm: PathContext, *versions: Version) -> None:
        self.vm, self.versions = vm, versions
        self._tensors: dict[tuple[int, ...], Value] = {}

    def join_values(self, first: Predicate, a: Value, second: Predicate, b: Value) -> Value:
        if is_same(a, b):
            return a
        vm, groups = self.vm, collections.defaultdict(list)
        for version, condition, value in zip(self.versions, (first, second), (a, b)):
            counts: collections.Counter[object] = collections.Counter()
            for narrowed, alternative in list_alternatives(vm, value, condition):
                if vm.is_tensor(alternative):
                    vm.activate(version, narrowed)
                parts = decompose(vm, alternative)
                counts[parts.key] += 1
                groups[parts.key, counts[parts.key]].append(_Operand(narrowed, alternative, parts))
        if len(groups) > MAX_ALTERNATIVES:
            return Opaque(f"a value has more than {MAX_ALTERNATIVES} forms, depending on the path")
        alternatives = []
        for operands in groups.values():
            condition = vm.conditions.disjoin(operand.condition for operand in operands)
            is_one = is_same(operands[0].value, operands[-1].value)
            value = operands[0].value if is_one else self._join_operands(condition, *operands)
            alternatives.append((condition, value))
        return make_union(vm, alternatives)

    def _join_operands(self, condition: Predicate, a: _Operand, b: _Operand) -> Value:
        vm, key = self.vm, a.parts.key
        if a.parts.build is not None:
            identity = id(a.value), id(b.value), a.condition, b.condition
            if identity in self._tensors:  # two names for one tensor stay so
                return self._tensors[identity]
            pairs = zip(a.parts.children, b.parts.children)
            merged = a.parts.build([self.join_values(a[0], x, b[0], y) for x, y in pairs])
            if vm.is_tensor(merged):
                self._tensors[identity] = merged
                vm.domain.record_merge(merged, [a[:2], b[:2]])
            return merged
        vm.graph.set_condition(condition)
        if key is bool:
            test = vm.conditions.select(a.condition, *map(get_predicate, (a.value, b.value)))
            return make_bool(vm.conditions.restrict(test, condition))
        if key in NUMBER_TYPES:
            cases = [(operand.condition, get_number(vm, operand.value)) for operand in (a, b)]
            return make_scalar(phis.select_number(vm.graph, cases), key)
        if type(a.value) is Term:
            return phis.select_term(vm.graph, a.condition, a.value, b.condition, b.value)
        if type(a.value) is Opaque:
            return Opaque(a.value.reason, a.value.python_type)
        return Tags(a.value | b.value) if key is Tags else a.value


def _merge_pair(vm: PathContext, a: State, b: State) -> State:
    heap = vm.heap
    ancestor, *paths = heap.find_paths(a.version, b.version)
    forked_at = min(path[-1].forked_at for path in paths)
    changed = [dict(list_changed(path)) for path in paths]
    targets, contents = changed[0] | changed[1], []
    for state in (a, b) if targets else ():
        heap.activate(state.version)
        contents.append({key: heap.read(target) for key, target in targets.items()})
    join_values = Join(vm, a.version, b.version).join_values

    def join(x: Value, y: Value) -> Value:
        return x if x is y else join_values(a.condition, x, b.condition, y)

    stack = [join(x, y) for x, y in zip(a.stack, b.stack, strict=True)]
    variables = [join(x, y) for x, y in zip(a.variables, b.variables, strict=True)]
    merged = {}
    for key, target in targets.items():
        sides = [side for side in (0, 1) if key in changed[side]]
        is_private = len(sides) == 1 and heap.is_born_since(target, forked_at)
        merged[key] = contents[sides[0]][key] if is_private else join(*(c[key] for c in contents))
    version = heap.fork(ancestor)
    version.forked_at = forked_at
    heap.activate(version)
    for key, target in targets.items():
        heap.write(target, merged[key])
    return State(vm.conditions.disjoin([a.condition, b.condition]), version, stack, variables)


def merge_states(vm: PathContext, states: Sequence[State]) -> State:
    """The latest first, since those share the most history."""
    return functools.reduce(lambda later, state: _merge_pair(vm, state, later), reversed(states))
