"""One node, attribute or weight of a right file changes; ``verify`` must notice a new result."""

import copy

import numpy as np
import onnx
import onnxruntime as ort
import pytest
import torch.nn.functional as F
from onnx import numpy_helper
from support import export, make_inputs, run
from torch import nn

from torch_onnx_ext import ExportError, verify
from torch_onnx_ext.support import runtime

FAMILIES = [
    "Add Sub Mul Div Max".split(),
    "Relu Sigmoid Tanh Neg Abs Sqrt Exp Floor Round".split(),
    "Softmax LogSoftmax".split(),
    "MaxPool AveragePool".split(),
    "ReduceSum ReduceMean ReduceMax".split(),
    "Equal Greater Less GreaterOrEqual".split(),
    "ArgMax ArgMin".split(),
]


class Detector(nn.Module):
    """Equality of floats, a filter and a sort: all that the allowance for rounding is for."""

    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1)

    def forward(self, x):
        heat = self.conv(x).sigmoid()
        peaks = heat * (F.max_pool2d(heat, 3, 1, 1) == heat)
        return peaks, (peaks > 0.6).nonzero(), peaks.flatten(1).topk(2).indices


def make_encoder():
    return nn.Sequential(nn.Embedding(10, 8), nn.TransformerEncoderLayer(8, 2, 8, batch_first=True))


CASES = {
    "detector": (Detector, "b 2 h w"),
    "encoder": (make_encoder, "b t:ids"),
    "levels": (lambda: lambda x: ((x * 4).round().long(), x.softmax(1).argmax(0)), "b t"),
}


def iterate_mutants(proto, generator):
    for index, node in enumerate(proto.graph.node):
        for family in (family for family in FAMILIES if node.op_type in family):
            mutant = copy.deepcopy(proto)
            others = [name for name in family if name != node.op_type]
            mutant.graph.node[index].op_type = str(generator.choice(others))
            yield f"{node.name} as {mutant.graph.node[index].op_type}", mutant
        for position, attribute in enumerate(node.attribute):
            mutant = copy.deepcopy(proto)
            changed = mutant.graph.node[index].attribute[position]
            if attribute.type == onnx.AttributeProto.INT:
                changed.i = int(not attribute.i)
            elif attribute.type == onnx.AttributeProto.FLOAT:
                changed.f += 0.1
            elif attribute.type == onnx.AttributeProto.INTS:
                changed.ints[:] = [*attribute.ints[1:], attribute.ints[0] + 1]
            yield f"{node.name}.{attribute.name}", mutant
    for index, weight in enumerate(proto.graph.initializer):
        mutant, array = copy.deepcopy(proto), numpy_helper.to_array(weight).copy()
        if array.size:
            array.flat[generator.integers(array.size)] += 0.05 if array.dtype.kind == "f" else 1
            mutant.graph.initializer[index].CopyFrom(numpy_helper.from_array(array, weight.name))
            yield weight.name, mutant


def compute_outputs(proto, inputs):
    try:
        return run(runtime.open_session(proto.SerializeToString()), inputs)
    except runtime.ERRORS:
        return None


def is_same(first, second):
    return first is not None and all(
        a.shape == b.shape and np.allclose(a, b, rtol=1e-3, atol=1e-3)
        for a, b in zip(first, second)
    )


@pytest.mark.parametrize("name", CASES)
def test_verify_rejects_mutants(name):
    ort.set_default_logger_severity(4)
    factory, spec = CASES[name]
    model, sizes = factory(), {"b": 2, "t": 6, "h": 12, "w": 10}
    proto, inputs = export(model, [spec], sizes).model_proto, make_inputs([spec], sizes)
    assert verify(model, inputs, proto).verified
    expected, rejected_count = compute_outputs(proto, inputs), 0
    for description, mutant in iterate_mutants(proto, np.random.default_rng(0)):
        if not is_same(compute_outputs(mutant, inputs), expected):
            with pytest.raises(ExportError):
                verify(model, inputs, mutant)
                pytest.fail(f"accepted: {description}")
            rejected_count += 1
    assert rejected_count >= 5
