"""results.csv: a row for each scan and label, with our columns and then the user's."""

import csv
import io
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from monai_triton.cohort.record.records import Record, warnings_of

COLUMNS = (
    *("source", "study_uid", "series_uid", "series_description", "label", "label_value", "voxels"),
    *("volume_ml", "mean_intensity", "extent_lr_mm", "extent_ap_mm", "extent_si_mm", "removed_ml"),
    *("touches_edge", "warnings", "error", "outputs", "model", "model_version", "mode", "weights"),
    *("weights_sha256", "format_version"),
)
PATIENT_COLUMNS = ("patient_id", "patient_name")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Row = dict[str, str]


@dataclass
class Added:
    """The columns that the user added."""

    names: list[str] = field(default_factory=list)
    cells: dict[str, dict[str, list[str]]] = field(default_factory=dict)  # by stem and label
    strays: int = 0  # rows that have such cells, but cannot be matched with a scan

    def of(self, stem: str, labels: list[str]) -> list[list[str]]:
        """The cells for each label. If all are new, they get the cells that the old rows share."""
        rows, others = self.cells.get(stem, {}), [""] * len(self.names)
        if rows and rows.keys().isdisjoint(labels):
            others = [c[0] if len(set(c)) == 1 else "" for c in zip(*rows.values(), strict=True)]
        return [rows.get(label, others) for label in labels]

    def homeless(self, records: Mapping[str, Record]) -> int:
        """The number of rows whose cells have no row to go to."""
        count = self.strays
        for stem, rows in self.cells.items():
            labels = [row["label"] for row in rows_of(records[stem])] if stem in records else []
            carried = self.of(stem, labels)
            count += sum(any(cells) and cells not in carried for cells in rows.values())
        return count


def render_table(
    records: Mapping[str, Record], added: Added | None = None, *, identify: bool
) -> bytes:
    """Without `added`, the same bytes as 0.1.0 gives, by which its tables are recognised."""
    columns, added = (*COLUMNS, *PATIENT_COLUMNS) if identify else COLUMNS, added or Added()
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*columns, *(f"{n} (yours)" if n in columns else n for n in added.names)])
    for stem in sorted(records, key=lambda stem: f"{stem}.json"):
        rows = rows_of(records[stem])
        for row, theirs in zip(rows, added.of(stem, [row["label"] for row in rows]), strict=True):
            writer.writerow([*(row[name] for name in columns), *theirs])
    return text.getvalue().encode()


def rows_of(record: Record) -> list[Row]:
    """A row for each label, with every one of our columns."""
    names = (*COLUMNS, *PATIENT_COLUMNS)
    return [{name: as_cell(row.get(name)) for name in names} for row in _values(record)]


def as_cell(value: object) -> str:
    """As text, with a quote before what a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _values(record: Record) -> Iterator[dict[str, object]]:
    scan = {**record, "outputs": ";".join(record["outputs"])}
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
        yield {**scan, **entry, **label} | {f"extent_{axis}_mm": mm for axis, mm in extents}
