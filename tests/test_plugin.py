"""Which calls the plugin takes, and what users bring of their own."""

import contextlib
import subprocess
import sys
import warnings

import onnx
import pytest
import torch
from support import assert_agrees, op_types, session_of
from torch import nn

import torch_onnx_ext
from torch_onnx_ext import ExportError

X = torch.linspace(-1, 1, 3 * 32).reshape(3, 32)
AXES = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@contextlib.contextmanager
def registered(name, symbolic):
    torch.onnx.register_custom_op_symbolic(name, symbolic, 9)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, 9)


@pytest.mark.parametrize(
    "options, written",
    [
        ({"dynamo": False}, ["m.onnx"]),
        ({"dynamo": False, "external_data": True}, ["m.onnx", "m.onnx.data"]),
        ({}, ["m.onnx", "m.onnx.data"]),
        ({"external_data": False}, ["m.onnx"]),
        ({"report": False, "custom_translation_table": None}, ["m.onnx", "m.onnx.data"]),
    ],
)
def test_traced_routes(tmp_path, options, written):
    model = nn.Linear(32, 32)
    program = torch.onnx.export(model, (X,), tmp_path / "m.onnx", **AXES, **options)
    assert isinstance(program, torch.onnx.ONNXProgram)
    assert program.report.exporter == "torch_onnx_ext" and program.report.verified
    assert sorted(path.name for path in tmp_path.iterdir()) == written
    assert_agrees(session_of(tmp_path / "m.onnx"), model, (torch.randn(7, 32),))


@pytest.mark.parametrize("route", ["dynamo", "program", "option", "disabled"])
def test_calls_left_to_pytorch(route):
    model = nn.ReLU().eval()
    options = {"dynamo": {"dynamo": True}, "option": {"custom_translation_table": {}}}
    given = torch.export.export(model, (X,)) if route == "program" else model
    with torch_onnx_ext.disabled() if route == "disabled" else contextlib.nullcontext():
        program = torch.onnx.export(given, (X,), verbose=False, **options.get(route, {}))
    assert type(program) is torch.onnx.ONNXProgram and program.model.producer_name == "pytorch"


def test_disabled_gives_stocks_tracer_and_then_ends(tmp_path):
    with torch_onnx_ext.disabled(), pytest.warns(DeprecationWarning):
        assert torch.onnx.export(nn.ReLU(), (X,), tmp_path / "m.onnx", dynamo=False) is None
    assert onnx.load(tmp_path / "m.onnx").producer_name == "pytorch"
    assert torch.onnx.export(nn.ReLU(), (X,)).report.verified


def test_our_options_are_not_dropped_on_the_way_to_pytorch():
    with pytest.raises(ExportError, match="has no rtol"):
        torch_onnx_ext.export(nn.ReLU(), (X,), dynamo=True, rtol=0.1)


REGISTER = """
from torch.onnx import export, register_custom_op_symbolic
register_custom_op_symbolic("aten::relu", lambda g, x: g.op("Max", x, g.op("Sub", x, x)), 9)
"""
IMPORT = "import torch_onnx_ext\n"
USE = """
import torch
program = export(torch.nn.ReLU(), (torch.randn(3),), dynamo=False)
print(program.report.verified, *(node.op_type for node in program.model.graph))
"""


@pytest.mark.parametrize("start", [IMPORT + REGISTER, REGISTER + IMPORT], ids=["first", "last"])
def test_either_import_order(start):
    done = subprocess.run([sys.executable, "-c", start + USE], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("True Sub Max\n", "")


def test_a_wrong_symbolic_is_located():
    model = nn.Sequential(nn.Linear(32, 4), Calls(lambda x: x.tanh()))
    with registered("aten::tanh", lambda g, x: g.op("Sigmoid", x)):
        with pytest.raises(ExportError) as caught:
            torch.onnx.export(model, (X,), **AXES)
    assert "aten::tanh in 1, on inputs [3, 4]" in str(caught.value)
    assert "test_plugin.py" in str(caught.value)
    assert "Tanh" in op_types(torch.onnx.export(model, (X,)))


class Leaky(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, slope):
        return torch.from_numpy(x.numpy().conj().clip(0) + slope * x.numpy().clip(None, 0))

    @staticmethod
    def symbolic(g, x, slope):
        return g.op("LeakyRelu", x, alpha_f=slope)


class Vendor(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def symbolic(g, x):
        return g.op("vendor::Twice", x).setType(x.type())


def test_symbolic_of_an_autograd_function():
    model = Calls(lambda x: Leaky.apply(x, 0.25))
    program = torch.onnx.export(model, (X,), **AXES)
    assert op_types(program) == ["LeakyRelu"]
    assert_agrees(session_of(program), model, (torch.randn(5, 32),))


def test_operator_that_onnxruntime_lacks():
    model = Calls(lambda x: {"custom": Vendor.apply(x) + 1, "plain": x.sin()})
    program = torch.onnx.export(model, (X,), custom_opsets={"vendor": 3}, **AXES)
    assert program.model.opset_imports["vendor"] == 3 and program.report.verified
    assert "Not compared: custom" in program.report.notes[0]
    alone = torch.onnx.export(Calls(lambda x: Vendor.apply(x)), (X,), **AXES).report
    assert not alone.verified and "vendor::Twice" in alone.notes[0]


@torch.library.custom_op("plugin_test::opaque", mutates_args=())
def opaque(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(x.numpy().conj() * 2)


@opaque.register_fake
def _(x):
    return torch.empty_like(x)


def test_symbolic_of_a_library_operator():
    with registered("plugin_test::opaque", lambda g, x: g.op("Add", x, x)):
        program = torch.onnx.export(Calls(opaque), (X,), **AXES)
    assert op_types(program) == ["Add"] and program.report.verified


def test_fallback_to_the_default_exporter(tmp_path, capfd):
    def unimplemented(g, x):
        raise NotImplementedError

    model = nn.Sequential(nn.Linear(32, 32), Calls(lambda x: {"y": x.tanh()}))
    with torch_onnx_ext.disabled(), pytest.warns(DeprecationWarning):  # leaves stock's log on
        torch.onnx.export(nn.ReLU(), (X,), tmp_path / "m.onnx", dynamo=False)
    with registered("aten::tanh", unimplemented):
        with pytest.raises(ExportError, match="test_plugin.py"):
            torch.onnx.export(model, (X,), dynamo=False, **AXES)
        program = torch.onnx.export(model, (X,), tmp_path / "m.onnx", **AXES)
    assert "0.weight" in program.model.graph.initializers
    assert "default exporter" in program.report.exporter and len(program.report.comparisons) > 1
    assert "no translation for aten::tanh" in program.report.notes[0]
    assert [output.name for output in program.report.outputs] == ["y"]
    assert program.report.ranges == {"batch": (0, None)}
    assert_agrees(session_of(tmp_path / "m.onnx"), model, (torch.randn(5, 32),))
    assert capfd.readouterr() == ("", "")


def test_when_no_exporter_can(tmp_path, capfd):
    with pytest.raises(ExportError, match="(?s)plugin_test::opaque.*was tried too"):
        torch.onnx.export(Calls(lambda x: opaque(x)), (X,), tmp_path / "m.onnx")
    assert not list(tmp_path.iterdir()) and capfd.readouterr() == ("", "")


def test_no_tracer_warnings(capfd):
    model = Calls(lambda x: x * int(x.shape[0]) + torch.tensor([1.0]) if len(x) > 2 else x)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.onnx.export(model, (X,), dynamo=False, **AXES)
    assert capfd.readouterr() == ("", "")


def test_a_model_that_the_tracer_cannot_run_goes_to_the_default_exporter():
    class Mapped(nn.Module):
        def forward(self, x):
            return {"norms": eval("(x * x).sum(1)", {"x": x})}

    program = torch.onnx.export(Mapped(), (torch.randn(2, 4),), dynamic_axes={"x": {0: "b"}})
    assert program.report.exporter == "PyTorch's default exporter" and program.report.verified
    assert [output.name for output in program.report.outputs] == ["norms"]
    x = torch.randn(5, 4)
    torch.testing.assert_close(program(x)[0], (x * x).sum(1))
