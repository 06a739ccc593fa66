"""Names of axes that are expressions of other axes, such as ``past + length``."""

import ast
import operator
from collections.abc import Collection

from ..shapes import expr
from ..shapes.expr import Atom, Dim, Expr

_OPERATORS = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul}
_MAX_LENGTH = 200


def is_expression(label: object) -> bool:
    return isinstance(label, str) and not set(label).isdisjoint("+-*")


def parse_dimension(label: str, axes: Collection[Atom]) -> Expr | None:
    """None unless ``label`` is linear in ``axes``."""

    def convert_node(node: ast.expr) -> Dim:
        match node:
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](convert_node(left), convert_node(right))
            case ast.Constant(int(number)):
                return number
            case ast.Name(name) if expr.symbol(name).atom in axes:
                return expr.symbol(name)
        raise SyntaxError(label)

    try:
        dim = (
            convert_node(ast.parse(label.strip(), mode="eval").body)
            if len(label) <= _MAX_LENGTH
            else 0
        )
    except SyntaxError:
        return None
    return dim if isinstance(dim, Expr) and max(map(len, dim.terms)) == 1 else None
