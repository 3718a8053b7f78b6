"""A report, or a long list, in one line."""

from collections.abc import Sequence

from monai_triton.core.report import ReportWarning, SegmentationReport, cut_by_edge, warning

_MOST_CUT = 3  # labels that each get a line of their own


def summary(report: SegmentationReport, most: int = 6) -> str:
    """Return the volumes of the largest labels, in one line."""
    found = sorted((e for e in report["labels"] if e["voxels"]), key=lambda e: -e["voxels"])
    parts = [
        f"{e['name']} {e['voxels']:,} voxels"
        if e["volume_ml"] is None
        else f"{e['name']} {e['volume_ml']:.1f} ml"
        for e in found
    ]
    return some(parts, most) or "nothing found"


def briefly(warnings: Sequence[ReportWarning]) -> list[ReportWarning]:
    """Return the warnings for a person to read: many labels that the edge cuts share one line."""
    code, ending = "touches_edge", cut_by_edge("")["message"]
    cut = [entry["message"].removesuffix(ending) for entry in warnings if entry["code"] == code]
    if len(cut) <= _MOST_CUT:
        return list(warnings)
    message = f"{some(cut)} are cut by the scan's edge; their volumes are too low"
    others = [entry for entry in warnings if entry["code"] != code]
    return [*others, warning("touches_edge", message)]


def some(items: list[str], most: int = 4) -> str:
    """Return the first few items as a text, with a count of the rest."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
