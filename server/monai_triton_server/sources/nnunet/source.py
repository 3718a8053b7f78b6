"""nnU-Net's results as a `Source`."""

import math
from collections.abc import Sequence
from pathlib import Path

from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.report import AS_STORED
from monai_triton_server.engine.tiling.windows import Windows
from monai_triton_server.messages import Say
from monai_triton_server.plan.compiler import compile_tiling
from monai_triton_server.plan.ops.decoding import KeepLargestUnion
from monai_triton_server.plan.stored import About, PipelineSpec, SpecError, validating
from monai_triton_server.sources import axis_order as ordering
from monai_triton_server.sources import references
from monai_triton_server.sources.base import (
    Description,
    Source,
    SourceOptions,
    StageSource,
    TrainedModel,
    texts,
)
from monai_triton_server.sources.nnunet import steps, training_set
from monai_triton_server.sources.nnunet.members import NnunetMember
from monai_triton_server.sources.nnunet.reference import NnunetReference
from monai_triton_server.sources.nnunet.selection import NnunetResults

_NO_LICENCE = "Whoever converted this dataset"  # how nnU-Net's placeholder for a licence starts
_RESIDUAL_PRESETS = (
    "Isensee F, Wald T, Ulrich C, et al. nnU-Net Revisited: A Call for Rigorous Validation in 3D "
    "Medical Image Segmentation. arXiv:2404.09556, 2024."
)


class NnunetSource(Source):
    """One of nnU-Net's trained configurations, a cascade, or an ensemble."""

    def __init__(self, results: NnunetResults) -> None:
        self._results, self._is_stage = results, False

    def select(self, selection: SourceOptions, say: Say) -> None:
        """Choose the configurations and read their checkpoints, which say what they were trained as."""
        self._take(*self._results.select(selection, say))

    def _take(self, member: NnunetMember, unions: list[tuple[int, ...]]) -> None:
        self._member, self._model, self._steps = member, member.model, member.steps
        self._unions = unions
        names = [own.model.training.configuration for own in (*member.partners, member)]
        ensemble = ["ensemble"] * bool(member.partners)
        self.name = "_".join([member.model.plans.dataset_name, *ensemble, *names])[:90]

    def stages(self) -> list[StageSource]:
        """Return a cascade's first stage and an ensemble's other members, without post-processing."""
        stages = []
        for member, use in self._member.stages.items():
            stages.append(StageSource(source := NnunetSource(self._results), use))
            source._is_stage = True
            source._take(member, [])
        return stages

    def axis_order(self, stated: str | None, say: Say) -> str | None:
        """Return the stated order or the training set's. Raise if one is needed, and there is none."""
        if self._steps.reorients or not self._steps.has_orientation or stated == AS_STORED:
            return stated
        each = (training_set.orders(own.model, self._results.scratch) for own in self._member.chain)
        where, orders = next((found for found in each if found[1]), ("", []))
        if stated:  # the user's word counts, since the training set's headers may be wrong
            if any(orders) and stated not in orders:
                say(
                    f"Warning: {stated} is not the order in {where}, which has {ordering.counted(orders)}."
                )
            return stated
        if not orders:
            raise MonaiTritonError(
                f"the mask of {self.name} depends on a scan's voxel order, and nothing here shows "
                "that of its training set: no fold has validation masks, and neither "
                "nnUNet_preprocessed nor nnUNet_raw has the dataset. Name one of its training "
                "images with --like IMAGE, or state their order with --axis-order (dcm2niix writes "
                f"axial scans as LAS). If they had several orders, use --axis-order {AS_STORED}."
            )
        return ordering.one_order(orders, where, say) if any(orders) else None

    @override
    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> Description:
        model = self._model
        if axis_order and (self._steps.reorients or self._steps.pictures):
            raise SpecError(ordering.TAKES_NO_ORDER)
        order = [ordering.orientation_step(axis_order)] if axis_order else []
        with validating(f"{self.name} cannot be served"):
            labels = steps.labels(model.dataset)
            if keep_largest and self._unions:  # the unions take the place of the usual filter
                self._unions += [(label.value,) for label in labels]
            spec = PipelineSpec(
                input=self._steps.input(),
                preprocessing=(*order, *self._steps.preprocessing()),
                inferer=self._steps.inferer(self._member.step),
                network=self._steps.network(network_name, model.dataset.classes, len(model.folds)),
                postprocessing=(
                    *steps.decoding(model.dataset),
                    *(KeepLargestUnion(values=values).step() for values in self._unions),
                ),
                labels=labels,
                keep_largest=keep_largest or bool(self._unions),
                flips=self._steps.flips(self._member.mirror_axes),  # type: ignore[arg-type]
            )
        self._tell(spec.input.channels, say)
        return spec, (model.input_channels, *model.configuration.patch_size)

    def _tell(self, channels: Sequence[str], say: Say) -> None:
        model, member = self._model, self._member
        folds, flips = len(model.folds), 2 ** len(member.mirror_axes)
        name = model.results.folder.name if self._is_stage or member.stages else self.name
        say(
            f"{name}: each window takes {folds} fold(s) x {flips} flip(s) x "
            f"{model.window_flops / 1e9:,.1f} GFLOP."
        )
        cheaper = [f"--folds {model.folds[0]} takes 1/{folds} of the time"] * (folds > 1)
        cheaper += [f"--no-mirror takes 1/{flips} of the time"] * (flips > 1)
        if median := model.configuration.median_image_size_in_voxels:
            now, fewest = (self._windows(median, step) for step in (member.step, 1))
            if fewest < now:
                cheaper.append(f"--step 1 takes {fewest} of a median scan's {now} windows")
        if cheaper:
            say(f"{'; '.join(cheaper)}. Each changes the mask, and may cost accuracy.")
        if len(channels) > 1 and not self._is_stage:
            files = ", ".join(f"{name} (_{number:04})" for number, name in enumerate(channels))
            say(f"Its channels are {files}.")
        if self._unions:
            say("Its stored post-processing is applied; a request's --keep-all leaves that out.")

    def _windows(self, median: Sequence[float], step: float) -> int:
        sides = [math.ceil(side) for side in median]
        shape = [*sides, 1][:3] if self._steps.pictures else [1, *sides][-3:]
        return len(Windows.over(shape, compile_tiling(self._steps.inferer(step))).starts)

    def load(self, given: Path | None = None, key: str | None = None) -> TrainedModel:
        """Return the networks, whose weights `select` has loaded."""
        member, installed = self._member, references.installed_version("nnunetv2")
        run = NnunetReference(member, self._unions) if installed else None
        alone = "it runs only with its stages" if member.stages else run
        return TrainedModel(
            self._model.networks,
            self._model.files,
            alone if run and alone else "nnunetv2 is not installed here",
            trained_in_half=True,
            needs_proof=next(filter(None, (own.doubt for own in member.chain)), None),
            about=self._about(),
            chain_reference=run if member.stages else None,
        )

    def _about(self) -> About:
        member, plans, dataset = self._member, self._model.plans, self._model.dataset
        licences = [text for text in texts(dataset.licence) if _NO_LICENCE not in text]
        ignore = dataset.labels.get("ignore")
        kind = "an ensemble of nnU-Nets" if member.partners else "an nnU-Net"
        trainings = " and ".join(f"({_training(own)})" for own in (*member.partners, member))
        is_residual = any("ResEnc" in own.model.plans.plans_name for own in member.chain)
        return About(
            title=f"{kind} of {plans.dataset_name} {trainings}",
            citations=(
                *[_RESIDUAL_PRESETS] * is_residual,
                *texts(dataset.citation, dataset.reference),
            ),
            licence=f"{'; '.join(licences)} (of its training set)" if licences else None,
            regions=tuple(
                {"name": name, "values": sorted(values)}
                for name, values in (dataset.regions or {}).items()
            ),
            ignore_label=ignore if isinstance(ignore, int) else None,
        )


def _training(member: NnunetMember) -> str:
    training, folds = member.model.training, member.model.folds
    own = f"{training.configuration}, {training.trainer}, fold{'s' * (len(folds) > 1)} "
    after = f"; after {_training(member.first_stage)}" if member.first_stage else ""
    return own + ", ".join(folds) + after
