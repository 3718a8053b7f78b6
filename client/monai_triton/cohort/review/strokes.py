"""A reader's changes to a mask, and the drafts that keep them until they are saved.

A draft is written once, under a name that its tab chose, and is deleted only by that name. So a tab
can remove no strokes that it has not seen, and no lock is needed.
"""

import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.folder.presence import make_like_parent
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.storage import (
    StoredModel,
    check_version,
    parse_json,
    read_bytes,
    time_now,
)
from monai_triton.cohort.steps.write import mask_checksum
from monai_triton.cohort.stored import StoredMask
from monai_triton.core import atomic
from monai_triton.core.digests import sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.files import folded
from monai_triton.formats.outputs.ours import HIDDEN

FORMAT_VERSION = 1
DRAFTS = f"{HIDDEN}/strokes"


class Strokes(StoredModel):
    """The voxels that a reader has changed in one mask."""

    case: str  # its stem
    reader: str
    origin: str  # `origin_of` its record
    mask: str  # the `mask_token` of what they were drawn on
    # Triples of a first index, a length and a value. X runs fastest, and the channel slowest.
    runs: list[int]

    def drawn_on(self, mask: StoredMask) -> NDArray[Any]:
        """Return a copy of the mask's voxels with these strokes."""
        voxels = np.array(mask.voxels.transpose(0, 3, 2, 1), np.uint16, order="C")
        allowed = {(label["channel"], label["value"]) for label in mask.labels}
        allowed |= {(channel, 0) for channel in range(len(voxels))}
        each, size, numbers = voxels.reshape(-1), voxels[0].size, iter(self.runs)
        for start, length, value in zip(numbers, numbers, numbers, strict=False):
            ends = {(index // size, value) for index in (start, start + length - 1)}
            if length < 1 or not ends <= allowed:
                raise MonaiTritonError("the strokes do not fit this mask", "parameter")
            each[start : start + length] = value
        return (voxels.astype(np.uint8) if voxels.max() < 256 else voxels).transpose(0, 3, 2, 1)


def origin_of(record: Record) -> str:
    """Return a token for the scan and the model, which give an index and a value their meaning."""
    labels = [
        (e["channel"], e["value"], e["name"]) for e in (record.report and record.known_labels) or ()
    ]
    return sha256(repr((record.scan_checksum or record.scan_digest, sorted(labels))).encode())[:16]


def mask_token(mask: StoredMask) -> str:
    """Return a token for a mask's voxels, whichever files hold them."""
    return mask.identity["mask_checksum"] or mask_checksum(mask.voxels)


class Drafts:
    """The unsaved strokes of all readers of a folder. A run may be going on."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / DRAFTS
        self._known: dict[str, Strokes | None] = {}  # by name, without their runs

    def by_case(self, records: Mapping[str, Record], reader: str | None) -> dict[str, list[str]]:
        """Return by stem the names of a reader's drafts, or with None those of all readers."""
        names = sorted(file.stem for file in self._path.glob("[!.]*.json"))
        self._known = known = {name: self._known.get(name) or self._head(name) for name in names}
        found = defaultdict(list)
        for name, strokes in known.items():
            if strokes and (reader is None or folded(strokes.reader) == folded(reader)):
                found[_stem_now(strokes, records)].append(name)
        return dict(found)

    def _head(self, name: str) -> Strokes | None:
        return (strokes := self.read(name)) and strokes.replace(runs=[])

    def read(self, name: str) -> Strokes | None:
        """Return a draft, with its `time`, unless it is gone or damaged."""
        with contextlib.suppress(LookupError, TypeError, ValueError):
            stored = parse_json(read_bytes(file := self._path / f"{name}.json"))
            check_version(stored, file, FORMAT_VERSION)
            return Strokes.model_validate(stored)
        return None

    def write(self, folder: Folder, name: UUID, strokes: Strokes) -> None:
        """Keep these strokes."""
        for place in (self._path.parent, self._path):
            with contextlib.suppress(OSError):  # if it is still missing, writing says why
                make_like_parent(place)
        stored = strokes.as_json() | {"format_version": FORMAT_VERSION, "time": time_now()}
        content = json.dumps(stored, separators=(",", ":")).encode()
        atomic.write_bytes(self._path / f"{name}.json", content, folder.changes.access)

    def remove(self, names: Iterable[UUID]) -> None:
        """Delete drafts that were saved, discarded or taken into a later one."""
        for name in names:
            with contextlib.suppress(OSError):  # one that stays is only offered again
                os.unlink(self._path / f"{name}.json")


def _stem_now(strokes: Strokes, records: Mapping[str, Record]) -> str:
    """Return the case that the strokes were drawn on, which may have been renamed since."""
    stems = (stem for stem in (strokes.case, *records) if stem in records)
    return next((s for s in stems if origin_of(records[s]) == strokes.origin), strokes.case)
