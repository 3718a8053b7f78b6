"""A DICOM image that has no position in space, such as a radiograph, as a picture."""

import numpy as np

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import from_lps
from monai_triton.core.scan import Scan
from monai_triton.formats.dicom.parsing import hint, numbers, pydicom, read_dataset, text
from monai_triton.formats.files import File, reading


def read(file: File, limits: Limits) -> Scan:
    """Read the image column by row, in LPS, as ITK does."""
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
