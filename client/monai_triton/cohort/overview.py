"""The files that speak of all scans: the table, the page and the provenance."""

from collections.abc import Container, Mapping
from itertools import chain
from pathlib import Path

from monai_triton.cohort import edits
from monai_triton.cohort.record.added import is_identified, write_table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.page import render_first_page, render_page
from monai_triton.cohort.record.provenance import Provenance
from monai_triton.cohort.record.ranking import dice_now
from monai_triton.cohort.record.records import Record, in_cohort
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.record.table import further_columns, tables_ever_written
from monai_triton.cohort.record.verdicts import judgements
from monai_triton.core.report import warning
from monai_triton.core.summary import some
from monai_triton.formats.outputs.ours import EVALUATION, PAGE, PROVENANCE, TABLE


def recognise(folder: Folder) -> None:
    """Before any record changes: learn whether files that have no digest are ours."""
    records, both = folder.records, (False, True)
    folder.shared.recognise(
        TABLE, (t for i in both for t in tables_ever_written(records, {}, identify=i))
    )
    for i in both:  # the folder was copied without its hidden files
        if not folder.shared.has_published(TABLE) and (folder.path / TABLE).exists():
            further = further_columns(records, judgements(folder), identify=i)
            folder.shared.recognise(
                TABLE, tables_ever_written(records, further, identify=i), list(further)
            )
    first = (render_first_page(folder, identify=i, brief=b) for b in both for i in both)
    folder.shared.recognise(PAGE, chain(first, (_page(folder, records, i)[0] for i in both)))
    folder.shared.recognise(PROVENANCE, (Provenance.of(own).render() for own in [records]))


def publish(folder: Folder, *, identify: bool, checked: Container[str] = ()) -> None:
    """Write all three. `checked` are the stems whose records are known to fit their files."""
    records = as_on_disk(folder, checked)
    write_table(folder, records, identify)
    folder.shared.publish(PROVENANCE, Provenance.of(records).render())
    page, notices = _page(folder, records, identify)
    folder.shared.publish(PAGE, page)
    folder.notices += notices


def refresh(folder: Folder) -> None:
    """Take up any edit or verdict, for a command that changes no record of its own."""
    recognise(folder)
    edited = edits.take_edits(folder)
    records, identify = as_on_disk(folder), is_identified(folder)
    write_table(folder, records, identify)
    if edited:
        folder.shared.publish(PROVENANCE, Provenance.of(records).render())
    folder.shared.publish(PAGE, _page(folder, records, identify)[0])


def _page(folder: Folder, records: Mapping[str, Record], identify: bool) -> tuple[bytes, list[str]]:
    """With the notices at its top."""
    provenance, scores = Provenance.of(records), StoredScores.read(folder)
    records, notices = in_cohort(records), [provenance.mixed] if provenance.mixed else []
    if outdated := scores and scores.outdated(folder):
        notices.append(f"{EVALUATION} is older than {some(outdated)}; run evaluate again")
    dice, html = dice_now(scores, records, folder.masks), scores.html if scores else ""
    left = [f"withdrawn, and not shown: {some(provenance.withdrawn)}"] * bool(provenance.withdrawn)
    page = render_page(
        folder, records, dice, identify=identify, notices=notices + left, scores_html=html
    )
    return page, notices


def as_on_disk(folder: Folder, checked: Container[str] = ()) -> dict[str, Record]:
    """The records, each as `record_now` gives it."""
    return {
        stem: record if stem in checked else record_now(folder.path, folder.masks(stem))
        for stem, record in folder.all_records.items()
    }


def record_now(path: Path, masks: MaskFiles) -> Record:
    """Their record, with the measures of any edit that is not recorded, and a flag for it."""
    record = masks.record
    if not masks.changed:
        return _flagged(masks)
    now = edits.measured_now(path, masks)
    if now and now != record.report:
        message = "its other files do not have the edit yet; run its scan again"
        return record.replace(report=now, outdated=record.outdated or message)
    if now or record.error:
        return _flagged(masks)
    error = f"{some(masks.changed)} cannot be measured; run its scan again to see why"
    return _flagged(masks).replace(error=error)


def _flagged(masks: MaskFiles) -> Record:
    """Their record, with a warning if it no longer fits them."""
    record, changed = masks.record, masks.changed
    if not (report := record.report) or not record.has_result or (masks.sha256 and not changed):
        return record
    state = f"{' and '.join(changed)} changed" if changed else "its mask is gone"
    message = f"{state} after these measures were taken; run its scan again"
    edited = [warning("edited", f"{name} was edited, and is kept") for name in changed]
    report = report | {"warnings": [*report["warnings"], *edited]}
    return record.replace(report=report, outdated=message)
