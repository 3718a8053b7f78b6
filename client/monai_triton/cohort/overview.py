"""Writes the files that cover all of a folder's cases: the table, the page and the provenance."""

import base64
import io
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.cohort import edits, merged
from monai_triton.cohort.measured import follow_identify
from monai_triton.cohort.record.added import adopt_table, is_identified, write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import in_cohort
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.merges import MergeOrder
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.ranking import KINDS, ranked
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.record.verdicts import review_statuses
from monai_triton.core.report import warning
from monai_triton.core.summary import some, summary
from monai_triton.formats.outputs.ours import EVALUATION, MEASURES, PAGE, PROVENANCE

if TYPE_CHECKING:
    import jinja2

_RETRY_S = 2.0


def publish(
    folder: Folder,
    *,
    identify: bool,
    with_provenance: bool = True,
    keep_merged: bool = False,
) -> list[str]:
    """Write the three files, and return the notices that the page begins with.

    Each mask is looked at anew, since it may have been edited during a long run. Only another job's
    masks are not, since they may be newer than their records. Outdated merged masks
    are removed, unless `keep_merged`.
    """
    if not keep_merged:
        merged.drop_outdated(folder)
    records = dict(folder.all_records)
    for stem in [s for s in records if not folder.roster.is_busy(s)]:
        records[stem] = record_now(folder.path, folder.masks(stem))
    write_table(folder, records, identify)
    measured = follow_identify(folder, identify=identify)
    provenance = Provenance(records, MergeOrder.read(folder.path).models, measured.said(folder))
    scores = StoredScores.read(folder)
    if with_provenance:
        folder.shared.publish(PROVENANCE, provenance.render())
    notices = [provenance.mixed] if provenance.mixed else []
    if outdated := scores.outdated(folder):
        notices.append(f"{EVALUATION} is older than {some(outdated)}; run evaluate again")
    if remeasure := measured.outdated(folder):
        notices.append(f"{MEASURES} is older than {some(remeasure)}; run measure again")
    withdrawn = provenance.cases["withdrawn"]
    left = [f"withdrawn, and not shown: {some(withdrawn)}"] * bool(withdrawn)
    shown = {stem: record.shown(identify=identify) for stem, record in in_cohort(records).items()}
    cases = ranked(shown, review_statuses(folder), scores, set(outdated))
    counts = Counter(case.kinds[0] for case in cases.values())
    pieces = template("page.html").generate(
        cases=cases.values(),
        scans=len({record.case_stem for record in shown.values()}),
        counts={kind: counts[kind] for kind in KINDS if counts[kind]},
        verdicts=Counter(str(case.review) for case in cases.values() if case.review.verdict),
        models=_models(shown.values()),
        notices=notices + left,
        scores_html=scores.html,
        identify=identify,
        summary=summary,
        jpeg_base64=partial(_jpeg_base64, folder),
    )
    page = io.BytesIO()  # piece by piece, since a large cohort's thumbnails take much memory
    page.writelines(piece.encode(errors="backslashreplace") for piece in pieces)
    folder.shared.publish(PAGE, page.getvalue())
    return notices


def _jpeg_base64(folder: Folder, record: Record) -> str:
    file = folder.thumbnail(record.name)
    # A thumbnail gives the volume too, so it is withheld with the measures.
    shown = record.has_result and not record.is_withheld and file.exists()
    return base64.b64encode(file.read_bytes() if shown else b"").decode()


def _models(records: Iterable[Record]) -> list[str]:
    """Name each model. The page warns of the demo network here, and not at each scan."""
    models = set()
    for record in records:
        if report := record.report:
            demo = [w["message"] for w in record.warnings if w["code"] == "demo_weights"]
            weights = "; ".join([report["weights"]["source"], *demo])
            models.add(f"{report['model']} v{report['model_version']} ({weights})")
    return sorted(models)


@cache
def template(name: str) -> "jinja2.Template":
    """Return an HTML template of this package, which escapes what is filled in."""
    import jinja2  # here, so that `-o FILE` does not wait for it

    loader = jinja2.PackageLoader("monai_triton.cohort", "")
    return jinja2.Environment(loader=loader, autoescape=True).get_template(name)


def refresh(folder: Folder, *, edited: bool = False) -> None:
    """Take up any correction or verdict, for a command that segments nothing.

    With `edited`, a correction was recorded since the provenance was written.
    """
    adopt_table(folder)
    edited, identify = edits.take_edits(folder) or edited, is_identified(folder)
    merged.follow(folder, identify=identify)
    publish(folder, identify=identify, with_provenance=edited)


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
