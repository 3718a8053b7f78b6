"""From the scan to the network's input, fused where the chain allows and stock where not."""

from dataclasses import dataclass, field
from typing import Any

import torch
from monai.data import MetaTensor
from monai.transforms import InvertibleTransform, MapTransform, Transform

from monai_triton_server.engine.geometry.resample import resample_into
from monai_triton_server.plan.grid import Grid, Sampling
from monai_triton_server.plan.steps import IMAGE_KEY, build_step
from monai_triton_server.plan.stored import PipelineSpec, Step, arguments

# The arguments that the fused pass covers: with any value (None), or with one value.
_FUSABLE: dict[str, dict[str, Any]] = {
    "Orientationd": {"axcodes": None},
    "Spacingd": {
        "pixdim": None,
        "dtype": None,
        "mode": "bilinear",
        "padding_mode": "border",
        "align_corners": False,
        "diagonal": False,
    },
    "ScaleIntensityRanged": dict.fromkeys(("a_min", "a_max", "b_min", "b_max", "clip")),
}


@dataclass(frozen=True)
class Route:
    """The fused pass's way from one scan to the network's grid, and back."""

    oriented: Grid  # the scan's, with its axes in the network's order
    grid: Grid
    forward: Sampling
    back: Sampling


class FusedResample(Transform):
    """`Orientation`, `Spacing` and `ScaleIntensityRange`, each optional, in one float32 pass."""

    def __init__(self, spec: PipelineSpec) -> None:
        self._spacing_mm = spec.spacing_mm
        self._steps: dict[str, dict[str, Any]] = {}
        for target in _FUSABLE:
            for step in spec.preprocessing[len(self) : len(self) + 1]:
                if step["_target_"] == target and self._covers(step):
                    self._steps[target] = arguments(step)

    def __len__(self) -> int:
        """How many steps at the start of the chain this stands for."""
        return len(self._steps)

    def _covers(self, step: Step) -> bool:
        allowed, given = _FUSABLE[step["_target_"]], arguments(step)
        if any(k not in allowed or allowed[k] not in (None, v) for k, v in given.items()):
            return False
        if step["_target_"] == "ScaleIntensityRanged":
            ends = [given.get(name) for name in ("a_min", "a_max", "b_min", "b_max")]
            return None not in ends and ends[0] != ends[1]
        return step["_target_"] != "Spacingd" or self._spacing_mm is not None

    def route(self, scan: Grid) -> Route | None:
        grid = scan
        if "Orientationd" in self._steps:
            grid = grid.reoriented(self._steps["Orientationd"]["axcodes"])
        oriented = grid
        if "Spacingd" in self._steps and self._spacing_mm:
            grid = grid.respaced(self._spacing_mm)
        forward, back = Sampling.between(scan, grid), Sampling.between(grid, scan)
        return Route(oriented, grid, forward, back) if forward and back else None

    def __call__(self, data: tuple[torch.Tensor, Route]) -> torch.Tensor:
        scan, route = data
        # Always a new tensor: the caller's must survive the in-place steps that follow.
        image = torch.empty((len(scan), *route.grid.shape), device=scan.device)
        resample_into(image, scan, route.forward)
        if scale := self._steps.get("ScaleIntensityRanged"):
            low, high = scale["b_min"], scale["b_max"]
            image.sub_(scale["a_min"]).div_(scale["a_max"] - scale["a_min"])
            if (low, high) != (0, 1):
                image.mul_(high - low).add_(low)
            if scale.get("clip"):
                image.clamp_(low, high)
        return image


@dataclass
class Prepared:
    """The network's input, and what it takes to undo the way there."""

    image: MetaTensor
    route: Route | None
    stock: list[MapTransform] = field(default_factory=list)  # the invertible steps after `route`


class Preprocessor:
    def __init__(self, spec: PipelineSpec, *, fused: bool = True) -> None:
        self._stock = [build_step(step) for step in spec.preprocessing]
        self._fused = FusedResample(spec) if fused else None

    def route(self, scan: Grid) -> Route | None:
        return self._fused.route(scan) if self._fused is not None else None

    def stock_steps(self, route: Route | None) -> list[MapTransform]:
        return self._stock[len(self._fused or ()) :] if route else self._stock

    def invertible_steps(self, route: Route | None) -> list[MapTransform]:
        return [s for s in self.stock_steps(route) if isinstance(s, InvertibleTransform)]

    def __call__(self, scan: torch.Tensor, grid: Grid, route: Route | None) -> Prepared | None:
        """None if a crop leaves nothing, as it does of a scan of air."""
        if route and self._fused is not None:
            image, grid = self._fused((scan, route)), route.grid
        else:
            image = scan.clone()
        data: Any = {IMAGE_KEY: MetaTensor(image, affine=torch.from_numpy(grid.affine.copy()))}
        for step in self.stock_steps(route):
            data = step(data)
            if data[IMAGE_KEY].numel() == 0:
                return None
        return Prepared(data[IMAGE_KEY], route, self.invertible_steps(route))
