"""PNG and JPEG pictures, as scans one voxel deep. They are only read."""

import numpy as np
from PIL import Image

from monai_triton.core.contract import Limits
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
