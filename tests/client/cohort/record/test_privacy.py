"""Results are no more open than their scans, and name no patient unless they are asked to."""

import contextlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from monai_triton import segment_cohort
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.formats.outputs.access import allowed_mode
from tests.support import save_nifti
from tests.support.cohort import AFFINE, TRUE, block, command, edit_mask, rows, save_rows, volumes
from tests.support.cohort import study as write_three_series
from tests.support.dicom import write_series
from tests.support.study import column, save_labels

NOBODY = 65534
JOHN = {"PatientName": "Doe^John", "PatientID": "MRN48213"}


@pytest.fixture
def top():
    """A folder that every account can reach, with the usual umask."""
    before = os.umask(0o022)
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        yield Path(folder)
    os.umask(before)


def open_to_nobody(*paths):
    """The files among and below them that another account can really read."""
    files = [f for path in paths for f in (path, *path.rglob("*")) if f.is_file()]
    script = ["sh", "-c", 'for f; do cat "$f" >/dev/null 2>&1 && echo "$f"; done', "sh", *files]
    try:
        said = subprocess.run(
            script, user=NOBODY, group=NOBODY, extra_groups=[], cwd="/", capture_output=True
        )
    except OSError as error:
        pytest.skip(f"this account cannot become another: {error}")
    return said.stdout.decode().splitlines()


@pytest.mark.parametrize(
    "closed", ["scans", pytest.param("scans/a/ct.nii.gz", marks=pytest.mark.slow)]
)
def test_another_account_can_read_no_result_of_private_scans(bright, bright_client, top, closed):
    scan = save_nifti(block(), top / "scans/a/ct.nii.gz")
    bright(scan, "-o", top / "open")
    assert str(top / "open/results.csv") in open_to_nobody(top / "open")
    (top / closed).chmod(0o700)
    (out := top / "made before").mkdir()
    for target in (top / "new", out, top / "mask.nii.gz"):
        bright(scan, "-o", target, "--preview")
    result = bright_client.segment(scan)
    result.save(top / "saved.nii.gz")
    result.save_preview(top / "saved.png")
    edit_mask(out / "ct_mask.nii.gz")
    (out / "ct_mask.nii.gz").chmod(0o600)
    with contextlib.closing(CohortReview(out, print)) as cohort:
        cohort.judge("ct", cohort.listing()["cases"][0]["state"], "rejected", "a note", "")
    command("evaluate", out, "--reference", save_labels(block().spleen, top / "open/r.nii"))
    bright(scan, "-o", out, "--model=spleen_seg", "--switch-model")
    assert open_to_nobody(*(path for path in top.iterdir() if path.name != "open")) == []


def test_a_folder_that_its_owner_shares_stays_so_until_private_scans_join_it(bright, top):
    save_nifti(block(), top / "scans/a.nii.gz").parent.chmod(0o700)
    bright(*(call := (top / "scans", "-o", out := top / "out")))
    subprocess.run(["chmod", "-R", "go+rX", out], check=True)
    bright(*call, "--format=nrrd")
    assert str(out / "a.seg.nrrd") in open_to_nobody(out)
    save_nifti(block(1), top / "scans/b.nii.gz")
    assert "chmod -R shares it again" in bright(*call).stderr
    assert open_to_nobody(*out.rglob("b[._]*"), out / "results.csv", out / "index.html") == []


def test_a_group_keeps_its_access_only_if_it_is_the_results_group_too(top):
    (scan := save_nifti(block(), top / "lab/scans/ct.nii")).chmod(0o640)
    assert allowed_mode([scan], top / "out") == 0o770
    scan.chmod(0o644)
    (top / "lab").chmod(0o700)
    assert [allowed_mode([scan], top / out) for out in ("out", "lab/out")] == [0o700, 0o777]
    (top / "lab").chmod(0o750)
    try:
        os.chown(top / "lab", -1, NOBODY)
    except OSError as error:
        pytest.skip(f"this account cannot give a folder to another group: {error}")
    assert allowed_mode([scan], top / "out") == 0o700


def shown(out):
    """All that a reader of the folder sees."""
    files = [file for file in out.rglob("*") if file.is_file()]
    texts = [f for f in files if f.suffix in (".csv", ".html", ".json") and "/." not in str(f)]
    return "\n".join([*map(str, files), *(file.read_text() for file in texts)]).lower()


def test_no_path_gives_a_patient_away(bright, tmp_path):
    patient, out = tmp_path / "in/DOE_JOHN", tmp_path / "out"
    write_series(block(0).voxels, AFFINE, patient / "ct", prefix="john doe ", **JOHN)
    save_nifti(block(1), patient / "converted.nii.gz")
    write_three_series(patient / "undecided", block(0))
    broken = write_series(block(3).voxels, AFFINE, patient / "cut", prefix="MRN48213_", **JOHN)
    broken[4].write_bytes(broken[4].read_bytes()[:-300])
    write_series(block(2).voxels, AFFINE, tmp_path / "zip/Doe^John", **JOHN)
    shutil.make_archive(tmp_path / "in/mrn48213", "zip", tmp_path / "zip")
    save_labels(block(0).spleen, tmp_path / "labels/DOE_JOHN_ct.nii.gz")

    said = bright(tmp_path / "in", "-o", out, status=1)
    errors = [line for line in said.stderr.splitlines() if "error" in line]
    command("evaluate", out, "--reference", tmp_path / "labels/{case}.nii.gz", status=1)
    assert volumes(out) == TRUE and len(errors) == 2
    assert "1.0" in column(out, "dice", "evaluation.csv").values()
    with contextlib.closing(CohortReview(out, print)) as cohort:
        cases = cohort.listing()["cases"]
        views = [cohort.view(case["id"], case["state"]) for case in cases]
    assert sum("mask" in view.volumes for view in views) == 3
    page = json.dumps([cases, [view.facts for view in views]])
    everything = "".join([shown(out), page, said.stdout, *errors]).lower()
    assert [word for word in ("doe", "john", "48213") if word in everything] == []

    save_rows(out, [row | {"note": row["case"]} for row in rows(out)])
    moved = (tmp_path / "in").rename(tmp_path / "moved")
    for options in ((), ("--identify",), ()):
        assert bright(moved, "-o", out, *options, status=1).stdout.count("done earlier") == 3
        assert all(row["note"] == row["case"] for row in rows(out) if row["volume_ml"])
        assert ("DOE_JOHN" in (out / "results.csv").read_text()) == bool(options)
    shutil.rmtree(out / "set_aside")
    assert "john" not in shown(out)


def test_a_case_keeps_the_name_that_it_has(bright, tmp_path, no_inference):
    write_series(block(0).voxels, AFFINE, scan := tmp_path / "DOE_JOHN", **JOHN)
    bright(scan, "-o", tmp_path / "out", "--identify")
    no_inference()
    bright(scan, "-o", tmp_path / "out")
    assert [row["outputs"] for row in rows(tmp_path / "out")] == ["DOE_JOHN_mask.nii.gz"]


def test_the_visit_is_in_the_table_only_with_identify(bright, tmp_path, no_inference):
    visit = {"StudyDate": "20190331", "AccessionNumber": "00=7788"}
    write_series(block(0).voxels, AFFINE, scan := tmp_path / "ct", **visit)
    bright(scan, "-o", out := tmp_path / "out")
    no_inference()
    for options in (("--identify",), ()):
        assert ("2019-03-31" in shown(out)) == ("7788" in shown(out)) == (not options)
        bright(scan, "-o", out, *options)
        if options:
            (row,) = rows(out)
            assert (row["study_date"], row["accession_number"]) == ("2019-03-31", "00=7788")
    assert "2019-03-31" not in shown(out) and "study_date" not in rows(out)[0]


def test_the_users_own_dates_keep_their_columns(bright, bright_client, tmp_path):
    write_series(block(0).voxels, AFFINE, tmp_path / "ct")
    (cases := tmp_path / "cases.csv").write_text("case,image,study_date\na,ct,baseline\n")
    bright("--manifest", cases, "-o", out := tmp_path / "out")
    save_rows(out, [row | {"accession_number": "mine"} for row in rows(out)])
    for _ in range(2):
        (given,) = segment_cohort(bright_client, manifest=cases, out=out, identify=True)
        assert list(rows(out)[0].items())[-4:] == [
            ("study_date", "baseline"),
            ("study_date (DICOM)", "2024-01-02"),
            ("accession_number (DICOM)", "A1"),
            ("accession_number", "mine"),
        ]
    assert (given["patient_id"], given["study_date (DICOM)"]) == ("SECRET123", "2024-01-02")
    bright("--manifest", cases, "-o", out)
    assert list(rows(out)[0].values())[-3:] == ["a", "baseline", "mine"]
