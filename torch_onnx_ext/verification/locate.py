"""Finds the first operator whose translation differs from PyTorch on the same arguments."""

import inspect
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

from .. import files
from ..control_flow.result import CaptureResult, OperatorCall
from ..errors import ExportError
from ..passes.write import write_graph
from ..runtimes import SessionError
from ..runtimes.native import NativeSession
from ..shapes import expr, real
from ..shapes.expr import Atom
from ..shapes.graph import Body, Node, Term
from ..signature.example import Example
from ..signature.interception import CallInterceptor
from ..support import torch_adapter
from .compare import Tolerance, Verdict, compare_tensors
from .perturbation import PerturbedRuns
from .supervision import RunAbandoned, Supervisor

# The probe graph is run once for this many calls, which bounds the tensors held at a time.
_CALLS_PER_RUN = 64


def describe_entry_point(model: Any) -> list[str]:
    code = getattr(inspect.unwrap(getattr(model, "forward", model)), "__code__", None)
    return [] if code is None else [f"  in {code.co_filename}:{code.co_firstlineno}"]


def describe_first_difference(
    capture: CaptureResult,
    model: ir.Model,
    example: Example,
    feed: Mapping[str, torch.Tensor],
    tolerance: Tolerance,
) -> list[str]:
    """Lines for the error message; none if no single operator is at fault."""
    if not capture.operator_calls:
        return []
    probe = _Probe(capture, example, feed)
    with tempfile.TemporaryDirectory() as directory:
        try:
            for call in probe.iterate_calls(model.opset_imports, directory):
                if difference := probe.compare_call(call, tolerance):
                    module = call.location.module.strip("/").replace("/", ".") or "the model"
                    return [
                        f"The first operator to differ is {call.name} in {module}, on inputs "
                        f"{probe.format_input_shapes(call)}: its result {difference}.",
                        *call.location.format_lines(),
                    ]
        except SessionError, ExportError:  # onnxruntime's own message names the failing node
            return []
    return []


def _is_random(overload: object) -> bool:
    """Attention carries the tag for its dropout, which is normally off."""
    names: list[str] = getattr(
        overload, "overloads", list
    )()  # it may be the packet of all overloads
    variants = [overload, *(getattr(overload, name) for name in names)]
    is_tagged = any(torch.Tag.nondeterministic_seeded in getattr(v, "tags", ()) for v in variants)
    return is_tagged and "attention" not in str(overload)


def _flatten(values: Sequence[object]) -> Iterator[Any]:
    for value in values:
        yield from _flatten(value) if isinstance(value, list | tuple) else (value,)


class _Probe:
    """The graph with the arguments and results of every call as its outputs."""

    def __init__(
        self, capture: CaptureResult, example: Example, feed: Mapping[str, torch.Tensor]
    ) -> None:
        self._capture, self._feed = capture, feed
        self._sizes = example.sizes_of([feed[item.name] for item in example.inputs])
        self._values: dict[Term, torch.Tensor] = {}
        # The graph stores these as real tensors.
        self._complex_terms = {
            term
            for term, item in zip(capture.body.params, example.inputs)
            if item.value.is_complex()
        }

    def iterate_calls(self, opsets: Mapping[str, int], directory: str) -> Iterator[OperatorCall]:
        """Each call, while the values of its terms are loaded."""
        body, symbols = self._capture.body, self._capture.symbols
        terms = [(call, self._list_terms(call)) for call in self._capture.operator_calls]
        terms = [
            (call, needed)
            for call, needed in terms
            if callable(call.overload) and not _is_random(call.overload)
            if needed and all(term.container is None for term in needed)
        ]
        outputs = list(dict.fromkeys(term for _, needed in terms for term in needed))
        if not outputs:
            return
        names = {term: f"probe {index}" for index, term in enumerate(outputs)}
        schedule: Any = body.schedule and [step for step in body.schedule if isinstance(step, Node)]
        probe_body = Body(body.params, outputs, body.facts, schedule=schedule)
        graph = write_graph(probe_body, symbols, opsets[""], list(names.values()))
        model = files.as_model(graph, opsets[""], opsets)
        session = NativeSession(
            files.write(model, os.path.join(directory, "probe.onnx"), True), False
        )
        for start in range(0, len(terms), _CALLS_PER_RUN):
            batch = terms[start : start + _CALLS_PER_RUN]
            fetched = list(dict.fromkeys(term for _, needed in batch for term in needed))
            self._values = dict(zip(fetched, session.run(self._feed, [names[t] for t in fetched])))
            yield from (call for call, _ in batch)

    def _list_terms(self, call: OperatorCall) -> list[Term]:
        """Empty if the graph cannot give the value of some symbol in the arguments."""
        symbols, leaves = self._capture.symbols, list(_flatten([*call.arguments.values()]))
        unknown = sorted(expr.symbols_of(leaves) - self._sizes.keys(), key=repr)
        if not all(atom in symbols.value_of or atom in symbols.axis_of for atom in unknown):
            return []
        leaves += [*call.results, *map(symbols.source, unknown)]
        return [leaf for leaf in leaves if isinstance(leaf, Term)]

    def _read_symbol(self, atom: Atom) -> int | float:
        symbols = self._capture.symbols
        if atom in self._sizes:
            return self._sizes[atom]
        tensor = self._values[symbols.source(atom)]
        return tensor.item() if atom in symbols.value_of else tensor.size(symbols.axis_of[atom][1])

    def _evaluate(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self._evaluate, argument))
        if isinstance(argument, Term):
            tensor = self._values[argument].clone()  # the operator may write to it
            return torch.view_as_complex(tensor) if argument in self._complex_terms else tensor
        if expr.is_symbolic(argument):
            value = real.evaluate(argument, {s: self._read_symbol(s) for s in argument.symbols})
            return float(value) if real.is_real(argument) else int(value)
        return argument

    def _run_call(self, call: OperatorCall, mode: CallInterceptor) -> Sequence[torch.Tensor]:
        """No results if PyTorch rejects the arguments."""
        overload: Any = call.overload
        try:
            arguments = {name: self._evaluate(value) for name, value in call.arguments.items()}
            with torch.no_grad(), mode:
                return torch_adapter.tensors_in(overload(**arguments))
        except Exception, RunAbandoned:  # the operator may be the user's own
            return ()

    def compare_call(self, call: OperatorCall, tolerance: Tolerance) -> str | None:
        results = self._run_call(call, Supervisor(call_limit=1))
        perturbed = PerturbedRuns(lambda mode: self._run_call(call, mode))
        for index, (term, expected) in enumerate(zip(call.results, results)):
            if term not in self._values:
                continue
            if expected.is_complex():
                self._complex_terms.add(term)
            comparison = compare_tensors(
                self._values[term], expected, tolerance, perturbed.iterate_results(index)
            )
            if comparison.verdict is Verdict.DIFFERENT:
                return comparison.description
        return None

    def format_input_shapes(self, call: OperatorCall) -> str:
        terms = (leaf for leaf in _flatten([*call.arguments.values()]) if isinstance(leaf, Term))
        return ", ".join(str(list(self._values[term].shape)) for term in terms)
