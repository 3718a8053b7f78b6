"""Fetch published weights: checksummed, cached, and never left half-written."""

import http.client
import os
import shutil
import tarfile
import urllib.request
import zipfile
from pathlib import Path, PurePosixPath
from typing import IO

from pydantic import BaseModel
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from monai_triton.core.atomic import atomic_write
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.repository.files import digest

_HUB = "https://huggingface.co"
_TIMEOUT_S = 30
_BLOCK_BYTES = 2**20


class Download(BaseModel, frozen=True):
    """A file at one of several URLs. For an archive, `member` is the weights' path within it."""

    urls: tuple[str, ...]
    checksum: str  # algorithm:hex, of the weights if `checksum_of_member`, else of the file
    member: str | None = None
    checksum_of_member: bool = False
    checksums: dict[str, str] = {}  # by URL, where a host publishes one of its own


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "monai-triton"


def fetch(download: Download, scratch: Path) -> Path:
    """The verified file, from the cache or from the first URL that gives it."""
    checksums = {url: download.checksums.get(url, download.checksum) for url in download.urls}
    for checksum in checksums.values():
        if (cached := _cached(checksum)).exists() and not _mismatch(
            cached, checksum, download, scratch
        ):
            return cached
    failures = []
    for url, checksum in checksums.items():
        cached = _cached(checksum)
        source = url.replace(_HUB, os.environ.get("HF_ENDPOINT", _HUB).rstrip("/"))
        try:
            with atomic_write(cached) as partial:
                _copy_url(source, partial)
                if problem := _mismatch(partial, checksum, download, scratch):
                    raise MonaiTritonError(problem)
        except (MonaiTritonError, http.client.HTTPException) as error:
            failures.append(f"  {source}: {error}")
        else:
            return cached
    raise MonaiTritonError(
        "could not download the weights:\n" + "\n".join(failures) + "\n"
        "Fetch one of these files on another machine, and pass it as --weights FILE "
        "(with make: WEIGHTS=FILE)."
    )


def _cached(checksum: str) -> Path:
    return cache_folder() / checksum.replace(":", "-")


def _copy_url(url: str, target: Path) -> None:
    progress = Progress(
        *Progress.get_default_columns(), DownloadColumn(), console=Console(stderr=True)
    )
    try:
        response = urllib.request.urlopen(url, timeout=_TIMEOUT_S)
    except OSError as error:
        raise MonaiTritonError(str(error)) from error
    with response, progress, target.open("wb") as file:
        task = progress.add_task(PurePosixPath(url).name, total=response.length)
        while block := response.read(_BLOCK_BYTES):
            progress.advance(task, file.write(block))


def _mismatch(file: Path, checksum: str, download: Download, scratch: Path) -> str | None:
    algorithm, expected = checksum.split(":")
    if download.checksum_of_member and download.member:
        file = unpack_member(file, download.member, scratch)
    found = digest(file, algorithm)
    return None if found == expected else f"its {algorithm} is {found}, not {expected}"


def unpack_member(file: Path, member: str, scratch: Path) -> Path:
    """The entry whose path ends in `member`, or `file` itself if it is no archive with one."""

    def keep(stream: IO[bytes]) -> Path:
        target = scratch / PurePosixPath(member).name
        with stream, target.open("wb") as copy:
            shutil.copyfileobj(stream, copy)
        return target

    if zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if PurePosixPath(name).match(member):
                    return keep(archive.open(name))
    elif tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            for entry in tar:
                wanted = entry.isfile() and PurePosixPath(entry.name).match(member)
                if wanted and (stream := tar.extractfile(entry)):
                    return keep(stream)
    return file
