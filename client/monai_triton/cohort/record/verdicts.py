"""verdicts/NAME.json: all that was ever said of a case in review, the oldest first."""

import datetime
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, cast

import filelock
from typing_extensions import NotRequired

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity
from monai_triton.cohort.record.storage import check_version, parse_json
from monai_triton.core import atomic
from monai_triton.core.errors import MonaiTritonError, OutputError
from monai_triton.formats.outputs.ours import HIDDEN, VERDICTS
from monai_triton.formats.outputs.replacing import backup_name

FORMAT_VERSION = 1
Verdict = Literal["accepted", "rejected", ""]  # "" takes the last one back


class VerdictEntry(MaskIdentity):
    """A verdict or a note, and the mask that it was given on."""

    time: str
    verdict: NotRequired[Verdict]
    note: NotRequired[str]


class ConflictError(MonaiTritonError):
    """The case has a later verdict than the one that was to be replaced."""

    code = "conflict"


@dataclass(frozen=True)
class Judgement:
    """What holds of a case now."""

    verdict: Verdict = ""
    stale: bool = False  # it was given on another mask
    time: str = ""
    note: str = ""

    @classmethod
    def of(cls, history: list[VerdictEntry], masks: MaskFiles) -> "Judgement":
        """From the last verdict and the last note."""
        note = _last_note(history)
        last = next((entry for entry in reversed(history) if "verdict" in entry), None)
        if last is None or not last["verdict"]:
            return cls(note=note)
        return cls(last["verdict"], not masks.match(last), last["time"], note)

    def __str__(self) -> str:
        """A stale verdict does not equal a fresh one, so no filter takes it by mistake."""
        return f"{self.verdict} (stale)" if self.stale else self.verdict


def revision(history: list[VerdictEntry]) -> str:
    """A token that differs after each verdict."""
    verdicts = [entry["verdict"] for entry in history if "verdict" in entry]
    return f"{len(verdicts)}{''.join(verdicts[-1:])}"


def _last_note(history: list[VerdictEntry]) -> str:
    return next((entry["note"] for entry in reversed(history) if "note" in entry), "")


def read_history(file: Path) -> list[VerdictEntry] | None:
    """None if the file is damaged, or is not ours."""
    try:
        content = file.read_bytes() if os.path.lexists(file) else b""
        value = parse_json(content) if content else {"history": []}
        if value["history"]:
            check_version(value, file, FORMAT_VERSION)
        sound = all(
            entry.keys() >= VerdictEntry.__required_keys__
            and entry.get("verdict", "") in ("accepted", "rejected", "")
            and isinstance(entry.get("note", "") + entry["time"], str)
            for entry in value["history"]
        )
    except (OSError, LookupError, TypeError, AttributeError):
        return None
    return list(value["history"]) if sound else None


def histories(folder: Folder) -> dict[str, list[VerdictEntry]]:
    """By stem, for the cases that have one. A damaged one gets a notice."""
    found = {}
    for file in (folder.path / VERDICTS).glob("*.json"):
        if file.stem in folder.records or file.stem in folder.damaged:
            if (history := read_history(file)) is None:
                folder.notices.append(f"{file} is damaged, so its verdicts are not used")
            elif history:
                found[file.stem] = history
    return found


def judgements(folder: Folder) -> dict[str, Judgement]:
    """By stem, for the cases that have a history."""
    return {
        stem: Judgement.of(history, folder.masks(stem))
        for stem, history in histories(folder).items()
    }


def new_entry(seen: MaskIdentity) -> VerdictEntry:
    """As yet without its verdict or note."""
    now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
    return cast(VerdictEntry, {"time": now, **seen})


def add_entry(
    folder: Folder, stem: str, entry: VerdictEntry, old_revision: str, old_note: str
) -> list[VerdictEntry]:
    """On disk when it returns, with the whole history. A run may be going on meanwhile.

    `old_revision` and `old_note` are what its author saw.
    """
    file = folder.verdict_file(stem)
    try:
        (folder.path / HIDDEN).mkdir(exist_ok=True)
        with filelock.FileLock(folder.path / HIDDEN / "verdicts.lock", timeout=30):
            history = (sound := read_history(file)) or []
            entry = _news(entry, history, folder.masks(stem), old_revision, old_note)
            if "verdict" in entry or "note" in entry:
                if sound is None:
                    os.rename(file, backup_name(file))
                history.append(entry)
                stored = json.dumps(
                    {"format_version": FORMAT_VERSION, "history": history}, indent=1
                )
                atomic.write_bytes(file, stored.encode(), folder.changes.access)
    except OSError as error:
        raise OutputError.of(file, error) from error
    return history


def _news(
    entry: VerdictEntry,
    history: list[VerdictEntry],
    masks: MaskFiles,
    old_revision: str,
    old_note: str,
) -> VerdictEntry:
    """Without what holds already, so that a request may arrive twice.

    A verdict never replaces one that its author has not seen. Such a note is kept beside the new one.
    """
    entry, now = entry.copy(), Judgement.of(history, masks)
    if entry.get("verdict") == now.verdict and not now.stale:
        del entry["verdict"]
    if "verdict" in entry and old_revision != revision(history):
        raise ConflictError(f"it was {now.verdict or 'cleared'} elsewhere meanwhile")
    if "note" in entry and now.note != old_note:
        theirs = now.note.splitlines()
        added = [line for line in entry["note"].splitlines() if line not in theirs]
        entry["note"] = "\n".join([*theirs, *added])
    if entry.get("note") == now.note:
        del entry["note"]
    return entry
