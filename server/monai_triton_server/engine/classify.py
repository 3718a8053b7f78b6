"""Run a classification plan: each image gets a label and its classes' probabilities."""

from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from monai_triton.core.contract import Limits, check_affine
from monai_triton.core.errors import ScanError
from monai_triton.core.geometry import Affine
from monai_triton_server.engine import memory
from monai_triton_server.engine.geometry.prepare import prepare
from monai_triton_server.engine.scores import require_finite
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.plan import Plan


class ClassifiedImage(NamedTuple):
    """An image's likeliest class, and the probability of each class."""

    label: str
    probabilities: dict[str, float]


@dataclass(frozen=True)
class Classifier:
    """The steps before and after a classifier's network. The caller runs the network in batches."""

    plan: Plan
    device: torch.device
    limits: Limits = field(default_factory=Limits)

    @torch.inference_mode()
    def prepare(self, image: torch.Tensor, affine: Affine) -> torch.Tensor:
        """Return the network's input for one channels-first image."""
        check_affine(affine)
        if self.plan.spacing_mm and image.ndim == 4:
            self.limits.check_resampled(image.shape, affine, self.plan.spacing_mm)
        image = memory.to_device(image, self.device)
        if not self.plan.fills_nan and not image.isfinite().all():
            raise ScanError("the image holds NaN or infinite values", "not_finite")
        prepared = prepare(self.plan.parts[0].prepare, image, Grid(tuple(image.shape[1:]), affine))
        if prepared is None:
            raise ScanError(
                "the image is blank: cropping it to its foreground leaves nothing", "blank"
            )
        return prepared.image

    @torch.inference_mode()
    def read(self, scores: torch.Tensor) -> ClassifiedImage:
        """Return the class and the probabilities for one image's scores."""
        require_finite(scores)
        ops = self.plan.parts[0].decode.per_voxel
        for op in ops:
            scores = op(scores)
        if not ops:
            scores = scores.softmax(0) if len(scores) > 1 else scores.sigmoid()
        shares = scores.tolist() if len(scores) > 1 else [1 - scores.item(), scores.item()]
        names = [label.name for label in self.plan.labels]
        likeliest = names[shares.index(max(shares))]
        return ClassifiedImage(likeliest, dict(zip(names, shares, strict=True)))
