"""The measures of one mask, as rows for its labels, their parts and their slices."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np
from nibabel.affines import apply_affine

from monai_triton.cohort.measuring.cases import CaseMask, MaskLabel, split_level
from monai_triton.cohort.measuring.intensities import Histogram, counts_and_sums, why_not_hounsfield
from monai_triton.cohort.measuring.options import MeasureOptions, at
from monai_triton.cohort.measuring.runs import AxialGrid, Runs, firsts
from monai_triton.cohort.measuring.shapes import Parts
from monai_triton.core.geometry import voxel_ml
from monai_triton.core.measures import touches_edge

Cells = dict[str, Any]  # by column. A column that is left out is empty
PLACE_COLUMNS = ("centroid_r_mm", "centroid_a_mm", "centroid_s_mm")
NOT_HOUNSFIELD = "not_hounsfield"


@dataclass(frozen=True)
class Level:
    """The slice at a label, or the code of the warning that says why there is none."""

    slice: int | None = None
    problem: str | None = None

    @classmethod
    def of(cls, level: str, masks: Sequence[CaseMask], grid: AxialGrid) -> "Level":
        """Find a level among those of a case's masks that lie on this grid."""
        model, name = split_level(level, {mask.record.model.name for mask in masks})
        own = (mask for mask in masks if model in (None, mask.record.model.name))
        labels = (label for mask in own if grid.is_like(mask.grid) for label in mask.labels)
        found = [label for label in labels if label.runs and label.is_called(name)]
        if len(found) != 1:
            return cls(problem="level_split" if found else "level_absent")
        (label,) = found
        assert label.runs
        if not grid.has_slices:
            return cls(problem="level_absent")
        if label.cut or touches_edge(label.runs.summary.box, grid.shape):
            return cls(problem="level_cut")
        # Midway between two slices the upper one counts, in whichever order they are stored.
        centre = label.runs.summary.centre[2]
        nearest = math.floor(centre + 0.5) if grid.rises else math.ceil(centre - 0.5)
        return cls(nearest) if nearest in label.runs.z else cls(problem="level_split")


@dataclass
class LabelRows:
    """What was measured of one label."""

    label: MaskLabel
    cells: Cells = field(default_factory=dict)
    parts: list[Cells] = field(default_factory=list)
    slices: list[Cells] = field(default_factory=list)
    not_finite: bool = False  # whether some of its voxels have no value


class Measurer:
    """Measures the labels of one mask that could be read. Threads may share it."""

    def __init__(self, mask: CaseMask, options: MeasureOptions, levels: dict[str, Level]) -> None:
        assert mask.grid
        self._grid, self._options, self._levels = mask.grid, options, levels
        self._voxel_ml = None if mask.grid.picture else voxel_ml(mask.grid.affine)
        scan, self._channels, self.not_hounsfield = mask.scan, [], None
        if scan:
            self._channels = [*map(mask.grid.turned, scan.voxels.reshape(-1, *scan.shape))]
            if options.hu and NOT_HOUNSFIELD not in options.accept:
                self.not_hounsfield = why_not_hounsfield(scan)
        self._ranges = options.hu if scan and not self.not_hounsfield else ()

    def __call__(self, label: MaskLabel) -> LabelRows:
        """Measure one label."""
        rows, runs, options = LabelRows(label), label.runs, self._options
        if not label.known:
            return rows
        rows.cells = self._whole(runs, rows)
        rows.cells["touches_edge"] |= label.cut
        rows.cells["parts"] = 0
        if runs:
            self._add_parts(Parts.of(runs, self._grid), rows)
            if options.slices and self._grid.has_slices:
                rows.slices = list(self._slices(runs))
        for name, level in self._levels.items():
            if level.slice is not None:
                there = runs[runs.z == level.slice] if runs else None
                cells = next(self._slices(there)) if there else self._no_area()
                rows.cells |= {at(column, name): cell for column, cell in cells.items()}
        return rows

    def _whole(self, runs: Runs | None, rows: LabelRows) -> Cells:
        count = runs.summary.count if runs else 0
        cut = bool(runs and touches_edge(runs.summary.box, self._grid.shape))
        cells = {"voxels": count, "volume_ml": self._ml(count), "touches_edge": cut}
        for index, channel in enumerate(self._channels):
            histogram = Histogram(runs.values_in(channel) if runs else np.empty(0))
            rows.not_finite |= histogram.count < count
            if histogram.count:
                figures = map(_intensity, histogram.statistics(self._options.percentiles))
                cells.update(zip(self._options.intensity_columns(index), figures, strict=True))
            for each in self._ranges if index == 0 and (histogram.count or not runs) else ():
                inside, mean = histogram.within(each)
                cells[f"volume_ml{each.suffix}"] = self._ml(inside)
                cells[f"mean_intensity{each.suffix}"] = None if mean is None else _intensity(mean)
        return cells

    def _add_parts(self, parts: Parts, rows: LabelRows) -> None:
        grid = self._grid
        diameters = parts.diameters_mm(grid).tolist() if grid.has_slices else []
        diameters = [_rounded(mm, 3) for mm in diameters]
        rows.cells["longest_axial_diameter_mm"] = max(diameters, default=None)
        rows.cells["parts"] = len(parts)
        if not self._options.parts:
            return
        found = []
        for runs, diameter in zip_longest(parts.each(), diameters):
            place = apply_affine(grid.affine, runs.summary.centre).round(3).tolist()
            cells = self._whole(runs, rows) | {"longest_axial_diameter_mm": diameter}
            cells.update(() if grid.picture else zip(PLACE_COLUMNS, place, strict=True))
            found.append((-runs.summary.count, place[::-1], cells))  # whatever the voxels' order
        found.sort(key=lambda part: part[:2])
        rows.parts = [{"part": number, **part[2]} for number, part in enumerate(found, 1)]

    def _slices(self, runs: Runs) -> Iterator[Cells]:
        grid, starts = self._grid, firsts(runs.z)
        counts, slices = np.add.reduceat(runs.length, starts), runs.z[starts]
        columns = {
            "slice": slices.tolist(),
            "slice_s_mm": grid.heights_mm(slices).round(3).tolist(),
            "voxels": counts.tolist(),
            "area_cm2": self._cm2(counts),
            "touches_edge": np.logical_or.reduceat(runs.at_the_side(grid.shape), starts).tolist(),
        }
        if self._channels:
            values, starts = runs.values_in(self._channels[0]), counts.cumsum() - counts
            finite, sums = counts_and_sums(values, starts)
            columns["mean_intensity"] = _means(finite, sums)
            for each in self._ranges:
                inside, sums = counts_and_sums(values, starts, each)
                areas = zip(self._cm2(inside), finite, strict=True)
                columns[f"area_cm2{each.suffix}"] = [cm2 if any_ else None for cm2, any_ in areas]
                columns[f"mean_intensity{each.suffix}"] = _means(inside, sums)
        for cells in zip(*columns.values(), strict=True):
            yield dict(zip(columns, cells, strict=True))

    def _no_area(self) -> Cells:
        areas = ["area_cm2", *(f"area_cm2{each.suffix}" for each in self._ranges)]
        return dict.fromkeys(areas, 0.0) | {"touches_edge": False}

    def _ml(self, voxels: int) -> float | None:
        return None if self._voxel_ml is None else _rounded(voxels * self._voxel_ml, 4)

    def _cm2(self, pixels: Any) -> list[float]:
        return [_rounded(cm2, 4) for cm2 in (pixels * self._grid.pixel_cm2).tolist()]


def _means(counts: Any, sums: Any) -> list[float | None]:
    pairs = zip(counts.tolist(), sums.tolist(), strict=True)
    return [_intensity(total / count) if count else None for count, total in pairs]


def _intensity(value: float) -> float:
    """Keep digits and not decimals, since a map of diffusion has values near 0.001."""
    return float(f"{value:.8g}")


def _rounded(size: float, decimals: int) -> float:
    """Round as results.csv does, but keep three digits of what is tiny."""
    return round(size, decimals) if size >= 10 ** (2 - decimals) else float(f"{size:.3g}")
