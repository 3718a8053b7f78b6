"""Transforms that `pipeline.json` states in values, where a bundle has code or several keys."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from monai.transforms import MapTransform
from typing_extensions import override


class LookupRegionsd(MapTransform):
    """Binary channels to one label: `table[i]`, where bit c of i is set if channel c is on."""

    def __init__(self, keys: str, table: Sequence[int]) -> None:
        super().__init__(keys)
        self.table = torch.tensor(table, dtype=torch.int16)

    @override
    def __call__(self, data: Mapping[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        result = dict(data)
        for key in self.key_iterator(result):
            regions = result[key]
            index = sum((regions[c : c + 1] > 0).long() << c for c in range(len(regions)))
            result[key] = self.table.to(regions.device, non_blocking=True)[index]
        return result


class PickChannelsd(MapTransform):
    """Keeps these channels, in this order. A channel may be named twice."""

    def __init__(self, keys: str, channels: Sequence[int]) -> None:
        super().__init__(keys)
        self.channels = [int(channel) for channel in channels]

    @override
    def __call__(self, data: Mapping[Hashable, torch.Tensor]) -> dict[Hashable, torch.Tensor]:
        picked = {k: torch.cat([data[k][c : c + 1] for c in self.channels]) for k in self.keys}
        return {**data, **picked}


OWN_STEPS = {step.__name__: step for step in (LookupRegionsd, PickChannelsd)}


@dataclass(frozen=True)
class ThresholdSelector:
    """A `select_fn` that answers `lowest` for the lowest values, and flips past each of `above`."""

    above: Sequence[float]
    lowest: bool = False

    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        """Return which voxels are selected."""
        selected = torch.full_like(image, self.lowest, dtype=torch.bool)
        for value in self.above:
            selected ^= image > value
        return selected
