"""The part of MONAI Label's protocol that its Slicer and OHIF plugins use for automatic segmentation."""

import json
import re
import secrets
from dataclasses import replace
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse, PlainTextResponse
from urllib3 import encode_multipart_formdata

from monai_triton.core import VERSION
from monai_triton.core.card import ModelCard
from monai_triton.core.errors import ScanError
from monai_triton.core.report import origin_of
from monai_triton.core.scan import Scan
from monai_triton.finding.pacs import Pacs, PacsError
from monai_triton.finding.selection import Rules
from monai_triton.formats import nifti, nrrd
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.web.gateway import received
from monai_triton.web.gateway.offers import MOST_LABELS, Offer, chosen
from monai_triton.web.gateway.received import Form
from monai_triton.web.gateway.refusals import ASK, Refusal
from monai_triton.web.gateway.service import Gateway, address_of
from monai_triton.web.gateway.uploads import UploadName, sender_of

Output = Literal["all", "image", "json"]
_BYTES = "application/octet-stream"
_ANOTHER = "choose another series"
_EXTENSIONS = (".nrrd", ".nii.gz", ".nii")


def routes(gateway: Gateway) -> APIRouter:
    """Return the protocol's routes. `/train/` is left out: Slicer takes any 200 for a running training."""
    router = APIRouter()

    @router.get("/auth/")
    async def auth() -> dict[str, bool]:
        return {"enabled": False}

    @router.get("/info/")
    def info() -> dict[str, Any]:
        return _info(gateway.offers.all())

    @router.get("/logs/")
    async def logs(request: Request) -> Response:
        lines = [line for to, line in list(gateway.viewer_log) if to == address_of(request)]
        return PlainTextResponse("\n".join(lines[-100:]) or "Nothing yet.")

    @router.put("/datastore/")
    def upload(request: Request, image: str, form: Form) -> dict[str, str]:
        part, name = received.part_of(form, "file"), _name(request, image, form)
        with received.as_file(part) as file:
            gateway.uploads.put(name, file, sender_of(part))
        return {"image": image}

    @router.put("/datastore/label")
    def submit(request: Request, image: str, form: Form) -> dict[str, str]:
        part, name = received.part_of(form, "label"), _name(request, image, form)
        label_info = received.params_of(form).get("label_info")
        with received.as_file(part) as file:
            kept = gateway.corrections.keep(name, file, sender_of(part), label_info)
        return {"image": image} | kept

    @router.get("/datastore/label")
    def fetch(request: Request, label: str, tag: str = "") -> Response:
        # The client sends no ID with this call, so the tag stands for it.
        content = gateway.corrections.last(UploadName(label, address_of(request), tag.strip()))
        headers = {"Content-Disposition": 'attachment; filename="label.seg.nrrd"'}
        return Response(content, headers=headers, media_type=_BYTES)

    @router.post("/infer/{model}")
    async def infer(
        request: Request, model: str, form: Form, image: str = "", output: Output = "all"
    ) -> Response:
        name = _name(request, image, form)
        return await gateway.run_slow(lambda: _infer(gateway, request, model, name, form, output))

    return router


def _info(offers: list[Offer]) -> dict[str, Any]:
    return {
        "name": "monai-triton",
        "version": VERSION,
        "description": "Models on a Triton server",
        "labels": _all_names(offers),
        "models": {
            offer.id: {
                "type": "segmentation",
                "description": offer.description,
                "dimension": 3,
                "labels": offer.consecutive_values,
                "config": {"mode": offer.modes},  # a list is a menu
            }
            for offer in offers
        },
        **{key: {} for key in ("trainers", "strategies", "scoring", "train_stats", "datastore")},
    }


def _all_names(offers: list[Offer]) -> list[str]:
    return list(dict.fromkeys(name for offer in offers for name in offer.names))


def _name(request: Request, image: str, form: Form) -> UploadName:
    client_id = received.params_of(form).get("client_id")
    return UploadName(image, address_of(request), str(client_id or "").strip())


def _infer(
    gateway: Gateway, request: Request, model: str, name: UploadName, form: Form, output: Output
) -> Response:
    params, offers = received.params_of(form), gateway.offers.all()
    offer = chosen({offer.id: offer for offer in offers}, model)
    if (extension := params.get("result_extension") or ".nrrd") not in _EXTENSIONS:
        cure = f"set `result_extension` to {' or '.join(_EXTENSIONS)}"
        raise Refusal(422, "the gateway writes no such format", cure)
    if "file" in form:
        scan = received.read_part(form, "file", offer.card.limits)
    else:
        scan = _named_scan(gateway, offer, offers, name, output)
    mode, values = params.get("mode", "exact"), offer.consecutive_values
    labels, report = gateway.segment(request, offer, scan, mode, values)
    gateway.uploads.note_mask(name, offer.names, is_region=offer.is_region)
    fields = {"label_names": values, "report": report}
    if output == "json":
        return JSONResponse(fields)
    if output == "image" and isinstance(scan, DicomScan):
        labels = scan.stack.to_slices(labels).T  # tilted or uneven slices, as the viewer has them
    origin = origin_of(report)
    if extension == ".nrrd":  # OHIF cannot unpack an odd number of voxels
        content = nrrd.encode(labels, scan, packed=output == "all", origin=origin)
    else:
        content = nifti.encode(labels, scan, packed=extension == ".nii.gz", comment=origin)
    if output == "image":
        return Response(content, media_type=_BYTES)
    # The client saves it under this name, in a folder that other users may share.
    image = (f"mask-{secrets.token_hex(8)}{extension}", content, _BYTES)
    body, media_type = encode_multipart_formdata({"params": json.dumps(fields), "image": image})
    return Response(body, media_type=media_type)  # in one piece: the client misreads chunks


def _named_scan(
    gateway: Gateway, offer: Offer, offers: list[Offer], name: UploadName, output: Output
) -> Scan:
    """Return the upload, or the PACS's series, that a request names."""
    pacs, is_uid = gateway.settings.pacs, re.fullmatch(r"\d+(\.\d+)+", name.text, re.ASCII)
    # An upload may be named like a series, but OHIF, which sends no ID, never means one.
    as_ohif = is_uid and output == "image" and not name.client_id
    if not as_ohif and not (is_uid and pacs and not gateway.uploads.find(name).record):
        return received.read(gateway.uploads.scan(name), offer.card.limits)
    if as_ohif and not set(offer.names) <= set(sorted(_all_names(offers))[:MOST_LABELS]):
        cause = f"the models have over {MOST_LABELS} labels together, which OHIF would mix up"
        raise Refusal(409, cause, f"{ASK} to offer fewer, with --model")
    if not pacs:
        cause = "the gateway has no PACS to take this series from"
        raise Refusal(501, cause, f"{ASK} to pass --pacs")
    return _fetch(pacs, name.text, offer.card)


def _fetch(pacs: Pacs, uid: str, card: ModelCard) -> DicomScan:
    """Fetch a series. It must be one volume of all its images, since OHIF lays the mask over those."""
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
