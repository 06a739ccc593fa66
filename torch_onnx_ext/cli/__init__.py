"""The ``torch-onnx-ext`` command."""

import argparse
import contextlib
import json
import logging
import os
import sys
from collections.abc import Sequence
from typing import Any

from ..errors import ExportError
from .arguments import build_parser


def _run_command(options: argparse.Namespace) -> tuple[Any, str]:
    """The result as data and as text. Each command imports only what it needs."""
    if options.command in ("export", "verify"):
        from .model_commands import export_model, verify_model

        return (export_model if options.command == "export" else verify_model)(options)
    from .file_commands import run_on_file, show_shapes, simplify_file

    return run_on_file(show_shapes if options.command == "shapes" else simplify_file, options)


def main(argv: Sequence[str] | None = None) -> int:
    parser = build_parser()
    options, rest = parser.parse_known_args(argv)
    if rest and ("inputs" not in options or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    logging.getLogger("onnx_ir").setLevel(logging.ERROR)  # it warns of what then becomes our error
    if "inputs" in options:  # `rest` has the inputs that follow an option
        options.inputs += [*rest, *options.input]
    try:
        # The model's own prints must not spoil the JSON.
        with contextlib.redirect_stdout(sys.stderr):
            result, text = _run_command(options)
    except (ExportError, ValueError, OSError) as error:
        print(f"torch-onnx-ext: error: {error}", file=sys.stderr)
        if options.json:
            print(json.dumps({"error": str(error)}))
        return 2 if isinstance(error, ValueError | OSError) else 1
    except KeyboardInterrupt:
        return 130
    try:
        print(json.dumps(result, indent=2) if options.json else text, flush=True)
    except BrokenPipeError:  # the reader has had enough, and Python flushes again at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    return 0
