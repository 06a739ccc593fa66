"""Runs PyTorch's own tracer and TorchScript exporter, which call the registered overrides."""

import io
import warnings

import onnx
import onnxruntime as ort
import torch
from torch.jit._trace import trace


class FunctionModule(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def trace_strictly(function, inputs):
    """A TracerWarning, which reports a value that became a constant, is an error."""
    with warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", torch.jit.TracerWarning)
        return trace(FunctionModule(function), inputs)


def export_with_torchscript(model, inputs, dynamic_axes, opset=20, **options):
    """``dynamic_axes`` lists the dynamic axes of each input. Returns a ModelProto."""
    module = model if isinstance(model, torch.nn.Module) else FunctionModule(model)
    names, buffer = [f"in{index}" for index in range(len(inputs))], io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.utils.export(
            module,
            inputs,
            buffer,
            input_names=names,
            dynamic_axes=dict(zip(names, map(list, dynamic_axes))),
            opset_version=opset,
            **options,
        )
    return onnx.load_from_string(buffer.getvalue())


def create_session(model_proto):
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return ort.InferenceSession(model_proto.SerializeToString(), options)


def get_op_types(model_proto):
    return [node.op_type for node in model_proto.graph.node if node.op_type != "Constant"]
