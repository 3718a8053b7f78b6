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
from monai_triton.web.gateway.refusals import ASK, Refusal, ambiguous_name
from monai_triton.web.gateway.uploads import UploadName, Uploads, folder_bytes, is_slicer_window

FORMAT_VERSION = 1
_PARTS = ("labels", "scans", "earlier")
_SAVE = "save the segmentation in the viewer"
_MOST_LEFT_OUT = 3  # by Slicer: the background, and two kinds of scribbles


class Corrections:
    """Keeps submitted labels with their scans, and never deletes either."""

    def __init__(self, folder: Path, uploads: Uploads, quota_bytes: float) -> None:
        self._folder, self._uploads, self._quota_bytes = folder, uploads, quota_bytes

    def keep(self, name: UploadName, file: Path, sender: str, label_info: Any) -> dict[str, str]:
        """Keep a label with its scan, and return the paths of both within the folder."""
        record, sha256, upload = self._uploads.find(name, sender)
        received.suffix_of(file)  # it refuses a header whose voxels lie elsewhere
        if sha256 and not upload:  # an earlier label may have kept a copy
            upload = next(self._scans(self._case(name.text, sha256)), None)
        if not (record and sha256 and upload):
            if record and not record.sha256:
                raise ambiguous_name()
            cause = "the label was not kept, since the gateway does not have its volume, or has let it expire"
            cure = (
                f"{_SAVE}, load the volume again to upload it, then import the label and submit it"
            )
            raise Refusal(404, cause, cure)
        scan = received.read(upload, LabelMapLimits())
        drawing = _read(file, scan)
        last = dict(enumerate(record.labels, 1))
        names = _stated_names(label_info, drawing, sender) if label_info else last
        content = _encode(drawing, names, record.regions, scan, sha256)
        with self._lock():
            case = self._case(name.text, sha256)
            label = self._label(case)
            beside = next(self._scans(case), None)
            used = sum(folder_bytes(self._folder / part) for part in _PARTS)
            if used + len(content) + (0 if beside else upload.stat().st_size) > self._quota_bytes:
                cure = f"{_SAVE}, and {ASK} to move some away or raise --quota-gb"
                raise Refusal(507, "the gateway has no room for more labels", cure)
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

    def _scans(self, case: str) -> Iterator[Path]:
        suffixes = (".nii.gz", ".nii", ".nrrd")
        return filter(Path.exists, (self._folder / "scans" / (case + end) for end in suffixes))

    def _label(self, case: str) -> Path:
        return self._folder / "labels" / f"{case}.seg.nrrd"

    def _case(self, name: str, sha256: str) -> str:
        """Return the case that `segment` would make of this name, with a suffix if another scan has it."""
        stem = re.sub(r"(?i)(\.seg|\.nii|\.nrrd|\.gz)+$", "", name)
        plain = plain_name(stem).encode()[:120].decode(errors="ignore")
        case = plain or "scan"
        while self._is_of_another_scan(case, sha256):
            case += "_" if case.endswith((sha256[:8], "_")) else f"_{sha256[:8]}"
        return case

    def _is_of_another_scan(self, case: str, sha256: str) -> bool:
        label = self._label(case)
        for other in label.parent.glob("*"):
            if other != label and folded(other.name) == folded(label.name):
                return True  # `segment` would rename both
        if label.exists():
            return _signature(sha256).encode() not in File(label).head()
        return any(File(scan).sha256() != sha256 for scan in self._scans(case))


def _signature(sha256: str) -> str:
    return f"monai-triton correction {FORMAT_VERSION} of {sha256}"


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


def _stated_names(label_info: Any, drawing: Drawing, sender: str) -> dict[int, str]:
    """Return the labels' names by value. A value is its entry's `idx`, unless Slicer made the list.

    Slicer exports its k-th segment as k, though its `idx` also counts those that it leaves out.
    """
    try:
        names = [str(entry["name"]) for entry in label_info]
        stated = [int(entry.get("idx", k)) for k, entry in enumerate(label_info, 1)]
        if len(set(stated)) < len(stated) or not 0 <= min(stated) <= max(stated) < 2**16:
            raise ValueError("each label needs an idx of its own")
    except (AttributeError, LookupError, TypeError, ValueError, OverflowError) as error:
        cure = "send a list with a `name` and its own `idx` for each label"
        raise Refusal(400, "`label_info` cannot be read", cure) from error
    values = {segment.number for segment in drawing.segments if not segment.empty}
    places = range(1, len(names) + 1)
    skipped = [0, *(idx - k for k, idx in zip(places, stated, strict=True)), _MOST_LEFT_OUT]
    could_be_slicers = skipped == sorted(skipped) and values <= set(places)
    by_place = could_be_slicers and (is_slicer_window(sender) or not values <= set(stated))
    by_value = dict(zip(places if by_place else stated, names, strict=True))
    return {value: name for value, name in by_value.items() if value}


def _encode(
    drawing: Drawing, names: dict[int, str], regions: set[str], scan: Scan, sha256: str
) -> bytes:
    """Return the label as a .seg.nrrd. Names in the submitted file count before the given `names`."""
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
    if is_map and len(drawn := regions & set(titles.values())) > 1:
        cause = f"{some(sorted(drawn))} may overlap, which this label map cannot hold"
        cure = "in MONAI Label's settings, set the file extension .seg.nrrd and allow overlapping segments"
        raise Refusal(422, f"the label was not kept, since {cause}", cure)
    if drawing.background is not None:
        voxels = voxels.copy()
        voxels[drawing.background] = 0
    labels = [CardLabel(value=v, name=name, channel=c) for (c, v), name in titles.items()]
    return nrrd.encode(voxels[0] if flat else voxels, scan, labels, _signature(sha256))
