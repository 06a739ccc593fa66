"""Values that depend on the path taken. Each function runs under the merged path condition."""

from collections.abc import Sequence
from typing import Any

from ..shapes import expr, real
from ..shapes.expr import Dim
from ..shapes.graph import SIZES, DType, Term, objects
from ..shapes.real import Number
from .bdd import Predicate
from .graph import PHI, PredicatedGraph

MAX_CASES = 8
# Longer expressions get a symbol of their own, since they slow every later proof.
_MAX_KEY_LENGTH = 240
_MAX_TEST_VARIABLES = 2
_MAX_REPLAY_DEPTH = 4
# A scalar phi of these dtypes is a Where, and any other is an If.
WHERE_TYPES = (DType.INT64, DType.FLOAT, DType.DOUBLE)
_ARITHMETIC_OPS = ("Add", "Sub", "Mul", "Div")
_LAYOUT_OPS = ("Slice", "Pad", "Concat", "Reshape", "Expand")


def select_number(graph: PredicatedGraph, cases: Sequence[tuple[Predicate, Number]]) -> Number:
    """``cases`` hold disjoint path conditions, and all integers or all floats."""
    conditions = graph.conditions
    grouped: dict[object, tuple[Predicate, Number]] = {}
    for condition, value in cases:
        with graph.enter_condition(condition):
            inner = graph.get_cases(value)
        for test, case in inner if len(inner) <= MAX_CASES else [(condition, value)]:
            key = case.hex() if isinstance(case, float) else case
            earlier = [grouped[key][0]] if key in grouped else []
            grouped[key] = conditions.disjoin([*earlier, conditions.conjoin(test, condition)]), case
    flat = list(grouped.values())
    if len(flat) == 1:
        return flat[0][1]
    if len(flat) == 2 and not real.is_real(flat[0][1]):
        (first, a), (second, b) = flat
        if (value := _express_selection(graph, first, a, second, b)) is not None:  # type: ignore[arg-type,assignment]
            return value
    alternatives = flat if len(flat) <= len(cases) else list(cases)
    covered, value = alternatives[0]
    term = graph.add_number(value)
    for condition, value in alternatives[1:]:
        covered = conditions.disjoin([covered, condition])
        with graph.enter_condition(covered):
            term = add_phi(graph, condition, graph.add_number(value), term, ())
    result: Any = graph.item(term)
    kept = flat if len(flat) <= MAX_CASES else alternatives
    tests = conditions.partition([condition for condition, _ in kept])
    graph.cases[getattr(result, "atom", result)] = [(t, v) for t, (_, v) in zip(tests, kept)]
    if not real.is_real(result):
        _assume_bounds(graph, result, alternatives)
    return result


def _assume_bounds(graph: PredicatedGraph, value: Dim, cases: Sequence[Any]) -> None:
    lows, highs = zip(*(graph.conditions.get_facts(test).bounds(case) for test, case in cases))
    if isinstance(min(lows), int):
        graph.assume(expr.ge(value, min(lows)))
    if isinstance(max(highs), int):
        graph.assume(expr.ge(max(highs), value))


def _express_selection(
    graph: PredicatedGraph, first: Predicate, a: Dim, second: Predicate, b: Dim
) -> Dim | None:
    """One expression for ``a`` under ``first`` and ``b`` under ``second``, if a short one fits."""
    conditions = graph.conditions
    if a == b or conditions.get_facts(second).equal(a, b):
        return a
    if conditions.get_facts(first).equal(a, b):
        return b
    test = conditions.restrict(first, conditions.disjoin([first, second]))
    symbols = conditions.get_symbols(test) | expr.symbols_of([a, b])
    if len(conditions.get_support(test)) > _MAX_TEST_VARIABLES or not all(
        symbol in graph.symbols.axis_of and graph.symbols.source(symbol).node is None
        for symbol in symbols
    ):
        return None
    value = graph.facts.where(conditions.to_expression(test), a, b)
    return value if len(repr(value)) <= _MAX_KEY_LENGTH else None


def add_phi(graph: PredicatedGraph, first: Predicate, a: Term, b: Term, shape: Any) -> Term:
    test = graph.conditions.restrict(first, graph.condition)
    return graph.add_node(PHI, (a, b), Term(a.dtype, shape), predicate=test)


def select_term(
    graph: PredicatedGraph, first: Predicate, a: Term, second: Predicate, b: Term
) -> Term:
    """``a`` under ``first`` and ``b`` under ``second``. They have one dtype and rank."""
    if a is b:
        return a
    if graph.rewrite:
        for condition, general, other, special in ((first, a, second, b), (second, b, first, a)):
            if (term := _generalize_branch(graph, condition, general, other, special)) is not None:
                return term
        if (term := _sink_phi(graph, first, a, b)) is not None:
            return term
        if a.data is not None and b.data is not None and a.shape == b.shape:
            if not a.dtype.is_floating_point():
                pairs = zip(a.data.flat, b.data.flat)
                values = [select_number(graph, [(first, x), (second, y)]) for x, y in pairs]
                return graph.sizes(objects(values, a.shape), a.dtype)
    dims: dict[tuple[Dim, Dim], Dim] = {}
    for x, y in zip(a.shape, b.shape, strict=True):
        if (x, y) not in dims:
            dim = _express_selection(graph, first, x, second, y)
            dims[x, y] = graph.symbols.fresh("if") if dim is None else dim
    term = add_phi(graph, first, a, b, tuple(map(dims.get, zip(a.shape, b.shape))))
    for (x, y), dim in dims.items():
        if isinstance(dim, expr.Expr) and graph.symbols.axis_of.get(dim.atom, [None])[0] is term:  # type: ignore[arg-type]
            _assume_bounds(graph, dim, [(first, x), (second, y)])
    return term


def _sink_phi(graph: PredicatedGraph, first: Predicate, a: Term, b: Term) -> Term | None:
    """Rewrites ``phi(op(x, s), op(x, t))`` as ``op(x, phi(s, t))``, for constant scalars."""
    left, right = a.made_by(*_ARITHMETIC_OPS), b.node
    if left is None or right is None or left.op != right.op or a.dtype not in WHERE_TYPES:
        return None
    pairs = list(zip(left.inputs, right.inputs))
    differing = [term for x, y in pairs if x is not y for term in (x, y)]
    if len(differing) != 2 or any(term.tensor is None or term.rank for term in differing):
        return None
    return graph.op(left.op, *(x if x is y else add_phi(graph, first, x, y, ()) for x, y in pairs))


def narrow_term(graph: PredicatedGraph, term: Term) -> Term:
    """Looks through the phis that the current path condition decides."""
    while (node := term.made_by(PHI)) is not None:
        test = graph.conditions.restrict(node.attrs["predicate"], graph.condition)
        if test > 1:
            break
        term = node.inputs[1 - test]
    return term


def _generalize_branch(
    graph: PredicatedGraph, condition: Predicate, general: Term, other: Predicate, special: Term
) -> Term | None:
    """``general`` for both branches, if under ``other`` its layout nodes simplify to ``special``.

    Padding that does not simplify is padding by ``Where(condition, pads, 0)``.
    """
    if general.node is None or general.node.op not in _LAYOUT_OPS:
        return None
    oldest = special.node.order + 1 if special.node else 0
    if not _is_replayable(graph, general, special, oldest, _MAX_REPLAY_DEPTH):
        return None
    with graph.enter_condition(other):
        collected, graph.preconditions, graph.is_contradicted = graph.preconditions, [], False
        replayed = _replay(graph, general, special)
        is_proved = replayed is special and not (graph.preconditions or graph.is_contradicted)
        graph.preconditions = collected
    if is_proved:
        return _replay(graph, general, special)
    node = general.node
    if node.op != "Pad" or node.attrs.get("mode", "constant") != "constant" or graph.opset < 11:
        return None
    if node.inputs[0] is not special or node.inputs[1].data is None:
        return None
    pads = [select_number(graph, [(condition, pad), (other, 0)]) for pad in node.inputs[1].data]
    return graph.op("Pad", special, graph.sizes(pads), *node.inputs[2:], **node.attrs)


def _is_replayable(graph: PredicatedGraph, term: Term, base: Term, order: int, depth: int) -> bool:
    """Whether ``term`` is a few layout nodes on ``base``, with sizes that both branches have."""
    node = term.node
    if term is base or term.tensor is not None:
        return True
    if node is not None and node.op == SIZES:
        return all(
            source.node is None or (source.node.order < order and _feeds(graph, source))
            for source in node.inputs
        )
    return (
        node is not None
        and depth > 0
        and node.op in _LAYOUT_OPS
        and all(x is None or _is_replayable(graph, x, base, order, depth - 1) for x in node.inputs)
    )


def _feeds(graph: PredicatedGraph, term: Term) -> bool:
    """Whether ``term`` is computed on the whole of the current path."""
    return any(
        node is term.node and graph.conditions.implies(graph.condition, condition)
        for node, condition in reversed(graph.nodes)
    )


def _replay(graph: PredicatedGraph, term: Any, base: Term) -> Any:
    if term is None or term is base or term.node is None or term.node.op == SIZES:
        return term
    inputs = [_replay(graph, x, base) for x in term.node.inputs]
    return graph.op(term.node.op, *inputs, **term.node.attrs)
