"""Fetch published weights: checksummed, cached, and never left half-written."""

import contextlib
import os
import ssl
import tarfile
import zipfile
import zlib
from pathlib import Path, PurePosixPath

import pooch
from pydantic import BaseModel

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.user_cache import cache_folder

_HUB = "https://huggingface.co"


class Download(BaseModel, frozen=True):
    """A file at one of several URLs. For an archive, `member` is the weights' path within it."""

    urls: tuple[str, ...]
    checksum: str  # algorithm:hex, of the weights if `checksum_of_member`, else of the file
    member: str | None = None
    checksum_of_member: bool = False
    checksums: dict[str, str] = {}  # by URL, where a host publishes one of its own


def fetch(download: Download, scratch: Path) -> Path:
    """Return the verified file, from the cache or from the first URL that gives it."""
    checksums = {url: download.checksums.get(url, download.checksum) for url in download.urls}
    failures = []
    for url in sorted(checksums, key=lambda url: not _cached(checksums[url]).exists()):
        source = url.replace(_HUB, os.environ.get("HF_ENDPOINT", _HUB).rstrip("/"))
        member = download.member if download.checksum_of_member else None
        try:
            return _retrieve(source, checksums[url], member, scratch)
        except (OSError, ValueError) as error:
            failures.append(f"  {source}: {error}")
    raise MonaiTritonError(
        "could not download the weights:\n" + "\n".join(failures) + "\n"
        "Fetch one of these files on another machine, and pass it as --weights FILE "
        "(with make: WEIGHTS=FILE)."
    )


def fetch_zip(url: str) -> Path:
    """Download a zip that has no published checksum, and check it by the zip's own checksums."""
    file = cache_folder() / "zips" / "-".join(PurePosixPath(url).parts[-2:])
    try:
        _download(url, None, file)
        with (
            contextlib.suppress(zipfile.BadZipFile, EOFError, zlib.error),
            zipfile.ZipFile(file) as archive,
        ):
            if archive.testzip() is None:
                return file
        file.unlink()
        raise ValueError("it is not a whole zip")
    except (OSError, ValueError) as error:
        raise MonaiTritonError(
            f"could not download {url}: {error}\n"
            "Fetch it on another machine, and pass its folder as --weights FOLDER."
        ) from error


def _download(url: str, checksum: str | None, file: Path) -> None:
    pooch.get_logger().setLevel("WARNING")
    # The system's certificates, where a hospital installs its own; requests brings other ones.
    trusted = ssl.get_default_verify_paths()
    get = pooch.HTTPDownloader(True, 2**20, verify=trusted.cafile or trusted.capath or True)
    file.parent.mkdir(parents=True, exist_ok=True)  # pooch fails if another job makes it first
    pooch.retrieve(url, checksum, file.name, file.parent, downloader=get)
    with contextlib.suppress(OSError):  # pooch's file is private, and a cache may be shared
        file.chmod(file.parent.stat().st_mode & 0o666)


def _cached(checksum: str) -> Path:
    return cache_folder() / checksum.replace(":", "-")


def _retrieve(url: str, checksum: str, member: str | None, scratch: Path) -> Path:
    """Download and verify a file. With a `member`, the checksum is that of this entry in the file."""
    file, matches = _cached(checksum), pooch.hashes.hash_matches
    for _ in range(2 if file.exists() else 1):  # a damaged file in the cache is fetched again
        _download(url, None if member else checksum, file)
        with contextlib.suppress(zipfile.BadZipFile, tarfile.TarError, EOFError, zlib.error):
            if not member or matches(unpack_member(file, member, scratch), checksum):
                return file
        file.unlink()
    raise ValueError(f"its {member} does not have the checksum {checksum}")


def unpack_member(file: Path, member: str | None, scratch: Path) -> Path:
    """Unpack the entry whose path ends in `member`. Return `file` itself if it has no such entry."""
    target = scratch / PurePosixPath(member).name if member else file
    if member and zipfile.is_zipfile(file):
        with zipfile.ZipFile(file) as archive:
            for name in archive.namelist():
                if PurePosixPath(name).match(member):
                    target.write_bytes(archive.read(name))
                    return target
    elif member and tarfile.is_tarfile(file):
        with tarfile.open(file) as tar:
            for entry in filter(tarfile.TarInfo.isfile, tar):
                if PurePosixPath(entry.name).match(member) and (stream := tar.extractfile(entry)):
                    target.write_bytes(stream.read())
                    return target
    return file
