"""SHA-256 digests of bytes and of files, written in hexadecimal."""

import functools
import hashlib
import os
from pathlib import Path
from typing import IO

Stamp = tuple[int, ...]
_BLOCK_BYTES = 2**20


def sha256(content: bytes) -> str:
    """Return the digest of bytes in memory."""
    return hashlib.sha256(content).hexdigest()


def stream_digest(stream: IO[bytes]) -> str:
    """Return the digest of the rest of a stream, which is read in blocks."""
    digest = hashlib.sha256()
    while block := stream.read(_BLOCK_BYTES):
        digest.update(block)
    return digest.hexdigest()


def file_digest(file: Path | str) -> str:
    """Read a file and return its digest."""
    with open(file, "rb") as stream:
        return stream_digest(stream)


def stamp(file: Path | str) -> Stamp:
    """Return numbers that change whenever the file does, even if its mtime is set back.

    The stamp of a missing file is empty.
    """
    try:
        status = os.stat(file)
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def current_digest(file: Path | str) -> str:
    """Return a file's digest, and read the file only if it changed since this process last did."""
    return _cached_digest(file, stamp(file))


@functools.lru_cache(maxsize=2**18)  # enough for the masks of a large cohort
def _cached_digest(file: Path | str, _: Stamp) -> str:
    return file_digest(file)
