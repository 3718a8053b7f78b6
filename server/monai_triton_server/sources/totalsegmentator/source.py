"""One of TotalSegmentator's tasks as a `Source`: nnU-Net models, on a grid that they share."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.plan import stored
from monai_triton_server.plan.ops.resizing import ResizeByCentres, WholeNumbers
from monai_triton_server.sources.axis_order import TAKES_NO_ORDER, orientation_step
from monai_triton_server.sources.base import (
    Description,
    Recipe,
    Source,
    SourceOptions,
    StageSource,
    TrainedModel,
)
from monai_triton_server.sources.nnunet import steps
from monai_triton_server.sources.nnunet.model import NnunetModel
from monai_triton_server.sources.totalsegmentator import weights
from monai_triton_server.sources.totalsegmentator.reference import TaskReference
from monai_triton_server.sources.totalsegmentator.tasks import TaskLabels, TotalSegmentatorTask

_CREDIT = (
    "TotalSegmentator is the work of Wasserthal et al., University Hospital Basel, on nnU-Net by "
    "Isensee et al. Please cite both: https://github.com/wasserth/TotalSegmentator"
)


class TotalSegmentatorSource(Source):
    """A task, and the task that runs before it, if any."""

    recipe = Recipe(on_demand=True)  # a user adds many tasks, and runs few at a time

    def __init__(self, task: TotalSegmentatorTask, scratch: Path) -> None:
        self._task, self._scratch, self.name = task, scratch, task.name
        self._step = task.step
        self._earlier = TotalSegmentatorSource(task.chain[1], scratch) if task.chain[1:] else None

    def select(self, selection: SourceOptions, say: Say) -> None:
        """Find or download the parts, whose plans are needed to describe the task."""
        other_folds = selection.folds not in (None, self._task.folds)
        if selection.configuration or selection.weights_key or other_folds:
            raise MonaiTritonError(
                f"{self.name} has one configuration, and runs the folds that TotalSegmentator runs"
            )
        say(_CREDIT)
        say(f"The licence of {self.name}: {self._task.licence}.")
        self._step = selection.step or self._step
        self._find(selection.weights, selection.weights, say)

    def _find(self, given: Path | None, near: Path | None, say: Say) -> None:
        """The parts must be in `given`. An earlier task's may be in `near`, or beside it."""
        self._models = {name: self._part(name, given, say) for name in self._task.parts}
        # All parts give as many classes as the widest, since they share a Triton model.
        self._classes = max(model.dataset.classes for model in self._models.values())
        if earlier := self._earlier:
            roots, dataset = [near, near.parent] if near else [], next(iter(earlier._task.parts))
            earlier._find(next((r for r in roots if weights.place_in(r, dataset)), None), near, say)

    def _part(self, dataset: str, given: Path | None, say: Say) -> NnunetModel:
        found = weights.trained_folder(self._task, dataset, given, say)
        model = NnunetModel(found, found.folds(self._task.folds, say), self._scratch)
        wanted, stated = len(self._task.parts[dataset]) + 1, model.dataset
        if stated.regions or stated.classes < wanted or len(stated.channel_names) > 1:
            raise stored.SpecError(f"{dataset} must take one channel and give {wanted} classes")
        return model

    @override
    def stages(self) -> Sequence[StageSource]:
        use = stored.StageUse(
            crop=_vicinity(self._task.crop),
            confine=_vicinity(self._task.confine),
            # As in TotalSegmentator. So `teeth` works in a scan too narrow to show a skull.
            whole_if_lost=len(self._task.chain) > 2,
        )
        return [StageSource(self._earlier, use)] if self._earlier else []

    @override
    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> Description:
        if axis_order:
            raise stored.SpecError(TAKES_NO_ORDER)
        task, models = self._task, list(self._models.values())
        own = [steps.NnunetSteps(model) for model in models]
        largest = max(own, key=lambda part: math.prod(part.window))
        values = {name: value for value, name in enumerate(task.labels, 1)}
        parts = [
            stored.StoredPart(
                preprocessing=tuple(part.preprocessing()),
                values=(0, *map(values.__getitem__, names), *[0] * self._classes)[: self._classes],
                inferer=None if part.window == largest.window else part.inferer(self._step),
                reduced_scout=task.is_total,
                classes=model.dataset.classes,
            )
            for part, model, names in zip(own, models, task.parts.values(), strict=True)
        ]
        shared = [orientation_step("RAS")]
        if task.crop:
            shared.append(WholeNumbers().step())
        if task.spacing_mm:
            shared.append(ResizeByCentres(spacing_mm=task.spacing_mm).step())
        folds = sum(len(model.networks) for model in models)
        spec = stored.PipelineSpec(
            input=stored.InputSpec(
                modality=task.modality,
                hounsfield=task.modality == "CT",
                typical_spacing_mm=task.spacing_mm or largest.input().typical_spacing_mm,
            ),
            preprocessing=tuple(shared),
            inferer=largest.inferer(self._step),
            network=largest.network(network_name, self._classes, folds),
            postprocessing=tuple(steps.decoding(models[0].dataset)),
            labels=tuple(stored.Label(value=value, name=name) for name, value in values.items()),
            keep_largest=keep_largest,
            parts=tuple(parts),
            cleanup=task.cleanup,
        )
        return spec, (1, *largest.window)

    def load(self, given: Path | None = None, key: str | None = None) -> TrainedModel:
        """Return each fold of each part, with the weights that `select` has loaded."""
        task, models = self._task, self._models.values()
        alone, whole = TaskReference(task, self._all_models()).runs(self._step)
        release = f" ({task.release})" if task.release else ""
        return TrainedModel(
            [_widened(fold, self._classes) for model in models for fold in model.networks],
            [file for model in models for file in model.files],
            alone,
            trained_in_half=True,
            about=stored.About(
                title=f"TotalSegmentator's task {self.name}{release}",
                citations=task.citations,
                licence=task.licence,
            ),
            chain_reference=whole,
        )

    def _all_models(self) -> dict[str, NnunetModel]:
        return self._models | (self._earlier._all_models() if self._earlier else {})


def _vicinity(taken: TaskLabels | None) -> stored.Vicinity | None:
    return stored.Vicinity(labels=taken.labels, margin_mm=taken.margin_mm) if taken else None


def _widened(network: Any, classes: int) -> Any:
    """Return a copy with more classes. The new ones repeat the background's score, so never win."""
    network = copy.deepcopy(network)
    head = network.decoder.seg_layers[-1]
    rows = torch.tensor([*range(head.out_channels), *[0] * (classes - head.out_channels)])
    head.weight, head.bias = (
        torch.nn.Parameter(p.detach()[rows]) for p in (head.weight, head.bias)
    )
    head.out_channels = classes
    return network
