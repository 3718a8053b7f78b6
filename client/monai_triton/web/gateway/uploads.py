"""The scans that Slicer uploads once, and later asks for by name.

    KEY.json           a `NameRecord`; KEY is a digest of the user and the name
    KEY.SHA256/scan    the file

The modification time of each is the time of its last use.
"""

import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import filelock
from pydantic import BaseModel
from starlette.datastructures import UploadFile

from monai_triton.core import atomic, digests
from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.files import File, plain_name
from monai_triton.readers import UNNAMED, reader_name
from monai_triton.web.gateway.received import same_volume, suffix_of
from monai_triton.web.gateway.refusals import ASK, Refusal, ambiguous_name

_DEFAULT_IDS = ("", "user-xyz")
_WINDOW = re.compile(r"slicer-monai-label\d{4}-\d\d-\d\d_[\d+.]+")
_RECORD, _SCAN = re.compile(r"[0-9a-f]{32}\.json"), re.compile(r"[0-9a-f]{32}\.[0-9a-f]{64}")
# A record outlives its scan: a viewer that was left open must not get the next user's.
_RECORD_S = 30 * 24 * 3600


@dataclass(frozen=True)
class UploadName:
    """A volume's name, with all that the protocol tells about its user."""

    text: str
    address: str
    client_id: str

    @property
    def key(self) -> str:
        """A digest of the user and the name, which is safe as a file's name."""
        owner = "" if self.anonymous else self.client_id
        return digests.sha256(ascii([self.address, owner, self.text]).encode())[:32]

    @property
    def anonymous(self) -> bool:
        """Whether other users at that address may well have the same ID."""
        return self.client_id in _DEFAULT_IDS

    @property
    def reader(self) -> str:
        """Whose a submitted label is. Without an ID, only the address tells two people apart."""
        if self.anonymous and self.address in ("127.0.0.1", "::1"):
            return UNNAMED
        text = f"{UNNAMED} at {self.address}" if self.anonymous else self.client_id
        try:
            return reader_name(text)
        except MonaiTritonError:  # a refusal would come only when the drawing is done
            return f"{plain_name(text)[:40]}_{digests.sha256(ascii(text).encode())[:8]}"


class NameRecord(BaseModel):
    """Which scan a name stands for."""

    format_version: Literal[1] = 1
    sha256: str | None = None  # None if it stands for several scans, which nothing tells apart
    sessions: dict[str, str] = {}  # the digest of each sender's last upload
    labels: list[str] = []  # the names in the last mask that was given, from value 1
    regions: set[str] = set()  # the labels that were given one by one, since they may overlap


class Upload(NamedTuple):
    """What is left of an upload. The scan expires long before its name's record."""

    record: NameRecord | None
    sha256: str | None
    scan: Path | None


class Uploads:
    """The uploaded scans, by name. Threads and processes may share the folder."""

    def __init__(self, folder: Path, quota_bytes: float, keep_s: float) -> None:
        self._folder, self._quota_bytes, self._keep_s = folder, quota_bytes, keep_s

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / ".lock"):
            yield

    def put(self, name: UploadName, file: Path, sender: str) -> None:
        """Keep an upload. Only a name's sole sender (see `sender_of`) may give it to another scan."""
        suffix_of(file)
        sha256, current = File(file).sha256(), (self._record(name) or NameRecord()).sha256
        if current and current != sha256 and same_volume(self._scan(name, current), file):
            sha256 = current
        with self._locked():
            self._expire()
            record = self._record(name) or NameRecord(sha256=sha256)
            was_shared = not record.sha256
            if record.sha256 not in (sha256, None):
                alone = record.sessions.keys() == {sender}
                # Of two the first is refused too, since the second may ask all the same: a window
                # in which the volume was then renamed still asks by the old name.
                record.sha256 = None
                if alone and (is_slicer_window(sender) or not name.anonymous):
                    record = NameRecord(sha256=sha256, sessions=record.sessions)
            replaced, record.sessions[sender] = record.sessions.get(sender), sha256
            self._save(name, record, is_use=not was_shared)
            if replaced not in record.sessions.values():
                shutil.rmtree(self._scan(name, replaced).parent, ignore_errors=True)
            if not record.sha256:
                raise ambiguous_name()
            if not (scan := self._scan(name, sha256)).exists():
                if folder_bytes(self._folder) + file.stat().st_size > self._quota_bytes:
                    cure = f"try again when some have expired, or {ASK} to raise --quota-gb"
                    raise Refusal(507, "the gateway has no room for more uploads", cure)
                atomic.copy(file, scan)
            os.utime(scan.parent)

    def find(self, name: UploadName, sender: str = "") -> Upload:
        """Look a name up, which counts as a use. A Slicer window gets the scan that it uploaded."""
        with self._locked():
            self._expire()
            if not (record := self._record(name)):
                return Upload(None, None, None)
            os.utime(self._file(name))
            sha256 = record.sessions.get(sender) if is_slicer_window(sender) else record.sha256
            if not (scan := self._scan(name, sha256)).exists():
                return Upload(record, sha256, None)
            os.utime(scan.parent)
            return Upload(record, sha256, scan)

    def scan(self, name: UploadName) -> Path:
        """Return the scan that a name stands for, or raise a refusal."""
        record, _, scan = self.find(name)
        if record and not record.sha256:
            raise ambiguous_name()
        if not scan:
            cause = "the gateway does not have this volume, or has let it expire"
            raise Refusal(404, cause, "save your work, and load the volume again to upload it")
        return scan

    def note_mask(self, name: UploadName, labels: list[str], *, is_region: bool) -> None:
        """Remember the labels of a mask that was given, for the correction that may come back."""
        with self._locked():
            if record := self._record(name):
                record.labels = labels
                record.regions |= set(labels if is_region else ())
                self._save(name, record)

    def expire(self) -> None:
        """Delete what has not been used for long enough, and what a kill left half written."""
        with self._locked():
            for partial in self._folder.rglob(f"{atomic.PARTIAL_PREFIX}*"):
                partial.unlink()
            self._expire()

    def _expire(self) -> None:
        expired_at = time.time() - self._keep_s
        for entry in os.scandir(self._folder):
            if _SCAN.fullmatch(entry.name) and entry.stat().st_mtime < expired_at:
                shutil.rmtree(entry)
            elif _RECORD.fullmatch(entry.name) and entry.stat().st_mtime < expired_at - _RECORD_S:
                os.unlink(entry)

    def _record(self, name: UploadName) -> NameRecord | None:
        try:
            record = NameRecord.model_validate_json(self._file(name).read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:  # it is damaged, so it may have been anyone's
            return NameRecord()
        if len(set(record.sessions.values())) > 1:  # whatever the file says, no one scan is meant
            record.sha256 = None
        return record

    def _save(self, name: UploadName, record: NameRecord, *, is_use: bool = True) -> None:
        """Write a name's record. An upload under an ambiguous name is no use, or it would never expire."""
        used = time.time() if is_use else self._file(name).stat().st_mtime
        atomic.write_bytes(self._file(name), record.model_dump_json().encode())
        os.utime(self._file(name), (used, used))

    def _file(self, name: UploadName) -> Path:
        return self._folder / f"{name.key}.json"

    def _scan(self, name: UploadName, sha256: str | None) -> Path:
        return self._folder / f"{name.key}.{sha256}" / "scan"


def sender_of(part: UploadFile) -> str:
    """Return a name for the folder that a file was sent from. Nothing else tells two programs apart."""
    disposition = part.headers.get("content-disposition", "")
    if window := _WINDOW.search(disposition):
        return window[0]
    folder = re.search(r'filename="(.*)[/\\]', disposition)  # its name may be a patient's
    return digests.sha256(folder[1].encode())[:32] if folder else ""


def is_slicer_window(sender: str) -> bool:
    """Return whether the sender is a Slicer window, each of which sends from a folder of its own."""
    return bool(_WINDOW.fullmatch(sender))


def folder_bytes(folder: Path) -> int:
    """Return the size of all the files below a folder."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())
