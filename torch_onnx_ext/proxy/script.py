"""Rewrites a TorchScript graph as a Python function, so that it is captured like any other code.

The source holds only generated names. Constants and operators reach it through a table.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from ..interpreter.runtime.generators import reject
from ..support import torch_adapter


def _raise_error(message: Any, *_: Any) -> None:
    raise RuntimeError(message)


def _store_item(container: Any, key: Any, value: Any) -> Any:
    container[key] = value
    return container


_PYTHON: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda *items: list(items),
    "prim::TupleConstruct": lambda *items: items,
    "prim::DictConstruct": lambda *items: dict(zip(items[::2], items[1::2])),
    **dict.fromkeys("prim::ListUnpack prim::TupleUnpack prim::unchecked_cast".split(), lambda x: x),
    **dict.fromkeys(("prim::TupleIndex", "aten::__getitem__"), operator.getitem),
    **dict.fromkeys(("prim::Uninitialized", "prim::Print", "aten::warn"), lambda *_: None),
    **dict.fromkeys(("aten::Int", "aten::IntImplicit"), int),
    **dict.fromkeys(("aten::Float", "aten::FloatImplicit"), float),
    **dict.fromkeys(("aten::item", "aten::ScalarImplicit"), torch.Tensor.item),
    "prim::RaiseException": _raise_error,
    "prim::NumToTensor": lambda x: torch.tensor(
        x, dtype=torch.float64 if isinstance(x, float) else None
    ),
    "prim::device": lambda x: x.device,
    "prim::dtype": lambda x: x.dtype,
    "prim::layout": lambda x: x.layout,
    "prim::is_nested": lambda x: x.is_nested,
    "prim::data": lambda x: x.data,
    "prim::min": min,
    "prim::max": max,
    "prim::abs": abs,
    "aten::Bool": bool,
    "aten::len": len,
    "aten::list": list,
    "aten::size": lambda x, *dim: x.size(*dim) if dim else list(x.shape),
    "aten::dim": torch.Tensor.dim,
    "aten::numel": torch.numel,
    "aten::is_floating_point": torch.is_floating_point,
    "aten::format": lambda text, *items: text.format(*items),
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::extend": lambda items, more: items.extend(more),
    "aten::_set_item": _store_item,
    "aten::__contains__": operator.contains,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::__not__": operator.not_,
    "aten::__range_length": lambda start, stop, step: max(-((start - stop) // step), 0),
    "aten::__derive_index": lambda index, start, step: start + index * step,
}
_WITHOUT_TENSORS: dict[str, Callable[..., Any]] = {
    "div": operator.truediv,
    "remainder": operator.mod,
    "add_": operator.iadd,
    "slice": lambda items, *bounds: items[slice(*bounds)],
    "pow": lambda a, b: float(a) ** b,
    **{name: getattr(math, name) for name in "floor ceil sqrt log exp sin cos".split()},
}


def _find_function(node: Any) -> Callable[..., Any]:
    kind = node.kind()
    namespace, name = kind.split("::")
    if kind in _PYTHON:
        return _PYTHON[kind]
    if kind == "prim::GetAttr":
        attribute = node.s("name")
        return lambda owner: getattr(owner, attribute)
    has_tensors = any(str(v.type()) == "Tensor" for v in (*node.inputs(), *node.outputs()))
    general = _WITHOUT_TENSORS.get(name) or getattr(operator, name, None)
    if general is not None and not has_tensors:
        return general
    if "::" not in node.schema() or namespace == "prim":
        return lambda *_: reject(f"the TorchScript node {kind} is not supported")
    schema = torch_adapter.parse_schema(node.schema())
    overload = getattr(
        getattr(getattr(torch.ops, namespace), name), schema.overload_name or "default"
    )
    names = [argument.name for argument in schema.arguments if argument.kwarg_only]
    split = len(schema.arguments) - len(names)
    returns_list = len(schema.returns) == 1 and "List" in str(schema.returns[0].type)

    def call_operator(*args: Any) -> Any:
        result = overload(*args[:split], **dict(zip(names, args[split:])))
        return list(result) if returns_list else result

    return call_operator


class _SourceWriter:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {"__name__": __name__}

    def _add_constant(self, value: Any) -> str:
        self.namespace[name := f"c{len(self.namespace)}"] = value
        return name

    def write_block(self, block: Any, targets: str) -> Iterator[str]:
        for node in block.nodes():
            yield from self._write_node(node)
        yield f"[{targets}] = [{_join_names(block.outputs())}]" if targets else "pass"

    def _write_node(self, node: Any) -> Iterator[str]:
        kind, inputs, outputs = node.kind(), list(node.inputs()), _join_names(node.outputs())
        if kind == "prim::Constant":
            yield f"{outputs} = {self._add_constant(node.output().toIValue())}"
        elif kind == "prim::If":
            for header, block in zip((f"if {_join_names(inputs)}:", "else:"), node.blocks()):
                yield header
                yield from _indent(self.write_block(block, outputs))
        elif kind == "prim::Loop":
            body = next(node.blocks())
            index, *carried = body.inputs()
            going = f"going{index.unique()}"
            state = ", ".join([going, *[_join_names([value]) for value in carried]])
            yield f"[{state}] = [{_join_names(inputs[1:])}]"
            yield f"for {_join_names([index])} in range({_join_names(inputs[:1])}):"
            yield from _indent([f"if not {going}: break", *self.write_block(body, state)])
            yield f"[{outputs}] = [{_join_names(carried)}]"
        else:
            call = f"{self._add_constant(_find_function(node))}({_join_names(inputs)})"
            is_unpacked = node.outputsSize() > 1 or kind.endswith("Unpack")
            yield f"[{outputs}] = {call}" if is_unpacked else f"{outputs or '_'} = {call}"


def _join_names(values: Any) -> str:
    return ", ".join(f"v{value.unique()}" for value in values)


def _indent(lines: Iterator[str] | Sequence[str]) -> list[str]:
    return [f" {line}" for line in lines]


def compile_script(function: Any) -> Callable[..., Any]:
    graph, writer = torch_adapter.script_graph(function)[0], _SourceWriter()
    body = [*writer.write_block(graph, "result"), "return result"]
    source = "\n".join([f"def run_script({_join_names(graph.inputs())}):", *_indent(body)])
    exec(compile(source, __file__, "exec"), writer.namespace)
    return writer.namespace["run_script"]
