"""The classification engine: images in, a label and probabilities for each out."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from monai_triton.core.contract import Limits, check_affine
from monai_triton.core.errors import ScanError
from monai_triton.core.report import Report
from monai_triton_server.engine import memory
from monai_triton_server.engine.geometry.preprocess import Preprocessor
from monai_triton_server.engine.scores import require_finite
from monai_triton_server.engine.tiling.windows import Network
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.steps import PRED_KEY, build_step
from monai_triton_server.plan.stored import PipelineSpec


class Classifier:
    def __init__(
        self, spec: PipelineSpec, device: torch.device, limits: Limits | None = None
    ) -> None:
        self.spec = spec
        self._device, self._limits = device, limits or Limits()
        self._pre = Preprocessor(spec, fused=False)
        # The label is always the likeliest class, so the chain's own discretising is not run.
        self._post = [build_step(s) for s in spec.postprocessing if s["_target_"] != "AsDiscreted"]

    @torch.inference_mode()
    def prepare(self, image: torch.Tensor, affine: NDArray[np.float64]) -> torch.Tensor:
        """The network's input for one channels-first image."""
        check_affine(affine)
        if self.spec.spacing_mm and image.ndim == 4:
            self._limits.check_resampled(image.shape, affine, self.spec.spacing_mm)
        image = memory.to_device(image, self._device)
        if not image.isfinite().all():
            raise ScanError("the image holds NaN or infinite values", "not_finite")
        prepared = self._pre(image, Grid(tuple(image.shape[1:]), affine), None)
        if prepared is None:
            raise ScanError(
                "the image is blank: cropping it to its foreground leaves nothing", "blank"
            )
        return prepared.image.as_tensor().float()

    @torch.inference_mode()
    def __call__(self, inputs: Sequence[torch.Tensor], network: Network) -> list[Report]:
        """`inputs` come from `prepare`, and have one shape."""
        return [self.read(scores) for scores in self.scores(inputs, network)]

    @torch.inference_mode()
    def scores(self, inputs: Sequence[torch.Tensor], network: Network) -> torch.Tensor:
        return network(torch.stack(list(inputs))).cpu()

    @torch.inference_mode()
    def read(self, scores: torch.Tensor) -> Report:
        """One image's label and probabilities."""
        require_finite(scores)
        for step in self._post:
            scores = step({PRED_KEY: scores})[PRED_KEY]
        if not self._post:
            scores = scores.softmax(0) if len(scores) > 1 else scores.sigmoid()
        shares = scores.tolist() if len(scores) > 1 else [1 - scores.item(), scores.item()]
        names = [label.name for label in self.spec.labels]
        return {
            "label": names[int(np.argmax(shares))],
            "probabilities": dict(zip(names, shares, strict=True)),
        }
