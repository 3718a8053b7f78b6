"""results.csv: a row per scan and label."""

import csv
from collections.abc import Iterator
from typing import Any

from monai_triton.atomic import atomic_write
from monai_triton.cohort.records import Folder, Record

COLUMNS = (
    *("source", "study_uid", "series_uid", "series_description", "label", "label_value", "voxels"),
    *("volume_ml", "mean_intensity", "extent_lr_mm", "extent_ap_mm", "extent_si_mm", "removed_ml"),
    *("touches_edge", "warnings", "error", "outputs", "model", "model_version", "mode", "weights"),
    *("weights_sha256", "format_version"),
)
_PATIENT_COLUMNS = ("patient_id", "patient_name")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def write_table(folder: Folder, *, identify: bool) -> None:
    columns = (*COLUMNS, *_PATIENT_COLUMNS) if identify else COLUMNS
    with (
        atomic_write(folder.path / "results.csv") as partial,
        partial.open("w", newline="", encoding="utf-8", errors="backslashreplace") as file,
    ):
        writer = csv.DictWriter(file, columns, extrasaction="ignore")
        writer.writeheader()
        for _, record in folder.records():
            writer.writerows({k: _as_text(v) for k, v in row.items()} for row in _rows(record))


def _as_text(value: Any) -> Any:
    """A spreadsheet would run text that starts like a formula."""
    return f"'{value}" if isinstance(value, str) and value.startswith(_FORMULA_STARTS) else value


def _rows(record: Record) -> Iterator[dict[str, Any]]:
    scan = record | {"outputs": ";".join(record["outputs"])}
    scan |= {f"patient_{name}": value for name, value in record.get("patient", {}).items()}
    if not (report := record["report"]):
        yield scan
        return
    scan |= {name: report[name] for name in ("model", "model_version", "mode")}
    scan |= {"weights": report["weights"]["source"], "weights_sha256": report["weights"]["sha256"]}
    scan["warnings"] = ";".join(dict.fromkeys(warning["code"] for warning in report["warnings"]))
    for entry in report["labels"]:
        extents = zip(("lr", "ap", "si"), entry["extent_mm"] or (), strict=False)
        label = {"label": entry["name"], "label_value": entry["value"]}
        yield scan | entry | label | {f"extent_{axis}_mm": mm for axis, mm in extents}
