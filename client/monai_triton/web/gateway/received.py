"""What a request brings: its form, within the size limit, and the volume files in it."""

import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from fastapi import Depends, Request
from starlette.datastructures import FormData, UploadFile
from starlette.types import Message

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import same_grid
from monai_triton.core.scan import Scan
from monai_triton.formats.files import GZIP_MAGIC, File, reading
from monai_triton.formats.volumes import codec
from monai_triton.web.gateway.refusals import ASK, Refusal

_HEADER_BYTES = 2**20


async def _form_of(request: Request) -> AsyncIterator[FormData]:
    """Parse a request's form. The bytes are counted as they come, since its length may be unstated."""
    most_bytes = request.app.state.upload_bytes
    stated, count = int(request.headers.get("content-length", 0)), 0

    async def receive() -> Message:
        nonlocal count
        message = await request.receive()
        if max(stated, count := count + len(message.get("body", b""))) > most_bytes:
            cause = f"the upload is over the gateway's limit of {most_bytes / 1e6:g} MB"
            raise Refusal(413, cause, f"crop the volume, or {ASK} to raise --max-upload-mb")
        return message

    os.makedirs(tempfile.gettempdir(), exist_ok=True)  # it goes if --folder is moved away
    async with Request(request.scope, receive).form(max_files=4, max_fields=8) as form:
        yield form


Form = Annotated[FormData, Depends(_form_of)]  # a route's parameter


def params_of(form: FormData) -> dict[str, Any]:
    """Return the JSON object in MONAI Label's part `params`."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        if isinstance(params := json.loads(form.get("params") or "{}") or {}, dict):  # type: ignore[arg-type]
            return params
    raise Refusal(400, "the part `params` is not a JSON object", "send one, such as {}")


def part_of(form: FormData, name: str) -> UploadFile:
    """Return the file in a part of the form, and refuse a form that lacks it."""
    if not isinstance(part := form.get(name), UploadFile):
        raise Refusal(400, f"the request has no file in a part `{name}`", "send it as a form")
    return part


@contextlib.contextmanager
def as_file(part: UploadFile) -> Iterator[Path]:
    """Write a part to a temporary file, alone in its folder so that no reader finds a file beside it."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "volume")).open("wb") as file:
            shutil.copyfileobj(part.file, file)
        yield path


def suffix_of(path: Path) -> str:
    """Return the suffix that fits a file. Refuse any but a NIfTI or a NRRD that holds its voxels."""
    with named(path, "the file"), reading(file := File(path)), file.open() as stream:
        kind, start = file.kind(), stream.read(_HEADER_BYTES)
    if kind == "nifti":
        return ".nii.gz" if start.startswith(GZIP_MAGIC) else ".nii"
    header, *voxels = re.split(rb"\r?\n\r?\n", start, maxsplit=1)
    # A detached header could name any file of this machine, such as another user's scan.
    if start.startswith(b"NRRD") and voxels and not re.search(rb"(?i)data\s*file\s*:", header):
        return ".nrrd"
    cause = "the file is not a NIfTI or a NRRD with its voxels in it"
    raise Refusal(415, cause, "send it as .nii.gz or .nrrd")


def read(path: Path, limits: Limits, name: str = "the volume") -> Scan:
    """Read an uploaded volume. An error calls it `name`, and gives no path."""
    kind = "nrrd" if suffix_of(path) == ".nrrd" else "nifti"
    with named(path, name), reading(path):
        return replace(codec(kind).read(File(path), limits), name=name, files=())


def read_part(form: FormData, part: str, limits: Limits, name: str = "the volume") -> Scan:
    """Read the volume in a part of the form."""
    with as_file(part_of(form, part)) as file:
        return read(file, limits, name)


def same_volume(first: Path, second: Path) -> bool:
    """Return whether two files differ only in how they were saved."""
    try:
        one, other = (read(file, Limits(min_depth=1)) for file in (first, second))
    except ScanError:
        return False
    assert one.affine is not None and other.affine is not None
    return (
        one.warnings == other.warnings
        and same_grid(one.affine, other.affine, one.shape)
        and np.array_equal(one.voxels, other.voxels)
    )


@contextlib.contextmanager
def named(path: Path, name: str) -> Iterator[None]:
    """Make an error in the block call the file `name`, and give no path."""
    try:
        yield
    except ScanError as error:
        cause = str(error).replace(f"{path}: ", f"{name} cannot be used: ", 1)
        cause = cause.replace(str(path), name).replace(str(path.parent), "")
        raise ScanError(cause, error.code) from error
