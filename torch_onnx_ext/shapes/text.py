"""Expressions as Python source over the axis names."""

import keyword
from typing import Any

from . import expr
from .expr import Atom, Dim, Expr

_SUM, _PRODUCT, _ATOM = range(3)
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "pow": "**", "less": "<", "same": "=="}
_NEGATED = {">=": "<", "==": "!=", "<": ">=", "<=": ">"}


def dimension(value: Dim) -> str:
    """Uses only ``+ - * // % min max`` if ``is_arithmetic(value)``."""
    if isinstance(value, Expr) and value.atom is not None and value.atom.op == "symbol":
        return value.atom.args[0]
    return _text(value, _SUM)


def is_arithmetic(value: Dim) -> bool:
    return isinstance(value, int) or all(
        atom.op == "symbol" or (atom.op in expr.BUILDERS and all(map(is_arithmetic, atom.args)))
        for atom in value.atoms
    )


def condition(value: Dim) -> str:
    if isinstance(value, int):
        return str(bool(value))
    atom, *others = value.atoms
    if not others:
        return _comparison(atom, value.atom is atom)
    for outcome, joint in ((0, "and"), (1, "or")):
        for atom in value.atoms:
            for side in (0, 1):
                if expr.substitute(value, atom, side) == outcome:
                    rest = condition(expr.substitute(value, atom, 1 - side))
                    rest = f"({rest})" if joint == "and" and " or " in rest else rest
                    return f"{_comparison(atom, side == outcome)} {joint} {rest}"
    return f"{_text(value, _SUM)} == 1"


def _comparison(atom: Atom, holds: bool) -> str:
    if atom.op in ("ge", "eq"):
        (value,) = atom.args
        found = expr.split_remainder(value)
        if found and isinstance(found[3], int):
            left, right = value - found[3], -found[3]
        else:
            left = expr.polynomial({m: c for m, c in value.terms.items() if c > 0})
            right = left - value
        sign = ">=" if atom.op == "ge" else "=="
        if found and found[0] < 0 and isinstance(right, int):
            left, right, sign = -left, -right, sign.replace(">", "<")
    elif atom.op in _INFIX:
        (left, right), sign = atom.args, _INFIX[atom.op]
    else:
        return ("" if holds else "not ") + _atom(atom)[0]
    return f"{_text(left, _SUM)} {sign if holds else _NEGATED[sign]} {_text(right, _SUM)}"


def _text(value: Any, at_least: int) -> str:
    if isinstance(value, Expr):
        text, level = _polynomial(value)
    elif isinstance(value, Atom):
        text, level = _atom(value)
    else:
        text, level = repr(value), _ATOM if value >= 0 else _SUM
    return text if level >= at_least else f"({text})"


def _polynomial(value: Expr) -> tuple[str, int]:
    if value.atom is not None:
        return _atom(value.atom)
    parts: list[tuple[int, str]] = []
    rest: Dim = value
    while isinstance(rest, Expr) and (found := expr.split_remainder(rest)):
        factor, top, k, rest = found
        remainder = f"{_text(top, _ATOM)} % {k}"
        parts.append((factor, remainder if factor == 1 else f"({remainder})"))
    for monomial, factor in expr.terms_of(rest).items():
        level = _PRODUCT if factor == 1 and len(monomial) == 1 else _ATOM
        parts.append((factor, "*".join(_text(atom, level) for atom in monomial)))
    text = ""
    for factor, body in sorted(parts, key=lambda part: part[0] < 0):
        shown = body if abs(factor) == 1 and body else f"{abs(factor)}*{body}".rstrip("*")
        sign = "-" if factor < 0 else "+"
        text += f" {sign} {shown}" if text else sign.strip("+") + shown
    return text, _PRODUCT if len(parts) == 1 and parts[0][0] > 0 else _SUM


def _atom(atom: Atom) -> tuple[str, int]:
    op, args = atom.op, atom.args
    if op == "symbol":
        name = args[0]
        return (name if name.isidentifier() and not keyword.iskeyword(name) else f"({name})"), _ATOM
    if op in ("floordiv", "mod"):
        sign = "//" if op == "floordiv" else " % "
        return f"{_text(args[0], _ATOM)}{sign}{_text(args[1], _ATOM)}", _PRODUCT
    if op == "ge":
        return f"min(max({_text(args[0] + 1, _SUM)}, 0), 1)", _ATOM
    if op == "eq":
        return f"max(min({_text(1 + args[0], _SUM)}, {_text(1 - args[0], _SUM)}), 0)", _ATOM
    if op == "float":
        return _polynomial(args[0])
    if op in _INFIX:
        return f"({_text(args[0], _ATOM)} {_INFIX[op]} {_text(args[1], _ATOM)})", _ATOM
    return f"{'int' if op == 'trunc' else op}({', '.join(_text(a, _SUM) for a in args)})", _ATOM
