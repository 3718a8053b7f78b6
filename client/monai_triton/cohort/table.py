"""results.csv: a row per scan and label, and the columns that the user added."""

import csv
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

from monai_triton.cohort.folder import Folder
from monai_triton.cohort.records import Record, has_result, warnings_of
from monai_triton.formats.ours import TABLE

COLUMNS = (
    *("source", "study_uid", "series_uid", "series_description", "label", "label_value", "voxels"),
    *("volume_ml", "mean_intensity", "extent_lr_mm", "extent_ap_mm", "extent_si_mm", "removed_ml"),
    *("touches_edge", "warnings", "error", "outputs", "model", "model_version", "mode", "weights"),
    *("weights_sha256", "format_version"),
)
_PATIENT_COLUMNS = ("patient_id", "patient_name")
_PLACE = ("source", "series_uid", "series_description")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


@dataclass
class _Added:
    """The user's columns."""

    names: list[str] = field(default_factory=list)
    cells: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by stem and label

    def of(self, stem: str, label: str) -> list[str]:
        """A row that is new, as when a failed scan succeeds, gets what its scan's rows agree on."""
        rows = self.cells.get(stem) or {label: [""] * len(self.names)}
        columns = zip(*rows.values(), strict=True)
        return rows.get(label) or [c[0] if len(set(c)) == 1 else "" for c in columns]

    def fits(self, records: Mapping[str, Record]) -> bool:
        """Whether each of their cells has a row to go to."""
        carried = {
            (stem, *self.of(stem, _cell(row.get("label"))))
            for stem in self.cells.keys() & records.keys()
            for row in _rows(records[stem])
        }
        rows = ((stem, cells) for stem, own in self.cells.items() for cells in own.values())
        return all((stem, *cells) in carried for stem, cells in rows if any(cells))


def write_table(
    folder: Folder,
    records: Mapping[str, Record],
    *,
    identify: bool,
    renamed: Mapping[str, str] | None = None,
) -> None:
    """`renamed` gives the stems that results have taken since the table was last written."""
    try:
        added = _read_added(folder, renamed or {})
    except (OSError, ValueError, csv.Error) as error:
        added = _Added()
        cause = "it is not UTF-8" if isinstance(error, UnicodeError) else error
        notice = (
            f"no column of {folder.path / TABLE} could be carried over, because {cause}. To keep "
            "yours, copy them to the new table, and save that as CSV UTF-8 with commas"
        )
        folder.notices[notice] = None
    first = dict(reversed(folder.history))
    remade = [
        stem
        for stem in sorted(added.cells.keys() & records.keys() & first.keys())
        if not renamed
        and any(map(any, added.cells[stem].values()))
        and _is_another(first[stem], records[stem])
    ]
    for stem in remade:
        folder.notices[
            f"your columns stay with {stem}, though its scan or its model has changed"
        ] = None
    content = render_table(records, added, identify=identify)
    folder.publish(TABLE, content, keep_earlier=not added.fits(records))


def _is_another(was: Record, now: Record) -> bool:
    if not (has_result(was) and has_result(now)):
        return False
    same_scan = was.get("scan_sha256") in (None, now.get("scan_sha256"))
    return not same_scan or was["made_from"]["model"] != now["made_from"]["model"]


def render_table(
    records: Mapping[str, Record], added: _Added | None = None, *, identify: bool
) -> bytes:
    columns, added = (*COLUMNS, *_PATIENT_COLUMNS) if identify else COLUMNS, added or _Added()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*columns, *(f"{n} (yours)" if n in columns else n for n in added.names)])
    for stem in sorted(records, key=lambda stem: f"{stem}.json"):
        for row in _rows(records[stem]):
            theirs = added.of(stem, _cell(row.get("label")))
            writer.writerow([*(_cell(row.get(name)) for name in columns), *theirs])
    return text.getvalue().encode()


def _read_added(folder: Folder, renamed: Mapping[str, str]) -> _Added:
    if not (folder.path / TABLE).is_file():
        return _Added()
    with (folder.path / TABLE).open(newline="", encoding="utf-8-sig") as file:
        header, *rows = [row for row in csv.reader(file) if any(row)] or [list(COLUMNS)]
    if not {"source", "outputs"} & set(header):
        raise ValueError("its first row is not our header, parted by commas")
    own = (*COLUMNS, *_PATIENT_COLUMNS) if _has_our_patients(folder, header, rows) else COLUMNS
    at = {}
    for before, name in pairwise(("", *own)):
        # Where the user has a column of the same name, ours is the one that follows its neighbour.
        if places := [index for index, other in enumerate(header) if other == name]:
            at[name] = next((i for i in places if i and header[i - 1] == before), places[0])
    header += [""] * (max(map(len, rows), default=0) - len(header))
    theirs = [index for index in range(len(header)) if index not in at.values()]
    stems: dict[object, str] = {}
    for stem, record in folder.history:
        stems[tuple(_cell(record[key]) for key in _PLACE)] = stem
        stems |= {_cell(name): stem for name in record["outputs"]}
    added = _Added([header[index] for index in theirs])
    for number, row in enumerate(rows):
        row += [""] * (len(header) - len(row))
        ours = {name: row[index] for name, index in at.items()}
        place = tuple(ours.get(key, "") for key in _PLACE)
        owner = stems.get(ours.get("outputs", "").split(";")[0]) or stems.get(place, "")
        owner = renamed.get(owner, owner)
        label = ours.get("label", "") if owner else str(number)
        added.cells.setdefault(owner, {}).setdefault(label, [row[index] for index in theirs])
    return added


def _has_our_patients(folder: Folder, header: list[str], rows: list[list[str]]) -> bool:
    """The user may have added a `patient_id` of their own."""
    if not set(_PATIENT_COLUMNS) <= set(header):
        return False
    places = [header.index(name) for name in _PATIENT_COLUMNS]
    stated = {cell for row in rows for index in places for cell in row[index : index + 1]}
    known = {_cell(v) for _, record in folder.history for v in record.get("patient", {}).values()}
    return stated <= {"", *known} or bool(stated & known - {""})


def _cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _rows(record: Record) -> Iterator[dict[str, Any]]:
    scan = record | {"outputs": ";".join(record["outputs"])}
    scan |= {f"patient_{name}": value for name, value in record.get("patient", {}).items()}
    if not (report := record["report"]):
        yield scan
        return
    scan |= {name: report[name] for name in ("model", "model_version", "mode")}
    scan |= {"weights": report["weights"]["source"], "weights_sha256": report["weights"]["sha256"]}
    scan["warnings"] = ";".join(dict.fromkeys(warning["code"] for warning in warnings_of(record)))
    for entry in report["labels"]:
        extents = zip(("lr", "ap", "si"), entry["extent_mm"] or (), strict=False)
        label = {"label": entry["name"], "label_value": entry["value"]}
        yield scan | entry | label | {f"extent_{axis}_mm": mm for axis, mm in extents}
