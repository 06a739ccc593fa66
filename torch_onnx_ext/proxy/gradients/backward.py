"""``autograd.grad`` and ``backward``: an interpreted walk over the tape and its hooks."""

import math
from typing import Any

import torch
from torch import Tensor

from ...interpreter.registry import polyfill, primitive
from ...interpreter.runtime.generators import reject
from ...interpreter.values import Opaque, Uncapturable, Value
from ..schemas import Operator
from ..tensors import TensorValue
from .formulas import apply_formula
from .tape import DETACHED, IDENTITY, LEAF, UNKNOWN, VARIABLE, Edge, Step, collect_steps, list_edges
from .variables import get_edge, require_tape

_UNRECORDED = "a gradient flows through a loop, vmap, or memory that several tensors share"


@primitive
def _plan_steps(vm: Any, roots: Value, targets: Value) -> Value:
    """(step, which of its inputs need a gradient), newest first. The default is all leaves."""
    roots, targets = (list(map(vm.resolve, vm.resolve(edges))) for edges in (roots, targets))
    steps = collect_steps(roots)
    # An unknown value may depend on any older one, and may be any other unknown one.
    serials = (-math.inf if edge.step.kind is UNKNOWN else edge.step.serial for edge in targets)
    oldest, needed, plan = min(serials, default=-math.inf), set(targets), []
    for serial, step in sorted(steps.items()):
        if step.kind is UNKNOWN and serial > oldest and targets != [*step.outputs]:
            raise Uncapturable(_UNRECORDED)
        needs = tuple(not needed.isdisjoint(list_edges([history])) for history in step.inputs)
        if any(needs) and serial < vm.domain.tape.oldest_valid_serial:
            raise Uncapturable("a tensor is written through .data before its gradient is taken")
        if any(needs) or (step.kind is LEAF and not targets):
            needed.update(step.outputs)
        if not needed.isdisjoint(step.outputs):
            plan.append((step, needs))
    return tuple(reversed(plan)), vm.heap.register({e: None for s, _ in plan for e in s.outputs})


@primitive
def _apply_formula(vm: Any, step: Step, gradients: Value, needs: Value) -> Value:
    gradients = list(map(vm.resolve, vm.resolve(gradients)))
    vm.open(vm.domain.state)
    values = apply_formula(vm.domain, vm.resolve(step), gradients, vm.concretize(needs, ""))
    return tuple(vm.domain.memory.allocate(x) if type(x) is TensorValue else x for x in values)


@primitive
def _hide_gradients(vm: Any, count: int) -> Value:
    return (Opaque("a hook reads the gradients of an operator's inputs"),) * count


def _run_function_backward(step: Step, gradients: Any) -> Any:
    context, is_tensor, inputs, outputs = step.call
    remaining, given = iter(gradients), []
    for output in outputs:
        gradient = next(remaining) if isinstance(output, Tensor) else None
        if gradient is None and isinstance(output, Tensor) and context.materializes_grads:
            gradient = torch.zeros_like(output)
        given.append(gradient)
    results = step.kind.backward(context, *given)
    results = results if isinstance(results, tuple) else (results,)
    results = [result for result, is_kept in zip(results, is_tensor) if is_kept]
    return tuple(
        [g if g is None else g.sum_to_size(x.shape).to(x.dtype) for g, x in zip(results, inputs)]
    )


def _run_step(step: Step, gradients: Any, needs: Any) -> Any:
    is_operator = isinstance(step.kind, Operator)
    if step.kind in (IDENTITY, VARIABLE):
        results = gradients
    elif is_operator:
        results = _apply_formula(step, gradients, needs)
    else:
        results = _run_function_backward(step, gradients)
    for hook in step.hooks:  # PyTorch's nodes are not ours, so their inputs differ
        is_hidden = is_operator or step.kind in (IDENTITY, VARIABLE)
        changed = hook(_hide_gradients(len(results)) if is_hidden else results, gradients)
        if changed is not None and is_hidden:
            reject("a hook replaces the gradients of an operator's inputs")
        results = results if changed is None else changed
    return results


def _add_gradients(total: Any, gradient: Any) -> Any:
    return gradient if total is None else total if gradient is None else total + gradient


def _propagate(outputs: Any, seeds: Any, targets: Any, accumulates: bool) -> Any:
    """The gradient of each edge that lies between ``outputs`` and ``targets``."""
    roots = tuple([get_edge(output) for output in outputs])
    if any([edge is DETACHED for edge in (*roots, *targets)]):
        raise RuntimeError("a tensor does not require grad and does not have a grad_fn")
    plan, totals = _plan_steps(roots, targets)
    for root, output, seed in zip(roots, outputs, seeds):
        if root in totals:
            seed = torch.ones_like(output) if seed is None else seed.to(output.dtype)
            totals[root] = _add_gradients(totals[root], seed)
    for step, needs in plan:
        for edge in step.outputs:
            if totals[edge] is not None:
                for hook in edge.hooks:
                    changed = hook(totals[edge])
                    totals[edge] = totals[edge] if changed is None else changed
                is_stored = edge in targets if targets else step.kind is LEAF
                if edge.retains_grad or (accumulates and is_stored):
                    total = totals[edge]
                    if edge.grad is not None and step.kind is LEAF and not torch.is_grad_enabled():
                        edge.grad += total
                    else:
                        edge.grad = _add_gradients(edge.grad, total.clone())
        gradients = tuple([totals[edge] for edge in step.outputs])
        if any(needs) and any([gradient is not None for gradient in gradients]):
            for edge, gradient in zip(step.inputs, _run_step(step, gradients, needs)):
                if edge in totals:
                    totals[edge] = _add_gradients(totals[edge], gradient)
    return totals


def _list_tensors(tensors: Any, count: int = 0) -> tuple[Any, ...]:
    if tensors is None:
        return (None,) * count
    return (tensors,) if isinstance(tensors, Tensor) else tuple(tensors)


@polyfill(torch.autograd.grad)
def compute_gradients(
    outputs: Any,
    inputs: Any,
    grad_outputs: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: Any = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    require_tape()
    outputs, inputs = _list_tensors(outputs), _list_tensors(inputs)
    seeds = _list_tensors(grad_outputs, len(outputs))
    if is_grads_batched:
        settings = True, create_graph, True, allow_unused, False, materialize_grads
        rows = [compute_gradients(outputs, inputs, row, *settings) for row in zip(*seeds)]
        return tuple([c[0] if c[0] is None else torch.stack(c) for c in zip(*rows)])
    targets, results = tuple([get_edge(x) for x in inputs]), []
    with torch.set_grad_enabled(create_graph):
        totals = _propagate(outputs, seeds, targets, False)
    for x, edge in zip(inputs, targets):
        total = totals.get(edge)
        if total is None and not (allow_unused or materialize_grads):
            raise RuntimeError("a differentiated tensor appears not to have been used in the graph")
        results.append(torch.zeros_like(x) if total is None and materialize_grads else total)
    return tuple(results)


@polyfill(torch.autograd.backward)
def _accumulate_gradients(
    tensors: Any,
    grad_tensors: Any = None,
    retain_graph: Any = None,
    create_graph: bool = False,
    inputs: Any = None,
) -> None:
    require_tape()
    tensors = _list_tensors(tensors)
    targets: tuple[Edge, ...] = tuple([get_edge(x) for x in _list_tensors(inputs)])
    with torch.set_grad_enabled(create_graph):
        _propagate(tensors, _list_tensors(grad_tensors, len(tensors)), targets, True)


@polyfill(Tensor.backward)
def _accumulate_from(tensor: Tensor, gradient: Any = None, *args: Any, **kwargs: Any) -> None:
    _accumulate_gradients(tensor, gradient, *args, **kwargs)
