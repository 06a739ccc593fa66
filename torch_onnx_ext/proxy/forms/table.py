"""The forms, by the name of the operator or function that each replaces."""

from collections.abc import Callable
from typing import Any

import torch

from ...interpreter.registry import primitive
from ...interpreter.values import Value
from ..schemas import Operator

type Form = Callable[..., Any]

# Each takes the operator, and a dict of its arguments in the order of the schema.
FORMS: dict[str, Form] = {}
# For a call with a list of symbolic length. Each takes the function's own arguments.
SPAN_FORMS: dict[str, Form] = {}


def form(names: str, takes_operator: bool = False) -> Callable[[Form], Form]:
    """Unless ``takes_operator``, the function gets the operator's arguments by position."""

    def register(function: Form) -> Form:
        def call_by_position(_: Value, arguments: Value) -> Value:
            return function(*arguments.values())

        FORMS.update(dict.fromkeys(names.split(), function if takes_operator else call_by_position))
        return function

    return register


def span_form(names: str) -> Callable[[Form], Form]:
    def register(function: Form) -> Form:
        SPAN_FORMS.update(dict.fromkeys(names.split(), function))
        return function

    return register


@primitive
def call_directly(vm: Any, overload: Any, *args: Value) -> Value:
    """Calls an operator as it is, though it has a form."""
    return vm.domain.operators.call_overload(overload, args, {}, uses_forms=False)


@primitive
def call_operator(vm: Any, operator: Any, arguments: Value) -> Value:
    """``arguments`` go by name, as a form gets them."""

    def resolve_lists(value: Value) -> Value:
        value = vm.open(vm.resolve(value))
        return list(map(resolve_lists, value)) if type(value) is list else value

    given = {name: resolve_lists(value) for name, value in vm.open(vm.resolve(arguments)).items()}
    return vm.domain.operators.call_operator(operator, given)


@primitive
def call_symbolic(vm: Any, symbolic: Any, dtype: Any, rank: int, *args: Value) -> Value:
    """For a step that no operator of PyTorch stands for. Its result has ``dtype`` and ``rank``."""
    arguments = {str(index): vm.resolve(value) for index, value in enumerate(args)}
    operator = Operator(
        symbolic.__name__,
        lambda *_: torch.empty([0] * rank, dtype=dtype),
        dict.fromkeys(arguments, ("Any", None)),
        len(args),
        symbolic=lambda g, values: symbolic(g, *values.values()),
    )
    return vm.domain.operators.call_operator(operator, arguments, uses_forms=False)
