"""One operator on tensor values: folded, translated by a symbolic, or run as a composite."""

import functools
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from .. import composites
from ..control_flow.graph import LOOP, UNTRANSLATED
from ..control_flow.result import OperatorCall
from ..errors import Unsupported
from ..interpreter.runtime.scalars import get_predicate, make_scalar
from ..interpreter.values import PathEnded, Raised, Uncapturable, Value
from ..shapes import expr, real
from ..shapes.expr import NeedsConstant
from ..shapes.graph import Node, Origin, Term
from ..support import torch_adapter
from ..symbolics import lookup
from ..symbolics.context import Context, Settings, translate, translate_constant
from .kernels import Kernels, ResultType, list_expressions, run_kernel
from .schemas import Operator, get_operator
from .signs import VECTOR_AXES, SignTracker
from .tensors import TensorValue, iterate_leaves, map_leaves

if TYPE_CHECKING:
    from .domain import TorchDomain

# Results of constants up to this size are stored instead of computed.
_MAX_FOLDED_ELEMENTS = 1024
_MAX_COMPOSITE_DEPTH = 12
_OPERATOR_ERRORS = (RuntimeError, IndexError, torch.linalg.LinAlgError)
_PRECONDITION_ERRORS = (*_OPERATOR_ERRORS, AssertionError, ValueError, ZeroDivisionError)
_CAUGHT = "the model catches what {} raises, and the graph cannot"
# These raise on values for which their translations give a result.
_UNCHECKED_DOMAINS = frozenset(
    "one_hot bincount multinomial linalg_solve embedding gather index_select".split()
)
_ACCEPT_EMPTY = frozenset(
    """matmul mm bmm linear softmax log_softmax sum mean cumsum cat stack layer_norm to any all
    zeros_like ones_like new_zeros new_ones flip sort tril triu""".split()
)
_NEVER_FOLDED = re.compile("empty|dequantize|fake_quantize")
_CPU = torch.device("cpu")


class Translator:
    def __init__(self, domain: TorchDomain, settings: Settings) -> None:
        self.domain, self.vm, self.graph, self.settings = (
            domain,
            domain.vm,
            domain.vm.graph,
            settings,
        )
        self.kernels = Kernels(self.graph)
        self._constants: dict[Any, Term] = {}
        self._composites: list[str] = []
        self._signs: SignTracker | None = None

    def get_term(self, value: TensorValue) -> Term:
        """Equal constants share one term."""
        if value.term is None:
            tensor = value.constant.resolve_conj().resolve_neg()  # type: ignore[union-attr]
            tensor = tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
            raw: Any = tensor.flatten().view(torch.uint8).numpy() if tensor.numel() else b""
            key = tensor.dtype, tuple(tensor.shape), hashlib.blake2b(raw).digest()
            if key not in self._constants:
                self._constants[key] = translate_constant(self.graph, self.settings, tensor, None)
            value.term = self._constants[key]
        return value.term

    def apply(self, overload: Any, *args: Any) -> TensorValue:
        operator = get_operator(overload)
        return self.compute(operator, operator.bind(args, {}))[0]

    def compute(self, operator: Operator, arguments: dict[str, Any]) -> list[TensorValue]:
        """``arguments`` hold tensor values, expressions, literals and lists of them."""
        if operator.short_name in VECTOR_AXES and self._signs is None:
            self._signs = SignTracker(self)
        if self._signs is None:
            results = self._compute_values(operator, arguments)
        else:
            results = self._signs.compute(operator, arguments, self._compute_values)
        tape = self.domain.tape
        is_recorded = tape is not None and not self._composites
        return tape.record_operator(operator, arguments, results) if is_recorded else results  # type: ignore[union-attr]

    def _compute_values(self, operator: Operator, arguments: dict[str, Any]) -> list[TensorValue]:
        leaves = list(iterate_leaves(arguments.values()))
        tensors = [leaf for leaf in leaves if type(leaf) is TensorValue]
        devices = (tensor.device for tensor in tensors if tensor.device != _CPU)
        device = arguments.get("device") or next(
            devices, _CPU if tensors else self.domain.default_device
        )
        is_constant = all(t.constant is not None for t in tensors) and not any(
            map(expr.is_symbolic, leaves)
        )
        is_seeded = False
        if operator.draws_random_numbers(arguments):
            is_seeded = self.domain.take_seeded_draw(arguments.get("generator"), is_constant)
            is_constant &= is_seeded
        is_overridden = operator.symbolic or lookup.users(operator.name, self.settings.opset)
        constants = None
        if is_constant and not is_overridden and not _NEVER_FOLDED.search(operator.name):
            constants = self._fold(operator, arguments)
            if is_seeded or all(tensor.numel() <= _MAX_FOLDED_ELEMENTS for tensor in constants):
                return [TensorValue(None, t.dtype, t.device, t) for t in constants]
            types = [ResultType(tensor.dtype, tensor.dim()) for tensor in constants]
        else:
            types = self.kernels.infer_types(operator, arguments)
        outputs = list(arguments)[operator.positional_count :]
        given = {
            n: v for n, v in arguments.items() if n not in operator.written or n not in outputs
        }
        try:
            terms = self._translate_checked(operator, given, arguments, types)
        except Unsupported as problem:
            if constants is not None:
                return [TensorValue(None, t.dtype, t.device, t) for t in constants]
            if self._composites:
                raise Raised(problem) from None
            terms = self.add_untranslated(operator.name, str(problem), tensors, types)
        folded: Sequence[Value] = constants or [None] * len(types)
        return [TensorValue(term, t.dtype, device, c) for term, t, c in zip(terms, types, folded)]

    def _fold(self, operator: Operator, arguments: dict[str, Any]) -> Sequence[torch.Tensor]:
        def read_constant(name: str, leaf: Any) -> Any:
            if type(leaf) is not TensorValue:
                return leaf
            # Normalisation updates its running statistics, though no schema says so.
            is_written = name in operator.written or name.startswith("running")
            return leaf.constant.clone() if is_written else leaf.constant  # type: ignore[union-attr]

        if operator.short_name == "view" and "size" in arguments:  # the proxy knows the strides
            operator = get_operator(torch.ops.aten.reshape.default)
        values = {
            n: map_leaves(functools.partial(read_constant, n), v) for n, v in arguments.items()
        }  # type: ignore[misc]
        try:
            result = run_kernel(operator, values)
        except Exception as error:  # the kernel may be the user's
            raise Raised(error.with_traceback(None)) from None
        written = [values[name] for name in operator.written]
        tensors = torch_adapter.tensors_in(written if result is None else result)
        if not tensors and result is not None and not operator.returns_list:
            raise Uncapturable(f"{operator.name} returns no tensor")
        return tensors

    def add_untranslated(
        self,
        name: str,
        reason: str,
        inputs: Sequence[TensorValue],
        types: Sequence[ResultType | Term],
    ) -> list[Term]:
        """Placeholders, which are an error only if an output turns out to need them."""
        graph = self.graph
        terms = [
            t
            if isinstance(t, Term)
            else graph.create_term(
                self.settings.get_type(t.dtype), [*[None] * t.rank, *[2] * t.dtype.is_complex]
            )
            for t in types
        ]
        attributes = {"name": name, "reason": reason, "location": self.vm.frame.locate()}
        given = tuple(value.term for value in inputs if value.term is not None)
        return list(graph.attach(Node(UNTRANSLATED, given, attributes, graph.origin), terms))

    def _translate_checked(
        self,
        operator: Operator,
        given: dict[str, Any],
        arguments: dict[str, Any],
        types: list[ResultType],
    ) -> list[Term]:
        """Where the model catches the operator's error, its preconditions are runtime checks."""
        vm, graph = self.vm, self.graph
        if self._composites:
            return self._translate(operator, given, types)
        location = vm.frame.locate()
        graph.origin = Origin(vm.frame.module, str(location))
        is_caught = vm.is_caught(_OPERATOR_ERRORS)
        graph.preconditions, graph.is_contradicted = [] if is_caught else None, False
        try:
            terms = self._translate(operator, given, types)
        finally:
            preconditions, graph.preconditions = graph.preconditions, None
        if graph.is_contradicted and list_expressions(arguments):
            if (error := self.kernels.find_error(operator, arguments)) is not None:
                raise Raised(error)
        if preconditions is not None:
            preconditions += self._list_domain_tests(operator, given, terms)
            for test in dict.fromkeys(preconditions):
                fails = vm.conditions.negate(get_predicate(vm.express_truth(test)))
                vm.end_path(_CAUGHT.format(operator.name), fails)
        recorded = {n: map_leaves(self._read_term, value) for n, value in given.items()}
        overload = (
            getattr(torch.ops.aten, operator.short_name, None)
            if operator.name.startswith("aten")
            else operator.function
        )
        graph.records.append(
            OperatorCall(operator.name, overload, recorded, tuple(terms), location)
        )
        return terms

    def _list_domain_tests(
        self, operator: Operator, given: dict[str, Any], terms: list[Term]
    ) -> list[Any]:
        """What the shape rules do not state: kernels reject empty tensors, indices and matrices."""
        if operator.returns_view or (
            operator.is_pointwise and not operator.name.endswith(("divide", "remainder"))
        ):
            return []
        g = Context(self.graph, self.settings, [])
        tensors = [x for x in iterate_leaves(given.values()) if type(x) is TensorValue]
        name = operator.short_name
        may_overflow = name in ("full", "fill", "full_like", "new_full", "masked_fill") and any(
            expr.is_symbolic(given.get(key)) for key in ("value", "fill_value")
        )
        if name in _UNCHECKED_DOMAINS or may_overflow:
            raise Uncapturable(_CAUGHT.format(operator.name))
        tests = [expr.ge(dim, 1) for x in tensors for dim in x.shape if name not in _ACCEPT_EMPTY]
        if (
            name.startswith(("linalg", "cholesky", "inverse"))
            and terms[0].dtype.is_floating_point()
        ):
            spread = g.reduce("ReduceSum", g.op("Sub", terms[0], terms[0]), range(terms[0].rank))
            tests.append(self.graph.item(g.op("Equal", spread, 0)))  # type: ignore[arg-type]
        indexed = any(
            not tensor.dtype.is_floating_point and tensor.constant is None for tensor in tensors[1:]
        )
        if indexed and not name.startswith(("cat", "stack", "where", "masked", "scaled_dot")):
            self.domain.note_limit(_CAUGHT.format(operator.name))
        return tests

    def _read_term(self, leaf: Any) -> Any:
        return self.get_term(leaf) if type(leaf) is TensorValue else leaf

    def _translate(
        self, operator: Operator, given: dict[str, Any], types: list[ResultType]
    ) -> list[Term]:
        problems: list[Exception] = []
        for attempt in self._list_attempts(operator, given, types, problems):
            try:
                return attempt()
            except (Unsupported, NeedsConstant) as problem:
                problems.append(problem)
        reasons = [str(p) for p in problems if isinstance(p, Unsupported) and str(p)]
        needs = [p.value for p in problems if isinstance(p, NeedsConstant)]
        if needs and not any("opset" in reason for reason in reasons):
            return self._translate(operator, self._specialize(operator, given, needs[0]), types)
        reasons.sort(key=lambda reason: "opset" not in reason)
        raise Unsupported(next(iter(reasons), "there is no translation for it"))

    def _list_attempts(
        self,
        operator: Operator,
        given: dict[str, Any],
        types: list[ResultType],
        problems: list[Exception],
    ) -> Iterator[Callable[[], list[Term]]]:
        name, opset = operator.name, self.settings.opset

        def use_symbolic(symbolic: Any) -> list[Callable[[], list[Term]]]:
            return [lambda: self._run_symbolic(symbolic, given, types)] if symbolic else []

        if users := operator.symbolic or lookup.users(name, opset):
            yield from use_symbolic(users)
            return
        dtypes = [
            x.dtype
            for x in (*iterate_leaves(given.values()), *types)
            if type(x) in (TensorValue, ResultType)
        ]
        is_complex = any(dtype.is_complex for dtype in dtypes) and not name.startswith(
            "aten::view_as_"
        )
        if is_complex:
            form = composites.find_complex(name, operator.function, types[0].dtype)
        else:
            yield from use_symbolic(lookup.own(name, opset))
            form = composites.find(name)
        if form is not None:
            yield lambda: self._run_composite(name, form, given, None, types)
        if not problems:
            if (general := torch_adapter.python_implementation(operator.function)) is not None:
                yield lambda: self._run_composite(
                    name, general, given, operator.positional_count, types
                )
            yield from use_symbolic(None if is_complex else lookup.stock(name, opset))

    def _run_symbolic(
        self, symbolic: Any, given: dict[str, Any], types: list[ResultType]
    ) -> list[Term]:
        try:
            arguments = {name: map_leaves(self._read_term, value) for name, value in given.items()}
        except TypeError as error:  # a dtype that ONNX lacks
            raise Unsupported(str(error)) from None
        return translate(self.graph, self.settings, symbolic, arguments, types)

    def _specialize(self, operator: Operator, given: dict[str, Any], needed: Any) -> dict[str, Any]:
        """Makes constant what the translation needs as an attribute."""
        usage = f"must be a constant for {operator.name}"

        def fix_number(leaf: Any) -> Any:
            is_needed = expr.is_symbolic(leaf) and leaf.symbols & needed.symbols
            return self.vm.concretize_number(leaf, usage) if is_needed else leaf

        def fix_shape(leaf: Any) -> Any:
            if type(leaf) is not TensorValue or not expr.symbols_of(leaf.shape) & needed.symbols:
                return leaf
            term = Term(leaf.term.dtype, tuple(map(fix_number, leaf.term.shape)))
            return TensorValue(
                self.graph.add_node("Identity", [leaf.term], term), leaf.dtype, leaf.device
            )

        for fix_leaf in (fix_number, fix_shape):
            fixed = {name: map_leaves(fix_leaf, value) for name, value in given.items()}
            if any(
                a is not b for a, b in zip(*(iterate_leaves(x.values()) for x in (fixed, given)))
            ):
                return fixed
        raise Unsupported(f"a size {usage}")

    def _run_composite(
        self,
        name: str,
        form: Any,
        given: dict[str, Any],
        positional_count: int | None,
        types: list[ResultType],
    ) -> list[Term]:
        """``form`` takes one mapping of the arguments, unless there is a ``positional_count``."""
        vm, graph = self.vm, self.graph
        if self._composites.count(name) > 1 or len(self._composites) > _MAX_COMPOSITE_DEPTH:
            raise Unsupported
        checkpoint, condition = graph.create_checkpoint(), graph.condition
        self._composites.append(name)
        try:
            with vm.enter_helper() as raised:
                values = {n: map_leaves(self._wrap_leaf, value) for n, value in given.items()}
                items = list(values.items())
                args = (
                    [values]
                    if positional_count is None
                    else [v for _, v in items[:positional_count]]
                )
                kwargs = {n: v for n, v in items[positional_count or len(items) :] if v is not None}
                try:
                    results = vm.resolve(
                        vm.call(_run_and_cast, (form, args, kwargs, [t.dtype for t in types]))
                    )
                    terms = [self.get_term(self.domain.memory.read(x)) for x in results]
                except PathEnded:
                    terms = None
                returned = graph.condition
        finally:
            self._composites.pop()
        if terms is None or any(
            term.rank != t.rank + t.dtype.is_complex for term, t in zip(terms, types)
        ):
            reasons = [
                node.attrs["failure"].reason
                for node, _ in graph.nodes[checkpoint.lengths[0] :]
                if "failure" in node.attrs
            ]
            reasons += [
                str(s.stack[0])
                for cls, s in raised
                if cls is Unsupported and type(s.stack[0]) is cls
            ]
            graph.roll_back(checkpoint)
            graph.set_condition(condition)
            raise Unsupported(next(iter(reasons), ""))
        if any(node.op == LOOP for node, _ in graph.nodes[checkpoint.lengths[0] :]):
            self.settings.looped_operators.add(self._composites[0] if self._composites else name)
        for cls, state in raised:
            graph.set_condition(state.condition)
            is_precondition = (
                issubclass(cls, _PRECONDITION_ERRORS) and cls is not NotImplementedError
            )
            if is_precondition and (self._composites or not vm.is_caught(_OPERATOR_ERRORS)):
                graph.end_path(state.condition)
            else:
                vm.add_failure(
                    _CAUGHT.format(name) if is_precondition else f"{name} has no translation there"
                )
        graph.set_condition(returned)
        # A composite may leave out the results that only autograd uses.
        missing = types[len(terms) :]
        return terms + (
            self.add_untranslated(name, "one result has no translation", [], missing)
            if missing
            else []
        )

    def _wrap_leaf(self, leaf: Any) -> Value:
        if type(leaf) is TensorValue:
            return self.domain.memory.allocate(leaf, leaf.tags)
        return (
            make_scalar(leaf, float if real.is_real(leaf) else int)
            if expr.is_symbolic(leaf)
            else leaf
        )


def _run_and_cast(form: Any, args: Any, kwargs: Any, dtypes: list[torch.dtype]) -> tuple[Any, ...]:
    """Interpreted."""
    results = form(*args, **kwargs)
    results = [results] if isinstance(results, torch.Tensor) else results
    tensors = [result for result in results if isinstance(result, torch.Tensor)]
    return tuple([tensor.to(dtype) for tensor, dtype in zip(tensors, dtypes)])
