"""Jobs side by side: those that agree go on, others are refused, and the dead are cleared away."""

import contextlib
import os
import threading
from pathlib import Path

import pytest

from monai_triton import Client, MonaiTritonError, segment_cohort
from monai_triton.cohort.record.changes import ANYTHING, Change, GivenUpError
from monai_triton.cohort.record.folder import Folder, presence
from monai_triton.cohort.review.cohort import CohortReview
from tests.support import snapshot
from tests.support.cohort import block, command, edit_mask, rows, save_rows, volume_ml, volumes
from tests.support.study import column

TRUE = sorted(volume_ml(block(seed)) for seed in range(6))
pytestmark = pytest.mark.filterwarnings("ignore:.*(not yet whole|set aside|2 ways)")


@pytest.mark.parametrize("nodes", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_job_that_would_get_in_anothers_way_is_refused(
    bright, six, at_work, tmp_path, sent, request, nodes
):
    if nodes > 1:
        request.getfixturevalue("far_apart")
    out = tmp_path / "out"
    with at_work(six, shard="1/2"):
        for options, cause in (
            (["--shard=1/2"], "the same cases"),
            (["--shard=2/3"], "the same cases"),
            ([], "the same cases"),
            (["--shard=2/2", "--keep-largest"], "--no-keep-largest"),
            (["--shard=2/2", "--identify"], "must agree"),
        ):
            said = bright(six, "-o", out, *options, status=1).stderr
            assert f"another run is writing to {out} (shard 1/2, process {os.getpid()}" in said
            assert cause in said
        for reader in (["evaluate"], ["measure"], ["export", "-o", tmp_path / "set"]):
            assert "another run is writing" in command(*reader, out, status=1).stderr
        with contextlib.closing(CohortReview(out, print)) as review:
            assert review.listing()["cases"]
        assert "1 other job(s) are at work" in bright(six, "-o", out, "--shard=2/2").stderr
    assert volumes(out) == TRUE and len(sent) == 6
    assert not [*out.glob(".monai-triton/process-*"), *out.glob("set_aside")]


@pytest.mark.slow
def test_what_another_job_did_since_this_one_started_counts(server, bright, six, tmp_path):
    """Both found the folder empty."""
    out = tmp_path / "out"
    with Client(server.grpc_url, model="bright") as client:
        late = segment_cohort(client, six, out=out, shard="2/2")
        other_model = segment_cohort(client, six, out=out, shard="2/2", models="spleen_seg")
        bright(six, "-o", out, "--shard=1/2", "--keep-largest")
        with pytest.raises(MonaiTritonError, match="are of bright v1"):
            list(other_model)
        assert len(list(late)) == 3
    assert '"mixed": null' in (out / "provenance.json").read_text()


def test_jobs_keep_the_users_work_and_set_files_aside_apart(bright, six, at_work, tmp_path):
    bright(six, "-o", out := tmp_path / "out")
    save_rows(out, [row | {"mine": row["case"].upper()} for row in rows(out)])
    with contextlib.closing(CohortReview(out, print)) as review:
        for entry in review.listing()["cases"][:2]:
            review.judge(entry["id"], entry["state"], "accepted", None, "")
    edited = edit_mask(out / "c3_mask.nii.gz")
    with at_work(six, shard="1/2", keep_largest=True):
        bright(six, "-o", out, "--shard=2/2", "--keep-largest")
    assert column(out, "mine") == {f"c{n}": f"C{n}" for n in range(6)}
    assert list(column(out, "verdict").values()) == ["accepted"] * 2 + [""] * 4
    assert column(out, "voxels")["c3"] == str(edited.sum())
    assert len({Folder(out).changes.aside for _ in range(2)}) == 2


def test_a_mask_that_is_corrected_while_its_job_goes_on_has_its_new_measures(
    six, at_work, tmp_path
):
    with at_work(six, jobs=1):
        edited = edit_mask(tmp_path / "out/c0_mask.nii.gz")
    assert column(tmp_path / "out", "voxels")["c0"] == str(edited.sum())
    assert "edited" in column(tmp_path / "out", "warnings")["c0"]


def test_only_one_has_the_turn_though_locks_do_not_work(tmp_path, far_apart):
    def count():
        with (folder := Folder(tmp_path)).joined("a test"):
            for _ in range(5):
                with folder.turn():
                    more = (tmp_path / "count").read_bytes() + b"+"
                    folder.changes.make([Change("count", more, ANYTHING)])

    (tmp_path / "count").touch()
    threads = [threading.Thread(target=count) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (tmp_path / "count").read_bytes() == b"+" * 20


def test_a_process_that_stands_still_in_its_turn_is_finished_and_can_change_no_more(
    tmp_path, far_apart, monkeypatch
):
    def halfway(path, target, real=Path.replace):
        if target.name == "b":
            raise KeyboardInterrupt
        return real(path, target)

    with contextlib.ExitStack() as stack:
        with monkeypatch.context() as patch:
            patch.setattr(presence.Presence, "_beat", lambda _: None)
            stack.enter_context((still := Folder(tmp_path)).joined("a test"))
            stack.enter_context(still.turn())
            patch.setattr(Path, "replace", halfway)
            with pytest.raises(KeyboardInterrupt):
                still.changes.make([Change(name, b"first", ANYTHING) for name in "ab"])
        far_apart()
        with Folder(tmp_path):
            assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes() == b"first"
            with pytest.raises(GivenUpError, match="Run it again"):
                still.changes.make([Change("a", b"late", ANYTHING)])
            stack.close()
            assert len(os.listdir(tmp_path / ".monai-triton/turn")) == 1  # which is not its to end
    assert snapshot(tmp_path) == {"a": b"first", "b": b"first", ".monai-triton": False}


def test_the_changes_of_a_live_job_are_left_to_it(tmp_path):
    with (live := Folder(tmp_path)).joined("a test"):
        (staged := live.changes.staging / ".partial-0").mkdir()
        with (other := Folder(tmp_path)).joined("a test"), other.turn():
            assert staged.exists()


def test_a_rename_counts_though_nfs_reports_that_it_failed(tmp_path, monkeypatch):
    def sent_twice(path, target):
        os.rename(path, target)
        os.rename(path, target)

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, sent_twice)
    with Folder(tmp_path) as folder:
        folder.changes.make([Change("a", b"new", ANYTHING)])
    assert snapshot(tmp_path) == {"a": b"new", ".monai-triton": False}


def test_what_an_earlier_release_had_ready_is_finished(tmp_path):
    (ready := tmp_path / ".monai-triton/ready-0123").mkdir(parents=True)
    (ready / "0").write_bytes(b"new")
    (ready / "plan.json").write_text('[["a", true, ""]]')
    with Folder(tmp_path):
        assert (tmp_path / "a").read_bytes() == b"new"
