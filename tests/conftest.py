import pytest
import torch


@pytest.fixture(autouse=True)
def repeatable():
    torch.manual_seed(0)
    torch.set_num_threads(1)
    torch.backends.mha.set_fastpath_enabled(False)


def pytest_addoption(parser):
    parser.addoption("--programs", type=int, default=20, help="random programs of each kind")
