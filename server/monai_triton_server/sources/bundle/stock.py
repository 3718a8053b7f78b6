"""A bundle as stock MONAI runs it, array in and mask out: the reference for all comparisons."""

import contextlib
import time
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import MapTransform, ResampleToMatch
from numpy.typing import NDArray

from monai_triton_server.plan.ops.monai_step import NEVER_INVERTED
from monai_triton_server.sources.bundle.chains import FILE_STEPS, image_key, step_name
from monai_triton_server.sources.bundle.config import Bundle, Config, explained


class HiddenFromInvertd(MapTransform):
    """Runs a transform, and takes its record off the image so that it is not inverted."""

    def __init__(self, transform: MapTransform) -> None:
        super().__init__(transform.keys, allow_missing_keys=True)
        self._transform = transform

    def __call__(self, data: Mapping[Hashable, MetaTensor]) -> dict[Hashable, MetaTensor]:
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
    def __init__(self, bundle: Bundle, network: torch.nn.Module, device: str = "cpu") -> None:
        """Only the network and its inferer run on `device`; the transforms stay on the CPU."""
        self._key = image_key(bundle)
        self._network = network.to(device)
        self._device = device
        self.seconds: dict[str, float] = {}
        parser = bundle.parser(_as_written)
        parser["inferer"] = {k: v for k, v in parser["inferer"].items() if k != "device"}
        with explained("stock MONAI cannot build the bundle"):
            self._pre, self._inferer, self._post = (
                parser.get_parsed_content(key)
                for key in ("preprocessing", "inferer", "postprocessing")
            )

    @contextlib.contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        with torch.no_grad():
            yield
        self.seconds[stage] = time.perf_counter() - started

    def _infer(self, voxels: NDArray[Any], affine: NDArray[np.float64]) -> dict[str, Any]:
        with self._timed("pre"):
            tensor = torch.from_numpy(voxels.astype(np.float32, copy=False))
            data: dict[str, Any] = self._pre(
                {self._key: MetaTensor(tensor, affine=torch.tensor(affine))}
            )
        with self._timed("network"), torch.autocast("cuda", enabled=self._device != "cpu"):
            scores = self._inferer(data[self._key][None].to(self._device), self._network)
            data["pred"] = MetaTensor(scores[0].float().cpu()).copy_meta_from(data[self._key])
        return data

    def scores(self, voxels: NDArray[Any], affine: NDArray[np.float64]) -> torch.Tensor:
        """The network's output for a channels-first image, before any post-transform."""
        return torch.as_tensor(self._infer(voxels, affine)["pred"].as_tensor())

    def predict(self, voxels: NDArray[Any], affine: NDArray[np.float64]) -> torch.Tensor:
        """What the bundle would save."""
        data = self._infer(voxels, affine)
        with self._timed("post"):
            pred: torch.Tensor = self._post(data)["pred"]
        return pred

    def mask(self, voxels: NDArray[Any], affine: NDArray[np.float64]) -> NDArray[np.int16]:
        """The labels on the scan's grid, channels first, also where the bundle leaves them off it."""
        pred = self.predict(voxels, affine)
        moved = isinstance(pred, MetaTensor) and not np.allclose(pred.affine, affine, atol=1e-2)
        if moved or pred.shape[1:] != voxels.shape[1:]:
            scan = MetaTensor(torch.zeros(1, *voxels.shape[1:]), affine=torch.tensor(affine))
            pred = ResampleToMatch(mode="nearest", padding_mode="zeros")(pred, scan)
        return np.asarray(np.rint(np.asarray(pred)), np.int16)
