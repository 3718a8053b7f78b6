"""Rewrite results.csv so that each cell that the user added stays with its scan and label."""

import csv
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from monai_triton.cohort.record import table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record, as_shown, case_name, has_result, labels_asked
from monai_triton.cohort.record.table import COLUMNS, PATIENT_COLUMNS, Added, Row, as_cell, rows_of
from monai_triton.cohort.record.verdicts import Judgement, judgements, read_history
from monai_triton.formats.outputs.ours import TABLE, VERDICTS

_PLACE = ("source", "series_uid", "series_description")

_Name = tuple[str, ...]  # a row's place, and its first output
_Measures = tuple[str, float, float]


def write_table(
    folder: Folder, records: Mapping[str, Record], identify: bool, renamed: Mapping[str, str] = {}
) -> None:
    """`renamed` gives the stems that results have taken since the table was last written."""
    added, left, path = Added(), None, folder.path / TABLE
    try:
        added = _read_added(folder, renamed)
    except (OSError, ValueError, csv.Error) as error:
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        left = (
            f"no column of {path} could be carried over, because {cause}. To keep yours, copy "
            "them to the new table, and save that as CSV UTF-8 with commas"
        )
    if count := added.homeless(records):
        left = (
            f"your cells in {count} row(s) of {path} were not carried over, because no one scan "
            "and label fits them now; they are in the table that was set aside"
        )
    if left:
        folder.notices.append(left)
    first = dict(reversed(folder.history))
    for stem in () if renamed else sorted(added.cells.keys() & records.keys() & first.keys()):
        if any(map(any, added.cells[stem].values())) and _is_another(first[stem], records[stem]):
            what = "its scan or its model has"
            if labels_asked(first[stem]) != labels_asked(records[stem]):
                what = "its labels have"
            notice = f"your columns stay with {stem}, though {what} changed"
            folder.notices.append(notice)
    further = table.further_columns(records, judgements(folder), identify=identify)
    content = table.render_table(records, further, added, identify=identify)
    columns = [table.as_users_cell(name) for name in further]
    folder.publish_table(content, columns, identified=identify, keep_earlier=bool(left))


def is_identified(folder: Folder) -> bool:
    """Whether the table has our patients' columns, for a command that has no `--identify`."""
    if folder.identified is not None:
        return folder.identified
    try:
        header, *lines = _lines(folder)
    except (OSError, ValueError, csv.Error):
        return False
    return _has_our_patients(folder, header, lines)


def _is_another(was: Record, now: Record) -> bool:
    if not (has_result(was) and has_result(now)):
        return False
    same_scan = was.get("scan_sha256") in (None, now.get("scan_sha256")) or (
        was.get("scan_checksum", "") == now.get("scan_checksum")
    )
    same_model = was["made_from"]["model"] == now["made_from"]["model"]
    return not (same_scan and same_model and labels_asked(was) == labels_asked(now))


def _lines(folder: Folder) -> list[list[str]]:
    """The header and the rows, all of one length."""
    with (folder.path / TABLE).open(newline="", encoding="utf-8-sig") as file:
        header, *lines = [line for line in csv.reader(file) if any(line)] or [list(COLUMNS)]
    if not {"source", "outputs", *folder.further_columns[:1]} & set(header):
        raise ValueError("its first row is not our header, parted by commas")
    width = max(map(len, [header, *lines]))
    return [line + [""] * (width - len(line)) for line in (header, *lines)]


def _read_added(folder: Folder, renamed: Mapping[str, str]) -> Added:
    if not (folder.path / TABLE).is_file():
        return Added()
    header, *lines = _lines(folder)
    at = _our_places(folder, header, lines)
    theirs = [index for index in range(len(header)) if index not in at.values()]
    added = Added([header[index] for index in theirs])
    if not theirs:
        return added
    rows = [{name: line[index] for name, index in at.items()} for line in lines]
    first = at.keys() - folder.further_columns
    owners = _Index(folder.history, first).owners(rows)
    for row, line, owner in zip(rows, lines, owners, strict=True):
        cells, stem = [line[index] for index in theirs], renamed.get(owner, owner)
        own = added.cells.setdefault(stem, {}) if stem else None
        placed = own is not None and own.setdefault(row.get("label", ""), cells) == cells
        added.strays += any(cells) and not placed
    return added


def _our_places(folder: Folder, header: list[str], lines: list[list[str]]) -> dict[str, int]:
    """Of two columns with one name, ours is the one that holds more of our values."""
    at: dict[str, int] = {}
    patients = PATIENT_COLUMNS if _has_our_patients(folder, header, lines) else ()
    judged = {"verdict", "verdict_note"}.intersection(folder.further_columns)
    said = _ever_said(folder) if judged else set()
    for name in (*COLUMNS, *patients, *folder.further_columns):
        places = [index for index, other in enumerate(header) if other == name]
        if name in judged:  # a column that holds anything else has become the user's
            places = [index for index in places if all(line[index] in said for line in lines)]
        if len(places) > 1:
            values = _our_values(folder, name)
            hits = {index: sum(line[index] in values for line in lines) for index in places}
            places = [max(hits, key=hits.__getitem__)]
        at |= {name: places[0]} if places else {}
    return at


def _ever_said(folder: Folder) -> set[str]:
    files = (folder.path / VERDICTS).glob("*.json")
    notes = (entry.get("note", "") for file in files for entry in read_history(file) or ())
    verdicts = (Judgement(v, stale) for v in ("accepted", "rejected") for stale in (False, True))
    return {"", *map(str, verdicts), *map(table.as_users_cell, notes)}


def _our_values(folder: Folder, name: str) -> set[str]:
    if name not in folder.further_columns:
        return {row[name] for _, record in folder.history for row in _rows_either_way(record)}
    first = dict(reversed(folder.history))
    further = table.further_columns(first, judgements(folder), identify=bool(folder.identified))
    return {"", *map(table.as_users_cell, further.get(name, {}).values())}


def _has_our_patients(folder: Folder, header: list[str], lines: list[list[str]]) -> bool:
    """The user may have added a `patient_id` of their own."""
    if folder.identified is not None:
        return folder.identified
    # Version 0.1.0 did not note it, so see whether the cells hold what the records say.
    places = [index for index, name in enumerate(header) if name in PATIENT_COLUMNS]
    stated = {line[index] for line in lines for index in places}
    first = dict(reversed(folder.history)).values()
    known = {as_cell(value) for record in first for value in record.get("patient", {}).values()}
    return len(places) > 1 and (stated <= {""} or bool(stated & known - {""}))


class _Index:
    """The records' stems, by what their rows say in those of our columns that the user kept."""

    def __init__(self, history: Iterable[tuple[str, Record]], columns: Collection[str]) -> None:
        self._named: dict[_Name, set[str]] = defaultdict(set)
        self._placed: dict[_Name, set[str]] = defaultdict(set)
        self._once_named: dict[_Name, set[str]] = defaultdict(set)
        self._measured: dict[_Measures | None, set[str]] = defaultdict(set)
        self._of_case: dict[str, set[str]] = defaultdict(set)
        for stem, record in history:
            self._of_case[_case_key(table.as_users_cell(case_name(stem, record)))].add(stem)
            earlier_sources = {s for own in _either_way(record) for s in own.get("was_at", ())}
            for whole in _rows_either_way(record):
                row = {name: whole[name] for name in columns}
                place = _name(row)[:-1]
                self._placed[place].add(stem)
                for output in row.get("outputs", "").split(";"):
                    self._named[(*place, output)].add(stem)
                    for source in earlier_sources:
                        self._once_named[(as_cell(source), *place[1:], output)].add(stem)
                if measures := _measures(row):
                    self._measured[measures].add(stem)

    def owners(self, rows: list[Row]) -> list[str]:
        """The stem of each row, or "" where that is in doubt.

        The table may have been open in a spreadsheet while scans moved or took each other's names.
        So measures count for more than a name, and a name counts only together with its place.
        """
        measured: dict[_Name, set[str]] = defaultdict(set)
        for row in rows:
            measured[_name(row)] |= self._measured.get(_measures(row), set())
        named = {
            name: self._named[name] or self._once_named[name] or self._placed[name[:-1]]
            for name in measured
        }
        sure = {stem for name in named for stem in named[name] & measured[name]}
        stems = {
            name: named[name] & measured[name] or measured[name] - sure or named[name]
            for name in named
        }
        return [self._one(stems[_name(row)], row) for row in rows]

    def _one(self, stems: set[str], row: Row) -> str:
        if len(stems) > 1:
            stems = stems & self._of_case[_case_key(row.get(table.CASE, ""))]
        return min(stems) if len(stems) == 1 else ""


def _either_way(record: Record) -> list[Record]:
    """The table may have been written with `--identify` or without."""
    return [record, as_shown(record, identify=False)] if "aliases" in record else [record]


def _rows_either_way(record: Record) -> list[Row]:
    return [row for own in _either_way(record) for row in rows_of(own)]


def _case_key(cell: str) -> str:
    """A spreadsheet saves 007 as 7."""
    return cell.lstrip("0")


def _name(row: Row) -> _Name:
    return *(row.get(name, "") for name in _PLACE), row.get("outputs", "").split(";")[0]


def _measures(row: Row) -> _Measures | None:
    """As numbers, since a spreadsheet writes 110.0 as 110. An empty mask has none."""
    try:
        return row.get("label", ""), float(row["voxels"]), float(row["mean_intensity"])
    except (KeyError, ValueError):
        return None
