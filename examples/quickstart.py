"""Exports a small Transformer from one example, and runs the file at sizes it was not given."""

import math

import numpy as np
import onnxruntime
import torch

import torch_onnx_ext  # noqa: F401  (the import installs the plugin)


class Encoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)

    def forward(self, x):
        if x.shape[1] > 20:
            x = x[:, ::2]
        return self.layer(x).sum(1) / math.sqrt(x.shape[1])


model = Encoder().eval()
program = torch.onnx.export(
    model, (torch.randn(2, 8, 16),), "quickstart.onnx", dynamic_axes={"x": {0: "batch", 1: "seq"}}
)
print(program.report)

session = onnxruntime.InferenceSession("quickstart.onnx")
for batch, seq in [(1, 1), (5, 13), (3, 100)]:
    x = torch.randn(batch, seq, 16)
    (output,) = session.run(None, {"x": x.numpy()})
    np.testing.assert_allclose(output, model(x).detach().numpy(), atol=1e-4)
    print(f"quickstart.onnx agrees with PyTorch at batch={batch}, seq={seq}")
