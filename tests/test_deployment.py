"""Other runtimes, other dtypes, and the tools that come after an export."""

import sys

import numpy as np
import onnx
import pytest
import torch
import transformers
from onnxruntime.quantization.shape_inference import quant_pre_process
from onnxruntime.transformers.optimizer import optimize_model
from support import check, export, op_types, run, session_of
from torch import nn
from torch.nn.utils import rnn

import torch_onnx_ext
from torch_onnx_ext import ExportError, ExportWarning
from torch_onnx_ext.runtimes import find_runtime

SIZES = {"b": 2, "t": 6, "s": 3}
SMALL = dict(vocab_size=600, hidden_size=32, intermediate_size=64, num_attention_heads=4)


@pytest.fixture(params=["CPUExecutionProvider", "openvino", "onnxruntime-web"])
def runtime(request):
    try:
        find_runtime(request.param)
    except ExportError as error:
        pytest.skip(str(error))
    return request.param


class Encoder(nn.Module):
    def __init__(self, attention="eager"):
        super().__init__()
        config = transformers.BertConfig(
            **SMALL, num_hidden_layers=2, attn_implementation=attention
        )
        self.net = transformers.BertModel(config, add_pooling_layer=False)

    def forward(self, ids, mask):
        return self.net(ids, mask).last_hidden_state


class Packed(nn.LSTM):
    def forward(self, x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths.clamp(max=len(x)), enforce_sorted=False)
        return rnn.pad_packed_sequence(super().forward(packed)[0])[0]


def halve_until_short(x):
    while x.size(1) > 2:
        x = x[:, ::2] * 1.5
    return x


@pytest.mark.parametrize(
    ("model", "specs"),
    [
        (Encoder().eval(), ["b t:ids", "b t:bool"]),
        (Packed(4, 3, bidirectional=True), ["t b 4", "b:counts"]),
        (halve_until_short, ["b t"]),
        (lambda x: rnn.pad_sequence([row.tanh() for row in x]), ["b t"]),
        (lambda x: torch.fft.rfft2(x).abs(), ["b t s"]),
        (lambda x: nn.functional.interpolate(x, 3, mode="bilinear", antialias=True), ["1 b t 8"]),
        (lambda x, y: (x > 0, x.half() + y.sum(), y.int()), ["b t", "b:ids"]),
    ],
)
def test_file_is_verified_in_runtime(runtime, model, specs):
    report = export(model, specs, SIZES, runtime=runtime).report
    assert len(report.comparisons) > 2
    assert runtime.lower() in report.runtime.lower() and report.runtime in str(report)


def test_runtime_detects_a_wrong_file(runtime, tmp_path):
    model, x = nn.Linear(40, 40), torch.randn(2, 40)
    torch.onnx.export(model, (x,), tmp_path / "m.onnx", dynamic_axes={"input": [0]})
    assert torch_onnx_ext.verify(model, (x,), tmp_path / "m.onnx", runtime=runtime).verified
    with pytest.raises(ExportError, match="differs"):
        torch_onnx_ext.verify(nn.Linear(40, 40), (x,), tmp_path / "m.onnx", runtime=runtime)


def test_input_that_fails_a_check_is_excluded(runtime):
    with pytest.warns(ExportWarning, match="t % 2"):
        program = export(lambda x: eval("x") if len(x) % 2 else -x, ["t"], SIZES, runtime=runtime)
    assert program.report.verified


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("openvino", r"pip install 'torch_onnx_ext\[openvino\]'"),
        ("onnxruntime-web", "npm install onnxruntime-web"),
        ("MissingExecutionProvider", "install a build"),
        ("tensorflow", "runtime must be"),
    ],
)
def test_missing_runtime_names_the_remedy(name, advice, monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "openvino", None)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ValueError, match=advice):
        export(torch.sin, ["t"], SIZES, runtime=name)


class Decoder(nn.Module):
    def __init__(self, attention):
        super().__init__()
        config = transformers.LlamaConfig(
            **SMALL, num_key_value_heads=2, num_hidden_layers=2, attn_implementation=attention
        )
        self.net = transformers.LlamaForCausalLM(config)
        self.net.model.embed_tokens.weight.data *= 20_000  # its square overflows float16

    def forward(self, ids, mask):
        return self.net(ids, mask, use_cache=False).logits


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("target", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("source", [torch.float32, torch.bfloat16])
def test_dtype_converts_the_file_only(source, target, attention):
    torch.manual_seed(0)
    model = Decoder(attention).to(source).eval()
    program = export(model, ["b t:ids", "b t:bool"], SIZES, dtype=target)
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert {parameter.dtype for parameter in model.parameters()} == {source}
    tensors = [value.const_value for value in program.model.graph.initializers.values()]
    assert {f"torch.{x.dtype.numpy().name}" for x in tensors if x.size > 1024} == {str(target)}
    ids, mask = torch.randint(600, (3, 9)), torch.ones(3, 9, dtype=torch.bool)
    (logits,) = program(ids, mask)
    assert logits.dtype == target
    torch.testing.assert_close(logits.float(), model(ids, mask).float(), atol=0.02, rtol=0)
    assert torch_onnx_ext.verify(model, (ids, mask), program).verified


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_with_control_flow(dtype):
    layer = nn.Linear(64, 64)

    def iterate(x):
        for _ in range(len(x)):
            x = layer(x).relu() if x.sum() > -1e6 else x
        return x, x.argmax(1)

    program = export(iterate, ["b 64"], SIZES, dtype=dtype)
    onnx.checker.check_model(program.model_proto, full_check=True)
    assert program(torch.randn(3, 64))[0].dtype == dtype


def test_bfloat16_program_can_be_called():
    model, x = nn.Linear(4, 2).bfloat16(), torch.randn(3, 4).bfloat16()
    torch.testing.assert_close(torch.onnx.export(model, (x,))(x)[0], model(x), atol=0.02, rtol=0)


def test_axis_named_as_expression_means_it():
    axes = {"mask": {0: "past + new"}, "past": {0: "past"}, "new": {0: "new"}}

    def join(mask, past, new):
        joined = torch.cat([past, new])
        return joined * mask if len(mask) == len(joined) else joined

    inputs = torch.ones(5), torch.randn(3), torch.randn(2)
    program = torch.onnx.export(join, inputs, dynamic_axes=axes, dynamo=False)
    assert "If" not in op_types(program) and list(program.report.ranges) == ["past", "new"]
    assert torch_onnx_ext.verify(join, inputs, program).verified
    session = session_of(program)
    assert run(session, [torch.ones(4), torch.ones(0), torch.ones(4)])[0].shape == (4,)
    with pytest.raises(Exception, match="check failed"):
        run(session, [torch.ones(1), torch.ones(2), torch.ones(4)])


def test_onnxruntime_tools_take_the_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    model, path = Encoder().eval(), tmp_path / "m.onnx"
    for parameter in model.parameters():
        parameter.data.normal_(std=0.2)
    ids, mask = torch.randint(600, (2, 7)), torch.tensor([[1] * 7, [1] * 4 + [0] * 3])
    axes = dict.fromkeys(("ids", "mask"), {0: "b", 1: "t"})
    torch.onnx.export(model, (ids, mask), path, dynamic_axes=axes, dynamo=False)
    quant_pre_process(path, tmp_path / "ready.onnx", auto_merge=True)
    optimized = optimize_model(str(path), "bert", 4, 32)
    counts = optimized.get_fused_operator_statistics()
    fused = "Attention", "EmbedLayerNormalization", "SkipLayerNormalization"
    assert [counts[name] for name in fused] == [2, 1, 4]
    optimized.save_model_to_file(str(path))
    (actual,) = run(session_of(path), [ids, mask])
    np.testing.assert_allclose(actual, model(ids, mask).detach(), atol=1e-4)


@pytest.mark.parametrize(
    ("create", "expected"),
    [
        (lambda: Encoder("eager"), {"MultiHeadAttention"}),
        (lambda: Encoder("sdpa"), {"MultiHeadAttention"}),
        (lambda: Decoder("eager"), {"MultiHeadAttention", "RotaryEmbedding"}),
        (lambda: Decoder("sdpa"), {"GroupQueryAttention", "RotaryEmbedding"}),
    ],
)
def test_target_writes_fused_operators(create, expected):
    torch.manual_seed(0)
    options = {"target": "onnxruntime", "verify": False}
    program = check(create().eval(), "b t:ids", "b t:bool", options=options)
    assert expected <= set(op_types(program)) and "Softmax" not in op_types(program)
