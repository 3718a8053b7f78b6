"""Results folders with a past: one that the release wrote, and seeded months of use."""

import contextlib
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import nibabel
import pytest

from monai_triton.cohort.record import changes
from monai_triton.rpc.region import SHM_FOLDER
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


@pytest.fixture(scope="module")
def released(server, tmp_path_factory):
    """The release's own client writes it. Gives a function that restores scans and results."""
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
    two_phases(top / "live/phases", 2.5, "one after the other", "AcquisitionNumber")
    for call in (
        (scans / "nifti", "-o", out),
        (scans / "dicom", "-o", out, *FORMATS, "--preview"),
        (top / "live/phases", "-o", top / "live/merged"),
    ):
        run(
            *(sys.executable, "-c", "from monai_triton.cli import main; main()", "segment", *call),
            *("--model=bright", "--url", server.grpc_url),
            env=os.environ | {"PYTHONPATH": str(top / "client")},
        )
    assert "digests" not in (out / "reports/p0.json").read_text()
    return shutil.copytree(top / "live", top / "kept"), top / "live"


@pytest.fixture
def old(released):
    kept, live = released
    shutil.rmtree(live)
    return shutil.copytree(kept, live)


def test_the_releases_folder_opens_whole_and_nothing_is_redone(bright, old, no_inference):
    before = snapshot(old / "out")
    no_inference()
    for _ in range(2):
        said = bright(old / "scans/nifti", "-o", old / "out").stdout
        said += bright(old / "scans/dicom", "-o", old / "out", *FORMATS, "--preview").stdout
        assert said.count("done earlier") == 4
    after = snapshot(old / "out")
    assert {name: after[name] for name in before} == before
    assert all(name.startswith(".monai-triton") for name in after.keys() - before.keys())


@pytest.mark.parametrize("copy", [shutil.copy2, shutil.copyfile])
def test_the_releases_scans_are_known_after_a_move(bright, old, no_inference, copy):
    table = rows(old / "out")
    shutil.copytree(old / "scans", old / "moved", copy_function=copy)
    shutil.rmtree(old / "scans")
    no_inference()
    bright(old / "moved/nifti", old / "moved/dicom", "-o", old / "out")
    assert rows(old / "out") == [
        r | {"source": r["source"].replace("/scans/", "/moved/")} for r in table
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


class Killed(BaseException):
    pass


@contextlib.contextmanager
def killed_at(monkeypatch, step):
    """From that file operation on, the run can do none, as after SIGKILL."""
    count = iter(range(step))

    def dying(real):
        def call(path, *arguments, **options):
            # This process lives on, so nothing else would clear its shared memory.
            if not Path(path).is_relative_to(SHM_FOLDER) and next(count, None) is None:
                raise Killed
            return real(path, *arguments, **options)

        return call

    with monkeypatch.context() as patch, contextlib.suppress(Killed):
        for owner, name in (
            (changes, "_write"),
            (shutil, "rmtree"),
            *((Path, n) for n in ("rename", "replace", "unlink", "mkdir")),
        ):
            patch.setattr(owner, name, dying(getattr(owner, name)))
        yield


@pytest.mark.parametrize("first", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2))])
def test_a_kill_at_any_step_never_makes_our_mask_look_edited(bright, tmp_path, monkeypatch, first):
    call = (save_nifti(block(), tmp_path / "ct.nii"), "-o", tmp_path / "out")
    bright(*call)
    for step in range(first, 30, 3):
        with killed_at(monkeypatch, step):
            bright(*call, "--model=spleen_seg", status=None)
        bright(*call)
        (row,) = rows(tmp_path / "out")
        assert (row["warnings"], float(row["volume_ml"])) == ("", volume_ml(block())), step


class Study:
    """A researcher's folders, and all that the researcher has made in them."""

    def __init__(self, top, bright, monkeypatch, seed):
        self.top, self.bright, self.monkeypatch = top, bright, monkeypatch
        self.random, self.scans, self.out = random.Random(seed), top / "scans0", top / "out"
        self.model, self.clock = "bright", 0
        self.saved, self.notes = {}, {}  # what each file last held, and each scan's note
        self.safe = set()  # saves that were not written over by the researcher's next one
        for number in range(3):
            self.change_scan(number)
        self.run()

    def change_scan(self, number=None):
        number = self.random.randrange(2) if number is None else number
        phantom = block(
            self.clock + 30 * number if self.clock < 30 else self.clock % 30 + 30 * number
        )
        if number == 2:
            write_series(phantom.voxels, AFFINE, self.scans / "p2")
        else:
            save_nifti(phantom, self.scans / f"p{number}.nii.gz")

    def call(self, *extra, status=0):
        options = self.random.sample(
            ["--format=nrrd", "--preview", "--keep-largest"], self.random.randrange(3)
        )
        given = (self.scans, "-o", self.out, "--model", self.model, "--format=nifti", "--jobs=1")
        return self.bright(*given, *options, *extra, status=status)

    def run(self):
        self.call()
        table = rows(self.out)
        assert [Path(row["source"]).parent for row in table] == [self.scans] * 3
        for number, row in enumerate(table):
            file = self.out / f"p{number}_mask.nii.gz"
            assert int(row["voxels"]) == nibabel.load(file).get_fdata().sum()
            assert ("edited" in row["warnings"]) == (file.read_bytes() == self.saved.get(file))
            assert (row["model"], row.get("note", "")) == (self.model, self.notes.get(number, ""))

    def edit(self):
        file = self.out / f"p{self.random.randrange(3)}_mask.nii.gz"
        if file.exists():  # a kill may have come between setting it aside and replacing it
            self.safe.discard(file.read_bytes())
            edit_mask(file, (self.clock % 24, 0, self.clock // 24))
            self.saved[file] = file.read_bytes()
            self.safe.add(self.saved[file])

    def add_a_column(self):
        if (self.out / "results.csv").exists():
            self.notes[self.random.randrange(3)] = f"seen on day {self.clock}"
            save_rows(
                self.out,
                [r | {"note": self.notes.get(n, "")} for n, r in enumerate(rows(self.out))],
            )

    def move(self):
        self.scans = self.scans.rename(self.top / f"scans{self.clock}")

    def lose_the_source(self):
        self.run()
        self.scans.rename(self.top / "unmounted")
        self.call(status=1)
        (self.top / "unmounted").rename(self.scans)
        assert len(volumes(self.out)) == len(rows(self.out)) == 3

    def kill(self):
        with killed_at(self.monkeypatch, self.random.randrange(45)):
            self.call(status=None)

    def change_the_model(self):
        self.model = "spleen_seg" if self.model == "bright" else "bright"

    def live(self, days):
        actions = [self.run, self.edit, self.kill] * 2
        actions += [
            self.add_a_column,
            self.move,
            self.lose_the_source,
            self.change_the_model,
            self.change_scan,
        ]
        for self.clock in range(1, days):
            action = self.random.choice(actions)
            print(self.clock, action.__name__)
            if action == self.change_scan:
                self.run()  # one that has both moved and changed is another scan
            action()
            if action == self.change_scan:
                self.run()
            assert self.safe <= contents(self.out)
            everything = b"".join(contents(self.out))
            assert all(note.encode() in everything for note in self.notes.values())
        self.run()
        assert (
            len(list(self.out.glob("*_mask.nii.gz"))) == len(list(self.out.glob("reports/*"))) == 3
        )
        assert all(json.loads(file.read_bytes()) for file in self.out.glob("reports/*"))


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 20))]
)
def test_no_users_byte_is_lost_and_no_scan_counts_twice(bright, tmp_path, monkeypatch, seed):
    Study(tmp_path, bright, monkeypatch, seed).live(40)
