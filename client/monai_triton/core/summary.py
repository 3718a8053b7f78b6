"""A report, or a long list, in one line."""

from collections.abc import Sequence

from monai_triton.core.report import (
    ReportWarning,
    SegmentationReport,
    covered,
    cut_by_crop,
    cut_by_edge,
    has_warning,
)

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
    nothing = "organ not found" if has_warning(report, "organ_not_found") else "nothing found"
    return some(parts, most) or nothing


def briefly(warnings: Sequence[ReportWarning]) -> list[ReportWarning]:
    """Return the warnings for a person to read: many labels that one thing cuts share one line."""
    lines = list(warnings)
    for unnamed in (cut_by_edge(""), cut_by_crop(""), covered("")):
        code, ending = unnamed["code"], unnamed["message"]
        cut = [entry["message"].removesuffix(ending) for entry in lines if entry["code"] == code]
        if len(cut) > _MOST_CUT:
            plural = ending.replace(" is ", " are ").replace("its volume", "their volumes")
            lines = [entry for entry in lines if entry["code"] != code]
            lines.append({"code": code, "message": some(cut) + plural})
    return lines


def some(items: list[str], most: int = 4) -> str:
    """Return the first few items as a text, with a count of the rest."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
