"""Every argument of torch.onnx.export keeps its meaning, and a bad one is named at once."""

import io
import os
import tracemalloc
from collections import UserDict

import onnx
import pytest
import torch
from support import assert_agrees, op_types, session_of
from torch import nn
from torch.export import Dim
from torch.onnx import TrainingMode

import torch_onnx_ext
from torch_onnx_ext import ExportError, ExportWarning, files
from torch_onnx_ext.support import torch_adapter

X = torch.linspace(-1, 1, 3 * 32).reshape(3, 32)
AXES = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}


def net():
    return nn.Sequential(
        nn.Linear(32, 32), nn.BatchNorm1d(32), nn.Dropout(), nn.Linear(32, 2)
    ).eval()


def shapes(tensors):
    return {tensor.name: tensor.shape for tensor in tensors}


class Pair(nn.Module):
    def forward(self, x, y):
        return torch.cat([x, y])


@pytest.mark.parametrize("convert", [str, os.fsencode, lambda path: path])
def test_paths(tmp_path, convert):
    model, path = net(), tmp_path / "mod èle.onnx"
    torch.onnx.export(model, X, convert(path), **AXES)
    assert_agrees(session_of(path), model, (torch.randn(5, 32),))


@pytest.mark.parametrize("dynamo", [{}, {"dynamo": False}])
def test_file_object(dynamo):
    program = torch.onnx.export(net(), (X,), file := io.BytesIO(), **dynamo)
    assert onnx.load_from_string(file.getvalue()) == program.model_proto


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.float64])
def test_one_file_is_a_conventional_protobuf(tmp_path, dtype):
    path = tmp_path / "m.onnx"
    program = torch.onnx.export(net().to(dtype), (X.to(dtype),), path, dynamo=False)
    onnx.checker.check_model(path, full_check=True)
    assert onnx.load(path) == program.model_proto
    assert path.stat().st_size == program.model_proto.ByteSize()


def test_one_file_is_streamed(tmp_path):
    model = torch.onnx.export(nn.Embedding(4096, 512), (torch.tensor([1]),), verify=False).model
    tracemalloc.start()
    files.write(model, str(tmp_path / "m.onnx"), external=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < (tmp_path / "m.onnx").stat().st_size / 8


def test_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ONE_FILE_LIMIT", 2000)
    torch.onnx.export(model := net(), (X,), tmp_path / "m.onnx", dynamo=False)
    assert sorted(os.listdir(tmp_path)) == ["m.onnx", "m.onnx.data"]
    assert_agrees(session_of(tmp_path / "m.onnx"), model, (X,))
    with pytest.raises(ExportError, match="needs a path"):
        torch.onnx.export(model, (X,), io.BytesIO(), dynamo=False)


def test_program_runs_and_saves(tmp_path):
    model, x = net(), torch.randn(32, 6).T
    program = torch.onnx.export(model, (X,), tmp_path / "first.onnx", **AXES)
    for path in tmp_path.iterdir():
        path.unlink()
    for (got,) in (program(x), program(input=x), program(x=x)):
        torch.testing.assert_close(got, model(x))
    with pytest.raises(ExportError, match="the example holds"):
        program(wrong=x)
    for external in (False, True):
        program.save(tmp_path / "m.onnx", external_data=external)
        assert_agrees(session_of(tmp_path / "m.onnx"), model, (x,))


@pytest.mark.parametrize("stock", [{}, {"export_modules_as_functions": True}])
def test_without_params(stock):
    model = nn.Linear(32, 2)
    program = torch.onnx.export(model, (X,), export_params=False, dynamo=False, **stock)
    assert [value.name for value in program.model.graph.inputs] == ["input", "weight", "bias"]
    assert not program.model.graph.initializers
    torch.testing.assert_close(program(X, model.weight, model.bias)[0], model(X))


def test_initializers_as_inputs():
    model = nn.Linear(32, 2)
    program = torch.onnx.export(model, (X,), keep_initializers_as_inputs=True)
    assert set(program.model.graph.initializers) == {"weight", "bias"}
    feed = {"input": X.numpy(), "weight": torch.zeros(2, 32).numpy()}
    assert (session_of(program).run(None, feed)[0] == model.bias.detach().numpy()).all()


@pytest.mark.parametrize(
    "mode, was_training, drops",
    [
        ("EVAL", True, False),
        ("TRAINING", False, True),
        ("PRESERVE", True, True),
        ("PRESERVE", False, False),
    ],
)
def test_training(mode, was_training, drops):
    model = nn.Dropout().train(was_training)
    program = torch.onnx.export(model, (X,), training=getattr(TrainingMode, mode), dynamo=False)
    assert bool((program(X)[0] == 0).any()) == drops and model.training == was_training


@pytest.mark.parametrize("option", ["do_constant_folding", "optimize"])
@pytest.mark.parametrize("on", [True, False])
def test_folding(option, on):
    model = nn.Sequential(nn.Conv1d(3, 2, 1), nn.BatchNorm1d(2))
    program = torch.onnx.export(model, (X[None],), **{option: on})
    assert ("BatchNormalization" in op_types(program)) != on and program.report.verified


def test_verify_and_verbose(capsys):
    assert not torch.onnx.export(net(), (X,), verify=False, verbose=True).report.verified
    assert "not verified" in capsys.readouterr().out


@pytest.mark.parametrize("opset", [9, 13, 17, 21, None])
def test_opset(opset):
    program = torch.onnx.export(net(), (X,), opset_version=opset, **AXES)
    assert program.model.opset_imports[""] == (opset or torch_adapter.default_opset())


def test_modules_as_functions():
    model = net()
    program = torch.onnx.export(
        model, (X,), export_modules_as_functions={nn.Linear}, dynamo=False, **AXES
    )
    assert all(function.name.startswith("Linear") for function in program.model.functions.values())
    assert program.model.functions and program.report.verified
    assert_agrees(session_of(program), model, (torch.randn(5, 32),))


def test_dynamic_axes_as_lists():
    axes = {"x": [0], "y": {0: "rows"}}
    report = torch.onnx.export(
        net(), (X,), input_names=["x"], output_names=["y"], dynamic_axes=axes
    ).report
    assert shapes(report.inputs + report.outputs) == {
        "x": ["x_dynamic_axes_1", 32],
        "y": ["rows", 2],
    }


def test_dynamic_axes_with_names_from_the_code():
    report = torch.onnx.export(
        net(), (X,), dynamic_axes={"input": {-2: "n"}, "output": {0: "n"}}
    ).report
    assert shapes(report.inputs + report.outputs) == {"input": ["n", 32], "output": ["n", 2]}


N = Dim("n", min=2, max=9)


@pytest.mark.parametrize(
    "spec, x, y",
    [
        ({"x": {0: N}, "y": None}, ["n", 32], [7, 32]),
        (({0: N}, {0: Dim("m")}), ["n", 32], ["m", 32]),
        ([(N, None), [2 * N + 1, Dim.STATIC]], ["n", 32], ["2*n + 1", 32]),
        ({"x": None, "y": {0: N + 1}}, [3, 32], ["n + 1", 32]),
        ({"x": {0: "a"}, "y": {0: "b"}}, ["a", 32], ["b", 32]),
        ({"x": {0: Dim.DYNAMIC}, "y": {0: Dim.AUTO}}, ["x_dim0", 32], ["y_dim0", 32]),
        ({"x": {0: Dim.AUTO, 1: Dim.AUTO}, "y": None}, ["x_dim0", 32], [7, 32]),
    ],
)
def test_dynamic_shapes(spec, x, y):
    program = torch.onnx.export(Pair(), (X, torch.randn(7, 32)), dynamic_shapes=spec)
    assert shapes(program.report.inputs) == {"x": x, "y": y}
    inputs = torch.randn(3 if x[0] == 3 else 4, 32), torch.randn(7 if y[0] == 7 else 9, 32)
    assert_agrees(session_of(program), Pair(), inputs)


@pytest.mark.parametrize("dim", [N, Dim.DYNAMIC(min=2, max=9)])
def test_ranges_are_kept(dim):
    report = torch.onnx.export(net(), (X,), dynamic_shapes=({0: dim},)).report
    assert list(report.ranges.values()) == [(2, 9)]
    assert all(2 <= size <= 9 for row in report.comparisons for size in row.sizes.values())


def test_nested_dynamic_shapes():
    def model(parts, table):
        return torch.cat([*parts, table["k"]])

    spec = {"parts": [{0: "a"}, None], "table": {"k": {0: "b"}}}
    report = torch.onnx.export(
        model, ([X, X],), kwargs={"table": {"k": X}}, dynamic_shapes=spec
    ).report
    assert shapes(report.inputs) == {"parts.0": ["a", 32], "parts.1": [3, 32], "table.k": ["b", 32]}


def test_shapes_collection():
    collection, y = torch.export.ShapesCollection(), X.clone()
    collection[y] = {0: N}
    report = torch.onnx.export(Pair(), (X, y), dynamic_shapes=collection).report
    assert shapes(report.inputs) == {"x": [3, 32], "y": ["n", 32]}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("how", ["script", "trace"])
def test_script_module(how):
    model = net()
    scripted = torch.jit.script(net().train()) if how == "script" else torch.jit.trace(model, X)
    scripted.load_state_dict(model.state_dict())
    program = torch.onnx.export(scripted, (X,), dynamo=False, **AXES)
    assert_agrees(session_of(program), model, (torch.randn(5, 32),))
    assert "3.bias" in program.model.graph.initializers
    assert all(module.training == (how == "script") for module in scripted.modules())


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = nn.Buffer(torch.zeros(()))

    def forward(self, x):
        return x + self.calls.add_(1)


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script")
@pytest.mark.filterwarnings("ignore")
def test_script_module_keeps_its_buffers():
    scripted = torch.jit.script(Counter())
    with pytest.warns(torch_onnx_ext.ExportWarning, match="changes calls"):
        program = torch.onnx.export(scripted, (X,), dynamo=False)
    assert scripted.calls == 0 and torch.equal(program(X)[0], X + 1)


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"dynamic_axes": {"x": {2: "n"}}}, "axis 2 is out of range for x"),
        ({"dynamic_axes": {"x": "n"}}, "must be a dict or a list"),
        ({"dynamic_axes": {"x": {0: 1}}}, "with strings"),
        ({"dynamic_shapes": ({0: N, 1: N},)}, "their own names"),
        ({"dynamic_axes": [0]}, "must be a dict"),
        ({"dynamic_shapes": {"z": None}}, "the key 'z'"),
        ({"dynamic_shapes": (None, None)}, "2 entries for 1"),
        ({"dynamic_shapes": {"x": 3}}, "dynamic_shapes"),
        ({"dynamic_shapes": N}, "dynamic_shapes"),
        ({"dynamic_shapes": ({0: 2.5},)}, "dynamic_shapes"),
        ({"dynamic_shapes": ({1: N},)}, r"outside \[2, 9\]"),
        ({"input_names": "x"}, "list of strings"),
        ({"output_names": ["x"]}, "both an input and an output"),
        ({"opset_version": 3}, "opset_version must be"),
        ({"training": True}, "TrainingMode"),
        ({"rtol": -1}, "negative"),
        ({"kwargs": [X]}, "kwargs must be"),
        ({"check_inputs": [(X.long(),)]}, "check_inputs"),
        ({"f": "no/such/folder/m.onnx"}, "does not exist"),
        ({"f": "."}, "is a folder"),
        ({"f": io.StringIO()}, "writing bytes"),
        ({"f": 3}, "must be a path"),
    ],
)
def test_bad_argument_raises_before_the_model_runs(options, cause):
    def model(x):
        pytest.fail("the model ran")

    with pytest.raises(ExportError, match=cause):
        torch_onnx_ext.export(model, (X,), **{"input_names": ["x"]} | options)


def test_lazy_module_is_left_lazy():
    with pytest.raises(ExportError, match="weight is still lazy"):
        torch.onnx.export(model := nn.LazyLinear(2), (X,))
    assert model.has_uninitialized_params()


def test_misspelt_key_is_named_ahead_of_other_faults():
    with pytest.raises(ExportError, match="Did you mean 'x'"):
        torch.onnx.export(
            lambda x: torch.from_numpy(x.numpy().conj() * 2), (X,), dynamic_axes={"xs": [0]}
        )


@pytest.mark.parametrize("export", [torch.onnx.export, torch_onnx_ext.export])
def test_unknown_option(export):
    with pytest.raises(TypeError, match="unexpected keyword argument 'opset'"):
        export(net(), (X,), opset=17)


def scale(x, n=2, mode="sum"):
    return x * n if mode == "sum" else x


def subtract(a=None, b=None):
    return a - b


@pytest.mark.parametrize(
    "options, message",
    [
        ({"input_names": ["x", "learned_0"]}, "not used: learned_0"),
        (AXES | {"dynamic_axes": {"x": [0], "mask": [0]}}, "the key 'mask'"),
    ],
)
def test_unused_names_give_one_warning(options, message):
    with pytest.warns(ExportWarning, match=message) as caught:
        report = torch.onnx.export(net(), (X,), **options).report
    assert len(caught) == 1 and [item.name for item in report.inputs] == ["x"]


@pytest.mark.parametrize("dynamo, first", [({}, "b"), ({"dynamo": False}, "a")])
def test_input_names_follow_the_order_of_pytorch(dynamo, first):
    kwargs = {"b": X[:1], "a": X}
    report = torch.onnx.export(subtract, (), kwargs=kwargs, input_names=["p", "q"], **dynamo).report
    assert shapes(report.inputs)["p"] == list(kwargs[first].shape)


def test_input_names_that_swap_keywords_give_a_warning():
    with pytest.warns(ExportWarning, match="the argument b is named a"):
        program = torch.onnx.export(
            subtract, (), kwargs={"b": X[:1], "a": X}, input_names=["a", "b"]
        )
    assert shapes(program.report.inputs) == {"a": [1, 32], "b": [3, 32]}


def test_number_listed_by_its_own_name_is_an_input():
    program = torch.onnx.export(
        lambda x, n, y: x * n + y, (X, 2, X), input_names=["x", "n"], dynamo=False
    )
    assert shapes(program.report.inputs) == {"x": [3, 32], "n": [], "y": [3, 32]}


def test_one_label_on_axes_of_different_sizes():
    axes = {"x": {0: "n"}, "y": {0: "n"}}
    program = torch.onnx.export(Pair(), (X, X[:2]), dynamic_axes=axes)
    assert shapes(program.report.inputs) == {"x": ["n", 32], "y": ["n_1", 32]}
    assert_agrees(session_of(program), Pair(), (X[:1], X))


@pytest.mark.parametrize(
    "spec", [(None, Dim.DYNAMIC), {"x": {0: N}, "n": Dim.AUTO}, {"x": None, "n": "count"}]
)
def test_dynamic_integer_is_an_input(spec):
    program = torch.onnx.export(scale, (X, 3), dynamic_shapes=spec)
    assert shapes(program.report.inputs)["n"] == []
    assert torch.equal(program(X, 5)[0], X * 5)


def test_only_the_declared_integers_are_inputs():
    def model(factors, x):
        return x * factors[0] + factors[1]

    spec = ([None, Dim.DYNAMIC], {0: N})
    program = torch.onnx.export(model, ([2, 3], X), dynamic_shapes=spec, input_names=["k", "data"])
    assert shapes(program.report.inputs) == {"k": [], "data": ["n", 32]}
    assert torch.equal(program([2, 7], X)[0], X * 2 + 7)


@pytest.mark.parametrize(
    "call, message",
    [((X, 7), "n is 7"), ((X,), "n is 2"), ((X, 3, "none"), "mode is 'none'")],
)
def test_check_inputs_must_have_the_constants_of_the_example(call, message):
    with pytest.raises(ExportError, match=rf"check_inputs\[0\]: {message}"):
        torch_onnx_ext.export(scale, (X, 3), check_inputs=[call])
    program = torch_onnx_ext.export(scale, (X, 3), check_inputs=[(-X, 3, "sum")])
    with pytest.raises(ExportError, match=message):
        torch_onnx_ext.verify(scale, (X, 3), program, check_inputs=[call])


def test_check_inputs_with_a_different_nested_number():
    with pytest.raises(ExportError, match=r"options\.n is 7"):
        torch_onnx_ext.export(
            lambda options, x: x * options["n"], ({"n": 3}, X), check_inputs=[({"n": 7}, X)]
        )


def test_program_rejects_another_constant():
    program = torch.onnx.export(scale, (X, 3))
    assert torch.equal(program(X, 3)[0], program(X)[0])
    with pytest.raises(ExportError, match="n is 4"):
        program(X, 4)


def test_dynamic_shapes_tuple_follows_the_signature():
    kwargs = {"b": X[:1], "a": X}
    report = torch.onnx.export(subtract, (), kwargs=kwargs, dynamic_shapes=({0: "n"}, None)).report
    assert shapes(report.inputs) == {"a": ["n", 32], "b": [1, 32]}


def test_dropout_switched_on_in_an_eval_model():
    model = net()
    model[2].train()
    with pytest.warns(ExportWarning, match="training mode of the submodules 2,"):
        program = torch.onnx.export(model, (X,))
    assert "they are random" in program.report.notes[0]
    assert torch_onnx_ext.verify(model, (X,), program).verified
    for options in ({"dynamo": False}, {"training": TrainingMode.EVAL}):
        program = torch.onnx.export(model, (X,), **options)
        assert not program.report.notes


def test_training_mode_without_effect_gives_no_warning():
    model = net()
    model[3].train()
    assert torch.onnx.export(model, (X,)).report.verified


@pytest.mark.filterwarnings("ignore:Weight .*num_batches_tracked")
def test_weights_can_be_replaced_without_optimization():
    model = net()
    program = torch.onnx.export(model, (X,), optimize=False)
    assert [value.name for value in program.model.graph.inputs] == ["input"]
    for weight in model.state_dict().values():
        if weight.is_floating_point():
            weight.uniform_(0.5, 2)
    program.apply_weights(model.state_dict())
    torch.testing.assert_close(program(X)[0], model(X))


@pytest.mark.parametrize(
    "wrap", [lambda d: {"args": d}, lambda d: {"args": (d,)}, lambda d: {"kwargs": d}]
)
def test_user_dict_is_taken_like_a_dict(wrap):
    program = torch.onnx.export(subtract, **wrap(UserDict(a=X, b=X[:1])))
    assert shapes(program.report.inputs) == {"a": [3, 32], "b": [1, 32]}
    assert torch.equal(program(UserDict(a=-X, b=X[:1]))[0], -X - X[:1])
