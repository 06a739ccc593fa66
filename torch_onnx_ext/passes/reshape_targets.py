"""The cheapest Reshape target that gives one shape from another at every size."""

from collections.abc import Sequence

from ..shapes.expr import Dim, eq
from ..shapes.facts import Facts
from ..shapes.graph import is_static


def spell_out_empty_axes(facts: Facts, source: Sequence[Dim], target: Sequence[Dim]) -> list[Dim]:
    """onnxruntime turns a lone computed entry into -1, which fails beside a 0 that copies a 0."""
    spelled = list(target)
    for axis, size in enumerate(() if is_static(target) else source[: len(target)]):
        if target[axis] == 0 and not facts.at_least(size, 1):
            spelled[axis] = size
    return spelled


def best_target(
    facts: Facts, source: Sequence[Dim], shape: Sequence[Dim], opset: int
) -> tuple[list[Dim], bool] | None:
    """The target and whether it needs ``allowzero``; None if this opset has no such target."""
    positive = [facts.at_least(dim, 1) for dim in shape]
    copied = [
        axis < len(source) and (dim == 0 or not is_static([dim])) and facts.equal(dim, source[axis])
        for axis, dim in enumerate(shape)
    ]

    def with_inferred(target: list[Dim]) -> list[Dim]:
        # -1 is defined only if nothing beside it is 0.
        for axis in sorted(range(len(shape)), key=lambda axis: -len(repr(target[axis]))):
            others = positive[:axis] + positive[axis + 1 :]
            unwritable = not is_static([target[axis]]) or (target[axis] == 0 and not copied[axis])
            if all(others) and unwritable:
                return [*target[:axis], -1, *target[axis + 1 :]]
        return target

    def survives_zero(axis: int, dim: Dim) -> bool:
        if dim == -1 or positive[axis] or copied[axis]:
            return True
        # A 0 copies the source's dimension, which is harmless if that is 0 as well.
        return axis < len(source) and dim != 0 and facts.assuming(eq(dim, 0)).equal(source[axis], 0)

    short = with_inferred([0 if same else dim for same, dim in zip(copied, shape)])
    if (is_static(short) or opset < 14) and all(
        map(survives_zero, range(len(short)), short, strict=False)
    ):
        return spell_out_empty_axes(facts, source, short), False
    if all(positive):
        return short, False
    return (list(shape), True) if opset >= 14 else None
