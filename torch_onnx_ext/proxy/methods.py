"""The properties and methods of a tensor that are not operators."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from ..interpreter.registry import intrinsic, polyfill, primitive
from ..interpreter.runtime.attributes import run_native
from ..interpreter.runtime.scalars import make_integer
from ..interpreter.values import Opaque, Raised, Symbolic, Uncapturable, Value
from ..shapes import expr
from ..support import torch_adapter
from .gradients import variables
from .kinds.arrays import TensorArray
from .kinds.nested import JaggedTensor
from .kinds.quantized import CODE_TYPES
from .sizes import make_size
from .tensors import UNKNOWN_LAYOUT, ProxyTensor

if TYPE_CHECKING:
    from .domain import TorchDomain

aten = torch.ops.aten


def _read_sizes(domain: TorchDomain, tensor: Value) -> list[Value]:
    return [make_integer(domain.vm, dim) for dim in domain.memory.read_shape(tensor)]


def _get_shape(domain: TorchDomain, tensor: Value) -> Value:
    if getattr(tensor, "python_type", None) is JaggedTensor:
        raise Uncapturable("the ragged size of a nested tensor is read")
    return make_size(_read_sizes(domain, tensor))


def _get_device(domain: TorchDomain, tensor: Value) -> torch.device:
    return domain.memory.get_stored(domain.memory.get_proxy(tensor).storage).device


def _get_layout(domain: TorchDomain, tensor: Value) -> torch.layout:
    return vars(domain.memory.get_proxy(tensor)).get("own_layout", torch.strided)


def _apply_view(overload: Any) -> Callable[[TorchDomain, Value], Value]:
    return lambda domain, tensor: domain.operators.call_overload(overload, (tensor,), {})


def _get_data(domain: TorchDomain, tensor: Value) -> Value:
    alias = domain.operators.call_overload(aten.detach.default, (tensor,), {})
    if domain.tape is not None:
        domain.tape.data_aliases.add(alias.storage)
    return alias


VIEWS = {
    "T": "numpy_T",
    "H": "matrix_H",
    "mT": "mT",
    "mH": "mH",
    "real": "real",
    "imag": "imag",
}
PROPERTIES: dict[str, Callable[[Value, Value], Value]] = {
    "shape": _get_shape,
    "dtype": lambda domain, tensor: domain.memory.get_proxy(tensor).dtype,
    "ndim": lambda domain, tensor: len(domain.memory.read_shape(tensor)),
    "device": _get_device,
    "data": _get_data,
    **{
        name: functools.partial(variables.read_property, name)
        for name in ("requires_grad", "grad", "grad_fn", "is_leaf")
    },
    "itemsize": lambda domain, tensor: domain.memory.get_proxy(tensor).dtype.itemsize,
    "nbytes": lambda domain, tensor: domain.vm.call(_count_bytes, (tensor,)),
    "layout": _get_layout,
    "is_sparse": lambda domain, tensor: _get_layout(domain, tensor) == torch.sparse_coo,
    "is_sparse_csr": lambda domain, tensor: _get_layout(domain, tensor) == torch.sparse_csr,
    "is_quantized": lambda domain, tensor: domain.memory.get_proxy(tensor).dtype in CODE_TYPES,
    "is_nested": lambda domain, tensor: _get_layout(domain, tensor) == torch.jagged,
    "is_mkldnn": lambda _, tensor: type(tensor) is not ProxyTensor and tensor.is_mkldnn,
    **{name: _apply_view(getattr(aten, view).default) for name, view in VIEWS.items()},
    **{
        f"is_{kind}": lambda domain, tensor, kind=kind: _get_device(domain, tensor).type == kind  # type: ignore[misc]
        for kind in "cpu cuda meta mps xpu xla mtia ipu".split()
    },
}


def _count_bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()


@intrinsic(Tensor.size)
def _get_size(vm: Any, tensor: Value, dim: Value = None) -> Value:
    sizes, dim = _read_sizes(vm.domain, tensor), vm.resolve(dim)
    return make_size(sizes) if dim is None else vm.call(tuple.__getitem__, (tuple(sizes), dim))


@intrinsic(Tensor.dim, Tensor.ndimension)
def _get_rank(vm: Any, tensor: Value) -> int:
    return len(vm.domain.memory.read_shape(tensor))


@intrinsic(Tensor.numel, Tensor.nelement, torch.numel)
def _count_elements(vm: Any, input: Value) -> Value:
    return make_integer(vm, expr.product(vm.domain.memory.read_shape(input)))


@intrinsic(Tensor.__len__)
def _get_length(vm: Any, tensor: Value) -> Value:
    if not (sizes := _read_sizes(vm.domain, tensor)):
        raise Raised(TypeError("len() of a 0-d tensor"))
    return sizes[0]


@intrinsic(Tensor.item)
def _read_item(vm: Any, tensor: Value) -> Value:
    return vm.domain.operators.read_item(tensor)


polyfill(Tensor.__bool__, Tensor.is_nonzero, torch.is_nonzero)(lambda x: bool(x.item()))
polyfill(Tensor.__int__, Tensor.__long__)(lambda x: int(x.item()))
polyfill(Tensor.__float__)(lambda x: float(x.item()))
polyfill(Tensor.__complex__)(lambda x: complex(x.item()))
polyfill(Tensor.share_memory_)(lambda x, *_, **__: x)
polyfill(torch_adapter.builtin("has_compatible_shallow_copy_type"))(lambda *_: True)
polyfill(Tensor.record_stream)(lambda *_: None)
polyfill(Tensor.is_conj, Tensor.is_neg, torch.is_conj, torch.is_neg, Tensor.is_inference)(
    lambda _: False
)
polyfill(Tensor.is_same_size, torch.is_same_size)(lambda a, b: a.shape == b.shape)
polyfill(Tensor.equal, torch.equal)(lambda a, b: a.shape == b.shape and (a == b).all().item())
polyfill(Tensor.allclose, torch.allclose)(
    lambda *args, **kwargs: torch.isclose(*args, **kwargs).all().item()
)
polyfill(Tensor.contiguous)(lambda x, **options: aten.contiguous.default(x, **options))


@primitive
def _get_storage(vm: Any, tensor: Value) -> Value:
    return vm.domain.get_storage(tensor)


@primitive
def _freeze_storage(vm: Any, tensor: Value, reason: str) -> None:
    vm.heap.freeze(vm.domain.get_storage(tensor), reason)


@polyfill(Tensor.__deepcopy__)
def _copy_deeply(tensor: Tensor, memo: dict[object, Value]) -> Value:
    copy = make_subclass(type(tensor), tensor.detach().clone()).requires_grad_(tensor.requires_grad)
    first = memo.setdefault(_get_storage(tensor), copy)
    for sharing in (first, copy) if first is not copy else ():
        _freeze_storage(sharing, "deepcopy has copied it with another view of its memory")
    return copy


@polyfill(Tensor.__index__)
def _convert_to_index(tensor: Tensor) -> int:
    if tensor.is_floating_point() or tensor.is_complex():
        raise TypeError("only integer tensors of a single element can be converted to an index")
    return int(tensor.item())


@polyfill(Tensor.type)
def _convert_type(tensor: Tensor, dtype: Value = None, non_blocking: bool = False) -> Value:
    if isinstance(dtype, torch.dtype):
        return tensor.to(dtype)
    found = _probe_type(tensor.dtype, tensor.device, dtype)
    return found if dtype is None else tensor.to(*found)


@primitive
def _probe_type(vm: Any, dtype: torch.dtype, device: torch.device, name: Value) -> Value:
    """The name of a legacy tensor type, or the device and dtype that ``name`` stands for."""
    found = run_native(torch.empty(0, dtype=dtype, device=device).type, vm.resolve(name))
    return found if isinstance(found, str) else (found.device, found.dtype)


@intrinsic(Tensor.numpy)
def _convert_to_numpy(vm: Any, tensor: Value, **_: Value) -> Value:
    domain = vm.domain
    if (constant := domain.memory.read(tensor).constant) is None:
        return vm.heap.register(
            TensorArray(domain.operators.call_overload(aten.detach.default, (tensor,), {}), True)
        )
    array = vm.heap.register(run_native(constant.cpu().numpy).copy())
    domain.share_array(domain.memory.get_proxy(tensor), array)
    return array


def _share_scalars(array: Value) -> Value:
    return _share_memory(torch.tensor(array.items), array)


@primitive
def _share_memory(vm: Any, tensor: Value, array: Value) -> Value:
    vm.domain.share_array(vm.domain.memory.get_proxy(tensor), vm.resolve(array))
    return tensor


@intrinsic(torch.from_numpy)
def _convert_from_numpy(vm: Any, array: Value) -> Value:
    array = vm.resolve(array)
    if type(array) is Opaque:
        raise Uncapturable(array.reason)
    if type(array) is TensorArray:
        return vm.domain.operators.call_overload(aten.detach.default, (array.tensor,), {})
    if hasattr(type(array), "reported_type"):
        return vm.call(_share_scalars, (array,))
    return (
        vm.domain.wrap_array(array, True)
        if hasattr(array, "base")
        else run_native(torch.from_numpy, array)
    )


class _Address(Symbolic):
    """What ``data_ptr`` gives. It can only be compared with another."""

    def __init__(self, tensor: Value) -> None:
        self.tensor, self.python_type = tensor, _Address

    def __eq__(self, other: Value) -> Value:  # type: ignore[override]
        return _compare_addresses(self, other)

    def __ne__(self, other: Value) -> Value:  # type: ignore[override]
        return not _compare_addresses(self, other)

    __hash__ = Symbolic.__hash__


@primitive
def _compare_addresses(vm: Any, first: _Address, second: Value) -> Value:
    memory, second = vm.domain.memory, vm.resolve(second)
    if type(second) is _Address:
        a, b = (address.tensor for address in (vm.resolve(first), second))
        if a is b:
            return True
        roots = [memory.get_stored(x.storage).tags - {UNKNOWN_LAYOUT} for x in (a, b)]
        if not (roots[0] & roots[1] or a.storage.is_pooled or b.storage.is_pooled):
            counts = (expr.product(memory.read_shape(x)) for x in (a, b))
            return vm.express_truth(expr.eq(expr.total(counts), 0))  # empty tensors have address 0
    raise Uncapturable("the address of a tensor is read")


intrinsic(Tensor.data_ptr)(lambda vm, tensor: _Address(vm.domain.memory.get_proxy(tensor)))


@intrinsic(Tensor.untyped_storage, Tensor.storage, Tensor.__dlpack__)
def _read_memory(vm: Any, *_: Value, **__: Value) -> Opaque:
    return Opaque("a tensor's memory is read outside PyTorch's operators")


@primitive
def make_subclass(vm: Any, cls: type, tensor: Value) -> Value:
    if torch_adapter.overrides_operators(cls):
        raise Uncapturable(f"a {cls.__name__} with operators of its own is made from a tensor")
    vm.domain.has_overrides |= torch_adapter.overrides_functions(cls)
    alias = vm.domain.operators.call_overload(aten.alias.default, (tensor,), {})
    alias.python_type = cls
    return alias


@polyfill(torch_adapter.get_tensor_method("_make_subclass"))
def _make_leaf_subclass(cls: type, tensor: Tensor, require_grad: bool = False) -> Tensor:
    return make_subclass(cls, tensor.detach()).requires_grad_(require_grad)


polyfill(Tensor.as_subclass)(lambda tensor, cls: make_subclass(cls, tensor))


@primitive
def rebind_tensor(vm: Any, tensor: Value, source: Value) -> Value:
    return vm.domain.operators.rebind(tensor, source)


def _define_in_place_view(name: str) -> None:
    function = getattr(Tensor, name)
    polyfill(getattr(Tensor, f"{name}_"))(
        lambda x, *args, **kwargs: rebind_tensor(x, function(x, *args, **kwargs))
    )


for _name in "squeeze unsqueeze transpose t swapaxes swapdims as_strided".split():
    _define_in_place_view(_name)


@polyfill(Tensor.set_)
def _set_memory(tensor: Tensor, source: Value = None) -> Value:
    return rebind_tensor(tensor, tensor.new_empty(0) if source is None else source)


@polyfill(Tensor.resize_)
def _resize_tensor(tensor: Tensor, *size: Value) -> Value:
    resized = tensor.new_empty(*size)
    if resized.numel() <= tensor.numel():
        return rebind_tensor(tensor, tensor.view(-1)[: resized.numel()].view(resized.shape))
    resized.view(-1)[: tensor.numel()] = tensor.view(-1)
    _invalidate_storage(tensor)
    return rebind_tensor(tensor, resized)


@primitive
def _invalidate_storage(vm: Any, tensor: Value) -> None:
    storage = vm.open_for_write(vm.domain.get_storage(tensor))
    storage.value = Opaque("a view is read after resize_ has enlarged its tensor")


polyfill(Tensor.resize_as_)(lambda tensor, other: tensor.resize_(other.shape))
