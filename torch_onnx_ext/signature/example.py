"""The example call: its tensors, their names and their dynamic axes."""

import difflib
import enum
import inspect
import itertools
import math
from collections import UserDict, deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ..errors import ArgumentError
from ..shapes import expr, real
from ..shapes.expr import Atom, Dim, Expr
from . import nested
from .labels import is_expression, parse_dimension
from .nested import Path


@dataclass(frozen=True, eq=False)
class StateSlot:
    """Where the model keeps a piece of its state, and the value that it has before the export."""

    container: Any
    keys: tuple[Any, ...]
    initial: Any

    def read_value(self) -> Any:
        """It is also interpreted."""
        value = self.container
        for key in self.keys:
            value = (
                value[key]
                if isinstance(value, dict | list | tuple | deque)
                else getattr(value, key)
            )
        return value


@dataclass
class Input:
    name: str
    path: Path
    value: torch.Tensor
    dims: list[Dim]
    is_number: bool = False  # the model gets it as a Python number
    state: StateSlot | None = None
    count: Atom | None = None  # the axis that its value is, if it is a counter
    is_grouped: bool = False  # a prefix of its name has declared its axes
    requires_grad: bool = False

    def find_key(self, keys: Iterable[Any]) -> Any:
        """Its name, or else the longest prefix of that which ends before a dot."""
        matching = (key for key in keys if f"{self.name}.".startswith(f"{key}."))
        return max(matching, key=len, default=None)


@dataclass
class Axis:
    name: str
    size: int
    low: int = 0
    high: float = math.inf
    optional: bool = False  # Dim.AUTO: static is acceptable
    is_counter: bool = False  # nobody declared it


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor)


def _is_tensor_or_number(value: Any) -> bool:
    return isinstance(value, torch.Tensor | int | float)


def _is_tensor_or_literal(value: Any) -> bool:
    return isinstance(value, torch.Tensor | str | torch.dtype | enum.Enum | None)


def describe_unknown_key(option: str, key: Any, known: Iterable[str]) -> str:
    known = list(known)
    close = difflib.get_close_matches(str(key), known, 1)
    hint = f" Did you mean {close[0]!r}?" if close else ""
    return f"{option} has the key {key!r}, which is not among {known}.{hint}"


def parameters_of(model: Any) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(getattr(model, "forward", model)).parameters.values())
    except TypeError, ValueError:  # builtins and scripted functions have no signature
        return []


@dataclass
class Example:
    model: Any
    positional: int
    inputs: list[Input]
    arguments: dict[str, Any]
    is_leaf: Any
    axes: dict[Atom, Axis] = field(default_factory=dict)
    changing: set[Path] = field(default_factory=set)  # numbers that the call changes

    @classmethod
    def of(
        cls,
        model: Any,
        args: Any,
        kwargs: Mapping[str, Any] | None,
        names: Sequence[str] = (),
        in_signature_order: bool = True,
        dynamic_shapes: Any = None,
    ) -> Example:
        """``names`` go to the inputs in order, and any left over are ignored.

        ``dynamic_shapes`` only makes the integers inputs here; ``declare_shapes`` reads the axes.
        """
        named, positional = _name_arguments(model, args, kwargs)
        if in_signature_order:
            named = {name: named[name] for name in _sort_by_signature(model, named, positional)}
        specs = _name_specs(model, named, positional, dynamic_shapes) if dynamic_shapes else {}
        is_leaf = _is_tensor
        leaves, _ = nested.flatten(named, is_leaf, lambda path: _is_dynamic_number(specs, path))
        with_numbers, _ = nested.flatten(named, _is_tensor_or_number)
        # The TorchScript exporter counts numbers too. A number's own name shows that this is meant.
        names_a_number = in_signature_order and any(
            (name,) == path and not _is_tensor(leaf)
            for name, (path, leaf) in zip(names, with_numbers)
        )
        if names_a_number or len(names) > len(leaves):
            is_leaf, leaves = _is_tensor_or_number, with_numbers
        own = [".".join(map(str, path)) for path, _ in leaves]
        inputs = []
        for name, (path, leaf) in zip([*names, *own[len(names) :]], leaves):
            value = torch.as_tensor(leaf).detach()
            if value.is_meta or value.layout != torch.strided or value.is_nested:
                raise ArgumentError(f"the input {name} must be a dense tensor that holds values")
            inputs.append(Input(name, path, value, list(value.shape), not _is_tensor(leaf)))
            inputs[-1].requires_grad = getattr(leaf, "requires_grad", False)
        if len({i.name for i in inputs}) < len(inputs):
            raise ArgumentError(f"input names must differ: {[i.name for i in inputs]}")
        return cls(model, positional, inputs, named, is_leaf)

    def is_number_leaf(self, path: Path) -> bool:
        """For ``nested.flatten``: whether a number at ``path`` is data and not a constant."""
        return path in self.changing or any(i.is_number and i.path == path for i in self.inputs)

    def arrange_arguments(self, values: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Fresh copies of the example's arguments, with ``values`` in place of the inputs."""
        given = {item.path: value for item, value in zip(self.inputs, values) if not item.state}
        leaves, rebuild = nested.flatten(self.arguments, self.is_leaf, self.is_number_leaf)
        named = list(rebuild(given.get(path, leaf) for path, leaf in leaves).items())
        return tuple(v for _, v in named[: self.positional]), dict(named[self.positional :])

    def call_with(self, arguments: Mapping[str, Any]) -> Any:
        named = list(arguments.items())
        return self.model(
            *(v for _, v in named[: self.positional]), **dict(named[self.positional :])
        )

    def values_of(self, args: Any, kwargs: Mapping[str, Any] | None = None) -> list[torch.Tensor]:
        """Another call's tensors, in the order of this one's."""
        named, _ = _name_arguments(self.model, args, kwargs)
        paths = [i.path for i in self.inputs if not i.state]
        found = dict(nested.flatten(named, self.is_leaf, paths.__contains__)[0])
        if set(found) != set(paths):
            shown = [sorted(".".join(map(str, path)) for path in side) for side in (found, paths)]
            raise ArgumentError(f"these inputs hold {shown[0]}, but the example holds {shown[1]}")
        return [
            i.value
            if i.state
            else torch.as_tensor(
                found[i.path], dtype=i.value.dtype if i.is_number else None
            ).detach()
            for i in self.inputs
        ]

    def require_same_constants(
        self, args: Any, kwargs: Mapping[str, Any] | None, is_compared: Callable[[Path], bool]
    ) -> None:
        """Raises unless another call has the example's numbers, flags and strings."""
        defaults = {
            p.name: p.default for p in parameters_of(self.model) if p.default is not p.empty
        }
        expected, actual = (
            dict(nested.flatten(defaults | named, _is_tensor_or_literal, lambda _: True)[0])
            for named in (self.arguments, _name_arguments(self.model, args, kwargs)[0])
        )
        for path in expected | actual:
            first, second = expected.get(path), actual.get(path)
            if _is_tensor(first) or _is_tensor(second) or self.is_number_leaf(path):
                continue
            if first != second and repr(first) != repr(second) and is_compared(path):
                raise ArgumentError(
                    f"{'.'.join(map(str, path))} is {second!r} in this call, but the file holds "
                    f"the example's {first!r} as a constant. To make a number an input, give it a "
                    "name in input_names or torch.export.Dim.DYNAMIC in dynamic_shapes."
                )

    @property
    def values(self) -> list[torch.Tensor]:
        return [i.value for i in self.inputs]

    def sizes_of(self, values: Sequence[torch.Tensor]) -> dict[Atom, int]:
        sizes = {}
        for item, value in zip(self.inputs, values):
            if item.count is not None:
                sizes[item.count] = int(value)
            for dim, size in zip(item.dims, value.shape):
                if isinstance(dim, Expr) and len(dim.terms) == 1 and len(*dim.terms) == 1:
                    scale, core = expr.primitive(dim)
                    sizes[core.atoms[0]] = (size - dim.const) // scale
        return sizes

    def declare(self, item: Input, index: Any, spec: Any) -> None:
        """``spec`` is a name, a ``torch.export.Dim``, one of its hints, or None for a new name."""
        rank = item.value.dim()
        if not isinstance(index, int) or not -rank <= index < rank:
            raise ArgumentError(f"axis {index!r} is out of range for {item.name}, of rank {rank}")
        root, size = getattr(spec, "root", spec), item.value.shape[index]
        name = root if isinstance(root, str) else getattr(root, "__name__", None)
        if isinstance(root, str):
            name = self._find_name_for_label(root, size)
        symbol = expr.symbol(name or f"{item.name}_dim{index % rank}".replace(".", "_"))
        dim = item.dims[index] = spec.fn(symbol) if root is not spec else symbol
        assert symbol.atom is not None
        new = Axis(symbol.atom.args[0], (size - dim.const) // expr.primitive(dim)[0])
        new.low = getattr(root, "min", None) or 0
        new.high = high if isinstance(high := getattr(root, "max", None), int) else math.inf
        new.optional = getattr(getattr(spec, "type", None), "name", "") == "AUTO"
        axis = self.axes.setdefault(symbol.atom, new)
        if expr.substitute(dim, symbol.atom, axis.size) != size:
            raise ArgumentError(
                f"the axis {axis.name!r} is {axis.size} in one place, which does not fit axis "
                f"{index} of {item.name}, of size {size}. Give axes that differ their own names."
            )
        if not axis.low <= axis.size <= axis.high:
            raise ArgumentError(
                f"the example's {axis.name} is {size}, outside [{axis.low}, {axis.high}]"
            )

    def _find_name_for_label(self, label: str, size: int) -> str:
        """A string only labels an axis, so axes of different sizes may share one."""
        sizes = {axis.name: axis.size for axis in self.axes.values()}
        names = itertools.chain([label], (f"{label}_{n}" for n in itertools.count(1)))
        return next(name for name in names if sizes.get(name, size) == size)

    def make_static(self, atom: Atom) -> None:
        size = self.axes.pop(atom).size
        for item in self.inputs:
            item.dims = [expr.substitute(dim, atom, size) for dim in item.dims]

    def declare_axes(self, dynamic_axes: Mapping[str, Any]) -> None:
        labels = []
        for item in self.inputs:
            key = item.find_key(dynamic_axes)
            item.is_grouped = key not in (None, item.name)
            for index, name in axis_names(item.name, dynamic_axes.get(key, {})).items():
                # A cache may also hold tensors of lower rank, such as a count.
                if not (item.is_grouped and type(index) is int and index >= item.value.dim()):
                    labels.append((item, index, name))
        self.declare_labels(labels)

    def declare_labels(self, labels: Sequence[tuple[Input, Any, Any]]) -> None:
        """Plain names come first, since an expression refers to them."""
        for item, index, spec in sorted(labels, key=lambda label: is_expression(label[2])):
            dim = parse_dimension(spec, self.axes) if is_expression(spec) else None
            sizes = {atom: axis.size for atom, axis in self.axes.items()}
            is_axis = index in range(-item.value.dim(), item.value.dim())
            if dim is not None and is_axis and real.evaluate(dim, sizes) == item.value.size(index):
                item.dims[index] = dim
            else:  # an expression that the example contradicts is only a label
                self.declare(item, index, spec)

    def match_outputs(self, paths: Sequence[Path]) -> dict[int, Input]:
        """The input that each output continues, where a prefix has declared a cache."""
        arguments: dict[Any, dict[Path, Input]] = {}
        grouped = {item.path[0] for item in self.inputs if item.is_grouped}
        for item in self.inputs:
            if len(item.path) > 1 and item.path[0] in grouped:
                arguments.setdefault(item.path[0], {})[item.path[1:]] = item
        matched: dict[int, Input] = {}
        indices = {path: index for index, path in enumerate(paths)}
        for items in arguments.values():
            first = next(iter(items))
            prefixes = [path[: -len(first)] for path in paths if path[-len(first) :] == first]
            whole = [p for p in prefixes if all(p + suffix in indices for suffix in items)]
            if len(whole) == 1:
                matched |= {indices[whole[0] + suffix]: x for suffix, x in items.items()}
        return matched

    def declare_shapes(self, shapes: Any) -> None:
        shapes = _name_specs(self.model, self.arguments, self.positional, shapes)
        labels = []
        by_name = {item.name: [item] for item in self.inputs}
        for item in self.inputs:  # *args go under their common name
            for key in {item.path[0], item.path[0].partition(".")[0]} - {item.name}:
                by_name.setdefault(key, []).append(item)
        for key, spec in shapes.items():
            if key not in by_name and key not in self.arguments:
                raise ArgumentError(describe_unknown_key("dynamic_shapes", key, self.arguments))
            for item, leaf in _match_specs(key, by_name.get(key, []), spec):
                if item.is_number:
                    continue
                if not isinstance(leaf, Mapping | list | tuple | None):
                    raise ArgumentError(
                        f"dynamic_shapes needs a dict or list of axes for {item.name}, not {leaf!r}"
                    )
                for index, dim in (
                    leaf.items() if isinstance(leaf, Mapping) else enumerate(leaf or ())
                ):
                    if dim is None or isinstance(dim, int) or _is_static_hint(dim):
                        continue
                    if not _is_dynamic_spec(dim):
                        raise ArgumentError(
                            f"dynamic_shapes gives {dim!r} for an axis of {item.name}; "
                            "use a torch.export.Dim, a name or None"
                        )
                    labels.append((item, index, dim))
        self.declare_labels(labels)

    def declare_from(self, others: Sequence[Sequence[torch.Tensor]]) -> None:
        """Axes on which examples differ are dynamic; those that always agree share a name."""
        names: dict[tuple[int, ...], str] = {}
        for position, item in enumerate(self.inputs):
            tensors = [item.value, *(values[position] for values in others)]
            if any(t.dim() != item.value.dim() for t in tensors):
                raise ArgumentError(f"check_inputs give {item.name} another rank than the example")
            for index, sizes in enumerate(zip(*(t.shape for t in tensors))):
                if len(set(sizes)) > 1:
                    name = f"{item.name}_dim{index}".replace(".", "_")
                    self.declare(item, index, names.setdefault(sizes, name))


def axis_names(owner: str, axes: Any) -> Mapping[int, Any]:
    if isinstance(axes, Mapping):
        if not all(isinstance(name, str) and name for name in axes.values()):
            raise ArgumentError(f"dynamic_axes must name the axes of {owner} with strings: {axes}")
        return axes
    if isinstance(axes, str) or not isinstance(axes, Iterable):
        raise ArgumentError(
            f"dynamic_axes[{owner!r}] must be a dict or a list of axes, not {axes!r}"
        )
    return {index: f"{owner}_dynamic_axes_{n}" for n, index in enumerate(axes, 1)}


def _sort_by_signature(model: Any, names: Iterable[str], positional: int) -> list[str]:
    ranks, names = {p.name: i for i, p in enumerate(parameters_of(model))}, list(names)
    return names[:positional] + sorted(names[positional:], key=lambda n: ranks.get(n, len(ranks)))


def _name_specs(
    model: Any, arguments: Mapping[str, Any], positional: int, shapes: Any
) -> Mapping[str, Any]:
    """``dynamic_shapes`` by argument name. A tuple follows the order of the signature."""
    if isinstance(shapes, Mapping):
        return shapes
    if not isinstance(shapes, list | tuple):
        raise ArgumentError(f"dynamic_shapes must be a dict, tuple or list, not {shapes!r}")
    if len(shapes) == 1 and all(name.rpartition(".")[2].isdigit() for name in arguments):
        if len(arguments) > 1 or not _is_leaf_spec(shapes[0]):  # one entry for all of *args
            shapes = shapes[0] if isinstance(shapes[0], list | tuple) else shapes
    if len(shapes) != len(arguments):
        raise ArgumentError(
            f"dynamic_shapes has {len(shapes)} entries for {len(arguments)} arguments"
        )
    return dict(zip(_sort_by_signature(model, arguments, positional), shapes))


def _is_static_hint(spec: Any) -> bool:
    return getattr(getattr(spec, "type", None), "name", "") == "STATIC"


def _is_dynamic_spec(spec: Any) -> bool:
    kinds = str | torch.export.Dim | type(torch.export.Dim.AUTO)
    return isinstance(spec, kinds) and not _is_static_hint(spec)


def _is_dynamic_number(specs: Mapping[str, Any], path: Path) -> bool:
    name, _, index = path[0].rpartition(".")
    if path[0] not in specs and index.isdigit():  # *args go under their common name
        path = (name, int(index), *path[1:])
    try:
        return _is_dynamic_spec(_follow_path(specs, path))
    except AttributeError, TypeError, IndexError:
        return False


def _follow_path(spec: Any, path: Path) -> Any:
    for step in path:
        if isinstance(spec, Mapping):
            spec = spec.get(step)
        elif spec:
            spec = getattr(spec, step) if isinstance(step, str) else spec[step]
    return spec


def _is_leaf_spec(spec: Any) -> bool:
    if not isinstance(spec, Mapping | list | tuple):
        return True
    if isinstance(spec, Mapping):
        return all(isinstance(key, int) for key in spec) and not any(
            isinstance(v, Mapping | list | tuple) for v in spec.values()
        )
    return not any(isinstance(v, Mapping | list | tuple) for v in spec)


def _match_specs(key: str, items: list[Input], spec: Any) -> list[tuple[Input, Any]]:
    """By key where the nesting has keys, and otherwise in order."""
    if spec is None or not items:
        return []
    if len(items) == 1 and _is_leaf_spec(spec):
        return [(items[0], spec)]

    def follow(item: Input) -> Any:
        return _follow_path(spec, item.path[1:] or (int(item.path[0].rpartition(".")[2]),))

    try:
        return [(item, follow(item)) for item in items]
    except AttributeError, TypeError, IndexError, ValueError:
        leaves = [leaf for _, leaf in nested.flatten(spec, _is_leaf_spec)[0]]
    if len(leaves) != len(items):
        raise ArgumentError(
            f"dynamic_shapes has {len(leaves)} entries for the {len(items)} tensors of {key}"
        )
    return list(zip(items, leaves))


def _name_arguments(
    model: Any, args: Any, kwargs: Mapping[str, Any] | None
) -> tuple[dict[str, Any], int]:
    if not isinstance(kwargs, Mapping | None):
        raise ArgumentError(f"kwargs must be a dict, not {type(kwargs).__name__}")
    args = list(args) if type(args) in (tuple, list) else [args]
    kwargs, parameters = dict(kwargs or {}), parameters_of(model)
    ordered = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
    rest = next((p.name for p in parameters if p.kind == p.VAR_POSITIONAL), "input")
    # A closing dict holds keyword arguments. A tokenizer's output is a UserDict.
    if args and (type(args[-1]) is dict or isinstance(args[-1], UserDict)) and not kwargs:
        free = {p.name for p in parameters} - set(ordered[: len(args) - 1])
        needed = (
            len(ordered) >= len(args)
            and parameters[len(args) - 1].default is inspect.Parameter.empty
        )
        takes_any = any(p.kind == p.VAR_KEYWORD for p in parameters) and len(ordered) < len(args)
        if (takes_any or set(args[-1]) <= free) and (
            not needed or ordered[len(args) - 1] in args[-1]
        ):
            kwargs = dict(args.pop())
    extra = len(args) - len(ordered)
    names = [*ordered, *([rest] if extra == 1 else (f"{rest}.{i}" for i in range(extra)))]
    return dict(zip(names, args)) | kwargs, len(args)
