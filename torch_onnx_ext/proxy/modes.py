"""Contexts that change what a call means, such as being inside ``vmap``."""

from typing import Any

from ..interpreter.registry import primitive

NO_OVERRIDES, BATCHED, FORWARD_DERIVATIVE = "no overrides", "batched", "forward derivative"


@primitive
def get_modes(vm: Any) -> tuple[str, ...]:
    return vm.open(vm.domain.state).modes


@primitive
def _set_modes(vm: Any, modes: tuple[str, ...]) -> None:
    vm.open_for_write(vm.domain.state).modes = vm.concretize(modes, "")


class Mode:
    """Interpreted."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __enter__(self) -> None:
        _set_modes((*get_modes(), self.name))

    def __exit__(self, *_: object) -> None:
        _set_modes(get_modes()[:-1])
