"""The cases of a results folder, with their masks as they are now. Nothing in the folder changes."""

from collections.abc import Iterable
from concurrent.futures import Executor
from functools import partial
from pathlib import Path

from monai_triton.cohort.measuring.cases import (
    CaseMask,
    CaseSource,
    MaskLabel,
    check_names,
    models_with,
)
from monai_triton.cohort.measuring.options import MeasureOptions
from monai_triton.cohort.measuring.runs import AxialGrid
from monai_triton.cohort.overview import record_now
from monai_triton.cohort.record import table
from monai_triton.cohort.record.added import is_identified, read_added
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import has_several_models, in_cohort
from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.verdicts import review_statuses
from monai_triton.cohort.steps.withdraw import as_now_listed
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.errors import MonaiTritonError, OutputError, ScanError, cause_of
from monai_triton.core.report import cut_by_crop
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.finding.manifest.sheet import SheetError
from monai_triton.formats.outputs.ours import TABLE


def from_results(folder: Folder, options: MeasureOptions) -> CaseSource:
    """Return the folder's cases. Raises `ValueError` for a model or a label that it lacks."""
    records, identify = (
        in_cohort(folder.all_records | as_now_listed(folder)[1]),
        is_identified(folder),
    )
    if not records:
        raise OutputError(f"every case of {folder.path} is withdrawn")
    needed = _needed(folder, records, options)
    others = (stem for stem, record in records.items() if record.model.name not in needed)
    unread = {stem: folder.masks(stem).identity() for stem in others}
    records = {stem: record for stem, record in records.items() if record.model.name in needed}
    notices: list[str] = []
    added = _added_columns(folder, notices)
    columns = table.further_columns(
        records, review_statuses(folder), identify=identify, added=added
    )
    for name, cells in added.items():
        columns[table.unused(name, columns)] = cells
    sources = (record.relocated(folder.path, record.source) for record in records.values())
    private = [folder.path / TABLE, *(Path(source) for source in sources if source)]
    read = partial(_read, folder, has_several_models(folder.records.values()))
    return CaseSource(records, read, lambda _: columns, identify, private, notices, unread)


def _needed(folder: Folder, records: dict[str, Record], options: MeasureOptions) -> set[str]:
    """Return the models that are measured, and those that give a level."""
    labels = _labels(records.values())
    if unknown := [name for name in options.models if name not in labels]:
        raise ValueError(f"the results have no model {unknown[0]!r}, only {some([*labels], 8)}")
    try:
        check_names(options, labels)
    except ValueError:  # a correction that no run has seen may have added the label
        labels = _labels(record_now(folder.path, folder.masks(stem)) for stem in records)
        check_names(options, labels)
    needed = set(options.models or labels)
    for level in options.levels:
        if len(having := models_with(level, labels)) > 1:
            raise ValueError(
                f"{' and '.join(having)} each have a label {level}; say whose gives the level, as "
                f"in {having[0]}:{level}"
            )
        needed.update(having)
    return needed


def _labels(records: Iterable[Record]) -> dict[str, set[MaskLabel]]:
    labels: dict[str, set[MaskLabel]] = {}
    for record in records:
        entries = record.report["labels"] if record.report else []
        own = labels.setdefault(record.model.name, set())
        own.update(MaskLabel(entry["name"], entry["value"], None) for entry in entries)
    return labels


def _added_columns(folder: Folder, notices: list[str]) -> table.CaseColumns:
    """Return the columns that the user added to results.csv, if each has one value for a case."""
    try:
        added = read_added(folder, {})
    except (OSError, SheetError) as error:
        notices.append(f"your columns in {folder.path / TABLE} are left out, because {error}")
        return {}
    columns: table.CaseColumns = {}
    cases = folder.cases().values()
    for index, name in enumerate(added.names):
        cells = [
            {row[index] for r in case for row in added.cells.get(r.name, {}).values()} - {""}
            for case in cases
        ]
        if any(len(values) > 1 for values in cells):
            notices.append(f"your column {name!r} differs between a case's labels, and is left out")
        else:
            pairs = zip(cases, cells, strict=True)
            own = {
                record.name: value for case, values in pairs for value in values for record in case
            }
            columns[table.unused(name, columns)] = own
    if added.strays:
        notices.append(
            f"your cells in {added.strays} row(s) of {TABLE} fit no case, and are left out"
        )
    return columns


def _read(folder: Folder, several: bool, records: list[Record], pool: Executor) -> list[CaseMask]:
    masks, scans = [], dict[str, Scan]()  # by checksum, so that all the models share one reading
    for record in records:
        files = MaskFiles(folder.path, record)
        mask = CaseMask(record, record.model.name * several, files.identity())
        mask.warnings = [entry["code"] for entry in record.warnings]
        try:
            _fill(mask, StoredCase(folder.path, files, scans.get(record.scan_checksum or "")), pool)
        except (MonaiTritonError, MemoryError) as error:
            mask.error, mask.labels, mask.grid, mask.scan = cause_of(error), [], None, None
        if mask.scan and record.scan_checksum:
            scans[record.scan_checksum] = mask.scan
        masks.append(mask)
    return masks


def _fill(mask: CaseMask, case: StoredCase, pool: Executor) -> None:
    record = case.record
    if record.outdated:
        raise ScanError(f"{record.outdated}; run segment again", "outdated")
    if record.is_withheld or not record.has_result:
        raise ScanError(record.error or "it has no mask; run segment again", "no_mask")
    reading = pool.submit(lambda: case.scan)
    if case.mask_needs_scan:
        reading.exception()  # wait, or the scan would be read twice
    try:
        stored = case.mask
    finally:  # the scan's fault comes first, since it may be the cause of the mask's
        missing = reading.exception()
        is_absent = isinstance(missing, ScanError) and missing.code == "no_scan"
        cure = "" if "://" in record.source else ". If you have moved it, run segment on it again"
        if missing and not is_absent:
            raise missing
        if missing and record.is_unverified:  # only its scan can verify it
            raise ScanError(f"{missing}{cure}", "no_scan")
    if missing:
        mask.error = f"{missing}; only its shapes were measured{cure}"
    else:
        mask.scan = case.scan
    grid = mask.scan or case.grid
    assert grid.affine is not None
    if case.doubts and stored.report != record.report:  # either the mask or the scan is another
        raise ScanError(case.doubts[0], "changed")
    mask.grid = AxialGrid(grid.shape, grid.affine, picture=record.is_picture or grid.picture)
    runs = [mask.grid.runs_by_value(channel) for channel in case.exact_mask(corrected=True)]
    for entry in stored.labels:
        own = runs[entry["channel"]].get(entry["value"])
        known = bool(own) or entry["volume_ml"] is not None or record.is_picture
        cut = cut_by_crop(entry["name"]) in stored.report["warnings"]
        mask.labels.append(MaskLabel(entry["name"], entry["value"], own, known, cut))
    mask.seen, mask.record = stored.identity, record.replace(report=stored.report)
    mask.warnings = [entry["code"] for entry in stored.report["warnings"]]
