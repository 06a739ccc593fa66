"""The methods that read a tensor's strides, and ``as_strided``.

Where the layout of a storage is unknown, its strides are symbols. A view whose strides are linear
in those, and which stays within each axis, shows the same elements in every layout.
"""

from typing import Any

import torch
from torch import Tensor

from ..interpreter.registry import intrinsic, primitive
from ..interpreter.runtime.scalars import get_number, get_predicate, is_scalar, make_integer
from ..interpreter.values import Opaque, Uncapturable, Value, make_bool
from ..shapes import expr
from ..shapes.expr import Dim
from . import layout
from .forms.table import call_directly, form
from .kernels import ResultType
from .tensors import UNKNOWN_LAYOUT, ProxyTensor

_UNKNOWN = "the strides of a tensor are not known here"


def _find_strides(vm: Any, tensor: Value, allows_symbols: bool = True) -> Any:
    memory, symbols = vm.domain.memory, tuple[Any, ...]()
    proxy = memory.get_proxy(tensor)
    stored = memory.get_stored(proxy.storage)
    if allows_symbols and UNKNOWN_LAYOUT in stored.tags:
        types = [ResultType(torch.int64, 0)] * (len(stored.shape) + 1)
        terms = vm.domain.translator.add_untranslated("stride", _UNKNOWN, [], types)
        symbols = tuple(map(vm.graph.item, terms))
        memory.stride_symbols |= {s.atom: (proxy.storage, i) for i, s in enumerate(symbols)}
    return layout.compute_strides(proxy, stored, vm.graph.facts, symbols)


@intrinsic(Tensor.stride)
def _get_strides(vm: Any, tensor: Value, dim: Value = None) -> Value:
    if (found := _find_strides(vm, tensor)) is None:
        strides = (Opaque(_UNKNOWN, int),) * len(vm.domain.memory.read_shape(tensor))
    else:
        strides = tuple(make_integer(vm, stride) for stride in found[0])
    return strides if dim is None else vm.call(tuple.__getitem__, (strides, dim))


@intrinsic(Tensor.storage_offset)
def _get_offset(vm: Any, tensor: Value) -> Value:
    found = _find_strides(vm, tensor)
    return (
        Opaque(_UNKNOWN, int) if found is None or found[1] is None else make_integer(vm, found[1])
    )


@intrinsic(Tensor.is_contiguous)
def _test_contiguity(
    vm: Any, tensor: Value, memory_format: Value = torch.contiguous_format
) -> Value:
    memory, found = vm.domain.memory, _find_strides(vm, tensor, False)
    shape = memory.read_shape(tensor)
    if found is None:
        if type(tensor) is not ProxyTensor:
            return tensor.is_contiguous(memory_format=memory_format)
        return vm.domain.create_unknown_bool("is_contiguous", "the strides are not known here")
    strides = found[0]
    if memory_format != torch.contiguous_format:
        if len(shape) != (4 if memory_format == torch.channels_last else 5):
            return False
        shape, strides = ((v[0], *v[2:], v[1]) for v in (shape, strides))
    holds = 1
    for test in layout.test_contiguity(shape, strides, vm.graph.facts):
        holds = vm.conditions.conjoin(holds, get_predicate(vm.express_truth(test)))
    is_empty = get_predicate(vm.express_truth(expr.eq(expr.product(shape), 0)))
    return make_bool(vm.conditions.disjoin([holds, is_empty]))


def _decompose_step(vm: Any, step: Dim, storage: Any, count: int) -> list[Dim]:
    """The coefficient in ``step`` of each of the ``count`` symbols of ``storage``."""
    known, coefficients = vm.domain.memory.stride_symbols, list[Dim]([0] * count)
    for atom in getattr(step, "atoms", ()):
        if known.get(atom, (None,))[0] is storage:
            rest = expr.substitute(step, atom, 0)
            coefficient = expr.substitute(step, atom, 1) - rest
            if step == rest + coefficient * expr.lift(atom):
                coefficients[known[atom][1]] += coefficient
                step = rest
    if step != 0 or not known.keys().isdisjoint(expr.symbols_of(coefficients)):
        raise Uncapturable(_UNKNOWN)
    return coefficients


@primitive
def _address_storage(vm: Any, tensor: Value, *arguments: Value) -> Value:
    """The storage as a contiguous tensor, and the steps into that: the strides, then the offset."""
    memory = vm.domain.memory
    proxy = memory.get_proxy(tensor)
    stored = memory.get_stored(proxy.storage)
    sizes, steps = (
        [get_number(vm, x if is_scalar(x) else vm.concretize(x, "")) for x in map(vm.resolve, xs)]
        for xs in arguments
    )
    if UNKNOWN_LAYOUT in stored.tags:
        rows = [_decompose_step(vm, step, proxy.storage, len(stored.shape) + 1) for step in steps]
        if [row.pop() for row in rows] != [0] * len(sizes) + [1]:
            raise Uncapturable(_UNKNOWN)
        counts, holds = [*(size - 1 for size in sizes), 1], 1
        for size, column in zip(stored.shape, zip(*rows)):
            last = expr.total(count * step for count, step in zip(counts, column))
            for test in (expr.lt(last, size), *(expr.ge(step, 0) for step in column)):
                holds = vm.conditions.conjoin(holds, get_predicate(vm.express_truth(test)))
        vm.end_path(_UNKNOWN, vm.conditions.negate(holds))
        dense = layout.get_dense_strides(stored.shape, vm.graph.facts)
        steps = [expr.total(a * b for a, b in zip(row, dense)) for row in rows]
    base = vm.heap.register(ProxyTensor(proxy.storage, proxy.dtype))
    return base, tuple(make_integer(vm, step) for step in steps)


@form("as_strided")
def _view_storage(x: Tensor, size: Any, stride: Any, storage_offset: Any) -> Tensor:
    offset = x.storage_offset() if storage_offset is None else storage_offset
    base, (*stride, offset) = _address_storage(x, tuple(size), (*stride, offset))
    return call_directly(torch.ops.aten.as_strided.default, base.view(-1), size, stride, offset)
