"""Sizes that pass through plain Python stay part of the graph, or the user is told."""

import functools
import logging
import math
import random
from math import ceil as imported_ceil

import einops
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import check, export, make_inputs, run, session_of

from torch_onnx_ext import ExportError, ExportWarning


@functools.cache
def memoised(rows, columns):
    return rows * columns


def updated_in_place(x):
    length = total = x.size(1)
    total += 2
    return F.pad(x, (0, 0, 0, total - length)) * length


def through_a_local_import(x):
    import math as m

    return x[:, : m.ceil(x.size(1) / 3)]


def checked(x):
    torch._check(x.size(1) < 1000)
    torch._assert(x.size(0) < 1000, f"a batch of {x.size(0)} is too large")
    return x + 1


def reported(x):
    print(x.shape, f"{x.size(1)} steps", x.sum())
    logging.getLogger(__name__).warning("length %d, peak %s", x.size(1), x.max().item())
    message = f"{x.size(0)} rows"
    print(message)
    return x * 2


def unused_loop_variable(x):
    for _ in range(math.ceil(math.log2(x.size(1) + 1))):
        x = x * 2
    return x


FOLLOWED = {
    "next power of two": lambda x: x.new_ones(1 << (x.size(1) - 1).bit_length()),
    "bits of a negative size": lambda x: x * (1 - x.size(1)).bit_length(),
    "len": lambda x: x.view(len(x), -1) / len(x),
    "int": lambda x: x[:, : int(x.size(1) * 0.6)],
    "float": lambda x: x / float(x.size(1)),
    "round half to even": lambda x: x[:, : round(x.size(1) / 2)] * round(x.size(0) / 2),
    "divmod": lambda x: x[:, divmod(x.size(1), 4)[1] :],
    "floor division": lambda x: x * (-x.size(1) // 4) + (-x.size(1) % 4) + x.size(1) // 2.5,
    "math": lambda x: x * math.sqrt(x.size(1)) + math.log(x.size(1), 3) + math.log2(x.size(0)),
    "imported name": lambda x: x[:, : imported_ceil(x.size(1) / 4)],
    "local import": through_a_local_import,
    "min and max": lambda x: x[:, : min(5, x.size(1))] * max(x.shape) * abs(3 - x.size(1)),
    "sum and prod": lambda x: x.reshape(math.prod(x.shape)) + sum(x.shape) + x.shape[:2].numel(),
    "map": lambda x: x.new_ones(list(map(int, x.shape))),
    "numpy": lambda x: x * np.sqrt(x.size(1)) + int(np.prod(x.shape)) + np.ceil(x.size(1) / 4),
    "numpy scalar": lambda x: x[:, : np.ceil(x.size(1) / 4).astype(int)] * np.mean(x.shape),
    "gcd": lambda x: x.unflatten(1, (math.gcd(x.size(1), 12), -1)) * math.lcm(4, x.size(0)),
    "fmod": lambda x: x * math.fmod(7 - x.size(1), 2.5),
    "numpy array": lambda x: torch.from_numpy(np.array(x.shape[:2]) * 2),
    "power": lambda x: x * 2 ** (b := len(x) % 9) + x.size(1) ** -0.5 + (1 << b) + (x.size(1) & 3),
    "tensor": lambda x: torch.tensor([[x.size(0), 2], [x.size(1) / 2, 0]]),
    "legacy constructor": lambda x: (
        torch.LongTensor([x.size(1)]) + torch.Tensor(x.size(0), 1).zero_()
    ),
    "repeated list": lambda x: torch.tensor([x.size(1)] * x.size(0), dtype=torch.int64),
    "list index": lambda x: x * list(range(100))[x.size(1)],
    "list of sizes": lambda x: x.new_ones([x.size(1)] * 2 + 2 * [x.size(0)]),
    "list of tensors": lambda x: torch.cat([x] * 3, 1),
    "item": lambda x: x / x.abs().max().item() + int(x.sum()) + float(x[0, 0, 0]),
    "tolist": lambda x: x * sum(x[0, 0].tolist()),
    "isinstance": lambda x: x * (isinstance(x.size(1), int) + 2 * torch.is_tensor(x.size(1))),
    "types are not rebound": lambda x: x * int(x.size(1)) * (np.ones(1, dtype=int).dtype != object),
    "promotion": lambda x: (
        x.half() * (1 / x.size(1)),
        x.int() * x.size(1),
        x.int() * (x.size(1) / 2),
    ),
    "is True": lambda x: x + 1 if (x.size(1) > 8) is True else x,
    "type": lambda x: x * (2 if type(x.size(1)) is int else 3),
    "comparison": lambda x: x + (x.size(1) > 8),
    "bool scalar": lambda x: (x > 0) ^ True,
    "returned": lambda x: (x.size(1), x.size(1) / 2, x.shape),
    "memo": lambda x: x.reshape(memoised(x.size(0), x.size(1)), 4),
    "table": lambda x: x * {6: 2.0, 11: 3.0, 333: 4.0}.get(x.size(1), 1.0),
    "membership": lambda x: x + 1 if x.size(1) in {1, 11} else x,
    "few values": lambda x: x * [2.0, 3.0, 5.0][x.size(1) % 3],
    "einops": lambda x: (
        einops.rearrange(x, "b t (h d) -> (b h) t d", h=2) + einops.reduce(x, "b t c -> t 1", "sum")
    ),
    "data": lambda x: x.data * 2,
    "stride": lambda x: x * x.stride(0),
    "in place": updated_in_place,
    "checks": checked,
    "messages": reported,
    "unused loop variable": unused_loop_variable,
}


@pytest.mark.parametrize("name", FOLLOWED)
@pytest.mark.parametrize("example", [0, 2])
def test_followed(name, example):
    check(FOLLOWED[name], "b t 4", example=example, tolerance=2e-3 if name == "promotion" else 1e-4)


def through_text(x):
    return x * int(f"{x.size(1)}")


SPECIALIZED = {
    "text": through_text,
    "numpy size": lambda x: x + torch.from_numpy(np.hanning(x.size(1))).float()[:, None],
    "pieces": lambda x: x.unbind(1),
}


@pytest.mark.parametrize("name", SPECIALIZED)
def test_a_specialized_axis_is_refused_with_its_line(name):
    with pytest.raises(
        ExportError, match=r"(?s)'t' would be specialized to 6.*test_python_sizes.py:\d+"
    ):
        export(SPECIALIZED[name], ["b t 4"], {"b": 2, "t": 6})


def test_without_strict_a_specialized_axis_is_checked_at_runtime():
    with pytest.warns(ExportWarning, match="t == 6"):
        program = export(through_text, ["b t 4"], {"b": 2, "t": 6}, strict=False)
    session, (x,) = session_of(program), make_inputs(["3 6 4"], {})
    np.testing.assert_allclose(run(session, [x])[0], x * 6)
    for shape in ("3 7 4", "0 7 4"):
        with pytest.raises(Exception, match=r"t == 6 \(test_python_sizes.py:\d+\)"):
            run(session, make_inputs([shape], {}))
    assert "t == 6" in program.model.metadata_props["torch_onnx_ext.conditions"]
    assert __file__.encode() not in program.model_proto.SerializeToString()


def test_values_handed_to_numpy_are_refused():
    with pytest.raises(ExportError, match=r"(?s)sort.*test_python_sizes.py:\d+"):
        export(lambda x: torch.from_numpy(np.sort(x.numpy())), ["2 3"], {})


def test_a_size_kept_after_the_export_is_a_plain_number():
    kept = []
    check(lambda x: kept.append(x.size(0)) or x + 1, "b 4")
    assert kept[0] + 1 == 3 and torch.zeros(kept[0]).shape == (2,)


OPERATIONS = [
    lambda a, b: a + b,
    lambda a, b: a - b,
    lambda a, b: a * b % 17,
    lambda a, b: a // (abs(b) + 1),
    lambda a, b: a % (abs(b) + 1),
    lambda a, b: min(a, b),
    lambda a, b: max(a, b),
    lambda a, b: int(a * 0.3),
    lambda a, b: math.ceil(a / 3),
    lambda a, b: round(a / 4),
    lambda a, b: a if a % 2 else b,
]


# Some programs are empty at most sizes; `check` compares them at sizes of its own.
@pytest.mark.filterwarnings("ignore:No value of output was compared")
@pytest.mark.parametrize("seed", range(40))
def test_random_size_arithmetic_and_slicing(seed):
    def model(x):
        draw = random.Random(seed)
        for _ in range(2):
            numbers = [x.size(0), x.size(1), draw.randint(-5, 5)]
            for _ in range(3):
                numbers.append(draw.choice(OPERATIONS)(*draw.sample(numbers, 2)))
            x = x[numbers[-1] : draw.choice([None, *numbers]) : draw.randint(1, 3)].T + numbers[-2]
        return x

    check(model, "h w", h=(12, 0, 1, 7, 30, 2), w=(9, 5, 1, 0, 14, 23))
