"""Both tools preserve valid models that our own export never writes."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from test_inference import dimensions, session

from torch_onnx_ext import cli
from torch_onnx_ext.passes.builder import Builder
from torch_onnx_ext.tools import infer_shapes, simplify

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 1, "local": 1]>'
each_tool = pytest.mark.parametrize("tool", [simplify, infer_shapes])


def parse(source):
    return onnx.parser.parse_model(HEADER + source)


def make_ramp(*shape, dtype=np.float32):
    return np.arange(1, 1 + np.prod(shape)).reshape(shape).astype(dtype)


def assert_same_outputs(result, original, inputs):
    outputs = (session(model).run(None, inputs) for model in (result, original))
    for actual, expected in zip(*outputs, strict=True):
        if isinstance(expected, np.ndarray):
            np.testing.assert_array_equal(actual, expected, strict=True)
        else:
            assert actual == expected


def make_scan_loop(declared):
    return f"""g (int64 n, float[m] x) => (float[] y) {{ z, y = Loop(n, "", x) <body =
        b (int64 i, bool c, float[3] s) => (bool d, float[3] t, float[{declared}] o)
        {{ d = Identity(c)  t = Abs(s)  o = Neg(s) }}> }}"""


ZIP_MAP = """g (float[n, 2] x) => (seq(map(int64, float)) y)
    { i = Identity(x)  y = ai.onnx.ml.ZipMap<classlabels_int64s = [0, 1]>(i) }"""
CASES = {
    "loop_parameters_of_rank_one": (
        """g (int64 n, float[4, 2] x) => (float[] y, bool[] z) { y, z = Loop(n, "") <body =
            b (int64[1] i, bool[1] c) => (bool[1] d, float[1, 2] o, bool[2] p)
            { d = Identity(c)  o = Gather(x, i)  p = Concat<axis = 0>(c, c) }> }""",
        {"n": np.array(3), "x": make_ramp(4, 2)},
    ),
    "declared_empty_scan_output": (make_scan_loop(3), {"n": np.array(0), "x": make_ramp(3)}),
    "inferred_empty_scan_output": (make_scan_loop("?"), {"n": np.array(0), "x": make_ramp(3)}),
    "no_float8_kernel": (
        """g (float[1] x) => (float[4] y) <int64[1] s = {4}, float k = {2}>
            { e = Expand(x, s)  c = Cast<to = 17>(e)  y = DequantizeLinear(c, k) }""",
        {"x": make_ramp(1)},
    ),
    "int32_wraparound": (
        """g (float[n] x) => (int64[1] y) <int32[1] k = {1103515245}>
            { s = Shape(x)  c = Cast<to = 6>(s)  m = Mul(c, k)  y = Cast<to = 7>(m) }""",
        {"x": make_ramp(5)},
    ),
    "int64_wraparound": (
        """g (float[n] x) => (bool[1] y) <int64[1] zero = {0}>
            { s = Shape(x)  a = Mul(s, s)  b = Mul(a, a)  y = Less(b, zero) }""",
        {"x": make_ramp(60000)},
    ),
    "float32_rounds_a_size": (
        """g (float[n, 0] x) => (int64[2] y)
            { s = Shape(x)  f = Cast<to = 1>(s)  y = Cast<to = 7>(f) }""",
        {"x": np.zeros((2**24 + 1, 0), np.float32)},
    ),
    "float32_rounds_a_scaled_size": (
        """g (uint8[n] x) => (int64[1] y) <float[1] s = {1.5}>
            { r = Resize(x, , s)  y = Shape(r) }""",
        {"x": np.zeros(2**23 + 1, np.uint8)},
    ),
    "float16_constant_overflows": (
        """g (float16[1] x) => (float16[1] y) <float[1] f = {300}>
            { w = Cast<to = 10>(f)  big = Mul(w, w)  y = Mul(x, big) }""",
        {"x": np.full(1, 0.25, np.float16)},
    ),
    "repeated_output": (
        "g (float[n] x) => (float[n] y, float[n] y, float[n] x, float[n] x) { y = Neg(x) }",
        {"x": make_ramp(3)},
    ),
    "string_constant": (
        """g (string[2] x) => (bool[2, 2] y) <string[2] s = {"a", "b"}, int64[1] k = {1}>
            { u = Unsqueeze(s, k)  t = Transpose(u)  v = Transpose(t)  y = Equal(x, v) }""",
        {"x": np.array(["b", "c"], object)},
    ),
    "map_output": (ZIP_MAP, {"x": make_ramp(3, 2)}),
    "map_input": (
        """g (map(int64, float) x) => (float[1, 2] y)
            { y = ai.onnx.ml.DictVectorizer<int64_vocabulary = [4, 7]>(x) }""",
        {"x": {7: 1.5}},
    ),
    "binary_classifier": (
        """g (float[n, 2] x) => (int64[2] y) { label, scores = ai.onnx.ml.LinearClassifier
            <classlabels_ints = [0, 1], coefficients = [1.0, 2.0], intercepts = [0.0]>(x)
            y = Shape(scores) }""",
        {"x": make_ramp(3, 2)},
    ),
}


@each_tool
@pytest.mark.parametrize("name", CASES)
def test_tool_preserves_outputs(name, tool):
    source, inputs = CASES[name]
    assert_same_outputs(tool(model := parse(source)), model, inputs)


@pytest.mark.parametrize(
    "dtype, weight, scale, x",
    [
        ("float16", 300, 300, 2**-7),
        ("float16", 2**-13, 2**-13, 2**15),
        ("float", 2**99, 2**99, 2**-99),
    ],
)
def test_folded_weight_must_be_representable(dtype, weight, scale, x):
    model = parse(f"g ({dtype}[1, 1] x) => ({dtype}[1, 1] y) {{ a = Gemm(x, w)  y = Mul(a, k) }}")
    numpy_dtype = np.float32 if dtype == "float" else np.float16
    for name, value in (("w", [[float(weight)]]), ("k", [float(scale)])):
        model.graph.initializer.append(numpy_helper.from_array(np.array(value, numpy_dtype), name))
    assert_same_outputs(simplify(model), model, {"x": np.full((1, 1), x, numpy_dtype)})


@pytest.mark.parametrize(
    "first, step, last, expected_ops",
    [
        ("Gemm(x, w)", "{1} = Mul({0}, signs)", "Identity({})", ["Gemm"]),
        (
            "Identity(w)",
            "r{0} = Reshape({0}, shape) {1} = Transpose(r{0})",
            "MatMul(x, {})",
            ["MatMul"],
        ),
    ],
)
def test_long_chain(first, step, last, expected_ops):
    steps = " ".join(step.format(f"v{i}", f"v{i + 1}") for i in range(601))
    model = parse(f"""g (float[n, 40] x) => (float[] y) <int64[2] shape = {{80, 40}}>
        {{ v0 = {first}  {steps}  y = {last.format("v601")} }}""")
    weights = {"w": make_ramp(40, 80), "signs": np.float32([1, -1] * 40)}
    model.graph.initializer.extend(
        map(numpy_helper.from_array, weights.values(), weights, strict=True)
    )
    result = simplify(model)
    assert [node.op_type for node in result.graph.node] == expected_ops
    assert_same_outputs(result, model, {"x": np.eye(40, dtype=np.float32)})


@each_tool
def test_sparse_constants(tool):
    model = parse("g (float[2, 2] x) => (float[2, 2] y) { a = Add(x, w)  y = Mul(a, c) }")

    def make_sparse(name, indices):
        values = numpy_helper.from_array(np.float32([2, 3]), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), [2, 2])

    model.graph.sparse_initializer.append(make_sparse("w", [[0, 1], [1, 0]]))
    constant = helper.make_node("Constant", [], ["c"], sparse_value=make_sparse("c", [1, 3]))
    model.graph.node.insert(0, constant)
    (actual,) = session(tool(model)).run(None, {"x": make_ramp(2, 2)})
    assert actual.tolist() == [[0, 8], [0, 12]]


@pytest.mark.parametrize("command", ["simplify", "shapes"])
@pytest.mark.parametrize("external", [False, True])
def test_command_keeps_map_types(tmp_path, command, external):
    model = parse(ZIP_MAP.replace("Identity(x)", "MatMul(x, w)").replace("n, 2", "n, 200"))
    model.graph.initializer.append(numpy_helper.from_array(make_ramp(200, 2), "w"))
    onnx.save(model, tmp_path / "in.onnx", save_as_external_data=external)
    assert cli.main([command, str(tmp_path / "in.onnx"), "-o", str(tmp_path / "out.onnx")]) == 0
    result, original = (onnx.load(tmp_path / name) for name in ("out.onnx", "in.onnx"))
    assert result.graph.output[0].type == original.graph.output[0].type
    assert_same_outputs(result, original, {"x": make_ramp(1, 200)})


def make_nested_loops(depth):
    """Every level starts from a static shape and changes it, so every level must widen."""
    nodes = f"r{depth} = Identity(x)"
    for level in reversed(range(depth)):
        nodes = f"""r{level} = Loop(n, "", x) <body = b{level}
            (int64 i{level}, bool c{level}, float[] s{level}) => (bool d{level}, float[] t{level})
            {{ d{level} = Identity(c{level})  {nodes}
               t{level} = Concat<axis = 0>(s{level}, r{level + 1}) }}>"""
    return parse(f"g (int64 n, float[1, 2] x) => (float[] r0) {{ {nodes} }}")


@each_tool
def test_work_is_linear_in_loop_depth(tool, monkeypatch):
    calls, add = [], Builder.add
    monkeypatch.setattr(Builder, "add", lambda *args: calls.append(None) or add(*args))
    for depth in (3, 24):
        calls.clear()
        result = tool(model := make_nested_loops(depth))
        assert len(calls) <= 8 * depth and dimensions(result.graph.output[0])[1] == 2
        assert_same_outputs(
            result, model, {"n": np.array(2 if depth < 9 else 1), "x": make_ramp(1, 2)}
        )


def make_doubling_functions(count, innermost="Neg"):
    header = '<domain: "local", opset_import: ["": 21, "local": 1]>'
    callees = [innermost, *(f"local.f{index}" for index in range(count))]
    functions = "".join(
        f"{header} f{index} (a) => (c) {{ b = {callee}(a)  c = {callee}(b) }}"
        for index, callee in enumerate(callees[:-1])
    )
    return parse(f"g (float[n] x) => (float[n] y) {{ y = {callees[-1]}(x) }} {functions}")


@each_tool
def test_function_expansion_is_limited(tool):
    assert_same_outputs(tool(model := make_doubling_functions(4)), model, {"x": make_ramp(2)})
    with pytest.raises(ValueError, match="functions expand to .* the limit is 200,000"):
        tool(make_doubling_functions(40))
    with pytest.raises(ValueError, match="nested more than 64 deep"):
        tool(make_doubling_functions(1, "local.f0"))


@each_tool
@pytest.mark.parametrize("invalid_node", ["Squeeze(r, one)", "Add(r, w)"])
@pytest.mark.parametrize(
    "control_flow",
    [
        """If(c) <then_branch = a () => (float[] t) { t = INVALID },
            else_branch = b () => (float[] e) { e = Neg(r) }>""",
        """Loop(k, "", r) <body = b (int64 i, bool p, float[] s) => (bool d, float[] t)
            { d = Identity(p)  t = INVALID }>""",
    ],
)
def test_shape_conflict_in_a_subgraph_that_never_runs(tool, control_flow, invalid_node):
    """onnxruntime cannot infer that ``r`` has five columns, and rejects the model once it knows."""
    model = parse(f"""g (float[n, 5] x, bool c, int64 k) => (float[] y)
        <int64[1] one = {{1}}, float[3] w = {{1, 2, 3}}> {{
        shape = Shape(x)  twice = Add(shape, shape)  target = Sub(twice, shape)
        r = Reshape(x, target)  y = {control_flow.replace("INVALID", invalid_node)} }}""")
    inputs = {"x": make_ramp(2, 5), "c": np.array(False), "k": np.array(0)}
    assert_same_outputs(tool(model), model, inputs)


@each_tool
def test_argument_is_not_modified(tool):
    """The output takes the initializer's name, so the initializer is renamed."""
    renamed = parse("g (float[2] x) => (float[2] w) <float[2] w = {1, 2}> {}")
    for model in (renamed, parse(ZIP_MAP)):
        expected = model.SerializeToString()
        tool(model)
        assert model.SerializeToString() == expected
