"""Scans that have been found but not yet read, and what was left beside them."""

import hashlib
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from monai_triton.core.contract import Limits
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.scan import Scan
from monai_triton.finding.selection import Series
from monai_triton.formats.files import File, reading

AliasFinder = Callable[[str], dict[str, str]]  # gives one patient's `aliases` in any path


@dataclass(frozen=True)
class ManifestCase:
    """What a manifest says of a scan."""

    name: str
    reference: str | None
    columns: dict[str, str]  # the user's own
    manifest: str = ""  # both paths are absolute

    @property
    def stem(self) -> str:
        """Its name. Where no file can have that, a plain form, with a digest to keep it apart."""
        plain = re.sub(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|;]+', "_", self.name).lstrip(". ")
        plain = plain.encode()[:150].decode(errors="ignore")
        return plain if plain == self.name else f"{plain}_{digest_of(self.name)[:8]}"


@dataclass(frozen=True)
class FoundScan:
    """A scan that can be read, or the error that stands in its place."""

    name: str  # its path or URL
    stem: str  # what its outputs are called, unless another scan's are too
    files: tuple[File, ...]  # all that it is read from
    load: Callable[[Limits], Scan] | MonaiTritonError
    series: Series | None = None
    passed_over: tuple[Series, ...] = ()  # the rest of its study
    channels: tuple["FoundScan", ...] = ()
    case: ManifestCase | None = None
    # By each text in its paths that names a patient, what results show in its place.
    aliases: dict[str, str] = field(default_factory=dict)
    alias_finders: tuple[AliasFinder, ...] = field(default=(), compare=False)  # for its patients

    @property
    def error(self) -> MonaiTritonError | None:
        """Why it cannot be read, if that is known before trying."""
        return self.load if isinstance(self.load, MonaiTritonError) else None

    def read(self, limits: Limits) -> Scan:
        """The scan. Raises its `error`, if it has one."""
        if isinstance(self.load, MonaiTritonError):
            raise self.load
        return self.load(limits)

    def read_ahead(self, limits: Limits) -> "FoundScan":
        """The same scan, whose next `read` takes no time unless its files have changed by then."""
        stamp = self.stamp
        try:
            ready = [self.read(limits)]
        except Exception:  # it is met again, and reported, when the scan's turn comes
            return self

        def load(wanted: Limits) -> Scan:
            scan = ready.pop() if ready else None
            fresh = wanted == limits and replace(self).stamp == stamp
            return scan if scan is not None and fresh else self.read(wanted)

        return replace(self, load=load)

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files on disk that it is read from; a zip counts once."""
        return tuple(dict.fromkeys(file.path for file in self.files))

    @cached_property
    def source(self) -> str:
        """Its absolute path, or its URL."""
        return self.name if "://" in self.name else os.path.realpath(self.name)

    @cached_property
    def identity(self) -> str:
        """A digest of its place, which tells it from every other scan, however it was typed."""
        series = self.series
        within = f"{series.uid}|{series.number}{series.distinction}" if series else ""
        case = f"|{self.case.name}" if self.case else ""  # two cases may have one scan
        return digest_of(f"{self.source}|{within}{case}")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of its files' names, sizes and times, which a move keeps."""
        files = [(path.name, _status(path)) for path in self.paths]
        return fingerprint_of(files, self.series.slices if self.series else None)

    @cached_property
    def stamp(self) -> str:
        """Changes whenever `content` may have. It uses ctime, since a copy can keep the mtime."""
        changes = [
            status and (status.st_ctime_ns, status.st_ino) for status in map(_status, self.paths)
        ]
        return digest_of(f"{self.source}|{self.fingerprint}|{changes}")

    @cached_property
    def content(self) -> str:
        """A digest of its files' bytes, whatever they are called and wherever they lie."""
        _ = self.stamp  # taken first, so that a change from now on is seen next time
        if self.channels:
            parts = [channel.content for channel in self.channels]
        elif self.files or not self.series:
            with reading(self.name):
                parts = sorted({file.sha256() for file in self.files})
        else:  # in a PACS
            parts = [
                self.series.study_uid,
                self.series.uid,
                str(self.series.slices),
                str(self.series.volume),
            ]
        frames = self.series.frames if self.series else ()
        return hashlib.sha256(ascii([parts, frames]).encode()).hexdigest()

    def content_if_readable(self) -> str | None:
        """`content`, or None for a scan that has no files or cannot be read."""
        try:
            return self.content if self.files else None
        except MonaiTritonError:
            return None


@dataclass(frozen=True)
class NotRead:
    """A file, folder or series that was passed over, and why."""

    name: str
    reason: str


@dataclass
class Findings:
    """All that a search came upon."""

    scans: list[FoundScan] = field(default_factory=list)
    not_read: list[NotRead] = field(default_factory=list)
    unused_globs: list[str] = field(default_factory=list)  # of `--exclude`


def fingerprint_of(
    files: list[tuple[str, os.stat_result | None]], slices: int | None = None
) -> str:
    """`FoundScan.fingerprint`, from each file's name and status."""
    marks = (f"{name}|{status and (status.st_size, status.st_mtime_ns)}" for name, status in files)
    return digest_of("\n".join(["" if slices is None else str(slices), *marks]))


def digest_of(text: str) -> str:
    """A short digest. Records store it, so it must never change."""
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
