"""Read a folder's verdicts, and add to them."""

import contextlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity
from monai_triton.cohort.record.storage import time_now
from monai_triton.cohort.record.verdicts.history import (
    ReviewStatus,
    Verdict,
    VerdictEntry,
    VerdictFile,
)
from monai_triton.cohort.record.verdicts.updating import update
from monai_triton.core import atomic
from monai_triton.core.errors import MonaiTritonError, OutputError
from monai_triton.formats.outputs.ours import VERDICTS
from monai_triton.formats.outputs.replacing import backup_name
from monai_triton.readers import first_spellings, reader_name


def _read(file: Path) -> VerdictFile | None:
    """Return None if the file is damaged, is not ours, or cannot be read."""
    for _ in range(2):  # on NFS, a read fails if another machine replaces the file just then
        with contextlib.suppress(OSError):
            return VerdictFile.parse(file.read_bytes(), file)
    return None


def verdict_files(folder: Folder) -> dict[str, VerdictFile]:
    """Return by stem each case's file that has entries. A damaged file gets a notice.

    Each reader's name is spelled as in that reader's first entry in the folder.
    """
    found = {}
    for file in (folder.path / VERDICTS).glob("*.json"):
        if file.stem in folder.records or file.stem in folder.damaged:
            if (verdicts := _read(file)) is None:
                folder.notices.append(f"{file} is damaged, so its verdicts are not used")
            elif verdicts.history:
                found[file.stem] = verdicts
    return _spelled_alike(found)


def all_files(folder: Folder) -> list[VerdictFile]:
    """Return every sound file, whether or not its case has a record now."""
    files = (folder.path / VERDICTS).glob("*.json")
    return [*_spelled_alike({f.stem: sound for f in files if (sound := _read(f))}).values()]


def _spelled_alike(files: Mapping[str, VerdictFile]) -> dict[str, VerdictFile]:
    names = first_spellings(_names(files.values()))
    return {stem: file.respelled(names) for stem, file in files.items()}


def known_as(reader: str, files: Mapping[str, VerdictFile]) -> str:
    """Return a `reader_name` as these files spell it, if they have that reader."""
    return first_spellings([*_names(files.values()), reader])[reader]


def _names(files: Iterable[VerdictFile]) -> list[str]:
    """Return the readers' names as they were typed, the oldest first."""
    return [name for _, name in sorted((e.time, e.reader) for file in files for e in file.history)]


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
    *,
    reader: str = "",
    settles: bool = False,
) -> VerdictFile:
    """Add a reader's entry to a case's file on disk, and return that file. A run may be going on.

    `old_revision` and `old_note` are the `revision_of` and the own note that the reader saw. A verdict
    never replaces one that the reader has not seen, and an unseen note is kept above the new note.
    With `settles`, the verdict is the case's, and `old_revision` is the whole file's `revision`.
    """
    file, mode = folder.verdict_file(stem), folder.changes.access & 0o666
    reader, stored = reader_name(reader), VerdictFile()

    def extended(content: bytes) -> bytes | None:
        nonlocal stored
        stored = (sound := VerdictFile.parse(content, file)) or VerdictFile()
        names = first_spellings([*_names([stored]), reader])
        stored, name, masks = stored.respelled(names), names[reader], folder.masks(stem)
        # What the case has already is left out, so that a request may arrive twice.
        check = _new_settlement if settles else _new_verdict
        new_verdict = None if verdict is None else check(stored, masks, name, verdict, old_revision)
        new_note = _new_note(stored.status(masks).of(name).note, note, old_note)
        if new_verdict is None and new_note is None:
            return None
        if sound is None:
            atomic.write_bytes(backup_name(file), content, mode)
        entry = VerdictEntry(time=time_now(), **mask).replace(verdict=new_verdict, note=new_note)
        settled = settles and new_verdict is not None
        stored = stored.with_entry(entry.replace(reader=name or None, settles=settled or None))
        return json.dumps(stored.as_json(), indent=1).encode()

    try:
        update(file, extended, mode)
    except OSError as error:
        raise OutputError.of(file, error) from error
    return stored


def _new_verdict(
    file: VerdictFile, masks: MaskFiles, reader: str, verdict: Verdict, old_revision: str
) -> Verdict | None:
    if str(own := file.status(masks).of(reader)) == verdict:
        return None
    if old_revision != file.revision_of(reader):
        raise MonaiTritonError(f"it was {own.verdict or 'cleared'} elsewhere meanwhile", "conflict")
    return verdict


def _new_settlement(
    file: VerdictFile, masks: MaskFiles, reader: str, verdict: Verdict, old_revision: str
) -> Verdict | None:
    now = file.status(masks)
    if (now.settled_by, str(now)) == (reader, verdict) or not (verdict or None in file.standing):
        return None
    if old_revision != file.revision:
        raise MonaiTritonError("its verdicts were changed elsewhere meanwhile", "conflict")
    return verdict


def _new_note(now: str, note: str | None, old_note: str) -> str | None:
    if note is not None and now != old_note:
        unseen = now.splitlines()
        note = "\n".join(unseen + [line for line in note.splitlines() if line not in unseen])
    return None if note == now else note
