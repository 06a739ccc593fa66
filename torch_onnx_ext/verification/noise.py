"""Gives PyTorch and a copy of the file the same random draws, so that values can be compared.

Each draw is a fixed table, repeated to the shape that is asked for.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from ..composites import COMPOSITES
from ..signature.interception import CallInterceptor

# A prime, so that the rows of a tensor differ.
_TABLE_SIZE = 4099
_MIN_OPSET = 14
_FUNCTIONS = {"rand": "RandomUniformLike", "randn": "RandomNormalLike"}


@functools.cache
def _create_table(op_type: str) -> np.ndarray:
    generator = np.random.default_rng(0)
    draw = generator.random if op_type == "RandomUniformLike" else generator.standard_normal
    return draw(_TABLE_SIZE, np.float32)


def replace_random_nodes(model: ir.Model) -> ir.Model | None:
    """A copy that reads the tables. None if the model has no node that they can replace."""
    if model.opset_imports.get("", 0) < _MIN_OPSET or not _list_random_nodes(model):
        return None
    model = model.clone()
    for index, node in enumerate(_list_random_nodes(model)):
        tape = ir.tape.Tape()

        def add_constant(array: Any, tape: ir.tape.Tape = tape) -> ir.Value:
            return tape.op("Constant", [], {"value": ir.tensor(np.asarray(array))})

        (x,), zero, one = node.inputs, add_constant(0), add_constant(1)
        steps = tape.op("Range", [zero, tape.op("Size", [x]), one])
        indices = tape.op("Mod", [steps, add_constant(_TABLE_SIZE)])
        flat = tape.op("Gather", [add_constant(_create_table(node.op_type)), indices])
        shaped = tape.op("Reshape", [flat, tape.op("Shape", [x])], {"allowzero": 1})
        tape.op("Cast", [shaped], {"to": int(node.outputs[0].dtype or ir.DataType.FLOAT)})
        for position, new in enumerate(tape.nodes):
            new.name = new.outputs[0].name = f"fixed noise {index}.{position}"
        graph: Any = node.graph
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], tape.nodes, node.outputs, tape.nodes[-1].outputs
        )
    return model


def _list_random_nodes(model: ir.Model) -> list[ir.Node]:
    nodes = model.graph.all_nodes()
    return [
        n for n in nodes if n.op_type in _FUNCTIONS.values() and n.attributes.keys() <= {"dtype"}
    ]


class FixedNoise(CallInterceptor):
    """A function that it does not replace advances the generator, which shows afterwards."""

    def intercept(
        self, name: str, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        if name == "multinomial":  # its translation says how it consumes uniform draws
            arguments = dict(zip(("x", "num_samples", "replacement"), args))
            given = {"x" if key == "input" else key: value for key, value in kwargs.items()}
            if given.pop("generator", None) is None:
                with self:
                    return COMPOSITES["aten::multinomial"](
                        **{"replacement": False} | arguments | given
                    )
        op_type = _FUNCTIONS.get(name.removesuffix("_like"))
        if op_type is None or kwargs.get("generator") is not None:
            return function(*args, **kwargs)
        with torch.random.fork_rng([]):
            result = function(*args, **kwargs)
        noise = np.resize(_create_table(op_type), result.shape)
        return result.copy_(torch.from_numpy(noise))
