import pytest

from monai_triton import Client


@pytest.fixture
def bright_client(server):
    """For the model whose mask is every voxel above 50, and which answers in a moment."""
    with Client(server.grpc_url, model="bright") as connected:
        yield connected
