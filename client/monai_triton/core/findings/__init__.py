"""What may be noticed about a scan or its result, and whether that refuses the scan.

Where the right answer can be known, it is given, and there is nothing to report. Every other finding
has a code here. docs/reference/troubleshooting.md explains each code.
"""

import difflib
from collections.abc import Collection, Iterable

from monai_triton.core.errors import ScanError
from monai_triton.core.report import ReportWarning, SegmentationReport

# The result would be wrong, or we cannot tell. The command, Python, gateway and node all refuse it.
REFUSED = (
    "alternating_slices",
    "assumed_geometry",
    "assumed_spacing",
    "blank_slices",
    "implausible_spacing",
    "interrupted",
    "inverted_greys",
    "no_orientation",
    "not_hounsfield",
    "orientation_conflict",
    "spacing_conflict",
    "voxel_order",
    "wrong_modality",
)
# The result is right, and a person may want to know.
WARNED = (
    "covered",
    "demo_weights",
    "edited",
    "empty_mask",
    "fast_fallback",
    "fast_unavailable",
    "focused_unavailable",
    "gpu_fallback",
    "images_passed_over",
    "organ_not_found",
    "outdated",
    "removed_components",
    "resampled_grid",
    "sform_qform_differ",
    "touches_crop",
    "touches_edge",
    "withdrawn",
)


def split_codes(text: str) -> list[str]:
    """Return the codes in a text, which commas or spaces separate."""
    return text.lower().replace(",", " ").split()


def parse_accept(typed: str | Iterable[str] | None) -> tuple[str, ...]:
    """Return the codes that a user accepts, sorted. Raise ValueError for an unknown code."""
    texts = [typed] if isinstance(typed, str) else typed or ()
    codes = {code for text in texts for code in split_codes(str(text))}
    for code in codes.difference(REFUSED, WARNED):
        close = difflib.get_close_matches(code, REFUSED, 1)
        hint = f"did you mean {close[0]}?" if close else f"the codes are {', '.join(REFUSED)}"
        raise ValueError(f"{code!r} is no code that can be accepted; {hint}")
    return tuple(sorted(codes.intersection(REFUSED)))


def refusing(
    findings: Iterable[ReportWarning], accept: Collection[str] = ()
) -> list[ReportWarning]:
    """Return the findings that refuse the scan, leaving out those that the user accepts."""
    return [f for f in findings if f["code"] in REFUSED and f["code"] not in accept]


def refuse(findings: Collection[ReportWarning], accept: Collection[str] = ()) -> list[str]:
    """Raise `ScanError` if any finding refuses the scan. Else return the codes that were accepted."""
    if against := refusing(findings, accept):
        causes = "; ".join(dict.fromkeys(finding["message"] for finding in against))
        codes = list(dict.fromkeys(finding["code"] for finding in against))
        raise ScanError(causes, codes[0], codes)
    return sorted({finding["code"] for finding in refusing(findings)})


def enforce_findings(report: SegmentationReport, accept: Collection[str]) -> None:
    """Apply `refuse` to a finished report's warnings, and record in it what was accepted."""
    if accepted := refuse(report["warnings"], accept):
        report["accepted"] = accepted
