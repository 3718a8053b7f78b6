"""The part of MONAI Label's protocol that its Slicer and OHIF plugins use for automatic segmentation."""

import json
import secrets
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import JSONResponse, PlainTextResponse
from starlette.datastructures import FormData
from urllib3 import encode_multipart_formdata

from monai_triton.core import VERSION
from monai_triton.core.report import origin_of
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti, nrrd
from monai_triton.formats.dicom.stack import DicomScan
from monai_triton.web.gateway import archive, received
from monai_triton.web.gateway.offers import MOST_LABELS, Offer, no_such_model
from monai_triton.web.gateway.refusals import ASK, Refusal
from monai_triton.web.gateway.service import Gateway, address_of
from monai_triton.web.gateway.uploads import UploadName, sender_of

Output = Literal["all", "image", "json"]
_BYTES = "application/octet-stream"
_EXTENSIONS = (".nrrd", ".nii.gz", ".nii")


def routes(gateway: Gateway) -> APIRouter:
    """Return the protocol's routes. `/train/` is left out: Slicer takes any 200 for a running training."""
    router, most_bytes = APIRouter(), gateway.settings.upload_bytes

    @router.get("/auth/")
    async def auth() -> dict[str, bool]:
        return {"enabled": False}

    @router.get("/info/")
    def info() -> dict[str, Any]:
        return _info(gateway.offers.all())

    @router.get("/logs/")
    async def logs(request: Request) -> Response:
        return PlainTextResponse("\n".join(gateway.viewer_log(request)[-100:]) or "Nothing yet.")

    @router.put("/datastore/")
    async def upload(request: Request, image: str) -> dict[str, str]:
        def keep(form: FormData) -> None:
            part, name = received.part_of(form, "file"), _name(request, image, form)
            with received.as_file(part.file) as file:
                gateway.uploads.put(name, file, sender_of(part))

        async with received.form_of(request, most_bytes) as form:
            await run_in_threadpool(keep, form)
        return {"image": image}

    @router.put("/datastore/label")
    async def submit(request: Request, image: str) -> dict[str, str]:
        def keep(form: FormData) -> dict[str, str]:
            part, name = received.part_of(form, "label"), _name(request, image, form)
            label_info = received.params_of(form).get("label_info")
            with received.as_file(part.file) as file:
                return gateway.corrections.keep(name, file, sender_of(part), label_info)

        async with received.form_of(request, most_bytes) as form:
            return {"image": image} | await run_in_threadpool(keep, form)

    @router.post("/infer/{model}")
    async def infer(
        request: Request, model: str, image: str = "", output: Output = "all"
    ) -> Response:
        async with received.form_of(request, most_bytes) as form:
            name = _name(request, image, form)
            work = partial(_infer, gateway, request, model, name, form, output)
            return await gateway.run_slow(work)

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


def _name(request: Request, image: str, form: FormData) -> UploadName:
    client_id = received.params_of(form).get("client_id")
    return UploadName(image, address_of(request), str(client_id or "").strip())


def _infer(
    gateway: Gateway, request: Request, model: str, name: UploadName, form: FormData, output: Output
) -> Response:
    params, offers = received.params_of(form), gateway.offers.all()
    if not (offer := next((offer for offer in offers if offer.id == model), None)):
        raise no_such_model()
    if (extension := params.get("result_extension") or ".nrrd") not in _EXTENSIONS:
        cure = f"set `result_extension` to {' or '.join(_EXTENSIONS)}"
        raise Refusal(422, "the gateway writes no such format", cure)
    scan = _scan(gateway, offer, offers, name, form, output)
    labels, report = gateway.segment(
        request, offer, scan, params.get("mode", "exact"), offer.consecutive_values
    )
    gateway.uploads.note_mask(name, offer.names, is_region=offer.is_region)
    fields = {"label_names": offer.consecutive_values, "report": report}
    if output == "json":
        return JSONResponse(fields)
    if output == "image" and isinstance(scan, DicomScan):
        labels = scan.stack.to_slices(labels).T  # tilted or uneven slices, as the viewer has them
    if extension == ".nrrd":  # OHIF cannot unpack an odd number of voxels
        content = nrrd.encode(labels, scan, packed=output == "all", origin=origin_of(report))
    else:
        content = nifti.encode(
            labels, scan, packed=extension == ".nii.gz", comment=origin_of(report)
        )
    if output == "image":
        return Response(content, media_type=_BYTES)
    # The client saves it under this name, in a folder that other users may share.
    image = (f"mask-{secrets.token_hex(8)}{extension}", content, _BYTES)
    body, media_type = encode_multipart_formdata({"params": json.dumps(fields), "image": image})
    return Response(body, media_type=media_type)  # in one piece: the client misreads chunks


def _scan(
    gateway: Gateway,
    offer: Offer,
    offers: list[Offer],
    name: UploadName,
    form: FormData,
    output: Output,
) -> Scan:
    if "file" in form:
        return received.read_part(form, "file", offer.card.limits)
    # An upload may be named like a series, but OHIF, which sends no ID, never means one.
    as_ohif = output == "image" and not name.client_id and archive.is_uid(name.text)
    in_pacs = gateway.settings.pacs and archive.is_uid(name.text)
    if not as_ohif and not (in_pacs and not gateway.uploads.find(name).record):
        return received.read(gateway.uploads.scan(name), offer.card.limits)
    if as_ohif and not set(offer.names) <= set(sorted(_all_names(offers))[:MOST_LABELS]):
        cause = f"the models have over {MOST_LABELS} labels together, which OHIF would mix up"
        raise Refusal(409, cause, f"{ASK} to offer fewer, with --model")
    return archive.fetch(gateway.settings.pacs, name.text, offer.card)
