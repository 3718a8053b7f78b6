"""From what the user typed (paths, globs, UIDs, a manifest) to the scans to process."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.finding.channels import as_cases, as_one_scan, may_be_one_scan, only_scan
from monai_triton.finding.discovery import discover, search
from monai_triton.finding.found import Findings, FoundScan
from monai_triton.finding.manifest.cases import Manifest
from monai_triton.finding.names import all_aliases, share_aliases
from monai_triton.finding.selection import NOT_CHOSEN, Rules
from monai_triton.finding.walk import expand

if TYPE_CHECKING:
    from monai_triton.finding.pacs import Pacs


@dataclass(frozen=True)
class Inputs:
    """The arguments and the rows of `--list`, or a manifest, and the options that narrow them."""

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
        """Find the scans. With `thorough`, a PACS is asked for a series' volumes with no rule."""
        if self.manifest:
            findings = self._of_cases(self.manifest, limits, channels, thorough)
        elif self.pacs:
            uids = [*self.typed, *(Path(row[0]).name for row in self.listed)]
            findings = self.pacs.find_all(uids, self.rules, thorough or bool(self.rules))
        else:
            findings = self._of_paths(limits, channels)
        return replace(findings, scans=share_aliases(findings.scans))

    def _of_paths(self, limits: Limits, channels: Sequence[str]) -> Findings:
        """Search all single paths as one. A row of several paths is one scan's channels."""
        groups, together = [*([text] for text in self.typed), *self.listed], []
        if 1 < len(channels) == len(self.typed):
            each = self._discover_each(self.typed, limits)
            if may_be_one_scan(each, limits):
                groups, together = self.listed, [each]
        findings = Findings()
        if single := [group[0] for group in groups if len(group) == 1]:
            matches = {text: expand(text) for text in single}
            paths = [path for text in single for path in matches[text] or [Path(text)]]
            globbed = {path for paths in matches.values() for path in paths}
            findings = search(paths, self.rules, limits, self.exclude, globbed)
        if channels:
            findings.scans = as_cases(findings.scans, channels, limits)
        rows = (self._discover_each(group, limits) for group in groups if len(group) > 1)
        places = {scan.identity for scan in findings.scans}
        for each in chain(together, rows):
            if (scan := as_one_scan(each)).identity not in places:
                places.add(scan.identity)
                findings.scans.append(scan)
        return findings

    def _discover_each(self, texts: Sequence[str], limits: Limits) -> list[list[FoundScan]]:
        each = (expand(text) or [Path(text)] for text in texts)
        return [[f for path in paths for f in discover(path, self.rules, limits)] for paths in each]

    def _of_cases(
        self, manifest: Manifest, limits: Limits, channels: Sequence[str], thorough: bool
    ) -> Findings:
        """Find one scan, or one error, for each case of the manifest."""
        searched: list[Findings] = []
        cases = manifest.cases(channels, in_pacs=bool(self.pacs))
        join = partial(as_one_scan, in_columns=True, named=manifest.names_channels)
        within = channels if len(cases[0].images) == 1 else ()  # one column holds all the channels

        def find(text: str, rules: Rules) -> Findings:
            alone = Inputs([text], [], rules, self.pacs, self.exclude)
            searched.append(alone.find(limits, within, thorough=thorough))
            return searched[-1]

        # Cases that pick their series by UID from one large export share one search of it.
        uids: dict[str, frozenset[str]] = defaultdict(frozenset)
        for row in cases:
            if row.uid and not self.pacs:
                uids[row.images[0]] |= {row.uid}
        exports = {}
        for text, wanted in uids.items():
            found = find(text, Rules(wanted))
            has_series = any(scan.series for scan in found.scans)
            has_series |= any(item.reason == NOT_CHOSEN for item in found.not_read)
            # Else the path may hold a file that was converted from the series of that UID.
            if has_series or len(wanted) > 1:
                exports[text] = _SeriesByUid(text, found.scans)
            found.not_read.clear()  # these cases mean nothing else in the export
        scans = []
        for row in cases:
            rules = self.rules if row.rules is None else row.rules
            if row.uid and (export := exports.get(row.images[0])):
                each = [export.chosen(row.uid, rules)]
            else:
                each = [find(text, rules).scans for text in row.images]
            scan = only_scan(row.images[0], each[0]) if len(each) == 1 else join(each)
            scans.append(replace(scan, stem=row.case.stem, case=row.case))
        not_read = dict.fromkeys(item for part in searched for item in part.not_read)
        unused = set.intersection(*(set(part.unused_globs) for part in searched))
        return Findings(scans, list(not_read), sorted(unused))


class _SeriesByUid:
    """What one search of an export found, for all the cases that name their series in it."""

    def __init__(self, path: str, scans: list[FoundScan]) -> None:
        self._path, self._aliases = path, all_aliases(scans)
        self._scans = defaultdict[str | None, list[FoundScan]](list)
        for scan in scans:
            self._scans[scan.series.uid if scan.series else None].append(scan)

    def chosen(self, uid: str, rules: Rules) -> list[FoundScan]:
        """Return the volumes of a series that the rules take, or a failed scan that says why not."""
        if not (scans := self._scans.get(uid)):
            errors = (s.error for s in self._scans[None] if s.error and s.error.code != "no_scan")
            unread = f", unless in {error}" if (error := next(errors, None)) else ""
            return self._failed(f"it holds no series with the UID {uid}{unread}", "no_scan")
        try:
            chosen = rules.choose([scan.series for scan in scans if scan.series])
        except ScanError as refusal:
            return self._failed(str(refusal), refusal.code)
        taken = [scan for scan in scans if scan.series in chosen]
        return taken or self._failed(f"{uid} is not in the dates that its rules take", "no_scan")

    def _failed(self, cause: str, code: str) -> list[FoundScan]:
        error = ScanError(f"{self._path}: {cause}", code)
        aliases = {text: alias for text, alias in self._aliases.items() if text in str(error)}
        return [FoundScan(self._path, "", (), error, aliases=aliases)]
