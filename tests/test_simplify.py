"""Simplified graphs, against what onnxruntime computes from the originals."""

import numpy as np
import onnx
import onnx_ir
import onnxruntime
import pytest
from test_inference import (
    RandomGraph,
    assert_dimensions_hold,
    dimensions,
    feeds,
    parse,
    runs,
    session,
)

from torch_onnx_ext.tools import infer_shapes, simplify


def check_outputs(seed):
    model = RandomGraph(seed).model()
    points = list(runs(model))
    lean = simplify(model)
    if not points:
        return 0
    runner, names = session(lean), [value.name for value in model.graph.output]
    for sizes, tensors in points:
        results = dict(zip(names, runner.run(names, feeds(model, sizes))))
        for name, result in results.items():
            np.testing.assert_array_equal(result, tensors[name], f"{name} at {sizes}", strict=True)
        assert_dimensions_hold(lean, sizes, results)
    return len(points)


def test_random_graphs():
    assert sum(map(check_outputs, range(1000, 1250))) > 1000


def compare(model, points):
    """The simplified model's operators, once its outputs have matched at these sizes."""
    lean = simplify(model)
    onnx.checker.check_model(lean, full_check=True)
    before, after = session(model), session(lean)
    for sizes in points:
        inputs = feeds(model, sizes)
        for found, expected in zip(after.run(None, inputs), before.run(None, inputs), strict=True):
            np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6, strict=True)
    return [node.op_type for node in lean.graph.node]


GRID = [{"b": b, "t": t} for b in (0, 1, 3) for t in (0, 1, 5)]
ROTARY = """g (float[b, 2, t, 8] x, float[ANGLES, 4] f, float[ANGLES, 4] other)
    => (float[b, 2, t, 8] y)
    <int64[1] zero = {0}, int64[1] four = {4}, int64[1] end = {99}, int64[1] last = {-1}> {
    angles = Concat<axis=-1>(f, f)  c = Cos(angles)  s = Sin(angles)
    x1 = Slice(x, zero, four, last)  x2 = Slice(x, four, end, last)
    minus = Neg(x2)  rotated = Concat<axis=3>(minus, x1)
    straight = Mul(x, c)  crossed = Mul(s, rotated)  y = Add(straight, crossed) }"""
SLICES = "x1 = Slice(x, zero, four, last)  x2 = Slice(x, four, end, last)"


@pytest.mark.parametrize(
    ("angles", "edit", "opset", "fused"),
    [
        ("t", ("", ""), 23, True),
        ("b, 1, t", ("", ""), 23, True),
        ("1, 1, 1", ("", ""), 23, True),
        ("t", (SLICES, "x1, x2 = Split<axis=-1, num_outputs=2>(x)"), 23, True),
        ("t", ("", ""), 22, False),
        ("2, t", ("", ""), 23, False),
        ("t", ("(f, f)", "(f, other)"), 23, False),
        ("t", ("(minus, x1)", "(x1, minus)"), 23, False),
        ("t", ("Neg(x2)", "Neg(x1)"), 23, False),
    ],
)
def test_rotary_embedding(angles, edit, opset, fused):
    model = parse(ROTARY.replace("ANGLES", angles).replace(*edit), opset)
    assert ("RotaryEmbedding" in compare(model, GRID)) == fused


@pytest.mark.parametrize("repeated", [True, False])
def test_rotary_embedding_from_a_table(repeated):
    lookup = "n = Shape<start=2, end=3>(x)  angles = Slice(table, zero, n)"
    model = parse(
        ROTARY.replace("ANGLES", "t").replace("angles = Concat<axis=-1>(f, f)", lookup), 23
    )
    table = np.arange(16 * 8, dtype=np.float32).reshape(16, 8)
    table = table % 4 + table // 8 if repeated else table
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    assert ("RotaryEmbedding" in compare(model, GRID)) == repeated


RMS = """g (float[b, t, 4] x) => (float[b, t, 4] y)
    <float two = {2}, float small = {0.01}, int64[1] axes = {-1}, float[4] w = {1, -2, 3, 4}> {
    square = Pow(x, two)  mean = ReduceMean(square, axes)  sum = Add(mean, small)  root = Sqrt(sum)
    inverse = Reciprocal(root)  unit = Mul(x, inverse)  y = Mul(w, unit) }"""


@pytest.mark.parametrize(
    ("edit", "fused"),
    [
        (("", ""), True),
        (("Mul(x, inverse)", "Div(x, root)"), True),
        (("Pow(x, two)", "Mul(x, x)"), True),
        (("Mul(x, inverse)", "Div(x, inverse)"), False),
        (("two = {2}", "two = {4}"), False),
        (("axes = {-1}", "axes = {1}"), False),
    ],
)
def test_rms_norm(edit, fused):
    ops = compare(parse(RMS.replace(*edit), 23), GRID)
    assert ops == ["RMSNormalization"] if fused else "RMSNormalization" not in ops


@pytest.mark.parametrize(
    "nodes",
    [
        "big = Mul(huge, huge)  y = Add(big, n)",
        "big = Mul(huge, n)  y = Mul(big, huge)",
        "small = Less(n, one)  low = Neg(huge)  y = Where(small, huge, low)",
        "a = Cast<to=1>(n)  b = Mul(a, rate)  y = Cast<to=7>(b)",
        "a = Mul(n, odd)  b = Cast<to=1>(a)  y = Cast<to=7>(b)",
    ],
)
def test_wrapping_and_rounding_are_kept(nodes):
    model = parse(f"""g (float[t] x) => (int64[1] y) <int64[1] one = {{1}}, float rate = {{11025}},
        int64 odd = {{11025}}, int64[1] huge = {{9000000000000000001}}>
        {{ n = Shape(x) {nodes} }}""")
    before, after = session(model), session(simplify(model))
    for length in (0, 1, 16001):
        inputs = feeds(model, {"t": length})
        assert after.run(None, inputs) == before.run(None, inputs)


@pytest.mark.parametrize("name", ["batch size", "N", "lambda", "a::b", "t + 1", "exit(1)", "min"])
def test_odd_axis_names(name):
    model = parse("""g (float[b, t] x) => (float[?] y, float[?, ?] same) <int64[1] rest = {-1}>
        { twice = Concat<axis=0>(x, x)  y = Reshape(twice, rest)  same = Relu(x) }""")
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = name
    compare(model, [{name: 3, "t": 2}, {name: 0, "t": 5}])
    flat, same = map(dimensions, simplify(model).graph.output)
    assert same == [name, "t"]
    assert eval(flat[0].replace(name, "3"), {"t": 5}) == 30


def test_local_functions_are_inlined():
    functions = """<domain: "local", opset_import: ["": 18]>
        double <along: int = 0> (a) => (b) { b = Concat<axis: int = @along>(a, a) }
        <domain: "local", opset_import: ["": 18, "local": 1]>
        maybe <side> (a, c) => (b) { b = If(c) <
            then_branch = yes () => (r) { r = local.double<along: int = @side>(a) },
            else_branch = no () => (r) { n = Neg(a)  r = local.double<along: int = @side>(n) }> }"""
    source = """g (float[b, t] x, bool c) => (float[?, ?] y)
        { tall = local.double(x)  y = local.maybe<side=1>(tall, c) }"""
    model = parse(source, functions=functions)
    assert compare(model, GRID) == ["Concat", "If"]
    for transform in (infer_shapes, simplify):
        assert dimensions(transform(model).graph.output[0]) == ["2*b", "2*t"]


def test_scan():
    model = parse("""g (float[b, t] x, float[b] start) => (float[?] last, float[?, ?] all) {
        last, all = Scan<num_scan_inputs=1, scan_input_axes=[1], body = step (state, item)
            => (next, pair) { next = Add(state, item)  pair = Concat<axis=0>(next, item) }
        >(start, x) }""")
    assert compare(model, [{"b": 1, "t": 1}, {"b": 3, "t": 4}]) == ["Scan"]
    last, stacked = map(dimensions, infer_shapes(model).graph.output)
    assert (last, stacked[0]) == (["b"], "t")


def test_outputs_that_no_node_computes():
    model = parse("""g (float[b, t] x) => (float[b, t] x, float[2] w, float[b, t] y, float[b, t] z)
        <float[2] w = {1, 2}> { y = Identity(x)  z = Identity(y) }""")
    inputs = feeds(model, {"b": 2, "t": 3})
    w, *copies = session(simplify(model)).run(["w", "x", "y", "z"], inputs)
    assert w.tolist() == [1, 2]
    np.testing.assert_array_equal(copies, [inputs["x"]] * 3)


def test_an_input_with_a_default_can_still_be_fed():
    model = parse(
        "g (float[2] x, float[2] w) => (float[2] y) <float[2] w = {1, 1}> {y = Mul(x, w)}"
    )
    assert compare(model, [{}]) == ["Mul"]
    assert session(simplify(model)).run(None, {"x": np.ones(2, np.float32)})[0].tolist() == [1, 1]


def test_external_weights_stay_in_their_file(tmp_path):
    model = parse("g (float[b, 64] x) => (float[?, ?] y) { i = Identity(w)  y = MatMul(x, i) }")
    weight = np.arange(64 * 32, dtype=np.float32).reshape(64, 32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True)
    lean = simplify(onnx_ir.load(tmp_path / "model.onnx"))
    assert isinstance(lean.graph.initializers["w"].const_value, onnx_ir.ExternalTensor)
    np.testing.assert_array_equal(lean.graph.initializers["w"].const_value.numpy(), weight)
    # A ModelProto does not say which folder its data is in.
    unloaded = simplify(onnx.load(tmp_path / "model.onnx", load_external_data=False))
    assert dimensions(unloaded.graph.output[0]) == ["b", 32]
    assert unloaded.graph.initializer[0].data_location == onnx.TensorProto.EXTERNAL


def test_the_given_model_is_left_alone():
    model = onnx_ir.from_proto(parse(RMS, 23))
    before = onnx_ir.to_proto(model)
    simplify(model), infer_shapes(model)
    assert onnx_ir.to_proto(model) == before


def test_an_empty_batch_survives_onnxruntimes_own_rewriting():
    source = """g (float[b, t] x) => (float[?, ?, ?] y)
        <int64[2] divisors = {1, 2}, int64[1] two = {2}> { s = Shape(x)  half = Div(s, divisors)
        target = Concat<axis=0>(half, two)  y = Reshape(x, target) }"""
    model = parse(source, 13)
    optimized = onnxruntime.InferenceSession(simplify(model).SerializeToString())
    assert optimized.run(None, feeds(model, {"b": 0, "t": 6}))[0].shape == (0, 3, 2)
