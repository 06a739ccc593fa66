"""Singular vectors and eigenvectors, whose signs no graph can reproduce.

A value that depends on those signs is a placeholder, which is an error if an output needs it. This
module keeps the value behind each placeholder, and releases a result in which the signs cancel.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import torch

from ..shapes import expr
from ..shapes.graph import Term
from .schemas import Operator
from .tensors import TensorValue, iterate_leaves, map_leaves

if TYPE_CHECKING:
    from .translation import Translator

aten = torch.ops.aten
_REASON = (
    "the result may depend on the signs of singular vectors or eigenvectors, which are not unique; "
    "use them in products in which the signs cancel, such as U @ Vh"
)
# For each result with signs, the axis that numbers its vectors.
VECTOR_AXES = {"linalg_svd": {0: -1, 2: -2}, "svd": {0: -1, 2: -1}, "linalg_eigh": {1: -1}}
_EVEN = frozenset("abs square linalg_vector_norm norm".split())
_ODD = frozenset("neg sign to clone alias detach contiguous expand expand_as conj".split())
_SWAPS = frozenset("t mT mH adjoint numpy_T matrix_H transpose swapaxes".split())
_VECTORS = "vectors"


@dataclass(frozen=True)
class Signs:
    """A tensor's factor of 1 or -1. It varies only along the axes that have a label."""

    source: tuple[object, ...]
    labels: tuple[object, ...]

    def pad(self, rank: int) -> Signs:
        return replace(self, labels=(None,) * (rank - len(self.labels)) + self.labels)

    def insert_axis(self, axis: int) -> Signs:
        axis %= len(self.labels) + 1
        return replace(self, labels=(*self.labels[:axis], None, *self.labels[axis:]))

    def remove_axis(self, axis: int) -> Signs:
        axis %= len(self.labels)
        if self.labels[axis] is not None:
            raise _SignsRemain
        return replace(self, labels=self.labels[:axis] + self.labels[axis + 1 :])

    def take_part(self, axis: int, bounds: Sequence[object], is_index: bool) -> Signs:
        labels, source = list(self.labels), self.source
        if labels[axis] is not None:
            source, labels[axis] = (
                (*source, labels[axis], *bounds),
                None if is_index else labels[axis],
            )
        part = Signs(source, tuple(labels))
        return part.remove_axis(axis) if is_index else part


class _SignsRemain(Exception):
    """The result is not the product of one value and a known factor."""


def _multiply(a: Signs | None, b: Signs | None, rank: int) -> Signs | None:
    if a and b and a.pad(rank) != b.pad(rank):
        raise _SignsRemain
    return None if a and b else (a or b).pad(rank)  # type: ignore[union-attr]


class SignTracker:
    def __init__(self, translator: Translator) -> None:
        self.translator = translator
        self.hidden: dict[Term, tuple[TensorValue, Signs]] = {}
        self._diagonals: set[Term] = set()

    def _hide(self, name: str, value: TensorValue, signs: Signs) -> TensorValue:
        term = Term(value.term.dtype, value.term.shape)
        self.translator.add_untranslated(name, _REASON, [], [term])
        self.hidden[term] = value, signs
        return replace(value, term=term)

    def compute(
        self, operator: Operator, arguments: dict[str, Any], run: Callable[..., list[TensorValue]]
    ) -> list[TensorValue]:
        def reveal(leaf: Any) -> Any:
            return self.hidden.get(leaf.term, (leaf,))[0] if type(leaf) is TensorValue else leaf

        name = operator.short_name
        tensors = [x for x in iterate_leaves(arguments.values()) if type(x) is TensorValue]
        if any(x.term in self.hidden for x in tensors):
            (result, *others) = run(
                operator, {n: map_leaves(reveal, v) for n, v in arguments.items()}
            )
            try:
                if others or result.dtype.is_complex or not result.dtype.is_floating_point:
                    raise _SignsRemain
                signs = self._find_signs(name, list(arguments.values()), len(result.shape))
            except _SignsRemain:
                return run(operator, arguments)
            return [self._hide(operator.name, result, signs) if signs else result]
        results = run(operator, arguments)
        if (
            name == "diag_embed"
            and [*arguments.values()][1:] == [0, -2, -1]
            or (name == "diag" and len(tensors[0].shape) == 1 and arguments["diagonal"] == 0)
        ):
            self._diagonals.add(self.translator.get_term(results[0]))
        source = (object(),)
        for index, axis in VECTOR_AXES.get(name, {}).items() if results[0].constant is None else ():
            labels: list[object] = [*range(len(results[index].shape) - 2), None, None]
            labels[axis] = _VECTORS
            results[index] = self._hide(operator.name, results[index], Signs(source, tuple(labels)))
        return results

    def _get_signs(self, value: Any) -> Signs | None:
        return self.hidden.get(value.term, (None, None))[1] if type(value) is TensorValue else None

    def _find_signs(self, name: str, args: list[Any], rank: int) -> Signs | None:
        first, second = (self._get_signs(value) for value in [*args, None][:2])
        if name in ("mul", "div") and args[2:] in ([], [None]):
            return _multiply(first, second, rank)
        if name in ("matmul", "mm", "bmm", "mv", "dot"):
            return self._multiply_matrices(args[0], args[1], rank)
        if name == "copy" and second:
            return second.pad(rank)
        if name in ("select_scatter", "slice_scatter") and first:
            if first.take_part(args[2], args[3:], name == "select_scatter") == second:
                return first
        if first is None or second is not None:
            raise _SignsRemain
        if name in _EVEN or (name == "pow" and type(args[1]) in (int, float) and args[1] == 2):
            return None
        return self._rearrange(name, first, args[1:], rank)

    def _rearrange(self, name: str, signs: Signs, args: list[Any], rank: int) -> Signs:
        labels = list(signs.labels)
        if name in _ODD:
            return signs.pad(rank)
        if name in ("select", "slice"):
            return signs.take_part(args[0], args[1:], name == "select")
        if name == "unsqueeze":
            return signs.insert_axis(args[0])
        if name in ("det", "linalg_det") and set(labels[-2:]) == {None, _VECTORS}:
            return Signs((*signs.source, "det"), tuple(labels[:-2]))
        if name == "permute":
            return replace(signs, labels=tuple(labels[axis] for axis in args[0]))
        if name not in _SWAPS or rank < 2 or (name == "numpy_T" and rank > 2):
            raise _SignsRemain
        a, b = args or (-2, -1)
        labels[a], labels[b] = labels[b], labels[a]
        return replace(signs, labels=tuple(labels))

    def _multiply_matrices(self, a: TensorValue, b: TensorValue, rank: int) -> Signs | None:
        left, right = map(self._get_signs, (a, b))
        for signs, axis, other in ((left, -1, b), (right, -2, a)):
            is_square = len(other.shape) > 1 and other.shape[-1] == other.shape[-2]
            if not (left and right) and signs and is_square and len(signs.labels) > 1:
                if signs.labels[axis] == _VECTORS:
                    self._require_diagonal(other)
                    return signs.pad(rank)
        # As an elementwise product with the axes (rows, inner, columns).
        left = left and left.pad(2).insert_axis(-1)
        right = right and (right if len(b.shape) > 1 else right.insert_axis(-1)).insert_axis(-3)
        product = _multiply(left, right, max(len(a.shape), len(b.shape), 2) + 1)
        product = product and product.remove_axis(-2)
        product = product.remove_axis(-2) if product and len(a.shape) == 1 else product
        return product.remove_axis(-1) if product and len(b.shape) == 1 else product

    def _require_diagonal(self, matrix: TensorValue) -> None:
        """Only a diagonal matrix leaves each vector with its own sign."""
        translator, apply = self.translator, self.translator.apply
        if translator.get_term(matrix) not in self._diagonals:
            outside = (apply(op.default, matrix, k) for op, k in ((aten.triu, 1), (aten.tril, -1)))
            flags = [translator.get_term(apply(aten.any.default, part)) for part in outside]
            mixes = expr.either(*map(translator.graph.item, flags))  # type: ignore[arg-type]
            reason = "singular vectors or eigenvectors are mixed, and their signs are not unique"
            translator.vm.end_path(reason, translator.vm.conditions.from_expression(mixes))
