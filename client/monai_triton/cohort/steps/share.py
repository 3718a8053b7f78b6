"""Which cases are one job's: they are dealt out in turn, in an order that the folder remembers.

Cases get their places by name, so the order of the inputs and their mount do not matter. A case
that is listed later gets a place at the end, so a list that grows moves no case to another share.
"""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from monai_triton.cohort.record.changes import ANYTHING, Change
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.storage import check_version, parse_json, read_bytes
from monai_triton.cohort.settings import Shard
from monai_triton.finding.found import FoundScan, digest_of
from monai_triton.formats.outputs.ours import HIDDEN

FORMAT_VERSION = 1
_FILE = f"{HIDDEN}/shares.json"


class Shares:
    """The place of each of these scans, among all that were ever dealt out in a folder."""

    def __init__(self, scans: Sequence[FoundScan], folder: Path | None) -> None:
        self._scans, self._places = scans, dict[str, int]()  # by identity
        self._order = _read(folder / _FILE) if folder else []  # a name's digest, and an identity
        self._known = len(self._order)
        places = {text: place for place, entry in enumerate(self._order) for text in entry}
        for name, identity in sorted(_names(scans)):
            if identity not in places and (digest := digest_of(name)) not in places:
                places[digest] = len(self._order)
                self._order.append((digest, identity))
            self._places[identity] = places[identity if identity in places else digest_of(name)]

    def of(self, shard: Shard) -> list[FoundScan]:
        """Return the scans of one share, in the order in which they were given."""
        return [scan for scan in self._scans if self.shard_of(scan, shard.total) == shard]

    def shard_of(self, scan: FoundScan, total: int) -> Shard:
        """Return which of so many shares a scan is in."""
        return Shard(self._places[scan.identity] % total + 1, total)

    def write(self, folder: Folder) -> None:
        """Make the folder remember any new places."""
        if len(self._order) > self._known:
            content = json.dumps({"format_version": FORMAT_VERSION, "order": self._order})
            folder.changes.make([Change(_FILE, content.encode(), ANYTHING)])


def _read(file: Path) -> list[tuple[str, str]]:
    with contextlib.suppress(LookupError, TypeError, ValueError):
        check_version(stored := parse_json(read_bytes(file)), file, FORMAT_VERSION)
        return [(str(name), str(identity)) for name, identity in stored["order"]]
    return []


def _names(scans: Sequence[FoundScan]) -> Iterator[tuple[str, str]]:
    """Yield for each scan a name that is the same wherever the inputs lie, and its identity."""
    namesakes = defaultdict(list)
    for scan in scans:
        series = None if scan.case else scan.series
        within = f"{series.uid} {series.number}{series.distinction}" if series else ""
        namesakes[f"{scan.stem} {within}"].append(scan)
    for name, alike in namesakes.items():
        paths = [Path(scan.source).parts for scan in alike]
        shared = list(takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))
        for scan, parts in zip(alike, paths, strict=True):
            yield "/".join([name, *parts[len(shared) :]]), scan.identity
