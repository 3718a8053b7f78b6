"""`list` shows all that a repository holds, and changes nothing."""

import hashlib
import json
import shutil
import sys

import pytest
from typer.testing import CliRunner

from monai_triton import MonaiTritonError
from monai_triton_server.cli import app
from monai_triton_server.plan.stored import Proof
from monai_triton_server.removing.removal import remove
from monai_triton_server.repository.survey import survey
from tests.support import run, snapshot
from tests.support.bundles import as_format_1, checkout_models, cut

PROOF = Proof(proved="mask", against="MONAI", scan="synthetic", dice=0.9995, labels_compared=2)


def listed(models, *options):
    arguments = ["list", "--repository", str(models), *options]
    return CliRunner().invoke(app, arguments, catch_exceptions=False).stdout.splitlines()


def rows(models):
    return {(r["model"], r["version"]): r for r in map(json.loads, listed(models, "--json"))}


def test_a_version_has_its_weights_its_proof_and_its_size_with_its_network(untidy, quick):
    (untidy / "a/2/proof.json").write_text(PROOF.dumps())
    as_format_1(untidy / "a/1")
    found, sha256 = rows(untidy), hashlib.sha256((quick / "other.pt").read_bytes()).hexdigest()
    assert found["a", 2] == {
        "model": "a",
        "version": 2,
        "kind": "pipeline",
        "network": "a_network/2",
        "stage_networks": [],
        "weights": {"source": "quick with other.pt", "sha256": sha256},
        "proof": PROOF.published(),
        "size_bytes": sum(file.stat().st_size for file in untidy.glob("*/2/*")),
        "damage": None,
    }
    first, second = listed(untidy)[1:3]
    assert "not proved" in first and found["a", 1]["damage"] is None
    assert f"other.pt {sha256[:12]}  mask, Dice 0.9995, synthetic scan" in second


def test_other_models_and_damage_are_shown_and_names_stay_text(untidy):
    shutil.copytree(untidy / "a_network/1", untidy / "a_network/7")
    (untidy / "[red]x\x1b[2J").mkdir()
    cut(untidy / "a/1/pipeline.json")
    found = rows(untidy)
    assert (
        "is not JSON" in found["a", 1]["damage"] and found["a", 1]["weights"]["source"] == "quick"
    )
    kinds = [found[key]["kind"] for key in (("a_network", 7), ("a_file", 1), ("mine", 1))]
    assert kinds == ["unused network", "file endpoint", "other"]
    assert listed(untidy)[1].startswith(r"[red]x\x1b[2J")
    shutil.rmtree(untidy / "a_network")
    assert "a_network cannot be served: it is missing" in rows(untidy)["a", 2]["damage"]


def test_a_backup_has_a_row_and_a_long_cell_stays_whole(untidy):
    backup = remove(untidy, "a", 1, print)
    (untidy / ("long" * 50)).mkdir()
    row = rows(untidy)[backup.name, None]
    assert (row["kind"], row["size_bytes"]) == ("backup", backup.stat().st_size)
    lines = listed(untidy)
    assert lines[-1].split()[:3] == [backup.name, "-", "(backup)"]
    assert len(lines) == 1 + len(rows(untidy)) and "long" * 50 in lines[-3]


def test_a_checkout_says_that_it_has_no_weights(tmp_path):
    (row,) = rows(checkout_models(tmp_path / "models")).values()
    assert row["model"] == "spleen_seg" and "it has no weights" in row["damage"]
    with pytest.raises(MonaiTritonError, match="no such model repository"):
        listed(tmp_path / "typo")


def test_it_needs_no_torch_and_changes_nothing(untidy):
    (untidy / ".adding-1").touch()
    before = snapshot(untidy)
    code = (
        "import sys; sys.modules['torch'] = None; from monai_triton_server.cli import main; main()"
    )
    assert "quick" in run(sys.executable, "-c", code, "list", "--repository", untidy).stdout
    assert snapshot(untidy) == before


def test_recording_a_proof_does_not_rewrite_a_version(untidy):
    before = survey(untidy)
    (untidy / "a/1/proof.json").write_text(PROOF.dumps())
    assert survey(untidy) == before
