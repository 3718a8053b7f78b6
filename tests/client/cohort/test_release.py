"""A results folder that the release's own client wrote."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from monai_triton.cohort.record.folder import Folder
from monai_triton_server.demo.phantom import Phantom
from tests.client.formats.test_volumes import two_phases
from tests.support import ROOT, run, save_nifti, snapshot
from tests.support.cohort import (
    AFFINE,
    block,
    contents,
    edit_mask,
    rows,
    save_rows,
    volume_ml,
    volumes,
)
from tests.support.dicom import write_series

RELEASE = "d1212cd"
FORMATS = [f"--format={name}" for name in ("nifti", "nrrd", "dicom-seg", "rtstruct")]

# All calls in one process, since starting it takes longer than they do.
CALLS = """
import json, sys
from monai_triton.cli import app
print([app(call, standalone_mode=False) for call in json.loads(sys.argv[1])])
"""


@pytest.fixture(scope="module")
def released(server, tmp_path_factory):
    """The release's own client writes it. Gives a copy to restore from, and its place."""
    top = tmp_path_factory.mktemp("released")
    code = subprocess.run(["git", "archive", RELEASE, "client"], cwd=ROOT, capture_output=True)
    if code.returncode:
        pytest.skip("this checkout has no history, and so not the release's client")
    subprocess.run(["tar", "-x", "-C", top], input=code.stdout, check=True)
    scans, out = top / "live/scans", top / "live/out"
    for seed in range(2):
        save_nifti(block(seed), scans / f"nifti/p{seed}.nii.gz")
    write_series(block(2).voxels, AFFINE, scans / "dicom/p2")
    write_series(block(3).voxels, AFFINE, scans / "dicom/p3", keep=[*range(10), *range(10, 20, 2)])
    odd = top / "live/odd"  # a clear scan, a flagged one and a failed one, with text to escape
    write_series(block().voxels, AFFINE, odd / "a", SeriesDescription="""=<b>"it's" &#39;""")
    save_nifti(Phantom(block().voxels[:, :, :9], None, AFFINE), odd / "cut's é.nii")
    (odd / 'B "bad".nii').touch()
    two_phases(top / "live/phases", 2.5, "one after the other", "AcquisitionNumber")
    calls = (
        (scans / "nifti", "-o", out),
        (scans / "dicom", "-o", out, *FORMATS, "--preview"),
        (top / "live/phases", "-o", top / "live/merged"),
        (odd, "-o", top / "live/reviewed", "--identify"),
    )
    fixed = ["segment", "--model=bright", "--url", server.grpc_url]
    listed = json.dumps([[*fixed, *map(str, call)] for call in calls])
    said = run(
        sys.executable, "-c", CALLS, listed, env=os.environ | {"PYTHONPATH": f"{top}/client"}
    )
    assert said.stdout.endswith("[0, 0, 0, 1]\n")
    assert "digests" not in (out / "reports/p0.json").read_text()
    return shutil.copytree(top / "live", top / "kept"), top / "live"


@pytest.fixture
def old(released):
    kept, live = released
    shutil.rmtree(live)
    return shutil.copytree(kept, live)


def test_the_releases_folder_opens_whole_and_nothing_is_redone(bright, old, no_inference):
    before, table = snapshot(old / "out"), rows(old / "out")
    no_inference()
    for _ in range(2):
        said = bright(old / "scans/nifti", "-o", old / "out").stdout
        said += bright(old / "scans/dicom", "-o", old / "out", *FORMATS, "--preview").stdout
        assert said.count("done earlier") == 4
    after = snapshot(old / "out")
    assert [name for name in before if after[name] != before[name]] == ["results.csv"]
    assert [list(row.items()) for row in rows(old / "out")] == [
        [*row.items(), ("case", f"p{n}")] for n, row in enumerate(table)
    ]
    new = [name for name in after.keys() - before.keys() if not name.startswith(".monai-triton")]
    assert new == ["provenance.json"]


@pytest.mark.parametrize("changed", [[], ["index.html"], ["results.csv"]])
def test_the_releases_page_and_table_are_known_as_ours_unless_changed(bright, old, changed):
    out = old / "reviewed"
    assert "1 failed, 1 flagged, 1 clear" in (out / "index.html").read_text()
    for name in changed:
        (out / name).write_bytes((out / name).read_bytes() + b"\n")
    bright(old / "scans/nifti/p0.nii.gz", "-o", out)
    assert len(rows(out)) == (out / "index.html").read_text().count("<article") == 4
    assert [file.name for file in out.glob("set_aside/*/*")] == changed


def test_the_releases_records_load_as_typed_values_and_lose_nothing(old):
    with Folder(old / "reviewed") as folder:
        assert len(folder.records) == 3
        for stem, record in folder.records.items():
            assert record["made_from"]["model"].name == "bright"
            stored = (folder.path / f"reports/{stem}.json").read_text()
            assert json.loads(json.dumps(record)) == json.loads(stored)


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
def test_the_releases_scans_are_known_after_a_move(bright, old, no_inference, copy):
    table = rows(old / "out")
    shutil.copytree(old / "scans", old / "moved", copy_function=copy)
    shutil.rmtree(old / "scans")
    no_inference()
    bright(old / "moved/nifti", old / "moved/dicom", "-o", old / "out")
    assert rows(old / "out") == [
        r | {"source": r["source"].replace("/scans/", "/moved/"), "case": f"p{n}"}
        for n, r in enumerate(table)
    ]


@pytest.mark.parametrize("how", ["renamed", "copied below another root"])
def test_the_releases_scans_are_known_under_another_name(bright, old, no_inference, how):
    before, scans = volumes(old / "out"), old / "scans"
    if how == "renamed":
        (scans / "nifti/p0.nii.gz").rename(scans / "nifti/q.nii.gz")
    else:
        scans = shutil.copytree(scans, old / "copy", copy_function=shutil.copyfile)
        shutil.rmtree(old / "scans")
    no_inference()
    bright(scans, "-o", old / "out")
    assert volumes(old / "out") == before


@pytest.mark.parametrize("given", ["scans", "copy"])
def test_the_releases_edited_mask_stays_when_its_scans_times_change(bright, old, given):
    counts = [edit_mask(old / f"out/p{n}_mask.nii.gz").sum() for n in (0, 2)]
    shutil.copytree(old / "scans", old / "copy", copy_function=shutil.copyfile)
    for file in (old / "scans").rglob("*"):
        os.utime(file)
    bright(old / given / "nifti", old / given / "dicom", "-o", old / "out")
    found = [(row["warnings"], int(row["voxels"])) for row in rows(old / "out")]
    assert len(found) == 4 and found[::2] == [("edited", count) for count in counts]


def test_another_patient_never_takes_over_the_releases_row_or_mask(bright, old):
    shutil.rmtree(old / "scans/nifti")
    (old / "out/reports/p1.json").unlink()
    for seed in (0, 1):
        save_nifti(block(5 + seed), old / f"next/p{seed}.nii.gz")
    bright(old / "next", "-o", old / "out")
    found = [
        (float(r["volume_ml"]), r["warnings"]) for r in rows(old / "out") if not r["series_uid"]
    ]
    assert found == [(volume_ml(block(seed)), "") for seed in (0, 5, 6)]


def test_in_the_releases_folder_what_may_be_edited_is_kept(bright, old):
    out, count = old / "out", edit_mask(old / "out/p0_mask.nii.gz").sum()
    save_rows(out, [row | {"note": row["outputs"][:2]} for row in rows(out)])
    before = {file.read_bytes() for file in out.iterdir() if file.suffix not in ("", ".html")}
    bright(old / "scans/nifti", old / "scans/dicom", "-o", out, "--keep-largest", "--format=nrrd")
    assert before <= contents(out)
    assert [row["note"] for row in rows(out)] == ["p0", "p1", "p2", "p3"]
    assert (rows(out)[0]["warnings"], int(rows(out)[0]["voxels"])) == ("edited", count)


def test_a_damaged_record_of_the_release_keeps_its_row_and_its_edit(bright, old):
    out, count = old / "out", edit_mask(old / "out/p0_mask.nii.gz").sum()
    for name in ("p0", "p1"):
        (out / f"reports/{name}.json").write_text('{"format_version": 1, "iden')
    shutil.copy(out / "reports/p2.json", out / "reports/p2 (1).json")
    bright(old / "scans/dicom", "-o", out)
    assert ["is damaged" in row["error"] for row in rows(out)] == [True, True, False, False]
    bright(old / "scans/nifti", "-o", out)
    found = [(row["warnings"], int(row["voxels"])) for row in rows(out)[:2]]
    assert found == [("edited", count), ("", block(1).spleen.sum())] and len(rows(out)) == 4


def test_phases_that_the_release_merged_give_way_to_their_volumes(bright, old):
    assert "set aside" in bright(old / "phases", "-o", old / "merged", "--series=all").stderr
    assert volumes(old / "merged") == [volume_ml(block(0)), volume_ml(block(1))]
