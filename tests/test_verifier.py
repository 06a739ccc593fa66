"""``verify_model`` on hand-written files and capture results, with no capture involved."""

import dis
import re

import onnx
import onnx.parser
import onnx_ir as ir
import pytest
import torch
import torch.nn.functional as F

from torch_onnx_ext import files
from torch_onnx_ext.control_flow.result import (
    CaptureResult,
    OperatorCall,
    RuntimeCheck,
    SourceLocation,
)
from torch_onnx_ext.passes.builder import Builder
from torch_onnx_ext.passes.write import write_graph
from torch_onnx_ext.report import Report
from torch_onnx_ext.shapes import expr
from torch_onnx_ext.shapes.graph import Check, DType
from torch_onnx_ext.signature.eager import EagerRunner
from torch_onnx_ext.signature.example import Example
from torch_onnx_ext.verification.compare import Tolerance
from torch_onnx_ext.verification.verifier import Mismatch, verify_model

N = expr.symbol("n")
X = torch.linspace(-1, 2, 6)
LOCATION = SourceLocation(__file__, 1)
DOUBLE = "(float[n] x) => (float[n] y) { y = Add(x, x) }"


def parse(text):
    header = '<ir_version: 9, opset_import: ["": 17]> graph '
    return ir.serde.deserialize_model(onnx.parser.parse_model(header + text))


def make_capture(**fields):
    builder = Builder(17)
    return CaptureResult(builder.body([], []), builder.symbols, ("y",), **fields)


@pytest.fixture
def verify(tmp_path):
    def verify(function, model, args=(X,), capture=None, **options):
        model = parse(model) if isinstance(model, str) else model
        example = Example.of(function, args, None, [value.name for value in model.graph.inputs])
        for item, value in zip(example.inputs, model.graph.inputs):
            for index, dim in enumerate(value.shape):
                if not isinstance(dim, int):
                    example.declare(item, index, dim.value)
        path, report = files.write(model, str(tmp_path / "m.onnx"), False), Report()
        runner = EagerRunner(example, 17, False)
        return report, verify_model(runner, model, path, report, capture, **options)

    return verify


def get_sizes(report, axis="n"):
    return [comparison.sizes[axis] for comparison in report.comparisons]


def test_branches_and_boundaries_are_compared(verify):
    capture = make_capture(branch_conditions=(expr.ge(N, 100), expr.eq(N, 333)))
    report, _ = verify(lambda x: x * 2, DOUBLE, capture=capture)
    assert {99, 100, 333} <= set(get_sizes(report))


def test_many_conditions_take_few_runs(verify):
    capture = make_capture(branch_conditions=tuple(expr.eq(N, size) for size in range(1, 200)))
    assert len(verify(lambda x: x * 2, DOUBLE, capture=capture)[0].comparisons) <= 16


def test_loop_gets_a_long_run(verify):
    def model(x):
        return torch.stack([x[index] * 2 for index in range(len(x))][:500])

    with pytest.raises(Mismatch, match="shape"):
        verify(model, DOUBLE, capture=make_capture(trip_counts=(N,)), tolerance=Tolerance(0, 0))


def test_preconditions_spare_rejected_runs(verify):
    sizes = []

    def model(x):
        sizes.append(len(x))
        return x * 2

    verify(model, DOUBLE, capture=make_capture(preconditions=(expr.eq(N % 3, 0),)))
    assert len(set(sizes)) > 2 and all(size % 3 == 0 for size in sizes)


IMAGE = "(float[b, 3, h, w] x) => (float[b, 3, h, w] y) { y = Add(x, x) }"


@pytest.mark.parametrize(
    "is_accepted",
    [
        lambda b, h, w: True,
        lambda b, h, w: h % 32 == w % 32 == 0,
        lambda b, h, w: h == w,
        lambda b, h, w: max(h, w) <= 224 and b <= 2,
        lambda b, h, w: h == w and h % 14 == 0,
        lambda b, h, w: h % 224 == w % 224 == 0,
    ],
)
def test_image_sizes_are_accepted_and_realistic(verify, is_accepted):
    def model(x):
        assert is_accepted(len(x), *x.shape[2:])
        return x * 2

    report, warnings = verify(model, IMAGE, (torch.rand(2, 3, 224, 224),))
    assert not warnings and max(get_sizes(report, "b")) <= 12
    assert not is_accepted(3, 113, 229) or any(
        all(size not in (1, 2, 224) for size in row.sizes.values()) for row in report.comparisons
    )
    assert all(112 <= size <= 448 for axis in "hw" for size in get_sizes(report, axis))


def test_cheap_model_is_compared_well_above_the_example(verify):
    with pytest.raises(Mismatch, match="shape"):
        verify(lambda x: x[:10] * 2, DOUBLE)


def test_sizes_are_deterministic(verify):
    first, second = (verify(lambda x: x * 2, DOUBLE)[0] for _ in range(2))
    assert first.comparisons == second.comparisons


def test_run_is_abandoned_before_a_skipped_call(verify):
    written = []

    def model(x):
        if x.shape[0] > 6:
            try:
                written.append(1)
            except BaseException:
                return x
        return x * 2

    (offset,) = (i.offset for i in dis.get_instructions(model) if i.opname == "CALL")
    capture = make_capture(skipped_calls=frozenset({(model.__code__, offset)}))
    report, _ = verify(model, DOUBLE, capture=capture)
    assert not written and max(get_sizes(report)) == 6 and len(report.comparisons) > 2


@pytest.mark.parametrize("is_announced", [True, False])
def test_failing_check_skips_the_eager_run_if_announced(verify, is_announced):
    check, builder, sizes = RuntimeCheck("n <= 6", "", LOCATION), Builder(17), []
    x = builder.param(DType.FLOAT, [N], "x")
    builder.checks.append(Check(builder.sizes([expr.ge(N, 7)]), check.message))
    graph = write_graph(builder.body([x], [builder.op("Add", x, x)]), builder.symbols, 17, ["y"])
    model = files.as_model(graph, 17, {})

    def function(x):
        sizes.append(len(x))
        return x * 2

    if is_announced:
        assert verify(function, model, capture=make_capture(checks=(check,)))[0].verified
        assert max(sizes) == 6
    else:
        with pytest.raises(Mismatch, match="n <= 6"):
            verify(function, model, capture=make_capture())


def test_blame_is_local(verify):
    builder, aten = Builder(17), torch.ops.aten
    x = builder.param(DType.FLOAT, [N], "x")
    size = builder.op("Cast", builder.sizes(N), to=1)
    scaled = builder.op("Mul", x, size)
    wrong = builder.op("Sin", scaled)
    y = builder.op("Neg", wrong)
    calls = (
        OperatorCall("aten::mul", aten.mul.Scalar, {"self": x, "other": N}, (scaled,), LOCATION),
        OperatorCall("aten::tanh", aten.tanh.default, {"self": scaled}, (wrong,), LOCATION),
        OperatorCall("aten::neg", aten.neg.default, {"self": wrong}, (y,), LOCATION),
    )
    capture = CaptureResult(builder.body([x], [y]), builder.symbols, ("y",), operator_calls=calls)
    model = files.as_model(write_graph(capture.body, builder.symbols, 17, ["y"]), 17, {})
    with pytest.raises(Mismatch, match=r"first operator to differ is aten::tanh.*\[6\]"):
        verify(lambda x: -(x * len(x)).tanh(), model, capture=capture)


@pytest.mark.parametrize("dtype, name", [(torch.float32, "float"), (torch.int32, "int32")])
def test_advised_tolerance_accepts_the_file(verify, dtype, name):
    text, x = f"({name}[6] x) => ({name}[6] y) {{ y = Abs(x) }}", torch.arange(6).to(dtype)
    with pytest.raises(Mismatch) as caught:
        verify(lambda x: x + 1, text, (x,))
    atol = float(re.search(r"atol=(\d+\.\d+)", str(caught.value))[1])
    assert verify(lambda x: x + 1, text, (x,), tolerance=Tolerance(atol=atol))[0].verified


@pytest.mark.parametrize("rtol", [0, 5e-4, 2e-3])
@pytest.mark.parametrize("atol", [0, 1e-3, 5e-3])
def test_tolerances_mean_what_they_mean_in_torch_testing(verify, rtol, atol):
    text, tolerance = DOUBLE.replace("[n]", "[6]"), Tolerance(rtol, atol)
    if torch.allclose(X * 2, X * 2.002, rtol, atol):
        assert verify(lambda x: x * 2.002, text, tolerance=tolerance)[0].verified
    else:
        with pytest.raises(Mismatch):
            verify(lambda x: x * 2.002, text, tolerance=tolerance)


@pytest.mark.parametrize(
    "nodes",
    [
        "d = Dropout(x) y = Neg(d)",
        "r = RandomNormalLike(x) s = Shape(r) e = Reshape(x, s) y = Neg(e)",
    ],
)
def test_random_node_does_not_excuse_a_deterministic_output(verify, nodes):
    text = f"(float[n] x) => (float[n] y, float[n] z) {{ {nodes} z = RandomNormalLike(x) }}"
    assert verify(lambda x: (-x, torch.randn_like(x)), text)[0].verified
    with pytest.raises(Mismatch, match="output y"):
        verify(lambda x: (x, torch.randn_like(x)), text)


def test_random_file_differs_from_a_deterministic_model(verify):
    with pytest.raises(Mismatch):
        verify(torch.relu, "(float[n] x) => (float[n] y) { y = RandomNormalLike(x) }")


def test_output_that_is_always_empty_gives_a_warning(verify):
    text = """(float[n] x) => (float[m] y) <float limit = {%d}>
        { keep = Greater(x, limit) kept = Compress(x, keep) y = Cos(kept) }"""
    _, warnings = verify(lambda x: x[x > 99].sin(), text % 99)
    assert "No value of y was compared" in warnings[0]
    with pytest.raises(Mismatch):
        verify(lambda x: x[x > 5].sin(), text % 5)


def test_loop_that_never_ends_on_a_generated_input_is_abandoned(verify):
    def model(x):
        while len(x) == 1:
            x = x + 1
        return x * 2

    assert 1 not in get_sizes(verify(model, DOUBLE)[0])


def test_invalid_offsets_never_reach_pytorch(verify):
    def model(ids, offsets):
        F.embedding_bag(ids, torch.ones(10, 3), offsets, padding_idx=0)
        assert (offsets.diff() >= 0).all() and offsets.max() <= len(ids) or pytest.fail("invalid")
        return ids

    text = "(int64[n] ids, int64[b] offsets) => (int64[n] y) { y = Identity(ids) }"
    report, warnings = verify(model, text, (torch.arange(17) % 10, torch.tensor([0, 3, 15])))
    assert not warnings and min(get_sizes(report)) < 15


@pytest.fixture
def nms():
    """An operator with the contract of torchvision's, which gives the boxes' widths."""
    with torch.library._scoped_library("contract", "FRAGMENT") as library:
        library.define("nms(Tensor boxes) -> Tensor")
        library.impl("nms", lambda boxes: boxes[:, 2] - boxes[:, 0], "CPU")
        yield lambda boxes: torch.ops.contract.nms(boxes)


def test_contract_excuses_only_the_inputs_that_violate_it(verify, nms):
    text = """(float[n, 4] x) => (float[n] y) <int64 a = {0}, int64 b = {2},
        int64[1] start = {0}, int64[1] end = {%d}> {
        low = Gather<axis = 1>(x, a) high = Gather<axis = 1>(x, b)
        width = Sub(high, low) size = Abs(width) y = Slice(size, start, end) }"""
    corners = torch.rand(40, 2)
    boxes = torch.cat([corners, corners + 0.01], 1)
    report, warnings = verify(nms, text % 1000, (boxes,))
    assert not warnings and max(get_sizes(report)) > 40
    with pytest.raises(Mismatch, match="shape"):
        verify(nms, text % 40, (boxes,))
