"""results.csv: a row for each scan and label, with our columns and then the user's."""

import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from monai_triton.cohort.record.grouping import has_several_models
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.verdicts import ReviewStatus
from monai_triton.formats.files import folded
from monai_triton.readers import UNNAMED, first_spellings

FORMAT_VERSION = 1
COLUMNS = (
    *("source", "study_uid", "series_uid", "series_description", "label", "label_value", "voxels"),
    *("volume_ml", "mean_intensity", "extent_lr_mm", "extent_ap_mm", "extent_si_mm", "removed_ml"),
    *("touches_edge", "warnings", "error", "outputs", "model", "model_version", "mode", "weights"),
    *("weights_sha256", "format_version"),
)
PATIENT_COLUMNS = ("patient_id", "patient_name")
_STUDY_COLUMNS = ("study_date", "accession_number")
CASE = "case"
_VERDICT_COLUMNS = ("verdict", "verdict_note", "verdict_time")
SETTLED_BY, EDITED_BY = "settled_by", "edited_by"
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_HARMLESS = re.compile(r"[-+]+|[-+][\d.,]+([eE][-+]?\d+)?%?")
# What would start a cell where a spreadsheet parts at semicolons or tabs. There our double quotes
# count for nothing, since they are in the middle of its cell.
_INNER_FORMULA = re.compile(r'(?<=[;\t\r\n])"*[-=+@][^;\t\r\n]*')
_NEEDS_QUOTES = re.compile(r'[,;\t"\r\n]')

Row = dict[str, str]
CaseColumns = dict[str, dict[str, str]]  # by name and stem: one cell serves all of a case's rows


class ReviewCells(dict[str, str]):
    """A column of the review's, by stem. Each model's mask of a case has a cell of its own."""


@dataclass
class UserColumns:
    """The columns that the user added to the table, with their cells."""

    names: list[str] = field(default_factory=list)
    cells: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by stem and label
    strays: int = 0  # rows that have such cells, but cannot be matched with a scan

    def of(self, stem: str, labels: list[str]) -> list[list[str]]:
        """Return each label's cells. If all labels are new, they get what the old rows share."""
        rows, others = self.cells.get(stem, {}), [""] * len(self.names)
        if rows and rows.keys().isdisjoint(labels):
            others = [c[0] if len(set(c)) == 1 else "" for c in zip(*rows.values(), strict=True)]
        return [rows.get(label, others) for label in labels]

    def count_unplaced(self, records: Mapping[str, Record]) -> int:
        """Return the number of old rows whose cells have no new row to go to."""
        count = self.strays
        for stem, rows in self.cells.items():
            labels = [row["label"] for row in rows_of(records[stem])] if stem in records else []
            carried = self.of(stem, labels)
            count += sum(any(cells) and cells not in carried for cells in rows.values())
        return count


def further_columns(
    records: Mapping[str, Record],
    reviews: Mapping[str, ReviewStatus] | None,
    *,
    identify: bool,
    added: Iterable[str] = (),
) -> CaseColumns:
    """Return our columns after the fixed ones: `case`, the manifest's, any review's, and the study's.

    A column of the user's, in a manifest or among those `added`, may be called like one of the
    readers' or the study's. It keeps its name, by which the user's programs read it.
    """
    further: CaseColumns = {CASE: {stem: record.case_name for stem, record in records.items()}}
    taken = {*fixed_columns(identify), *_VERDICT_COLUMNS}
    of_manifest: dict[str, dict[str, str]] = defaultdict(dict)
    for stem, record in sorted(records.items()):
        for name, cell in record.case.columns.items() if record.case else ():
            of_manifest[name][stem] = cell
    for name, cells in of_manifest.items():
        further[unused(name, {*taken, *further})] = cells
    for stem, status in (reviews or {}).items():
        texts = str(status), status.note, status.time
        for name, cell in zip(_VERDICT_COLUMNS, texts, strict=True):
            further.setdefault(name, ReviewCells())[stem] = cell
    for name, cells in () if reviews is None else _readers_columns(records, reviews):
        further[unused(name, {*further, *added}, "review")] = ReviewCells(cells)
    for name in _STUDY_COLUMNS if identify else ():
        cells = {stem: identifying_cells(record)[name] for stem, record in records.items()}
        further[unused(name, {*further, *added}, "DICOM")] = cells
    return further


def _readers_columns(
    records: Mapping[str, Record], reviews: Mapping[str, ReviewStatus]
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield each reader's verdicts, who settled, and who edited.

    A column stays when its cells are cleared, or a spreadsheet would save it back as the user's.
    """
    readers = sorted({name for status in reviews.values() for name in status.readers}, key=folded)
    for name in readers if any(readers) else ():
        cells = {stem: str(status.readers.get(name, "")) for stem, status in reviews.items()}
        yield f"verdict_by_{name}" if name else "verdict_unnamed", cells
    settled = {s: r.settled_by or UNNAMED for s, r in reviews.items() if r.settled_by is not None}
    if settled or len(readers) > 1:
        yield SETTLED_BY, settled
    edits = sorted((edit.time, edit.reader) for record in records.values() for edit in record.edits)
    if editors := [name for _, name in edits if name]:
        spelled = first_spellings([*readers, *editors])
        yield EDITED_BY, {s: ";".join(spelled[n] for n in r.edited_by) for s, r in records.items()}


def identifying_cells(record: Record) -> Row:
    """Return what only a table with `--identify` may say of a case, by column and unescaped."""
    names = (*PATIENT_COLUMNS, *_STUDY_COLUMNS)
    return {name: record.patient.get(name.removeprefix("patient_"), "") for name in names}


def table_lines(
    records: Mapping[str, Record], further: CaseColumns, added: UserColumns, *, identify: bool
) -> list[list[str]]:
    """Return the header and the rows."""
    columns = fixed_columns(identify)
    header = [*columns, *map(as_users_cell, further)]
    lines = [[*header, *(unused(name, header) for name in added.names)]]
    several = has_several_models(records.values())
    for stem, record in sorted(records.items(), key=lambda r: (f"{r[1].case_stem}.json", r[1].tag)):
        rows = rows_of(record.shown(identify=identify), record.model.name * several)
        more = [as_users_cell(column.get(stem, "")) for column in further.values()]
        for row, cells in zip(rows, added.of(stem, [row["label"] for row in rows]), strict=True):
            lines.append([*(row[name] for name in columns), *more, *cells])
    return lines


def as_csv(lines: Iterable[Iterable[str]]) -> bytes:
    """Return UTF-8 with commas, in which no separator makes a formula of a part of a cell."""
    return "".join(",".join(map(_quoted, line)) + "\r\n" for line in lines).encode()


def _quoted(cell: str) -> str:
    if not _NEEDS_QUOTES.search(cell):
        return cell
    text = _INNER_FORMULA.sub(lambda m: m[0] if _HARMLESS.fullmatch(m[0]) else f"'{m[0]}", cell)
    return '"' + text.replace('"', '""') + '"'


def fixed_columns(identify: bool) -> tuple[str, ...]:
    """Return the columns that every table begins with."""
    return (*COLUMNS, *PATIENT_COLUMNS) if identify else COLUMNS


def unused(name: str, taken: Container[str], whose: str = "yours") -> str:
    """Return a column's name, marked as `whose` if another column has it."""
    return unused(f"{name} ({whose})", taken, whose) if name in taken else name


def typed_rows(record: Record, model: str, *, identify: bool = False) -> list[dict[str, Any]]:
    """Return a scan's rows for Python: numbers stay numbers, and an empty cell is None."""
    further = further_columns({record.name: record}, None, identify=identify)
    more = {name: cells[record.name] for name, cells in further.items()}
    columns = fixed_columns(identify)
    return [{name: row.get(name) for name in columns} | more for row in _values(record, model)]


def rows_of(record: Record, model: str = "") -> list[Row]:
    """Return a scan's row for each label, with the fixed columns and the patient's.

    `model` is for the row of a failure, which must name its model in a folder that has several.
    """
    names = (*COLUMNS, *PATIENT_COLUMNS)
    return [{name: as_cell(row.get(name)) for name in names} for row in _values(record, model)]


def as_cell(value: object) -> str:
    """Return a value as text, with a quote before what a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def as_users_cell(text: str) -> str:
    """Return `as_cell` of a user's text, but leave a signed number or a lone dash as it is."""
    return text if _HARMLESS.fullmatch(text) else as_cell(text)


def _values(record: Record, model: str) -> Iterator[dict[str, object]]:
    copied = ("source", "study_uid", "series_uid", "series_description", "error")
    scan: dict[str, object] = {
        **{name: getattr(record, name) for name in copied},
        "outputs": ";".join(record.brief_outputs),
        "model": model or None,
        "format_version": FORMAT_VERSION,
    }
    scan |= {name: cell or None for name, cell in identifying_cells(record).items()}
    if not (report := record.report):
        yield scan
        return
    scan |= {name: report[name] for name in ("model", "model_version", "mode")}
    scan |= {"weights": report["weights"]["source"], "weights_sha256": report["weights"]["sha256"]}
    scan["warnings"] = ";".join(dict.fromkeys(warning["code"] for warning in record.warnings))
    withheld = record.is_withheld
    for entry in report["labels"]:
        extents = zip(("lr", "ap", "si"), entry["extent_mm"] or (), strict=False)
        measures = {**entry} | {f"extent_{axis}_mm": mm for axis, mm in extents}
        label = {"label": entry["name"], "label_value": entry["value"]}
        yield scan | label | ({} if withheld else measures)
