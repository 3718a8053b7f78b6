"""Decode a file's bytes in memory. Nothing is written to disk."""

import io
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.scan import Scan
from monai_triton.formats import nifti
from monai_triton.formats.files import GZIP_MAGIC, File, reading

_NAME = "the file"
_PICTURE_FORMATS = ("JPEG", "PNG", "BMP", "TIFF")
_GREY_MODES = ("L", "I", "I;16", "F")


def decode_volume(content: bytes, channels: int, limits: Limits) -> Scan:
    """Decode a NIfTI file's bytes as a scan, which must have this number of channels."""
    # The published clients send an np.bytes_, which drops the zeros that a gzip file ends in.
    padding = bytes(4) if content.startswith(GZIP_MAGIC) else b""
    file = File(Path(_NAME), content=content + padding)
    with reading(file):
        if file.kind() != "nifti":
            raise ScanError(
                "not an image that this model takes: expected .nii or .nii.gz", "not_an_image"
            )
        scan = nifti.read(file, limits)
        if scan.channels != channels:
            raise ScanError(
                f"it has {scan.channels} channel(s), and the model takes {channels}", "channels"
            )
    return scan


def as_tensor(voxels: NDArray[np.generic]) -> torch.Tensor:
    """Return a float32 copy of the voxels."""
    return torch.from_numpy(np.array(voxels, np.float32, order="C"))


def decode_picture(content: bytes, channels: int, limits: Limits) -> torch.Tensor:
    """Decode a 2-D image as channel, column and row, the order that MONAI's reader gives."""
    with reading(_NAME):
        limits.check_bytes(len(content))
        try:
            picture: Image.Image = Image.open(io.BytesIO(content), formats=_PICTURE_FORMATS)
        except UnidentifiedImageError as error:
            raise ScanError(
                "not an image that this model takes: expected JPEG or PNG", "not_an_image"
            ) from error
        limits.check_shape((*picture.size, max(channels, 2)))
        if picture.mode not in _GREY_MODES:
            picture = picture.convert("RGB" if channels == 3 else "L")
        pixels = as_tensor(np.asarray(picture).T)
    return pixels.expand(channels, -1, -1)
