"""OHIF's side: it names a series of the PACS, and copies the reply's bytes over that series' images."""

import re
from dataclasses import replace

from monai_triton.core.card import ModelCard
from monai_triton.core.errors import ScanError
from monai_triton.finding.pacs import Pacs, PacsError
from monai_triton.finding.selection import Rules
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.web.gateway.refusals import ASK, Refusal

_ANOTHER = "choose another series"


def is_uid(name: str) -> bool:
    """Return whether a name has the form of a DICOM UID."""
    return bool(re.fullmatch(r"\d+(\.\d+)+", name, re.ASCII))


def fetch(pacs: Pacs | None, uid: str, card: ModelCard) -> DicomScan:
    """Fetch a series from the PACS. It must be one volume of all its images, as the viewer assumes."""
    if not pacs:
        raise Refusal(
            501, "the gateway has no PACS to take this series from", f"{ASK} to pass --pacs"
        )
    (found,) = pacs.find(uid, Rules(), look_inside=False)
    try:
        scan = found.read(card.limits)
    except PacsError as error:
        raise Refusal(502, "the PACS did not give the series", f"try again, or {ASK}") from error
    except ScanError as error:
        if not found.series:
            cause = "the gateway's PACS does not have this series"
            raise Refusal(404, cause, f"{ASK} whether --pacs is the viewer's archive") from error
        cause = str(error).removeprefix(f"{found.name}: ").partition("; ")[0]
        cause = "it holds several volumes" if error.code == "series" else cause
        raise Refusal(422, f"the series cannot be segmented: {cause}", _ANOTHER) from error
    assert isinstance(scan, DicomScan) and found.series
    left_out = any(warning["code"] == "images_passed_over" for warning in scan.warnings)
    if left_out or len({image.uid for image in scan.stack.slices}) != found.series.slices:
        cause = "the series has images that are not of its volume, so the viewer would misplace the mask"
        raise Refusal(422, cause, f"{_ANOTHER}, or run `monai-triton segment --pacs --store`")
    return replace(scan, name="the series")
