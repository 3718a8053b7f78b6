"""A plan with its earlier stages. Between the stages there are only masks, boxes and grids."""

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace

import torch

from monai_triton.core.contract import Limits
from monai_triton.core.report import Mode, ReportWarning
from monai_triton.core.summary import some
from monai_triton_server.engine import memory
from monai_triton_server.engine.geometry.boxes import Box, crop
from monai_triton_server.engine.mask import vicinity
from monai_triton_server.engine.mask.ensemble import chosen_from
from monai_triton_server.engine.mask.operations import cleaned, keep_largest
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.engine.observer import StageTimer, shares_of
from monai_triton_server.engine.run import ScanRun, Wanted
from monai_triton_server.engine.scores import Network
from monai_triton_server.plan.estimate import check_room
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.plan import EarlierStage, Plan


@dataclass(frozen=True)
class StageResult:
    """A plan's finished mask on the scan's grid. Later stages and other models only read it."""

    mask: Mask
    mode: Mode = "exact"
    warnings: Sequence[ReportWarning] = ()
    probabilities: torch.Tensor | None = None
    box: Box | None = None  # that the plan's parts have seen, if that is a crop
    not_found: str | None = None  # what an earlier stage did not find, so that no part has run


Results = dict[Hashable, StageResult]
_Earlier = Sequence[tuple[EarlierStage, StageResult]]


@dataclass(frozen=True)
class ChainRun:
    """Runs plans on one scan. What is `done` already, perhaps for another model, does not run again."""

    scan: torch.Tensor
    grid: Grid
    limits: Limits
    done: Results = field(default_factory=dict)

    def result(
        self, plan: Plan, networks: Sequence[Network], wanted: Wanted, timer: StageTimer
    ) -> StageResult:
        """Return the plan's result. `networks` has a callable for each network of its chain."""

        def key(of: Wanted) -> Hashable:  # an array with no affine gets one that suits each model
            return plan.identity, self.grid.affine.tobytes(), of

        if known := self.done.get(key(wanted)):
            return known
        earlier = self._earlier(plan, networks[len(plan.networks) :], timer) if plan.stages else []
        result = self._own(plan, networks[: len(plan.networks)], wanted, timer, earlier)
        if wanted.every_class:  # those are too large to keep
            self.done[key(replace(wanted, every_class=False))] = replace(result, probabilities=None)
        else:
            self.done[key(wanted)] = result
        return result

    def _earlier(self, plan: Plan, networks: Sequence[Network], timer: StageTimer) -> _Earlier:
        """Run each stage as a request of its own would: all its labels, in exact mode."""
        timer.lap("pre")
        works = [stage.plan.work for stage in plan.stages]
        *observers, last = shares_of(timer.observer, [*works, plan.work - sum(works)])
        remaining, earlier, windows = iter(networks), [], 0
        for stage, observer in zip(plan.stages, observers, strict=True):
            count = sum(len(each.networks) for each in stage.plan.chain)
            wanted = Wanted("exact", stage.plan.keep_largest, every_class=stage.averaged)
            own = StageTimer(observer, self.scan.device)
            result = self.result(stage.plan, [*itertools.islice(remaining, count)], wanted, own)
            earlier.append((stage, result))
            own.lap("post")
            windows += own.windows_done
        timer.go_on(last, windows)
        return earlier

    def _own(
        self,
        plan: Plan,
        networks: Sequence[Network],
        wanted: Wanted,
        timer: StageTimer,
        earlier: _Earlier,
    ) -> StageResult:
        box, grid, device = tuple(slice(0, n) for n in self.grid.shape), self.grid, self.scan.device
        for stage, result in earlier:
            if stage.crop:
                if not (found := vicinity.box_around(result.mask, stage.crop)):
                    names = some([label.name for label in stage.crop.labels], 6)
                    missing = result.not_found or f"{stage.name} found no {names}"
                    return StageResult(Mask.empty(plan, grid, device), not_found=missing)
                box, grid = found, grid.boxed([(side.start, side.stop) for side in found])
                room, maps = memory.device_bytes(device), len(wanted.maps_of)
                check_room(plan, self.grid, self.limits, room, maps, wanted.mode, grid)
        run = ScanRun(
            plan, timer, replace(wanted, every_class=True) if plan.members > 1 else wanted
        )
        mask = run.mask(networks, crop(self.scan, box), grid)
        shares = run.probabilities
        shares = None if shares is None else vicinity.pasted(shares, box, self.grid.shape)
        if plan.is_cropped:
            whole = vicinity.pasted(mask.values, box, self.grid.shape)
            mask = replace(mask, values=whole, grid=self.grid)
        if plan.members > 1:
            assert shares is not None
            mask, shares = self._averaged(plan, shares, earlier, wanted)
        mask = _finished(plan, mask, earlier, filtering=wanted.keep_largest)
        return StageResult(mask, run.mode, run.warnings, shares, box if plan.is_cropped else None)

    def _averaged(
        self, plan: Plan, total: torch.Tensor, earlier: _Earlier, wanted: Wanted
    ) -> tuple[Mask, torch.Tensor | None]:
        """Return the labels of the members' mean probabilities, and those that are wanted."""
        for stage, result in earlier:
            if stage.averaged and result.probabilities is not None:
                total += result.probabilities
        mean, (part,) = total.div_(plan.members), plan.parts
        assert part.decode.streamed
        mask = Mask(chosen_from(mean, part.decode.streamed.choice), self.grid).as_labels(plan)
        if wanted.every_class or not (wanted.maps_of and part.probabilities):
            return mask, mean if wanted.every_class else None
        sums = (list(part.probabilities.classes[label]) for label in wanted.maps_of)
        return mask, torch.stack([mean[classes].sum(0).half() for classes in sums])


def _finished(plan: Plan, mask: Mask, earlier: _Earlier, *, filtering: bool) -> Mask:
    mask = cleaned(mask, [op for op in plan.cleanup if op.on_scan_grid])
    for stage, result in earlier:
        if stage.confine:
            vicinity.confine(mask, result.mask, stage.confine)
    for op in plan.finish if filtering else ():
        mask = keep_largest(op, mask, plan)
    return mask
