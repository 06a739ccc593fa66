"""Expressions, facts and their text, against plain integer evaluation."""

import itertools
import math
import operator
import random

import numpy as np
import pytest

from torch_onnx_ext.shapes import expr, real, text
from torch_onnx_ext.shapes.facts import Facts

SYMBOLS = {"a": expr.symbol("a"), "b": expr.symbol("b"), "v": expr.symbol("v", "integer")}
POINTS = np.array(list(itertools.product(range(13), range(10), (-7, -2, -1, 0, 1, 2, 3, 8))))
COLUMNS = dict(zip(SYMBOLS, POINTS.T))
SIZES = {SYMBOLS[name].atom: column for name, column in COLUMNS.items()}

# Each operation on expressions, and on arrays of plain integers.
ARITHMETIC = [
    *[(f, f) for f in (operator.add, operator.add, operator.sub, operator.sub, operator.mul)],
    (lambda x, y: expr.extreme("min", x, y), np.minimum),
    (lambda x, y: expr.extreme("max", x, y), np.maximum),
]
DIVISIONS = [
    (operator.floordiv, np.floor_divide),
    (operator.mod, np.mod),
    (expr.ceil_div, lambda x, y: -(-x // y)),
]
COMPARISONS = [
    (expr.ge, np.greater_equal),
    (expr.lt, np.less),
    (expr.eq, np.equal),
    (lambda x, y: 1 - expr.eq(x, y), np.not_equal),
]


def constant(value):
    return value, np.full(len(POINTS), value)


def number(rng, depth):
    """A random expression, and its value at every point computed without the algebra."""
    kind = rng.random()
    if depth == 0 or kind < 0.1:
        name = rng.choice("aaabbv---")
        return constant(rng.randint(-3, 6)) if name == "-" else (SYMBOLS[name], COLUMNS[name])
    x, xs = number(rng, depth - 1)
    y, ys = number(rng, rng.randrange(depth))
    if kind < 0.2:
        holds, mask = condition(rng, depth - 1)
        return expr.where(holds, x, y), np.where(mask, xs, ys)
    symbolic, plain = rng.choice(DIVISIONS if kind < 0.5 else ARITHMETIC)
    if kind < 0.5 and not ys.all():
        shifted = kind < 0.3 and (ys + 1).all()
        y, ys = (y + 1, ys + 1) if shifted else constant(rng.choice([2, 2, 3, 4, 6, -2]))
    return symbolic(x, y), plain(xs, ys)


def condition(rng, depth):
    if depth and rng.random() < 0.25:
        (p, ps), (q, qs) = condition(rng, depth - 1), condition(rng, depth - 1)
        return (p * q, ps & qs) if rng.random() < 0.5 else (expr.either(p, q), ps | qs)
    (x, xs), (y, ys) = number(rng, depth), number(rng, rng.randint(0, min(depth, 1)))
    symbolic, plain = rng.choice(COMPARISONS)
    return symbolic(x, y), plain(xs, ys)


def values(dim):
    return np.broadcast_to(real.evaluate(dim, SIZES), len(POINTS))


def check_normal_form_and_text(seed):
    rng = random.Random(seed)
    (dim, expected), (holds, mask) = number(rng, 4), condition(rng, 2)
    assert (values(dim) == expected).all(), dim
    assert (values(holds) == mask).all(), holds
    for source, truth in ((text.dimension(dim), expected), (text.condition(holds), mask)):
        code = compile(source, "<dimension>", "eval")
        for index in rng.sample(range(len(POINTS)), 25):
            assert eval(code, dict(zip(SYMBOLS, POINTS[index].tolist()))) == truth[index], source


def check_facts(seed):
    rng = random.Random(seed)
    facts, allowed, assumed = Facts(), np.ones(len(POINTS), bool), []
    for _ in range(rng.randint(0, 4)):
        holds, mask = condition(rng, rng.randint(0, 2))
        if (allowed & mask).any():
            facts.assume(holds)
            allowed &= mask
            assumed.append(text.condition(holds))
    for _ in range(4):
        (x, xs), (y, ys), (holds, mask) = number(rng, 3), number(rng, 1), condition(rng, 2)
        context = assumed, text.dimension(x), text.dimension(y), text.condition(holds)
        low, high = facts.bounds(x)
        assert low <= xs[allowed].min() and xs[allowed].max() <= high, context
        outcome = facts.decide(holds)
        assert outcome is None or (mask[allowed] == outcome).all(), context
        for found, expected in (
            (facts.simplify(x), xs),
            (facts.minimum(x, y), np.minimum(xs, ys)),
            (facts.maximum(x, y), np.maximum(xs, ys)),
            (facts.where(holds, x, y), np.where(mask, xs, ys)),
        ):
            assert (values(found) == expected)[allowed].all(), (text.dimension(found), context)


@pytest.mark.parametrize("check", [check_normal_form_and_text, check_facts])
def test_random_expressions(check):
    for seed in range(400):
        check(seed)


@pytest.mark.parametrize("scale", [0.5, 0.25, 1.5, 2.0, 0.1, 1 / 3, 0.7, -0.5])
@pytest.mark.parametrize("mode", ["floor", "ceil", "trunc"])
def test_float_detours_round_as_python_does(scale, mode):
    for op, plain in (("mul", operator.mul), ("div", operator.truediv)):
        dim = real.rounded(mode, real.apply(op, SYMBOLS["a"] - 4, scale))
        found = real.evaluate(dim, {SYMBOLS["a"].atom: np.arange(200)})
        assert found.tolist() == [getattr(math, mode)(plain(a - 4, scale)) for a in range(200)]


def test_what_holds_at_every_size_is_proved():
    a, b, facts = SYMBOLS["a"], SYMBOLS["b"], Facts()
    assert facts.at_least(a, a // 2)
    assert facts.at_least(a + b, facts.minimum(a, 512))
    assert facts.decide(expr.ge(a, 1)) is None
    assert facts.assuming(expr.eq(a % 4, 0)).equal((a + 3) // 4 * 4, a)
