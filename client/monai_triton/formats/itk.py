"""NRRD and MetaImage, through SimpleITK, which gives both in LPS."""

import contextlib
import math
import os
import re
import secrets
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import Any

import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray

from monai_triton.core.colours import label_colour
from monai_triton.core.contract import Limits, check_affine
from monai_triton.core.errors import OutputError, ScanError
from monai_triton.core.extras import needs_extra
from monai_triton.core.geometry import RAS_TO_LPS, Affine, from_lps
from monai_triton.core.report import Report, warning
from monai_triton.core.scan import Scan
from monai_triton.formats import detached
from monai_triton.formats.files import File, reading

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
# An axis with no size has `none` or `nan`, so three others must be there.
_SPACED = (
    r"(?i)^(space ?directions\s*:([^(\n]*\(){3}|spacings\s*:(( +-?nan)* +[-+.\d]*\d\S*){3}"
    r"|Element(Spacing|Size)\s*=)"
)


def read(file: File, kind: str, limits: Limits) -> Scan:
    """`kind` is nrrd or metaimage."""
    with reading(file):
        if file.member:
            raise ScanError("NRRD and MetaImage cannot be read inside a zip; unpack it first")
        limits.check_bytes(file.size)
        text = detached.text_header(file)
        names = detached.data_names(text)
        with _reachable(file.path, names) as path:
            voxels, affine, spacing_mm, fields = _read(path, kind, text, limits)
        check_affine(affine)
    warnings = []
    if not re.search(_ORIENTED, text, re.MULTILINE):
        message = "the header states no orientation, so LPS was assumed"
        warnings.append(warning("no_orientation", message))
    if not re.search(_SPACED, text, re.MULTILINE):
        message = "the header lacks a voxel size, so 1 mm was assumed"
        warnings.append(warning("assumed_spacing", message))
    elif not np.allclose(spacing_mm, voxel_sizes(affine), rtol=0.01, atol=0):
        message = (
            "the header's directions are not of length 1; they were taken to scale its spacing"
        )
        warnings.append(warning("spacing_conflict", message))
    files = (file.path, *(file.path.parent / name for name in names))
    return Scan(voxels, affine, str(file), files=files, warnings=tuple(warnings), fields=fields)


def _read(
    path: Path, kind: str, text: str, limits: Limits
) -> tuple[NDArray[Any], Affine, NDArray[np.float64], dict[str, str]]:
    reader = sitk.ImageFileReader()
    reader.SetImageIO(_READERS[kind])
    reader.SetFileName(str(path))
    _run(reader.ReadImageInformation)
    size, components = reader.GetSize(), reader.GetNumberOfComponents()
    shape = (*(n for n in (*size[3:], components) if n != 1), *size[:3])
    limits.check_shape(shape)
    sample = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID(), components))
    limits.check_bytes(voxel_bytes := math.prod(shape) * sample.itemsize)
    if sample.dtype.kind not in "iuf":
        raise ScanError("its voxels are complex numbers, not intensities")
    if kind == "metaimage":
        held = sum((path.parent / name).stat().st_size for name in detached.data_names(text))
        _check_metaimage_is_whole(
            text, held or path.stat().st_size - detached.data_offset(text), voxel_bytes
        )
    image = _run(reader.Execute)
    voxels = sitk.GetArrayFromImage(image).T
    voxels = (np.moveaxis(voxels, 3, 0) if len(size) == 4 else voxels).reshape(shape)
    directions = np.reshape(image.GetDirection(), (len(size), len(size)))[:3, :3]
    affine = from_lps((directions * image.GetSpacing()[:3]).T, image.GetOrigin()[:3])
    fields = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys() if key.isascii()}
    unit_mm = _unit_mm(text)
    affine[:3] *= unit_mm * np.reshape(_FLIPS_TO_LPS.get(fields.get("NRRD_space", ""), 1), (-1, 1))
    return voxels, affine, unit_mm * np.array(image.GetSpacing()[:3]), fields


@contextlib.contextmanager
def _reachable(path: Path, data_names: list[str]) -> Iterator[Path]:
    """Given a path that is not UTF-8, ITK aborts the process. So it gets links in its place."""
    if not re.search("[\ud800-\udfff]", str(path)):
        yield path
        return
    with tempfile.TemporaryDirectory() as links:
        folder = Path(os.path.realpath(path.parent))
        Path(links, "here").symlink_to(folder)
        if not re.search("[\ud800-\udfff]", path.name):
            yield Path(links, "here", path.name)
            return
        for top in {PurePath(name).parts[0] for name in data_names} - {"..", os.sep, "here"}:
            Path(links, top).symlink_to(folder / top)
        header = Path(
            links, f"{secrets.token_hex(6)}{path.suffix if path.suffix.isascii() else ''}"
        )
        header.symlink_to(folder / path.name)
        yield header


def _unit_mm(header: str) -> float:
    """ITK ignores the units of both formats."""
    stated = " ".join(re.findall(r"(?im)^(?:(?:space ?)?units\s*: |DistanceUnits\s*=)(.*)", header))
    words = re.findall(r'[^" \r]+', stated)
    found = {mm for mm, unit in _MM_PER_UNIT.items() for w in words if re.fullmatch(unit, w, re.I)}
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
        if "spacing" in str(error).partition("ERROR")[2].lower():
            raise ScanError("its voxel size is zero or malformed", "unreadable") from error
        cause = str(error).strip().splitlines()[-1].split("] ")[-1]
        raise ScanError(f"the file is truncated or damaged ({cause})", "unreadable") from error


def encode_nrrd(volume: NDArray[Any], scan: Scan, report: Report | None, comment: str) -> bytes:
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
        with tempfile.TemporaryDirectory() as folder:
            path = os.path.join(folder, "volume.nrrd")
            sitk.WriteImage(image, path, useCompression=True, compressionLevel=1)
            sitk.ReadImage(path)  # its writer can overlook a full disk
            magic, _, rest = Path(path).read_bytes().partition(b"\n")
    except (RuntimeError, OSError) as error:
        raise OutputError(
            f"the NRRD cannot be written in {tempfile.gettempdir()}; is there no space left?"
        ) from error
    return b"%s\n# %s\n%s" % (magic, comment.encode(), rest)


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
