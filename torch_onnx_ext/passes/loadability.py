"""Whether onnxruntime loads a model that has subgraphs.

It infers shapes in every subgraph, also in one that never runs. More precise annotations can thus
expose a conflict there, and make it reject a model that it accepted before.
"""

import onnx_ir as ir

from ..support import runtime
from . import serde
from .folding import SMALL


def has_subgraphs(model: ir.Model) -> bool:
    graphs: tuple[ir.Graph | ir.Function, ...] = (model.graph, *model.functions.values())
    return any(next(graph.subgraphs(), None) is not None for graph in graphs)


def is_loadable(model: ir.Model) -> bool:
    """Weights are declared as inputs, so that none is read."""
    skeleton = model.clone()
    graph = skeleton.graph
    for name, value in list(graph.initializers.items()):
        tensor = value.const_value
        if tensor is not None and (tensor.size > SMALL or isinstance(tensor, ir.ExternalTensor)):
            del graph.initializers[name]
            value.type, value.shape = ir.TensorType(tensor.dtype), ir.Shape(tensor.shape.numpy())
            value.const_value = None
            if not value.is_graph_input():
                graph.inputs.append(value)
    try:
        runtime.open_session(serde.serialize_model(skeleton).SerializeToString(), optimize=False)
    except runtime.ERRORS:
        return False
    return True
