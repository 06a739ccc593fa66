"""Changing a function for everyone who holds it, however they imported it, and undoing that."""

import contextlib
import copy
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any


def clone(function: Any) -> Any:
    twin = types.FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def forwarding_code(target: Callable[..., Any]) -> types.CodeType:
    """Code that calls the target from any module's globals, with just the arguments given."""

    def forward(*args: Any, **kwargs: Any) -> Any:
        target: Any = "placeholder"
        return target(*args, **kwargs)

    code = forward.__code__
    return code.replace(
        co_consts=tuple(target if c == "placeholder" else c for c in code.co_consts)
    )


class _ImportWatcher:
    """An import finder that leaves the finding to the others, and acts once a module has run."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self.name:
            return None
        later: list[Any] = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            spec.loader = copy.copy(spec.loader)  # one loader may serve many modules
            spec.loader.exec_module = functools.partial(self._execute, spec.loader.exec_module)
        return spec

    def _execute(self, execute: Callable[[Any], None], module: Any) -> None:
        execute(module)
        self.action()


def after_import(name: str, action: Callable[[], None]) -> None:
    """Runs the action as soon as the module is imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


@contextlib.contextmanager
def always(clean_up: Callable[[], None]) -> Iterator[None]:
    """``finally``, for a repeatable clean-up that has to finish even if Ctrl-C lands inside it."""
    try:
        yield
    finally:
        try:
            clean_up()
        except KeyboardInterrupt:
            clean_up()
            raise


@contextlib.contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    own = name in getattr(owner, "__dict__", ())
    before = vars(owner)[name] if own else getattr(owner, name)
    try:
        setattr(owner, name, value)
        yield
    finally:
        if own or not isinstance(owner, type):
            setattr(owner, name, before)
        else:
            delattr(owner, name)


def replace_on_this_thread(function: Any, replacement: Any) -> contextlib.AbstractContextManager:
    """Calls of ``function`` from the current thread go to ``replacement``."""
    thread, original = threading.get_ident(), clone(function)

    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        return (replacement if threading.get_ident() == thread else original)(*args, **kwargs)

    return replaced(function, "__code__", forwarding_code(dispatch_call))
