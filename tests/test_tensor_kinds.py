"""Quantized tensors, sparse tensors, and subclasses with overrides."""

import pytest
import torch
import torch.nn.functional as F
from support import check, op_types
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch")


def list_stored_bytes(program):
    return [value.const_value.nbytes for value in program.model.graph.initializers.values()]


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 1)
        self.activation, self.head = activation, nn.Linear(8, 3)
        self.add, self.cat = (nn.quantized.FloatFunctional() for _ in range(2))

    def forward(self, x):
        x = self.activation(self.first(x))
        if x.shape[2] > 10:
            x = F.max_pool2d(x, 2)
        x = self.cat.cat([x, self.add.add_relu(x, self.second(x))], 1)
        return self.head(F.adaptive_avg_pool2d(x, 1).flatten(1))


def quantize_eagerly(model, *shape):
    model = quantization.QuantWrapper(model).eval()
    model.qconfig = quantization.get_default_qconfig("x86")
    for module in model.modules():
        if isinstance(module, nn.ConvTranspose2d):
            module.qconfig = quantization.default_qconfig
    quantization.prepare(model, inplace=True)(torch.randn(shape))
    return quantization.convert(model)


ACTIVATIONS = [
    *(nn.ReLU(inplace=True), nn.ReLU6(), nn.Hardswish(), nn.Hardsigmoid(), nn.Sigmoid(), nn.Tanh()),
    *(nn.LeakyReLU(), nn.ELU(), nn.BatchNorm2d(4), nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2)),
    *(nn.ConvTranspose2d(4, 4, 2, 2), nn.AvgPool2d(2), nn.Dropout(), nn.ChannelShuffle(2)),
]


@pytest.mark.parametrize("activation", ACTIVATIONS, ids=lambda module: type(module).__name__)
def test_static_quantization_follows_branches(activation):
    model = quantize_eagerly(Residual(activation), 8, 3, 12, 12)
    program = check(model, "b 3 h w", tolerance=3 * model.module.head.scale)
    assert {"If", "QuantizeLinear", "DequantizeLinear"} <= set(op_types(program))


def test_graph_mode_quantization_keeps_integer_weights():
    model, example = nn.Sequential(nn.Conv1d(8, 64, 3, 1, 1), nn.ReLU()), torch.randn(4, 8, 9)
    mapping = quantization.get_default_qconfig_mapping("x86")
    model = quantize_fx.prepare_fx(model.eval(), mapping, (example,))
    model(example)
    program = check(quantize_fx.convert_fx(model), "b 8 t", tolerance=0.03)
    assert max(list_stored_bytes(program)) == 8 * 64 * 3


class First(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        result = self.layer(x)
        return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize(
    ("layer", "spec"),
    [
        (nn.Linear(8, 64), "b t 8"),
        (nn.LSTM(8, 4, 2, bidirectional=True), "t b 8"),
        (nn.GRU(8, 4, batch_first=True), "b t 8"),
        (nn.LSTMCell(8, 4), "b 8"),
        (nn.GRUCell(8, 4), "b 8"),
    ],
)
def test_dynamic_quantization(layer, spec):
    program = check(quantization.quantize_dynamic(First(layer)), spec, tolerance=1e-3)
    assert "MatMulInteger" in op_types(program)


@pytest.mark.parametrize("layer", [nn.Embedding(10, 64), nn.EmbeddingBag(10, 64, mode="sum")])
def test_quantized_embedding(layer):
    settings = {type(layer): quantization.float_qparams_weight_only_qconfig}
    program = check(quantization.quantize_dynamic(First(layer), settings), "b t:ids")
    assert max(list_stored_bytes(program)) == 10 * 64


def build_adjacency(x, edges):
    return torch.sparse_coo_tensor(edges, x[edges[0], 0], (len(x), len(x)))


@pytest.mark.parametrize(
    "compute",
    [
        lambda a, x: torch.sparse.mm(a, x),
        lambda a, x: x.T @ (a * 2).t() + a.is_sparse,
        lambda a, x: (a.coalesce().indices(), a.coalesce().values()),
        lambda a, x: torch.sparse.sum(a, 1).to_dense() + a.to_dense() + torch.mv(a, x[:, 0]),
        lambda a, x: torch.addmm(x, a + a * x[:, 1], x, beta=0.5) + (a - a).is_sparse,
        lambda a, x: torch.div(a, 0.5, rounding_mode="floor").to_dense(),
        lambda a, x: x.relu().to_sparse().values(),
    ],
)
def test_sparse_tensor_built_in_forward(compute):
    check(lambda x, e: compute(build_adjacency(x, e), x), "h 3", "2 s:ids", h=(10, 13, 11, 20))


@pytest.mark.parametrize("convert", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_sparse_weight_stays_sparse(convert):
    model = nn.Module()
    model.register_buffer("weight", convert(torch.eye(100).roll(1, 0)))
    model.forward = lambda x: (model.weight @ x.T, F.linear(x, model.weight))
    assert sum(list_stored_bytes(check(model.forward, "b 100"))) < 4 * 100 * 100 / 4


class Scaled(torch.Tensor):
    """Integer codes and a scale, as weight-only quantization libraries define them."""

    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func is F.linear:
            return args[0] @ args[1].codes.T.float() * args[1].scale
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return cls(func(args[0].codes, *args[1:]), args[0].scale)


def test_wrapper_subclass_is_interpreted():
    weight = Scaled(torch.randint(-99, 99, (64, 64), dtype=torch.int8), 0.01)
    program = check(lambda x: F.linear(x, weight) + F.linear(x, weight.flip(0)), "b 64")
    assert max(list_stored_bytes(program)) == 64 * 64


class Offset(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs)
        return result + 1 if func in (F.softmax, torch.Tensor.__getitem__) else result


def test_function_override_sees_the_public_function():
    check(lambda x: F.softmax(x.as_subclass(Offset).T[1:] * 2, 0).as_subclass(torch.Tensor), "t 3")


@pytest.mark.parametrize("is_fake", [False, True])
def test_full_range_products_do_not_saturate(is_fake):
    import torch.ao.quantization.fx._decomposed  # noqa: F401

    ops, codes = torch.ops.quantized_decomposed, torch.full((8, 8, 1, 1), 127, dtype=torch.int8)

    def round_to_grid(x, scale):
        return torch.fake_quantize_per_tensor_affine(x, scale, 0, 0, 255)

    def convolve(x):
        weight = ops.dequantize_per_tensor(codes, 1 / 128, 0, -127, 127, torch.int8)
        if is_fake:
            weight = torch.fake_quantize_per_tensor_affine(codes / 128, 1 / 128, 0, -127, 127)
        return round_to_grid(F.conv2d(round_to_grid(x + 10, 1 / 256), weight), 1 / 16)

    check(convolve, "b 8 h w", options={"verify": False})


class Counted(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        result = func(*[x.inner if type(x) is cls else x for x in args], **kwargs or {})
        return cls(result + (func is torch.ops.aten.mm.default))


def test_dispatch_sees_decomposed_operators():
    check(lambda x, y: (Counted(x) @ y).inner, "b t", "t s")
