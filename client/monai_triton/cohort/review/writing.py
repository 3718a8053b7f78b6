"""Keeps the table, the overview page and the provenance in step with a review."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path

from monai_triton.cohort import edits, overview
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import models_masks
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.review.strokes import DRAFTS
from monai_triton.core.errors import cause_of
from monai_triton.formats.outputs.ours import TABLE, VERDICTS

_REST_FACTOR = 5  # so that writing the table takes no more than a sixth of the time


class TableWriter:
    """Writes those files in the background. `tell` gets each new notice."""

    def __init__(self, path: Path, tell: Callable[[str], None]) -> None:
        self._path, self._tell = path, tell
        self._provenance_is_old = _may_have_unlisted_edit(path)
        self._notices: list[str] = []  # the last that writing gave
        self._background = overview.BackgroundWriter(self._write, _REST_FACTOR)

    @property
    def notices(self) -> list[str]:
        """What the user should know of the last write."""
        error = self._background.error
        return [_not_in_table(error), *self._notices] if error else self._notices

    def ask(self) -> None:
        """Ask for a write, and return at once."""
        self._background.ask()

    def write_edit(self, folder: Folder) -> None:
        """Write at once, for a caller that has entered the folder and saved a mask there."""
        self._provenance_is_old = True
        with contextlib.suppress(Exception):  # the background tries again, and says what fails
            self._publish(folder)
        self.ask()

    def close(self) -> None:
        """Write a last time, since a spreadsheet may have saved an older table."""
        self._background.stop()
        try:
            self._write()
        except Exception as error:
            self._tell(_not_in_table(error))

    def _write(self) -> None:
        if _has_news(self._path):  # a folder that is only looked at may be read-only
            with Folder(self._path, briefly=True) as folder:
                self._publish(folder)

    def _publish(self, folder: Folder) -> None:
        overview.refresh(folder, edited=self._provenance_is_old)
        self._provenance_is_old = False
        for notice in (notices := folder.all_notices()):
            if notice not in self._notices:
                self._tell(notice)
        self._notices = notices or self._notices


def _may_have_unlisted_edit(path: Path) -> bool:
    """Where strokes were drawn, a save may have been killed before the shared files had it."""
    return (path / DRAFTS).exists()


def _has_news(path: Path) -> bool:
    """Return whether the review has anything to write into the folder."""
    if (path / VERDICTS).exists() or _may_have_unlisted_edit(path):
        return True
    folder = Folder.read(path, during_run=True)
    # The folder needs a copy of the model's mask before the reviewer corrects that mask.
    unedited = (s for s, record in folder.records.items() if record.digests and not record.unedited)
    lacks_copy = not all(models_masks(path, stem) for stem in unedited)
    if (lacks_copy or StoredScores.read(folder).outdated(folder)) and os.access(path, os.W_OK):
        return True
    return any(edits.has_changed(folder, stem) for stem in folder.records)


def _not_in_table(error: BaseException) -> str:
    return f"the verdicts and edits are saved, but not yet in {TABLE}: {cause_of(error)}"
