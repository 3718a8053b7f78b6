"""The client library, against the real server."""

import importlib.metadata
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from PIL import Image

import monai_triton
from monai_triton import (
    Client,
    OutputError,
    ScanError,
    ServerError,
    ServerUnavailableError,
)
from monai_triton.formats.labels import label_colour
from monai_triton_server.demo.phantom import make_phantom
from tests.support import free_port, run, save_nifti
from tests.support.cohort import AFFINE, block, command
from tests.support.replicas import gives_the_right_mask


def test_the_public_surface_is_deliberate():
    assert all(getattr(monai_triton, name) for name in monai_triton.__all__)
    assert {name for name in vars(Client) if not name.startswith("_")} == {
        "segment",
        "segment_several",
        "classify",
        "models",
        "close",
    }


@pytest.mark.parametrize("transport", ["shm", "wire"])
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_every_transport_and_memory_layout_gives_the_same_mask(server, protocol, transport):
    scan = block()
    layouts = [
        scan.voxels,
        np.asfortranarray(scan.voxels, dtype=">f8"),
        scan.voxels.transpose(1, 2, 0).copy().transpose(2, 0, 1),
        scan.voxels[::-1].copy()[::-1],
        scan.voxels.repeat(2, 0)[::2],
        torch.from_numpy(scan.voxels),
    ]
    with Client(getattr(server, f"{protocol}_url"), model="bright", transport=transport) as client:
        for voxels in layouts:
            result = client.segment(voxels, affine=scan.affine, keep_largest=False, contour=True)
            assert result.report["transport"] == transport
            assert np.array_equal(result.mask, scan.spleen)
            assert result.contour.any() and (result.contour <= result.mask).all()


def test_a_metatensor_brings_its_affine(bright_client):
    result = bright_client.segment(MetaTensor(block().voxels[None], affine=torch.tensor(AFFINE)))
    assert np.array_equal(result.affine, AFFINE) and np.array_equal(result.mask, block().spleen)


def test_threads_that_share_a_client_get_their_own_masks(bright_client):
    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(lambda seed: gives_the_right_mask(bright_client, seed), range(24)))


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_models_card_is_known_before_a_scan_is_sent(server, protocol):
    with Client(getattr(server, f"{protocol}_url")) as client:
        cards = {model["name"]: model["card"] for model in client.models()}
    card = json.loads(json.dumps(cards["spleen_seg"]))
    assert (card["task"], card["modality"]) == ("segmentation", "CT")
    assert card["spacing_mm"] and card["limits"]["max_input_voxels"] == 600_000_000
    assert card == cards["spleen_seg"] and cards["segmentation_3d"] is None


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_metrics_port_gets_one_line(server, protocol):
    url = f"{protocol}://127.0.0.1:{server.metrics_port}"
    for call in (["models"], ["probe"], ["segment", "scan.nii", "-o", "out"]):
        (line,) = command(*call, "--url", url, status=1).stderr.splitlines()
        assert url in line and "8002 for metrics" in line


@pytest.mark.parametrize("token", ["sesame\n", "sesame\r\n", "ses\name", "\ufeffsesame"])
def test_a_token_that_cannot_be_sent_gets_one_line_without_the_token(token, monkeypatch):
    url = f"http://127.0.0.1:{free_port()}"
    for variable, call in (
        ("MONAI_TRITON_TOKEN", ["models", "--url", url]),
        ("MONAI_TRITON_PACS_TOKEN", ["segment", "1.2", "--pacs", url, "--dry-run"]),
    ):
        with monkeypatch.context() as patch:
            patch.setenv(variable, token)
            said = command(*call, status=2)
        (line,) = said.stderr.splitlines()
        assert "header cannot hold" in line and "ses" not in line


@pytest.mark.parametrize("program", ["monai-triton", "monai-triton-server"])
def test_both_commands_say_their_version(program):
    version = importlib.metadata.version("monai-triton")
    assert run(program, "--version").stdout == f"monai-triton {version}\n"


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_errors_are_typed_and_name_their_cause(server, protocol):
    scan = block()
    with (
        Client(f"{protocol}://127.0.0.1:{free_port()}") as client,
        pytest.raises(ServerUnavailableError, match="no server answers"),
    ):
        client.segment(scan.voxels)
    with Client(getattr(server, f"{protocol}_url")) as client:
        with pytest.raises(ServerError, match=r"does not serve liver; it has: .*spleen_seg v1"):
            client.segment(scan.voxels, model="liver")
        with pytest.raises(ServerError, match="does not serve spleen_seg v7"):
            client.segment(scan.voxels, version=7)
        with pytest.raises(ServerError, match="not a segmentation model"):
            client.segment(scan.voxels, model="segmentation_3d")
        with pytest.raises(ScanError, match=r"NaN[^[]*$") as refusal:  # only the server looks
            client.segment(scan.voxels * np.nan, model="bright")
        assert refusal.value.code == "not_finite"
        with pytest.raises(ScanError, match="2-D"):
            client.segment(scan.voxels[0])
        with pytest.raises(ScanError, match="max_input_voxels"):  # 4 GB that are never made
            client.segment(np.broadcast_to(np.float32(0), (1000, 1000, 1000)))


def test_the_saved_mask_has_the_inputs_shape_affine_qform_and_sform(bright_client, tmp_path):
    scan = block()
    image = nibabel.Nifti1Image(scan.voxels[..., None], None)
    image.set_sform(scan.affine, "aligned")
    image.set_qform(np.diag([-4, 3, 5, 1]), "scanner")
    image.header["descrip"] = b"Doe^Jane"
    nibabel.save(image, tmp_path / "scan.nii.gz")
    result = bright_client.segment(tmp_path / "scan.nii.gz")
    result.save(tmp_path / "mask.nii.gz")
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    assert b"Jane" not in mask.header.binaryblock
    assert (mask.shape, mask.get_data_dtype()) == (image.shape, np.uint8)
    for form in ("get_sform", "get_qform"):
        np.testing.assert_equal(getattr(mask, form)(coded=True), getattr(image, form)(coded=True))
    assert np.array_equal(mask.get_fdata()[..., 0], scan.spleen)


def test_no_output_overwrites_an_input(bright_client, tmp_path):
    file = save_nifti(block(), tmp_path / "scan.nii")
    os.link(file, tmp_path / "alias.nii")
    before, result = file.read_bytes(), bright_client.segment(file)
    for save in (result.save, result.save_preview):
        with pytest.raises(OutputError, match="is an input"):
            save(tmp_path / "alias.nii")
    assert file.read_bytes() == before


@pytest.mark.parametrize("order", [[[0, 1], [1, 1], [2, 1]], [[2, -1], [0, -1], [1, 1]]])
def test_the_preview_has_true_aspect_and_the_patients_left_on_the_right(client, tmp_path, order):
    phantom = make_phantom()
    image = nibabel.Nifti1Image(phantom.voxels, phantom.affine).as_reoriented(np.array(order))
    client.segment(image, mode="fast").save_preview(tmp_path / "preview.png")
    picture = np.array(Image.open(Path(tmp_path / "preview.png")))
    axial, coronal = (
        np.argwhere((picture[:, x : x + 421] == label_colour(0)).all(-1)) for x in (26, 499)
    )
    assert axial[:, 1].min() > 210 and axial[:, 0].mean() > len(picture) / 2 - 26
    _, _, height_mm = (np.ptp(np.argwhere(phantom.spleen), axis=0) + 1) * (1.4, 1.45, 3)
    assert np.ptp(coronal[:, 0]) * 255 * 1.4 / 420 == pytest.approx(height_mm, rel=0.1)


def test_a_plain_call_does_not_wait_for_pydantic(server, tmp_path):
    scan = save_nifti(block(), tmp_path / "ct.nii")
    code = (
        f"import sys, monai_triton; client = monai_triton.Client('{server.grpc_url}');"
        f"client.segment('{scan}', model='bright'); print('pydantic' in sys.modules)"
    )
    assert run(sys.executable, "-c", code).stdout == "False\n"
