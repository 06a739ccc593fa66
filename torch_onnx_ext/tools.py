"""Shape inference and simplification for any ONNX model."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import onnx
import onnx_ir as ir
import onnx_ir.passes.common

from .passes import serde
from .passes.builder import Builder
from .passes.finish import finish
from .passes.loadability import has_subgraphs, is_loadable
from .passes.read import Reader
from .passes.share_weights import share_weights
from .passes.write import Annotator, write_graph
from .shapes.expr import symbols_of
from .shapes.schemas import NEWEST_OPSET

OLDEST_REWRITTEN_OPSET = 10


def infer_shapes[Model: (onnx.ModelProto, ir.Model)](model: Model) -> Model:
    """A copy of the model in which every tensor has its dtype and, where known, its dimensions.

    Dimensions are Python expressions over the names of the input axes.
    """
    return _transform(model, annotate)


def simplify[Model: (onnx.ModelProto, ir.Model)](model: Model) -> Model:
    """A leaner model with the same outputs at every size, and with its shapes inferred."""
    return _transform(model, rebuild)


def _transform(model: Any, change: Callable[[ir.Model], ir.Model]) -> Any:
    if isinstance(model, onnx.ModelProto):
        # Renaming a value renames its tensor, which would be the caller's without the copy.
        duplicate = serde.deserialize_model(copy.deepcopy(model))
        return serde.serialize_model(_change_unloaded(duplicate, change))
    if isinstance(model, ir.Model):
        return change(model.clone())
    raise TypeError(f"expected an onnx.ModelProto or an onnx_ir.Model, not {type(model).__name__}")


def _change_unloaded(model: ir.Model, change: Callable[[ir.Model], ir.Model]) -> ir.Model:
    """A ModelProto does not say where its external data is, so those weights pose as inputs."""
    count = len(model.graph.inputs)
    for value in model.graph.initializers.values():
        if isinstance(value.const_value, ir.ExternalTensor) and not value.is_graph_input():
            model.graph.inputs.append(value)
    posing = len(model.graph.inputs) - count
    model = change(model)
    for _ in range(posing):
        model.graph.inputs.pop()
    return model


def name_output_axes(value: ir.Value, names: Mapping[int, str], input_axes: set[str]) -> None:
    """Keep the user's names, but never call one input axis by the name of another size."""
    if value.shape is None:
        return
    value.shape = value.shape.copy()
    for axis, name in names.items():
        if name not in input_axes and axis < len(value.shape):
            value.shape[axis] = name


def input_axes(graph: ir.Graph) -> set[str]:
    return {
        str(dim) for value in graph.inputs for dim in value.shape or () if not isinstance(dim, int)
    }


def _restore_output(value: ir.Value, type_: Any, shape: ir.Shape | None, axes: set[str]) -> None:
    if value.type is None or not isinstance(type_, ir.TensorType | None):
        value.type = type_
    if value.shape is None:
        value.shape = shape
    elif shape is not None and len(shape) == len(value.shape):
        names: dict[int, Any] = {i: d.value for i, d in enumerate(shape) if not isinstance(d, int)}
        # Exporters make up names such as MatMul619_dim_0 and unk__7; those are nobody's.
        given = {i: n for i, n in names.items() if n and "_dim_" not in n and "unk__" not in n}
        name_output_axes(value, given, axes)


def _open(model: ir.Model, rewrite: bool) -> tuple[Builder, Reader]:
    if not _is_sorted(model.graph):
        model.graph.sort()
    return Builder(model.opset_imports.get("", NEWEST_OPSET), rewrite), Reader(model)


def _is_sorted(graph: ir.Graph) -> bool:
    seen: set[ir.Node | None] = {None}
    for node in graph.all_nodes():
        if any(value is not None and value.producer() not in seen for value in node.inputs):
            return False
        seen.add(node)
    return True


def annotate(model: ir.Model) -> ir.Model:
    annotate_and_list_unresolved(model)
    return model


def annotate_and_list_unresolved(model: ir.Model) -> list[ir.Value]:
    """The values whose shapes do not follow from the input axes."""
    builder, reader = _open(model, rewrite=False)
    body = reader.read_model(builder)
    graph, annotator = model.graph, Annotator(builder.symbols)
    declared = [(value, value.type, value.shape) for value in graph.outputs]
    original_shapes = {value: value.shape for value in reader.terms}
    for value, term in reader.terms.items():
        if value.type is None or (term.shape is not None and not value.is_initializer()):
            annotator.annotate(value, term)
    for output in declared:
        _restore_output(*output, input_axes(graph))
    if has_subgraphs(model) and not is_loadable(model):
        _withdraw_shapes(model, original_shapes)
    axes = symbols_of(dim for param in body.params for dim in param.shape or ())
    return [
        value
        for value, term in reader.terms.items()
        if value.producer() is not None and value.name and term.container is None
        if term.shape is None or not symbols_of(term.shape) <= axes
    ]


def _withdraw_shapes(model: ir.Model, original_shapes: Mapping[ir.Value, ir.Shape | None]) -> None:
    """Restores the original shapes, except the outputs', if that makes the model load."""
    graph = model.graph
    inferred_shapes = {
        value: value.shape for value in original_shapes if value not in graph.outputs
    }
    for value in inferred_shapes:
        value.shape = original_shapes[value]
    if not is_loadable(model):
        for value, shape in inferred_shapes.items():
            value.shape = shape


def rebuild(model: ir.Model) -> ir.Model:
    if model.opset_imports.get("", 0) >= OLDEST_REWRITTEN_OPSET:
        result = copy.copy(model)
        result.graph, result.ir_version = _rewrite_graph(model), max(model.ir_version, 4)
        if not has_subgraphs(result) or is_loadable(result) or not is_loadable(model):
            result.functions.clear()
            return result
    ir.passes.common.RemoveUnusedNodesPass()(model)
    return annotate(model)


def _rewrite_graph(model: ir.Model) -> ir.Graph:
    old = model.graph
    builder, reader = _open(model, rewrite=True)
    share_weights(old)
    body = reader.read_model(builder)
    names = [value.name or "" for value in old.outputs]
    graph = write_graph(body, builder.symbols, builder.opset, names, old.name or "main_graph")
    declared = {value.name: value for value in old.inputs}
    for value in graph.inputs:
        if value.name and value.name in old.initializers:
            value.const_value = old.initializers[value.name].const_value
            graph.initializers.add(value)
        if not isinstance(value.type, ir.TensorType):
            value.shape = declared[value.name].shape
        value.doc_string = declared[value.name].doc_string
    finish(graph, builder.opset)
    for value, original in zip(graph.outputs, old.outputs):
        _restore_output(value, original.type, original.shape, input_axes(graph))
        value.doc_string = original.doc_string
    graph.opset_imports.update(old.opset_imports)
    for function in model.functions.values():
        for domain, version in function.opset_imports.items():
            graph.opset_imports.setdefault(domain, version)
    graph.doc_string = old.doc_string
    graph.metadata_props.update(old.metadata_props)
    return graph
