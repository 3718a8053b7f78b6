"""Draft a manifest, for the command and for Python."""

import os
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.drafting.offers import Listing, list_files
from monai_triton.drafting.rows import DraftRow, draft_rows
from monai_triton.drafting.saving import check_target, save
from monai_triton.finding.manifest.columns import CASE, NOTE, USE
from monai_triton.finding.selection import parse_rules

_Path = str | os.PathLike[str]
_Texts = str | Iterable[str]


def draft_manifest(
    scans: _Path | Iterable[_Path] = (),
    *,
    out: _Path,
    series: _Texts = (),
    exclude: _Texts = (),
    identify: bool = False,
    pacs: str | None = None,
    patient_ids: _Texts = (),
    accessions: _Texts = (),
    date: str | None = None,
    modalities: _Texts = (),
    ca_file: _Path | None = None,
    timeout: float = 600,
) -> list[dict[str, Any]]:
    """Draft a manifest from an export or from a PACS, as `monai-triton manifest` does.

    The draft has a row for each series, and marks the likely one of each study. It needs no
    server. Notices, and files that cannot be read, come as Python warnings.

    Args:
        scans: Image files, DICOM folders, zips or globs. Give these or a `pacs`.
        out: The new .csv or .xlsx file.
        series: Rules that steer the mark, such as `description=venous`.
        exclude: Globs of files and folders to leave out.
        identify: Whether to list patients' names and IDs, study dates and accession numbers.
        pacs: The DICOMweb URL of a PACS. It needs at least one of the next four.
        patient_ids: The patients whose studies to list.
        accessions: The accession numbers of the studies to list.
        date: The studies' date, such as `2024-01-31`, `2024` or `2023-06..2024`.
        modalities: The modalities of the series to list.
        ca_file: A file of certificates to trust for the PACS.
        timeout: The most seconds to wait for an answer of the PACS.

    Returns:
        The draft's rows. An empty cell is None.

    Raises:
        ValueError: An argument is wrong.
        ScanError: There is no scan to list.
        OutputError: The file exists already, or cannot be written.
        MonaiTritonError: The PACS failed.
    """
    asked = _texts(patient_ids), _texts(accessions), date or "", _texts(modalities)
    certificates = Path(ca_file) if ca_file else None
    search = ArchiveSearch(pacs, *asked, certificates, timeout)
    draft = write_draft(_texts(scans), Path(out), _texts(series), _texts(exclude), search, identify)
    for text in (*draft.errors, *draft.notices):
        warnings.warn(text, stacklevel=2)
    return draft.rows


@dataclass(frozen=True)
class ArchiveSearch:
    """The options for a PACS, as the user gave them."""

    url: str | None
    patient_ids: Sequence[str]
    accessions: Sequence[str]
    date: str
    modalities: Sequence[str]
    ca_file: Path | None
    timeout_s: float

    @property
    def asks(self) -> bool:
        """Whether it says which studies are wanted."""
        return bool(self.patient_ids or self.accessions or self.date or self.modalities)


@dataclass(frozen=True)
class WrittenDraft:
    """A draft that has been written."""

    rows: list[DraftRow]
    notices: list[str]
    errors: list[str]


def write_draft(
    scans: Sequence[str],
    out: Path,
    series: Sequence[str],
    exclude: Sequence[str],
    search: ArchiveSearch,
    identify: bool,
) -> WrittenDraft:
    """List the scans or ask the PACS, and write the draft. It raises as `draft_manifest` does."""
    rules = parse_rules(series)
    if bool(scans) == bool(search.url):
        raise ValueError("give either an export, or --pacs with the studies to ask it for")
    if search.asks != bool(search.url):
        raise ValueError(
            "--pacs goes together with --patient-id, --accession, --date or --modality; in an "
            "export, --series chooses by date and modality"
        )
    check_target(out)
    url = search.url
    listing = _of_pacs(url, search) if url else list_files(scans, exclude, out, identify=identify)
    if not listing.offers:
        causes = some([*listing.errors, *listing.notices]) or "no study fits the query"
        raise ScanError(f"there is no scan to list: {causes}", "no_scan")
    rows = draft_rows(listing.offers, rules, identify=identify)
    save(rows, out, listing.access)
    if doubts := list(dict.fromkeys(str(row[CASE]) for row in rows if row[NOTE])):
        listing.notices.append(f"see the column {NOTE} for {len(doubts)} case(s): {some(doubts)}")
    if not any(row[USE] for row in rows):
        listing.errors.append(f"no row is marked; put an x under {USE!r} for each scan to take")
    return WrittenDraft(rows, listing.notices, listing.errors)


def _of_pacs(url: str, search: ArchiveSearch) -> Listing:
    from monai_triton.finding.pacs import Pacs  # it needs the extra, and names it

    pacs = Pacs.at(url, search.timeout_s, search.ca_file)
    from monai_triton.drafting.query import PacsQuery, list_pacs

    values = search.patient_ids, search.accessions, [m.upper() for m in search.modalities]
    ids, accessions, modalities = (tuple(dict.fromkeys(map(str.strip, each))) for each in values)
    if not all((*ids, *accessions, *modalities)):  # it would match every study
        raise ValueError("a patient's ID, an accession number or a modality is empty")
    return list_pacs(pacs, PacsQuery(ids, accessions, search.date, modalities))


def _texts(given: Any) -> list[str]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return [str(item) for item in (given if several else [given])]
