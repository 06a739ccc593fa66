"""A torch call on proxies: finds its operator, computes it, and binds or writes the results."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ..interpreter.runtime.natives import expand_spans, make_constant
from ..interpreter.runtime.scalars import get_number, is_symbolic_scalar, make_scalar
from ..interpreter.values import (
    Opaque,
    Raised,
    Span,
    Symbolic,
    SymbolicBool,
    Tags,
    Uncapturable,
    Value,
    get_type,
    make_bool,
)
from ..shapes import expr
from ..support import torch_adapter
from ..symbolics.value_ranges import find_index_limit
from . import layout
from .aliasing import Allocation
from .forms.table import FORMS, SPAN_FORMS
from .gradients.tape import DETACHED, IDENTITY
from .kinds import arrays, nested, quantized, sparse, subclasses
from .resolution import Literal, Operand, TensorOutline, Unresolved, fill_operands, resolve_call
from .schemas import Operator, convert_enumeration, get_operator
from .tensors import UNKNOWN_LAYOUT, ProxyTensor, TensorValue, View, iterate_leaves, map_leaves

if TYPE_CHECKING:
    from .domain import TorchDomain

aten = torch.ops.aten
_RETURN_SELF = frozenset("resolve_conj resolve_neg positive pin_memory lift_fresh".split())
_VIEW_OR_COPY = frozenset("reshape reshape_as flatten ravel contiguous".split())
# These can return a view, though their schemas do not say so.
_MAY_ALIAS = frozenset("meshgrid broadcast_tensors einsum sum_to_size cartesian_prod".split())
# The number of tensors that these return does not depend on sizes.
_FIXED_COUNT = frozenset(
    "split_with_sizes unbind meshgrid broadcast_tensors nonzero_numpy where gradient".split()
)
_METADATA = frozenset(
    "dim ndimension is_floating_point is_complex is_signed element_size get_device "
    "result_type".split()
)


class OperatorCaller:
    def __init__(self, domain: TorchDomain) -> None:
        self.domain, self.vm, self.graph = domain, domain.vm, domain.vm.graph
        self.memory, self.translator = domain.memory, domain.translator

    def call_function(
        self, function: Any, args: Sequence[Value], kwargs: dict[str, Value]
    ) -> Value:
        """For a function of PyTorch's C bindings."""
        if kwargs.get("requires_grad", False) is not False:
            return self.vm.call(_create_leaf, (function, args), kwargs)
        vm, name = self.vm, getattr(function, "__name__", "").partition(".")[0]
        values = [vm.open(vm.resolve(value)) for value in (*args, *kwargs.values())]
        if vm.has_spans and name in SPAN_FORMS and any(map(_has_span, values)):
            return vm.call(SPAN_FORMS[name], args, kwargs)
        operands: list[Value] = []
        outline = self._outline(tuple(values), operands)
        try:
            operator, arguments, result = resolve_call(
                function, outline, tuple(kwargs), self.domain.get_settings()
            )
        except Unresolved:
            return self._call_specialized(function, values, kwargs, operands)
        except (TypeError, RuntimeError, ValueError, IndexError) as error:
            if (
                isinstance(error, TypeError)
                and not any(map(is_symbolic_scalar, operands))
                or not operands
            ):
                raise Raised(error.with_traceback(None)) from None
            raise Uncapturable(f"{name}() raised {type(error).__name__}: {error}") from None
        if operator is None:
            if type(result) is Operand:
                return operands[result.index]
            if name in _METADATA or not operands or result is NotImplemented:
                return result
            raise Uncapturable(f"{name}() reads a tensor outside PyTorch's operators")
        results = self.call_operator(
            operator, fill_operands(arguments, lambda x: self._read_operand(x, operands))
        )
        is_named = type(results) is tuple and hasattr(result, "n_sequence_fields")
        return result(results) if is_named else results

    def _call_specialized(
        self, function: Any, values: list[Value], kwargs: Any, operands: list[Value]
    ) -> Value:
        """For a binding that computes with a scalar, where it would otherwise pass it on."""
        vm, name = self.vm, function.__name__
        if not any(map(is_symbolic_scalar, operands)):
            raise Uncapturable(f"{name}() is not one operator")

        def fix_scalars(value: Value) -> Value:
            if isinstance(value := vm.open(vm.resolve(value)), list | tuple):
                return list(map(fix_scalars, value))
            return vm.concretize(value, f"is passed to {name}()")

        fixed, count = list(map(fix_scalars, values)), len(values) - len(kwargs)
        return self.call_function(function, fixed[:count], dict(zip(kwargs, fixed[count:])))

    def _outline(self, value: Value, operands: list[Value]) -> Any:
        vm = self.vm
        cls = type(value := vm.resolve(value))
        if vm.is_tensor(value):
            operands.append(value)
            units = tuple([dim == 1 for dim in self.memory.read_shape(value)])
            proxy = self.memory.get_proxy(value)
            return TensorOutline(proxy.dtype, units, self.memory.get_stored(proxy.storage).device)
        if is_symbolic_scalar(value):
            number = get_number(vm, value) if get_type(value) is not bool else None
            if number is not None and not expr.is_symbolic(number):
                return Literal.wrap(number)
            operands.append(value)
            return bool if number is None else float if issubclass(get_type(value), float) else int
        if issubclass(cls, list | tuple):
            items = expand_spans(
                vm, [*(list if issubclass(cls, list) else tuple).__iter__(vm.open(value))]
            )
            return list if issubclass(cls, list) else tuple, *[
                self._outline(x, operands) for x in items
            ]
        if issubclass(cls, Symbolic):
            return Literal.wrap(make_constant(vm, value, "is passed to an operator"))
        if cls is arrays.TensorArray:
            return self._outline(vm.open(value).tensor, operands)
        if cls is np.ndarray:
            return self._outline(
                vm.open(value).item() if not value.ndim else self.domain.wrap_array(value), operands
            )
        if cls.__hash__ is None:
            raise Uncapturable(f"a {cls.__name__} is passed to an operator")
        return Literal.wrap(value)

    def _read_operand(self, operand: Operand, operands: list[Value]) -> Value:
        value = operands[operand.index]
        if operand.dtype is not None:
            return self.call_overload(aten.to.dtype, (value, operand.dtype), {})
        return self.read_item(value) if operand.is_item else value

    def call_overload(
        self,
        overload: Any,
        args: Sequence[Value],
        kwargs: dict[str, Value],
        uses_forms: bool = True,
    ) -> Value:
        """For an overload of ``torch.ops``, whose schema says how to bind the arguments."""
        vm, operator = self.vm, get_operator(overload)
        if (
            vm.has_spans
            and operator.short_name in SPAN_FORMS
            and any(_has_span(vm.open(vm.resolve(a))) for a in args)
        ):
            return vm.call(SPAN_FORMS[operator.short_name], args, kwargs)

        def convert(value: Value, type_name: str) -> Value:
            value = vm.open(vm.resolve(value))
            if issubclass(type(value), list | tuple):
                return [convert(item, type_name) for item in expand_spans(vm, list(value))]
            if vm.is_tensor(value) and "Tensor" not in type_name and type_name != "Any":
                return self.read_item(value)
            return convert_enumeration(type_name, value)

        bound = operator.bind(args, kwargs)
        arguments = {
            name: convert(bound[name], kind) for name, (kind, _) in operator.parameters.items()
        }
        return self.call_operator(operator, arguments, uses_forms)

    def read_item(self, tensor: Value) -> Value:
        vm, value = self.vm, self.memory.read(tensor)
        vm.require(
            expr.eq(expr.product(value.shape), 1),
            RuntimeError("a tensor does not have one element"),
        )
        if value.constant is not None:
            return value.constant.item()
        if value.dtype.is_complex:
            return Opaque("a tensor is read as a complex number", complex)
        number: Any = self.graph.item(self.graph.reshape(value.term, ()))
        if value.dtype == torch.int64 and (limit := find_index_limit(value.term)) is not None:
            self.graph.assume(expr.ge(number, 0))
            self.graph.assume(expr.lt(number, limit))
        if value.dtype == torch.bool:
            return make_bool(vm.conditions.from_expression(self.graph.simplify(number)))  # type: ignore[arg-type]
        return make_scalar(
            self.graph.simplify(number), float if value.dtype.is_floating_point else int
        )

    def call_operator(
        self, operator: Operator, arguments: dict[str, Value], uses_forms: bool = True
    ) -> Value:
        name, source = operator.short_name, next(iter(arguments.values()), None)
        tensors = [
            self.memory.get_proxy(x)
            for x in iterate_leaves(arguments.values())
            if self.vm.is_tensor(x)
        ]
        for proxy in tensors:
            if proxy.python_type is sparse.SparseTensor:
                return self.vm.call(sparse.run_sparse, (operator, arguments))
            if proxy.python_type is nested.JaggedTensor:
                return self.vm.call(nested.run_jagged, (operator, arguments))
            if proxy.dtype in quantized.CODE_TYPES:
                return self.vm.call(quantized.run_quantized, (operator, arguments))
            if torch_adapter.overrides_operators(proxy.python_type):
                return subclasses.dispatch_operator(self.vm, operator, arguments)
        if uses_forms and (form := FORMS.get(name)) is not None:
            return self.vm.call(form, (operator, arguments))
        if self.vm.is_tensor(source) and self._returns_self(name, source, arguments):
            return source
        if all(proxy.dtype == torch.bool for proxy in tensors):  # 0 or 1 would promote the result
            arguments = {
                n: self.vm.concretize(v, "")
                if type(v) is SymbolicBool and operator.parameters[n][0] != "bool"
                else v
                for n, v in arguments.items()
            }
        values = {n: map_leaves(self._read_argument, value) for n, value in arguments.items()}
        flags = [self._is_contiguous(proxy) for proxy in tensors]
        if (
            operator.returns_list
            and name not in _FIXED_COUNT
            and expr.symbols_of(d for p in tensors for d in self.memory.read_shape(p))
        ):
            raise Uncapturable(f"the number of results of {operator.name} may depend on a size")
        if operator.written and len({p.storage for p in tensors}) < len(tensors):
            if self.vm.is_caught((RuntimeError,)):
                raise Uncapturable("the model catches the error for operands that overlap")
        if operator.returns_view and name != "to":
            results = self._make_views(operator, values, tensors[0], flags[0])
        else:
            is_copy = name == "clone" or (
                name == "to" and self._get_dtype(arguments, source) == tensors[0].dtype
            )
            computed = (
                self._record_copy(values["self"], self._move(values, arguments))
                if is_copy
                else self.translator.compute(operator, values)
            )
            if name == "embedding_renorm":  # it is idempotent, so the weight is not state
                self.vm.initial_reads.pop((id(tensors[0].storage), None), None)
            if operator.written:
                return self._write_results(operator, arguments, computed)
            is_dense = layout.has_contiguous_result(operator, arguments, all(flags))
            tags = () if is_dense else (UNKNOWN_LAYOUT,)
            results = [
                self._allocate_possible_view(value, tensors)
                if name in _MAY_ALIAS and (operator.returns_list or len(tensors) == 1)
                else self.memory.allocate(value, tags)
                for value in computed
            ]
        return (
            tuple(results)
            if operator.returns_list or len(results) > 1
            else results[0]
            if results
            else None
        )

    def _read_argument(self, leaf: Value) -> Any:
        if self.vm.is_tensor(leaf):
            return self.memory.read(leaf)
        if is_symbolic_scalar(leaf):
            number = get_number(self.vm, leaf)
            return bool(number) if get_type(leaf) is bool and type(number) is int else number
        return self.vm.concretize(leaf, "is passed to an operator")

    def _is_contiguous(self, proxy: ProxyTensor) -> bool:
        return layout.is_known_contiguous(proxy, self.memory.get_stored(proxy.storage))

    def _get_dtype(self, arguments: dict[str, Value], source: Value) -> torch.dtype:
        return arguments.get("dtype") or self.memory.get_proxy(arguments.get("other", source)).dtype

    def _get_device(self, arguments: dict[str, Value], source: Value) -> torch.device:
        proxy = self.memory.get_proxy(arguments.get("other", source))
        return arguments.get("device") or self.memory.get_stored(proxy.storage).device

    def _move(self, values: dict[str, Any], arguments: dict[str, Value]) -> TensorValue:
        """A copy, possibly on another device, needs no node."""
        value, device = values["self"], self._get_device(arguments, arguments["self"])
        constant = value.constant if value.constant is None else value.constant.to(device)
        return TensorValue(value.term, value.dtype, device, constant)

    def _record_copy(self, source: TensorValue, copy: TensorValue) -> list[TensorValue]:
        tape = self.domain.tape
        return tape.record(IDENTITY, [source], None, [copy]) if tape else [copy]

    def _returns_self(self, name: str, source: Value, arguments: dict[str, Value]) -> bool:
        if "dropout" in name and name != "native_dropout":
            return (
                arguments.get("train") is False or arguments.get("p") in (0, 0.0)
                if not is_symbolic_scalar(arguments.get("p"))
                else False
            )
        proxy = self.memory.get_proxy(source)
        has_format = "channels_last" in str(arguments.get("memory_format"))
        if name == "flatten" and (rank := len(self.memory.read_shape(source))):
            return (arguments["start_dim"] - arguments["end_dim"]) % rank == 0
        if name == "contiguous":
            return not has_format and self._is_contiguous(proxy)
        if name in ("to", "type_as"):
            is_same = self._get_dtype(arguments, source) == proxy.dtype and not arguments.get(
                "copy"
            )
            return (
                is_same
                and not has_format
                and self._get_device(arguments, source) == self._get_device({}, source)
            )
        return name in _RETURN_SELF or (name in ("conj", "real") and not proxy.dtype.is_complex)

    def _make_views(
        self, operator: Operator, values: dict[str, Any], base: ProxyTensor, is_contiguous: bool
    ) -> list[Value]:
        name, memory = operator.short_name, self.memory
        first = next(iter(values))
        is_identity = name in ("alias", "detach", "contiguous")
        if name == "detach" and self.domain.tape is not None:
            return [
                memory.allocate_alias(base, dataclasses.replace(values[first], history=DETACHED))
            ]
        computed = (
            self._record_copy(values[first], values[first])
            if is_identity
            else self.translator.compute(operator, values)
        )
        strides = None
        if name == "view" and not is_contiguous and self.vm.is_caught((RuntimeError,)):
            has_elements = self.vm.decide(expr.ge(expr.product(computed[0].shape), 1))
            if has_elements and self._decide_view(name, base, computed[0]) is None:
                raise Raised(RuntimeError("view size is not compatible with size and stride"))
        if name in _VIEW_OR_COPY and not (is_contiguous and name != "contiguous"):
            if memory.get_site() not in memory.plan.decided and not base.storage.is_pooled:
                is_dense = name == "contiguous" and layout.has_contiguous_result(
                    operator, values, True
                )
                return [self._allocate_possible_view(computed[0], [base], is_dense)]
            if (strides := self._decide_view(name, base, computed[0])) is None:
                return [memory.allocate(computed[0])]
        if name in ("contiguous", "alias", "detach"):
            operator, values = get_operator(aten.alias.default), {"self": None}
        stored = memory.get_stored(base.storage)
        keeps = is_contiguous and layout.keeps_contiguity(
            operator.short_name, values, len(memory.read_shape(base))
        )
        results = []
        for index, value in enumerate(computed):
            view = View(operator, {**values, first: None}, index, stored, value, keeps, strides)
            if base.storage.is_pooled:  # the view's own value holds indices too
                indices = memory.apply_view(view, memory.read_unpooled(base))
                view = View(operator, view.arguments, index, stored, indices, keeps, strides)
            results.append(
                self.vm.heap.register(ProxyTensor(base.storage, value.dtype, (*base.views, view)))
            )
        return results

    def _decide_view(
        self, name: str, base: ProxyTensor, result: TensorValue
    ) -> layout.Strides | None:
        """The strides of the view, or None on a path where PyTorch copies."""
        shape, facts = self.memory.read_shape(base), self.graph.facts
        found = layout.compute_strides(base, self.memory.get_stored(base.storage), facts)
        if found is None:
            raise Uncapturable(
                f"a write depends on whether {name} copies, and the strides are unknown"
            )
        if name in ("contiguous", "ravel"):
            is_view = all(map(self.vm.decide, layout.test_contiguity(shape, found[0], facts)))
            return layout.get_dense_strides(result.shape, facts) if is_view else None
        return layout.find_view_strides(shape, found[0], result.shape, self.vm.decide)

    def _allocate_possible_view(
        self, value: TensorValue, bases: list[ProxyTensor], is_dense: bool = False
    ) -> Value:
        memory = self.memory
        if any(base.storage.is_pooled for base in bases):
            raise Uncapturable("a write depends on whether this operator returns a view")
        shared = [
            t
            for base in bases
            for t in memory.get_stored(base.storage).tags
            if type(t) is Allocation
        ]
        own = Allocation(memory.get_site(), self.vm.heap.clock, depends_on_layout=True)
        result = memory.allocate_shared(
            value, Tags([own, *shared, *[UNKNOWN_LAYOUT] * (not is_dense)])
        )
        result.sources = ()
        return result

    def _write_results(
        self, operator: Operator, arguments: dict[str, Value], computed: list[TensorValue]
    ) -> Value:
        memory = self.memory
        targets = list(iterate_leaves(arguments[name] for name in operator.written))
        for target, value in zip(targets, computed):
            is_output = operator.written[0] != next(iter(arguments))
            shape = memory.read_shape(target)
            if self.graph.facts.same_shape(shape, value.shape):
                memory.write(target, value)
            elif len(shape) != len(value.shape) or (
                # PyTorch resizes an `out` tensor, but writes in place if its shape fits.
                is_output
                and not self.vm.decide(expr.product(map(expr.eq, shape, value.shape, strict=True)))
            ):
                self.rebind(target, memory.allocate(value))
            else:
                for old, new in zip(shape, value.shape):
                    self.graph.facts.require(expr.eq(old, new))
                memory.write(target, value)
        return targets[0] if len(targets) == 1 else tuple(targets)

    def rebind(self, tensor: Value, source: Value) -> Value:
        """Makes ``tensor`` refer to the memory of ``source``. Earlier views keep the old one."""
        source, proxy = self.memory.get_proxy(source), self.memory.adopt(self.vm.resolve(tensor))
        if proxy.sources is not None:
            raise Uncapturable(
                "a tensor that differs by path is given other memory or another shape"
            )
        self.vm.open_for_write(proxy).target = ProxyTensor(
            source.storage, source.dtype, source.views
        )
        self.vm.note_write(proxy.storage)
        return tensor


def _create_leaf(function: Any, args: Any, /, requires_grad: bool, **kwargs: Any) -> Value:
    return function(*args, **kwargs).requires_grad_(requires_grad)


def _has_span(value: Value) -> bool:
    return issubclass(type(value), list | tuple) and Span in map(type, value)
