"""Exports the same models with each exporter, side by side (Linux, one thread).

  export_s   wall time to a finished file; imports are paid beforehand
  extra_mb   peak resident memory of that, above what the loaded model holds
  nodes      nodes other than Constant, subgraphs included
  load_ms    median time to create an onnxruntime session
  run_ms     median latency at sizes other than the example's, the files taking turns

A file counts only if it agrees with PyTorch at both sets of sizes.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import torch
from cases import CASES, Case
from common import describe_machine, open_session, print_header, print_row
from torch.utils._pytree import tree_leaves

EXPORTERS = ("plugin", "plugin-unverified", "stock-trace", "stock-slim", "stock-dynamo")
FIGURES = ("export_s", "extra_mb", "nodes", "load_ms", "run_ms")
LATENCY_SECONDS = 3
Row = dict[str, float]


def in_child(function: Callable, *args: object):
    """A fresh process, since heap that an earlier export freed would hide the next one's peak."""
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, initializer=_silence) as pool:
        return pool.submit(function, *args).result()


def _silence() -> None:
    for descriptor in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)


def export(exporter: str, case: Case, model: torch.nn.Module, inputs: tuple, path: str) -> None:
    if exporter.startswith("plugin"):
        torch.onnx.export(model, inputs, path, verify=exporter == "plugin", **case.options)
    elif exporter == "stock-dynamo":
        shapes = torch.export.ShapesCollection()
        for tensor, axes in zip(inputs, case.axes):
            shapes[tensor] = dict.fromkeys(axes, torch.export.Dim.DYNAMIC)
        with torch.no_grad():
            dynamic = shapes.dynamic_shapes(model, inputs)
            torch.onnx.export(
                model, inputs, path, input_names=case.names, dynamic_shapes=dynamic, dynamo=True
            )
    else:
        torch.onnx.export(model, inputs, path, dynamo=False, **case.options)
        if exporter == "stock-slim":
            import onnxslim

            onnx.save(onnxslim.slim(path), path)


def warm_up(exporter: str) -> None:
    """Pays for the imports that an exporter makes on its first call."""
    if exporter.startswith("plugin"):
        importlib.import_module("torch_onnx_ext")
    tiny = Case(lambda: torch.nn.Linear(4, 4), ("b 4",), {"b": 2}, {"b": 3})
    with tempfile.TemporaryDirectory() as folder:
        export(exporter, tiny, tiny.model(), tiny.inputs(tiny.example), f"{folder}/tiny.onnx")


def resident_mb(field: str) -> float:
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def count_nodes(graph: onnx.GraphProto) -> int:
    inner = [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    return sum(node.op_type != "Constant" for node in graph.node) + sum(map(count_nodes, inner))


def feed(session, case: Case, sizes: dict[str, int]) -> dict[str, np.ndarray]:
    tensors = dict(zip(case.names, case.inputs(sizes)))
    return {item.name: tensors[item.name].numpy() for item in session.get_inputs()}


def measure_export(name: str, exporter: str, path: str) -> Row:
    warm_up(exporter)
    case = CASES[name]
    model, inputs = case.model(), case.inputs(case.example)
    with torch.no_grad():
        model(*inputs)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    held, start = resident_mb("VmRSS"), time.perf_counter()
    export(exporter, case, model, inputs, path)
    row = {"export_s": time.perf_counter() - start, "extra_mb": resident_mb("VmHWM") - held}

    session = open_session(path)
    for sizes in (case.example, case.other):
        with torch.no_grad():
            wanted = [tensor.numpy() for tensor in tree_leaves(model(*case.inputs(sizes)))]
        for got, want in zip(session.run(None, feed(session, case, sizes)), wanted, strict=True):
            slack = 1e-3 * np.abs(want).max()
            if got.shape != want.shape or not np.allclose(got, want, rtol=1e-3, atol=slack):
                raise ValueError(f"the file differs from PyTorch at {sizes}")
    return row | {"nodes": count_nodes(onnx.load(path, load_external_data=False).graph)}


def measure_files(name: str, paths: dict[str, str]) -> dict[str, Row]:
    case, sessions = CASES[name], {}
    loads, runs = ({exporter: [] for exporter in paths} for _ in range(2))
    for _ in range(3):
        for exporter, path in paths.items():
            sessions.pop(exporter, None)
            start = time.perf_counter()
            sessions[exporter] = open_session(path)
            loads[exporter].append(time.perf_counter() - start)
    feeds = {exporter: feed(session, case, case.other) for exporter, session in sessions.items()}
    deadline, rounds = time.perf_counter() + LATENCY_SECONDS, 0
    while rounds < 9 or time.perf_counter() < deadline:
        rounds += 1
        for exporter, session in sessions.items():
            start = time.perf_counter()
            session.run(None, feeds[exporter])
            runs[exporter].append(time.perf_counter() - start)
    return {
        e: {
            "load_ms": 1e3 * statistics.median(loads[e]),
            "run_ms": 1e3 * statistics.median(runs[e]),
        }
        for e in paths
    }


def measure(name: str, exporters: list[str]) -> dict[str, Row]:
    rows, paths, failures = {}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for exporter in exporters:
            path = f"{folder}/{exporter}.onnx"
            try:
                rows[exporter] = in_child(measure_export, name, exporter, path)
                paths[exporter] = path
            except Exception as error:
                failures[exporter] = str(error).strip().partition("\n")[0][:80]
        for exporter, timings in in_child(measure_files, name, paths).items():
            rows[exporter] |= timings
    for exporter, row in rows.items():
        print_row(name, exporter, *(row[figure] for figure in FIGURES))
    for exporter, reason in failures.items():
        print_row(name, exporter, f"failed: {reason}", *[""] * (len(FIGURES) - 1))
    return rows


def print_ratios(results: dict[str, dict[str, Row]]) -> None:
    for rows in results.values():
        if peers := [row for exporter, row in rows.items() if exporter.startswith("stock")]:
            rows["best peer"] = {figure: min(row[figure] for row in peers) for figure in FIGURES}
    print_header("Geometric mean of", "Models", *FIGURES)
    for ours in EXPORTERS[:2]:
        for peer in (*EXPORTERS[2:], "best peer"):
            if pairs := [(r[ours], r[peer]) for r in results.values() if ours in r and peer in r]:
                means = (
                    statistics.geometric_mean(max(a[f], 0.01) / max(b[f], 0.01) for a, b in pairs)
                    for f in FIGURES
                )
                print_row(f"{ours} / {peer}", len(pairs), *(f"{mean:.2f}" for mean in means))


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("-k", default="", help=f"a pattern that selects among {', '.join(CASES)}")
    parser.add_argument("--exporters", nargs="+", choices=EXPORTERS, default=list(EXPORTERS))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    options = parser.parse_args()
    names = [name for name in CASES if re.search(options.k, name, re.IGNORECASE)]
    if not names:
        parser.error(f"no model matches {options.k!r}")

    torch.set_num_threads(1)
    importlib.import_module("transformers.modeling_utils")  # once, and not in every child
    print(describe_machine())
    print_header("Model", "Exporter", *FIGURES)
    results = {name: measure(name, options.exporters) for name in names}
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))
    print_ratios(results)


if __name__ == "__main__":
    main()
