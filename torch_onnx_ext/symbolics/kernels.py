"""Which element types onnxruntime's CPU provider can really run an operator in."""

import functools
from typing import Any

from ..errors import Unsupported
from ..passes.kernels import list_kernel_constraints
from ..shapes.graph import DType
from ..shapes.schemas import schema_of

_SMALL = (DType.INT32, DType.INT64, DType.FLOAT)
_STAND_INS = {
    **dict.fromkeys((DType.BOOL, DType.INT8, DType.UINT8, DType.INT16, DType.UINT16), _SMALL),
    **dict.fromkeys((DType.FLOAT16, DType.BFLOAT16, DType.DOUBLE), (DType.FLOAT,)),
    DType.INT32: (DType.INT64, DType.DOUBLE, DType.FLOAT),
    DType.INT64: (DType.DOUBLE, DType.FLOAT),
}
# Listed for doubles, but the kernel only says that it is not implemented.
_FLOAT_ONLY = ("LSTM", "GRU", "RNN")
# The aten operators behind these have composites, which are better than a cast that loses bits.
_HAS_COMPOSITE = frozenset(
    """Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Erf Softplus Elu Selu LeakyRelu PRelu
    HardSigmoid HardSwish MaxPool AveragePool GlobalAveragePool Conv ConvTranspose Col2Im
    InstanceNormalization Resize Det""".split()
)


def _runs(op: str, opset: int, variable: str, dtype: DType) -> bool:
    schema: Any = schema_of(op, opset)
    name = f"tensor({dtype.name.lower()})"
    allowed = next((c for c in schema.type_constraints if c.type_param_str == variable), None)
    if allowed is not None and name not in allowed.allowed_type_strs:
        return False
    if dtype == DType.FLOAT16:  # onnxruntime goes through float32 by itself
        return True
    kernels = list_kernel_constraints(op, schema.since_version)
    listed = [constraints.get(variable, [name]) for constraints in kernels]
    if dtype == DType.DOUBLE and (op in _FLOAT_ONLY or not listed):
        return False
    return not listed or any(name in types for types in listed)


@functools.cache
def runnable_types(
    op: str, opset: int, dtypes: tuple[Any, ...]
) -> tuple[list[Any], list[Any]] | None:
    """If some inputs must be cast: the type for each input, and for each output to go back to."""
    schema: Any = schema_of(op, opset)
    variables = [formal.type_str for formal in schema.inputs]
    # Further inputs repeat a variadic one, or are attributes at this opset.
    variadic = schema.max_input > len(variables)
    variables += [variables[-1] if variadic else None] * len(dtypes)
    changed: dict[str, tuple[DType, DType]] = {}
    for variable, dtype in zip(variables, dtypes):
        if (
            variable
            and dtype in _STAND_INS
            and op != "Cast"
            and not _runs(op, opset, variable, dtype)
        ):
            usable = [other for other in _STAND_INS[dtype] if _runs(op, opset, variable, other)]
            is_lossy = dtype.bitwidth == 64 or (dtype == DType.INT32 and usable == [DType.FLOAT])
            if is_lossy and op in _HAS_COMPOSITE:
                raise Unsupported(f"onnxruntime has no {dtype.name.lower()} kernel for {op}")
            if usable:
                changed[variable] = dtype, usable[0]
    if not changed:
        return None
    inputs = [changed[v][1] if v in changed else dtype for v, dtype in zip(variables, dtypes)]
    return inputs, [
        changed[o.type_str][0] if o.type_str in changed else None for o in schema.outputs
    ]
