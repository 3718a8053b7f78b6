"""The client library, against the real server."""

import os
import re
import signal
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from monai.data import MetaTensor
from PIL import Image

import monai_triton
from benchmarks.serve import wait_until
from monai_triton import (
    Client,
    DeadlineError,
    OutputError,
    ScanError,
    ServerError,
    ServerUnavailableError,
)
from monai_triton.formats.colours import label_colour
from monai_triton.rpc import region
from monai_triton.rpc.connection import Deadline, Endpoint, Input, Request, Shared
from monai_triton.rpc.protocols import connect
from monai_triton_server.demo.phantom import make_phantom
from tests.support import ROOT, dice, free_port, left_flank, registered, run, save_nifti, shm_files


def test_the_public_surface_is_deliberate():
    assert all(getattr(monai_triton, name) for name in monai_triton.__all__)
    assert {name for name in vars(Client) if not name.startswith("_")} == {
        "segment",
        "classify",
        "models",
        "close",
    }


@pytest.mark.parametrize("transport", ["shm", "wire"])
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_every_transport_and_memory_layout_gives_the_same_mask(
    server, stock, flank, protocol, transport
):
    expected = stock.mask(flank.voxels[None], flank.affine)[0]
    layouts = [
        flank.voxels,
        np.asfortranarray(flank.voxels, dtype=">f8"),
        flank.voxels.transpose(1, 2, 0).copy().transpose(2, 0, 1),
        flank.voxels[::-1].copy()[::-1],
        flank.voxels.repeat(2, 0)[::2],
        torch.from_numpy(flank.voxels),
    ]
    with Client(getattr(server, f"{protocol}_url"), transport=transport) as client:
        for voxels in layouts:
            result = client.segment(voxels, affine=flank.affine, keep_largest=False, contour=True)
            assert result.report["transport"] == transport
            assert dice(result.mask, expected) >= 0.9995
            assert result.contour.any() and (result.contour <= result.mask).all()


def test_a_metatensor_brings_its_affine(client, flank):
    result = client.segment(MetaTensor(flank.voxels[None], affine=torch.tensor(flank.affine)))
    assert np.array_equal(result.affine, flank.affine)
    assert dice(result.mask, flank.spleen) > 0.95


def test_regions_are_private_reused_and_released_even_after_an_error(server, flank):
    before = shm_files()
    with Client(server.grpc_url) as other, Client(server.http_url) as client:
        first = client.segment(flank.voxels, affine=flank.affine)
        (name,) = shm_files() - before
        assert stat.S_IMODE((region.SHM_FOLDER / name).stat().st_mode) == 0o600
        with pytest.raises(ScanError, match="NaN"):
            client.segment(flank.voxels * np.nan, affine=flank.affine)
        client.segment(flank.voxels[:50] * 0, affine=flank.affine)
        assert shm_files() - before == {name}
        assert dice(first.mask, flank.spleen) > 0.95, "a result is no view of the region"
        other.segment(flank.voxels, affine=flank.affine)
        other.close()
        assert registered(server) == {name}
    assert shm_files() == before and not registered(server)


def test_threads_that_share_a_client_get_their_own_masks(client):
    phantoms = [left_flank(seed, spleen_scale=0.7 + seed / 10) for seed in range(6)]

    def segment(phantom):
        return client.segment(phantom.voxels, affine=phantom.affine).mask

    with ThreadPoolExecutor(6) as pool:
        for phantom, mask in zip(phantoms, list(pool.map(segment, phantoms)), strict=True):
            assert np.array_equal(mask, segment(phantom))


def test_auto_sends_bytes_when_the_server_cannot_see_the_memory(
    server, flank, tmp_path, monkeypatch
):
    monkeypatch.setattr(region, "SHM_FOLDER", tmp_path)  # as in a container of its own
    with Client(server.grpc_url) as client:
        result = client.segment(flank.voxels, affine=flank.affine)
    assert result.report["transport"] == "wire"
    assert "cannot open this client's shared memory" in result.report["transport_reason"]
    with (
        Client(server.http_url, transport="shm") as client,
        pytest.raises(ServerError, match="cannot open"),
    ):
        client.segment(flank.voxels, affine=flank.affine)
    assert not list(tmp_path.iterdir())


def test_a_killed_clients_regions_are_reclaimed_and_no_others(server, client, flank):
    client.segment(flank.voxels, affine=flank.affine)
    living = registered(server)
    script = (
        f"import monai_triton, numpy, os; c = monai_triton.Client('{server.grpc_url}');"
        "c.segment(numpy.zeros((9, 9, 9))); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    (abandoned,) = registered(server) - living
    with Client(server.grpc_url) as later:
        later.segment(flank.voxels, affine=flank.affine)
    assert registered(server) == living
    assert abandoned not in shm_files() and living <= shm_files()


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_late_answer_cannot_become_the_next_scans_mask(server, flank, protocol):
    large = make_phantom()
    with Client(getattr(server, f"{protocol}_url")) as client:
        client.segment(flank.voxels, affine=flank.affine)
        client._timeout = 0.2
        with pytest.raises(DeadlineError, match=r"within 0\.2 s"):
            client.segment(large.voxels, affine=large.affine @ np.diag([1.3, 1.3, 1.3, 1]))
        client._timeout = 60
        assert dice(client.segment(flank.voxels, affine=flank.affine).mask, flank.spleen) > 0.95
    assert not registered(server)


def test_close_waits_until_the_server_has_let_go_of_a_region(server, flank):
    client = Client(server.grpc_url)
    client.segment(flank.voxels, affine=flank.affine)
    (name,) = registered(server)
    # Triton holds a region for a moment after its reply; a second request makes that moment long.
    image = Input("FP32", (1, *flank.voxels.shape), Shared(name, 4 * flank.voxels.size, 0))
    request = Request("spleen_seg", "", {"INPUT0": image}, {"REPORT": None})
    connection = connect(Endpoint.parse(server.grpc_url, None, None))
    large = make_phantom()
    with ThreadPoolExecutor(2) as pool, Client(server.grpc_url, transport="wire") as other:
        before = server.network_calls()
        pool.submit(other.segment, large.voxels, affine=large.affine)
        wait_until(lambda: server.network_calls() > before)
        holder = pool.submit(connection.infer, request, Deadline(60))
        time.sleep(0.2)
        with pytest.raises(ServerError, match="in use"):
            connection.unregister("system", name, Deadline(10))
        client.close()
        assert not registered(server)
        holder.result()


def test_closing_during_a_call_gives_an_error_and_no_blank_mask(server, flank, monkeypatch):
    client, read = Client(server.grpc_url), region.SystemRegion.read
    monkeypatch.setattr(region.SystemRegion, "read", lambda *a: client.close() or read(*a))
    with pytest.raises(ServerError, match="closed during the call"):
        client.segment(flank.voxels, affine=flank.affine)
    assert not registered(server)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_an_interrupted_call_gives_up_its_region(server, flank, protocol):
    large = make_phantom()
    with Client(getattr(server, f"{protocol}_url")) as client:
        before, regions = server.network_calls(), set()

        def interrupt():
            wait_until(lambda: server.network_calls() > before)
            regions.update(registered(server))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

        previous = signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt):
            client.segment(large.voxels, affine=large.affine @ np.diag([1.3, 1.3, 1.3, 1]))
        signal.signal(signal.SIGINT, previous)
        assert dice(client.segment(flank.voxels, affine=flank.affine).mask, flank.spleen) > 0.95
        assert regions and not regions & shm_files()
    assert not registered(server)


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_the_metrics_port_gets_one_line(server, protocol):
    url = f"{protocol}://127.0.0.1:{server.metrics_port}"
    for command in (["models"], ["probe"], ["segment", "scan.nii", "-o", "out"]):
        (line,) = run("monai-triton", *command, "--url", url, status=1).stderr.splitlines()
        assert url in line and "8002 for metrics" in line


@pytest.mark.parametrize("token", ["sesame\n", "sesame\r\n", "ses\name", "\ufeffsesame"])
def test_a_token_that_cannot_be_sent_gets_one_line_without_the_token(token):
    url = f"http://127.0.0.1:{free_port()}"
    for variable, command in (
        ("MONAI_TRITON_TOKEN", ["models", "--url", url]),
        ("MONAI_TRITON_PACS_TOKEN", ["segment", "1.2", "--pacs", url, "--dry-run"]),
    ):
        said = run("monai-triton", *command, env=os.environ | {variable: token}, status=2)
        (line,) = said.stderr.splitlines()
        assert "header cannot hold" in line and "ses" not in line


@pytest.mark.parametrize("command", ["monai-triton", "monai-triton-server"])
def test_both_commands_say_their_version(command):
    (version,) = re.findall(r'^version = "(.+)"', (ROOT / "pyproject.toml").read_text(), re.M)
    assert run(command, "--version").stdout == f"monai-triton {version}\n"


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_errors_are_typed_and_name_their_cause(server, flank, protocol):
    with (
        Client(f"{protocol}://127.0.0.1:{free_port()}") as client,
        pytest.raises(ServerUnavailableError, match="no server answers"),
    ):
        client.segment(flank.voxels)
    with Client(getattr(server, f"{protocol}_url")) as client:
        with pytest.raises(ServerError, match=r"does not serve liver; it has: .*spleen_seg v1"):
            client.segment(flank.voxels, model="liver")
        with pytest.raises(ServerError, match="does not serve spleen_seg v7"):
            client.segment(flank.voxels, version=7)
        with pytest.raises(ServerError, match="not a segmentation model"):
            client.segment(flank.voxels, model="segmentation_3d")
        with pytest.raises(ScanError, match="2-D"):
            client.segment(flank.voxels[0])
        with pytest.raises(ScanError, match="max_input_voxels"):  # 4 GB that are never made
            client.segment(np.broadcast_to(np.float32(0), (1000, 1000, 1000)))


def test_the_saved_mask_has_the_inputs_shape_affine_qform_and_sform(client, flank, tmp_path):
    image = nibabel.Nifti1Image(flank.voxels[..., None], None)
    image.set_sform(flank.affine, "aligned")
    image.set_qform(np.diag([-2.25, 2.5, 4, 1]), "scanner")
    image.header["descrip"] = b"Doe^Jane"
    nibabel.save(image, tmp_path / "scan.nii.gz")
    result = client.segment(tmp_path / "scan.nii.gz")
    result.save(tmp_path / "mask.nii.gz")
    mask = nibabel.load(tmp_path / "mask.nii.gz")
    assert b"Jane" not in mask.header.binaryblock
    assert (mask.shape, mask.get_data_dtype()) == (
        image.shape,
        np.uint8,
    )
    for form in ("get_sform", "get_qform"):
        np.testing.assert_equal(getattr(mask, form)(coded=True), getattr(image, form)(coded=True))
    assert dice(mask.get_fdata()[..., 0], flank.spleen) > 0.95


def test_no_output_overwrites_an_input(client, flank, tmp_path):
    file = save_nifti(flank, tmp_path / "scan.nii")
    os.link(file, tmp_path / "alias.nii")
    before, result = file.read_bytes(), client.segment(file)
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
