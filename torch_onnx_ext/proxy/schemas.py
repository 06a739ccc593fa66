"""What the schema of an operator says about its arguments and results."""

import functools
from dataclasses import dataclass
from typing import Any

import torch

from ..support import torch_adapter


@dataclass(frozen=True, eq=False, slots=True)
class Operator:
    """``name`` is that of the functional form. ``function`` takes the arguments of the schema."""

    name: str
    function: Any
    # Each parameter's type and default, by name.
    parameters: dict[str, tuple[str, Any]]
    positional_count: int
    written: tuple[str, ...] = ()
    returns_view: bool = False
    returns_list: bool = False
    is_random: bool = False
    is_pointwise: bool = False
    # The translation that an autograd function brings.
    symbolic: Any = None

    @property
    def short_name(self) -> str:
        return self.name.removeprefix("aten::")

    def bind(self, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
        """Every parameter's value, in the order of the schema."""
        given = dict(zip(self.parameters, args)) | kwargs
        return {name: given.get(name, default) for name, (_, default) in self.parameters.items()}

    def draws_random_numbers(self, arguments: dict[str, Any]) -> bool:
        """Attention and recurrent layers have the tag, but are random only with dropout."""
        rate = arguments.get("dropout_p", arguments.get("dropout"))
        is_training = arguments.get("train", arguments.get("training")) is not False
        return self.is_random and rate != 0 and is_training

    def run(self, arguments: dict[str, Any]) -> Any:
        items = list(arguments.items())
        positional = [value for _, value in items[: self.positional_count]]
        return self.function(*positional, **dict(items[self.positional_count :]))


def convert_enumeration(type_name: str, value: Any) -> Any:
    """Schemas and TorchScript graphs give dtypes, layouts and memory formats as integers."""
    if type(value) is not int:
        return value
    if "ScalarType" in type_name:
        return torch_adapter.scalar_types()[value]
    if "MemoryFormat" in type_name:
        formats = torch.contiguous_format, torch.preserve_format, torch.channels_last
        return (*formats, torch.channels_last_3d)[value]
    return torch.strided if "Layout" in type_name and not value else value


@functools.cache
def get_operator(overload: Any) -> Operator:
    schema = torch_adapter.get_schema(overload)
    namespace, name = schema.name.split("::")
    written = tuple(a.name for a in schema.arguments if a.alias_info and a.alias_info.is_write)
    if name.startswith("__i") and written:
        name = "__" + name[3:]
    elif name.endswith("_") and not name.endswith("__") and namespace == "aten":
        name = name[:-1]
    parameters = {}
    for argument in schema.arguments:
        type_name = str(argument.real_type)
        parameters[argument.name] = (
            type_name,
            convert_enumeration(type_name, argument.default_value),
        )
    return Operator(
        f"{namespace}::{name}",
        overload,
        parameters,
        sum(not argument.kwarg_only for argument in schema.arguments),
        written,
        not written and any(result.alias_info for result in schema.returns),
        any("List" in str(result.type) for result in schema.returns),
        torch_adapter.is_random(overload),
        torch.Tag.pointwise in overload.tags,
    )
