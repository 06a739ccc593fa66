"""The passes that need to know every use of a value, run on the written graph."""

import onnx_ir as ir

from .fold_batch_norm import fold_batch_norm
from .fold_weights import fold_weights
from .hoist_invariants import hoist_invariants
from .split_slices import split_slices


def finish(graph: ir.Graph, opset: int, fold: bool = True) -> None:
    split_slices(graph, opset)
    hoist_invariants(graph)
    if fold:
        fold_weights(graph, opset)
        fold_batch_norm(graph)
