"""Converts between protobuf and ``onnx_ir``, which has no map types and no sparse constants.

A map type is carried as an opaque type whose name is its encoding. A sparse constant is made dense,
as runtimes do when they load it.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

_MAP_DOMAIN = "torch_onnx_ext.map"
MAX_DENSE_ELEMENTS = 1 << 27


def deserialize_model(proto: onnx.ModelProto) -> ir.Model:
    """Modifies ``proto``, whose tensors the result shares."""
    for graph in _iterate_graphs(proto):
        _densify_constants(graph)
    for type_ in _iterate_types(proto):
        if type_.HasField("map_type"):
            type_.opaque_type.name = type_.SerializeToString().hex()
            type_.opaque_type.domain = _MAP_DOMAIN
    return ir.serde.deserialize_model(proto)


def serialize_model(model: ir.Model) -> onnx.ModelProto:
    proto = ir.serde.serialize_model(model)
    restore_map_types(proto)
    return proto


def restore_map_types(proto: onnx.ModelProto) -> bool:
    """Returns whether ``proto`` had any."""
    encoded = [type_ for type_ in _iterate_types(proto) if type_.opaque_type.domain == _MAP_DOMAIN]
    for type_ in encoded:
        type_.ParseFromString(bytes.fromhex(type_.opaque_type.name))
    return bool(encoded)


def _iterate_graphs(proto: onnx.ModelProto) -> Iterator[Any]:
    """The main graph, the functions, and their subgraphs."""
    pending: list[Any] = [proto.graph, *proto.functions]
    while pending:
        yield (graph := pending.pop())
        for attribute in _iterate_attributes(graph):
            if attribute.type == attribute.GRAPH and attribute.HasField("g"):
                pending.append(attribute.g)
            elif attribute.type == attribute.GRAPHS:
                pending += attribute.graphs


def _iterate_attributes(graph: Any) -> Iterator[onnx.AttributeProto]:
    return (attribute for node in graph.node for attribute in node.attribute)


def _iterate_types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """Every declared type, or its element type if it is a sequence or an optional."""
    for graph in _iterate_graphs(proto):
        values = list(graph.value_info)
        if isinstance(graph, onnx.GraphProto):
            values += [*graph.input, *graph.output]
        types = [value.type for value in values]
        types += [a.tp for a in _iterate_attributes(graph) if a.type == a.TYPE_PROTO]
        for type_ in types:
            while (kind := type_.WhichOneof("value")) in ("sequence_type", "optional_type"):
                type_ = getattr(type_, kind).elem_type
            yield type_


def _iterate_sparse_values(graph: Any) -> Iterator[onnx.AttributeProto]:
    constants = (node for node in graph.node if node.op_type == "Constant")
    return (a for node in constants for a in node.attribute if a.HasField("sparse_tensor"))


def _densify_constants(graph: Any) -> None:
    for attribute in _iterate_sparse_values(graph):
        attribute.CopyFrom(onnx.helper.make_attribute("value", _densify(attribute.sparse_tensor)))
    if isinstance(graph, onnx.GraphProto):
        graph.initializer.extend(map(_densify, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")


def _densify(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    name, element_count = sparse.values.name, math.prod(sparse.dims)
    if element_count > MAX_DENSE_ELEMENTS:
        raise ValueError(
            f"the sparse constant {name!r} has {element_count:,} elements; "
            f"the limit is {MAX_DENSE_ELEMENTS:,}"
        )
    if any(map(onnx.external_data_helper.uses_external_data, (sparse.values, sparse.indices))):
        raise ValueError(f"the sparse constant {name!r} has external data, which is not supported")
    values, indices = map(onnx.numpy_helper.to_array, (sparse.values, sparse.indices))
    dense = np.full(tuple(sparse.dims), "" if values.dtype == object else 0, values.dtype)
    if indices.ndim == 2:
        dense[tuple(indices.T)] = values
    else:
        dense.flat[indices] = values
    return onnx.numpy_helper.from_array(dense, name)
