"""Results folders with a past: runs that were killed, and seeded months of use."""

import contextlib
import json
import random
import shutil
from pathlib import Path

import nibabel
import pytest

from monai_triton.cohort.record import changes
from monai_triton.rpc.region import SHM_FOLDER
from tests.support import save_nifti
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
    call = (save_nifti(block(), tmp_path / "ct.nii"), "-o", tmp_path / "out", "--switch-model")
    bright(*call)
    for step in range(first, 36, 3):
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
        return self.bright(*given, "--switch-model", *options, *extra, status=status)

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
    ("seed", "days"), [(0, 20), *(pytest.param(n, 40, marks=pytest.mark.slow) for n in range(20))]
)
def test_no_users_byte_is_lost_and_no_scan_counts_twice(bright, tmp_path, monkeypatch, seed, days):
    Study(tmp_path, bright, monkeypatch, seed).live(days)
