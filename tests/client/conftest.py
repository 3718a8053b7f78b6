import pytest

from monai_triton import Client
from tests.support.study import write_study


@pytest.fixture
def bright_client(server):
    """For the model whose mask is every voxel above 50, and which answers in a moment."""
    with Client(server.grpc_url, model="bright") as connected:
        yield connected


@pytest.fixture
def study(bright, tmp_path):
    """The results of the cases 001, 002 and 003, beside cases.csv, scans/ and labels/."""
    bright("--manifest", write_study(tmp_path), "-o", tmp_path / "results")
    return tmp_path / "results"
