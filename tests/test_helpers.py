"""torch_onnx_ext.operators: eagerly, with autograd, traced, and under dynamo=True."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from stock_exporter import (
    FunctionModule,
    create_session,
    export_with_torchscript,
    get_op_types,
    trace_strictly,
)
from support import assert_agrees, check, op_types, session_of

import torch_onnx_ext
from torch_onnx_ext import operators as ops
from torch_onnx_ext.support import torch_adapter

X = torch.arange(24.0).reshape(4, 6)


def round_trip(a, b, axis=0, add_axis=False):
    joined, info = ops.concat([a, b], axis, add_axis, return_split_info=True)
    return ops.split(joined * 2, info, axis, add_axis)


def ints(*values):
    return torch.tensor(values)


def test_shape_and_reshape():
    assert ops.shape_as_tensor(X).tolist() == [4, 6]
    assert ops.shape_as_tensor(X[0, 0]).dtype == torch.int64
    assert torch.equal(ops.reshape_from_tensor_shape(X, ints(-1, 8)), X.reshape(3, 8))


@pytest.mark.parametrize("step", [1, 2, -1, -3])
@pytest.mark.parametrize("convert", [int, torch.tensor, ints, lambda n: [n]])
def test_slice_is_pythons(step, convert):
    for start in range(-8, 9):
        for end in range(-8, 9):
            got = ops.dynamic_slice(X, *map(convert, (start, end, -1, step)))
            clamped = max(start, -X.size(1))
            np.testing.assert_array_equal(got, X.numpy()[:, clamped:end:step])


@pytest.mark.parametrize("axis", [-3, -1, 0, 1, 2])
def test_add_axis(axis):
    joined, info = ops.concat([X, -X], axis, add_axis=True, return_split_info=True)
    assert torch.equal(joined, torch.stack([X, -X], axis)) and info.tolist() == [1, 1]
    torch.testing.assert_close(ops.split(joined, info, axis, add_axis=True), (X, -X))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: ops.reshape_from_tensor_shape(x, ops.shape_as_tensor(x.T)),
        lambda x: ops.dynamic_slice(x, ints(1, 4), ints(3, 0), steps=[1, -2]),
        lambda x: round_trip(x, x[:1]),
        lambda x: round_trip(x, -x, -1, True),
    ],
)
def test_gradients(function):
    assert torch.autograd.gradcheck(function, X.double().requires_grad_())


@pytest.mark.parametrize(
    "call, cause",
    [
        (lambda: ops.dynamic_slice(X, [0, 0], [1]), "same length"),
        (lambda: ops.dynamic_slice(X, 0, 1, steps=0), "cannot be 0"),
        (lambda: ops.dynamic_slice(X, [0, 0], [1, 1], [1, -1]), "must differ"),
        (lambda: ops.dynamic_slice(X, torch.zeros(1), 1), "integers"),
        (lambda: ops.concat([]), "at least one"),
        (lambda: ops.concat([X], 3, add_axis=True), "out of range"),
        (lambda: ops.split(X, [3, 1], add_axis=True), "must be 1"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises((ValueError, IndexError), match=cause):
        call()


# The function, the example, other inputs, and the whole graph.
Z = torch.linspace(0, 1, 35).reshape(5, 7)
CASES = {
    "shape": (ops.shape_as_tensor, (X,), [(Z,)], ["Shape"]),
    "reshape": (
        ops.reshape_from_tensor_shape,
        (X, ints(3, 8)),
        [(Z, ints(7, 5)), (Z, ints(-1, 1))],
        ["Reshape"],
    ),
    "reshape_like": (
        lambda x: ops.reshape_from_tensor_shape(x.T, ops.shape_as_tensor(x)),
        (X,),
        [(Z,)],
        ["Reshape", "Shape", "Transpose"],
    ),
    "slice": (
        ops.dynamic_slice,
        (X, ints(1, 0), ints(3, 4)),
        [(Z, ints(-3, 2), ints(9, -1)), (Z, ints(3, 2), ints(1, 3))],
        ["Slice"],
    ),
    "slice_step": (
        lambda x, s: ops.dynamic_slice(x, 1, x.size(0) - 1, 1, s),
        (X, ints(2)),
        [(Z, ints(3))],
        None,
    ),
    "slice_any_step": (
        lambda x, a, b, s: ops.dynamic_slice(x, a, b, [1], s),
        (X, ints(1), ints(5), ints(2)),
        [
            (Z, ints(0), ints(-1), ints(3)),
            (Z, ints(5), ints(1), ints(-2)),
            (Z, ints(-1), ints(-99), ints(-1)),
            (Z, ints(-50), ints(-99), ints(-1)),
        ],
        ["Slice"],
    ),
    "slice_back": (
        lambda x: ops.dynamic_slice(x, -2, 0, 1, -2),
        (X,),
        [(Z,), (Z[:, :1],)],
        ["Slice"],
    ),
    "concat": (lambda x: ops.concat([x, -x], -1), (X,), [(Z,)], ["Concat", "Neg"]),
    "split": (ops.split, (X, ints(1, 3)), [(Z, ints(5, 0)), (Z, ints(2, 3))], None),
    "round_trip": (lambda x: round_trip(x, x[1:]), (X,), [(Z,)], None),
    "stacked": (lambda x: round_trip(x, -x, -2, True), (X,), [(Z,)], None),
}


# PyTorch's own slices cannot go backwards, so under dynamo=True a step's sign must be known.
@pytest.mark.parametrize(
    "case, dynamo",
    [(c, d) for c in CASES for d in (False, True) if (c, d) != ("slice_any_step", True)],
)
def test_exported(case, dynamo):
    function, example, others, graph = CASES[case]
    model, names = FunctionModule(function).eval(), [f"in{i}" for i in range(len(example))]
    shapes = (({0: "h", 1: "w"}, *[None] * (len(names) - 1)),)
    options = {"verbose": False} if dynamo else {"check_inputs": others}
    program = torch_onnx_ext.export(
        model, example, input_names=names, dynamic_shapes=shapes, dynamo=dynamo, **options
    )
    for inputs in (example, *others):
        assert_agrees(session_of(program), model, inputs)
    if graph and not dynamo:
        assert sorted(op_types(program)) == graph


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_exported_with_add_axis(axis):
    program = check(lambda *xs: ops.concat(xs, axis, add_axis=True), *["b t"] * 3, b=(2, 3, 0, 1))
    assert op_types(program).count("Concat") <= 2 and len(op_types(program)) <= 7


@pytest.mark.parametrize("case", CASES)
def test_traced(case):
    function, example, others, _ = CASES[case]
    traced = trace_strictly(function, example)
    for inputs in (example, *others):
        torch.testing.assert_close(traced(*inputs), function(*inputs), rtol=0, atol=0)


def test_traced_slice_matches_eager_for_all_bounds():
    def function(x, start, end, step):
        return ops.dynamic_slice(x, start, end, -1, step)

    traced = trace_strictly(function, (X, ints(1), ints(5), ints(2)))
    for x in (X, X[:, :1], X[:, :0]):
        for start, end, step in itertools.product(range(-8, 9), range(-8, 9), (1, 2, -1, -3)):
            inputs = x, ints(start), ints(end), ints(step)
            assert torch.equal(traced(*inputs), function(*inputs))


@pytest.mark.parametrize("is_disabled", [False, True], ids=["overrides", "disabled"])
@pytest.mark.parametrize("is_traced", [False, True], ids=["module", "traced"])
@pytest.mark.parametrize("case", CASES)
def test_exported_by_the_torchscript_exporter(case, is_traced, is_disabled):
    function, example, others, _ = CASES[case]
    model = trace_strictly(function, example) if is_traced else function
    with torch_onnx_ext.disabled() if is_disabled else contextlib.nullcontext():
        proto = export_with_torchscript(model, example, [(0, 1)])
    op_types = set(get_op_types(proto))
    assert op_types & {"Shape", "Reshape", "Slice", "Concat", "Split"}
    assert not op_types & {"If", "Loop", "SplitToSequence"}
    for inputs in (example, *others):
        assert_agrees(create_session(proto), function, inputs)


def test_slice_gradient_while_an_export_is_running():
    with torch_adapter.exporting(opset=20, training=False):
        assert torch.autograd.gradcheck(
            lambda x: ops.dynamic_slice(x, ints(1, 4), ints(3, 0), steps=[1, -2]),
            X.double().requires_grad_(),
        )
