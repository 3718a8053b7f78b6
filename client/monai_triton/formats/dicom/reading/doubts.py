"""What in a volume's pixels and headers suggests that it is not what it seems."""

from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.errors import ScanError
from monai_triton.core.report import ReportWarning, warning
from monai_triton.core.summary import some
from monai_triton.formats.dicom.parsing import Dataset, hint, text
from monai_triton.formats.dicom.passes import GAP_FACTOR
from monai_triton.formats.dicom.slices import Slice
from monai_triton.formats.dicom.stack import Stack

AIR_HU = -1000
_MAX_JUMP_HU = 300  # the most that the median pixel may change from one slice to the next
_BLANK_SHARE = 0.25  # how much more of a slice may be blank than of the slices on either side
_MAX_SKEW = 0.02  # the cosine between rows and columns, about a degree off


def about_pixels(
    pixels: NDArray[Any], slices: list[Slice], header: Dataset
) -> Iterator[ReportWarning]:
    """Warn of inverted, alternating or blank slices, and refuse a CT that is on two scales."""
    stride = max(min(pixels.shape[1:]) // 48, 1)
    sample, ct = pixels[:, ::stride, ::stride].astype(np.float32), text(header, "Modality") == "CT"
    if ct:
        _check_no_jump(sample, slices)
    hounsfield = ct and (abs(sample - AIR_HU) < 100).mean() > 0.01
    if text(header, "PhotometricInterpretation") == "MONOCHROME1" and not hounsfield:
        yield warning(
            "inverted_greys",
            "the images are MONOCHROME1, which shows low values as white, so the model may see a "
            "negative; convert them as its training images were",
        )
    # In one pass, a slice is more like the next than like the one after that.
    if len(sample) >= 8 and sample[0].size >= 256:
        near, far = (np.median(abs(sample[n:] - sample[:-n]).mean((1, 2))) for n in (1, 2))
        if near > 1.2 * far:
            yield warning(
                "alternating_slices",
                "every second slice looks different, as when two passes are stored as one; put "
                "the files of each pass in a folder of their own",
            )
    if blank := _blank(sample, slices, at_ends=ct):
        message = f"{some(blank)}: the pixels run into zeros, as after an interrupted copy"
        yield warning("blank_slices", f"{message}; export the series again")


def _check_no_jump(sample: NDArray[np.float32], slices: list[Slice]) -> None:
    """Refuse a CT whose Hounsfield units jump where its slices' rescale changes."""
    for index, (before, after) in enumerate(pairwise(slices)):
        if (before.slope, before.intercept) == (after.slope, after.intercept):
            continue
        if (jump := abs(np.median(sample[index + 1] - sample[index]))) > _MAX_JUMP_HU:
            raise ScanError(
                f"its values jump by {jump:.0f} between {before} and {after}, where "
                "RescaleSlope or RescaleIntercept changes, so they are on two scales",
                "mixed_scale",
            )


def _blank(sample: NDArray[np.float32], slices: list[Slice], *, at_ends: bool) -> list[str]:
    """Name the slices that run into zeros. MR and PET often end in empty ones, unlike CT."""
    zeros = np.array([image.intercept or 0 for image in slices], np.float32)
    backwards = sample.reshape(len(sample), -1)[:, ::-1] == zeros[:, None]
    shares = np.logical_and.accumulate(backwards, axis=1).mean(1)
    if np.abs(np.diff(shares)).max(initial=0) <= _BLANK_SHARE:  # anatomy changes by degrees
        return []
    before, after = np.minimum.accumulate(shares), np.minimum.accumulate(shares[::-1])[::-1]
    if at_ends:
        before[0], after[-1] = shares[1], shares[-2]
    return [
        str(slices[i]) for i in np.flatnonzero(shares - np.maximum(before, after) > _BLANK_SHARE)
    ]


def about_geometry(stack: Stack, header: Dataset) -> Iterator[ReportWarning]:
    """Warn where the headers contradict the slices' positions."""
    first, step_mm = stack.slices[0], stack.step_mm
    causes = []
    if len(stack.slices) == 1 and not first.thickness_mm:
        yield warning("assumed_spacing", "the slice states no thickness, so its volume is a guess")
    if abs(np.dot(first.orientation[:3], first.orientation[3:])) > _MAX_SKEW:
        causes.append("the rows and columns of ImageOrientationPatient are not perpendicular")
    if stack.regular and (thickness_mm := first.thickness_mm):
        apart = f"slices of {thickness_mm:g} mm lie {step_mm:.3g} mm apart"
        # SpacingBetweenSlices alone is too often stale to count.
        stated_mm = abs(hint(header, "SpacingBetweenSlices") or 0)
        strides = {abs((b.number or 0) - (a.number or 0)) for a, b in pairwise(stack.slices)}
        if abs(stated_mm / thickness_mm - 1) < 0.01 and abs(step_mm / stated_mm - 1) > 0.2:
            causes.append(f"{apart}, though SpacingBetweenSlices is {stated_mm:g}")
        elif step_mm > GAP_FACTOR * thickness_mm and min(strides) > 1:
            causes.append(f"{apart} and their numbers skip, so some may be missing")
    for cause in causes:
        yield warning("spacing_conflict", f"{cause}; export the series again")
