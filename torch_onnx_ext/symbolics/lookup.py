"""Which symbolic translates an operator: the user's, ours, or PyTorch's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import Unsupported
from ..support import registry, torch_adapter
from ..support.binding import call_by_name
from ..support.registry import OLDEST_OPSET
from . import bridge

# Takes the context and the operator's arguments by name.
type Symbolic = Callable[[Any, Mapping[str, Any]], Any]
# Our translations, by operator name and lowest opset.
OVERRIDDEN: dict[str, dict[int, Symbolic]] = {}


def symbolic[F: Callable[..., Any]](names: str, since: int = OLDEST_OPSET) -> Callable[[F], F]:
    def register(function: F) -> F:
        def by_name(g: Any, args: Mapping[str, Any]) -> Any:
            return call_by_name(function, args, g)

        for name in names.split():
            OVERRIDDEN.setdefault(name if "::" in name else f"aten::{name}", {})[since] = by_name
        return function

    return register


def _newest(functions: Mapping[int, Any], opset: int) -> Any:
    usable = [since for since in functions if since <= opset]
    return functions[max(usable)] if usable else None


def _too_old(since: int, *_: Any) -> None:
    raise Unsupported(f"it needs opset {since}")


@functools.cache
def own(name: str, opset: int) -> Symbolic | None:
    functions = OVERRIDDEN.get(name, {})
    if functions and min(functions) > opset:
        return functools.partial(_too_old, min(functions))
    return _newest(functions, opset)


def users(name: str, opset: int) -> Symbolic | None:
    function = registry.find_user_symbolic(name, opset)
    return function and bridge.of_operator(name, function)


def stock(name: str, opset: int) -> Symbolic | None:
    functions = torch_adapter.stock_symbolics(name)
    if functions and min(functions) > opset:
        return functools.partial(_too_old, min(functions))
    return bridge.of_operator(name, _newest(functions, opset)) if functions else None


def of_function(function: Callable[..., Any]) -> Symbolic:
    return bridge.of_autograd_function(function)
