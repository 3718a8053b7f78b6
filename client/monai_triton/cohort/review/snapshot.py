"""A folder's records and scores, as the review read them at one time."""

import os
from pathlib import Path

from monai_triton.cohort import overview
from monai_triton.cohort.record.added import is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import in_cohort
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN, REPORTS


class Snapshot:
    """The cohort's records and scores. A `blind` one has no scores, nor their references."""

    def __init__(self, path: Path, *, blind: bool) -> None:
        self._stamp = _stamp(path)
        self.folder = folder = Folder.read(path, during_run=True)
        self.records = in_cohort(folder.all_records)
        self.scores = StoredScores() if blind else StoredScores.read(folder)
        self.identify = is_identified(folder)
        self.mixed = Provenance(self.records).mixed
        self._shown: dict[tuple[str, str], Record] = {}

    @property
    def is_current(self) -> bool:
        """Whether no record and no score has changed since."""
        return self._stamp == _stamp(self.folder.path)

    def shown(self, masks: MaskFiles) -> Record:
        """Return a case's record as the page may show it, with the measures of these masks."""
        if (key := (masks.record.name, masks.state)) not in self._shown:
            record = overview.record_now(self.folder.path, masks)
            self._shown[key] = record.shown(identify=self.identify)
        return self._shown[key]


def _stamp(path: Path) -> list[int | None]:
    """Return times that change with any record: files are replaced by renaming them."""
    return [changed_at(path / name) for name in (REPORTS, f"{HIDDEN}/records", EVALUATION)]


def changed_at(path: Path | str) -> int | None:
    """Return when a file or a folder last changed, or None if it is not there."""
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None
