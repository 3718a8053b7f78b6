"""Scans with masks that another program or a person has made."""

import os
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from pathlib import Path

from monai_triton.cohort.measuring.cases import CaseMask, CaseSource, MaskLabel
from monai_triton.cohort.measuring.runs import AxialGrid, Runs
from monai_triton.cohort.record.masks import MaskIdentity
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.scores import reference_digest
from monai_triton.cohort.record.table import further_columns
from monai_triton.cohort.steps.find import stem_for
from monai_triton.cohort.stored import LIMITS
from monai_triton.core.errors import MonaiTritonError, ScanError, cause_of
from monai_triton.core.findings import refuse
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.finding.channels import FIRST
from monai_triton.finding.discovery import OURS
from monai_triton.finding.found import FoundScan, ManifestCase
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.manifest.columns import REFERENCE
from monai_triton.finding.manifest.lists import located
from monai_triton.finding.manifest.sheet import column_key
from monai_triton.finding.names import all_aliases, hide
from monai_triton.formats.drawn.paths import LABEL, reference_files
from monai_triton.formats.drawn.reading import only_region, read_drawing
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment
from monai_triton.formats.files import File, folded, reading

_CASE, _MASK = "{case}", "mask"
_Pairs = dict[str, tuple[FoundScan, str]]  # by stem, a scan and the path of its mask


def from_elsewhere(
    inputs: Inputs, pattern: str | None, accept: Sequence[str], *, identify: bool
) -> CaseSource:
    """Pair each scan with its mask, by a pattern or else by the manifest. No voxel is read."""
    findings = inputs.find(replace(LIMITS, min_depth=2))
    if all(scan.error for scan in findings.scans):  # pictures beside a study are none of its scans
        flat = inputs.find(LIMITS)
        findings = findings if all(scan.error for scan in flat.scans) else flat
    pairs = _paired(findings.scans, pattern, identify)
    records = {stem: _record(stem, scan) for stem, (scan, _) in pairs.items()}
    masks = [file for _, path in pairs.values() for file in reference_files(path)]
    taken = {os.path.realpath(file) for file in masks}
    unread = (e for e in findings.not_read if e.reason != OURS)
    left = [f"{e.name} ({e.reason})" for e in unread if os.path.realpath(e.name) not in taken]
    notice = hide(f"not read: {some(left, 10)}", {} if identify else all_aliases(findings.scans))
    private = [*masks, *(path for scan, _ in pairs.values() for path in scan.paths)]
    columns = partial(further_columns, reviews=None, identify=identify)
    read = partial(_read, pairs, accept)
    return CaseSource(records, read, columns, identify, private, [notice] * bool(left))


def _paired(scans: list[FoundScan], pattern: str | None, identify: bool) -> _Pairs:
    paths = [_by_pattern(scan, pattern) if pattern else _as_stated(scan) for scan in scans]
    files = [reference_files(path) for path in paths]
    if not any(files):
        raise ScanError(
            f"no case has a mask at {pattern}; tried {some(paths, 2)}"
            if pattern
            else f"no case has a mask; name the manifest's column with --column {_MASK}=NAME, or pass --masks "
            f"'labels/{_CASE}.nii.gz'",
            "no_mask",
        )
    # A folder of scans may hold their masks too.
    masks = {os.path.realpath(file) for own in files for file in own}
    listed = zip(scans, paths, files, strict=True)
    kept = [(s, path) for s, path, own in listed if s.case or own or s.source not in masks]
    if pattern and _CASE not in pattern:
        kept = [(scan, path) for scan, path in kept if scan.case or scan.source not in masks]
        if len(kept) != 1:
            raise ValueError(f"the masks' pattern needs {_CASE}, as in 'labels/{_CASE}.nii.gz'")
    stems = [scan.stem if scan.case else stem_for(scan, identify) for scan, _ in kept]
    if repeated := [stem for stem, count in Counter(map(folded, stems)).items() if count > 1]:
        raise ScanError(
            f"several scans are called {some(repeated)}, so their masks cannot be told apart; "
            f"list them in a manifest with the columns case, image and {_MASK}",
            "parameter",
        )
    return dict(zip(stems, kept, strict=True))


def _by_pattern(scan: FoundScan, pattern: str) -> str:
    name = scan.case.name if scan.case else scan.stem
    paths = [
        os.path.expanduser(pattern).replace(_CASE, n) for n in (name, name.removesuffix(FIRST))
    ]
    return next(filter(reference_files, paths), paths[0])


def _as_stated(scan: FoundScan) -> str:
    """Return the path in the manifest's column `mask`, or in `reference` if it has no such column."""
    assert scan.case
    if (column := _mask_column(scan.case)) is None:
        return scan.case.reference or ""
    cell = scan.case.columns[column].strip('"')
    return cell and located(Path(scan.case.manifest), cell)


def _mask_column(case: ManifestCase) -> str | None:
    if REFERENCE in dict(case.layout.columns):  # the user has named the column
        return None
    return next((name for name in case.columns if column_key(name) == _MASK), None)


def _record(stem: str, scan: FoundScan) -> Record:
    """Return a record that is never stored. It names the case as a results folder would."""
    if case := scan.case:
        columns = {name: cell for name, cell in case.columns.items() if name != _mask_column(case)}
        scan = replace(scan, case=replace(case, columns=columns))
    return Record.of(scan, stem)


def _read(
    pairs: _Pairs, accept: Sequence[str], records: list[Record], pool: Executor
) -> list[CaseMask]:
    (record,) = records
    (found, path), mask = pairs[record.name], CaseMask(record)
    digests = {_MASK: reference_digest(path) or ""}
    mask.seen = MaskIdentity(mask_sha256=digests, mask_checksum=None, scan_checksum=found.stamp)
    try:
        scan = found.read(LIMITS)
        if source := getattr(scan, "source", None):  # only DICOM has one
            mask.record = record.replace(patient=source.patient)
        refuse(scan.warnings, accept)
        assert scan.affine is not None
        grid = AxialGrid(scan.shape, scan.affine, picture=scan.picture)
        mask.labels, mask.is_numbered = _labels(path, scan, grid, pool)
    except (MonaiTritonError, MemoryError) as error:
        mask.error = cause_of(error)
    else:
        mask.scan, mask.grid = scan, grid
        mask.warnings = [entry["code"] for entry in scan.warnings]
        mask.warnings += ["empty_mask"] * all(e.known and not e.runs for e in mask.labels)
    return [mask]


def _labels(path: str, scan: Scan, grid: AxialGrid, pool: Executor) -> tuple[list[MaskLabel], bool]:
    """Read one file of several labels, or a file for each. Also say whether it `is_numbered`."""
    if not (files := reference_files(path)):
        raise ScanError(f"its mask is missing: {path}" if path else "it has no mask", "no_mask")

    def of_one_label(name: str, file: File, drawing: Drawing | None = None) -> MaskLabel:
        try:
            region = only_region(file, drawing or read_drawing(file, scan, LIMITS))
        except ScanError as error:
            return MaskLabel(name, None, None, known=False, error=str(error))
        return MaskLabel(name, None, grid.runs_of(region) if region else None)

    if len(files) > 1 or (LABEL in path and not os.path.isfile(path)):
        return list(pool.map(of_one_label, files.values(), map(File, files))), False
    ((only, name),) = files.items()
    drawing = read_drawing(file := File(only), scan, LIMITS)
    # Alone in a folder, a file of one value may be all that is left of one for each label.
    if os.path.isdir(path) and len(drawing.segments) < 2 and not drawing.is_named:
        return [of_one_label(name, file, drawing)], False
    layers = [] if drawing.voxels is None else [*map(grid.runs_by_value, drawing.voxels)]
    with reading(file):
        labels = [
            _of_segment(segment, layers, grid)
            for segment in drawing.segments
            if not (segment.place and segment.place[0] == drawing.background)
            and not (segment.empty and segment.problem)  # it is a point, such as an isocentre
        ]
    return labels, len(layers) == 1 and not drawing.is_named


def _of_segment(segment: DrawnSegment, layers: list[dict[int, Runs]], grid: AxialGrid) -> MaskLabel:
    value = segment.number or (segment.place[1] if segment.place else None)
    name = segment.name or f"label {value}"
    try:
        segment.check()
    except ScanError as error:
        return MaskLabel(name, value, None, known=False, error=str(error))
    if segment.place:
        return MaskLabel(name, value, layers[segment.place[0]].get(segment.place[1]))
    region = segment.region()
    return MaskLabel(name, value, grid.runs_of(region) if region else None)
