"""A result's SeriesDescription, which is all that a PACS's list shows of it."""

import re
from dataclasses import dataclass
from typing import cast

from monai_triton.core.report import SegmentationReport, has_warning
from monai_triton.formats.dicom.source import SourceSeries, long_string

_MOST_BYTES = 64
_KEY = "source_series"


@dataclass(frozen=True)
class SeriesName:
    """Which series a result is of. The node says so, since it may segment several of a study."""

    number: str = ""  # and which volume
    text: str = ""  # its own description, which is the first to be cut short

    @classmethod
    def of(cls, source: SourceSeries, number: str, volume: int, description: str) -> "SeriesName":
        """Without a description in which the patient's name or ID was typed."""
        number = number if re.fullmatch(r"-?[0-9]{1,12}", number) else f"..{source.series_uid[-6:]}"
        words = [source.patient["id"], *re.split(r"[\W_]+", source.patient["name"])]
        named = any(len(word) > 2 and word.casefold() in description.casefold() for word in words)
        return cls(
            f", series {number}{f' vol {volume}' * bool(volume)}", "" if named else description
        )

    def added_to(self, report: SegmentationReport) -> SegmentationReport:
        """A copy, for the writers alone."""
        return cast(SegmentationReport, {**report, _KEY: self})


def describe(report: SegmentationReport, run: int, headline: str = "") -> str:
    """The `headline` leads it, if that cuts off nothing but the source's own description."""
    series = cast(SeriesName, report.get(_KEY, SeriesName()))
    use = "DEMO, not for real scans" if has_warning(report, "demo_weights") else "Research only"
    use += ", doubtful" * bool(report.get("accepted")) + ", edited" * has_warning(report, "edited")
    use += f", run {run}" * (run > 1)
    start = long_string(f"{use}: {report['model']}").encode()[: _MOST_BYTES - len(series.number)]
    text = start.decode(errors="ignore") + series.number
    if headline and (longer := f"{headline}; {text}") == long_string(longer):
        text = longer
    return long_string(f"{text} {series.text}")
