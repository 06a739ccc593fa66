"""Puts a model back as it was after each run."""

import contextlib
import functools
import itertools
import random
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ..support import torch_adapter
from ..support.patching import always
from .example import StateSlot

_OPAQUE = (type, types.ModuleType, types.CodeType, str, bytes, int, float, type(None))
# How far below a module, through other objects, state is looked for.
_DEPTH = 4


def _roots(model: Any) -> list[tuple[str, Any]]:
    """A function's state is what it is bound to, closes over or names."""
    if isinstance(model, types.MethodType):
        return [("", model.__self__)]
    if isinstance(model, functools.partial):
        return [*_roots(model.func), ("args", model.args), *model.keywords.items()]
    if isinstance(model, types.FunctionType):
        cells = zip(model.__code__.co_freevars, model.__closure__ or ())
        named = [(n, model.__globals__.get(n)) for n in model.__code__.co_names]
        with contextlib.suppress(ValueError):  # a cell that is still empty
            named += [(name, cell.cell_contents) for name, cell in cells]
        return [
            (n, v) for n, v in named if isinstance(v, torch.nn.Module | torch.Tensor | np.ndarray)
        ]
    return [("", model)]


class Snapshot:
    """Containers are copied, and so are buffers. A parameter is copied only before a write."""

    def __init__(self, model: Any) -> None:
        self.names: dict[int, str] = {}
        self.modules: dict[int, str] = {}
        self.module_list: list[torch.nn.Module] = []
        self.slots: dict[str, StateSlot] = {}  # where each tensor is kept
        self._containers: list[tuple[Any, Any]] = []
        self._container_names: dict[int, tuple[str, type | None]] = {}
        self._contents: dict[int, tuple[torch.Tensor, torch.Tensor, torch.Tensor]] = {}
        self._attributes: list[tuple[Any, str, Any]] = []
        self._kept: list[torch.Tensor] = []
        # Each parameter with an alias of its memory, which `.data = ...` and `set_` leave behind.
        self._parameters: list[tuple[torch.Tensor, torch.Tensor, bool]] = []
        self._aliases_by_storage: dict[int, list[torch.Tensor]] = {}
        self._arrays: list[tuple[np.ndarray, np.ndarray]] = []
        self.array_names: dict[int, str] = {}
        self.has_scripts = torch_adapter.is_scripted(model)
        self.has_overrides = False
        seen: dict[int, Any] = {}
        pending = deque((name, value, 0, None) for name, value in _roots(model))
        while pending:
            name, value, depth, holder = pending.popleft()
            if id(value) not in seen:
                seen[id(value)] = value
                pending += self._visit(name, value, depth, holder)
        self._random = torch.get_rng_state(), np.random.get_state(), random.getstate()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else None

    def _visit(self, name: str, value: Any, depth: int, holder: Any) -> list[Any]:
        if isinstance(value, torch.Tensor):
            self.names[id(value)] = name or "weight"
            self.keep_alive(value)
            if holder is not None:
                self.slots[name] = StateSlot(holder[0], holder[1], value)
            self.has_overrides |= torch_adapter.overrides_functions(type(value))
            if torch_adapter.overrides_operators(type(value)):  # its attributes hold its elements
                parts = [(key, x) for key, x in vars(value).items() if isinstance(x, torch.Tensor)]
                return [(f"{name}.{key}", part, depth, None) for key, part in parts]
            if not isinstance(value, torch.nn.Parameter):
                self.protect(value)
            elif address := _get_storage_address(value):
                alias = value.detach()
                self._parameters.append((value, alias, value.requires_grad))
                self._aliases_by_storage.setdefault(address, []).append(alias)
            return []
        if isinstance(value, np.ndarray):  # it may share a parameter's memory
            if value.flags.writeable:
                self._arrays.append((value, value.copy()))
                self.array_names[id(value)] = name
            return []
        self.has_scripts |= torch_adapter.is_scripted(value)
        if isinstance(value, torch.nn.Module):
            self.modules[id(value)], depth = "/" + name.replace(".", "/") if name else "", 0
            self.module_list.append(value)
            if torch_adapter.is_scripted(value):
                return self._visit_scripted(name, value)
        if isinstance(value, types.FunctionType):
            return [(f"{name}.{n}", v, depth, None) for n, v in _roots(value)] if depth < 2 else []
        if depth > _DEPTH:
            return []
        if isinstance(value, torch.Generator):
            self._containers.append((value, value.get_state()))
        inner = (
            value
            if isinstance(value, dict | list | set | deque | tuple)
            else getattr(value, "__dict__", None)
        )
        if not isinstance(inner, dict | list | set | deque | tuple) or _is_shared_service(value):
            return []
        if not isinstance(inner, tuple):
            self._container_names[id(inner)] = name, None if inner is value else type(value)
            self._containers.append(
                (inner, dict(inner) if isinstance(inner, dict) else list(inner))
            )
        found = []
        for key, item in inner.items() if isinstance(inner, dict) else enumerate(inner):
            if type(item) in (dict, list, set) and not item or isinstance(item, dict) and not item:
                self._containers.append((item, ()))
                self._container_names[id(item)] = f"{name}.{key}".lstrip("."), None
            elif not isinstance(item, _OPAQUE):
                transparent = key in ("_modules", "_parameters", "_buffers")
                path = name if transparent else f"{name}.{key}".lstrip(".")
                # A path of keys from a module, since what lies between may be replaced.
                is_root = holder is None or isinstance(value, torch.nn.Module) or not depth
                slot = (inner, (key,)) if is_root else (holder[0], (*holder[1], key))
                found.append((path, item, depth + (not transparent), slot))
        return found

    def _visit_scripted(self, name: str, module: torch.nn.Module) -> list[Any]:
        """Its attributes live in C++, and not in its ``__dict__``."""
        buffers = dict(module.named_buffers(recurse=False))
        mode = {"training": module.training} if hasattr(module, "training") else {}
        self._attributes += [(module, *item) for item in (buffers | mode).items()]
        members = [
            *buffers.items(),
            *module.named_parameters(recurse=False),
            *module.named_children(),
        ]
        return [
            (f"{name}.{key}".lstrip("."), item, 0, (dict(members), (key,))) for key, item in members
        ]

    def list_containers(self) -> Iterator[tuple[str, Any, Any, type | None]]:
        """Each container's name and original contents, and for an object's attributes its class."""
        for container, saved in self._containers:
            name, cls = self._container_names.get(id(container), ("", None))
            yield name, container, saved if isinstance(saved, dict) else {}, cls

    def list_shared_arrays(self) -> Iterator[tuple[torch.Tensor, np.ndarray]]:
        """Each tensor and numpy array of the model that may have memory in common."""
        for (array, _), tensor in itertools.product(self._arrays, self._kept):
            (low, high), start = np.lib.array_utils.byte_bounds(array), _get_storage_address(tensor)
            if start and start < high and low < start + tensor.untyped_storage().nbytes():
                yield tensor, array

    def keep_alive(self, tensor: torch.Tensor) -> None:
        self._kept.append(tensor)

    def protect(self, tensor: torch.Tensor) -> None:
        if (
            id(tensor) not in self._contents
            and tensor.layout == torch.strided
            and not tensor.is_meta
        ):
            self._contents[id(tensor)] = tensor, tensor.detach(), tensor.detach().clone()

    def protect_parameters(self, view: torch.Tensor) -> None:
        """Copies the parameters that share memory with a tensor that is about to be written."""
        for alias in self._aliases_by_storage.get(_get_storage_address(view), ()):
            self.protect(alias)

    def find_slot(self, name: str) -> StateSlot | None:
        if name in self.slots:
            return self.slots[name]
        owner, _, key = name.rpartition(".")
        slots = [
            StateSlot(container, (key,), saved.get(key, getattr(cls, key, None)))
            for prefix, container, saved, cls in self.list_containers()
            if prefix == owner and (key in saved or hasattr(cls, key))
        ]
        return next(iter(slots), None)

    def restore(self) -> None:
        for container, saved in self._containers:
            if isinstance(container, torch.Generator):
                container.set_state(saved)
            elif container or saved:
                _refill(container, saved)
        for owner, key, value in self._attributes:
            setattr(owner, key, value)
        for tensor, memory, saved in reversed(self._contents.values()):
            with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                if not _is_same_view(tensor, memory):
                    tensor.data = memory
                if not _same_bits(memory, saved):
                    memory.copy_(saved)
        for parameter, alias, requires_grad in self._parameters:
            if not _is_same_view(parameter, alias):
                parameter.data = alias
            if parameter.requires_grad != requires_grad:
                parameter.requires_grad = requires_grad
        for array, saved_array in self._arrays:
            if array.shape == saved_array.shape and not np.array_equal(array, saved_array):
                array[...] = saved_array
        torch.set_rng_state(self._random[0])
        np.random.set_state(self._random[1])
        random.setstate(self._random[2])
        if self._cuda is not None:
            torch.cuda.set_rng_state_all(self._cuda)

    @contextlib.contextmanager
    def fresh(self, training: bool | None) -> Iterator[None]:
        """One run of the model, which leaves no mark on it."""
        with always(self.restore):
            for module in self.module_list:  # a frozen script module has no mode
                if training is not None and getattr(module, "training", training) != training:
                    # A module from torch.export has its mode built in.
                    with contextlib.suppress(NotImplementedError):
                        module.train(training)
            with torch.no_grad():
                yield

    @contextlib.contextmanager
    def isolate_gradients(self) -> Iterator[None]:
        """A backward pass inside accumulates into copies."""
        originals = [(x, x.grad) for x in self._kept if x.is_leaf]
        try:
            for tensor, gradient in originals:
                tensor.grad = gradient if gradient is None else gradient.clone()
            yield
        finally:
            for tensor, gradient in originals:
                tensor.grad = gradient


def _get_storage_address(tensor: torch.Tensor) -> int:
    """0 for a tensor without memory of its own."""
    try:
        return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # a sparse tensor or a wrapper
        return 0


def _is_same_view(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.dtype == b.dtype and a.device == b.device and a.is_set_to(b)


def _same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return torch.equal(a, b) or (
        a.shape == b.shape and bool(((a == b) | ((a != a) & (b != b))).all())
    )


def _is_shared_service(value: Any) -> bool:
    """Loggers, queues and locks belong to the process, not to the model."""
    return type(value).__module__.partition(".")[0] in ("logging", "queue", "threading")


def _refill(container: Any, saved: Any) -> None:
    if isinstance(container, dict):
        if len(container) == len(saved) and all(
            container.get(k, saved) is v for k, v in saved.items()
        ):
            return
        container.clear()
        for key in saved:
            container[key] = saved[key]
    else:
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(saved)
