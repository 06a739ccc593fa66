"""Operators against PyTorch, at several sizes, opsets and dtypes."""

import pytest
import torch
import torch.nn.functional as F
from support import assert_agrees, check, export, op_types, session_of
from torch import nn
from torch.nn.utils import rnn

from torch_onnx_ext import ExportError

WITH_EMPTY = {"b": (2, 3, 1, 0, 2), "t": (6, 11, 1, 4, 0)}

LAYOUT = {
    "view": lambda x: x.view(x.size(0), x.size(1), 2, 2),
    "reshape": lambda x: x.transpose(0, 1).reshape(x.size(0), x.size(1), 4),
    "flatten": lambda x: (x.flatten(), x.flatten(1), x.flatten(0, 1)),
    "unflatten": lambda x: x.flatten(0, 1).unflatten(0, x.shape[:2]),
    "cat": lambda x: torch.cat([x, torch.empty(0), x[:, 1:]], 1),
    "stack": lambda x: [torch.stack([x, x], dim) for dim in (0, 2, -1)],
    "unbind": lambda x: x.unbind(-1),
    "slice": lambda x: (x[:, 2:9], x[:, -3:], x[:, : -x.size(0)], x[:, 1 :: x.size(0) + 1]),
    "narrow": lambda x: x.narrow(1, x.size(1) // 3, x.size(1) // 2),
    "split": lambda x: x.split([x.size(1) // 2, x.size(1) - x.size(1) // 2], 1),
    "chunk": lambda x: x.chunk(3, -1),
    "tensor_split": lambda x: (x.tensor_split(3, 1), x.tensor_split([1, 5], 1)),
    "expand": lambda x: x[..., :1, None].expand(-1, -1, 3, x.size(0)),
    "roll": lambda x: (x.roll(7, 1), x.roll(-x.size(0), 1), x.roll(1, 1)),
    "where": lambda x: torch.where(x.bool(), x, x.flip(1)),
}


@pytest.mark.parametrize("name", LAYOUT)
@pytest.mark.parametrize("opset", [11, 13, 20])
def test_layout_at_every_size(name, opset):
    check(LAYOUT[name], "b t 4", options={"opset_version": opset}, **WITH_EMPTY)


@pytest.mark.parametrize(
    "dtype", [torch.float16, torch.float64, torch.int64, torch.int32, torch.bool]
)
def test_dtypes(dtype):
    def model(x):
        moved = [LAYOUT[name](x) for name in ("reshape", "stack", "slice", "where")]
        return (
            moved,
            x + x,
            x * x,
            x.sum(1),
            x.amax(1),
            x.cumsum(1),
            x.tril(),
            x.sort(1).values,
            x.erf(),
        )

    check(
        model,
        "b t 4:ids",
        convert=lambda x: x.to(dtype),
        tolerance=2e-3 if dtype == torch.float16 else 1e-5,
    )


def write(change):
    def model(x):
        x = x.clone()
        earlier = x[:, :2]
        change(x)
        return x, earlier

    return model


WRITES = {
    "slice": lambda x: x[:, 1::2].mul_(2),
    "augmented": lambda x: x.__setitem__((..., 0), x[..., 0].add_(1)),
    "view": lambda x: x.view(-1, 4)[:, 0].fill_(1),
    "narrow": lambda x: x.narrow(1, 0, x.size(1) // 2).zero_(),
    "unbind": lambda x: x.unbind(-1)[3].neg_(),
    "chunk": lambda x: x.chunk(2, -1)[1].copy_(x[..., :2]),
    "transpose": lambda x: x.permute(2, 0, 1).transpose(0, 1)[0].clamp_(min=0),
    "diagonal": lambda x: x.diagonal(0, 1, 2).add_(5),
    "mask": lambda x: x.__setitem__(x > 0, x[x > 0] * 2),
    "out": lambda x: torch.mul(x[..., 0], 3, out=x[..., 1]),
    "reshaped in place": lambda x: x[0].unsqueeze_(0).transpose_(1, 2)[:, 1].zero_(),
    "repeats": lambda x: x.index_put_((torch.tensor([0, -1, 0]),), x[0].cos(), accumulate=True),
    "index_add": lambda x: x.index_add_(2, torch.tensor([1, 1, 0, 1]), x.sin()),
}


@pytest.mark.parametrize("name", WRITES)
def test_writes_through_views(name):
    check(write(WRITES[name]), "b t 4")


FUNCTIONS = {
    "floor division": lambda x: ((x * 9).long() // 4, (x * 9).long() % -4, x // 0.3, x % 0.7),
    "near zero": lambda x: ((x * 1e-7).expm1() * 1e7, (x * 1e-7).log1p() * 1e7),
    "special": lambda x: (
        x.lgamma(),
        x.erfc(),
        x.tanh().mul(0.9).erfinv(),
        x.i0(),
        x.atan2(x.flip(1)),
    ),
    "moments": lambda x: (x.var((0, 2)), x.logsumexp(1), x.norm(3, 1), x.mean(1)),
    "order": lambda x: (
        x.median(1),
        x.quantile(0.3, 1),
        x.kthvalue(2),
        x.topk(min(3, x.size(1)), 1),
    ),
    "scans": lambda x: (x.cummax(1), x.cumprod(1), x.logcumsumexp(1), x.diff(dim=1)),
    "search": lambda x: torch.searchsorted(x.flatten().sort().values, x * 0.9),
    "counts": lambda x: (x.abs().long().flatten().bincount(), x.histc(5), torch.isin(x, x[0])),
    "index": lambda x: (x[:, [0, -1], [1, 2]], x[x[..., 0] > 0], x[torch.arange(len(x)), -1]),
    "index_fill": lambda x: x.index_fill(1, torch.tensor([-1]), 2.0),
    "scatter": lambda x: x.scatter_reduce(2, (x > 0).long(), x, "mean", include_self=False),
    "fft": lambda x: torch.fft.irfft(torch.fft.rfft(x, dim=1) * (1 + 2j), x.size(1), 1),
    "complex": lambda x: (torch.view_as_complex(x.unflatten(-1, (2, 2))) * 1j).conj().angle(),
    "solve": lambda x: torch.linalg.solve(x @ x.mT + torch.eye(x.size(1)), x),
    "inverse": lambda x: torch.linalg.inv(x.mT @ x + torch.eye(4)),
    "distance": lambda x: (torch.cdist(x, x + 1), torch.cdist(x, x + 1, p=1)),
    "norms": lambda x: (F.layer_norm(x, x.shape[1:]), F.rms_norm(x, (4,))),
    "loss": lambda x: F.cross_entropy(x.mT, x.argmin(-1), ignore_index=7, label_smoothing=0.1),
    "decomposition": lambda x: F.multi_margin_loss(x[0], x[0].argmin(-1)),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions(name):
    check(FUNCTIONS[name], "b t 4")


IMAGES = {
    "adaptive": lambda x: (
        F.adaptive_avg_pool2d(x, (3, 4)),
        F.adaptive_max_pool2d(x, (5, 2), True),
    ),
    "ceil mode": lambda x: (
        F.max_pool2d(x, 2, 3, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, True),
    ),
    "computed kernel": lambda x: (
        F.avg_pool2d(x, x.shape[2:]),
        F.max_pool2d(x, (x.size(2) // 2, 2)),
    ),
    "unpool": lambda x: F.max_unpool2d(
        *F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape
    ),
    "fold": lambda x: F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1),
    "resize": lambda x: [
        F.interpolate(x, (10, 14), mode=m) for m in ("nearest", "nearest-exact", "bicubic", "area")
    ],
    "scale": lambda x: [
        F.interpolate(x, scale_factor=s, mode="bilinear") for s in (0.5, 0.7, 1.5, 2)
    ],
    "antialias": lambda x: F.interpolate(x, (4, 5), mode="bilinear", antialias=True),
    "groups": lambda x: F.conv2d(x.flatten(0, 1)[None], x[:, :, :3, :3], groups=x.size(0)),
    "same": lambda x: F.conv2d(x, torch.ones(1, 2, 2, 3), padding="same"),
    "pad": lambda x: [
        F.pad(x, (x.size(3) // 3, 2, 1, -1), m) for m in ("constant", "reflect", "circular")
    ],
    "group norm": lambda x: (F.group_norm(x, 2), F.instance_norm(x)),
}


@pytest.mark.parametrize("name", IMAGES)
def test_images(name):
    check(IMAGES[name], "b 2 h w")


@pytest.mark.parametrize("opset", [14, 20, 23])
def test_attention(opset):
    def model(q, kv, mask):
        attend = F.scaled_dot_product_attention
        return attend(q, kv, kv, mask, enable_gqa=True), attend(q[:, :2], kv, kv, is_causal=True)

    program = check(model, "b 4 t 8", "b 2 s 8", "b 1 t s:bool", options={"opset_version": opset})
    assert ("Attention" in op_types(program)) == (opset >= 23)


@pytest.mark.parametrize("opset", [9, 10])
def test_arguments_that_are_attributes_at_old_opsets(opset):
    def model(x):
        return F.pad(x, (1, 2), value=3.0), x.clamp(-1, 1), x[:, 1:].sum(1), x.topk(1).values

    check(model, "b t", options={"opset_version": opset})


def test_transformer():
    check(nn.Transformer(8, 2, 1, 1, 16, batch_first=True).eval(), "b s 8", "b t 8", example=2)


@pytest.mark.parametrize(
    "layer",
    [nn.LSTM(4, 3, 2, bidirectional=True), nn.GRU(4, 3), nn.RNN(4, 3), nn.LSTM(4, 3, proj_size=2)],
)
def test_recurrent_layers(layer):
    check(layer.eval(), "t b 4")


@pytest.mark.parametrize("kind", [nn.RNN, nn.GRU, nn.LSTM])
def test_recurrent_layers_without_bias(kind):
    check(kind(4, 3, 2, bias=False, bidirectional=True).eval(), "t b 4")


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
@pytest.mark.parametrize("opset", [13, 17, 20])
def test_embedding_bag(mode, opset):
    layer = nn.EmbeddingBag(10, 3, mode=mode, padding_idx=2)
    check(layer.eval(), "b t:ids", options={"opset_version": opset})


@pytest.mark.parametrize("name", ["repeats", "index_add"])
def test_accumulating_writes_before_scatter_could_reduce(name):
    check(write(WRITES[name]), "b t 4", options={"opset_version": 13})


def test_scatter_by_sorting_at_every_size():
    def model(x):
        return x.scatter_add(2, (x[..., :3] > 0).long(), x)

    check(model, "b t 4", options={"opset_version": 13}, **WITH_EMPTY)


def test_integer_reductions_at_every_size():
    def model(x):
        return x.sum(1), x.sum((0, 2), keepdim=True), x.sum(), x.prod(1), x.prod(0, keepdim=True)

    check(model, "b t 4:ids", **WITH_EMPTY)


def test_packed_sequences():
    layer = nn.GRU(4, 3, bidirectional=True)

    def model(x, lengths):
        packed = rnn.pack_padded_sequence(x, lengths, enforce_sorted=False)
        return rnn.pad_packed_sequence(layer(packed)[0], padding_value=-1.0)

    check(model, "s b 4", "b:counts")


def test_a_python_operator_is_traced_through():
    @torch.library.custom_op("tests::per_step", mutates_args=())
    def per_step(x: torch.Tensor, scale: int) -> torch.Tensor:
        return x * scale / x.size(1)

    check(lambda x: per_step(x, x.size(0)), "b t")


def test_every_missing_operator_is_listed_with_its_line_and_opset():
    def model(x):
        return torch.linalg.eigvals(x).real, torch.fft.fft(x).real

    with pytest.raises(ExportError) as caught:
        export(model, ["3 3"], {}, opset_version=13)
    text = str(caught.value)
    assert "linalg_eigvals" in text and "opset 17" in text and "test_operators.py:" in text


def test_a_missing_operator_that_no_output_needs_is_harmless():
    check(lambda x: (torch.linalg.eigvals(x[:1, :1]), x + 1)[1], "b t")


def test_the_symbolic_of_an_autograd_function_is_used_through_an_alias():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 2)
        symbolic = staticmethod(lambda g, x: g.op("Sum", x, x))

    twice = Twice.apply
    assert op_types(check(lambda x: twice(x), "b t")) == ["Sum"]


def test_autocast():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return F.linear(x, torch.ones(3, 4)).float()

    check(model, "b t 4", tolerance=3e-2)


def test_a_running_product_may_leave_the_range_of_its_type_and_return():
    program = check(lambda x: x.cumprod(0), "t")
    assert_agrees(
        session_of(program), lambda x: x.cumprod(0), [torch.tensor([1e-30, 1e-30, 1e30, 1e30])]
    )
    assert [loop.text for loop in program.report.loops] == ["the steps of one operator"]
