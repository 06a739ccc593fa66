"""The examples in the docs run, and the links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

from torch_onnx_ext import cli

ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])


def blocks(page, language):
    found = re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)
    assert found
    return found


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    "page", ["README.md", "docs/api.md", "docs/generation.md", "docs/deployment.md"]
)
def test_python_examples_run(page):
    Path("examples.py").write_text("\n".join(blocks(page, "python")), "utf-8")
    runpy.run_path("examples.py")


@pytest.mark.parametrize("page", ["docs/api.md", "docs/deployment.md"])
def test_commands_run(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        command, *arguments = shlex.split(line)
        assert command == "torch-onnx-ext"
        assert cli.main(arguments) == 0


def test_quickstart_runs(capsys):
    runpy.run_path(str(ROOT / "examples" / "quickstart.py"))
    assert "agrees with PyTorch at batch=3, seq=100" in capsys.readouterr().out


def test_contributing_shows_working_code():
    *excerpts, test = blocks("CONTRIBUTING.md", "python")
    source = "".join(path.read_text("utf-8") for path in ROOT.glob("torch_onnx_ext/**/*.py"))
    assert [excerpt for excerpt in excerpts if excerpt not in source] == []
    Path("example.py").write_text(test)
    runpy.run_path("example.py")["test_logaddexp"]()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
