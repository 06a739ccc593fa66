"""The arguments of one export, checked before anything runs."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx
import onnx_ir as ir
import torch

from .. import files
from ..errors import ArgumentError
from ..passes.opsets import ir_version
from ..runtimes import Runtime, find_runtime
from ..shapes.schemas import NEWEST_OPSET
from ..signature.example import Example, axis_names, describe_unknown_key
from ..support import runtime, torch_adapter
from ..symbolics.lookup import OLDEST_OPSET
from ..verification.compare import FLOAT_DTYPES
from ..verification.dependence import find_random_outputs


@functools.cache
def runtime_has_opset(opset: int) -> bool:
    value = onnx.helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, [])
    graph = onnx.helper.make_graph([], "empty", [value], [value])
    imports = [onnx.helper.make_opsetid("", opset)]
    try:
        runtime.open_session(
            onnx.helper.make_model(
                graph, opset_imports=imports, ir_version=ir_version(opset)
            ).SerializeToString()
        )
    except runtime.ERRORS:
        return False
    return True


@dataclass
class Request:
    model: Any
    args: Any = ()
    f: Any = None
    # torch.onnx.export's own
    kwargs: Mapping[str, Any] | None = None
    verbose: bool | None = None
    input_names: Sequence[str] | None = None
    output_names: Sequence[str] | None = None
    opset_version: int | None = None
    dynamo: bool | None = None
    external_data: bool | None = None
    dynamic_shapes: Any = None
    optimize: bool = True
    verify: bool = True
    export_params: bool = True
    keep_initializers_as_inputs: bool | None = False
    dynamic_axes: Mapping[str, Any] | None = None
    training: Any = None
    operator_export_type: Any = torch.onnx.OperatorExportTypes.ONNX
    do_constant_folding: bool = True
    custom_opsets: Mapping[str, int] | None = None
    export_modules_as_functions: Any = False
    autograd_inlining: bool = True
    # torch_onnx_ext.export's
    check_inputs: Sequence[Any] = ()
    rtol: float | None = None
    atol: float | None = None
    strict: bool = True
    state_as_io: bool = False
    max_traces: int = 64
    dtype: torch.dtype | None = None
    runtime: str = "onnxruntime"
    target: str = "onnx"
    verifying_runtime: Runtime = field(init=False)
    example: Example = field(init=False)
    # Lines for the export's one warning.
    warnings: list[str] = field(init=False, default_factory=list)
    _warns_of_training: bool = field(init=False, default=False)

    def __post_init__(self) -> None:
        self.model = torch_adapter.uncompiled(self.model)
        if not callable(self.model):
            raise ArgumentError(
                f"the model must be a module or a function, not {type(self.model).__name__}"
            )
        if isinstance(self.model, torch.nn.DataParallel):
            self.model = self.model.module
        self._check_weights()
        files.check_destination(self.f)
        self._choose_training_mode()
        self._check_options()
        self.verifying_runtime = find_runtime(self.runtime)
        names, shapes = list(self.input_names or ()), self.dynamic_shapes
        if hasattr(shapes, "dynamic_shapes"):  # a ShapesCollection or AdditionalInputs
            shapes = shapes.dynamic_shapes(self.model, self.args, self.kwargs)
        self.example = example = Example.of(
            self.model, self.args, self.kwargs, names, self.dynamo is False, shapes
        )
        self._warn_of_input_names(names)
        if clash := {item.name for item in example.inputs if item.name in names} & set(
            self.output_names or ()
        ):
            raise ArgumentError(f"{clash.pop()!r} names both an input and an output")
        self.check_inputs = list(self.check_inputs or ())
        # A number inside an argument may yet turn out to be data.
        check_values = convert_check_inputs(example, self.check_inputs, self.kwargs, max_depth=1)
        if shapes:
            example.declare_shapes(shapes)
        elif self.dynamic_axes:
            example.declare_axes(self.dynamic_axes)
        else:
            example.declare_from(check_values)
        self._check_shapes_of_checks(check_values)

    def _choose_training_mode(self) -> None:
        """PyTorch's default exporter keeps a submodule of an eval model in training mode."""
        if self.training is None:
            is_preserved = self.dynamo is None and bool(self.find_training_submodules())
            modes = torch.onnx.TrainingMode
            self.training = modes.PRESERVE if is_preserved else modes.EVAL
            self._warns_of_training = is_preserved

    def find_training_submodules(self) -> dict[str, torch.nn.Module]:
        """Those in training mode inside a model in eval mode."""
        if not isinstance(self.model, torch.nn.Module) or getattr(self.model, "training", True):
            return {}
        return {n: m for n, m in self.model.named_modules() if getattr(m, "training", False)}

    def describe_training_submodules(self, model: ir.Model) -> list[str]:
        """A warning, if their mode shows in the file."""
        modules = self.find_training_submodules() if self._warns_of_training else {}
        has_statistics = any(getattr(m, "track_running_stats", False) for m in modules.values())
        if not (has_statistics or (modules and find_random_outputs(model).values)):
            return []
        names = [name for name in modules if name.rpartition(".")[0] not in modules]
        return [
            f"The model is in eval mode, but the file keeps the training mode of the submodules "
            f"{', '.join(names)}, with their dropout or batch statistics. Call model.eval() "
            "before the export to switch that off."
        ]

    def _warn_of_input_names(self, names: Sequence[str]) -> None:
        inputs = self.example.inputs
        if unused := names[len(inputs) :]:
            self.warnings.append(
                f"input_names has {len(names)} names for {len(inputs)} inputs; "
                f"not used: {', '.join(unused)}."
            )
        own_names = [".".join(map(str, item.path)) for item in inputs]
        keywords = own_names[
            sum(
                i.path[0] in list(self.example.arguments)[: self.example.positional] for i in inputs
            ) :
        ]
        if swapped := [
            f"the argument {own} is named {item.name}"
            for item, own in zip(inputs, own_names)
            if item.name != own and item.name in keywords
        ]:
            order = "the signature" if self.dynamo is False else "the call"
            self.warnings.append(
                f"input_names are assigned in the order of {order}, so {', and '.join(swapped)}."
            )

    def _check_weights(self) -> None:
        named = self.model.named_parameters() if isinstance(self.model, torch.nn.Module) else ()
        for name, weight in named:
            if torch.nn.parameter.is_lazy(weight):
                raise ArgumentError(f"{name} is still lazy; call the model once before the export")

    def _check_options(self) -> None:
        opset = self.opset
        if not isinstance(opset, int) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
            raise ArgumentError(
                f"opset_version must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset!r}"
            )
        if self.verify and not runtime_has_opset(opset):
            raise ArgumentError(
                f"this onnxruntime cannot run opset {opset}; "
                "choose a lower one, or pass verify=False"
            )
        for option in ("input_names", "output_names"):
            names = getattr(self, option) or ()
            if isinstance(names, str) or not all(isinstance(name, str) and name for name in names):
                raise ArgumentError(f"{option} must be a list of strings, not {names!r}")
            if len(set(names)) < len(names):
                raise ArgumentError(f"{option} has a name twice: {list(names)}")
        if self.dynamic_axes is not None and not isinstance(self.dynamic_axes, Mapping):
            raise ArgumentError("dynamic_axes must be a dict from input and output names to axes")
        if not isinstance(self.training, torch.onnx.TrainingMode):
            raise ArgumentError(
                f"training must be a torch.onnx.TrainingMode, not {self.training!r}"
            )
        if self.target not in ("onnx", "onnxruntime"):
            raise ArgumentError(f"target must be 'onnx' or 'onnxruntime', not {self.target!r}")
        if self.target != "onnx" and not (self.optimize and opset >= 13):
            raise ArgumentError("target='onnxruntime' needs optimize=True and opset 13 or later")
        if self.dtype not in (None, *FLOAT_DTYPES):
            raise ArgumentError(
                f"dtype must be torch.float32, torch.float16 or torch.bfloat16, not {self.dtype!r}"
            )
        if self.dtype is not None and self.has_replaceable_weights:
            raise ArgumentError(
                "dtype converts the weights, so it needs optimize=True, export_params=True and "
                "keep_initializers_as_inputs=False"
            )
        if self.dtype == torch.bfloat16 and opset < 13:
            raise ArgumentError(
                f"dtype=torch.bfloat16 needs opset 13, and opset_version is {opset}"
            )
        if any(value is not None and not value >= 0 for value in (self.rtol, self.atol)):
            raise ArgumentError("rtol and atol must not be negative")

    def _check_shapes_of_checks(self, check_values: list[list[torch.Tensor]]) -> None:
        for values in check_values:
            for item, value in zip(self.example.inputs, values):
                static = all(a == b for a, b in zip(item.dims, value.shape) if isinstance(a, int))
                if value.dim() != item.value.dim() or value.dtype != item.value.dtype or not static:
                    raise ArgumentError(
                        f"check_inputs give {item.name} as {value.dtype}{list(value.shape)}, which "
                        f"differs from the example's {item.value.dtype}{list(item.value.shape)} "
                        "in more than its dynamic axes"
                    )

    @property
    def checks(self) -> list[list[torch.Tensor]]:
        return convert_check_inputs(self.example, self.check_inputs, self.kwargs)

    @property
    def opset(self) -> int:
        return torch_adapter.default_opset() if self.opset_version is None else self.opset_version

    @property
    def is_training(self) -> bool | None:
        """None keeps each module's own mode."""
        return {"EVAL": False, "TRAINING": True}.get(self.training.name)

    @property
    def exposes_weights(self) -> bool:
        """Whether the weights are inputs of the file."""
        return bool(self.keep_initializers_as_inputs) or not self.export_params

    @property
    def has_replaceable_weights(self) -> bool:
        """If so, each keeps its name, and the translation must not read or merge their values."""
        return self.exposes_weights or not self.optimize

    @property
    def wants_data_file(self) -> bool:
        wanted = self.dynamo is None if self.external_data is None else self.external_data
        return self.f is None or (wanted and not hasattr(self.f, "write"))

    def output_axes(self, outputs: Sequence[str]) -> dict[str, Mapping[int, str]]:
        inputs = [item.name for item in self.example.inputs]
        known, keys = [*inputs, *outputs], list(self.dynamic_axes or ())
        used = {item.find_key(keys) for item in self.example.inputs} - {None}
        for key in keys:
            if key not in known and key not in used:
                message = describe_unknown_key("dynamic_axes", key, known)
                if not used:
                    raise ArgumentError(message)
                if message not in self.warnings:
                    self.warnings.append(message)
        return {
            key: axis_names(key, axes)
            for key, axes in (self.dynamic_axes or {}).items()
            if key in outputs
        }


def convert_check_inputs(
    example: Example, calls: Sequence[Any], example_kwargs: Any, max_depth: float = math.inf
) -> list[list[torch.Tensor]]:
    """Constants must equal the example's, down to ``max_depth`` levels below the call."""
    split_calls = [_split_call(call, example_kwargs) for call in calls]
    values = [example.values_of(args, kwargs) for args, kwargs in split_calls]
    for index, (args, kwargs) in enumerate(split_calls):
        try:
            example.require_same_constants(args, kwargs, lambda path: len(path) <= max_depth)
        except ArgumentError as error:
            raise ArgumentError(f"check_inputs[{index}]: {error}") from None
    return values


def _split_call(call: Any, example_kwargs: Any) -> tuple[Any, Any]:
    """An entry of ``check_inputs`` is ``args``, ``kwargs`` or, beside keyword arguments, both."""
    if example_kwargs and isinstance(call, Mapping):
        return (), call
    if (
        example_kwargs
        and len(call) == 2
        and isinstance(call[0], tuple)
        and isinstance(call[1], Mapping)
    ):
        return call
    return call, None
