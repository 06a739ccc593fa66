"""``softmax(q @ k.mT * scale + bias) @ v`` as one of onnxruntime's own operators."""

from itertools import permutations
from typing import TYPE_CHECKING, Any

import numpy as np

from ...shapes.graph import DType, Term
from ...shapes.infer import Site
from .table import rewrite

if TYPE_CHECKING:
    from ..builder import Builder

_SWAP_HEADS = (0, 2, 1, 3)
# GroupQueryAttention takes only heads whose size is a multiple of this.
HEAD_ALIGNMENT = 8


def _split_scale(term: Term) -> tuple[Term, float]:
    node = term.made_by("Mul", "Div")
    pairs = (
        permutations(node.inputs) if node and node.op == "Mul" else [node.inputs] if node else []
    )
    for operand, factor in pairs:
        array = factor.small_array(1)
        if array is not None and array.size and operand.shape == term.shape and array.item() > 0:
            return operand, float(array.item()) ** (1 if node.op == "Mul" else -1)  # type: ignore[union-attr]
    return term, 1.0


def _merge_heads(builder: Builder, x: Term) -> Term:
    batch, heads, length, width = x.shape
    moved = builder.op("Transpose", x, perm=_SWAP_HEADS)
    return builder.reshape(moved, (batch, length, heads * width))


def _split_heads(builder: Builder, x: Term, heads: Any, width: Any) -> Term:
    return builder.op(
        "Transpose", builder.reshape(x, (*x.shape[:2], heads, width)), perm=_SWAP_HEADS
    )


def _expand_bias(builder: Builder, bias: Term | None, query: Term, key: Term) -> Term | None:
    return bias and builder.expand(bias, (1, 1, query.shape[2], key.shape[2]))


def is_fusable(builder: Builder, *tensors: Term) -> bool:
    """For a query, a key and a value, each as [batch, heads, length, width]."""
    return builder.has_contrib_operators and all(
        x.dtype == DType.FLOAT
        and x.rank == 4
        and all(type(x.shape[axis]) is int and x.shape[axis] for axis in (1, 3))
        and builder.facts.equal(x.shape[0], tensors[0].shape[0])
        for x in tensors
    )


def add_grouped_attention(
    builder: Builder, query: Term, key: Term, value: Term, bias: Term | None, **attributes: Any
) -> Term:
    """For keys and values of the query's length and width."""
    batch, heads, length, width = query.shape
    last = builder.expand(builder.sizes(length - 1, DType.INT32), [batch])
    inputs = [*(_merge_heads(builder, x) for x in (query, key, value)), None, None, last]
    inputs += [builder.sizes([length], DType.INT32), None, None, None]
    attributes |= {"num_heads": heads, "kv_num_heads": key.shape[1]}
    inputs.append(_expand_bias(builder, bias, query, key))
    result = builder.add("com.microsoft::GroupQueryAttention", inputs, attributes, 3)[0]
    return _split_heads(builder, result, heads, width)


@rewrite("MatMul")
def fuse_attention(builder: Builder, site: Site, out: Term) -> Term | None:
    weights, value = site.inputs
    softmax = weights.made_by("Softmax") if builder.has_contrib_operators else None
    if softmax is None or builder.opset < 13 or softmax.attrs.get("axis", -1) not in (-1, 3):
        return None
    total = softmax.inputs[0].made_by("Add")
    for scores, bias in permutations(total.inputs) if total else [(softmax.inputs[0], None)]:
        scores, scale = _split_scale(scores)
        if (product := scores.made_by("MatMul")) is None or scores.shape != weights.shape:
            continue
        (query, query_scale), (key, key_scale) = map(_split_scale, product.inputs)
        if not is_fusable(builder, query, value) or key.rank != 4:
            continue
        key, heads = builder.op("Transpose", key, perm=(0, 1, 3, 2)), query.shape[1]
        if is_fusable(builder, query, key) and heads == key.shape[1] == value.shape[1]:
            merged = [_merge_heads(builder, x) for x in (query, key, value)]
            result = builder.op(
                "com.microsoft::MultiHeadAttention",
                *(*merged, None, None, _expand_bias(builder, bias, query, key)),
                num_heads=heads,
                scale=float(np.float32(scale * query_scale * key_scale)),
            )
            return _split_heads(builder, result, heads, value.shape[3])
    return None
