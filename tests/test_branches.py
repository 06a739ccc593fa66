"""Both branches of a Python branch in one graph."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from support import assert_agrees, check, export, make_inputs, op_types, run, session_of

from torch_onnx_ext import ExportWarning


def three_ways(x):
    if x.size(1) == 1:
        return x
    if x.size(1) < 10:
        return x.cumsum(1)
    return x - x.mean(1, keepdim=True)


def flags_meet_later(x):
    a = 1 if x.size(0) > 2 else 0
    b = 1 if x.size(1) > 8 else 0
    return x * (1 + a * b)


def caught(x):
    try:
        if x.size(1) >= 8:
            raise ValueError(f"{x.size(1)} is too long")
    except ValueError:
        return x * 2
    return x


def two_results(x):
    a, b = (x.sin(), x.cos()) if x.size(1) > 8 else (x.exp(), x.abs())
    return a + 1, b * 2


def nothing_selected(x):
    kept = x[x[..., 0] > 1]
    return x.new_zeros(4) if kept.numel() == 0 else kept.amax(0)


class GrowingTable(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.arange(8.0)

    def forward(self, x):
        if x.size(1) > self.table.size(0):
            self.table = torch.arange(x.size(1)).float()
        return x + self.table[: x.size(1), None]


BRANCHING = {
    "three ways": three_ways,
    "flags": flags_meet_later,
    "caught assertion": caught,
    "two results": two_results,
    "nothing selected": nothing_selected,
    "growing table": GrowingTable(),
    "value": lambda x: x.sin() if x[0, 0, 0] > 0 else x.cos(),
    "flag argument": lambda x: F.scaled_dot_product_attention(
        x, x, x, is_causal=x.size(1) > 1 and x.dim() > 1
    ),
    "other axis": lambda x: x.softmax(1 if x.size(1) > 8 else 2),
    "other rank": lambda x: x.squeeze(0),
    "other width": lambda x: F.layer_norm(y := (x if x.size(1) > 8 else x[..., :2]), y.shape[-1:]),
    "cond": lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    "hidden tracer": lambda x: x + 1 if torch.jit.is_tracing() else x - 1,
    "asks if compiling": lambda x: x + 1 if torch.compiler.is_compiling() else x - 1,
}


@pytest.mark.parametrize("name", BRANCHING)
@pytest.mark.parametrize("example", [0, 1, 2])
def test_every_branch(name, example):
    check(BRANCHING[name], "b t 4", example=example)


@pytest.mark.parametrize("threshold", [333, 5000])
def test_a_far_condition_is_found(threshold):
    sizes = (6, threshold - 1, threshold, threshold + 1)
    check(lambda x: x.cos() if x.size(0) == threshold else x, "t 2", t=sizes)


def test_a_branch_too_large_to_run_is_captured():
    report = check(lambda x: x.cos() if x.numel() > 2**40 else x, "b t").report
    assert report.branches[0].became == "If"


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x[:, -8:] if x.size(1) > 8 else x,
        lambda x: F.pad(x, (0, 4 - x.size(1) % 4)) if x.size(1) % 4 else x,
        lambda x: x * (2.0 if x.size(1) > 8 else 0.5),
        lambda x: F.scaled_dot_product_attention(x[None], x[None], x[None], is_causal=len(x) > 1),
    ],
)
def test_no_if_where_none_is_needed(model):
    assert "If" not in op_types(check(model, "b t"))


def test_results_of_one_branch_share_one_if():
    assert op_types(check(two_results, "b t")).count("If") == 1


def test_a_row_of_branches_costs_their_sum_and_is_right_in_every_combination():
    def model(x, switches):
        for index in range(7):
            if switches[index] > 0:
                x = (x + index).sin()
        return x

    program = export(model, ["3", "7"], {})
    session = session_of(program)
    assert op_types(program).count("If") == 7
    for signs in itertools.product((-1.0, 1.0), repeat=7):
        assert_agrees(session, model, (torch.randn(3), torch.tensor(signs)))


def test_a_number_rebound_under_each_of_many_conditions():
    def model(x, ends):
        out, start = torch.zeros_like(x), 0
        for index, end in enumerate(ends.cumsum(0).tolist()):
            if start == end:
                continue
            out[start:end] = x[start:end] * (index + 2) + start
            start = end
        return out

    session = session_of(export(model, ["12", "4:counts"], {}))
    for counts in itertools.product((0, 2), repeat=4):
        assert_agrees(session, model, (torch.randn(12), torch.tensor(counts)))


def test_a_raise_is_a_range():
    def model(x):
        if x.size(1) > 4096:
            raise ValueError("too long")
        return x.relu()

    program = check(model, "b t")
    assert program.report.ranges["t"] == (0, 4096) and op_types(program) == ["Relu"]


def test_branches_with_other_outputs_stay_a_runtime_check():
    with pytest.warns(ExportWarning, match=r"(?s)t < 9.*test_branches.py:\d+"):
        program = export(lambda x: (x, x) if x.size(0) > 8 else x + 1, ["t"], {"t": 3})
    with pytest.raises(Exception, match=r"t < 9 \(test_branches.py:\d+\)"):
        run(session_of(program), make_inputs(["9"], {}))


def test_a_branch_that_hands_values_to_numpy_stays_a_runtime_check():
    def model(x):
        return torch.from_numpy(x.numpy().conj() * 2) if x.size(0) % 2 else x + 1

    with pytest.warns(ExportWarning, match=r"(?s)t % 2 == 0.*numpy"):
        export(model, ["t"], {"t": 6})


def test_the_largest_position_is_a_size():
    def model(x):
        positions = torch.arange(x.size(1))[None].expand(x.size(0), -1)
        return x.cos() if positions.max() + 1 > 100 else x

    (branch,) = check(model, "b t", t=(6, 100, 101, 1)).report.branches
    assert (branch.text, branch.became) == ("t >= 101", "If")


def test_skipping_empty_groups_is_linear_in_their_number():
    weights = torch.randn(40, 3, 3)

    def model(x, counts):
        out, start = torch.zeros_like(x), 0
        for weight, end in zip(weights, counts.cumsum(0).tolist()):
            if start == end:
                continue
            out[start:end] = x[start:end] @ weight
            start = end
        return out

    program = export(model, ["120 3", "40:counts"], {})
    assert op_types(program).count("MatMul") == 40
    for _ in range(8):
        assert_agrees(session_of(program), model, (torch.randn(120, 3), torch.randint(3, (40,))))


def test_a_step_in_some_iterations_of_a_loop_does_not_double_the_later_layers():
    layers = [torch.nn.Tanh(), torch.nn.Tanh(), torch.nn.Sigmoid()]

    def model(x):
        odd, length = bool(x.size(1) % 2), None
        for index, layer in enumerate(layers):
            if odd and index == 0:
                length = x.size(1)
            x = layer(x)
        return x if length is None else x * length

    assert op_types(check(model, "b t")).count("Sigmoid") == 1


def test_a_branch_may_make_a_new_parameter_from_a_view():
    class Table(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.table = torch.nn.Parameter(torch.ones(8, 2))

        def forward(self, x):
            if len(x) > len(self.table):
                rows = torch.arange(len(x) * 2).float().view(-1, 2)
                rows[0] = 0
                self.table = torch.nn.Parameter(rows)
            return x + self.table[: len(x)]

    check(Table(), "t 2")


def test_a_branch_that_pytorch_mostly_rejects_needs_no_check():
    def model(x):
        for axis in (0, 1):
            x = x.flip(axis) if x.size(axis) % 4 else x
        if min(x.shape) <= 40:
            return x[: min(x.shape) // 4, 0] + torch.ones(9)
        return x.sum(0)

    check(model, "h w", h=(64, 45, 36, 4), w=(96, 77, 39, 40))


def test_out_argument_writes_through_a_slice_with_bounds_from_values():
    weight = torch.randn(3, 3)

    def model(x):
        output, count = torch.zeros_like(x), (x[:, 0] > 0).sum().item()
        torch.mm(x[:count], weight, out=output[:count])
        return output

    check(model, "t 3", options={"verify": False})
