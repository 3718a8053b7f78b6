"""One case's verdicts and notes, and what they amount to for each reader and for the case."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity, is_same_mask
from monai_triton.cohort.record.storage import StoredModel, check_version, parse_json
from monai_triton.formats.files import folded
from monai_triton.readers import UNNAMED

# Only of a file that has a name or a settlement. Earlier releases can open any other, but would
# take the last verdict of such a file for the case's.
FORMAT_VERSION = 2

Verdict = Literal["accepted", "rejected", ""]  # "" takes the last verdict back
CaseVerdict = Verdict | Literal["disputed"]


@dataclass(frozen=True)
class ReviewStatus:
    """The verdict and the note of a case, or of one of its `readers`."""

    verdict: CaseVerdict = ""
    stale: bool = False  # the verdict was given on another mask
    time: str = ""
    note: str = ""
    settled_by: str | None = None  # the reader, if the verdict is a settlement
    readers: dict[str, "ReviewStatus"] = field(default_factory=dict)  # all who have an entry

    def __str__(self) -> str:
        """A stale verdict does not equal a fresh one, so no filter takes it by mistake."""
        return f"{self.verdict} (stale)" if self.stale else self.verdict

    @property
    def who_said(self) -> list[str]:
        """Each reader's verdict and any settlement, as text. The unnamed reader alone gives none."""
        readers = self.readers.items() if any(self.readers) else ()
        said = [f"{name or UNNAMED}: {own}" for name, own in readers if own.verdict]
        return said + [f"Settled by {self.settled_by or UNNAMED}"] * (self.settled_by is not None)

    def of(self, reader: str) -> "ReviewStatus":
        """Return one reader's own status, however the name is spelled."""
        own = (status for name, status in self.readers.items() if folded(name) == folded(reader))
        return next(own, ReviewStatus())


class VerdictEntry(StoredModel):
    """A verdict, a note or both, with the `MaskIdentity` of the mask that the reader saw."""

    time: str
    mask_sha256: dict[str, str]
    mask_checksum: str | None
    scan_checksum: str | None
    verdict: Verdict | None = None
    note: str | None = None
    reader: str = ""
    settles: bool = False  # the verdict is the case's, and not the reader's own. A note never is

    @property
    def mask(self) -> MaskIdentity:
        """The mask that the reader saw."""
        return {
            "mask_sha256": self.mask_sha256,
            "mask_checksum": self.mask_checksum,
            "scan_checksum": self.scan_checksum,
        }


class VerdictFile(StoredModel):
    """The content of a case's file. Once it is read, it has each reader in one spelling."""

    format_version: int = 1
    history: tuple[VerdictEntry, ...] = ()  # the oldest first

    @classmethod
    def parse(cls, content: bytes, file: Path) -> "VerdictFile | None":
        """Return None if the content is damaged or is not ours. An empty file has no entries."""
        try:
            if not content:
                return cls()
            check_version(stored := parse_json(content), file, FORMAT_VERSION)
            return cls.model_validate(stored) if "history" in stored else None
        except (LookupError, TypeError, ValueError):
            return None

    def with_entry(self, entry: VerdictEntry) -> "VerdictFile":
        """Return the file with one more entry."""
        history = (*self.history, entry)
        version = FORMAT_VERSION if any(e.reader or e.settles for e in history) else 1
        return self.replace(format_version=version, history=history)

    def respelled(self, names: Mapping[str, str]) -> "VerdictFile":
        """Return the file with each reader's name as `names` has it."""
        if all(names[entry.reader] == entry.reader for entry in self.history):
            return self
        return self.replace(
            history=[e.replace(reader=names[e.reader] or None) for e in self.history]
        )

    @property
    def revision(self) -> str:
        """A token that differs after anyone's verdict, and after each settlement."""
        return _revision(self.history)

    def revision_of(self, reader: str) -> str:
        """Return a token that differs after each of this reader's own verdicts, and only then."""
        key = folded(reader)
        return _revision(e for e in self.history if not e.settles and folded(e.reader) == key)

    @property
    def standing(self) -> dict[str | None, VerdictEntry]:
        """Each reader's last verdict and the last settlement, as `_last_of_each` gives them."""
        return _last_of_each(self.history)

    @property
    def past_notes(self) -> set[str]:
        """Every text that the case's note has ever been."""
        return {_joined(_notes_of(self.history[: n + 1])) for n in range(len(self.history))}

    def status(self, masks: MaskFiles) -> ReviewStatus:
        """Return the case's verdict on these masks, with each reader's own.

        If nobody has judged these masks, the verdict is that on the mask that was judged last.
        """
        standing, notes = self.standing, _notes_of(self.history)
        present = [entry.mask for entry in standing.values() if masks.match(entry.mask)]
        # A file that was saved again has another digest. One who saw it has noted its voxels'
        # checksum, which links it to the verdicts on the same voxels.
        judged = present or [entry.mask for entry in standing.values()][-1:]
        # A mask may come back after a correction, and then what a reader said of it counts again.
        counted = _last_of_each(
            entry
            for entry in self.history
            if entry.verdict == "" or any(is_same_mask(entry.mask, mask) for mask in judged)
        )
        fresh = counted if present else {}
        readers = {
            name: ReviewStatus(own.verdict or "", name not in fresh, own.time, note)
            if (own := fresh.get(name) or standing.get(name))
            else ReviewStatus(note=note)
            for name, note in notes.items()
        }
        if not counted:
            return ReviewStatus(note=_joined(notes), readers=readers)
        verdict, time, settled_by = _outcome(list(counted.values()))
        return ReviewStatus(verdict, not present, time, _joined(notes), settled_by, readers)


def _last_of_each(entries: Iterable[VerdictEntry]) -> dict[str | None, VerdictEntry]:
    """Return each reader's last verdict, and under None the last settlement, the oldest first.

    What was taken back is left out.
    """
    last: dict[str | None, VerdictEntry] = {}
    for entry in entries:
        if entry.verdict is not None:
            last.pop(whose := None if entry.settles else entry.reader, None)
            if entry.verdict:
                last[whose] = entry
    return last


def _outcome(entries: list[VerdictEntry]) -> tuple[CaseVerdict, str, str | None]:
    """Return what the verdicts on one mask amount to, since when, and who settled it if anyone.

    A settlement holds until a reader gives a verdict that differs from it.
    """
    for number, entry in enumerate(entries):
        if entry.settles and all(later.verdict == entry.verdict for later in entries[number:]):
            return entry.verdict or "", entry.time, entry.reader
    last = entries[-1]
    agreed = all(entry.settles or entry.verdict == last.verdict for entry in entries)
    return (last.verdict or "") if agreed else "disputed", last.time, None


def _notes_of(entries: Iterable[VerdictEntry]) -> dict[str, str]:
    """Return the last note, or "", of each reader who has an entry."""
    notes: dict[str, str] = {}
    for entry in entries:
        notes[entry.reader] = notes.get(entry.reader, "") if entry.note is None else entry.note
    return notes


def _joined(notes: Mapping[str, str]) -> str:
    """Return a case's notes as one text. If it has several readers, each note follows a name."""
    if len(notes) == 1:
        return "".join(notes.values())
    return "\n".join(f"{name or UNNAMED}: {note}" for name, note in notes.items() if note)


def _revision(entries: Iterable[VerdictEntry]) -> str:
    verdicts = [entry.verdict for entry in entries if entry.verdict is not None]
    return f"{len(verdicts)}{''.join(verdicts[-1:])}"
