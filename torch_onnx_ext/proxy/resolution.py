"""Which operator a torch function calls, and where its arguments go.

The function runs once for each form of call, on placeholders, under a dispatch mode that runs no
kernel. A symbolic scalar is replaced by a marker value, which must reach the operator unchanged.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from ..support import torch_adapter
from .schemas import Operator, get_operator
from .tensors import iterate_leaves, map_leaves

_FIRST_MARKER = 0x5EED_0001
_TYPE_QUERIES = ("aten::promote_types", "aten::result_type", "aten::can_cast")
_ITEM_OPERATORS = ("aten::item", "aten::_local_scalar_dense")


class TensorOutline(NamedTuple):
    dtype: torch.dtype
    # For each axis, whether its size is 1.
    units: tuple[bool, ...]
    device: torch.device


@dataclass(frozen=True, slots=True)
class Operand:
    """The call's tensor or symbolic scalar ``index``, as an item or cast to ``dtype``."""

    index: int
    is_item: bool = False
    dtype: torch.dtype | None = None


@dataclass(frozen=True, slots=True)
class Literal:
    """Compares by type and by representation, so that 1, 1.0 and True differ."""

    key: tuple[type, Any]

    @classmethod
    def wrap(cls, value: Any) -> Literal:
        return cls((type(value), value.hex() if type(value) is float else value))

    @property
    def value(self) -> Any:
        return float.fromhex(self.key[1]) if self.key[0] is float else self.key[1]


class Resolution(NamedTuple):
    """Without an ``operator``, ``result`` is what the call gave; otherwise its type."""

    operator: Operator | None
    arguments: dict[str, Any]
    result: Any


class Unresolved(Exception):
    pass


class _Recorder:
    def __init__(self, flag: int | None) -> None:
        self.calls: list[tuple[Operator, dict[str, Any]]] = []
        self._flag = flag
        self._tensors: dict[int, tuple[Operand, torch.Tensor]] = {}
        self._markers: dict[Any, Operand] = {}
        self.flags: list[int] = []
        self.count, self.may_autocast = 0, False

    def create_placeholder(self, outline: Any) -> Any:
        if type(outline) is Literal:
            return outline.value
        if type(outline) is tuple:
            cls, *items = outline
            return cls(map(self.create_placeholder, items))
        operand, self.count = Operand(self.count), self.count + 1
        if outline is bool:
            self.flags.append(operand.index)
            return operand.index == self._flag
        if type(outline) is not TensorOutline:
            return self._create_marker(operand, outline)
        shape = [2 - unit for unit in outline.units]
        tensor = torch.empty(shape, dtype=outline.dtype, device=outline.device)
        self._tensors[id(tensor)] = operand, tensor
        return tensor

    def _create_marker(self, operand: Operand, cls: type) -> Any:
        marker = _FIRST_MARKER + 2 * len(self._markers) + (0.25 if cls is float else 0)
        self._markers[marker] = operand
        return marker

    def handle_call(self, overload: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operator = get_operator(overload)
        source, tensor = self._tensors.get(id(args[0]), (None, None)) if args else (None, None)
        if source and operator.name in _ITEM_OPERATORS and tensor is not None:
            cls = float if tensor.is_floating_point() else int
            return self._create_marker(Operand(source.index, is_item=True), cls)
        if operator.name in _TYPE_QUERIES:
            return overload(*args, **kwargs)
        arguments = operator.bind(args, kwargs)
        if source and tensor is not None and operator.name == "aten::to" and self.may_autocast:
            cast = torch.empty(tensor.shape, dtype=arguments["dtype"], device=tensor.device)
            self._tensors[id(cast)] = Operand(source.index, dtype=cast.dtype), cast
            return cast
        self.calls.append((operator, {n: self.find_operands(v) for n, v in arguments.items()}))
        returns = torch_adapter.get_schema(overload).returns
        results = tuple(_create_result(str(result.type)) for result in returns)
        if operator.written and len(returns) == len(operator.written):
            results = tuple(arguments[name] for name in operator.written)
        return results[0] if len(results) == 1 else results or None

    def find_operands(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return list(map(self.find_operands, value))
        if isinstance(value, torch.Tensor):
            return self._tensors.get(id(value), (value,))[0]
        return self._markers.get(value, value) if type(value) in (int, float) else value

    def list_missing(self, arguments: dict[str, Any]) -> set[Operand]:
        found = {leaf for leaf in iterate_leaves(arguments.values()) if type(leaf) is Operand}
        return set(self._markers.values()) - found


def _create_result(type_name: str) -> Any:
    if "Tensor" in type_name:
        return [torch.empty(0)] if "List" in type_name else torch.empty(0)
    return [0] if "List" in type_name else {"bool": False, "float": 0.0}.get(type_name, 0)


def _record_call(function: Any, outline: Any, names: tuple[str, ...], flag: int | None) -> Any:
    recorder = _Recorder(flag)
    name = getattr(function, "__name__", "")
    is_cast = (
        name
        in "to type_as float half double bfloat16 long int short char byte bool cpu cuda".split()
    )
    recorder.may_autocast = any(map(torch.is_autocast_enabled, ("cpu", "cuda"))) and not is_cast
    with torch.inference_mode():
        values = recorder.create_placeholder(outline)
        split = len(values) - len(names)
        with torch_adapter.intercept_dispatch(recorder.handle_call):
            result = function(*values[:split], **dict(zip(names, values[split:])))
    if not recorder.calls:
        is_tensor = isinstance(result, torch.Tensor)
        return Resolution(
            None, {}, recorder.find_operands(result) if is_tensor else result
        ), recorder
    if len(recorder.calls) > 1 or recorder.list_missing(recorder.calls[0][1]):
        raise Unresolved
    return Resolution(*recorder.calls[0], type(result)), recorder


@functools.lru_cache(maxsize=4096)
def resolve_call(function: Any, outline: Any, names: tuple[str, ...], _settings: Any) -> Resolution:
    """``outline`` is a nest of (class, *items), whose last items are the keywords ``names``.

    Raises what PyTorch's argument parser raises, or Unresolved.
    """
    resolution, recorder = _record_call(function, outline, names, None)
    arguments = dict(resolution.arguments)
    for index in recorder.flags:  # a bool has no marker value, so it is found by flipping it
        flipped = _record_call(function, outline, names, index)[0]
        changed = [
            n for n, v in flipped.arguments.items() if v is True and arguments.get(n) is False
        ]
        if flipped.operator is not resolution.operator or len(changed) != 1:
            raise Unresolved
        arguments[changed[0]] = Operand(index)
    return resolution._replace(arguments=arguments)


def fill_operands(arguments: dict[str, Any], read_operand: Any) -> dict[str, Any]:
    def fill_leaf(leaf: Any) -> Any:
        return read_operand(leaf) if type(leaf) is Operand else leaf

    return {name: map_leaves(fill_leaf, value) for name, value in arguments.items()}
