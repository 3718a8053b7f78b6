"""The labels that users submit, kept for good in the form in which `evaluate` takes references.

labels/CASE.seg.nrrd    with the segments' names, since Slicer numbers them across all models
scans/CASE.nii.gz       the upload that it was drawn on
earlier/                each label that a later one took the place of
"""

import re
import secrets
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import filelock

from monai_triton.core import atomic
from monai_triton.core.card import CardLabel
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.formats import nrrd
from monai_triton.formats.drawn.matching import identify, place_of
from monai_triton.formats.drawn.reading import LabelMapLimits, read_drawing
from monai_triton.formats.drawn.segments import Drawing
from monai_triton.formats.files import File, folded, plain_name, reading
from monai_triton.web.gateway import received
from monai_triton.web.gateway.refusals import ASK, Refusal
from monai_triton.web.gateway.uploads import Claim, Name, Uploads, folder_bytes, is_window, shared

FORMAT_VERSION = 1
_PARTS = ("labels", "scans", "earlier")
_SAVE = "save the segmentation in the viewer"
_MOST_LEFT_OUT = 3  # by Slicer: the background, and two kinds of scribbles


class Corrections:
    """No label or scan in its folders is ever deleted."""

    def __init__(self, folder: Path, uploads: Uploads, quota_bytes: float) -> None:
        self._folder, self._uploads, self._quota_bytes = folder, uploads, quota_bytes

    def keep(self, name: Name, file: Path, sender: str, label_info: Any) -> dict[str, str]:
        """Gives the files, within the folder. A label is kept only with its scan."""
        claim, of, upload = self._uploads.find(name, sender)
        received.suffix_of(file)  # it refuses a header whose voxels lie elsewhere
        if not (claim and of and (upload := upload or self._kept_scan(name, of))):
            if claim and not claim.sha256:
                raise shared()
            cause = "the label was not kept, since the gateway does not have its volume, or has let it expire"
            cure = (
                f"{_SAVE}, load the volume again to upload it, then import the label and submit it"
            )
            raise Refusal(404, cause, cure)
        scan = received.read(upload, LabelMapLimits())
        drawing = _read(file, scan)
        last = dict(enumerate(claim.labels, 1))
        names = _stated(label_info, drawing, sender) if label_info else last
        content = _encode(drawing, names, claim, scan, of)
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


def _read(file: Path, scan: Scan) -> Drawing:
    try:
        with received.named(file, "the label"), reading(file):
            drawing = read_drawing(File(file), scan, Limits())
            drawing.check()
    except ScanError as error:
        if error.code not in ("other_grid", "not_a_mask"):
            raise
        cure = f"{_SAVE}, and check that it is of the uploaded volume"
        raise Refusal(422, str(error), cure) from error
    return drawing


def _stated(label_info: Any, drawing: Drawing, sender: str) -> dict[int, str]:
    """The names by value, which is each entry's `idx` unless Slicer made the list.

    Slicer exports its k-th segment as k, though its `idx` also counts those that it leaves out.
    """
    try:
        names = [str(entry["name"]) for entry in label_info]
        stated = [int(entry.get("idx", k)) for k, entry in enumerate(label_info, 1)]
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        raise _unreadable_info() from error
    if len(set(stated)) < len(stated) or not 0 <= min(stated) <= max(stated) < 2**16:
        raise _unreadable_info()
    values = {segment.number for segment in drawing.segments if not segment.empty}
    places = range(1, len(names) + 1)
    skipped = [0, *(idx - k for k, idx in zip(places, stated, strict=True)), _MOST_LEFT_OUT]
    could_be_slicers = skipped == sorted(skipped) and values <= set(places)
    by_place = could_be_slicers and (is_window(sender) or not values <= set(stated))
    by_value = dict(zip(places if by_place else stated, names, strict=True))
    return {value: name for value, name in by_value.items() if value}


def _unreadable_info() -> Refusal:
    cure = "send a list with a `name` and its own `idx` for each label"
    return Refusal(400, "`label_info` cannot be read", cure)


def _encode(drawing: Drawing, names: dict[int, str], claim: Claim, scan: Scan, of: str) -> bytes:
    """The names in the file itself count before the others."""
    assert drawing.voxels is not None
    given = [CardLabel(value=value, name=name, channel=0) for value, name in names.items()]
    if (found := identify(drawing, given)) is None:
        raise Refusal(422, "the label has several layers with no names", "send it as .seg.nrrd")
    titles = {
        segment.place: label["name"] if label and not segment.name else segment.title
        for segment, label in found.items()
        if segment.place
    }
    voxels, flat = drawing.voxels, len(drawing.voxels) == 1
    if flat and not drawing.is_named:  # those that were not drawn are known to be absent
        titles = dict(sorted(({place_of(e): e["name"] for e in given} | titles).items()))
    # Slicer's own format has one layer only where nothing overlaps.
    is_map = flat and all(segment.number for segment in drawing.segments)
    if is_map and len(regions := claim.regions & set(titles.values())) > 1:
        cause = f"{some(sorted(regions))} may overlap, which this label map cannot hold"
        cure = "in MONAI Label's settings, set the file extension .seg.nrrd and allow overlapping segments"
        raise Refusal(422, f"the label was not kept, since {cause}", cure)
    if drawing.background is not None:
        voxels = voxels.copy()
        voxels[drawing.background] = 0
    labels = [CardLabel(value=v, name=name, channel=c) for (c, v), name in titles.items()]
    return nrrd.encode(voxels[0] if flat else voxels, scan, labels, _signature(of))
