"""Python loops over a dynamic axis become one Loop."""

import pytest
import torch
from support import check, export, op_types
from torch.nn.utils.rnn import pad_sequence


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.cells = torch.nn.ModuleList([torch.nn.GRUCell(4, 4), torch.nn.RNNCell(4, 4)])

    def forward(self, x):
        steps = x.unbind(1)
        for cell in self.cells:
            state, outputs = None, []
            for step in steps:
                state = cell(step, state)
                outputs.append(state)
            steps = outputs
        return torch.stack(steps, 1), state, steps[-1]


def preallocated(x):
    out = torch.zeros_like(x)
    for index in range(x.size(1)):
        out[:, index] = x[:, index] * (index + 1)
    return out


def backwards(x):
    total, outputs = torch.zeros_like(x[:, 0]), []
    for step in reversed(range(x.size(1))):
        total = x[:, step] + 0.9 * total
        outputs.insert(0, total)
    return torch.stack(outputs, 1)


def first_differs(x):
    for index, row in enumerate(x.unbind(1)):
        state = row.exp() if index == 0 else state * 0.5 + row  # noqa: F821
    return state


def branch_inside(x):
    best = torch.zeros_like(x[:, 0])
    for row in x.unbind(1):
        if row.sum() > 0:
            best = row * 2
    return best


def far_index(x):
    total = x[:, 0]
    for index in range(x.size(1)):
        total = total + x[:, index] if index < 15 else total * 0.5
    return total


def own_counter(x):
    total, count = x[:, 0], 0
    for row in x.unbind(1):
        count += 1
        if count % 16 == 0:
            total = total * 0.5
        total = total + row / count
    return total * count


def with_break(x):
    total = torch.zeros_like(x[:, 0])
    for row in x.unbind(1):
        total = total + row.abs()
        if total.mean() > 3:
            break
    return total


def filtered(x):
    return torch.cat([x[:, :1], *[row[:, None] for row in x.unbind(1) if row[0, 0] > 0]], 1)


def fibonacci(x):
    a, b = x[:, 0], x[:, -1]
    for _ in range(x.size(1)):
        a, b = b, (a + b).tanh()
    return a


def growing(x):
    out = x.new_zeros(1, 4)
    for row in x[0]:
        out = torch.cat([out, (row + out[-1])[None]])
    return out / out.size(0)


def while_size(x):
    while x.size(1) > 2:
        x = x[:, ::2] * 1.5
    return x


def while_value(x):
    x = x.abs() + 1
    while x.sum() > 3:
        x = x / 2
    return x


def while_counter(x):
    index, total = 0, x[:, 0]
    while index < x.size(1):
        total = total + x[:, index]
        index += 2
    return total


def until_converged(x):
    guess = x.abs() + 1
    for _ in range(50):
        guess = guess / 2
        if guess.max() < 0.1:
            break
    return guess


def mean_of_list(x):
    parts = [row.tanh() for row in x.unbind(1)]
    return sum(parts[1:], parts[0]) / len(parts)


def structured(x):
    step = lambda i, total: (i + 1, total + x.sum(1))  # noqa: E731
    return torch.while_loop(lambda i, _: i < x.size(1), step, (torch.tensor(0), x[:, 0].clone()))


def early_return(x):
    for row in x.unbind(1):
        if row.sum() > 3:
            return row * 2
    return x[:, 0]


def length_so_far(x):
    rows = []
    for row in x.unbind(1)[::-1]:
        rows.append(row * len(rows))
        if len(rows) == 15:
            break
    return torch.stack(rows[::-1])


def tiles(x):
    out = torch.zeros_like(x)
    for i in range(0, x.size(0), 2):
        for j in range(0, x.size(1), 4):
            out[i : i + 2, j : j + 4] = x[i : i + 2, j : j + 4].mean()
    return out


class CountsInAnAttribute(torch.nn.Module):
    def forward(self, x):
        self.count, total = 0, x[:, 0]
        for row in x.unbind(1):
            self.count += 1
            total = total + row if self.count < 15 else total
        return total


LOOPS = {
    "attribute": CountsInAnAttribute(),
    "map": lambda x: torch.stack([row.softmax(-1) for row in x.unbind(1)], 1),
    "over a tensor": lambda x: torch.stack([item.T @ item for item in x]),
    "ragged": lambda x: torch.cat([piece - piece.mean(1, True) for piece in x.split(4, 1)], 1),
    "chunks": lambda x: torch.cat([piece.cumsum(1) for piece in x.chunk(4, 1)], 1),
    "strided range": lambda x: torch.cat(
        [x[:, i : i + 3].flip(1) for i in range(0, x.size(1), 3)], 1
    ),
    "generator": lambda x: sum((a * b for a, b in zip(x.unbind(1), x.cos().unbind(1))), x[:, 0]),
    "nested": lambda x: torch.stack([torch.stack([step.norm() for step in item]) for item in x]),
    "flattened": lambda x: torch.stack([step * 2 for item in x for step in item]),
    "numbers": lambda x: torch.tensor([row.sum().item() for row in x]),
    "padded": lambda x: pad_sequence([item[: i + 1] for i, item in enumerate(x)], True),
    "recurrent": Recurrent(),
    **{
        f.__name__: f
        for f in (preallocated, backwards, first_differs, branch_inside, far_index, own_counter)
        + (with_break, filtered, fibonacci, growing, while_size, while_value, while_counter)
        + (until_converged, mean_of_list, structured, early_return, length_so_far, tiles)
    },
}


@pytest.mark.parametrize("name", LOOPS)
@pytest.mark.parametrize("example", [0, 2])
def test_any_trip_count(name, example):
    assert "Loop" in op_types(check(LOOPS[name], "b t 4", example=example))


def test_zero_iterations():
    def model(x):
        total = x.new_ones(4)
        for row in x:
            total = total * row
        return total

    for example in (0, 1):
        assert "If" not in op_types(check(model, "t 4", t=(3, 0, 1, 9), example=example))


def test_the_graph_does_not_depend_on_the_example_and_has_its_shapes():
    short, long = (export(LOOPS["map"], ["b t 4"], {"b": 2, "t": t}) for t in (1, 40))
    assert op_types(short) == op_types(long) and "SequenceInsert" not in op_types(long)
    assert long.report.outputs[0].shape == ["b", "t", 4]


def test_a_static_count_stays_unrolled():
    assert "Loop" not in op_types(check(LOOPS["map"], "b 3 4"))


def test_a_list_that_each_iteration_shortens():
    def model(x):
        scales = [2.0, 3.0, 5.0, 7.0] * 100
        for row in x:
            x = x + row * scales.pop()
        return x

    check(model, "t 4", t=(4, 0, 1, 5), tolerance=1e-3)


def appended_to(x):
    rows = list(x)
    same = rows
    copied = list(rows)
    rows.append(x[0] * 2)
    rows += (x[0] * 3,)
    return torch.stack(same) * len(same) + len(copied), rows[-2]


def appended_to_in_a_loop(x):
    rows = list(x)
    for row in x:
        rows.append(row * 2)
    return torch.stack(rows) * len(rows)


def a_range_appended_to(x):
    places = list(range(len(x)))
    places.append(0)
    return x[places]


def pooled_positions(x):
    places = [-1] + list(range(len(x)))[1:-1][::2]
    return torch.arange(places[0], places[-1] + len(places))


JOINED = {
    "before": lambda x: torch.stack([x[0] * 2] + list(x.unbind(0))),
    "after": lambda x: torch.cat(x.split(2) + (x[:1], x[:1] * 2)),
    "both dynamic": lambda x: torch.stack(list(x) + [row * 2 for row in x]),
    "nothing": lambda x: torch.stack([] + list(x)),
    "numbers": lambda x: torch.tensor([1] * len(x) + [0] * 2),
    "indices": lambda x: x[[0] + list(range(len(x)))],
    **{f.__name__: f for f in (appended_to, appended_to_in_a_loop)},
    **{f.__name__: f for f in (a_range_appended_to, pooled_positions)},
}


@pytest.mark.parametrize("name", JOINED)
@pytest.mark.parametrize("example", [0, 2])
def test_sequences_of_any_length_are_joined(name, example):
    check(JOINED[name], "t 2", example=example, options={"verify": False})
