"""What the comparison in onnxruntime refuses, and what it must not."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import check, export
from torch.ao import quantization

from torch_onnx_ext import ExportError, ExportWarning, verify

SIZES = {"b": 2, "t": 6, "s": 6}


@contextlib.contextmanager
def symbolic(name, function):
    torch.onnx.register_custom_op_symbolic(name, function, 9)
    try:
        yield
    finally:
        torch.onnx.unregister_custom_op_symbolic(name, 9)


def test_a_mismatch_names_the_first_operator_that_differs():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.ReLU())
    with symbolic("aten::tanh", lambda g, x: g.op("Sin", x)), pytest.raises(ExportError) as caught:
        export(model, ["b 4"], SIZES)
    assert "aten::tanh in 1, on inputs [2, 4]" in str(caught.value)


def test_a_fault_at_other_sizes_only_is_found():
    def first_six(g, x):
        bounds = (g.op("Constant", value_t=torch.tensor([n])) for n in (0, 6))
        return g.op("Slice", g.op("Tanh", x), *bounds)

    with symbolic("aten::tanh", first_six), pytest.raises(ExportError, match=r"t=\d+.*shape"):
        export(torch.tanh, ["t"], SIZES)


def test_a_wrong_integer_output_is_not_put_down_to_ties():
    with symbolic("aten::neg", lambda g, x: g.op("Identity", x)), pytest.raises(ExportError):
        export(lambda x: x.neg().topk(2).indices, ["b t"], SIZES)


def test_axes_vary_independently_and_through_one_and_odd_sizes():
    sizes = [c.sizes for c in export(torch.relu, ["t s"], SIZES).report.comparisons]
    assert any(point["t"] != point["s"] for point in sizes)
    for axis in "ts":
        seen = {point[axis] for point in sizes}
        assert 1 in seen and any(size % 2 and size > 1 for size in seen)


def test_axes_are_tied_where_pytorch_needs_it():
    def model(past, new, mask):
        return torch.cat([past, new]) * mask

    report = export(model, ["s", "t", "n"], {"s": 5, "t": 2, "n": 7}).report
    assert all(len({c.sizes[axis] for c in report.comparisons}) > 1 for axis in "stn")


def test_an_axis_that_cannot_vary_is_announced():
    with pytest.warns(ExportWarning, match="No other size was found for t"):
        export(lambda x: x @ torch.ones(6, 2), ["b t"], SIZES)


def test_an_empty_example_is_filled():
    check(lambda ids: F.one_hot(ids, 10).sum(0), "t:ids", t=(0, 1, 5))


def test_ties_and_half_precision_are_not_refused():
    assert export(lambda x: (x // 3).topk(2).indices, ["b t:ids"], SIZES).report.verified
    deep = torch.nn.Sequential(*(torch.nn.Linear(16, 16) for _ in range(30))).half()
    assert export(deep, ["b 16"], SIZES, torch.Tensor.half).report.verified


def test_random_outputs_are_compared_by_shape():
    report = export(lambda x: (x + x.sigmoid().bernoulli(), x * 2), ["b t"], SIZES).report
    assert report.verified and "output.0" in report.notes[0] and "output.1" not in report.notes[0]


def test_seeded_randomness_is_refused():
    def model(x):
        torch.manual_seed(1)
        return x + torch.randn_like(x)

    with pytest.raises(ExportError, match="seed"):
        export(model, ["b t"], SIZES)


def test_an_order_that_rounded_positions_decide_is_no_mismatch():
    def model(x):
        return F.interpolate(x, size=3001, mode="linear").flatten().argsort()

    torch.manual_seed(0)
    report = torch.onnx.export(model, (torch.randn(1, 1, 2000),)).report
    assert "PyTorch's own rounding" in report.notes[0]


def find_peaks(window):
    return lambda x: (F.max_pool2d(heat := x.sigmoid(), window, 1, window // 2) == heat).nonzero()


def add_noise_beside(offset):
    """The first column is pure rounding error, and the second is stable."""
    return lambda x: torch.stack([(x.exp().log() - x) * 1e7, x + offset], -1)


@pytest.mark.parametrize(
    "model, other", [(find_peaks(3), find_peaks(9)), (add_noise_beside(0), add_noise_beside(0.5))]
)
def test_unstable_elements_do_not_excuse_stable_ones(model, other):
    x = torch.randn(1, 1, 32, 32)
    program = torch.onnx.export(other, (x,))
    with pytest.raises(ExportError, match="the output"):
        verify(model, (x,), program)


@pytest.mark.parametrize("largest", [True, False])
def test_topk_over_tied_scores(largest):
    def model(x):
        indices = x.relu().clamp(max=0.5).topk(x.size(1) // 2 + 1, largest=largest).indices
        return x.gather(1, indices)

    assert len(export(model, ["b t"], {"b": 2, "t": 300}).report.comparisons) > 2


def test_resized_uint8_image_may_be_off_by_one_level():
    def resize(x, offset=0):
        return F.interpolate(x, (48, 48), mode="bilinear", antialias=True) + offset

    x = torch.randint(250, (1, 3, 75, 113), dtype=torch.uint8)
    program = torch.onnx.export(resize, (x,), dynamic_axes={"x": [2, 3]})
    assert len(program.report.comparisons) > 2
    with pytest.raises(ExportError, match="differs"):
        verify(lambda x: resize(x, 2), (x,), program)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("has_weights", [False, True])
def test_quantization_aware_training(is_converted, has_weights):
    def make_model():
        layers = [torch.nn.Conv2d(4, 4, 3), torch.nn.ReLU(), torch.nn.Conv2d(4, 8, 3)]
        body = torch.nn.Sequential(*layers * has_weights, torch.nn.AvgPool2d(2))
        model = quantization.QuantWrapper(body)
        model.qconfig = quantization.get_default_qat_qconfig(version=0)
        model = quantization.prepare_qat(model)
        model(torch.randn(3, 4, 8, 8))
        model.apply(quantization.disable_observer).eval()
        return quantization.convert(model) if is_converted else model

    program = export(make_model(), ["b 4 8 8"], SIZES)
    assert len(program.report.comparisons) > 2
    with pytest.raises(ExportError, match="differs"):
        verify(torch.nn.Sequential(make_model(), torch.nn.Tanh()), torch.randn(2, 4, 8, 8), program)
