"""However an export ends, the files, the model and torch are as they were."""

import builtins
import concurrent.futures
import copy
import errno
import gc
import os
import random
import shutil
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest
import torch
from support import assert_agrees, export, session_of
from torch import nn
from torch.jit._trace import trace

import torch_onnx_ext
from torch_onnx_ext import ExportError, ExportWarning
from torch_onnx_ext.signature.eager import EagerRunner
from torch_onnx_ext.signature.example import Example
from torch_onnx_ext.signature.state import Snapshot

X = torch.linspace(-1, 1, 3 * 32).reshape(3, 32)
AXES = {"dynamic_axes": {"x": {0: "batch"}}}
OLD = {"m.onnx": b"old model", "m.onnx.data": b"old data"}


class Untidy(nn.Module):
    def __init__(self, ending):
        super().__init__()
        self.linear, self.norm, self.ending = nn.Linear(32, 32), nn.BatchNorm1d(32).eval(), ending
        self.calls, self.cached, self.history = nn.Buffer(torch.zeros(())), None, []

    def forward(self, x):
        self.calls.add_(1)
        self.linear.bias.data.mul_(2)
        self.cached, self.added = x.sum(), 1
        self.history.append(int(x.size(1)))
        torch.rand(1), np.random.rand(), random.random()
        return self.ending(self.norm(self.linear(x.add_(1))))


def raising(error):
    def ending(*_):
        raise error

    return ending


def process_state():
    functions = (torch.cond, torch.compiler.is_compiling, torch.backends.mha.get_fastpath_enabled)
    return (
        [function.__code__ for function in (*functions, Untidy.forward)],
        [dict(vars(owner)) for owner in (torch.autograd.Function, torch.Tensor, builtins)],
        (torch.is_grad_enabled(), torch.onnx.is_in_onnx_export(), torch.jit.is_tracing()),
        (gc.isenabled(), sys.gettrace(), list(warnings.filters), torch.initial_seed()),
        (torch.get_rng_state().tolist(), np.random.get_state()[2], random.getstate()),
    )


@pytest.fixture
def folder(tmp_path):
    for name, content in OLD.items():
        (tmp_path / name).write_bytes(content)
    return tmp_path


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore::torch_onnx_ext.ExportWarning")
@pytest.mark.parametrize(
    "ending, error",
    [
        (lambda x: x, None),
        (lambda x: torch.from_numpy(x.numpy().conj() * 2), ExportError),
        (raising(ZeroDivisionError), ZeroDivisionError),
        (raising(KeyboardInterrupt), KeyboardInterrupt),
    ],
)
def test_everything_is_restored(folder, ending, error):
    torch.onnx.export(nn.ReLU(), (X,))  # imports add warning filters
    model, x = Untidy(ending), X.clone()
    weights, attributes, before = (
        copy.deepcopy(model.state_dict()),
        set(vars(model)),
        process_state(),
    )
    if error is None:
        torch.onnx.export(model, (x,), folder / "m.onnx", **AXES)
    else:
        with pytest.raises(error):
            torch.onnx.export(model, (x,), folder / "m.onnx", **AXES)
    assert contents(folder).keys() == OLD.keys() and (contents(folder) == OLD) == bool(error)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert (model.cached, model.history, set(vars(model))) == (None, [], attributes)
    assert (model.training, model.linear.training, model.norm.training) == (True, True, False)
    assert torch.equal(x, X) and process_state() == before


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
@pytest.mark.parametrize("external", [False, True])
def test_failure_while_writing(folder, monkeypatch, error, external):
    for kind in ("onnx_ir.Tensor", "onnx_ir.LazyTensor", "onnx_ir.tensor_adapters.TorchTensor"):
        monkeypatch.setattr(f"{kind}.tofile", raising(error))
    with pytest.raises(type(error)):
        torch.onnx.export(nn.Linear(32, 32), (X,), folder / "m.onnx", external_data=external)
    assert contents(folder) == OLD


@pytest.mark.parametrize("external", [False, True])
def test_no_room_for_the_last_bytes(folder, external):
    resource = pytest.importorskip("resource")
    model, limits = nn.Linear(32, 100), resource.getrlimit(resource.RLIMIT_FSIZE)
    options = {"external_data": external, "verify": False}
    torch.onnx.export(model, (X[None],), folder / "m.onnx", **options)
    before = contents(folder)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max(map(len, before.values())) - 10, limits[1]))
    try:
        with pytest.raises(OSError):
            torch.onnx.export(model, (X[None],), folder / "m.onnx", **options)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


@pytest.mark.parametrize("had_files", [True, False])
@pytest.mark.parametrize("name", OLD)
def test_interrupt_between_the_two_files(folder, monkeypatch, name, had_files):
    pending = [KeyboardInterrupt]

    def interrupting(move):
        def moved(source, target):
            if os.fspath(target) == str(folder / name) and pending:
                raise pending.pop()
            move(source, target)

        return moved

    for path in [] if had_files else list(folder.iterdir()):
        path.unlink()
    monkeypatch.setattr(os, "replace", interrupting(os.replace))
    monkeypatch.setattr(os, "rename", interrupting(os.rename))
    with pytest.raises(KeyboardInterrupt):
        torch.onnx.export(nn.Linear(32, 32), (X,), folder / "m.onnx")
    assert contents(folder) == (OLD if had_files else {})


@pytest.mark.parametrize("owner, name", [(shutil, "rmtree"), (Snapshot, "restore")])
def test_interrupt_during_the_clean_up(folder, monkeypatch, owner, name):
    original, pending = getattr(owner, name), [KeyboardInterrupt]

    def interrupted(*args, **kwargs):
        if pending:
            raise pending.pop()
        original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        torch.onnx.export(model := nn.Linear(32, 32), (X,), folder / "m.onnx", verify=False)
    assert contents(folder).keys() == OLD.keys() and model.training


def test_a_warning_made_an_error_writes_nothing(folder):
    with pytest.raises(ExportWarning):
        torch.onnx.export(Untidy(lambda x: x), (X,), folder / "m.onnx")
    assert contents(folder) == OLD


def test_two_threads(tmp_path):
    shared = nn.Sequential(nn.Linear(32, 32), nn.Dropout())

    def export(index):
        def model(x):
            return shared(x)[: len(x) - 1] * index

        torch.onnx.export(model, (X,), tmp_path / f"{index}.onnx", **AXES)
        return model

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        models = list(pool.map(export, range(6)))
    assert shared.training
    shared.eval()
    for index, model in enumerate(models):
        assert_agrees(session_of(tmp_path / f"{index}.onnx"), model, (torch.randn(5, 32),))


def test_disabled_is_for_one_thread():
    with torch_onnx_ext.disabled(), concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.onnx.export, nn.ReLU(), (X,)).result().report.verified


def test_nothing_holds_on_to_the_model():
    model = nn.Sequential(nn.Linear(32, 8), nn.TransformerEncoderLayer(8, 2, 8))
    torch.onnx.export(model, (X,), dynamic_axes={"input": [0]})
    references = [weakref.ref(item) for item in (model, *model.parameters())]
    del model
    gc.collect()
    assert not any(reference() is not None for reference in references)


class Writer(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.weight = write, nn.Parameter(torch.full((3, 32), 2.0))
        self.array = self.weight.detach().numpy()

    def forward(self, x):
        self.write(self, x)
        return x * 2


WRITES = {
    "data": lambda m, x: setattr(m.weight, "data", m.weight.data * 0.9 + x.mean()),
    "dtype": lambda m, x: m.double(),
    "set_": lambda m, x: m.weight.set_(torch.zeros(5)),
    "view": lambda m, x: m.weight.data[1].mul_(3),
    "item": lambda m, x: m.weight.data.__setitem__(0, 7),
    "augmented": lambda m, x: m.weight.data.__iadd__(1),
    "out": lambda m, x: torch.neg(m.weight, out=m.weight.data),
    "init": lambda m, x: nn.init.uniform_(m.weight),
    "max_norm": lambda m, x: nn.functional.embedding(torch.tensor([1]), m.weight, max_norm=1),
    "numpy": lambda m, x: m.weight.detach().numpy().fill(0),
    "stored array": lambda m, x: m.array.fill(0),
    "requires_grad": lambda m, x: m.weight.requires_grad_(False),
}


@pytest.mark.parametrize("name", WRITES)
def test_eager_run_restores_parameters(name):
    program, model = torch.onnx.export(lambda x: x * 2, (X,)), Writer(WRITES[name])
    if name != "stored array":
        del model.array
    address = model.weight.data_ptr()
    assert torch_onnx_ext.verify(model, (X,), program).verified
    torch.testing.assert_close(model.weight.data, torch.full((3, 32), 2.0), rtol=0, atol=0)
    assert model.weight.data_ptr() == address and model.weight.requires_grad


@pytest.mark.filterwarnings("ignore")
def test_eager_run_restores_parameters_of_a_script():
    program, model = torch.onnx.export(lambda x: x * 2, (X,)), Writer(lambda m, x: m.weight.add_(1))
    with torch.no_grad():
        traced = trace(model, X, check_trace=False)
    before = traced.weight.clone()
    assert torch_onnx_ext.verify(traced, (X,), program).verified
    assert torch.equal(traced.weight, before)


def test_eager_run_copies_no_parameter_that_it_only_reads():
    model = nn.Sequential(nn.Linear(32, 1024), nn.ReLU(inplace=True), nn.Linear(1024, 1024))
    with torch.profiler.profile(profile_memory=True) as profile:
        EagerRunner(Example.of(model, (X,), None), 17, False).run([X])
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < model[0].weight.nbytes


def test_file_holds_no_comment_or_path_from_the_source():
    def model(x):
        if x.sum() > 1e9:  # confidential
            x = x + torch.from_numpy(x.numpy().conj())
        if x.max() > len("/home/private") * 1e9:
            x = x + torch.load("/home/private/bias.pt")
        return x * 2

    with pytest.warns(torch_onnx_ext.ExportWarning):
        content = export(model, ["t"], {"t": 4}).model_proto.SerializeToString()
    assert b"x.sum() > 1e9" in content
    assert b"confidential" not in content and b"private" not in content


def test_generated_offsets_do_not_crash_the_capture():
    script = """
import torch, torch_onnx_ext
bag = torch.nn.EmbeddingBag(10, 3, padding_idx=0)
inputs, axes = (torch.arange(17) % 10, torch.tensor([0, 3, 5])), {"ids": [0], "offsets": [0]}
assert torch.onnx.export(bag, inputs, input_names=list(axes), dynamic_axes=axes).report.verified
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
