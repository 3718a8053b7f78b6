"""Build the network that the plans name. Unlike nnU-Net, this imports only listed classes."""

import copy
import re
from typing import Any

import torch
from torch import nn

from monai_triton.extras import needs_extra
from monai_triton_server.messages import explained
from monai_triton_server.plan.stored import SpecError
from monai_triton_server.sources.nnunet.plans import Configuration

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


def is_stock(trainer: str) -> bool:
    """Whether this is one of nnU-Net's own trainers, whose network is known."""
    return trainer == _BATCH_NORM or bool(_STOCK_TRAINER.fullmatch(trainer))


def build(configuration: Configuration, trainer: str, channels: int, classes: int) -> nn.Module:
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
    arguments = architecture.arch_kwargs | {"deep_supervision": False}
    arguments |= {key: _layer(arguments.get(key)) for key in architecture.imports}
    if trainer == _BATCH_NORM:
        norm = _layer(f"torch.nn.BatchNorm{len(configuration.patch_size)}d")
        arguments |= {"norm_op": norm, "norm_op_kwargs": {"eps": 1e-5, "affine": True}}
    with needs_extra("nnunet", "An nnU-Net model"):
        from dynamic_network_architectures.architectures import unet
    with explained(f"{named[1]} refuses the arguments in plans.json"):
        kind: type[nn.Module] = getattr(unet, named[1])
        return kind(input_channels=channels, num_classes=classes, **arguments).eval()


def widened(network: Any, classes: int) -> Any:
    """Return a copy with more classes. The new ones repeat the background's score, so never win."""
    network = copy.deepcopy(network)
    head = network.decoder.seg_layers[-1]
    rows = torch.tensor([*range(head.out_channels), *[0] * (classes - head.out_channels)])
    head.weight, head.bias = (nn.Parameter(p.detach()[rows]) for p in (head.weight, head.bias))
    head.out_channels = classes
    return network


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
