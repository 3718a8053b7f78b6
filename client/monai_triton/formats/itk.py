"""NRRD and MetaImage, through SimpleITK, which gives both in LPS."""

import re
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton._extras import needs_extra
from monai_triton.colours import label_colour
from monai_triton.contract import Limits, Report, check_affine, warning
from monai_triton.errors import OutputError, ScanError
from monai_triton.formats.files import File, reading
from monai_triton.geometry import RAS_TO_LPS, from_lps
from monai_triton.scan import Scan

with needs_extra("dicom", "NRRD and MetaImage"):
    import SimpleITK

sitk: Any = SimpleITK

_READERS = {"nrrd": "NrrdImageIO", "metaimage": "MetaImageIO"}
_ORIENTED = r"^(space\s*:|(TransformMatrix|Orientation|Rotation)\s*=)"
_DATA_FILE = r"^(?:data ?file\s*:|ElementDataFile\s*=)\s*(.+?)\s*$"
_HEADER_BYTES = 2**16


def read(file: File, kind: str, limits: Limits) -> Scan:
    with reading(file):
        if file.member:
            raise ScanError("NRRD and MetaImage cannot be read inside a zip; unpack it first")
        limits.check_bytes(file.size)
        reader = sitk.ImageFileReader()
        reader.SetImageIO(_READERS[kind])
        reader.SetFileName(str(file.path))
        _run(reader.ReadImageInformation)
        size, components = reader.GetSize(), reader.GetNumberOfComponents()
        shape = (*(n for n in (*size[3:], components) if n != 1), *size[:3])
        limits.check_shape(shape)
        sample = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID(), components))
        limits.check_bytes(int(np.prod(shape)) * sample.itemsize)
        if sample.dtype.kind not in "iuf":
            raise ScanError("its voxels are complex numbers, not intensities")
        with file.open() as stream:
            text = stream.read(_HEADER_BYTES).decode("latin-1")
        data = re.search(_DATA_FILE, text, re.MULTILINE)
        data_file = file.path.parent / data[1] if data and data[1] != "LOCAL" else file.path
        if kind == "metaimage" and data and data_file.is_file():
            held = data_file.stat().st_size - (data.end(1) + 1 if data_file == file.path else 0)
            _check_metaimage_is_whole(text, held, int(np.prod(shape)) * sample.itemsize)
        image = _run(reader.Execute)
        voxels = sitk.GetArrayFromImage(image).T
        voxels = (np.moveaxis(voxels, 3, 0) if len(size) == 4 else voxels).reshape(shape)
        directions = np.reshape(image.GetDirection(), (len(size), len(size)))[:3, :3]
        steps = (directions * image.GetSpacing()[:3]).T
        affine = from_lps(steps, image.GetOrigin()[:3])
        check_affine(affine)
    guessed = warning("no_orientation", "the header states no orientation, so LPS was assumed")
    return Scan(
        voxels,
        affine,
        str(file),
        files=(file.path, data_file),
        warnings=() if re.search(_ORIENTED, text, re.MULTILINE) else (guessed,),
    )


def _check_metaimage_is_whole(header: str, held: int, voxel_bytes: int) -> None:
    """MetaIO would print its own complaints, past Python."""
    stated = re.search(r"^CompressedDataSize\s*=\s*(\d+)", header, re.MULTILINE)
    unknown = re.search(
        r"^(CompressedData\s*=\s*True|BinaryData\s*=\s*False)", header, re.MULTILINE
    )
    needed = int(stated[1]) if stated else 0 if unknown else voxel_bytes
    if held < needed:
        raise ScanError(f"the file is truncated: it has {held:,} of {needed:,} bytes", "unreadable")


def _run(action: Any) -> Any:
    try:
        return action()
    except RuntimeError as error:  # several lines of C++ locations, then the cause
        cause = str(error).strip().splitlines()[-1].split("] ")[-1]
        raise ScanError(f"the file is truncated or damaged ({cause})", "unreadable") from error


def write_nrrd(path: Path, volume: NDArray[Any], scan: Scan, report: Report | None) -> None:
    """With a report, a segmentation for 3D Slicer: names, colours, and a layer per channel."""
    image = sitk.GetImageFromArray(volume.T, isVector=volume.ndim == 4)
    lps = RAS_TO_LPS @ (np.eye(4) if scan.affine is None else scan.affine)
    spacing = np.linalg.norm(lps[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(lps[:3, 3].tolist())
    image.SetDirection((lps[:3, :3] / spacing).ravel().tolist())
    if report:
        for name, value in _slicer_fields(report, scan.shape).items():
            image.SetMetaData(name, value)
    try:
        sitk.WriteImage(
            image, str(path), useCompression=True, compressionLevel=1, imageIO=_READERS["nrrd"]
        )
        # Its writer can overlook a full disk, so see that the file is whole.
        sitk.ReadImage(str(path), imageIO=_READERS["nrrd"])
    except RuntimeError as error:
        raise OutputError(
            f"{path.parent}: the NRRD cannot be written; is there no space left?"
        ) from error


def _slicer_fields(report: Report, shape: tuple[int, ...]) -> dict[str, str]:
    fields = {
        "Segmentation_MasterRepresentation": "Binary labelmap",
        "Segmentation_ContainedRepresentationNames": "Binary labelmap|",
        "Segmentation_ReferenceImageExtentOffset": "0 0 0",
    }
    for number, entry in enumerate(report["labels"]):
        segment = {
            "ID": f"Segment_{number + 1}",
            "Name": " ".join(entry["name"].split()),
            "NameAutoGenerated": "0",
            "Color": " ".join(f"{level / 255:.3f}" for level in label_colour(number)),
            "ColorAutoGenerated": "0",
            "LabelValue": str(entry["value"]),
            "Layer": str(entry["channel"]),
            "Extent": " ".join(f"0 {n - 1}" for n in shape),
        }
        fields |= {f"Segment{number}_{name}": value for name, value in segment.items()}
    return fields
