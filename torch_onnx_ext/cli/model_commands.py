"""The commands that run a model: ``export`` and ``verify``."""

import argparse
import contextlib
import os
import pkgutil
import sys
import traceback
import warnings
from collections.abc import Iterator
from typing import Any

import torch

from .. import files
from ..driver.foreign import verify_file
from ..errors import ArgumentError, ExportError, ExportWarning
from ..plugin import export
from .inputs import arrange_call, describe_inputs, load_tensors, parse_specs

_EXPORT_OPTIONS = (
    "output_names external_data verify strict optimize state_as_io max_traces target".split()
)


@contextlib.contextmanager
def _enter_user_code(factory: str) -> Iterator[list[str]]:
    """Gives the list that holds the warnings of the export afterwards."""
    sys.path.insert(0, os.getcwd())
    notices: list[str] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", ExportWarning)
            yield notices
    except ExportError, OSError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [f" ({f.filename}:{f.lineno})" for f in frames if f.filename.startswith(os.getcwd())]
        message = f"{factory} failed with {type(error).__name__}: {error}{''.join(own[-1:])}"
        raise ArgumentError(message) from None
    notices += [str(item.message) for item in caught if item.category is ExportWarning]
    for notice in notices:
        print(f"torch-onnx-ext: warning: {notice}", file=sys.stderr)


def _create_model(options: argparse.Namespace) -> Any:
    if ":" not in options.factory:
        raise ArgumentError(f"write the model as package.module:factory, not {options.factory!r}")
    model = pkgutil.resolve_name(options.factory)
    if not isinstance(model, torch.nn.Module):
        model = model(*options.arg, **dict(options.kwarg))
    elif options.arg or options.kwarg:
        raise ArgumentError(f"{options.factory} is a module, so it takes no --arg or --kwarg")
    model = model if options.method is None else getattr(model, options.method)
    if not callable(model):
        raise ArgumentError(f"{options.factory} returned {type(model).__name__}, not a model")
    return model


def _read_examples(options: argparse.Namespace, specs: list[str]) -> tuple[list[Any], Any]:
    """The example and the inputs to check, each by name; and the dynamic axes."""
    generated, axes = parse_specs(specs)
    given = load_tensors(options.example) if options.example else {}
    for name in generated.keys() & given.keys():
        if generated[name].dim() != given[name].dim():
            raise ArgumentError(
                f"{name} has {given[name].dim()} axes in {options.example}, "
                f"and {generated[name].dim()} in its specification"
            )
    calls = [generated | given, *map(load_tensors, options.check)]
    for path, call in zip(options.check, calls[1:]):
        if call.keys() != calls[0].keys():
            raise ArgumentError(f"{path} holds {sorted(call)}, and the example {sorted(calls[0])}")
    return [{name: call[name] for name in calls[0]} for call in calls], axes


def _prepare_call(options: argparse.Namespace, calls: list[Any]) -> dict[str, Any]:
    """The arguments that ``export`` and ``verify`` have in common."""
    model, constants = _create_model(options), dict(options.call_kwarg)
    example, *checks = (arrange_call(model, call) for call in calls)
    keywords = example["kwargs"] | constants
    return {
        "model": model,
        "args": example["args"],
        "kwargs": keywords,
        "check_inputs": [
            (c["args"], c["kwargs"] | constants) if keywords else c["args"] for c in checks
        ],
        **{name: getattr(options, name) for name in ("rtol", "atol", "runtime")},
    }


def export_model(options: argparse.Namespace) -> tuple[Any, str]:
    calls, axes = _read_examples(options, options.inputs)
    with _enter_user_code(options.factory) as notices:
        report = export(
            **_prepare_call(options, calls),
            f=options.output,
            input_names=list(calls[0]),
            dynamic_axes=axes,
            opset_version=options.opset,
            dtype=options.dtype and getattr(torch, options.dtype),
            **{name: getattr(options, name) for name in _EXPORT_OPTIONS},
        ).report
    result = report.to_dict() | {"output": options.output, "warnings": notices}
    return result, f"{report}\nWritten to {options.output}"


def verify_model(options: argparse.Namespace) -> tuple[Any, str]:
    graph = files.load(options.file).graph
    specs = options.inputs or ([] if options.example else describe_inputs(graph))
    calls, _ = _read_examples(options, specs)
    with _enter_user_code(options.factory) as notices:
        report = verify_file(**_prepare_call(options, calls), onnx_file=options.file)
    return report.to_dict() | {"warnings": notices}, str(report)
