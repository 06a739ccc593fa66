"""Finds the fields of the model that a call reads and changes, so that the next call differs."""

import collections
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..interpreter.decomposition import is_same, list_alternatives
from ..interpreter.heap import list_changed
from ..interpreter.runtime.attributes import get_instance_dict
from ..interpreter.values import NULL, Contents, Value
from ..proxy.domain import TorchDomain
from ..shapes.graph import SIZES, Term
from .state import Snapshot

# The id of a container or a storage, and the name of an entry.
type Key = tuple[int, str | None]


def find_changed_state(
    domain: TorchDomain, snapshot: Snapshot, inputs: Sequence[Term]
) -> list[str]:
    """Call it on the path that returns."""
    vm, memory = domain.vm, domain.memory

    conditions, sizes = vm.conditions, vm.graph.example_sizes

    def is_changed(read: Key, writes: list[Key], before: Value, values: list[Value]) -> bool:
        written = conditions.disjoin(vm.writes.get(key, 0) for key in writes)
        written = written or vm.graph.condition  # writes to a list are not recorded
        if not conditions.conjoin(vm.initial_reads.get(read, 0), written):
            return False
        if _depends_on_values(domain, tuple(values), inputs):
            return True
        # A cache follows from sizes alone, and replaces None or is renewed at some sizes only.
        is_renewed = not conditions.implies(vm.graph.condition, written) and (
            vm.is_tensor(before) or conditions.evaluate(written, sizes) is False
        )
        # A parameter that is masked or clamped on each call stays the same after the first.
        return before is not None and not is_renewed and type(before) is not torch.nn.Parameter

    changed = []
    for name, slot in snapshot.slots.items():
        if id(slot.initial) in memory.adopted:
            proxy = memory.adopted[id(slot.initial)][1]
            found = _list_values(domain, slot.container, slot.keys)
            values, read = [x for x in found if x is not slot.initial], (id(proxy.storage), None)
            writes = [read, *[(id(slot.container), slot.keys[0])] * bool(values)]
            if (values or read in vm.writes) and is_changed(
                read, writes, slot.initial, [proxy, *values]
            ):
                changed.append(name)
    touched = dict(list_changed(vm.heap.find_paths(vm.heap.current, vm.heap.root)[1]))
    changed += [name for key, name in snapshot.array_names.items() if _is_modified(domain, key)]
    for prefix, container, saved, defaults in snapshot.list_containers():
        if id(container) not in touched:
            continue
        if (id(container), None) in vm.initial_reads and not defaults:
            if _depends_on_values(domain, vm.heap.read(container), inputs):
                changed.append(prefix or "its state")
        for key in [name for owner, name in vm.writes if owner == id(container) and name]:
            before, entry = saved.get(key, getattr(defaults, key, None)), (id(container), key)
            values = [x for x in _list_values(domain, container, (key,)) if not is_same(x, before)]
            if values and not vm.is_tensor(before) and is_changed(entry, [entry], before, values):
                changed.append(f"{prefix}.{key}".lstrip("."))
    return list(dict.fromkeys(changed))


def _is_modified(domain: TorchDomain, array_id: int) -> bool:
    heap = domain.vm.heap
    entries = (version.log.get(array_id) for version in heap.find_paths(heap.current, heap.root)[1])
    return any(entry and not is_same(entry[1], heap.read(entry[0])) for entry in entries)


def _list_values(domain: TorchDomain, value: Value, keys: Sequence[Any]) -> Iterator[Value]:
    """What the path of ``keys`` leads to from ``value``, on each path that returns."""
    vm = domain.vm
    for _, holder in list_alternatives(vm, value, vm.graph.condition):
        if not keys:
            yield holder
            continue
        is_container = isinstance(holder, dict | list | collections.deque)
        store = holder if is_container else get_instance_dict(holder)
        state = Contents(tuple, (), holder) if isinstance(holder, tuple) else vm.heap.read(store)
        for _, contents in list_alternatives(vm, state, vm.graph.condition):
            if type(contents) is Contents:
                names = contents.keys if contents.kind is dict else range(len(contents.items))
                item = dict(zip(names, contents.items)).get(keys[0], NULL)
                yield from _list_values(domain, item, keys[1:]) if item is not NULL else [item]


def _depends_on_values(domain: TorchDomain, value: Value, inputs: Sequence[Term]) -> bool:
    """Whether ``value`` holds a tensor that is computed from the elements of an input."""
    vm, seen, pending = domain.vm, set(), [value]
    while pending:
        if id(item := pending.pop()) in seen:
            continue
        seen.add(id(item))
        if type(item) is Term:
            if item in inputs or item.made_by("::Parameter"):
                return True
            if item.node is not None and item.node.op != SIZES:
                pending += item.node.inputs
        elif vm.is_tensor(item):
            pending += [getattr(getattr(item, "storage", None), "value", None)]
        elif type(item) in (tuple, list, Contents):
            pending += item
        else:
            parts = ("term", "alternatives", "arguments")
            pending += [
                getattr(item, n)
                for n in parts
                if type(item).__module__.startswith("torch_onnx_ext") and hasattr(item, n)
            ]
    return False
