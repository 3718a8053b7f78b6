"""A results folder stays on its model, its version and its settings."""

import contextlib
import json

import pytest
import torch

from benchmarks.serve import wait_until
from monai_triton import Client, MonaiTritonError, segment_cohort
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton_server.adding.add import AddOptions, add
from tests.support import save_nifti, serving, snapshot
from tests.support.bundles import bright_bundle
from tests.support.cohort import TRUE, block, command, contents, edit_mask, masks, rows, volumes


def made_by(out, stems, version=1, weights=None):
    """As if these results were of a model that the server had then."""
    for stem in stems:
        record = json.loads((file := out / f"reports/{stem}.json").read_text())
        model = record["made_from"]["model"]
        model[1:] = version, weights or model[2]
        record["report"]["model_version"], record["report"]["weights"]["sha256"] = model[1:]
        file.write_text(json.dumps(record))
        (out / f".monai-triton/records/{stem}.json").unlink()


def test_what_a_rerun_does_not_state_stays_and_a_new_scan_gets_it_too(server, scans, tmp_path):
    call = ("segment", scans, "-o", out := tmp_path / "out", "--url", server.grpc_url)
    command(
        *call, "--model=bright", "--mode=focused", "--keep-largest", "--format=nrrd", "--preview"
    )
    before = snapshot(out)
    assert command(*call).stdout.count("done earlier") == 3 and snapshot(out) == before
    save_nifti(block(3), scans / "p3.nii.gz")
    command(*call)
    (way,) = json.loads((out / "provenance.json").read_text())["ways"]
    assert (way["model"], way["mode"], way["keep_largest"]) == ("bright", "focused", True)
    assert rows(out)[3]["outputs"] == "p3.seg.nrrd;p3_preview.png"
    assert "done earlier" not in command(*call, "--mode=exact").stdout


@pytest.mark.parametrize(
    ("version", "weights", "options", "cause"),
    [
        (1, None, ["--model=spleen_seg", "--overwrite"], "not of spleen_seg"),
        (2, None, ["--model-version=1"], "not of bright v1"),
        (2, None, [], "does not serve bright v2"),
        (1, "0" * 64, [], "the server now has bright v1"),
    ],
)
def test_another_model_stops_the_run_and_what_is_at_stake_is_counted(
    bright, scans, out, version, weights, options, cause
):
    with contextlib.closing(CohortReview(out, print)) as cohort:
        cohort.judge("p2", cohort.listing()["cases"][2]["state"], "accepted", None, "")
    made_by(out, ("p0", "p1", "p2"), version, weights)
    for stem in ("p0", "p1"):
        edit_mask(out / f"{stem}_mask.nii.gz")
    before, edited = snapshot(out), set(masks(out).values())
    said = bright(save_nifti(block(3), scans / "p3.nii.gz"), "-o", out, *options, status=1).stderr
    assert cause in said and "--switch-model" in said and snapshot(out) == before
    assert "set 2 correction(s) aside and make 1 verdict(s) stale" in said
    if not options:
        bright(scans, "-o", out, "--switch-model")
        assert volumes(out)[:3] == TRUE and edited <= contents(out)


def test_python_stops_too_and_may_switch(client, scans, out):
    with pytest.raises(MonaiTritonError, match="not of spleen_seg") as raised:
        segment_cohort(client, scans, out=out)
    assert raised.value.code == "other_model"
    with pytest.warns(UserWarning, match="set aside"):
        (row,) = segment_cohort(client, scans / "p0.nii.gz", out=out, switch_model=True)
    assert row["model"] == "spleen_seg"
    said = command("segment", scans, "-o", out, "--switch-model", status=1).stderr
    assert "of bright and spleen_seg; say with --model" in said


def test_in_a_folder_of_two_versions_each_case_keeps_its_own(bright, scans, out, no_inference):
    made_by(out, ["p1"], version=2)
    no_inference()
    assert "made in 2 ways" in bright(scans, "-o", out).stderr
    assert "--switch-model" in bright(scans, "-o", out, "--model-version=1", status=1).stderr
    assert [row["model_version"] for row in rows(out)] == ["1", "2", "1"]


@pytest.mark.slow
def test_a_version_that_is_added_meanwhile_changes_nothing(scans, tmp_path):
    bundle, models, out = bright_bundle(tmp_path / "b"), tmp_path / "models", tmp_path / "out"
    add(str(bundle), models, AddOptions("bright", check=False), print)
    with serving(models) as server, Client(server.grpc_url, model="bright") as client:
        real, added = client.segment, []

        def after_an_add(*arguments, **options):
            if not added:
                weights = torch.load(file := bundle / "models/model.pt")
                torch.save(weights | {"conv.bias": torch.tensor([0.0, -110.5])}, file)
                added.append(add(str(bundle), models, AddOptions("bright", check=False), print))
                wait_until(
                    lambda: any(
                        m["versions"] == [1, 2] for m in client.models() if m["name"] == "bright"
                    )
                )
            return real(*arguments, **options)

        client.segment = after_an_add
        first = list(segment_cohort(client, scans, out=out, jobs=1))
        assert [(r["model_version"], r["volume_ml"]) for r in first] == [(1, v) for v in TRUE]
        call = ("segment", scans, "-o", out, "--url", server.grpc_url)
        save_nifti(block(3), scans / "p3.nii.gz")
        command(*call)
        assert {row["model_version"] for row in rows(out)} == {"1"}
        command(*call, "--switch-model")
        assert {row["model_version"] for row in rows(out)} == {"2"} and volumes(out)[0] == 0
