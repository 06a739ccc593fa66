"""Imports run one way."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import torch_onnx_ext

PACKAGE = Path(torch_onnx_ext.__file__).parent
LOWEST_FIRST = """
    errors support shapes passes files report tools symbolics composites control_flow
    interpreter proxy signature runtimes verification
    driver pipeline overrides plugin operators testing cli __init__ __main__
""".split()
MODULES = {
    ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path
    for path in PACKAGE.rglob("*.py")
}


def statements(node, with_annotations):
    for child in ast.iter_child_nodes(node):
        only_for_types = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if with_annotations or not only_for_types:
            yield child
            yield from statements(child, with_annotations)


def imported_by(module, with_annotations):
    folder = f"root.{module}".rpartition(".")[0]
    for node in statements(ast.parse(MODULES[module].read_text("utf-8")), with_annotations):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), folder)
            for name in (alias.name for alias in node.names if alias.name != "__version__"):
                options = f"{base}.{name}", f"{base}.{name}.__init__", base, f"{base}.__init__"
                yield next(m for m in (o.removeprefix("root.") for o in options) if m in MODULES)


def test_no_stage_imports_a_later_one():
    def level(module):
        return LOWEST_FIRST.index(module.partition(".")[0])

    pairs = [(module, other) for module in MODULES for other in imported_by(module, True)]
    assert pairs and [(a, b) for a, b in pairs if level(b) > level(a)] == []


def test_no_modules_import_each_other():
    graph = {module: set(imported_by(module, False)) for module in MODULES}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()
