"""What was written against 0.1.0 keeps working, and what it stored opens whole.

The release comes out of git, and runs in other processes. Its results folders are opened in
tests/client/cohort.
"""

import json
import os
import subprocess
import sysconfig
import venv
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import pytest

from benchmarks.serve import BIN, Serve
from monai_triton import Client, ScanError
from tests.client.web.viewers import gateway, plugin
from tests.support import ROOT, dice, run, save_nifti, serving, snapshot
from tests.support.bundles import bright_bundle
from tests.support.cohort import block, volume_ml

RELEASE = "d1212cd"


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """The `bin` folder of a virtual environment with the release, and our libraries.

    PYTHONPATH would not do: Triton's Python backend ignores it, and would run today's models.
    """
    top = tmp_path_factory.mktemp("release")
    code = subprocess.run(["git", "archive", RELEASE], cwd=ROOT, capture_output=True)
    if code.returncode:
        missing = pytest.fail if os.environ.get("MONAI_TRITON_REQUIRE_TOOLS") else pytest.skip
        missing("this checkout has no history, and so not the release")
    subprocess.run(["tar", "-x", "-C", top], input=code.stdout, check=True)
    venv.create(top / "venv", symlinks=True)
    (packages,) = top.glob("venv/lib/*/site-packages")
    (packages / "release.pth").write_text(
        f"{top}/client\n{top}/server\n{sysconfig.get_path('purelib')}\n"
    )
    (command := top / "venv/bin/monai-triton-server").write_text(
        f"#!{top}/venv/bin/python\nfrom monai_triton_server.cli import main; main()"
    )
    command.chmod(0o755)
    return command.parent


@pytest.fixture(scope="module")
def old_repository(release, tmp_path_factory):
    """The release wrote it, and serving it must change nothing in it."""
    top = tmp_path_factory.mktemp("old")
    add = ("add", bright_bundle(top / "bright"), "--repository", top / "models", "--no-check")
    run(release / "monai-triton-server", *add)
    stored = snapshot(top / "models")
    yield top / "models"
    assert stored.items() <= snapshot(top / "models").items()


@pytest.fixture(scope="module")
def new_server(old_repository):
    with serving(old_repository) as server:
        yield server


@pytest.fixture(scope="module")
def old_server(release, old_repository):
    with mock.patch("benchmarks.serve.BIN", release):
        starting = Serve(old_repository, old_repository.with_name("old.log"))
    with starting as serving:
        yield serving


def program(programs, *arguments, cwd=None):
    said = run(programs / "python", ROOT / "tests/support/program.py", *arguments, cwd=cwd)
    outcome = json.loads(said.stdout)
    assert Path(outcome["from"]).is_relative_to(ROOT / "client") == (programs == BIN)
    return outcome["saw"]


def use(server, folder, programs):
    """What the program sees. Each of its masks must be the right one."""
    scan = save_nifti(block(), folder / "scan.nii.gz")
    seen = program(programs, "use", server.grpc_url, server.http_url, scan, cwd=folder)
    masks = [nibabel.load(file) for file in folder.rglob("*_mask.nii.gz")]
    assert len(masks) == 3 and float(seen["row"]["volume_ml"]) == volume_ml(block())
    for mask in masks:
        assert np.array_equal(mask.dataobj, block().spleen)
        assert np.allclose(mask.affine, block().affine)
    for protocol in ("grpc", "http"):
        assert (seen[protocol]["refusal"], seen[protocol]["unknown"]) == (
            "ScanError",
            "ServerError",
        )
    return seen


def lost(then, now, at=""):
    """Where `now` lacks or changes something of `then`. It may have more."""
    if isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if isinstance(then, dict) and isinstance(now, dict):
        return [x for k in then for x in lost(then[k], now.get(k, "absent"), f"{at}/{k}")]
    return [] if then == now else [f"{at}: was {then}, is {now}"]


def test_every_name_argument_and_flag_of_the_release_is_still_there(release):
    then = program(release, "surface")
    assert "keep_largest" in then["classes"]["Client"]["segment"]
    assert "fast" in then["monai-triton"]["segment"]["--mode"]["choices"]
    assert "--no-check" in then["monai-triton-server"]["add"]
    assert not lost(then, program(BIN, "surface"))


@pytest.mark.ci
def test_the_releases_client_works_with_todays_server_on_its_repository_and_on_a_new_one(
    release, new_server, server, tmp_path
):
    on_old, on_new = use(new_server, tmp_path / "a", release), use(server, tmp_path / "b", release)
    assert not [x for x in lost(on_old, on_new) if "/weights/" not in x]  # another copy of them


@pytest.mark.ci
def test_a_program_sees_all_that_it_saw_with_either_client_on_either_server(
    release, old_server, new_server, tmp_path
):
    then = use(old_server, tmp_path / "then", release)
    for at, (served, client) in enumerate(
        [(new_server, release), (old_server, BIN), (new_server, BIN)]
    ):
        assert not lost(then, use(served, tmp_path / str(at), client))


@pytest.mark.ci
@pytest.mark.parametrize(
    ("served_by", "code"), [("new_server", "not_finite"), ("old_server", "refused")]
)
def test_a_refusal_has_the_servers_code_and_a_model_without_a_card_gets_one(
    request, served_by, code
):
    with Client(request.getfixturevalue(served_by).grpc_url, model="bright") as client:
        with pytest.raises(ScanError, match=r"NaN or infinite voxels$") as refusal:
            client.segment(block().voxels * np.nan)
        (card,) = (model["card"] for model in client.models() if model["name"] == "bright")
    assert refusal.value.code == code
    assert (card["task"], card["versions"]) == ("segmentation", {})


@pytest.mark.ci
def test_the_gateway_offers_a_model_that_the_release_added(new_server, tmp_path):
    scan = save_nifti(block(), tmp_path / "scan.nii.gz")
    with gateway(new_server.grpc_url, tmp_path / "gateway") as url:
        slicer = plugin().MONAILabelClient(url, str(tmp_path))
        assert slicer.info()["models"]["bright"]["labels"] == {"spleen": 1}
        mask, _ = slicer.infer("bright", "", {"result_extension": ".nii"}, file=str(scan))
    assert np.array_equal(nibabel.load(mask).dataobj, block().spleen)


@pytest.mark.ci
def test_the_releases_spleen_model_gives_monais_mask(release, stock, flank, tmp_path):
    """Unlike `bright`, it resamples, blends its windows, and inverts its transforms."""
    download = ("download", "--weights=demo", "--repository", tmp_path / "models")
    run(release / "monai-triton-server", *download)
    with Serve(tmp_path / "models", tmp_path / "log") as new, Client(new.grpc_url) as client:
        mask = client.segment(flank.voxels, affine=flank.affine, keep_largest=False).mask
    assert dice(mask, stock.mask(flank.voxels[None], flank.affine)[0]) >= 0.9995
