"""`run`: a server for one command, and the cache of what it has exported."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor

import nibabel
import pytest
import torch
from typer.main import get_command
from typer.testing import CliRunner

from benchmarks.serve import BIN
from monai_triton import MonaiTritonError
from monai_triton.cli import app as client_app
from monai_triton.core.contract import Limits
from monai_triton.finding.discovery import discover
from monai_triton.finding.selection import parse_rules
from monai_triton_server.adding import add, cache
from monai_triton_server.cli import app
from monai_triton_server.embedded.process import TritonProcess
from tests.server.embedded.test_embedded import leftovers
from tests.support import dice, save_nifti
from tests.support.bundles import bright_bundle
from tests.support.cohort import block
from tests.support.study import write_study


@pytest.fixture(autouse=True)
def exported(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/monai-triton/exported"


def run(*arguments, **environment):
    command = [BIN / "monai-triton-server", "run", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | environment)


def test_run_starts_segments_and_stops(flank, tmp_path, monkeypatch):
    def wait(process, stopping):
        prefixes.append(process._regions)
        return real_wait(process, stopping)

    prefixes, real_wait = [f"monai_triton_{os.getpid()}_"], TritonProcess.wait_until_ready
    monkeypatch.setattr(TritonProcess, "wait_until_ready", wait)
    before, scan = leftovers(*prefixes), save_nifti(flank, tmp_path / "ct.nii.gz")
    options = ("-o", tmp_path / "out", "--weights", bright_bundle(tmp_path / "b"), "--keep-all")
    arguments = [str(part) for part in ("run", scan, *options, "--preview")]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    assert dice(nibabel.load(tmp_path / "out/ct_mask.nii.gz").dataobj, flank.voxels > 50) == 1
    assert (tmp_path / "out/ct_preview.png").exists()
    assert len(prefixes) == 2 and leftovers(*prefixes) <= before

    # The second time it neither exports nor imports torch.
    again = run(scan, *options[2:], "-o", tmp_path / "m.nii.gz", PYTHONPROFILEIMPORTTIME="1")
    assert again.returncode == 0 and "Exporting" not in again.stderr
    assert " nibabel\n" in again.stderr and " torch\n" not in again.stderr
    assert dice(nibabel.load(tmp_path / "m.nii.gz").dataobj, flank.voxels > 50) == 1


@pytest.mark.slow
def test_run_takes_several_scans_and_loads_one_model_of_a_repository(flank, tmp_path):
    repository, bundle = tmp_path / "models", str(bright_bundle(tmp_path / "b"))
    for name in ("one", "two"):
        add.add(bundle, repository, add.AddOptions(name, check=False), print)
    (repository / "two/1/model.py").write_text("raise SystemExit")
    scans = [save_nifti(flank, tmp_path / f"{name}.nii.gz") for name in "ab"]
    common = (*scans, "-o", tmp_path / "out", "--repository", repository)
    for options, said in (
        ((), "several models; give --model one of one, two"),
        (("--model", "one_network"), "no segmentation model 'one_network'"),
        (("--weights", "demo"), "--weights or --repository"),
    ):
        assert said in (refused := run(*common, *options)).stderr and refused.returncode
    done = run(*common, "--model", "one", "--json", "--mode", "focused")
    assert done.returncode == 0 and "two" not in done.stderr
    assert [json.loads(line)["model"] for line in done.stdout.splitlines()] == ["one", "one"]
    assert dice(nibabel.load(tmp_path / "out/b_mask.nii.gz").dataobj, flank.voxels > 50) == 1

    # The folder knows its model and its mode.
    nibabel.save(nibabel.Nifti1Image(flank.voxels, None), scans[1])
    assert "--accept no_orientation" in run(*common).stderr
    done = run(*common, "--accept=no_orientation,assumed_spacing", "--json")
    assert done.returncode == 0 and done.stdout.count('"model": "one"') == 2


def test_run_stops_before_its_server_starts_if_the_folders_model_is_not_there(scans, out, tmp_path):
    (tmp_path / "models").mkdir()
    for options in ((), ("--repository", tmp_path / "models")):
        error = (
            CliRunner().invoke(app, list(map(str, ("run", scans, "-o", out, *options)))).exception
        )
        assert "are of bright v1" in str(error) and "--switch-model" in str(error)


def test_run_has_every_option_of_segment_but_those_of_another_server():
    def options(program, command):
        found = get_command(program).commands[command].params
        return {option.opts[0]: (option.default, option.help) for option in found}

    theirs, ours = options(client_app, "segment"), options(app, "run")
    assert theirs.keys() - ours.keys() == {"--url", "--token"}
    assert ours.keys() - theirs.keys() == {"--repository", "--weights", "--device"}
    assert all(ours[name] == theirs[name] for name in ours.keys() & theirs.keys())


class TestStartingOnlyWhenNeeded:
    @pytest.fixture
    def models(self, bright_repository, tmp_path):
        return shutil.copytree(bright_repository, tmp_path / "models")

    @pytest.fixture
    def call(self, models, tmp_path):
        def call(*options, status=0, starts=False, out="results"):
            arguments = ("run", "--repository", models, "-o", tmp_path / out, *options)
            done = CliRunner().invoke(app, list(map(str, arguments)))
            said = f"{done.output}{done.exception}"
            assert (done.exit_code, "Starting Triton" in said) == (status, starts), said
            return said

        return call

    @pytest.fixture
    def manifest(self, bright, tmp_path):
        """Its cases are in `results` already."""
        bright("--manifest", file := write_study(tmp_path), "-o", tmp_path / "results")
        return ("--manifest", file)

    def test_a_rerun_needs_no_server_until_a_scan_does(self, call, manifest, tmp_path):
        table = (tmp_path / "results/results.csv").read_bytes()
        assert call(*manifest, "--model-version=1", "--jobs=2").count("(done earlier)") == 3
        assert (tmp_path / "results/results.csv").read_bytes() == table
        assert "only what needs no server" not in call(*manifest, "--preview")
        assert (tmp_path / "results/002_preview.png").exists()

        save_nifti(block(7), tmp_path / "new.nii.gz")
        (tmp_path / "list.txt").write_text(f"{tmp_path}/new.nii.gz")
        call("--list", tmp_path / "list.txt", "--timeout=3", starts=True)
        mask = nibabel.load(tmp_path / "results/new_mask.nii.gz").dataobj
        assert dice(mask, block(7).voxels > 50) == 1

    def test_a_rerun_takes_the_makers_new_words_and_refuses_other_weights(
        self, call, manifest, models, tmp_path
    ):
        (models / "bright/1/about.json").write_text('{"format_version": 1, "licence": "CC0-9"}')
        call(*manifest)
        assert "CC0-9" in (tmp_path / "results/provenance.json").read_text()
        export = json.loads((file := models / "bright/1/export.json").read_text())
        export["weights"]["sha256"] = "f" * 64
        file.write_text(json.dumps(export))
        assert "now has bright v1 (weights ffff" in call(*manifest, status=1)

    def test_a_dry_run_and_a_wrong_call_start_nothing(self, call, tmp_path):
        manifest = ("--manifest", file := write_study(tmp_path))
        assert call(*manifest, "--dry-run").count("take 00") == 3
        assert "does not hold bright v2" in call(*manifest, "--model-version=2", status=1)
        assert "no label 'nose'" in call(*manifest, "--labels=nose", status=1)
        file.write_text("case,image\na,absent.nii.gz\n")
        assert "absent.nii.gz" in call(*manifest, status=1)
        # Nor are the published weights fetched.
        for options, cause in (
            (manifest, "absent.nii.gz"),
            ((tmp_path / "scans", "--dry-run"), "take"),
        ):
            done = CliRunner().invoke(app, list(map(str, ("run", *options, "-o", tmp_path / "r"))))
            assert cause in f"{done.output}{done.exception}" and "Exporting" not in done.output
        assert not (tmp_path / "results").exists()

    def test_a_late_start_that_fails_ends_the_run_and_blames_no_scan(
        self, call, manifest, monkeypatch, tmp_path
    ):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        scan = save_nifti(block(7), tmp_path / "new.nii.gz")
        assert "cuda cannot be met" in call(scan, "--device=cuda", status=1, starts=True)
        assert json.loads((tmp_path / "results/reports/new.json").read_text())["transient"]


def test_a_scan_that_changes_after_it_was_read_ahead_is_read_again(flank, tmp_path):
    file = save_nifti(flank, tmp_path / "ct.nii.gz")
    (found,) = discover(file, parse_rules([]), Limits())
    untouched, changed = (found.read_ahead(Limits()) for _ in range(2))
    assert untouched.read(Limits()).shape == untouched.read(Limits()).shape == flank.voxels.shape
    nibabel.save(nibabel.Nifti1Image(flank.voxels[:9], flank.affine), file)
    assert changed.read(Limits()).shape[0] == 9


class TestCache:
    @pytest.fixture
    def bundle(self, tmp_path):
        return bright_bundle(tmp_path / "b")

    @pytest.fixture
    def exports(self, bundle, tmp_path_factory, monkeypatch):
        """Whether making the repository takes an export."""
        real = add.add_spleen
        monkeypatch.setattr(add, "add_spleen", lambda *given: real(*given, check=False))

        def exports(weights=bundle):
            folder = tmp_path_factory.mktemp("run") / "models"
            cache.spleen_repository(str(weights), folder, (said := []).append)
            torch.jit.load(folder / "segmentation_3d/1/model.pt")
            assert (folder / "spleen_seg/config.pbtxt").exists()
            exports.said = "".join(said)
            return "Exporting" in exports.said

        return exports

    def test_the_kept_model_is_proved(self, bundle, tmp_path):
        for name in ("first", "second"):
            cache.spleen_repository(str(bundle), tmp_path / name, (said := []).append)
        proof = json.loads((tmp_path / "second/spleen_seg/1/proof.json").read_text())
        assert not said and proof["proved"] != "nothing"

    def test_other_weights_steps_or_versions_are_exported_anew(self, exports, bundle, monkeypatch):
        assert exports() and not exports()
        weights, config = bundle / "models/model.pt", bundle / "configs/inference.json"
        before = weights.stat()
        torch.save({k: v * 2 for k, v in torch.load(weights).items()}, weights)
        os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
        assert exports()
        config.write_text(config.read_text() + " ")
        assert exports()
        (bundle / "mask.nii.gz").write_text("a result")
        assert not exports()
        monkeypatch.setattr(cache.importlib.metadata, "version", lambda name: "99")
        assert exports()

    def test_weights_that_lie_elsewhere_count_too(self, exports, bundle, tmp_path):
        own, config = bundle / "models/model.pt", bundle / "configs/inference.json"
        loader = {"_target_": "CheckpointLoader", "load_path": str(tmp_path / "best.pt")}
        loader["load_dict"] = {"model": "@network"}
        config.write_text(json.dumps(json.loads(config.read_text()) | {"checkpointloader": loader}))
        for factor in (2, 3):
            torch.save({k: v * factor for k, v in torch.load(own).items()}, tmp_path / "best.pt")
            assert exports() and not exports()

    def test_a_damaged_or_foreign_file_is_replaced(self, exports, exported, monkeypatch):
        assert exports()
        (file,) = exported.iterdir()
        good = file.read_bytes()
        at = good.index(b"max_input_voxels")
        with zipfile.ZipFile(other := exported.parent / "other.zip", "w") as archive:
            archive.writestr("record.json", '{"key": "", "weights": {}, "files": []}')
        for bad in (b"", good[:-30], good[:at] + b"n" + good[at + 1 :], other.read_bytes()):
            file.write_bytes(bad)
            assert exports() and not exports()
        real = os.fstat
        with monkeypatch.context() as patch:
            patch.setattr(
                os, "fstat", lambda fd: os.stat_result([*real(fd)[:4], 4242, *real(fd)[5:]])
            )
            assert not cache._unpack(file, file.stem, exported / "unused")

    def test_only_what_the_model_is_made_of_is_read(self, exports, bundle, tmp_path):
        with (bundle / "dataset.npy").open("wb") as file:
            file.truncate(2**40)  # a hole, which would take hours to read
        assert exports() and not exports()
        (bundle / "configs/inference.json").unlink()
        with pytest.raises(MonaiTritonError, match="not one MONAI bundle"):
            exports()

    def test_a_cache_that_cannot_be_written_is_done_without(self, exports, exported):
        exported.parent.mkdir(parents=True)
        exported.write_text("in the way")
        assert exports() and "cannot be kept" in exports.said

    @pytest.mark.slow
    def test_runs_at_once_leave_one_whole_file_and_old_ones_go(
        self, exports, bundle, exported, tmp_path
    ):
        exported.mkdir(parents=True)
        for age in range(10):
            (old := exported / f"{age}.zip").touch()
            os.utime(old, (age, age))
        code = (
            "from monai_triton_server.adding.cache import *; import sys\n"
            "spleen_repository(sys.argv[1], Path(sys.argv[2]), print)"
        )
        with ThreadPoolExecutor() as pool:
            list(
                pool.map(
                    lambda n: subprocess.run(
                        [sys.executable, "-c", code, bundle, tmp_path / n], check=True
                    ),
                    "xy",
                )
            )
        assert not exports() and len(list(exported.iterdir())) == 8
        assert not (exported / "2.zip").exists() and (exported / "3.zip").exists()
