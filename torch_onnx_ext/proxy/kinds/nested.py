"""Nested tensors in the jagged layout, as rows and offsets. The ragged axis is axis 1."""

from typing import Any

import torch
from torch import Tensor

from ...interpreter.registry import polyfill
from ...interpreter.runtime.generators import reject
from ..forms.table import call_operator
from .subclasses import create_wrapper

_ROWWISE = frozenset(
    "linear layer_norm rms_norm embedding dropout gelu silu to clone detach contiguous".split()
)


class JaggedTensor(Tensor):
    """Only proxies have this type. Their own shape has a 1 for the ragged axis."""

    rows: Tensor
    bounds: Tensor
    # Without it, PyTorch pads to the number of rows.
    knows_longest: bool

    def size(self, dim: Any = None) -> Any:
        if dim is None or dim % self.dim() == 1:
            reject("the ragged size of a nested tensor is read")
        return Tensor.size(self, dim)

    def numel(self) -> int:
        return self.rows.numel()

    def offsets(self) -> Tensor:
        return self.bounds

    def unbind(self, dim: int = 0) -> Any:
        if dim:
            reject("a nested tensor is unbound along another axis than the first")
        return self.rows.split(self.bounds.diff().tolist())

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, tuple) or key[0] is not ... or len(key) >= self.dim():
            return (
                self.unbind()[key] if isinstance(key, int) else reject("a nested tensor is sliced")
            )
        return _build_jagged(self.rows[key], self.bounds, self.knows_longest)


def _build_jagged(rows: Tensor, bounds: Tensor, knows_longest: bool) -> Any:
    size = len(bounds) - 1, 1, *rows.shape[1:]
    tensor = create_wrapper(JaggedTensor, size, rows.dtype, rows.device)
    tensor.rows, tensor.bounds, tensor.own_layout = rows, bounds, torch.jagged
    tensor.knows_longest = knows_longest
    return tensor


@polyfill(torch.nested.as_nested_tensor)
def _join_tensors(tensors: Any, dtype: Any = None, device: Any = None, layout: Any = None) -> Any:
    if layout != torch.jagged or isinstance(tensors, Tensor):
        reject("a nested tensor is not made from a list with layout=torch.jagged")
    if any([x.shape[1:] != tensors[0].shape[1:] for x in tensors]):
        reject("the parts of a nested tensor differ in another axis than their first")
    rows = torch.cat(list(tensors)).to(dtype=dtype, device=device)
    lengths = torch.tensor([0, *[len(tensor) for tensor in tensors]], device=rows.device)
    return _build_jagged(rows, lengths.cumsum(0), True)


polyfill(torch.nested.nested_tensor)(
    lambda tensors, **options: _join_tensors([x.detach() for x in tensors], **options)
)


polyfill(torch.nested.nested_tensor_from_jagged)(
    lambda values, offsets: _build_jagged(values, offsets, False)
)


def _pad_rows(x: JaggedTensor, padding: Any, size: Any = None) -> Tensor:
    lengths = x.bounds.diff()
    longest = size[1] if size else lengths.max().item() if x.knows_longest else len(x.rows)
    positions = torch.arange(longest, device=x.device)
    rows = torch.cat([x.rows, x.rows.new_full((1, *x.rows.shape[1:]), padding)])
    return rows[torch.where(positions < lengths[:, None], positions + x.bounds[:-1, None], -1)]


polyfill(torch.nested.to_padded_tensor)(
    lambda input, padding, output_size=None: _pad_rows(input, padding, output_size)
)


def run_jagged(operator: Any, arguments: dict[str, Any]) -> Any:
    name, values = operator.short_name, list(arguments.values())
    x = next(value for value in values if isinstance(value, JaggedTensor))
    dim = arguments.get("dim")
    axes = [] if dim is None else [d % x.dim() for d in (dim if isinstance(dim, list) else [dim])]
    if name == "values":
        return x.rows
    if name == "to_padded_tensor":
        return _pad_rows(x, *values[1:])
    if name in ("sum", "mean") and axes == [1]:
        totals = _pad_rows(x, 0).sum(1, True, dtype=arguments["dtype"])
        totals = (
            totals if name == "sum" else totals / x.bounds.diff().view(-1, *[1] * (x.dim() - 1))
        )
        return totals if arguments["keepdim"] else totals[:, 0]
    dense = [y for y in values if isinstance(y, Tensor) and not isinstance(y, JaggedTensor)]
    is_rowwise = name in _ROWWISE or (name == "matmul" and [y.dim() for y in dense] == [2])
    is_rowwise |= operator.is_pointwise and all([y.dim() <= x.dim() - 2 for y in dense])
    is_rowwise |= name in ("softmax", "sum", "mean") and min(axes, default=0) > 1
    if not is_rowwise or (name == "matmul" and values[0] is not x):
        reject(f"{name} of a nested tensor has no translation")
    given = {key: y.rows if isinstance(y, JaggedTensor) else y for key, y in arguments.items()}
    if axes:
        given["dim"] = [axis - 1 for axis in axes] if isinstance(dim, list) else axes[0] - 1
    rows = call_operator(operator, given)
    return x if operator.written else _build_jagged(rows, x.bounds, x.knows_longest)
