"""The graph's inputs, their proxies, and the check that axes of one name are equal."""

import collections
import functools
from typing import Any

import numpy as np
import torch

from ..control_flow.graph import Failure, PredicatedGraph
from ..control_flow.result import SourceLocation
from ..interpreter.runtime.scalars import make_scalar
from ..interpreter.values import Value, make_bool
from ..proxy.domain import TorchDomain
from ..proxy.tensors import UNKNOWN_LAYOUT, TensorValue
from ..shapes import expr
from ..shapes.expr import Atom, Dim, Expr
from ..shapes.graph import DType, Term, objects
from ..symbolics.context import Settings
from .example import Example

# The index of an input, and one of its axes.
type Location = tuple[int, int]
# Axes of a name with this many uses, as in a cache, share a symbol, so that layers share sizes.
_MIN_SHARED_USES = 4


class GraphInputs:
    def __init__(self, graph: PredicatedGraph, example: Example, settings: Settings) -> None:
        self.graph, self.example = graph, example
        graph.symbols.taken.update(axis.name for axis in example.axes.values())
        declared = [
            [*item.dims] if item.count is None else [expr.lift(item.count)]
            for item in example.inputs
        ]
        self._use_counts = collections.Counter(dim for dims in declared for dim in dims)
        # Each use of a declared dimension, as (input, axis, the dimension that the graph has).
        self._uses: dict[Dim, list[tuple[int, int, Dim]]] = {}
        self.terms: list[Term] = []
        for atom in example.axes:
            self._declare_range(atom, atom)
        for index, (item, dims) in enumerate(zip(example.inputs, declared)):
            own = [self._declare_use(dim, index, axis) for axis, dim in enumerate(dims)]
            shape = [*own, *[2] * item.value.is_complex()] if item.count is None else []
            term = graph.param(settings.get_type(item.value.dtype), shape, item.name)
            self.terms.append(term)
            if item.count is not None:
                term.data = objects(own, ())
                graph.symbols.value_of.setdefault(own[0].atom, term)  # type: ignore[union-attr,arg-type]
        for atom in example.axes:  # one that appears only in a dimension such as 2*n
            if atom not in graph.symbols.axis_of and atom not in graph.symbols.value_of:
                dim = next(dim for dim in self._uses if atom in expr.symbols_of([dim]))
                index, axis, _ = self._uses[dim][0]
                graph.symbols.axis_of[atom] = self.terms[index], axis
                graph.symbols.derived[atom] = dim  # type: ignore[assignment]

    def _declare_range(self, atom: Atom, declared: Atom) -> None:
        graph, axis = self.graph, self.example.axes[declared]
        graph.example_sizes[atom] = axis.size
        graph.assume(expr.ge(expr.lift(atom), axis.low))
        if isinstance(axis.high, int):
            graph.assume(expr.ge(axis.high, expr.lift(atom)))

    def _declare_use(self, dim: Dim, index: int, axis: int) -> Dim:
        if not isinstance(dim, Expr):
            return dim
        own = dim
        if dim in self._uses and dim.atom is not None and self._use_counts[dim] < _MIN_SHARED_USES:
            own = expr.lift(atom := self.graph.equal_axes.create_symbol(dim.atom))
            self._declare_range(atom, dim.atom)
        self._uses.setdefault(dim, []).append((index, axis, own))
        return own

    def create_proxies(self, domain: TorchDomain) -> list[Value]:
        graph, proxies = self.graph, list[Value]()
        for index, (item, term) in enumerate(zip(self.example.inputs, self.terms)):
            value = item.value
            number: Any = graph.item(term) if item.is_number else None
            if number is None:
                tags = () if value.is_contiguous() else (UNKNOWN_LAYOUT,)
                tensor = TensorValue(term, value.dtype, value.device)
                tensor.history = domain.tape and domain.tape.adopt_tensor(
                    value.detach().requires_grad_(item.requires_grad)
                )
                proxies.append(domain.memory.allocate(tensor, tags, site=index + 1))
            elif value.dtype == torch.bool:
                proxies.append(make_bool(graph.conditions.from_expression(number)))
            else:
                graph.example_sizes.setdefault(getattr(number, "atom", number), value.item())  # type: ignore[arg-type]
                proxies.append(make_scalar(number, float if value.is_floating_point() else int))
        return proxies

    def _list_equations(self) -> list[tuple[list[tuple[Location, int]], int]]:
        """In each, the first axis is the sum of the others, with factors, and a constant."""
        relied, equations = set(map(expr.lift, self.graph.equal_axes.relied)), []
        for dim, (first, *others) in self._uses.items():
            equations += [
                ([(first[:2], 1), (other[:2], 1)], 0)
                for other in others
                if other[2] is dim or other[2] in relied
            ]
            roots = {expr.lift(m[0]): factor for m, factor in expr.terms_of(dim).items() if m}
            if dim not in roots and roots.keys() <= self._uses.keys():
                parts = [(self._uses[root][0][:2], factor) for root, factor in roots.items()]
                equations.append(([(first[:2], 1), *parts], dim.const))  # type: ignore[union-attr]
        return equations

    def check_equal_axes(self, location: SourceLocation) -> None:
        """One runtime check for all the equalities that the graph relies on."""
        graph = self.graph
        if not (equations := self._list_equations()):
            return

        def add_node(op: str, inputs: Any, dtype: DType, *shape: int, **attributes: Any) -> Term:
            return graph.add_node(op, inputs, Term(dtype, shape), **attributes)

        offsets, vectors, total = {}, [], 0
        for index in dict.fromkeys(index for parts, _ in equations for (index, _), _ in parts):
            term = self.terms[index]
            inputs = [term] if term.rank else [term, graph.sizes([1])]
            vectors.append(
                add_node("Shape" if term.rank else "Reshape", inputs, DType.INT64, term.rank or 1)
            )
            offsets[index], total = total, total + (term.rank or 1)
        joined = (
            vectors[0]
            if len(vectors) == 1
            else add_node("Concat", vectors, DType.INT64, total, axis=0)
        )
        count, width = len(equations), max(len(parts) for parts, _ in equations)
        table = np.zeros((2, count, width), np.int64)
        for row, (parts, _) in enumerate(equations):
            table[:, row, : len(parts)] = np.transpose([(offsets[i] + a, k) for (i, a), k in parts])

        def apply(op: str, x: Term, vector: np.ndarray) -> Term:
            return add_node(op, [x, graph.constant(vector)], DType.INT64, count)

        # The first column of the table must equal the sum of the others.
        actual, *addends = (apply("Gather", joined, column) for column in table[0].T)
        for index, factors in enumerate(table[1].T[1:]):
            addends[index] = (
                addends[index] if (factors == 1).all() else apply("Mul", addends[index], factors)
            )
        expected = functools.reduce(
            lambda *pair: add_node("Add", pair, DType.INT64, count), addends
        )
        if (constants := np.array([constant for _, constant in equations])).any():
            expected = apply("Add", expected, constants)
        equal = add_node("Equal", [actual, expected], DType.BOOL, count)
        if count > 1:
            equal = add_node("Cast", [equal], DType.INT32, count, to=int(DType.INT32))
            equal = add_node("ReduceMin", [equal], DType.INT32, 1)
            equal = add_node("Cast", [equal], DType.BOOL, 1, to=int(DType.BOOL))
        holds = graph.conditions.from_expression(graph.item(equal))  # type: ignore[arg-type]
        reason = "the axes have the sizes that their names declare"
        failure = Failure(reason, location, is_announced=False, is_declared=True)
        graph.end_path(graph.conditions.subtract(graph.condition, holds), failure)
        graph.set_condition(graph.conditions.conjoin(graph.condition, holds))
