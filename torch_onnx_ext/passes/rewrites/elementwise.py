"""Casts, neutral operands, and expansions that broadcasting makes needless."""

from typing import TYPE_CHECKING

from ...shapes.graph import DType, Term
from ...shapes.infer import Site
from ...shapes.rules.elementwise import BROADCASTING, UNARY
from .table import rewrite

if TYPE_CHECKING:
    from ..builder import Builder

_HOLDS_EVERY_VALUE_OF = {
    DType.INT32: (DType.BOOL, DType.UINT8, DType.INT8, DType.INT16),
    DType.INT64: (DType.BOOL, DType.UINT8, DType.INT8, DType.INT16, DType.INT32),
    DType.UINT8: (DType.BOOL,),
    DType.FLOAT16: (DType.BOOL,),
    DType.FLOAT: (DType.BOOL, DType.FLOAT16, DType.BFLOAT16),
    DType.DOUBLE: (DType.BOOL, DType.FLOAT16, DType.BFLOAT16, DType.FLOAT),
}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1, "Or": 0}
_COMMUTATIVE = ("Add", "Mul", "And", "Or")


def unexpanded(builder: Builder, term: Term) -> Term:
    """The smallest tensor that broadcasts to this one."""
    if node := term.made_by("Expand"):
        return node.inputs[0] if node.inputs[0].shape is not None else term
    if node := term.made_by("ConstantOfShape"):
        fill = node.attrs.get("value")
        return builder.constant(0 if fill is None else fill.numpy().reshape(()), term.dtype)
    return term


@rewrite("Identity")
def drop_identity(builder: Builder, site: Site, out: Term) -> Term | None:
    return site.inputs[0]


@rewrite("Dropout")
def drop_inactive_dropout(builder: Builder, site: Site, out: Term) -> Term | None:
    return site.inputs[0] if not site.given(2) or site.inputs[2].is_filled_with(0) else None


@rewrite("CastLike")
def name_the_target_type(builder: Builder, site: Site, out: Term) -> Term | None:
    if out.dtype is None:
        return None
    return builder.op("Cast", site.inputs[0], to=int(out.dtype), **site.node.attrs)


@rewrite("Cast")
def shorten_casts(builder: Builder, site: Site, out: Term) -> Term | None:
    (x,) = site.inputs
    if x.dtype == out.dtype:
        return x
    inner = x.made_by("Cast")
    if inner and inner.inputs[0].dtype in _HOLDS_EVERY_VALUE_OF.get(x.dtype, ()):
        if out.dtype != DType.STRING:
            return builder.op("Cast", inner.inputs[0], **site.node.attrs)
    return None


@rewrite(*_NEUTRAL)
def drop_neutral_operand(builder: Builder, site: Site, out: Term) -> Term | None:
    a, b = site.inputs
    for kept, other in ((a, b), (b, a))[: 1 + (site.op in _COMMUTATIVE)]:
        if site.op == "Mul" and other.name and kept.made_by("Div"):
            continue  # a norm's weight, without which runtimes do not fuse the norm
        if unexpanded(builder, other).is_filled_with(_NEUTRAL[site.op]):
            return builder.expand(kept, out.shape)
    return None


@rewrite("Mul")
def divide_by_the_root(builder: Builder, site: Site, out: Term) -> Term | None:
    """One node fewer, and the form in which runtimes know a norm. A root's inverse is finite."""
    for x, factor in (site.inputs, site.inputs[::-1]):
        if (inverse := factor.made_by("Reciprocal")) and inverse.inputs[0].made_by("Sqrt"):
            return builder.op("Div", x, inverse.inputs[0])
    return None


@rewrite("Not")
def drop_double_negation(builder: Builder, site: Site, out: Term) -> Term | None:
    inner = site.inputs[0].made_by("Not")
    return inner.inputs[0] if inner else None


@rewrite("Where")
def simplify_choice(builder: Builder, site: Site, out: Term) -> Term | None:
    condition, a, b = site.inputs
    if inner := condition.made_by("Not"):
        return builder.op("Where", inner.inputs[0], b, a)
    for outcome, taken in ((1, a), (0, b)):
        if unexpanded(builder, condition).is_filled_with(outcome):
            return builder.expand(taken, out.shape)
    return None


@rewrite(*BROADCASTING, *UNARY, "Cast")
def compute_before_expanding(builder: Builder, site: Site, out: Term) -> Term | None:
    """Each element is computed from the same operands either way."""
    small = [unexpanded(builder, term) for term in site.inputs]
    if all(a is b for a, b in zip(small, site.inputs)) or site.attr("broadcast"):
        return None
    if site.op in ("Div", "Mod") and not out.dtype.is_floating_point():
        return None  # an empty expansion may be all that keeps it from dividing by zero
    return builder.expand(builder.add(site.op, small, site.node.attrs)[0], out.shape)


@rewrite("Slice", "Gather", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Transpose", "Tile")
def rearrange_uniform_tensor(builder: Builder, site: Site, out: Term) -> Term | None:
    small = unexpanded(builder, site.inputs[0])
    if small is site.inputs[0] or small.tensor is None or small.numel != 1:
        return None
    return builder.expand(builder.reshape(small, ()), out.shape)
