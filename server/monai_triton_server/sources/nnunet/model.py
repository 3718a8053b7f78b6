"""One trained configuration: its files read, and its folds' networks with their weights."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from monai_triton.core.errors import MonaiTritonError
from monai_triton.extras import needs_extra
from monai_triton_server.messages import explained
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.sources.checkpoints import find_weights, read_checkpoint
from monai_triton_server.sources.nnunet import plans
from monai_triton_server.sources.nnunet.folders import DATASET, FINAL, PLANS, TrainedFolder, on_disk

# Unlike nnU-Net, we import only these of the classes that plans may name.
_NETWORKS = ("PlainConvUNet", "ResidualEncoderUNet", "ResidualUNet")
_NETWORK = re.compile(
    rf"dynamic_network_architectures\.architectures\.(?:residual_)?unet\.({'|'.join(_NETWORKS)})"
)
_LAYER = re.compile(
    r"torch\.nn\.(?:modules\.(?:conv|instancenorm|batchnorm|activation|dropout)\.)?"
    r"((?:Conv|InstanceNorm|BatchNorm|Dropout)[23]d|Dropout|LeakyReLU|ReLU|PReLU|ELU|GELU|SiLU|Mish)"
)
_BATCH_NORM = "nnUNetTrainerBN"
# nnU-Net's own trainers that take the plans' network as it is. They differ in how they train it.
_STOCK_TRAINER = re.compile(
    r"nnUNet_?Trainer(?:_?(?:\d+ep(?:ochs?)?|NoMirroring|onlyMirror01|NoDA|DA5|DA|[sS]eg|[oO]rd0|"
    r"noDummy2DDA|warmup|CosAnneal|(?:Vanilla)?Ada[mn]|\den\d|(?:Dice|CE|Top[kK]10)+Loss|LS01|"
    r"noSmooth|NoDeepSupervision|probabilisticOversampling(?:_0\d\d)?|BS8))*"
    r"|PretrainedTrainer(?:_+(?:\d+ep|smallerlr|nomirroring|adam))*"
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
        """Read a checkpoint's settings. The folder's name stands in for those that were stripped."""
        trainer, configuration = results.named
        return cls(
            str(checkpoint.get("trainer_name") or trainer or "nnUNetTrainer"),
            str((checkpoint.get("init_args") or {}).get("configuration") or configuration),
            tuple(map(int, checkpoint.get("inference_allowed_mirroring_axes") or ())),
        )


class NnunetModel:
    """All that nnU-Net's predictor reads: the plans, the dataset, and each fold's network."""

    def __init__(self, results: TrainedFolder, folds: Sequence[str], scratch: Path) -> None:
        """Raise for anything that cannot be served, and name it."""
        self.results, self.folds = results, folds
        self.plans = plans.parsed(plans.PlansJson, results.read(PLANS), PLANS)
        self.dataset = plans.parsed(plans.DatasetJson, results.read(DATASET), DATASET)
        self.files = [on_disk(results.checkpoint_of(fold), scratch) for fold in folds]
        self.networks: list[nn.Module] = []
        for fold, file in zip(folds, self.files, strict=True):
            checkpoint, name = read_checkpoint(file), f"fold_{fold}/{file.name}"
            if not (isinstance(checkpoint, Mapping) and "network_weights" in checkpoint):
                raise SpecError(
                    f"{name} has no network_weights, so it is no checkpoint of nnU-Net v2"
                )
            training = Training.of(checkpoint, results)
            if not self.networks:
                self.training = training
                self.configuration = self.plans.configuration(training.configuration)
            elif training != self.training:
                raise SpecError(
                    f"{name} is of {training}, and fold_{folds[0]} of {self.training}; choose those "
                    "of one training with --folds"
                )
            self.networks.append(self._with_weights(checkpoint["network_weights"], name))
        if not set(self.training.mirror_axes) <= set(range(len(self.configuration.patch_size))):
            raise SpecError(f"fold_{folds[0]} mirrors along an axis that its network does not have")

    @property
    def input_channels(self) -> int:
        """How many channels the network takes."""
        return self.dataset.input_channels(self.configuration)

    def _build(self) -> nn.Module:
        channels, classes = self.input_channels, self.dataset.classes
        return build_network(self.configuration, self.training.trainer, channels, classes)

    def _with_weights(self, weights: Any, name: str) -> nn.Module:
        built, trainer = self._build(), self.training.trainer
        try:
            built.load_state_dict(find_weights(weights, built, None, name).state)
        except MonaiTritonError as error:
            cause = f"The trainer {trainer} builds a network of its own, which cannot be served."
            if is_stock(trainer):
                cause = "Are plans.json and dataset.json this training's?"
            raise SpecError(f"{error}. {cause}") from error
        return built

    @cached_property
    def window_flops(self) -> int:
        """The multiplications and additions of one call of one fold."""
        unfit = f"the network cannot take the plans' patch_size of {self.configuration.patch_size}"
        with explained(unfit), torch.device("meta"), FlopCounterMode(display=False) as counter:
            self._build()(torch.empty(1, self.input_channels, *self.configuration.patch_size))
        return int(counter.get_total_flops())

    def write_plain(self, folder: Path, folds: int) -> None:
        """Write the model for nnU-Net, with values only: nnU-Net runs any code in a checkpoint."""
        folder.mkdir(parents=True)
        content = self.results.read(PLANS)
        # No release of nnU-Net predicts from the preset's name, so it gets the preset's sizes.
        for entry in content["configurations"].values():
            if entry.get("architecture", {}).get("network_class_name") == plans.RES_ENC_L:
                entry["architecture"] = self.configuration.architecture.model_dump(by_alias=True)
        (folder / PLANS).write_text(json.dumps(content))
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


def is_stock(trainer: str) -> bool:
    """Whether this is one of nnU-Net's own trainers, whose network is known."""
    return trainer == _BATCH_NORM or bool(_STOCK_TRAINER.fullmatch(trainer))


def build_network(
    configuration: plans.Configuration, trainer: str, channels: int, classes: int
) -> nn.Module:
    """Build the network, without its weights and without the outputs of deep supervision."""
    architecture = configuration.architecture
    if "Primus" in trainer:
        raise SpecError(
            f"the trainer {trainer} builds a network of its own, which cannot be served"
        )
    if not (named := _NETWORK.fullmatch(architecture.network_class_name)):
        raise SpecError(
            f"the network {architecture.network_class_name} cannot be served; "
            f"dynamic_network_architectures' {', '.join(_NETWORKS)} can"
        )
    arguments = (architecture.arch_kwargs or {}) | {"deep_supervision": False}
    arguments |= {key: _layer(arguments.get(key)) for key in architecture.imports or ()}
    if trainer == _BATCH_NORM:
        norm = _layer(f"torch.nn.BatchNorm{len(configuration.patch_size)}d")
        arguments |= {"norm_op": norm, "norm_op_kwargs": {"eps": 1e-5, "affine": True}}
    with needs_extra("nnunet", "An nnU-Net model"):
        from dynamic_network_architectures.architectures import unet
    with explained(f"{named[1]} refuses the arguments in plans.json"):
        kind: type[nn.Module] = getattr(unet, named[1])
        return kind(input_channels=channels, num_classes=classes, **arguments).eval()


def _layer(name: object) -> type[nn.Module] | None:
    if name is None:
        return None
    if not (named := _LAYER.fullmatch(str(name))):
        raise SpecError(
            f"plans.json names the class {name}, which is not one of torch's convolutions, norms, "
            "dropouts or activations, so it is not imported"
        )
    layer: type[nn.Module] = getattr(nn, named[1])
    return layer
