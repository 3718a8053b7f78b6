"""What the user asks to have measured, the columns that it gives, and how a paper would say it."""

import contextlib
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from monai_triton.core.findings import parse_accept
from monai_triton.formats.kinds import STL

PERCENTILES = (5.0, 25.0, 75.0, 95.0)
_NUMBER = r"\s*([-+]?\d+(?:\.\d+)?)?\s*"
_RANGE = re.compile(rf"{_NUMBER}(?::|\.\.){_NUMBER}")

Bounds = tuple[float | None, float | None]


class HuRange(NamedTuple):
    """A range of Hounsfield units that includes both its ends. An open end is infinite."""

    low: float
    high: float

    @classmethod
    def of(cls, given: str | Bounds) -> "HuRange":
        """Take a pair, or a text such as `-29:150`, `130:` or `:-950`. Raise `ValueError`."""
        typed = _RANGE.fullmatch(given.replace("\u2212", "-")) if isinstance(given, str) else None
        try:
            low, high = typed.groups() if typed else () if isinstance(given, str) else given
            ends = cls(
                float("-inf" if low is None else low), float("inf" if high is None else high)
            )
        except (TypeError, ValueError):
            raise ValueError(
                f"a range of HU is LOW:HIGH, such as -29:150, 130: or :-950; got {given!r}"
            ) from None
        if not (ends.low <= ends.high and any(map(math.isfinite, ends))):
            raise ValueError(f"a range of HU needs an end, and its lower end first; got {given!r}")
        return ends

    def __str__(self) -> str:
        if self.low == -math.inf:
            return f"up to {self.high:g}"
        return f"from {self.low:g}" if self.high == math.inf else f"{self.low:g} to {self.high:g}"

    @property
    def suffix(self) -> str:
        """What ends the names of the range's columns."""
        return f"_hu_{self}".replace(" ", "_")


@dataclass(frozen=True)
class MeasureOptions:
    """The options of one run."""

    percentiles: tuple[float, ...]
    hu: tuple[HuRange, ...]
    levels: tuple[str, ...]  # each a label's name, perhaps after `MODEL:`
    parts: bool
    slices: bool
    meshes: bool
    labels: tuple[str, ...]  # all of them, if empty
    models: tuple[str, ...]
    accept: tuple[str, ...]

    @classmethod
    def of(
        cls,
        *,
        percentiles: Iterable[str | float],
        hu: Iterable[Any],
        levels: Iterable[str],
        parts: bool,
        slices: bool,
        formats: Sequence[str],
        labels: Iterable[str],
        models: Iterable[str],
        accept: Iterable[str],
    ) -> "MeasureOptions":
        """Take the options as the user gave them. Raise `ValueError` if one is wrong."""
        if set(formats) - {STL}:
            raise ValueError(f"the only format of measure is {STL}; got {', '.join(formats)}")
        return cls(
            _percentiles(percentiles),
            tuple(dict.fromkeys(map(HuRange.of, hu))),
            tuple(dict.fromkeys(levels)),
            parts,
            slices,
            bool(formats),
            tuple(labels),
            tuple(models),
            parse_accept(accept),
        )

    def intensity_columns(self, channel: int) -> list[str]:
        """Return the columns for one of the scan's channels, which count from 0."""
        kinds = ("mean", "median", "sd", "min", "max", *(f"p{p:g}" for p in self.percentiles))
        return [f"{kind}_intensity" + f"_channel_{channel + 1}" * (channel > 0) for kind in kinds]

    def range_columns(self, amount: str) -> list[str]:
        """Return for each range of HU the columns of this amount and of the mean."""
        return [name + each.suffix for each in self.hu for name in (amount, "mean_intensity")]

    def part_columns(self, channels: int) -> list[str]:
        """Return the measures that a label and each of its parts have."""
        return [
            *("voxels", "volume_ml"),
            *(name for channel in range(channels) for name in self.intensity_columns(channel)),
            *self.range_columns("volume_ml"),
            *("longest_axial_diameter_mm", "touches_edge"),
        ]

    def area_columns(self) -> list[str]:
        """Return the measures of a label on one slice."""
        return ["area_cm2", "mean_intensity", *self.range_columns("area_cm2"), "touches_edge"]

    def label_columns(self, channels: int) -> list[str]:
        """Return all the measures of a label."""
        at_levels = (at(name, level) for level in self.levels for name in self.area_columns())
        return [*self.part_columns(channels), *["parts"] * self.parts, *at_levels]

    def methods(self, resampled: int) -> Iterator[str]:
        """Yield the sentences for a paper's methods. `resampled` is a number of scans."""
        yield (
            "Each label was measured on its scan's own voxels, with the population standard "
            "deviation and linearly interpolated percentiles. Its longest axial diameter was the "
            "greatest distance between two voxel centres of one 26-connected part, on the scan's "
            "slices that lay nearest to axial."
        )
        if resampled:
            yield (
                f"The voxels of {resampled} scan(s) with tilted or unevenly spaced slices were "
                "first interpolated onto a regular grid."
            )
        if self.hu:
            yield f"The ranges {', '.join(f'{each} HU' for each in self.hu)} included their ends."
        for level in self.levels:
            yield f"Areas at {level} were taken on the slice through its centre of mass."


def at(column: str, level: str) -> str:
    """Return the name that a slice's column has at a level."""
    return f"{column}_at_" + re.sub(r"[\s:]+", "_", level)


def _percentiles(given: Iterable[str | float]) -> tuple[float, ...]:
    """Return the percentiles in order. A text may hold several, parted by commas."""
    texts = [text for each in given for text in str(each).replace(",", " ").split()]
    with contextlib.suppress(ValueError):
        if all(0 <= float(text) <= 100 for text in texts):
            return tuple(sorted(set(map(float, texts))))
    raise ValueError(f"percentiles are numbers from 0 to 100, such as 10,90; got {','.join(texts)}")
