"""Carries verdicts and edits into results.csv and index.html, in a thread: large ones take a while."""

import os
import threading
import time
from collections.abc import Callable
from pathlib import Path

from monai_triton.cohort import edits, overview
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.folder.model_masks import models_masks
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.core.errors import cause_of
from monai_triton.formats.outputs.ours import TABLE, VERDICTS

_REST_FACTOR = 5  # so that it takes no more than a sixth of the time
_RETRY_S = 2.0


class TableKeeper:
    """While a run holds the folder, or a spreadsheet the table, it tries again."""

    def __init__(self, path: Path, tell: Callable[[str], None]) -> None:
        self._path, self._tell = path, tell
        self.problem: str | None = None
        self.notices: list[str] = []  # the last that a write gave
        self._behind, self._closed = False, threading.Event()
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._keep, daemon=True)
        self._thread.start()

    def update(self) -> None:
        """Returns at once."""
        self._behind = True
        self._woken.set()

    def close(self) -> None:
        """With one last try."""
        self._closed.set()
        self._woken.set()
        self._thread.join()
        if self._behind:
            self._write()
        if self.problem:
            self._tell(self.problem)

    def _keep(self) -> None:
        while self._woken.wait() and not self._closed.is_set():
            self._woken.clear()
            started = time.monotonic()
            self._write()
            rest_s = _RETRY_S if self.problem else _REST_FACTOR * (time.monotonic() - started)
            if self._closed.wait(rest_s):
                return

    def _has_news(self) -> bool:
        if (self._path / VERDICTS).exists():
            return True
        folder = Folder.read(self._path)
        # The copies that 0.2.0 did not keep must be made before the reviewer corrects a mask.
        own = (s for s, r in folder.records.items() if r.digests and not r.unedited)
        uncopied, scores = (
            not all(models_masks(self._path, s) for s in own),
            StoredScores.read(folder),
        )
        if (uncopied or (scores and scores.outdated(folder))) and os.access(self._path, os.W_OK):
            return True
        return any(edits.has_changed(folder, stem) for stem in folder.records)

    def _write(self) -> None:
        self._behind = False
        try:
            if not self._has_news():  # a folder that is only looked at may be read-only
                return
            with Folder(self._path, briefly=True) as folder:
                overview.refresh(folder)
        except Exception as error:
            self.problem = f"the verdicts are saved, but not yet in {TABLE}: {cause_of(error)}"
            self.update()
            return
        self.problem = None
        for notice in (told := folder.all_notices()):
            if notice not in self.notices:
                self._tell(notice)
        self.notices = told or self.notices
