"""State that a call reads and changes is reported, or becomes inputs and outputs."""

import copy

import numpy as np
import pytest
import torch
from support import session_of

import torch_onnx_ext

X = torch.tensor([1.0, 2.0, 3.0])


class Stateful(torch.nn.Module):
    def __init__(self, state, update):
        super().__init__()
        self.state, self.alias, self.update = state, state, update

    def forward(self, x):
        self.state, result = self.update(self, x)
        return result + 1


def with_total(total):
    return total, total.sum()


def create_zeros():
    return torch.zeros(3)


# A factory for the initial state, and a function for (next state, result).
CASES = {
    "tuple": (lambda: (create_zeros(),), lambda m, x: ((m.state[0] + x,), m.state[0])),
    "list": (lambda: [create_zeros()], lambda m, x: ([m.state[0] + x], m.state[0])),
    "dict": (lambda: {"a": create_zeros()}, lambda m, x: ({"a": m.state["a"] + x}, m.state["a"])),
    "alias": (create_zeros, lambda m, x: (m.state.add_(x), m.alias)),
    "parameter": (
        lambda: torch.nn.Parameter(create_zeros(), False),
        lambda m, x: (m.state.add_(x), m.state),
    ),
    "growing": (create_zeros, lambda m, x: with_total(torch.cat([m.state, x]))),
    "number": (lambda: 0, lambda m, x: (m.state + len(x), x * m.state)),
    "none": (lambda: None, lambda m, x: with_total(x if m.state is None else m.state + x)),
    "zero": (lambda: 0, lambda m, x: with_total(m.state + x)),
}


@pytest.mark.parametrize("name", CASES)
def test_state_is_reported_and_can_be_fed_back(name):
    create_state, update = CASES[name]
    model = Stateful(create_state(), update).eval()
    reference = copy.deepcopy(model)
    with pytest.warns(torch_onnx_ext.ExportWarning, match="changes state"):
        torch_onnx_ext.export(model, (X,))
    program = torch_onnx_ext.export(model, (X,), state_as_io=True)
    session = session_of(program)
    feed = {
        item.name: np.zeros([3] * len(item.shape), item.dtype) for item in program.report.inputs[1:]
    }
    for scale in (1, 2, 3):
        result, *state = session.run(None, feed | {"x": (X * scale).numpy()})
        feed = dict(zip(feed, state, strict=True))
        np.testing.assert_allclose(result, reference(X * scale))


@pytest.mark.parametrize("kind", ["missing", "numpy"])
def test_state_that_cannot_be_an_input_is_reported(kind):
    class Model(torch.nn.Module):
        def forward(self, x):
            if kind == "numpy":
                self.counts += 1
                return x * self.counts[0]
            self.total = self.total + x if hasattr(self, "total") else x
            return self.total

    model = Model()
    model.counts = np.zeros(2)
    with pytest.warns(torch_onnx_ext.ExportWarning, match="changes (total|counts)"):
        torch_onnx_ext.export(model, (X,), state_as_io=True)
