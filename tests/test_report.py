"""The report, progress, and the one-line test for users."""

import io
import json
import sys

import pytest
import torch

from torch_onnx_ext import ExportWarning
from torch_onnx_ext.driver import progress
from torch_onnx_ext.testing import assert_exports

X = torch.linspace(-1, 1, 12).reshape(3, 4)
AXES = {"dynamic_axes": {"x": {0: "n"}}}


def eventful(x):
    assert 2 <= x.size(0) <= 40
    state = x[0]
    for row in x:
        state = (state + row).tanh()
    return {"<b>y</b>": torch.cat([x, x]) + (state.sin() if x.size(0) > 5 else state.cos())}


def narrow(x):
    return -x if x.size(0) % 2 else (x, x)


@pytest.fixture(scope="module")
def report():
    return torch.onnx.export(eventful, (X,), **AXES).report


def test_as_dict(report):
    found = json.loads(json.dumps(report.to_dict()))
    assert found["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 4]}]
    assert found["outputs"][0]["shape"] == ["2*n", 4] and found["ranges"] == {"n": [2, 40]}
    for kind, became in (("branches", "If"), ("loops", "Loop")):
        assert [(f["became"], "test_report.py" in f["line"]) for f in found[kind]] == [
            (became, True)
        ]
    assert {row["sizes"]["n"] > 5 for row in found["comparisons"]} == {True, False}
    assert found["verified"] and {"trace", "save", "verify"} <= found["seconds"].keys()


def test_as_text(report):
    for part in ("agrees with PyTorch", "float32[2*n, 4]", "2 to 40", "Branches", "max error"):
        assert part in str(report)


def test_as_html(report):
    assert "&lt;b&gt;y&lt;/b&gt;" in report._repr_html_() and "<b>y" not in report._repr_html_()


def test_conditions():
    with pytest.warns(ExportWarning, match="runtime") as caught:
        report = torch.onnx.export(narrow, (X,), **AXES).report
    assert len(caught) == 1 and "runtime check" in report.conditions[0].became


@pytest.mark.parametrize(
    "terminal, verbose, shown", [(True, None, True), (False, None, False), (True, False, False)]
)
def test_progress(monkeypatch, terminal, verbose, shown):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "_PATIENCE", 0)
    torch.onnx.export(torch.nn.ReLU(), (X,), verbose=verbose)
    text = stream.getvalue()
    assert ("verify" in text and text.endswith("\r\033[K")) if shown else not text


@pytest.mark.parametrize("options", [{}, {"dynamo": True, "verbose": False}])
def test_assert_exports(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    report = assert_exports(torch.nn.ReLU().eval(), (X,), dynamic_shapes=({0: "n"},), **options)
    assert len(report.comparisons) > 2 and not list(tmp_path.iterdir())


def test_assert_exports_fails():
    with pytest.raises(AssertionError, match="test_report.py"):
        assert_exports(lambda x: torch.from_numpy(x.numpy().conj() * 2), (X,), **AXES)
    with pytest.raises(AssertionError, match="runtime"):
        assert_exports(narrow, (X,), **AXES)
    assert assert_exports(narrow, (X,), allow_warnings=True, **AXES).conditions
