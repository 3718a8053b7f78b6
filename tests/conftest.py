import os
import shutil
import tempfile
from pathlib import Path

import pytest
import torch

from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add, add_spleen
from monai_triton_server.plan.stored import Export, PipelineSpec
from tests.support import lacking, left_flank, save_nifti, serving
from tests.support.bundles import bright_bundle, quick_bundle
from tests.support.cohort import AFFINE, block, command
from tests.support.dicom import write_series


def pytest_collection_modifyitems(items):
    """The files with long tests go first, so that two workers end together."""
    long = {test.path for test in items if test.get_closest_marker("ci")}
    items.sort(key=lambda test: test.path not in long)


@pytest.fixture(scope="session", autouse=True)
def own_temporary_folder(tmp_path_factory):
    """Several tests check that nothing is left in it, while another worker runs."""
    tmp_path_factory.getbasetemp()  # so that pytest's own stays outside
    with (
        tempfile.TemporaryDirectory(prefix="tests-") as folder,
        pytest.MonkeyPatch.context() as patch,
    ):
        os.chmod(folder, 0o1777)
        patch.setenv("TMPDIR", folder)
        patch.setattr(tempfile, "tempdir", folder)
        yield


@pytest.fixture(scope="session")
def data():
    """The folder of real scans, stand-in weights and model zoo configurations."""
    if not os.environ.get("MONAI_TRITON_TEST_DATA"):
        lacking("MONAI_TRITON_TEST_DATA is unset, so there is no real data")
    return Path(os.environ["MONAI_TRITON_TEST_DATA"]).resolve()


@pytest.fixture(scope="session")
def demo_repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("demo") / "models"
    add_spleen(folder, "demo", print, check=False)
    return folder


@pytest.fixture(scope="session")
def quick(tmp_path_factory):
    return quick_bundle(tmp_path_factory.mktemp("quick") / "quick")


@pytest.fixture
def repository(demo_repository, tmp_path):
    """A copy that the test may change."""
    return Path(shutil.copytree(demo_repository, tmp_path / "models"))


@pytest.fixture(scope="session")
def server(demo_repository, tmp_path_factory):
    """Real Triton: the demo network as `spleen_seg`, and `bright`."""
    folder = tmp_path_factory.mktemp("server")
    shutil.copytree(demo_repository, folder / "models")
    bright = str(bright_bundle(folder / "bright"))
    add(bright, folder / "models", AddOptions("bright", check=False), print)
    with serving(folder / "models") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_url) as connected:
        yield connected


@pytest.fixture
def bright(server):
    """`monai-triton segment`, with the model `bright` unless the arguments name another."""

    def segment(*arguments, **options):
        named = any(str(text).partition("=")[0] == "--model" for text in arguments)
        model = () if named else ("--model", "bright")
        return command("segment", "--url", server.grpc_url, *model, *arguments, **options)

    return segment


@pytest.fixture
def no_inference(monkeypatch):
    """Once it is called, segmenting any scan fails the test."""

    def forbid():
        for name in ("segment", "segment_several"):
            monkeypatch.setattr(Client, name, lambda *_, **__: pytest.fail("it was redone"))

    return forbid


@pytest.fixture(scope="session")
def flank():
    return left_flank()


@pytest.fixture(scope="session")
def spec(demo_repository):
    return PipelineSpec.parse((demo_repository / "spleen_seg/1/pipeline.json").read_text(), "")


@pytest.fixture(scope="session")
def export(demo_repository):
    return Export.parse((demo_repository / "spleen_seg/1/export.json").read_text(), "")


@pytest.fixture(scope="session")
def network(demo_repository):
    return torch.jit.load(demo_repository / "segmentation_3d/1/model.pt")


@pytest.fixture
def scans(tmp_path):
    """p0 and p1 are NIfTI, and p2 is DICOM."""
    for seed in range(2):
        save_nifti(block(seed), tmp_path / f"scans/p{seed}.nii.gz")
    write_series(block(2).voxels, AFFINE, tmp_path / "scans/p2")
    return tmp_path / "scans"


@pytest.fixture
def out(bright, scans, tmp_path):
    bright(scans, "-o", tmp_path / "out")
    return tmp_path / "out"
