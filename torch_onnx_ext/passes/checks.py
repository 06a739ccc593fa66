"""Runtime checks, and the dependencies that keep them in force.

ONNX has no assert. onnxruntime fails on a Gather out of range and prints the node's name, so that
is the check. Other runtimes return 0 from such a Gather, and optimizers may fold it, so the outputs
also depend on the conditions themselves: after a failure they are NaN or empty.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from ..shapes.graph import DType

if TYPE_CHECKING:
    from .write import GraphWriter

_DOC_STRING = "torch_onnx_ext runtime check"
_NAN_DTYPES = (DType.FLOAT, DType.DOUBLE, DType.FLOAT16)
_INT64_MAX = np.iinfo(np.int64).max


def is_runtime_check(node: ir.Node) -> bool:
    return node.op_type == "Gather" and node.doc_string == _DOC_STRING


class CheckWriter:
    """The checks of one graph or subgraph."""

    def __init__(self, writer: GraphWriter) -> None:
        self._writer = writer
        self._failure_flags: list[ir.Value] = []
        # The output of the latest check: an int64 of shape [1] that holds 0.
        self._token = writer.constant(np.zeros(1, np.int64))
        self._dependents: set[ir.Value] = set()
        self._foldable: set[ir.Value] = set()
        self._cache: dict[Any, ir.Value] = {}

    def write_check(self, fails: ir.Value, message: str) -> None:
        """Each check indexes the previous one's output, so the first that fails is reported."""
        writer = self._writer
        self._token = writer.op("Gather", self._token, fails, dtype=DType.INT64, shape=(1,))
        writer.nodes[-1].name = writer.shared.name(message, for_node=True)
        writer.nodes[-1].doc_string = _DOC_STRING
        self._failure_flags.append(fails)
        self._dependents.clear()

    def schedule_node(self, node: ir.Node) -> None:
        """Makes a node that is about to be appended run after the checks written so far."""
        variables = [
            (index, value)
            for index, value in enumerate(node.inputs)
            if value is not None and value.const_value is None and value not in self._foldable
        ]
        if not variables:
            self._foldable.update(node.outputs)
            return
        if self._failure_flags and self._dependents.isdisjoint(node.inputs):
            tensors = [(index, value) for index, value in variables if _is_tensor(value)]
            if not tensors:
                return
            index, value = tensors[0]
            node.replace_input_with(index, self._add_dependency(value))
        self._dependents.update(node.outputs)

    def schedule_outputs(self, outputs: Sequence[ir.Value]) -> list[ir.Value]:
        """A subgraph's outputs, which only wait for its checks."""
        return [
            x if x in self._dependents or not _is_tensor(x) else self._add_dependency(x)
            for x in outputs
        ]

    def invalidate_outputs(self, outputs: Sequence[ir.Value], must_raise: bool) -> list[ir.Value]:
        """The main graph's outputs, each NaN or empty if a check has failed.

        With ``must_raise``, for outputs that are not passed here, the whole run fails instead.
        """
        flags = [self._token, *self._failure_flags]
        if self._writer.opset >= 12:
            failed = self._emit("Max", *flags, like=self._token)
        else:
            failed = flags[0]
            for flag in flags[1:]:
                failed = self._emit("Add", failed, flag, like=flag)
        if must_raise:  # no runtime reshapes one element to several
            target = self._emit("Add", failed, self._make_vector(1), like=failed)
            unknown = self._emit("Reshape", failed, target, dtype=DType.INT64, shape=(None,))
            failed = self._emit("ReduceMax", unknown, like=failed)
        return [self._invalidate(x, failed) if _is_tensor(x) else x for x in outputs]

    def _add_dependency(self, x: ir.Value) -> ir.Value:
        """A Reshape to all zeros keeps every dimension, and runtimes do not copy for it."""
        zeros = self._token
        if x.shape is None:
            shape = self._emit("Shape", x, dtype=DType.INT64, shape=None)
            zeros = self._emit("Mul", shape, zeros, like=shape)
        elif len(x.shape) == 0:  # OpenVINO rejects a Gather with no indices
            zeros = self._emit("Tile", zeros, self._make_vector(0), dtype=DType.INT64, shape=(0,))
        elif len(x.shape) > 1:
            indices = self._writer.constant(np.zeros(len(x.shape), np.int64))
            zeros = self._emit("Gather", zeros, indices, like=indices)
        return self._emit("Reshape", x, zeros, like=x)

    def _invalidate(self, x: ir.Value, failed: ir.Value) -> ir.Value:
        if x.dtype in _NAN_DTYPES:
            # Not a table with NaN in it, which quantizers would take for an embedding.
            sign = self._select(failed, 1, -1)
            sign = self._emit("Cast", sign, dtype=x.dtype, shape=(1,), to=int(x.dtype))
            factor = self._emit("Sqrt", sign, like=sign)
            if not x.shape:
                factor = self._emit("Squeeze", factor, dtype=x.dtype, shape=())
            return self._emit("Mul", x, factor, like=x)
        if x.shape:
            return self._truncate(x, failed, x.shape)
        # A scalar cannot be empty, so the Squeeze fails instead.
        axes = [self._make_vector(0)] if self._writer.opset >= 13 else []
        attrs: dict[str, Any] = {} if axes else {"axes": (0,)}
        shape = None if x.shape is None else (1,)
        vector = self._emit("Unsqueeze", x, *axes, dtype=x.dtype, shape=shape, **attrs)
        vector = self._truncate(vector, failed, shape and (None,))
        return self._emit("Squeeze", vector, *axes, like=x, **attrs)

    def _truncate(self, x: ir.Value, failed: ir.Value, shape: Any) -> ir.Value:
        if self._writer.opset >= 10:
            end = self._select(failed, _INT64_MAX, 0)
            return self._emit("Slice", x, self._make_vector(0), end, dtype=x.dtype, shape=shape)
        dims = self._emit("Shape", x, dtype=DType.INT64, shape=None)
        rank = self._emit("Shape", dims, like=failed)
        repeats = self._emit("Expand", self._select(failed, 1, 0), rank, like=dims)
        return self._emit("Tile", x, repeats, dtype=x.dtype, shape=shape)

    def _select(self, failed: ir.Value, on_success: int, on_failure: int) -> ir.Value:
        """``failed`` is at most the number of checks."""
        table = np.array([on_success, *[on_failure] * len(self._failure_flags)], np.int64)
        return self._emit("Gather", self._writer.constant(table), failed, like=failed)

    def _make_vector(self, element: int) -> ir.Value:
        return self._writer.constant(np.array([element], np.int64))

    def _emit(
        self, op: str, *inputs: ir.Value, like: ir.Value | None = None, **options: Any
    ) -> ir.Value:
        key = op, options.get("to"), *inputs
        if key not in self._cache:
            if like is not None:
                options |= {"dtype": like.dtype, "shape": like.shape}
            self._cache[key] = self._writer.op(op, *inputs, **options)
        return self._cache[key]


def _is_tensor(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType)
