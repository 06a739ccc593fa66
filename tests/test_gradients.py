"""Derivatives inside forward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_onnx_ext

SIZES = [(3, 5), (1, 1), (1, 4), (6, 1), (2, 9)]


def assert_exports(model, sizes=SIZES, create_input=torch.randn, axes=(0, 1)):
    torch.manual_seed(0)
    options = dict(input_names=["x"], dynamic_axes={"x": list(axes)}, dynamo=False, verify=False)
    program = torch_onnx_ext.export(model, (create_input(*sizes[0]),), **options)
    for shape in sizes:
        x = create_input(*shape)
        expected = torch.utils._pytree.tree_leaves(model(x.clone()))
        torch.testing.assert_close(list(program(x)), expected, atol=1e-4, rtol=1e-4)
    return program


def differentiate(function):
    def compute_gradient(x):
        x = x.detach().requires_grad_()
        return torch.autograd.grad(function(x).sin().sum(), x)[0]

    return compute_gradient


def write_in_place(x):
    y = x * 2
    y[:, 0] = y[:, -1].exp()
    y[0].mul_(3)
    return F.relu(y, inplace=True)


def stop_gradient(x):
    with torch.no_grad():
        scale = x.cos()
    return x * scale + x.detach() ** 2 + x.data + torch.tensor([x[0, 0]]) + torch.ones_like(x) * x


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.save_for_backward(x)
        ctx.factor = factor
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient * ctx.factor * ctx.saved_tensors[0], None


FUNCTIONS = {
    "broadcast": lambda x: x * x.mean(0) + x.amax(1, keepdim=True) / (x[:1].abs() + 1),
    "sizes_that_may_broadcast": lambda x: x[:, :4] * x[:, :1].exp() + x[:, -4:],
    "products": lambda x: torch.einsum("ij,kj->ik", x, x.tanh()) @ x,
    "softmax": lambda x: x.softmax(1) * x.log_softmax(0) + x.logsumexp(1, keepdim=True),
    "activations": lambda x: F.gelu(x) + F.silu(x) + F.softplus(x) + F.elu(x) + x.sigmoid(),
    "piecewise": lambda x: F.leaky_relu(x) + x.clamp(-0.5, 1) + torch.where(x > 0, x**3, -x),
    "layout": lambda x: torch.cat([x.T.flip(0), x.reshape(-1, len(x))]).roll(1, 0)[::2],
    "pad": lambda x: F.pad(x, (1, 2)).cumsum(1) * torch.stack([x, -x]).sum(),
    "indexing": lambda x: x[x > 0].sum() + x[[0, 0]].sum() * x.gather(1, x.argsort(1)),
    "norms": lambda x: x.norm(dim=1) + F.normalize(x + 3).sum(1) + x.var(1, correction=0),
    "maximum": lambda x: x.max(1).values + x.topk(1).values[:, 0] + x.sort(1).values[:, 0],
    "attention": lambda x: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=0.3),
    "loss": lambda x: F.cross_entropy(x, x.argmin(1)) + F.mse_loss(x, x.cos()),
    "branch": lambda x: (x.exp() if x.sum() > 0 else x * 3) * (x.cos() if len(x) > 2 else 1),
    "squeeze": lambda x: x.sum(1, keepdim=True).squeeze().exp(),
    "write_in_place": write_in_place,
    "stop_gradient": stop_gradient,
    "autograd_function": lambda x: Reverse.apply(x.exp(), 0.5),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_gradient_matches_at_every_size(name):
    assert_exports(differentiate(FUNCTIONS[name]))


LAYERS = {
    "convolution": lambda: nn.Conv2d(4, 6, 3, 2, 1, groups=2),
    "transposed_convolution": lambda: nn.ConvTranspose2d(4, 2, 3, 2, 1, 1),
    "batch_norm": lambda: nn.BatchNorm2d(4),
    "group_norm": lambda: nn.GroupNorm(2, 4),
    "max_pool": lambda: nn.MaxPool2d(3, 2, 1),
    "average_pool": lambda: nn.AvgPool2d(3, 2, 1, count_include_pad=False),
    "adaptive_pool": lambda: nn.AdaptiveAvgPool2d((2, 3)),
    "global_pool": lambda: nn.AdaptiveAvgPool2d(1),
    "nearest": lambda: nn.Upsample(scale_factor=2),
    "bilinear": lambda: nn.Upsample((5, 4), mode="bilinear"),
    "bicubic": lambda: nn.Upsample((5, 4), mode="bicubic"),
    "replication": lambda: nn.ReplicationPad2d((1, 2, 0, 1)),
    "shrinkage": lambda: nn.Sequential(nn.Hardshrink(), nn.Softshrink()),
    "reflection": lambda: nn.ReflectionPad2d(1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_of_layer(name):
    layer = LAYERS[name]().eval()

    def compute_gradients(x):
        loss = layer(x.requires_grad_()).sin().mean()
        return torch.autograd.grad(loss, [x, *layer.parameters()])

    assert_exports(compute_gradients, [(2, 4, 6, 7), (1, 4, 9, 4), (3, 4, 2, 2)], axes=(0, 2, 3))


class Field(nn.Module):
    def __init__(self, compute):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(2, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 2))
        self.compute = compute

    def forward(self, x):
        return self.compute(self.net, x)


def compute_laplacian(net, x):
    x.requires_grad = True
    u = net(x)[:, :1]
    (slope,) = torch.autograd.grad(u, x, torch.ones_like(u), create_graph=True)
    return sum(
        torch.autograd.grad(slope[:, i].sum(), x, retain_graph=True)[0][:, i] for i in (0, 1)
    )


def descend_in_loop(net, x):
    for _ in range(len(x)):
        x = x.detach().requires_grad_()
        net(x).square().sum().backward()
        x = x - 0.1 * x.grad
    return x


def descend_in_place(net, x):
    x = x.clone().requires_grad_()
    for _ in range(2):
        net(x).sum().backward()
        with torch.no_grad():
            x -= 0.1 * x.grad
            x.grad.zero_()
    return x


def map_activations(net, x):
    found = {}
    handles = [
        net[2].register_forward_hook(lambda _, __, output: found.update(value=output)),
        net[2].register_full_backward_hook(lambda _, __, output: found.update(slope=output[0])),
    ]
    net.zero_grad()
    net(x).amax(1).sum().backward()
    for handle in handles:
        handle.remove()
    return found["value"] * found["slope"], net[0].weight.grad


def change_gradient_in_hook(net, x):
    hidden = net(x.requires_grad_())
    hidden.register_hook(lambda gradient: gradient.clamp(min=0))
    hidden.retain_grad()
    hidden.sin().sum().backward()
    return x.grad, hidden.grad


def compute_weight_gradients(net, x):
    def compute_loss(weights):
        return torch.func.functional_call(net, weights, (x,)).square().mean()

    return torch.func.grad(compute_loss)(dict(net.named_parameters()))


def keep_gradient_on_the_tensor(net, x):
    x.grad = x * 2
    hidden = net(x.requires_grad_()) * 2
    x.requires_grad_(False).requires_grad_(True)
    hidden.retain_grad()
    hidden.mul_(3)
    with torch.inference_mode():
        constant = x * 2
    (hidden.square() + x + constant).sum().backward()
    return x.grad, hidden.grad


def write_to_shared_gradient(net, x):
    a, b = x.requires_grad_(), net(x).detach().requires_grad_()
    first, second = torch.autograd.grad((a + b).square().sum(), [a, b])
    return first.mul_(2), second, torch.tensor(torch.func.grad(torch.sum)(b.detach()).requires_grad)


PROGRAMS = [
    keep_gradient_on_the_tensor,
    write_to_shared_gradient,
    lambda net, x: torch.func.jacfwd(lambda v: torch.where(v > 0, v.sqrt(), v))(x.relu()),
    lambda net, x: torch.func.jacfwd(lambda a, b: (a @ b.T, net(b)), (0, 1))(x[0], x),
    compute_laplacian,
    descend_in_loop,
    descend_in_place,
    map_activations,
    change_gradient_in_hook,
    compute_weight_gradients,
    lambda net, x: torch.func.grad(lambda v: net(v).sum())(x),
    lambda net, x: torch.func.jvp(net, (x,), (x.cos(),)),
    lambda net, x: torch.func.jacrev(net)(x),
    lambda net, x: torch.func.hessian(lambda v: net(v)[0])(x[0]),
    lambda net, x: torch.vmap(torch.func.jacrev(net))(x),
    lambda net, x: torch.autograd.functional.jacobian(net, x[0]),
]


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("compute", PROGRAMS)
def test_program_with_derivatives(compute):
    assert_exports(Field(compute).eval(), [(3, 2), (1, 2), (5, 2)], axes=[0])


def test_verification_leaves_no_gradient_in_the_model():
    model = Field(change_gradient_in_hook).eval()
    program = torch_onnx_ext.export(model, (torch.randn(3, 2),), dynamic_axes={"x": [0]})
    assert len(program.report.comparisons) > 1
    assert all(parameter.grad is None for parameter in model.parameters())


def test_input_that_requires_gradient():
    model = Field(lambda net, x: torch.autograd.grad(net(x).sum(), x)[0])
    x = torch.randn(3, 2, requires_grad=True)
    program = torch_onnx_ext.export(model, (x,), dynamic_axes={"x": [0]}, dynamo=False)
    torch.testing.assert_close(program(x)[0], model(x))


def test_gradient_through_dynamic_loop_is_refused():
    def iterate(x):
        for _ in range(len(x)):
            x = x.sin()
        return x

    with pytest.raises(torch_onnx_ext.ExportError, match="a gradient flows through a loop"):
        assert_exports(differentiate(iterate))


def skip_gradient(x):
    with torch.no_grad():
        return x * x


@pytest.mark.parametrize("function", [skip_gradient, lambda x: Reverse.apply(x, 1.0)])
def test_forward_derivative_that_differs_from_the_backward_one_is_refused(function):
    with pytest.raises((torch_onnx_ext.ExportError, RuntimeError), match="forward|setup_context"):
        assert_exports(lambda x: torch.func.jvp(function, (x,), (x,)))
