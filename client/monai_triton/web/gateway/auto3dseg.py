"""The remote protocol of SlicerMONAIAuto3DSeg. It has no options, so each mode is a model of its own."""

import csv
import html
import io
from typing import Any

from fastapi import APIRouter, Request, Response
from pydicom.sr.coding import Code

from monai_triton.core import VERSION
from monai_triton.core.report import origin_of
from monai_triton.core.scan import as_channels
from monai_triton.formats import nrrd
from monai_triton.formats.dicom.writing.anatomy import anatomy_of
from monai_triton.web.gateway import received
from monai_triton.web.gateway.offers import Offer, chosen
from monai_triton.web.gateway.service import Gateway

_PARTS = ("image_file", "image_file_2", "image_file_3", "image_file_4")
_SEQUENCES = (
    "SegmentedPropertyCategoryCodeSequence",
    "SegmentedPropertyTypeCodeSequence",
    "SegmentedPropertyTypeModifierCodeSequence",
    "AnatomicRegionSequence",
    "AnatomicRegionModifierSequence",
)
_FIELDS = ("CodingSchemeDesignator", "CodeValue", "CodeMeaning")


def routes(gateway: Gateway) -> APIRouter:
    """Return the protocol's routes, which keep nothing between calls."""
    router = APIRouter()

    def menu() -> dict[str, tuple[Offer, str]]:
        pairs = ((offer, mode) for offer in gateway.offers.all() for mode in offer.modes)
        return {o.id if mode == "exact" else f"{o.id}@{mode}": (o, mode) for o, mode in pairs}

    @router.get("/monaiinfo")
    async def version() -> str:
        return f"monai-triton {VERSION}"

    @router.get("/models")
    def models() -> list[dict[str, Any]]:
        return [_entry(id, *pair) for id, pair in menu().items()]

    @router.get("/modelinfo")
    def model(id: str) -> dict[str, Any]:
        return _entry(id, *chosen(menu(), id))

    @router.get("/labelDescriptions")
    def labels(id: str) -> Response:
        return Response(_descriptions(chosen(menu(), id)[0]), media_type="text/csv")

    @router.post("/infer")
    async def infer(request: Request, model_name: str, form: received.Form) -> Response:
        def work() -> bytes:
            offer, mode = chosen(menu(), model_name)
            scans, limits = [], offer.card.limits
            for number, part in enumerate(_PARTS, 1):
                if number == 1 or part in form:
                    scans.append(received.read_part(form, part, limits, f"input {number}"))
            scan = scans[0] if len(scans) == 1 else as_channels(scans)
            labels, report = gateway.segment(request, offer, scan, mode, offer.model_values)
            return nrrd.encode(labels, scan, origin=origin_of(report))

        return Response(await gateway.run_slow(work), media_type="application/octet-stream")

    return router


def _entry(id: str, offer: Offer, mode: str) -> dict[str, Any]:
    channels = offer.card.channels if len(offer.card.channels) > 1 else ["Input volume"]
    return {
        "id": id,
        "title": offer.id if mode == "exact" else f"{offer.id} - {mode}",
        "version": str(offer.version),
        "description": offer.description,
        "details": f"<p>{html.escape(offer.description)}<p>{html.escape(', '.join(offer.names))}",
        "imagingModality": offer.card.modality or "",
        "inputs": [{"title": channel} for channel in channels],
        "segmentNames": offer.names,
        "sampleData": None,
        "deprecated": False,
    }


def _descriptions(offer: Offer) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(["LabelValue", "Name", *(f"{s}.{f}" for s in _SEQUENCES for f in _FIELDS)])
    for name, value in offer.model_values.items():
        row = [value, name]
        for code in _codes(name):
            row += [code.scheme_designator, code.value, code.meaning] if code else ["", "", ""]
        writer.writerow(row)
    return text.getvalue()


def _codes(name: str) -> tuple[Code | None, ...]:
    """Return a label's DICOM codes. An unknown name gets none, or the plugin would rename it."""
    if not (known := anatomy_of(name)):
        return (None,) * len(_SEQUENCES)
    type_side, region_side = (None, known.side) if known.region else (known.side, None)
    return known.category, known.type, type_side, known.region, region_side
