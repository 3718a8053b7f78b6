"""One volume of a series as a scan, in its modality's units, with all that is doubtful about it."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.contract import Limits, check_affine
from monai_triton.core.errors import ScanError
from monai_triton.core.report import ReportWarning, warning
from monai_triton.core.summary import some
from monai_triton.formats.dicom.parsing import Dataset, hint, pydicom, read_dataset, text
from monai_triton.formats.dicom.passes import GAP_FACTOR
from monai_triton.formats.dicom.reading.header import slices_of
from monai_triton.formats.dicom.reading.volumes import Volume
from monai_triton.formats.dicom.slices import Slice
from monai_triton.formats.dicom.source import SourceSeries
from monai_triton.formats.dicom.stack import DicomScan, Stack
from monai_triton.formats.files import File, reading

_AIR_HU = -1000
_MAX_JUMP_HU = 300  # the most that the median pixel may change from one slice to the next
_BLANK_SHARE = 0.25  # how much more of a slice may be blank than of the slices on either side
_MAX_SKEW = 0.02  # the cosine between rows and columns, about a degree off

Datasets = dict[File, Dataset]


def read_volume(volume: Volume, name: str, limits: Limits) -> DicomScan:
    """Read the pixels onto a regular grid, with a warning for all that is left out or doubtful."""
    with reading(name):
        if volume.problem:
            raise volume.problem
        files = list(dict.fromkeys(image.file for image in volume.slices))
        limits.check_bytes(sum(file.size for file in files))
        datasets, slices = _read_again(volume.slices, files)
        unique = _without_copies(slices, datasets)
        stack = Stack(unique)
        limits.check_shape(stack.shape)
        check_affine(stack.affine)
        _check_one_scale(stack.slices, datasets)
        first = datasets[stack.slices[0].file]
        source, pixels = SourceSeries.of(first), _pixels(stack.slices, datasets)
        doubts = [*_geometry_doubts(stack, first), *_pixel_doubts(pixels, stack.slices, first)]
        voxels = stack.to_grid(pixels)
    notes = list(volume.passed_over)
    if copies := len(slices) - len(unique):
        notes.append(f"{copies} image(s) are duplicates of others")
    passed_over = [warning("images_passed_over", f"passed over: {note}") for note in notes]
    return DicomScan(
        voxels,
        stack.affine,
        name,
        files=tuple({file.path: None for file in files if file.content is None}),
        warnings=(*passed_over, *stack.warnings(), *doubts),
        modality=source.modality or None,
        dicom=True,
        resampled=not stack.regular,
        stack=stack,
        source=source,
    )


def _read_again(slices: list[Slice], files: list[File]) -> tuple[Datasets, list[Slice]]:
    """Read the files whole, and refuse any whose geometry has changed since it was found."""
    datasets: Datasets = {}
    fresh: dict[tuple[File, int | None], Slice] = {}
    for file in files:
        with reading(file):
            datasets[file] = read_dataset(file, pixels=True)
            fresh |= {(file, s.frame): s for s in slices_of(file, datasets[file])}
    for image in slices:
        now = fresh.get((image.file, image.frame))
        if not now or replace(now, slope=image.slope, intercept=image.intercept) != image:
            raise ScanError(f"{image.file}: it changed during the run; run it again", "changed")
    return datasets, [fresh[image.file, image.frame] for image in slices]


def _without_copies(slices: list[Slice], datasets: Datasets) -> list[Slice]:
    unique: dict[object, Slice] = {}
    for image in slices:
        content = hash(datasets[image.file].get("PixelData"))
        unique.setdefault((image.uid, image.frame, image.position, content), image)
    return list(unique.values())


def _check_one_scale(slices: list[Slice], datasets: Datasets) -> None:
    """Refuse slices of which only some have a rescale, since they are on different scales."""
    linear = [image for image in slices if "ModalityLUTSequence" not in datasets[image.file]]
    stated = {
        "RescaleSlope": ([image.slope for image in linear], 1),
        "RescaleIntercept": ([image.intercept for image in linear], 0),
    }
    for keyword, (values, neutral) in stated.items():
        if None in values and (set(values) - {None, neutral} or len(linear) < len(slices)):
            lacking = [str(s) for s, value in zip(linear, values, strict=True) if value is None]
            raise ScanError(
                f"{len(lacking)} of its {len(slices)} slices lack the {keyword} that the others "
                f"have ({some(lacking)}), so their values are on another scale",
                "mixed_scale",
            )
    if len({text(d, "PhotometricInterpretation") == "MONOCHROME1" for d in datasets.values()}) > 1:
        raise ScanError("its slices differ in PhotometricInterpretation", "mixed_scale")


def _pixels(slices: list[Slice], datasets: Datasets) -> NDArray[Any]:
    """Return slice, row and column, as int16 if that loses nothing, and otherwise as float32."""
    pixels = np.empty((len(slices), *slices[0].size[::-1]), np.int16)
    planes = defaultdict(list)
    for index, image in enumerate(slices):
        planes[image.file].append(index)
    for file, indices in planes.items():
        with reading(file):
            frames = _decode(datasets[file], [slices[index].frame or 0 for index in indices])
            for stored, index in zip(frames, indices, strict=True):
                values = _rescale(stored, slices[index], datasets[file])
                if values.dtype != pixels.dtype == np.int16:
                    pixels = pixels.astype(np.float32)
                pixels[index] = values
    return pixels


def _decode(dataset: Dataset, frames: list[int]) -> Iterator[NDArray[Any]]:
    """Yield the frames' stored values, and then free the dataset's pixels."""
    syntax = dataset.file_meta.TransferSyntaxUID
    keyword = next((k for k in ("PixelData", "FloatPixelData") if dataset.get(k)), None)
    if keyword is None:
        raise ScanError("the file is truncated: it has no pixels", "unreadable")
    try:
        yield from pydicom.pixels.iter_pixels(dataset, indices=frames)
    except MemoryError:
        raise
    except Exception as error:
        if syntax.is_transfer_syntax and not syntax.is_compressed:
            raise ScanError("the file is truncated: it has too few pixels", "unreadable") from error
        raise ScanError(
            f"its pixels are damaged, or no decoder reads its transfer syntax, {syntax.name} ({syntax})",
            "unreadable",
        ) from error
    del dataset[keyword]


def _rescale(stored: NDArray[Any], image: Slice, header: Dataset) -> NDArray[Any]:
    slope, intercept = image.slope or 1.0, image.intercept or 0.0
    if header.get("ModalityLUTSequence"):
        return np.asarray(pydicom.pixels.apply_modality_lut(stored, header), np.float32)
    ends = (slope * float(stored.min()) + intercept, slope * float(stored.max()) + intercept)
    whole = stored.dtype.kind != "f" and slope.is_integer() and intercept.is_integer()
    if whole and min(ends) >= -(2**15) and max(ends) < 2**15:
        # Any overflow on the way wraps back, since the result is known to fit.
        values = stored.astype(np.int16)
        if slope != 1:
            values *= np.array(int(slope)).astype(np.int16)
        values += np.array(int(intercept)).astype(np.int16)
    else:
        values = (stored * slope + intercept).astype(np.float32)
    padding = [header.get(k) for k in ("PixelPaddingValue", "PixelPaddingRangeLimit")]
    if padding[0] is not None and header.get("Modality") == "CT":
        # Scanners write a signed -2000 as an unsigned 63536, so read it in the pixels' own type.
        pads = np.array([p for p in padding if isinstance(p, int)]).astype(stored.dtype)
        if len(pads) and (pads * slope + intercept).max() > _AIR_HU:  # it would pass for tissue
            values[(stored >= pads.min()) & (stored <= pads.max())] = _AIR_HU
    return values


def _pixel_doubts(
    pixels: NDArray[Any], slices: list[Slice], header: Dataset
) -> Iterator[ReportWarning]:
    """Warn of inverted, alternating or blank slices, and refuse a CT that is on two scales."""
    stride = max(min(pixels.shape[1:]) // 48, 1)
    sample, ct = pixels[:, ::stride, ::stride].astype(np.float32), text(header, "Modality") == "CT"
    if ct:
        _check_no_jump(sample, slices)
    hounsfield = ct and (abs(sample - _AIR_HU) < 100).mean() > 0.01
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


def _geometry_doubts(stack: Stack, header: Dataset) -> Iterator[ReportWarning]:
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
