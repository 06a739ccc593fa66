"""Einstein summation, as an Einsum node where that is safe, and otherwise as MatMul nodes."""

from ..shapes.expr import product
from ..shapes.graph import DType, Term
from .context import Context
from .lookup import symbolic
from .reductions import reduce


@symbolic("einsum")
def einsum(g: Context, equation: str, tensors: list[Term]) -> Term:
    equation = equation.replace(" ", "")
    if "->" not in equation:
        once = sorted(c for c in set(equation) if c.isalpha() and equation.count(c) == 1)
        equation += "->" + "..." * ("..." in equation) + "".join(once)
    # Spell out each ellipsis and keep to lower case: runtimes differ on both.
    left, right = equation.replace("...", ".").split("->")
    spare = [c for c in "abcdefghijklmnopqrstuvwxyz" if c not in equation]
    lower = {c: spare.pop() for c in sorted(set(equation)) if c.isupper()}
    widths = [
        x.rank - len(labels) + 1 if "." in labels else 0
        for labels, x in zip(left.split(","), tensors)
    ]
    batch = "".join(spare[: max(widths)])
    terms = [
        labels.replace(".", batch[len(batch) - n :]) for labels, n in zip(left.split(","), widths)
    ]
    spelled = f"{','.join(terms)}->{right.replace('.', batch)}".translate(str.maketrans(lower))
    tensors = list(map(g.cast, tensors))
    operands, result = spelled.split("->")
    labels = operands.split(",")
    summed = [n for x, own in zip(tensors, labels) for c, n in zip(own, x.shape) if c not in result]
    # onnxruntime's Einsum dies on an empty sum, and adds int64 in floating point.
    is_safe = g.dtype != DType.INT64 and all(g.facts.at_least(size, 1) for size in summed)
    if is_safe or any(len(set(own)) < len(own) for own in labels):
        return g.op("Einsum", *tensors, equation=spelled)
    x, own = tensors[0], labels[0]
    for index in range(1, len(tensors)):
        needed = result + "".join(labels[index + 1 :])
        x, own = _contract_pair(g, (x, own), (tensors[index], labels[index]), needed)
    return _arrange_labels(g, x, own, result)


def _arrange_labels(g: Context, x: Term, labels: str, order: str) -> Term:
    """Sums the axes whose labels are not in ``order``, and sorts the others."""
    if summed := [axis for axis, label in enumerate(labels) if label not in order]:
        x = reduce("ReduceSum", g, x, summed)
    kept = [label for label in labels if label in order]
    return g.transpose(x, map(kept.index, order))


def _contract_pair(
    g: Context, first: tuple[Term, str], second: tuple[Term, str], needed: str
) -> tuple[Term, str]:
    """One MatMul, which keeps the labels in ``needed``."""
    (a, left), (b, right) = first, second
    batch = "".join(c for c in left if c in right and c in needed)
    inner = "".join(c for c in left if c in right and c not in needed)
    rows = "".join(c for c in left if c not in right and c in needed)
    columns = "".join(c for c in right if c not in left and c in needed)
    a = _arrange_labels(g, a, left, batch + rows + inner)
    b = _arrange_labels(g, b, right, batch + inner + columns)
    start, middle, end = len(batch), len(batch + rows), len(batch + inner)
    depth = g.broadcast(a.shape[middle:], b.shape[start:end])
    row_shape, column_shape = a.shape[start:middle], b.shape[end:]
    a = g.expand(a, (*a.shape[:middle], *depth))
    b = g.expand(b, (*b.shape[:start], *depth, *column_shape))
    a = g.reshape(a, (*a.shape[:start], product(row_shape), product(depth)))
    b = g.reshape(b, (*b.shape[:start], product(depth), product(column_shape)))
    x = g.op("MatMul", a, b)
    return g.reshape(x, (*x.shape[:start], *row_shape, *column_shape)), batch + rows + columns
