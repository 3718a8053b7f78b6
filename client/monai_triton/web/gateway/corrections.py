"""The labels that readers submit. Each gets its segments' names, since Slicer numbers them across all models."""

from pathlib import Path
from typing import Any

from monai_triton.core.card import CardLabel
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan
from monai_triton.core.summary import some
from monai_triton.formats import nrrd
from monai_triton.formats.drawn.matching import identify, place_of
from monai_triton.formats.drawn.reading import LabelMapLimits, read_drawing
from monai_triton.formats.drawn.segments import Drawing
from monai_triton.formats.files import File, reading
from monai_triton.web.gateway import received
from monai_triton.web.gateway.refusals import SAVE, Refusal, ambiguous_name
from monai_triton.web.gateway.shelf import Shelf, Signature
from monai_triton.web.gateway.uploads import UploadName, Uploads, is_slicer_window

_MOST_LEFT_OUT = 3  # by Slicer: the background, and two kinds of scribbles


class Corrections:
    """Takes a reader's label of an upload, and gives it back."""

    def __init__(self, uploads: Uploads, shelf: Shelf) -> None:
        self._uploads, self._shelf = uploads, shelf

    def keep(self, name: UploadName, file: Path, sender: str, label_info: Any) -> dict[str, str]:
        """Keep a label with its scan, and return its reader and the paths of both within the folder."""
        record, sha256, upload = self._uploads.find(name, sender)
        received.suffix_of(file)  # it refuses a header whose voxels lie elsewhere
        if sha256 and not upload:
            upload = self._shelf.scan(name.text, sha256)
        if not (record and sha256 and upload):
            if record and not record.sha256:
                raise ambiguous_name()
            cause = "the label was not kept, since the gateway does not have its volume, or has let it expire"
            cure = (
                f"{SAVE}, load the volume again to upload it, then import the label and submit it"
            )
            raise Refusal(404, cause, cure)
        scan = received.read(upload, LabelMapLimits())
        drawing = _read(file, scan)
        last = dict(enumerate(record.labels, 1))
        names = _stated_names(label_info, drawing, sender) if label_info else last
        content = _encode(drawing, names, record.regions, scan, Signature(sha256, name.reader))
        label, beside = self._shelf.put(name.text, name.reader, upload, sha256, content)
        return {"reader": name.reader, "label": label, "scan": beside}

    def last(self, name: UploadName) -> bytes:
        """Return the reader's last label of the scan that a name stands for."""
        record, sha256, upload = self._uploads.find(name)
        if record and not sha256:
            raise ambiguous_name()
        if not (sha256 and (label := self._shelf.label(name.text, name.reader, upload, sha256))):
            cause = "the gateway knows no label of this volume by this reader"
            cure = "give your Client/User-ID as the tag, and upload the volume again under its name"
            raise Refusal(404, cause, cure)
        return label


def _read(file: Path, scan: Scan) -> Drawing:
    try:
        with received.named(file, "the label"), reading(file):
            drawing = read_drawing(File(file), scan, Limits())
            drawing.check()
    except ScanError as error:
        if error.code not in ("other_grid", "not_a_mask"):
            raise
        cure = f"{SAVE}, and check that it is of the uploaded volume"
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
    drawing: Drawing, names: dict[int, str], regions: set[str], scan: Scan, signature: Signature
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
    return nrrd.encode(voxels[0] if flat else voxels, scan, labels, str(signature))
