"""A damaged version is named, and the good ones serve: in the embedded server and in a plain one."""

import json
import shutil
import zipfile

import numpy as np
import pytest

from benchmarks.serve import Serve, wait_until
from monai_triton import Client, MonaiTritonError, ServerError
from monai_triton_server.embedded import shadow
from monai_triton_server.repository.survey import survey
from tests.support import plain_triton, run
from tests.support.bundles import add_quick, as_format_1, cut
from tests.support.stock import stock_mask


@pytest.fixture(scope="module")
def two_versions(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("two") / "models"
    for other in (False, True):
        add_quick(quick, folder, other=other)
    return folder


@pytest.fixture
def models(two_versions, tmp_path):
    return shutil.copytree(two_versions, tmp_path / "models")


@pytest.fixture(scope="module")
def served_version(quick, flank):
    """Segments a scan, and says which version's weights stock MONAI needs for that mask."""
    masks = {
        version: stock_mask(quick, flank.voxels[None], flank.affine, quick / file)[0]
        for version, file in ((1, "models/model.pt"), (2, "other.pt"))
    }

    def segment(url, version=None):
        with Client(url, model="a") as client:
            result = client.segment(flank.voxels, affine=flank.affine, version=version)
        (found,) = [v for v, mask in masks.items() if np.mean(mask == result.mask) > 0.9999]
        assert result.report["model_version"] == found
        return found

    return segment


def swap(models):
    shutil.copy(models / "a_network/1/model.pt", models / "a_network/2/model.pt")


HARMS = {
    "a/2/export.json is missing": lambda m: (m / "a/2/export.json").unlink(),
    "a/2/pipeline.json is not JSON": lambda m: cut(m / "a/2/pipeline.json"),
    "a/2/model.py is missing": lambda m: (m / "a/2/model.py").unlink(),
    "a_network/2/model.pt is not the network that a/2": swap,
    "a_network/2/model.pt is cut short": lambda m: cut(m / "a_network/2/model.pt"),
    "a_network/2/model.pt is missing": lambda m: (m / "a_network/2/model.pt").unlink(),
    "a_network/2 is missing": lambda m: shutil.rmtree(m / "a_network/2"),
}


@pytest.mark.parametrize("cause", HARMS)
def test_each_kind_of_damage_is_named_and_spares_the_other_version(models, cause):
    HARMS[cause](models)
    entry = survey(models)["a"]
    assert entry.versions == (1,) and cause in entry.complaints[0]


@pytest.mark.slow
def test_the_embedded_server_serves_around_damage_and_follows_its_repair(
    two_versions, models, served_version, tmp_path
):
    # Whole as a zip and recorded with no digest, so that only Triton's load can find the fault.
    as_format_1(models / "a/1")
    as_format_1(models / "a/2")
    with zipfile.ZipFile(models / "a_network/2/model.pt", "w") as archive:
        archive.writestr("no", "network")
    lone = shutil.copytree(models / "a", models / "b", ignore=shutil.ignore_patterns("1"))
    (lone / "config.pbtxt").write_text((lone / "config.pbtxt").read_text().replace('"a"', '"b"'))

    def after(change, text):
        before = server.said.count(text)
        change()
        wait_until(lambda: server.said.count(text) > before)

    def restore():
        for version in ("a/2", "a_network/2"):
            shutil.copytree(two_versions / version, models / version, dirs_exist_ok=True)

    with Serve(models, tmp_path / "log") as server:
        assert "a version 2 is damaged" in server.said and "b cannot be served" in server.said
        assert "serve a, a_network (" in server.said
        assert served_version(server.grpc_url) == 1
        shutil.rmtree(lone)
        after(restore, "Loaded a, version 1, 2")
        assert served_version(server.grpc_url) == 2
        after(lambda: swap(models), "is not the network that a/2")
        assert served_version(server.grpc_url) == 1
        doctor = run("monai-triton-server", "doctor", "--repository", models, status=1)
        assert "a version 2 is damaged" in doctor.stdout
        after(restore, "Loaded a, version 1, 2")
        after((models / "a/1/export.json").unlink, "a/1/export.json is missing")
        assert served_version(server.grpc_url) == 2
        with pytest.raises(MonaiTritonError):
            served_version(server.grpc_url, 1)
        assert "has died" not in server.said


@pytest.mark.slow
def test_in_a_plain_triton_a_damaged_version_refuses_and_the_others_serve(
    two_versions, models, served_version, tmp_path
):
    (models / "a/2/export.json").unlink()
    shutil.rmtree(models / "a_network/2")
    config = models / "a/config.pbtxt"
    config.write_text(config.read_text().replace("EXECUTION_ENV_PATH", "no archive"))
    (models / "removed-b-20260101-120000.tar").write_text("Triton passes over a backup")
    with plain_triton(models, tmp_path) as (url, _):
        with pytest.raises(ServerError, match=r"version 2 is damaged: a/2/export\.json is missing"):
            served_version(url)
        assert served_version(url, 1) == 1
        shutil.copy(two_versions / "a_network/2/model.pt", models / "a_network/1")
        with pytest.raises(ServerError, match="is not the network that a/1") as raised:
            served_version(url, 1)
        assert str(tmp_path) not in str(raised.value)


def test_a_swapped_network_fails_the_load_of_a_models_only_version(models, tmp_path):
    swap(models)
    shutil.rmtree(models / "a/1")
    said = run(
        "monai-triton-server",
        "serve",
        "--repository",
        models,
        "--http-port=0",
        "--grpc-port=0",
        "--metrics-port=0",
        status=1,
    )
    assert "a cannot be served: a_network/2/model.pt is not the network" in said.stderr


def test_a_network_put_in_place_by_hand_needs_no_record(models):
    for version in models.glob("*/2"):
        shutil.rmtree(version)
    (models / "a/1/export.json").unlink()
    assert survey(models)["a"].pipelines[1].network_version == 1


def test_a_version_without_its_record_never_takes_another_versions_network(models):
    for version in ("a/2", "a_network/1"):
        shutil.rmtree(models / version)
    (models / "a/1/export.json").unlink()
    assert survey(models)["a"].problem == "a_network/1 is missing"


def test_a_config_cannot_point_past_the_recorded_file(models):
    for version in models.glob("a_network/[12]"):
        shutil.copy(models / "a_network/1/model.pt", version / "tuned.pt")
    config = models / "a_network/config.pbtxt"
    config.write_text(config.read_text() + '# default_model_filename: "tuned.pt"')
    assert survey(models)["a"].versions == (1, 2)
    config.write_text(config.read_text().replace("# ", ""))
    assert "config names another file" in survey(models)["a"].problem


def test_a_link_that_is_pointed_at_another_repository_is_followed(two_versions, models, tmp_path):
    for repository in (two_versions, models):
        (tmp_path / "current").unlink(missing_ok=True)
        (tmp_path / "current").symlink_to(repository)
        shadow.link(survey(tmp_path / "current")["a_network"], tmp_path / "shadow", None)
        assert (tmp_path / "shadow/a_network/1/model.pt").resolve().is_relative_to(repository)


@pytest.mark.slow
def test_a_network_that_fails_to_reload_is_not_served_from_memory(models, served_version, tmp_path):
    as_format_1(models / "a/2")
    broken = shutil.copytree(models / "a/2", models / "a/3") / "pipeline.json"
    broken.write_text(broken.read_text().replace("ScaleIntensityRanged", "NoSuchTransformd"))
    with Serve(models, tmp_path / "log") as server:
        assert "a version 3 is damaged" in server.said and served_version(server.grpc_url) == 2
        with zipfile.ZipFile(models / "a_network/2/model.pt", "w") as archive:
            archive.writestr("no", "network")
        wait_until(lambda: "Loaded a, version 1." in server.said, 120)
        assert "a version 2 is damaged" in server.said and served_version(server.grpc_url) == 1


def test_a_newer_record_says_to_upgrade(models):
    file = models / "a/2/export.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 4}))
    assert "reads up to 3: upgrade" in survey(models)["a"].damaged[2]
