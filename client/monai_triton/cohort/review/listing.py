"""What the page's list shows of one case, to one reader."""

from collections.abc import Sequence
from typing import Any

from monai_triton.cohort.record.masks import MaskFiles
from monai_triton.cohort.record.ranking import RankedCase
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.verdicts import ReviewStatus, VerdictFile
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


def what_was_said(
    masks: MaskFiles, file: VerdictFile, status: ReviewStatus, reader: str, *, blind: bool
) -> dict[str, Any]:
    """Return the rest of that object: the case's `state`, and the verdicts that this reader may see."""
    own = status.of(reader)
    case = ReviewStatus() if blind else status
    others = {name: s for name, s in case.readers.items() if s is not own and (s.verdict or s.note)}
    settled = None if case.settled_by is None else {"reader": case.settled_by} | _verdict_of(case)
    return _verdict_of(own) | {
        "state": f"{masks.state}.{file.revision_of(reader)}",
        "others": [{"reader": name} | _verdict_of(other) for name, other in others.items()],
        "outcome": str(case),  # as the table has it
        "settled": settled,
        "all_verdicts": "" if blind else file.revision,
    }


def _verdict_of(status: ReviewStatus) -> dict[str, Any]:
    return {key: getattr(status, key) for key in ("verdict", "stale", "time", "note")}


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
