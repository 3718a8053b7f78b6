"""What we may notice about a scan or its result, and what follows from each thing noticed.

Where the right answer can be known, it is given, and there is nothing to report. All else has a
code here. docs/reference/troubleshooting.md explains each.
"""

import difflib
from collections.abc import Collection, Iterable
from enum import Enum

from monai_triton.core.errors import ScanError
from monai_triton.core.report import ReportWarning, SegmentationReport


class Kind(Enum):
    """What every entrance does about a finding."""

    REFUSE = "refuse"  # the result would be wrong, or we cannot tell
    WARN = "warn"  # the result is right, and a person may want to know


KINDS: dict[str, Kind] = {
    "alternating_slices": Kind.REFUSE,
    "assumed_geometry": Kind.REFUSE,
    "assumed_spacing": Kind.REFUSE,
    "blank_slices": Kind.REFUSE,
    "implausible_spacing": Kind.REFUSE,
    "interrupted": Kind.REFUSE,
    "inverted_greys": Kind.REFUSE,
    "no_orientation": Kind.REFUSE,
    "not_hounsfield": Kind.REFUSE,
    "orientation_conflict": Kind.REFUSE,
    "spacing_conflict": Kind.REFUSE,
    "voxel_order": Kind.REFUSE,
    "wrong_modality": Kind.REFUSE,
    "demo_weights": Kind.WARN,
    "edited": Kind.WARN,
    "empty_mask": Kind.WARN,
    "fast_fallback": Kind.WARN,
    "fast_unavailable": Kind.WARN,
    "focused_unavailable": Kind.WARN,
    "gpu_fallback": Kind.WARN,
    "images_passed_over": Kind.WARN,
    "outdated": Kind.WARN,
    "removed_components": Kind.WARN,
    "resampled_grid": Kind.WARN,
    "sform_qform_differ": Kind.WARN,
    "touches_edge": Kind.WARN,
    "withdrawn": Kind.WARN,
}
REFUSED = tuple(code for code, kind in KINDS.items() if kind is Kind.REFUSE)


def split_codes(text: str) -> list[str]:
    """Commas or spaces part them."""
    return text.lower().replace(",", " ").split()


def parse_accept(typed: str | Iterable[str] | None) -> tuple[str, ...]:
    """The codes that a user accepts, sorted. An unknown one raises."""
    texts = [typed] if isinstance(typed, str) else typed or ()
    codes = {code for text in texts for code in split_codes(str(text))}
    for code in codes - KINDS.keys():
        close = difflib.get_close_matches(code, REFUSED, 1)
        hint = f"did you mean {close[0]}?" if close else f"the codes are {', '.join(REFUSED)}"
        raise ValueError(f"{code!r} is no code that can be accepted; {hint}")
    return tuple(sorted(codes.intersection(REFUSED)))


def refusing(
    findings: Iterable[ReportWarning], accept: Collection[str] = ()
) -> list[ReportWarning]:
    """Those that stand in the way of a result."""
    return [f for f in findings if f["code"] in REFUSED and f["code"] not in accept]


def refuse(findings: Collection[ReportWarning], accept: Collection[str] = ()) -> list[str]:
    """Raises, with the first one's code, if any stands in the way. Gives the codes let through."""
    if against := refusing(findings, accept):
        causes = "; ".join(dict.fromkeys(finding["message"] for finding in against))
        codes = ",".join(dict.fromkeys(finding["code"] for finding in against))
        raise ScanError(f"{causes}. If you know better, pass --accept {codes}", against[0]["code"])
    return sorted({finding["code"] for finding in refusing(findings)})


def enforce_findings(report: SegmentationReport, accept: Collection[str]) -> None:
    """As `refuse`, for a finished report, which then records what was accepted."""
    if accepted := refuse(report["warnings"], accept):
        report["accepted"] = accepted
