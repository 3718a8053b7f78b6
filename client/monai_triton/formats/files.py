"""A file on disk, in a zip or in memory, and what its first bytes say it is."""

import contextlib
import functools
import io
import os
import re
import stat
import struct
import unicodedata
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, cast

from isal import igzip, isal_zlib

from monai_triton.core.digests import stream_digest
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.formats.kinds import HEAD_BYTES, kind_of

GZIP_MAGIC = b"\x1f\x8b"


@dataclass(frozen=True, slots=True)
class File:
    """A file on disk, in a zip or in memory. It keeps nothing open."""

    path: Path
    member: str | None = None  # within the zip at `path`
    content: bytes | None = field(default=None, repr=False)  # in place of reading `path`

    def __str__(self) -> str:
        return str(self.location)

    @property
    def location(self) -> Path:
        """The file's path, in which a zip counts as a folder."""
        return self.path / self.member.lstrip("/") if self.member else self.path

    @property
    def size(self) -> int:
        """The number of bytes that `open` gives."""
        if self.content is not None:
            return len(self.content)
        if self.member:
            return open_zip(self.path).getinfo(self.member).file_size
        return self.path.stat().st_size

    def open(self) -> IO[bytes]:
        """Open the bytes as they are stored."""
        if self.content is not None:
            return io.BytesIO(self.content)
        if self.member:
            return open_zip(self.path).open(self.member)
        # Opening a pipe would wait for ever.
        return self.path.open("rb") if stat.S_ISREG(self.path.stat().st_mode) else io.BytesIO()

    def sha256(self) -> str:
        """Return the digest of the bytes as they are stored."""
        with self.open() as stream:
            return stream_digest(stream)

    @contextlib.contextmanager
    def unpacked(self) -> Iterator[IO[bytes]]:
        """Open the content, decompressed if it is gzipped."""
        with self.open() as stream:
            packed = stream.read(2) == GZIP_MAGIC
            stream.seek(0)
            yield cast(IO[bytes], igzip.IGzipFile(fileobj=stream)) if packed else stream

    def head(self) -> bytes:
        """Return the first bytes of the unpacked content."""
        with self.unpacked() as stream:
            return stream.read(HEAD_BYTES)

    def kind(self) -> str | None:
        """Return the file's format, as `kinds.kind_of` names it."""
        return kind_of(self.head())


def folded(name: str) -> str:
    """Return a key that is the same for names that are one file on macOS or Windows."""
    return unicodedata.normalize("NFC", name).casefold()


def plain_name(text: str) -> str:
    """Return the text as the start of a file's name, with no folder in it, and not hidden."""
    return re.sub(r"[^\w.+-]+", "_", text).lstrip(".")


def open_zip(path: Path) -> zipfile.ZipFile:
    """Return the archive, which callers share for as long as it is unchanged. Do not close it."""
    status = path.stat()
    return _open_zip(path, status.st_mtime_ns, status.st_size)


@functools.lru_cache(maxsize=8)
def _open_zip(path: Path, *_: int) -> zipfile.ZipFile:
    """Keep a zip open, since reading its index for each slice would take quadratic time."""
    return zipfile.ZipFile(path)


def partner(file: File, suffix: str) -> File | None:
    """Return the other half of a .hdr/.img pair, in upper or lower case, gzipped or not."""
    if file.content is not None:
        return None
    name = file.member or file.path.name
    stem = re.sub(r"(?i)\.gz$", "", name).rpartition(".")[0]
    if not file.member and (exact := file.path.with_name(stem + suffix)).exists():
        return File(exact)
    holder = file.path if file.member else file.path.parent
    found = _names_in(holder, holder.stat().st_mtime_ns).get((stem + suffix).lower(), [])
    # Where only case tells two pairs apart, take the one whose stem matches exactly.
    best = max(found, key=lambda other: other.startswith(stem), default=None)
    if best is None:
        return None
    return File(holder, best) if file.member else File(holder / best)


@functools.lru_cache(maxsize=64)
def _names_in(holder: Path, _changed: int) -> dict[str, list[str]]:
    """Index the names in a folder or a zip, since a listing for each pair would be quadratic."""
    names = defaultdict(list)
    for name in os.listdir(holder) if holder.is_dir() else open_zip(holder).namelist():
        names[name.lower().removesuffix(".gz")].append(name)
    return names


@contextlib.contextmanager
def reading(name: object) -> Iterator[None]:
    """Turn any error in the block into a one-line `ScanError` that names the file and the cause."""
    try:
        yield
    except ScanError as error:
        named = str(error).startswith(str(name))
        raise ScanError(str(error) if named else f"{name}: {error}", error.code) from error
    except MonaiTritonError:
        raise
    except MemoryError as error:
        raise ScanError(f"{name}: there is not enough memory to read it", "no_memory") from error
    except Exception as error:  # the libraries raise every type there is on damaged input
        cause = " ".join(str(error).split())[:300] or type(error).__name__
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        elif isinstance(error, EOFError | isal_zlib.error | zipfile.BadZipFile | struct.error):
            cause = f"the file is truncated or damaged ({cause})"
        raise ScanError(f"{name}: {cause}", "unreadable") from error
