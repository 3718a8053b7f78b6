"""One volume of a series as a scan, in its modality's units."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.contract import Limits, check_affine
from monai_triton.core.errors import ScanError
from monai_triton.core.report import warning
from monai_triton.core.summary import some
from monai_triton.formats.dicom.parsing import Dataset, pydicom, read_dataset, text
from monai_triton.formats.dicom.reading.doubts import AIR_HU, about_geometry, about_pixels
from monai_triton.formats.dicom.reading.header import slices_of
from monai_triton.formats.dicom.reading.volumes import Volume
from monai_triton.formats.dicom.scan import DicomScan
from monai_triton.formats.dicom.slices import Slice
from monai_triton.formats.dicom.source import SourceSeries
from monai_triton.formats.dicom.stack import Stack
from monai_triton.formats.files import File, reading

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
        doubted = [*about_geometry(stack, first), *about_pixels(pixels, stack.slices, first)]
        voxels = stack.to_grid(pixels)
    notes = list(volume.passed_over)
    if copies := len(slices) - len(unique):
        notes.append(f"{copies} image(s) are duplicates of others")
    return DicomScan(
        voxels,
        stack.affine,
        name,
        files=tuple({file.path: None for file in files if file.content is None}),
        warnings=(
            *(warning("images_passed_over", f"passed over: {note}") for note in notes),
            *stack.warnings(),
            *doubted,
        ),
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
        if len(pads) and (pads * slope + intercept).max() > AIR_HU:  # it would pass for tissue
            values[(stored >= pads.min()) & (stored <= pads.max())] = AIR_HU
    return values
