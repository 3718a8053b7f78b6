"""Each reader has an own verdict, and the case has the one that they agree on or have settled."""

import contextlib
import json
import os
import random
import signal
import stat
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import pytest

from benchmarks.nnunet.programs import ORACLES
from monai_triton import MonaiTritonError
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.verdicts import (
    VerdictFile,
    add_entry,
    agreement,
    known_as,
    verdict_files,
)
from monai_triton.readers import reader_name
from tests.client.cohort.record.judging import correct, file_of, say, status
from tests.server.sources.oracles import require_oracles
from tests.support.cohort import edit_mask

YES, NO = "accepted", "rejected"


def test_a_name_is_tidied_or_refused():
    assert reader_name("  Zoe\u0308 \u00a0van  Dam\n") == "Zo\u00eb van Dam"
    for name in ("", "李", "x" * 64, "a\u200cb"):
        assert reader_name(name) == name
    for name in (" ", "a\nb", "a\0", "a\u202eb", "\udc80a", "\u200d", "x" * 65, " (Unnamed)"):
        with pytest.raises(MonaiTritonError, match="a reader's name"):
            reader_name(name)


def test_readers_neither_displace_nor_see_each_other(out):
    say(out, "p0", "", YES, "fine")
    earlier = json.loads((out / "verdicts/p0.json").read_text())
    assert earlier["format_version"] == 1 and "reader" not in earlier["history"][0]
    unseen = file_of(out, "p0").revision_of("Anna")
    assert unseen == VerdictFile().revision_of("Anna")
    assert str(say(out, "p0", "Bob", YES)) == YES
    now = say(out, "p0", "Anna", NO, "leaks", revision=unseen)
    assert str(now) == "disputed"
    assert now.note == "(unnamed): fine\nAnna: leaks"
    own = {name: (s.verdict, s.note) for name, s in now.readers.items()}
    assert own == {"": (YES, "fine"), "Bob": (YES, ""), "Anna": (NO, "leaks")}
    later = json.loads((out / "verdicts/p0.json").read_text())
    assert later["format_version"] == 2 and later["history"][0] == earlier["history"][0]
    with pytest.raises(MonaiTritonError, match="rejected elsewhere"):
        say(out, "p0", "ANNA", YES, revision=unseen)
    assert str(say(out, "p0", "anna ", "", revision=file_of(out, "p0").revision_of("anna"))) == YES
    assert list(status(out, "p0").readers) == ["", "Bob", "Anna"]
    assert known_as("bob", verdict_files(Folder.read(out))) == "Bob"


def test_only_verdicts_on_the_present_mask_count_if_there_are_any(out):
    say(out, "p0", "Anna", NO)
    correct(out, "p0", "Bob", 16)
    assert str(status(out, "p0")) == "rejected (stale)"
    now = say(out, "p0", "Bob", YES)
    assert (str(now), str(now.of("Anna"))) == (YES, "rejected (stale)")
    correct(out, "p0", "Bob", 17)
    assert str(status(out, "p0")) == "accepted (stale)"


def test_a_rejection_counts_again_when_its_mask_comes_back(out):
    models = (mask := out / "p0_mask.nii.gz").read_bytes()
    say(out, "p0", "Anna", YES)
    say(out, "p0", "Bob", NO)
    correct(out, "p0", "Bob", 16)
    assert str(say(out, "p0", "Bob", YES)) == YES
    mask.write_bytes(models)
    now = status(out, "p0")
    assert (str(now), str(now.of("Bob"))) == ("disputed", NO)
    assert str(say(out, "p0", "Bob", "")) == YES


def test_saving_the_same_voxels_again_hides_no_dispute(out):
    say(out, "p0", "Anna", NO)
    edit_mask(out / "p0_mask.nii.gz", (0, 0, 0), 0)
    folder = Folder.read(out)
    masks = folder.masks("p0")
    assert masks.changed
    seen = masks.identity(masks.record.mask_checksum)
    file = add_entry(folder, "p0", seen, YES, None, "0", "", reader="Bob")
    assert str(file.status(masks)) == "disputed"


def test_a_settlement_holds_until_a_reader_differs_or_the_mask_changes(out):
    def settle(reader, verdict, **seen):
        now = say(out, "p0", reader, verdict, settles=True, **seen)
        return str(now), now.settled_by

    say(out, "p0", "Anna", YES)
    early = file_of(out, "p0").revision
    say(out, "p0", "Bob", NO)
    with pytest.raises(MonaiTritonError) as refusal:
        settle("Anna", YES, revision=early)
    assert refusal.value.code == "conflict"
    before = file_of(out, "p0")
    for _ in range(2):  # a request may arrive twice
        assert settle("Anna", NO, revision=before.revision) == (NO, "Anna")
    after = file_of(out, "p0")
    assert len(after.history) == 3 and after.revision_of("Anna") == before.revision_of("Anna")
    assert status(out, "p0").of("Anna").verdict == YES
    assert agreement({"p0": after}) == agreement({"p0": before})
    assert settle("", YES) == (YES, "")
    assert settle("Bob", "") == ("disputed", None)
    assert settle("Bob", YES) == (YES, "Bob")
    assert say(out, "p0", "Cy", YES, "I agree").settled_by == "Bob"
    assert str(say(out, "p0", "Cy", NO)) == "disputed"
    assert say(out, "p0", "Cy", "").settled_by == "Bob"
    correct(out, "p0", "Bob", 16)
    assert str(status(out, "p0")) == "accepted (stale)"
    now = say(out, "p0", "Anna", NO)
    assert (str(now), now.settled_by) == (NO, None)


def history(*said):
    """Of readers, their verdicts, and the masks that they saw."""
    common = {"time": "", "scan_checksum": "scan"}
    entries = [
        {"reader": who, "verdict": verdict, "mask_checksum": mask, "mask_sha256": {"nifti": mask}}
        for who, verdict, mask in said
    ]
    return VerdictFile(history=[entry | common for entry in entries])


def test_kappa_counts_the_last_mask_that_both_have_judged():
    files = {
        "agreed": history(("A", NO, "m"), ("B", YES, "m"), ("A", YES, "m")),
        "other masks": history(("A", YES, "m"), ("B", NO, "n")),
        "cleared": history(("A", YES, "m"), ("B", NO, "m"), ("B", "", "m")),
    }
    (pair,) = agreement(files)
    assert (pair.readers, pair.cases, pair.agreed, pair.kappa) == (("A", "B"), 1, 1, None)
    assert pair.left_out == 1
    files["differs"] = history(("B", NO, "m"), ("A", YES, "m"), ("B", YES, "mended"))
    assert agreement(files) == [replace(pair, cases=2, kappa=0, differing={"differs": (YES, NO)})]


@pytest.mark.slow
def test_kappa_equals_scikit_learns():
    chance, ours, lists = random.Random(0), [], []
    for cases in [*range(1, 9)] * 10 + [100, 2000]:
        rates = {reader: chance.random() for reader in ("", "A", "B")}
        said = {
            r: {
                str(n): YES if chance.random() < rate else NO for n in range(cases) if n % 7 != skip
            }
            for skip, (r, rate) in enumerate(rates.items())
        }
        stems = map(str, range(cases))
        files = {s: history(*((r, said[r][s], "m") for r in said if s in said[r])) for s in stems}
        for pair in agreement(files):
            one, other = (said[reader] for reader in pair.readers)
            both = sorted(one.keys() & other.keys())
            assert list(pair.differing) == [stem for stem in both if one[stem] != other[stem]]
            ours.append(pair.kappa)
            lists.append([[one[stem] for stem in both], [other[stem] for stem in both]])
    script = (
        "import json, sys; from sklearn.metrics import cohen_kappa_score as kappa\n"
        "print(json.dumps([float(kappa(*pair)) for pair in json.load(sys.stdin)]))"
    )
    require_oracles()
    env = os.environ | {"PYTHONPATH": str(ORACLES)}
    answer = subprocess.check_output(
        [sys.executable, "-c", script], input=json.dumps(lists), env=env, text=True
    )
    theirs = json.loads(answer)
    assert None in ours and len(ours) > 150
    ours = [float("nan") if kappa is None else kappa for kappa in ours]
    assert ours == pytest.approx(theirs, abs=1e-12, nan_ok=True)


# Gives 25 verdicts on p0 once its input ends. It gets any signal just before it stores the first.
READER = """
import os, pathlib, sys
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.verdicts import VerdictFile, add_entry

out, reader, halt = sys.argv[1:]
folder, file, fsync = Folder.read(pathlib.Path(out), during_run=True), VerdictFile(), os.fsync

def halting(descriptor):
    os.fsync = fsync
    os.kill(os.getpid(), int(halt))

os.fsync = halting
print(flush=True)
sys.stdin.read()
for number in range(25):
    verdict, seen = ("accepted", "rejected")[number % 2], file.revision_of(reader)
    mask = folder.masks("p0").identity()
    file = add_entry(folder, "p0", mask, verdict, None, seen, "", reader=reader)
"""


@contextlib.contextmanager
def at_once(out, readers, halt=0):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with contextlib.ExitStack() as stack:
        commands = ([sys.executable, "-c", READER, out, name, f"{halt:d}"] for name in readers)
        processes = [stack.enter_context(subprocess.Popen(each, **pipes)) for each in commands]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        yield processes


def entries_by_reader(out):
    return Counter(entry.reader for entry in file_of(out, "p0").history)


def test_processes_that_judge_one_case_at_once_during_a_run_lose_nothing(out):
    with Folder(out), at_once(out, "ABC") as processes:
        assert [process.wait() for process in processes] == [0] * 3
    assert entries_by_reader(out) == dict.fromkeys("ABC", 25)


def test_a_killed_or_suspended_process_holds_up_nobody_and_overwrites_nothing(out):
    with at_once(out, ["Killed"], signal.SIGKILL) as (killed,):
        assert killed.wait() == -signal.SIGKILL
    with at_once(out, ["Suspended"], signal.SIGSTOP) as (suspended,):
        try:
            os.waitpid(suspended.pid, os.WUNTRACED)
            say(out, "p0", "Anna", NO)
        finally:
            suspended.send_signal(signal.SIGCONT)
    assert entries_by_reader(out) == {"Anna": 1, "Suspended": 25}
    assert os.listdir(out / "verdicts") == ["p0.json"]


def test_verdicts_are_as_open_as_their_folder_whatever_a_readers_umask(out):
    for folder in (out, out / ".monai-triton"):
        folder.chmod(0o770)
    umask = os.umask(0o077)
    try:
        say(out, "p0", "Anna", YES)
    finally:
        os.umask(umask)
    modes = [stat.S_IMODE((out / name).stat().st_mode) for name in ("verdicts", "verdicts/p0.json")]
    assert modes == [0o770, 0o660]


def test_a_file_that_cannot_be_read_is_not_taken_for_damaged(out, monkeypatch):
    say(out, "p0", "Anna", NO)
    file, folder = out / "verdicts/p0.json", Folder.read(out)
    content, read = file.read_bytes(), type(file).read_bytes

    def refusing(path):
        if path == file:
            raise PermissionError(13, "Permission denied")
        return read(path)

    monkeypatch.setattr(type(file), "read_bytes", refusing)
    with pytest.raises(MonaiTritonError, match="Permission denied"):
        add_entry(folder, "p0", folder.masks("p0").identity(), YES, None, "0", "", reader="Bob")
    assert read(file) == content and os.listdir(file.parent) == ["p0.json"]
