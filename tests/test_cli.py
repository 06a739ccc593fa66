"""The torch-onnx-ext command."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import save_file
from support import assert_agrees, session_of

from torch_onnx_ext.cli import main

MODELS = """
import torch
print("loading")

def build():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.Flatten(2))

class Masked(torch.nn.Module):
    def forward(self, ids, mask=None, /, *, scale):
        return ids * mask * scale

class Pinned(torch.nn.Module):
    def forward(self, x):
        return torch.from_numpy(x.numpy().conj() * 2)

class Odd(torch.nn.Module):
    def forward(self, x):
        return (x, x) if x.size(0) % 2 else -x

def broken():
    return 1 / 0

def forgetful():
    pass
"""
GRAPH = """
<ir_version: 8, opset_import: ["": 17]>
g (float[n, 4] x) => (float[?, ?] y, int64[?, ?] found) {
    same = Identity(x)
    y = Concat <axis = 0> (same, x)
    found = NonZero(x)
}
"""


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    (tmp_path / "cli_models.py").write_text(MODELS)
    onnx.save(onnx.parser.parse_model(GRAPH), tmp_path / "g.onnx")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    yield lambda line: (main(line.split()), *capsys.readouterr())
    sys.modules.pop("cli_models", None)


def test_export(command):
    code, out, _ = command(
        "export cli_models:build x:float32[batch,3,height,width=9] -o m.onnx --json --opset 17"
    )
    result = json.loads(out)
    assert code == 0 and result["verified"] and result["opset"] == 17
    assert result["inputs"][0]["shape"] == ["batch", 3, "height", "width"]
    assert result["comparisons"][0]["sizes"]["width"] == 9
    assert_agrees(
        session_of("m.onnx"), sys.modules["cli_models"].build(), (torch.randn(3, 3, 5, 17),)
    )


def test_export_by_name(command):
    code, out, _ = command(
        "export cli_models:Masked ids:int64[b,t] mask:bool[b,t] --output-names y -i scale:float32[]"
    )
    assert code == 0 and "y  float32[b, t]" in out and out.endswith("Written to model.onnx\n")


def test_refusal_and_warning(command, tmp_path):
    code, out, err = command("export cli_models:Pinned x:float32[n,4] --json")
    assert code == 1 and "cli_models.py" in err and "cli_models.py" in json.loads(out)["error"]
    assert not (tmp_path / "model.onnx").exists()
    code, _, err = command("export cli_models:Odd x:float32[n,4]")
    assert code == 0 and "warning: The file checks" in err


@pytest.mark.parametrize(
    "line, cause",
    [
        ("export cli_models x:float32[2]", "package.module:factory"),
        ("export absent:build x:float32[2]", "No module named"),
        ("export cli_models:absent x:float32[2]", "absent"),
        ("export cli_models:broken x:float32[2]", "cli_models.py:"),
        ("export cli_models:forgetful x:float32[2]", "returned NoneType"),
        ("export cli_models:build x[2]", "cannot read the input"),
        ("export cli_models:build x:real[2]", "no dtype"),
        ("export cli_models:build x:float32[-1]", "cannot read the dimension"),
        ("export cli_models:build x:float32[n=2,n=3]", "two sizes"),
        ("export cli_models:build x:float32[1,4,8,8]", "channels"),
        ("export cli_models:build x:float32[1,3,8,8] -o no/m.onnx", "does not exist"),
        ("shapes absent.onnx", "No such file"),
        ("shapes cli_models.py", "not an ONNX file"),
        ("simplify g.onnx -o no/m.onnx", "does not exist"),
    ],
)
def test_mistakes(command, line, cause):
    code, out, err = command(line)
    (message,) = err.replace("loading\n", "").splitlines()
    assert (code, out) == (2, "") and cause in message


def test_shapes(command):
    code, out, _ = command("shapes g.onnx -o out.onnx")
    assert code == 0 and "y  float32[2*n, 4]" in out and "Unresolved: 1" in out
    assert onnx.load("out.onnx").graph.output[0].type.tensor_type.shape.dim[0].dim_param == "2*n"
    assert json.loads(command("shapes g.onnx --json")[1])["unresolved"][0]["name"] == "found"


def test_simplify(command):
    result = json.loads(command("simplify g.onnx -o out.onnx --json")[1])
    assert result == {"nodes_before": 3, "nodes_after": 2, "output": "out.onnx"}


@pytest.mark.parametrize("output", ["m.onnx", "other.onnx"])
@pytest.mark.parametrize("name", ["shapes", "simplify"])
def test_data_file_is_carried_over(command, name, output):
    command("export cli_models:build x:float32[n,3,8,8] -o m.onnx --external-data")
    assert command(f"{name} m.onnx -o {output}")[0] == 0
    assert_agrees(session_of(output), sys.modules["cli_models"].build(), (torch.randn(3, 3, 8, 8),))


@pytest.mark.parametrize("name", ["shapes", "simplify"])
@pytest.mark.parametrize(
    "damage, cause",
    [
        ("cut", "truncated"),
        ("empty", "empty"),
        ("no data", "missing"),
        ("cut data", "truncated"),
        ("escape", "outside its folder"),
        ("dangling", "nowhere"),
    ],
)
def test_damaged_files(command, tmp_path, name, damage, cause):
    (tmp_path / "in").mkdir()
    path, data = tmp_path / "in/m.onnx", tmp_path / "in/m.onnx.data"
    torch.onnx.export(torch.nn.Linear(32, 32), (torch.ones(32),), path, verify=False)
    proto = onnx.load(path, load_external_data=False)
    if damage == "escape":
        data.rename(tmp_path / "m.onnx.data")
        for entry in (
            e for t in proto.graph.initializer for e in t.external_data if e.key == "location"
        ):
            entry.value = "../m.onnx.data"
    if damage == "dangling":
        proto.graph.node[0].input[0] = "nowhere"
    path.write_bytes(proto.SerializeToString()[: {"cut": 60, "empty": 0}.get(damage)])
    if damage == "no data":
        data.unlink()
    if damage == "cut data":
        data.write_bytes(b"short")
    code, out, err = command(f"{name} in/m.onnx -o out.onnx")
    assert (code, out, err.count("\n")) == (2, "", 1) and cause in err
    assert not (tmp_path / "out.onnx").exists()


def test_any_damaged_byte(command, tmp_path):
    content = (tmp_path / "g.onnx").read_bytes()
    for position in range(len(content)):
        (tmp_path / "m.onnx").write_bytes(content[:position] + b"\x85" + content[position + 1 :])
        code, _, err = command("simplify m.onnx -o out.onnx")
        assert code == 0 or (code, err.count("\n")) == (2, 1)


@pytest.mark.parametrize("name", ["", "export", "shapes", "simplify"])
def test_help(command, capsys, name):
    with pytest.raises(SystemExit, match="0"):
        command(f"{name} --help")
    assert "exit status" in " ".join(capsys.readouterr().out.split())


def test_libraries_add_no_lines_to_an_error(command, tmp_path):
    onnx.save(onnx.parser.parse_model(GRAPH.replace("NonZero(x)", "NonZero(z)")), "m.onnx")
    line = [sys.executable, *"-m torch_onnx_ext shapes m.onnx".split()]
    done = subprocess.run(line, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and "'z'" in done.stderr


def test_work_on_files_does_not_load_torch(command):
    line = [sys.executable, *"-X importtime -m torch_onnx_ext simplify g.onnx -o out.onnx".split()]
    done = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {row.rpartition("|")[2].strip() for row in done.stderr.splitlines()}
    assert "onnx_ir" in imported and "torch" not in imported


def test_a_reader_that_stops_early_is_no_error(command):
    line = [sys.executable, *"-m torch_onnx_ext shapes g.onnx".split()]
    with subprocess.Popen(line, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


@pytest.mark.parametrize("suffix", ["npz", "safetensors"])
def test_factory_arguments_and_tensor_files(command, suffix):
    for name, count in (("example", 2), ("check", 5)):
        tensors = {"input": np.random.rand(count, 3).astype("f")}
        np.savez(name, **tensors) if suffix == "npz" else save_file(tensors, f"{name}.{suffix}")
    factory = "torch.nn:LayerNorm --arg [3] --kwarg eps=0.5"
    files = f"--example example.{suffix} --check check.{suffix}"
    code, out, _ = command(f"export {factory} {files} --dtype float16 --json")
    (declared,) = json.loads(out)["inputs"]
    assert (code, declared["dtype"], declared["shape"]) == (0, "float16", ["input_dim0", 3])
    assert command(f"verify torch.nn:LayerNorm model.onnx --arg 3 --kwarg eps=0.5 {files}")[0] == 0


def test_verify_reads_the_inputs_from_the_file(command):
    command("export torch.nn:LeakyReLU input:float32[n,3] --arg 0.5")
    assert command("verify torch.nn:LeakyReLU model.onnx --arg 0.5")[0] == 0
    code, _, err = command("verify torch.nn:LeakyReLU model.onnx --arg 0.25")
    assert code == 1 and "differs" in err


def test_argument_is_never_evaluated(command, tmp_path):
    code, _, err = command("export torch.nn:Softmax input:float32[3] --arg open('made','w')")
    assert code and not (tmp_path / "made").exists()


@pytest.mark.parametrize("name", ["pickled.npz", "text.npz", "text.safetensors"])
def test_unreadable_tensor_file(command, tmp_path, name):
    (tmp_path / name).write_text("no tensors")
    np.savez("pickled", input=np.array([{}]))
    code, _, err = command(f"export torch.nn:GELU --example {name}")
    assert code == 2 and f"cannot read {name}" in err
