"""Runs the model in PyTorch and restores its state afterwards."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ..composites.control import cond, while_loop
from ..proxy.aliasing import AutogradUse
from ..proxy.transforms import run_map
from ..support import torch_adapter
from ..support.patching import replace_on_this_thread
from . import changing, nested, state_io
from .example import Example
from .state import Snapshot
from .write_guard import WriteGuard


class EagerRunner:
    """``training`` is the mode to run in; None keeps each module's own."""

    def __init__(self, example: Example, opset: int, training: bool | None) -> None:
        self.example, self.opset, self.training = example, opset, training
        self.snapshot = Snapshot(example.model)
        self.autograd, self._is_grad_enabled = AutogradUse.NONE, torch.is_grad_enabled()
        self.has_drawn_random_numbers = False  # in the latest call of `run`

    @contextlib.contextmanager
    def enter_run(self) -> Iterator[None]:
        """The environment of one run, eager or captured."""
        model = self.example.model
        training = getattr(model, "training", False) if self.training is None else self.training
        replacements = {
            # The fast path returns other values at padded positions.
            torch.backends.mha.get_fastpath_enabled: lambda: False,
            **dict(zip(torch_adapter.control_flow_functions(), (cond, while_loop, run_map))),
        }
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_adapter.exporting(self.opset, training))
            for function, replacement in replacements.items():
                stack.enter_context(replace_on_this_thread(function, replacement))
            stack.enter_context(self.snapshot.fresh(self.training))
            if self.autograd is AutogradUse.DIFFERENTIATED:
                stack.enter_context(self.snapshot.isolate_gradients())
                stack.enter_context(torch.set_grad_enabled(self._is_grad_enabled))
            yield

    def call_model(self, values: Sequence[torch.Tensor]) -> list[tuple[nested.Path, torch.Tensor]]:
        """The flattened outputs with their paths. Call it inside ``enter_run``."""
        example = self.example
        leaves = [
            value.item() if i.is_number else value for i, value in zip(example.inputs, values)
        ]
        arguments = example.arrange_arguments(leaves)
        result, state = state_io.call_with_state(example, *arguments, leaves)
        is_changing = functools.partial(changing.is_returned_at, example)
        found = nested.flatten(result, _is_output, is_changing)[0]
        found += zip(state_io.list_output_paths(example), state)
        return [(path, torch.as_tensor(leaf)) for path, leaf in found]

    @contextlib.contextmanager
    def _intercept_calls(self, *modes: Any) -> Iterator[None]:
        """The last of the torch function ``modes`` sees each call first."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch_adapter.without_compilation())
            # Sparse kernels trust their indices, which a generated input may put out of range.
            stack.enter_context(torch.sparse.check_sparse_tensor_invariants())
            if self.snapshot.has_scripts:
                stack.enter_context(torch_adapter.expose_script_calls())
            for mode in filter(None, (*modes, WriteGuard(self.snapshot))):
                stack.enter_context(mode)
            yield

    def _copy_inputs(self, values: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        return [
            value.detach().clone().requires_grad_(item.requires_grad and bool(self.autograd))
            for item, value in zip(self.example.inputs, values)
        ]

    def add_changing_numbers(self) -> None:
        with self.enter_run(), self._intercept_calls():
            changing.add_inputs(self.example)

    def add_state_inputs(self, names: Sequence[str]) -> bool:
        """Makes inputs of the model's tensors and numbers in ``names``. False if there are none."""
        slots = {name: slot for name in names if (slot := self.snapshot.find_slot(name))}
        with self.enter_run(), self._intercept_calls():
            self.call_model(self._copy_inputs(self.example.values))
            after_call = {}
            for name, slot in slots.items():
                with contextlib.suppress(LookupError, AttributeError):  # the call has not set it
                    value = slot.read_value()
                    after_call[name] = value.detach() if torch.is_tensor(value) else value
        count = len(self.example.inputs)
        for name, slot in slots.items():
            state_io.add_state_input(self.example, name, slot, after_call.get(name, slot.initial))
        return len(self.example.inputs) > count

    def find_output_names(self) -> list[str]:
        with self.enter_run(), self._intercept_calls():
            outputs = self.call_model(self._copy_inputs(self.example.values))
        return name_outputs(self.example, [path for path, _ in outputs])

    def run(self, values: Sequence[torch.Tensor], *modes: Any) -> list[torch.Tensor]:
        """PyTorch's result for ``values``, computed under the torch function ``modes``."""
        with self.enter_run():
            copies, random_state = self._copy_inputs(values), _get_random_state()
            with self._intercept_calls(*modes):
                outputs = self.call_model(copies)
            self.has_drawn_random_numbers = _get_random_state() != random_state
            return [tensor.detach().to("cpu", copy=True) for _, tensor in outputs]


def _get_random_state() -> list[bytes]:
    states = [torch.get_rng_state()]
    if torch.cuda.is_initialized():
        states += torch.cuda.get_rng_state_all()
    return [state.numpy().tobytes() for state in states]


def _is_output(value: object) -> bool:
    return isinstance(value, torch.Tensor | int | float)


def name_outputs(example: Example, paths: Sequence[nested.Path]) -> list[str]:
    def name_output(path: nested.Path) -> str:
        if path and isinstance(path[0], str):
            return ".".join(map(str, path))
        return ".".join(map(str, ("output", *path))) if len(paths) > 1 else "output"

    matched = example.match_outputs(paths)
    return [
        f"{matched[i].name}.out" if i in matched else name_output(p) for i, p in enumerate(paths)
    ]
