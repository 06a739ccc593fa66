"""Export time of models that branch, beside the TorchScript exporter, which follows one path."""

import argparse
import contextlib
import tempfile
import time
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from cases import Bert, Case, Vision
from common import describe_machine, print_header, print_row
from torch import nn

import torch_onnx_ext


class PaddedBlocks(nn.Module):
    """Tiny, so that the branches are all of the cost."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(8, 8, 3, padding=1) for _ in range(12))

    def forward(self, x):
        height, width = x.shape[2:]
        for index, conv in enumerate(self.convs):
            window, y = 2 + index % 3, x
            if height % window or width % window:
                y = F.pad(x, (0, -width % window, 0, -height % window), value=1.0)
            x = x + conv(y)[..., :height, :width].tanh()
        return x


BRANCHING = {
    "LongformerBase": Case(
        lambda: Bert("LongformerModel", attention_window=32), ("b t:ids",) * 2, dict(b=2, t=40), {}
    ),
    "SwinTiny": Case(
        lambda: Vision("SwinModel", "pooler_output"), ("b 3 h w",), dict(b=2, h=224, w=256), {}
    ),
    "PaddedBlocks": Case(PaddedBlocks, ("b 8 h w",), dict(b=2, h=12, w=16), {}),
}


def time_export(case: Case, model: nn.Module, is_stock: bool) -> tuple[float, Any]:
    inputs = case.inputs(case.example)
    context = torch_onnx_ext.disabled() if is_stock else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(), context:
        warnings.simplefilter("ignore")
        start = time.perf_counter()
        path = f"{directory}/m.onnx"
        program = torch.onnx.export(model, inputs, path, **case.options | {"dynamo": False})
        return time.perf_counter() - start, program


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="only models whose name contains this")
    pattern = parser.parse_args().k
    torch.set_num_threads(1)
    print(describe_machine())
    print_header("Model", "Branches", "Plugin, s", "Trace, s", "Ratio")
    for name, case in BRANCHING.items():
        if pattern in name:
            model = case.model()
            stock, _ = time_export(case, model, True)
            seconds, program = time_export(case, model, False)
            print_row(name, len(program.report.branches), seconds, stock, seconds / stock)


if __name__ == "__main__":
    main()
