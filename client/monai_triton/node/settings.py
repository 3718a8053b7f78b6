"""The options of `monai-triton receive`."""

import re
from dataclasses import dataclass
from pathlib import Path

from monai_triton.finding.selection import Rules


def ae_title(text: str) -> str:
    """Return an AE title without its padding. Raise ValueError if DICOM does not allow it."""
    if not re.fullmatch(r"[ -\[\]-~]{1,16}", title := text.strip()):
        raise ValueError(f"an AE title has 1 to 16 ASCII characters and no backslash; got {text!r}")
    return title


@dataclass(frozen=True)
class Peer:
    """Another DICOM node."""

    title: str
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Peer":
        """Read AET@HOST:PORT, with an IPv6 host in brackets."""
        found = re.fullmatch(r"(.+)@(?:\[(.+)\]|([^\s:/]+)):(\d{1,5})", text.strip())
        if not found or not 0 < int(found[4]) < 2**16:
            raise ValueError(f"--send-to takes AET@HOST:PORT, such as PACS@pacs:104; got {text!r}")
        return cls(ae_title(found[1]), found[2] or found[3], int(found[4]))

    def __str__(self) -> str:
        return f"{self.title}@{self.host}:{self.port}"


@dataclass(frozen=True, kw_only=True)
class NodeSettings:
    """Where the node listens, what it segments, and where the results go."""

    host: str
    port: int
    title: str
    callers: tuple[str, ...]  # the AE titles that may send; if empty, any may
    spool: Path
    send_to: Peer
    quiet_s: float
    keep_s: float
    min_free_bytes: float
    max_image_bytes: int
    workers: int
    rules: Rules
    accept: tuple[str, ...]
    model: str
    mode: str
    keep_largest: bool | None
    labels: tuple[str, ...] | None
    formats: tuple[str, ...]  # that the user named
    with_seg: bool
