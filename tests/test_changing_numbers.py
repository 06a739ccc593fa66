"""A number inside an argument that the call changes is an input, and not a constant."""

import numpy as np
import pytest
import torch
from support import session_of

import torch_onnx_ext

WINDOW = 6
AXES = {"x": {0: "t"}, "cache.layers.0.rows": {0: "kept"}, "cache.layers.1.rows": {0: "kept"}}


class Layer:
    def __init__(self):
        self.rows, self.seen, self.window = torch.zeros(0), 0, WINDOW

    def update(self, x):
        visible = self.window if self.seen >= self.window else self.seen
        positions = torch.arange(self.seen - visible, self.seen + len(x))
        rows = torch.cat([self.rows, x])
        self.rows, self.seen = rows[-self.window :], self.seen + len(x)
        return x + (rows * positions).mean()


class Cache:
    def __init__(self):
        self.layers = [Layer(), Layer()]


def step(x, cache):
    for layer in cache.layers:
        x = layer.update(x)
    return {"y": x, "new": cache}


def filled(length):
    return step(torch.randn(length), Cache())["new"]


@pytest.mark.parametrize("length", [3, 20])
def test_a_sliding_cache_is_fed_back_by_name(length):
    example = filled(length)
    program = torch.onnx.export(step, (torch.randn(2), example), dynamic_axes=AXES)
    assert example.layers[0].seen == length
    names = [item.name for item in program.report.inputs]
    assert names == [*AXES, "cache.layers.0.seen", "cache.layers.1.seen"]
    session, cache = session_of(program), Cache()
    outputs = [output.name.replace("new.", "cache.") for output in session.get_outputs()]
    state = {name: np.zeros(0, np.float32) if "rows" in name else np.array(0) for name in names[1:]}
    for x in map(torch.randn, (2, 1, 1, 1, 1, 1, 9, 1)):
        state = dict(zip(outputs, session.run(None, state | {"x": x.numpy()})))
        np.testing.assert_allclose(state.pop("y"), step(x, cache)["y"], rtol=1e-4, atol=1e-4)


def test_the_program_and_verify_read_the_number_from_the_object():
    x = torch.randn(2)
    program = torch_onnx_ext.export(
        step, (x, filled(3)), dynamic_axes=AXES, check_inputs=[(x, filled(40))]
    )
    assert {"t": 2, "kept": WINDOW, "seen": 40} in [c.sizes for c in program.report.comparisons]
    cache = filled(9)
    torch.testing.assert_close(program(x, cache)[0], step(x, cache)["y"])
    assert torch_onnx_ext.verify(step, (x, filled(4)), program).verified


def test_a_count_in_a_returned_object_is_left_out_where_none_came_in():
    program = torch.onnx.export(
        lambda x: step(x, Cache()), (torch.randn(3),), dynamic_axes={"x": [0]}
    )
    assert [item.name for item in program.report.outputs][1:] == [
        "new.layers.0.rows",
        "new.layers.1.rows",
    ]


def test_numbers_that_fall_or_are_floats():
    def model(x, state):
        state["left"] -= 1
        state["rate"] *= 0.5
        return x * max(state["left"], 0) * state["rate"]

    program = torch.onnx.export(model, (torch.ones(1), {"left": 3, "rate": 1.0}))
    for left, wanted in ((5, 0.2), (-2, 0.0)):
        assert program(torch.ones(1), {"left": left, "rate": 0.1})[0].item() == pytest.approx(
            wanted
        )


def test_a_number_that_no_output_needs_is_no_input():
    def model(x, log):
        log["calls"] += 1
        log["length"] = len(x)
        return x * log["scale"]

    log = {"calls": 0, "length": 0, "scale": 2}
    program = torch.onnx.export(model, (torch.ones(3), log), dynamic_axes={"x": {0: "t"}})
    assert [item.name for item in program.report.inputs] == ["x"]
    assert list(program.report.ranges) == ["t"] and log["calls"] == 0
