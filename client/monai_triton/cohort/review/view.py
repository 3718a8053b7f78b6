"""What the page's viewer draws of one case: its scan, its mask and its reference."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.cohort import edits
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.references import Reference
from monai_triton.cohort.review.listing import size_of
from monai_triton.cohort.review.strokes import mask_token, origin_of
from monai_triton.cohort.stored import StoredCase, StoredMask
from monai_triton.cohort.structures import Structures
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.geometry import LPS_TO_RAS, Affine, turned_like, voxel_ml
from monai_triton.core.scan import Scan
from monai_triton.formats.drawn.regions import DrawnRegion
from monai_triton.formats.labels import label_colour
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.preview import window_of

_BROWSER_TYPES = ("int8", "uint8", "int16", "uint16", "int32", "uint32", "float32")


@dataclass
class CaseView:
    """A case for the viewer: `facts` for the page's script, and its `volumes` on the scan's grid."""

    facts: dict[str, Any]
    volumes: dict[str, NDArray[Any]] = field(default_factory=dict)  # channel, X, Y, Z
    affine: Affine = field(default_factory=lambda: np.eye(4))
    checksum: str | None = None  # of the mask's voxels

    def add(self, name: str, volume: NDArray[Any], token: str) -> None:
        """Add a volume. While its `token` stays the same, the page does not fetch it again."""
        self.volumes[name] = volume = volume if volume.ndim == 4 else volume[None]
        about = {"type": volume.dtype.name, "channels": len(volume), "token": token}
        self.facts["volumes"][name] = about

    def turned(self, voxels: NDArray[Any]) -> NDArray[Any]:
        """Return a view of one channel whose axes run nearest to R, A and S."""
        return turned_like(voxels, self.affine, np.eye(4))[0]

    def first_slices(self, name: str) -> bytes:
        """Return each channel's sagittal, coronal and axial slice through the `centre`."""
        r, a, s = self.facts["centre"]
        channels = map(self.turned, self.volumes[name])
        return b"".join(bytes(flat(p)) for c in channels for p in (c[r], c[:, a], c[:, :, s]))


def flat(voxels: NDArray[Any]) -> memoryview:
    """Return the bytes of one channel or slice as a browser reads them, the first axis fastest."""
    return np.ascontiguousarray(voxels.T, voxels.dtype.newbyteorder("<")).data.cast("B")


def view_of(case: StoredCase, reference: str | None, scores: StoredScores) -> CaseView:
    """Return a case's view. What cannot be read is named in `problems`, and the rest is shown."""
    problems: list[str] = []
    facts = {"source": case.record.source, "problems": problems, "labels": [], "volumes": {}}
    without_mask = {"uneditable": "it has no mask", "reference": None}
    view = CaseView(facts | without_mask | {"origin": origin_of(case.record)})

    @contextlib.contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except MonaiTritonError as error:
            problems.extend({str(error)} - {*problems, case.record.error})

    with noted():
        _add_scan(view, case.scan)
        problems += case.doubts
    if not view.volumes:
        return view
    case.grid = case.scan  # or else the mask's file would be read once more, for its grid
    with noted():
        _add_mask(view, case, mask := case.mask)
        regions: list[DrawnRegion | None] = []
        with noted():
            regions = _reference_regions(case, reference, scores, problems) if reference else []
        if regions:
            codes, view.facts["codes"] = _coded(case.scan.shape, regions)
            view.add("reference", codes, f"{ours.checksum(codes)}{view.facts['codes']}")
            view.facts["reference"] = reference
        largest = max(mask.labels, key=lambda entry: entry["voxels"])
        if largest["voxels"]:
            voxels = view.turned(mask.voxels[largest["channel"]])
            view.facts["centre"] = _middle(voxels == largest["value"])
        elif any(regions):
            view.facts["centre"] = _middle(view.turned(view.volumes["reference"][0]) > 0)
    return view


def _add_scan(view: CaseView, scan: Scan) -> None:
    # A picture's columns run to the right and its rows down, as those of DICOM do.
    view.affine = LPS_TO_RAS if scan.picture or scan.affine is None else scan.affine
    voxels = scan.voxels if scan.voxels.dtype.name in _BROWSER_TYPES else scan.voxels.astype("f4")
    view.add("scan", voxels, view.facts["origin"])
    turned, affine = turned_like(np.empty(scan.shape, bool, order="F"), view.affine, np.eye(4))
    view.facts["grid"] = {
        "sizes": turned.shape,
        "strides": turned.strides,
        "affine": affine[:3].tolist(),
        "voxel_ml": None if scan.picture else voxel_ml(affine),
    }
    view.facts["picture"], view.facts["centre"] = scan.picture, [n // 2 for n in turned.shape]
    view.facts["windows"] = [np.nan_to_num(window_of(one)).tolist() for one in view.volumes["scan"]]


def _add_mask(view: CaseView, case: StoredCase, mask: StoredMask) -> None:
    view.checksum = mask.identity["mask_checksum"]
    view.add("mask", with_room_for_labels(mask.voxels, mask), mask_token(mask))
    view.facts["edited"], view.facts["size"] = mask.edited, size_of(mask.labels, case.record)[1]
    view.facts["uneditable"] = edits.why_not_editable(case)
    view.facts["labels"] = [
        {key: entry.get(key) for key in ("name", "channel", "value", "voxels")}
        | {"colour": label_colour(number), "size": size_of([entry], case.record)[1]}
        for number, entry in enumerate(mask.labels)
    ]


def with_room_for_labels(voxels: NDArray[Any], mask: StoredMask) -> NDArray[Any]:
    """Return the voxels in a type that can hold each of the mask's labels, even an empty one."""
    most = max(entry["value"] for entry in mask.labels)
    return voxels.astype(np.min_scalar_type(most), copy=False)


def _reference_regions(
    case: StoredCase, path: str, scores: StoredScores, problems: list[str]
) -> list[DrawnRegion | None]:
    """Return the reference's region for each of the mask's labels, unless none can be matched."""
    structures, faults = Structures(case.record, scores.matches), []
    unrelated = scores.unrelated.get(case.record.model.name, [])
    if all(label["name"] in unrelated for label in case.mask.labels):
        return []
    reference = Reference.read(path, case, structures, any_scan=scores.any_scan)
    regions: list[DrawnRegion | None] = []
    for label in case.mask.labels:
        try:
            regions.append(
                None if label["name"] in unrelated else reference.region_of(label["name"])
            )
        except ScanError as error:
            regions.append(None)
            faults.append(str(error))
    if len(faults) == len(regions) or not scores.matches:
        problems += faults[:1]
    return regions if len(faults) < len(regions) else []


def _coded(
    shape: Sequence[int], regions: list[DrawnRegion | None]
) -> tuple[NDArray[Any], list[list[int]]]:
    """Return a code for each voxel, and the regions that each code lies in. Code 0 lies in none."""
    codes, meanings = np.zeros(shape, np.uint16, order="F"), [list[int]()]
    for number, region in ((n, region) for n, region in enumerate(regions) if region):
        old, part = codes[region.box][region.inside], codes[region.box]
        new = np.zeros(len(meanings), np.uint16)
        for code in np.flatnonzero(np.bincount(old)):
            new[code] = len(meanings)
            meanings.append([*meanings[code], number])
        part[region.inside] = new[old]
    return codes.astype(np.uint8) if len(meanings) <= 256 else codes, meanings


def _middle(inside: NDArray[np.bool_]) -> list[int]:
    """Return a voxel of a region near its middle, so that all three planes cut the region."""
    if not inside.ndim:
        return []
    filled = np.flatnonzero(inside.any(tuple(range(inside.ndim - 1))))
    at = int(filled[len(filled) // 2])
    return [*_middle(inside[..., at]), at]
