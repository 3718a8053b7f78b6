"""A result's SeriesDescription, which is all that a PACS's list shows of the result."""

import re
from dataclasses import dataclass

from monai_triton.core.report import SegmentationReport, has_warning
from monai_triton.formats.dicom.patients import PatientIdentifiers
from monai_triton.formats.dicom.source import SourceSeries, long_string

_MOST_BYTES = 64


@dataclass(frozen=True)
class NodeRun:
    """Which series the DICOM node segmented, and how often. A study may get several results."""

    count: int = 0  # of the series' results, each of which replaces the last; 0 without a node
    series: str = ""  # the words that give the source's number and volume
    description: str = ""  # the source's, which is the first text to be cut short

    @classmethod
    def of(
        cls, count: int, source: SourceSeries, number: str, volume: int, description: str
    ) -> "NodeRun":
        """Name the source series, but without a description that may identify its patient."""
        number = number if re.fullmatch(r"-?[0-9]{1,12}", number) else f"..{source.series_uid[-6:]}"
        patient = PatientIdentifiers(source.patient["name"], source.patient["id"])
        series = f", series {number}{f' vol {volume}' * bool(volume)}"
        return cls(count, series, "" if patient.may_be_in(description) else description)


def describe(report: SegmentationReport, run: NodeRun, headline: str = "") -> str:
    """Return the description. The headline leads, if it cuts off only the source's description."""
    use = "DEMO, not for real scans" if has_warning(report, "demo_weights") else "Research only"
    use += ", doubtful" * bool(report.get("accepted")) + ", edited" * has_warning(report, "edited")
    use += f", run {run.count}" * (run.count > 1)
    start = long_string(f"{use}: {report['model']}").encode()[: _MOST_BYTES - len(run.series)]
    text = start.decode(errors="ignore") + run.series
    if headline and (longer := f"{headline}; {text}") == long_string(longer):
        text = longer
    return long_string(f"{text} {run.description}")
