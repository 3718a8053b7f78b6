"""The scans that Slicer uploads once, and later asks for by name.

    KEY.json           a `Claim`; KEY is a digest of the user and the name
    KEY.SHA256/scan    the file

The time of each is that of its last use.
"""

import contextlib
import hashlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import filelock
from pydantic import BaseModel

from monai_triton.core import atomic
from monai_triton.formats.files import File
from monai_triton.web.gateway.received import suffix_of
from monai_triton.web.gateway.refusals import ASK, Refusal

_DEFAULT_IDS = ("", "user-xyz")
_SESSION = re.compile(r"slicer-monai-label\d{4}-\d\d-\d\d_[\d+.]+")  # in an upload's file name
_CLAIM, _SCAN = re.compile(r"[0-9a-f]{32}\.json"), re.compile(r"[0-9a-f]{32}\.[0-9a-f]{64}")
# A claim outlives its scan: a viewer that was left open must not get the next user's.
_CLAIM_S = 30 * 24 * 3600


@dataclass(frozen=True)
class Name:
    """A volume's name, and all that the protocol tells of whose it is."""

    text: str
    address: str
    client_id: str

    @property
    def key(self) -> str:
        """Safe as a file's name."""
        owner = "" if self.anonymous else self.client_id
        return hashlib.sha256(ascii([self.address, owner, self.text]).encode()).hexdigest()[:32]

    @property
    def anonymous(self) -> bool:
        """Whether other users at that address may well have the same ID."""
        return self.client_id in _DEFAULT_IDS


class Claim(BaseModel):
    """Which scan a name stands for."""

    format_version: Literal[1] = 1
    sha256: str | None = None  # None: for several, and nothing tells who asks for which
    sessions: set[str] = set()  # of Slicer, that uploaded it; "" for any other program
    labels: list[str] = []  # of the last mask that was given for it, from value 1


class Uploads:
    """Threads and processes may share the folder."""

    def __init__(self, folder: Path, quota_bytes: float, keep_s: float) -> None:
        self._folder, self._quota_bytes, self._keep_s = folder, quota_bytes, keep_s

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        with filelock.FileLock(self._folder / ".lock"):
            yield

    def put(self, name: Name, file: Path, disposition: str) -> None:
        """`disposition` is the header with its path on the user's machine."""
        suffix_of(file)
        sha256, session = File(file).sha256(), "".join(_SESSION.findall(disposition)[:1])
        with self._locked():
            was = self._claim(name)
            claim = was if was and was.sha256 == sha256 else Claim(sha256=sha256)
            one_user = not name.anonymous or (was and session and was.sessions == {session})
            if was and was is not claim:
                shutil.rmtree(self._scan(name, was).parent, ignore_errors=True)
                # The first user is refused too from now on, since the second may ask all the same.
                claim = claim if one_user else Claim()
            claim.sessions.add(session if claim.sha256 else "")
            self._save(name, claim)
            if not claim.sha256:
                raise _shared()
            self._expire()
            if not (scan := self._scan(name, claim)).exists():
                self._store(file, scan)
            os.utime(scan.parent)

    def _store(self, file: Path, scan: Path) -> None:
        if folder_bytes(self._folder) + file.stat().st_size > self._quota_bytes:
            cure = f"try again when some have expired, or {ASK} to raise --quota-gb"
            raise Refusal(507, "the gateway has no room for more uploads", cure)
        with atomic.atomic_write(scan) as partial:
            shutil.copyfile(file, partial)

    def find(self, name: Name) -> tuple[Claim | None, Path | None]:
        """What is known of the name, and its scan if that is still there. It counts as a use."""
        with self._locked():
            self._expire()
            if not (claim := self._claim(name)):
                return None, None
            os.utime(self._folder / f"{name.key}.json")
            if not (scan := self._scan(name, claim)).exists():
                return claim, None
            os.utime(scan.parent)
            return claim, scan

    def scan(self, name: Name) -> Path:
        """Raises if it is not there."""
        claim, scan = self.find(name)
        if claim and not claim.sha256:
            raise _shared()
        if not scan:
            cause = "the gateway does not have this volume, or has let it expire"
            raise Refusal(404, cause, "save your work, and load the volume again to upload it")
        return scan

    def note_labels(self, name: Name, labels: list[str]) -> None:
        """For a correction that comes back without names."""
        with self._locked():
            if (claim := self._claim(name)) and claim.labels != labels:
                self._save(name, claim.model_copy(update={"labels": labels}))

    def expire(self) -> None:
        """Delete what has not been used for long enough."""
        with self._locked():
            self._expire()

    def _expire(self) -> None:
        for entry in os.scandir(self._folder):
            if _SCAN.fullmatch(entry.name) and _age_s(entry) > self._keep_s:
                shutil.rmtree(entry)
            elif _CLAIM.fullmatch(entry.name) and _age_s(entry) > self._keep_s + _CLAIM_S:
                os.unlink(entry)

    def _claim(self, name: Name) -> Claim | None:
        try:
            return Claim.model_validate_json((self._folder / f"{name.key}.json").read_bytes())
        except FileNotFoundError:
            return None
        except ValueError:  # it is damaged, so it may have been anyone's
            return Claim()

    def _save(self, name: Name, claim: Claim) -> None:
        atomic.write_bytes(self._folder / f"{name.key}.json", claim.model_dump_json().encode())

    def _scan(self, name: Name, claim: Claim) -> Path:
        return self._folder / f"{name.key}.{claim.sha256}" / "scan"


def folder_bytes(folder: Path) -> int:
    """Of all the files below it."""
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def _age_s(entry: os.DirEntry[str]) -> float:
    return time.time() - entry.stat().st_mtime


def _shared() -> Refusal:
    return Refusal(
        409,
        "different volumes were uploaded under this name, and the gateway cannot tell their users apart",
        "set a Client/User-ID of your own in Slicer's settings for MONAI Label, and upload it again",
    )
