"""From slabs of scores to a mask, in the bundle's own order of steps."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose, MapTransform

from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.geometry.preprocess import Prepared, Route
from monai_triton_server.engine.geometry.resample import resample
from monai_triton_server.engine.mask.labels import Region, labelled_box
from monai_triton_server.engine.mask.restore import FusedRestore
from monai_triton_server.engine.tiling.blend import Slab
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.steps import IMAGE_KEY, PRED_KEY, SCAN_KEY, build_step
from monai_triton_server.plan.stored import PipelineSpec, SpecError, Step, arguments

KEEP_LARGEST = "KeepLargestConnectedComponentd"
_POINTWISE = ("Activationsd", "AsDiscreted", "LookupRegionsd", "CastToTyped")
_CHUNK_VALUES = 2**24


def _switches(step: Step) -> set[str]:
    """The arguments that are in effect."""
    return {name for name, value in arguments(step).items() if value not in (None, False)}


def is_argmax(step: Step) -> bool:
    return step["_target_"] == "AsDiscreted" and arguments(step) == {"argmax": True}


def _is_activation(step: Step) -> bool:
    return step["_target_"] == "Activationsd" and _switches(step) in ({"softmax"}, {"sigmoid"})


def _is_nearest(invert: Step) -> bool:
    return bool(arguments(invert).get("nearest_interp", True))


class Postprocessor:
    def __init__(self, spec: PipelineSpec, *, fused: bool = True) -> None:
        self.spec = spec
        self.fused = fused
        self.steps = [
            (step, build_step(step, **_inverting([]) if step.get("_target_") == "Invertd" else {}))
            for step in spec.postprocessing
        ]
        self.filters_itself = any(step["_target_"] == KEEP_LARGEST for step, _ in self.steps)
        self.dtype = torch.int16 if spec.wide_labels else torch.uint8

    def restored_steps(self, route: Route | None, stock: Sequence[MapTransform]) -> int:
        """How many steps at the start of the chain `FusedRestore` can stand for."""
        steps = self.spec.postprocessing
        skip = 1 if steps and _is_activation(steps[0]) else 0
        if not route or stock or len(steps) < skip + 2 or self.spec.network.out_channels < 2:
            return 0
        invert, discretise = steps[skip : skip + 2]
        linear = invert["_target_"] == "Invertd" and not _is_nearest(invert)
        return skip + 2 if linear and is_argmax(discretise) else 0

    def pointwise_steps(self) -> list[tuple[Step, MapTransform]]:
        return list(itertools.takewhile(lambda s: s[0]["_target_"] in _POINTWISE, self.steps))


def _inverting(stock: Sequence[MapTransform]) -> dict[str, Any]:
    return {"transform": Compose(list(stock)), "orig_keys": IMAGE_KEY}


class MaskBuilder:
    """One scan's way through the chain: `add` each slab, then `finish`."""

    def __init__(self, chain: Postprocessor, prepared: Prepared, scan: Grid, axis: int) -> None:
        self._chain = chain
        self._prepared = prepared
        self._scan = scan
        self._dim = 1 + axis
        self._restore = None
        self._collected: torch.Tensor | None = None
        self.removed_ml: dict[tuple[int, int], float] = defaultdict(float)  # by channel and value
        self._done = chain.restored_steps(prepared.route, prepared.stock)
        if self._done and prepared.route:
            activation = _switches(chain.steps[0][0]).pop() if self._done == 3 else None
            mask = torch.zeros((1, *scan.shape), dtype=chain.dtype, device=prepared.image.device)
            self._restore = FusedRestore(prepared.route.back, axis, activation, mask)
        else:
            self._done = len(chain.pointwise_steps())

    @property
    def needs_slabs(self) -> bool:
        return self._restore is not None

    def add(self, slab: Slab) -> None:
        if self._restore:
            self._restore(slab)
            return
        first, scores = slab
        box = [slice(None)] * 3
        box[self._dim - 1] = slice(first, first + scores.shape[self._dim])
        self.add_box(tuple(box), scores)

    def add_box(self, box: Box, scores: torch.Tensor) -> None:
        rows = max(_CHUNK_VALUES * scores.shape[1] // scores.numel(), 1)
        for first in range(0, scores.shape[1], rows):
            values = self._pointwise(scores[:, first : first + rows])
            if self._collected is None:
                self._collected = values.new_empty((len(values), *self._prepared.image.shape[1:]))
            crop(self._collected, box)[:, first : first + rows].copy_(values)

    def _pointwise(self, values: torch.Tensor) -> torch.Tensor:
        steps = self._chain.pointwise_steps()
        for index, (step, transform) in enumerate(steps):
            ranked_next = any(is_argmax(following) for following, _ in steps[index + 1 : index + 2])
            if self._chain.fused and is_argmax(step):
                values = values.max(0, keepdim=True).indices.float()  # far faster than argmax
            elif not (self._chain.fused and ranked_next and _switches(step) == {"softmax"}):
                values = _plain(transform({PRED_KEY: values})[PRED_KEY])
        return values

    def finish(self, *, keep_largest: bool) -> torch.Tensor:
        if self._restore:
            values, affine = self._restore.result, self._scan.affine
        else:
            assert self._collected is not None
            values, affine = self._collected, self._prepared.image.affine.numpy()
            self._collected = None
        for step, transform in self._chain.steps[self._done :]:
            if step["_target_"] == "Invertd":
                values, affine = self._invert(step, values)
            elif step["_target_"] == KEEP_LARGEST:
                if keep_largest:
                    values = self._filter(step, transform, values, Grid(values.shape[1:], affine))
            else:
                blank = values.new_zeros(()).expand(1, *self._scan.shape)
                data = {
                    PRED_KEY: MetaTensor(values.float(), affine=torch.tensor(affine)),
                    SCAN_KEY: MetaTensor(blank, affine=torch.tensor(self._scan.affine)),
                    IMAGE_KEY: self._prepared.image,
                }
                pred = transform(data)[PRED_KEY]
                values, affine = (
                    _plain(pred),
                    pred.affine.numpy() if hasattr(pred, "affine") else affine,
                )
        self._check(values, affine)
        return self._as_labels(values).contiguous()

    def _as_labels(self, values: torch.Tensor) -> torch.Tensor:
        # Some bundles interpolate label values, which leaves fractions.
        return (values.round_() if values.is_floating_point() else values).to(self._chain.dtype)

    def _invert(self, step: Step, values: torch.Tensor) -> tuple[torch.Tensor, Any]:
        image, route, stock = self._prepared.image, self._prepared.route, self._prepared.stock
        affine = image.affine.numpy()
        if stock:
            invert = build_step(step, **_inverting(stock), device=values.device)
            pred = invert({PRED_KEY: MetaTensor(values.float()), IMAGE_KEY: image})[PRED_KEY]
            values, affine = _plain(pred), pred.affine.numpy()
        if route:
            _require_grid(values, affine, route.grid)
            back = (
                route.back.nearest(route.grid, route.oriented) if _is_nearest(step) else route.back
            )
            values, affine = resample(values.float(), back), self._scan.affine
        return values, affine

    def _filter(
        self, step: Step, stock: MapTransform, values: torch.Tensor, grid: Grid
    ) -> torch.Tensor:
        values = self._as_labels(values)
        labels = self._chain.spec.labels
        before = [(values[label.channel] == label.value).count_nonzero() for label in labels]
        given = arguments(step)
        if self._chain.fused and len(values) == 1 and set(given) <= {"applied_labels"}:
            # MONAI's own would copy the volume to the host.
            wanted, box = given.get("applied_labels"), labelled_box(values[0])
            for value in np.atleast_1d(wanted or [label.value for label in labels]).tolist():
                if region := Region.find(values[0], value, box):
                    region.keep_largest(values[0])
        else:
            values = _plain(stock({PRED_KEY: values})[PRED_KEY])
        for label, count in zip(labels, before, strict=True):
            removed = int(count - (values[label.channel] == label.value).count_nonzero())
            self.removed_ml[label.channel, label.value] += removed * grid.voxel_ml
        return values

    def _check(self, values: torch.Tensor, affine: Any) -> None:
        spec = self._chain.spec
        if len(values) != spec.mask_channels:
            raise SpecError(
                f"the post-transforms give {len(values)} channels, but the labels need "
                f"{spec.mask_channels}"
            )
        if values.is_floating_point():
            low, high = torch.stack(torch.aminmax(values)).cpu().tolist()
            if not -0.5 < low <= high < max(label.value for label in spec.labels) + 0.5:
                raise SpecError(
                    f"the post-transforms give values from {low:g} to {high:g}, which are no labels"
                )
        _require_grid(
            values, affine, Grid(spec.mask_shape, affine) if spec.mask_shape else self._scan
        )


def _require_grid(values: torch.Tensor, affine: Any, grid: Grid) -> None:
    """MONAI only warns when it skips an inversion, and a mirrored mask has the right shape."""
    drift = np.linalg.solve(grid.affine, affine)[:3] - np.eye(4)[:3]
    if values.shape[1:] != grid.shape or (abs(drift) @ (*grid.shape, 1)).max() > 0.5:
        raise SpecError("the post-transforms do not bring the mask back to the scan's grid")


def _plain(values: torch.Tensor) -> torch.Tensor:
    return values.as_tensor() if isinstance(values, MetaTensor) else values
