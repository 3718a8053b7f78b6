"""The op that runs a stock MONAI transform. Transforms that touch files or call code are refused."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import monai.transforms
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, InvertibleTransform, MapTransform, Randomizable

from monai_triton_server.plan.stored import SpecError

IMAGE_KEY = "image"
PRED_KEY = "pred"
SCAN_KEY = "scan"  # to a post-transform: the scan's grid, without its voxels

# MONAI 1.6.2 can invert these, and `Invertd` then turns labels and probabilities into
# intensities. Bundles were written for versions that left them alone.
NEVER_INVERTED = ("NormalizeIntensityd",)
# These read or write files, or call code that their arguments name.
_UNSAFE = ("Load", "Save", "Write", "Lambda", "TorchVision", "TorchIO", "CuCIM", "DataStats")
_Data = dict[str, Any]
# MONAI lets each of these be a list with an entry per key. A stored step has one key.
_PER_KEY = ("mode", "padding_mode", "align_corners", "dtype")


def transform_class(name: str) -> type[MapTransform]:
    """Return the transform of this name. Raise unless a server may run it."""
    found = getattr(monai.transforms, name, None)
    if (
        not isinstance(found, type)
        or not issubclass(found, MapTransform)
        or issubclass(found, Randomizable)
        or found.__name__.startswith((*_UNSAFE, "Rand"))
    ):
        raise SpecError(
            f"{name} cannot be served: a step must be one of MONAI's deterministic dictionary "
            "transforms that neither touches files nor calls other code"
        )
    return found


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


class MonaiStep:
    """One of MONAI's dictionary transforms, built with a stored step's arguments.

    A `planar` step is for 2-D images, which the engine holds as volumes one voxel deep.
    """

    def __init__(self, name: str, arguments: Mapping[str, Any], planar: bool = False) -> None:
        kind = transform_class(name)
        self.name, self.arguments, self._planar = kind.__name__, arguments, planar
        given_by_us: _Data = {"transform": Compose()} if self.name == "Invertd" else {}
        try:
            if "select_fn" in arguments:
                given_by_us["select_fn"] = ThresholdSelector(**arguments["select_fn"])
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)  # about defaults that we do not use
                self.transform: Any = kind(**{**arguments, **given_by_us})
        except Exception as error:
            raise SpecError(f"{self.name} refuses its arguments: {error}") from error

    def __call__(self, data: _Data, instead: Callable[[Any], Any] | None = None) -> _Data:
        """Run the transform on volumes by key, or run its inverse, which is given as `instead`."""
        transform = instead or self.transform
        if not self._planar:
            return dict(transform(data))
        done = transform({k: v[..., 0] if _has_axes(v, 4) else v for k, v in data.items()})
        return {k: v[..., None] if _has_axes(v, 3) else v for k, v in done.items()}

    @property
    def moves_voxels(self) -> bool:
        """Whether the way back to the scan has to undo this step."""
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
        """Run the step on scores or labels alone, without their grid or the image."""
        return plain(self({PRED_KEY: values})[PRED_KEY])


def _has_axes(value: object, count: int) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == count


def plain(values: torch.Tensor) -> torch.Tensor:
    """Return the tensor without MONAI's metadata, which slows every operation down."""
    return values.as_tensor() if isinstance(values, MetaTensor) else values
