"""verdicts/NAME.json: every verdict and note that a case was given in review."""

import datetime
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import filelock

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity
from monai_triton.cohort.record.storage import StoredModel, check_version, parse_json
from monai_triton.core import atomic
from monai_triton.core.errors import MonaiTritonError, OutputError
from monai_triton.formats.outputs.ours import HIDDEN, VERDICTS
from monai_triton.formats.outputs.replacing import backup_name

FORMAT_VERSION = 1

Verdict = Literal["accepted", "rejected", ""]  # "" takes the last verdict back


@dataclass(frozen=True)
class ReviewStatus:
    """A case's last verdict and last note."""

    verdict: Verdict = ""
    stale: bool = False  # the verdict was given on another mask
    time: str = ""
    note: str = ""

    def __str__(self) -> str:
        """A stale verdict does not equal a fresh one, so no filter takes it by mistake."""
        return f"{self.verdict} (stale)" if self.stale else self.verdict


class VerdictEntry(StoredModel):
    """A verdict, a note or both, with the `MaskIdentity` of the mask that the reviewer saw."""

    time: str
    mask_sha256: dict[str, str]
    mask_checksum: str | None
    scan_checksum: str | None
    verdict: Verdict | None = None
    note: str | None = None


class VerdictFile(StoredModel):
    """The content of a case's file."""

    format_version: int = FORMAT_VERSION
    history: tuple[VerdictEntry, ...] = ()  # the oldest first

    @classmethod
    def read(cls, file: Path) -> "VerdictFile | None":
        """Return None if the file is damaged or is not ours. A missing file has no entries."""
        try:
            if not (content := os.path.lexists(file) and file.read_bytes()):
                return cls()
            check_version(stored := parse_json(content), file, FORMAT_VERSION)
            return cls.model_validate(stored) if "history" in stored else None
        except (OSError, LookupError, TypeError, ValueError):
            return None

    @property
    def revision(self) -> str:
        """A token that differs after each verdict."""
        verdicts = [entry.verdict for entry in self.history if entry.verdict is not None]
        return f"{len(verdicts)}{''.join(verdicts[-1:])}"

    def status(self, masks: MaskFiles) -> ReviewStatus:
        """Return the last verdict and note, and whether that verdict is of these masks."""
        note = next((e.note for e in reversed(self.history) if e.note is not None), "")
        last = next((e for e in reversed(self.history) if e.verdict is not None), None)
        if not (last and last.verdict):
            return ReviewStatus(note=note)
        then = cast(MaskIdentity, dict(last))
        return ReviewStatus(last.verdict, not masks.match(then), last.time, note)


def verdict_files(folder: Folder) -> dict[str, VerdictFile]:
    """Return by stem each case's file that has entries. A damaged file gets a notice."""
    found = {}
    for file in (folder.path / VERDICTS).glob("*.json"):
        if file.stem in folder.records or file.stem in folder.damaged:
            if (verdicts := VerdictFile.read(file)) is None:
                folder.notices.append(f"{file} is damaged, so its verdicts are not used")
            elif verdicts.history:
                found[file.stem] = verdicts
    return found


def review_statuses(folder: Folder) -> dict[str, ReviewStatus]:
    """Return by stem the status of each case that was ever given a verdict or a note."""
    return {stem: file.status(folder.masks(stem)) for stem, file in verdict_files(folder).items()}


def add_entry(
    folder: Folder,
    stem: str,
    mask: MaskIdentity,
    verdict: Verdict | None,
    note: str | None,
    old_revision: str,
    old_note: str,
) -> VerdictFile:
    """Add an entry to a case's file on disk, and return that file. A run may be going on.

    `old_revision` and `old_note` are what the reviewer saw. A verdict never replaces one that the
    reviewer has not seen, and a note that the reviewer has not seen is kept above the new note.
    """
    file = folder.verdict_file(stem)
    try:
        (folder.path / HIDDEN).mkdir(exist_ok=True)
        with filelock.FileLock(folder.path / HIDDEN / "verdicts.lock", timeout=30):
            verdicts = (sound := VerdictFile.read(file)) or VerdictFile()
            now = verdicts.status(folder.masks(stem))
            if note is not None and now.note != old_note:
                unseen = now.note.splitlines()
                note = "\n".join(unseen + [n for n in note.splitlines() if n not in unseen])
            # What the case has already is left out, so that a request may arrive twice.
            verdict = None if verdict == now.verdict and not now.stale else verdict
            note = None if note == now.note else note
            if verdict is not None and old_revision != verdicts.revision:
                cause = f"it was {now.verdict or 'cleared'} elsewhere meanwhile"
                raise MonaiTritonError(cause, "conflict")
            if verdict is not None or note is not None:
                if sound is None:
                    os.rename(file, backup_name(file))
                time = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
                entry = VerdictEntry(time=time, **mask).replace(verdict=verdict, note=note)
                history = (*verdicts.history, entry)
                verdicts = verdicts.replace(format_version=FORMAT_VERSION, history=history)
                content = json.dumps(verdicts.as_json(), indent=1).encode()
                atomic.write_bytes(file, content, folder.changes.access)
    except OSError as error:
        raise OutputError.of(file, error) from error
    return verdicts
