"""What the page shows of one case: its entry in the list, its scan, and its mask and reference."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
from nibabel.affines import apply_affine
from numpy.typing import NDArray

from monai_triton.cohort.record.ranking import RankedCase
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.references import Reference
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Structures
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.geometry import LPS_TO_RAS
from monai_triton.core.report import LabelEntry
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton.formats.drawn.regions import DrawnRegion, regions_by_value
from monai_triton.formats.labels import label_colour
from monai_triton.formats.outputs.preview import window_of

_MASK, _REFERENCE = "mask", "reference"
_GPU_TYPES = ("uint8", "int16", "uint16", "float32")


@dataclass
class CaseView:
    """A case for the viewer: `facts` for the page's script, and `volumes` as NIfTI files."""

    facts: dict[str, Any]
    volumes: dict[str, bytes] = field(default_factory=dict)
    checksum: str | None = None  # of the mask's voxels


def list_entry(case: StoredCase, ranked: RankedCase) -> dict[str, Any]:
    """Return the JSON object that the page's script takes for one case."""
    record = ranked.record
    report, codes = record.report, [flag["code"] for flag in record.flags]
    unmeasured = record.is_withheld or (record.error and case.files.changed)
    measured = report and case.files.sha256 and not unmeasured
    volume, size = size_of(report["labels"], record) if report and measured else (None, "")
    return {
        "id": case.stem,
        "case": case.name,
        "model": ranked.model,
        "name": " · ".join(filter(None, (case.name, ranked.model))),
        "kinds": ranked.kinds,
        "problems": ranked.problems,
        "usual": ranked.usual,
        "codes": list(dict.fromkeys(codes)),
        "edited": "edited" in codes,
        "missing": record.has_result and case.scan_is_missing,
        "volume": volume,
        "size": size,
        "dice": ranked.dice,
        "score": ranked.score,
        "columns": list(record.case.columns.items()) if record.case else [],
        **asdict(ranked.review),
    }


def size_of(labels: Sequence[LabelEntry], record: Record | None = None) -> tuple[float | None, str]:
    """Return the total volume as a number and as text; the largest label's, if they may overlap."""
    if record and record.lacks_organ:
        labels = [label for label in labels if label["volume_ml"] is not None]
        if not labels:
            return None, "organ not found"
    if len({label["channel"] for label in labels}) > 1:
        largest = max(labels, key=lambda label: label["voxels"])
        volume, text = size_of([largest])
        return volume, f"{largest['name']} {text}"
    if any(label["volume_ml"] is None for label in labels):
        return (count := sum(label["voxels"] for label in labels)), f"{count:,} voxels"
    return (ml := sum(label["volume_ml"] or 0 for label in labels)), f"{ml:.1f} ml"


def view_of(case: StoredCase, reference: str | None, scores: StoredScores) -> CaseView:
    """Return a case's view. What cannot be read is named in `problems`, and the rest is shown."""
    problems: list[str] = []
    view = CaseView({"source": case.record.source, "problems": problems, "labels": []})

    @contextlib.contextmanager
    def noted() -> Iterator[None]:
        try:
            yield
        except MonaiTritonError as error:
            problems.extend({str(error)} - {*problems, case.record.error})

    with noted():
        scan = case.scan
        problems += case.doubts
        view.facts["picture"] = scan.picture
        if scan.picture:  # its columns run to the right and its rows down, as those of DICOM do
            scan = replace(scan, affine=LPS_TO_RAS)
        voxels = scan.voxels if scan.voxels.dtype.name in _GPU_TYPES else scan.voxels.astype("f4")
        view.volumes["scan"] = _as_nifti(voxels, scan)
        channels = voxels if voxels.ndim == 4 else [voxels]
        view.facts["windows"] = [np.nan_to_num(window_of(one)).tolist() for one in channels]
    if not view.volumes:
        return view
    with noted():
        mask = case.mask
        view.checksum, view.facts["edited"] = mask.identity["mask_checksum"], mask.edited
        by_channel = [regions_by_value(channel) for channel in mask.voxels]
        layers = {_MASK: [by_channel[e["channel"]].get(e["value"]) for e in mask.labels]}
        with noted():
            layers |= _reference_layer(case, reference, scores, problems) if reference else {}
        codes, view.facts["codes"] = _overlay(scan.shape, layers)
        view.volumes["overlay"] = _as_nifti(codes, scan)
        view.facts["reference"] = reference if _REFERENCE in layers else None
        view.facts["centre"] = _centre_mm(layers, scan)
        sizes = [size_of([entry], case.record)[1] for entry in mask.labels]
        view.facts["labels"] = [
            {"name": entry["name"], "colour": label_colour(number), "size": size}
            for number, (entry, size) in enumerate(zip(mask.labels, sizes, strict=True))
        ]
    return view


def _reference_layer(
    case: StoredCase, path: str, scores: StoredScores, problems: list[str]
) -> dict[str, list[DrawnRegion | None]]:
    """Return the reference's region for each of the mask's labels, unless none can be matched."""
    structures, faults = Structures(case.record, scores.matches), []
    unrelated = scores.unrelated.get(case.record.model.name, [])
    if all(label["name"] in unrelated for label in case.mask.labels):
        return {}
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
    return {_REFERENCE: regions} if len(faults) < len(regions) else {}


def _overlay(
    shape: Sequence[int], layers: dict[str, list[DrawnRegion | None]]
) -> tuple[NDArray[Any], list[dict[str, list[int]]]]:
    """Return a code for each voxel, and each code's labels in each layer. Code 0 has none."""
    codes = np.zeros(shape, np.uint16, order="F")
    meanings: list[dict[str, list[int]]] = [{_MASK: [], _REFERENCE: []}]
    for layer, regions in layers.items():
        for number, region in ((n, region) for n, region in enumerate(regions) if region):
            old, part = codes[region.box][region.inside], codes[region.box]
            new = np.zeros(len(meanings), np.uint16)
            for code in np.flatnonzero(np.bincount(old)):
                new[code] = len(meanings)
                meanings.append(meanings[code] | {layer: [*meanings[code][layer], number]})
            part[region.inside] = new[old]
    return codes.astype(np.uint8) if len(meanings) <= 256 else codes, meanings


def _centre_mm(layers: dict[str, list[DrawnRegion | None]], scan: Scan) -> list[float] | None:
    """Return the largest label's voxel that is nearest to its centre, so that all planes cut it."""
    if not (regions := next(filter(any, layers.values()), None)):
        return None
    largest = max(filter(None, regions), key=lambda region: region.count)
    at = np.argwhere(largest.inside)
    nearest = at[np.square(at - at.mean(0)).sum(1).argmin()] + [side.start for side in largest.box]
    return list(apply_affine(scan.affine, nearest).tolist())


def _as_nifti(volume: NDArray[Any], scan: Scan) -> bytes:
    """Return a NIfTI file with the scan's affine, and nothing else of the scan's header."""
    return nifti.encode(volume, Scan(volume, scan.affine), packed=False)
