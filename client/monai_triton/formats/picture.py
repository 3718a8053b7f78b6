"""PNG, JPEG and DICOM with no position in space, as scans one voxel deep. They are only read."""

import numpy as np
from PIL import Image

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import from_lps
from monai_triton.core.scan import Scan
from monai_triton.formats.files import File, reading

_STARTS = (b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff")
_CONVERSIONS = {"1": "L", "P": "RGBA", "CMYK": "RGB"}


def is_picture(file: File) -> bool:
    """Return whether the file's first bytes are those of a PNG or a JPEG."""
    return file.head().startswith(_STARTS)


def read(file: File, limits: Limits) -> Scan:
    """Read column by row with an identity affine, as MONAI's `PILReader` does."""
    with reading(file), file.unpacked() as stream:
        limits.check_bytes(file.size)
        image: Image.Image = Image.open(stream, formats=("PNG", "JPEG"))
        limits.check_shape((len(image.getbands()), *image.size, 1))
        if image.mode in _CONVERSIONS:
            image = image.convert(_CONVERSIONS[image.mode])
        voxels = np.asarray(image).T[..., None]
    if opaque := image.mode in ("LA", "RGBA") and bool((voxels[-1] == 255).all()):
        voxels = voxels[0] if image.mode == "LA" else voxels[:-1]
    return Scan(voxels, np.eye(4), str(file), (file.path,), flat=True, picture=True, opaque=opaque)


def read_dicom(file: File, limits: Limits) -> Scan:
    """Read a DICOM image, such as a radiograph, column by row in LPS, as ITK does."""
    from monai_triton.formats.dicom.parsing import hint, numbers, pydicom, read_dataset, text

    with reading(file):
        limits.check_bytes(file.size)
        dataset = read_dataset(file, pixels=True)
        if (frames := int(hint(dataset, "NumberOfFrames") or 1)) > 1:
            raise ScanError(f"it has {frames} frames, and no position for each", "not_a_volume")
        limits.check_shape((int(dataset.Columns), int(dataset.Rows), 1))
        kind = text(dataset, "PhotometricInterpretation")
        if kind == "PALETTE COLOR":
            raise ScanError("its pixels are indices into a palette, not intensities")
        stored = dataset.pixel_array
        if kind == "MONOCHROME1":  # low values are white, so turn them over within their range
            stored = ~stored if dataset.PixelRepresentation else 2**dataset.BitsStored - 1 - stored
        pixels = pydicom.pixels.apply_modality_lut(stored, dataset)
        stated = (numbers(dataset, name, 2) for name in ("PixelSpacing", "ImagerPixelSpacing"))
        down, across = next((sizes for sizes in stated if sizes and min(sizes) > 0), (1, 1))
    return Scan(
        pixels.T[..., None],
        from_lps(np.diag([across, down, 1]), (0, 0, 0)),
        str(file),
        (file.path,),
        modality=text(dataset, "Modality") or None,
        dicom=True,
        flat=True,
        picture=True,
    )
