"""A tensor is a chain of views of a storage, whose value the heap keeps for each path."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ..interpreter.values import Symbolic, Tags, Value
from ..shapes.expr import Dim
from ..shapes.graph import Term
from .schemas import Operator

# A tag: the strides need not be those of a contiguous tensor.
UNKNOWN_LAYOUT = "unknown layout"


@dataclass(eq=False, slots=True)
class TensorValue:
    """Immutable. ``constant`` has the elements if they depend on no input; ``term`` is lazy."""

    term: Any
    dtype: torch.dtype
    device: torch.device
    constant: torch.Tensor | None = None
    tags: Tags = field(default_factory=Tags)
    # Its edge in the autograd graph, if that is recorded.
    history: Any = None

    @property
    def shape(self) -> tuple[Dim, ...]:
        if self.term is None:
            return tuple(self.constant.shape)  # type: ignore[union-attr]
        return self.term.shape[:-1] if self.dtype.is_complex else self.term.shape


@dataclass(frozen=True, eq=False, slots=True)
class View:
    """Result ``index`` of ``operator``, whose first argument is the tensor that is viewed."""

    operator: Operator
    arguments: Mapping[str, Any]
    index: int
    # The storage's value when the view was made, and what the view then was.
    stored: TensorValue
    value: TensorValue
    is_contiguous: bool
    strides: tuple[Dim, ...] | None = None


class Storage:
    """For a pooled storage, ``value`` holds each element's index in the pool of its dtype."""

    __slots__ = ("is_pooled", "value")

    def __init__(self, value: TensorValue, is_pooled: bool = False) -> None:
        self.value, self.is_pooled = value, is_pooled


class ProxyTensor(Symbolic):
    """``target`` is the tensor that it has been rebound to, as by ``x.data = y``.

    ``sources`` says which tensor a merged one is on each path; it is empty if that is unknown.
    """

    __slots__ = ("__dict__", "dtype", "python_type", "sources", "storage", "target", "views")

    def __init__(self, storage: Storage, dtype: torch.dtype, views: tuple[View, ...] = ()) -> None:
        self.storage, self.dtype, self.views = storage, dtype, views
        self.python_type = torch.Tensor
        self.target: Value = None
        self.sources: Value = None


def map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    return [map_leaves(function, x) for x in value] if type(value) is list else function(value)


def iterate_leaves(values: Any) -> Iterator[Any]:
    for value in values:
        if type(value) is list:
            yield from iterate_leaves(value)
        else:
            yield value


def replace_term(value: TensorValue, term: Term) -> TensorValue:
    return TensorValue(term, value.dtype, value.device, None, value.tags, value.history)
