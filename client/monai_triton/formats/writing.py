"""Write a mask in one of the formats: atomically, and never over an input."""

from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from monai_triton.atomic import atomic_write, write_bytes
from monai_triton.contract import Report
from monai_triton.errors import MonaiTritonError, OutputError
from monai_triton.formats import nifti
from monai_triton.scan import Scan

# How each format's file name ends, in a results folder.
ENDINGS = {
    "nifti": "_mask.nii.gz",
    "nrrd": ".seg.nrrd",
    "dicom-seg": "_seg.dcm",
    "rtstruct": "_rtstruct.dcm",
}
_SUFFIXES = {
    ".nii.gz": "nifti",
    ".nii": "nifti",
    ".seg.nrrd": "nrrd",
    ".nrrd": "nrrd",
    ".dcm": "dicom-seg",
}


def split_name(path: Path) -> tuple[str, str | None]:
    """The name without a mask's suffix, and the format that this suffix stands for."""
    suffix = next((s for s in _SUFFIXES if path.name.lower().endswith(s)), "")
    return path.name[: len(path.name) - len(suffix)], _SUFFIXES.get(suffix)


def refuse_input(path: Path, scan: Scan) -> None:
    if path.exists() and any(file.exists() and path.samefile(file) for file in scan.files):
        raise OutputError(f"{path} is an input, and is not overwritten")


def write_mask(
    path: Path, format: str | None, mask: NDArray[Any], scan: Scan, report: Report
) -> list[Path]:
    stem, by_name = split_name(path)
    format = format or by_name
    if format not in ENDINGS:
        raise OutputError(
            f"{path}: name it {', '.join(_SUFFIXES)}, or give a format: {', '.join(ENDINGS)}"
        )
    refuse_input(path, scan)
    if format in ("dicom-seg", "rtstruct"):
        dataset = as_dicom(format, mask, scan, report)
        with atomic_write(path) as partial:
            dataset.save_as(partial, enforce_file_format=True)
        return [path]
    written = [path]
    if scan.stack and not scan.stack.regular:
        suffix = ".nrrd" if format == "nrrd" else ".nii.gz"
        written.append(path.with_name(f"{stem.removesuffix('_mask')}_resampled{suffix}"))
        refuse_input(written[1], scan)
        _write_volume(written[1], format, scan.voxels, scan, None)
    _write_volume(path, format, mask, scan, report)
    return written


def _write_volume(
    path: Path, format: str, volume: NDArray[Any], scan: Scan, report: Report | None
) -> None:
    if format == "nifti":
        write_bytes(path, nifti.encode(volume, scan, packed=path.name.lower().endswith(".gz")))
        return
    from monai_triton.formats import itk

    with atomic_write(path, suffix=".nrrd") as partial:
        itk.write_nrrd(partial, volume, scan, report)


def as_dicom(format: str, mask: NDArray[Any], scan: Scan, report: Report) -> Any:
    if scan.stack is None:
        raise OutputError(f"{scan.name} is not DICOM, and {format} must refer to DICOM images")
    from monai_triton.formats import dicom_out, dicom_seg, rtstruct

    try:
        derivation = dicom_out.Derivation(mask, scan.stack, report)
        return (rtstruct if format == "rtstruct" else dicom_seg).build(derivation)
    except MonaiTritonError:
        raise
    except (ValueError, AttributeError, TypeError) as error:
        raise OutputError(
            f"{scan.name}: its headers do not allow a valid {format}: {error}"
        ) from error
