"""`labels` and `probabilities` with a model of one label, and what is refused before sending."""

import nibabel
import numpy as np
import pytest
from scipy.special import expit

from monai_triton import Client, OutputError, ScanError, ServerError
from monai_triton.core.model_info import ModelInfo
from monai_triton.core.scan import Scan
from monai_triton.rpc.exchange import Exchange
from monai_triton.rpc.options import SegmentOptions
from tests.client.rpc.outdated import act_as_outdated_server
from tests.support.cohort import AFFINE, block, edit_mask, rows, volumes


def ramp():
    """Values around the threshold of `bright`, whose probability is the sigmoid of value - 50."""
    return np.asfortranarray(np.random.default_rng(0).uniform(45, 55, (9, 7, 5)), np.float32)


@pytest.fixture
def nothing_sent(monkeypatch):
    monkeypatch.setattr(Exchange, "run", lambda *_: pytest.fail("it was sent"))


@pytest.mark.parametrize(("protocol", "transport"), [("grpc", "shm"), ("http", "wire")])
def test_probabilities_lie_on_the_scans_grid(server, protocol, transport, tmp_path):
    with Client(getattr(server, f"{protocol}_url"), model="bright", transport=transport) as client:
        result = client.segment(ramp(), affine=AFFINE, labels="Spleen", probabilities=True)
    assert result.probabilities.dtype == np.float32 and result.probabilities.shape == (1, 9, 7, 5)
    assert np.allclose(result.probabilities[0], expit(ramp() - 50), atol=1e-3)
    result.save_probabilities(tmp_path / "p.nii.gz")
    saved = nibabel.load(tmp_path / "p.nii.gz")
    assert np.array_equal(saved.dataobj, result.probabilities[0])
    assert np.allclose(saved.affine, AFFINE)
    with pytest.raises(OutputError, match="NIfTI"):
        result.save_probabilities(tmp_path / "p.nrrd")


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"labels": "splen"}, "did you mean 'spleen'"),
        ({"labels": [1, 2]}, "no label '2'"),
        ({"labels": []}, "at least one"),
        ({"probabilities": True, "mode": "fast"}, "only in exact mode"),
    ],
)
def test_what_the_card_rules_out_is_not_sent(bright_client, nothing_sent, options, cause):
    with pytest.raises(ScanError, match=cause) as refusal:
        bright_client.segment(ramp(), **options)
    assert refusal.value.code == "parameter"


def test_a_cohort_is_refused_once_and_before_any_work(bright, scans, tmp_path, nothing_sent):
    said = bright(scans, "-o", tmp_path / "out", "--labels", "spleen,liver", status=1)
    assert said.stderr.count("no label 'liver'") == 1 and not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("card", "cause"),
    [(None, "add` for it again"), ({}, "add` for it again"), ({"probabilities": False}, "a vote")],
)
def test_a_model_without_probabilities_says_why(card, cause):
    with pytest.raises(ScanError, match=cause):
        SegmentOptions(probabilities=True).check(ModelInfo("old", {}, {}, {}), card)


@pytest.mark.parametrize("transport", ["shm", "wire"])
def test_probabilities_that_were_not_sent_fail_the_call(server, monkeypatch, transport):
    act_as_outdated_server(monkeypatch)
    with (
        Client(server.grpc_url, model="bright", transport=transport) as client,
        pytest.raises(ServerError, match="ignored the request for probabilities"),
    ):
        client.segment(ramp(), probabilities=True)


def test_a_reply_too_large_for_grpc_is_refused(server, monkeypatch):
    monkeypatch.setattr(
        SegmentOptions, "check", lambda *_: [{}] * 1100
    )  # as many labels as make 2.2 GB
    with (
        Client(server.grpc_url, model="bright", transport="wire") as client,
        pytest.raises(ScanError, match="fewer labels"),
    ):
        client.segment(Scan(np.zeros((100, 100, 100), np.int16), AFFINE), probabilities=True)


def test_a_folder_gains_probabilities_and_never_keeps_stale_ones(bright, tmp_path, no_inference):
    nibabel.save(nibabel.Nifti1Image(block().voxels, AFFINE), scan := tmp_path / "p0.nii")
    out, call = tmp_path / "out", (scan, "-o", tmp_path / "out")
    mask, file = out / "p0_mask.nii.gz", out / "p0_probabilities.nii.gz"
    bright(*call)
    edited = edit_mask(mask)
    bright(*call, "--probabilities")
    assert (
        np.array_equal(nibabel.load(mask).dataobj, edited) and rows(out)[0]["warnings"] == "edited"
    )
    assert np.array_equal(nibabel.load(file).get_fdata() > 0.5, block().spleen)

    mask.unlink()
    bright(*call, "--no-probabilities")
    assert not file.exists() and rows(out)[0]["outputs"] == mask.name

    bright(*call, "--probabilities")
    no_inference()
    assert "done earlier" in bright(*call, "--probabilities", "--labels", "1").stdout
    assert "done earlier" in bright(tmp_path, "-o", out).stdout
    assert file.exists() and len(volumes(out)) == 1


def test_probabilities_beside_one_file_are_no_scan_and_leave_with_their_mask(bright, tmp_path):
    nibabel.save(nibabel.Nifti1Image(ramp(), AFFINE), scan := tmp_path / "ct.nii")
    call, file = (scan, "-o", tmp_path / "m.nii.gz"), tmp_path / "m_probabilities.nii.gz"
    bright(*call, "--probabilities")
    image = nibabel.load(file)
    assert np.allclose(image.dataobj, expit(ramp() - 50), atol=1e-3)
    nibabel.save(nibabel.Nifti1Image(image.get_fdata() / 2, AFFINE, image.header), file)
    theirs = file.read_bytes()
    assert bright(tmp_path, "--dry-run").stdout == f"take {scan}\n"
    assert "is kept as" in bright(*call).stderr and not file.exists()
    assert file.with_name(file.name + ".~1~").read_bytes() == theirs
