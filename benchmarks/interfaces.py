"""Times each interface of the package, on one thread. Every time is a median, in seconds."""

import argparse
import functools
import io
import re
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxslim
import torch
from cases import CASES, Case
from common import describe_machine, open_session, print_header, print_row
from torch import nn

import torch_onnx_ext

Rows = Iterator[tuple[str, float]]


def encoder(layers: int = 2) -> nn.Module:
    layer = nn.TransformerEncoderLayer(64, 4, 128, batch_first=True)
    return nn.TransformerEncoder(layer, layers, enable_nested_tensor=False)


def encoder_case(layers: int) -> Case:
    return Case(lambda: encoder(layers), ("b t 64",), dict(b=2, t=16), dict(b=1, t=32))


class Recurrence(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.GRUCell(32, 32)

    def forward(self, steps):
        state, states = steps.new_zeros(steps.shape[1], 32), []
        for step in steps:
            state = self.cell(step, state)
            states.append(state)
        return torch.stack(states)


def exporter_of(case: Case) -> Callable:
    model, inputs = case.model(), case.inputs(case.example)
    return functools.partial(torch.onnx.export, model, inputs, **case.options)


def python(*args: str) -> str:
    folder = Path(__file__).parent
    done = subprocess.run([sys.executable, *args], cwd=folder, check=True, capture_output=True)
    return done.stdout.decode()


class Benchmarks:
    def __init__(self, folder: str, quick: bool) -> None:
        self.path, self.quick = f"{folder}/model.onnx", quick
        self.repeats = 1 if quick else 3
        self.cases = {"small encoder": encoder_case(2)}
        if not quick:
            self.cases["BertBase"] = CASES["BertBase"]

    def time(self, function: Callable, *args: object, **kwargs: object) -> float:
        times = []
        for _ in range(self.repeats):
            start = time.perf_counter()
            function(*args, **kwargs)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    def write_stock_file(self, case: Case) -> None:
        with torch_onnx_ext.disabled(), warnings.catch_warnings(action="ignore"):
            exporter_of(case)(self.path, dynamo=False)

    def importing(self) -> Rows:
        code = (
            "import time, torch; start = time.perf_counter(); "
            "import torch_onnx_ext; print(time.perf_counter() - start)"
        )
        times = [float(python("-c", code)) for _ in range(self.repeats)]
        yield "`import torch_onnx_ext`, after `import torch`", statistics.median(times)

    def export(self) -> Rows:
        tiny = Case(lambda: nn.Sequential(nn.Linear(8, 8), nn.ReLU()), ("b 8",), {"b": 2}, {})
        yield "export of a tiny model, warm", self.time(exporter_of(tiny), self.path)
        for name, case in self.cases.items():
            export = exporter_of(case)
            yield f"{name}: export to a path", self.time(export, self.path)
            yield f"{name}: export to one file", self.time(export, self.path, external_data=False)
            yield f"{name}: export to a buffer", self.time(lambda e=export: e(io.BytesIO()))
            yield f"{name}: export with no file", self.time(export)

    def tools(self) -> Rows:
        """On the file that PyTorch's tracer writes; ``verify`` on ours, which must pass."""
        for name, case in self.cases.items():
            self.write_stock_file(case)
            proto = onnx.load(self.path)
            yield f"{name}: `infer_shapes`", self.time(torch_onnx_ext.infer_shapes, proto)
            yield f"{name}: `simplify`", self.time(torch_onnx_ext.simplify, proto)
            copies = [onnx.load(self.path) for _ in range(self.repeats)]  # it may work in place
            yield f"{name}: `onnxslim.slim`", self.time(lambda c=copies: onnxslim.slim(c.pop()))
            export = exporter_of(case)
            export(self.path)
            yield f"{name}: `verify`", self.time(torch_onnx_ext.verify, *export.args, self.path)

    def commands(self) -> Rows:
        command = functools.partial(self.time, python, "-m", "torch_onnx_ext")
        yield "`python -c 'import torch'`", self.time(python, "-c", "import torch")
        yield (
            "`export` command, one layer",
            command("export", "torch.nn:GELU", "input:float32[batch,64]", "-o", self.path),
        )
        for name, case in self.cases.items():
            self.write_stock_file(case)
            yield f"{name}: `shapes` command", command("shapes", self.path)
            yield (
                f"{name}: `simplify` command",
                command("simplify", self.path, "-o", f"{self.path}.simple"),
            )

    def scaling(self) -> Rows:
        layers = 1 if self.quick else 10
        few, many = (self.time(exporter_of(encoder_case(n))) for n in (layers, 10 * layers))
        yield f"export of {layers} encoder layers", few
        yield f"export of {10 * layers} encoder layers ({many / few:.1f} times as long)", many

    def loop(self) -> Rows:
        case = Case(Recurrence, ("t b 32",), dict(t=5, b=2), dict(t=2000, b=1))
        export = exporter_of(case)
        yield "export of a looped GRU cell", self.time(export, self.path)
        model, (steps,) = export.args[0], case.inputs(case.other)
        run = functools.partial(open_session(self.path).run, None, {"in0": steps.numpy()})
        with torch.no_grad():
            np.testing.assert_allclose(run()[0], model(steps).numpy(), atol=1e-4)
            eager = self.time(model, steps)
        yield "2,000 steps of it in PyTorch", eager
        yield "2,000 steps of it in onnxruntime", self.time(run)


def main() -> None:
    groups = ("importing", "export", "tools", "commands", "scaling", "loop")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help=f"a pattern that selects among {', '.join(groups)}")
    parser.add_argument("--quick", action="store_true", help="small models only, timed once")
    options = parser.parse_args()

    torch.set_num_threads(1)
    exporter_of(encoder_case(1))()  # pays for the imports of a first export
    print(describe_machine())
    print_header("What", "Seconds")
    with tempfile.TemporaryDirectory() as folder:
        benchmarks = Benchmarks(folder, options.quick)
        for group in groups:
            for row in getattr(benchmarks, group)() if re.search(options.k, group) else ():
                print_row(*row)


if __name__ == "__main__":
    main()
