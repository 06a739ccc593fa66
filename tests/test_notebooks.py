"""The notebooks assert their own claims, so running them is the test."""

import re
from pathlib import Path

import nbclient
import nbformat
import pytest

FOLDER = Path(__file__).parents[1] / "notebooks"
each_notebook = pytest.mark.parametrize(
    "path", sorted(FOLDER.glob("*.ipynb")), ids=lambda path: path.stem
)


def outputs_of(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@each_notebook
def test_notebook_runs(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)  # the kernel's own backend draws inline
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    notebook = nbformat.read(path, as_version=4)
    refusals = [i for i, cell in enumerate(notebook.cells) if "except " in cell.source]
    nbclient.execute(notebook, cwd=str(FOLDER), timeout=600)
    assert any("image/png" in output.get("data", ()) for output in outputs_of(notebook))
    for index in refusals:  # a cell that shows an error must still meet it
        assert any(output.get("name") == "stdout" for output in notebook.cells[index].outputs)


@each_notebook
def test_stored_outputs_are_clean(path):
    outputs = outputs_of(nbformat.read(path, as_version=4))
    assert outputs
    for output in outputs:
        assert output.output_type != "error"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"(?<![\w.])/\w+/\w+", text), "an output holds an absolute path"
