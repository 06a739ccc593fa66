"""Exports torch.nn's layers over their options, with the plugin and with PyTorch's traced exporter.

Each file is compared with PyTorch at the example's size and at another. The exit status is 1 if
the plugin's file is wrong, or if a case is right only with PyTorch's exporter.
"""

import argparse
import collections
import contextlib
import copy
import io
import itertools
import multiprocessing
import os
import random
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Literal, NamedTuple

import numpy as np
import onnxruntime as ort
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

import torch_onnx_ext

type Outcome = Literal["right", "refused", "crashes", "wrong"]

OPSETS = (13, 17, 20)
# The size of each dynamic axis in the example, and in the second run.
AXIS_SIZES = {"b": (2, 3), "t": (7, 10), "s": (5, 4), "d": (6, 7), "h": (8, 11), "w": (9, 14)}
SPATIAL_SPECS = {1: "b 4 w", 2: "b 4 h w", 3: "b 4 d h w"}
BOOLEANS = (False, True)
REDUCTIONS = ("none", "mean", "sum")
FILLS = {
    "": torch.randn,
    "unit": torch.rand,
    "index": lambda shape: torch.randint(4, shape),
    "sign": lambda shape: torch.randint(2, shape) * 2.0 - 1,
    "labels": lambda shape: torch.randint(-1, 4, shape),
}


class Case(NamedTuple):
    """A spec is an input's dimensions and an optional fill: ``"b t 4"``, ``"b t:index"``."""

    layer: str
    specs: tuple[str, ...]
    options: dict[str, object]

    def __str__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        return f"{self.layer}({options}) on {' | '.join(self.specs)}"


def combine_options(layers: str, *specs: str, **choices: Sequence[object]) -> Iterator[Case]:
    """One case for each layer and each combination of the ``choices``."""
    for layer, values in itertools.product(layers.split(), itertools.product(*choices.values())):
        yield Case(layer, specs, dict(zip(choices, values)))


# fmt: off
def generate_spatial_cases(n: int, spec: str) -> Iterator[Case]:
    window = dict(kernel_size=[1, 2, 3], stride=[1, 2, 3], padding=[0, 1])
    convolution = dict(window, in_channels=[4], out_channels=[4], dilation=[1, 2], groups=[1, 2, 4],
                       bias=BOOLEANS)
    yield from combine_options(f"Conv{n}d", spec, **convolution | dict(
        padding=[0, 1, "same", "valid"],
        padding_mode=["zeros", "reflect", "replicate", "circular"]))
    yield from combine_options(f"ConvTranspose{n}d", spec, **convolution, output_padding=[0, 1])
    yield from combine_options(f"MaxPool{n}d", spec, **window, dilation=[1, 2], ceil_mode=BOOLEANS,
                               return_indices=BOOLEANS)
    divisor = dict(divisor_override=[None, 3]) if n > 1 else {}
    yield from combine_options(f"AvgPool{n}d", spec, **window, **divisor, ceil_mode=BOOLEANS,
                               count_include_pad=BOOLEANS)
    yield from combine_options(f"LPPool{n}d", f"{spec}:unit", norm_type=[1, 2, 3],
                               kernel_size=[2, 3], stride=[None, 1], ceil_mode=BOOLEANS)
    output_size = [1, 2, 5, *[(None, *[1] * (n - 1))] * (n > 1)]
    yield from combine_options(f"AdaptiveAvgPool{n}d", spec, output_size=output_size)
    yield from combine_options(f"AdaptiveMaxPool{n}d", spec, output_size=output_size,
                               return_indices=BOOLEANS)
    yield from combine_options(f"BatchNorm{n}d InstanceNorm{n}d", spec, num_features=[4],
                               affine=BOOLEANS, track_running_stats=BOOLEANS, eps=[1e-5, 0.1])
    padding = [0, 2, (1, 2) * n, (-1, 2) * n]
    yield from combine_options(
        f"ZeroPad{n}d ReflectionPad{n}d ReplicationPad{n}d CircularPad{n}d", spec, padding=padding)
    yield from combine_options(f"ConstantPad{n}d", spec, padding=padding, value=[0, -1.5])
    yield from combine_options(f"Dropout{n}d", spec)
    modes = ["nearest", "nearest-exact", "area", ("linear", "bilinear", "trilinear")[n - 1]]
    resize = dict(mode=modes + ["bicubic"] * (n == 2), align_corners=[None, True])
    yield from combine_options("Upsample", spec, **resize, size=[1, 5, 16])
    yield from combine_options("Upsample", spec, **resize, scale_factor=[0.5, 1.05, 1.5, 2, 2.1],
                               recompute_scale_factor=[None, True])
    yield from combine_options("GroupNorm", spec, num_groups=[1, 2, 4], num_channels=[4],
                               affine=BOOLEANS)
    yield from combine_options("LocalResponseNorm", spec, size=[1, 2, 3], alpha=[1e-4, 0.5])
    yield from combine_options("PReLU", spec, num_parameters=[1, 4])
    yield from combine_options("ChannelShuffle", spec, groups=[1, 2])


def generate_sequence_cases() -> Iterator[Case]:
    recurrent = dict(input_size=[4], hidden_size=[3], num_layers=[1, 2], bias=BOOLEANS,
                     batch_first=BOOLEANS, bidirectional=BOOLEANS)
    for spec in ("t b 4", "t 4"):
        yield from combine_options("RNN", spec, **recurrent, nonlinearity=["tanh", "relu"])
        yield from combine_options("GRU", spec, **recurrent)
        yield from combine_options("LSTM", spec, **recurrent, proj_size=[0, 2])
    for spec in ("b 4", "4"):
        yield from combine_options("RNNCell GRUCell LSTMCell", spec, input_size=[4],
                                   hidden_size=[3], bias=BOOLEANS)
    attention = dict(embed_dim=[4], num_heads=[1, 2], bias=BOOLEANS, add_bias_kv=BOOLEANS,
                     add_zero_attn=BOOLEANS)
    yield from combine_options("MultiheadAttention", "t b 4", "s b 4", "s b 4", **attention)
    yield from combine_options("MultiheadAttention", "b t 4", "b s 3", "b s 5", **attention,
                               kdim=[3], vdim=[5], batch_first=[True])
    block = dict(d_model=[4], nhead=[2], dim_feedforward=[8], activation=["relu", "gelu"],
                 norm_first=BOOLEANS, bias=BOOLEANS)
    yield from combine_options("TransformerEncoderLayer", "t b 4", **block, batch_first=BOOLEANS)
    yield from combine_options("TransformerDecoderLayer", "t b 4", "s b 4", **block)
    table = dict(num_embeddings=[5], embedding_dim=[3], padding_idx=[None, 1], max_norm=[None, 1.0])
    yield from combine_options("Embedding", "b t:index", **table)
    for specs in (["b t:index"], ["t:index", "b:offsets"]):
        yield from combine_options("EmbeddingBag", *specs, **table, mode=["sum", "mean", "max"],
                                   include_last_offset=BOOLEANS)
    yield from combine_options("EmbeddingBag", "t:index", "b:offsets", "t", **table, mode=["sum"])


def generate_pointwise_cases(spec: str) -> Iterator[Case]:
    yield from combine_options("""Identity Sigmoid Tanh LogSigmoid Softsign Tanhshrink Dropout
                               AlphaDropout FeatureAlphaDropout""", spec)
    yield from combine_options("ReLU ReLU6 SELU SiLU Mish Hardswish Hardsigmoid RReLU", spec,
                               inplace=BOOLEANS)
    yield from combine_options("ELU CELU", spec, alpha=[1.0, 0.3, -2.0])
    yield from combine_options("LeakyReLU", spec, negative_slope=[0, 0.2, -3.0])
    yield from combine_options("GELU", spec, approximate=["none", "tanh"])
    yield from combine_options("Hardtanh", spec, min_val=[-1, 0.2], max_val=[0.5, 2])
    yield from combine_options("Hardshrink Softshrink", spec, lambd=[0, 0.5])
    yield from combine_options("Softplus", spec, beta=[1, 0.5, -2], threshold=[20, 1])
    yield from combine_options("Threshold", spec, threshold=[0, 0.5], value=[0, -2.0])
    yield from combine_options("Softmax Softmin LogSoftmax GLU", spec, dim=[0, 1, -1])
    yield from combine_options("Linear", spec, in_features=[4], out_features=[1, 3], bias=BOOLEANS)
    yield from combine_options("Bilinear", spec, spec, in1_features=[4], in2_features=[4],
                               out_features=[3], bias=BOOLEANS)
    norm = dict(normalized_shape=[4, (2, 4)], elementwise_affine=BOOLEANS)
    yield from combine_options("LayerNorm", spec, **norm, bias=BOOLEANS)
    yield from combine_options("RMSNorm", spec, **norm, eps=[None, 0.1])
    yield from combine_options("Flatten", spec, start_dim=[0, 1], end_dim=[-1, 1])
    yield from combine_options("Unflatten", spec, dim=[-1], unflattened_size=[(2, 2), (-1, 1)])
    yield from combine_options("CosineSimilarity", spec, spec, dim=[0, -1])
    yield from combine_options("PairwiseDistance", spec, spec, p=[1, 2, 3], keepdim=BOOLEANS)


def generate_loss_cases() -> Iterator[Case]:
    def combine_losses(layers: str, *specs: str, **choices: Sequence[object]) -> Iterator[Case]:
        return combine_options(layers, *specs, reduction=REDUCTIONS, **choices)

    weight = [None, torch.tensor([1.0, 2.0, 0.5, 3.0])]
    yield from combine_losses("L1Loss MSELoss SmoothL1Loss HuberLoss", "b 4", "b 4")
    yield from combine_losses("SoftMarginLoss HingeEmbeddingLoss", "b 4", "b 4:sign")
    yield from combine_losses("BCELoss MultiLabelSoftMarginLoss", "b 4:unit", "b 4:unit",
                              weight=weight)
    yield from combine_losses("BCEWithLogitsLoss", "b 4", "b 4:unit", weight=weight,
                              pos_weight=weight)
    yield from combine_losses("KLDivLoss", "b 4", "b 4:unit", log_target=BOOLEANS)
    yield from combine_losses("PoissonNLLLoss", "b 4:unit", "b 4:unit", log_input=BOOLEANS,
                              full=BOOLEANS)
    yield from combine_losses("GaussianNLLLoss", "b 4", "b 4", "b 4:unit", full=BOOLEANS)
    for specs in (("t 4", "t:index"), ("b 4 h w", "b h w:index")):
        yield from combine_losses("NLLLoss", *specs, weight=weight, ignore_index=[-100, 1])
        yield from combine_losses("CrossEntropyLoss", *specs, weight=weight,
                                  ignore_index=[-100, 1], label_smoothing=[0.0, 0.1])
    yield from combine_losses("CrossEntropyLoss", "b 4", "b 4:unit", weight=weight)
    yield from combine_losses("MultiMarginLoss", "b 4", "b:index", p=[1, 2], weight=weight)
    yield from combine_losses("MultiLabelMarginLoss", "b 4", "b 4:labels")
    yield from combine_losses("MarginRankingLoss", "b", "b", "b:sign", margin=[0.0, 0.5])
    yield from combine_losses("CosineEmbeddingLoss", "b 4", "b 4", "b:sign", margin=[0.0, 0.5])
    yield from combine_losses("TripletMarginLoss", "b 4", "b 4", "b 4", p=[1, 2], swap=BOOLEANS)


def generate_cases() -> Iterator[Case]:
    for n, spec in SPATIAL_SPECS.items():
        yield from generate_spatial_cases(n, spec)
        yield from generate_spatial_cases(n, spec.removeprefix("b "))
    yield from generate_sequence_cases()
    for spec in ("4", "b 4", "b t 2 4"):
        yield from generate_pointwise_cases(spec)
    yield from generate_loss_cases()
    patches = dict(kernel_size=[2], dilation=[1, 2], padding=[0, 1], stride=[1, 2])
    for spec in ("b 4 8 6", "4 8 6", "b 4 h 6"):
        yield from combine_options("Unfold", spec, **patches)
        yield from combine_options("PixelShuffle", spec, upscale_factor=[1, 2])
        yield from combine_options("PixelUnshuffle", spec, downscale_factor=[1, 2])
        yield from combine_options("Softmax2d", spec)
    yield from combine_options("Fold", "b 8 9", **patches, output_size=[2, 3, 4, 5, 6])
# fmt: on


def generate_inputs(case: Case, run_index: int) -> tuple[Tensor, ...]:
    inputs = []
    for spec in case.specs:
        dims, _, fill = spec.partition(":")
        shape = [int(d) if d.isdigit() else AXIS_SIZES[d][run_index] for d in dims.split()]
        if fill == "offsets":  # include_last_offset requires the last to be the index count
            inputs.append(torch.linspace(0, len(inputs[0]), shape[0]).long())
        else:
            inputs.append(FILLS[fill](shape))
    return tuple(inputs)


class Reference(NamedTuple):
    """A layer, and its inputs and expected outputs for each run."""

    layer: nn.Module
    inputs: list[tuple[Tensor, ...]]
    outputs: list[list[np.ndarray]]


@torch.no_grad()
def run_eagerly(case: Case) -> Reference | None:
    """None if PyTorch rejects the options or the inputs."""
    torch.manual_seed(0)
    inputs = [generate_inputs(case, run_index) for run_index in range(2)]
    try:
        layer = getattr(nn, case.layer)(**case.options).eval()
        if case.layer.startswith(("BatchNorm", "InstanceNorm", "GroupNorm", "LayerNorm", "RMS")):
            for tensor in layer.state_dict().values():  # the initial values hide a missing term
                tensor.copy_(torch.rand(tensor.shape) + 0.5)
        results = [copy.deepcopy(layer)(*copy.deepcopy(run)) for run in inputs]
    except RuntimeError, ValueError, IndexError, AssertionError:
        return None
    outputs = [[tensor.numpy() for tensor in tree_leaves(result)] for result in results]
    return Reference(layer, inputs, outputs)


def sample_cases(pattern: str, per_layer: int, seed: int) -> Iterator[Case]:
    """Up to ``per_layer`` valid cases of each layer whose name matches ``pattern``."""
    cases_by_layer = collections.defaultdict(list)
    for case in generate_cases():
        if re.search(pattern, case.layer):
            cases_by_layer[case.layer].append(case)
    for cases in cases_by_layer.values():
        random.Random(seed).shuffle(cases)
        yield from itertools.islice(filter(run_eagerly, cases), per_layer)


def evaluate_export(case: Case, opset: int, use_plugin: bool) -> tuple[Outcome, str]:
    reference = run_eagerly(case)
    assert reference is not None, f"PyTorch rejects {case}"
    names = [f"input_{index}" for index in range(len(case.specs))]
    dynamic_axes = {
        name: {axis: d for axis, d in enumerate(spec.partition(":")[0].split()) if d in AXIS_SIZES}
        for name, spec in zip(names, case.specs)
    }
    file = io.BytesIO()
    layer, example = copy.deepcopy((reference.layer, reference.inputs[0]))
    try:
        with contextlib.nullcontext() if use_plugin else torch_onnx_ext.disabled():
            torch.onnx.export(
                layer,
                example,
                file,
                input_names=names,
                dynamic_axes=dynamic_axes,
                opset_version=opset,
                dynamo=False,
            )
    except Exception as error:  # PyTorch's exporter raises many types
        return "refused", str(error)
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = ort.InferenceSession(file.getvalue(), options)
        for inputs, expected_outputs in zip(reference.inputs, reference.outputs):
            feed = {i.name: inputs[names.index(i.name)].numpy() for i in session.get_inputs()}
            for actual, expected in zip(session.run(None, feed), expected_outputs, strict=True):
                np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=1e-4, strict=True)
    except AssertionError as error:
        return "wrong", str(error)
    except Exception as error:  # onnxruntime's errors share no other base class
        return "crashes", str(error)
    return "right", ""


def silence_output() -> None:
    """PyTorch's exporter prints whole graphs, from C++."""
    for stream in (sys.stdout, sys.stderr):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


class Worker:
    """Evaluates exports in a child process, which is replaced when an export kills it."""

    def __init__(self) -> None:
        self.executor: ProcessPoolExecutor | None = None

    def evaluate_export(self, case: Case, opset: int, use_plugin: bool) -> tuple[Outcome, str]:
        context = multiprocessing.get_context("fork")
        self.executor = self.executor or ProcessPoolExecutor(1, context, silence_output)
        try:
            return self.executor.submit(evaluate_export, case, opset, use_plugin).result()
        except BrokenProcessPool:
            self.executor = None
            return "crashes", "the process died"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", help="a pattern that selects layers by name")
    parser.add_argument("--per-layer", type=int, default=20, help="option sets for each layer")
    parser.add_argument("--seed", type=int, default=0, help="picks the option sets")
    args = parser.parse_args()

    warnings.simplefilter("ignore")
    worker = Worker()
    counts: collections.Counter[tuple[str, Outcome]] = collections.Counter()
    failure_count = 0
    for case in sample_cases(args.k, args.per_layer, args.seed):
        for opset in OPSETS:
            outcome, detail = worker.evaluate_export(case, opset, use_plugin=True)
            stock_outcome, _ = worker.evaluate_export(case, opset, use_plugin=False)
            counts.update([("plugin", outcome), ("stock-trace", stock_outcome)])
            if outcome != "right":
                failure_count += outcome != "refused" or stock_outcome == "right"
                summary = " ".join(detail.split())[:200]
                print(
                    f"{case}, opset {opset}: {outcome} (stock-trace: {stock_outcome}): {summary}",
                    flush=True,
                )
    for (exporter, outcome), count in sorted(counts.items()):
        print(f"{exporter}: {count} {outcome}")
    return int(failure_count > 0)


if __name__ == "__main__":
    sys.exit(main())
