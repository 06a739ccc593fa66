"""The dtypes and ranks of an operator's results, from running its kernel on sample arguments.

Neither depends on sizes or values, so any arguments that the kernel accepts will do. Dimensions
come from the translation, and never from here.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from ..control_flow.graph import PredicatedGraph
from ..interpreter.values import Raised, Uncapturable
from ..shapes import expr, real
from ..support import torch_adapter
from .schemas import Operator
from .tensors import TensorValue, iterate_leaves, map_leaves

type Sizes = Callable[[Any], Any]

_MAX_ELEMENTS = 1 << 27
_CANDIDATE_COUNT = 4000
_WITNESS_COUNT = 4
# Later candidates may be larger.
_SIZE_BITS = np.linspace(6, 18, _CANDIDATE_COUNT).astype(int)
# Operators whose sizes must agree exactly, with the rank and the number of their results.
_VIEW_RULES: dict[str, Callable[[int, list[Any]], tuple[int, int]]] = {
    **dict.fromkeys(
        ("view", "reshape", "_unsafe_view", "expand", "broadcast_to"),
        lambda _, rest: (len(rest[0]), 1),
    ),
    **dict.fromkeys(
        ("slice_scatter", "select_scatter", "diagonal_scatter"), lambda rank, _: (rank, 1)
    ),
    "unflatten": lambda rank, rest: (rank + len(rest[1]) - 1, 1),
    "split_with_sizes": lambda rank, rest: (rank, len(rest[0])),
}


class ResultType(NamedTuple):
    dtype: torch.dtype
    rank: int
    kind: str = "tensor"


def _outline(value: Any) -> Any:
    if type(value) is TensorValue:
        return value.dtype, *(d if type(d) is int else None for d in value.shape)
    if type(value) is list:
        return list, *map(_outline, value)
    if expr.is_symbolic(value):
        return real.is_real(value)
    return type(value), value if isinstance(value, int | str | torch.dtype) else repr(value)


def list_expressions(arguments: dict[str, Any]) -> list[Any]:
    leaves = iterate_leaves(arguments.values())
    numbers = (n for x in leaves for n in (x.shape if type(x) is TensorValue else (x,)))
    return [number for number in numbers if expr.is_symbolic(number)]


def run_kernel(operator: Operator, arguments: dict[str, Any]) -> Any:
    """The casts of autocast are already among the arguments."""
    with torch_adapter.disable_autocast(), torch.no_grad():
        return operator.run(arguments)


class Kernels:
    def __init__(self, graph: PredicatedGraph) -> None:
        self.graph = graph
        self._types: dict[Any, list[ResultType]] = {}

    def infer_types(self, operator: Operator, arguments: dict[str, Any]) -> list[ResultType]:
        key = operator, torch.get_default_dtype(), *map(_outline, arguments.values())
        if key not in self._types:
            self._types[key] = self._find_types(operator, arguments)
        return self._types[key]

    def _find_types(self, operator: Operator, arguments: dict[str, Any]) -> list[ResultType]:
        expressions, (x, *rest) = list_expressions(arguments), [*arguments.values(), None]
        if expressions and operator.short_name in _VIEW_RULES and "dtype" not in arguments:
            rank, count = _VIEW_RULES[operator.short_name](len(x.shape), rest)
            return [ResultType(x.dtype, rank)] * count
        error = None
        for sizes in self._list_sizes(expressions, arguments):
            results, error = self._try_sizes(operator, arguments, sizes, error)
            if results is not None:
                return results
        if not expressions and error is not None and not isinstance(error, NotImplementedError):
            raise Raised(error)
        reason = str(error).strip().partition("\n")[0]
        raise Uncapturable(f"{operator.name} raised at each size that was tried: {reason}")

    def find_error(self, operator: Operator, arguments: dict[str, Any]) -> Exception | None:
        """What the kernel raises at sizes that the current path allows."""
        sizes = next(self._search_sizes(list_expressions(arguments)), None)
        return sizes and self._try_sizes(operator, arguments, sizes, None)[1]

    def _try_sizes(
        self, operator: Operator, arguments: dict[str, Any], sizes: Sizes, error: Exception | None
    ) -> tuple[list[ResultType] | None, Exception | None]:
        """The meta kernel comes last. It reads no values, so it shows if those were at fault."""
        # A backward kernel trusts its arguments, and may crash on samples.
        fills = ("meta",) if "_backward" in operator.name else ("zeros", "identity", "meta")
        for fill in fills:
            try:
                samples = _create_samples(operator, arguments, sizes, fill)
                with torch.random.fork_rng([], operator.is_random):
                    result = run_kernel(operator, samples)
            except Exception as failure:  # the kernel may be the user's
                if fill == fills[0]:
                    error = failure.with_traceback(None)
                if fill == "meta" and isinstance(failure, NotImplementedError):
                    error = NotImplementedError(str(error))
                if (
                    fill == "identity"
                    and list_expressions(arguments)
                    and str(failure) == str(error)
                ):
                    if not isinstance(failure, torch.linalg.LinAlgError):
                        break
                continue
            written = [samples[name] for name in operator.written]
            tensors = torch_adapter.tensors_in(written if result is None else result)
            if not tensors and result is not None and not operator.returns_list:
                raise Uncapturable(f"{operator.name} returns no tensor")
            return [ResultType(tensor.dtype, tensor.dim()) for tensor in tensors], None
        return None, error

    def _list_sizes(self, expressions: list[Any], arguments: dict[str, Any]) -> Iterator[Sizes]:
        """The cheapest first. The first two need not agree with the path condition."""
        yield lambda number: 1
        if expressions:
            yield lambda number: 8
            yield from self._search_sizes(expressions)
            # The operator may need a symbolic dimension to equal a static one.
            tensors = (x for x in iterate_leaves(arguments.values()) if type(x) is TensorValue)
            sizes = sorted({dim for x in tensors for dim in x.shape if type(dim) is int})
            for size, group in itertools.product(sizes, [*zip(expressions), expressions]):
                yield lambda number, n=size, group=group: n if number in group else 1  # type: ignore[misc]

    def _search_sizes(self, expressions: list[Any]) -> Iterator[Sizes]:
        graph, conditions = self.graph, self.graph.conditions
        tests = [conditions.express_literal(x) for x in conditions.get_literals(graph.condition)]
        tests += [
            fact for when, fact in conditions.log if conditions.implies(graph.condition, when)
        ]
        symbols = expr.symbols_of(expressions)
        tests = [test for test in tests if expr.symbols_of([test]) <= symbols]
        generator, values = np.random.default_rng(0), {}
        for symbol in sorted(symbols, key=repr):
            example = graph.example_sizes.get(symbol, 4)
            limits = 2 ** generator.integers(1, _SIZE_BITS)
            drawn = generator.integers(0, limits + 1) + example * generator.integers(
                0, 2, limits.shape
            )
            values[symbol] = np.where(np.arange(len(drawn)) < 1, example, drawn)
        is_valid = np.ones(_CANDIDATE_COUNT, bool)
        for test in tests:
            is_valid &= np.asarray(real.evaluate(test, values)) != 0
        rows, costs = np.flatnonzero(is_valid), sum(values.values(), np.zeros(_CANDIDATE_COUNT))
        # The smallest are cheap, but they may break a precondition that is not known yet.
        for row in [*rows[np.argsort(costs[rows], stable=True)[:2]], *rows[:_WITNESS_COUNT]]:
            point = {symbol: column[row] for symbol, column in values.items()}
            yield lambda number, point=point: real.evaluate(number, point)  # type: ignore[misc]


def _create_samples(operator: Operator, arguments: dict[str, Any], sizes: Sizes, fill: str) -> Any:
    device = "meta" if fill == "meta" else "cpu"

    def evaluate(number: Any) -> Any:
        if not expr.is_symbolic(number):
            return number
        return float(sizes(number)) if real.is_real(number) else int(sizes(number))

    def create_sample(name: str, leaf: Any) -> Any:
        if type(leaf) is not TensorValue:
            is_flag = operator.parameters[name][0] == "bool" and expr.is_symbolic(leaf)
            return (
                False if is_flag else torch.device(device) if name == "device" else evaluate(leaf)
            )
        if leaf.constant is not None and name not in operator.written and "running" not in name:
            return leaf.constant.to(device)
        is_output = (
            name in list(arguments)[operator.positional_count :] and name in operator.written
        )
        shape = [0] if is_output else list(map(evaluate, leaf.shape))
        if math.prod(shape) > _MAX_ELEMENTS and fill != "meta":
            raise NotImplementedError("the sample is too large")
        sample = torch.full(shape, int(fill == "identity"), dtype=leaf.dtype, device=device)
        with contextlib.suppress(RuntimeError, IndexError):  # a matrix that can be inverted
            if fill == "identity" and leaf.dtype.is_floating_point:
                sample.diagonal(0, -2, -1).add_(1)
        return sample

    return {n: map_leaves(functools.partial(create_sample, n), v) for n, v in arguments.items()}  # type: ignore[misc]
