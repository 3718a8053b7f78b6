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
from monai_triton_server.engine.geometry.earlier_labels import EarlierLabels
from monai_triton_server.engine.mask import vicinity
from monai_triton_server.engine.mask.ensemble import MemberScores, mean_slabs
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
    scores: MemberScores | None = None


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
        # A member's scores are too large to keep.
        self.done[key(replace(wanted, as_member=False))] = replace(result, scores=None)
        return result

    def _earlier(self, plan: Plan, networks: Sequence[Network], timer: StageTimer) -> _Earlier:
        """Run each stage as a request of its own would: all its labels, in exact mode."""
        timer.lap("pre")
        works = [stage.plan.work for stage in plan.stages]
        *observers, last = shares_of(timer.observer, [*works, plan.work - sum(works)])
        remaining, earlier, windows = iter(networks), [], 0
        for stage, observer in zip(plan.stages, observers, strict=True):
            count = sum(len(each.networks) for each in stage.plan.chain)
            wanted = Wanted("exact", stage.plan.keep_largest, as_member=stage.averaged)
            own = StageTimer(observer, self.scan.device)
            its = [*itertools.islice(remaining, count)]
            result = self.result(stage.plan, its, wanted, own)
            if result.not_found and stage.whole_if_lost:
                whole = replace(stage.plan, stages=(), identity=f"{stage.plan.identity} uncropped")
                check_room(whole, self.grid, self.limits, memory.device_bytes(self.scan.device))
                result = self.result(whole, its, wanted, own)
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
        each = (
            EarlierLabels(crop(r.mask.values, box), s.channels) for s, r in earlier if s.channels
        )
        own = replace(wanted, as_member=True) if plan.members > 1 else wanted
        run = ScanRun(plan, timer, own, next(each, None))
        mask = run.mask(networks, crop(self.scan, box), grid)
        shares = run.probabilities
        shares = None if shares is None else vicinity.pasted(shares, box, self.grid.shape)
        if plan.is_cropped:
            whole = vicinity.pasted(mask.values, box, self.grid.shape)
            mask = replace(mask, values=whole, grid=self.grid)
        if plan.members > 1:
            members = [scores for scores in (run.scores, *(r.scores for _, r in earlier)) if scores]
            mask, shares = self._averaged(plan, members, wanted, timer)
        mask = _finished(plan, mask, earlier, filtering=wanted.keep_largest)
        seen, scores = box if plan.is_cropped else None, run.scores if wanted.as_member else None
        return StageResult(mask, run.mode, run.warnings, shares, seen, scores=scores)

    def _averaged(
        self, plan: Plan, members: Sequence[MemberScores], wanted: Wanted, timer: StageTimer
    ) -> tuple[Mask, torch.Tensor | None]:
        """Return the labels of the members' mean probabilities, and the probabilities that are wanted."""
        (part,), shape = plan.parts, self.grid.shape
        assert part.decode.streamed and len(members) == plan.members
        sums = [part.probabilities.classes[each] for each in wanted.maps_of if part.probabilities]
        mask = Mask.empty(plan, self.grid, self.scan.device)
        maps = self.scan.new_empty((len(sums), *shape), dtype=torch.float16)
        slabs, window = mean_slabs(members, part.classes, self.scan), part.tiling.window or shape
        for first, mean in timer.follow_slabs(slabs, shape, window, part.classes * len(members)):
            rows = slice(first, first + mean.shape[1])
            # A region is painted where its score is positive, and needs over one half.
            scores = mean if part.decode.has_argmax else mean - 0.5
            mask.values[:, rows] = part.decode.streamed.choice(scores)
            for target, classes in zip(maps, sums, strict=True):
                target[rows] = sum(mean[number] for number in classes)
        return mask, maps if sums else None


def _finished(plan: Plan, mask: Mask, earlier: _Earlier, *, filtering: bool) -> Mask:
    mask = cleaned(mask, [op for op in plan.cleanup if op.on_scan_grid])
    for stage, result in earlier:
        if stage.confine:
            vicinity.confine(mask, result.mask, stage.confine)
    for op in plan.finish if filtering else ():
        mask = keep_largest(op, mask, plan)
    return mask
