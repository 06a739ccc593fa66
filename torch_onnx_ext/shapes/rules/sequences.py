"""Sequences of tensors. Only what all their items share is tracked."""

from typing import Any

import onnx_ir as ir

from ..graph import DType, Term
from ..infer import Site, Unknown, rule

# The `element` of a sequence that has no items yet.
EMPTY = "empty"


def sequence(dtype: Any, element: Any) -> Term:
    container = None if dtype is None else ir.SequenceType(ir.TensorType(dtype))
    return Term(dtype, container=container, element=element)


def common_element(a: Any, b: Any) -> Any:
    if EMPTY in (a, b):
        return b if a == EMPTY else a
    if a is None or b is None or len(a) != len(b):
        return None
    return tuple(x if x == y else None for x, y in zip(a, b))


def _item_shape(site: Site) -> list[Any]:
    element = site.inputs[0].element
    if element in (None, EMPTY):
        raise Unknown
    return [site.fresh() if dim is None else dim for dim in element]


@rule("SequenceEmpty")
def empty(site: Site) -> Term:
    return sequence(DType(site.attr("dtype", DType.FLOAT)), EMPTY)


@rule("SequenceConstruct")
def construct(site: Site) -> Term:
    element = EMPTY
    for term in site.inputs:
        element = common_element(element, term.shape)
    return sequence(site.dtype, element)


@rule("SequenceInsert")
def insert(site: Site) -> Term:
    return sequence(site.dtype, common_element(site.inputs[0].element, site.inputs[1].shape))


@rule("SequenceErase")
def erase(site: Site) -> Term:
    return sequence(site.dtype, site.inputs[0].element)


@rule("SplitToSequence")
def split(site: Site) -> Term:
    dims: list[Any] = list(site.shape())
    axis = site.axis()
    dims[axis : axis + 1] = [None] if site.given(1) else [1] * site.attr("keepdims", 1)
    return sequence(site.dtype, tuple(dims))


@rule("SequenceAt")
def at(site: Site) -> Term:
    return site.like(_item_shape(site))


@rule("ConcatFromSequence")
def concat(site: Site) -> Term:
    dims, added = _item_shape(site), site.attr("new_axis", 0)
    axis = site.axis(rank=len(dims) + added)
    dims[axis : axis + 1 - added] = [site.fresh()]
    return site.like(dims)
