"""Rewrite results.csv so that each cell that the user added stays with its scan and label."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

from monai_triton.cohort.record import table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import has_several_models
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.table import COLUMNS, PATIENT_COLUMNS, Row, as_cell, rows_of
from monai_triton.cohort.record.verdicts import review_statuses
from monai_triton.cohort.record.verdicts.files import all_files
from monai_triton.core.digests import sha256
from monai_triton.finding.manifest.sheet import Sheet, SheetError, column_key, plain
from monai_triton.formats.files import folded
from monai_triton.formats.outputs.ours import TABLE
from monai_triton.formats.outputs.replacing import digest_at
from monai_triton.readers import UNNAMED

_PLACE = ("source", "series_uid", "series_description")
_IDENTIFYING = (*_PLACE, "outputs", "label", "voxels", "mean_intensity", table.CASE)
_NUMBER = re.compile(r"(?:\+|(-))?0*(\d+)(?:[.,](\d*?)0*)?")
_TEXT_MARK = re.compile(r"""(?<![^;\t\n])'(?="*[-=+@\t\n])""")  # as the table puts before a formula

_Name = tuple[str, ...]  # a row's place, and its first output
_History = list[tuple[str, Record]]
_Measures = tuple[str, float, float]


def write_table(
    folder: Folder, records: Mapping[str, Record], identify: bool, renamed: Mapping[str, str] = {}
) -> None:
    """Write the table. `renamed` has the new stem of each result that was renamed meanwhile."""
    added, left, path = table.UserColumns(), None, folder.path / TABLE
    try:
        added = read_added(folder, renamed)
    except (OSError, SheetError) as error:
        left = (
            f"no column of {path} could be carried over, because {error}. To keep yours, mend "
            "the table that was set aside, put it back, and run the command again"
        )
    if count := added.count_unplaced(records):
        left = (
            f"your cells in {count} row(s) of {path} were not carried over, because no one scan "
            "and label fits them now; they are in the table that was set aside"
        )
    if left:
        folder.notices.append(left)
    first = dict(reversed(folder.history))
    for stem in () if renamed else sorted(added.cells.keys() & records.keys() & first.keys()):
        has_cells = any(map(any, added.cells[stem].values()))
        if has_cells and (change := _change(first[stem], records[stem])):
            folder.notices.append(f"your columns stay with {stem}, though {change}")
    reviews = review_statuses(folder)
    further = table.further_columns(records, reviews, identify=identify, added=added.names)
    content = table.as_csv(table.table_lines(records, further, added, identify=identify))
    columns = [table.as_users_cell(name) for name in further]
    facts = {"identified": identify, "columns": columns, "review_columns": _of_review(further)}
    folder.shared.publish(TABLE, content, {}, bool(left), **facts)


def _of_review(further: table.CaseColumns) -> list[str]:
    return [name for name, cells in further.items() if isinstance(cells, table.ReviewCells)]


def _written_for_review(folder: Folder) -> set[str]:
    """Return the review's columns in the table that we wrote last, but for the time."""
    written = folder.shared.written
    names = {"verdict", "verdict_note", *written.get("review_columns", [])} - {"verdict_time"}
    return names.intersection(written.get("columns", []))


def adopt_table(folder: Folder) -> None:
    """Take a table whose digest is not known for ours, if it holds only what we would write.

    Call this before any record changes. A folder lacks the digest if its hidden files were lost.
    """
    if TABLE in folder.shared.written:
        return
    try:
        content = (folder.path / TABLE).read_bytes()
        header, *lines = csv.reader(io.StringIO(content.decode(), newline=""))
    except (OSError, ValueError, csv.Error):
        return
    for identify in (False, True):
        further = table.further_columns(folder.records, review_statuses(folder), identify=identify)
        ours = table.table_lines(folder.records, further, table.UserColumns(), identify=identify)
        if table.as_csv(line[: len(header)] for line in ours) == table.as_csv([header, *lines]):
            columns = header[len(table.fixed_columns(identify)) :]
            folder.shared.written |= {TABLE: sha256(content), "columns": columns}
            folder.shared.written["review_columns"] = _of_review(further)


def is_identified(folder: Folder) -> bool:
    """Return whether the table has the patients' columns, for a command without `--identify`."""
    if "identified" in folder.shared.written:
        return bool(folder.shared.written["identified"])
    try:
        header, *lines = _lines(folder)
    except (OSError, SheetError):
        return False
    # The user may have added a `patient_id`, so see whether the cells hold what the records say.
    places = [index for index, name in enumerate(header) if name.lower() in PATIENT_COLUMNS]
    stated = {line[index] for line in lines for index in places}
    first = dict(reversed(folder.history)).values()
    known = {as_cell(value) for record in first for value in record.patient.values()}
    return len(places) > 1 and (stated <= {""} or bool(stated & known - {""}))


def _change(was: Record, now: Record) -> str | None:
    """Say what has changed between two results of a case, if the user's cells may not fit now."""
    if not (was.has_result and now.has_result):
        return None
    if was.made_from.settings.labels != now.made_from.settings.labels:
        return "its labels have changed"
    same_voxels = was.scan_checksum is not None and was.scan_checksum == now.scan_checksum
    same_scan = same_voxels or was.scan_sha256 in (None, now.scan_sha256)
    return None if same_scan and was.model == now.model else "its scan or its model has changed"


def _lines(folder: Folder) -> list[list[str]]:
    """Read the table's header and rows, and pad them all to one length."""
    needed = ["source", "outputs", *folder.shared.written.get("columns", [])[:1]]
    sheet = Sheet((folder.path / TABLE).read_bytes(), needed, [*needed, *COLUMNS])
    lines = [sheet.header, *sheet.rows.values()]
    width = max(map(len, lines))
    return [line + [""] * (width - len(line)) for line in lines]


def read_added(folder: Folder, renamed: Mapping[str, str]) -> table.UserColumns:
    """Return the user's columns in the table on disk, each cell with its scan and label."""
    if not (folder.path / TABLE).is_file():
        return table.UserColumns()
    header, *lines = _lines(folder)
    at = _our_places(folder, header, lines)
    others = (index for index in range(len(header)) if index not in at.values())
    users = [i for i in others if header[i] or any(plain(line[i]) for line in lines)]
    ours = _written_for_review(folder)  # those had their names first
    added = table.UserColumns([table.unused(header[index], ours) for index in users])
    if not users:
        return added
    identifying = at.keys() & _IDENTIFYING
    rows = [{name: _key(line[at[name]]) for name in identifying} for line in lines]
    for history, numbers in _by_model(folder.history, lines, at.get("model")):
        known = _Index(history, identifying - {table.CASE})
        for number, owner in zip(numbers, known.owners([rows[n] for n in numbers]), strict=True):
            cells, stem = [lines[number][index] for index in users], renamed.get(owner, owner)
            by_label = added.cells.setdefault(stem, {}) if stem else None
            label = known.labels.get((owner, label := rows[number].get("label", "")), label)
            placed = by_label is not None and by_label.setdefault(label, cells) == cells
            added.strays += any(cells) and not placed
    return added


def _by_model(
    history: _History, lines: list[list[str]], column: int | None
) -> Iterator[tuple[_History, list[int]]]:
    """Yield the numbers of each model's lines, with the records that those lines may be of."""
    if column is None or not has_several_models(record for _, record in history):
        yield history, list(range(len(lines)))
        return
    numbers = defaultdict(list)
    for number, line in enumerate(lines):
        numbers[_key(line[column])].append(number)
    for model, its_lines in numbers.items():
        # While the folder had one model, the row of a failure did not name it.
        own = [(s, r) for s, r in history if (_key(r.model.name) == model if model else not r.tag)]
        yield own, its_lines


def _our_places(folder: Folder, header: list[str], lines: list[list[str]]) -> dict[str, int]:
    """Return the index of each of our columns. Of two namesakes, ours has more of our values."""
    patients = PATIENT_COLUMNS if is_identified(folder) else ()
    further = folder.shared.written.get("columns", [])
    as_written = digest_at(folder.path / TABLE) == folder.shared.written.get(TABLE)
    of_review = set() if as_written else _written_for_review(folder)
    may_be_ours = _review_check(folder) if of_review else None
    names = (*COLUMNS, *patients, *further)
    same = {n: [i for i, other in enumerate(header) if _key(other) == _key(n)] for n in names}
    taken, keys = {i for places in same.values() for i in places}, [*map(column_key, header)]
    alike = {
        n: [i for i, key in enumerate(keys) if key and key == column_key(n) and i not in taken]
        for n in names
    }
    # In a header that is otherwise as we wrote it, `Label` may be a column of the user's.
    restyled = sum(map(bool, alike.values())) > sum(map(bool, same.values()))
    at: dict[str, int] = {}
    for name in names:
        places = same[name] + alike[name] if restyled else same[name] or alike[name]
        places = [index for index in places if index not in at.values()]
        if may_be_ours and name in of_review:  # if it holds anything else, it has become the user's
            places = [i for i in places if all(may_be_ours(name, line[i]) for line in lines)]
        sure = restyled or same[name]
        if len(places) > 1 or (places and not sure):
            values = _our_values(folder, name)
            hits = {i: sum(_key(line[i]) in values for line in lines) for i in places}
            best = max(hits, key=hits.__getitem__)
            places = [best] if sure or hits[best] == len(lines) else []
        at |= {name: places[0]} if places else {}
    return at


def _review_check(folder: Folder) -> Callable[[str, str], bool]:
    """Return a test of whether we may ever have written a cell into a column of the review's."""
    files, verdicts = all_files(folder), ("accepted", "rejected", "disputed")
    texts = {"", *verdicts, *(f"{verdict} (stale)" for verdict in verdicts)}
    texts |= {_key(as_cell(note)) for file in files for note in file.past_notes}
    readers = {entry.reader for file in files for entry in file.history}
    readers |= {edit.reader for _, record in folder.history for edit in record.edits}

    def names_in(cell: str) -> set[str]:
        return {folded(_key(name)) for name in cell.split(";")}

    names = names_in(";".join(["", UNNAMED, *readers]))
    return lambda column, cell: (
        names_in(cell) <= names
        if column.startswith((table.SETTLED_BY, table.EDITED_BY))
        else _key(cell) in texts
    )


def _our_values(folder: Folder, name: str) -> set[str]:
    if name not in folder.shared.written.get("columns", []):
        return {_key(row[name]) for _, record in folder.history for row in _rows_either_way(record)}
    first = dict(reversed(folder.history))
    identify = bool(folder.shared.written.get("identified"))
    further = table.further_columns(first, review_statuses(folder), identify=identify)
    return {"", *(_key(as_cell(cell)) for cell in further.get(name, {}).values())}


class _Index:
    """Finds the scan of a row, by those of our columns that the user has kept."""

    def __init__(self, history: Iterable[tuple[str, Record]], columns: Collection[str]) -> None:
        self._named: dict[_Name, set[str]] = defaultdict(set)
        self._placed: dict[_Name, set[str]] = defaultdict(set)
        self._once_named: dict[_Name, set[str]] = defaultdict(set)
        self._measured: dict[_Measures | None, set[str]] = defaultdict(set)
        self._of_case: dict[str, set[str]] = defaultdict(set)
        self.labels: dict[tuple[str, str], str] = {}  # as we write them, by stem and key
        for stem, record in history:
            self._of_case[_key(as_cell(record.case_name))].add(stem)
            earlier_sources = {s for shown in _either_way(record) for s in shown.was_at}
            for whole in _rows_either_way(record):
                row = {name: _key(whole[name]) for name in columns}
                self.labels[stem, _key(whole["label"])] = whole["label"]
                place = _name(row)[:-1]
                self._placed[place].add(stem)
                for output in row.get("outputs", "").split(";"):
                    self._named[(*place, output)].add(stem)
                    for source in earlier_sources:
                        self._once_named[(_key(as_cell(source)), *place[1:], output)].add(stem)
                if measures := _measures(row):
                    self._measured[measures].add(stem)

    def owners(self, rows: list[Row]) -> list[str]:
        """Return the stem of each row, or "" where that is in doubt.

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
            stems = stems & self._of_case[row.get(table.CASE, "")]
        return min(stems) if len(stems) == 1 else ""


def _either_way(record: Record) -> list[Record]:
    """Return the record as a table shows it with `--identify`, and as one shows it without."""
    return [record, record.shown(identify=False)] if record.aliases else [record]


def _rows_either_way(record: Record) -> list[Row]:
    return [row for shown in _either_way(record) for row in rows_of(shown)]


def _key(cell: str) -> str:
    """Return a key for a cell that survives a spreadsheet, which saves 007 as 7, and 1.50 as 1,5."""
    text = plain(_TEXT_MARK.sub("", plain(cell)) if "'" in cell else cell)
    if number := _NUMBER.fullmatch(text):
        return "{}{}.{}".format(*number.groups(""))
    return text


def _name(row: Row) -> _Name:
    return *(row.get(name, "") for name in _PLACE), row.get("outputs", "").split(";")[0]


def _measures(row: Row) -> _Measures | None:
    """Return a row's label, voxel count and mean intensity, or None for an empty mask."""
    try:
        return row.get("label", ""), float(row["voxels"]), float(row["mean_intensity"])
    except (KeyError, ValueError):
        return None
