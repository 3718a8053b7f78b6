"""From what the user typed (paths, globs, list files) to the scans to process."""

import codecs
import glob
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from monai_triton.contract import Limits
from monai_triton.errors import ScanError
from monai_triton.formats.discovery import discover
from monai_triton.formats.found import Found
from monai_triton.formats.selection import Rules
from monai_triton.formats.studies import Studies
from monai_triton.scan import Scan, as_channels


def read_list(file: Path) -> list[list[str]]:
    """A path to a line, relative to the list; a scan's channels share a line, parted by tabs."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ValueError(f"{file}: {error.strerror}") from error
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="surrogateescape")
    if "\0" in text:
        raise ValueError(f"{file} is not a text file with a path on each line")
    lines = [line.strip() for line in text.splitlines() if not line.lstrip().startswith("#")]
    rows = [[cell.strip().strip('"') for cell in line.split("\t")] for line in lines]
    return [
        [str(file.parent / Path(cell).expanduser()) for cell in row if cell]
        for row in rows
        if any(row)
    ]


def find_scans(groups: Sequence[Sequence[str]], rules: Rules, limits: Limits) -> list[Found]:
    """Each group is one path or glob, or the channels of one scan. No scan is listed twice."""
    found: dict[str, Found] = {}
    folders: dict[Path, Studies] = {}
    for group in groups:
        each = [
            [f for path in _expand(text) for f in discover(path, rules, limits, folders)]
            for text in group
        ]
        for item in each[0] if len(each) == 1 else [_joined(each)]:
            found.setdefault(item.identity, item)
    items = list(found.values())
    # A UID needs to be under one of the paths, not under each.
    wanted = [
        item for item in items if not (rules.uids and item.error and item.error.code == "no_scan")
    ]
    return wanted or items


def _expand(text: str) -> Iterator[Path]:
    matches = [] if Path(text).exists() else sorted(glob.glob(text, recursive=True))
    return (Path(match) for match in matches or [text])


def _joined(channels: list[list[Found]]) -> Found:
    first = channels[0][0]
    paths = tuple(path for channel in channels for path in channel[0].paths)
    if crowded := next((channel for channel in channels if len(channel) > 1), None):
        error = ScanError(
            f"{crowded[0].name}: a channel must be one scan, not {len(crowded)}", "channels"
        )
        return Found(first.name, first.stem, paths, error)
    return Found(
        first.name, first.stem, paths, partial(_read, [c[0] for c in channels]), first.series
    )


def _read(channels: list[Found], limits: Limits) -> Scan:
    return as_channels([channel.read(limits) for channel in channels])
