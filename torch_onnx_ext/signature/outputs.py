"""Flattens what the model returns on each path, and selects the outputs of the graph."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..control_flow import phis
from ..control_flow.bdd import Predicate
from ..control_flow.graph import Failure, PredicatedGraph
from ..control_flow.result import SourceLocation
from ..interpreter.decomposition import list_alternatives
from ..interpreter.machine import Interpreter
from ..interpreter.paths import BranchRecord
from ..interpreter.polyfills.sequences import fix_length
from ..interpreter.registry import primitive
from ..interpreter.runtime.natives import Inspector, expand_spans
from ..interpreter.runtime.scalars import is_symbolic_scalar
from ..interpreter.values import Opaque, Span, Uncapturable, Value
from ..proxy.kinds.arrays import TensorArray
from ..shapes.graph import Term
from . import changing, nested
from .example import Example
from .state_io import call_with_state


@dataclass(frozen=True, eq=False)
class _Label:
    """Paths merge their outputs if they return one such object, and ranks that agree."""

    paths: tuple[nested.Path, ...]
    dtypes: tuple[torch.dtype, ...] = ()


def call_model(example: Example, args: Any, kwargs: Any, values: Sequence[Value]) -> Value:
    """Interpreted."""
    result, state = call_with_state(example, args, kwargs, values)
    label, leaves = _flatten_outputs(result, example)
    leaves += state
    return _read_outputs(label, fix_length([torch.as_tensor(leaf) for leaf in leaves]))


@primitive
def _flatten_outputs(vm: Interpreter, result: Value, example: Example) -> Value:
    def prepare_value(value: Value) -> Value:
        if type(value) is Opaque and value.python_type is not str:
            raise Uncapturable(value.reason)
        if type(value) is TensorArray:
            raise Uncapturable("the model returns a numpy array, and only tensors are outputs")
        if issubclass(type(value), list | tuple) and Span in map(type, value):
            return Inspector(vm, enters_all=True).visit(tuple(expand_spans(vm, list(value))))
        return None if type(value) is Opaque else value

    def is_output(value: Value) -> bool:
        return vm.is_tensor(value) or is_symbolic_scalar(value) or isinstance(value, int | float)

    is_changing = functools.partial(changing.is_returned_at, example)
    result = Inspector(vm, enters_all=True).visit(result)
    found = nested.flatten(result, is_output, is_changing, prepare_value)[0]
    paths = tuple(path for path, _ in found)
    return vm.shadows.setdefault(paths, _Label(paths)), tuple(leaf for _, leaf in found)


@primitive
def _read_outputs(vm: Any, label: Value, tensors: Value) -> Value:
    values = [vm.domain.memory.read(tensor) for tensor in vm.resolve(tensors)]
    paths, dtypes = vm.resolve(label).paths, tuple(value.dtype for value in values)
    key = paths, dtypes, tuple(len(value.shape) for value in values)
    label = vm.shadows.setdefault(key, _Label(paths, dtypes))
    return label, tuple(map(vm.domain.translator.get_term, values))


def group_outputs(
    vm: Interpreter, outputs: Value
) -> dict[Any, list[tuple[Predicate, Sequence[Term]]]]:
    """The terms that each path returns, by their paths and dtypes."""
    groups: dict[Any, list[tuple[Predicate, Sequence[Term]]]] = {}
    label_union, terms_union = outputs
    for outer, label in list_alternatives(vm, label_union, vm.graph.condition):
        for inner, terms in list_alternatives(vm, terms_union, outer):
            # A term's own union tells ranks apart, which the label has done.
            narrowed = [next(list_alternatives(vm, term, inner))[1] for term in terms]
            groups.setdefault((label.paths, label.dtypes), []).append((inner, narrowed))
    return groups


def select_outputs(
    graph: PredicatedGraph,
    groups: dict[Any, Any],
    describe_example: Callable[[], Any],
    entry: SourceLocation,
) -> tuple[Sequence[nested.Path], list[Term]]:
    """A path whose outputs differ from the example's in more than rank ends in a runtime check."""
    conditions = graph.conditions
    covers = {key: conditions.disjoin(c for c, _ in group) for key, group in groups.items()}
    possible = [
        k for k, c in covers.items() if conditions.evaluate(c, graph.example_sizes) is not False
    ]
    if len(possible) > 1:
        expected = describe_example()
        possible = [key for key in possible if key[1] == expected] or possible
    chosen = (possible or list(groups))[0]
    for key, condition in covers.items():
        if key != chosen:
            tested = conditions.get_support(conditions.restrict(condition, graph.condition))
            branches = (r for r in graph.records if type(r) is BranchRecord)
            locations = [
                r.location for r in branches if conditions.get_support(r.predicate) & tested
            ]
            reason = "the model returns other outputs, or other dtypes, than for the example"
            graph.end_path(condition, Failure(reason, [entry, *locations][-1]))
    (covered, terms), *others = groups[chosen]
    for condition, alternative in others:
        graph.set_condition(merged := conditions.disjoin([covered, condition]))
        terms = [
            _select_output(graph, covered, a, condition, b) for a, b in zip(terms, alternative)
        ]
        covered = merged
    graph.set_condition(covered)
    return chosen[0], list(terms)


def _select_output(
    graph: PredicatedGraph, first: Predicate, a: Term, second: Predicate, b: Term
) -> Term:
    """An output whose rank depends on the path has no shape. ``element`` is that of the highest."""
    if a.shape is not None and a.rank == b.rank:
        return phis.select_term(graph, first, a, second, b)
    term = phis.add_phi(graph, first, a, b, None)
    term.element = max(a.element or a.shape, b.shape, key=len)
    return term
