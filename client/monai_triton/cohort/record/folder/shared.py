"""The files that speak of all scans, such as the table, and the digests that we wrote them with."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_triton.cohort.record.changes import ANYTHING, UNKNOWN, Change, Changes
from monai_triton.cohort.record.storage import parse_json, read_bytes
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import HIDDEN, TABLE
from monai_triton.formats.outputs.replacing import digest_at

_WRITTEN = f"{HIDDEN}/written.json"
_IDENTIFIED, _COLUMNS = "identified", "columns"  # keys in that file, about the table


class SharedFiles:
    """Writes a folder's shared files, and sets aside any that the user has changed."""

    def __init__(self, path: Path, changes: Changes, changing: threading.RLock) -> None:
        self._path, self._changes, self._changing = path, changes, changing
        written = parse_json(read_bytes(path / _WRITTEN))
        self._written: dict[str, Any] = written if isinstance(written, dict) else {}

    def adopt_table(self, content: bytes, columns: list[str]) -> None:
        """Note that we wrote the table with this content, and these columns after the fixed ones."""
        self._written |= {TABLE: sha256(content), _COLUMNS: columns}

    @property
    def identified(self) -> bool | None:
        """Whether we last wrote the table with the patients' columns, if that is known."""
        return bool(self._written[_IDENTIFIED]) if _IDENTIFIED in self._written else None

    @property
    def further_columns(self) -> list[str]:
        """The columns that we last wrote into the table after the fixed ones."""
        return list(self._written.get(_COLUMNS, ()))

    def has_published(self, name: str) -> bool:
        """Return whether we know the digest that we last wrote this file with."""
        return name in self._written

    def publish(self, name: str, content: bytes, hidden: Mapping[str, bytes] = {}) -> None:
        """Write a shared file, together with any hidden files that only we read."""
        beside = [Change(other, its_content, ANYTHING) for other, its_content in hidden.items()]
        self._publish(Change(name, content, self._written.get(name, UNKNOWN)), {}, beside)

    def publish_table(
        self, content: bytes, columns: list[str], *, identified: bool, keep_earlier: bool
    ) -> None:
        """Write the table. `keep_earlier` sets the last one aside, even with `--overwrite`."""
        change = Change(TABLE, content, None if keep_earlier else self._written.get(TABLE, UNKNOWN))
        self._publish(change, {_IDENTIFIED: identified, _COLUMNS: columns}, [])

    def _publish(self, change: Change, facts: Mapping[str, object], changes: list[Change]) -> None:
        assert isinstance(change.content, bytes)
        with self._changing:
            written = {**self._written, **facts, change.name: sha256(change.content)}
            if digest_at(self._path / change.name) != written[change.name]:
                changes = [change, *changes]
            if changes or written != self._written or not (self._path / _WRITTEN).exists():
                listing = json.dumps(written, sort_keys=True).encode()
                self._changes.make([*changes, Change(_WRITTEN, listing, ANYTHING)])
            self._written = written
