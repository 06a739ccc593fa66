"""Whatever is at the destination ends as one whole model, old or new."""

import os

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from test_inference import parse

from torch_onnx_ext import ExportError, files

TEXT_SUFFIXES = [".textproto", ".json", ".onnxtxt"]
pytestmark = pytest.mark.filterwarnings("ignore:The onnxtxt format is experimental")


def save_model(path, version, external=True):
    """The weights and the graph's name both carry the version."""
    proto = parse(f"version{version} (float[512] x) => (float[512] y) {{ y = Mul(x, w) }}")
    weight = np.full(512, version, np.float32)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    files.check_destination(path)
    with files.staged(path) as staging:
        files.write(ir.from_proto(proto), staging.path, external)
        staging.publish()


def read_version(path):
    graph = files.load(path).graph
    version = int(graph.initializers["w"].const_value.numpy()[0])
    assert graph.name == f"version{version}"
    return version


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("name", ["m.onnx", "latest.onnx"])
@pytest.mark.parametrize("suffixes", [[""], [".data"], ["", ".data"]])
def test_links(tmp_path, suffixes, name, external):
    (tmp_path / "real").mkdir()
    save_model(tmp_path / "real/m.onnx", 1)
    for suffix in suffixes:
        (tmp_path / f"{name}{suffix}").symlink_to(f"real/m.onnx{suffix}")
    save_model(tmp_path / name, 2, external)
    is_followed = "" in suffixes and (not external or (len(suffixes), name) == (2, "m.onnx"))
    assert read_version(tmp_path / name) == 2
    assert read_version(tmp_path / "real/m.onnx") == (2 if is_followed else 1)
    assert (tmp_path / name).is_symlink() == is_followed
    assert not list(tmp_path.rglob(".onnx-*"))


@pytest.mark.parametrize("name", ["m.onnx", "m.onnx.data"])
@pytest.mark.parametrize("is_link", [False, True])
def test_directory_is_preserved(tmp_path, name, is_link):
    directory = tmp_path / ("linked" if is_link else name)
    directory.mkdir()
    (directory / "notes.txt").touch()
    if is_link:
        (tmp_path / name).symlink_to(directory)
    with pytest.raises(ExportError, match=name):
        save_model(tmp_path / "m.onnx", 1)
    assert set(os.listdir(tmp_path)) == {name, directory.name}
    assert os.listdir(tmp_path / name) == ["notes.txt"]


def get_modes(directory):
    return [path.stat().st_mode & 0o777 for path in sorted(directory.iterdir())]


def test_replaced_files_keep_their_modes(tmp_path):
    save_model(tmp_path / "m.onnx", 1)
    (tmp_path / "m.onnx").chmod(0o444)
    (tmp_path / "m.onnx.data").chmod(0o600)
    save_model(tmp_path / "m.onnx", 2)
    assert get_modes(tmp_path) == [0o444, 0o600]


def test_new_data_file_takes_the_mode_of_the_model(tmp_path):
    save_model(tmp_path / "m.onnx", 1, external=False)
    (tmp_path / "m.onnx").chmod(0o640)
    save_model(tmp_path / "m.onnx", 2)
    assert get_modes(tmp_path) == [0o640, 0o640]


@pytest.mark.parametrize("failing_call", range(4))
def test_failed_rename_restores_the_old_model(tmp_path, monkeypatch, failing_call):
    path, replace, calls = tmp_path / "m.onnx", os.replace, []
    save_model(path, 1)

    def replace_or_fail(source, target):
        assert not path.exists() or read_version(path) == 1
        if str(tmp_path) in (os.path.dirname(source), os.path.dirname(target)):
            calls.append(target)
            if len(calls) == failing_call + 1:
                raise PermissionError(target)
        replace(source, target)

    monkeypatch.setattr(os, "replace", replace_or_fail)
    with pytest.raises(PermissionError):
        save_model(path, 2)
    assert read_version(path) == 1 and len(os.listdir(tmp_path)) == 2


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
def test_suffix_selects_text_format(tmp_path, suffix, external):
    save_model(path := tmp_path / f"m{suffix}", 3, external)
    assert "Mul" in path.read_text("utf-8")
    assert onnx.numpy_helper.to_array(onnx.load(path).graph.initializer[0])[0] == 3
    assert read_version(path) == 3


def test_name_of_file_object_selects_text_format(tmp_path):
    with open(tmp_path / "m.json", "wb") as file:
        save_model(file, 3, external=False)
    assert read_version(tmp_path / "m.json") == 3


@pytest.mark.parametrize("suffix", TEXT_SUFFIXES)
def test_malformed_text_file(tmp_path, suffix):
    (path := tmp_path / f"m{suffix}").write_text("no model")
    with pytest.raises(ValueError, match="not an ONNX file"):
        files.load(path)
