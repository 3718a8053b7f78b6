"""One run of `measure`: it takes the cases in turn, and keeps only one of them in memory."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from monai_triton.allowance import usable_cores
from monai_triton.cohort import edits
from monai_triton.cohort.measured import StoredMeasures
from monai_triton.cohort.measuring import meshing, publishing
from monai_triton.cohort.measuring.cases import CaseMask, CaseSource, MaskLabel, check_names
from monai_triton.cohort.measuring.elsewhere import from_elsewhere
from monai_triton.cohort.measuring.options import MeasureOptions
from monai_triton.cohort.measuring.results import from_results
from monai_triton.cohort.measuring.rows import NOT_HOUNSFIELD, Cells, Level, Measurer
from monai_triton.cohort.measuring.tables import MaskRows, Tables
from monai_triton.cohort.memory.manifest import manifest_for
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record
from monai_triton.core.errors import MonaiTritonError, OutputError, cause_of
from monai_triton.core.summary import some
from monai_triton.counting import counted
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.manifest.columns import parse_layout
from monai_triton.finding.names import hide
from monai_triton.finding.selection import parse_rules
from monai_triton.formats.kinds import STL
from monai_triton.formats.outputs.ours import HIDDEN

_MOST_THREADS = 8
_NOTICES = {  # by the code of each warning that only `measure` gives
    "level_absent": "a level's label is absent, so the areas there are left empty",
    "level_cut": "a level's label is cut by the scan's edge, so the areas there are left empty",
    "level_split": "a level's label lies in several places, so the areas there are left empty",
    "not_finite": "some voxels are NaN or infinite, and count in no intensity",
}


@dataclass
class Measured:
    """What came of a run."""

    folder: Path
    tables: list[str] = field(default_factory=list)
    cases: int = 0  # that have any measure
    errors: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    rows: list[Cells] = field(default_factory=list)  # of measures.csv, if they were asked for


class Asked(NamedTuple):
    """What is to be measured, and where the tables go, as the user has given it."""

    results: Path | None
    manifest: Path | None
    out: Path | None
    scans: list[str]
    pattern: str | None  # of the scans' masks
    series: list[str]
    columns: Sequence[str]  # as `--column` takes them
    sheet: str | None
    identify: bool


def measure_all(asked: Asked, options: MeasureOptions, with_rows: bool = False) -> Measured:
    """Measure a results folder, or scans with masks from elsewhere."""
    results, out = asked.results, asked.out
    if out and out.suffix.lower() in (".csv", ".xlsx") and not out.is_dir():
        raise ValueError(f"-o names the folder for the tables, and {out} looks like a file")
    if results is None:
        source = _elsewhere(asked, options)
    elif any(
        (asked.scans, asked.manifest, asked.pattern, asked.series, asked.columns, asked.sheet)
    ):
        raise ValueError("a results folder knows its scans and masks, so give no others with it")
    else:
        source = from_results(Folder.read(results), options)  # so that no other folder is changed
    if asked.identify and not source.identify:
        raise ValueError(f"{results} does not name its patients; run segment --identify first")
    if results and (out is None or (out.exists() and out.samefile(results))):
        if not all(os.access(p, os.W_OK) for p in (results, results / HIDDEN) if p.exists()):
            raise OutputError(f"{results} cannot be written; pass -o FOLDER for the measures")
        with Folder(results) as folder:
            behind = publishing.catch_up(folder, meshes=options.meshes)
            run = _Run(from_results(folder, options), options, folder, in_results=True)
            done = run.to_the_end(with_rows)
            publishing.tell_results(folder, run.records, behind=behind)
    else:
        assert out
        with publishing.other_folder(out, source.private) as folder:
            done = _Run(source, options, folder).to_the_end(with_rows)
    return replace(done, notices=[*done.notices, *folder.all_notices()])


def _elsewhere(asked: Asked, options: MeasureOptions) -> CaseSource:
    if not (asked.manifest or (asked.scans and asked.pattern)):
        raise ValueError("give one results folder, a --manifest, or scans with --masks")
    if asked.out is None:
        raise ValueError("say where the measures go, with -o")
    if options.models:
        raise ValueError("only a results folder has models to choose from")
    # To a manifest, a case's mask is its reference.
    columns = [re.sub(r"(?i)^\s*mask\s*=", "reference=", text) for text in asked.columns]
    manifest = manifest_for(None, asked.manifest, parse_layout(columns, asked.sheet))
    inputs = Inputs(asked.scans, [], parse_rules(asked.series), manifest=manifest)
    return from_elsewhere(inputs, asked.pattern, options.accept, identify=asked.identify)


class _Run:
    def __init__(
        self, source: CaseSource, options: MeasureOptions, folder: Folder, in_results: bool = False
    ) -> None:
        self._source, self._options, self._folder = source, options, folder
        self._in_results, self._done = in_results, Measured(folder.path)
        self.records: dict[str, Record] = {}
        self._seen = dict(source.unread)
        self._labels: dict[str, set[MaskLabel]] = {}  # by model, all that any mask had
        self._noticed: dict[str, dict[str, None]] = defaultdict(dict)  # the cases, by notice
        self._meshes: list[str] = []
        self._resampled = 0  # scans

    def to_the_end(self, with_rows: bool) -> Measured:
        """Measure each case, and publish the tables."""
        source, options, done = self._source, self._options, self._done
        cases = source.cases()
        pool = ThreadPoolExecutor(max(2, min(usable_cores(), _MOST_THREADS)))
        with publishing.workplace(self._folder) as work:
            tables = Tables(work, options, identify=source.identify)
            try:
                for records in counted("Measuring", cases, len(cases)):
                    if rows := self._case(records, pool, work):
                        tables.add(rows)
            finally:
                pool.shutdown(cancel_futures=True)
            check_names(options, self._labels)
            done.tables = tables.write(known := source.columns(self.records))
            done.rows = list(tables.rows(known)) if with_rows else []
            methods = " ".join(options.methods(self._resampled))
            record = StoredMeasures(methods=methods, identified=source.identify, seen=self._seen)
            publishing.publish(self._folder, work, [*done.tables, *self._meshes], record)
        noticed = (f"{some([*cases], 6)}: {notice}" for notice, cases in self._noticed.items())
        return replace(done, notices=[*source.notices, *noticed])

    def _case(self, records: list[Record], pool: Executor, work: Path) -> list[MaskRows]:
        masks, models = self._source.read(records, pool), self._options.models
        for mask in masks:
            self.records[mask.record.name] = mask.record
            self._seen |= {mask.record.name: mask.seen} if mask.seen else {}
            labels = self._labels.setdefault(mask.record.model.name, set())
            labels.update(MaskLabel(label.name, label.value, None) for label in mask.labels)
        wanted = [mask for mask in masks if not models or mask.record.model.name in models]
        rows = [self._rows(mask, masks, pool, work) for mask in wanted]
        self._done.cases += any(mask.grid for mask in wanted)
        self._resampled += any(mask.grid and "resampled_grid" in mask.warnings for mask in wanted)
        # A model that has none of the chosen labels gets no row, but every case does.
        return [own for own in rows if own.labels or own.error] or rows[:1]

    def _rows(self, mask: CaseMask, others: list[CaseMask], pool: Executor, work: Path) -> MaskRows:
        options, identify = self._options, self._source.identify
        record = mask.record.shown(identify=identify)
        aliases = {} if identify else mask.record.aliases
        rows = MaskRows(record, mask.model, warnings=list(mask.warnings), error=mask.error)
        chosen = [label for label in mask.labels if label.is_among(options.labels)]
        try:
            if mask.grid:
                self._measure(mask, chosen, others, pool, rows)
            if mask.grid and options.meshes:
                self._add_meshes(mask, chosen, pool, work)
        except (MonaiTritonError, MemoryError) as failure:
            rows.error = rows.error or "it has no meshes: " * bool(rows.labels) + cause_of(failure)
        rows.error = rows.error and hide(rows.error, aliases)
        for own in rows.labels:
            error = own.label.error and hide(own.label.error, aliases)
            own.label = replace(own.label, runs=None, error=error)
        for error in filter(None, (rows.error, *(own.label.error for own in rows.labels))):
            self._done.errors.append(": ".join(filter(None, (record.case_name, mask.model, error))))
        return rows

    def _measure(
        self,
        mask: CaseMask,
        chosen: list[MaskLabel],
        others: list[CaseMask],
        pool: Executor,
        rows: MaskRows,
    ) -> None:
        assert mask.grid
        levels = {name: Level.of(name, others, mask.grid) for name in self._options.levels}
        measurer = Measurer(mask, self._options, levels)
        rows.labels = list(pool.map(measurer, chosen))
        rows.absent = measurer(MaskLabel("", None, None)).cells if mask.is_numbered else {}
        rows.channels = mask.scan.channels if mask.scan else 1
        rows.tilt_deg = round(mask.grid.tilt_deg, 1) if mask.grid.has_slices else None
        rows.levels = {name: level.slice for name, level in levels.items()}
        rows.warnings += (problems := [e.problem for e in levels.values() if e.problem])
        problems += ["not_finite"] * any(label.not_finite for label in rows.labels)
        notices = [_NOTICES[code] for code in problems]
        if measurer.not_hounsfield:
            rows.warnings.append(NOT_HOUNSFIELD)
            notices.append(
                f"the ranges of HU are left empty, since {measurer.not_hounsfield}. If you know "
                f"better, pass --accept {NOT_HOUNSFIELD}"
            )
        for notice in notices:
            self._noticed[notice][mask.record.case_name] = None

    def _add_meshes(
        self, mask: CaseMask, chosen: list[MaskLabel], pool: Executor, work: Path
    ) -> None:
        if self._in_results:  # through the record, so that they follow later corrections
            if problem := edits.take(self._folder, mask.record.name, [STL]):
                raise OutputError(problem)
            return
        for name, content in meshing.meshes_of(mask, chosen, pool):
            (work / name).parent.mkdir(exist_ok=True)
            (work / name).write_bytes(content)
            self._meshes.append(name)
