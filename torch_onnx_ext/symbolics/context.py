"""What a symbolic builds with. Its values know their dtype and their exact symbolic shape."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
import onnx_ir.tensor_adapters as adapters
import torch

from ..errors import Unsupported
from ..passes.builder import Builder
from ..passes.opsets import standard_form
from ..shapes import real
from ..shapes.expr import Dim, Expr, NeedsConstant, is_symbolic
from ..shapes.graph import DType, Node, Term
from ..shapes.infer import Site
from ..shapes.real import Number
from ..shapes.schemas import first_opset, schema_of
from .kernels import runnable_types

type Operand = Term | Number
END = (1 << 63) - 1


@dataclass
class Settings:
    opset: int
    fold_weights: bool = True
    custom_opsets: Mapping[str, int] = field(default_factory=dict)
    # With this, weights are graph inputs, and are collected here.
    weight_inputs: dict[str, tuple[Term, Any]] | None = None
    domains: dict[str, int] = field(default_factory=dict)
    # The model runs PyTorch's integer kernels, and so has the ranges that those need.
    has_integer_kernels: bool = False
    has_contrib_operators: bool = False
    has_double_dft: bool = True
    in_single_precision: set[str] = field(default_factory=set)
    looped_operators: set[str] = field(default_factory=set)
    # float16 and bfloat16 tensors are computed as float32.
    widens_half: bool = False

    def get_type(self, dtype: torch.dtype) -> DType:
        if dtype in (torch.quint8, torch.qint8, torch.qint32, torch.quint4x2):  # a placeholder
            return DType.UINT8
        is_widened = self.widens_half and dtype in (torch.float16, torch.bfloat16)
        return DType.FLOAT if is_widened else onnx_type(dtype)


def onnx_type(dtype: torch.dtype) -> DType:
    """A complex tensor is a real one with a last axis of two."""
    return adapters.from_torch_dtype(dtype.to_real() if dtype.is_complex else dtype)


def translate_constant(
    builder: Builder, settings: Settings, tensor: torch.Tensor, name: str | None
) -> Term:
    tensor = tensor.detach()
    tensor = torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor
    stored: Any = adapters.TorchTensor(tensor)
    if settings.get_type(tensor.dtype) != stored.dtype:
        stored = ir.LazyTensor(
            lambda: adapters.TorchTensor(tensor.float()), DType.FLOAT, stored.shape
        )
    if name is None or settings.weight_inputs is None:
        return builder.initializer(stored, name)
    term = builder.param(stored.dtype, tuple(stored.shape), name)
    settings.weight_inputs[name] = term, stored
    return term


def translate(
    builder: Builder,
    settings: Settings,
    symbolic: Any,
    args: Mapping[str, Any],
    types: Sequence[Any],
) -> list[Any]:
    try:
        result = symbolic(Context(builder, settings, types), args)
    except Unsupported, NeedsConstant:
        raise
    except Exception as error:
        raise Unsupported(f"its translation failed with {type(error).__name__}: {error}") from error
    values = result if type(result) is list else [result]
    if len(values) < len(types):
        raise Unsupported("it has more results than its translation")
    for index, (value, type_) in enumerate(zip(values, types)):
        if type_.kind == "tensor":
            values[index] = _conformed(builder, value, settings.get_type(type_.dtype), type_)
    return values


def _conformed(builder: Builder, term: Term, dtype: DType, type_: Any) -> Term:
    """PyTorch has the last word on dtype and rank."""
    rank = type_.rank + type_.dtype.is_complex
    if term.dtype is None:
        term.dtype = dtype
    if term.shape is None:
        term.shape = tuple(builder.symbols.fresh("size") for _ in range(rank))
        builder.symbols.locate(term)
    if term.rank != rank:
        raise Unsupported(f"its translation has rank {term.rank}, not {rank}")
    return term if term.dtype == dtype else builder.op("Cast", term, to=int(dtype))


class Context:
    """``dtype``, ``rank`` and ``count`` describe the results that PyTorch gave."""

    def __init__(self, builder: Builder, settings: Settings, types: Sequence[Any]) -> None:
        self.builder, self.settings, self.types = builder, settings, types
        self.facts, self.opset, self.count = builder.facts, builder.opset, len(types)

    @property
    def dtype(self) -> DType:
        return self.settings.get_type(self.types[0].dtype)

    @property
    def rank(self) -> int:
        return self.types[0].rank

    def op(self, op: str, *inputs: Any, **attrs: Any) -> Term:
        return self.ops(1, op, *inputs, **attrs)[0]

    def ops(self, count: int, op: str, *inputs: Any, **attrs: Any) -> list[Term]:
        """A number takes the dtype of the tensors beside it; a list of numbers is int64."""
        schema = schema_of(op, self.opset)
        if schema is None:
            raise Unsupported(f"it needs opset {first_opset(op)}, for {op}")
        for name, value in attrs.items():
            if value is not None and name not in schema.attributes:
                raise Unsupported(f"it needs opset {first_opset(op, name)}, for {op} with {name}")
            if isinstance(value, list | tuple):
                attrs[name] = [int(v) if isinstance(v, Expr) else v for v in value]
            elif is_symbolic(value):
                raise NeedsConstant(value)
        peers = [x.dtype for x in inputs[op == "Where" :] if isinstance(x, Term)]
        terms = [self._operand(x, peers[0] if peers else None) for x in inputs]
        if self.opset < 18:
            standard_form(Node(op, tuple(terms), attrs, self.builder.origin), self.opset)
        dtypes = tuple(None if t is None or t.container else t.dtype for t in terms)
        if not terms or (change := runnable_types(op, self.opset, dtypes)) is None:
            return list(self.builder.add(op, terms, attrs, count))
        if DType.DOUBLE in dtypes and DType.DOUBLE not in change[0]:
            self.settings.in_single_precision.add(op)
        terms = [t if None in (t, to) else self.cast(t, to) for t, to in zip(terms, change[0])]
        outputs = self.builder.add(op, terms, attrs, count)
        back = [*change[1], *change[1][-1:] * count]
        return [t if to is None else self.cast(t, to) for t, to in zip(outputs, back)]

    def _operand(self, value: Any, dtype: DType | None) -> Any:
        if value is None or isinstance(value, Term):
            return value
        if isinstance(value, list | tuple | range):
            return self.builder.sizes(list(value))
        return self.cast(value, self.dtype if dtype is None else dtype)

    def cast(self, value: Any, dtype: Any = None) -> Term:
        """To the result's dtype, unless another is given."""
        dtype = self.dtype if dtype is None else dtype
        if not isinstance(value, Term):
            if not is_symbolic(value):
                with np.errstate(all="ignore"):
                    return self.builder.constant(np.asarray(value).astype(dtype.numpy()))
            value = self.builder.sizes(value, DType.DOUBLE if real.is_real(value) else DType.INT64)
        return value if value.dtype == dtype else self.builder.op("Cast", value, to=int(dtype))

    def broadcast(self, *shapes: tuple[Dim, ...]) -> tuple[Dim, ...]:
        node = Node("Expand", (), {}, self.builder.origin)
        return Site(node, 1, self.facts, self.builder.symbols, self.opset).broadcast(*shapes)

    def full(self, shape: Iterable[Dim], value: Any, dtype: Any = None) -> Term:
        return self.expand(self.cast(value, dtype), shape)

    def reshape(self, x: Term, shape: Iterable[Dim]) -> Term:
        return self.builder.reshape(x, tuple(shape))

    def expand(self, x: Term, shape: Iterable[Dim]) -> Term:
        return self.op("Expand", x, list(shape))

    def transpose(self, x: Term, order: Iterable[int]) -> Term:
        order = [axis % x.rank for axis in order]
        return x if order == sorted(order) else self.op("Transpose", x, perm=order)

    def swap(self, x: Term, a: int, b: int) -> Term:
        order = list(range(x.rank))
        order[a], order[b] = order[b], order[a]
        return self.transpose(x, order)

    def unsqueeze(self, x: Term, *axes: int) -> Term:
        rank = x.rank + len(axes)
        return self.op("Unsqueeze", x, sorted(a % rank for a in axes)) if axes else x

    def squeeze(self, x: Term, *axes: int) -> Term:
        return self.op("Squeeze", x, sorted(a % x.rank for a in axes)) if axes else x

    def slice(self, x: Term, axis: int, start: Dim, end: Dim = END, step: Dim = 1) -> Term:
        return self.op("Slice", x, [start], [end], [axis % x.rank], None if step == 1 else [step])

    def select(self, x: Term, axis: int, index: Dim) -> Term:
        return self.op("Gather", x, self.cast(index, DType.INT64), axis=axis % x.rank)

    def concat(self, parts: Sequence[Term], axis: int) -> Term:
        return self.op("Concat", *parts, axis=axis % parts[0].rank)

    def arange(self, stop: Dim, start: Dim = 0, step: Dim = 1) -> Term:
        if self.opset < 11 and isinstance(stop - start, int) and isinstance(start, int):
            return self.builder.constant(np.arange(start, int(stop), int(step)))
        return self.op("Range", *(self.cast(n, DType.INT64) for n in (start, stop, step)))

    def reduce(self, op: str, x: Term, axes: Iterable[int], keep: bool = False) -> Term:
        axes = sorted({axis % x.rank for axis in axes}) if x.rank else []
        if axes == [x.rank - 1] and self.opset >= 11:
            axes = [-1]  # how onnxruntime's fusions expect a norm to say it
        return self.op(op, x, axes, keepdims=int(keep)) if axes else x

    def compare(self, op: str, a: Any, b: Any) -> Term:
        if op.endswith("OrEqual") and self.opset < 12:
            return self.op("Or", self.op(op[:-7], a, b), self.compare("Equal", a, b))
        if op == "Equal" and self.opset < 11 and a.dtype.is_floating_point():  # it takes no floats
            is_ordered = self.op("Or", self.op("Less", a, b), self.op("Greater", a, b))
            has_nan = self.op("Or", self.op("IsNaN", a), self.op("IsNaN", b))
            return self.op("Not", self.op("Or", is_ordered, has_nan))
        return self.op(op, a, b)
