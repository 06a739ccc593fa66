"""Translations against PyTorch on extreme values, which the exported example does not contain."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import assert_agrees, check, export, op_types, run, session_of
from torch import nn
from torch.utils._pytree import tree_leaves

INTEGER_DTYPES = [torch.int8, torch.uint8, torch.int32, torch.int64]
FLOAT_DTYPES = [torch.float32, torch.float64]
COLUMN_COUNT = 6


def list_edge_values(dtype):
    if not dtype.is_floating_point:
        limits = torch.iinfo(dtype)
        powers = [2**n + step for n in (3, 5, 6, 7, 15, 24, 31, 53, 62) for step in (-1, 0, 1)]
        values = [sign * value for value in (0, 1, 2, 3, *powers) for sign in (1, -1)]
        values += [limits.min, limits.min + 1, limits.max - 1, limits.max]
        return sorted({value for value in values if limits.min <= value <= limits.max})
    limits = torch.finfo(dtype)
    magnitudes = [0.0, 0.3, 0.5, 1.0, 1.5, 2.0, 2.5, 7.0, 30.0, 89.0, 709.9, 1e-9, 1e3, 8192.0]
    magnitudes += [1e8, 1.7e9 + 0.5, 1e20, 1e-20, 1 - limits.eps, limits.tiny, limits.max, math.inf]
    return [math.nan, *(sign * value for value in magnitudes for sign in (1, -1))]


def generate_operands(dtype, seed):
    """Two matrices that hold every pair of edge values, in a seeded order."""
    values = torch.tensor(list_edge_values(dtype), dtype=dtype)
    pairs = torch.cartesian_prod(values, values).repeat(COLUMN_COUNT, 1)
    order = torch.randperm(len(pairs), generator=torch.Generator().manual_seed(seed))
    return tuple(column.reshape(-1, COLUMN_COUNT).clone() for column in pairs[order].T)


def assert_matches_on_edge_values(function, dtype, opset=18):
    program = export(
        function,
        ["b t:counts"] * 2,
        {"b": 4, "t": COLUMN_COUNT},
        lambda x: x.to(dtype),
        verify=False,
        opset_version=opset,
    )
    operands = generate_operands(dtype, seed=0)
    expected_outputs = tree_leaves(function(*operands))
    actual_outputs = run(session_of(program), operands)
    for index, (actual, expected) in enumerate(zip(actual_outputs, expected_outputs, strict=True)):
        message = f"output {index}"
        if expected.is_floating_point():
            rtol, atol = (1e-9, 1e-12) if expected.dtype == torch.float64 else (1e-4, 1e-6)
            np.testing.assert_allclose(
                actual, expected.numpy(), rtol, atol, err_msg=message, strict=True
            )
        else:
            np.testing.assert_array_equal(actual, expected.numpy(), message, strict=True)


def make_safe_divisor(y):
    """Division by 0, and of the lowest integer by -1, raises or traps in PyTorch."""
    return torch.where((y == 0) | (y == -1), 3, y)


def reduce_extremes(x, y):
    return x.max(), x.max(1), x.min(0), x.amin(1), x.argmax(), x.argmin(1), x.aminmax(dim=1)


def scatter_rows(x, y):
    index = (y > 0).long()
    reductions = ("amax", "amin") if x.is_floating_point() else ("amax", "amin", "sum", "prod")
    return [
        x.scatter_reduce(1, index, y, r, include_self=s) for r in reductions for s in (True, False)
    ]


ORDER_FUNCTIONS = {
    "comparison": lambda x, y: (
        x == y,
        x != y,
        x < y,
        x >= y,
        x == -1,
        x > 300,
        x <= 2.5,
        x < -129,
    ),
    "clamp": lambda x, y: (
        x.relu(),
        x.clamp(1, 100),
        x.clamp(min=y),
        x.clamp(max=7),
        x.clamp(5, 2),
    ),
    "maximum": lambda x, y: (x.maximum(y), x.minimum(y), x.fmax(y), x.fmin(y)),
    "sign": lambda x, y: (x.abs(), -x, x.sign(), x.signbit(), x.heaviside(y)),
    "classification": lambda x, y: (
        x.isnan(),
        x.isinf(),
        x.isfinite(),
        x.isposinf(),
        x.nan_to_num(),
    ),
    "extremes": reduce_extremes,
    "sort": lambda x, y: (x.sort(stable=True), x.sort(descending=True, stable=True), x.topk(2)[0]),
    "median": lambda x, y: (x.median(), x.median(1)[0], x.nanmedian(1)[0], x.kthvalue(5)[0]),
    "running extremes": lambda x, y: (x.cummax(1), x.cummin(1)),
    "logic": lambda x, y: (x.any(1), x.all(1), x.logical_xor(y), x.count_nonzero(1), x.nonzero()),
    "search": lambda x, y: (torch.isin(x, y[0]), torch.bucketize(x, torch.tensor([0, 1, 7]))),
    "scatter": scatter_rows,
    "movement": lambda x, y: (x.tril(), F.pad(x, (1, 2), value=3), x.flip(1), x.where(y > 0, y)),
    "adaptive max": lambda x, y: F.adaptive_max_pool1d(x.double(), 4),
}
INTEGER_FUNCTIONS = {
    "arithmetic": lambda x, y: (x + y, x - y, x * y, x + 100, 3 - x, x.add(y, alpha=3), x.square()),
    "floor division": lambda x, y: (x // 3, x // 4, x // make_safe_divisor(y), x.long() // -3),
    "truncation": lambda x, y: (x.div(make_safe_divisor(y), rounding_mode="trunc"), x / 3),
    "remainder": lambda x, y: (x % 3, x % make_safe_divisor(y), x.fmod(make_safe_divisor(y))),
    "shift": lambda x, y: (x << y, x >> y, 1 << y, [(x << n, x >> n) for n in (1, 7, 31, 63, 64)]),
    "bitwise": lambda x, y: (x & y, x | y, x ^ y, ~x, x & 15),
    "power": lambda x, y: (x**y, x**0, x**2, x**5, 2**y, 3**y, 10**y),
    "sum": lambda x, y: (
        x.sum(),
        x.sum(0, True),
        x.sum(1, dtype=x.dtype),
        x[:, 9:].sum(1),
        x.cumsum(1),
    ),
    "product": lambda x, y: (x.prod(1), x[:, [0, 1]].prod(1, True), x[:, 9:].prod(), x.cumprod(1)),
    "matmul": lambda x, y: (x.T @ y, torch.einsum("ij,ij->i", x, y), F.linear(x, y[:3])),
    "gcd": lambda x, y: (x // 2).gcd(y // 2),
    "unique": lambda x, y: x.unique(return_inverse=True, return_counts=True),
    "pooling": lambda x, y: (F.max_pool2d(x[None], 2), F.max_pool2d(x[None], 3, 1, 1)),
    "average": lambda x, y: F.avg_pool2d(x.long()[None] // 16, 3, 2, 1),
    "cast": lambda x, y: [x.to(dtype) for dtype in (*INTEGER_DTYPES, *FLOAT_DTYPES, torch.bool)],
}
UNARY_NAMES = """sqrt rsqrt reciprocal exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos
atan tanh asinh acosh atanh erf erfc erfinv sigmoid logit floor ceil round trunc frac frexp
lgamma""".split()
ACTIVATION_NAMES = """relu6 elu selu celu leaky_relu softplus softsign silu mish hardsigmoid
logsigmoid hardshrink softshrink tanhshrink""".split()
BINARY_NAMES = """add sub mul div floor_divide pow atan2 hypot copysign logaddexp logaddexp2
xlogy isclose""".split()
FLOAT_FUNCTIONS = {
    **{name: lambda x, y, name=name: getattr(torch, name)(x) for name in UNARY_NAMES},
    **{name: lambda x, y, name=name: getattr(F, name)(x) for name in ACTIVATION_NAMES},
    **{name: lambda x, y, name=name: getattr(torch, name)(x, y) for name in BINARY_NAMES},
    # Beyond these bounds an intermediate value overflows in PyTorch's own kernel.
    "hyperbolic": lambda x, y: (x.clamp(-709, 709).sinh(), x.clamp(-709, 709).cosh()),
    "i0": lambda x, y: x.clamp(-88, 88).i0(),
    "hardswish": lambda x, y: F.hardswish(x.clamp(max=1e30)),
    "remainder": lambda x, y: [
        f(x, y.masked_fill((x / y).isinf(), 3)) for f in (torch.remainder, torch.fmod)
    ],
    # Next to a pole PyTorch's float64 result has no correct digit.
    "digamma": lambda x, y: x.masked_fill((x + 1).abs() < 1e-6, -1).digamma(),
    "gelu": lambda x, y: [F.gelu(x.clamp(-1e30, 1e30), approximate=a) for a in ("none", "tanh")],
    "scalar power": lambda x, y: [x**n for n in (0, 2, 3, -1, -2, 0.5, -0.5, 1.5)],
    "lerp": lambda x, y: (x.lerp(y, 1.0), x.lerp(y, 0.0), x.lerp(y, (x > 0).to(x.dtype))),
    "softmax": lambda x, y: (x.softmax(1), x.log_softmax(1), x.logsumexp(1), x[:, 9:].logsumexp(1)),
    "logcumsumexp": lambda x, y: x.logcumsumexp(1),
    "quantile": lambda x, y: [x.nanquantile(0.25, 1, interpolation=i) for i in ("linear", "lower")],
    "norm": lambda x, y: [x.norm(p, 1) for p in (0, 1, math.inf, -math.inf)],
}


@pytest.mark.parametrize("dtype", INTEGER_DTYPES + FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("name", ORDER_FUNCTIONS)
def test_ordering(name, dtype):
    assert_matches_on_edge_values(ORDER_FUNCTIONS[name], dtype)


@pytest.mark.parametrize("dtype", INTEGER_DTYPES, ids=str)
@pytest.mark.parametrize("name", INTEGER_FUNCTIONS)
def test_integers(name, dtype):
    assert_matches_on_edge_values(INTEGER_FUNCTIONS[name], dtype)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("name", FLOAT_FUNCTIONS)
def test_floats(name, dtype):
    assert_matches_on_edge_values(FLOAT_FUNCTIONS[name], dtype)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
@pytest.mark.parametrize("name", ["clamp", "maximum", "extremes", "scatter"])
def test_old_opset(name, dtype):
    assert_matches_on_edge_values(ORDER_FUNCTIONS[name], dtype, opset=11)


def test_float_comparison_before_equal_took_floats():
    assert_matches_on_edge_values(ORDER_FUNCTIONS["comparison"], torch.float32, opset=9)


@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("base, logarithm", [(2, torch.log2), (10, torch.log10)])
def test_logarithm_of_a_power_is_exact(base, logarithm, dtype):
    exponents = range(-126, 128) if base == 2 else range(23)
    powers = torch.tensor([float(base) ** n for n in exponents], dtype=dtype)
    program = export(lambda x: logarithm(x), ["t"], {"t": 3}, lambda x: x.to(dtype), verify=False)
    assert run(session_of(program), [powers])[0].tolist() == list(exponents)


@pytest.mark.parametrize("opset", [18, 23])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_attention_with_fully_masked_rows(dtype, opset):
    def model(x, mask):
        return F.scaled_dot_product_attention(x, x, x, mask)

    lowest = torch.finfo(dtype).min
    rows = [[lowest] * 4, [-math.inf] * 4, [lowest, *[-math.inf] * 3], [0, 0, lowest, -math.inf]]
    inputs = torch.randn(2, 3, 4, 8).to(dtype), torch.tensor(rows, dtype=dtype)
    specs, sizes = ["b 3 t 8", "t t"], {"b": 2, "t": 5}
    program = export(model, specs, sizes, lambda x: x.to(dtype), verify=False, opset_version=opset)
    assert_agrees(session_of(program), model, inputs, 1e-2 if dtype == torch.float16 else 1e-5)


DOUBLE_PRECISION_LAYERS = {
    "conv": lambda: nn.Conv2d(4, 6, (3, 2), 2, 1, groups=2, bias=False),
    "transposed conv": lambda: nn.ConvTranspose2d(4, 6, 3, (2, 1), 1, (1, 0), 2, dilation=2),
    "average pool": lambda: nn.AvgPool2d(3, 2, 1),
    "adaptive pool": lambda: nn.AdaptiveAvgPool2d(1),
    "group norm": lambda: nn.GroupNorm(2, 4),
    "instance norm": lambda: nn.InstanceNorm2d(4, affine=True),
    "prelu": lambda: nn.PReLU(4),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample(size=(5, 17), mode="bilinear"),
}


@pytest.mark.parametrize("name", DOUBLE_PRECISION_LAYERS)
def test_float64_layers_keep_their_precision(name):
    layer = DOUBLE_PRECISION_LAYERS[name]().double().eval()
    check(layer, "b 4 h w", convert=lambda x: x.double() / 3, tolerance=1e-11)


def test_float64_determinant_keeps_its_precision():
    check(
        lambda x: x.det(),
        "b s s",
        convert=lambda x: x.double() / 3,
        tolerance=1e-11,
        s=(4, 1, 0, 5),
    )


def test_running_product_stays_at_zero_or_infinity():
    def model(x):
        return x.cumprod(1)

    heads = [[0, 2], [math.inf, 2], [2, math.nan], [0, math.inf], [-math.inf, 0]]
    rows = [head + [factor] * 40 for head in heads for factor in (-1e30, -1e-30)]
    assert_agrees(session_of(check(model, "b t")), model, [torch.tensor(rows)])


@pytest.mark.parametrize("scale", [1.05, 1.3, 2.1, (1.5, 1.2)])
def test_nearest_resize_that_keeps_or_doubles_an_axis(scale):
    def model(x):
        return F.interpolate(x, scale_factor=scale)

    check(model, "1 2 h w", h=(100, 4, 200, 3, 55), w=(100, 4, 4, 30, 2))


LEAN_FUNCTIONS = {
    "relu": (lambda x: x.relu(), ["Relu"]),
    "softmax": (lambda x: x.softmax(-1), ["Softmax"]),
    "log_softmax": (lambda x: x.log_softmax(-1), ["LogSoftmax"]),
    "max pool": (lambda x: F.max_pool1d(x, 2), ["MaxPool"]),
    "argmax": (lambda x: x.argmax(-1, keepdim=True), ["TopK"]),
    "mask sum": (lambda x: (x > 0).sum(-1), ["Greater", "Cast", "ReduceSum"]),
    "index division": (lambda x: x.argmax(-1, keepdim=True) // 3, ["TopK", "Div"]),
}


@pytest.mark.parametrize("name", LEAN_FUNCTIONS)
def test_ordinary_operators_stay_lean(name):
    function, expected = LEAN_FUNCTIONS[name]
    assert op_types(check(function, "b 3 h")) == expected


@pytest.mark.parametrize(
    "equation, specs",
    [
        ("ij,kj->ik", ["b t", "s t"]),
        ("bij,bjk,k->ib", ["b 2 t", "b t s", "s"]),
        ("...j,...j->...", ["b 1 t", "s t"]),
        ("ij->i", ["b t"]),
    ],
)
def test_einsum_over_an_empty_axis(equation, specs):
    check(lambda *xs: torch.einsum(equation, *xs), *specs, t=(3, 0, 1, 5))


def test_unique_keeps_the_elements_beside_nan():
    def model(x):
        return torch.unique(x.log().round(), return_counts=True)

    check(model, "t", options={"verify": False})


@pytest.mark.parametrize("options", [{"scale_factor": 1.1}, {"size": 1, "align_corners": True}])
def test_antialiased_resize_to_the_same_size_or_to_one(options):
    check(lambda x: F.interpolate(x, mode="bilinear", antialias=True, **options), "1 1 h w")
