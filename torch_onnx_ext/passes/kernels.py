"""Whether a node that a rewrite would create is valid, and runs on onnxruntime's CPU provider."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..shapes.graph import DType
from ..shapes.schemas import schema_of

type DTypes = tuple[DType | None, ...]


@functools.cache
def has_kernel(op: str, opset: int, input_dtypes: DTypes, output_dtypes: DTypes) -> bool:
    """A dtype is None where it is unknown or the operand is omitted."""
    if (schema := schema_of(op, opset)) is None:
        return False
    bindings = [*_bind(schema.inputs, input_dtypes), *_bind(schema.outputs, output_dtypes)]
    allowed = {c.type_param_str: c.allowed_type_strs for c in schema.type_constraints}
    if not _satisfies(bindings, allowed):
        return False
    kernels = list_kernel_constraints(op, schema.since_version)
    # onnxruntime inserts casts to run float16 in a float32 kernel.
    widened = [(variable, name.replace("(float16)", "(float)")) for variable, name in bindings]
    if not kernels:  # it is expanded into its definition, or needs a newer onnxruntime
        return True
    return any(_satisfies(bindings, kernel) or _satisfies(widened, kernel) for kernel in kernels)


def list_kernel_constraints(op: str, version: int) -> list[Mapping[str, Sequence[str]]]:
    """The type constraints of each CPU kernel for that ``version`` of the operator's schema."""
    return [
        kernel.type_constraints
        for kernel in _load_kernels().get(op, ())
        if kernel.version_range[0] <= version <= kernel.version_range[1]
    ]


def _bind(formals: Sequence[Any], dtypes: DTypes) -> Iterator[tuple[str, str]]:
    """Pairs of a type variable and a type name."""
    is_variadic = bool(formals) and formals[-1].option.name == "Variadic"
    padded = [*formals, *[formals[-1]] * len(dtypes)] if is_variadic else formals
    for formal, dtype in zip(padded, dtypes):
        if dtype is not None:
            yield formal.type_str, f"tensor({dtype.name.lower()})"


def _satisfies(
    bindings: Sequence[tuple[str, str]], constraints: Mapping[str, Sequence[str]]
) -> bool:
    return all(name in constraints.get(variable, [name]) for variable, name in bindings)


@functools.cache
def _load_kernels() -> dict[str, list[Any]]:
    from onnxruntime.capi import _pybind_state  # late, so that the interpreter runs without it

    kernels: dict[str, list[Any]] = {}
    for kernel in _pybind_state.get_all_opkernel_def():
        if not kernel.domain and kernel.provider == "CPUExecutionProvider":
            kernels.setdefault(kernel.op_name, []).append(kernel)
    return kernels
