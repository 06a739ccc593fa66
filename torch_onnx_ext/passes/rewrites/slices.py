"""Slices with constant bounds where they can be, merged, or gone."""

from typing import TYPE_CHECKING, Any

from ...shapes.expr import Dim, NeedsConstant
from ...shapes.facts import Facts
from ...shapes.graph import Node, Term, objects
from ...shapes.infer import Site, Unknown
from ...shapes.rules.indexing import slice_arguments
from ..folding import RESHAPES
from .table import rewrite

if TYPE_CHECKING:
    from ..builder import Builder

END = (1 << 63) - 1


def _known_arguments(site: Site) -> list[tuple[Any, ...]] | None:
    try:
        cuts = slice_arguments(site)
    except Unknown, NeedsConstant:
        return None
    return None if any(None in cut for cut in cuts) else cuts


def cuts_of(builder: Builder, node: Node) -> list[tuple[Any, ...]] | None:
    """``(axis, start, end, step)`` for each axis of a Slice that is already built."""
    return _known_arguments(Site(node, 1, builder.facts, builder.symbols, builder.opset))


def _constant_bounds(facts: Facts, size: Dim, start: Dim, end: Dim) -> tuple[Dim, Dim]:
    if not isinstance(end, int) and facts.at_least(end, size):
        end = END
    # Below zero a bound counts from the end, so only one that stays positive can be restated.
    start, end = (
        (
            b - size if isinstance(b - size, int) and b - size < 0 and facts.at_least(b, 0) else b
            for b in (start, end)
        )
        if not isinstance(size, int)
        else (start, end)
    )
    return start, end


@rewrite("Slice")
def tidy_slice(builder: Builder, site: Site, out: Term) -> Term | None:
    x, facts = site.inputs[0], builder.facts
    if (given := _known_arguments(site)) is None:
        return None
    cuts = [
        (axis, *(_constant_bounds(facts, x.shape[axis], *ends) if step == 1 else ends), step)
        for axis, *ends, step in given
        if step != 1 or not facts.equal(out.shape[axis], x.shape[axis])
    ]
    if not cuts:
        return x
    if (inner := x.made_by("Slice")) and inner.inputs[0].shape is not None:
        earlier = cuts_of(builder, inner)
        if earlier and {cut[0] for cut in earlier}.isdisjoint(cut[0] for cut in cuts):
            x, cuts = inner.inputs[0], earlier + cuts
    if x is site.inputs[0] and cuts == given:
        return None
    axes, starts, ends, steps = map(builder.sizes, zip(*cuts))
    return builder.op("Slice", x, starts, ends, axes, None if steps.is_filled_with(1) else steps)


def counts_up(term: Term) -> tuple[Dim, Dim] | None:
    """``(start, stop)`` if the elements, read in order, are consecutive integers."""
    while node := term.made_by(*RESHAPES):
        term = node.inputs[0]
    if (node := term.made_by("Range")) and node.inputs[2].is_filled_with(1):
        if term.dtype.is_integer() and all(t.data is not None for t in node.inputs):
            return node.inputs[0].data.item(), node.inputs[1].data.item()
    return None


@rewrite("Gather")
def drop_gather_of_everything(builder: Builder, site: Site, out: Term) -> Term | None:
    x, indices = site.inputs
    span = counts_up(indices)
    if span and span[0] == 0 and builder.facts.equal(span[1], x.shape[site.axis()]):
        return builder.reshape(x, out.shape) if builder.opset >= 14 or indices.rank == 1 else None
    return None


@rewrite("ReduceMax", "ReduceMin")
def read_the_end_of_a_range(builder: Builder, site: Site, out: Term) -> Term | None:
    """Repeating the elements changes neither extreme, so long as some are left."""
    x = site.inputs[0]
    if out.numel != 1 or not all(builder.facts.at_least(dim, 1) for dim in x.shape):
        return None
    while node := x.made_by(*RESHAPES, "Expand"):
        x = node.inputs[0]
    if (span := counts_up(x)) is None:
        return None
    end = span[1] - 1 if site.op == "ReduceMax" else span[0]
    return builder.sizes(objects([end], out.shape), out.dtype)


@rewrite("Add")
def shift_range(builder: Builder, site: Site, out: Term) -> Term | None:
    x, offset = site.inputs
    if x.made_by("Range") and offset.shape == () and offset.data is not None:
        if span := counts_up(x):
            bounds = (*(bound + offset.data.item() for bound in span), 1)
            return builder.op("Range", *(builder.sizes(bound, x.dtype) for bound in bounds))
    return None
