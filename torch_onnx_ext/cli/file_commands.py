"""The commands that work on an ONNX file alone. They do not import torch."""

import argparse
import dataclasses
from typing import Any

import onnx_ir as ir

from .. import files, tools
from ..errors import ExportError
from ..report import Tensor

_MOST_LISTED = 20
_LONGEST_CAUSE = 1000


def run_on_file(run: Any, options: argparse.Namespace) -> tuple[Any, str]:
    """A damaged file can still parse, and then fails anywhere, with messages of any length."""
    try:
        return run(options)
    except ExportError, OSError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__ and not isinstance(cause, ValueError):
            cause = cause.__cause__
        text = " ".join(str(cause).split())[:_LONGEST_CAUSE]
        named = options.file in text
        raise ValueError(text if named else f"cannot process {options.file}: {text}") from None


def _save_model(model: ir.Model, path: str, external: bool) -> None:
    files.check_destination(path)
    with files.staged(path) as staging:
        files.write(model, staging.path, external)
        staging.publish()


def _count_nodes(model: ir.Model) -> int:
    return sum(node.op_type != "Constant" for node in model.graph.all_nodes())


def show_shapes(options: argparse.Namespace) -> tuple[Any, str]:
    model = files.load(options.file)
    unresolved = tools.annotate_and_list_unresolved(model)
    if options.output:
        _save_model(model, options.output, files.has_external_data(model))
    groups = {
        "inputs": [Tensor.of(v) for v in model.graph.inputs if v.const_value is None],
        "outputs": list(map(Tensor.of, model.graph.outputs)),
        "unresolved": list(map(Tensor.of, unresolved)),
    }
    lines = []
    for title, tensors in groups.items():
        shown = tensors[:_MOST_LISTED] if title == "unresolved" else tensors
        lines += [
            f"{title.title()}: {len(tensors) or 'none'}",
            *(f"  {t.name}  {t.type()}" for t in shown),
        ]
    return {
        title: list(map(dataclasses.asdict, tensors)) for title, tensors in groups.items()
    }, "\n".join(lines)


def simplify_file(options: argparse.Namespace) -> tuple[Any, str]:
    model = files.load(options.file)
    before, external = _count_nodes(model), files.has_external_data(model)
    model = tools.rebuild(model)
    _save_model(model, options.output, external)
    result = {"nodes_before": before, "nodes_after": _count_nodes(model), "output": options.output}
    return result, "{nodes_before} nodes to {nodes_after}, written to {output}".format(**result)
