"""The command line. Values are parsed as literals, and never evaluated."""

import argparse
import ast
from typing import Any

from .. import __version__

_EXIT_CODES = (
    "exit status: 0 done; 1 the export was refused or the file differs; "
    "2 a bad argument or file; 130 interrupted"
)


def parse_literal(text: str) -> Any:
    """Text that is no Python literal, such as the name of a checkpoint, is a string."""
    try:
        return ast.literal_eval(text)
    except ValueError, SyntaxError, TypeError, RecursionError, MemoryError:
        return text


def parse_keyword(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not (separator and name.isidentifier()):
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=VALUE")
    return name, parse_literal(value)


def _add_model_arguments(command: argparse.ArgumentParser, takes_file: bool) -> None:
    add = command.add_argument
    add("factory", metavar="MODULE:FACTORY", help="a module, or a callable that makes one")
    if takes_file:
        add("file", metavar="FILE")
    spec = "name:dtype[dims]; a dim is a number, an axis name, or name=size for the example's size"
    add("inputs", nargs="*", metavar="INPUT", help=spec)
    repeated: dict[str, Any] = {"action": "append", "default": []}
    keyword: dict[str, Any] = repeated | {"type": parse_keyword, "metavar": "NAME=VALUE"}
    add("-i", "--input", **repeated, help="another way to give an INPUT")
    add("--arg", **repeated, type=parse_literal, metavar="VALUE", help="for the factory")
    add("--kwarg", **keyword, help="for the factory")
    add("--method", metavar="NAME", help="the model's method to call, such as generate")
    add("--call-kwarg", **keyword, help="a constant for each call of the model")
    add("--example", metavar="FILE", help="the example's tensors, as .npz or .safetensors")
    add("--check", **repeated, metavar="FILE", help="more tensors to compare on")
    runtimes = "onnxruntime (default), a provider's name, openvino[:DEVICE] or onnxruntime-web"
    add("--runtime", default="onnxruntime", help=f"where to verify: {runtimes}")
    add("--rtol", type=float, help="the relative tolerance (default: automatic)")
    add("--atol", type=float, help="the absolute tolerance (default: automatic)")


def _add_export_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("-o", "--output", default="model.onnx", help="the file to write (default: %(default)s)")
    add("--opset", type=int, help="the ONNX opset (default: PyTorch's)")
    add("--output-names", nargs="+", metavar="NAME", help="names for the outputs, in order")
    add("--dtype", choices=("float32", "float16", "bfloat16"), help="convert the file to this")
    add(
        "--target", choices=("onnx", "onnxruntime"), default="onnx", help="whose operators to write"
    )
    add("--external-data", action="store_true", help="put weights in OUTPUT.data")
    add("--state-as-io", action="store_true", help="make changing state inputs and outputs")
    add("--max-traces", type=int, default=64, help="how often the model may be interpreted")
    for name, text in {
        "verify": "skip the comparison with PyTorch",
        "strict": "check a specialized axis at runtime, and do not refuse it",
        "optimize": "leave the graph as it is captured",
    }.items():
        add(f"--no-{name}", dest=name, action="store_false", help=text)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="torch-onnx-ext",
        description="Export PyTorch models to ONNX, and verify, inspect or simplify ONNX files.",
        epilog=_EXIT_CODES,
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, dest="command", metavar="COMMAND")

    def add_command(name: str, text: str, example: str = "") -> argparse.ArgumentParser:
        added = commands.add_parser(name, help=text, description=text, epilog=example + _EXIT_CODES)
        added.add_argument("--json", action="store_true", help="print the result as JSON")
        return added

    example = (
        "example: torch-onnx-ext export models.vision:build "
        "'x:float32[batch,3,height=224,width=224]' -o m.onnx; "
    )
    export = add_command("export", "export a model and compare the file with it", example)
    _add_model_arguments(export, False)
    _add_export_options(export)
    _add_model_arguments(add_command("verify", "compare a file with a model"), True)
    shapes = add_command("shapes", "infer every shape in a file, and list what stays unknown")
    shapes.add_argument("file", metavar="FILE")
    shapes.add_argument("-o", "--output", help="save the model with its shapes")
    simplify = add_command("simplify", "write a leaner file with the same outputs")
    simplify.add_argument("file", metavar="FILE")
    simplify.add_argument("-o", "--output", required=True, help="the file to write")
    return parser
