"""A call's inputs, from specifications such as ``x:float32[batch,3]`` and from files."""

import re
import zipfile
from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import numpy as np
import onnx_ir as ir
import safetensors.torch
import torch

from ..errors import ArgumentError
from ..report import Tensor
from ..shapes import real
from ..shapes.expr import symbol
from ..signature.example import parameters_of
from ..signature.labels import is_expression, parse_dimension

_INPUT = re.compile(r"(?P<name>[^:]+):(?P<dtype>\w+)\[(?P<dims>[^\[\]]*)\]")
_EXAMPLE_SIZES = (2, 32, 48, 24, 40, 16)


def load_tensors(path: str) -> dict[str, torch.Tensor]:
    """Neither format can hold code."""
    try:
        if path.lower().endswith(".safetensors"):
            return safetensors.torch.load_file(path)
        with np.load(path) as arrays:
            return {name: torch.from_numpy(array) for name, array in arrays.items()}
    except (
        safetensors.SafetensorError,
        zipfile.BadZipFile,
        ValueError,
        TypeError,
        EOFError,
    ) as error:
        raise ArgumentError(
            f"cannot read {path} as .npz or .safetensors tensors: {error}"
        ) from None


def describe_inputs(graph: ir.Graph) -> list[str]:
    """A specification for each input of a file."""
    tensors = [Tensor.of(value) for value in graph.inputs if value.const_value is None]
    return [f"{x.name}:{x.type().replace('?', 'size')}" for x in tensors]


def _evaluate_dimension(text: str, sizes: dict[str, int]) -> int:
    if text.isdecimal() or text in sizes:
        return int(sizes.get(text, text))
    known: dict[Any, int] = {symbol(name).atom: size for name, size in sizes.items()}
    dim = parse_dimension(text, known)
    return _EXAMPLE_SIZES[1] if dim is None else int(real.evaluate(dim, known))


def parse_specs(specs: Sequence[str]) -> tuple[dict[str, Any], dict[str, dict[int, str]]]:
    parsed = []
    sizes: dict[str, int] = {}
    for spec in specs:
        if not (match := _INPUT.fullmatch(spec.strip())):
            raise ArgumentError(
                f"cannot read the input {spec!r}; write it like x:float32[batch,3,height,width]"
            )
        dtype = getattr(torch, match["dtype"], None)
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(
                f"{match['dtype']!r} in {spec!r} is no dtype; try float32, int64 or bool"
            )
        dims = [
            [part.strip() for part in dim.split("=", 1)]
            for dim in match["dims"].split(",")
            if match["dims"].strip()
        ]
        for name, *size in dims:
            if not re.fullmatch(r"\d+|[^\W\d].*", name) or not all(n.isdecimal() for n in size):
                raise ArgumentError(
                    f"cannot read the dimension {'='.join([name, *size])!r} in {spec!r}"
                )
            if size and sizes.setdefault(name, int(size[0])) != int(size[0]):
                raise ArgumentError(f"the axis {name!r} is given two sizes")
        parsed.append((match["name"], dtype, [dim[0] for dim in dims]))
    tensors: dict[str, Any] = {}
    axes = {
        name: {i: d for i, d in enumerate(dims) if not d.isdecimal()} for name, _, dims in parsed
    }
    for index, dim in (item for dims in axes.values() for item in dims.items()):
        if not is_expression(dim):  # a leading axis is usually a batch, and stays small
            position = 1 + len(sizes) % (len(_EXAMPLE_SIZES) - 1) if index else 0
            sizes.setdefault(dim, _EXAMPLE_SIZES[position])
    for name, dtype, names in parsed:
        if name in tensors:
            raise ArgumentError(f"the input {name!r} is given twice")
        shape = [_evaluate_dimension(dim, sizes) for dim in names]
        fractional = dtype.is_floating_point or dtype.is_complex
        # 0 and 1 are valid as ids, as a mask and as indices.
        tensors[name] = (
            torch.randn(shape, dtype=dtype) if fractional else (torch.rand(shape) < 0.8).to(dtype)
        )
    return tensors, axes


def arrange_call(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """The inputs go by keyword as far as the model has such keywords, and otherwise in order."""
    kinds, names = {p.name: p.kind for p in parameters_of(model)}, list(tensors)
    keywords = {
        n
        for n in names
        if kinds.get(n) in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
    }
    is_optional = all(p.default is not p.empty for p in parameters_of(model)[:1])
    if Parameter.VAR_KEYWORD in kinds.values() and names and (names[0] in keywords or is_optional):
        keywords = set(names)
    start = max((i + 1 for i, name in enumerate(names) if name not in keywords), default=0)
    return {
        "args": tuple(tensors[name] for name in names[:start]),
        "kwargs": {name: tensors[name] for name in names[start:]},
    }
