"""The shared `scans` and `out`, copied from one run instead of being made for each test."""

import shutil

import pytest

from tests.support import save_nifti
from tests.support.cohort import AFFINE, block, command
from tests.support.dicom import write_series


@pytest.fixture(autouse=True)
def small_thumbnails(monkeypatch):
    """At full size, drawing one takes as long as segmenting its tiny scan."""
    monkeypatch.setattr("monai_triton.cohort.steps.write._THUMBNAIL_SIZE", 48)


@pytest.fixture(scope="session")
def first_run(server, tmp_path_factory):
    top = tmp_path_factory.mktemp("first_run")
    for seed in range(2):
        save_nifti(block(seed), top / f"scans/p{seed}.nii.gz")
    write_series(block(2).voxels, AFFINE, top / "scans/p2")
    command("segment", top / "scans", "-o", top / "out", "--url", server.grpc_url, "--model=bright")
    return top


@pytest.fixture
def scans(first_run, tmp_path):
    """p0 and p1 are NIfTI, and p2 is DICOM."""
    return shutil.copytree(first_run / "scans", tmp_path / "scans")


@pytest.fixture
def out(bright, first_run, scans, tmp_path):
    """The results of `scans`. The run only notes their new place in the records."""
    bright(scans, "-o", out := shutil.copytree(first_run / "out", tmp_path / "out"))
    return out
