"""Turn the steps of `pipeline.json` into MONAI transforms, and only into harmless ones."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import monai.transforms
import torch
from monai.transforms import InvertibleTransform, MapTransform, Randomizable

from monai_triton_server.plan.stored import SpecError, Step

IMAGE_KEY = "image"
PRED_KEY = "pred"
SCAN_KEY = "scan"  # to a post-transform: the scan's grid, without its voxels

# These read or write files, or call code that their arguments name.
_UNSAFE = ("Load", "Save", "Write", "Lambda", "TorchVision", "TorchIO", "CuCIM", "DataStats")


class LookupRegionsd(MapTransform):
    """Binary channels to one label: `table[i]`, where bit c of i is set if channel c is on."""

    def __init__(self, keys: str, table: Sequence[int]) -> None:
        super().__init__(keys)
        self.table = torch.tensor(table, dtype=torch.int16)

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        for key in self.key_iterator(result):
            regions = result[key]
            index = sum((regions[c : c + 1] > 0).long() << c for c in range(len(regions)))
            result[key] = self.table.to(regions.device, non_blocking=True)[index]
        return result


class IntensityOnly(MapTransform):
    """Hides a transform from `Invertd`.

    MONAI 1.6.2 can invert `NormalizeIntensity`, and `Invertd` then turns labels and probabilities
    into intensities. Bundles were written for versions that left them alone.
    """

    TARGETS = ("NormalizeIntensityd",)

    def __init__(self, transform: MapTransform) -> None:
        super().__init__(transform.keys, allow_missing_keys=True)
        self._transform = transform

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        recorded = {key: len(data[key].applied_operations) for key in self.key_iterator(data)}
        result = dict(self._transform(data))
        for key, count in recorded.items():
            del result[key].applied_operations[count:]
        return result


def moves_voxels(step: Step) -> bool:
    return isinstance(build_step(step), InvertibleTransform)


def transform_class(target: object) -> type[MapTransform]:
    if target == LookupRegionsd.__name__:
        return LookupRegionsd
    found = getattr(monai.transforms, target, None) if isinstance(target, str) else None
    if (
        not isinstance(found, type)
        or not issubclass(found, MapTransform)
        or issubclass(found, Randomizable)
        or found.__name__.startswith(_UNSAFE)
    ):
        raise SpecError(
            f"{target} cannot be served: a step must be one of MONAI's deterministic dictionary "
            "transforms that neither touches files nor calls other code"
        )
    return found


def build_step(step: Step, **extra: Any) -> MapTransform:
    transform = transform_class(step.get("_target_"))
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # about defaults that we do not use
            built = transform(**{k: v for k, v in step.items() if k != "_target_"} | extra)
    except Exception as error:
        raise SpecError(f"{transform.__name__} refuses its arguments: {error}") from error
    return IntensityOnly(built) if transform.__name__ in IntensityOnly.TARGETS else built
