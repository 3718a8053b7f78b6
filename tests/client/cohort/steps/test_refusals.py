"""A scan that cannot give a right result is a failed case, until its code is accepted."""

import json
import shutil

import nibabel
import pytest

from monai_triton import evaluate, segment_cohort
from monai_triton.core.report import warning
from monai_triton.finding.found import digest_of
from monai_triton.finding.reading import read_scan
from monai_triton.formats.outputs.ours import checksum
from tests.support import snapshot
from tests.support.cohort import TRUE, block, command, edit_mask, masks, rows, save_rows, volumes
from tests.support.study import save_labels

ACCEPT = "--accept=no_orientation"


def without_orientation(seed, file):
    image = nibabel.Nifti1Image(block(seed).voxels, None)
    image.header.set_zooms((4, 3, 5))
    nibabel.save(image, file)
    return file


@pytest.fixture
def bad(scans):
    """A fourth scan."""
    return without_orientation(1, scans / "p3.nii.gz")


def as_released(out, stem, *codes, read_from=None):
    """The record as 0.2.0 wrote it: with these warnings first, and with nothing accepted."""
    record = json.loads((file := out / f"reports/{stem}.json").read_text())
    record["report"].pop("accepted", None)
    record["report"]["warnings"][:0] = [warning(code, f"it is {code}") for code in codes]
    if read_from:  # they were its reader's
        scan = read_scan(read_from)
        grid = (scan.affine.round(3) + 0).tolist()
        voxels = f"{checksum(scan.voxels)}|{scan.voxels.shape}|{grid}"
        record["scan_checksum"] = digest_of(f"{voxels}|{list(codes)}")
    file.write_text(json.dumps(record))
    (out / f".monai-triton/records/{stem}.json").unlink()


def test_a_refused_scan_fails_until_its_code_is_accepted(bright, scans, out, bad):
    said = bright(scans, "-o", out, status=1).stderr
    assert "3 done, 1 failed" in said and "--accept no_orientation" in rows(out)[3]["error"]
    assert volumes(out) == TRUE and not (out / "p3_mask.nii.gz").exists()
    assert "did you mean no_orientation" in bright(bad, "-o", out, ACCEPT[:-1], status=2).stderr

    bright(scans, "-o", out, ACCEPT)
    assert float(rows(out)[3]["volume_ml"]) == TRUE[1]
    assert "no_orientation was accepted" in (out / "provenance.json").read_text()
    # It holds for that scan from now on, and for no other.
    (out / "p3_mask.nii.gz").unlink()
    without_orientation(4, scans / "p4.nii.gz")
    bright(scans, "-o", out, status=1)
    assert [bool(row["volume_ml"]) for row in rows(out)] == [True] * 4 + [False]


def test_one_file_and_python_take_the_codes_too(bright, bright_client, bad, tmp_path):
    bright(bad, "-o", file := tmp_path / "mask.nii.gz", status=1)
    assert not file.exists()
    bright(bad, "-o", file, ACCEPT)
    (refused,) = segment_cohort(bright_client, bad, out=tmp_path / "new")
    (row,) = segment_cohort(bright_client, bad, out=tmp_path / "new", accept=["no_orientation"])
    assert (refused["volume_ml"], row["volume_ml"], row["error"]) == (None, TRUE[1], None)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_stored_result_that_is_now_refused_loses_its_number_and_nothing_else(
    bright, scans, out, bad, tmp_path, no_inference
):
    bright(scans, "-o", out, ACCEPT)
    as_released(out, "p3")
    save_rows(out, [row | {"note": row["case"]} for row in rows(out)])
    count, before = edit_mask(out / "p3_mask.nii.gz").sum(), masks(out)
    save_labels(block(1).spleen, tmp_path / "labels/p3.nii.gz")
    assert evaluate(out, reference=f"{tmp_path}/labels/{{case}}.nii.gz")[3]["status"] == "refused"

    def assert_withheld():
        row = rows(out)[3]
        assert (row["voxels"], row["volume_ml"], row["note"]) == ("", "", "p3")
        assert "--accept no_orientation" in row["error"] and masks(out) == before

    assert_withheld()
    bright(scans, "-o", out, status=1)
    assert_withheld()
    command("segment", scans, "-o", out, "--url=grpc://127.0.0.1:1", status=1)
    assert_withheld()
    no_inference()
    bright(scans, "-o", out, ACCEPT)
    assert (rows(out)[3]["voxels"], rows(out)[3]["error"]) == (str(count), "")
    assert masks(out) == before


def test_a_stored_warning_that_todays_rules_do_not_give_costs_nothing(bright, scans, out):
    as_released(out, "p0", "not_hounsfield")
    count, before = edit_mask(out / "p0_mask.nii.gz").sum(), masks(out)
    bright(scans, "-o", out)
    assert (rows(out)[0]["voxels"], rows(out)[0]["warnings"]) == (str(count), "edited")
    assert masks(out) == before


@pytest.mark.parametrize("code", ["inverted_greys", "sform_qform_differ"])
def test_a_code_that_the_reader_no_longer_gives_redoes_nothing(
    bright, scans, out, tmp_path, no_inference, code
):
    as_released(out, "p0", code, read_from=scans / "p0.nii.gz")
    before = snapshot(out)
    with (scans / "p0.nii.gz").open("ab") as file:
        file.write(bytes(4))  # other bytes, and the same voxels
    no_inference()
    bright(shutil.move(scans, tmp_path / "moved/scans"), "-o", out)
    assert volumes(out) == TRUE and snapshot(out)["p0_mask.nii.gz"] == before["p0_mask.nii.gz"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_old_warning_of_voxel_order_counts_only_for_dicom(out, tmp_path):
    for seed in range(3):
        as_released(out, f"p{seed}", "voxel_order")
        save_labels(block(seed).spleen, tmp_path / f"labels/p{seed}.nii.gz")
    scores = evaluate(out, reference=f"{tmp_path}/labels/{{case}}.nii.gz")
    assert [row["status"] for row in scores] == ["ok", "ok", "refused"] and volumes(out) == TRUE[:2]
