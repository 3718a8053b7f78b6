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
# ITK takes every other NRRD space, such as scanner-xyz, for LPS.
_ORIENTED = (
    r"(?i)^(space\s*:\s*(right|left|RAS|LAS|LPS)|(TransformMatrix|Orientation|Rotation)\s*=)"
)
# ITK turns the anatomical spaces into LPS, except those with time.
_FLIPS_TO_LPS = {
    "right-anterior-superior-time": (-1, -1, 1),
    "left-anterior-superior-time": (1, -1, 1),
}
_MM_PER_UNIT = {
    1000.0: r"m|met(er|re)s?",
    10.0: r"cm|centimet(er|re)s?",
    1.0: r"mm|millimet(er|re)s?",
    0.001: r"(u|\xc2?\xb5|\xce\xbc)m|microns?|micromet(er|re)s?",  # mu in Latin-1 or UTF-8
}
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
        if kind == "nrrd":
            space = reader.GetMetaData("NRRD_space") if reader.HasMetaDataKey("NRRD_space") else ""
            affine[:3] *= _nrrd_unit_mm(text) * np.reshape(_FLIPS_TO_LPS.get(space, 1), (-1, 1))
        check_affine(affine)
    guessed = warning("no_orientation", "the header states no orientation, so LPS was assumed")
    return Scan(
        voxels,
        affine,
        str(file),
        files=(file.path, data_file),
        warnings=() if re.search(_ORIENTED, text, re.MULTILINE) else (guessed,),
    )


def _nrrd_unit_mm(header: str) -> float:
    """ITK ignores a NRRD's units."""
    stated = " ".join(re.findall(r"(?im)^(?:space ?)?units\s*: (.*)", header))
    found = {mm for mm, names in _MM_PER_UNIT.items() if re.search(f'(?i)"({names})"', stated)}
    if len(found) > 1:
        raise ScanError(f"its axes have different units ({stated.strip()}); save it in millimetres")
    return found.pop() if found else 1.0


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
