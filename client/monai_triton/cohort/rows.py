"""A record as rows of results.csv: one for each label."""

from collections.abc import Iterator
from typing import Any

from monai_triton.cohort.records import Record, warnings_of

COLUMNS = (
    *("source", "study_uid", "series_uid", "series_description", "label", "label_value", "voxels"),
    *("volume_ml", "mean_intensity", "extent_lr_mm", "extent_ap_mm", "extent_si_mm", "removed_ml"),
    *("touches_edge", "warnings", "error", "outputs", "model", "model_version", "mode", "weights"),
    *("weights_sha256", "format_version"),
)
PATIENT_COLUMNS = ("patient_id", "patient_name")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Row = dict[str, str]


def rows_of(record: Record) -> list[Row]:
    """With every one of our columns."""
    names = (*COLUMNS, *PATIENT_COLUMNS)
    return [{name: as_cell(row.get(name)) for name in names} for row in _values(record)]


def as_cell(value: Any) -> str:
    """A spreadsheet would run text that starts like a formula."""
    if not isinstance(value, str):
        return "" if value is None else str(value)
    text = value.encode(errors="backslashreplace").decode()
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _values(record: Record) -> Iterator[dict[str, Any]]:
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
