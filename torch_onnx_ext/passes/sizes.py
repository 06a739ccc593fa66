"""Spelling size expressions as ONNX nodes, each distinct one once."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from ..shapes import expr, real
from ..shapes.expr import Atom, Dim, Expr
from ..shapes.graph import DType, Shape, is_static

if TYPE_CHECKING:
    from .write import GraphWriter


class SizeWriter:
    """Numbers are computed as tensors of shape [1], which join into a shape in one node."""

    def __init__(self, writer: GraphWriter, parent: SizeWriter | None) -> None:
        self.writer, self.op, self.opset = writer, writer.op, writer.opset
        self.facts = writer.facts
        self.made: ChainMap[Any, ir.Value] = parent.made.new_child() if parent else ChainMap()
        self.located: ChainMap[Expr, list[tuple[ir.Value, Shape]]] = (
            parent.located.new_child() if parent else ChainMap()
        )

    def observe(self, value: ir.Value, shape: Shape | None) -> None:
        """Reading a dimension off a tensor is one node, however long its formula."""
        for dim in shape or ():
            if isinstance(dim, Expr):
                seen = self.located.get(dim, [])
                if len(seen) < 8 and all(shape != other for _, other in seen):
                    self.located[dim] = [*seen, (value, shape or ())]

    def tensor(self, data: np.ndarray, dtype: ir.DataType) -> ir.Value:
        items = tuple(data.flat)
        if dtype == DType.BOOL and len(items) == 1:
            flat = self._truth(items[0])
        elif any(map(real.is_real, items)):
            flat = self._concat([self._real(real.to_real(item)) for item in items])
        else:
            flat = self._vector(items)
        shaped = self._once((flat, data.shape), lambda: self._reshaped(flat, data.shape))
        return self._cast(shaped, dtype)

    def _once(self, key: Any, make: Callable[[], ir.Value]) -> ir.Value:
        if key not in self.made:
            self.made[key] = make()
        return self.made[key]

    def _constant(self, values: Any, dtype: Any = np.int64) -> ir.Value:
        return self.writer.constant(np.array(values, dtype))

    def _reshaped(self, value: ir.Value, shape: tuple[int, ...]) -> ir.Value:
        if value.shape is not None and tuple(value.shape) == shape:
            return value
        if not shape and value.shape == (1,):  # onnxruntime's shape tool misreads such a Reshape
            return self.op("Squeeze", value, dtype=value.dtype, shape=shape)
        return self.op("Reshape", value, self._constant(shape), dtype=value.dtype, shape=shape)

    def _cast(self, x: ir.Value, dtype: ir.DataType) -> ir.Value:
        if x.dtype == dtype:
            return x
        return self._once(
            (x, dtype), lambda: self.op("Cast", x, dtype=dtype, shape=x.shape, to=int(dtype))
        )

    def _math(self, op: str, *args: Any, dtype: Any = None, **attrs: Any) -> ir.Value:
        inputs = [arg if isinstance(arg, ir.Value) else self._integer(arg) for arg in args]
        dtype = dtype or inputs[-1].dtype
        return self._once(
            (op, *inputs), lambda: self.op(op, *inputs, dtype=dtype, shape=(1,), **attrs)
        )

    def _concat(self, parts: Sequence[ir.Value]) -> ir.Value:
        if len(parts) == 1:
            return parts[0]
        shape = (sum(part.shape[0] for part in parts),)  # type: ignore[index, misc]
        return self.op("Concat", *parts, dtype=parts[0].dtype, shape=shape, axis=0)

    def _vector(self, dims: tuple[Dim, ...]) -> ir.Value:
        if is_static(dims):
            return self._constant(dims)
        if len(dims) == 1:
            return self._integer(dims[0])
        return self._once(dims, lambda: self._read(dims) or self._concat(self._pieces(dims)))

    def _pieces(self, dims: tuple[Dim, ...]) -> list[ir.Value]:
        pieces = []
        while dims:
            length = next(
                n
                for n in range(len(dims), 0, -1)
                if n == 1 or is_static(dims[:n]) or self._is_worth_reading(dims[:n])
            )
            pieces.append(self._vector(dims[:length]))
            dims = dims[length:]
        return pieces

    def _is_worth_reading(self, dims: tuple[Dim, ...]) -> bool:
        missing = [dim for dim in dims if isinstance(dim, Expr) and dim not in self.made]
        return dims in self.made or (len(missing) > 1 and self._find(dims) is not None)

    def _find(self, dims: tuple[Dim, ...]) -> tuple[ir.Value, Shape, int] | None:
        first = next(dim for dim in dims if isinstance(dim, Expr))
        for value, shape in self.located.get(first, ()):
            for start in range(len(shape) - len(dims) + 1):
                if shape[start : start + len(dims)] == dims:
                    return value, shape, start
        return None

    def _read(self, dims: tuple[Dim, ...]) -> ir.Value | None:
        if (found := self._find(dims)) is None:
            return None
        value, shape, start = found
        typed: dict[str, Any] = {"dtype": DType.INT64, "shape": (len(dims),)}
        if len(dims) < len(shape) and self.opset >= 15:
            return self.op("Shape", value, start=start, end=start + len(dims), **typed)
        whole = self._once(
            ("Shape", value), lambda: self.op("Shape", value, **typed | {"shape": (len(shape),)})
        )
        if len(dims) == len(shape):
            return whole
        return self.op("Gather", whole, self._constant(range(start, start + len(dims))), **typed)

    def _integer(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self._constant([dim])
        return self._once(dim, lambda: self._read((dim,)) or self._compute(dim))

    def _compute(self, dim: Expr) -> ir.Value:
        if dim.atom is not None:
            return self._atom(dim.atom)
        if self.opset >= 10 and (found := expr.split_remainder(dim)):
            factor, top, k, rest = found
            part = self._math("Mod", top, k)
            part = part if abs(factor) == 1 else self._math("Mul", part, abs(factor))
            return (
                part
                if (factor, rest) == (1, 0) or (factor > 0 and rest == 0)
                else self._math("Add" if factor > 0 else "Sub", rest, part)
            )
        for offset in (1, -1, 2, -2):
            if dim.const and (dim + offset in self.made or dim + offset in self.located):
                return self._math("Sub", dim + offset, offset)
        negative = expr.polynomial({m: -c for m, c in dim.terms.items() if c < 0})
        if negative != 0:
            return self._math("Sub", dim + negative, negative)
        if dim.const:
            return self._math("Add", dim - dim.const, dim.const)
        scale, core = expr.primitive(dim)
        if scale != 1:
            return self._math("Mul", core, scale)
        for atom in dim.atoms:
            if all(atom in monomial for monomial in dim.terms):
                rest = expr.polynomial(
                    {expr.without(m, (atom,)) or (): c for m, c in dim.terms.items()}
                )
                return self._math("Mul", expr.lift(atom), rest)
        first = expr.polynomial(dict([next(iter(dim.terms.items()))]))
        return self._math("Add", first, dim - first)

    def _atom(self, atom: Atom) -> ir.Value:
        op, args, facts = atom.op, atom.args, self.facts
        if op == "symbol":
            return self._cast(self._symbol(atom), DType.INT64)
        if expr.is_truth(atom):
            # onnxruntime's shape tool cannot compute with the Cast of a comparison.
            return self._math("Where", self._truth(expr.lift(atom)), 1, 0)
        if op == "trunc":
            return self._cast(self._real(args[0]), DType.INT64)
        if op in ("min", "max"):
            a, b = args[0], expr.extreme(op, *args[1:])
            if self.opset >= 12:
                return self._math(op.title(), a, b)
            return self._math(
                "Where", self._compare("Less" if op == "min" else "Greater", a, b), a, b
            )
        top, bottom = args
        # Sizes are computed on both sides of a choice, so the side not taken must not fail.
        divisor = bottom if facts.decide(expr.eq(bottom, 0)) is False else _nonzero(bottom, facts)
        if op == "mod":
            return self._math("Mod", top, divisor)
        if facts.at_least(top, 0) and facts.at_least(bottom, 0):
            return self._math("Div", top, divisor)
        return self._math("Div", self._math("Sub", top, self._math("Mod", top, divisor)), divisor)

    def _symbol(self, atom: Atom) -> ir.Value:
        symbols = self.writer.symbols
        if atom in symbols.derived:
            whole = symbols.derived[atom]
            return self._math(
                "Div", self._math("Sub", whole, whole.const), expr.primitive(whole)[0]
            )
        value = self.writer.value(symbols.value_of[atom])
        vector = self._once((value, (1,)), lambda: self._reshaped(value, (1,)))
        if value.shape == ():
            self.made.setdefault((vector, ()), value)
        return vector

    def _compare(self, op: str, a: Any, b: Any) -> ir.Value:
        return self._math(op, a, b, dtype=DType.BOOL)

    def _truth(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self._constant([dim], np.bool_)
        atom, *others = dim.atoms
        if others or not expr.is_truth(atom):
            return self._cast(self._integer(dim), DType.BOOL)
        if atom.op == "ge":
            (value,) = atom.args
            if dim.atom is None:
                return self._compare("Less", value - value.const, -value.const)
            return self._compare("Greater", value - value.const, -value.const - 1)
        if dim.atom is None:
            return self._math("Not", self._truth(expr.lift(atom)))
        if atom.op == "eq":
            (value,) = atom.args
            left = expr.polynomial({m: c for m, c in value.terms.items() if c > 0})
            if (found := expr.split_remainder(value)) and found[0] in (1, -1):
                return self._compare("Equal", found[1] % found[2], -found[0] * found[3])
            return self._compare("Equal", left, left - value)
        if atom.op == "symbol":
            return self._symbol(atom)
        return self._compare(real.FUNCTIONS[atom.op][0], *map(self._real, atom.args))

    def _real(self, value: real.Float) -> ir.Value:
        if isinstance(value, float):
            return self._constant([value], np.float64)
        op, args = value.op, value.args
        if op == "symbol":
            return self._cast(self._symbol(value), DType.DOUBLE)
        if op == "float":
            return self._cast(self._integer(args[0]), DType.DOUBLE)
        if op == "single":
            return self._cast(self._cast(self._real(args[0]), DType.FLOAT), DType.DOUBLE)
        if op == "pick":
            return self._math("Where", self._truth(args[0]), *map(self._real, args[1:]))
        attrs = {"fmod": 1} if op == "fmod" else {}
        return self._math(real.FUNCTIONS[op][0], *map(self._real, args), **attrs)


def _nonzero(value: Dim, facts: Any) -> Dim:
    return expr.extreme("max", value, 1) if facts.at_least(value, 0) else value + expr.eq(value, 0)
