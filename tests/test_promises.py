"""What was written against 0.1.0 keeps working, and what it stored opens whole.

The release comes out of git, and runs in other processes. Its results folders are opened in
tests/client/cohort.
"""

import json
import os
import subprocess
import sysconfig
import venv
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import nibabel
import numpy as np
import pytest

from benchmarks.serve import BIN, Serve
from monai_triton import Client, ScanError
from tests.support import ROOT, dice, run, save_nifti, snapshot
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
def servers(release, tmp_path_factory):
    """The release's server and today's, both on a repository that the release wrote."""
    top = tmp_path_factory.mktemp("servers")
    add = ("add", bright_bundle(top / "bright"), "--repository", top / "models", "--no-check")
    run(release / "monai-triton-server", *add)
    stored = snapshot(top / "models")
    with ExitStack() as stack:
        with mock.patch("benchmarks.serve.BIN", release):
            old = stack.push(Serve(top / "models", top / "old.log"))
        new = stack.push(Serve(top / "models", top / "new.log"))  # they start side by side
        yield {"old": old.__enter__(), "new": new.__enter__()}
    assert stored.items() <= snapshot(top / "models").items(), "serving changed the repository"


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


@pytest.fixture(scope="module")
def at_the_release(release, servers, tmp_path_factory):
    return use(servers["old"], tmp_path_factory.mktemp("then"), release)


@pytest.mark.parametrize(("client", "served_by"), [("old", "new"), ("new", "old"), ("new", "new")])
def test_the_releases_repository_gives_the_same_results_with_either_client_and_server(
    release, servers, at_the_release, tmp_path, client, served_by
):
    seen = use(servers[served_by], tmp_path, release if client == "old" else BIN)
    assert not lost(at_the_release, seen)


def test_the_releases_client_can_use_a_repository_of_today(
    release, server, at_the_release, tmp_path
):
    changes = lost(at_the_release, use(server, tmp_path, release))
    assert not [change for change in changes if "/weights/" not in change]  # another copy of them


@pytest.mark.parametrize(("served_by", "code"), [("old", "refused"), ("new", "not_finite")])
def test_a_refusal_has_the_servers_code_and_a_model_without_a_card_gets_one(
    servers, served_by, code
):
    with Client(servers[served_by].grpc_url, model="bright") as client:
        with pytest.raises(ScanError, match=r"NaN or infinite voxels$") as refusal:
            client.segment(block().voxels * np.nan)
        (card,) = (model["card"] for model in client.models() if model["name"] == "bright")
    assert refusal.value.code == code
    assert (card["task"], card["versions"]) == ("segmentation", {})


@pytest.mark.slow
def test_the_releases_spleen_model_gives_monais_mask(release, stock, flank, tmp_path):
    """Unlike `bright`, it resamples, blends its windows, and inverts its transforms."""
    download = ("download", "--weights=demo", "--repository", tmp_path / "models")
    run(release / "monai-triton-server", *download)
    with Serve(tmp_path / "models", tmp_path / "log") as new, Client(new.grpc_url) as client:
        mask = client.segment(flank.voxels, affine=flank.affine, keep_largest=False).mask
    assert dice(mask, stock.mask(flank.voxels[None], flank.affine)[0]) >= 0.9995
