"""numpy arrays that depend on the inputs, computed as tensors. numpy itself chooses the dtypes."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...interpreter.polyfills.sequences import SymbolicRange
from ...interpreter.registry import primitive
from ...interpreter.runtime.attributes import run_native
from ...interpreter.runtime.generators import reject
from ...interpreter.runtime.scalars import is_symbolic_scalar
from ...interpreter.values import DECLINED, Value

# What replaces each function of numpy, by its id, and whether a symbolic scalar calls for that.
_FUNCTIONS: dict[int, tuple[Any, bool]] = {}


class TensorArray:
    """With no axes it stands for a numpy scalar, unless ``is_array``."""

    __slots__ = ("is_array", "tensor")
    reported_type = np.ndarray
    shape = property(lambda self: tuple(self.tensor.shape))
    ndim = property(lambda self: self.tensor.dim())
    size = property(lambda self: self.tensor.numel())
    dtype = property(lambda self: _get_numpy_dtype(self.tensor.dtype))
    T = property(lambda self: np.transpose(self))

    def __init__(self, tensor: Tensor, is_array: bool = False) -> None:
        self.tensor, self.is_array = tensor, is_array

    def __getitem__(self, key: Any) -> TensorArray:
        result = self.tensor[_convert_key(key)]
        return TensorArray(result if result.dim() else result.clone())

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[_convert_key(key)] = _to_tensor(value, self.dtype).clone()

    def __iter__(self) -> Any:
        return (self[index] for index in range(len(self.tensor)))

    def astype(self, dtype: Any) -> TensorArray:
        return TensorArray(self.tensor.to(_get_torch_dtype(dtype), copy=True))


@primitive
def _get_numpy_dtype(vm: Any, dtype: Value) -> Value:
    return run_native(torch.empty(0, dtype=vm.resolve(dtype), device="cpu").numpy).dtype


@primitive
def _get_torch_dtype(vm: Any, dtype: Value) -> Value:
    return run_native(torch.from_numpy, np.empty(0, vm.resolve(dtype))).dtype


def _convert_key(key: Any) -> Any:
    parts = [_unwrap(part) for part in (key if isinstance(key, tuple) else (key,))]
    arrays = [part for part in parts if isinstance(part, Tensor | list | np.ndarray)]
    if arrays and any([isinstance(part, int | np.integer) for part in parts]):
        reject("a numpy array is indexed with both integers and arrays")  # PyTorch's order differs
    if any([type(part) is slice and (part.step or 1) < 0 for part in parts]):
        reject("a numpy array is sliced with a negative step")
    parts = [_to_tensor(part) if isinstance(part, np.ndarray) else part for part in parts]
    return tuple(
        [x.long() if isinstance(x, Tensor) and x.dtype != torch.bool else x for x in parts]
    )


@primitive
def _unwrap(vm: Any, value: Value) -> Value:
    value = vm.resolve(value)
    return vm.open(value).tensor if type(value) is TensorArray else value


@primitive
def is_computed(vm: Any, value: Value) -> bool:
    return type(vm.resolve(value)) is TensorArray


def _to_tensor(value: Any, dtype: Any = None) -> Tensor:
    value = _unwrap(value)
    if isinstance(value, range):
        value = torch.tensor(value, dtype=torch.int64)
    elif isinstance(value, list | tuple):
        value = _join(torch.stack, value).tensor
    elif not isinstance(value, Tensor | np.ndarray):
        value = torch.tensor(value, dtype=_get_torch_dtype(type(value)))
    value = torch.as_tensor(value)
    return value if dtype is None else value.to(_get_torch_dtype(dtype))


def _replace(function: Any, replacement: Any, takes_sizes: bool = False) -> None:
    _FUNCTIONS[id(function)] = replacement, takes_sizes


def call_numpy(vm: Any, function: Value, args: Sequence[Value], kwargs: Value) -> Value:
    if id(function) not in _FUNCTIONS:
        return DECLINED
    replacement, takes_sizes = _FUNCTIONS[id(function)]

    def holds_proxy(value: Value) -> bool:
        if (
            issubclass(type(value := vm.open(vm.resolve(value))), list | tuple)
            and type(value) is not SymbolicRange
        ):
            return any(map(holds_proxy, value))
        if vm.is_tensor(value):
            return vm.domain.memory.read(value).constant is None
        return type(value) is TensorArray or (
            takes_sizes and (is_symbolic_scalar(value) or type(value) is SymbolicRange)
        )

    is_replaced = any(map(holds_proxy, (*args, *kwargs.values())))
    return vm.call(replacement, args, kwargs) if is_replaced else DECLINED


def _apply_ufunc(ufunc: np.ufunc, function: Any, *operands: Any) -> Any:
    kinds = [
        type(x) if type(x) in (int, float) else TensorArray(_to_tensor(x)).dtype for x in operands
    ]
    dtypes = ufunc.resolve_dtypes((*kinds, None))
    for x, dtype in zip(operands, dtypes):
        if type(x) is int and dtype.kind in "iu" and dtype.itemsize < 8:
            if not np.iinfo(dtype).min <= x <= np.iinfo(dtype).max:
                reject("a Python integer does not fit the dtype of a numpy array")
    tensors = [_to_tensor(x, dtype) for x, dtype in zip(operands, dtypes)]
    if ufunc is np.power and kinds[0] == np.bool_:
        reject("a numpy array of bools is raised to a power")
    if ufunc in (np.floor_divide, np.remainder) and not tensors[1].is_floating_point():
        is_zero = tensors[1] == 0  # numpy gives 0
        tensors = [torch.where(is_zero, 0, tensors[0]), tensors[1].masked_fill(is_zero, 1)]
    result = function(*tensors)
    result = _to_tensor(result, dtypes[-1])
    # A tensor among the operands converts the result, with `__array_wrap__`.
    if any([isinstance(x, Tensor) for x in operands]):
        return result.to(torch.uint8) if result.dtype == torch.bool else result
    return TensorArray(result)


_UFUNCS = {
    **{name: name for name in "add sqrt exp log log2 log10 log1p expm1 sin cos tan tanh".split()},
    **{name: name for name in "arcsin arccos arctan arctan2 sinh cosh floor ceil trunc".split()},
    **{name: name for name in "subtract multiply divide negative absolute square matmul".split()},
    **{
        name: name for name in "maximum minimum remainder floor_divide isnan isinf isfinite".split()
    },
    **{name: name for name in "less less_equal greater greater_equal not_equal hypot".split()},
    **{
        f"{kind}_{name}": f"{kind}_{name}"
        for kind in ("logical", "bitwise")
        for name in ("and", "or", "xor")
    },
    **dict(logical_not="logical_not", invert="bitwise_not", equal="eq", power="pow", rint="round"),
}
for _name, _own in _UFUNCS.items():
    _ufunc = getattr(np, _name)
    _replace(_ufunc, functools.partial(_apply_ufunc, _ufunc, getattr(torch, _own)))


def _define_operator(name: str, ufunc: np.ufunc) -> None:
    def update(array: TensorArray, other: Any) -> TensorArray:
        result = ufunc(array, other)
        if not (array.ndim or array.is_array):  # a scalar is immutable
            return result
        array[...] = result
        return array

    methods = {
        name: lambda *args: ufunc(*args),
        f"r{name}": lambda a, b: ufunc(b, a),
        f"i{name}": update,
    }
    for method, function in methods.items():
        if hasattr(np.ndarray, f"__{method}__"):
            setattr(TensorArray, f"__{method}__", function)
        for cls in (np.ndarray, *np.sctypeDict.values()):
            if method[1:] != name and hasattr(cls, f"__{method}__"):
                _replace(getattr(cls, f"__{method}__"), function)


for _name, _own in {
    **dict(add="add", sub="subtract", mul="multiply", truediv="divide", floordiv="floor_divide"),
    **dict(mod="remainder", pow="power", matmul="matmul", neg="negative", abs="absolute"),
    **dict(
        lt="less", le="less_equal", gt="greater", ge="greater_equal", eq="equal", ne="not_equal"
    ),
    **{"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "invert": "invert"},
}.items():
    _define_operator(_name, getattr(np, _own))
for _name in "__len__ __bool__ __int__ __float__ __index__ item tolist".split():
    _call = operator.attrgetter(_name)
    setattr(TensorArray, _name, lambda array, find=_call: find(array.tensor)())


def _reduce(
    original: Any, function: Any, a: Any, axis: Any = None, *, keepdims: bool = False
) -> Any:
    x = _to_tensor(a)
    sample = np.ones(1, TensorArray(x).dtype)
    x = x.to(_get_torch_dtype(original(sample).dtype)) if function.__name__[:3] != "arg" else x
    if axis == ():
        x, axis, keepdims = x[None], 0, False
    if axis is None:
        result = function(x.flatten(), 0)
        return TensorArray(result.view([1] * x.dim()) if keepdims else result)
    return TensorArray(function(x, axis, keepdim=keepdims))


def _compute_deviation(x: Tensor, axis: Any, keepdim: bool = False) -> Tensor:
    return x.std(axis, correction=0, keepdim=keepdim)


def _join(function: Any, arrays: Any, axis: int = 0) -> TensorArray:
    tensors = [_to_tensor(array) for array in arrays]
    dtype = np.result_type(*[TensorArray(tensor).dtype for tensor in tensors])
    return TensorArray(function([_to_tensor(tensor, dtype) for tensor in tensors], axis))


def _select(condition: Any, x: Any, y: Any) -> TensorArray:
    chosen = _apply_ufunc(np.add, lambda a, b: torch.where(_to_tensor(condition, bool), a, b), x, y)
    return TensorArray(_to_tensor(chosen))


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> Any:
    a = a if a_min is None else np.maximum(a, a_min)
    return a if a_max is None else np.minimum(a, a_max)


def _transpose(a: Any, *axes: Any) -> TensorArray:
    x = _to_tensor(a)
    return TensorArray(x.permute(*axes or [list(range(x.dim()))[::-1]]))


def _append(arr: Any, values: Any, axis: Any = None) -> TensorArray:
    arrays = [_to_tensor(x).flatten() if axis is None else x for x in (arr, values)]
    return _join(torch.cat, arrays, axis or 0)


def _create_grids(*vectors: Any, indexing: str = "xy") -> tuple[TensorArray, ...]:
    tensors = [_to_tensor(vector).flatten() for vector in vectors]
    positions = torch.meshgrid([torch.arange(len(x)) for x in tensors], indexing=indexing)
    return tuple([TensorArray(x[index]) for x, index in zip(tensors, positions)])


def _create_steps(start: Any, stop: Any, num: Any = 50, *, dtype: Any = None) -> TensorArray:
    if not all([isinstance(bound, int | float) for bound in (start, stop)]):
        reject("np.linspace is given arrays")
    steps = torch.arange(num, dtype=torch.float64) * ((stop - start) / max(num - 1, 1)) + start
    steps[max(num - 1, 1) :] = stop
    is_integral = dtype is not None and np.issubdtype(dtype, np.integer)
    return TensorArray(_to_tensor(steps.floor() if is_integral else steps, dtype))


def _create_range(*bounds: Any, dtype: Any = None) -> TensorArray:
    if not all([isinstance(bound, int | np.integer) for bound in bounds]):
        reject("np.arange is given a float that depends on the inputs")
    return TensorArray(_to_tensor(torch.tensor(range(*bounds), dtype=torch.int64), dtype))


_METHODS: dict[str, Any] = {
    **{
        name: functools.partial(_reduce, getattr(np, name), function)
        for name, function in {
            **{
                name: getattr(torch, name) for name in "sum mean prod any all argmax argmin".split()
            },
            **dict(max=torch.amax, min=torch.amin, std=_compute_deviation),
        }.items()
    },
    "clip": _clip,
    "transpose": _transpose,
    "copy": lambda a: TensorArray(_to_tensor(a).clone()),
    "reshape": lambda a, *shape: TensorArray(_to_tensor(a).reshape(*shape)),
    "ravel": lambda a: TensorArray(_to_tensor(a).ravel()),
    "squeeze": lambda a, axis=None: TensorArray(
        _to_tensor(a).squeeze(*[axis] * (axis is not None))
    ),
    "dot": lambda a, b: (
        np.matmul(a, b)
        if 0 < a.ndim < 3 and 0 < b.ndim < 3
        else reject("np.dot has more than two axes")
    ),
}
for _name, _function in _METHODS.items():
    _replace(getattr(np, _name), _function)
    setattr(TensorArray, _name, lambda *args, f=_function, **kwargs: f(*args, **kwargs))
TensorArray.flatten = lambda a: a.ravel().copy()  # type: ignore[attr-defined]
_replace(np.where, _select)
_replace(np.concatenate, functools.partial(_join, torch.cat))
_replace(np.stack, functools.partial(_join, torch.stack))
_replace(np.vstack, functools.partial(_join, lambda tensors, _: torch.vstack(tensors)))
_replace(np.hstack, functools.partial(_join, lambda tensors, _: torch.hstack(tensors)))
_replace(np.append, _append)
_replace(np.meshgrid, _create_grids, True)
_replace(np.tile, lambda A, reps: TensorArray(_to_tensor(A).tile(reps)), True)
_replace(np.linspace, _create_steps, True)
_replace(np.expand_dims, lambda a, axis: TensorArray(_to_tensor(a).unsqueeze(axis)))
_replace(np.asarray, lambda a, dtype=None: TensorArray(_to_tensor(a, dtype)))
_replace(np.array, lambda a, dtype=None: TensorArray(_to_tensor(a, dtype).clone()))
_replace(np.arange, _create_range, True)
for _name in ("zeros", "ones"):
    _create = getattr(torch, _name)
    _replace(
        getattr(np, _name),
        lambda shape, dtype=float, f=_create: TensorArray(f(shape, dtype=_get_torch_dtype(dtype))),
        True,
    )
    _replace(
        getattr(np, f"{_name}_like"),
        lambda a, f=_create: TensorArray(f(a.shape, dtype=_to_tensor(a).dtype)),
    )
