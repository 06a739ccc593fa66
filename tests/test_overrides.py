"""Our translations, called by PyTorch's TorchScript exporter through the adapter."""

import contextlib
import io
import subprocess
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F
from stock_exporter import create_session, export_with_torchscript, get_op_types, trace_strictly
from support import assert_agrees, op_types, run

import torch_onnx_ext
from torch_onnx_ext.operators import shape_as_tensor
from torch_onnx_ext.overrides import OPERATOR_NAMES
from torch_onnx_ext.symbolics import lookup

SIZES = [(2, 6), (3, 11), (1, 4), (4, 1), (1, 1), (2, 0), (0, 5), (0, 0)]
X = torch.randn(2, 6, 8)


def reshape_after_unflatten(x):
    y = x.unflatten(-1, (2, 4))
    return y.reshape(y.size(0) * y.size(1), 2, 4)


def assign_slice(x):
    y = x.clone()
    y[:, :, 1:3] = x[:, :, 4:6]
    return y


# Functions of a tensor of shape [batch, length, 8].
FUNCTIONS = {
    "view": lambda x: x.view(x.size(0), x.size(1), 2, 4),
    "view_inferred": lambda x: (x.view(-1, 4), x.view(x.size(0), -1, 2)),
    "view_scalar": lambda x: x.sum().view(1).view(()) + x,
    "view_as": lambda x: (x.flatten().view_as(x), x.ravel().reshape_as(x.mT)),
    "reshape_swapped": lambda x: x.reshape(x.size(1), 8, x.size(0)),
    "flatten": lambda x: (x.flatten(1), x.flatten(0, 1), x.flatten(-1)),
    "unflatten": reshape_after_unflatten,
    "unflatten_dynamic": lambda x: x.flatten(0, 1).unflatten(0, (x.size(0), x.size(1))),
    "move_axes": lambda x: (x.movedim(0, -1).swapaxes(0, 1), x.moveaxis([0, 1], [2, 0])),
    "cat": lambda x: torch.cat([torch.empty(0), (x * 9).long(), x], -2),
    "concat": lambda x: (torch.concat([x, x]), torch.concatenate([x, x], 2)),
    "stack": lambda x: [torch.stack([x, -x], dim) for dim in range(-4, 4)],
    "stack_sizes": lambda x: (x + 1, torch.stack(shape_as_tensor(x).unbind()[::-1])),
    "stack_family": lambda x: [
        stack([y, -y])
        for stack in (torch.hstack, torch.vstack, torch.dstack, torch.column_stack)
        for y in (x.sum(), x.flatten(), x[..., 0], x)
    ],
    "unbind": lambda x: x.unflatten(2, (2, 4)).unbind(-2),
    "split_static": lambda x: x.split(3, -1),
    "split_sizes": lambda x: x.split([x.size(1) // 3, x.size(1) - x.size(1) // 3], 1),
    "chunk_static": lambda x: (x.chunk(3, -1), x.chunk(5, 2)),
    "chunk_dynamic": lambda x: torch.cat([c + i for i, c in enumerate(x.chunk(3, 1))], 1),
    "tensor_split": lambda x: (x.tensor_split(4, 1), x.tensor_split([5, -2, 9], 1)),
    "tensor_split_size": lambda x: x.tensor_split([x.size(1) // 3], 1),
    "tensor_split_tensor": lambda x: x.tensor_split(torch.tensor([1, 3]), 1),
    "axis_split": lambda x: (x.hsplit([2]), x.vsplit([1]), x.dsplit(2)),
    "slice": lambda x: (x[:, 2:9], x[:, -3:], x[:, 1::2], x[:, :: x.size(0) + 1]),
    "slice_then_size": lambda x: x[:, 2:9].reshape(x.size(0), x[:, 2:9].size(1) * 8),
    "slice_floor": lambda x: x[:, -x.size(1) // 2 :],
    "narrow": lambda x: (x.narrow(1, x.size(1) // 3, x.size(1) // 2), x.narrow(2, -2, 2)),
    "select": lambda x: x.select(1, x.size(1) - 1) + x[:, -1],
    "assign_slice": assign_slice,
    "slice_scatter": lambda x: x.slice_scatter(-x[:, 1:], 1, 1).select_scatter(x[..., 0], 2, -1),
    "roll": lambda x: (x.roll((5, -1), (1, 0)), x.roll(3)),
    "rot90": lambda x: [x.rot90(k, (1, -1)) for k in range(-1, 4)],
    "unfold": lambda x: x.unfold(1, 3, 2),
    "pad": lambda x: F.pad(x, (1, -2, 0, 8 - x.size(1)), value=2.5),
    "pad_circular": lambda x: F.pad(x, (x.size(1) % 3, 2), "circular"),
    "copies": lambda x: (
        torch.view_copy(x, [-1, 4]),
        torch.slice_copy(x.narrow_copy(2, 1, 3), 1, 1),
        torch.select_copy(torch.unfold_copy(x, 2, 3, 2), 2, -1),
        torch.split_copy(x, 3, 2),
        torch.split_with_sizes_copy(x, [3, 5], 2),
        torch.unbind_copy(x, 2),
    ),
    "floor_divide": lambda x: ((x * 9).long() // -4, (x * 9).round() // 2.0),
}


@pytest.mark.parametrize("example_size", [(2, 6), (1, 9)], ids=str)
@pytest.mark.parametrize("opset", [11, 13, 20])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_override_matches_pytorch_at_every_size(name, opset, example_size):
    function = FUNCTIONS[name]
    model = export_with_torchscript(function, (torch.randn(*example_size, 8),), [(0, 1)], opset)
    onnx.checker.check_model(model)
    session, compared_count = create_session(model), 0
    for size in SIZES:
        x = torch.randn(*size, 8)
        try:
            function(x)
        except RuntimeError, IndexError:
            continue
        assert_agrees(session, function, (x,))
        compared_count += 1
    assert compared_count >= 3


@pytest.mark.parametrize("name", FUNCTIONS)
def test_override_with_static_sizes(name):
    model = export_with_torchscript(FUNCTIONS[name], (X,), [()])
    assert_agrees(create_session(model), FUNCTIONS[name], (-X,))


@pytest.mark.parametrize("name", ["unflatten", "tensor_split", "axis_split", "chunk_dynamic"])
def test_traced_module_has_dynamic_sizes(name):
    model = export_with_torchscript(trace_strictly(FUNCTIONS[name], (X,)), (X,), [(0, 1)])
    assert_agrees(create_session(model), FUNCTIONS[name], (torch.randn(3, 11, 8),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x // 2 + (x.size(0) - 5) // 2,
        lambda x: x.slice_scatter(x[:, 1::2] * 2, 1, 1, None, 2),
        lambda x: torch.column_stack([x[:, 0, 0], x[:, 0].long()]),
    ],
)
def test_overrides_apply_to_a_traced_module_without_types(function):
    model = export_with_torchscript(trace_strictly(function, (X,)), (X,), [(0,)])
    assert_agrees(create_session(model), function, (torch.randn(4, *X.shape[1:]) * 3,))


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int32, torch.half, torch.double])
@pytest.mark.parametrize("opset", [9, 20])
def test_dtypes_and_the_oldest_opset(dtype, opset):
    def function(x):
        return torch.stack(x[:, 1:].chunk(2, 2), 1).flatten(1), x.view(-1, 2).unbind(1)

    model = export_with_torchscript(function, (X.abs().to(dtype),), [(0,)], opset)
    assert_agrees(create_session(model), function, (torch.randint(2, (3, 6, 8)).to(dtype),))


def test_every_registered_name_has_a_translation():
    names = [name for name in OPERATOR_NAMES if name.startswith("aten::")]
    assert len(names) > 13 and [name for name in names if not lookup.own(name, 9)] == []


def test_static_axis_needs_no_size_computation():
    model = export_with_torchscript(lambda x: (x * 2).chunk(3, -1), (X,), [(0, 1)])
    assert get_op_types(model) == ["Mul", "Split"]


@pytest.mark.parametrize(
    "function, other_length",
    [
        (lambda x: x.unbind(1)[-1], 7),
        (lambda x: x.split(4, 1)[-1], 9),
        (lambda x: x.split(7, 1)[-1], 9),
        (lambda x: x.split(x.size(1) // 2, 1)[-1], 4),
        (lambda x: x.chunk(4, 1)[-1], 8),
        (lambda x: x.tensor_split(x.size(1) // 2, 1)[-1], 8),
    ],
)
def test_result_count_that_differs_from_the_trace_fails(function, other_length):
    session = create_session(export_with_torchscript(function, (X,), [(0, 1)]))
    assert_agrees(session, function, (torch.randn(3, 6, 8),))
    with pytest.raises(Exception, match="Split"):
        run(session, (torch.randn(2, other_length, 8),))


def test_input_of_variable_rank_uses_the_stock_symbolic():
    def function(x):
        return torch.cat([x.squeeze(0), -x.squeeze(0)], -1)

    model = export_with_torchscript(function, (X[:1],), [(0, 1)])
    for batch in (1, 3):
        assert_agrees(create_session(model), function, (torch.randn(batch, 5, 8),))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
def test_scripted_control_flow():
    class Scripted(torch.nn.Module):
        def forward(self, x):
            total = x.view(x.size(0), -1)[:, :4]
            for step in x.unbind(1):
                if step.size(0) == 2:
                    total = total + step.view(2, 2, 4).select(1, 0)
                else:
                    total = total + step[:, 2:6]
            return torch.cat([total, x.flatten(1)], 1).reshape(x.size(0), 2, -1)

    model = export_with_torchscript(torch.jit._script.script(Scripted()), (X,), [(0, 1)])
    for size in SIZES[:5]:
        assert_agrees(create_session(model), Scripted(), (torch.randn(*size, 8),))


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_quantized_input_uses_the_stock_symbolic():
    def function(x):
        quantized = torch.quantize_per_tensor(x, 0.125, 128, torch.quint8)
        return torch.cat([quantized, quantized], 1).flatten(1).dequantize().view(-1, 2)

    session = create_session(export_with_torchscript(function, (X,), [(0, 1)]))
    assert_agrees(session, function, (torch.randn(3, 5, 8),))


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "name", ["unflatten", "axis_split", "concat", "chunk_dynamic", "split_static"]
)
def test_reloaded_trace_has_dynamic_sizes(name):
    buffer = io.BytesIO(trace_strictly(FUNCTIONS[name], (X,)).save_to_buffer())
    model = export_with_torchscript(torch.jit._serialization.load(buffer), (X,), [(0, 1)])
    assert_agrees(create_session(model), FUNCTIONS[name], (torch.randn(3, 11, 8),))


def test_long_chain_of_nodes():
    def function(x):
        for _ in range(sys.getrecursionlimit() + 1):
            x = -x
        return x.flatten(1)

    session = create_session(export_with_torchscript(function, (X,), [(0, 1)]))
    assert_agrees(session, function, (torch.randn(3, 2, 8),))


def narrow_from_end(x):
    return x.narrow(1, -2, 2)


def negate_twice(g, x, *arguments, **attributes):
    return g.op("Neg", g.op("Neg", x))


@contextlib.contextmanager
def register_symbolic(name, opset):
    torch.onnx.register_custom_op_symbolic(name, negate_twice, opset)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, opset)


@pytest.mark.parametrize("user_opset, opset", [(9, 9), (9, 20), (11, 11), (13, 17)])
def test_user_symbolic_wins_until_it_is_unregistered(user_opset, opset):
    with register_symbolic("aten::narrow", user_opset):
        model = export_with_torchscript(narrow_from_end, (X,), [(0,)], opset)
    assert get_op_types(model) == ["Neg", "Neg"]
    model = export_with_torchscript(narrow_from_end, (X,), [(0,)], opset)
    assert_agrees(create_session(model), narrow_from_end, (X,))


def test_user_symbolic_for_a_newer_opset_is_not_called():
    with register_symbolic("aten::narrow", 18):
        assert get_op_types(export_with_torchscript(narrow_from_end, (X,), [(0,)], 17)) == ["Slice"]


@pytest.mark.parametrize(
    "name, function",
    [("aten::clamp_min", lambda x: x.clamp_min(0)), ("aten::softmax", lambda x: x.softmax(1))],
)
def test_user_symbolic_wins_over_a_newer_stock_symbolic_in_our_pipeline(name, function):
    with register_symbolic(name, 9):
        program = torch_onnx_ext.export(
            function, (X[0],), dynamo=False, verify=False, optimize=False
        )
    assert op_types(program) == ["Neg", "Neg"]


EXPORT_SCRIPT = """
import contextlib, hashlib, io, sys, warnings
import torch.onnx
warnings.simplefilter("ignore")
{setup}
class Model(torch.nn.Module):
    def forward(self, x):
        return x.narrow(1, -2, 2).flatten(1), x.chunk(2, 1), x.roll(1, 0).unbind(2)

def export(model):
    buffer = io.BytesIO()
    axes = dict(input_names=["x"], dynamic_axes=dict(x=[0]))
    torch.onnx.utils.export(model, (torch.ones(2, 6, 3),), buffer, **axes)
    return buffer.getvalue()

class Unsupported(torch.nn.Module):
    def forward(self, x):
        return x.rot90()

with {context}:
    model = export(Model())
    print(b"Softsign" in model, hashlib.sha256(model).hexdigest())
    try:
        export(Unsupported())
    except torch.onnx.errors.UnsupportedOperatorError as error:
        print(error)
"""
IMPORT = "import torch_onnx_ext\n"
REGISTER = """
for name in ("aten::roll", "aten::narrow"):
    torch.onnx.register_custom_op_symbolic(name, lambda g, x, *_: g.op("Softsign", x), 9)
"""


def run_python(source):
    command = [sys.executable, "-c", source]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def run_export_script(setup, context="contextlib.nullcontext()"):
    return run_python(EXPORT_SCRIPT.format(setup=setup, context=context))


def test_user_symbolic_wins_in_either_import_order():
    output = run_export_script(IMPORT + REGISTER)
    assert output.startswith("True") and output == run_export_script(REGISTER + IMPORT)


def test_disabled_gives_the_stock_file_and_errors():
    expected = run_export_script(REGISTER + "\n")  # the output has line numbers
    assert "aten::rot90" in expected
    assert run_export_script(REGISTER + IMPORT, "torch_onnx_ext.disabled()") == expected


def test_registration_imports_no_translations():
    source = """
import sys, torch_onnx_ext
print("torch" in sys.modules)
import torch.onnx
print("torch_onnx_ext.overrides" in sys.modules, "torch_onnx_ext.symbolics" in sys.modules)
"""
    assert run_python(source) == "False\nTrue False\n"
