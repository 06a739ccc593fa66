"""Writes docs/operators.md from the package's tables and from PyTorch's operator samples.

Needs the package expecttest, which PyTorch's samples import.
"""

import contextlib
import itertools
import re
import signal
import textwrap
import warnings
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import onnxruntime as ort
import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import torch_onnx_ext
from torch_onnx_ext.composites import COMPOSITES
from torch_onnx_ext.proxy.forms.table import FORMS
from torch_onnx_ext.symbolics.lookup import OLDEST_OPSET, OVERRIDDEN

NEWEST = 23
SAMPLES = 2
TIMEOUT = 8  # seconds of processor time for one export
# Uninitialised, sparse, private or only for a GPU.
LEFT_OUT = re.compile(r"empty|sparse|jiterator|^resize|^_(?!_)|^torch\.ops")

PAGE = """\
# Operators

`python docs/generate_operators.py` writes this page; edit that script. It was run with
torch {torch} and onnxruntime {ort}.

An operator takes the first of these that covers its arguments: an override, a composite, PyTorch's
own Python decomposition, PyTorch's symbolic. A symbolic that you register replaces all four.

## Lowest opset

Each of {count} entries of PyTorch's operator test database (OpInfo) was exported on up to {samples}
samples, in float32 where it takes that, with `dynamo=False`, `verify=False` and `strict=False`.
Axes longer than 1 were declared dynamic. An entry stands under the first opset at which every
sample was accepted within {timeout} s and onnxruntime loaded the file. Numbers were not compared
here; an export with verification does that. Other arguments or dtypes may need a higher opset.
A dagger (†) marks an entry that warned on some sample, as a runtime check does.
`split` and its kin have one because their samples return every piece, which fixes the count.

`F` is `torch.nn.functional`. A suffix such as `div.floor_rounding` is a variant in the database.

{measured}

## Overrides

These {overridden_count} operators are translated straight to ONNX nodes.

{overridden}

## Composites

These {composite_count} operators are restated in plain PyTorch, and captured like the model's code.
Where an operator also has an override, the composite serves the arguments that it declines.

{composites}

## Forms

These operators are restated where the model calls them, since the number or the rank of their
results may depend on a size, or since another operator covers them.

{forms}
"""


def listing(names: Iterable[str]) -> str:
    text = ", ".join(re.sub(r"[^†]+", r"`\g<0>`", name) for name in sorted(set(names)))
    return textwrap.fill(text, 100, break_long_words=False, break_on_hyphens=False)


def as_model(op, sample):
    leaves, layout = tree_flatten((sample.input, tuple(sample.args), dict(sample.kwargs)))

    def model(*tensors):
        given = iter(tensors)
        filled = [next(given) if torch.is_tensor(leaf) else leaf for leaf in leaves]
        first, args, kwargs = tree_unflatten(filled, layout)
        return op.op(first, *args, **kwargs)

    return model, tuple(leaf.detach().contiguous() for leaf in leaves if torch.is_tensor(leaf))


def samples_of(op) -> list:
    """A spread of the samples that PyTorch runs, avoiding scalars and empty tensors."""
    dtypes = (torch.float32, torch.int64, torch.complex64)
    dtype = next((d for d in dtypes if d in op.supported_dtypes("cpu")), None)
    found = []
    for sample in itertools.islice(op.sample_inputs("cpu", dtype), 40) if dtype else ():
        with contextlib.suppress(Exception):
            model, inputs = as_model(op, sample)
            outputs = tree_leaves(model(*(tensor.clone() for tensor in inputs)))
            if inputs and inputs[0].numel() > 1 and any(map(torch.is_tensor, outputs)):
                found.append((model, inputs))
    return found[:: max(len(found) // SAMPLES, 1)][:SAMPLES]


class ExportTimeout(BaseException):
    """Not an Exception, which the export would take for the model's own."""


def raise_timeout(*_) -> None:
    raise ExportTimeout


def attempt(model, inputs, opset: int) -> str | None:
    """None if the sample is refused; otherwise its mark."""
    names = [f"in{index}" for index in range(len(inputs))]
    axes = [{i: f"n{n}" for i, n in enumerate(tensor.shape) if n > 1} for tensor in inputs]
    signal.signal(signal.SIGPROF, raise_timeout)
    signal.setitimer(signal.ITIMER_PROF, TIMEOUT)
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", torch_onnx_ext.ExportWarning)
            program = torch_onnx_ext.export(
                model,
                inputs,
                input_names=names,
                dynamic_axes=dict(zip(names, axes)),
                opset_version=opset,
                dynamo=False,
                verify=False,
                strict=False,
                verbose=False,
            )
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        ort.InferenceSession(program.model_proto.SerializeToString(), options)
    except Exception, ExportTimeout:
        return None
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return "†" * any(w.category is torch_onnx_ext.ExportWarning for w in caught)


def lowest_opset(samples: list) -> tuple[int | None, str]:
    """Each sample starts from the opset that the one before it needed."""
    opset, marks = OLDEST_OPSET, [""]
    for sample in samples:
        mark = attempt(*sample, opset)
        if mark is None and attempt(*sample, NEWEST) is None:
            return None, ""
        while mark is None and opset < NEWEST:
            opset += 1
            mark = attempt(*sample, opset)
        marks.append(mark or "")
    return opset, max(marks)


def measure() -> dict[int | None, list[str]]:
    groups = defaultdict(list)
    # The database seeds its random operators, and a model that sets a seed is refused.
    database.wrapper_set_seed = lambda function, *args, **kwargs: function(*args, **kwargs)
    for op in database.op_db:
        if not LEFT_OUT.search(op.full_name) and (samples := samples_of(op)):
            opset, mark = lowest_opset(samples)
            groups[opset].append(op.full_name.replace("nn.functional.", "F.") + mark)
            print(op.full_name, opset, mark, flush=True)
    return groups


def by_family(table: dict[str, object]) -> str:
    families = defaultdict(list)
    for name, function in table.items():
        family = getattr(function, "func", function).__module__.rpartition(".")[2]
        families[family].append(name.removeprefix("aten::"))
    return "\n\n".join(f"**{f.title()}**\n{listing(families[f])}" for f in sorted(families))


def main() -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    groups = measure()
    count, refused = sum(map(len, groups.values())), groups.pop(None, [])
    sections = {f"From opset {opset}": groups[opset] for opset in sorted(groups)}
    sections[f"Refused on some sample, even at opset {NEWEST}"] = refused
    overridden = {name.removeprefix("aten::") for name in OVERRIDDEN if name.startswith("aten::")}
    page = PAGE.format(
        torch=torch.__version__,
        ort=ort.__version__,
        count=count,
        samples=SAMPLES,
        timeout=TIMEOUT,
        measured="\n\n".join(f"### {t} ({len(n)})\n\n{listing(n)}" for t, n in sections.items()),
        overridden_count=len(overridden),
        overridden=listing(overridden),
        composite_count=len(COMPOSITES),
        composites=by_family(COMPOSITES),
        forms=listing(FORMS),
    )
    Path(__file__).with_name("operators.md").write_text(page)


if __name__ == "__main__":
    main()
