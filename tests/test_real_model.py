"""A published model with its trained weights, on real MR series, against its makers' own command."""

import hashlib

import nibabel
import numpy as np
import pytest

from benchmarks.real_model import MODEL, WEIGHTS, as_nifti, taps_segment
from monai_triton import Client
from monai_triton_server.plan.stored import Proof
from tests.server.sources.oracles import labels_in, require_oracles, theirs
from tests.support import dice, run, serving

SHA256 = "d9f6a1a41f62d418798b4a6c9836b3dab09cb5397c22a55ab277aa2b0f64fdd6"

pytestmark = pytest.mark.ci


def add(models, *options):
    require_oracles()
    assert hashlib.sha256(WEIGHTS.read_bytes()).hexdigest() == SHA256
    run("monai-triton-server", "add", MODEL, "--weights", WEIGHTS, "--repository", models, *options)
    return Proof.parse((models / "prostate/1/proof.json").read_text(), "")


@pytest.fixture(scope="module")
def prostate(data, tmp_path_factory):
    """It is proved on the middle of a series, which is one window."""
    folder = tmp_path_factory.mktemp("prostate")
    whole = nibabel.load(as_nifti(data / "real-model/ProstateX-0218", folder / "whole.nii"))
    nibabel.save(whole.slicer[80:240, 80:240], folder / "middle.nii")
    proof = add(folder / "models", "--check-scan", folder / "middle.nii")
    assert proof.proved == "mask" and proof.dice >= 0.9999 and proof.score_error < 1e-4
    with serving(folder / "models") as server, Client(server.grpc_url, model="prostate") as client:
        yield client


@pytest.mark.parametrize(
    "name", ["ProstateX-0001", pytest.param("ProstateX-0218", marks=pytest.mark.slow)]
)
def test_a_series_gets_its_makers_mask_and_no_warning(prostate, data, tmp_path, name):
    series = data / "real-model" / name
    file = as_nifti(series, tmp_path / "t2.nii.gz")
    expected = labels_in(theirs(taps_segment(file, tmp_path / "theirs.nii.gz"))) > 0
    result = prostate.segment(series)
    print(f"{np.sum((result.mask > 0) != expected)} of {expected.sum()} voxels differ")
    assert dice(result.mask, expected) >= 0.9999
    assert result.report["warnings"] == [] and 15 < result.report["labels"][0]["volume_ml"] < 100


@pytest.mark.slow
def test_the_synthetic_scan_proves_its_scores(tmp_path):
    assert add(tmp_path).score_error < 1e-4
