"""Connects the interpreter to PyTorch."""

from collections.abc import Sequence
from types import FunctionType, GetSetDescriptorType

import numpy as np
import torch

from ..control_flow.bdd import FALSE, TRUE, Predicate
from ..control_flow.graph import PredicatedGraph
from ..control_flow.result import SourceLocation
from ..interpreter.domain import TensorDomain
from ..interpreter.machine import Interpreter
from ..interpreter.runtime import attributes
from ..interpreter.runtime.natives import get_array_owner
from ..interpreter.values import (
    DECLINED,
    NULL,
    Parts,
    Raised,
    Span,
    Uncapturable,
    Value,
    get_type,
    make_bool,
)
from ..support import torch_adapter
from ..symbolics.context import Settings
from . import environment, methods, modules, strides  # noqa: F401
from .aliasing import AliasPlan, Allocation
from .forms import construction, indexing, layers, sequences  # noqa: F401  (they register themselves)
from .gradients import transforms, variables  # noqa: F401
from .gradients.tape import Tape
from .kernels import ResultType
from .kinds import arrays, quantized_layers, subclasses  # noqa: F401
from .memory import Memory
from .operators import OperatorCaller
from .sizes import SymbolicSize, make_size
from .tensors import ProxyTensor, Storage, TensorValue
from .translation import Translator


class TorchDomain(TensorDomain):
    """``tensor_names`` and ``module_paths`` go by id. With ``announces_export``,
    ``torch.compiler.is_compiling()`` is true."""

    package = "torch"
    tensor_types = (torch.Tensor, ProxyTensor)

    def __init__(
        self,
        graph: PredicatedGraph,
        settings: Settings,
        plan: AliasPlan,
        tensor_names: dict[int, str],
        module_paths: dict[int, str],
        announces_export: bool,
    ) -> None:
        self.vm = Interpreter(graph, self)
        self.module_paths, self.announces_export = module_paths, announces_export
        self.was_export_queried = False
        self.state = environment.TorchState()
        self.default_device = torch.get_default_device()
        self.initial_values: dict[Storage, TensorValue] = {}
        # What the file cannot check, for the warning.
        self.limits: dict[tuple[str, SourceLocation], None] = {}
        self.autograd = plan.autograd
        self.tape = Tape(self.vm) if plan.autograd else None
        self.translator = Translator(self, settings)
        self.memory = Memory(self, plan, tensor_names)
        self.operators = OperatorCaller(self)

    def get_settings(self) -> object:
        return self.vm.open(self.state).read_contents().keys

    def take_seeded_draw(self, generator: Value, is_constant: bool) -> bool:
        """Whether the model has chosen these random numbers. They are then stored in the file."""
        if generator is None and not self.vm.open(self.state).is_seeded:
            return False
        if not (is_constant and self.vm.graph.is_unconditional):
            raise Uncapturable(
                "the model sets a seed, and ONNX cannot reproduce PyTorch's random numbers"
            )
        return True

    def note_limit(self, reason: str) -> None:
        self.limits[reason, self.vm.frame.locate()] = None

    def create_unknown_bool(self, name: str, reason: str) -> Value:
        """Both outcomes are captured. It is an error only if the graph must tell them apart."""
        (term,) = self.translator.add_untranslated(name, reason, [], [ResultType(torch.bool, 0)])
        return make_bool(self.vm.conditions.from_expression(self.vm.graph.item(term)))  # type: ignore[arg-type]

    def create_unknown_tensor(self, name: str, reason: str, dtype: torch.dtype, rank: int) -> Value:
        (term,) = self.translator.add_untranslated(name, reason, [], [ResultType(dtype, rank)])
        return self.memory.allocate(TensorValue(term, dtype, torch.device("cpu")))

    def wrap_array(self, array: np.ndarray, is_shared: bool = False) -> ProxyTensor:
        vm, owner = self.vm, get_array_owner(array)
        vm.open(owner)
        tensor = attributes.run_native(
            torch.from_numpy,
            array if is_shared and min(array.strides, default=0) < 0 else array.copy(),
        )
        proxy = self.memory.allocate(TensorValue(None, tensor.dtype, tensor.device, tensor))
        if is_shared:
            self.share_array(proxy, owner)
        return proxy

    def share_array(self, proxy: ProxyTensor, array: np.ndarray) -> None:
        self.memory.arrays.setdefault(proxy.storage, []).append(array)
        self.vm.heap.freeze(array, "a tensor has been given its memory")

    def load_attribute(self, tensor: Value, name: str) -> Value:
        vm, cls = self.vm, get_type(tensor)
        if self.has_overrides and name in ("data", *methods.VIEWS):
            if (result := subclasses.load_view_attribute(self, tensor, name)) is not DECLINED:
                return result
        if name in methods.PROPERTIES:
            return methods.PROPERTIES[name](self, tensor)
        attribute = attributes.find_in_type(vm, cls, name)
        own = attributes.read_entry(vm, object.__getattribute__(tensor, "__dict__"), name)
        if own is not NULL:
            return own
        if attribute is NULL:
            raise Raised(AttributeError(f"{cls.__name__!r} object has no attribute {name!r}"))
        if type(attribute) is GetSetDescriptorType and name not in ("__class__", "__dict__"):
            raise Uncapturable(f"the attribute {name} of a tensor is not modelled")
        if name == "__dict__":
            return object.__getattribute__(tensor, "__dict__")
        return attributes.bind_descriptor(vm, attribute, tensor, cls)

    def store_attribute(self, tensor: Value, name: str, value: Value) -> None:
        if name == "data":
            self.operators.rebind(tensor, self.memory.replace_data(tensor, value))
        elif name in ("real", "imag"):
            self.vm.call(torch.Tensor.copy_, (self.load_attribute(tensor, name), value))
        elif name in ("requires_grad", "grad"):
            store = variables.store_gradient if name == "grad" else variables.set_requires_grad
            self.vm.call(store, (tensor, None if value is NULL else value))
        else:
            table, births = object.__getattribute__(tensor, "__dict__"), self.vm.heap.births
            if id(tensor) in births:
                births[id(table)] = births[id(tensor)]
            self.vm.open_for_write(table)
            table.pop(name, None) if value is NULL else table.update({name: value})

    def get_constant(self, tensor: Value) -> torch.Tensor:
        constant = self.memory.read(tensor).constant
        if constant is None:
            raise Uncapturable(
                "a tensor that depends on the inputs is handed to numpy or other native code"
            )
        return constant.clone()

    def get_formatted(self, tensor: Value) -> Value:
        is_number = get_type(tensor) is torch.Tensor and not self.memory.read_shape(tensor)
        return self.operators.read_item(tensor) if is_number else tensor

    def test_identity(self, a: Value, b: Value) -> Value:
        return make_bool(self._compare_identities(a, b))

    def _compare_identities(self, a: Value, b: Value) -> Predicate:
        conditions = self.vm.conditions
        if a is b:
            return TRUE
        pair = [(a, b), (b, a)]
        pair.sort(key=lambda item: -self.vm.heap.births.get(id(item[0]), -1))
        for merged, other in pair:
            if type(merged) is ProxyTensor and merged.sources:
                cases = (
                    conditions.conjoin(when, self._compare_identities(source, other))
                    for when, source in merged.sources
                )
                return conditions.disjoin(cases)
        proxies = [self.memory.adopt(tensor) for tensor in (a, b)]
        if all(proxy.sources is None for proxy in proxies):
            return FALSE
        roots = [
            {t for t in self.memory.get_stored(p.storage).tags if type(t) is Allocation}
            for p in proxies
        ]
        if not roots[0] & roots[1] and not all(proxy.storage.is_pooled for proxy in proxies):
            return FALSE
        # An instruction that forks on it must get the same predicate when it is retried.
        key = id(a), id(b), self.vm.graph.epoch
        if key not in self.vm.shadows:
            reason = "whether two tensors are one object is not known here"
            self.vm.shadows[key] = self.create_unknown_bool("`is`", reason).predicate
        return self.vm.shadows[key]

    def find_rows(self, tensors: Sequence[Value]) -> Span | None:
        first = tensors[0]
        for index, x in enumerate(tensors):
            if type(x) is not ProxyTensor or not x.views or x.target is not None:
                return None
            view = x.views[-1]
            if x.storage is not first.storage or x.views[:-1] != first.views[:-1]:
                return None
            if (view.operator.short_name, view.index) != ("unbind", index):
                return None
            if view.arguments["dim"] != first.views[-1].arguments["dim"]:
                return None
        base = ProxyTensor(first.storage, first.dtype, first.views[:-1])
        return Span(len(tensors), sequences.select_row, (base, view.arguments["dim"]))

    def get_storage(self, tensor: Value) -> Storage:
        return self.memory.get_proxy(tensor).storage

    def list_identities(self, tensor: Value) -> Value:
        return tensor.sources if type(tensor) is ProxyTensor else None

    def record_merge(self, merged: Value, sources: list[tuple[Predicate, Value]]) -> None:
        merged.sources = sources

    def decompose(self, value: Value, loop_start: int | None) -> Parts | None:
        return self.memory.decompose(value, loop_start)

    def build_tuple(self, cls: type, items: Sequence[Value]) -> Value:
        return (
            make_size(items)
            if cls in (torch.Size, SymbolicSize)
            else super().build_tuple(cls, items)
        )

    def is_data(self, value: Value) -> bool:
        return not isinstance(value, torch.nn.Module)

    def is_pure(self, function: Value) -> bool:
        return environment.is_pure(function)

    def call_override(
        self, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        return subclasses.call_function_override(self, function, args, kwargs)

    def call_python(
        self, function: FunctionType, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        return modules.call_python(self, function, args, kwargs)

    def call_native(
        self, function: Value, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        cls = type(function)
        if torch_adapter.is_operator_overload(function):
            if self.state.is_autocast_enabled():
                return self.operators.call_function(function, args, kwargs)
            return self.operators.call_overload(function, args, kwargs)
        if torch_adapter.is_operator_binding(function):
            return self.operators.call_function(function, args, kwargs)
        if cls in torch_adapter.script_callables():
            return modules.call_script(self, function, args, kwargs)
        return arrays.call_numpy(self.vm, function, args, kwargs)
