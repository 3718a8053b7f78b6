"""The op that runs a stock MONAI transform, and only a harmless one."""

import warnings
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import monai.transforms
import torch
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform, Randomizable
from typing_extensions import override

from monai_triton_server.plan.stored import SpecError

IMAGE_KEY = "image"
PRED_KEY = "pred"
SCAN_KEY = "scan"  # to a post-transform: the scan's grid, without its voxels

# MONAI 1.6.2 can invert these, and `Invertd` then turns labels and probabilities into
# intensities. Bundles were written for versions that left them alone.
NEVER_INVERTED = ("NormalizeIntensityd",)
# These read or write files, or call code that their arguments name.
_UNSAFE = ("Load", "Save", "Write", "Lambda", "TorchVision", "TorchIO", "CuCIM", "DataStats")
# MONAI lets each of these be a list with an entry per key. A stored step has one key.
_PER_KEY = ("mode", "padding_mode", "align_corners", "dtype")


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


def transform_class(name: str) -> type[MapTransform]:
    """The transform of this name. Raises unless it is one that a server may run."""
    found = LookupRegionsd if name == "LookupRegionsd" else getattr(monai.transforms, name, None)
    if (
        not isinstance(found, type)
        or not issubclass(found, MapTransform)
        or issubclass(found, Randomizable)
        or found.__name__.startswith(_UNSAFE)
    ):
        raise SpecError(
            f"{name} cannot be served: a step must be one of MONAI's deterministic dictionary "
            "transforms that neither touches files nor calls other code"
        )
    return found


class MonaiStep:
    """One of MONAI's dictionary transforms, built with a stored step's arguments."""

    def __init__(self, name: str, arguments: Mapping[str, Any]) -> None:
        kind = transform_class(name)
        self.name, self.arguments = kind.__name__, arguments
        given_by_us = {"transform": monai.transforms.Compose()} if self.name == "Invertd" else {}
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # about defaults that we do not use
                self.transform: Any = kind(**{**arguments, **given_by_us})
        except Exception as error:
            raise SpecError(f"{self.name} refuses its arguments: {error}") from error

    @property
    def moves_voxels(self) -> bool:
        """Whether the way back to the scan has to undo it."""
        return isinstance(self.transform, InvertibleTransform) and self.name not in NEVER_INVERTED

    def has_only(self, *free: str, **fixed: object) -> bool:
        """Whether each argument given is one of `free`, or has its value in `fixed`."""
        for name, value in self.arguments.items():
            value = value[0] if name in _PER_KEY and isinstance(value, list) and value else value
            if (
                name not in ("keys", "allow_missing_keys", *free)
                and (name, value) not in fixed.items()
            ):
                return False
        return True

    def on_scores(self, values: torch.Tensor) -> torch.Tensor:
        """Run it on scores or labels, where it needs neither their grid nor the image."""
        return plain(self.transform({PRED_KEY: values})[PRED_KEY])


def plain(values: torch.Tensor) -> torch.Tensor:
    """Without MONAI's metadata, which slows every operation down."""
    return values.as_tensor() if isinstance(values, MetaTensor) else values
