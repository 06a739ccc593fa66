"""The undo log. Real objects hold the current path's state, and a tree of versions the others'."""

import collections
import functools
import random
from collections.abc import Callable, Iterator
from types import CellType, MemberDescriptorType, ModuleType

import numpy as np

from .values import NULL, Contents, Value


class ExternalState:
    """State that lives outside Python objects, such as a library's thread-local settings."""

    def read_contents(self) -> Contents:
        raise NotImplementedError

    def write_contents(self, contents: Contents) -> None:
        raise NotImplementedError


def _list_slots(cls: type) -> tuple[MemberDescriptorType, ...]:
    members = (m for base in cls.__mro__ if "__slots__" in vars(base) for m in vars(base).values())
    return tuple(member for member in members if type(member) is MemberDescriptorType)


list_slots: Callable[[type], tuple[MemberDescriptorType, ...]] = functools.lru_cache(1024)(
    _list_slots
)


def _read_slot(slot: MemberDescriptorType, owner: Value) -> Value:
    try:
        return slot.__get__(owner)
    except AttributeError:
        return NULL


def read_cell(cell: CellType) -> Value:
    try:
        return cell.cell_contents
    except ValueError:
        return NULL


def _get_dict_base(cls: type) -> Value:
    return collections.OrderedDict if issubclass(cls, collections.OrderedDict) else dict


def read_object(target: Value) -> Contents:
    """Bypasses the methods that a subclass overrides."""
    cls = type(target)
    if issubclass(cls, dict):
        keys = tuple(_get_dict_base(cls).keys(target))
        ordered = cls is dict or not issubclass(cls, collections.OrderedDict)
        values = dict.values(target) if ordered else (dict.__getitem__(target, k) for k in keys)
        return Contents(dict, keys, tuple(values))
    if issubclass(cls, list):
        return Contents(list, (), tuple(list.__iter__(target)))
    if cls is CellType:
        return Contents(CellType, (), (read_cell(target),))
    if issubclass(cls, collections.deque):
        return Contents(
            collections.deque, (target.maxlen,), tuple(collections.deque.__iter__(target))
        )
    if issubclass(cls, set):
        return Contents(set, tuple(set.__iter__(target)), ())
    if issubclass(cls, type):
        return Contents(type, tuple(vars(target)), tuple(vars(target).values()))
    if issubclass(cls, np.ndarray):
        return Contents(np.ndarray, (target.tobytes(),), ())
    if issubclass(cls, bytearray):
        return Contents(bytearray, (bytes(target),), ())
    if issubclass(cls, random.Random):
        return Contents(random.Random, (target.getstate(),), ())
    if issubclass(cls, ExternalState):
        return target.read_contents()
    return Contents(object, (), tuple(_read_slot(slot, target) for slot in list_slots(cls)))


def _write_dict(target: Value, contents: Contents) -> None:
    base, keys = _get_dict_base(type(target)), contents.keys
    present = tuple(base.keys(target))
    common = next((i for i, (a, b) in enumerate(zip(present, keys)) if a is not b), len(keys))
    for key in present[common:]:
        # An import, which runs natively, may have added a submodule since.
        if type(dict.__getitem__(target, key)) is not ModuleType or "__spec__" not in present:
            base.__delitem__(target, key)
    for key, item in zip(keys, contents.items):
        base.__setitem__(target, key, item)


def write_object(target: Value, contents: Contents) -> None:
    kind, keys, items = contents
    if kind is dict:
        _write_dict(target, contents)
    elif kind is list:
        list.__setitem__(target, slice(None), items)
    elif kind is CellType:
        target.cell_contents = items[0]
    elif kind is collections.deque:
        collections.deque.clear(target)
        collections.deque.extend(target, items)
    elif kind is set:
        set.clear(target)
        set.update(target, keys)
    elif kind is type:
        for name in vars(target).keys() - set(keys):
            type.__delattr__(target, name)
        for name, item in zip(keys, items):
            if vars(target).get(name, NULL) is not item:
                type.__setattr__(target, name, item)
    elif kind is np.ndarray:
        if target.tobytes() != keys[0]:
            target[...] = np.frombuffer(keys[0], target.dtype).reshape(target.shape)
    elif kind is bytearray:
        target[:] = keys[0]
    elif kind is random.Random:
        target.setstate(keys[0])
    elif kind is not object:
        target.write_contents(contents)
    else:
        for slot, item in zip(list_slots(type(target)), items):
            if item is not NULL:
                slot.__set__(target, item)
            elif _read_slot(slot, target) is not NULL:
                slot.__delete__(target)


class Version:
    """``log`` has what each changed object holds on the other side of this version."""

    __slots__ = ("depth", "forked_at", "log", "parent", "started_at")

    def __init__(self, parent: Version | None, clock: int) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.log: dict[int, tuple[Value, Value]] = {}
        self.started_at = self.forked_at = clock


class Heap:
    def __init__(self) -> None:
        self.root = Version(None, 0)
        self.current = Version(self.root, 0)
        # Objects whose contents are a guarded union, or opaque. The real object is then stale.
        self.variants: dict[int, Value] = {}
        # When each object was allocated by the model, counted in allocations.
        self.births: dict[int, int] = {}
        self.allocated: list[Value] = []
        self.type_attributes: dict[type, dict[str, Value]] = {}
        # Objects that must not change, by id, with the reason.
        self.frozen: dict[int, tuple[Value, str]] = {}

    @property
    def clock(self) -> int:
        return len(self.allocated)

    def register[T](self, new: T) -> T:
        """Notes that ``new`` has just been allocated, so that no other path can reach it."""
        self.births[id(new)] = len(self.allocated)
        self.allocated.append(new)
        return new

    def freeze(self, target: Value, reason: str) -> None:
        """``reason`` completes "an object is changed after ..."."""
        self.frozen[id(target)] = target, reason
        if type(target).__dictoffset__:
            self.freeze(object.__getattribute__(target, "__dict__"), reason)

    def is_born_since(self, target: Value, clock: int) -> bool:
        return self.births.get(id(target), -1) >= clock

    def read(self, target: Value) -> Value:
        contents = self.variants.get(id(target))
        return read_object(target) if contents is None else contents

    def prepare_write(self, target: Value) -> None:
        version = self.current
        if id(target) not in version.log and self.births.get(id(target), -1) < version.started_at:
            version.log[id(target)] = target, self.read(target)
        if isinstance(target, type):
            self.type_attributes.clear()

    def write(self, target: Value, contents: Value) -> None:
        self.prepare_write(target)
        self._install(target, contents)

    def _install(self, target: Value, contents: Value) -> None:
        if type(contents) is Contents:
            self.variants.pop(id(target), None)
            write_object(target, contents)
            if contents.kind is type:
                self.type_attributes.clear()
        else:
            self.variants[id(target)] = contents

    def fork(self, parent: Version) -> Version:
        return Version(parent, len(self.allocated))

    def find_paths(self, a: Version, b: Version) -> tuple[Version, list[Version], list[Version]]:
        """The common ancestor, and the versions from each of the two up to it."""
        paths: tuple[list[Version], list[Version]] = [], []
        ends: list[Value] = [a, b]
        while ends[0] is not ends[1]:
            side = int(ends[1].depth > ends[0].depth)
            paths[side].append(ends[side])
            ends[side] = ends[side].parent
        return ends[0], *paths

    def activate(self, version: Version) -> None:
        if version is not self.current:
            _, undone, redone = self.find_paths(self.current, version)
            for step in (*undone, *reversed(redone)):
                for key, (target, contents) in step.log.items():
                    step.log[key] = target, self.read(target)
                    self._install(target, contents)
            self.current = version


def list_changed(path: list[Version]) -> Iterator[tuple[int, Value]]:
    """Each object that ``path`` has changed, with its id, in the order of the changes."""
    return ((key, entry[0]) for version in reversed(path) for key, entry in version.log.items())
