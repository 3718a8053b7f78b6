"""The results folder: a record per scan, written last, which says what was made from what."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock

from monai_triton import atomic
from monai_triton.errors import OutputError
from monai_triton.formats.discovery import RESULTS_MARK
from monai_triton.formats.found import Found

FORMAT_VERSION = 1

Record = dict[str, Any]


class Folder:
    """A context manager, which keeps a second run out of the folder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._reports = path / "reports"
        self._own = path / RESULTS_MARK
        self._lock = filelock.FileLock(self._own / "lock", timeout=0)

    def __enter__(self) -> "Folder":
        try:
            self._own.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
            for folder in (self.path, self._reports, self._own):
                for leftover in folder.glob(
                    f"{atomic.PARTIAL_PREFIX}*"
                ):  # of a run that was killed
                    leftover.unlink()
        except filelock.Timeout as error:
            raise OutputError(f"another run is writing to {self.path}") from error
        except OSError as error:
            raise OutputError(f"{self.path} cannot be written: {error.strerror}") from error
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.release()

    def thumbnail(self, stem: str) -> Path:
        return self._own / f"{stem}.jpg"

    def record(self, stem: str) -> Record | None:
        file = self._reports / f"{stem}.json"
        try:
            record = json.loads(file.read_bytes())
            version = int(record["format_version"])
        except (OSError, ValueError, LookupError, TypeError):
            return None
        if version > FORMAT_VERSION:
            raise OutputError(f"{file} has format version {version}; upgrade monai-triton to go on")
        return dict(record)

    def records(self) -> Iterator[tuple[str, Record]]:
        for file in sorted(self._reports.glob("*.json")):
            if record := self.record(file.stem):
                yield file.stem, record

    def write(self, stem: str, record: Record) -> None:
        text = json.dumps({"format_version": FORMAT_VERSION, **record}, indent=1)
        atomic.write_bytes(self._reports / f"{stem}.json", text.encode())

    def forget(self, stem: str) -> None:
        (self._reports / f"{stem}.json").unlink(missing_ok=True)

    def assign_stems(self, scans: Sequence[Found]) -> list[str]:
        """A scan keeps the name that it has here. One that would share a name gets a suffix."""
        wanted = {scan.identity for scan in scans}
        places = tuple(scan.source + os.sep for scan in scans if scan.series)
        known = {}
        for stem, record in self.records():
            settled = record["error_code"] == "series" and record["identity"] not in wanted
            if settled and any(place.startswith(record["source"] + os.sep) for place in places):
                self.forget(stem)  # this run has chosen among that study's series
            else:
                known[record["identity"]] = stem
        # Case-blind, as macOS and Windows are.
        uses = Counter(stem.casefold() for stem in known.values())
        uses.update(scan.stem.casefold() for scan in scans if scan.identity not in known)
        return [
            known.get(scan.identity)
            or (
                scan.stem if uses[scan.stem.casefold()] == 1 else f"{scan.stem}_{scan.identity[:8]}"
            )
            for scan in scans
        ]
