"""torch_onnx_ext.verify, on files that other exporters wrote."""

import io

import onnx
import pytest
import torch
from torch import nn

import torch_onnx_ext
from torch_onnx_ext import ExportError, ExportWarning, verify

pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning"
)
X = torch.linspace(-1, 1, 3 * 32).reshape(3, 32)


class Frozen(nn.Module):
    def forward(self, x):
        return x / len(x)


class Skips(nn.Module):
    def forward(self, unused, x, bias):
        return {"y": x + 2 * bias}


def stock(model, path, args=(X,), **options):
    options = {"input_names": ["in"], "dynamic_axes": {"in": {0: "n"}}, "dynamo": False} | options
    with torch_onnx_ext.disabled():
        torch.onnx.export(model.eval(), args, path, **options)
    return path


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("read", [str, onnx.load, lambda path: path])
def test_a_right_file(tmp_path, dynamo, read):
    model = nn.Linear(32, 32)
    report = verify(model, (X,), read(stock(model, tmp_path / "m.onnx", dynamo=dynamo)))
    assert report.exporter == "pytorch" and len({row.sizes["n"] for row in report.comparisons}) > 2


@pytest.mark.parametrize("read", [io.BytesIO, bytes])
def test_a_file_in_memory(tmp_path, read):
    content = stock(nn.ReLU(), tmp_path / "m.onnx").read_bytes()
    assert verify(nn.ReLU(), X, read(content)).verified


def test_a_frozen_size(tmp_path):
    with pytest.raises(ExportError, match=r"(?s)At n=\d+, the output.*test_verify_file.py"):
        verify(Frozen(), (X,), stock(Frozen(), tmp_path / "m.onnx"))


def test_other_weights_and_tolerances(tmp_path):
    model = nn.Linear(32, 2)
    path = stock(model, tmp_path / "m.onnx")
    model.bias.data += 0.01
    with pytest.raises(ExportError, match="differs"):
        verify(model, (X,), path)
    assert verify(model, (X,), path, atol=0.02).verified


def test_an_input_that_the_exporter_dropped(tmp_path):
    args, kwargs = (X[0], X), {"bias": -X}
    path = stock(
        Skips(), tmp_path / "m.onnx", args, kwargs=kwargs, input_names=None, dynamic_axes=None
    )
    assert len(onnx.load(path).graph.input) == 2
    assert verify(Skips(), args, path, kwargs=kwargs).verified


def test_our_own_program_with_derived_axes():
    def model(a, b):
        return a + b[1:]

    n, args = torch.export.Dim("n"), (X[:2], X)
    program = torch.onnx.export(model, args, dynamic_shapes=({0: n}, {0: n + 1}))
    assert len(verify(model, args, program).comparisons) > 2


def test_an_axis_that_cannot_be_varied(tmp_path):
    class Fixed(nn.Module):
        def forward(self, x):
            return x.view(3, 32)

    with pytest.warns(ExportWarning, match="No other size was found for n"):
        assert verify(Fixed(), (X,), stock(Fixed(), tmp_path / "m.onnx")).unvaried == ["n"]


def test_bad_files_and_inputs(tmp_path):
    path = stock(nn.ReLU(), tmp_path / "m.onnx")
    with pytest.raises(ExportError, match="no example input fits"):
        verify(nn.ReLU(), (X.double(),), path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(ExportError, match="truncated"):
        verify(nn.ReLU(), (X,), path)
    with pytest.raises(ExportError, match="No such file"):
        verify(nn.ReLU(), (X,), tmp_path / "none.onnx")
