"""NIfTI-1 and NIfTI-2, as one file or as a .hdr/.img pair."""

import io
import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any
from xml.etree import ElementTree

import nibabel
import numpy as np
from isal import igzip
from nibabel.affines import voxel_sizes
from nibabel.volumeutils import apply_read_scaling
from numpy.typing import NDArray

from monai_triton.core.contract import Limits, check_affine, format_shape
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import Affine, is_placeholder, same_grid
from monai_triton.core.report import (
    CardLabel,
    ReportWarning,
    SegmentationReport,
    origin_of,
    warning,
)
from monai_triton.core.scan import Scan, with_geometry_findings
from monai_triton.formats.files import File, partner, reading
from monai_triton.formats.kinds import NIFTI_2
from monai_triton.formats.labels import label_colour

_MM = 2  # the code for millimetres in `xyzt_units`
_MM_PER_UNIT = {1: 1000.0, 3: 0.001}  # metres, microns
_BLOCK_BYTES = 2**24
_NIFTI1_MAX_SIDE = 32767
_NOT_IN_XML = re.compile(r"[\x00-\x1f\ud800-\udfff\ufffe\uffff]")
# A qform stores three parts of its quaternion in float32, and the fourth is the root of what their
# squares leave of 1. In DICOM's voxel order that is nearly 0, where 4 ulps become this angle.
_QFORM_ROUNDING_RAD = 2 * math.sqrt(4 * np.finfo(np.float32).eps)
_REGISTRATION_RAD = math.radians(60)  # no registration to a template turns a head further


def read(file: File, limits: Limits) -> Scan:
    """Read a scan. Its size is checked against the limits before any voxel is read."""
    with reading(file):
        limits.check_bytes(file.size)
        head = file.head()
        kind = nibabel.Nifti2Header if re.match(NIFTI_2, head) else nibabel.Nifti1Header
        header = kind(head[: kind.sizeof_hdr], check=False)
        if not header["magic"].item().startswith(b"n"):
            raise ScanError("it is Analyze 7.5, which does not record left and right; use NIfTI")
        spaced = bool(np.all(np.abs(header["pixdim"][1:4][: header["dim"][0]]) > 0))
        # As nibabel does on loading: mend what can be, such as a qfac of 0.
        header.check_fix(logger=SimpleNamespace(log=lambda *_: None), error_level=40)
        paired = header["magic"].item().startswith(b"ni")
        data_file = partner(file, ".img") if paired else file
        if data_file is None:
            raise ScanError("it is a header whose .img file is missing", "unreadable")
        shape, dtype = header.get_data_shape(), header.get_data_dtype()
        _check_size(shape, dtype, limits)
        offset = max(header.get_data_offset(), 0 if paired else kind.single_vox_offset)
        limits.check_bytes(offset)
        with data_file.unpacked() as stream:
            raw = _read_voxels(stream, offset, shape, dtype)
        scaling = [None if v is None else np.float32(v) for v in header.get_slope_inter()]
        voxels, files = apply_read_scaling(raw, *scaling), (file.path, data_file.path)
        scan = _scan(voxels, header.get_best_affine(), str(file), files)
        return _with_header(scan, header, spaced=spaced)


def data_files(file: File) -> list[File]:
    """Return the .img file that belongs to a .hdr file."""
    paired = re.search(r"(?i)\.hdr(\.gz)?$", file.location.name)
    return [half] if paired and (half := partner(file, ".img")) else []


def from_image(image: Any, limits: Limits) -> Scan:
    """Return any of nibabel's images as a scan."""
    name = image.get_filename() or "the image"
    with reading(name):
        _check_size(image.shape, image.get_data_dtype(), limits)
        if is_nifti := isinstance(image, nibabel.Nifti1Pair):
            image.update_header()
        affine = image.header.get_best_affine() if image.affine is None else image.affine
        files = tuple(Path(part.filename) for part in image.file_map.values() if part.filename)
        scan = _scan(np.asanyarray(image.dataobj), affine, name, files)
        if is_nifti:
            return _with_header(scan, image.header.copy(), spaced=True)
        oriented = image.affine is not None and not isinstance(image, nibabel.AnalyzeImage)
        return with_geometry_findings(scan, oriented=oriented)


def volume_shape(shape: tuple[int, ...], components: int = 1) -> tuple[int, ...]:
    """Return a shape of three axes, with any further axes longer than 1 before them."""
    return (*(n for n in (*shape[3:], components) if n != 1), *(*shape, 1)[:3])


def _check_size(shape: tuple[int, ...], dtype: np.dtype[Any], limits: Limits) -> None:
    if dtype.kind not in "biuf":
        raise ScanError("its voxels are colours or complex numbers, not intensities")
    limits.check_shape(volume_shape(shape))
    limits.check_bytes(math.prod(shape) * dtype.itemsize)


def _read_voxels(
    stream: IO[bytes], offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]
) -> NDArray[Any]:
    buffer = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    stream.seek(offset)
    filled = 0
    while filled < len(buffer):
        count = stream.readinto(buffer.data[filled : filled + _BLOCK_BYTES])  # type: ignore[attr-defined]
        if not count:
            raise ScanError(
                f"the file is truncated: {format_shape(shape)} voxels need {len(buffer):,} bytes, "
                f"but it has {filled:,}",
                "unreadable",
            )
        filled += count
    stream.read(1)  # gzip checks its checksum at the end
    return buffer.view(dtype).reshape(shape, order="F")


def _scan(voxels: NDArray[Any], affine: Affine, name: str, files: tuple[Path, ...]) -> Scan:
    """Make a scan of nibabel's voxels, which have any channels last."""
    voxels = voxels.astype(voxels.dtype.newbyteorder("="), copy=False)
    voxels = voxels.squeeze(tuple(a for a in range(3, voxels.ndim) if voxels.shape[a] == 1))
    voxels = np.moveaxis(voxels, 3, 0) if voxels.ndim == 4 else voxels
    if flat := voxels.ndim == 2:
        voxels = voxels[..., None]
    return Scan(voxels, np.array(affine, dtype=np.float64), name, files, flat=flat)


def _with_header(scan: Scan, header: Any, *, spaced: bool) -> Scan:
    """Apply the header's unit and doubts. Unless `spaced`, nibabel made a voxel size of 0 into 1."""
    affine = np.array(scan.affine)
    if not np.isfinite(affine).all():
        check_affine(affine)
    affine, doubt = _checked_affine(header, affine, spaced=spaced)
    lost = is_placeholder(affine) and not _is_on_a_template(header, scan.voxels)
    affine[:3] *= _MM_PER_UNIT.get(int(header["xyzt_units"]) % 8, 1.0)
    check_affine(affine)
    return with_geometry_findings(
        replace(scan, affine=affine, warnings=(doubt,) if doubt else (), header=header),
        oriented=bool(header["sform_code"] or header["qform_code"]),
        spaced=bool(spaced or header["sform_code"]) and not lost,
    )


def _is_on_a_template(header: Any, voxels: NDArray[Any]) -> bool:
    """Return whether an identity affine is meant, as it is in some sets of brain MRs.

    Unlike a library's default, it then has a qform and a unit. A CT's negative values rule it out.
    """
    stated = header["qform_code"] and header["xyzt_units"] % 8 == _MM
    return bool(stated and header.get_best_affine()[0, 0] > 0 and voxels.min() >= 0)


def _checked_affine(
    header: Any, affine: Affine, *, spaced: bool
) -> tuple[Affine, ReportWarning | None]:
    """Return the affine to go by, and any warning that the header contradicts it."""
    used = "sform"
    pixdim, stated = np.abs(header["pixdim"][1:4]).astype(float), voxel_sizes(affine)
    if header["dim"][0] == 2:  # it states no third size
        pixdim[2] = stated[2]
    if header["sform_code"] and spaced and not _has_spacing(affine, pixdim):
        if np.allclose(stated, 1):  # a placeholder, from a program that ignores the spacing
            used = "qform" if header["qform_code"] else "pixdim"
            affine = header.get_qform() if used == "qform" else affine * (*pixdim, 1)
        message = (
            f"its header's sform has voxels of {format_shape(stated)} and its pixdim of "
            f"{format_shape(pixdim)}, so that the {used} is a guess; save it with both alike"
        )
        return affine, warning("spacing_conflict", message)
    shape = volume_shape(header.get_data_shape())[-3:]
    if not (header["sform_code"] and header["qform_code"]) or _forms_agree(header, shape):
        return affine, None
    if _forms_face_apart(header):
        message = (
            "its header's sform and qform give an axis different directions, so left and right "
            "are a guess; save it with the right one as both"
        )
        return affine, warning("orientation_conflict", message)
    message = "the header's sform and qform differ; the sform was used, and the mask keeps both"
    return affine, warning("sform_qform_differ", message)


def _forms_face_apart(header: Any) -> bool:
    """Return whether the sform and qform differ by a larger turn than a registration makes."""
    try:
        sform, qform = header.get_sform(), header.get_qform()
    except ValueError:  # the qform is no valid rotation
        return False
    if sform[:3, 3].any() and not qform[:3, 3].any():  # the qform was never filled in
        return False
    first, second = (form[:3, :3] / voxel_sizes(form) for form in (sform, qform))
    return bool((first * second).sum(0).min() < math.cos(_REGISTRATION_RAD))


def _forms_agree(header: Any, shape: tuple[int, ...]) -> bool:
    """Return whether the qform puts the scan's corners where the sform does, but for rounding."""
    try:
        qform = header.get_qform()
    except ValueError:  # it is no valid rotation
        return False
    return same_grid(header.get_sform(), qform, shape, turn_rad=_QFORM_ROUNDING_RAD)


def _has_spacing(affine: Affine, spacing: NDArray[np.float64]) -> bool:
    """Return whether pixdim fits the affine, along its axes or straight across sheared slices."""
    across = np.abs(np.diag(np.linalg.qr(affine[:3, :3], mode="r")))
    return any(
        np.allclose(step, spacing, rtol=0.01, atol=0) for step in (voxel_sizes(affine), across)
    )


def encode(volume: NDArray[Any], scan: Scan, *, packed: bool, **texts: Any) -> bytes:
    """Return the volume as one NIfTI file on the scan's grid, with `encode_header`'s texts."""
    volume = np.moveaxis(volume, 0, 3) if volume.ndim == 4 else volume
    content = encode_header(volume, scan, **texts) + volume.tobytes(order="F")
    return pack(content) if packed else content


def encode_header(
    volume: NDArray[Any],
    scan: Scan,
    *,
    comment: str = "",
    description: str = "",
    labels: Sequence[CardLabel] = (),
) -> bytes:
    """Return the bytes that come before the voxels, for a volume that has any channels last."""
    nifti2 = isinstance(scan.header, nibabel.Nifti2Header) or max(volume.shape) > _NIFTI1_MAX_SIDE
    header = nibabel.Nifti2Header() if nifti2 else nibabel.Nifti1Header()
    stated = scan.header.get_data_shape() if scan.header is not None else None
    if stated and volume.ndim == 3 and volume_shape(stated) == volume.shape:
        volume = volume.reshape(stated)
    elif volume.ndim == 3:
        volume = scan.as_given(volume)
    header.set_data_shape(volume.shape)
    header.set_data_dtype(volume.dtype)
    if scan.header is not None:
        # Geometry alone: the scaling would be wrong, and the text fields may name the patient.
        for name in header:
            if name.startswith(("qform", "sform", "quatern", "qoffset", "srow", "pixdim", "xyzt")):
                header[name] = scan.header[name]
    elif scan.affine is not None:
        header.set_xyzt_units("unknown" if scan.picture else "mm")
        header.set_sform(scan.affine, "scanner")
        header.set_qform(scan.affine, "scanner")
        if not _forms_agree(header, scan.shape):
            header["qform_code"] = 0  # a quaternion cannot hold shear
    header["descrip"] = description
    buffer = io.BytesIO()
    if table := _label_table(labels):  # TotalSegmentator needs it first, and not with Caret's code
        header.extensions.append(nibabel.nifti1.Nifti1Extension("ignore", table))
    if comment:
        header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", comment.encode()))
    header.write_to(buffer)
    return buffer.getvalue().ljust(header.get_data_offset(), b"\0")


def _label_table(labels: Sequence[CardLabel]) -> bytes:
    """Return the labels' names in the XML that TotalSegmentator keeps them in."""
    root, tables = ElementTree.Element("CaretExtension"), {}
    for number, label in enumerate(labels):
        if not (name := _NOT_IN_XML.sub(" ", label["name"]).strip()):
            continue
        if (channel := label["channel"]) not in tables:
            volume = ElementTree.SubElement(root, "VolumeInformation", Index=str(channel))
            tables[channel] = ElementTree.SubElement(volume, "LabelTable")
            ElementTree.SubElement(volume, "VolumeType").text = "Label"
        levels = (f"{level / 255:.3f}" for level in (*label_colour(number), 255))
        colour = dict(zip(("Red", "Green", "Blue", "Alpha"), levels, strict=True))
        entry = ElementTree.SubElement(tables[channel], "Label", colour, Key=str(label["value"]))
        entry.text = name
    return ElementTree.tostring(root, "UTF-8", xml_declaration=True) if tables else b""


def write(
    volume: NDArray[Any], scan: Scan, report: SegmentationReport | None, signature: str
) -> bytes:
    """Return a file with the signature in `descrip`, and with a mask's names and origin."""
    comment, labels = (origin_of(report), report["labels"]) if report else ("", [])
    return encode(volume, scan, packed=False, comment=comment, description=signature, labels=labels)


def pack(content: bytes) -> bytes:
    """Return the content gzipped, quickly, and always as the same bytes."""
    return igzip.compress(content, 1, mtime=0)
