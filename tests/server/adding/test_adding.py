"""`add` beside its users: their models, their edits, a second `add`, and a kill."""

import errno
import hashlib
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from google.protobuf import text_format

from benchmarks.serve import BIN, Serve
from monai_triton import Client, MonaiTritonError
from monai_triton_server.adding import add as adding
from monai_triton_server.adding.add import add_spleen
from monai_triton_server.cli import doctor
from monai_triton_server.packing.check import models_to_pack
from monai_triton_server.plan.stored import Proof
from monai_triton_server.repository import layout, transaction
from monai_triton_server.repository.config_edits import edited
from monai_triton_server.repository.configs import ServingOptions
from monai_triton_server.repository.survey import survey
from tests.support import run, snapshot
from tests.support.bundles import (
    WINDOWS,
    add_quick,
    as_format_1,
    checkout_models,
    cut,
    quick_bundle,
)
from tests.support.stock import stock_mask


def but_the_card(models):
    """A snapshot without the one line that a new version changes."""
    files = snapshot(models)
    return files | {"a/config.pbtxt": re.sub(rb".*format_version.*", b"", files["a/config.pbtxt"])}


def sha256(file):
    return hashlib.sha256(file.read_bytes()).hexdigest()


@pytest.fixture(scope="module")
def first(quick, tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "models"
    add_quick(quick, folder)
    return folder


@pytest.fixture
def models(first, tmp_path):
    return shutil.copytree(first, tmp_path / "models")


@pytest.mark.parametrize(
    ("taken", "files"),
    [
        ("liver", {"config.pbtxt": 'backend: "python"', "1/model.py": "# mine"}),
        ("liver", {"1/model.onnx": "needs no config"}),
        ("liver", {"notes.txt": "mine"}),
        ("liver_network", {"config.pbtxt": 'platform: "pytorch_libtorch"', "1/model.pt": "mine"}),
        ("liver_network", {"config.pbtxt": 'platform: "pytorch_libtorch"'}),
        ("liver_decode", {"config.pbtxt": 'backend: "python"', "1/model.py": "# mine"}),
    ],
)
def test_a_hand_written_model_is_left_alone(quick, models, taken, files):
    for name, text in files.items():
        (models / taken / name).parent.mkdir(parents=True, exist_ok=True)
        (models / taken / name).write_text(text)
    before = snapshot(models)
    with pytest.raises(MonaiTritonError, match=f"{taken} exists and is not .* choose another --"):
        add_quick(quick, models, "liver", file_endpoint=True)
    assert snapshot(models) == before


@pytest.mark.parametrize(
    ("name", "network"), [("a_network", None), ("b", "a_network"), ("b", "a"), ("a_network", "a")]
)
def test_another_pipelines_models_are_left_alone(quick, models, name, network):
    before = snapshot(models)
    with pytest.raises(MonaiTritonError, match="exists and is not"):
        add_quick(quick, models, name, network_name=network)
    assert snapshot(models) == before


def test_a_model_whose_versions_were_all_removed_takes_a_new_one(quick, models):
    for version in models.glob("*/1"):
        shutil.rmtree(version)
    assert "version 1 was added" in add_quick(quick, models)


def test_the_archive_is_linked_into_no_foreign_model(quick, models):
    (models / "a/monai.tar.gz").write_text("an archive")
    (models / "mine").mkdir()
    (models / "mine/config.pbtxt").write_text("# to do: monai.tar.gz")
    add_quick(quick, models, "b")
    assert (models / "b/monai.tar.gz").samefile(models / "a/monai.tar.gz")
    assert os.listdir(models / "mine") == ["config.pbtxt"]


def add_in_a_fork(quick, models, other):
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork
    return add_quick(quick, models, "quick", other)


def test_two_adds_at_once_get_a_version_each(quick, tmp_path):
    weights = [quick / "models/model.pt", quick / "other.pt"]
    with multiprocessing.get_context("fork").Pool(2) as pool:
        jobs = [(quick, tmp_path / "models", other) for other in (False, True)]
        both = pool.starmap_async(add_in_a_fork, jobs, chunksize=1).get(120)
    numbers = [re.search(r"version (\d) was added", said)[1] for said in both]
    assert sorted(numbers) == ["1", "2"]
    for number, file in zip(numbers, weights, strict=True):
        record = json.loads((tmp_path / f"models/quick/{number}/export.json").read_text())
        assert record["weights"]["sha256"] == sha256(file)
        network = tmp_path / f"models/quick_network/{record['network_version']}/model.pt"
        assert record["network_file"]["sha256"] == sha256(network)


def test_a_version_that_arrives_during_the_export_is_not_overwritten(quick, tmp_path, monkeypatch):
    models, export = tmp_path / "models", adding._Addition._export
    seen = {}

    def overtaken(*arguments):
        monkeypatch.undo()
        add_quick(quick, models, other=True)
        seen.update(but_the_card(models))
        return export(*arguments)

    monkeypatch.setattr(adding._Addition, "_export", overtaken)
    assert "version 2 was added" in add_quick(quick, models)
    assert seen and seen.items() <= but_the_card(models).items()


def spoil(file):
    """Still a zip, and as long as before."""
    content = bytearray(file.read_bytes())
    content[100:400] = bytes(300)
    file.write_bytes(content)


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("harm", [cut, spoil, Path.unlink])
def test_a_damaged_network_is_not_up_to_date(quick, models, harm, old):
    if old:
        as_format_1(models / "a/1")
    assert ("no digest is recorded" in doctor._weights(models)) == old
    assert "version 1 is up to date" in add_quick(quick, models)
    harm(models / "a_network/1/model.pt")
    before = but_the_card(models)
    said = add_quick(quick, models)
    assert "version 2 was added" in said and "Warning: " in said and "a_network/1/model.pt" in said
    assert before.items() <= but_the_card(models).items()


def test_a_pipeline_in_another_format_is_up_to_date_and_is_not_rewritten(quick, models):
    spec = json.loads((file := models / "a/1/pipeline.json").read_text())
    file.write_text(json.dumps(spec | {"format_version": 2, "flips": []}))
    before = snapshot(models)
    assert "version 1 is up to date" in add_quick(quick, models)
    assert snapshot(models) == before


def test_a_swapped_network_of_format_1_is_not_up_to_date(quick, models, tmp_path):
    as_format_1(models / "a/1")
    add_quick(quick, tmp_path / "other", other=True)
    shutil.copy(tmp_path / "other/a_network/1/model.pt", models / "a_network/1")
    said = add_quick(quick, models)
    assert "version 2 was added" in said and "does not give the scores" in said


def test_the_same_weights_in_a_changed_network_are_a_new_version(quick, models, tmp_path):
    config = shutil.copytree(quick, tmp_path / "quick") / "configs/inference.json"
    content = json.loads(config.read_text())
    content["network_def"]["strides"] = [1]
    config.write_text(json.dumps(content))
    said = add_quick(tmp_path / "quick", models)
    assert "version 2 was added" in said and "Warning" not in said


def test_a_version_whose_network_was_placed_by_hand_is_not_filled_again(quick, models):
    (models / "a/1/export.json").unlink()
    before = snapshot(models / "a/1")
    assert "version 2 was added" in add_quick(quick, models, network_name="another")
    assert snapshot(models / "a/1") == before


def test_damage_that_hides_whose_network_it_is_gets_named(quick, models):
    cut(models / "a/1/pipeline.json")
    with pytest.raises(MonaiTritonError, match=r"a/1/pipeline\.json is not JSON"):
        add_quick(quick, models)


def test_a_hand_written_models_own_archive_is_neither_packed_over_nor_linked_to(quick, models):
    for name in ("Mine", "wants_ours"):
        (models / name).mkdir()
        (models / name / "config.pbtxt").write_text("# monai.tar.gz")
    (models / "Mine/monai.tar.gz").write_text("my environment")
    assert [model.name for model in models_to_pack(models)] == ["a", "wants_ours"]
    add_quick(quick, models, "b")
    assert not (models / "b/monai.tar.gz").is_symlink()


def test_a_half_copied_version_keeps_its_number(quick, models):
    (models / "a_network/2").mkdir()
    assert "version 3 was added" in add_quick(quick, models, other=True)
    assert not os.listdir(models / "a_network/2")


def test_comments_survive_a_change_of_the_config(quick, models):
    file = models / "a/config.pbtxt"
    text = "# Ask Zoë first.\n" + file.read_text().replace("count: 1", "count: 1  # one GPU")
    file.write_text(text.replace('"600000000"', '"123"  # small machine'))
    file.chmod(0o640)
    add_quick(quick, models, serving=ServingOptions(instances=2))
    assert layout.read_config(models / "a").instance_group[0].count == 2
    assert (
        file.read_text().startswith("# Ask Zoë first.\n") and file.stat().st_mode & 0o777 == 0o640
    )
    assert "# one GPU\ninstance_group" in file.read_text()
    assert '"123"  # small machine' in file.read_text()


@pytest.mark.parametrize(
    "text",
    [
        'name: "a#b" max_batch_size: 1 instance_group [{ count: 1 }] # one\n# two',
        "# one\r\nmax_batch_size: 0\r\ninstance_group [\r\n {count: 1}, # two\r\n {count: 3}\r\n]\r\n",
        'instance_group { count: 1 } # one\nname: "a"\n"b"\n, instance_group { count: 3 }\n# two\n',
        'parameters: [{key: "x" value {string_value: "#"}}, # one\n{key: "y" value {}}] # two\n'
        "instance_group\n{\n}",
    ],
)
def test_a_config_in_any_style_gets_the_change_and_keeps_its_comments(text):
    wanted = text_format.Parse(text, layout.model_config_pb2.ModelConfig())
    wanted.instance_group[0].count = wanted.max_batch_size = 2
    wanted.parameters["x"].string_value = "new"
    result = edited(text, wanted)
    assert text_format.Parse(result, layout.model_config_pb2.ModelConfig()) == wanted
    assert re.findall("# (one|two)", result) == ["one", "two"]


def test_a_new_version_gets_room_for_its_batches_and_no_warm_up_of_the_old_size(tmp_path):
    whole = {"_target_": "SimpleInferer"}
    steps = [whole, WINDOWS, WINDOWS | {"roi_size": [16, 16, 16]}]
    seen = []
    for index, inferer in enumerate(steps):
        add_quick(quick_bundle(tmp_path / str(index), inferer=inferer), tmp_path / "models")
        seen.append(layout.read_config(tmp_path / "models/a_network").max_batch_size)
    assert seen == [2, 32, 32]
    for index in (1, 2):
        add_quick(tmp_path / str(index), tmp_path / "windows")
        assert len(layout.read_config(tmp_path / "windows/a_network").model_warmup) == 2 - index


@pytest.fixture
def demo_exported(demo_repository, export, monkeypatch):
    """Makes `add` of the demo instant."""
    file = demo_repository / "segmentation_3d/1/model.pt"
    monkeypatch.setattr(
        adding._Addition, "_export", lambda *_: adding.ExportedNetwork(file, export, [])
    )
    proof = Proof(proved="mask", against="MONAI", scan="synthetic")
    monkeypatch.setattr(adding._Addition, "_prove", lambda *_: proof)


def test_filling_a_checkout_changes_no_tracked_file(demo_exported, tmp_path):
    before = snapshot(models := checkout_models(tmp_path / "models"))
    for outcome in ("was added", "is up to date"):
        add_spleen(models, "demo", (said := []).append)
        assert f"version 1 {outcome}" in said[-1] and before.items() < snapshot(models).items()


def test_filling_a_checkout_keeps_what_its_owner_changed(demo_exported, tmp_path):
    models = checkout_models(tmp_path / "models")
    file = models / "spleen_seg/1/pipeline.json"
    file.write_text(mine := file.read_text().replace("164", "200"))
    add_spleen(models, "demo", print, check=False)
    assert file.with_suffix(".json.orig").read_text() == mine != file.read_text()
    assert survey(models)["spleen_seg"].versions == (1,)


@pytest.fixture
def exported(quick, tmp_path, monkeypatch):
    """Makes `add` of the other weights instant, so that it can be tried many times."""
    export, kept = adding._Addition._export, []

    def once(*arguments):
        if not kept:
            made = export(*arguments)
            kept.append(replace(made, file=Path(shutil.copy(made.file, tmp_path))))
        return kept[0]

    monkeypatch.setattr(adding._Addition, "_export", once)
    add_quick(quick, tmp_path / "warm", other=True)


FAILED, GOT_PAST_IT = 3, 4


def at_change(number, models, act):
    """From now on, this process acts just before its `number`th change to the repository."""
    left = [number]

    def hook(event, arguments):
        changes = event in ("os.rename", "os.mkdir", "os.remove", "os.symlink")
        writes = event == "open" and "w" in str(arguments[1])
        if (changes or writes) and any(str(a).startswith(f"{models}/") for a in arguments):
            left[0] -= 1
            if left[0] == -1:
                act()

    sys.addaudithook(hook)
    return left


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def disk_full():
    raise OSError(errno.ENOSPC, "No space left on device")


def interrupt():
    raise KeyboardInterrupt


@pytest.mark.parametrize("name", ["a", pytest.param("new", marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "act",
    [
        pytest.param(kill, marks=pytest.mark.ci),
        *(pytest.param(act, marks=pytest.mark.slow) for act in (disk_full, interrupt)),
    ],
)
def test_an_add_that_stops_at_any_step_leaves_the_old_pair_or_the_new(
    quick, first, exported, tmp_path, name, act
):
    def change(models):
        serving = ServingOptions(instances=2, dynamic_batching=True)
        add_quick(quick, models, name, other=True, serving=serving, file_endpoint=True)

    def child(number, models):
        left = at_change(number, models, act)
        try:
            change(models)
        except (MonaiTritonError, KeyboardInterrupt):
            os._exit(FAILED)
        os._exit(0 if left[0] >= 0 else GOT_PAST_IT)

    change(whole := shutil.copytree(first, tmp_path / "whole"))
    old, new = snapshot(first), snapshot(whole)
    for number in itertools.count():
        models = shutil.copytree(first, tmp_path / str(number))
        process = multiprocessing.get_context("fork").Process(target=child, args=(number, models))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode in ([-signal.SIGKILL] if act is kill else [FAILED, GOT_PAST_IT])
        entries = survey(models)
        assert not [line for entry in entries.values() for line in entry.complaints]
        assert all(entry.needs <= entries.keys() for entry in entries.values())
        visible = {k: v for k, v in snapshot(models).items() if transaction.PREFIX not in k}
        if act is disk_full:
            assert snapshot(models) == old if process.exitcode == FAILED else visible == new
        assert act is kill or visible in (old, new)
        with transaction.locked(models):  # as the next `add` begins, whatever it adds
            assert snapshot(models) in (old, new)
    assert number > 15 and snapshot(models) == new


def test_what_an_earlier_release_left_is_named_and_cleared(quick, models):
    (models / ".adding-x7/a/1").mkdir(parents=True)
    with pytest.raises(MonaiTritonError, match=r"\.adding-x7 is from an `add`"):
        doctor._weights(models)
    add_quick(quick, models)
    assert sorted(os.listdir(models)) == ["a", "a_network"]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.long
def test_add_killed_at_20_random_moments_leaves_a_model_that_serves(quick, first, flank, tmp_path):
    def command(models):
        options = ("--name", "a", "--weights", quick / "other.pt", "--instances", "1", "--no-check")
        return [BIN / "monai-triton-server", "add", quick, "--repository", models, *options]

    started = time.monotonic()
    run(*command(shutil.copytree(first, tmp_path / "timed")))
    seconds, chance, outcomes = time.monotonic() - started, random.Random(0), []
    files = {1: quick / "models/model.pt", 2: quick / "other.pt"}
    masks = {n: stock_mask(quick, flank.voxels[None], flank.affine, f)[0] for n, f in files.items()}
    assert np.mean(masks[1] == masks[2]) < 0.9
    for turn in range(20):
        models = shutil.copytree(first, tmp_path / str(turn))
        process = subprocess.Popen(command(models), stdout=subprocess.DEVNULL)
        # Writing takes a few milliseconds of the whole, so most kills are aimed at it.
        while turn % 4 and process.poll() is None and len(os.listdir(models)) == 2:
            pass
        time.sleep(chance.uniform(0, 0.008 if turn % 4 else seconds * 0.8))
        process.kill()
        assert process.wait() == -signal.SIGKILL
        left = bool(transaction.leftovers(models))
        with (
            Serve(models, tmp_path / "log") as server,
            Client(server.grpc_url, model="a") as client,
        ):
            result = client.segment(flank.voxels, affine=flank.affine)
        version = result.report["model_version"]
        assert result.report["weights"]["sha256"] == sha256(files[version])
        assert np.mean(result.mask == masks[version]) > 0.9999 and "Warning" not in server.said
        assert "version 2 " in add_quick(quick, models, other=True)
        assert not transaction.leftovers(models)
        outcomes.append((version, left))
    print("Version served, and whether files were left:", outcomes)
    assert any(left for _, left in outcomes)
