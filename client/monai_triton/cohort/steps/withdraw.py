"""A case that is taken off its manifest leaves the study. Its files and verdicts stay."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import RecordedCase, is_withdrawn, relocated
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.finding.found import FoundScan
from monai_triton.finding.manifest.cases import Manifest
from monai_triton.formats.files import folded

References = dict[str, str | None]  # by case


def follow_manifest(folder: Folder, scans: Iterable[FoundScan]) -> None:
    """A manifest that lists most of the cases of another takes its place, as its next version."""
    if not (listed := {folded(scan.case.name): scan.case.manifest for scan in scans if scan.case}):
        return
    cases = _cases(folder)
    counts = Counter(case["manifest"] for case in cases.values())
    kept = Counter(case["manifest"] for case in cases.values() if folded(case["name"]) in listed)
    manifest = next(iter(listed.values()))
    for stem, case in cases.items():
        if (
            2 * kept[case["manifest"]] > counts[case["manifest"]]
            and folded(case["name"]) not in listed
        ):
            folder.commit(stem, folder.records[stem] | {"case": case | {"manifest": manifest}})


def withdraw_unlisted(folder: Folder) -> dict[str, References]:
    """By the manifests as they are now, which it gives. One that cannot be read changes nothing."""
    cases = _cases(folder)
    files = {s: relocated(folder.records[s], folder.path, c["manifest"]) for s, c in cases.items()}
    manifests = {}
    for file in dict.fromkeys(files.values()):
        try:
            manifests[file] = Manifest(Path(file)).references()
        except ScanError:
            continue
    listed = {folded(name) for references in manifests.values() for name in references}
    if listed.isdisjoint(folded(case["name"]) for case in cases.values()):
        return manifests  # it has renamed them all, or is of another study now
    for stem, case in cases.items():
        unlisted = folded(case["name"]) not in listed
        if files[stem] in manifests and unlisted != is_withdrawn(record := folder.records[stem]):
            folder.commit(stem, record | {"case": case | {"withdrawn": unlisted}})
    if names := sorted(case["name"] for case in _cases(folder).values() if case.get("withdrawn")):
        folder.notices.append(
            f"the manifest no longer lists {some(names)}: {len(names)} case(s) are withdrawn, and "
            "in no count, mean or methods. Their files stay, and listing them again brings them back"
        )
    return manifests


def _cases(folder: Folder) -> dict[str, RecordedCase]:
    return {stem: record["case"] for stem, record in folder.records.items() if "case" in record}
