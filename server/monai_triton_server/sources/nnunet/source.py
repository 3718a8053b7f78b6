"""nnU-Net's results as a `Source`."""

import json
import math
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.report import AS_STORED
from monai_triton_server.engine.tiling.windows import Windows
from monai_triton_server.messages import Say
from monai_triton_server.plan.compiler import compile_tiling
from monai_triton_server.plan.ops.decoding import KeepLargestUnion
from monai_triton_server.plan.stored import STOOD_IN, About, PipelineSpec, SpecError, validating
from monai_triton_server.sources import axis_order as ordering
from monai_triton_server.sources import references
from monai_triton_server.sources.base import Description, Source, SourceOptions, TrainedModel, texts
from monai_triton_server.sources.nnunet import steps, training_set
from monai_triton_server.sources.nnunet.folders import TrainedFolder, find
from monai_triton_server.sources.nnunet.model import NnunetModel, is_stock

_STEP = 0.5
# A proof runs on the CPU. With more work than this in a window, it would take many minutes.
_MOST_FLOPS = 2e12
_TRAINERS = "nnUNet_extTrainer"
_RUNNER = Path(__file__).with_name("runner.py")
_NO_LICENCE = "Whoever converted this dataset"  # how nnU-Net's placeholder for a licence starts
_RESIDUAL_PRESETS = (
    "Isensee F, Wald T, Ulrich C, et al. nnU-Net Revisited: A Call for Rigorous Validation in 3D "
    "Medical Image Segmentation. arXiv:2404.09556, 2024."
)

_UNKNOWN_TRAINER = (
    "is not known as one of nnU-Net's trainers, so it may build another network than the plans', "
    "with weights that fit all the same. To prove it, add it where nnunetv2 is installed and finds "
    f"that class, as through {_TRAINERS}. If it changes only the training, say so with --same-network"
)


class NnunetSource(Source):
    """One of the trained configurations that were `found` at the path `text`."""

    def __init__(self, text: str, found: Sequence[TrainedFolder], scratch: Path) -> None:
        self._text, self._found, self._scratch = text, found, scratch

    def select(self, selection: SourceOptions, say: Say) -> None:
        """Choose a configuration and read its checkpoints, which say what they were trained as."""
        if selection.weights_key:
            raise MonaiTritonError("--weights-key is not for nnU-Net, whose weights have one place")
        results = self._results(selection)
        self._model = model = NnunetModel(
            results, results.folds(selection.folds, say), self._scratch
        )
        if results.configuration not in (None, model.training.configuration):
            raise MonaiTritonError(
                f"{self._text} holds {model.training.configuration}, and no {results.configuration}"
            )
        self.name = f"{model.plans.dataset_name}_{model.training.configuration}"[:90]
        self._step = selection.step or _STEP
        self._mirror_axes = model.training.mirror_axes if selection.mirror else ()
        known = selection.same_network or is_stock(model.training.trainer)
        self._doubt = None if known else f"{model.training.trainer} {_UNKNOWN_TRAINER}"
        self._unions = results.largest_parts(model.folds)
        self._steps = steps.NnunetSteps(model)

    def _results(self, selection: SourceOptions) -> TrainedFolder:
        wanted = selection.configuration
        chosen = [r for r in self._found if wanted in (None, r.named[1], r.folder.name)]
        if wanted and len(self._found) == 1:  # the folder may have been renamed
            chosen = chosen or [replace(self._found[0], configuration=wanted)]
        if len(chosen) != 1:
            names = [results.named[1] for results in self._found]
            if len(set(names)) < len(names):
                names = [results.folder.name for results in self._found]
            cure = f"say which with --configuration: {', '.join(names)}"
            if len(set(names)) < len(names):
                cure = f"give the folder of one, such as {self._found[0].folder}"
            holds = "several trained models" if chosen else f"no configuration {wanted}"
            raise MonaiTritonError(f"{self._text} holds {holds}; {cure}")
        if not (weights := selection.weights):
            return chosen[0]
        if len(weights.parts) == 1 and not weights.exists():
            return replace(chosen[0], checkpoint=weights.name)
        own = next(iter(find(weights)), None)
        if not own or os.path.realpath(str(own.folder)) != os.path.realpath(str(chosen[0].folder)):
            raise MonaiTritonError(
                f"{weights} is not in a fold of {chosen[0].folder.name}. For nnU-Net, --weights "
                "names each fold's file, such as checkpoint_best.pth."
            )
        return replace(own, configuration=chosen[0].configuration)

    def axis_order(self, stated: str | None, say: Say) -> str | None:
        """Return the stated order or the training set's. Raise if one is needed, and there is none."""
        if self._steps.reorients or not self._steps.has_orientation or stated == AS_STORED:
            return stated
        where, orders = training_set.orders(self._model, self._scratch)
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
                inferer=self._steps.inferer(self._step),
                network=self._steps.network(network_name, model.dataset.classes, len(model.folds)),
                postprocessing=(
                    *steps.decoding(model.dataset),
                    *(KeepLargestUnion(values=values).step() for values in self._unions),
                ),
                labels=labels,
                keep_largest=keep_largest or bool(self._unions),
                flips=self._steps.flips(self._mirror_axes),  # type: ignore[arg-type]
            )
        self._tell(spec.input.channels, say)
        return spec, (len(model.dataset.channel_names), *model.configuration.patch_size)

    def _tell(self, channels: Sequence[str], say: Say) -> None:
        model, flips = self._model, 2 ** len(self._mirror_axes)
        folds = len(model.folds)
        say(
            f"{self.name}: each window takes {folds} fold(s) x {flips} flip(s) x "
            f"{model.window_flops / 1e9:,.1f} GFLOP."
        )
        cheaper = [f"--folds {model.folds[0]} takes 1/{folds} of the time"] * (folds > 1)
        cheaper += [f"--no-mirror takes 1/{flips} of the time"] * (flips > 1)
        if median := model.configuration.median_image_size_in_voxels:
            now, fewest = (self._windows(median, step) for step in (self._step, 1))
            if fewest < now:
                cheaper.append(f"--step 1 takes {fewest} of a median scan's {now} windows")
        if cheaper:
            say(f"{'; '.join(cheaper)}. Each changes the mask, and may cost accuracy.")
        if len(channels) > 1:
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
        installed = references.installed_version("nnunetv2")
        return TrainedModel(
            self._model.networks,
            self._model.files,
            self._run_nnunet if installed else "nnunetv2 is not installed here",
            trained_in_half=True,
            needs_proof=self._doubt,
            about=self._about(),
        )

    def _run_nnunet(self, files: Sequence[Path], folder: Path) -> references.ReferenceResult:
        """Run nnU-Net's predictor. nnUNetTrainer may stand in for a trainer that is not in doubt."""
        model, trainer, mirror_axes = self._model, self._model.training.trainer, self._mirror_axes
        folds, reduced, caveats = len(model.folds), None, []
        passes = folds << len(mirror_axes)
        if passes > 2 and passes * model.window_flops > _MOST_FLOPS:
            folds, mirror_axes = 1, mirror_axes[-1:]
            reduced = references.ReducedRun(folds, tuple(self._steps.flips(mirror_axes)))
            caveats.append(
                f"to save minutes, both ran only fold {model.folds[0]} and {2 ** len(mirror_axes)} "
                "flip(s); any other fold's network was compared alone"
            )
        model.write_plain(folder / "model", folds)
        job = {
            "files": [str(file) for file in files],
            "trainer": trainer,
            "may_stand_in": not self._doubt,
            "folds": folds,
            "mirror_axes": mirror_axes,
            "step": self._step,
            "unions": self._unions,
        }
        (folder / "job.json").write_text(json.dumps(job))
        paths = dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), str(folder))
        paths["PYTHONPATH"] = references.search_path(sys.path)
        if trainers := os.environ.get(_TRAINERS):
            paths[_TRAINERS] = references.search_path(trainers.split(os.pathsep))
        references.run_python("nnU-Net itself fails on the proof's scan", [_RUNNER], folder, paths)
        if (folder / "lacks_trainer").exists():
            if self._doubt:
                raise MonaiTritonError(self._doubt)
            same = "whose network nnUNetTrainer builds too"
            caveats.append(f"it lacks {trainer}, {same if is_stock(trainer) else STOOD_IN}")
        with np.load(folder / "scores.npz") as kept:
            scores = references.ScoreSample.of(kept)
        name, mask = f"nnU-Net {references.installed_version('nnunetv2')}", folder / "mask.nii.gz"
        return references.ReferenceResult(name, mask, scores, tuple(caveats), [reduced])

    def _about(self) -> About:
        plans, dataset, training = self._model.plans, self._model.dataset, self._model.training
        licences = [text for text in texts(dataset.licence) if _NO_LICENCE not in text]
        ignore, folds = dataset.labels.get("ignore"), self._model.folds
        return About(
            title=f"an nnU-Net of {plans.dataset_name} ({training.configuration}, "
            f"{training.trainer}, fold{'s' * (len(folds) > 1)} {', '.join(folds)})",
            citations=(
                *[_RESIDUAL_PRESETS] * ("ResEnc" in plans.plans_name),
                *texts(dataset.citation, dataset.reference),
            ),
            licence=f"{'; '.join(licences)} (of its training set)" if licences else None,
            regions=tuple(
                {"name": name, "values": sorted(values)}
                for name, values in (dataset.regions or {}).items()
            ),
            ignore_label=ignore if isinstance(ignore, int) else None,
        )
