"""Every use of a private torch name. TorchScript is being taken apart, so they are kept here."""

import contextlib
import functools
import gc
import inspect
import pkgutil
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..errors import ExportError
from .patching import replaced

_LEGACY = "torch.onnx._internal.torchscript_exporter"

_BINDING_MODULES = tuple(
    f"torch._C._{name}" for name in ("nn", "fft", "linalg", "special", "sparse")
)
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
COMPILER_MODULES = ("torch._dynamo.", "torch._compile:")
HIGHER_ORDER = "torch._higher_order_ops"
# After its first use, the compiler records each new module here.
MODULE_TRACKER = "torch._dynamo.mutation_guard:"
# Attribute lookups that only fill a cache, or read C++ state.
NATIVE_LOOKUPS = frozenset(
    (
        *(f"torch._ops:{c}.__getattr__" for c in ("_Ops", "_OpNamespace", "OpOverloadPacket")),
        *(f"torch.jit._script:{c}ScriptModule.__getattr__" for c in ("", "Recursive")),
        "torch.jit._script:_CachedForward.__get__",
        "torch:__getattr__",
    )
)


@functools.cache
def private(path: str) -> Any:
    """``module:attribute.attribute``"""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ExportError(
            f"torch {torch.__version__} has no {path.replace(':', '.')}, which torch_onnx_ext "
            "needs. Upgrade torch_onnx_ext, or export inside torch_onnx_ext.disabled()."
        ) from error


def pytree() -> Any:
    return private("torch.utils._pytree")


def default_opset() -> int:
    return private("torch.onnx._constants:ONNX_DEFAULT_OPSET")


def newest_stock_opset() -> int:
    return private("torch.onnx._constants:ONNX_TORCHSCRIPT_EXPORTER_MAX_OPSET")


def exporter_globals() -> Any:
    return private(f"{_LEGACY}._globals:GLOBALS")


def shares_memory(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.layout == b.layout == torch.strided and private("torch._C:_is_alias_of")(a, b)


def is_quantized_script(module: torch.nn.Module) -> bool:
    name = getattr(module, "original_name", None)
    return is_scripted(module) and (
        hasattr(module, "_packed_params") or (name == "Quantize" and hasattr(module, "zero_point"))
    )


def uncompiled(model: Any) -> Any:
    """The module or function inside ``torch.compile``."""
    inner = getattr(model, "_orig_mod", None) or getattr(model, "_torchdynamo_orig_callable", None)
    return model if inner is None else inner


def is_scripted(model: Any) -> bool:
    kinds = private("torch.jit._script:ScriptModule"), private("torch._C:ScriptFunction")
    return isinstance(model, kinds)


def script_callables() -> list[type]:
    return [private("torch._C:ScriptFunction"), private("torch._C:ScriptMethod")]


def script_graph(function: Any) -> tuple[Any, Any]:
    """The inlined graph of a scripted function or method, and its schema."""
    return function.inlined_graph, function.schema


def control_flow_functions() -> tuple[Any, ...]:
    return torch.cond, *(private(f"{HIGHER_ORDER}.{name}:{name}") for name in ("while_loop", "map"))


def convolution(*args: Any) -> torch.Tensor:
    """The one operator that stands for every kind of convolution."""
    return private("torch:_convolution")(*args, False, False, True, True)


def builtin(name: str) -> Any:
    return private(f"torch:_{name}")


def get_schema(overload: Any) -> Any:
    return overload._schema


def get_tensor_method(name: str) -> Any:
    return private(f"torch:Tensor.{name}")


def is_operator_overload(function: Any) -> bool:
    return issubclass(type(function), private("torch._ops:OpOverload"))


def is_operator_binding(function: Any) -> bool:
    """Whether ``function`` parses its arguments and calls an operator."""
    cls = type(function)
    if cls is types.BuiltinFunctionType:
        is_function = function.__qualname__.startswith("_VariableFunctionsClass.")
        return is_function or function.__module__ in _BINDING_MODULES
    if cls in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return function.__objclass__ is private("torch._C:TensorBase")
    return issubclass(cls, private("torch._ops:OpOverloadPacket"))


def is_enumeration(cls: type) -> bool:
    return cls.__module__.startswith("torch._C") and hasattr(cls, "__members__")


@functools.lru_cache(256)
def overrides_operators(cls: type) -> bool:
    """Whether a class of tensors has a ``__torch_dispatch__`` in Python."""
    return isinstance(
        inspect.getattr_static(cls, "__torch_dispatch__"), classmethod | types.FunctionType
    )


@functools.lru_cache(256)
def overrides_functions(cls: type) -> bool:
    """Whether it has a ``__torch_function__`` besides that of ``Tensor``, which only keeps it."""
    own, default = (inspect.getattr_static(c, "__torch_function__") for c in (cls, torch.Tensor))
    return own is not default and isinstance(own, classmethod | types.FunctionType)


def is_decomposed_early(op: Any) -> bool:
    """Whether ``__torch_dispatch__`` sees the operators that ``op`` calls, and not ``op``."""
    has_kernel = private("torch._C:_dispatch_has_kernel_for_dispatch_key")
    return is_operator_overload(op) and has_kernel(op.name(), "CompositeImplicitAutograd")


def list_override_guards() -> list[Any]:
    return [private(f"torch._C:DisableTorchFunction{suffix}") for suffix in ("", "Subclass")]


def intercept_dispatch(handle_call: Callable[[Any, Any, Any], Any]) -> Any:
    """A context in which ``handle_call(overload, args, kwargs)`` replaces every kernel."""
    mode = _define_dispatch_mode()()
    mode.handle_call = handle_call
    return mode


@functools.cache
def _define_dispatch_mode() -> Any:
    def dispatch(mode: Any, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        return mode.handle_call(op, args, kwargs or {})

    members = {
        "__torch_dispatch__": dispatch,
        "_should_skip_dynamo": classmethod(lambda _: False),  # which would import dynamo
        "supports_higher_order_operators": True,
    }
    return type(
        "Interceptor", (private("torch.utils._python_dispatch:TorchDispatchMode"),), members
    )


def create_wrapper(sizes: Sequence[Any], strides: Sequence[Any], dtype: torch.dtype) -> Any:
    """A tensor with no memory, for use under ``intercept_dispatch``."""
    cls = _define_wrapper()
    return cls._make_wrapper_subclass(cls, sizes, strides, 0, dtype=dtype, device="cpu")


def update_metadata(op: Any, args: Any, kwargs: Any) -> None:
    """Applies an operator such as ``squeeze_`` to the sizes of a wrapper."""
    with (
        private("torch.utils._mode_utils:no_dispatch")(),
        private("torch._C:_PreserveDispatchKeyGuard")(),
    ):
        private("torch._C:_set_meta_in_tls_dispatch_include")(True)
        op(*args, **kwargs)


@functools.cache
def _define_wrapper() -> Any:
    members = {
        "__torch_dispatch__": classmethod(lambda *_, **__: NotImplemented),
        "__torch_function__": private("torch._C:_disabled_torch_function_impl"),
    }
    return type("Wrapper", (torch.Tensor,), members)


@contextlib.contextmanager
def enter_replay(handle_call: Callable[[Any, Any, Any], Any]) -> Iterator[None]:
    """Autograd records, and attention is decomposed, so that it has second derivatives."""
    attention = private("torch.nn.attention")
    with torch.enable_grad(), disable_autocast(), attention.sdpa_kernel(attention.SDPBackend.MATH):
        with intercept_dispatch(handle_call):
            yield


def run_backward(roots: Any, seeds: Any, inputs: Any, creates_graph: bool) -> Any:
    """``torch.autograd.grad`` without its Python checks, which import sympy."""
    engine = torch.autograd.Variable._execution_engine
    return engine.run_backward(roots, seeds, False, creates_graph, tuple(inputs), True, False)


def get_tensor_hooks(tensor: torch.Tensor) -> tuple[Any, ...]:
    return tuple((tensor._backward_hooks or {}).values())


def disable_autocast() -> Any:
    return private("torch._C:_DisableAutocast")()


def list_state_setters() -> list[Any]:
    return [private(f"torch._C:_set_{name}") for name in ("grad_enabled", "default_dtype")]


def list_override_queries() -> list[Any]:
    """The functions that ask whether a tensor is a subclass or a wrapper."""
    names = [f"_has_torch_function{suffix}" for suffix in ("", "_unary", "_variadic")]
    names += ["_is_fake_tensor", "_functorch.is_functorch_wrapped_tensor"]
    return [builtin("is_functional_tensor"), *(private(f"torch._C:{name}") for name in names)]


def get_global_hooks(names: Sequence[str]) -> list[Any]:
    return [private(f"torch.nn.modules.module:_global{name}") for name in names]


def get_hooked_call() -> Any:
    return private("torch.nn:Module._call_impl")


def uncompiled_module(module: Any) -> Any:
    members = vars(module).get("_modules")
    return members.get("_orig_mod", module) if type(members) is dict else module


def unwrap_compiled(function: Any) -> Any:
    """What ``torch.compile`` or ``torch.compiler.disable`` has wrapped, or None."""
    return vars(function).get("_torchdynamo_orig_callable") or vars(function).get("__wrapped__")


def parse_schema(text: str) -> Any:
    return private("torch._C:parse_schema")(text)


def scalar_types() -> dict[int, torch.dtype]:
    """How TorchScript graphs number dtypes."""
    names = "uint8 int8 int16 int32 int64 half float double chalf cfloat cdouble bool".split()
    return {**{i: getattr(torch, name) for i, name in enumerate(names)}, 15: torch.bfloat16}


def is_random(op: Any) -> bool:
    return op is not None and torch.Tag.nondeterministic_seeded in op.tags


def python_implementation(op: Any) -> Callable[..., Any] | None:
    """PyTorch's own decomposition of an operator, or the Python body of a library's."""
    if op.namespace == "prims":
        return getattr(op, "impl_aten", None)
    if op.namespace == "aten":
        private("torch._refs")
        found = private("torch._decomp:decomposition_table").get(op)
        return found or op.py_kernels.get(private("torch._C:DispatchKey.CompositeImplicitAutograd"))
    definition = private("torch._library.custom_ops:OPDEFS").get(op.name())
    return _find_python_kernel(op) if definition is None else definition._init_fn


@functools.cache
def _find_python_kernel(op: Any) -> Callable[..., Any] | None:
    """The function given to ``torch.library.impl``. Only C++ holds it, so a call must reveal it."""
    if ".py:" not in private("torch._C:_dispatch_dump")(op.name()):
        return None

    class KernelEntered(BaseException):
        pass

    def stop_at_kernel(frame: types.FrameType, event: str, _: object) -> None:
        if event == "call" and not frame.f_globals["__name__"].startswith(("torch._ops", __name__)):
            raise KernelEntered(frame)

    samples = {"TensorType": torch.zeros(0), "ListType": [], "StringType": "", "OptionalType": None}
    arguments = {item.name: samples.get(item.type.kind(), 0) for item in op._schema.arguments}
    profiler = sys.getprofile()
    try:
        sys.setprofile(stop_at_kernel)
        op(**arguments)
    except KernelEntered as signal:
        frame = signal.args[0]
        functions = (f for f in gc.get_referents(frame) if type(f) is types.FunctionType)
        return next((f for f in functions if f.__code__ is frame.f_code), None)
    except RuntimeError:  # the kernel is in C++
        pass
    finally:
        sys.setprofile(profiler)
    return None


def _registered(name: str) -> Any:
    private(f"{_LEGACY}.utils:_trigger_symbolic_function_registration")()
    group = private(f"{_LEGACY}.registration:registry").get_function_group(name)
    return None if group is None else group._functions


def custom_symbolics(name: str) -> dict[int, Callable[..., Any]]:
    """What ``register_custom_op_symbolic`` holds under a name, by opset."""
    functions = _registered(name)
    return {} if functions is None else dict(functions._overrides)


def stock_symbolics(name: str) -> dict[int, Callable[..., Any]]:
    functions = _registered(name)
    return {} if functions is None else dict(functions._base)


def dispatch_symbolic(
    functions: dict[int, Callable[..., Any]], opset: int
) -> Callable[..., Any] | None:
    """The function that PyTorch's registry would select for ``opset``."""
    return functions.get(
        private(f"{_LEGACY}.registration:_dispatch_opset_version")(opset, functions)
    )


def get_signatures(name: str) -> list[dict[str, str]]:
    """For each overload of an operator, the type names of its parameters by parameter name."""
    schemas = private("torch._C:_jit_get_schemas_for_operator")(name)
    return [{item.name: str(item.type) for item in schema.arguments} for schema in schemas]


def get_node_attribute(node: Any, name: str) -> Any:
    return private(f"{_LEGACY}.symbolic_helper:_node_get")(node, name)


@contextlib.contextmanager
def exporting(opset: int, training: bool) -> Iterator[None]:
    """What stock symbolics and ``torch.onnx.is_in_onnx_export`` read."""
    state = exporter_globals()
    before = dict(vars(state))
    try:
        state.in_onnx_export, state.export_training = True, training
        state.export_onnx_opset_version = min(opset, newest_stock_opset())
        state.training_mode = torch.onnx.TrainingMode(2 if training else 0)
        state.operator_export_type = torch.onnx.OperatorExportTypes.ONNX
        yield
    finally:
        vars(state).update(before)


def new_graph() -> Any:
    return private("torch._C:Graph")()


def jit_type(value: Any) -> Any:
    """The TorchScript type of a tensor given as (dtype, sizes), or of a list of a named type."""
    if isinstance(value, str):
        return getattr(private("torch._C:ListType"), f"of{value}s")()
    dtype, sizes = value
    return private("torch._C:TensorType").get().with_dtype(dtype).with_sizes(sizes)


def graph_to_onnx(graph: Any, opset: int, custom_opsets: dict[str, int]) -> bytes:
    """Run stock's symbolics over a TorchScript graph."""
    call, plain = private("torch._C"), torch.onnx.OperatorExportTypes.ONNX
    call._jit_pass_onnx_preprocess(graph)
    call._jit_pass_erase_number_types(graph)
    graph = call._jit_pass_onnx(graph, plain)
    call._jit_pass_onnx_scalar_type_analysis(graph, True, opset)
    call._jit_pass_onnx_peephole(graph, opset, False)
    call._jit_pass_dce_allow_deleting_nodes_with_side_effects(graph)
    call._jit_pass_onnx_clear_scope_records()
    proto = graph._export_onnx(
        {}, opset, {}, False, plain, True, False, custom_opsets, True, "", {}
    )[0]
    return private(f"{_LEGACY}.onnx_proto_utils:_add_onnxscript_fn")(proto, custom_opsets)


def tensors_in(value: Any) -> Sequence[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return (value,)
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return ()


def is_mutating(function: Any) -> bool:
    """Whether this is an operator of ``torch.ops`` with an overload that writes to an argument."""
    if isinstance(function, private("torch._ops:OpOverload")):
        return function._schema.is_mutable
    is_packet = isinstance(function, private("torch._ops:OpOverloadPacket"))
    return is_packet and is_mutating(getattr(function, "default", None))


def expose_script_calls() -> Any:
    """A context in which torch function modes also see the operators that TorchScript runs."""

    def forward_call(op: Any, args: Any, kwargs: Any) -> Any:
        try:
            return op(*args, **kwargs)
        except RuntimeError as error:
            if "Expected a value of type 'Tensor'" not in str(error):
                raise
        # Dispatch unwraps a script's scalar constants, which few operators take as tensors.
        kinds = [argument.type.kind() for argument in op._schema.arguments]
        args = [torch.as_tensor(a) if kind == "TensorType" else a for a, kind in zip(args, kinds)]
        return op(*args, **kwargs)

    return intercept_dispatch(forward_call)


def without_compilation() -> Any:
    """A context in which ``torch.compile`` runs its function eagerly."""
    is_loaded = "torch._dynamo" in sys.modules
    return torch.compiler.set_stance("force_eager") if is_loaded else contextlib.nullcontext()


@contextlib.contextmanager
def without_graph_dumps() -> Iterator[None]:
    """The TorchScript exporter switches its log on for good, and prints its graph on an error."""
    name, was_on = "_jit_set_onnx_log_enabled", private("torch._C:_jit_is_onnx_log_enabled")()
    switch, core = private(f"torch._C:{name}"), private("torch._C")
    try:
        switch(False)
        with replaced(core, name, lambda _: None), replaced(core, "_jit_onnx_log", lambda *_: None):
            yield
    finally:
        switch(was_on)
