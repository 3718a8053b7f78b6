"""`remove` takes only the models that `add` wrote, beside a user, a kill and a running server."""

import itertools
import json
import multiprocessing
import os
import re
import resource
import shlex
import shutil
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.serve import wait_until
from monai_triton import Client, MonaiTritonError
from monai_triton_server.removing import removal, restoring
from monai_triton_server.repository import layout, transaction
from monai_triton_server.repository.survey import find_archive, survey
from monai_triton_server.repository.version_locks import FolderLocks
from tests.server.adding.test_adding import at_change, kill
from tests.server.repository.test_card import edit, stored
from tests.support import run, serving, snapshot
from tests.support.bundles import add_quick, as_format_1, checkout_models, cut
from tests.support.stock import stock_mask

ARCHIVE = layout.ARCHIVE


def remove(models, name, version=None):
    said = []
    removal.remove(models, name, version, said.append)
    return "\n".join(said)


def refused(models, why, name, version=None):
    before = snapshot(models.parent)
    with pytest.raises(MonaiTritonError, match=why):
        remove(models, name, version)
    assert snapshot(models.parent) == before


def left(models, pattern="[!.]*"):
    return sorted(
        str(path.relative_to(models)) for path in models.glob(pattern) if path.suffix != ".tar"
    )


def backups(models):
    return sorted(models.glob("removed-*.tar"), key=os.path.getmtime)


def restore(models, backup=None):
    said = []
    restoring.restore(backup or backups(models)[-1], models, said.append)
    return "\n".join(said)


def served_files(models):
    """A snapshot without the backups and the record of removed numbers."""
    return {name: content for name, content in snapshot(models).items() if "removed" not in name}


def undone(models, name, version=None):
    """Remove and restore, and see that all is as it was. Returns the files that were gone."""
    before = served_files(models)
    remove(models, name, version)
    gone = before.keys() - served_files(models).keys()
    with tarfile.open(backups(models)[-1]) as tar:
        assert all(tar.extractfile(n).read() == before[n] for n in gone if before[n])
    restore(models)
    assert served_files(models) == before
    return gone


def copy_as_b(models):
    """A second pipeline, which calls `a_network` too."""
    edit(shutil.copytree(models / "a", models / "b"), 'name: "a"', 'name: "b"')


def pack(models, *linking):
    (models / "a" / ARCHIVE).write_text("an environment")
    for name in linking:
        (models / name / ARCHIVE).symlink_to(f"../a/{ARCHIVE}")


def test_a_version_goes_with_its_network_and_leaves_the_card(untidy):
    edit(untidy / "a", 'name: "a"', '# ours\nname: "a"')
    (untidy / "a/1/proof.json").write_text("{}")
    (untidy / "a/1/__pycache__").mkdir()
    (untidy / "a/1/__pycache__/model.cpython-310.pyc").touch()
    said = remove(untidy, "a", 1)
    assert re.findall(r"Removed \S+/models/(\S+)", said) == ["a/1", "a_network/1"]
    assert survey(untidy)["a"].versions == (2,) and list(stored(untidy / "a")["versions"]) == ["2"]
    assert "# ours" in (untidy / "a/config.pbtxt").read_text()
    assert not transaction.leftovers(untidy)
    refused(untidy, "no other version.*leave out --version", "a", 2)


def test_the_card_tells_of_the_version_that_is_now_the_newest(untidy):
    spec = json.loads((file := untidy / "a/1/pipeline.json").read_text())
    spec["preprocessing"].append({"_target_": "Spacingd", "keys": "image", "pixdim": [2, 2, 3]})
    file.write_text(json.dumps(spec))
    remove(untidy, "a", 2)
    assert stored(untidy / "a")["spacing_mm"] == [2, 2, 3]


def test_a_model_goes_with_its_network_and_endpoint_and_its_numbers_stay_taken(untidy, quick):
    as_format_1(untidy / "a/1")
    remove(untidy, "a", 2)
    assert "version 3 was added" in add_quick(quick, untidy, other=True)
    remove(untidy, "a")
    assert left(untidy) == ["mine"]
    assert "version 4 was added" in add_quick(quick, untidy)
    assert survey(untidy)["a"].versions == (4,)


@pytest.mark.parametrize(
    ("name", "version", "why"),
    [
        *((name, None, "has no model named") for name in ("", ".", "../models/a", "a/1", "a/")),
        ("a", 3, "has no version 3; it has 1, 2"),
        ("mine", None, "nothing shows that `add` wrote"),
        ("a_network", None, "a/1 calls it"),
        ("a_network", 2, "a/2 calls it"),
        ("a_decode", None, "a part of a's file endpoint"),
    ],
)
def test_what_is_not_a_pipeline_of_ours_is_refused(untidy, name, version, why):
    refused(untidy, why, name, version)


@pytest.mark.parametrize(
    "file",
    ["a/notes.txt", "a/config.pbtxt.orig", "a/1/model.py", "a_network/2/best.pt", "a_file/1/x"],
)
def test_a_users_file_goes_into_the_backup_and_comes_back(untidy, file):
    with (untidy / file).open("a") as stream:
        stream.write("mine = 1\n")
    assert file in undone(untidy, "a")


@pytest.mark.parametrize("version", [2, None])
def test_an_edited_pipeline_json_comes_back(untidy, version):
    (file := untidy / "a/2/pipeline.json").write_text(file.read_text().replace("organ 1", "liver"))
    assert "a/2/pipeline.json" in undone(untidy, "a", version) and "liver" in file.read_text()


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("is_zip", [False, True])
def test_a_network_that_was_put_in_by_hand_comes_back(untidy, old, is_zip):
    if old:
        as_format_1(untidy / "a/2")
    mine = (untidy / "a_network/1/model.pt").read_bytes() if is_zip else b"my only copy"
    (untidy / "a_network/2/model.pt").write_bytes(mine)
    assert "a_network/2/model.pt" in undone(untidy, "a", 2)


def test_a_hand_written_model_that_an_edited_pipeline_calls_stays(untidy):
    (file := untidy / "a/1/pipeline.json").write_text(file.read_text().replace("a_network", "mine"))
    assert "mine/1: nothing shows that `add` wrote it" in remove(untidy, "a")
    assert left(untidy) == ["mine"]


def test_nothing_goes_if_the_backup_cannot_be_written(untidy):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4096, limits[1]))
    try:
        with pytest.raises(
            MonaiTritonError, match=r"backup cannot be written.*nothing was removed"
        ):
            before = snapshot(untidy)
            remove(untidy, "a")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(untidy) == before


def test_what_a_backup_cannot_hold_is_refused(untidy):
    os.mkfifo(untidy / "a/1/pipe")
    refused(untidy, "pipe cannot be kept in a backup", "a", 1)


@pytest.mark.parametrize("path", ["a", "a/1", "a_network", "a_network/1", "a_network/1/model.pt"])
def test_no_link_is_followed(untidy, tmp_path, path):
    (untidy / path).symlink_to((untidy / path).rename(tmp_path / "outside"))
    refused(untidy, f"{untidy / path}(,| is a link)", "a", 1)


def test_what_a_link_or_an_ensemble_needs_stays(untidy):
    (untidy / "mine/1/weights.pt").symlink_to("../../a_network/2/model.pt")
    refused(untidy, "weights.pt is a link into", "a", 2)
    environment = 'parameters { key: "EXECUTION_ENV_PATH" value { string_value: "/m/a/%s" } }'
    (untidy / "mine/config.pbtxt").write_text(environment % ARCHIVE)
    refused(untidy, "mine runs in /m/a/", "a")
    step = 'ensemble_scheduling { step { model_name: "a" model_version: 1 } }'
    (untidy / "mine/config.pbtxt").write_text(step)
    refused(untidy, "mine calls a", "a", 1)
    (untidy / "mine/config.pbtxt").write_text(step.replace('"a"', '"a_network"'))
    assert "a_network/1: mine calls it" in remove(untidy, "a", 1)


def test_a_shared_network_goes_with_its_last_caller(untidy):
    copy_as_b(untidy)
    assert "a_network/1: b/1 calls it" in remove(untidy, "a", 1)
    remove(untidy, "b", 2)
    remove(untidy, "a")
    assert left(untidy, "a*/[0-9]") == ["a_network/1"] and survey(untidy)["b"].versions == (1,)
    remove(untidy, "b")
    assert left(untidy) == ["mine"]


@pytest.mark.parametrize("records", ["pipeline.json", "export.json", "*.json"])
def test_a_network_stays_while_a_damaged_version_may_call_it(untidy, records):
    copy_as_b(untidy)
    for file in untidy.glob(f"b/1/{records}"):
        cut(file)
    assert "a_network/1: b/1 is damaged, and may call it" in remove(untidy, "a", 1)
    refused(untidy, "b/1 is damaged", "a_network", 1)
    shutil.rmtree(untidy / "b")
    remove(untidy, "a_network", 1)
    assert left(untidy, "a_network/[0-9]") == ["a_network/2"]


@pytest.mark.parametrize("file", ["a/2/pipeline.json", "a_network/2/model.pt"])
@pytest.mark.parametrize("harm", [cut, os.unlink])
def test_a_damaged_version_can_be_removed(untidy, file, harm):
    harm(untidy / file)
    remove(untidy, "a", 2)
    assert not left(untidy, "*/2") and not survey(untidy)["a"].complaints


def test_the_archive_stays_for_the_models_that_link_to_it(untidy):
    copy_as_b(untidy)
    pack(untidy, "a_decode", "b", "mine")
    assert f"Moved {ARCHIVE} to b." in remove(untidy, "a")
    assert find_archive(survey(untidy)) == untidy / "b" / ARCHIVE
    assert (untidy / "mine" / ARCHIVE).read_text() == "an environment"
    with tarfile.open(backups(untidy)[-1]) as tar:
        assert tar.getmember(f"a/{ARCHIVE}").issym()
    restore(untidy)
    assert all(
        (untidy / name / ARCHIVE).samefile(untidy / "b" / ARCHIVE) for name in ("a", "a_decode")
    )


def test_a_note_that_is_saved_while_the_archive_moves_is_in_the_backup(untidy):
    def say(line):
        if line.startswith("Moved"):
            (untidy / "a/late.txt").write_text("a note")

    copy_as_b(untidy)
    pack(untidy, "b")
    removal.remove(untidy, "a", None, say)
    restore(untidy)
    assert (untidy / "a/late.txt").read_text() == "a note"


def test_a_checkout_is_removed_with_a_network_that_was_placed_by_hand(untidy, tmp_path):
    models = checkout_models(tmp_path / "checkout")
    shutil.copy(untidy / "a_network/1/model.pt", models / "segmentation_3d/1")
    assert "segmentation_3d/1/model.pt" in undone(models, "spleen_seg")
    remove(models, "spleen_seg")
    assert not left(models)


def test_nothing_goes_while_a_server_loads_the_model(untidy):
    def say(line):
        if "finish loading" in line:
            waited.append(snapshot(untidy))
            server.close()

    before, waited, server = snapshot(untidy), [], FolderLocks()
    server.hold({untidy / "a"})
    removal.remove(untidy, "a", 1, say)
    assert waited == [before] and not left(untidy, "a_network/1")


def test_a_folder_that_changed_after_a_kill_is_not_removed_later(untidy):
    with transaction.locked(untidy), pytest.raises(KeyboardInterrupt):
        changes = transaction.Transaction(untidy)
        for folder in ("a/1", "a_network/1"):
            changes.remove_folder(untidy / folder, untidy / "mine/config.pbtxt")

        def stop(_):
            (untidy / "a_network/1/notes.txt").touch()
            raise KeyboardInterrupt

        changes.commit(stop)
    assert left(untidy, "a_network/1/*") == ["a_network/1/model.pt", "a_network/1/notes.txt"]


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, None])
def test_a_kill_at_any_step_leaves_a_repository_that_serves(untidy, quick, tmp_path, version):
    def child(number, models):
        at_change(number, models, kill)
        remove(models, "a", version)

    add_quick(quick, untidy, "b")
    pack(untidy, "a_decode", "b")
    remove(whole := shutil.copytree(untidy, tmp_path / "whole", symlinks=True), "a", version)
    for number in itertools.count():
        models = shutil.copytree(untidy, tmp_path / str(number), symlinks=True)
        process = multiprocessing.get_context("fork").Process(target=child, args=(number, models))
        process.start()
        process.join()
        entries = survey(models)
        assert all(not e.complaints and e.needs <= entries.keys() for e in entries.values())
        assert (models / "b" / ARCHIVE).exists()
        with transaction.locked(models):  # as the next `add` or `remove` begins
            assert served_files(models) in (served_files(untidy), served_files(whole))
        if backups(models):
            restore(models)
        assert served_files(models) == served_files(untidy)
        if process.exitcode == 0:
            break
    assert number > 10 and backups(models)


@pytest.mark.ci
def test_a_running_server_follows_and_fails_no_request(quick, flank, tmp_path):
    models, done, seen = tmp_path / "models", threading.Event(), {1: [], None: []}
    for other in (False, True):
        add_quick(quick, models, other=other)
    voxels = flank.voxels[:48, :32, :32]  # two windows
    masks = {
        version: stock_mask(quick, voxels[None], flank.affine, quick / file)[0]
        for version, file in ((1, "models/model.pt"), (2, "other.pt"))
    }

    def keep_asking(pinned):
        with Client(server.grpc_url, model="a") as client:
            while not done.wait(0.5):
                result = client.segment(voxels, affine=flank.affine, version=pinned)
                seen[pinned].append(version := result.report["model_version"])
                assert np.mean(result.mask == masks[version]) > 0.9999

    with serving(models) as server, ThreadPoolExecutor() as pool:
        clients = [pool.submit(keep_asking, pinned) for pinned in seen]
        try:
            wait_until(lambda: seen[None])
            said = run("monai-triton-server", "remove", "a", "--version=2", "--repository", models)
            wait_until(lambda: "Loaded a_network, version 1." in server.said)
            answers = len(seen[1])
            wait_until(lambda: len(seen[1]) > answers + 1 or clients[0].done())
        finally:
            done.set()
        for client in clients:
            client.result()
        assert "server to unload it" in said.stdout and "Warning" not in said.stdout
        assert set(seen[1]) == {1} and (seen[None][0], seen[None][-1]) == (2, 1)
        loads = server.said.count("Loaded a, version 1, 2.")
        run(*shlex.split(said.stdout.splitlines()[-1]))
        wait_until(lambda: server.said.count("Loaded a, version 1, 2.") > loads)
        with Client(server.grpc_url, model="a") as client:
            result = client.segment(voxels, affine=flank.affine)
        assert result.report["model_version"] == 2 and np.mean(result.mask == masks[2]) > 0.9999
        assert "Warning" not in remove(models, "a")
        wait_until(lambda: "Unloaded a_network" in server.said)
        assert not re.findall(r"Warning.*|has died|damaged|status=(?!ok)\w+", server.said)
