"""Limits on inlining local functions, since a small file can expand exponentially."""

from typing import Any

import onnx_ir as ir

MAX_NESTING = 64
MAX_INLINED_NODES = 200_000


def check_nesting(depth: int) -> None:
    if depth > MAX_NESTING:
        raise ValueError(f"graphs and functions are nested more than {MAX_NESTING} deep")


def check_function_expansion(model: ir.Model) -> None:
    """Takes time linear in the size of the file."""
    function_sizes: dict[ir.OperatorIdentifier, int] = {}

    def count_nodes(graph: Any, depth: int) -> int:
        check_nesting(depth)
        total = 0
        for node in graph:
            # A function may use a graph argument in each of its nodes.
            size = 1 + sum(count_nodes(body, depth + 1) for body in _get_subgraphs(node))
            if (function := model.functions.get(key := node.op_identifier())) is not None:
                if key not in function_sizes:
                    function_sizes[key] = count_nodes(function, depth + 1)
                size *= 1 + function_sizes[key]
            total += size
        return total

    if not model.functions:
        return
    added = count_nodes(model.graph, 0) - sum(1 for _ in model.graph.all_nodes())
    if added > MAX_INLINED_NODES:
        raise ValueError(
            f"local functions expand to {added:,} nodes; the limit is {MAX_INLINED_NODES:,}"
        )


def _get_subgraphs(node: ir.Node) -> list[ir.Graph]:
    attributes = node.attributes.values()
    return [a.value for a in attributes if a.type == ir.AttributeType.GRAPH and not a.is_ref()]
