"""From what the user typed (paths, globs, UIDs, a manifest) to the scans to process."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.channels import (
    as_cases,
    channel_order,
    has_channels,
    in_order,
    is_numbered,
    joined,
)
from monai_triton.finding.discovery import discover, search
from monai_triton.finding.found import Findings, FoundScan
from monai_triton.finding.manifest.cases import Manifest, ManifestRow
from monai_triton.finding.names import all_aliases, share_aliases
from monai_triton.finding.selection import Rules
from monai_triton.finding.walk import expand

if TYPE_CHECKING:
    from monai_triton.finding.pacs import Pacs

_PACS_FAILURES_AT_START = 3


@dataclass(frozen=True)
class Inputs:
    """The arguments and the rows of `--list`, or a manifest, with the options that narrow them down."""

    typed: list[str]
    listed: list[list[str]]
    rules: Rules
    pacs: "Pacs | None" = None
    exclude: Sequence[str] = ()
    manifest: Manifest | None = None

    def __post_init__(self) -> None:
        if self.manifest and (self.typed or self.listed):
            raise ValueError("a manifest names all the scans, so give no others with it")
        if not all(Path(text).parts for text in self.exclude):
            raise ValueError("--exclude takes a glob, such as '*_seg.nii.gz'")

    def find(
        self, limits: Limits, channels: Sequence[str] = (), *, thorough: bool = False
    ) -> Findings:
        """The scans. With `thorough`, a PACS is asked for each series' volumes even with no rule."""
        findings = self._find(limits, channels, thorough)
        return replace(findings, scans=share_aliases(findings.scans))

    def _find(self, limits: Limits, channels: Sequence[str], thorough: bool) -> Findings:
        if self.manifest:
            cases = self.manifest.cases(channels, in_pacs=bool(self.pacs))
            return self._of_cases(cases, limits, channels, thorough)
        if self.pacs:
            uids = [*self.typed, *(Path(row[0]).name for row in self.listed)]
            return _in_pacs(self.pacs, uids, self.rules, look_inside=thorough or bool(self.rules))
        typed = [[text] for text in self.typed]
        together = self._typed_as_one(limits) if 1 < len(channels) == len(self.typed) else None
        groups = self.listed if together else [*typed, *self.listed]
        findings = Findings()
        if single := [group[0] for group in groups if len(group) == 1]:
            matches = {text: expand(text) for text in single}
            paths = [path for text in single for path in matches[text] or [Path(text)]]
            globbed = [path for paths in matches.values() for path in paths]
            findings = search(paths, self.rules, limits, self.exclude, globbed)
        if channels:
            findings.scans = as_cases(findings.scans, channels, limits)
        rows = (self._each(group, limits) for group in groups if len(group) > 1)
        places = {scan.identity for scan in findings.scans}
        for each in chain([together] if together else [], rows):
            if (scan := _crowded(each) or in_order(_firsts(each))).identity not in places:
                places.add(scan.identity)
                findings.scans.append(scan)
        return findings

    def _each(self, texts: Sequence[str], limits: Limits) -> list[list[FoundScan]]:
        paths = (expand(text) or [Path(text)] for text in texts)
        return [[f for path in own for f in discover(path, self.rules, limits)] for own in paths]

    def _typed_as_one(self, limits: Limits) -> list[list[FoundScan]] | None:
        """As many arguments as the model has channels are those, unless they show otherwise."""
        each = self._each(self.typed, limits)
        several = (scan for scans in each if len(scans) > 1 for scan in scans)
        if any(map(is_numbered, several)) or any(has_channels(s, limits) for s in _firsts(each)):
            return None
        try:
            channel_order([scan.name for scan in _firsts(each)])
        except ScanError:
            if any(scan.error for scan in as_cases(_firsts(each), self.typed, limits)):
                return None  # each case is told what it lacks
        return each

    def _of_cases(
        self, cases: list[ManifestRow], limits: Limits, channels: Sequence[str], thorough: bool
    ) -> Findings:
        """Each case gives one scan, or one error."""
        searched: list[Findings] = []
        named = bool(self.manifest and self.manifest.names_channels)
        within = channels if len(cases[0].images) == 1 else ()  # that one column holds them all

        def scans_of(text: str, rules: Rules) -> list[FoundScan]:
            alone = Inputs([text], [], rules, self.pacs, self.exclude)
            searched.append(alone.find(limits, within, thorough=thorough))
            return searched[-1].scans

        # Cases that pick their series by UID from one large export share one search of it.
        uids: dict[str, frozenset[str]] = defaultdict(frozenset)
        for listed in cases:
            if listed.uid and not self.pacs:
                uids[listed.images[0]] |= {listed.uid}
        picked = defaultdict(list)
        for text, wanted in uids.items():
            for scan in scans_of(text, Rules(wanted)):
                picked[text, scan.series and scan.series.uid].append(scan)
        findings = Findings()
        for listed in cases:
            rules = self.rules if listed.rules is None else listed.rules
            each = [
                (listed.uid and picked[text, listed.uid]) or scans_of(text, rules)
                for text in listed.images
            ]
            if len(each) > 1:
                scan = _crowded(each) or _in_columns(_firsts(each), named=named)
            else:
                scan = _only(listed.images[0], each[0])
            findings.scans.append(replace(scan, stem=listed.case.stem, case=listed.case))
        findings.not_read = list(dict.fromkeys(x for part in searched for x in part.not_read))
        findings.unused_globs = sorted(set.intersection(*(set(p.unused_globs) for p in searched)))
        return findings


def _only(path: str, scans: list[FoundScan]) -> FoundScan:
    if len(scans) == 1:
        return scans[0]
    listed = some([str(scan.series or scan.name) for scan in scans])
    error = ScanError(
        f"{path} holds {len(scans)} scans, and a case is one: {listed}", "several_scans"
    )
    return FoundScan(path, scans[0].stem, (), error, aliases=all_aliases(scans))


def _in_pacs(pacs: "Pacs", uids: list[str], rules: Rules, *, look_inside: bool) -> Findings:
    findings = Findings()
    for uid in dict.fromkeys(uids):
        findings.scans += pacs.find(uid, rules, look_inside=look_inside)
        if len(findings.scans) == _PACS_FAILURES_AT_START:
            faults = [
                s.error for s in findings.scans if s.error and not isinstance(s.error, ScanError)
            ]
            if len(faults) == _PACS_FAILURES_AT_START:
                raise faults[-1]  # it is the PACS, or the login, and not one series
    return findings


def _firsts(channels: list[list[FoundScan]]) -> list[FoundScan]:
    return [channel[0] for channel in channels]


def _crowded(channels: list[list[FoundScan]]) -> FoundScan | None:
    """The error that stands for a scan, if more than one was found for any of its channels."""
    if not (crowded := next((channel for channel in channels if len(channel) > 1), None)):
        return None
    error = ScanError(
        f"{crowded[0].name}: a channel must be one scan, not {len(crowded)}", "channels"
    )
    aliases = all_aliases(scan for channel in channels for scan in channel)
    whole = joined(_firsts(channels))
    return FoundScan(whole.name, whole.stem, whole.files, error, aliases=aliases)


def _in_columns(parts: list[FoundScan], *, named: bool) -> FoundScan:
    """A manifest's order is never changed, so a row that its files' names contradict fails."""
    scan, paths = joined(parts), [part.name for part in parts]
    try:
        if (order := channel_order(paths, stated=named)) != sorted(order):
            raise ScanError(
                f"{some(paths)} are not in the order of their numbers; swap them, or name each "
                "column after its channel",
                "channels",
            )
    except ScanError as error:
        return replace(scan, load=error)
    return scan
