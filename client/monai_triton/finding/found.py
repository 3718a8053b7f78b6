"""Scans that have been found but not yet read, and the files that were passed over."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from monai_triton.core.contract import Limits
from monai_triton.core.digests import sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.scan import Scan
from monai_triton.finding.selection import Series
from monai_triton.formats.files import File, plain_name, reading
from monai_triton.formats.kinds import DICOM_SUFFIXES, VOLUME_SUFFIXES

_SUFFIXES = "|".join(map(re.escape, (*VOLUME_SUFFIXES, ".zip", *DICOM_SUFFIXES)))
IMAGE_SUFFIX = re.compile(rf"(\.seg)?({_SUFFIXES})(\.gz)?$", re.I)

Loader = Callable[[Limits], Scan] | MonaiTritonError  # reads a scan, or says why nothing can
AliasFinder = Callable[[str], dict[str, str]]  # gives one patient's `aliases` in any path


@dataclass(frozen=True)
class ManifestLayout:
    """What the user has said of a manifest with `--column` and `--sheet`."""

    columns: tuple[tuple[str, str], ...] = ()  # pairs of our name for a column and the user's
    sheet: str = ""

    def __bool__(self) -> bool:
        return bool(self.columns or self.sheet)


@dataclass(frozen=True)
class ManifestCase:
    """What a manifest says about a scan."""

    name: str
    reference: str | None
    columns: dict[str, str]  # the user's own
    manifest: str = ""  # this path and the references' are absolute
    raters: dict[str, str] = field(default_factory=dict)  # each named rater's reference
    layout: ManifestLayout = ManifestLayout()

    @property
    def references(self) -> dict[str, str]:
        """All of the case's references by rater. That of the column `reference` is under ""."""
        return ({"": self.reference} if self.reference else {}) | self.raters

    @property
    def stem(self) -> str:
        """The case's name as a file's name. If that must differ, a digest keeps it unique."""
        plain = re.sub(r'[\x00-\x1f\x7f-\x9f/\\:*?"<>|;]+', "_", self.name).lstrip(". ")
        plain = plain.encode()[:150].decode(errors="ignore")
        return plain if plain == self.name else f"{plain}_{digest_of(self.name)[:8]}"


@dataclass(frozen=True)
class FoundScan:
    """A scan that can be read, or the error that stands in its place."""

    name: str  # the scan's path or URL
    stem: str  # the name of its outputs, unless another scan has the same stem
    files: tuple[File, ...]  # every file that the scan is read from
    load: Loader
    series: Series | None = None
    passed_over: tuple[Series, ...] = ()  # the series of its study that were not chosen
    channels: tuple["FoundScan", ...] = ()
    case: ManifestCase | None = None
    # Each text in its paths that names a patient, and the alias that results show in its place.
    aliases: dict[str, str] = field(default_factory=dict)
    alias_finders: tuple[AliasFinder, ...] = field(default=(), compare=False)  # for its patients

    @property
    def error(self) -> MonaiTritonError | None:
        """Why the scan cannot be read, if that is known before trying."""
        return self.load if isinstance(self.load, MonaiTritonError) else None

    def read(self, limits: Limits) -> Scan:
        """Read the scan, or raise its `error`."""
        if isinstance(self.load, MonaiTritonError):
            raise self.load
        return self.load(limits)

    def read_ahead(self, limits: Limits) -> "FoundScan":
        """Read the scan now, and return a copy whose next `read` uses that if no file changed."""
        stamp = self.stamp
        try:
            ready = [self.read(limits)]
        except Exception:  # the next `read` meets the same error, and reports it
            return self

        def load(wanted: Limits) -> Scan:
            scan = ready.pop() if ready else None
            fresh = wanted == limits and replace(self).stamp == stamp
            return scan if scan is not None and fresh else self.read(wanted)

        return replace(self, load=load)

    @property
    def paths(self) -> tuple[Path, ...]:
        """The files on disk that the scan is read from. A zip counts once."""
        return tuple(dict.fromkeys(file.path for file in self.files))

    @cached_property
    def source(self) -> str:
        """The scan's absolute path, or its URL."""
        return self.name if "://" in self.name else os.path.realpath(self.name)

    @cached_property
    def identity(self) -> str:
        """A digest of the scan's place, which is the same however its path was typed."""
        series = self.series
        within = f"{series.uid}|{series.number}{series.distinction}" if series else ""
        case = f"|{self.case.name}" if self.case else ""  # two cases may have one scan
        return digest_of(f"{self.source}|{within}{case}")

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the files' names, sizes and times, which stays the same when they move."""
        files = [(path.name, _status(path)) for path in self.paths]
        return fingerprint_of(files, self.series.slices if self.series else None)

    @cached_property
    def stamp(self) -> str:
        """A digest that changes whenever `content` may have. It uses ctime, which no copy keeps."""
        changes = [
            status and (status.st_ctime_ns, status.st_ino) for status in map(_status, self.paths)
        ]
        return digest_of(f"{self.source}|{self.fingerprint}|{changes}")

    @cached_property
    def content(self) -> str:
        """A digest of the files' bytes, whatever they are called and wherever they lie."""
        _ = self.stamp  # taken first, so that a change from now on is seen next time
        series = self.series
        if self.channels:
            parts = [channel.content for channel in self.channels]
        elif self.files or not series:
            with reading(self.name):
                parts = sorted({file.sha256() for file in self.files})
        else:  # in a PACS
            parts = [series.study_uid, series.uid, str(series.slices), str(series.volume)]
        frames = series.frames if series else ()
        return sha256(ascii([parts, frames]).encode())

    def content_if_readable(self) -> str | None:
        """Return `content`, or None for a scan that has no files or cannot be read."""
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
    """The scans that a search found, and what it passed over."""

    scans: list[FoundScan] = field(default_factory=list)
    not_read: list[NotRead] = field(default_factory=list)
    unused_globs: list[str] = field(default_factory=list)  # of `--exclude`


@dataclass(eq=False)
class SearchPath:
    """One of the paths that a search was given, and what the search found there."""

    path: Path
    root: Path  # outputs are named by their scan's path below this
    globbed: bool = False  # a glob matched it, so the user did not name it
    is_folder: bool = False
    fruitful: bool = False  # it led to a scan, though another path may have led there first
    scans: list[FoundScan] = field(default_factory=list)
    left: list[tuple[File, str]] = field(default_factory=list)  # each with the reason
    no_slices: dict[str, None] = field(default_factory=dict)  # what its DICOM files were instead

    def stem(self, location: Path) -> str:
        """Return the name for the outputs of a scan that lies there."""
        below = location.is_relative_to(self.root)
        inside = location.relative_to(self.root).parts if below else (location.name,)
        root_name = Path(os.path.realpath(self.root)).name
        parts = inside if inside and (self.is_folder or not below) else (root_name, *inside)
        joined = "_".join(IMAGE_SUFFIX.sub("", part) for part in parts if part != "..")
        return plain_name(joined).encode()[-150:].decode(errors="ignore") or "scan"

    def add(self, scan: FoundScan) -> None:
        """Count a scan as found under this path."""
        self.scans.append(scan)
        self.fruitful = True

    def add_file(self, file: File, load: Loader, *data_files: File) -> None:
        """Add the scan that one file holds, or the error that a file or a folder gave."""
        self.add(FoundScan(str(file), self.stem(file.location), (file, *data_files), load))


def fingerprint_of(
    files: list[tuple[str, os.stat_result | None]], slices: int | None = None
) -> str:
    """Return `FoundScan.fingerprint` for files with these names and statuses."""
    lines = (f"{name}|{status and (status.st_size, status.st_mtime_ns)}" for name, status in files)
    return digest_of("\n".join(["" if slices is None else str(slices), *lines]))


def digest_of(text: str) -> str:
    """Return a short digest of a text. Records store such digests, so they must never change."""
    return sha256(text.encode(errors="backslashreplace"))[:20]


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except OSError:
        return None
