"""A sample of benchmarks/layer_sweep.py: one option set of each layer, at one of the opsets."""

import runpy
from pathlib import Path

import pytest

SWEEP = runpy.run_path(str(Path(__file__).parents[1] / "benchmarks" / "layer_sweep.py"))
CASES = list(SWEEP["sample_cases"](pattern="", per_layer=1, seed=1))


@pytest.mark.parametrize("index", range(len(CASES)), ids=[case.layer for case in CASES])
def test_layer_matches_pytorch(index):
    case = CASES[index]
    opset = SWEEP["OPSETS"][index % len(SWEEP["OPSETS"])]
    assert SWEEP["evaluate_export"](case, opset, use_plugin=True) == ("right", "")
