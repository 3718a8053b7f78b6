"""What the page's list shows of one case, to one reader."""

from collections.abc import Sequence
from typing import Any

from monai_triton.cohort.record.ranking import RankedCase
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.verdicts import ReviewStatus
from monai_triton.cohort.stored import StoredCase
from monai_triton.core.report import LabelEntry


def list_entry(case: StoredCase, ranked: RankedCase, *, blind: bool) -> dict[str, Any]:
    """Return the JSON object that the page's script takes for one case, without its verdicts."""
    record = ranked.record
    report, codes = record.report, [flag["code"] for flag in record.flags]
    unmeasured = record.is_withheld or (record.error and case.files.changed)
    measured = report and case.files.sha256 and not unmeasured
    volume, size = size_of(report["labels"], record) if report and measured else (None, "")
    return {
        "id": case.stem,
        "case": case.name,
        "model": ranked.model,
        "name": " · ".join(filter(None, (case.name, ranked.model))),
        "kinds": ranked.kinds,
        "problems": ranked.problems,
        "usual": ranked.usual,
        "codes": list(dict.fromkeys(codes)),
        "edited": "edited" in codes,
        "edited_by": [] if blind else record.edited_by,
        "missing": record.has_result and case.scan_is_missing,
        "volume": volume,
        "size": size,
        "dice": ranked.dice,
        "score": ranked.score,
        "columns": list(record.case.columns.items()) if record.case and not blind else [],
    }


def verdict_of(status: ReviewStatus) -> dict[str, Any]:
    """Return the JSON object of one reader's verdict and note."""
    return {key: getattr(status, key) for key in ("verdict", "stale", "time", "note")}


def other_verdicts(status: ReviewStatus, reader: str) -> dict[str, Any]:
    """Return what the other readers have said of a case, and how a difference was settled."""
    own = status.of(reader)
    others = [
        {"reader": name} | verdict_of(s) for name, s in status.readers.items() if s is not own
    ]
    settled = None if status.settled_by is None else {"reader": status.settled_by}
    return {
        "others": [other for other in others if other["verdict"] or other["note"]],
        "disputed": status.needs_settling,
        "settled": settled and settled | verdict_of(status),
    }


def size_of(labels: Sequence[LabelEntry], record: Record | None = None) -> tuple[float | None, str]:
    """Return the total volume as a number and as text; the largest label's, if they may overlap."""
    if record and record.lacks_organ:
        labels = [label for label in labels if label["volume_ml"] is not None]
        if not labels:
            return None, "organ not found"
    if len({label["channel"] for label in labels}) > 1:
        largest = max(labels, key=lambda label: label["voxels"])
        volume, text = size_of([largest])
        return volume, f"{largest['name']} {text}"
    if any(label["volume_ml"] is None for label in labels):
        return (count := sum(label["voxels"] for label in labels)), f"{count:,} voxels"
    return (ml := sum(label["volume_ml"] or 0 for label in labels)), f"{ml:.1f} ml"
