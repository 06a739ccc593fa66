"""LSTM, GRU and plain recurrent layers, on padded or packed input."""

import functools
from typing import Any

from ..errors import Unsupported
from ..shapes.graph import DType, Term
from .activations import dropout as apply_dropout
from .context import Context
from .lookup import symbolic

# PyTorch's gates in ONNX's order.
_GATES = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2], "RNN": [0]}


def _reordered(g: Context, op: str, weight: Term, hidden: int) -> Term:
    rows = [gate * hidden + row for gate in _GATES[op] for row in range(hidden)]
    return g.op("Gather", g.cast(weight), rows, axis=0)


def _run_layer(
    g: Context, op: str, x: Term, weights: Any, lengths: Any, initial: list[Term], attrs: Any
) -> list[Term]:
    if lengths is None or attrs["direction"] is None:
        return g.ops(1 + len(initial), op, x, *weights, lengths, *initial, **attrs)

    def reverse_rows(y: Term) -> Term:
        return g.op("ReverseSequence", y, g.cast(lengths, DType.INT64), batch_axis=1, time_axis=0)

    # OpenVINO's reverse direction ignores `lengths`, so each direction is a forward layer.
    attrs = attrs | {"direction": None, "activations": (attrs["activations"] or [])[:1] or None}
    sides = []
    for side, source in enumerate((x, reverse_rows(x))):
        own = [term and g.slice(term, 0, side, side + 1) for term in (*weights, *initial)]
        sides.append(_run_layer(g, op, source, own[:3], lengths, own[3:], attrs))
    sides[1][0] = g.unsqueeze(reverse_rows(g.squeeze(sides[1][0], 1)), 1)
    return [g.concat(pair, int(index == 0)) for index, pair in enumerate(zip(*sides))]


def recurrent(
    op: str,
    activation: str | None,
    g: Context,
    x: Term,
    hx: Any,
    params: list[Term],
    has_biases: bool,
    num_layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool = False,
    batch_sizes: Term | None = None,
) -> list[Term]:
    states, sides = hx if isinstance(hx, list) else [hx], 1 + bidirectional
    each, batch, hidden = 2 + 2 * has_biases, states[0].shape[1], int(states[-1].shape[2])
    if len(params) != each * sides * num_layers:
        raise Unsupported  # projections
    x, lengths = g.cast(g.swap(x, 0, 1) if batch_first else x), None
    if batch_sizes is not None:
        valid = g.op("Less", g.arange(batch), g.unsqueeze(batch_sizes, 1))
        counted = g.cast(valid, DType.INT64)
        running = g.op("CumSum", g.reshape(counted, [valid.numel]), g.cast(0, DType.INT64))
        x = g.op("Gather", x, g.reshape(g.op("Sub", running, 1), valid.shape), axis=0)
        lengths = g.cast(g.reduce("ReduceSum", counted, [0]), DType.INT32)
    attrs: dict[str, Any] = {
        "hidden_size": hidden,
        "direction": "bidirectional" if bidirectional else None,
    }
    attrs |= {
        "linear_before_reset": 1 if op == "GRU" else None,
        "activations": activation and [activation] * sides,
    }
    finals = []
    for layer in range(num_layers):
        own = [_reordered(g, op, p, hidden) for p in params[layer * sides * each :][: sides * each]]
        groups = [own[0::each], own[1::each]]
        if has_biases:
            groups.append([g.concat(own[i + 2 : i + 4], 0) for i in range(0, len(own), each)])
        weights = [g.concat([g.unsqueeze(w, 0) for w in group], 0) for group in groups]
        initial = [
            g.slice(g.cast(state), 0, layer * sides, (layer + 1) * sides) for state in states
        ]
        x = apply_dropout(g, x, dropout, train and layer > 0)
        x, *final = _run_layer(g, op, x, [*weights, None][:3], lengths, initial, attrs)
        x = g.reshape(g.transpose(x, (0, 2, 1, 3)), (x.shape[0], x.shape[2], sides * hidden))
        finals.append(final)
    if batch_sizes is not None:
        rows = g.reshape(x, (valid.numel, sides * hidden))
        x = g.op("Compress", rows, g.reshape(valid, [valid.numel]), axis=0)
    return [g.swap(x, 0, 1) if batch_first else x, *(g.concat(parts, 0) for parts in zip(*finals))]


for _name, _kind in dict(
    lstm=("LSTM", None), gru=("GRU", None), rnn_tanh=("RNN", "Tanh"), rnn_relu=("RNN", "Relu")
).items():
    symbolic(_name)(functools.partial(recurrent, *_kind))
