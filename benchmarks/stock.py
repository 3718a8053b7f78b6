"""A bundle as stock MONAI runs it, array in and mask out: the baseline of the benchmarks."""

import contextlib
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, ResampleToMatch
from numpy.typing import NDArray

from monai_triton.core.geometry import Affine
from monai_triton_server.messages import explained
from monai_triton_server.plan.ops.monai_step import NEVER_INVERTED
from monai_triton_server.sources.bundle.config import Config, step_name
from monai_triton_server.sources.bundle.source import BundleSource

Voxels = NDArray[Any]  # channels first, of any number type
FILE_STEPS = ("LoadImaged", "EnsureChannelFirstd", "SaveImaged")


class HiddenFromInvertd(MapTransform):
    """Runs a transform, and takes its record off the image so that it is not inverted."""

    def __init__(self, transform: MapTransform) -> None:
        super().__init__(transform.keys, allow_missing_keys=True)
        self._transform = transform

    def __call__(self, data: Mapping[Hashable, MetaTensor]) -> dict[Hashable, MetaTensor]:
        """The transform's result, with the image's record of operations as it was before."""
        recorded = {key: len(data[key].applied_operations) for key in self.key_iterator(data)}
        result = dict(self._transform(data))
        for key, count in recorded.items():
            del result[key].applied_operations[count:]
        return result


def _as_written(component: Config) -> Config:
    """Without its files, and with `Invertd` doing what it did when the bundle was written."""
    if step_name(component["_target_"]) in FILE_STEPS:
        return {"_target_": "Identityd", "keys": component["keys"], "allow_missing_keys": True}
    if step_name(component["_target_"]) in NEVER_INVERTED:
        return {"_target_": f"{__name__}.HiddenFromInvertd", "transform": component}
    return component


class StockBundle:
    """Only the network and its inferer run on `device`; the transforms stay on the CPU."""

    def __init__(self, source: BundleSource, network: torch.nn.Module, device: str = "cpu") -> None:
        self._key, self._network, self._device = (
            source.parsed.before.key,
            network.to(device),
            device,
        )
        self.seconds: dict[str, float] = {}  # that each stage took in the last run
        parser = source.bundle.parser(_as_written)
        parser["inferer"] = {k: v for k, v in parser["inferer"].items() if k != "device"}
        with explained("stock MONAI cannot build the bundle"):
            chains = ("preprocessing", "inferer", "postprocessing")
            self._pre, self._inferer, self._post = map(parser.get_parsed_content, chains)

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        with torch.no_grad():
            yield
        if self._device != "cpu":
            torch.cuda.synchronize()
        self.seconds[stage] = time.perf_counter() - started

    def _infer(self, voxels: Voxels, affine: Affine) -> Config:
        with self._timed("pre"):
            tensor = torch.from_numpy(voxels.astype(np.float32, copy=False))
            data: Config = self._pre({self._key: MetaTensor(tensor, affine=torch.tensor(affine))})
        with self._timed("network"), torch.autocast("cuda", enabled=self._device != "cpu"):
            scores = self._inferer(data[self._key][None].to(self._device), self._network)
            data["pred"] = MetaTensor(scores[0].float().cpu()).copy_meta_from(data[self._key])
        return data

    def predict(self, voxels: Voxels, affine: Affine) -> torch.Tensor:
        """What the bundle would save."""
        data = self._infer(voxels, affine)
        with self._timed("post"):
            pred: torch.Tensor = self._post(data)["pred"]
        return pred

    def mask(self, voxels: Voxels, affine: Affine, *, on_scan: bool = True) -> NDArray[np.int16]:
        """The labels, channels first. With `on_scan`, resampled if they are off the scan's grid."""
        pred = self.predict(voxels, affine)
        moved = isinstance(pred, MetaTensor) and not np.allclose(pred.affine, affine, atol=1e-2)
        if on_scan and (moved or pred.shape[1:] != voxels.shape[1:]):
            scan = MetaTensor(torch.zeros(1, *voxels.shape[1:]), affine=torch.tensor(affine))
            pred = ResampleToMatch(mode="nearest", padding_mode="zeros")(pred, scan)
        return np.asarray(np.rint(np.asarray(pred)), np.int16)
