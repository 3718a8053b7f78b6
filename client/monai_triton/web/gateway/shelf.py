"""Where submitted labels are kept for good, in the form in which `evaluate` takes references.

labels/READER/CASE.seg.nrrd    each reader's last label
labels/CASE.seg.nrrd           a copy of that of the case's first reader with an ID, or else the last
scans/CASE.nii.gz              the upload that they were drawn on
earlier/                       each label that a later one took the place of
"""

import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import filelock

from monai_triton.core import atomic, digests
from monai_triton.formats.files import File, folded, plain_name
from monai_triton.readers import UNNAMED
from monai_triton.web.gateway import received
from monai_triton.web.gateway.refusals import ASK, SAVE, Refusal
from monai_triton.web.gateway.uploads import folder_bytes

FORMAT_VERSION = 2
_PARTS = ("labels", "scans", "earlier")
_LABEL = ".seg.nrrd"
_SIGNATURE = re.compile(r"# monai-triton correction \d+ of (\w+)(?: by (.+))?\n")
# What some system allows in no folder's name, or what a pattern of `evaluate` would misread.
_UNSAFE = re.compile(
    r'[/\\:*?"<>|{}~]|^\.|\.$|^(con|prn|aux|nul|com\d|lpt\d)(?=\.|$)|\.nrrd$', re.I
)
_READER_BYTES = 64


class Signature(NamedTuple):
    """What a comment in a label's header says of it. Format 1 names no reader."""

    sha256: str  # of the upload that it was drawn on
    reader: str | None

    def __str__(self) -> str:
        return f"monai-triton correction {FORMAT_VERSION} of {self.sha256} by {self.reader}"

    @classmethod
    def of(cls, label: Path) -> "Signature":
        """Read a label's signature. One that another program has saved is of no scan."""
        with label.open("rb") as file:
            file.readline(100)
            found = _SIGNATURE.fullmatch(file.readline().decode(errors="replace"))
        return cls(found[1], found[2]) if found else cls("", None)


class Shelf:
    """Keeps each reader's labels with their scans, and never deletes either."""

    def __init__(self, folder: Path, quota_bytes: float) -> None:
        self._folder, self._labels, self._quota_bytes = folder, folder / "labels", quota_bytes

    def put(self, name: str, reader: str, upload: Path, sha256: str, content: bytes) -> list[str]:
        """Keep a label, and return its path and its scan's within the folder."""
        with self._lock():
            case = self._case(name, sha256, upload)
            targets = [own := self._own(reader, case)]
            if _gives_way(plain := self._labels / own.name, reader):
                targets.append(plain)
            scan = next(self._scans(case), None)
            needed = len(targets) * len(content) + (0 if scan else upload.stat().st_size)
            if sum(folder_bytes(self._folder / p) for p in _PARTS) + needed > self._quota_bytes:
                cure = f"{SAVE}, and {ASK} to move some away or raise --quota-gb"
                raise Refusal(507, "the gateway has no room for more labels", cure)
            if not scan:
                scan = self._folder / "scans" / (case + received.suffix_of(upload))
                atomic.copy(upload, scan)
            for old, file in {f.read_bytes(): f for f in targets if f.exists()}.items():
                if old != content:
                    atomic.write_bytes(self._earlier(file, case), old)
            for file in targets:
                atomic.write_bytes(file, content)
        return [path.relative_to(self._folder).as_posix() for path in (own, scan)]

    def label(self, name: str, reader: str, upload: Path | None, sha256: str) -> bytes | None:
        """Return a reader's last label of an upload, if there is one."""
        with self._lock():
            own = self._own(reader, self._case(name, sha256, upload))
            return own.read_bytes() if own.exists() else None

    def scan(self, name: str, sha256: str) -> Path | None:
        """Return the copy of an upload that was kept with a label, if there is one."""
        with self._lock():
            return next(self._scans(self._case(name, sha256, None)), None)

    def tidy(self) -> None:
        """Delete what a kill left half written, and give format 1's labels to the unnamed reader."""
        with self._lock():
            for part in _PARTS:
                for partial in (self._folder / part).rglob(f"{atomic.PARTIAL_PREFIX}*"):
                    partial.unlink()
            for label in filter(Path.is_file, self._labels.glob(f"*{_LABEL}")):
                sha256, reader = Signature.of(label)
                if sha256 and not reader:
                    own = self._own(UNNAMED, case := label.name.removesuffix(_LABEL))
                    # The user may have moved it to the folder of the reader who drew it.
                    moved = (o.read_bytes() for o in self._labels_of(case) if o != label)
                    if not own.exists() and label.read_bytes() not in moved:
                        atomic.copy(label, own)

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / ".labels.lock")

    def _own(self, reader: str, case: str) -> Path:
        """Return the place of a reader's label. Names that differ only in capitals are one reader's."""
        name = _UNSAFE.sub("_", reader).encode()[:_READER_BYTES].decode(errors="ignore")
        if name != reader:  # so that no other reader's name gives it
            name += f"~{digests.sha256(folded(reader).encode())[:8]}"
        known = (other for other in self._labels.glob("*/") if folded(other.name) == folded(name))
        return min(known, default=self._labels / name) / (case + _LABEL)

    def _earlier(self, label: Path, case: str) -> Path:
        """Return a new place for a label that is about to be replaced."""
        when = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
        whose = self._own(Signature.of(label).reader or UNNAMED, case).parent.name
        return self._folder / "earlier" / f"{case}.{when}.{whose}{_LABEL}"

    def _labels_of(self, case: str) -> Iterator[Path]:
        folders = (self._labels, *self._labels.glob("*/"))
        return filter(Path.is_file, (folder / (case + _LABEL) for folder in folders))

    def _scans(self, case: str) -> Iterator[Path]:
        suffixes = (".nii.gz", ".nii", ".nrrd")
        return filter(Path.exists, (self._folder / "scans" / (case + end) for end in suffixes))

    def _case(self, name: str, sha256: str, upload: Path | None) -> str:
        """Return the case that `segment` would make of this name, with a suffix if another scan has it."""
        stem = re.sub(r"(?i)(\.seg|\.nii|\.nrrd|\.gz)+$", "", name)
        case = plain_name(stem).encode()[:120].decode(errors="ignore") or "scan"
        # Two names that differ only in capitals cannot both be cases: `segment` would rename both.
        labelled = (label.name.removesuffix(_LABEL) for label in self._labels.rglob(f"*{_LABEL}"))
        known = {folded(other): other for other in labelled}
        while self._is_of_another_scan(known.get(folded(case), case), sha256, upload):
            case += "_" if case.endswith((sha256[:8], "_")) else f"_{sha256[:8]}"
        return known.get(folded(case), case)

    def _is_of_another_scan(self, case: str, sha256: str, upload: Path | None) -> bool:
        drawn_on = {Signature.of(label).sha256 for label in self._labels_of(case)}
        if sha256 in drawn_on:
            return False
        if not (scan := next(self._scans(case), None)):
            return bool(drawn_on)
        # Each reader's viewer saves the scan anew, and may do so in other bytes.
        return File(scan).sha256() != sha256 and not (upload and received.same_volume(scan, upload))


def _gives_way(plain: Path, reader: str) -> bool:
    """Return whether this reader's label takes the place of labels/CASE.seg.nrrd.

    A label without an ID may be this same person's, from another address or an earlier release.
    """
    holder = (plain.exists() and Signature.of(plain).reader) or UNNAMED
    return holder.startswith(UNNAMED) or folded(holder) == folded(reader)
