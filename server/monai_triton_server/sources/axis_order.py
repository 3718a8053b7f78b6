"""The voxel order of a model's training images, from their headers or from the user."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import nibabel
import numpy as np

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.geometry import Affine, from_lps
from monai_triton.core.report import AS_STORED
from monai_triton.formats import itk
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import SpecError, Step
from monai_triton_server.sources.base import image_step

Order = str | None  # three codes such as LAS; None for an image that does not show how it lies

TAKES_NO_ORDER = (
    "--axis-order and --like are for a model that segments a volume as it is stored. This one "
    "reorients its scans itself, or gives no volume its mask."
)


def stated_order(codes: str | None, like: Path | None, say: Say) -> str | None:
    """Return the order that `--axis-order` or `--like` gives. `like` is an image, or a folder."""
    if like is None:
        as_stored = codes and codes.lower().replace("_", "-") == AS_STORED
        return AS_STORED if as_stored else codes and codes.upper()
    if codes:
        raise MonaiTritonError("--axis-order and --like say the same thing; give one of them")
    like = like.expanduser()
    with reading(like):
        files = sorted(filter(Path.is_file, like.iterdir())) if like.is_dir() else [like]
        orders = [order_of_file(file) for file in files if File(file).kind() in VOLUME_FORMATS]
    if not any(orders):
        raise MonaiTritonError(
            f"{like} shows no voxel order: DICOM does not show what a converter made of it, nor does "
            "a file that is 2-D or states no orientation. Give --like a NIfTI, NRRD or MetaImage "
            "volume that the model was trained on, or use --axis-order."
        )
    return one_order(orders, str(like), say)


def orientation_step(axis_order: str) -> Step:
    """Return the step that puts a scan's axes in this order."""
    with contextlib.suppress(ValueError):
        if sorted(nibabel.orientations.axcodes2ornt(axis_order.upper())[:, 0]) == [0, 1, 2]:
            return image_step("Orientationd", axcodes=axis_order.upper())
    raise SpecError(
        f"--axis-order takes three codes such as LAS or LPS, or {AS_STORED}, not {axis_order}"
    )


def one_order(orders: Sequence[Order], where: str, say: Say) -> str:
    """Return the order that all the images have, or raise. Messages say that they lie `where`."""
    commonest = Counter(filter(None, orders)).most_common(1)[0][0]
    if len(set(orders)) > 1:
        raise MonaiTritonError(
            f"the training images have several voxel orders: {where} has {counted(orders)}. "
            f"--axis-order {commonest} turns every scan to the commonest; --axis-order {AS_STORED} "
            "turns none, which is right if the model has seen every order that it will get."
        )
    say(f"Every scan is turned to {commonest}, the order of {len(orders)} image(s) in {where}.")
    return commonest


def counted(orders: Iterable[Order]) -> str:
    """Return how many images have each order, as in `12 LAS, 3 RAS`."""
    return ", ".join(f"{n} {order or 'with none'}" for order, n in Counter(orders).most_common())


def order_of_file(file: Path) -> Order:
    """Return an image file's order. Only the header is read, since a training set has thousands."""
    with reading(file):
        if File(file).kind() == "nifti":
            header = nibabel.load(file).header
            assert isinstance(header, nibabel.Nifti1Header), "it is not NIfTI"
            placed = header["sform_code"] or header["qform_code"]
            return order_of(header.get_best_affine(), header.get_data_shape()) if placed else None
        reader = itk.library().ImageFileReader()
        reader.SetFileName(str(file))
        reader.ReadImageInformation()
        return order_of(itk_affine(reader.GetDirection()), reader.GetSize())


def order_of(affine: Affine | None, shape: Sequence[int]) -> Order:
    """Return an affine's order. None for a 2-D image, whose affine is mostly a placeholder."""
    if affine is None or len(shape) < 3 or 1 in shape[:3]:
        return None
    codes = nibabel.aff2axcodes(affine)
    return "".join(codes) if all(codes) else None  # an axis of no length has no code


def itk_affine(direction: Sequence[float]) -> Affine | None:
    """Return an affine with unit steps along ITK's directions, or None for a 2-D image."""
    if (axes := round(len(direction) ** 0.5)) < 3:
        return None
    return from_lps(np.reshape(direction, (axes, axes))[:3, :3].T, (0, 0, 0))
