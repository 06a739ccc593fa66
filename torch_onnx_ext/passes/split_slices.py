"""Turns slices that tile one axis of a tensor into one Split."""

from typing import Any

import numpy as np
import onnx_ir as ir

from .fold_weights import is_constant
from .kernels import has_kernel


def split_slices(graph: ir.Graph, opset: int) -> None:
    if opset < 13:
        return
    groups: dict[tuple[Any, ...], list[tuple[int, int, ir.Node]]] = {}
    for node in graph.all_nodes():
        if node.op_type == "Slice" and not node.domain and (cut := _cut(node)):
            groups.setdefault((node.graph, node.inputs[0], cut[0]), []).append((*cut[1:], node))
    for (owner, x, axis), cuts in groups.items():
        first = cuts[0][2]
        cuts.sort(key=lambda cut: cut[:2])
        edges = [0, *(stop for _, stop, _ in cuts)]
        if len(cuts) < 2 or edges != [*(start for start, _, _ in cuts), x.shape[axis]]:
            continue
        if any(node.outputs[0].is_graph_output() for _, _, node in cuts):
            continue
        if not has_kernel("Split", opset, (x.dtype,), ()):
            continue
        sizes = np.diff(edges)
        name = f"split_{'_'.join(map(str, sizes))}.sizes"
        if name not in graph.initializers:
            graph.initializers.add(ir.val(name, const_value=ir.Tensor(sizes)))
        split = ir.node(
            "Split",
            [x, graph.initializers[name]],
            {"axis": axis},
            num_outputs=len(cuts),
            name=first.name,
        )
        for (_, _, node), new in zip(cuts, split.outputs):
            old = node.outputs[0]
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new)
        owner.insert_before(first, split)
        owner.remove([node for _, _, node in cuts], safe=True)


def _cut(node: Any) -> tuple[int, int, int] | None:
    x, *arguments = node.inputs
    if x.shape is None or len(arguments) < 3 or not all(map(is_constant, arguments)):
        return None
    starts, ends, axes, *steps = (value.const_value.numpy().tolist() for value in arguments)
    if len(axes) != 1 or steps not in ([], [[1]]) or not isinstance(x.shape[axes[0]], int):
        return None
    start, stop, _ = slice(starts[0], ends[0]).indices(x.shape[axes[0]])
    return (axes[0] % len(x.shape), start, stop) if start < stop else None
