"""What a loop keeps in plain Python is followed or refused, however late it starts to matter."""

import collections
import itertools

import numpy as np
import pytest
import torch
from support import check, export, op_types

from torch_onnx_ext import ExportError

LENGTHS = (6, 1, 99, 150)
STEPS = CALLS = 0


def in_a_global(x):
    global STEPS
    STEPS, total = 0, x[0]
    for row in x:
        STEPS += 1
        total = total + row if STEPS < 100 else total - row
    return total


class Counting(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.steps = 0

    def forward(self, total, row):
        self.steps += 1
        return total + row if self.steps < 100 else total - row


class InAnotherModule(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = torch.nn.ModuleList([Counting()])

    def forward(self, x):
        self.parts[0].steps, total = 0, x[0]
        for row in x:
            total = self.parts[0](total, row)
        return total


def in_a_list(x):
    steps, total = [0], x[0]
    for row in x:
        steps[0] += 1
        total = total + row if steps[0] < 100 else total - row
    return total


def in_numpy(x):
    weight, total = np.float64(1), x[0]
    for row in x:
        weight = weight * 0.95
        total = total + row if weight > 0.01 else total
    return total


def in_chunks(x):
    spans = []
    for start in range(0, len(x), 64):
        spans.append((start, min(len(x), start + 64)))
    return torch.cat([x[start:stop].softmax(0) for start, stop in spans])


def with_a_generator(x):
    total = x[0]
    for index, row in enumerate(row * 2 for row in x):
        total = total + row if index < 100 else total - row
    return total


def with_a_count(x):
    total = x[0]
    for index, row in zip(itertools.count(), x):
        total = total + row if index < 100 else total - row
    return total


FOLLOWED = {
    "another module": InAnotherModule(),
    "islice": lambda x: torch.stack([row * 2 for row in itertools.islice(x, 100)]),
    **{f.__name__: f for f in (in_a_global, in_a_list, in_numpy, in_chunks)},
    **{f.__name__: f for f in (with_a_generator, with_a_count)},
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_followed_with_no_help_from_verification(name):
    check(FOLLOWED[name], "t 2", t=LENGTHS, options={"verify": False})


def test_a_global_is_left_a_plain_number():
    export(in_a_global, ["t 2"], {"t": 6}, verify=False)
    assert type(STEPS) is int


def test_a_global_that_only_counts_calls_is_no_obstacle():
    def model(x):
        global CALLS
        total = x[0]
        for row in x:
            CALLS += 1
            total = total + row
        return total

    check(model, "t 2", t=LENGTHS)
    assert type(CALLS) is int


def in_a_window(x):
    window, total = collections.deque(maxlen=100), x[0]
    for row in x:
        window.append(row)
        total = total + window[0]
    return total


def in_text(x):
    text, total = "", x[0]
    for row in x:
        text += "."
        total = total + row if len(text) < 100 else total
    return total


def test_a_deque_is_followed_past_its_maxlen():
    check(in_a_window, "t 2", t=LENGTHS, options={"verify": False})


def test_state_that_no_tensor_can_hold_is_refused():
    with pytest.raises(ExportError, match=r"(?s)no loop-carried tensor.*test_loop_state.py:\d+"):
        export(in_text, ["t 2"], {"t": 6}, verify=False)


def test_a_slice_of_a_range_needs_no_loop():
    def model(x):
        return x + torch.tensor(list(range(2, len(x) * 3, 3))[::-1][: len(x)])

    assert "Loop" not in op_types(check(model, "t"))
