"""The derivative transforms of ``torch.func``, in terms of ``autograd.grad``."""

import functools
from typing import Any

import torch
from torch import Tensor

from ...interpreter.registry import polyfill
from ...support import torch_adapter
from ..modes import FORWARD_DERIVATIVE, Mode
from .backward import compute_gradients
from .variables import create_variable, needs_history, require_tape

_tree = torch_adapter.pytree()


def _release(values: Any, variables: Any) -> Any:
    """Outside its transform, a result requires a gradient only for the sake of other tensors."""

    def release_tensor(x: Tensor) -> Tensor:
        return x if torch.is_grad_enabled() and needs_history(x, tuple(variables)) else x.detach()

    return _tree.tree_map_only(Tensor, release_tensor, values)


@polyfill(torch.func.vjp)
def _linearize(func: Any, *primals: Any, has_aux: bool = False) -> Any:
    require_tape()
    variables = _tree.tree_map(lambda x: create_variable(x), primals)
    with torch.enable_grad():
        result = func(*variables)
    outputs = _tree.tree_leaves(result[0] if has_aux else result)
    inputs, structure = _tree.tree_flatten(variables)

    def pull_back(cotangents: Any, **_: Any) -> Any:
        pairs = [(y, g) for y, g in zip(outputs, _tree.tree_leaves(cotangents)) if y.requires_grad]
        roots, seeds = [y for y, _ in pairs], [g for _, g in pairs]
        creates_graph = torch.is_grad_enabled()
        found = compute_gradients(roots, inputs, seeds, True, creates_graph, materialize_grads=True)
        return _tree.tree_unflatten(_release(list(found), inputs), structure)

    result = _release(result, inputs)
    return (result[0], pull_back, result[1]) if has_aux else (result, pull_back)


def _select_arguments(func: Any, argnums: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    """A function of the arguments at ``argnums``, followed by those arguments."""
    indices = [index % len(args) for index in ((argnums,) if type(argnums) is int else argnums)]

    def call_with(*chosen: Any) -> Any:
        replaced = dict(zip(indices, chosen))
        return func(*[replaced.get(index, value) for index, value in enumerate(args)], **kwargs)

    return call_with, *[args[index] for index in indices]


@polyfill(torch.func.grad_and_value)
def _create_gradient_and_value(func: Any, argnums: Any = 0, has_aux: bool = False) -> Any:
    def compute(*args: Any, **kwargs: Any) -> Any:
        value, pull_back, *aux = _linearize(
            *_select_arguments(func, argnums, args, kwargs), has_aux=has_aux
        )
        gradients = pull_back(torch.ones_like(value))
        return gradients[0] if type(argnums) is int else gradients, (value, *aux) if aux else value

    return compute


@polyfill(torch.func.grad)
def _create_gradient(func: Any, argnums: Any = 0, has_aux: bool = False) -> Any:
    def compute(*args: Any, **kwargs: Any) -> Any:
        gradients, value = _create_gradient_and_value(func, argnums, has_aux)(*args, **kwargs)
        return (gradients, value[1]) if has_aux else gradients

    return compute


def _apply_to_basis(linear_map: Any, like: Any) -> list[list[Tensor]]:
    """For each leaf of ``like`` and of the result, a block whose axes are theirs in that order."""
    leaves, structure = _tree.tree_flatten(like)
    zeros, table = [torch.zeros_like(x) for x in leaves], []
    for index, x in enumerate(leaves):
        positions, rows = torch.arange(x.numel(), device=x.device).view(x.shape), []
        # If `x` is empty, one row of zeros gives the shapes.
        for position in range(max(x.numel(), 1)):
            unit = [*zeros[:index], (positions == position).to(x.dtype), *zeros[index + 1 :]]
            rows.append(tuple(_tree.tree_leaves(linear_map(_tree.tree_unflatten(unit, structure)))))
        blocks = [torch.stack([row[i] for row in rows]) for i in range(len(rows[0]))]
        table.append([y[: x.numel()].reshape(x.shape + y.shape[1:]) for y in blocks])
    return table


def _linearize_forward(func: Any, *primals: Any, has_aux: bool) -> Any:
    """The pull-back is linear, and its own pull-back is the push-forward."""

    def call_function(*args: Any) -> Any:
        with Mode(FORWARD_DERIVATIVE):
            return func(*args)

    value, pull_back, *aux = _linearize(call_function, *primals, has_aux=has_aux)
    transposed = _linearize(pull_back, _tree.tree_map(torch.zeros_like, value))[1]
    return value, lambda tangents: transposed(tangents)[0], *aux


def _create_jacobian(
    is_forward: bool, func: Any, argnums: Any = 0, has_aux: bool = False, **_: Any
) -> Any:
    def compute(*args: Any, **kwargs: Any) -> Any:
        function, *primals = _select_arguments(func, argnums, args, kwargs)
        linearize: Any = _linearize_forward if is_forward else _linearize
        value, linear_map, *aux = linearize(function, *primals, has_aux=has_aux)
        table = _apply_to_basis(linear_map, tuple(primals) if is_forward else value)
        if is_forward:
            ranks = [x.dim() for x in _tree.tree_leaves(primals)]
            table = [
                [y.movedim(list(range(n)), list(range(-n, 0))) for y, n in zip(column, ranks)]
                for column in zip(*table)
            ]
        inner = _tree.tree_structure(primals[0] if type(argnums) is int else tuple(primals))
        rows = [_tree.tree_unflatten(row, inner) for row in table]
        jacobian = _tree.tree_unflatten(rows, _tree.tree_structure(value))
        return (jacobian, *aux) if aux else jacobian

    return compute


polyfill(torch.func.jacrev)(functools.partial(_create_jacobian, False))
polyfill(torch.func.jacfwd)(functools.partial(_create_jacobian, True))
polyfill(torch.func.hessian)(
    lambda func, argnums=0: _create_jacobian(False, _create_jacobian(False, func, argnums), argnums)
)


@polyfill(torch.func.jvp)
def _push_forward(func: Any, primals: Any, tangents: Any, has_aux: bool = False, **_: Any) -> Any:
    value, push_forward, *aux = _linearize_forward(func, *primals, has_aux=has_aux)
    return value, push_forward(tangents), *aux
