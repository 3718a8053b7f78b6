"""A report, or a long list, in one line."""

from monai_triton.core.report import SegmentationReport


def summary(report: SegmentationReport, most: int = 6) -> str:
    """The volumes of the largest labels, in one line."""
    found = sorted((e for e in report["labels"] if e["voxels"]), key=lambda e: -e["voxels"])
    parts = [
        f"{e['name']} {e['voxels']:,} voxels"
        if e["volume_ml"] is None
        else f"{e['name']} {e['volume_ml']:.1f} ml"
        for e in found[:most]
    ]
    more = f" and {len(found) - most} more" if len(found) > most else ""
    return ", ".join(parts) + more if found else "nothing found"


def some(items: list[str], most: int = 4) -> str:
    """The first few items, and a count of the rest."""
    return ", ".join(items[:most]) + (f" and {len(items) - most} more" if len(items) > most else "")
