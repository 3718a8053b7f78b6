"""A second run does only what is needed, and a failure costs no earlier result."""

import hashlib
import json
import os
from pathlib import Path

import pytest
import SimpleITK as sitk

from monai_triton.core.contract import Limits
from monai_triton.formats.files import File
from tests.support import save_nifti, snapshot
from tests.support.cohort import AFFINE, TRUE, VOXEL_ML, block, edit_mask, masks, rows, volumes
from tests.support.dicom import write_series


def test_a_rerun_reads_no_scan_and_changes_no_file(bright, scans, out, monkeypatch):
    record = json.loads((out / "reports/p0.json").read_text())
    assert record["digests"] == {
        "p0_mask.nii.gz": hashlib.sha256(masks(out)["p0_mask.nii.gz"]).hexdigest()
    }
    before, hashed, real = snapshot(out), [], File.sha256
    monkeypatch.setattr(
        "monai_triton.finding.found.FoundScan.read", lambda *_: pytest.fail("it was read")
    )
    monkeypatch.setattr(File, "sha256", lambda file: hashed.append(file.path) or real(file))
    assert bright(scans, "-o", out).stdout.count("done earlier") == 3
    assert snapshot(out) == before and not any(path.is_relative_to(scans) for path in hashed)


def test_a_failure_removes_no_earlier_result(bright, scans, out):
    before = masks(out)
    for extra in ((), ("--keep-largest",), ("--model=spleen_seg", "--switch-model")):
        said = bright(scans / "p?.nii.gz", "-o", out, "--format=dicom-seg", *extra, status=1)
        assert "is not DICOM" in said.stderr and masks(out) == before and volumes(out) == TRUE
    (scans / "p0.nii.gz").write_bytes(b"cut")
    bright(scans, "-o", out, status=1)
    assert masks(out) == before
    assert [(row["warnings"], "truncated" in row["error"]) for row in rows(out)] == [
        ("outdated", True),
        ("", False),
        ("", False),
    ]


def test_a_scan_that_was_too_large_for_one_job_is_done_by_the_next(
    bright, scans, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr("monai_triton.cohort.preparing.widest", lambda _: Limits(max_input_voxels=9))
        assert "max_input_voxels" in bright(scans, "-o", tmp_path / "out", status=1).stderr
    bright(scans, "-o", tmp_path / "out")
    assert volumes(tmp_path / "out") == TRUE


def test_another_models_results_are_set_aside_whole(bright, scans, out):
    edit_mask(out / "p0_mask.nii.gz")
    before, table = masks(out), rows(out)
    said = bright(scans, "-o", out, "--model=spleen_seg", "--switch-model").stderr
    assert "of another model: bright" in said and f"{out}/set_aside/1" in said
    assert masks(out / "set_aside/1") == before and rows(out / "set_aside/1") == table
    assert {row["model"] for row in rows(out)} == {"spleen_seg"}
    assert bright(scans, "-o", out / "set_aside/1").stdout.count("done earlier") == 2


def test_files_that_cannot_be_read_cost_no_result(bright, scans, out, monkeypatch):
    before, real = masks(out), Path.open
    locked = {out / "p1_mask.nii.gz", out / "results.csv", *sorted((scans / "p2").iterdir())[:1]}

    def opened(path, *arguments, **options):
        if path in locked:
            raise PermissionError(13, "Permission denied", str(path))
        return real(path, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "open", opened)
        assert bright(scans, "-o", out, status=1).stderr.count("Permission denied") >= 3
    assert masks(out) == before and volumes(out) == TRUE
    assert bright(scans, "-o", out).stdout.count("done earlier") == len(rows(out)) == 3


@pytest.mark.parametrize("form", ["mhd", "nhdr", "hdr", "dicom"])
def test_a_change_to_any_file_of_a_scan_is_seen_though_size_and_time_stay(bright, tmp_path, form):
    def write(phantom, folder):
        folder.mkdir()
        if form == "dicom":
            uid = {
                f"{n}UID": "1.2.3" for n in ("StudyInstance", "SeriesInstance", "FrameOfReference")
            }
            own = lambda dataset, k: setattr(dataset, "SOPInstanceUID", f"1.2.{k}")  # noqa: E731
            return write_series(phantom.voxels, AFFINE, folder, change=own, **uid)[5]
        sitk.WriteImage(
            sitk.ReadImage(save_nifti(phantom, tmp_path / "t.nii")), folder / f"ct.{form}"
        )
        if form == "hdr":
            return folder / "ct.img"
        header = folder / f"ct.{form}"
        header.write_text(header.read_text().replace("ct.raw", "voxels.bin"))
        return (folder / "ct.raw").rename(folder / "voxels.bin")

    changed = block()
    changed.voxels[15, 15, 5] = 110
    file, new = write(block(), tmp_path / "in"), write(changed, tmp_path / "new")
    bright(tmp_path / "in", "-o", tmp_path / "out")
    status = file.stat()
    file.write_bytes(new.read_bytes())
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    bright(tmp_path / "in", "-o", tmp_path / "out")
    assert volumes(tmp_path / "out") == [pytest.approx(TRUE[0] + VOXEL_ML)]
