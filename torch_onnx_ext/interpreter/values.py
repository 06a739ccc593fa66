"""The values that exist only in the interpreter, and the signals that end an instruction early."""

import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from ..control_flow.bdd import Predicate
from ..control_flow.result import SourceLocation
from ..shapes.expr import Dim
from ..shapes.real import Number

# Whatever the model's code handles: any Python object, or one of the classes below.
type Value = Any


class Marker(enum.Enum):
    NULL = "an unbound variable, or an empty stack slot"
    DECLINED = "an intrinsic leaves the call to the general mechanism"


NULL, DECLINED = Marker.NULL, Marker.DECLINED


# Why an item of a span is frozen.
COPIED = "a list whose length depends on the inputs has taken a copy of it"


class Signal(BaseException):
    """Not an ``Exception``, so that no handler in a library takes it for an error."""


class Fork(Signal):
    """Retry the instruction under each predicate. They are disjoint, and cover the path."""

    def __init__(self, predicates: Sequence[Predicate]) -> None:
        self.predicates = predicates


class Raised(Signal):
    """The model raises ``exception`` on the current path."""

    def __init__(self, exception: Value) -> None:
        self.exception = exception


class Uncapturable(Signal):
    """The current path ends in a runtime check. ``specialized`` is a non-constant scalar."""

    def __init__(self, reason: str, specialized: Dim | None = None) -> None:
        self.reason, self.specialized = reason, specialized


class PathEnded(Signal):
    """A call has no path that returns."""


class BudgetExceeded(Signal):
    def __init__(self, reason: str, location: SourceLocation) -> None:
        self.reason, self.location = reason, location


class Symbolic:
    """Depends on the inputs. Native code that reaches one stops, and cannot guess a value."""

    __slots__ = ()
    python_type: type

    def _reject(self, *_: object, **__: object) -> NoReturn:
        raise Uncapturable("a value that depends on the inputs reaches native code")

    __bool__ = __index__ = __float__ = __len__ = __iter__ = __array__ = __format__ = _reject
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = __str__ = __reduce_ex__ = _reject
    __hash__ = object.__hash__


class SymbolicScalar(Symbolic):
    __slots__ = ("python_type", "value")

    def __init__(self, value: Number, python_type: type) -> None:
        self.value, self.python_type = value, python_type


class SymbolicBool(Symbolic):
    __slots__ = ("predicate",)
    python_type = bool

    def __init__(self, predicate: Predicate) -> None:
        self.predicate = predicate


class GuardedUnion(Symbolic):
    """Values that no phi can merge. The predicates are disjoint, and cover every path."""

    __slots__ = ("alternatives",)

    def __init__(self, alternatives: list[tuple[Predicate, Value]]) -> None:
        self.alternatives = alternatives


class Opaque(Symbolic):
    """A value that is not modelled, which is harmless until something depends on it.

    ``recipe`` is a pure function and its arguments, which give the value once they are concrete.
    """

    __slots__ = ("python_type", "reason", "recipe")

    def __init__(self, reason: str, python_type: type = object, recipe: Value = None) -> None:
        self.reason, self.python_type, self.recipe = reason, python_type, recipe


class Span(Symbolic):
    """A run of items inside a list or tuple, where item ``i`` is ``function(i, *arguments)``."""

    __slots__ = ("arguments", "function", "length")

    def __init__(self, length: Value, function: Value, arguments: tuple[Value, ...]) -> None:
        self.length, self.function, self.arguments = length, function, arguments


class Contents(NamedTuple):
    """The state of a mutable object. Two with equal ``kind`` and ``keys`` merge item by item."""

    kind: object
    keys: tuple[Value, ...]
    items: tuple[Value, ...]


class Description:
    """An immutable record of the interpreter's own, which compares by value."""


class Tags(frozenset[object]):
    """Facts that may hold for a tensor, so a merge takes their union."""

    __slots__ = ()


class Parts(NamedTuple):
    """A value taken apart. Values with equal keys merge child by child; a leaf has no ``build``."""

    key: object
    children: Sequence[Value] = ()
    build: Callable[[list[Value]], Value] | None = None


def make_bool(predicate: Predicate) -> Value:
    return bool(predicate) if predicate <= 1 else SymbolicBool(predicate)


def get_type(value: Value) -> type:
    """What ``type(value)`` gives the model. A class that replaces another has ``reported_type``."""
    cls = type(value)
    if issubclass(cls, Symbolic):
        return value.python_type
    return vars(cls).get("reported_type", cls)
