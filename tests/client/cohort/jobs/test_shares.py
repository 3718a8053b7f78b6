"""Each case is in one share, and the shares together give what one job gives."""

import json
import shutil

import pytest

from monai_triton import segment_cohort
from monai_triton.formats.files import File
from tests.support import save_nifti
from tests.support.cohort import block, command, edit_mask, masks, rows, save_rows, volume_ml
from tests.support.study import column, write_manifest


def listed(bright, *arguments):
    lines = bright(*arguments, "--dry-run", "--json").stdout.splitlines()
    return {"/".join(json.loads(line)["source"].split("/")[-2:]) for line in lines}


def test_shares_are_even_and_the_same_in_any_order_and_place(bright, tmp_path):
    files = [save_nifti(block(), tmp_path / f"a/{n}/ct.nii") for n in range(7)]
    elsewhere = sorted(shutil.copytree(tmp_path / "a", tmp_path / "b/c").glob("*/ct.nii"))[::-1]
    shares = [listed(bright, *files, f"--shard={i}/3") for i in (1, 2, 3)]
    assert [len(share) for share in shares] == [3, 2, 2] and len(set().union(*shares)) == 7
    assert [listed(bright, *elsewhere, f"--shard={i}/3") for i in (1, 2, 3)] == shares


def test_a_list_that_grows_moves_no_case_and_what_is_left_is_named(bright, six, tmp_path, sent):
    out = tmp_path / "out"
    assert "3 case(s) wait for --shard 2/2" in bright(six, "-o", out, "--shard=1/2").stderr
    save_nifti(block(7), six / "a.nii.gz")
    assert listed(bright, six, "-o", out, "--shard=2/2") == {f"six/c{n}.nii.gz" for n in (1, 3, 5)}
    assert "1 case(s) wait for --shard 1/2" in bright(six, "-o", out, "--shard=2/2").stderr
    assert "not yet whole" not in bright(six, "-o", out, "--shard=1/2").stderr
    assert len(rows(out)) == len(sent) == 7


def waiting(out):
    return {case for case, error in column(out, "error").items() if "not been run" in error}


def test_a_shard_that_has_not_run_shows_in_the_table_and_in_the_measures(bright, six, tmp_path):
    bright(six, "-o", out := tmp_path / "out", "--shard=1/2")
    assert waiting(out) == {"c1", "c3", "c5"}
    assert "c3.nii.gz: it has not been run yet" in command("measure", out, status=1).stderr
    (six / "c1.nii.gz").unlink()
    moved = six.rename(tmp_path / "moved")
    bright(moved, "-o", out, "--shard=1/2")
    bright(moved / "c0.nii.gz", "-o", out)
    assert waiting(out) == {"c3", "c5"}
    bright(moved, "-o", out)
    assert column(out, "error") == {f"c{n}": "" for n in (0, 2, 3, 4, 5)}
    assert not (out / "set_aside").exists()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["c{}.nii", "{}/ct.nii"])
def test_no_row_is_left_waiting_though_each_job_has_another_mount(bright, tmp_path, name):
    for shard in (2, 3, 1):
        top = tmp_path / f"node{shard}"
        files = [save_nifti(block(n), top / name.format(n)) for n in range(6)]
        bright(*files, "-o", out := tmp_path / "out", f"--shard={shard}/3")
    assert len(rows(out)) == len(masks(out)) == 6


@pytest.mark.slow
def test_no_case_is_lost_or_done_twice_if_the_order_is_damaged(bright, six, tmp_path, sent):
    bright(six, "-o", out := tmp_path / "out", "--shard=1/2")
    save_nifti(block(7), six / "a.nii.gz")
    (out / ".monai-triton/shares.json").write_text('{"format_version": 1, "or')
    assert "4 case(s) wait for --shard 1/2" in bright(six, "-o", out, "--shard=2/2").stderr
    bright(six, "-o", out, "--shard=1/2")
    assert len(masks(out)) == len(sent) == 7 and not waiting(out)


def test_namesakes_get_the_names_that_one_job_gives_them(bright, tmp_path):
    files = [save_nifti(block(n), tmp_path / f"{n}/ct.nii") for n in range(2)]
    bright(*files, "-o", tmp_path / "one")
    for shard in ("2/2", "1/2"):
        bright(*files, "-o", tmp_path / "two", "--shard", shard)
    assert masks(tmp_path / "two") == masks(tmp_path / "one")
    assert rows(tmp_path / "two") == rows(tmp_path / "one")


@pytest.mark.parametrize("twins", [False, True])
def test_jobs_with_their_own_copies_of_the_scans_fill_one_folder(
    bright, six, tmp_path, monkeypatch, twins
):
    if twins:
        shutil.copy(six / "c0.nii.gz", six / "c1.nii.gz")
    (six / "c2.nii.gz").write_bytes(b"damaged")
    bright(
        copy := shutil.copytree(six, tmp_path / "node"),
        "-o",
        tmp_path / "out",
        "--shard=1/2",
        status=1,
    )
    shutil.rmtree(copy)
    hashed, real = set(), File.sha256
    monkeypatch.setattr(File, "sha256", lambda file: hashed.add(file.path) or real(file))
    assert "not yet whole" not in bright(six, "-o", tmp_path / "out", "--shard=2/2").stderr
    assert twins or {path.name[:2] for path in hashed if path.parent == six} == {"c1", "c3", "c5"}
    done = {case: bool(ml) for case, ml in column(tmp_path / "out", "volume_ml").items()}
    assert done == {f"c{n}": n != 2 for n in range(6)}


def test_cases_that_swap_names_across_shares_keep_their_work(bright, six, tmp_path, no_inference):
    def manifest(*seeds):
        lines = ((name, f"six/c{seed}.nii.gz") for name, seed in zip("abc", seeds, strict=False))
        return "--manifest", write_manifest(tmp_path / "cases.csv", ("case", "image"), *lines)

    out = tmp_path / "out"
    bright(*manifest(0, 1, 2), "-o", out, "--shard=2/2")
    assert column(out, "error")["a"].endswith("it has not been run yet")
    bright(*manifest(0, 1, 2), "-o", out, "--shard=1/2")
    save_rows(out, [row | {"mine": f"was {row['case']}"} for row in rows(out)])
    edited = edit_mask(out / "a_mask.nii.gz")
    no_inference()
    for shard in ("2/2", "1/2"):
        bright(*manifest(1, 0), "-o", out, "--shard", shard)
    assert column(out, "mine") == {"a": "was b", "b": "was a", "c": "was c"}
    assert column(out, "warnings") == {"a": "", "b": "edited", "c": "withdrawn"}
    assert column(out, "voxels")["b"] == str(edited.sum())
    assert column(out, "volume_ml")["a"] == str(volume_ml(block(1)))


def test_a_share_may_be_empty(bright, six, tmp_path):
    said = bright(six, "-o", tmp_path / "out", "--shard=7/7")
    assert "shard 7/7 has 0 of the 6" in said.stderr and not masks(tmp_path / "out")


@pytest.mark.parametrize("text", ["0/8", "9/8", "1/0", "3", "/8", "1/2/3", "-1/2", "1.5/2", ""])
def test_a_wrong_shard_is_refused(bright, bright_client, tmp_path, text):
    assert "I/N" in bright("ct.nii", "-o", tmp_path / "out", f"--shard={text}", status=2).stderr
    with pytest.raises(ValueError, match="I/N"):
        segment_cohort(bright_client, "ct.nii", out=tmp_path / "out", shard=text)
    assert not (tmp_path / "out").exists()


def test_shards_need_a_folder(bright, six, tmp_path):
    said = bright(six / "c0.nii.gz", "-o", tmp_path / "m.nii.gz", "--shard=1/2", status=2)
    assert "with --shard, -o must name a folder" in said.stderr
