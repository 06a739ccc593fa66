"""If, Loop and Scan nodes, with shapes inferred through their bodies."""

from collections.abc import Callable, Sequence
from typing import Any

from ..shapes import expr
from ..shapes.expr import Dim, ge
from ..shapes.graph import Body, DType, Node, Term, objects
from ..shapes.rules.sequences import EMPTY, common_element
from .builder import Builder
from .widening import Widening

Branch = Callable[[Builder], Sequence[Term]]
# Takes the body's builder and parameters; gives its results.
Iterate = Callable[[Builder, Sequence[Term]], Sequence[Term]]


def is_visible(builder: Builder, body: Body, values: Any) -> bool:
    """Whether these expressions mean anything outside the body."""
    if not builder.is_readable(values):
        return False
    sources = map(builder.symbols.source, expr.symbols_of(values))
    return not any(s.node.order > body.start if s.node else s in body.params for s in sources)


def add_if(builder: Builder, condition: Term, then: Branch, otherwise: Branch) -> Sequence[Term]:
    holds: Any = builder.item(condition)
    outcome = builder.facts.decide(holds)
    if builder.rewrite and outcome is not None:
        return (then if outcome else otherwise)(builder)
    bodies = []
    for branch, assumed in ((then, holds), (otherwise, 1 - holds)):
        child = builder.child(assumed)
        bodies.append(child.body([], branch(child)))
    if outcome is not None:
        taken = bodies[not outcome]
        outputs = [_joined(builder, holds, [taken] * 2, t, t) for t in taken.results]
        return _attach_if(builder, condition, bodies, outputs)
    return join_branches(builder, condition, bodies)


def join_branches(builder: Builder, condition: Term, bodies: list[Body]) -> Sequence[Term]:
    """One If for the results that differ; a result made of sizes becomes arithmetic."""
    holds: Any = builder.item(condition)
    pairs = list(zip(bodies[0].results, bodies[1].results, strict=True))
    results = [_joined(builder, holds, bodies, a, b) for a, b in pairs]
    needed = list(range(len(pairs)))
    if builder.rewrite and not any(body.checks for body in bodies):
        for index, (a, b) in enumerate(pairs):
            if (padded := _as_one_pad(builder, holds, bodies, a, b)) is not None:
                results[index] = padded
                needed.remove(index)
            elif a is b or results[index].data is not None:
                joined = results[index]
                results[index] = a if a is b else builder.sizes(joined.data, joined.dtype)
                needed.remove(index)
    if needed:
        for body in bodies:
            body.results = [body.results[index] for index in needed]
        _attach_if(builder, condition, bodies, [results[index] for index in needed])
    return results


def _as_one_pad(builder: Builder, holds: Dim, bodies: list[Body], a: Term, b: Term) -> Term | None:
    """Not padding is padding by nothing."""
    for condition, body, padded, plain in ((holds, bodies[0], a, b), (1 - holds, bodies[1], b, a)):
        node = padded.made_by("Pad")
        if (
            node is None
            or node.inputs[0] is not plain
            or node.inputs[1].data is None
            or builder.opset < 11
        ):
            continue
        amounts = list(node.inputs[1].data)
        constant = node.attrs.get("mode", "constant") == "constant"
        if (
            constant
            and is_visible(builder, body, amounts)
            and all(t.tensor for t in node.inputs[2:] if t)
        ):
            pads = builder.sizes([builder.facts.where(condition, amount, 0) for amount in amounts])
            return builder.op("Pad", plain, pads, *node.inputs[2:], **node.attrs)
    return None


def _attach_if(builder: Builder, condition: Term, bodies: list[Body], outputs: list[Term]) -> Any:
    attrs = {"then_branch": bodies[0], "else_branch": bodies[1]}
    return builder.attach(Node("If", (condition,), attrs, builder.origin), outputs)


def _joined(builder: Builder, holds: Dim, bodies: list[Body], a: Term, b: Term) -> Term:
    def visible(x: Any, y: Any) -> bool:
        return is_visible(builder, bodies[0], x) and is_visible(builder, bodies[1], y)

    def choose(x: Dim, y: Dim) -> Dim:
        if visible([x], [y]):
            for body, other in zip(bodies, (y, x)):
                if body.facts.equal(x, y):
                    return other
            if not expr.symbols_of([holds]) & builder.symbols.value_of.keys():
                return builder.facts.where(holds, x, y)
        return builder.symbols.fresh("if")

    term = Term(a.dtype if a.dtype is not None else b.dtype, container=a.container or b.container)
    if term.container is not None:
        term.element = _outside(builder, bodies[0], common_element(a.element, b.element))
    elif a.shape is not None and b.shape is not None and a.rank == b.rank:
        term.shape = tuple(map(choose, a.shape, b.shape, strict=False))
        tracked = a.data is not None and b.data is not None and not a.dtype.is_floating_point()
        if tracked and a.shape == b.shape and visible(list(a.data.flat), list(b.data.flat)):
            chosen = (builder.facts.where(holds, x, y) for x, y in zip(a.data.flat, b.data.flat))
            term.data = objects(chosen, a.shape)
    return term


def _outside(builder: Builder, body: Body, dims: Any) -> Any:
    if dims in (None, EMPTY):
        return dims
    return tuple(d if d is None or is_visible(builder, body, [d]) else None for d in dims)


def _instance(builder: Builder, pattern: Term, stem: str) -> Term:
    """A value of the pattern's type, with a new symbol for each dimension that is None."""
    shape = pattern.shape
    shape = shape and tuple(builder.symbols.fresh(stem) if d is None else d for d in shape)
    return Term(pattern.dtype, shape, container=pattern.container, element=pattern.element)


def _settle(
    builder: Builder,
    initial: Sequence[Term],
    run: Callable[[Builder, list[Term]], tuple[Body, Sequence[Term]]],
) -> tuple[Body, list[Term]]:
    """Build a body until the shapes assumed for its carried values are those it hands on."""
    patterns = [Term(t.dtype, t.shape, container=t.container, element=t.element) for t in initial]
    widening = builder.widening or Widening()
    # Only a loop from a file has an identity that lasts from one pass to the next.
    inner_loop = builder.origin.node if builder.widening else None
    if inner_loop is not None:
        widening.apply(inner_loop, patterns)
    while True:
        child = builder.child()
        child.widening = widening
        params = [_instance(child, pattern, "carried") for pattern in patterns]
        for param in params:
            child.symbols.locate(param)
        body, carried = run(child, params)
        before = [(pattern.shape, pattern.element) for pattern in patterns]
        for pattern, term in zip(patterns, carried, strict=True):
            pattern.element = _outside(builder, body, common_element(pattern.element, term.element))
            pattern.shape = common_element(pattern.shape, term.shape)
        changed = before != [(pattern.shape, pattern.element) for pattern in patterns]
        if inner_loop is not None:
            if changed:
                widening.record(inner_loop, patterns)
            changed = False
        elif builder.widening is None:
            changed, widening.changed = changed or widening.changed, False
        if not changed:
            return body, [_instance(builder, pattern, "loop") for pattern in patterns]


def _stacked(builder: Builder, body: Body, item: Term, count: Dim, axis: int = 0) -> Term:
    if item.shape is None:
        return Term(item.dtype)
    # After no iteration at all, runtimes know only the constant dimensions.
    ran = builder.facts.at_least(count, 1)
    dims = [
        d if isinstance(d, int) or (ran and is_visible(builder, body, [d])) else None
        for d in item.shape
    ]
    dims.insert(axis % (item.rank + 1), count)
    return _instance(builder, Term(item.dtype, tuple(dims)), "loop")


def _is_true(term: Term) -> bool:
    return term.data is not None and list(term.data.flat) == [1]


def add_loop(
    builder: Builder,
    limit: Term | None,
    condition: Term | None,
    initial: Sequence[Term],
    iterate: Iterate,
) -> Sequence[Term]:
    """The body has ONNX's signature: (index, condition, *carried) to (condition, *carried, ...)."""
    bound: Any = None if limit is None else builder.item(limit)

    def run(child: Builder, carried: list[Term]) -> tuple[Body, Sequence[Term]]:
        index, going = child.param(DType.INT64, ()), child.param(DType.BOOL, ())
        step = child.symbols.fresh("step")
        assert step.atom is not None
        index.data, child.symbols.value_of[step.atom] = objects([step], ()), index
        if bound is not None:
            child.facts.assume(ge(bound - 1, step))
        params = [index, going, *carried]
        body = child.body(params, iterate(child, params))
        return body, body.results[1 : 1 + len(carried)]

    body, finals = _settle(builder, initial, run)
    going = body.results[0]
    while node := going.made_by("Identity"):
        going = node.inputs[0]
    starts = condition is None or _is_true(condition)
    if bound is not None and starts and (going is body.params[1] or _is_true(going)):
        count = builder.facts.maximum(bound, 0)
    else:
        count = builder.symbols.fresh("trips")
        if starts and (bound is None or builder.facts.at_least(bound, 1)):
            builder.facts.assume(ge(count, 1))
    stacked = [_stacked(builder, body, item, count) for item in body.results[1 + len(initial) :]]
    node = Node("Loop", (limit, condition, *initial), {"body": body}, builder.origin)
    return builder.attach(node, [*finals, *stacked])


def add_scan(
    builder: Builder, inputs: Sequence[Term], attrs: dict[str, Any], iterate: Iterate
) -> Sequence[Term]:
    states = len(inputs) - attrs["num_scan_inputs"]
    count: Dim = builder.symbols.fresh("trips")
    items = []
    for term, axis in zip(inputs[states:], attrs.get("scan_input_axes", [0] * len(inputs))):
        dims = None if term.shape is None else list(term.shape)
        count = dims.pop(axis) if dims else count
        items.append((term.dtype, dims))

    def run(child: Builder, carried: list[Term]) -> tuple[Body, Sequence[Term]]:
        params = [*carried, *(child.param(*item) for item in items)]
        body = child.body(params, iterate(child, params))
        return body, body.results[:states]

    body, finals = _settle(builder, inputs[:states], run)
    axes = attrs.get("scan_output_axes", [0] * len(body.results))
    stacked = [_stacked(builder, body, t, count, a) for t, a in zip(body.results[states:], axes)]
    node = Node("Scan", tuple(inputs), {**attrs, "body": body}, builder.origin)
    return builder.attach(node, [*finals, *stacked])
