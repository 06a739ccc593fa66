"""What a slot can hold at the head of a loop: a lattice that only widens.

``widen`` covers one more value. ``instantiate`` gives a value for any iteration, made of the loop's
parameters. ``bind`` gives those parameters their initial or following terms.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ..control_flow import phis
from ..control_flow.bdd import TRUE, Predicate
from ..control_flow.loops import CarriedValue, LoopRegion
from ..shapes import expr, real
from ..shapes.expr import Dim
from ..shapes.graph import DType, Term
from ..shapes.real import Number
from .decomposition import NUMBER_TYPES, decompose, is_same, list_alternatives, make_union
from .packing import SequenceLayout, get_sequence_kind
from .runtime.scalars import get_number, get_predicate, make_scalar
from .values import (
    Contents,
    GuardedUnion,
    Opaque,
    Parts,
    Span,
    SymbolicBool,
    SymbolicScalar,
    Tags,
    Value,
    make_bool,
)

if TYPE_CHECKING:
    from .machine import Interpreter

type Cases = list[tuple[Predicate, Value]]

# A slot becomes opaque once it has taken on new forms in this many passes, or has this many.
_MAX_GROWTH_PASSES = 10
_MAX_FORMS = 128
_MAX_TEXT_FORMS = 16
_MAX_DEPTH = 24
_CHANGING = "a loop changes a value in a way that no loop-carried tensor can hold"


@dataclass
class Observation:
    """One walk over the state at the entry, or at the back edge of iteration ``iteration``."""

    vm: Interpreter
    clock: int
    order: int
    is_entry: bool
    iteration: Dim
    has_changed: bool = False
    # The path conditions under which each object of this iteration has been reached.
    reached: dict[int, Predicate] = field(default_factory=dict)

    def decompose(self, value: Value, condition: Predicate) -> Parts:
        self.vm.graph.set_condition(condition)
        return decompose(self.vm, value, self.clock)

    def has_new_symbol(self, key: Value) -> bool:
        """Whether a key of a table holds a scalar that only one iteration has."""
        if type(key) is tuple:
            return any(map(self.has_new_symbol, key))
        return type(key) is SymbolicScalar and not self.vm.graph.is_older(key.value, self.order)

    def is_invariant(self, value: Value, parts: Parts) -> bool:
        vm, cls = self.vm, type(value)
        if self.is_entry:
            return True
        if cls is Term or cls is SymbolicScalar:
            return vm.graph.is_older(value if cls is Term else value.value, self.order)
        if cls is SymbolicBool or vm.heap.is_born_since(value, self.clock):
            return False
        return vm.is_tensor(value) or parts.build is None


@dataclass
class Instantiation:
    """Parameters of the body, or with ``is_final`` the results of a loop with a trip count."""

    vm: Interpreter
    region: LoopRegion
    is_final: bool

    @property
    def iteration(self) -> Dim:
        return self.region.trip_count if self.is_final else self.region.iteration  # type: ignore[return-value]


class _Parameter:
    """One loop-carried value."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._initial: Term | None = None
        self._carried: CarriedValue | None = None

    def define(self, how: Instantiation, term: Term, is_partial: bool) -> Term:
        if how.is_final:
            assert self._carried is not None
            return how.region.add_final_value(self._carried, term)
        self._carried = how.region.add_parameter(term, is_partial)
        self._carried.initial = self._initial
        return term

    def bind(self, seen: Observation, cases: Cases) -> None:
        graph, (covered, term) = seen.vm.graph, cases[0]
        for condition, other in cases[1:]:
            graph.set_condition(merged := graph.conditions.disjoin([covered, condition]))
            term, covered = phis.select_term(graph, covered, term, condition, other), merged
        if seen.is_entry:
            self._initial = term
        elif self._carried is not None:
            self._carried.following = term


class _Progression:
    """An integer: ``start + step * iteration`` while that holds, and then only ``low`` or more."""

    def __init__(self) -> None:
        self.start: Dim | None = None
        self.step: Dim = 0
        self.low: float = 1
        self.is_free = self._has_entry = False

    def widen(self, seen: Observation, value: Dim) -> None:
        graph, before = seen.vm.graph, (self.start, self.step, self.is_free, self.low)
        value = graph.simplify(value)  # type: ignore[assignment]
        if seen.is_entry and not self._has_entry:  # it replaces a start from the back edge
            self.start, self.step, self.is_free, self._has_entry = None, 0, False, True
        if self.start is None and graph.is_older(value, seen.order):
            self.start = value
        iteration = 0 if seen.is_entry else seen.iteration + 1
        if self.start is None:
            self.is_free = True
        elif not self.is_free and not graph.facts.equal(value, self.start + self.step * iteration):
            step = value - self.start
            if isinstance(index := seen.iteration, expr.Expr):
                step = expr.substitute(step, index.atoms[0], 0)
            if self.step == 0 and step != 0 and self._has_entry and not seen.is_entry:
                self.step = step  # the next observation tests it
                self.is_free = not graph.is_older(step, seen.order)
            else:
                self.is_free = True
        low = graph.facts.bounds(value)[0]
        if low < self.low:
            self.low = 0 if low >= 0 else float("-inf")
        after = self.start, self.step, self.is_free, self.low if self.is_free else before[3]
        seen.has_changed |= before != after

    def express(self, how: Instantiation) -> Dim | None:
        return (
            None if self.is_free or self.start is None else self.start + self.step * how.iteration
        )

    def assume_bound(self, how: Instantiation, value: Dim) -> None:
        if self.low >= 0 and not how.vm.graph.facts.at_least(value, int(self.low)):
            how.vm.graph.assume(expr.ge(value, int(self.low)))


class _Form:
    """The alternatives of a slot that share one key. It starts as one loop-invariant value."""

    def __init__(self, seen: Observation, value: Value, parts: Parts, depth: int) -> None:
        self.sample, self.parts, self.depth = value, parts, depth
        self.is_fixed = seen.is_invariant(value, parts)
        self.parameter = _Parameter()
        self.children = [Template(depth + 1) for _ in parts.children]
        is_integer = parts.key in NUMBER_TYPES and not issubclass(parts.key, float)  # type: ignore[arg-type]
        self.progressions = [
            _Progression() for _ in range(value.rank if type(value) is Term else is_integer)
        ]

    def widen(self, seen: Observation, value: Value, parts: Parts, condition: Predicate) -> None:
        if self.is_fixed and is_same(self.sample, value):
            return
        if type(value) is Tags:
            seen.has_changed |= not value <= self.sample
            self.sample = Tags(self.sample | value)
            return
        if self.is_fixed:  # the next observation starts with the entry
            self.is_fixed, seen.has_changed = False, True
            return
        for child, item in zip(self.children, parts.children):
            child.widen(seen, item, condition)
        if self.progressions:
            dims = value.shape if type(value) is Term else [get_number(seen.vm, value)]
            for progression, dim in zip(self.progressions, dims):
                progression.widen(seen, dim)

    def instantiate(self, how: Instantiation, is_partial: bool) -> Value:
        graph, key = how.vm.graph, self.parts.key
        if self.is_fixed:
            return self.sample
        if self.parts.build is not None:
            return self.parts.build([child.instantiate(how, is_partial) for child in self.children])
        dims = [progression.express(how) for progression in self.progressions]
        if type(self.sample) is Term:
            term = graph.create_term(self.sample.dtype, dims, "carried")
            term = self.parameter.define(how, term, is_partial)
            for progression, dim in zip(self.progressions, () if is_partial else term.shape):
                progression.assume_bound(how, dim)
            return term
        if type(self.sample) is Opaque:
            return Opaque(self.sample.reason, self.sample.python_type)
        if key is not bool and key not in NUMBER_TYPES:
            return self.sample
        number: Number | None = dims[0] if dims else None
        if number is None:
            dtype = DType.BOOL if key is bool else DType.INT64 if dims else DType.DOUBLE
            number = graph.item(self.parameter.define(how, Term(dtype, ()), is_partial))
        if key is bool:
            return make_bool(graph.conditions.from_expression(number))  # type: ignore[arg-type]
        if dims and not is_partial:
            self.progressions[0].assume_bound(how, number)  # type: ignore[arg-type]
        return make_scalar(number, key)

    def bind(self, seen: Observation, cases: list[tuple[Predicate, Value, Parts]]) -> None:
        vm, key = seen.vm, self.parts.key
        if self.is_fixed:
            return
        for index, child in enumerate(self.children):
            child.bind(seen, [(condition, parts.children[index]) for condition, _, parts in cases])
        express: Callable[[Value], Term]
        if type(self.sample) is Term:
            express = lambda term: term  # noqa: E731
        elif key is bool:
            express = lambda flag: vm.graph.add_predicate(get_predicate(flag))  # noqa: E731
        elif key in NUMBER_TYPES:
            convert = real.to_real if issubclass(key, float) else lambda number: number  # type: ignore[arg-type]
            express = lambda value: vm.graph.add_number(convert(get_number(vm, value)))  # noqa: E731
        else:
            return
        terms = []
        for condition, value, _ in cases:
            vm.graph.set_condition(condition)
            terms.append((condition, express(value)))
        self.parameter.bind(seen, terms)


class Template:
    """With several forms, a loop-carried tag says which one an iteration starts with."""

    def __init__(self, depth: int = 0) -> None:
        self.depth, self.is_opaque = depth, depth > _MAX_DEPTH
        self.forms: dict[object, _Form] = {}
        self._tag = _Parameter()
        self._repeated_keys: set[object] = set()
        # For lists and tuples whose length changes.
        self._sequences: dict[object, Value] = {}
        self._layouts: dict[object, SequenceLayout] = {}
        self._growth_passes = self._form_count = 0
        self._has_entry = False
        # A guarded union that no iteration changes needs no tag.
        self._fixed_union: GuardedUnion | None = None

    def _list_children(self) -> list[Template]:
        return [child for form in self.forms.values() for child in form.children]

    def has_initial_form(self) -> bool:
        """Whether the entry has a type or a flag that peeling the first iteration removes."""
        if any(
            key not in self._repeated_keys and (form.sample is None or key != id(form.sample))
            for key, form in self.forms.items()
        ):
            return not any(isinstance(key, tuple) and key[1:2] == (set,) for key in self.forms)
        repeated = (form for key, form in self.forms.items() if key in self._repeated_keys)
        return any(child.has_initial_form() for form in repeated for child in form.children)

    def finish_pass(self) -> None:
        self._growth_passes += len(self.forms) > self._form_count
        self._form_count = len(self.forms)
        if self._growth_passes > _MAX_GROWTH_PASSES or self._form_count > _MAX_FORMS:
            self.is_opaque, self.forms = True, {}
        for child in self._list_children():
            child.finish_pass()

    def reset(self) -> None:
        for parameter in (self._tag, *(form.parameter for form in self.forms.values())):
            parameter.reset()
        for child in self._list_children():
            child.reset()

    def _normalize(self, seen: Observation, value: Value, condition: Predicate) -> Value:
        """Packs a sequence whose length has been seen to change."""
        kind, items = get_sequence_kind(value)
        if kind is None:
            return value
        earlier = self._sequences.setdefault(kind, items)
        if kind not in self._layouts:
            spans = [[type(item) is Span for item in side] for side in (earlier, items)]
            if spans[0] == spans[1] and not any(
                type(a) is Span and not is_same(a, b) for a, b in zip(earlier, items)
            ):
                return value
            self._layouts[kind] = SequenceLayout(earlier if self._has_entry else ())
            self._drop_forms(seen, kind)
        seen.vm.graph.set_condition(condition)
        layout = self._layouts[kind]
        if layout.widen(seen.vm, items, seen.clock, seen.order):
            self._drop_forms(seen, kind)
        return layout.pack(seen.vm, value, seen.clock)

    def _drop_forms(self, seen: Observation, kind: object) -> None:
        forms = self.forms.items()
        self.forms = {key: f for key, f in forms if get_sequence_kind(f.sample)[0] != kind}
        seen.has_changed = True

    def widen(self, seen: Observation, value: Value, condition: Predicate) -> None:
        conditions = seen.vm.conditions
        if seen.is_entry and not (self._has_entry or self.forms) and type(value) is GuardedUnion:
            self._fixed_union, self._has_entry = value, True
        if self._fixed_union is not None:
            if value is not self._fixed_union:
                self._fixed_union, seen.has_changed = None, True
            return
        for narrowed, alternative in list_alternatives(seen.vm, value, condition):
            if self.is_opaque:
                return
            self._has_entry |= seen.is_entry and not self.forms
            alternative = self._normalize(seen, alternative, narrowed)
            parts = seen.decompose(alternative, narrowed)
            if not seen.vm.is_tensor(alternative) and seen.vm.heap.is_born_since(
                alternative, seen.clock
            ):
                # Each iteration gets a new object for it, which must not have two names.
                earlier = seen.reached.get(id(alternative), 0)
                seen.reached[id(alternative)] = conditions.disjoin([earlier, narrowed])
                if parts.build is None or conditions.conjoin(earlier, narrowed):
                    self.is_opaque, self.forms, seen.has_changed = True, {}, True
                    return
            is_text = type(alternative) is str and len(self.forms) > _MAX_TEXT_FORMS
            if is_text or type(alternative) is Contents and seen.has_new_symbol(alternative.keys):
                self.is_opaque, self.forms, seen.has_changed = True, {}, True
                return
            if parts.key not in self.forms:
                self.forms[parts.key] = _Form(seen, alternative, parts, self.depth)
                seen.has_changed = True
            if not seen.is_entry:
                self._repeated_keys.add(parts.key)
            self.forms[parts.key].widen(seen, alternative, parts, narrowed)

    def instantiate(self, how: Instantiation, is_partial: bool) -> Value:
        if self._fixed_union is not None:
            return self._fixed_union
        if self.is_opaque or not self.forms:
            return Opaque(_CHANGING)
        graph, forms = how.vm.graph, list(self.forms.values())
        values = [form.instantiate(how, is_partial or len(forms) > 1) for form in forms]
        if len(forms) == 1:
            return values[0]
        tag: Value = graph.item(self._tag.define(how, Term(DType.INT64, ()), is_partial))
        remaining, alternatives = TRUE, []
        for index, value in enumerate(values[:-1]):
            test = graph.conditions.from_expression(expr.eq(tag, index))
            alternatives.append((graph.conditions.conjoin(remaining, test), value))
            remaining = graph.conditions.subtract(remaining, test)
        return make_union(how.vm, [*alternatives, (remaining, values[-1])])

    def bind(self, seen: Observation, cases: Cases) -> None:
        if self.is_opaque or self._fixed_union is not None:
            return
        vm = seen.vm
        groups: dict[object, list[tuple[Predicate, Value, Parts]]] = {}
        for condition, value in cases:
            for narrowed, alternative in list_alternatives(vm, value, condition):
                alternative = self._normalize(seen, alternative, narrowed)
                parts = seen.decompose(alternative, narrowed)
                groups.setdefault(parts.key, []).append((narrowed, alternative, parts))
        for key, group in groups.items():
            self.forms[key].bind(seen, group)
        if len(self.forms) > 1:
            index = list(self.forms).index
            tags = [(case[0], index(key)) for key, group in groups.items() for case in group]
            vm.graph.set_condition(covered := vm.conditions.disjoin(tag[0] for tag in tags))
            self._tag.bind(
                seen, [(covered, vm.graph.add_number(phis.select_number(vm.graph, tags)))]
            )
