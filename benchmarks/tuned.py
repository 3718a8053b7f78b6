"""A bundle as an expert would tune MONAI to run it. Its mask is no longer quite the bundle's."""

import itertools
import time

import torch
from monai.data import MetaTensor
from monai.transforms import Invertd, Spacingd

from benchmarks.stock import StockBundle, Voxels
from monai_triton.core.geometry import Affine

_BATCHES = (1, 2, 4, 8, 16)
_LAYOUTS = (torch.contiguous_format, torch.channels_last_3d)


class TunedBundle(StockBundle):
    """All on the device, in float32 and inference mode. It inverts labels, in place of scores."""

    def tune(self, voxels: Voxels, affine: Affine) -> str:
        """Take the batch size and the layout that are fastest on this scan, and name them."""
        for step in self._pre.flatten().transforms:
            if isinstance(step, Spacingd):
                step.dtype = (torch.float32,) * len(step.dtype)
        seconds = {}
        for choice in itertools.product(_BATCHES, _LAYOUTS):
            self._take(*choice)
            started = time.perf_counter()
            self.predict(voxels, affine)
            seconds[choice] = time.perf_counter() - started
        batch, layout = min(seconds, key=seconds.__getitem__)
        self._take(batch, layout)
        return f"batches of {batch}, and the layout `{layout}`"

    def _take(self, batch: int, layout: torch.memory_format) -> None:
        self._inferer.sw_batch_size = batch
        self._network.to(memory_format=layout)  # type: ignore[call-overload]

    @torch.inference_mode()
    def predict(self, voxels: Voxels, affine: Affine) -> torch.Tensor:
        """The labels, on the scan's grid."""
        with self._timed("pre"):
            tensor = torch.from_numpy(voxels).to(self._device, torch.float32)
            data = self._pre({self._key: MetaTensor(tensor, affine=torch.tensor(affine))})
        with self._timed("network"), torch.autocast("cuda", enabled=self._device != "cpu"):
            scores = self._inferer(data[self._key].as_tensor()[None], self._network)[0]
        with self._timed("post"):
            labels = scores.max(0, keepdim=True).indices.float()  # far faster than an argmax
            data["pred"] = MetaTensor(labels).copy_meta_from(data[self._key])
            invert = Invertd("pred", self._pre, self._key, nearest_interp=True)
            pred: torch.Tensor = invert(data)["pred"].byte().cpu()
        return pred
