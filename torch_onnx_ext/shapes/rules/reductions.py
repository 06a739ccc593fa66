"""Reductions and matrix products."""

from collections.abc import Collection
from typing import Any

from ..expr import Dim, product, total
from ..graph import DType, Shape, Term, objects
from ..infer import Site, rule
from ..schemas import REDUCTIONS
from .elementwise import INTEGERS


def _reduced(site: Site, axes: Collection[int]) -> Shape:
    keep = site.attr("keepdims", 1)
    return tuple(1 if i in axes else d for i, d in enumerate(site.shape()) if keep or i not in axes)


@rule(*REDUCTIONS)
def reduce(site: Site) -> Term:
    rank, data = len(site.shape()), site.inputs[0].data
    axes = site.axes(1, max(rank, 1)) or ([] if site.attr("noop_with_empty_axes") else range(rank))
    shape = _reduced(site, axes)
    combine: Any = {
        "ReduceProd": product,
        "ReduceSum": total,
        "ReduceMax": lambda items: site.facts.maximum(*items),
        "ReduceMin": lambda items: site.facts.minimum(*items),
    }.get(site.op)
    if combine and data is not None and data.size and site.dtype in INTEGERS and len(axes) == rank:
        return site.like(shape, objects([combine(list(data.flat))], shape))
    return site.like(shape)


@rule("ArgMax", "ArgMin")
def arg_extreme(site: Site) -> Term:
    return Term(DType.INT64, _reduced(site, [site.axis()]))


@rule("MatMul")
def matmul(site: Site) -> Term:
    a, b = site.shape(0), site.shape(1)
    site.unify(a[-1], b[-2] if len(b) > 1 else b[0])
    return site.like((*site.broadcast(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ())))


@rule("Gemm")
def gemm(site: Site) -> Term:
    rows, inner = site.shape(0)[:: -1 if site.attr("transA") else 1]
    other, columns = site.shape(1)[:: -1 if site.attr("transB") else 1]
    site.unify(inner, other)
    return site.like((rows, columns))


@rule("Einsum")
def einsum(site: Site) -> Term:
    left, arrow, right = site.attr("equation").replace(" ", "").replace("...", ".").partition("->")
    if not arrow:
        right = "." + "".join(sorted(c for c in set(left) if c.isalpha() and left.count(c) == 1))
    sizes: dict[str, Shape] = {".": ()}
    for index, labels in enumerate(left.split(",")):
        dims = list(site.shape(index))
        for position, label in enumerate(labels):
            width = len(dims) - (len(labels) - position - 1) if label == "." else 1
            taken: list[Dim] = dims[:width]
            del dims[:width]
            sizes[label] = site.broadcast(sizes.get(label, ()), tuple(taken))
    return site.like(dim for label in right for dim in sizes[label])
