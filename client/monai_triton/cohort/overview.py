"""Writes the files that cover all of a folder's cases: the table, the page and the provenance."""

import threading
import time
from collections.abc import Callable, Container
from pathlib import Path

from monai_triton.cohort import edits
from monai_triton.cohort.record.added import adopt_table, is_identified, write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.page import render_page
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.ranking import ranked
from monai_triton.cohort.record.records import Record, in_cohort
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.record.verdicts import review_statuses
from monai_triton.core.report import warning
from monai_triton.core.summary import some
from monai_triton.formats.outputs.ours import EVALUATION, PAGE, PROVENANCE

_RETRY_S = 2.0


def publish(
    folder: Folder, *, identify: bool, checked: Container[str] = (), with_provenance: bool = True
) -> list[str]:
    """Write the three files, and return the notices that the page begins with.

    `checked` has the stems whose records are known to fit their mask files.
    """
    records = {
        stem: record if stem in checked else record_now(folder.path, folder.masks(stem))
        for stem, record in folder.all_records.items()
    }
    write_table(folder, records, identify)
    provenance, scores = Provenance.of(records), StoredScores.read(folder)
    if with_provenance:
        folder.shared.publish(PROVENANCE, provenance.render())
    notices = [provenance.mixed] if provenance.mixed else []
    if outdated := scores.outdated(folder):
        notices.append(f"{EVALUATION} is older than {some(outdated)}; run evaluate again")
    left = [f"withdrawn, and not shown: {some(provenance.withdrawn)}"] * bool(provenance.withdrawn)
    shown = {stem: record.shown(identify=identify) for stem, record in in_cohort(records).items()}
    cases = ranked(shown, review_statuses(folder), scores, set(outdated))
    page = render_page(folder, cases, notices + left, scores.html, identify=identify)
    folder.shared.publish(PAGE, page)
    return notices


def refresh(folder: Folder) -> None:
    """Take up any correction or verdict, for a command that segments nothing."""
    adopt_table(folder)
    edited = edits.take_edits(folder)
    publish(folder, identify=is_identified(folder), with_provenance=edited)


def record_now(path: Path, masks: MaskFiles) -> Record:
    """Return the masks' record, flagged if they have changed, and with any edit's measures."""
    record, changed = masks.record, masks.changed
    measured = edits.measured_now(path, masks) if changed else None
    if measured and measured != record.report:
        message = "its other files do not have the edit yet; run its scan again"
        return record.replace(report=measured, outdated=record.outdated or message)
    if (report := record.report) and record.has_result and (changed or not masks.sha256):
        state = f"{' and '.join(changed)} changed" if changed else "its mask is gone"
        edited = [warning("edited", f"{name} was edited, and is kept") for name in changed]
        record = record.replace(
            report=report | {"warnings": [*report["warnings"], *edited]},
            outdated=f"{state} after these measures were taken; run its scan again",
        )
    if changed and not (measured or record.error):
        error = f"{some(changed)} cannot be measured; run its scan again to see why"
        return record.replace(error=error)
    return record


class BackgroundWriter:
    """Calls `write` in a thread whenever it is asked to, since a large table takes a while.

    After a write it rests `rest_factor` times as long as that took. A write that fails, as while a
    spreadsheet holds the table, is tried again.
    """

    def __init__(self, write: Callable[[], None], rest_factor: float) -> None:
        self._write, self._rest_factor = write, rest_factor
        self._asked, self._stopped = threading.Event(), threading.Event()
        self.error: BaseException | None = None  # of the last write
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def ask(self) -> None:
        """Ask for a write, and return at once."""
        self._asked.set()

    def stop(self) -> None:
        """Wait for any write that has begun. The last write is left to the caller."""
        self._stopped.set()
        self._asked.set()
        self._thread.join()

    def _run(self) -> None:
        while self._asked.wait() and not self._stopped.is_set():
            self._asked.clear()
            started = time.monotonic()
            try:
                self._write()
                self.error, rest_s = None, self._rest_factor * (time.monotonic() - started)
            except BaseException as error:
                self.error, rest_s = error, _RETRY_S
                self.ask()
            if self._stopped.wait(rest_s):
                return
