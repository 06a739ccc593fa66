"""Function transforms, factorizations, bit casts, sampling and older idioms."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import check
from torch._higher_order_ops import associative_scan, scan
from torch.nn.attention.flex_attention import flex_attention

import torch_onnx_ext

UNVERIFIED = {"verify": False}


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: torch.vmap(torch.dot)(x, x),
        lambda x, y: torch.vmap(lambda row: (row @ y).softmax(0), out_dims=1)(x),
        lambda x, y: torch.vmap(lambda a, b: {"sum": a[:, None] + b}, (1, 0))(x, y),
        lambda x, y: torch.vmap(lambda row: row[row.argmax()] * y.sum(0))(x),
        lambda x, y: torch.vmap(torch.vmap(torch.maximum, (None, 0)), (0, None))(x[0], y[0]),
        lambda x, y: torch.vmap(lambda row: F.conv1d(F.pad(row[None], (2, 0)), y[None, :1, :2]))(x),
        lambda x, y: torch.vmap(lambda row: row.cos() if len(row) > 8 else row.roll(1))(x),
        lambda x, y: associative_scan(lambda a, b: a * b, x, 1, True, "generic"),
        lambda x, y: torch._higher_order_ops.map(lambda row: row @ y, x),
        lambda x, y: scan(lambda total, row: (total / 2 + row, total * 2), y[0] * 0, y),
    ],
)
def test_function_transform(function):
    check(function, "b t", "t s", options=UNVERIFIED)


@pytest.mark.filterwarnings("ignore:flex_attention")
def test_flex_attention():
    def attend(x):
        return flex_attention(x, x, x, lambda score, b, h, q, k: score - (h + 1) * (q - k).abs())

    check(attend, "b 2 t 8", options=UNVERIFIED)


def rotate_best(a):
    u, _, vh = torch.linalg.svd(a[:, :3].mT @ a[:, -3:].sin())
    scales = torch.eye(3).repeat(len(a), 1, 1)
    scales[:, 2, 2] = torch.det(u) * torch.det(vh)
    return u @ scales @ vh


def flip_last_vector(a):
    u, _, v = torch.svd(a[0, :3])
    v[:, -1] *= torch.det(v @ u.T).sign()
    return v @ u.T


def truncate_rank(a):
    u, s, vh = torch.linalg.svd(a, full_matrices=False)
    return u[..., :2] @ torch.diag_embed(s[..., :2]) @ vh[..., :2, :], s, vh.abs()


def whiten(a):
    values, vectors = torch.linalg.eigh(a.mT @ a + torch.eye(3))
    return vectors * values.rsqrt()[:, None] @ vectors.mT, vectors[..., 2] / vectors[..., :1, 2]


@pytest.mark.filterwarnings("ignore:The file checks")
@pytest.mark.parametrize(
    "function",
    [
        *(rotate_best, flip_last_vector, truncate_rank, whiten),
        *(torch.linalg.qr, torch.linalg.pinv, torch.linalg.lu, torch.linalg.matrix_rank),
        lambda a: torch.linalg.lstsq(a, a.cos()).solution,
    ],
)
def test_factorization(function):
    torch.manual_seed(0)
    check(lambda a: function(a), "b s 3", tolerance=1e-3, options=UNVERIFIED)


@pytest.mark.parametrize(
    "function",
    [
        lambda a: torch.linalg.svd(a).U,
        lambda a: torch.linalg.svd(a).Vh.sum(0) ** 2,
        lambda a: torch.linalg.svd(a).Vh * torch.linalg.svd(a).Vh.mT,
        lambda a: torch.linalg.svd(a).Vh[:, 0].T @ torch.linalg.svd(a).Vh[:, 1],
        lambda a: torch.linalg.eigh(a.mT @ a).eigenvectors @ (a.mT @ a),
    ],
)
def test_result_that_depends_on_signs_is_refused(function):
    with pytest.raises(torch_onnx_ext.ExportError, match="signs"):
        check(function, "b s 3", options=UNVERIFIED)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x.view(torch.int32) & 0x7FFFFFFF).view(torch.float32),
        lambda x: (x * 1e-40).view(torch.int32),
        lambda x: x.half().view(torch.int16),
    ],
)
def test_view_as_other_dtype(function):
    check(function, "b t", tolerance=0, options=UNVERIFIED)


@pytest.mark.parametrize(
    "create",
    [
        lambda x: torch.distributions.Beta(x, 2.0),
        lambda x: torch.distributions.Gamma(x, 2.0),
        lambda x: torch.distributions.Poisson(x * 20),
        lambda x: torch.distributions.Binomial(10, x),
        lambda x: torch.distributions.Laplace(x, 0.5),
        lambda x: torch.distributions.Exponential(1 / x),
        lambda x: torch.distributions.LogNormal(x, 0.2),
    ],
)
def test_samples_have_the_mean_and_variance(create):
    x = torch.full((40_000,), 0.6)
    options = dict(input_names=["x"], dynamic_axes={"x": [0]}, dynamo=False)
    (samples,) = torch_onnx_ext.export(lambda x: create(x).sample(), (x[:3],), **options)(x)
    expected = create(x[0])
    torch.testing.assert_close(samples.mean(), expected.mean, rtol=0.05, atol=0)
    torch.testing.assert_close(samples.var(), expected.variance, rtol=0.1, atol=0)


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_ctc_loss(reduction):
    def compute_loss(scores, labels, counts):
        lengths = (len(scores) - counts + 1).clamp(min=1)
        arguments = scores.log_softmax(2), labels % 3 + 1, lengths, counts
        return F.ctc_loss(*arguments, reduction=reduction, zero_infinity=True)

    check(compute_loss, "t b 4", "b 3:ids", "b:counts", options=UNVERIFIED)


def test_nested_tensor_inside_the_model():
    def embed(a, b):
        ragged = torch.nested.as_nested_tensor([a, b], layout=torch.jagged)
        ragged = F.linear(F.gelu(ragged), torch.eye(4)[:3]) + ragged.softmax(-1)[..., :3]
        return ragged.values(), ragged.offsets(), ragged.to_padded_tensor(0.0), ragged.sum(1)

    check(embed, "s 4", "t 4", options=UNVERIFIED)


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize(
    "function",
    [
        lambda x: x * np.float32(2) + np.sqrt(x.shape[1]) + np.ones(1, "f"),
        lambda x: torch.from_numpy(np.exp(x.numpy()) * 2 + 1),
        lambda x: torch.tensor(np.clip(x.numpy(), 0, 1).sum(axis=1)[:, None].astype(np.float64)),
        lambda x: np.abs(x) + np.tanh(x),
        lambda x: torch.as_tensor(x.numpy()[np.zeros(len(x), np.uint8)].sum(axis=())),
        lambda x: torch.as_tensor(np.array([len(x), x.numpy()[0, 0]])),
        lambda x: torch.as_tensor((x.numpy() * 9).astype(np.int32) // np.zeros(x.shape, np.int32)),
        lambda x: torch.as_tensor(np.vstack(np.meshgrid(range(len(x)), np.linspace(0, 1, len(x))))),
        lambda x: x * (x.data_ptr() == x.sin().data_ptr()) + (x.data_ptr() == x.data_ptr()),
    ],
)
def test_numpy_arithmetic(function):
    check(function, "b t", options=UNVERIFIED)


def encode_positions(x):
    angles = np.arange(x.shape[1])[:, None] / np.power(100, np.arange(0, 4, 2) / 4)
    table = np.zeros((x.shape[1], 4), np.float32)
    table[:, 0::2], table[:, 1::2] = np.sin(angles), np.cos(angles)
    return x @ torch.from_numpy(table)


def write_through_numpy(x):
    y = x * 2
    array = y.numpy()
    array[array < 0] = 0
    array -= array.mean(1, keepdims=True)
    peak = array.max()
    return y, torch.as_tensor(np.where(array > peak / 2, array, 1) // 0.5), float(peak)


@pytest.mark.parametrize("function", [encode_positions, write_through_numpy])
def test_numpy_program(function):
    check(function, "b t", options=UNVERIFIED)


def test_module_selected_by_formatted_index():
    experts = torch.nn.ModuleDict({f"expert_{i}": torch.nn.Linear(4, 4) for i in range(40)})

    def route(x):
        for index in F.one_hot((x[:, 0] * 99).long() % 40, 40).any(0).nonzero():
            x = x + experts[f"expert_{index[0]}"](x).tanh() / 9
        return x

    check(route, "t 4", options=UNVERIFIED)
