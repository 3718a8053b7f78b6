"""A case's entry in the review's list."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from monai_triton.cohort.record.ranking import RankedCase
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.report import LabelEntry


def entry(case: StoredCase, ranked: RankedCase) -> dict[str, Any]:
    """Return the JSON object that the page's script takes for one case."""
    record = ranked.record
    report, codes = record.report, [flag["code"] for flag in record.flags]
    unmeasured = record.is_withheld or (record.error and case.files.changed)
    measured = report and case.files.sha256 and not unmeasured
    volume, size = size_of(report["labels"]) if report and measured else (None, "")
    return {
        "id": case.stem,
        "name": case.name,
        "kinds": ranked.kinds,
        "problems": ranked.problems,
        "usual": ranked.usual,
        "codes": list(dict.fromkeys(codes)),
        "edited": "edited" in codes,
        "missing": record.has_result and case.scan_is_missing,
        "volume": volume,
        "size": size,
        "dice": ranked.dice,
        "score": ranked.score,
        "columns": list(record.case.columns.items()) if record.case else [],
        **asdict(ranked.review),
    }


def size_of(labels: Sequence[LabelEntry]) -> tuple[float, str]:
    """Return the total volume as a number and as text; the largest label's, if they may overlap."""
    if len({label["channel"] for label in labels}) > 1:
        largest = max(labels, key=lambda label: label["voxels"])
        volume, text = size_of([largest])
        return volume, f"{largest['name']} {text}"
    if any(label["volume_ml"] is None for label in labels):
        return (count := sum(label["voxels"] for label in labels)), f"{count:,} voxels"
    return (ml := sum(label["volume_ml"] or 0 for label in labels)), f"{ml:.1f} ml"
