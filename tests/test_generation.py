"""Decoding and denoising loops: one Loop, which holds the model once."""

import pytest
import torch
import transformers
from support import assert_agrees, check, export, op_types, session_of

import torch_onnx_ext

AXES = {0: "batch", 1: "length"}
SETTINGS = dict(vocab_size=32, num_hidden_layers=2, num_attention_heads=2, initializer_range=0.5)


def create_decoder():
    config = transformers.MistralConfig(
        hidden_size=16, intermediate_size=16, num_key_value_heads=1, sliding_window=6, **SETTINGS
    )
    return transformers.MistralForCausalLM(config).eval()


def create_encoder_decoder():
    sizes = dict(d_model=16, d_ff=16, d_kv=8, num_layers=2, num_heads=2)
    config = transformers.T5Config(vocab_size=32, decoder_start_token_id=0, **sizes)
    return transformers.T5ForConditionalGeneration(config).eval()


def create_prompt(batch, length):
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, : length // 2] = 0
    return torch.randint(3, 32, mask.shape), mask


def export_generation(net, verify, **options):
    def generate(ids, mask):
        limits = dict(max_new_tokens=9, pad_token_id=0, eos_token_id=[2, 3, 4])
        return net.generate(ids, attention_mask=mask, **limits, **options)

    axes = {"ids": AXES, "mask": AXES}
    return generate, torch.onnx.export(
        generate, create_prompt(2, 5), dynamic_axes=axes, dynamo=False, verify=verify
    )


@pytest.mark.parametrize(
    "create_net, options, attention_count",
    [
        (create_decoder, {}, 4),
        (create_decoder, {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2}, 4),
        (create_decoder, {"num_beams": 3}, 4),
        (create_encoder_decoder, {"num_beams": 2}, 10),
    ],
)
def test_generate_gives_the_same_tokens(create_net, options, attention_count):
    generate, program = export_generation(create_net(), False, **options)
    assert op_types(program).count("Loop") == 1
    assert op_types(program).count("Softmax") == attention_count
    session = session_of(program)
    for sizes in [(1, 1), (1, 4), (3, 11)]:
        assert_agrees(session, generate, create_prompt(*sizes))


def test_sampling_is_verified_on_the_same_draws():
    options = dict(do_sample=True, temperature=0.7, top_k=10, top_p=0.9)
    report = export_generation(create_decoder(), True, **options)[1].report
    assert report.verified and "the same random draws" in report.notes[0]


def test_a_wrong_step_after_a_random_draw_is_found():
    torch.onnx.register_custom_op_symbolic("aten::cos", lambda g, x: g.op("Sin", x), 9)
    try:
        with pytest.raises(torch_onnx_ext.ExportError, match="differs"):
            export(lambda x: (x + torch.randn_like(x)).cos(), ["t"], {"t": 4})
    finally:
        torch.onnx.unregister_custom_op_symbolic("aten::cos", 9)


@pytest.mark.parametrize("selects_module", [False, True])
def test_a_long_constant_loop_is_a_loop_unless_it_selects_modules(selects_module):
    layers, times = [torch.nn.Linear(3, 3) for _ in range(60)], torch.linspace(1, 0, 60)

    def denoise(x):
        for index, time in enumerate(times):
            for _ in range(10):
                x = (layers[index * selects_module](x) + time).tanh() * 0.9
        return x

    assert ("Loop" in op_types(check(denoise, "b 3"))) != selects_module


def test_what_no_iteration_changes_is_computed_before_the_loop():
    def model(x, keys):
        for _ in range(x.size(0)):
            x = (x @ keys.exp()).tanh()
        return x

    program = check(model, "t 3", "3 3", t=(4, 0, 1, 7))
    assert "Exp" in [node.op_type for node in program.model.graph]


def test_a_while_loop_on_scalars_needs_no_if():
    def model(x):
        count = len(x)
        while count > 1:
            count, x = count // 2, x.sin()
        return x

    assert "If" not in op_types(check(model, "t 2", t=(6, 0, 1, 2, 33)))
