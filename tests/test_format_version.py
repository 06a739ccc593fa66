"""A file that commit ddc26ed exported from ``model`` below, which must not be regenerated."""

import json
import zlib
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from test_runtime_checks import run_model

import torch_onnx_ext
from torch_onnx_ext.support import runtime

PATH = Path(__file__).parent / "data" / "exported_by_ddc26ed.onnx"


def model(x):
    assert len(x) >= 2
    if len(x) > 64:
        return x * zlib.crc32(x.numpy().tobytes())
    return x[1:] * 2


def get_metadata(proto):
    return {entry.key: json.loads(entry.value) for entry in proto.metadata_props}


@pytest.mark.parametrize("tool", [torch_onnx_ext.infer_shapes, torch_onnx_ext.simplify])
def test_tool_keeps_metadata_and_runtime_check(tool):
    original = onnx.load(PATH)
    result = tool(original)
    assert get_metadata(result) == get_metadata(original)
    assert get_metadata(result).keys() == {"torch_onnx_ext.ranges", "torch_onnx_ext.conditions"}
    for row_count in (2, 64):
        x = torch.arange(row_count * 4.0).reshape(row_count, 4)
        np.testing.assert_array_equal(run_model(result, x=x.numpy())[0], model(x).numpy())
    with pytest.raises(runtime.ERRORS, match=r"model\.py:4"):
        run_model(result, x=np.ones((65, 4), np.float32))


def test_verify_accepts_the_file():
    content = PATH.read_bytes()
    assert torch_onnx_ext.verify(model, (torch.ones(3, 4),), PATH).verified
    assert PATH.read_bytes() == content
