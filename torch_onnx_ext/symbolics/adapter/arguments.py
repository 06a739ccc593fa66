"""Converts the inputs of a TorchScript node to the arguments that a translation takes."""

import functools
from collections.abc import Sequence
from typing import Any

from ...errors import Unsupported
from ...passes.builder import Builder
from ...shapes.expr import Dim, ge
from ...shapes.graph import DType, Term
from ...support import torch_adapter
from .inference import JitValue, ShapeInference

_INTEGER_DTYPES = (DType.INT64, DType.INT32, DType.INT16, DType.INT8, DType.UINT8)

# A translation may specialize on a small constant, such as a positive divisor.
_MAX_INLINED_ELEMENTS = 16


class ArgumentReader:
    """``parameters`` collects the TorchScript values that the translation may read.

    Each size that is not provably static becomes a symbol of ``builder``, so that the translation
    computes it from the node's own inputs.
    """

    def __init__(self, inference: ShapeInference) -> None:
        self.builder = Builder(inference.builder.opset)
        self.parameters: dict[JitValue, Term] = {}
        self._inference, self._facts = inference, inference.builder.facts
        self._local_dims: dict[Dim, Dim] = {}

    def bind_arguments(
        self, name: str, original_inputs: Sequence[JitValue], inputs: Sequence[JitValue]
    ) -> dict[str, Any]:
        """The arguments by their names in the schema of the matching overload."""
        list_flags = tuple(value.type().kind() == "ListType" for value in original_inputs)
        readers = {
            "Tensor": self.read_tensor,
            "List[Tensor]": self._read_tensor_list,
            "int": self._read_integer,
            "Optional[int]": self._read_integer,
            "List[int]": self._read_integer_list,
            "number": self._read_number,
            "Optional[float]": self._read_number,
            "str": self._read_constant,
        }
        for signature in _find_signatures(name, list_flags):
            if all(type_name in readers for type_name in signature.values()):
                return {
                    parameter: None if value.node().mustBeNone() else readers[type_name](value)
                    for (parameter, type_name), value in zip(signature.items(), inputs)
                }
        raise Unsupported(f"no overload of {name} matches the inputs")

    def read_tensor(self, value: JitValue) -> Term:
        if value not in self.parameters:
            term = self._inference.infer_term(value)
            if term.dtype is None or term.shape is None or term.container is not None:
                raise Unsupported("an input is not a tensor of known dtype and rank")
            if term.small_array(_MAX_INLINED_ELEMENTS) is not None:
                return self.builder.initializer(term.tensor)
            shape = [self._localize_size(dim) for dim in term.shape]
            self.parameters[value] = self.builder.param(term.dtype, shape)
        return self.parameters[value]

    def _localize_size(self, dim: Dim) -> Dim:
        dim = self._facts.simplify(dim)
        if not isinstance(dim, int) and dim not in self._local_dims:
            self._local_dims[dim] = self.builder.symbols.fresh("size")
        return self._local_dims.get(dim, dim)

    def _read_tensor_list(self, value: JitValue) -> list[Term]:
        if value.node().kind() != "prim::ListConstruct":
            raise Unsupported("the length of an input list is not fixed")
        return [self.read_tensor(item) for item in value.node().inputs()]

    def _read_constant(self, value: JitValue) -> Any:
        if value.node().kind() != "onnx::Constant":
            raise Unsupported("an argument is not a constant")
        return torch_adapter.get_node_attribute(value.node(), "value")

    def _read_number(self, value: JitValue) -> float:
        return self._read_constant(value).item()

    def _read_integer(self, value: JitValue) -> Dim:
        integers = self._read_elements(value)
        if len(integers) != 1:
            raise Unsupported(f"an int argument has {len(integers)} elements")
        return integers[0]

    def _read_integer_list(self, value: JitValue) -> list[Dim]:
        if value.node().kind() == "prim::ListConstruct":
            return [self._read_integer(item) for item in value.node().inputs()]
        return self._read_elements(value)

    def _read_elements(self, value: JitValue) -> list[Dim]:
        term = self._inference.infer_term(value)
        if term.shape is None or term.rank > 1 or not isinstance(term.numel, int):
            raise Unsupported("an int argument has no static shape")
        if term.numel and term.dtype not in _INTEGER_DTYPES:
            raise Unsupported(f"an int argument has dtype {term.dtype}")
        return [self._read_element(value, term, index) for index in range(term.numel)]

    def _read_element(self, value: JitValue, term: Term, index: int) -> Any:
        known = None if term.data is None else self._facts.simplify(term.data.flat[index])
        if isinstance(known, int):
            return known
        if known in self._local_dims:
            return self._local_dims[known]
        builder, source = self.builder, self.read_tensor(value)
        if source.rank:
            source = builder.op("Gather", source, builder.constant(index, DType.INT64), axis=0)
        element: Any = builder.item(source)
        if known is not None:
            self._local_dims[known] = element
            if self._facts.at_least(known, 0):
                builder.facts.assume(ge(element, 0))
        return element


@functools.cache
def _find_signatures(name: str, list_flags: tuple[bool, ...]) -> list[dict[str, str]]:
    """The overloads whose list parameters match ``list_flags``, the most general first.

    PyTorch has converted numbers to tensors by now, so a node no longer identifies its overload.
    A tensor parameter accepts both.
    """
    signatures = [
        signature
        for signature in torch_adapter.get_signatures(name)
        if tuple(type_name.startswith("List") for type_name in signature.values()) == list_flags
    ]
    return sorted(
        signatures, key=lambda signature: [*signature.values()].count("Tensor"), reverse=True
    )
