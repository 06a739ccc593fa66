"""What the interpreter leaves to a tensor library. The defaults are for code with no tensors."""

from collections.abc import Sequence

from ..control_flow.bdd import Predicate
from .values import DECLINED, Parts, Span, Value


class TensorDomain:
    package = ""
    tensor_types: tuple[type, ...] = ()

    # Once it is set, `call_override` sees every call first.
    has_overrides = False

    def call_override(
        self, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        return DECLINED

    def load_attribute(self, tensor: Value, name: str) -> Value:
        raise NotImplementedError

    def store_attribute(self, tensor: Value, name: str, value: Value) -> None:
        raise NotImplementedError

    def get_constant(self, tensor: Value) -> Value:
        """A real tensor with the same values. Raises Uncapturable if they depend on the inputs."""
        raise NotImplementedError

    def get_formatted(self, tensor: Value) -> Value:
        """What ``format`` shows for ``tensor``: its one number, or else itself."""
        return tensor

    def test_identity(self, a: Value, b: Value) -> Value:
        raise NotImplementedError

    def find_rows(self, tensors: Sequence[Value]) -> Span | None:
        """``tensors`` as a span, if they are the slices of one tensor along an axis."""
        return None

    def get_storage(self, tensor: Value) -> Value:
        """The object that a write to ``tensor`` changes."""
        raise NotImplementedError

    def list_identities(self, tensor: Value) -> list[tuple[Predicate, Value]] | None:
        """Which tensor a merged one is on each path: empty if unknown, None if it is not merged."""
        raise NotImplementedError

    def call_native(
        self, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        return DECLINED

    def call_python(
        self, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        """For a Python function of the library's own package."""
        return DECLINED

    def decompose(self, value: Value, loop_start: int | None) -> Parts | None:
        """A tensor's children start with a term and its tags, in that order."""
        return None

    def record_merge(self, merged: Value, sources: list[tuple[Predicate, Value]]) -> None:
        pass

    def build_tuple(self, cls: type, items: Sequence[Value]) -> Value:
        is_struct = hasattr(cls, "n_sequence_fields")
        return cls(items) if is_struct else tuple.__new__(cls, items)  # type: ignore[type-var]

    def is_data(self, value: Value) -> bool:
        """Whether the attributes of a returned object are outputs."""
        return True

    def is_pure(self, function: Value) -> bool:
        return False
