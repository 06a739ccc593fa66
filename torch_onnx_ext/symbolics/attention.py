"""Scaled dot-product attention."""

import math
from typing import Any

import numpy as np

from ..passes.rewrites.attention import HEAD_ALIGNMENT, add_grouped_attention, is_fusable
from ..passes.rewrites.elementwise import unexpanded
from ..shapes.expr import Dim, eq
from ..shapes.graph import DType, Term
from ..shapes.real import apply
from .activations import dropout, softmax
from .context import Context
from .lookup import symbolic
from .reductions import quantifier
from .value_ranges import infer_range


def _before_repeat(g: Context, x: Term) -> Term:
    """The heads of a key or value, if the model repeated each to match the query's."""
    reshape = x.made_by("Reshape")
    expand = reshape and reshape.inputs[0].made_by("Expand")
    if expand is None or x.rank != 4 or expand.inputs[0].rank != 5:
        return x
    batch, heads, one, length, width = expand.inputs[0].shape
    copies = expand.outputs[0].shape[2]
    if one != 1 or not g.facts.same_shape(x.shape, (batch, heads * copies, length, width)):
        return x
    if not g.facts.same_shape(expand.outputs[0].shape, (batch, heads, copies, length, width)):
        return x
    return g.reshape(expand.inputs[0], (batch, heads, length, width))


def _bias(g: Context, mask: Term) -> tuple[Term, Term | None]:
    """What to add to the scores, and which rows attend to anything. The others give zeros."""
    if mask.dtype == DType.BOOL:
        alive = quantifier(True, g, mask, -1, keepdim=True)
        return g.op("Where", mask, 0, g.op("Where", alive, -math.inf, 0)), g.cast(alive)
    mask = g.cast(mask)
    if infer_range(g, mask).low > -math.inf:
        return mask, None
    alive = g.op("Not", g.op("Equal", g.reduce("ReduceMax", mask, [-1], keep=True), -math.inf))
    return g.op("Where", alive, mask, 0), g.cast(alive)


def _raise_lowest(g: Context, bias: Term) -> Term:
    """Attention reads the lowest finite value as -inf, and zeroes a row that PyTorch averages."""
    lowest = np.finfo(bias.dtype.numpy()).min
    above = float(np.nextafter(lowest, lowest.dtype.type(0)))
    return g.op("Where", g.op("Equal", bias, float(lowest)), above, bias)


def _fold_groups(g: Context, x: Term, heads: Dim, groups: Dim, rows: Dim) -> Term:
    """From one row block for each query head to one for each key head."""
    x = g.unsqueeze(x, *range(3 - x.rank))
    if x.shape[-3] == 1:
        if x.shape[-2] == 1:
            return x
        x = g.expand(x, (rows, 1))
        return g.op("Tile", x, [*[1] * (x.rank - 2), groups, 1])
    x = g.expand(x, (rows, 1))
    return g.reshape(x, (*x.shape[:-3], heads, groups * rows, x.shape[-1]))


def _is_groupable(g: Context, query: Term, key: Term, value: Term, scale: Any) -> bool:
    return (
        is_fusable(g.builder, query, key, value)
        and isinstance(scale, float)
        and scale > 0
        and query.shape[3] % HEAD_ALIGNMENT == 0
        and g.facts.same_shape(key.shape, value.shape)
        and g.facts.same_shape(query.shape[2:], key.shape[2:])
    )


@symbolic("scaled_dot_product_attention")
def attention(
    g: Context,
    query: Term,
    key: Term,
    value: Term,
    attn_mask: Any,
    dropout_p: float,
    is_causal: Any,
    scale: Any,
    enable_gqa: bool,
) -> Term:
    query, key, value = map(g.cast, (query, key, value))
    rows, columns = query.shape[-2], key.shape[-2]
    scale = apply("div", 1, apply("sqrt", query.shape[-1])) if scale is None else scale
    few_keys, few_values = _before_repeat(g, key), _before_repeat(g, value)
    if (
        few_keys is not key
        and few_keys.shape[:2] == few_values.shape[:2]
        and query.shape[-3:-2] == key.shape[-3:-2]
    ):
        key, value, enable_gqa = few_keys, few_values, True
    bias = alive = None
    if attn_mask is not None:
        mask = unexpanded(g.builder, attn_mask)
        if not (mask.is_filled_with(1) if mask.dtype == DType.BOOL else mask.is_filled_with(0)):
            bias, alive = _bias(g, g.unsqueeze(mask, *range(2 - mask.rank)))
    if enable_gqa and dropout_p == 0 and _is_groupable(g, query, key, value, scale):
        # With one row, both values of the flag give the same result.
        if is_causal == 0 or g.facts.assuming(eq(is_causal, 0)).equal(rows, 1) or is_causal == 1:
            options = {"scale": scale, "causal": int(is_causal != 0)}
            result = add_grouped_attention(g.builder, query, key, value, bias, **options)
            return result if alive is None else g.op("Mul", result, alive)
    fused = (
        not g.builder.has_contrib_operators
        and g.opset >= 23
        and query.rank == key.rank == value.rank == 4
        and isinstance(scale, float)
    )
    fused = fused and dropout_p == 0 and g.dtype in (DType.FLOAT, DType.FLOAT16) and scale > 0
    fused = (
        fused
        and all(g.builder.decide(eq(query.shape[0], x.shape[0])) for x in (key, value))
        and (enable_gqa or query.shape[1] == key.shape[1])
    )
    if fused and bias is not None and attn_mask.dtype != DType.BOOL:
        bias = _raise_lowest(g, bias)
    if is_causal != 0 and not (fused and is_causal == 1 and bias is None):
        # A flag that follows a size moves the diagonal out of the way when it is off.
        offset = (1 - is_causal) * columns
        ahead = g.op("Less", g.unsqueeze(g.arange(rows + offset, offset), 1), g.arange(columns))
        bias, is_causal = g.op("Where", ahead, -math.inf, bias or g.cast(0)), False
    if fused:
        bias = bias and g.expand(bias, (rows, columns))
        result = g.op("Attention", query, key, value, bias, scale=scale, is_causal=int(is_causal))
        return result if alive is None else g.op("Mul", result, alive)
    shape = (*query.shape[:-1], value.shape[-1])
    grouped = enable_gqa and not g.facts.equal(query.shape[-3], key.shape[-3])
    if grouped:  # the queries of one group share a product, so keys are never copied
        heads, groups = key.shape[-3], query.shape[-3] // key.shape[-3]
        query = g.reshape(query, (*query.shape[:-3], heads, groups * rows, query.shape[-1]))
        bias = bias and _fold_groups(g, bias, heads, groups, rows)
    if g.dtype == DType.FLOAT16:  # the unscaled product may overflow
        query, scale = g.op("Mul", query, scale), 1
    scores = g.op("Mul", g.op("MatMul", query, g.swap(key, -2, -1)), scale)
    weights = dropout(
        g, softmax(g, scores if bias is None else g.op("Add", scores, bias), -1), dropout_p
    )
    result = g.op("MatMul", weights, value)
    result = g.reshape(result, (*result.shape[:-3], *shape[-3:])) if grouped else result
    return result if alive is None else g.op("Mul", result, alive)
