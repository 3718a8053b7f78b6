"""The tables of measures. Rows wait on disk, since the columns are known only after the last case."""

import pickle
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from monai_triton.cohort.measuring.options import MeasureOptions, at
from monai_triton.cohort.measuring.rows import PLACE_COLUMNS, Cells, LabelRows
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.table import (
    CASE,
    PATIENT_COLUMNS,
    CaseColumns,
    ReviewCells,
    as_cell,
    as_csv,
    as_users_cell,
    identifying_cells,
    unused,
)
from monai_triton.formats.outputs.ours import MEASURES, PARTS, SLICES, WIDE

FORMAT_VERSION = 1
_SOURCE_COLUMNS = ("source", "study_uid", "series_uid", "series_description")
_TILT = "slice_tilt_deg"


@dataclass
class MaskRows:
    """All that was measured of one mask."""

    record: Record  # as it may be shown
    model: str  # its name, where there are several
    warnings: list[str]
    error: str | None
    labels: list[LabelRows] = field(default_factory=list)
    absent: Cells = field(default_factory=dict)  # those of any `label N` that it does not list
    channels: int = 1  # of the scan
    tilt_deg: float | None = None
    levels: dict[str, int | None] = field(default_factory=dict)  # each one's slice


class Tables:
    """Collects the cases' rows in a folder of its own, and then writes the tables there."""

    def __init__(self, folder: Path, options: MeasureOptions, *, identify: bool) -> None:
        self._folder, self._options, self._identify = folder, options, identify
        self._channels, self._cases = 1, 0
        self._prefixes: dict[tuple[str, str], None] = {}  # each model and label of the wide table
        self._models: dict[str, None] = {}

    def add(self, case: list[MaskRows]) -> None:
        """Keep one case's rows."""
        with (self._folder / "rows").open("ab") as file:
            pickle.dump(case, file)
        self._cases += 1
        for mask in case:
            self._channels = max(self._channels, mask.channels)
            self._models[mask.model] = None
            self._prefixes |= {(mask.model, name): None for name, _ in _named(mask)}

    def _stored(self) -> Iterator[list[MaskRows]]:
        with (self._folder / "rows").open("rb") as file:
            yield from (pickle.load(file) for _ in range(self._cases))

    def write(self, known: CaseColumns) -> list[str]:
        """Write the tables, and return their names. `known` has what else is known of the cases."""
        options, names = self._options, [MEASURES, WIDE]
        self._write(MEASURES, self.rows(known))
        self._write(WIDE, self._wide_rows(known))
        if options.parts:
            columns = ["part", *options.part_columns(self._channels), *PLACE_COLUMNS]
            self._write(PARTS, self._details("parts", columns), [*self._keys, *columns])
        if options.slices:
            columns = ["slice", "slice_s_mm", "voxels", *options.area_columns()]
            self._write(SLICES, self._details("slices", columns), [*self._keys, *columns])
        return names + [PARTS] * options.parts + [SLICES] * options.slices

    @property
    def _keys(self) -> list[str]:
        return [CASE, *["model"] * any(self._models), "label", "label_value"]

    def _write(self, name: str, rows: Iterable[Cells], header: Sequence[str] = ()) -> None:
        """Write rows that all have the same columns. A table that may have no row needs a `header`."""
        with (self._folder / name).open("wb") as file:
            file.write(as_csv([map(_cell, [*header, "format_version"])]) if header else b"")
            for row in rows:
                if not file.tell():
                    file.write(as_csv([map(_cell, row)]))
                file.write(as_csv([map(_cell, row.values())]))

    def rows(self, known: CaseColumns) -> Iterator[Cells]:
        """Yield the rows of measures.csv."""
        measures = self._options.label_columns(self._channels)
        for mask in (mask for case in self._stored() for mask in case):
            labels: Sequence[LabelRows | None] = mask.labels
            for label in labels or [None]:
                row = self._key(mask, label)
                row |= {name: label and label.cells.get(name) for name in measures}
                warnings = [*mask.warnings, *["not_finite"] * bool(label and label.not_finite)]
                error = (label and label.label.error) or mask.error
                row |= self._of_scan([mask], warnings, error)
                yield _with(row, known, mask.record.name, verdicts=True)

    def _wide_rows(self, known: CaseColumns) -> Iterator[Cells]:
        measures = self._options.label_columns(self._channels)
        for case in self._stored():
            labels = {(m.model, name): rows for m in case for name, rows in _named(m)}
            warnings = [code for mask in case for code in mask.warnings]
            warnings += ["not_finite"] * any(rows.not_finite for rows in labels.values())
            errors = [(m.model, m.error) for m in case]
            errors += [(model, rows.label.error) for (model, _), rows in labels.items()]
            told = dict.fromkeys(_joined(": ", *error) for error in errors if error[1])
            row = {CASE: case[0].record.case_name}
            row |= self._of_scan(case, warnings, "; ".join(told) or None)
            stems = {mask.model: mask.record.name for mask in case}
            ours: Cells = {}
            for model in self._models:
                for name in (name for name in known if isinstance(known[name], ReviewCells)):
                    ours[_joined("_", model, name)] = known[name].get(stems.get(model, ""))
            for model, name in sorted(self._prefixes, key=lambda p: [*self._models].index(p[0])):
                absent = case[0].absent if re.fullmatch(r"label_\d+", name) else {}
                cells = labels[model, name].cells if (model, name) in labels else absent
                for measure in measures:
                    column = unused(_joined("_", model, name, measure), ours, name)
                    ours[column] = cells.get(measure)
            yield _with(row, known, case[0].record.name, verdicts=False, later=ours)

    def _details(self, kind: str, columns: list[str]) -> Iterator[Cells]:
        for mask in (mask for case in self._stored() for mask in case):
            for label in mask.labels:
                key = self._key(mask, label)
                for cells in getattr(label, kind):
                    measures = {name: cells.get(name) for name in columns}
                    yield key | measures | {"format_version": FORMAT_VERSION}

    def _key(self, mask: MaskRows, rows: LabelRows | None) -> Cells:
        label = (rows.label.name, rows.label.value) if rows else (None, None)
        cells = (mask.record.case_name, *[mask.model or None] * any(self._models), *label)
        return dict(zip(self._keys, cells, strict=True))

    def _of_scan(self, masks: list[MaskRows], warnings: list[str], error: str | None) -> Cells:
        """Return our columns that are of no one label."""
        first = next((mask for mask in masks if mask.labels), masks[0])
        cells: Cells = {
            at("slice", level): first.levels.get(level) for level in self._options.levels
        }
        cells |= {_TILT: first.tilt_deg, "warnings": ";".join(dict.fromkeys(warnings)) or None}
        cells |= {"error": error, "format_version": FORMAT_VERSION}
        cells |= {name: getattr(first.record, name) or None for name in _SOURCE_COLUMNS}
        patient = identifying_cells(first.record)
        return cells | {name: patient[name] or None for name in PATIENT_COLUMNS if self._identify}


def _named(mask: MaskRows) -> Iterator[tuple[str, LabelRows]]:
    """Yield each label with its name in the wide table. Of namesakes, the second ends in ~2."""
    uses = Counter[str]()
    for rows in mask.labels:
        uses[name := "_".join(rows.label.name.split())] += 1
        yield name + f"~{uses[name]}" * (uses[name] > 1), rows


def _with(
    row: Cells, known: CaseColumns, stem: str, *, verdicts: bool, later: Mapping[str, Any] = {}
) -> Cells:
    """Add the case's other columns to a row, and then the `later` ones. Ours keep their names."""
    taken = {*row, *later}
    for name, cells in known.items():
        if name != CASE and (verdicts or not isinstance(cells, ReviewCells)):
            taken.add(name := unused(name, taken))
            row[name] = cells.get(stem) or None
    return {**row, **later}


def _joined(between: str, *texts: str | None) -> str:
    return between.join(filter(None, texts))


def _cell(value: object) -> str:
    return as_users_cell(value) if isinstance(value, str) else as_cell(value)
