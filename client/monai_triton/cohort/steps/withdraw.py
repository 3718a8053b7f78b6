"""A case that is taken off its manifest leaves the cohort. Its files and verdicts stay."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import Record, RecordedCase
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.found import FoundScan
from monai_triton.finding.manifest.cases import Manifest
from monai_triton.formats.files import folded

References = dict[str, dict[str, str]]  # by case and rater


def follow_manifest(folder: Folder, scans: Iterable[FoundScan]) -> None:
    """Take a manifest that lists most of the cases of another for that one's next version."""
    if not (listed := {folded(scan.case.name): scan.case for scan in scans if scan.case}):
        return
    cases = _cases(folder)
    counts = Counter(map(_origin, cases.values()))
    kept = Counter(_origin(case) for case in cases.values() if folded(case.name) in listed)
    now = next(iter(listed.values()))
    for stem, case in cases.items():
        follows = 2 * kept[_origin(case)] > counts[_origin(case)]
        if follows and folded(case.name) not in listed and not folder.roster.is_busy(stem):
            moved = case.replace(manifest=now.manifest, layout=now.layout or None)
            folder.commit(folder.records[stem].replace(case=moved))


def as_now_listed(folder: Folder) -> tuple[dict[str, References], dict[str, Record]]:
    """Return the manifests that can be read, and the records that those withdraw or bring back."""
    cases = _cases(folder)
    files = {s: folder.records[s].relocated(folder.path, c.manifest) for s, c in cases.items()}
    manifests, read = dict[str, References](), set()
    for file, layout in dict.fromkeys((files[stem], case.layout) for stem, case in cases.items()):
        try:
            references = Manifest(Path(file), remembered=layout).references()
        except ScanError:
            continue
        manifests[file] = manifests.get(file, {}) | references
        read.add((file, layout))
    listed = {folded(name) for references in manifests.values() for name in references}
    if listed.isdisjoint(folded(case.name) for case in cases.values()):
        return manifests, {}  # they have renamed every case, or are of another cohort now
    changed = {}
    for stem, case in cases.items():
        unlisted = folded(case.name) not in listed
        if (files[stem], case.layout) in read and unlisted != case.withdrawn:
            changed[stem] = folder.records[stem].replace(case=case.replace(withdrawn=unlisted))
    return manifests, changed


def withdraw_unlisted(folder: Folder) -> dict[str, References]:
    """Withdraw the cases that no manifest lists now, and return the manifests that can be read."""
    manifests, changed = as_now_listed(folder)
    for stem, record in changed.items():
        if not folder.roster.is_busy(stem):
            folder.commit(record)
    if names := sorted({case.name for case in _cases(folder).values() if case.withdrawn}):
        folder.notices.append(
            f"the manifest no longer lists {some(names)}: {len(names)} case(s) are withdrawn, and "
            "in no count, mean or methods. Their files stay, and listing them again brings them back"
        )
    return manifests


def _origin(case: RecordedCase) -> tuple[str, str]:
    return case.manifest, case.layout.sheet


def _cases(folder: Folder) -> dict[str, RecordedCase]:
    return {stem: record.case for stem, record in folder.records.items() if record.case}
