"""Reads and writes tensors through their views, and takes them apart for merges."""

import contextlib
import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..control_flow.phis import narrow_term
from ..interpreter.values import Contents, GuardedUnion, Opaque, Parts, Tags, Uncapturable, Value
from ..shapes.graph import Term
from ..support import torch_adapter
from ..symbolics.context import translate_constant
from .aliasing import AliasPlan, Allocation, Stale
from .gradients.tape import DETACHED
from .kinds import nested, quantized, sparse, subclasses
from .tensors import UNKNOWN_LAYOUT, ProxyTensor, Storage, TensorValue, View, replace_term

if TYPE_CHECKING:
    from .domain import TorchDomain

aten = torch.ops.aten
_RESHAPES = frozenset(
    "view reshape view_as reshape_as flatten unflatten squeeze unsqueeze ravel".split()
)


_OVERLAPPING = frozenset("expand expand_as broadcast_to unfold as_strided".split())


class Memory:
    def __init__(self, domain: TorchDomain, plan: AliasPlan, names: Mapping[int, str]) -> None:
        self.domain, self.vm, self.graph = domain, domain.vm, domain.vm.graph
        self.translator, self.plan, self.names = domain.translator, plan, names
        # The proxy of each real tensor, by its id.
        self.adopted: dict[int, tuple[torch.Tensor, ProxyTensor]] = {}
        # The numpy arrays that share each storage's memory.
        self.arrays: dict[Storage, list[np.ndarray]] = {}
        # The storage and axis of each symbol that stands for a stride.
        self.stride_symbols: dict[object, tuple[Storage, int]] = {}
        self._by_address: dict[int, list[torch.Tensor]] = {}
        self._pools: dict[torch.dtype, Storage] = {}
        self._generalized: dict[int, Allocation] = {}

    def get_site(self) -> int:
        frame = self.vm.frame
        return hash((frame.call_path, frame.index))

    def allocate(
        self, value: TensorValue, tags: Iterable[object] = (), site: int | None = None
    ) -> ProxyTensor:
        """New memory. Of ``tags``, only what describes the layout is kept."""
        heap, site = self.vm.heap, self.get_site() if site is None else site
        layout = [UNKNOWN_LAYOUT] * (UNKNOWN_LAYOUT in tags)
        if site in self.plan.pooled and not value.dtype.is_complex:
            storage = Storage(self._add_to_pool(value, Tags(layout)), is_pooled=True)
            return heap.register(ProxyTensor(heap.register(storage), value.dtype))
        return self.allocate_shared(value, Tags([Allocation(site, heap.clock), *layout]))

    def allocate_shared(self, value: TensorValue, tags: Tags) -> ProxyTensor:
        """A copy that may stand for the memory of each allocation in ``tags``."""
        heap = self.vm.heap
        history = self.domain.tape and self.domain.tape.get_history(value)
        stored = TensorValue(value.term, value.dtype, value.device, value.constant, tags, history)
        storage = heap.register(Storage(stored))
        allocations = [tag for tag in tags if type(tag) is Allocation]
        for allocation in allocations:
            allocation.storages.append((storage, self.graph.condition))
        if len(allocations) > 1:
            self.plan.merges.add(frozenset(a.site for a in allocations if not a.depends_on_layout))
        return heap.register(ProxyTensor(storage, value.dtype))

    def allocate_alias(
        self, tensor: Value, value: TensorValue, keeps_layout: bool = True
    ) -> ProxyTensor:
        """The memory of ``tensor`` as ``value``, whose history or shape no view could have."""
        proxy = self.get_proxy(tensor)
        if proxy.storage.is_pooled:
            raise Uncapturable("a tensor is written that shares memory across detach or vmap")
        is_strided = not keeps_layout or (proxy.views and not proxy.views[-1].is_contiguous)
        layout = [UNKNOWN_LAYOUT] * bool(is_strided)
        return self.allocate_shared(value, Tags([*self.get_stored(proxy.storage).tags, *layout]))

    def replace_data(self, tensor: Value, source: Value) -> Value:
        """For ``tensor.data = source``, which leaves the history of ``tensor`` as it is."""
        if (tape := self.domain.tape) is None:
            return source
        history = tape.get_history(self.read(tensor))
        tape.invalidate_steps()
        return self.allocate_alias(source, dataclasses.replace(self.read(source), history=history))

    def get_proxy(self, tensor: Value) -> ProxyTensor:
        """What ``tensor`` is bound to on the current path."""
        proxy = self.adopt(self.vm.resolve(tensor))
        while proxy.target is not None and (target := self.vm.resolve(proxy.target)) is not None:
            proxy = target
        return proxy

    def adopt(self, tensor: Value) -> ProxyTensor:
        """A real tensor is never changed. Its proxy starts as a constant."""
        if type(tensor) is ProxyTensor:
            return tensor
        if type(tensor) is Opaque:
            raise Uncapturable(tensor.reason)
        if id(tensor) not in self.adopted:
            self.adopted[id(tensor)] = tensor, self._create_constant(tensor)
        return self.adopted[id(tensor)][1]

    def _create_constant(self, tensor: torch.Tensor) -> ProxyTensor:
        cls = type(tensor)
        if tensor.is_nested or tensor.is_meta or tensor.is_mkldnn:
            raise Uncapturable("a nested, meta or mkldnn tensor is used")
        if torch_adapter.overrides_functions(cls) and not self.domain.has_overrides:
            raise Uncapturable(f"a {cls.__name__} from outside the model is used")
        if tensor.is_quantized:
            return self._create_quantized(tensor)
        if tensor.layout != torch.strided or torch_adapter.overrides_operators(cls):
            return self._create_wrapper(tensor)
        with torch_adapter.list_override_guards()[0]():
            return self._create_dense(tensor)

    def _create_quantized(self, tensor: torch.Tensor) -> ProxyTensor:
        if tensor.dtype not in quantized.CODE_TYPES:
            raise Uncapturable(f"a tensor of {tensor.dtype} is used")
        proxy = ProxyTensor(self.adopt(tensor.int_repr()).storage, tensor.dtype)
        vars(proxy)["grid"] = quantized.read_grid(tensor)
        return proxy

    def _create_wrapper(self, tensor: torch.Tensor) -> ProxyTensor:
        cls = type(tensor) if tensor.layout == torch.strided else sparse.SparseTensor
        term = subclasses.create_placeholder(self.domain, cls, tensor.dtype, tensor.shape)
        value = TensorValue(
            term, tensor.dtype, tensor.device, None, Tags([UNKNOWN_LAYOUT]), DETACHED
        )
        proxy = ProxyTensor(Storage(value), tensor.dtype)
        proxy.python_type = cls
        if cls is sparse.SparseTensor:
            vars(proxy).update(parts=sparse.split_sparse(tensor), own_layout=tensor.layout)
        return proxy

    def _create_dense(self, tensor: torch.Tensor) -> ProxyTensor:
        name, settings = self.names.get(id(tensor)), self.translator.settings
        address = tensor.untyped_storage().data_ptr() if tensor.numel() else id(tensor)
        sharing = self._by_address.setdefault(address, [])
        value = TensorValue(None, tensor.dtype, tensor.device, tensor.detach())
        if name is not None:
            value.term = translate_constant(self.graph, settings, tensor, name)
            value.constant = value.constant if settings.fold_weights else None
        tags: list[Value] = [
            Allocation(id(tensor), -1),
            *[UNKNOWN_LAYOUT] * (not tensor.is_contiguous()),
        ]
        if sharing:  # how the two overlap is not modelled, so a conflict cannot be resolved
            first = self.adopted[id(sharing[0])][1].storage
            tags[0] = next(
                tag for tag in self.domain.initial_values[first].tags if type(tag) is Allocation
            )
            tags[0].site = 0
            self.plan.pooled.add(0)
            if any((id(storage), None) in self.vm.writes for storage, _ in tags[0].storages):
                tags.append(Stale(0, False))
        sharing.append(tensor)
        value.tags = Tags(tags)
        value.history = self.domain.tape and self.domain.tape.adopt_tensor(tensor)
        storage = Storage(value)
        self.domain.initial_values[storage] = value
        tags[0].storages.append((storage, 1))
        return ProxyTensor(storage, tensor.dtype)

    def pool_constants(self, tensors: Iterable[torch.Tensor]) -> None:
        """Before the model runs, since a storage cannot move on one path only."""
        for tensor in tensors:
            if id(tensor) in self.plan.pooled:
                storage = self.adopt(tensor).storage
                storage.value, storage.is_pooled = self._add_to_pool(storage.value, Tags()), True

    def read(self, tensor: Value) -> TensorValue:
        """The result's tags describe its layout."""
        proxy = self.get_proxy(tensor)
        value = self._read_views(proxy.storage, proxy.views)
        stored = proxy.storage.value
        if (
            type(stored) is TensorValue
            and Stale in map(type, stored.tags)
            and not self.plan.note_conflict(stored.tags)
        ):
            raise Uncapturable("a tensor is read after memory that it may share has been written")
        if (
            proxy.storage in self.domain.initial_values
            and stored is self.domain.initial_values[proxy.storage]
        ):
            self.vm.note_read(proxy.storage)
        if proxy.storage.is_pooled:
            pool = self.vm.resolve(self._pools[proxy.dtype].value)
            term = self.graph.op("Gather", pool.term, self.translator.get_term(value), axis=0)
            value = TensorValue(term, proxy.dtype, value.device)
        return value

    def read_unpooled(self, proxy: ProxyTensor) -> TensorValue:
        """For a pooled tensor, the indices of its elements."""
        return self._read_views(proxy.storage, proxy.views)

    def read_shape(self, tensor: Value) -> tuple[Any, ...]:
        proxy = self.get_proxy(tensor)
        return (proxy.views[-1].value if proxy.views else self._read_views(proxy.storage, ())).shape

    def get_stored(self, storage: Storage) -> TensorValue:
        stored = self.vm.resolve(storage.value)
        if type(stored) is Opaque:
            raise Uncapturable(stored.reason)
        return stored

    def _read_views(self, storage: Storage, views: tuple[View, ...]) -> TensorValue:
        stored = self.get_stored(storage)
        if not views:
            term = stored.term and narrow_term(self.graph, stored.term)
            return stored if term is stored.term else replace_term(stored, term)
        if views[-1].stored is stored:
            return views[-1].value
        return self.apply_view(views[-1], self._read_views(storage, views[:-1]))

    def apply_view(self, view: View, base: TensorValue) -> TensorValue:
        arguments = {**view.arguments, next(iter(view.arguments)): base}
        is_recorded = (tape := self.domain.tape) is not None and (
            view.value.history is not DETACHED or view.stored.history is DETACHED
        )
        with tape.set_recording(is_recorded) if tape else contextlib.nullcontext():
            return self.translator.compute(view.operator, arguments)[view.index]

    def write(self, tensor: Value, value: TensorValue) -> None:
        """``value`` has the tensor's shape and dtype."""
        vm, proxy = self.vm, self.get_proxy(tensor)
        storage, stored = proxy.storage, self.get_stored(proxy.storage)
        if storage.is_pooled:
            pool = self._pools[proxy.dtype]
            pooled = vm.resolve(pool.value)
            terms = map(self.translator.get_term, (self._read_views(storage, proxy.views), value))
            flat = [self.graph.reshape(term, [term.numel]) for term in terms]
            term = self.graph.op("ScatterElements", pooled.term, *flat, axis=0)
            vm.open_for_write(pool).value = replace_term(pooled, term)
            return
        views = proxy.views
        overlaps = [i for i, view in enumerate(views) if view.operator.short_name in _OVERLAPPING]
        if overlaps:  # an element that is not written may repeat one that is
            views, inner = views[: overlaps[0]], views[overlaps[0] :]
            value = self._scatter(inner, self._read_views(storage, views), value)
        for depth in reversed(range(len(views))):
            value = self._write_back(views[depth], self._read_views(storage, views[:depth]), value)
        history = self.domain.tape and self.domain.tape.note_write(storage, stored, value)
        vm.open_for_write(storage).value = TensorValue(
            value.term, stored.dtype, stored.device, value.constant, stored.tags, history
        )
        vm.note_write(storage)
        self._mark_stale(storage, [tag for tag in stored.tags if type(tag) is Allocation])

    def _mark_stale(self, written: Storage, allocations: list[Allocation]) -> None:
        vm, stale = self.vm, Tags(Stale(a.site, a.depends_on_layout) for a in allocations)
        sharing = {
            s: None
            for a in allocations
            for s, when in a.storages
            if vm.conditions.conjoin(when, self.graph.condition)
        }
        for storage in sharing:
            for array in self.arrays.get(storage, ()):
                vm.heap.write(array, Opaque("a numpy array is read after its tensor was written"))
            if (
                storage is not written
                and type(storage.value) is TensorValue
                and not stale <= storage.value.tags
            ):
                value = storage.value
                self.translator.get_term(value)
                vm.open_for_write(storage).value = dataclasses.replace(
                    value, tags=Tags(value.tags | stale)
                )

    def _write_back(self, view: View, base: TensorValue, value: TensorValue) -> TensorValue:
        """``base``, with ``value`` in the part that ``view`` shows."""
        apply, name = self.translator.apply, view.operator.short_name
        rest = list(view.arguments.values())[1:]
        if name in ("alias", "detach"):
            return value
        if name in _RESHAPES and value.dtype == base.dtype:
            return apply(aten.reshape.default, value, list(base.shape))
        if name in ("slice", "select", "diagonal"):
            return apply(getattr(aten, f"{name}_scatter").default, base, value, *rest)
        if name == "transpose":
            return self.apply_view(view, value)
        if name in ("view_as_real", "view_as_complex"):
            return apply(
                (aten.view_as_real if value.dtype.is_complex else aten.view_as_complex).default,
                value,
            )
        if name in ("real", "imag") and base.dtype.is_complex:
            parts = [
                value if part == name else apply(getattr(aten, part).default, base)
                for part in ("real", "imag")
            ]
            return apply(aten.complex.default, *parts)
        return self._scatter([view], base, value)

    def _scatter(self, views: Sequence[View], base: TensorValue, value: TensorValue) -> TensorValue:
        """The same views of the element indices say where each element of ``value`` belongs."""
        apply, names = self.translator.apply, [view.operator.short_name for view in views]
        if value.dtype != base.dtype or "conj" in str(names):
            raise Uncapturable(f"a tensor is written through {', '.join(names)}")
        flat, shape = apply(aten.flatten.using_ints, base), list(base.shape)
        indices = apply(aten.reshape.default, apply(aten.arange.default, flat.shape[0]), shape)
        for view in views:
            indices = self.apply_view(view, indices)
        indices, value = (apply(aten.flatten.using_ints, x) for x in (indices, value))
        return apply(aten.reshape.default, apply(aten.scatter.src, flat, 0, indices, value), shape)

    def _add_to_pool(self, value: TensorValue, tags: Tags) -> TensorValue:
        graph, term = self.graph, self.translator.get_term(value)
        if value.dtype not in self._pools:
            empty = graph.constant(np.zeros(0), self.translator.settings.get_type(value.dtype))
            self._pools[value.dtype] = Storage(TensorValue(empty, value.dtype, value.device))
        pool = self._pools[value.dtype]
        pooled = self.vm.resolve(pool.value)
        start, flat = pooled.shape[0], graph.reshape(term, [term.numel])
        self.vm.open_for_write(pool).value = replace_term(
            pooled, graph.op("Concat", pooled.term, flat, axis=0)
        )
        indices = graph.op("Range", *map(graph.sizes, (0, term.numel, 1)))
        indices = graph.op("Add", graph.reshape(indices, term.shape), graph.sizes(start))
        return TensorValue(indices, torch.int64, value.device, None, tags)

    def decompose(self, value: Value, loop_start: int | None) -> Parts | None:
        if type(value) is TensorValue:

            def build_value(parts: list[Any]) -> TensorValue:
                built = TensorValue(parts[0], value.dtype, value.device, None, *parts[1:])
                built.history = self.domain.tape and self.domain.tape.get_history(built)
                return built

            key: object = TensorValue, value.dtype, len(value.shape)
            return Parts(key, self._list_children(value, value.tags, loop_start), build_value)
        if not self.vm.is_tensor(value):
            return None
        attributes = self.vm.heap.read(object.__getattribute__(value, "__dict__"))
        if type(attributes) is not Contents:
            return None
        is_plain = set(map(type, attributes.items)) <= {bool, str}
        if not is_plain and (type(value) is not ProxyTensor or not _has_parts(value)):
            return None
        try:
            proxy = self.adopt(value)
        except Uncapturable:
            return None
        while type(proxy.target) is ProxyTensor:
            proxy = proxy.target
        if (
            GuardedUnion in (type(proxy.target), type(proxy.storage.value))
            or type(proxy.storage.value) is Opaque
        ):
            return None
        cls = getattr(value, "python_type", type(value))
        if is_plain:
            return (
                None
                if _has_parts(proxy)
                else self._decompose_tensor(proxy, cls, attributes, loop_start)
            )
        key, children, build = self._decompose_tensor(
            proxy, cls, Contents(dict, (), ()), loop_start
        )

        def build_with_parts(parts: list[Any]) -> ProxyTensor:
            merged: ProxyTensor = build(parts[: len(children)])  # type: ignore[misc]
            vars(merged).update(zip(attributes.keys, parts[len(children) :]))
            return merged

        return Parts((key, attributes.keys), [*children, *attributes.items], build_with_parts)

    def _decompose_tensor(
        self, proxy: ProxyTensor, cls: type, attributes: Contents, loop_start: int | None
    ) -> Parts:
        is_pooled, dtype = proxy.storage.is_pooled, proxy.dtype
        current = self._read_views(proxy.storage, proxy.views)
        if proxy.storage.value is self.domain.initial_values.get(proxy.storage):
            self.vm.note_read(proxy.storage)
        tags = [self._generalize(tag, loop_start) for tag in proxy.storage.value.tags]
        tags += [UNKNOWN_LAYOUT] * bool(proxy.views and not proxy.views[-1].is_contiguous)

        def build_tensor(parts: list[Any]) -> ProxyTensor:
            term: Term = parts[0]
            merged = self.allocate_shared(
                TensorValue(term, current.dtype, current.device, None, *parts[1:]), parts[1]
            )
            merged.storage.is_pooled, merged.dtype = is_pooled, dtype
            merged.python_type, merged.sources = cls, ()
            vars(merged).update(zip(attributes.keys, attributes.items))
            return merged

        key = ProxyTensor, cls, dtype, len(current.shape), current.device, is_pooled, attributes
        return Parts(key, self._list_children(current, Tags(tags), loop_start), build_tensor)

    def _list_children(self, value: TensorValue, tags: Tags, loop_start: int | None) -> list[Any]:
        """A history survives a join, and not a loop."""
        tape = self.domain.tape
        histories = [tape.get_history(value)] if tape and loop_start is None else []
        return [self.translator.get_term(value), tags, *histories]

    def _generalize(self, tag: object, loop_start: int | None) -> object:
        """One allocation stands for all that earlier iterations have made at a site."""
        if type(tag) is not Allocation or loop_start is None or tag.birth < loop_start:
            return tag
        return self._generalized.setdefault(
            tag.site, Allocation(tag.site, -1, tag.depends_on_layout)
        )


def _has_parts(proxy: ProxyTensor) -> bool:
    """Whether its attributes belong to its value."""
    cls = proxy.python_type
    is_wrapper = cls in (
        sparse.SparseTensor,
        nested.JaggedTensor,
    ) or torch_adapter.overrides_operators(cls)
    return is_wrapper or proxy.dtype in quantized.CODE_TYPES
