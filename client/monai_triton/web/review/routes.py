"""What the review's page asks for. A case is named as in the records, never by a path."""

import hashlib
import json
from typing import Annotated, Any
from uuid import UUID

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse
from isal import igzip
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from monai_triton.cohort.record.verdicts import Verdict
from monai_triton.cohort.review.cohort import CohortReview
from monai_triton.cohort.review.strokes import Strokes
from monai_triton.cohort.review.view import CaseView, flat
from monai_triton.readers import reader_name

_BYTES, _BLOCK_BYTES = "application/octet-stream", 2**22


class VerdictRequest(BaseModel):
    """A verdict, a note or both, on the case as it was shown."""

    case: str
    state: str
    verdict: Verdict | None = None
    note: Annotated[str, Field(max_length=20_000)] | None = None
    old_note: str = ""
    settles: bool = False


class StrokesRequest(BaseModel):
    """`Strokes`, the name to keep them by, and the drafts that they take the place of."""

    case: str
    origin: str
    mask: str
    runs: list[int]
    name: UUID
    replaces: list[UUID]

    def strokes(self, reader: str) -> Strokes:
        """Return the strokes as this reader's."""
        fields = {"case": self.case, "origin": self.origin, "mask": self.mask}
        return Strokes(**fields, reader=reader, runs=self.runs)


def routes(cohort: CohortReview, only_reader: str | None) -> APIRouter:
    """Return the routes. Each request names its reader, unless the command has an `only_reader`."""
    router = APIRouter()

    def who(typed: str) -> str:
        return only_reader or reader_name(typed)

    def view_with(name: str, case: str, state: str) -> CaseView:
        if name not in (view := cohort.view(case, state)).volumes:
            raise HTTPException(404)
        return view

    @router.get("/reader")
    def introduce(reader: str = "") -> Response:
        return as_json({"reader": who(reader), "fixed": bool(only_reader), "blind": cohort.blind})

    @router.get("/cases")
    def cases(request: Request, reader: str = "") -> Response:
        response = as_json(cohort.listing(who(reader)))
        tag = f'"{hashlib.sha256(response.body).hexdigest()[:16]}"'
        if request.headers.get("if-none-match") == tag:
            response = Response(status_code=304)
        response.headers["ETag"] = tag
        return response

    @router.get("/view")
    def view(case: str, state: str) -> Response:
        return as_json(cohort.view(case, state).facts)

    @router.get("/slices")
    def slices(case: str, state: str, name: str) -> Response:
        return Response(view_with(name, case, state).first_slices(name), media_type=_BYTES)

    @router.get("/volume")
    def volume(case: str, state: str, name: str) -> Response:
        voxels = view_with(name, case, state).volumes[name]
        return _streamed(voxels) if name == "scan" else _packed(voxels)

    @router.get("/models-mask")
    def models_mask(case: str, state: str) -> Response:
        return _packed(cohort.models_mask(case, state))

    @router.get("/thumbnail")
    def thumbnail(case: str) -> Response:
        if not (file := cohort.thumbnail(case)).is_file() or file.is_symlink():
            raise HTTPException(404)
        return FileResponse(file, media_type="image/jpeg")

    @router.post("/verdicts")
    def save_verdict(body: VerdictRequest, reader: str = "") -> Response:
        said = body.case, body.state, body.verdict, body.note, body.old_note
        return as_json(cohort.judge(*said, reader=who(reader), settles=body.settles))

    @router.get("/strokes")
    def drafts(case: str, reader: str = "") -> Response:
        return as_json(cohort.drafts(case, who(reader)))

    @router.post("/strokes")
    def keep_strokes(body: StrokesRequest, reader: str = "") -> Response:
        cohort.keep(body.strokes(who(reader)), body.name, body.replaces)
        return as_json({})

    @router.post("/mask")
    def save_mask(body: StrokesRequest, reader: str = "") -> Response:
        return as_json(cohort.save(body.strokes(who(reader)), body.replaces))

    return router


def _streamed(voxels: NDArray[Any]) -> Response:
    channels = map(flat, voxels)
    blocks = (c[at : at + _BLOCK_BYTES] for c in channels for at in range(0, len(c), _BLOCK_BYTES))
    return StreamingResponse(blocks, media_type=_BYTES)


def _packed(labels: NDArray[Any]) -> Response:
    """Labels pack well, which counts where the port is forwarded."""
    content = igzip.compress(b"".join(map(flat, labels)), compresslevel=1)
    return Response(content, media_type=_BYTES, headers={"Content-Encoding": "gzip"})


def as_json(value: Any, status: int = 200) -> Response:
    """Return a JSON response in ASCII, since a path need not be valid Unicode."""
    return Response(json.dumps(value), status, media_type=JSONResponse.media_type)
