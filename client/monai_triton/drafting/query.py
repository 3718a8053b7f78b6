"""What a PACS has on offer for a query."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from fnmatch import fnmatchcase

from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.counting import counted
from monai_triton.drafting.offers import Listing, OfferedScan
from monai_triton.finding.conditions import span_of
from monai_triton.finding.pacs import Pacs
from monai_triton.finding.selection import Series
from monai_triton.formats.dicom.parsing import Dataset, hint, text
from monai_triton.formats.dicom.patients import Visit
from monai_triton.formats.dicom.reading.header import NOT_IMAGES, visit_of

_SHORT_UID_DOTS = 4  # a spreadsheet may take a UID with no more for a number or a date
_STEPS = {"StudyDate": ("%Y%m%d", timedelta(days=1)), "StudyTime": ("%H%M%S", timedelta(seconds=1))}
_TIME = re.compile(r"([01]\d|2[0-3])([0-5]\d){2}")


@dataclass(frozen=True)
class PacsQuery:
    """The studies to list. Each must fit one value of every kind that is given."""

    patient_ids: tuple[str, ...]
    accessions: tuple[str, ...]
    date: str
    modalities: tuple[str, ...]

    @property
    def _days(self) -> tuple[float, float]:
        return span_of("date", self.date) if self.date else (-math.inf, math.inf)

    def searches(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each ID or accession number with its filters. Few archives take a list of them."""
        ends = (f"{day:.0f}" if math.isfinite(day) else "" for day in self._days)
        shared = {"StudyDate": "-".join(ends)} if self.date else {}
        # Only where it is needed, since Orthanc's pages skip studies under this filter.
        if len(self.modalities) == 1 and not (self.accessions or self.patient_ids):
            shared["ModalitiesInStudy"] = self.modalities[0]
        keyword = "AccessionNumber" if self.accessions else "PatientID"
        for value in self.accessions or self.patient_ids or [""]:
            yield value, shared | ({keyword: value} if value else {})

    def fits(self, visit: Visit) -> bool:
        """Return whether a study is what was asked for. An archive may ignore or widen a filter."""
        stated = ((self.patient_ids, visit.patient_id), (self.accessions, visit.accession_number))
        for wanted, value in stated:
            if wanted and not any(each == value or fnmatchcase(value, each) for each in wanted):
                return False
        first, last = self._days
        return not self.date or first <= int(visit.date.replace("-", "") or 0) <= last


def list_pacs(pacs: Pacs, query: PacsQuery) -> Listing:
    """List the volumes of the studies that fit. This fetches each series' headers, but no pixels."""
    listing, studies, unmatched = Listing(), dict[str, Dataset](), []
    searches = list(query.searches())
    for value, filters in counted("Asking", searches, len(searches), "query"):
        matches = _all_studies(pacs, filters, pacs.search(filters))
        studies |= (fitting := {uid: m for uid, m in matches.items() if query.fits(visit_of(m))})
        unmatched += [value] * bool(value and not fitting)
    empty = []
    for uid, study in counted("Listing", studies.items(), len(studies), "study"):
        visit, series = visit_of(study), pacs.search({}, uid)
        if len(series) < (count := int(hint(study, "NumberOfStudyRelatedSeries") or 0)):
            listing.errors.append(f"the PACS lists {len(series)} of {count} series of study {uid}")
        offers = [
            offer
            for match in series.values()
            if (modality := text(match, "Modality").upper()) not in NOT_IMAGES
            and (modality in query.modalities or not query.modalities)
            for offer in _of_series(pacs, uid, match, visit)
        ]
        volumes = [o for o in offers if o.problem or (o.series and o.series.slices > 1)]
        listing.offers += volumes or offers
        empty += [uid] * (not offers)
    if empty:
        listing.notices.append(f"{len(empty)} of the studies hold no such volume: {some(empty)}")
    if unmatched:
        listing.errors.append(f"the PACS has no such study for {some(unmatched, 30)}")
    return listing


def _all_studies(
    pacs: Pacs, filters: dict[str, str], known: dict[str, Dataset]
) -> dict[str, Dataset]:
    """Complete a search's matches. Some archives cut them off, on all pages and without a sign.

    So ask again for each half of their dates, or of one day's times, until nothing new comes.
    """
    visits = [visit for visit in map(visit_of, known.values()) if visit.date]
    days = sorted({visit.date.replace("-", "") for visit in visits})
    times = sorted({time for visit in visits if _TIME.fullmatch(time := visit.when[1])})
    keyword, values = ("StudyDate", days) if len(days) > 1 else ("StudyTime", times)
    first, _, last = filters.get(keyword, "").partition("-")
    values = [each for each in values if first <= each <= (last or each)]  # so each range is less
    if len(values) < 2:
        return known
    form, step = _STEPS[keyword]
    end = values[len(values) // 2 - 1]
    halves = [f"{first}-{end}", f"{datetime.strptime(end, form) + step:{form}}-{last}"]
    if keyword == "StudyTime":
        halves[0] += ".999999"
    found = dict(known)
    for half in (filters | {keyword: each} for each in halves):
        if (matches := pacs.search(half)).keys() - known.keys():
            found |= _all_studies(pacs, half, matches)
    return found


def _of_series(pacs: Pacs, study_uid: str, match: Dataset, visit: Visit) -> Iterator[OfferedScan]:
    keywords = ("SeriesInstanceUID", "SeriesNumber", "SeriesDescription", "Modality")
    uid, number, description, modality = (text(match, keyword) for keyword in keywords)
    count = hint(match, "NumberOfSeriesRelatedInstances")
    whole = Series(
        uid, study_uid, number, description, modality, None, int(count or 0), visit=visit
    )
    image = uid if uid.count(".") > _SHORT_UID_DOTS else f"uid={uid}"
    try:
        volumes = pacs.volumes(whole, uid)
    except ScanError as error:
        yield OfferedScan(image, whole, problem=str(error).removeprefix(f"{uid}: "))
        return
    for series, volume in volumes:
        rule = f"volume={series.volume}" * bool(series.volume)
        yield OfferedScan(image, replace(series, visit=visit), rule, str(volume.problem or ""))
