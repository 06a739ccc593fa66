"""``vmap``, ``scan`` and ``flex_attention``, as the Python that they stand for."""

import math
from typing import Any

import torch
from torch import Tensor

from ..errors import Unsupported
from ..interpreter.heap import list_changed
from ..interpreter.registry import polyfill, primitive
from ..interpreter.runtime.generators import reject
from ..interpreter.values import Uncapturable, Value
from ..passes.vectorize import Vectorizer
from ..shapes import expr
from ..shapes.graph import Term
from ..shapes.schemas import RANDOM
from ..support import torch_adapter
from .modes import BATCHED, Mode
from .tensors import UNKNOWN_LAYOUT, TensorValue

_tree = torch_adapter.pytree()
_ESCAPED = "a tensor from inside vmap is used outside it"


class _Batch:
    """The placeholder of each batched argument, and the state in which the function starts."""

    def __init__(self, vm: Any, size: Any) -> None:
        self.size, self.terms = size, dict[Term, Term]()
        self.sources: dict[object, Value] = {}
        self.checkpoint, self.condition = vm.graph.create_checkpoint(), vm.graph.condition
        self.version, self.clock = vm.heap.current, vm.heap.clock
        vm.heap.activate(vm.heap.fork(self.version))

    def has_side_effect(self, vm: Any) -> bool:
        heap = vm.heap
        changed = list_changed(heap.find_paths(heap.current, self.version)[1])
        older = (target for _, target in changed if not heap.is_born_since(target, self.clock))
        return not all(
            target in (id(vm.domain.state), id(vm.handled_exception)) for target in map(id, older)
        )


@primitive
def _enter_batch(vm: Any, tensors: Value) -> Value:
    """Gives a placeholder for an item of each of ``tensors``, whose first axis is the batch."""
    memory, translator = vm.domain.memory, vm.domain.translator
    values = [memory.read(tensor) for tensor in vm.resolve(tensors)]
    batch, items = _Batch(vm, values[0].shape[0]), []
    for source, value in zip(vm.resolve(tensors), values):
        vm.graph.facts.require(expr.eq(value.shape[0], batch.size))
        term = translator.get_term(value)
        (item,) = translator.add_untranslated(
            "vmap", _ESCAPED, [], [Term(term.dtype, term.shape[1:])]
        )
        batch.terms[item] = term
        items.append(
            memory.allocate(TensorValue(item, value.dtype, value.device), [UNKNOWN_LAYOUT])
        )
        batch.sources[items[-1].storage] = source
        vm.heap.freeze(items[-1].storage, "vmap has passed it to its function")
    return batch, tuple(items)


@primitive
def _leave_batch(vm: Any, batch: _Batch, tensors: Value) -> Value:
    """None if the function must run in a loop, once for each item."""
    memory, graph = vm.domain.memory, vm.graph
    values = [memory.read(tensor) for tensor in vm.resolve(tensors)]
    nodes = [node for node, _ in graph.nodes[batch.checkpoint.lengths[0] :]]
    try:
        results = list(map(vm.domain.translator.get_term, values))
        terms = Vectorizer(graph, batch.size, batch.terms).vectorize(nodes, results)
    except Unsupported as problem:
        if batch.has_side_effect(vm) or any(node.op in RANDOM for node in nodes):
            raise Uncapturable(f"the function of vmap cannot be batched: {problem}") from None
        graph.roll_back(batch.checkpoint)
        vm.activate(vm.heap.current, batch.condition)
        return None
    batched = (TensorValue(term, value.dtype, value.device) for term, value in zip(terms, values))
    # A result that is a view stays one, of an argument or of an older tensor.
    bases = (batch.sources.get(memory.get_proxy(x).storage, x) for x in vm.resolve(tensors))
    return tuple(memory.allocate_alias(base, value, False) for base, value in zip(bases, batched))


def _list_dims(dims: Any, values: Any) -> list[Any]:
    """One entry of ``dims`` may stand for all the leaves below it in ``values``."""
    if isinstance(dims, dict):
        return [dim for key in values for dim in _list_dims(dims[key], values[key])]
    if isinstance(dims, tuple | list):
        items = values if isinstance(values, tuple | list) else [values]
        return [dim for pair in zip(dims, items, strict=True) for dim in _list_dims(*pair)]
    return [dims] * len(_tree.tree_leaves(values))


def _map_rows(function: Any, tensors: list[Tensor]) -> list[Tensor]:
    """For an empty batch, a row of zeros gives the shapes."""
    count = len(tensors[0])
    padded = [torch.cat([x, x.new_zeros(1, *x.shape[1:])]) for x in tensors]
    rows = [function([x[index] for x in padded]) for index in range(max(count, 1))]
    return [torch.stack([row[i] for row in rows])[:count] for i in range(len(rows[0]))]


@polyfill(torch.vmap)
def _vectorize_function(
    func: Any, in_dims: Any = 0, out_dims: Any = 0, randomness: str = "error", **_: Any
) -> Any:
    def call_batched(*args: Any, **kwargs: Any) -> Any:
        if randomness == "different":
            reject("vmap is asked for different random numbers in each item")
        leaves, structure = _tree.tree_flatten(args)
        dims = _list_dims(in_dims, args)
        moved = [leaf.movedim(dim, 0) for leaf, dim in zip(leaves, dims) if dim is not None]

        def call_on(items: Any) -> Any:
            remaining = iter(items)
            given = [leaf if dim is None else next(remaining) for leaf, dim in zip(leaves, dims)]
            with Mode(BATCHED):
                return func(*_tree.tree_unflatten(given, structure), **kwargs)

        def select_batched(result: Any) -> tuple[Tensor, ...]:
            pairs = zip(_tree.tree_leaves(result), _list_dims(out_dims, result))
            return tuple([leaf for leaf, dim in pairs if dim is not None])

        batch, items = _enter_batch(tuple(moved))
        result = call_on(items)
        batched = _leave_batch(batch, select_batched(result))
        if batched is None:
            batched = _map_rows(lambda row: select_batched(call_on(row)), moved)
        remaining = iter(batched)
        leaves, structure = _tree.tree_flatten(result)
        dims = _list_dims(out_dims, result)
        leaves = [x if d is None else next(remaining).movedim(0, d) for x, d in zip(leaves, dims)]
        return _tree.tree_unflatten(leaves, structure)

    return call_batched


def run_scan(
    combine_fn: Any, init: Any, xs: Any, *, dim: int = 0, reverse: bool = False, length: Any = None
) -> Any:
    leaves, structure = _tree.tree_flatten(xs)
    steps = range(leaves[0].size(dim) if length is None else length)
    outputs = []
    for step in reversed(steps) if reverse else steps:
        items = [leaf if leaf is None else leaf.select(dim, step) for leaf in leaves]
        init, output = combine_fn(init, _tree.tree_unflatten(items, structure))
        outputs.append(tuple(_tree.tree_leaves(output)))
    columns = [torch.stack(column) for column in zip(*outputs)]
    columns = [column.flip(0) if reverse else column for column in columns]
    columns = [c.movedim(0, dim) if dim < c.dim() else c for c in columns]
    return init, _tree.tree_unflatten(columns, _tree.tree_structure(output))


def run_map(f: Any, xs: Any, *args: Any) -> Any:
    return run_scan(lambda _, item: (None, f(item, *args)), None, xs)[1]


def accumulate_items(
    combine_fn: Any, xs: Any, dim: int, reverse: bool = False, combine_mode: str = "pointwise"
) -> Any:
    leaves, structure = _tree.tree_flatten(xs)
    leaves = [(x.flip(dim) if reverse else x).movedim(dim, 0) for x in leaves]
    rows = [tuple([x[0] for x in leaves])]
    total = _tree.tree_unflatten(rows[0], structure)
    for index in range(1, len(leaves[0])):
        total = combine_fn(total, _tree.tree_unflatten([x[index] for x in leaves], structure))
        rows.append(tuple(_tree.tree_leaves(total)))
    leaves = [torch.stack([row[i] for row in rows]) for i in range(len(leaves))]
    leaves = [(x.flip(0) if reverse else x).movedim(0, dim) for x in leaves]
    return _tree.tree_unflatten(leaves, structure)


def run_flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Any = None,
    block_mask: Any = None,
    scale: Any = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
) -> Any:
    if enable_gqa:
        key, value = (x.repeat_interleave(query.size(1) // x.size(1), 1) for x in (key, value))

    def modify_score(score: Tensor, *indices: Tensor) -> Tensor:
        score = score if score_mod is None else score_mod(score, *indices)
        if block_mask is None:
            return score
        return torch.where(block_mask.mask_mod(*indices), score, -math.inf)

    function = modify_score
    for axis in reversed(range(4)):
        function = torch.vmap(function, (0, *[0 if i == axis else None for i in range(4)]))
    scores = query @ key.mT * (query.size(-1) ** -0.5 if scale is None else scale)
    scores = function(scores, *[torch.arange(size, device=key.device) for size in scores.shape])
    weights = scores.softmax(-1).masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    result = weights.to(value.dtype) @ value
    return (result, scores.logsumexp(-1)) if return_lse else result
