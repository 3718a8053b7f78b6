"""nnU-Net's ways to bring each channel to its network's range."""

from dataclasses import dataclass
from typing import Literal

import cc3d
import numpy as np
import torch
from pydantic import FiniteFloat
from typing_extensions import override

from monai_triton.core.errors import ScanError
from monai_triton_server.plan.ops.base import Intensity, OwnOp
from monai_triton_server.plan.stored import FrozenModel

_LEAST_DIVISOR = 1e-8
_BYTE = 255


class ClipAndScale(FrozenModel):
    """The scheme for values with a unit, such as a CT's: clip, and scale as the training set was."""

    low: FiniteFloat
    high: FiniteFloat
    mean: FiniteFloat
    std: FiniteFloat


# `masked_z_score` reads and changes only the body: what is not zero, and what that encloses.
Scheme = ClipAndScale | Literal["z_score", "masked_z_score", "range", "bytes", "none"]


class NormaliseChannels(OwnOp, Intensity):
    """Normalises each channel by its own scheme."""

    channels: tuple[Scheme, ...]

    @override
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        body = body_of(image) if "masked_z_score" in self.channels else None
        return NormaliseWithin(self, body)(image)


@dataclass(frozen=True)
class NormaliseWithin(Intensity):
    """Normalises the channels of an image whose `body` is known. None: it is the whole image."""

    schemes: NormaliseChannels
    body: torch.Tensor | None

    @override
    def __call__(self, image: torch.Tensor) -> torch.Tensor:
        body = self.body
        for values, scheme in zip(image, self.schemes.channels, strict=True):
            if isinstance(scheme, ClipAndScale):
                values.clamp_(scheme.low, scheme.high).sub_(scheme.mean)
                values.div_(max(scheme.std, _LEAST_DIVISOR))
            elif scheme == "masked_z_score" and body is not None:
                values[body] = _z_score(values[body])
            elif scheme in ("z_score", "masked_z_score"):
                _z_score(values)
            elif scheme == "range":
                values.sub_(values.amin())
                values.div_(values.amax().clamp(min=_LEAST_DIVISOR))
            elif scheme == "bytes":
                _require_bytes(values)
                values.div_(_BYTE)
        return image


def _z_score(values: torch.Tensor) -> torch.Tensor:
    std, mean = torch.std_mean(values, correction=0)
    return values.sub_(mean).div_(std.clamp(min=_LEAST_DIVISOR))


def _require_bytes(values: torch.Tensor) -> None:
    low, high = torch.stack(torch.aminmax(values)).tolist()
    if low < 0 or high > _BYTE:
        raise ScanError(
            f"the model takes colours from 0 to {_BYTE}, and these run from {low:g} to {high:g}"
        )


def body_of(image: torch.Tensor) -> torch.Tensor | None:
    """Return all but the zeros that reach the image's border. None if that is all or nothing."""
    zeros = (image == 0).all(0).cpu().numpy()
    if zeros.all() or not zeros.any():
        return None
    parts = cc3d.connected_components(np.pad(zeros, 1, constant_values=True), connectivity=6)
    return torch.from_numpy(parts[1:-1, 1:-1, 1:-1] != parts[0, 0, 0]).to(image.device)
