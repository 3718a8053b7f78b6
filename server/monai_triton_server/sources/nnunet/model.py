"""One trained configuration: its files read, and its folds' networks with their weights."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import explained
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.sources.checkpoints import find_weights, read_checkpoint
from monai_triton_server.sources.nnunet import network
from monai_triton_server.sources.nnunet.folders import DATASET, FINAL, PLANS, TrainedFolder
from monai_triton_server.sources.nnunet.plans import (
    RES_ENC_L,
    Configuration,
    DatasetJson,
    PlansJson,
    parsed,
)


@dataclass(frozen=True)
class Training:
    """What a checkpoint says of how it was made."""

    trainer: str
    configuration: str
    mirror_axes: tuple[int, ...]  # of the network's input

    def __str__(self) -> str:
        return f"{self.trainer} on {self.configuration} with mirroring {list(self.mirror_axes)}"

    @classmethod
    def of(cls, checkpoint: Mapping[str, Any], results: TrainedFolder) -> "Training":
        """Published checkpoints are often stripped, and then their folder's name must tell."""
        trainer, configuration = results.named
        return cls(
            str(checkpoint.get("trainer_name") or trainer or "nnUNetTrainer"),
            str((checkpoint.get("init_args") or {}).get("configuration") or configuration),
            tuple(map(int, checkpoint.get("inference_allowed_mirroring_axes") or ())),
        )


@dataclass(frozen=True)
class NnunetModel:
    """All that nnU-Net's predictor reads."""

    results: TrainedFolder
    plans: PlansJson
    dataset: DatasetJson
    training: Training
    configuration: Configuration
    folds: Sequence[str]
    files: Sequence[Path]
    networks: Sequence[torch.nn.Module]

    @classmethod
    def load(cls, results: TrainedFolder, folds: Sequence[str], scratch: Path) -> "NnunetModel":
        """Raises for what cannot be served, and names it."""
        plans = parsed(PlansJson, results.read(PLANS), PLANS)
        dataset = parsed(DatasetJson, results.read(DATASET), DATASET)
        files = [results.checkpoint_file(fold, scratch) for fold in folds]
        trainings, networks = [], []
        for fold, file in zip(folds, files, strict=True):
            checkpoint, name = read_checkpoint(file), f"fold_{fold}/{file.name}"
            if not (isinstance(checkpoint, Mapping) and "network_weights" in checkpoint):
                raise SpecError(
                    f"{name} has no network_weights, so it is no checkpoint of nnU-Net v2"
                )
            trainings.append(training := Training.of(checkpoint, results))
            if training != trainings[0]:
                raise SpecError(
                    f"{name} is of {training}, and fold_{folds[0]} of {trainings[0]}; choose those "
                    "of one training with --folds"
                )
            networks.append(_network(plans, dataset, training, checkpoint["network_weights"], name))
        configuration = plans.configuration(trainings[0].configuration)
        if not set(trainings[0].mirror_axes) <= set(range(len(configuration.patch_size))):
            raise SpecError(f"fold_{folds[0]} mirrors along an axis that its network does not have")
        return cls(results, plans, dataset, trainings[0], configuration, folds, files, networks)

    @cached_property
    def window_flops(self) -> int:
        """The multiplications and additions of one call of one fold."""
        channels = len(self.dataset.channel_names)
        unfit = f"the network cannot take the plans' patch_size of {self.configuration.patch_size}"
        with explained(unfit), torch.device("meta"), FlopCounterMode(display=False) as counter:
            built = network.build(
                self.configuration, self.training.trainer, channels, self.dataset.classes
            )
            built(torch.empty(1, channels, *self.configuration.patch_size))
        return int(counter.get_total_flops())

    def write_plain(self, folder: Path, folds: int) -> None:
        """As nnU-Net reads it. That runs any code in a checkpoint, so it gets only the values."""
        folder.mkdir(parents=True)
        plans = self.results.read(PLANS)
        # No release of nnU-Net predicts from the preset's name, so it gets the preset's sizes.
        for entry in plans["configurations"].values():
            if entry.get("architecture", {}).get("network_class_name") == RES_ENC_L:
                entry["architecture"] = self.configuration.architecture.model_dump(by_alias=True)
        (folder / PLANS).write_text(json.dumps(plans))
        (folder / DATASET).write_text(json.dumps(self.results.read(DATASET)))
        for number, own in enumerate(self.networks[:folds]):
            checkpoint = {
                "network_weights": own.state_dict(),
                "trainer_name": self.training.trainer,
                "init_args": {"configuration": self.training.configuration},
                "inference_allowed_mirroring_axes": self.training.mirror_axes or None,
            }
            (folder / f"fold_{number}").mkdir()
            torch.save(checkpoint, folder / f"fold_{number}" / FINAL)


def _network(
    plans: PlansJson, dataset: DatasetJson, training: Training, weights: Any, name: str
) -> torch.nn.Module:
    configuration, trainer = plans.configuration(training.configuration), training.trainer
    if stage := configuration.previous_stage:
        raise SpecError(
            f"{training.configuration} is a cascade, which takes the mask of {stage} beside the "
            f"scan, and cannot be served. Add {stage} or 3d_fullres instead."
        )
    built: torch.nn.Module = network.build(
        configuration, trainer, len(dataset.channel_names), dataset.classes
    )
    try:
        built.load_state_dict(find_weights(weights, built, None, name).state)
    except MonaiTritonError as error:
        if network.is_stock(trainer):
            raise SpecError(f"{error}. Are plans.json and dataset.json this training's?") from error
        raise SpecError(
            f"the trainer {trainer} builds a network of its own, which cannot be served: {error}"
        ) from error
    return built
