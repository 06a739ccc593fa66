"""A rewrite gets a node and its inferred output, and gives a replacement or None.

It runs only when the node has one output, and all ranks are known.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from ...shapes.graph import Term
from ...shapes.infer import Site

if TYPE_CHECKING:
    from ..builder import Builder

Rewrite = Callable[["Builder", Site, Term], "Term | None"]
REWRITES: dict[str, list[Rewrite]] = {}


def rewrite(*ops: str) -> Callable[[Rewrite], Rewrite]:
    def register(function: Rewrite) -> Rewrite:
        for op in ops:
            REWRITES.setdefault(op, []).append(function)
        return function

    return register
