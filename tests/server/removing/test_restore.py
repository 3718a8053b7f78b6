"""`restore` undoes a `remove`, and never replaces what has come since."""

import io
import itertools
import json
import multiprocessing
import shutil
import tarfile

import pytest

from monai_triton import MonaiTritonError
from monai_triton_server.repository import layout, transaction
from monai_triton_server.repository.survey import survey
from tests.server.adding.test_adding import at_change, kill
from tests.server.removing.test_remove import (
    backups,
    copy_as_b,
    remove,
    restore,
    served_files,
    undone,
)
from tests.server.repository.test_card import edit, stored
from tests.support import ROOT, run, snapshot
from tests.support.bundles import add_quick


def refused(models, why, backup=None):
    before = snapshot(models.parent)
    with pytest.raises(MonaiTritonError, match=f"{why}.*so nothing was restored"):
        restore(models, backup)
    assert snapshot(models.parent) == before


def test_private_files_stay_private_and_a_second_restore_changes_nothing(untidy):
    modes = {"a": 0o750, "a/1": 0o700, "a/config.pbtxt": 0o640, "a_network/2/model.pt": 0o600}
    for name, mode in modes.items():
        (untidy / name).chmod(mode)
    (untidy / "a/notes/empty").mkdir(parents=True)
    (untidy / "a/notes/same.json").hardlink_to(untidy / "a/1/export.json")
    undone(untidy, "a")
    assert {name: (untidy / name).stat().st_mode & 0o777 for name in modes} == modes
    assert backups(untidy)[0].stat().st_mode & 0o777 == 0o600
    before = snapshot(untidy)
    assert "Restored" not in restore(untidy) and snapshot(untidy) == before


def test_a_version_joins_later_ones_and_the_config_keeps_its_edits(untidy, quick):
    entry = stored(untidy / "a")["versions"]["2"]
    remove(untidy, "a", 2)
    add_quick(quick, untidy, other=True, keep_largest=True)
    edit(untidy / "a", '"600000000"', '"123"  # small machine')
    restore(untidy)
    card = stored(untidy / "a")
    assert survey(untidy)["a"].versions == (1, 2, 3) and list(card["versions"]) == ["1", "2", "3"]
    assert card["versions"]["2"] == entry and card["limits"]["max_input_voxels"] == 123
    assert "# small machine" in (untidy / "a/config.pbtxt").read_text()


def test_a_version_that_does_not_reorient_stops_clients_from_permuting(untidy, tmp_path):
    spec = json.loads((file := untidy / "a/1/pipeline.json").read_text())
    file.write_text(json.dumps(spec | {"preprocessing": spec["preprocessing"][1:]}))
    remove(untidy, "a", 1)
    assert stored(untidy / "a")["any_axis_order"]
    config = untidy / "a/config.pbtxt"
    config.symlink_to(config.rename(tmp_path / "linked"))
    refused(untidy, "version 1 does not reorient")
    (tmp_path / "linked").replace(config)
    restore(untidy)
    assert layout.parameters(layout.read_config(untidy / "a"))["any_axis_order"] == "false"


def test_a_later_model_of_that_name_is_left_alone(untidy, quick, tmp_path):
    before = served_files(untidy)
    remove(untidy, "a", 1)
    remove(untidy, "a")
    version, model = backups(untidy)
    refused(untidy, "a_network is gone", version)
    add_quick(quick, untidy, input_type="int16")
    refused(untidy, "a_network exists", model)
    refused(untidy, "a has another signature", version)
    remove(untidy, "a")
    for backup in (model, version):
        restore(untidy, backup)
    assert served_files(untidy) == before and len(backups(untidy)) == 3
    restore(tmp_path / "elsewhere", model)
    assert survey(tmp_path / "elsewhere")["a"].versions == (2,)


def test_a_warm_up_of_another_size_is_refused(untidy):
    remove(untidy, "a", 1)
    config = layout.read_config(untidy / "a_network")
    config.model_warmup[0].inputs["INPUT__0"].dims[1] = 7
    (untidy / "a_network/config.pbtxt").write_text(layout.config_text(config))
    refused(untidy, "warm-up of a_network has changed")


def test_a_network_that_was_kept_must_still_be_there(untidy):
    copy_as_b(untidy)
    assert undone(untidy, "a", 1) == {"a/1", *(f"a/1/{f.name}" for f in (untidy / "a/1").iterdir())}
    remove(untidy, "b", 1)
    remove(untidy, "a", 1)
    refused(untidy, "a_network/1/model.pt is gone or has changed", backups(untidy)[1])
    restore(untidy)
    restore(untidy, backups(untidy)[1])
    assert survey(untidy)["b"].versions == (1, 2)


def repacked(backup, change=lambda manifest: None, extra=None):
    """A tar file with the backup's members, any `extra` one, and a changed manifest."""
    file = backup.parents[1] / "changed.tar"
    with tarfile.open(backup) as old, tarfile.open(file, "w") as new:
        *members, last = old.getmembers()
        manifest = json.load(old.extractfile(last))
        change(manifest)
        for member in members:
            new.addfile(member, old.extractfile(member))
        if extra:
            new.addfile(extra)
        last.size = len(text := json.dumps(manifest).encode())
        new.addfile(last, io.BytesIO(text))
    return file


def test_a_damaged_or_foreign_file_is_refused(untidy, tmp_path):
    remove(untidy, "a")
    (backup,), file = backups(untidy), tmp_path / "other.tar"
    content = backup.read_bytes()
    with tarfile.open(backup) as tar:
        network = tar.getmember("a_network/1/model.pt")
    changed = bytearray(content)
    changed[network.offset_data + 50] ^= 1
    for why, harmed in (
        ("cut short", content[: network.offset]),
        ("unexpected end", content[: network.offset_data + 50]),
        ("a_network/1/model.pt in it is damaged", changed),
        ("cannot be used", b"no tar"),
    ):
        file.write_bytes(harmed)
        refused(untidy, why, file)
    refused(untidy, "No such file", tmp_path / "typo.tar")
    refused(untidy, "format version 2", repacked(backup, lambda m: m.update(format_version=2)))
    refused(untidy, "folders", repacked(backup, lambda m: m.update(folders=["../a"])))
    refused(untidy, "a/x in it is damaged", repacked(backup, extra=tarfile.TarInfo("a/x")))
    for name, kind in (("a/../../x", tarfile.DIRTYPE), ("a/1/x", tarfile.SYMTYPE)):
        extra = tarfile.TarInfo(name)
        extra.type = kind
        refused(untidy, "would not have packed", repacked(backup, extra=extra))
        listed = repacked(backup, lambda m, name=name: m["contents"].update({name: None}), extra)
        refused(untidy, "would not have packed", listed)


def test_git_and_docker_pass_over_a_backup():
    run("git", "check-ignore", "models/removed-a-v1-20260101-120000.tar", cwd=ROOT)
    rules = (ROOT / ".dockerignore").read_text().split()
    assert rules.index("models/removed-*.tar") > rules.index("!models")


@pytest.mark.slow
@pytest.mark.parametrize("version", [2, None])
def test_a_killed_restore_leaves_a_repository_that_serves(untidy, tmp_path, version):
    def child(number, models):
        at_change(number, models, kill)
        restore(models)

    before = served_files(untidy)
    remove(untidy, "a", version)
    for number in itertools.count():
        models = shutil.copytree(untidy, tmp_path / str(number))
        process = multiprocessing.get_context("fork").Process(target=child, args=(number, models))
        process.start()
        process.join()
        entries = survey(models)
        assert all(not e.complaints and e.needs <= entries.keys() for e in entries.values())
        restore(models)
        assert served_files(models) == before and not transaction.leftovers(models)
        if process.exitcode == 0:
            break
    assert number > 10
