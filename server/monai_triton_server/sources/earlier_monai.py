"""Networks and transforms as MONAI 0.6 to 1.4 had them, in terms that mean the same today."""

import inspect
from typing import Any

import monai.networks.nets
import monai.transforms
import torch
import torch.nn.functional as F
from monai.networks.nets.swin_unetr import PatchMerging, SwinUNETR
from typing_extensions import override

from monai_triton_server.plan.stored import SpecError

Component = dict[str, Any]
_RENAMED = {"dimensions": "spatial_dims", "pos_embed": "proj_type", "n_classes": "num_classes"}
# Arguments that transforms have lost. None of them changed any voxel.
_DROPPED = ("meta_keys", "meta_key_postfix", "as_tensor_output", "num_workers", "logger_handler")
DROPPED_STEPS = {"AddChanneld": "no_channel", "AsChannelFirstd": -1}  # with their `channel_dim`
# Two corners of the eight come twice, and two not at all. Weights were trained to expect that.
_CORNERS_BEFORE_1_5 = ("000", "100", "010", "001", "101", "010", "001", "111")
# By the class that held them, layers that a checkpoint may have and that no mask ever came through:
# MONAI used to build them for nothing, or they serve only the training.
UNUSED_LAYERS = {
    "TransformerBlock": ("cross_attn", "norm_cross_attn"),
    "PatchEmbeddingBlock": ("cls_token",),
    "UnetResBlock": ("conv3", "norm3"),
    "DynUNet": ("deep_supervision_heads",),
    "DynUNetSkipLayer": ("super_head",),
    "SegResNet": (
        "vae_down",
        "vae_fc1",
        "vae_fc2",
        "vae_fc3",
        "vae_fc_up_sample",
        "vae_conv_final",
    ),
}


def updated(name: str, component: Component, notes: list[str]) -> Component:
    """Return a copy of the component for today's MONAI, and describe each change in `notes`.

    `name` is that of the component's class, without its module. Unknown classes are left alone.
    """
    given = dict(component)
    if name in DROPPED_STEPS:
        notes.append(f"EnsureChannelFirstd stood in for {name}, which MONAI has dropped")
        return {"channel_dim": DROPPED_STEPS[name]} | given | {"_target_": "EnsureChannelFirstd"}
    if name == "SwinUNETR" and "img_size" in given:
        _update_swin_unetr(given, notes)
    elif name == "AsDiscreted":
        _update_as_discrete(given, notes)
    elif takes := _parameters(monai.networks.nets, name):
        for old in [old for old in given if old not in takes and _RENAMED.get(old) in takes]:
            new, value = _RENAMED[old], given.pop(old)
            if value is not None and given.setdefault(new, value) != value:
                raise SpecError(f"{name}'s {old} is now called {new}, and the two differ; keep one")
            notes.append(f"{name}'s {old} was taken as {new}, its name in today's MONAI")
    elif takes := _parameters(monai.transforms, name):
        for old in [old for old in given if old not in takes and old in _DROPPED]:
            del given[old]
            notes.append(f"{name}'s {old}, which MONAI has dropped, was left out")
    return given


def _parameters(module: Any, name: str) -> list[str]:
    kind = getattr(module, name, None)
    return list(inspect.signature(kind).parameters) if inspect.isclass(kind) else []


def _update_as_discrete(given: Component, notes: list[str]) -> None:
    """Convert `AsDiscreted`, which had a switch and a number where it now has only the number."""
    for new, switches, numbers, usual in (
        ("threshold", ("threshold_values", "threshold"), ("logit_thresh",), 0.5),
        ("to_onehot", ("to_onehot",), ("n_classes", "num_classes"), None),
    ):
        on = {name: given.pop(name) for name in switches if isinstance(given.get(name), bool)}
        stated = {name: given.pop(name) for name in numbers if name in given}
        if any(on.values()):
            number = next((n for n in stated.values() if n is not None), usual)
            if given.setdefault(new, number) is None:
                raise SpecError(f"AsDiscreted's {new} takes the number of classes")
        if old := " and ".join(on | stated):
            became = f"became {new}: {given[new]}" if any(on.values()) else "did nothing"
            notes.append(f"AsDiscreted's {old}, as an earlier MONAI had it, {became}")


def _update_swin_unetr(given: Component, notes: list[str]) -> None:
    """MONAI needed `img_size` up to 1.4, and refuses it since 1.5, which also changed a layer."""
    del given["img_size"]
    notes.append("SwinUNETR's img_size, which MONAI has dropped, was left out")
    if given.get("downsample", "merging") == "merging" and given.get("spatial_dims") != 2:
        given["_target_"] = f"{__name__}.{swin_unetr_before_1_5.__name__}"
        notes.append(
            "SwinUNETR merges patches as before MONAI 1.5, since only those took an img_size"
        )


def swin_unetr_before_1_5(**arguments: Any) -> SwinUNETR:
    """Build a SwinUNETR as before MONAI 1.5. Its weights fit today's too, but give other scores."""
    arguments["downsample"] = _MergingBefore15
    return SwinUNETR(**arguments)


class _MergingBefore15(PatchMerging):
    @override
    def forward(self, x: torch.Tensor) -> Any:
        if x.ndim != 5:
            return super().forward(x)
        x = F.pad(x, (0, 0, 0, x.shape[3] % 2, 0, x.shape[2] % 2, 0, x.shape[1] % 2))
        corners = [map(int, corner) for corner in _CORNERS_BEFORE_1_5]
        stacked = torch.cat([x[:, i::2, j::2, k::2] for i, j, k in corners], -1)
        return self.reduction(self.norm(stacked))
