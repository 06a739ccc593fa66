"""Which storages may share memory, and what to do when that turns out to matter.

A tensor that is merged from several is a copy. A write to it, or to one of its sources, marks the
others stale. If a stale tensor is never read, the copies were right. Otherwise the capture starts
again, with those tensors in a pool, where they are merged as indices and so alias exactly.
"""

import enum
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..control_flow.bdd import Predicate
from ..interpreter.values import Tags
from .tensors import Storage


@dataclass(eq=False, slots=True)
class Allocation:
    """A tag: the memory that was allocated at ``site``, or that its result may share."""

    site: int
    birth: int
    # The operator at `site` gives a view or a copy, depending on the strides.
    depends_on_layout: bool = False
    storages: list[tuple[Storage, Predicate]] = field(default_factory=list)


class Stale(NamedTuple):
    """A tag: memory from ``allocation``'s site has been written through another storage."""

    site: int
    depends_on_layout: bool


class AutogradUse(enum.IntEnum):
    NONE = 0
    # The model lets a tensor require a gradient, so operators are recorded.
    TRACKED = 1
    # It takes a gradient, so it also runs in the caller's grad mode and not under `no_grad`.
    DIFFERENTIATED = 2


@dataclass
class AliasPlan:
    """What one capture has learned for the next. Sites are hashes of the call stack."""

    pooled: set[int] = field(default_factory=set)
    # Where to branch on whether the result is a view.
    decided: set[int] = field(default_factory=set)
    conflicts: set[Stale] = field(default_factory=set)
    # The sites of the tensors that meet in each merge.
    merges: set[frozenset[int]] = field(default_factory=set)
    # The Python form of each script function, by id, so that its sites stay the same.
    scripts: dict[int, Any] = field(default_factory=dict)

    autograd: AutogradUse = AutogradUse.NONE

    def note_conflict(self, tags: Tags) -> bool:
        """False if another capture would not resolve it."""
        sites = {
            Stale(tag.site, tag.depends_on_layout)
            for tag in tags
            if isinstance(tag, Allocation | Stale)
        }
        self.conflicts |= sites
        return any(
            site.site not in (self.decided if site.depends_on_layout else self.pooled)
            for site in sites
        )

    def resolve_conflicts(self) -> bool:
        """True if the model must be captured again."""
        before, conflicts = len(self.pooled) + len(self.decided), self.conflicts
        layouts = {site.site for site in conflicts if site.depends_on_layout} - self.decided
        self.decided |= layouts
        if not layouts:
            self.pooled |= {site.site for site in conflicts}
            while linked := [
                sites for sites in self.merges if sites & self.pooled and sites - self.pooled
            ]:
                self.pooled.update(*linked)
        self.conflicts = set()
        return len(self.pooled) + len(self.decided) > before
