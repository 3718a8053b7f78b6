"""A scan finds its record wherever it now lies, and never another scan's."""

import gzip
import shutil

import pytest
import SimpleITK as sitk

from tests.support import save_nifti, snapshot
from tests.support.cohort import (
    AFFINE,
    TRUE,
    block,
    contents,
    edit_mask,
    masks,
    rows,
    save_rows,
    volume_ml,
    volumes,
)
from tests.support.dicom import write_series


@pytest.mark.parametrize("how", ["moved", "copied", "zipped", "renamed"])
def test_a_scan_is_known_by_its_content(bright, scans, out, tmp_path, no_inference, how):
    before, new = masks(out), tmp_path / "elsewhere"
    if how == "zipped":
        new = shutil.make_archive(new, "zip", scans)
    elif how == "copied":
        shutil.copytree(scans, new, copy_function=shutil.copyfile)
    else:
        scans.rename(new)
    for path in sorted(new.rglob("*"), reverse=True) if how == "renamed" else ():
        path.rename(path.with_name(f"x{path.name}"))
    no_inference()
    bright(new, "-o", out)
    assert masks(out) == before and volumes(out) == TRUE
    assert all(row["source"].startswith(str(new)) for row in rows(out))


@pytest.mark.parametrize("name", ["p0.nii", "p0.nii.gz", "p0.mha"])
def test_the_same_voxels_in_another_file_keep_their_row_and_their_edit(
    bright, scans, out, no_inference, name
):
    edit_mask(out / "p0_mask.nii.gz")
    before, old = masks(out), (scans / "p0.nii.gz").rename(out.parent / "old.nii.gz")
    if name == "p0.mha":
        sitk.WriteImage(sitk.ReadImage(old), scans / name)
    else:
        content = gzip.decompress(old.read_bytes())
        (scans / name).write_bytes(gzip.compress(content, 0) if name == "p0.nii.gz" else content)
    no_inference()
    bright(scans, "-o", out)
    assert masks(out) == before and [row["warnings"] for row in rows(out)] == ["edited", "", ""]
    assert rows(out)[0]["source"] == str(scans / name)


@pytest.mark.parametrize(("seed", "expected"), [(2, TRUE), (4, [*TRUE, volume_ml(block(4))])])
def test_a_series_with_new_uids_is_another_scan_only_if_its_pixels_are(
    bright, scans, out, seed, expected
):
    edit_mask(out / "p2_mask.nii.gz", value=0)
    before = masks(out)
    shutil.rmtree(scans / "p2")
    write_series(block(seed).voxels, AFFINE, scans / "p2")
    bright(scans, "-o", out)
    assert volumes(out) == expected and set(before.values()) <= contents(out)


def test_a_failed_scan_that_is_renamed_has_one_row(bright, scans, tmp_path):
    (scans / "p0.nii.gz").write_bytes(b"cut")
    bright(scans, "-o", tmp_path / "out", status=1)
    (scans / "p0.nii.gz").rename(scans / "q.nii.gz")
    bright(scans, "-o", tmp_path / "out", status=1)
    failed = [row["source"] for row in rows(tmp_path / "out") if row["error"]]
    assert failed == [str(scans / "q.nii.gz")]


@pytest.mark.parametrize(
    ("moves", "expected"),
    [
        ({"p0": "x", "p1": "p0", "x": "p1"}, {"p0": 1, "p1": 0}),
        ({"p1": "p0"}, {"p0": 1}),
        ({"p1": "done", "../new": "p1"}, {"done": 1, "p0": 0, "p1": 7}),
    ],
    ids=["swapped", "renumbered", "an inbox"],
)
def test_where_scans_take_each_others_names_edits_and_columns_follow(
    bright, scans, out, moves, expected
):
    save_nifti(block(7), scans.parent / "new.nii.gz")
    edit_mask(out / "p1_mask.nii.gz")
    save_rows(out, [row | {"dx": str(n)} for n, row in enumerate(rows(out))])
    before = masks(out)
    for old, new in moves.items():
        (scans / f"{old}.nii.gz").replace(scans / f"{new}.nii.gz")
    for _ in range(2):
        bright(scans, "-o", out)
        table = {row["outputs"].removesuffix("_mask.nii.gz"): row for row in rows(out)}
        assert table.keys() == {*expected, "p2"} and set(before.values()) <= contents(out)
        for stem, seed in expected.items():
            assert table[stem]["source"] == str(scans / f"{stem}.nii.gz")
            assert (table[stem]["dx"], table[stem]["warnings"]) == (
                "" if seed == 7 else str(seed),
                "edited" * (seed == 1),
            )
            assert seed == 7 or masks(out)[f"{stem}_mask.nii.gz"] == before[f"p{seed}_mask.nii.gz"]


def test_a_scan_counts_once_though_its_old_path_is_still_given(bright, scans, out, tmp_path):
    moved = scans.rename(tmp_path / "moved")
    bright(scans / "p0.nii.gz", moved, "-o", out, status=1)
    assert volumes(out) == TRUE and [row["outputs"][:3] for row in rows(out)] == [
        "p0_",
        "p1_",
        "p2_",
    ]


def test_another_scan_of_the_same_name_replaces_no_result(bright, scans, out, tmp_path):
    shutil.rmtree(scans)
    bright(save_nifti(block(3), tmp_path / "next/p0.nii.gz").parent, "-o", out)
    assert volumes(out) == [*TRUE, volume_ml(block(3))]


@pytest.mark.parametrize("way", ["", "*", "list"])
def test_a_missing_share_removes_nothing_and_leaves_no_row(bright, scans, out, tmp_path, way):
    (tmp_path / "list").write_text("scans/p0.nii.gz\nscans/p1.nii.gz\nscans/p2/IM0001")
    given, before = ["--list", tmp_path / way] if way == "list" else [scans / way], snapshot(out)
    scans.rename(tmp_path / "unmounted")
    bright(*given, "-o", out, status=1)
    scans.mkdir()
    bright(*given, "-o", out, status=1)
    assert snapshot(out) == before
