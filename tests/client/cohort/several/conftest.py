"""A server with several exact models, and two scans: p0 is NIfTI, and p1 is DICOM."""

import shutil

import pytest

from monai_triton_server.adding.add import AddOptions, add
from tests.client.cohort.several.bodies import scan
from tests.support import save_nifti, serving
from tests.support.cohort import command
from tests.support.dicom import write_series
from tests.support.thresholds import AFFINE, added, written


@pytest.fixture(scope="package")
def models(tmp_path_factory):
    """`spots` and `tissue` see only the box around the organ that `rough` finds."""
    folder = tmp_path_factory.mktemp("several") / "models"
    added(folder, "rough", {"organ": 50, "spot": 200})
    added(folder, "spots", {"lesion": 200}, "crop: {model: rough, labels: organ, margin_mm: 10}")
    added(folder, "tissue", {"tissue": -500}, "crop: {model: rough, labels: organ, margin_mm: 0}")
    file = written(folder.with_name("sources"), "mr", {"cyst": 50})
    file.write_text(file.read_text().replace("modality: CT", "modality: MR"))
    add(str(file), folder, AddOptions(check=False), print)
    return folder


@pytest.fixture(scope="package")
def url(models):
    with serving(models) as server:
        yield server.grpc_url


@pytest.fixture(scope="package")
def both_run(url, tmp_path_factory):
    top = tmp_path_factory.mktemp("both")
    save_nifti(scan(0), top / "scans/p0.nii.gz")
    write_series(scan(1).voxels, AFFINE, top / "scans/p1")
    command(
        "segment", top / "scans", "-o", top / "out", "--url", url, "--model=rough", "--model=spots"
    )
    return top


@pytest.fixture
def scans(both_run, tmp_path):
    return shutil.copytree(both_run / "scans", tmp_path / "scans")


@pytest.fixture
def segment(url, scans, tmp_path):
    """The command, from `scans` to `tmp_path/out`. An argument without dashes is a model."""

    def run(*arguments, source=(scans,), out=tmp_path / "out", **options):
        named = (text if text.startswith("-") else f"--model={text}" for text in arguments)
        return command("segment", *source, "-o", out, "--url", url, *named, **options)

    return run


@pytest.fixture
def out(both_run, segment, tmp_path):
    """The results of `rough` and `spots`. The run only notes their new place in the records."""
    shutil.copytree(both_run / "out", tmp_path / "out")
    segment()
    return tmp_path / "out"
