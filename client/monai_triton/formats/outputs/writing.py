"""Encode a mask or its probabilities, and write them atomically and never over an input."""

import json
import os
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from monai_triton.core.atomic import write_bytes
from monai_triton.core.errors import OutputError
from monai_triton.core.report import SegmentationReport, has_warning
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton.formats.files import File
from monai_triton.formats.kinds import OUTPUT_FORMATS, PER_LABEL, STL, WRITTEN_FORMATS
from monai_triton.formats.outputs import ours
from monai_triton.formats.outputs.access import allowed_mode
from monai_triton.formats.outputs.dicom import encode_dicom
from monai_triton.formats.outputs.meshes import encode_meshes
from monai_triton.formats.outputs.per_label import encode_labels, file_names
from monai_triton.formats.volumes import codec

_SUFFIXES = {suffix: name for name, f in WRITTEN_FORMATS.items() for suffix in f.writes}
_SUFFIXES[".dcm"] = "dicom-seg"


def split_name(path: Path) -> tuple[str, str | None]:
    """Return the name without a mask's suffix, and the format that this suffix stands for."""
    suffix = next((s for s in _SUFFIXES if path.name.lower().endswith(s)), "")
    return path.name[: len(path.name) - len(suffix)], _SUFFIXES.get(suffix)


def refuse_input(path: Path, scan: Scan) -> None:
    """Raise if the path leads to one of the scan's own files, by any link."""
    if path.exists() and any(file.exists() and path.samefile(file) for file in scan.files):
        raise OutputError(f"{path} is an input, and is not overwritten")


def write_mask(
    path: Path, format: str | None, mask: NDArray[Any], scan: Scan, report: SegmentationReport
) -> list[Path]:
    """Do `Segmentation.save`. The mask is written last, so it never lacks its resampled scan."""
    if path.suffix.lower() == ours.MESH_SUFFIX and not path.is_dir():
        raise OutputError(f"{path}: each label gets a mesh, so give a folder and the format {STL}")
    format = format or split_name(path)[1]
    if format not in OUTPUT_FORMATS:
        raise OutputError(
            f"{path}: name it {', '.join(_SUFFIXES)}, or give a format: {', '.join(OUTPUT_FORMATS)}"
        )
    if format in (PER_LABEL, STL):
        files = _encode_folder(path, format, mask, scan, report)
    else:
        files = encode_mask(path, format, mask, scan, report)
    for target in files:
        refuse_input(target, scan)
    mode = allowed_mode(scan.files, path)
    for target in reversed(files):
        write_bytes(target, files[target], mode)
    for name in file_names(report, ours.MESH_SUFFIX) if format == STL else ():
        if path / name not in files and ours.is_as_signed(File(path / name)):
            (path / name).unlink()  # it is of an earlier mask, and the label is empty now
    return list(files)


def encode_mask(
    path: Path, format: str, mask: NDArray[Any], scan: Scan, report: SegmentationReport
) -> dict[Path, bytes]:
    """Return the mask's file, and the resampled scan's if the mask does not lie on the original."""
    if format not in WRITTEN_FORMATS:
        return {path: encode_dicom(format, mask, scan, report)}
    files = {path: _encode_volume(path, format, mask, scan, report)}
    if scan.resampled:
        stem = split_name(path)[0].removesuffix(WRITTEN_FORMATS[format].mask_tag)
        beside = path.with_name(stem + ours.RESAMPLED_ENDINGS[format])
        files[beside] = _encode_volume(beside, format, scan.voxels, scan, None)
    return files


def encode_probabilities(
    path: Path, probabilities: NDArray[Any], scan: Scan, report: SegmentationReport
) -> bytes:
    """Return a NIfTI of an array of label, X, Y, Z. One label makes a 3-D file."""
    if not path.name.lower().endswith((".nii", ".nii.gz")):
        raise OutputError(f"{path}: probabilities are written as NIfTI; name it .nii.gz or .nii")
    volume = probabilities[0] if len(probabilities) == 1 else probabilities
    labels = json.dumps({"labels": [entry["name"] for entry in report["labels"]]})
    signature = ours.unsigned("probabilities")
    content = nifti.encode(volume, scan, packed=False, comment=labels, description=signature)
    content = ours.signed(content)
    return nifti.pack(content) if path.name.lower().endswith(".gz") else content


def _encode_folder(
    folder: Path, format: str, mask: NDArray[Any], scan: Scan, report: SegmentationReport
) -> dict[Path, bytes]:
    if os.path.lexists(folder) and not folder.is_dir():
        raise OutputError(f"{folder} is not a folder, and {format} needs one")
    if format == STL:
        return {folder / name: content for name, content in encode_meshes(mask, scan, report)}
    files = {folder / name: content for name, content in encode_labels(mask, scan, report)}
    if scan.resampled:  # beside the folder, where no script takes it for a label
        beside = Path(os.path.abspath(folder) + ours.RESAMPLED_ENDINGS["nifti"])
        files[beside] = _encode_volume(beside, "nifti", scan.voxels, scan, None)
    return files


def _encode_volume(
    path: Path, format: str, volume: NDArray[Any], scan: Scan, report: SegmentationReport | None
) -> bytes:
    signature = ours.unsigned("mask" if report else "resampled")
    content = codec(format).write(volume, scan, report, signature)
    if not (report and has_warning(report, "edited")):  # a signed file may be replaced unasked
        content = ours.signed(content)
    packed = path.name.lower().endswith(".gz") and ours.ENDINGS[format].endswith(".gz")
    return nifti.pack(content) if packed else content
