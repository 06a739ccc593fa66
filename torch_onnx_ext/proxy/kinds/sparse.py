"""Sparse matrices, as indices and values. Products stay sparse, and other operators get dense."""

from typing import Any

import torch
from torch import Tensor

from ...interpreter.registry import polyfill, primitive
from ...interpreter.runtime.generators import reject
from ...interpreter.values import Value
from ..forms.table import call_operator, form
from .subclasses import create_wrapper


class SparseTensor(Tensor):
    """``parts`` has indices, values and whether they are coalesced. Only proxies have this type."""

    parts: tuple[Tensor, Tensor, bool]
    own_layout: torch.layout


def _build_sparse(
    indices: Tensor, values: Tensor, size: Any, is_coalesced: bool, layout: Any = torch.sparse_coo
) -> Any:
    tensor = create_wrapper(SparseTensor, tuple(size), values.dtype, values.device)
    tensor.parts, tensor.own_layout = (indices, values, is_coalesced), layout
    return tensor


@primitive
def _get_parts(vm: Any, tensor: Value) -> Value:
    """None for a dense tensor."""
    if not vm.is_tensor(tensor := vm.resolve(tensor)):
        return None
    return vm.open(vars(vm.domain.memory.get_proxy(tensor))).get("parts")


def split_sparse(tensor: Tensor) -> tuple[Tensor, Tensor, bool]:
    """The parts of a real tensor."""
    entries = tensor.detach().to_sparse_coo()
    return entries._indices(), entries._values(), entries.is_coalesced()


@polyfill(torch.sparse_coo_tensor)
def _create_sparse(
    indices: Any,
    values: Any,
    size: Any = None,
    *,
    dtype: Any = None,
    device: Any = None,
    **options: Any,
) -> Any:
    indices = torch.as_tensor(indices, dtype=torch.int64, device=device)
    values = torch.as_tensor(values, dtype=dtype, device=device)
    size = (*(indices.amax(1) + 1).tolist(), *values.shape[1:]) if size is None else size
    return _build_sparse(indices, values, size, bool(options.get("is_coalesced")))


@polyfill(torch.sparse_csr_tensor)
def _create_compressed(
    crow_indices: Any, col_indices: Any, values: Any, size: Any, *, dtype: Any = None, **_: Any
) -> Any:
    counts = torch.as_tensor(crow_indices).diff().long()
    rows = torch.arange(len(counts), device=counts.device).repeat_interleave(counts)
    indices = torch.stack([rows, torch.as_tensor(col_indices).long()])
    return _build_sparse(
        indices, torch.as_tensor(values, dtype=dtype), size, True, torch.sparse_csr
    )


@form("to_sparse")
def _convert_to_sparse(x: Tensor, *options: Any) -> Any:
    if any([option is not None for option in options]):
        reject("to_sparse() is given options")
    return _build_sparse(x.nonzero().T, x[x != 0], x.shape, True)


def _flatten_indices(x: Tensor, indices: Tensor) -> Tensor:
    flat = indices[0]
    for axis in range(1, len(indices)):
        flat = flat * x.size(axis) + indices[axis]
    return flat


def _densify(x: Any) -> Any:
    if isinstance(x, list):
        return [_densify(item) for item in x]
    if (parts := _get_parts(x)) is None:
        return x
    indices, values, _ = parts
    zeros = values.new_zeros(x.shape[: len(indices)].numel(), *values.shape[1:])
    return zeros.index_add(0, _flatten_indices(x, indices), values).view(x.shape)


def _coalesce(x: Tensor, indices: Tensor, values: Tensor) -> Any:
    flat, inverse = torch.unique(_flatten_indices(x, indices), return_inverse=True)
    totals = values.new_zeros(len(flat), *values.shape[1:]).index_add(0, inverse, values)
    rows: list[Tensor] = []
    for size in reversed(x.shape[: len(indices)]):
        rows.insert(0, flat % max(size, 1))
        flat = flat // max(size, 1)
    return _build_sparse(torch.stack(rows), totals, x.shape, True)


def _multiply(a: Tensor, b: Tensor) -> Any:
    """None unless one is a sparse matrix and the other a dense matrix or vector."""
    left, right = _get_parts(a), _get_parts(b)
    if (
        (left is None) == (right is None)
        or len((left or right)[0]) != 2
        or max(a.dim(), b.dim()) > 2
    ):
        return None
    if left is None:
        return _multiply(b.t(), a.t()).t()
    (rows, columns), values, _ = left
    products = b[columns] * (values[:, None] if b.dim() == 2 else values)
    return products.new_zeros(a.size(0), *b.shape[1:]).index_add(0, rows, products)


_PRODUCTS = ("mm", "mv", "matmul", "_sparse_mm")
_ON_VALUES = "to clone detach neg abs relu sqrt mul div".split()


def _apply_to_entries(operator: Any, arguments: dict[str, Any], x: Tensor, rest: Any) -> Any:
    """None for an operator that needs the dense tensor."""
    name, (indices, values, is_coalesced) = operator.short_name, _get_parts(x)
    if name in ("t", "numpy_T", "mT") or (name == "transpose" and sum(rest) % 2):
        return _build_sparse(indices.flip(0), values, x.shape[::-1], False)
    if name in _ON_VALUES and not any([isinstance(y, Tensor) and y.dim() > 0 for y in rest]):
        if name in ("abs", "relu", "sqrt", "div") and not is_coalesced:
            indices, values, is_coalesced = _get_parts(_coalesce(x, indices, values))
        values = call_operator(operator, arguments | {"self": values})
        return _build_sparse(indices, values, x.shape, is_coalesced, x.layout)
    if name == "mul" and _get_parts(rest[0]) is None:
        factors = rest[0].expand(x.shape)[indices[0], indices[1]]
        return _build_sparse(indices, values * factors, x.shape, is_coalesced, x.layout)
    if name in ("add", "sub") and (other := _get_parts(rest[0])) is not None:
        values = torch.cat([values, other[1] * (rest[1] if name == "add" else -rest[1])])
        return _build_sparse(torch.cat([indices, other[0]], 1), values, x.shape, False, x.layout)
    if x.layout != torch.sparse_coo:
        return None
    if name == "coalesce":
        return x if is_coalesced else _coalesce(x, indices, values)
    fields = {"indices": indices, "values": values, "nnz": len(values), "to_sparse": x}
    return fields.get(name.lstrip("_"))


def run_sparse(operator: Any, arguments: dict[str, Any]) -> Any:
    name, (x, *rest), result = operator.short_name, arguments.values(), None
    if name in _PRODUCTS and len(rest) == 1:
        result = _multiply(x, rest[0])
    elif name == "linear" and _get_parts(x) is None and _get_parts(rest[1]) is None:
        rows = _multiply(rest[0], x.reshape(x.shape[:-1].numel(), x.size(-1)).T).T
        result = (rows if rest[1] is None else rows + rest[1]).reshape(*x.shape[:-1], rows.size(1))
    elif name in ("addmm", "_sparse_addmm") and _get_parts(x) is None:
        product, (beta, alpha) = _multiply(rest[0], rest[1]), rest[2:]
        result = product if product is None else product * alpha + (x * beta if beta else 0)
    elif name == "to_dense":
        result = _densify(x).to(dtype=rest[0])
    elif name == "_sparse_sum":
        result = _densify(x).sum(arguments.get("dim"), dtype=arguments.get("dtype"))
    elif (parts := _get_parts(x)) is not None and len(parts[0]) == x.dim() == 2:
        result = _apply_to_entries(operator, arguments, x, rest)
    if result is not None:
        return result
    if operator.written and _get_parts(x) is not None:
        reject("a sparse tensor is written in place")
    if name == "_sparse_mm" and len(rest) == 1:
        return _densify(x) @ _densify(rest[0])
    return call_operator(operator, {key: _densify(value) for key, value in arguments.items()})
