"""A scan that has been found but not yet read."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from monai_triton.contract import Limits
from monai_triton.errors import ScanError
from monai_triton.formats.selection import Series
from monai_triton.scan import Scan


@dataclass(frozen=True)
class Found:
    name: str  # its path or URL
    stem: str  # what its outputs are called, unless another scan's are too
    paths: tuple[Path, ...]  # whose change makes it another scan
    load: Callable[[Limits], Scan] | ScanError
    series: Series | None = None
    passed_over: tuple[Series, ...] = ()  # the rest of its study

    @property
    def error(self) -> ScanError | None:
        return self.load if isinstance(self.load, ScanError) else None

    def read(self, limits: Limits) -> Scan:
        if isinstance(self.load, ScanError):
            raise self.load
        return self.load(limits)

    @property
    def source(self) -> str:
        """Its absolute path, or its URL."""
        return self.name if "://" in self.name else os.path.realpath(self.name)

    @property
    def identity(self) -> str:
        """Tells it from every other scan, however its path was typed."""
        series = f"{self.series.uid}|{self.series.number}" if self.series else ""
        return digest_of(f"{self.source}|{series}")

    def fingerprint(self) -> str:
        """Changes when its files do."""
        marks = [str(self.series.slices if self.series else "")]
        for path in self.paths:
            status = path.stat() if path.exists() else None
            marks.append(f"{path.name}|{status and (status.st_size, status.st_mtime_ns)}")
        return digest_of("\n".join(marks))


def digest_of(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:20]
