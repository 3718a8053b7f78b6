"""Read a mask's file back, perhaps as another program saved it, with the model's values again."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monai_triton.core.card import CardLabel
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError
from monai_triton.core.report import Subset
from monai_triton.core.scan import Scan
from monai_triton.formats.drawn.matching import identify, name_key, place_of
from monai_triton.formats.drawn.reading import only_region, read_drawing
from monai_triton.formats.drawn.segments import Drawing, DrawnSegment
from monai_triton.formats.files import File, reading
from monai_triton.formats.labels import values_in


@dataclass(frozen=True)
class OutputMask:
    """A mask on its scan's grid, and what its values mean."""

    voxels: NDArray[Any]  # channel, X, Y, Z
    labels: list[CardLabel]  # the model's, then any that it does not know


def read_mask(
    path: Path,
    scan: Scan,
    labels: Sequence[CardLabel],
    limits: Limits,
    subset: Subset | None = None,
    *,
    trusted: bool = False,
) -> OutputMask:
    """Read a mask onto its scan's grid. For `trusted`, see `read_drawing`.

    A label that `subset` left out, and that the user has drawn, keeps the model's name and value.
    """
    places = set(map(place_of, labels))  # after an edit, maybe more
    left_out = [e for e in (subset["left_out"] if subset else []) if place_of(e) not in places]
    channels = subset["mask_channels"] if subset else 1 + max(label["channel"] for label in labels)
    with reading(file := File(path)):
        drawing = read_drawing(file, scan, limits, trusted=trusted)
        mask = _as_mask(drawing, [*labels, *left_out], (channels, *scan.shape))
    drawn = {c: values_in(mask.voxels[c]) for c in {each["channel"] for each in left_out}}
    absent = [each for each in left_out if each["value"] not in drawn[each["channel"]]]
    return OutputMask(mask.voxels, [label for label in mask.labels if label not in absent])


def read_label(path: Path, scan: Scan, limits: Limits) -> NDArray[np.intp]:
    """Return the voxels of one label's own file, as flat indices with the first axis fastest."""
    region = only_region(file := File(path), read_drawing(file, scan, limits))
    whole = tuple(slice(0, size) for size in scan.shape)
    return np.flatnonzero(region.within(whole).T if region else [])


def _as_mask(drawing: Drawing, labels: list[CardLabel], shape: tuple[int, ...]) -> OutputMask:
    stored = drawing.voxels
    if (found := identify(drawing, labels)) is None:
        assert stored is not None
        raise ScanError(f"it has {len(stored)} channel(s), not {shape[0]}", "other_grid")
    drawn = {s: label for s, label in found.items() if not s.empty or (label and s.problem)}
    for segment in drawn:
        segment.check()
    new = _new_labels([s for s, label in drawn.items() if not label], labels, shape[0])
    meant = {segment: label or new[segment] for segment, label in drawn.items()}
    labels = [*labels, *{place_of(label): label for label in new.values()}.values()]
    in_place = all(segment.place == place_of(label) for segment, label in meant.items())
    if stored is not None and stored.shape == shape and in_place:
        return OutputMask(stored, labels)
    voxels = np.zeros(shape, np.min_scalar_type(max(e["value"] for e in labels)), order="F")
    for segment, label in meant.items():
        if region := segment.region():
            part = voxels[label["channel"]][region.box]
            if values_in(part * region.inside) - {label["value"]}:
                raise ScanError(
                    f"its segment {segment} overlaps another, which this model's masks cannot hold",
                    "not_a_mask",
                )
            np.copyto(part, label["value"], where=region.inside)
    return OutputMask(voxels.astype(np.uint8, copy=False) if voxels.max() < 256 else voxels, labels)


def _new_labels(
    segments: Sequence[DrawnSegment], labels: Sequence[CardLabel], channels: int
) -> dict[DrawnSegment, CardLabel]:
    """Make labels for unknown segments. A bare value stays if it is free; others get the next."""
    taken, new = set(map(place_of, labels)), {}
    by_name: dict[tuple[str, ...], CardLabel] = {}
    for segment in sorted(segments, key=lambda segment: segment.name is not None):
        channel, value = segment.place or (channels, 0)
        if segment.name or (channel, value) in taken or channel >= channels:
            channel, value = 0, 1 + max(value for _, value in taken)
        label = CardLabel(value=value, name=segment.title, channel=channel)
        new[segment] = by_name.setdefault(name_key(segment.name), label) if segment.name else label
        taken.add(place_of(new[segment]))
    return new
