"""Draws graphs and errors for the notebooks."""

import io
import warnings
from collections import defaultdict

import matplotlib.pyplot as plt
import numpy as np
import onnx
import onnxruntime as ort
import torch

import torch_onnx_ext

plt.rcParams.update({"figure.dpi": 72, "axes.spines.top": False, "axes.spines.right": False})
COLOURS = {"input": "#cfe8cf", "output": "#cfe0f5", "If": "#ffd9a0", "Loop": "#ffd9a0"}


def stock_export(model, args, **options):
    """What PyTorch's own tracer writes, as a ModelProto."""
    buffer = io.BytesIO()
    with torch_onnx_ext.disabled(), warnings.catch_warnings(action="ignore"):
        torch.onnx.export(model, args, buffer, dynamo=False, **options)
    return onnx.load_from_string(buffer.getvalue())


def as_proto(model):
    return getattr(model, "model_proto", model)


def run(model, *inputs):
    """The outputs of a ModelProto or an exported program, in onnxruntime."""
    options = ort.SessionOptions()
    options.log_severity_level = 4
    session = ort.InferenceSession(as_proto(model).SerializeToString(), options)
    return session.run(None, {i.name: x.numpy() for i, x in zip(session.get_inputs(), inputs)})


def shape_of(value):
    dims = value.type.tensor_type.shape.dim
    return ", ".join(
        d.dim_param or str(d.dim_value if d.HasField("dim_value") else "?") for d in dims
    )


def _reads(node):
    inner = (n for a in node.attribute if a.HasField("g") for n in a.g.node)
    return [*node.input, *(name for n in inner for name in _reads(n))]


def _boxes(graph, shapes):
    """Each box's kind, label and sources, in order. Constants and weights are left out."""
    known = {v.name: f"\n[{shape_of(v)}]" for v in (*graph.value_info, *graph.output) if shapes}
    boxes = [("input", f"{v.name}\n[{shape_of(v)}]", []) for v in graph.input]
    made_by = {value.name: index for index, value in enumerate(graph.input)}
    for node in graph.node:
        if node.op_type != "Constant":
            sources = [made_by[name] for name in _reads(node) if name in made_by]
            made_by |= dict.fromkeys(node.output, len(boxes))
            boxes.append((node.op_type, node.op_type + known.get(node.output[0], ""), sources))
    return boxes + [
        ("output", "output", [made_by[v.name]] if v.name in made_by else []) for v in graph.output
    ]


def _layout(boxes):
    depths, rows, places = [], defaultdict(list), {}
    for index, (_, _, sources) in enumerate(boxes):
        depths.append(max((depths[source] + 1 for source in sources), default=0))
        rows[depths[-1]].append(index)
    for depth, row in sorted(rows.items()):
        row.sort(key=lambda index: np.mean([places[s][0] for s in boxes[index][2]] or [0]))
        places |= {index: ((k + 0.5) / len(row), -depth) for k, index in enumerate(row)}
    return places


def draw(graphs, shapes=False):
    """Side by side. Takes a dict from titles to programs, models or subgraphs."""
    protos = map(as_proto, graphs.values())
    panels = [_boxes(getattr(proto, "graph", proto), shapes) for proto in protos]
    layouts = list(map(_layout, panels))
    depth = max(-y for places in layouts for _, y in places.values())
    size = (4.6 * len(panels), (0.7 if shapes else 0.45) * depth + 1.2)
    _, axes = plt.subplots(1, len(panels), figsize=size, squeeze=False, layout="constrained")
    for axis, title, boxes, places in zip(axes[0], graphs, panels, layouts):
        for index, (kind, label, sources) in enumerate(boxes):
            for source in set(sources):
                gap = places[source][1] - places[index][1]
                bend = min(0.45, 2.5 / gap) * (gap > 1)
                line = {"arrowstyle": "-", "color": "0.6", "connectionstyle": f"arc3,rad={bend}"}
                axis.annotate("", places[index], places[source], arrowprops=line, zorder=1)
            frame = {"boxstyle": "round", "fc": COLOURS.get(kind, "0.95"), "ec": "0.5"}
            axis.text(*places[index], label, ha="center", va="center", size=9, bbox=frame)
        count = sum(kind not in ("input", "output") for kind, _, _ in boxes)
        axis.set(title=f"{title}: {count} node{'s' * (count != 1)}", ylim=(-depth - 0.5, 0.7))
        axis.axis("off")
    plt.show()


def error(model, exported, inputs):
    """The largest difference from PyTorch; NaN if the file fails or gives another shape."""
    with torch.no_grad():
        want = model(*inputs).numpy()
    try:
        got = run(exported, *inputs)[0]
    except Exception:
        return np.nan
    return np.abs(got - want).max(initial=0) if got.shape == want.shape else np.nan


def plot_errors(sizes, errors, label="size"):
    """Takes a dict from titles to one error for each size."""
    _, axis = plt.subplots(figsize=(7, 2.8), layout="constrained")
    for title, values in errors.items():
        (line,) = axis.plot(sizes, values, "o-", markersize=4, label=title)
        if failed := [size for size, value in zip(sizes, values) if np.isnan(value)]:
            style = {"color": line.get_color(), "transform": axis.get_xaxis_transform()}
            axis.plot(failed, [0.95] * len(failed), "x", label=f"{title} fails", **style)
    axis.xaxis.get_major_locator().set_params(integer=True)
    axis.set_yscale("symlog", linthresh=1e-7)
    axis.set(xlabel=label, ylabel="largest error", ylim=(-5e-8, 1e3), yticks=[0, 1e-6, 1e-3, 1])
    axis.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
    plt.show()


def compare(model, files, make_inputs, sizes, label="size"):
    """Plots each file's error against size, and returns the largest; NaN if it ever fails."""
    inputs = list(map(make_inputs, sizes))
    errors = {title: [error(model, f, x) for x in inputs] for title, f in files.items()}
    plot_errors(sizes, errors, label)
    return {title: np.max(values) for title, values in errors.items()}
