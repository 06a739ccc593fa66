"""The graph that inference and rewriting work on: pure nodes, each with its shapes.

Writing starts from the results, so dead code is never written.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from .expr import Dim, product
from .facts import Facts

DType = ir.DataType
Shape = tuple[Dim, ...]
# The operator whose output is computed from sizes alone. Writing spells it out.
SIZES = "::Sizes"
# Its output is its input under another type, which may hold on some paths only. It is no node.
ALIAS = "::Alias"
TRACKED_ELEMENTS = 64
_order = itertools.count()


class Origin(NamedTuple):
    """Where a node comes from: a module path or its name in a file, and a source line."""

    scope: str = ""
    line: str = ""
    node: ir.Node | None = None


@dataclass(eq=False, slots=True, repr=False)
class Term:
    """A value. ``data`` holds the elements of a small tensor, as numbers or expressions.

    For a value that is no tensor, ``container`` is its type; a sequence's ``element`` is the shape
    of its items, with None where they differ.
    """

    dtype: Any = None
    shape: Any = None
    data: Any = None
    node: Node | None = None
    tensor: Any = None
    name: str | None = None
    container: Any = None
    element: Any = None

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Dim:
        return product(self.shape)

    def made_by(self, *ops: str) -> Node | None:
        return self.node if self.node is not None and self.node.op in ops else None

    def small_array(self, limit: int = 4096) -> np.ndarray | None:
        return (
            self.tensor.numpy() if self.tensor is not None and self.tensor.size <= limit else None
        )

    def is_filled_with(self, value: float) -> bool:
        array = self.small_array()
        return array is not None and array.size > 0 and bool((array == value).all())

    def __repr__(self) -> str:
        return f"Term({self.dtype}, {self.shape}, {self.node.op if self.node else self.name})"


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """``op`` is the operator's name, as ``domain::name`` outside the standard domain."""

    op: str
    inputs: tuple[Any, ...]
    attrs: dict[str, Any]
    origin: Origin
    outputs: Sequence[Term] = ()
    order: int = field(default_factory=_order.__next__)

    @property
    def bodies(self) -> list[Body]:
        return [value for value in self.attrs.values() if isinstance(value, Body)]


@dataclass(eq=False)
class Check:
    """A runtime check: ``fails`` is one int64, 0 or 1; ``message`` names the failing node."""

    fails: Term
    message: str
    # It only enforces the declared axes, so no other node waits for it.
    is_declared: bool = False
    order: int = field(default_factory=_order.__next__)


@dataclass(eq=False)
class Body:
    """A graph or subgraph, given by what goes in and what comes out."""

    params: list[Term]
    results: list[Term]
    facts: Facts
    checks: list[Check] = field(default_factory=list)
    start: int = -1  # nodes made before this belong to an enclosing graph
    # The nodes and checks in order. Without it, they are found from the results.
    schedule: list[Node | Check] | None = None


def next_order() -> int:
    return next(_order)


def objects(values: Any, shape: Any = -1) -> np.ndarray:
    """An array of Python numbers and expressions."""
    items = list(values)
    array = np.empty(len(items), object)
    array[:] = items
    return array.reshape(shape)


def is_static(shape: Any) -> bool:
    return shape is not None and all(isinstance(dim, int) for dim in shape)
