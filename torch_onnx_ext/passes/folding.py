"""Computing a node whose inputs are all constant."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from ..shapes.graph import DType, Node, Term
from ..shapes.schemas import RANDOM, make_attributes
from .opsets import ir_version, standard_form

SMALL = 1024
RESHAPES = ("Reshape", "Squeeze", "Unsqueeze", "Flatten")
# Folding these would undo what the author meant the runtime to see.
NEVER = RANDOM | {"QuantizeLinear", "DequantizeLinear"}
_NUMPY: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": np.divide,
    "Sqrt": np.sqrt,
    "Neg": np.negative,
}
_PLAIN = (np.float32, np.float64, np.int64, np.int32, np.bool_)


def fold_small(node: Node, outputs: Sequence[Term], opset: int) -> list[np.ndarray] | None:
    if node.op in NEVER or "::" in node.op or not node.inputs:
        return None
    given = [term for term in node.inputs if term is not None]
    if any(t.tensor is None or t.tensor.size > SMALL or t.dtype == DType.STRING for t in given):
        return None
    if any(term.numel > SMALL for term in outputs):
        return None
    try:
        if (array := _with_numpy(node, given, outputs[0])) is not None:
            return [array]
    except ValueError:  # shapes that do not fit, in a branch that is never taken
        return None
    inputs, attrs = standard_form(node, opset)
    tensors = [None if term is None else term.tensor for term in inputs]
    return evaluate(node.op, make_attributes(node.op, attrs, opset), tensors, len(outputs), opset)


def _with_numpy(node: Node, given: Sequence[Term], output: Term) -> np.ndarray | None:
    """The common cases, without the cost of opening a session."""
    x = given[0].tensor.numpy()
    if node.op in RESHAPES:
        return x.reshape(output.shape)
    with np.errstate(all="ignore"):
        if node.op == "Cast" and x.dtype in _PLAIN and output.dtype.numpy() in _PLAIN:
            if x.dtype.kind != "f" or output.dtype.is_floating_point():
                return x.astype(output.dtype.numpy())
        if node.op in _NUMPY and x.dtype in _PLAIN[:2] and not node.attrs:
            return np.asarray(_NUMPY[node.op](*(term.tensor.numpy() for term in given)))
    return None


def evaluate(
    op: str, attributes: Sequence[ir.Attr], tensors: Sequence[Any], count: int, opset: int
) -> list[np.ndarray] | None:
    """What onnxruntime computes, or None if it cannot."""
    names = ["" if tensor is None else f"in{i}" for i, tensor in enumerate(tensors)]
    node = onnx.helper.make_node(op, names, [f"out{i}" for i in range(count)])
    for attribute in attributes:
        ir.serde.serialize_attribute_into(node.attribute.add(), attribute)
    given = {name: tensor for name, tensor in zip(names, tensors) if name}
    graph = onnx.helper.make_graph(
        [node],
        "fold",
        [onnx.helper.make_tensor_value_info(n, t.dtype, list(t.shape)) for n, t in given.items()],
        [onnx.ValueInfoProto(name=name) for name in node.output],
    )
    from ..support import runtime  # late, so that the interpreter runs without onnxruntime

    imports = [onnx.helper.make_opsetid("", opset)]
    model = onnx.helper.make_model(graph, opset_imports=imports, ir_version=ir_version(opset))
    try:
        session = runtime.open_session(model.SerializeToString(), optimize=False)
        results = session.run(None, {name: tensor.numpy() for name, tensor in given.items()})
    except runtime.ERRORS:  # no kernel for it: the node stays
        return None
    # numpy has no 8-bit floats, and onnxruntime hands them over as bytes.
    declared = [output.type for output in session.get_outputs()]
    plain = all(isinstance(r, np.ndarray) and r.dtype.kind in "biuf" for r in results)
    if not plain or any("float8" in name for name in declared):
        return None
    return None if _overflows_float16(list(given.values()), results) else results


def _overflows_float16(inputs: Sequence[Any], results: Sequence[np.ndarray]) -> bool:
    """Runtimes keep such a value in float32 for the next node, where a constant would be inf."""
    if not any(result.dtype == np.float16 and np.isinf(result).any() for result in results):
        return False
    return not any(t.dtype.is_floating_point() and np.isinf(t.numpy()).any() for t in inputs)
