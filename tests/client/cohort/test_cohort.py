"""`monai-triton segment`: the call, the cohort and the page."""

import json
import os
import re
import shutil
import subprocess
import sys

import nibabel
import psutil
import pytest
from pydicom.uid import generate_uid

from benchmarks.serve import BIN, wait_until
from monai_triton.finding.lists import read_list
from monai_triton_server.demo.phantom import Phantom
from tests.support import dice, free_port, left_flank, run, save_nifti, shm_files, tool
from tests.support.cohort import command, rows
from tests.support.dicom import write_series


@pytest.fixture
def segment(server):
    fixed = ("segment", "--url", server.grpc_url)
    return lambda *arguments, **options: command(*fixed, *arguments, **options)


def study(folder, phantom, description="Portal venous"):
    """Three series: thin slices, thick slices, and a scout."""
    shared = {"StudyInstanceUID": generate_uid()}
    write_series(
        phantom.voxels, phantom.affine, folder / "thin", SeriesDescription=description, **shared
    )
    thick = phantom.affine * (1, 1, 3, 1)
    write_series(
        phantom.voxels[:, :, ::3],
        thick,
        folder / "thick",
        SeriesDescription="Native",
        SeriesNumber=3,
        **shared,
    )
    write_series(
        phantom.voxels,
        thick,
        folder / "scout",
        keep=[0],
        ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"],
        **shared,
    )


def test_one_scan_to_one_file(segment, flank, tmp_path):
    said = segment(
        save_nifti(flank, tmp_path / "ct.nii.gz"), "-o", tmp_path / "out/spleen.nii.gz", "--preview"
    )
    assert {file.name for file in (tmp_path / "out").iterdir()} == {
        "spleen.nii.gz",
        "spleen_preview.png",
    }
    mask = nibabel.load(tmp_path / "out/spleen.nii.gz").get_fdata()
    assert dice(mask, flank.spleen) > 0.95
    assert float(re.search(r"spleen (\S+) ml", said.stdout)[1]) == pytest.approx(
        mask.sum() * 0.0225, abs=0.06
    )
    assert "not for real scans" in said.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ["a.nii", "-o", "out", "--mode", "quick"],
        ["a.nii"],
        ["-o", "out"],
        ["a.nii", "b.nii", "-o", "out.nii.gz"],
        ["a.nii", "-o", "out.nii.gz", "--format", "nrrd"],
        ["a.nii", "-o", "out", "--series", "best"],
        ["a.nii", "-o", "out", "--url", "localhost:8001"],
        [".", "-o", "."],
        ["a.nii", "-o", "mask.mha"],
        ["a.nii", "-o", "out", "--exclude", ""],
    ],
)
def test_a_wrong_call_ends_with_status_2(bright, tmp_path, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    assert bright(*arguments, status=2).stdout == ""
    assert not list(tmp_path.iterdir())


def test_no_server_is_one_line(tmp_path):
    said = run(
        "monai-triton",
        "segment",
        "a.nii",
        "-o",
        tmp_path,
        "--url",
        f"grpc://127.0.0.1:{free_port()}",
        status=1,
    )
    assert re.fullmatch(r"error: no server answers at .*\n", said.stderr)


def test_help_imports_nothing_heavy():
    code = "import sys, monai_triton.cli; print([m for m in ('numpy', 'grpc', 'torch', 'rich') if m in sys.modules])"
    assert run(sys.executable, "-c", code).stdout == "[]\n"


def test_a_cohort_goes_on_past_bad_scans_and_a_second_run_does_only_what_changed(
    segment, server, tmp_path
):
    phantoms = {
        name: left_flank(seed)
        for seed, name in enumerate(["a/ct.nii.gz", "b/ct.nii.gz", "b/CT.nii"])
    }
    files = [save_nifti(phantom, tmp_path / name) for name, phantom in phantoms.items()]
    (tmp_path / "a/broken.nii.gz").write_bytes(files[0].read_bytes()[:-5000])
    out = tmp_path / "a/results"
    call = (tmp_path / "a", tmp_path / "b/*.nii*", files[0], "-o", out)

    def redone(*extra):
        before = {f.name: f.stat().st_mtime_ns for f in out.glob("reports/*")}
        segment(*call, *extra, status=1)
        return sum(before.get(f.name) != f.stat().st_mtime_ns for f in out.glob("reports/*"))

    said = segment(*call, "--json", status=1)
    reports = {report["source"]: report for report in map(json.loads, said.stdout.splitlines())}
    assert len(reports) == len(rows(out)) == 4
    assert "truncated" in reports[str(tmp_path / "a/broken.nii.gz")]["error"]
    for file, phantom in zip(files, phantoms.values(), strict=True):
        (output,) = reports[str(file)]["outputs"]
        assert dice(nibabel.load(output).dataobj, phantom.spleen) > 0.95
        (row,) = (row for row in rows(out) if row["source"] == str(file))
        assert float(row["volume_ml"]) == pytest.approx(
            nibabel.load(output).get_fdata().sum() * 0.0225, abs=1e-3
        )
    assert redone() == 0
    assert "earlier run" in segment(*call, status=1).stderr
    assert "earlier run" not in segment(*call, "--retry-failed", status=1).stderr
    os.remove(output)
    save_nifti(left_flank(9), files[0])
    assert redone() == 2
    assert redone("--keep-all") == 3


def test_series_are_chosen_by_rule_and_never_guessed(segment, flank, tmp_path):
    study(tmp_path / "pacs/one", flank)

    def taken(*rules, status=0):
        said = command(
            "segment",
            tmp_path / "pacs",
            "--dry-run",
            *(f"--series={r}" for r in rules),
            status=status,
        )
        return re.findall(r"^take .*/(\w+): ", said.stdout, re.M) or said.stderr

    assert "2 series to choose from" in taken(status=1)
    assert taken("all") == ["thick", "thin"]
    assert (
        taken("most-slices")
        == taken("description=PORTAL")
        == taken("modality=ct", "thinnest")
        == ["thin"]
    )
    assert (
        taken("thickness>=5")
        == taken(re.search(r"12 mm, ([\d.]+)", taken(status=1))[1])
        == ["thick"]
    )
    assert "no series matches" in taken("description=arterial", status=1)
    segment(tmp_path / "pacs", "-o", tmp_path / "out", status=1)
    segment(tmp_path / "pacs", "-o", tmp_path / "out", "--series", "most-slices")
    (row,) = rows(tmp_path / "out")
    assert (row["series_description"], row["error"]) == ("Portal venous", "")


def test_copies_of_a_study_with_the_same_uids_stay_separate_scans(flank, tmp_path):
    study(tmp_path / "one", flank)
    shutil.copytree(tmp_path / "one", tmp_path / "two")
    said = run(
        "monai-triton", "segment", tmp_path, "--dry-run", "--series", "most-slices", "--json"
    )
    assert [json.loads(line)["source"] for line in said.stdout.splitlines()] == [
        f"{tmp_path}/{n}/thin" for n in ("one", "two")
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_list_files_as_people_save_them(tmp_path, encoding):
    text = '# scans\r\n\r\n"é x.nii" \r\n/data/t1.nii\t/data/t2.nii\r\n'
    (tmp_path / "list.txt").write_bytes(text.encode(encoding))
    assert read_list(tmp_path / "list.txt") == [
        [f"{tmp_path}/é x.nii"],
        ["/data/t1.nii", "/data/t2.nii"],
    ]


def test_the_review_page_and_the_table_keep_text_as_text_and_patients_out(
    segment, server, flank, tmp_path
):
    study(tmp_path / "in/a", flank, description="=1+1<script>document.title='x'</script>")
    save_nifti(Phantom(flank.voxels[:, :, :22], None, flank.affine), tmp_path / "in/z<b>cut.nii")
    (tmp_path / "in/zz.nii").touch()
    call = (
        tmp_path / "in",
        "-o",
        tmp_path / "out",
        "--series",
        "most-slices",
        "--format",
        "nrrd",
        "--format",
        "nifti",
    )
    said = segment(*call, status=1)
    assert rows(tmp_path / "out")[0]["series_description"].startswith("'=1+1")
    written = b"".join(f.read_bytes() for f in (tmp_path / "out").rglob("*") if f.is_file())
    assert not re.search(
        "SECRET123|Jane", written.decode("latin-1") + said.stdout + said.stderr + server.said
    )
    alone = shutil.copy(tmp_path / "out/index.html", tmp_path / "alone.html")
    (tmp_path / "frame.html").write_text(
        f'<iframe src="{alone.name}" onload="const d = this.contentDocument; document.body.innerText = JSON.stringify('
        "[d.title, [...d.querySelectorAll('article')].map(a => a.className),"
        "[...d.images].map(i => i.naturalWidth > 0),"
        "d.querySelectorAll('script, b').length, d.body.innerText.includes('z<b>cut')])\"></iframe>"
    )
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --allow-file-access-from-files"
    root = ["--no-sandbox"] if os.geteuid() == 0 else []
    page = run(
        tool("chromium"),
        *flags.split(),
        *root,
        f"--user-data-dir={tmp_path}/profile",
        "--dump-dom",
        tmp_path / "frame.html",
    )
    seen = json.loads(re.search(r"<body>(.*)</body>", page.stdout, re.S)[1])
    assert seen == ["Segmentation review", ["failed", "flagged", "clear"], [True, True], 0, True]
    segment(*call, "--identify", status=1)
    assert rows(tmp_path / "out")[0]["patient_id"] == "SECRET123"


@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
def test_a_killed_run_ends_like_an_unbroken_one(segment, server, tmp_path, count):
    for seed in range(count):
        folder = tmp_path / "in" / ("first" if seed < count // 10 else "rest") / f"{seed:03d}"
        phantom = left_flank(seed)
        study(folder, phantom) if seed % 2 else save_nifti(phantom, folder / "ct.nii.gz")
    options = ("--series", "most-slices", "--mode", "fast", "--url", server.grpc_url)

    def start(scans, out):
        return psutil.Popen(
            [BIN / "monai-triton", "segment", tmp_path / scans, "-o", tmp_path / out, *options],
            stdout=subprocess.DEVNULL,
        )

    def peak_bytes(process):
        peak = 0
        while process.poll() is None:
            found = re.search(r"VmHWM:\s+(\d+)", open(f"/proc/{process.pid}/status").read())  # noqa: SIM115
            peak = int(found[1]) * 1024 if found else peak
            psutil.wait_procs([process], timeout=0.05)
        return peak

    before, killed = shm_files(), start("in", "broken")
    wait_until(lambda: len(list(tmp_path.glob("broken/reports/*.json"))) >= count // 2, 300)
    killed.kill()
    killed.wait()
    assert not (tmp_path / "broken/results.csv").exists()
    assert (
        "done earlier" in segment(tmp_path / "in", "-o", tmp_path / "broken", *options[:4]).stdout
    )
    peak = peak_bytes(start("in", "whole"))

    def files(out):  # the reports hold timings
        found = (f for f in (tmp_path / out).rglob("*") if f.is_file())
        return {f.relative_to(tmp_path / out): f.suffix == ".json" or f.read_bytes() for f in found}

    assert len(rows(tmp_path / "whole")) == count
    assert files("broken") == files("whole")
    assert shm_files() <= before
    if count == 200:
        few = peak_bytes(start("in/first", "few"))
        print(f"client peak: {few / 1e6:.0f} MB at 20 scans, {peak / 1e6:.0f} MB at 200")
        assert peak < 1.15 * few
