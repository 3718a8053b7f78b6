"""Draw three anatomical planes through the organ. They are sampled in mm, so their aspect is true.

A 2-D image is shown alone, column by row.
"""

import io
from collections.abc import Iterator
from typing import Any

import numpy as np
from nibabel.affines import apply_affine, voxel_sizes
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from monai_triton.core.geometry import Affine, corners_mm
from monai_triton.core.report import SegmentationReport
from monai_triton.core.scan import Scan
from monai_triton.core.summary import summary
from monai_triton.formats.labels import label_colour

# World axes across and down the picture. Both run against RAS+, as radiologists view them.
_PLANES = {"axial": (0, 1), "coronal": (0, 2), "sagittal": (1, 2)}
_SIDES = ("RL", "AP", "SI")
_SOFT_TISSUE_HU = (-160, 240)
_MARGIN = 26


def draw_preview(
    scan: Scan, mask: NDArray[Any], report: SegmentationReport, size: int = 420, format: str = "PNG"
) -> bytes:
    """Return a picture's file. The scan's longest side gets `size` pixels."""
    voxels = scan.on_host().voxels
    voxels, mask = voxels[0] if voxels.ndim == 4 else voxels, mask if mask.ndim == 4 else mask[None]
    affine = np.eye(4) if scan.affine is None else scan.affine
    if 1 in scan.shape:
        planes, marked = [_own_plane(affine, scan.shape, size)], False
    else:
        planes, marked = list(_planes(affine, mask, report, size)), scan.affine is not None
    window = window_of(voxels)
    panels = [_panel(voxels, mask, report, at, window) for at in planes]
    unknown = scan.affine is None and len(panels) > 1
    doubt = " (no affine: sides and aspect unknown)" * unknown
    captions = [summary(report, most) + doubt for most in (3, 2, 1)]
    buffer = io.BytesIO()
    _compose(panels, captions, marked=marked).save(buffer, format)
    return buffer.getvalue()


def _own_plane(affine: Affine, shape: tuple[int, ...], size: int) -> NDArray[Any]:
    """Return the voxel index of each pixel, for a scan that is one voxel deep."""
    extent_mm = voxel_sizes(affine) * shape
    across, down = (axis for axis in range(3) if shape[axis] > 1)
    pixels = np.ceil(size * extent_mm / extent_mm[[across, down]].max()).astype(int)
    at = np.zeros((3, pixels[down], pixels[across]))
    at[across] = (np.arange(pixels[across]) + 0.5) * shape[across] / pixels[across] - 0.5
    at[down] = ((np.arange(pixels[down]) + 0.5) * shape[down] / pixels[down] - 0.5)[:, None]
    return at


def _planes(
    affine: Affine, mask: NDArray[Any], report: SegmentationReport, size: int
) -> Iterator[NDArray[Any]]:
    """Yield the voxel index of each pixel, in each of the three planes."""
    corners = corners_mm(affine, mask.shape[1:])
    low, high = corners.min(0), corners.max(0)
    mm_per_pixel = float((high - low).max()) / size
    centre = _centre(mask, affine, report, (low + high) / 2)
    for across, down in _PLANES.values():
        points = (
            np.zeros((*(int((high - low)[a] / mm_per_pixel) + 1 for a in (down, across)), 3))
            + centre
        )
        points[..., across] = high[across] - mm_per_pixel * np.arange(points.shape[1])
        points[..., down] = (high[down] - mm_per_pixel * np.arange(points.shape[0]))[:, None]
        yield np.moveaxis(apply_affine(np.linalg.inv(affine), points), -1, 0)


def _centre(
    mask: NDArray[Any], affine: Affine, report: SegmentationReport, middle_mm: NDArray[Any]
) -> NDArray[Any]:
    largest = max(report["labels"], key=lambda entry: entry["voxels"])
    if largest["centroid_mm"]:
        return np.array(largest["centroid_mm"])
    if not largest["voxels"]:
        return middle_mm
    found = np.argwhere(mask[largest["channel"]] == largest["value"])
    return np.asarray(affine[:3] @ (*found.mean(0), 1))


def window_of(voxels: NDArray[Any]) -> tuple[float, float]:
    """Return the values to draw black and white: soft tissue in a CT, or else the scan's range."""
    low, high = np.percentile(voxels[::4, ::4, ::2].astype(float), (0.5, 99.5))
    return _SOFT_TISSUE_HU if low < -500 else (low, max(high, low + 1e-6))


def _panel(
    voxels: NDArray[Any],
    mask: NDArray[Any],
    report: SegmentationReport,
    at: NDArray[Any],
    window: tuple[float, float],
) -> Image.Image:
    last = np.reshape(voxels.shape, (3, 1, 1)) - 1
    within = ((at > -0.5) & (at < last + 0.5)).all(0)
    at = at.clip(0, last)
    floor = np.floor(at).astype(int)
    grey = np.zeros(within.shape)
    for corner in np.ndindex(2, 2, 2):
        index = floor + np.reshape(corner, (3, 1, 1))
        grey += voxels[tuple(np.minimum(index, last))] * (1 - np.abs(at - index)).prod(0)
    grey = within * np.interp(grey, window, (0, 255))
    picture = np.repeat(grey.astype(np.uint8)[..., None], 3, -1)
    labels = mask[(slice(None), *np.rint(at).astype(int))] * within
    for number, entry in enumerate(report["labels"]):
        inside = labels[entry["channel"]] == entry["value"]
        if not inside.any():
            continue
        padded = np.pad(inside, 1)
        interior = padded[2:, 1:-1] & padded[:-2, 1:-1] & padded[1:-1, 2:] & padded[1:-1, :-2]
        picture[inside] = 0.85 * picture[inside] + 0.15 * np.array(label_colour(number))
        picture[inside & ~interior] = label_colour(number)
    return Image.fromarray(picture)


def _compose(panels: list[Image.Image], captions: list[str], *, marked: bool) -> Image.Image:
    """Put the panels side by side, above the first caption that fits, or else the last."""
    height = max(panel.height for panel in panels)
    width = sum(panel.width + 2 * _MARGIN for panel in panels)
    sheet = Image.new("RGB", (width, height + 3 * _MARGIN), "black")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(14)

    def write(x: float, y: float, text: str, colour: str = "#9fd3ff") -> None:
        draw.text((x, y), text, fill=colour, font=font, anchor="mm")

    left, middle = _MARGIN, _MARGIN + height / 2
    for panel, (across, down) in zip(panels, _PLANES.values(), strict=marked):
        top = int(middle - panel.height / 2)
        sheet.paste(panel, (left, top))
        if marked:
            write(left - 10, middle, _SIDES[across][0])
            write(left + panel.width + 10, middle, _SIDES[across][1])
            write(left + panel.width / 2, top - 11, _SIDES[down][0])
            write(left + panel.width / 2, top + panel.height + 11, _SIDES[down][1])
        left += panel.width + 2 * _MARGIN
    caption = next((text for text in captions if font.getlength(text) <= width), captions[-1])
    write(width / 2, height + 2.45 * _MARGIN, caption, "white")
    return sheet
