import shutil

import pytest

from monai_triton_server.adding.add import AddOptions, add
from tests.support.bundles import add_quick, bright_bundle


@pytest.fixture(scope="session")
def bright_repository(tmp_path_factory):
    """With the model `bright` alone, whose mask is every voxel above 50."""
    folder = tmp_path_factory.mktemp("bright")
    bundle = str(bright_bundle(folder / "bright"))
    add(bundle, folder / "models", AddOptions("bright", check=False), print)
    return folder / "models"


@pytest.fixture(scope="session")
def with_endpoint(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("endpoint") / "models"
    for other in (False, True):
        add_quick(quick, folder, other=other, file_endpoint=True)
    return folder


@pytest.fixture
def untidy(with_endpoint, tmp_path):
    """`a`, with two versions and a file endpoint, and the hand-written `mine`."""
    models = shutil.copytree(with_endpoint, tmp_path / "models")
    (models / "mine/1").mkdir(parents=True)
    (models / "mine/config.pbtxt").write_text('backend: "python"')
    (models / "mine/1/model.py").write_text("# a week's work")
    return models
