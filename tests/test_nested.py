"""Models as they are: nested inputs and outputs, their names, and state."""

import collections
import dataclasses
import functools

import pytest
import torch
from support import run, session_of
from torch import nn

import torch_onnx_ext
from torch_onnx_ext import ExportError, ExportWarning

X, Y = torch.linspace(-1, 1, 6).reshape(3, 2), torch.linspace(2, 3, 6).reshape(3, 2)
Point = collections.namedtuple("Point", "left right")


@dataclasses.dataclass(frozen=True)
class Box:
    left: torch.Tensor
    right: torch.Tensor
    unset: torch.Tensor | None = None


@dataclasses.dataclass
class Registered:
    left: torch.Tensor
    right: torch.Tensor
    unset: torch.Tensor | None = None


torch.export.register_dataclass(Registered, serialized_type_name="test_nested.Registered")


class Slotted:
    __slots__ = ("left",)


class MoreSlots(Slotted):
    __slots__ = ("right",)

    def __init__(self, left, right):
        self.left, self.right = left, right


class Table(dict):
    pass


class Row(list):
    pass


def names(tensors):
    return [tensor.name for tensor in tensors]


def fields(box):
    if isinstance(box, collections.abc.Mapping):
        return box["left"], box["right"]
    return (box.left, box.right) if hasattr(box, "left") else (box[0], box[1])


def keyed(kind):
    return lambda left, right: kind(left=left, right=right)


@pytest.mark.parametrize(
    "make, keys",
    [
        *[(kind, ("left", "right")) for kind in (Point, Box, Registered, MoreSlots)],
        *[
            (keyed(kind), ("left", "right"))
            for kind in (dict, Table, collections.OrderedDict, collections.UserDict)
        ],
        (lambda a, b: [a, b, None], "01"),
        (lambda a, b: (a, b, "text"), "01"),
        (lambda a, b: Row([a, b]), "01"),
    ],
)
def test_containers_go_in_and_come_out(make, keys):
    def model(box):
        left, right = fields(box)
        return {"result": make(left + right, left * right.size(0))}

    program = torch_onnx_ext.export(model, (make(X, Y),), check_inputs=[(make(X[:2], Y[:2]),)])
    assert names(program.report.inputs) == [f"box.{key}" for key in keys]
    assert names(program.report.outputs) == [f"result.{key}" for key in keys]
    a, b = torch.randn(2, 5, 2)
    torch.testing.assert_close(program(make(a, b)), (a + b, a * 5))


def keywords(x, unused=None, *, scale=1.0, mask=None, bias=None):
    return x * scale - (0 if mask is None else mask) + 2 * bias


@pytest.mark.parametrize("closing_dict", [False, True])
def test_keywords_and_unused_inputs(closing_dict):
    kwargs = {"scale": 3.0, "mask": None, "bias": Y}
    call = {"args": (X, X, kwargs)} if closing_dict else {"args": (X, X), "kwargs": kwargs}
    program = torch.onnx.export(keywords, **call)
    assert names(program.report.inputs) == ["x", "unused", "bias"]
    torch.testing.assert_close(program(Y, Y, bias=X)[0], Y * 3 + 2 * X)


def test_a_named_number_is_an_input():
    program = torch.onnx.export(lambda x, n: x[:n], (X, 2), input_names=["x", "n"])
    assert program(X, 1)[0].shape == (1, 2)


def test_one_tensor_given_twice_and_returned_as_it_is():
    program = torch.onnx.export(lambda a, b: {"a": a, "sum": a - b, "none": None}, (X, X))
    assert names(program.report.outputs) == ["a.out", "sum"]
    torch.testing.assert_close(program(X, Y), (X, X - Y))


class Cache:
    def __init__(self, keys):
        self.keys, self.layers = keys, len(keys)

    def update(self, layer, new):
        self.keys[layer] = torch.cat([self.keys[layer], new])
        return self.keys[layer]


def test_cache_object():
    def model(x, cache):
        return {"y": sum(cache.update(i, x * i).sum() for i in range(cache.layers)), "new": cache}

    cache = Cache([X, Y])
    axes = {"x": {0: "seq"}, "cache.keys.0": {0: "past"}, "cache.keys.1": {0: "past"}}
    program = torch.onnx.export(model, (X, cache), dynamic_axes=axes)
    assert cache.keys[0] is X and cache.keys[1] is Y
    assert names(program.report.outputs) == ["y", "new.keys.0", "new.keys.1"]
    assert program.report.outputs[1].shape == ["past + seq", 2]
    torch.testing.assert_close(program(Y[:1], Cache([X[:2], Y[:2]]))[2], torch.cat([Y[:2], Y[:1]]))


class Total(nn.Module):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place
        self.total = nn.Buffer(torch.zeros(2))

    def forward(self, x):
        self.total = self.total.add_(x.sum(0)) if self.in_place else self.total + x.sum(0)
        return x + self.total


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("wrap", [lambda m: m, lambda m: functools.partial(m)])
def test_state_is_not_dropped_silently(in_place, wrap):
    model = Total(in_place)
    with pytest.warns(ExportWarning, match="changes total.*state_as_io") as caught:
        torch.onnx.export(wrap(model), (X,))
    assert caught[0].filename == __file__ and not model.total.any()


@pytest.mark.parametrize("in_place", [False, True])
def test_state_as_inputs_and_outputs(in_place):
    model = Total(in_place)
    axes = {"x": {0: "n"}}
    program = torch_onnx_ext.export(
        model, (X,), state_as_io=True, dynamic_axes=axes, check_inputs=[(Y,)]
    )
    assert names(program.report.inputs + program.report.outputs) == [
        "x",
        "total",
        "output",
        "total.next",
    ]
    session, state = session_of(program), torch.zeros(2)
    for x in (Y, X[:1], Y[:2]):
        got, state = map(torch.tensor, run(session, (x, state)))
        torch.testing.assert_close(got, model(x))


def test_axes_from_check_inputs():
    def inputs(rows, inner, columns):
        return (torch.randn(rows, inner),), {"b": torch.randn(inner, columns)}

    args, kwargs = inputs(2, 3, 4)
    program = torch_onnx_ext.export(
        lambda a, b: a @ b, args, kwargs=kwargs, check_inputs=[inputs(5, 3, 4), inputs(2, 6, 4)]
    )
    assert [t.shape for t in program.report.inputs] == [["a_dim0", "a_dim1"], ["a_dim1", 4]]
    assert program(torch.ones(7, 9), torch.ones(9, 4))[0].eq(9).all()


def test_axes_that_agree_by_chance_are_given_one_name():
    program = torch_onnx_ext.export(
        lambda x: x.flatten(), (torch.ones(2, 2),), check_inputs=[torch.ones(3, 3)]
    )
    assert program(torch.ones(4, 5))[0].shape == (20,)


def test_check_inputs_with_other_nesting():
    with pytest.raises(ExportError, match="the example holds"):
        torch_onnx_ext.export(lambda xs: sum(xs), ([X, Y],), check_inputs=[([X],)])


def test_nothing_to_export():
    with pytest.raises(ExportError, match="returns no tensor"):
        torch.onnx.export(lambda x: None, (X,))
