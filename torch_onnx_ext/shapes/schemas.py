"""What the ONNX standard says about an operator at an opset."""

import functools
from collections.abc import Mapping
from typing import Any

import onnx
import onnx_ir as ir

NEWEST_OPSET = onnx.defs.onnx_opset_version()
RANDOM = frozenset(
    "RandomNormal RandomNormalLike RandomUniform RandomUniformLike Bernoulli Multinomial Dropout"
    .split()
)  # fmt: skip
REDUCTIONS = [
    f"Reduce{name}" for name in "L1 L2 LogSum LogSumExp Max Mean Min Prod Sum SumSquare".split()
]
# Attributes that became inputs, and the opset that moved them. Nodes always hold the inputs.
MOVED_ATTRIBUTES: dict[str, tuple[int, tuple[str, ...]]] = {
    **dict.fromkeys(REDUCTIONS, (18, ("axes",))),
    "ReduceSum": (13, ("axes",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    "Split": (13, ("split",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
}


@functools.cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    domain, _, name = op.rpartition("::")
    try:
        return onnx.defs.get_schema(name, NEWEST_OPSET if domain else opset, domain)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def first_opset(op: str, attribute: str | None = None) -> int | None:
    for opset in range(1, NEWEST_OPSET + 1):
        schema = schema_of(op, opset)
        if schema is not None and (attribute is None or attribute in schema.attributes):
            return opset
    return None


@functools.cache
def _attribute_types(op: str, opset: int) -> dict[str, ir.AttributeType]:
    schema = schema_of(op, opset)
    declared: Mapping[str, Any] = schema.attributes if schema else {}
    return {name: ir.AttributeType(int(a.type)) for name, a in declared.items()}


def make_attributes(op: str, attrs: Mapping[str, Any], opset: int) -> list[ir.Attr]:
    types = _attribute_types(op, opset)
    return [
        ir.Attr(name, types[name], value)
        if name in types and not isinstance(value, ir.Attr)
        else ir.convenience.convert_attribute(name, value)
        for name, value in attrs.items()
    ]
