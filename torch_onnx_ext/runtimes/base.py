"""What every runtime provides."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Protocol

import torch


class SessionError(Exception):
    """The runtime cannot load or run the file."""


class Session(Protocol):
    def run(self, feed: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """``feed`` may have more than the file's inputs. Raises SessionError."""
        ...


@dataclass(frozen=True)
class Runtime:
    """``name`` goes into messages, and ``description`` into the report."""

    name: str
    description: str
    open_session: Callable[[str], Session]
    has_double_dft: bool = True


def to_onnx_layout(tensor: torch.Tensor) -> torch.Tensor:
    """Contiguous and on the CPU. A complex tensor becomes a real one with a last axis of two."""
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).contiguous()


def view_as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """As integers of the same width, since numpy lacks some of the dtypes."""
    return tensor.view(getattr(torch, f"int{8 * tensor.element_size()}"))
