"""A results folder remembers the `--column` and `--sheet` with which its manifest was read."""

import os
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.finding.found import ManifestLayout
from monai_triton.finding.manifest.cases import Manifest


def manifest_for(out: Path | None, file: Path | None, stated: ManifestLayout) -> Manifest | None:
    """Read the manifest of a run into `out`, if the run has one."""
    if file is None:
        if stated:
            raise ValueError("--column and --sheet are for a manifest; give one with --manifest")
        return None
    folder = Folder(out or Path())
    if out and os.path.isdir(out):
        folder.load()
    cases = [(r, r.case) for r in folder.records.values() if r.case and not r.is_withdrawn]
    earlier = [
        case.layout
        for record, case in cases
        if os.path.realpath(record.relocated(folder.path, case.manifest)) == os.path.realpath(file)
        and (stated.sheet == case.layout.sheet or not (stated.sheet and case.layout.sheet))
    ]
    # Two sheets may be two sites' manifests, and then neither is taken unasked.
    if not earlier or len({layout.sheet for layout in earlier} - {""}) > 1:
        return Manifest(file, stated)
    return Manifest(file, stated, max(dict.fromkeys(earlier), key=earlier.count))
