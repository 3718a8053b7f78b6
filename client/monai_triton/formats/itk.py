"""Scans that come through ITK, which works in LPS: its images, and NRRD and MetaImage files."""

import contextlib
import importlib
import math
import os
import re
import secrets
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePath
from types import ModuleType
from typing import Any

import nibabel
import numpy as np
from nibabel.affines import voxel_sizes
from numpy.typing import NDArray
from typing_extensions import override

from monai_triton.core.contract import Limits, check_affine
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import RAS_TO_LPS, Affine, from_lps, is_oblique, is_placeholder
from monai_triton.core.report import warning
from monai_triton.core.scan import Scan, with_geometry_findings
from monai_triton.extras import needs_extra
from monai_triton.formats.files import File, reading
from monai_triton.formats.nifti import volume_shape

_HEADER_BYTES = 2**18
_MAX_DATA_FILES = 2**15
DATA_FILE = re.compile(r"^(?:data ?file\s*:|ElementDataFile\s*=)[ \t]*(.+?)[ \t\r]*$", re.M | re.I)
_NUMBERED = re.compile(r"(.*%\d*d.*?)\s+(-?\d+)\s+(-?\d+)\s+(-?[1-9]\d*)(?:\s+\d+)?")
_MM_PER_UNIT = {
    1000.0: r"m|met(er|re)s?",
    10.0: r"cm|centimet(er|re)s?",
    1.0: r"mm|millimet(er|re)s?",
    0.001: r"(u|\xc2?\xb5|\xce\xbc)m|microns?|micromet(er|re)s?",  # mu in Latin-1 or UTF-8
}
# ITK turns NRRD's anatomical spaces into LPS, except those with time. A MetaImage that it made of
# such a file keeps the field, and the fault.
_FLIPS_TO_LPS = {
    "right-anterior-superior-time": (-1, -1, 1),
    "left-anterior-superior-time": (1, -1, 1),
}
_NIFTI_FORMS = ("qform_code", "sform_code")  # an image keeps these from its NIfTI file


@dataclass(frozen=True)
class Dialect:
    """What differs between NRRD and MetaImage. ITK silently fills in what a header lacks."""

    reader: str  # ITK's name for the format's reader
    oriented: str  # a pattern for a header that states its orientation
    spaced: str  # likewise for its voxel size; AXES stands for the number of axes
    check: Callable[[Path, str, int], None] = lambda *_: None  # of the path, header and size


class ItkScan(Scan):
    """A scan that ITK has read."""

    @property
    @override
    def affine_for_model(self) -> Affine:
        """The affine of the NIfTI that SimpleITK makes of the file, so both give one mask."""
        assert self.affine is not None
        return as_stored_in_nifti(self.affine)


def library() -> ModuleType:
    """Return SimpleITK, which is slow to import and not needed for finding files."""
    with needs_extra("dicom", "NRRD and MetaImage"):
        return importlib.import_module("SimpleITK")


def _text_header(file: File) -> str:
    """Return the start of a NRRD or a MetaImage as text, with one character for each byte."""
    with file.open() as stream:
        text = stream.read(_HEADER_BYTES).decode("latin-1")
    return re.split(r"\r?\n\r?\n", text, maxsplit=1)[0] if text.startswith("NRRD") else text


def data_names(header: str) -> list[str]:
    """Return the names of the files that hold the voxels of a NRRD or a MetaImage."""
    line = DATA_FILE.search(header)
    if not line or line[1].upper() == "LOCAL":
        return []
    if re.fullmatch(r"LIST(\s+\dD?)?", line[1]):
        names = [name.strip() for name in header[line.end() :].splitlines() if name.strip()]
    elif numbered := _NUMBERED.fullmatch(line[1]):
        first, last, step = map(int, numbered.groups()[1:])
        names = [
            numbered[1] % n for n in range(first, last + (step > 0 or -1), step)[:_MAX_DATA_FILES]
        ]
    else:
        names = [line[1]]
    return [os.fsdecode(name.encode("latin-1")) for name in names]


def data_files(file: File) -> list[File]:
    """Return the files of `data_names`, or none in a zip, where ITK cannot read them."""
    names = [] if file.member else data_names(_text_header(file))
    return [File(file.path.parent / name) for name in names]


def read(file: File, limits: Limits, dialect: Dialect) -> Scan:
    """Read a scan, with a warning for each part of its geometry that had to be assumed."""
    library()  # a broken install is no fault of the file's
    with reading(file):
        if file.member:
            raise ScanError("NRRD and MetaImage cannot be read inside a zip; unpack it first")
        limits.check_bytes(file.size)
        text = _text_header(file)
        names = data_names(text)
        with _reachable(file.path, names) as path:
            image, fields = _load(path, dialect, text, limits)
        voxels, affine = _unpacked(image)
        axes, unit_mm = min(image.GetDimension(), 3), _unit_mm(text)
        affine[:axes] *= unit_mm
        affine[:3] *= np.reshape(_FLIPS_TO_LPS.get(fields.get("NRRD_space", ""), 1), (-1, 1))
        check_affine(affine)
    spacing_mm, warnings = unit_mm * np.array(image.GetSpacing()[:3]), []
    spaced = bool(re.search(f"(?im)^{dialect.spaced}".replace("AXES", str(axes)), text))
    if spaced and not np.allclose(spacing_mm, voxel_sizes(affine)[:axes], rtol=0.01, atol=0):
        message = "its header's directions are not of length 1, so its voxel size is a guess"
        warnings.append(warning("spacing_conflict", message))
    files = (file.path, *(file.path.parent / name for name in names))
    return with_geometry_findings(
        ItkScan(voxels, affine, str(file), files, tuple(warnings), fields=fields, flat=axes == 2),
        oriented=bool(re.search(f"(?im)^{dialect.oriented}", text)),
        spaced=spaced and not is_placeholder(affine),
    )


def from_simpleitk(image: Any) -> Scan:
    """Return a SimpleITK image as a scan."""
    voxels, affine = _unpacked(image)
    stated = {key: image.GetMetaData(key) for key in _NIFTI_FORMS if image.HasMetaDataKey(key)}
    scan = ItkScan(voxels, affine, "the image", flat=image.GetDimension() == 2)
    return with_geometry_findings(scan, oriented=set(stated.values()) != {"0"})


def from_itk(image: Any) -> Scan:
    """Return an image of the `itk` package as a scan. Its voxels need not start at index 0."""
    axes, array = image.GetImageDimension(), np.asarray(image)
    copy = library().GetImageFromArray(array, isVector=array.ndim > axes)
    directions = image.GetDirection()
    copy.SetDirection([directions(row, column) for row, column in np.ndindex(axes, axes)])
    copy.SetSpacing(tuple(image.GetSpacing()))
    copy.SetOrigin(tuple(image.TransformIndexToPhysicalPoint(image.GetBufferedRegion().GetIndex())))
    for key in filter(image.GetMetaDataDictionary().HasKey, _NIFTI_FORMS):
        copy.SetMetaData(key, image[key])
    return from_simpleitk(copy)


def _unpacked(image: Any) -> tuple[NDArray[Any], Affine]:
    """Return an image's voxels and affine. SimpleITK's array has the axes in reverse."""
    size, voxels = image.GetSize(), library().GetArrayFromImage(image).T
    if voxels.dtype.kind not in "iuf":
        raise ScanError("its voxels are complex numbers, not intensities")
    voxels = np.moveaxis(voxels, -1, 0) if len(size) == 4 else voxels
    axes, steps = min(len(size), 3), np.eye(3)
    directions = np.reshape(image.GetDirection(), (len(size), len(size)))[:axes, :axes]
    steps[:axes, :axes] = (directions * image.GetSpacing()[:axes]).T
    shape = volume_shape(size, image.GetNumberOfComponentsPerPixel())
    return voxels.reshape(shape), from_lps(steps, (*image.GetOrigin(), 0)[:3])


def _load(path: Path, dialect: Dialect, text: str, limits: Limits) -> tuple[Any, dict[str, str]]:
    """Return SimpleITK's image and the header's fields. The limits are checked before any voxel."""
    sitk = library()
    reader = sitk.ImageFileReader()
    reader.SetImageIO(dialect.reader)
    reader.SetFileName(str(path))
    _run(reader.ReadImageInformation)
    components = reader.GetNumberOfComponents()
    limits.check_shape(shape := volume_shape(reader.GetSize(), components))
    sample = sitk.GetArrayFromImage(sitk.Image([1, 1], reader.GetPixelID(), components))
    limits.check_bytes(voxel_bytes := math.prod(shape) * sample.itemsize)
    dialect.check(path, text, voxel_bytes)
    image = _run(reader.Execute)
    return image, {k: reader.GetMetaData(k) for k in reader.GetMetaDataKeys() if k.isascii()}


def as_stored_in_nifti(affine: Affine) -> Affine:
    """Round an affine as ITK's NIfTI writer does, which squares up oblique axes in float32."""
    lps, spacing_mm = RAS_TO_LPS @ affine, voxel_sizes(affine)
    directions = lps[:3, :3] / spacing_mm
    sheared = not np.allclose(directions.T @ directions, np.eye(3), atol=1e-5)
    if sheared or not is_oblique(affine):
        return affine.astype(np.float32).astype(np.float64)
    sitk = library()
    image = sitk.Image(2, 2, 2, sitk.sitkUInt8)
    image.SetDirection(directions.ravel())
    image.SetSpacing(spacing_mm)
    image.SetOrigin(lps[:3, 3])
    with tempfile.TemporaryDirectory() as folder:
        sitk.WriteImage(image, file := Path(folder, "grid.nii"))
        return np.asarray(nibabel.Nifti1Image.from_bytes(file.read_bytes()).affine)


@contextlib.contextmanager
def _reachable(path: Path, data_names: list[str]) -> Iterator[Path]:
    """Yield a path to the file that is UTF-8, by links if need be, or ITK aborts the process."""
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
        header = Path(links, secrets.token_hex(6) + path.suffix * path.suffix.isascii())
        header.symlink_to(folder / path.name)
        yield header


def _unit_mm(header: str) -> float:
    """Return the header's unit of length in mm, which ITK ignores in both formats."""
    stated = " ".join(re.findall(r"(?im)^(?:(?:space ?)?units\s*: |DistanceUnits\s*=)(.*)", header))
    words = re.findall(r'[^" \r]+', stated)
    found = {mm for mm, unit in _MM_PER_UNIT.items() for w in words if re.fullmatch(unit, w, re.I)}
    if len(found) > 1:
        raise ScanError(f"its axes have different units ({stated.strip()}); save it in millimetres")
    return found.pop() if found else 1.0


def _run(action: Callable[[], Any]) -> Any:
    try:
        return action()
    except RuntimeError as error:  # several lines of C++ locations, then the cause
        if "spacing" in str(error).partition("ERROR")[2].lower():
            raise ScanError("its voxel size is zero or malformed", "unreadable") from error
        cause = str(error).strip().splitlines()[-1].split("] ")[-1]
        raise ScanError(f"the file is truncated or damaged ({cause})", "unreadable") from error
