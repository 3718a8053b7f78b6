"""The trained configurations of one served model: one alone, a cascade's stages, or an ensemble's."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.plan.stored import SpecError, StageUse
from monai_triton_server.sources.base import SourceOptions
from monai_triton_server.sources.nnunet.folders import TrainedFolder, parent_of
from monai_triton_server.sources.nnunet.model import NnunetModel, is_stock
from monai_triton_server.sources.nnunet.steps import NnunetSteps

TRAINERS = "nnUNet_extTrainer"
_STEP = 0.5
_UNKNOWN_TRAINER = (
    "is not known as one of nnU-Net's trainers, so it may build another network than the plans', "
    "with weights that fit all the same. To prove it, add it where nnunetv2 is installed and finds "
    f"that class, as through {TRAINERS}. If it changes only the training, say so with --same-network"
)


@dataclass(frozen=True, eq=False)
class NnunetMember:
    """One trained configuration as it is to run, and those that run before it."""

    model: NnunetModel
    steps: NnunetSteps
    options: SourceOptions
    first_stage: "NnunetMember | None"  # whose mask it takes
    partners: tuple["NnunetMember", ...] = ()  # whose probabilities are averaged with its own

    @property
    def step(self) -> float:
        """How far its windows are apart, as a share of their side."""
        return self.options.step or _STEP

    @property
    def mirror_axes(self) -> tuple[int, ...]:
        """The axes of its network's input along which each window is mirrored."""
        return self.model.training.mirror_axes if self.options.mirror else ()

    @property
    def doubt(self) -> str | None:
        """Why its network may not be the one that its trainer builds, if it may not be."""
        trainer = self.model.training.trainer
        known = self.options.same_network or is_stock(trainer)
        return None if known else f"{trainer} {_UNKNOWN_TRAINER}"

    @property
    def stages(self) -> dict["NnunetMember", StageUse]:
        """Those that run first, and what it takes from each. A first stage may be a partner too."""
        first, values = self.first_stage, self.model.dataset.foreground
        return {
            own: StageUse(channels=values if own is first else (), averaged=own in self.partners)
            for own in (first, *self.partners)
            if own
        }

    @property
    def chain(self) -> list["NnunetMember"]:
        """This one, and then the chain of each of its stages, as in a plan's."""
        return [self, *(own for stage in self.stages for own in stage.chain)]


@dataclass
class MemberReader:
    """Reads the `chosen` configurations, and the first stage of each one that is a cascade."""

    chosen: Sequence[TrainedFolder]
    options: SourceOptions
    scratch: Path
    say: Say
    _read: dict[str, NnunetMember] = field(default_factory=dict)  # by the name of its folder

    def last(self) -> NnunetMember:
        """Return the member that runs last, with any others as its partners.

        That is a cascade, whose first stage then runs once, or else the one with the finest voxels.
        """

        def rank(member: NnunetMember) -> tuple[int, int, float]:
            spacing = member.model.configuration.spacing
            return len(member.chain), len(spacing), -math.prod(spacing)

        *partners, last = sorted((self._member(own, ()) for own in self.chosen), key=rank)
        last = replace(last, partners=tuple(partners))
        for other in last.chain[1:]:
            _check_alike(other, last)
        return last

    def _member(self, results: TrainedFolder, later: Sequence[str]) -> NnunetMember:
        """`later` names the folders of the stages that wait for this one."""
        if (name := results.folder.name) in self._read:
            return self._read[name]
        folds = self._folds(results)
        with _naming(name) if later or self.chosen[1:] else contextlib.nullcontext():
            model = NnunetModel(results, folds, self.scratch)
            steps = NnunetSteps(model)
            steps.preprocessing()  # which raises for what cannot be served
        if results.configuration not in (None, trained := model.training.configuration):
            raise MonaiTritonError(f"{name} holds {trained}, and no {results.configuration}")
        first = None
        if model.configuration.previous_stage:
            if (stage := _first_stage(model)).folder.name in (later := (*later, name)):
                raise SpecError(f"plans.json makes {stage.configuration} a stage before itself")
            first = self._member(stage, later)
        self._read[name] = NnunetMember(model, steps, self.options, first)
        return self._read[name]

    def _folds(self, results: TrainedFolder) -> list[str]:
        """A first stage that was not trained with the wanted folds runs with its own."""
        wanted, name = self.options.folds or (results.fold and (results.fold,)), results.folder.name
        is_chosen = any(own.folder.name == name for own in self.chosen)
        if is_chosen or not wanted or set(wanted) <= set(results.trained_folds):
            return results.folds(self.options.folds, self.say)
        folds = replace(results, fold=None).folds(None, self.say)
        absent = ", ".join(fold for fold in wanted if fold not in results.trained_folds)
        self.say(f"The first stage, {name}, has no fold {absent}, so it runs {', '.join(folds)}.")
        return folds


@contextlib.contextmanager
def _naming(folder: str) -> Iterator[None]:
    """Have an error in the block say which of several folders is at fault."""
    try:
        yield
    except MonaiTritonError as error:
        if folder in str(error):
            raise
        raise MonaiTritonError(f"{folder}: {error}") from error


def _first_stage(model: NnunetModel) -> TrainedFolder:
    """Return the folder beside a cascade's in which nnU-Net has trained its first stage."""
    results, stage = model.results, model.configuration.previous_stage
    *named, _ = results.folder.name.split("__")
    by_checkpoint = (model.training.trainer, model.plans.plans_name)  # the folder may be renamed
    names = [f"{'__'.join(own)}__{stage}" for own in (named, by_checkpoint) if len(own) > 1]
    for name in names:
        beside = replace(results, folder=parent_of(results.folder) / name, configuration=stage)
        if beside.folder.is_dir() and beside.trained_folds:
            return beside
    raise MonaiTritonError(
        f"{model.training.configuration} is a cascade, which takes the mask of {stage}, and that "
        f"first stage is missing: put the folder {names[0]}, with its folds, beside "
        f"{results.folder.name}"
    )


def _check_alike(other: NnunetMember, last: NnunetMember) -> None:
    """Raise unless both are of one dataset. nnU-Net would join them all the same."""

    def traits(member: NnunetMember) -> dict[str, object]:
        dataset, steps = member.model.dataset, member.steps
        return {
            "labels": (dataset.members, [*(dataset.regions or ())], dataset.regions_class_order),
            "channels": steps.input().channels,
            "readers": (steps.reorients, steps.pictures, steps.has_orientation),
        }

    for (trait, theirs), ours in zip(traits(other).items(), traits(last).values(), strict=True):
        if theirs != ours:
            names = " and ".join(own.model.results.folder.name for own in (other, last))
            raise SpecError(f"{names} cannot run together, since their {trait} differ")
