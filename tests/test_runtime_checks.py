"""A failed runtime check raises with its message, or leaves only NaN and empty outputs."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import onnxscript.optimizer
import pytest
from test_inference import dimensions

from torch_onnx_ext import files
from torch_onnx_ext.passes import control
from torch_onnx_ext.passes.builder import Builder
from torch_onnx_ext.passes.finish import finish
from torch_onnx_ext.passes.write import write_graph
from torch_onnx_ext.shapes import expr
from torch_onnx_ext.shapes.graph import Check, DType
from torch_onnx_ext.support import runtime
from torch_onnx_ext.tools import infer_shapes, simplify

N, M = expr.symbol("n"), expr.symbol("m")
DTYPES = [DType[name] for name in "FLOAT DOUBLE FLOAT16 INT64 INT32 UINT8 BOOL".split()]
OUTPUT_KINDS = {
    "dynamic": lambda builder, x: builder.op("Neg", x),
    "static": lambda builder, x: builder.op("ReduceSum", x, builder.sizes([0]), keepdims=0),
    "scalar": lambda builder, x: builder.op("ReduceSum", x, keepdims=0),
    "constant": lambda builder, x: builder.constant([1, 2], DType.FLOAT),
}
TRANSFORMS = {
    "original": lambda model: model,
    "simplify": simplify,
    "infer_shapes": infer_shapes,
    "onnxscript": onnxscript.optimizer.optimize,
}


def write_model(builder, params, results):
    names = [f"y{index}" for index in range(len(results))]
    graph = write_graph(builder.body(params, results), builder.symbols, builder.opset, names)
    finish(graph, builder.opset)
    return ir.to_proto(files.as_model(graph, builder.opset, {}))


def add_check(builder, condition, message):
    builder.checks.append(Check(builder.sizes([1 - condition]), message))
    builder.facts.assume(condition)


def build_model(kind, dtype, opset=18):
    """One check on a size and one on a value."""
    builder = Builder(opset)
    x = builder.param(DType.FLOAT, (N, 2), "x")
    add_check(builder, expr.lt(N, 5), "size check")
    total = builder.op("ReduceSum", x, keepdims=0)
    is_small = builder.op("Less", total, builder.constant(100, DType.FLOAT))
    add_check(builder, builder.item(is_small), "value check")
    result = builder.op("Cast", OUTPUT_KINDS[kind](builder, x), to=int(dtype))
    return write_model(builder, [x], [result])


def run_model(model, **inputs):
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, inputs)


def remove_failures(model):
    """Models a runtime whose Gather returns 0 for an index out of range."""
    result = onnx.ModelProto.FromString(model.SerializeToString())
    for node in result.graph.node:
        if node.name.endswith(" check"):
            node.op_type = "Identity"
            del node.input[1:], node.attribute[:]
    return result


def assert_checks_hold(model, kind, dtype):
    for row_count in (0, 1, 3):
        x = np.zeros((row_count, 2), np.float32)
        expected = {"dynamic": x, "static": x.sum(0), "scalar": x.sum(), "constant": [1, 2]}[kind]
        (actual,) = run_model(model, x=x)
        np.testing.assert_array_equal(actual, np.array(expected, dtype.numpy()), strict=True)
    for row_count, fill, message in [(6, 1, "size"), (2, 99, "value"), (6, 99, "size")]:
        x = np.full((row_count, 2), fill, np.float32)
        with pytest.raises(runtime.ERRORS, match=f"{message} check"):
            run_model(model, x=x)
        if kind == "scalar" and not dtype.is_floating_point():
            with pytest.raises(runtime.ERRORS):
                run_model(remove_failures(model), x=x)
        else:
            (actual,) = run_model(remove_failures(model), x=x)
            assert actual.size == 0 or np.isnan(actual).all()


@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("kind", OUTPUT_KINDS)
def test_failed_check_invalidates_every_dtype(kind, transform):
    for dtype in DTYPES:
        assert_checks_hold(TRANSFORMS[transform](build_model(kind, dtype)), kind, dtype)


@pytest.mark.parametrize("opset", [9, 11, 13])
@pytest.mark.parametrize("kind", OUTPUT_KINDS)
def test_checks_at_older_opsets(kind, opset):
    for dtype in (DType.FLOAT, DType.INT64, DType.BOOL):
        model = build_model(kind, dtype, opset)
        onnx.checker.check_model(model, full_check=True)
        assert_checks_hold(model, kind, dtype)


@pytest.mark.parametrize("tool", [simplify, infer_shapes])
@pytest.mark.parametrize("dtype", [DType.FLOAT, DType.INT64])
def test_tools_keep_shapes_and_node_count(tool, dtype):
    model = build_model("dynamic", dtype)
    result = tool(tool(model))
    assert dimensions(result.graph.output[0]) == ["n", 2]
    assert len(result.graph.node) <= len(model.graph.node)


def build_pair_model(condition):
    builder = Builder(18)
    params = [builder.param(DType.FLOAT, (N, 2), "a"), builder.param(DType.FLOAT, (M, 2), "b")]
    add_check(builder, condition, "size check")
    return write_model(builder, params, [builder.op("Add", *params)])


@pytest.mark.parametrize("condition", [expr.eq(N, M), expr.ge((N - M) // 2, 0)])
def test_check_fails_before_later_nodes(condition):
    """A truncating division, which the assumed condition would justify, would pass the second."""
    a, b = np.ones((2, 2), np.float32), np.ones((3, 2), np.float32)
    with pytest.raises(runtime.ERRORS, match="size check"):
        run_model(build_pair_model(condition), a=a, b=b)


@pytest.mark.parametrize("dtype", [DType.FLOAT, DType.INT64])
def test_output_of_unknown_rank(dtype):
    builder = Builder(18)
    x, y = builder.param(DType.FLOAT, (N,), "x"), builder.param(DType.FLOAT, None, "y")
    add_check(builder, expr.lt(N, 2), "size check")
    model = write_model(builder, [x, y], [builder.op("Cast", y, to=int(dtype))])
    for shape in [(), (0, 3), (2, 3)]:
        y = np.ones(shape, np.float32)
        (actual,) = run_model(model, x=np.ones(1, np.float32), y=y)
        np.testing.assert_array_equal(actual, y.astype(dtype.numpy()), strict=True)
        with pytest.raises(runtime.ERRORS, match="size check"):
            run_model(model, x=np.ones(2, np.float32), y=y)


@pytest.mark.parametrize("transform", ["original", "simplify"])
def test_check_in_a_branch(transform):
    def build_then_branch(child):
        add_check(child, expr.lt(N, 2), "size check")
        return [child.op("Neg", x)]

    builder = Builder(18)
    x, flag = builder.param(DType.FLOAT, (N,), "x"), builder.param(DType.BOOL, (), "flag")
    results = control.add_if(builder, flag, build_then_branch, lambda child: [x])
    model = TRANSFORMS[transform](write_model(builder, [x, flag], results))
    assert run_model(model, x=np.float32([1]), flag=np.array(True))[0].tolist() == [-1]
    assert run_model(model, x=np.float32([1, 2]), flag=np.array(False))[0].tolist() == [1, 2]
    with pytest.raises(runtime.ERRORS, match="size check"):
        run_model(model, x=np.float32([1, 2]), flag=np.array(True))
