"""Rewrite results.csv so that each cell that the user added stays with its scan and label."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from monai_triton.cohort.record import table
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.table import COLUMNS, PATIENT_COLUMNS, Added, Row, as_cell, rows_of
from monai_triton.cohort.record.verdicts import Judgement, judgements, read_history
from monai_triton.finding.manifest.sheet import Sheet, SheetError, column_key, plain
from monai_triton.formats.outputs.ours import TABLE, VERDICTS

_PLACE = ("source", "series_uid", "series_description")
_TELLING = (*_PLACE, "outputs", "label", "voxels", "mean_intensity", table.CASE)  # whose row it is
_NUMBER = re.compile(r"(?:\+|(-))?0*(\d+)(?:[.,](\d*?)0*)?")
_TEXT_MARK = re.compile(r"""(?<![^;\t\n])'(?="*[-=+@\t\n])""")  # as the table puts before a formula

_Name = tuple[str, ...]  # a row's place, and its first output
_Measures = tuple[str, float, float]


def write_table(
    folder: Folder, records: Mapping[str, Record], identify: bool, renamed: Mapping[str, str] = {}
) -> None:
    """`renamed` gives the stems that results have taken since the table was last written."""
    added, left, path = Added(), None, folder.path / TABLE
    try:
        added = _read_added(folder, renamed)
    except (OSError, SheetError) as error:
        left = (
            f"no column of {path} could be carried over, because {error}. To keep yours, mend "
            "the table that was set aside, put it back, and run the command again"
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
            if first[stem].made_from.settings.labels != records[stem].made_from.settings.labels:
                what = "its labels have"
            notice = f"your columns stay with {stem}, though {what} changed"
            folder.notices.append(notice)
    further = table.further_columns(records, judgements(folder), identify=identify)
    content = table.render_table(records, further, added, identify=identify)
    columns = [table.as_users_cell(name) for name in further]
    folder.shared.publish_table(content, columns, identified=identify, keep_earlier=bool(left))


def is_identified(folder: Folder) -> bool:
    """Whether the table has our patients' columns, for a command that has no `--identify`."""
    if folder.shared.identified is not None:
        return folder.shared.identified
    try:
        header, *lines = _lines(folder)
    except (OSError, SheetError):
        return False
    return _has_our_patients(folder, header, lines)


def _is_another(was: Record, now: Record) -> bool:
    if not (was.has_result and now.has_result):
        return False
    same_scan = was.scan_sha256 in (None, now.scan_sha256) or (
        was.scan_checksum is not None and was.scan_checksum == now.scan_checksum
    )
    same_model = was.model == now.model
    return not (
        same_scan and same_model and was.made_from.settings.labels == now.made_from.settings.labels
    )


def _lines(folder: Folder) -> list[list[str]]:
    """The header and the rows, all of one length."""
    needed = ["source", "outputs", *folder.shared.further_columns[:1]]
    sheet = Sheet((folder.path / TABLE).read_bytes(), needed, [*needed, *COLUMNS])
    lines = [sheet.header, *(row.cells for row in sheet.rows())]
    width = max(map(len, lines))
    return [line + [""] * (width - len(line)) for line in lines]


def _read_added(folder: Folder, renamed: Mapping[str, str]) -> Added:
    if not (folder.path / TABLE).is_file():
        return Added()
    header, *lines = _lines(folder)
    at = _our_places(folder, header, lines)
    others = (index for index in range(len(header)) if index not in at.values())
    theirs = [i for i in others if header[i] or any(plain(line[i]) for line in lines)]
    added = Added([header[index] for index in theirs])
    if not theirs:
        return added
    telling = at.keys() & _TELLING
    rows = [{name: _key(line[at[name]]) for name in telling} for line in lines]
    known = _Index(folder.history, telling - {table.CASE})
    for row, line, owner in zip(rows, lines, known.owners(rows), strict=True):
        cells, stem = [line[index] for index in theirs], renamed.get(owner, owner)
        own = added.cells.setdefault(stem, {}) if stem else None
        label = known.labels.get((owner, label := row.get("label", "")), label)
        placed = own is not None and own.setdefault(label, cells) == cells
        added.strays += any(cells) and not placed
    return added


def _our_places(folder: Folder, header: list[str], lines: list[list[str]]) -> dict[str, int]:
    """Of two columns with one name, ours is the one that holds more of our values."""
    patients = PATIENT_COLUMNS if _has_our_patients(folder, header, lines) else ()
    judged = {"verdict", "verdict_note"}.intersection(folder.shared.further_columns)
    said = _ever_said(folder) if judged else set()
    names = (*COLUMNS, *patients, *folder.shared.further_columns)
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
        if name in judged:  # a column that holds anything else has become the user's
            places = [i for i in places if all(_key(line[i]) in said for line in lines)]
        sure = restyled or same[name]
        if len(places) > 1 or (places and not sure):
            values = _our_values(folder, name)
            hits = {i: sum(_key(line[i]) in values for line in lines) for i in places}
            best = max(hits, key=hits.__getitem__)
            places = [best] if sure or hits[best] == len(lines) else []
        at |= {name: places[0]} if places else {}
    return at


def _ever_said(folder: Folder) -> set[str]:
    files = (folder.path / VERDICTS).glob("*.json")
    notes = (entry.get("note", "") for file in files for entry in read_history(file) or ())
    verdicts = (Judgement(v, stale) for v in ("accepted", "rejected") for stale in (False, True))
    return {"", *map(str, verdicts), *(_key(as_cell(note)) for note in notes)}


def _our_values(folder: Folder, name: str) -> set[str]:
    if name not in folder.shared.further_columns:
        return {_key(row[name]) for _, record in folder.history for row in _rows_either_way(record)}
    first = dict(reversed(folder.history))
    further = table.further_columns(
        first, judgements(folder), identify=bool(folder.shared.identified)
    )
    return {"", *(_key(as_cell(cell)) for cell in further.get(name, {}).values())}


def _has_our_patients(folder: Folder, header: list[str], lines: list[list[str]]) -> bool:
    """The user may have added a `patient_id` of their own."""
    if folder.shared.identified is not None:
        return folder.shared.identified
    # Version 0.1.0 did not note it, so see whether the cells hold what the records say.
    places = [index for index, name in enumerate(header) if name.lower() in PATIENT_COLUMNS]
    stated = {line[index] for line in lines for index in places}
    first = dict(reversed(folder.history)).values()
    known = {as_cell(value) for record in first for value in record.patient.values()}
    return len(places) > 1 and (stated <= {""} or bool(stated & known - {""}))


class _Index:
    """The records' stems, by what their rows say in those of our columns that the user kept."""

    def __init__(self, history: Iterable[tuple[str, Record]], columns: Collection[str]) -> None:
        self._named: dict[_Name, set[str]] = defaultdict(set)
        self._placed: dict[_Name, set[str]] = defaultdict(set)
        self._once_named: dict[_Name, set[str]] = defaultdict(set)
        self._measured: dict[_Measures | None, set[str]] = defaultdict(set)
        self._of_case: dict[str, set[str]] = defaultdict(set)
        self.labels: dict[tuple[str, str], str] = {}  # as we write them, by stem and key
        for stem, record in history:
            self._of_case[_key(as_cell(record.case_name))].add(stem)
            earlier_sources = {s for own in _either_way(record) for s in own.was_at}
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
            stems = stems & self._of_case[row.get(table.CASE, "")]
        return min(stems) if len(stems) == 1 else ""


def _either_way(record: Record) -> list[Record]:
    """The table may have been written with `--identify` or without."""
    return [record, record.shown(identify=False)] if record.aliases else [record]


def _rows_either_way(record: Record) -> list[Row]:
    return [row for own in _either_way(record) for row in rows_of(own)]


def _key(cell: str) -> str:
    """The same for a cell of ours and for what a spreadsheet saves: 007 as 7, and 1.50 as 1,5."""
    text = plain(_TEXT_MARK.sub("", plain(cell)) if "'" in cell else cell)
    if number := _NUMBER.fullmatch(text):
        return "{}{}.{}".format(*number.groups(""))
    return text


def _name(row: Row) -> _Name:
    return *(row.get(name, "") for name in _PLACE), row.get("outputs", "").split(";")[0]


def _measures(row: Row) -> _Measures | None:
    """An empty mask has none."""
    try:
        return row.get("label", ""), float(row["voxels"]), float(row["mean_intensity"])
    except (KeyError, ValueError):
        return None
