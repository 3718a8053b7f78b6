"""The labels that users submit, kept for good in the form in which `evaluate` takes references.

labels/CASE.seg.nrrd    with the segments' names, since Slicer numbers them across all models
scans/CASE.nii.gz       the upload that it was drawn on
earlier/                each label that a later one took the place of
"""

import re
import secrets
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import filelock
from numpy.typing import NDArray

from monai_triton.core import atomic
from monai_triton.core.card import CardLabel
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.formats import nrrd
from monai_triton.formats.files import File, folded, plain_name
from monai_triton.formats.outputs.masks import onto_grid, slicer_labels
from monai_triton.formats.values import values_in
from monai_triton.web.gateway import received
from monai_triton.web.gateway.refusals import ASK, Refusal
from monai_triton.web.gateway.uploads import Claim, Name, Uploads, folder_bytes, shared

FORMAT_VERSION = 1
_PARTS = ("labels", "scans", "earlier")
_SAVE = "save the segmentation in the viewer"


class _AnyShape(Limits):
    """Slicer crops a label to what was drawn, which may be one voxel."""

    def check_shape(self, shape: Sequence[int]) -> None:
        super().check_shape([max(side, 2) for side in shape])


class Corrections:
    """No label or scan in its folders is ever deleted."""

    def __init__(self, folder: Path, uploads: Uploads, quota_bytes: float) -> None:
        self._folder, self._uploads, self._quota_bytes = folder, uploads, quota_bytes

    def keep(self, name: Name, file: Path, sender: str, label_info: Any) -> dict[str, str]:
        """Gives the files, within the folder. A label is kept only with its scan."""
        claim, of, upload = self._uploads.find(name, sender)
        drawn = received.read(file, _AnyShape(), "the label")
        if not (claim and of and (upload := upload or self._kept_scan(name, of))):
            if claim and not claim.sha256:
                raise shared()
            cause = "the label was not kept, since the gateway does not have its volume, or has let it expire"
            cure = (
                f"{_SAVE}, load the volume again to upload it, then import the label and submit it"
            )
            raise Refusal(404, cause, cure)
        scan = received.read(upload, _AnyShape())
        try:
            voxels = onto_grid(drawn, scan)
        except ScanError as error:
            cure = f"{_SAVE}, and check that it is of the uploaded volume"
            raise Refusal(422, f"the label was not kept, since {error}", cure) from error
        labels = slicer_labels(drawn, voxels) or _labels(voxels, label_info, claim)
        content = nrrd.encode(
            voxels[0] if len(voxels) == 1 else voxels, scan, labels, _signature(of)
        )
        with self._lock():
            case = self._case(name.text, of)
            label = self._label(case)
            beside = next(self._scans(case), None)
            self._check_room(len(content) + (0 if beside else upload.stat().st_size))
            if not beside:
                beside = self._folder / "scans" / (case + received.suffix_of(upload))
                atomic.copy(upload, beside)
            if label.exists() and label.read_bytes() != content:
                when = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
                atomic.copy(label, self._folder / "earlier" / f"{case}.{when}.seg.nrrd")
            atomic.write_bytes(label, content)
        kept = {"label": label, "scan": beside}
        return {key: str(path.relative_to(self._folder)) for key, path in kept.items()}

    def tidy(self) -> None:
        """Delete what a kill left half written."""
        with self._lock():
            for part in _PARTS:
                for partial in (self._folder / part).glob(f"{atomic.PARTIAL_PREFIX}*"):
                    partial.unlink()

    def _lock(self) -> filelock.BaseFileLock:
        return filelock.FileLock(self._folder / ".labels.lock")

    def _kept_scan(self, name: Name, of: str) -> Path | None:
        """The copy that came with an earlier label."""
        return next(self._scans(self._case(name.text, of)), None)

    def _scans(self, case: str) -> Iterator[Path]:
        suffixes = (".nii.gz", ".nii", ".nrrd")
        return filter(Path.exists, (self._folder / "scans" / (case + own) for own in suffixes))

    def _label(self, case: str) -> Path:
        return self._folder / "labels" / f"{case}.seg.nrrd"

    def _case(self, name: str, of: str) -> str:
        """As `segment` would call a file of that name, unless another scan has that case."""
        stem = re.sub(r"(?i)(\.seg|\.nii|\.nrrd|\.gz)+$", "", name)
        plain = plain_name(stem).encode()[:120].decode(errors="ignore")
        case = plain or "scan"
        while self._is_anothers(case, of):
            case += "_" if case.endswith((of[:8], "_")) else f"_{of[:8]}"
        return case

    def _is_anothers(self, case: str, of: str) -> bool:
        label = self._label(case)
        alike = (own for own in label.parent.glob("*") if folded(own.name) == folded(label.name))
        if any(own != label for own in alike):  # `segment` would rename both
            return True
        if label.exists():
            return _signature(of).encode() not in File(label).head()
        return any(File(scan).sha256() != of for scan in self._scans(case))

    def _check_room(self, size: int) -> None:
        used = sum(folder_bytes(self._folder / part) for part in _PARTS)
        if used + size > self._quota_bytes:
            cure = f"{_SAVE}, and {ASK} to move some away or raise --quota-gb"
            raise Refusal(507, "the gateway has no room for more labels", cure)


def _signature(of: str) -> str:
    return f"monai-triton correction {FORMAT_VERSION} of {of}"


def _labels(voxels: NDArray[Any], label_info: Any, claim: Claim) -> list[CardLabel]:
    """Slicer exports its k-th segment as k, though its `idx` also counts those that it leaves out."""
    values = values_in(voxels)
    try:
        names = dict(
            enumerate([str(entry["name"]) for entry in label_info or ()] or claim.labels, 1)
        )
        if label_info and not values <= names.keys():  # another program, which means its `idx`
            names = {int(entry["idx"]): str(entry["name"]) for entry in label_info}
    except (LookupError, TypeError, ValueError) as error:
        cure = "send a list with a `name` and an `idx` for each label"
        raise Refusal(400, "`label_info` cannot be read", cure) from error
    names |= {value: f"label {value}" for value in values - names.keys()}
    if names and len(voxels) > 1:
        raise Refusal(422, "the label has several layers with no names", "send it as .seg.nrrd")
    if len(regions := claim.regions & set(names.values())) > 1:
        cause = f"{some(sorted(regions))} may overlap, which this label map cannot hold"
        cure = "in MONAI Label's settings, set the file extension .seg.nrrd and allow overlapping segments"
        raise Refusal(422, f"the label was not kept, since {cause}", cure)
    return [CardLabel(value=value, name=names[value], channel=0) for value in sorted(names)]
