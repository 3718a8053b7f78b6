"""The files that speak of all scans, such as the table, and the digests that we wrote them with."""

import json
import threading
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from monai_triton.cohort.record.changes import ANYTHING, UNKNOWN, Change, Changes
from monai_triton.cohort.record.storage import parse_json, read_bytes
from monai_triton.core.digests import sha256
from monai_triton.formats.outputs.ours import HIDDEN
from monai_triton.formats.outputs.replacing import digest_at

_WRITTEN = f"{HIDDEN}/written.json"


class SharedFiles:
    """Writes a folder's shared files, and sets aside any that the user has changed.

    `written` has each file's digest by its name. Of the table it also has `identified`, which says
    whether it had the patients' columns, `columns`, which are ours after the fixed ones, and
    `review_columns`, which are the review's among those.
    """

    def __init__(self, path: Path, changes: Changes, changing: threading.RLock) -> None:
        self._path, self._changes, self._changing = path, changes, changing
        self.written: dict[str, Any] = {}

    def load(self) -> None:
        """Read `written`, which another job may have changed."""
        if isinstance(written := parse_json(read_bytes(self._path / _WRITTEN)), dict):
            self.written |= written

    def publish(
        self,
        name: str,
        content: bytes,
        hidden: Mapping[str, bytes] = {},
        keep_earlier: bool = False,
        **facts: object,
    ) -> None:
        """Write a shared file, together with any hidden files, and add `facts` to `written`.

        `keep_earlier` sets the last file of that name aside, even with `--overwrite`.
        """
        changes = [Change(other, its_content, ANYTHING) for other, its_content in hidden.items()]
        with self._changing:
            written = {**self.written, **facts, name: sha256(content)}
            if digest_at(self._path / name) != written[name]:
                ours = None if keep_earlier else self.written.get(name, UNKNOWN)
                changes.insert(0, Change(name, content, ours))
            if changes or written != self.written or not (self._path / _WRITTEN).exists():
                listing = json.dumps(written, sort_keys=True).encode()
                self._changes.make([*changes, Change(_WRITTEN, listing, ANYTHING)])
            self.written = written
