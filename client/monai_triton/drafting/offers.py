"""What an export or a PACS has on offer, each with the cells by which a manifest finds it again."""

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import product
from pathlib import Path
from statistics import multimode

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.channels import as_cases, as_numbered
from monai_triton.finding.discovery import OURS, folders_given_whole, search
from monai_triton.finding.found import FoundScan
from monai_triton.finding.names import hide, share_aliases
from monai_triton.finding.selection import Rules, Series
from monai_triton.finding.walk import expand
from monai_triton.formats.outputs.access import PRIVATE, allowed_mode


@dataclass(frozen=True, eq=False)
class OfferedScan:
    """One volume of a series, or an image file."""

    image: str  # the manifest's cell
    series: Series | None = None
    rule: str = ""  # what picks it from all that `image` holds
    problem: str = ""  # why it cannot be segmented
    stem: str = ""  # an image file's name for its case
    other_channels: tuple[str, ...] = ()  # the cells for the further files of nnU-Net's case


@dataclass
class Listing:
    """The offers, what the user should know, and what could not be read."""

    offers: list[OfferedScan] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    access: int = PRIVATE  # the most that a file which tells of them may allow


def list_files(
    typed: Sequence[str], exclude: Sequence[str], out: Path, *, identify: bool
) -> Listing:
    """List what the paths hold, for a manifest that will be saved as `out`."""
    matches = {text: expand(text) for text in typed}
    paths = [path for text in typed for path in matches[text] or [Path(text)]]
    if missing := [str(path) for path in paths if not os.path.lexists(path)]:
        raise ScanError(f"there is no file or folder {some(missing)}", "unreadable")
    globbed = {path for found in matches.values() for path in found}
    # Beside volumes, a picture is a screenshot or a logo. Only where there are none is it a scan.
    for limits in (Limits(), Limits(min_depth=1)):
        findings = search(paths, Rules(several=True), limits, exclude, globbed, with_bar=True)
        if any(scan.series or not scan.error for scan in findings.scans):
            break
    scans = share_aliases(_with_channels(findings.scans, limits))
    folder, telling = out.parent, set[str]()
    listing = Listing(access=allowed_mode((path for scan in scans for path in scan.paths), out))
    places = _Places(paths, scans)
    for scan in scans:
        aliases = {} if identify else scan.aliases
        if scan.series:
            offer = _of_series(scan, scan.series, places, folder, identify)
        elif scan.error:
            listing.errors.append(hide(str(scan.error), aliases))
            continue
        else:
            offer = _of_file(scan, hide(scan.stem, aliases), folder)
        listing.offers.append(offer)
        telling |= {offer.image} if hide(offer.image, aliases) != offer.image else set()
    left = defaultdict(list)
    for item in (item for item in findings.not_read if item.reason != OURS):
        left[item.reason].append(item.name)
    listing.notices += [f"not listed ({why}): {some(names)}" for why, names in left.items()]
    listing.notices += [f"--exclude {text} matches nothing" for text in findings.unused_globs]
    if telling:
        listing.notices.append(
            f"{len(telling)} path(s) in the column image name a patient; results get an alias"
        )
    return listing


def _with_channels(scans: list[FoundScan], limits: Limits) -> list[FoundScan]:
    """Join each case's files in nnU-Net's folders, where a number is sure to be a channel's."""
    files = {s.name: file for s in scans if (file := as_numbered(s)) and file.in_nnunets_folder}
    per_case = Counter((file.folder, file.case) for file in files.values())
    channels = [f"channel {at}" for at in range(max(multimode(per_case.values()), default=1))]
    cases = as_cases([scan for scan in scans if scan.name in files], channels, limits)
    return [*(scan for scan in scans if scan.name not in files), *cases]


class _Places:
    """Finds a path under which `rule_for` leads to one volume only."""

    def __init__(self, given: list[Path], scans: Sequence[FoundScan]) -> None:
        tops = (*folders_given_whole(given), *given)
        self._tops = {Path(os.path.abspath(path)) for path in tops}
        self._below = Counter[tuple[str, Path]]()  # the volumes of each rule, and under "" all
        for scan in scans:
            rules = {"", rule_for(scan.series)} if scan.series else ()
            self._below.update(product(rules, _holders(scan)))

    def of(self, scan: FoundScan, series: Series, *, identify: bool) -> Path | None:
        """Prefer the scan's own folder, or the user's path if that folder names patient or study."""
        holders = _holders(scan)
        tops = [path for path in holders if path in self._tops][-1:]
        below = os.path.relpath(holders[0], tops[0]) if tops else ""
        tells = hide(below, scan.aliases) != below or series.visit.spellings_in(below)
        if identify or not tells:
            tops = []
        rule = rule_for(series) if series.uid else ""
        alone = (path for path in (*tops, holders[0]) if self._below[rule, path] == 1)
        # One file stands for its series.
        return next(alone, None if scan.files[0].member else scan.paths[0])


def _holders(scan: FoundScan) -> list[Path]:
    """Return the file, zip or folder that holds all of a scan, and the folders above it."""
    own = Path(os.path.commonpath([os.path.abspath(path) for path in scan.paths]))
    return [own, *own.parents]


def rule_for(series: Series) -> str:
    """Return the rules that pick a volume. No spreadsheet takes them for a number or a date."""
    number = f"number={series.number}" * series.number.isdecimal()
    rules = (
        f"uid={series.uid}" if series.uid else number,
        f"volume={series.volume}" * bool(series.volume),
    )
    return "; ".join(filter(None, rules))


def _of_series(
    scan: FoundScan, series: Series, places: _Places, folder: Path, identify: bool
) -> OfferedScan:
    place = places.of(scan, series, identify=identify)
    problem = "" if place else "another series in its zip cannot be told from it; unpack the zip"
    if scan.error:
        problem = str(scan.error).replace(f"{scan.name}: ", "").replace(f"{scan.name}/", "")
    return OfferedScan(_cell(place or scan.paths[0], folder), series, rule_for(series), problem)


def _of_file(scan: FoundScan, stem: str, folder: Path) -> OfferedScan:
    problem = "it is in a zip; unpack the zip" * bool(scan.files[0].member)
    image, *others = (_cell(part.paths[0], folder) for part in scan.channels or [scan])
    return OfferedScan(image, problem=problem, stem=stem, other_channels=tuple(others))


def _cell(path: Path, folder: Path) -> str:
    """Return a path from the manifest's folder. Its ./ keeps Excel from reading 007 as a number."""
    path = Path(os.path.abspath(path))
    whole, start = Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(folder))
    if whole.parts[:2] != start.parts[:2]:  # they are unlikely to move together
        return whole.as_posix()
    parts = Path(os.path.relpath(whole, start)).parts
    return "./" * (parts[:1] != ("..",)) + "/".join(parts)
