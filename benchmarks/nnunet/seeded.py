"""Folders as nnU-Net and TotalSegmentator have them, with untrained networks that give every label."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from monai_triton.core.scan import Scan
from monai_triton_server.sources.nnunet.model import build_network
from monai_triton_server.sources.nnunet.plans import DatasetJson, PlansJson
from monai_triton_server.sources.totalsegmentator.tasks import TASKS, TotalSegmentatorTask

Json = dict[str, Any]
FULL_SIZE = (32, 64, 128, 256, 320, 320)
CT = {"percentile_00_5": -1024, "percentile_99_5": 276, "mean": -370.0004, "std": 436.5999}
_ORGAN_HU, _ORGAN_RADII_MM, _ORGAN_PLACE = 6000, (35, 45, 50), (0.72, 0.62, 0.62)
# One class of each set that a task crops to. Each is found where a scan is a band brighter.
BLOB_LABELS = (
    "liver",
    "lung_upper_lobe_left",
    "heart",
    "skull",
    "brain",
    "hip_left",
    "clavicula_left",
)
_BAND_HU = 4000
_FAINT = 2.0**-12  # a signal so faint that a norm divides it by its epsilon alone
_RESAMPLING = "resample_data_or_seg_to_shape"


def plans(
    patch: Sequence[int],
    spacing_mm: Sequence[float],
    features: Sequence[int] = (8, 16, 16),
    schemes: Sequence[str] = ("CTNormalization",),
    reader: str = "NibabelIOWithReorient",
) -> Json:
    """With one configuration of a plain network, `2d` or `3d_fullres`."""
    dims, stages = len(patch), len(features)
    arguments = {
        "n_stages": stages,
        "features_per_stage": list(features),
        "kernel_sizes": [[3] * dims] * stages,
        "strides": [[1] * dims] + [[2] * dims] * (stages - 1),
        "n_conv_per_stage": [2] * stages,
        "n_conv_per_stage_decoder": [2] * (stages - 1),
        "conv_op": f"torch.nn.modules.conv.Conv{dims}d",
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{dims}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration = {
        "preprocessor_name": "DefaultPreprocessor",
        "patch_size": list(patch),
        "spacing": list(spacing_mm),
        "median_image_size_in_voxels": [2 * side for side in patch],
        "normalization_schemes": list(schemes),
        "use_mask_for_norm": [False] * len(schemes),
        "architecture": {
            "network_class_name": "dynamic_network_architectures.architectures.unet.PlainConvUNet",
            "arch_kwargs": arguments,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        given = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration |= {
            f"resampling_fn_{kind}": _RESAMPLING,
            f"resampling_fn_{kind}_kwargs": given,
        }
    return {
        "dataset_name": "Dataset001_Seeded",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": reader,
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "configurations": {"2d" if dims == 2 else "3d_fullres": configuration},
        "foreground_intensity_properties_per_channel": {str(c): CT for c in range(len(schemes))},
    }


def dataset(labels: int, channels: Sequence[str] = ("CT",)) -> Json:
    """With so many labels besides the background."""
    return {
        "channel_names": dict(enumerate(channels)),
        "labels": {"background": 0} | {f"label_{value}": value for value in range(1, labels + 1)},
        "file_ending": ".nii.gz",
    }


def write_results(
    root: Path,
    own_plans: Json,
    own_dataset: Json,
    configuration: str | None = None,
    folds: Sequence[int | str] = (0,),
    mirror_axes: Sequence[int] | None = None,
    trainer: str = "nnUNetTrainer",
    background: float = 0.3,
    seed: int = 0,
) -> Path:
    """The configuration's folder. About the share `background` of an image gets no label."""
    configuration = configuration or next(iter(own_plans["configurations"]))
    folder: Path = root / own_plans["dataset_name"] / f"{trainer}__nnUNetPlans__{configuration}"
    folder.mkdir(parents=True)
    (folder / "plans.json").write_text(json.dumps(own_plans))
    (folder / "dataset.json").write_text(json.dumps(own_dataset))
    sizes = PlansJson.model_validate(own_plans).configuration(str(configuration))
    data = DatasetJson.model_validate(own_dataset)
    for number, fold in enumerate(folds):
        with torch.random.fork_rng([]):
            torch.manual_seed(100 * seed + number)
            built = build_network(sizes, trainer, data.input_channels(sizes), data.classes)
            # A mean of many unrelated scores lies nearer zero, and so must the background's.
            runs = len(folds) << len(mirror_axes or ())
            _even_out(built, data.input_channels(sizes), None if data.regions else background, runs)
        checkpoint = {
            "network_weights": built.state_dict(),
            "trainer_name": trainer,
            "init_args": {"configuration": configuration, "device": torch.device("cpu")},
            "inference_allowed_mirroring_axes": mirror_axes and tuple(mirror_axes),
            "_best_ema": np.float64(0.5),
        }
        (folder / f"fold_{fold}").mkdir()
        torch.save(checkpoint, folder / f"fold_{fold}/checkpoint_final.pth")
    return folder


@torch.no_grad()
def _even_out(built: Any, channels: int, background: float | None, runs: int) -> None:
    """Give each class's score a mean of 0 and a spread of 1, on smooth noise."""
    for norm in (m for m in built.modules() if "Norm" in type(m).__name__ and hasattr(m, "eps")):
        norm.weight.uniform_(0.7, 1.3)
        norm.bias.uniform_(-0.2, 0.2)
    sides = np.maximum(2 * np.prod(built.encoder.strides, 0), 32).tolist()
    coarse = torch.randn(1, channels, *[6] * len(sides))
    image = F.interpolate(coarse, sides, mode="trilinear" if len(sides) == 3 else "bilinear")
    scores, head = built(image)[0].flatten(1), built.decoder.seg_layers[-1]
    spread, mean = torch.std_mean(scores, 1)
    head.weight /= spread.view(-1, *[1] * (head.weight.ndim - 1))
    head.bias.sub_(mean).div_(spread)
    if background is not None:
        best = ((scores - mean[:, None]) / spread[:, None])[1:].amax(0)
        head.weight[0], head.bias[0] = 0, best.quantile(background) / runs**0.5


def write_task(
    root: Path,
    name: str,
    patch: Sequence[int],
    features: Sequence[int] = (8, 16, 16),
    least_mm: float = 0,
) -> Path:
    """A weights folder of TotalSegmentator's, with all that the task of this name runs.

    A dataset that is there already stays. One that is written as a rough network finds only what
    `with_blob` puts into a scan. With `least_mm`, nnU-Net resamples finer grids to that spacing.
    """
    for task in TASKS[name].chain:
        scheme = "CTNormalization" if task.modality == "CT" else "ZScoreNormalization"
        spacing_mm = np.maximum(task.spacing_mm or (0.9, 0.8, 1.2), least_mm)[::-1].tolist()
        # Vertebrae are numbered anew only where they lie apart.
        share = 0.1 if task.name.startswith("vertebrae_pp") else 0.7
        for seed, (folder, labels) in enumerate(task.parts.items()):
            if (root / folder).exists():
                continue
            own = plans(patch, spacing_mm, features, [scheme])
            own["dataset_name"] = folder
            own["configurations"] = {task.configuration: own["configurations"]["3d_fullres"]}
            write_results(
                root,
                own,
                dataset(len(labels) + task.dropped, [task.modality]),
                folds=task.folds or (0, 1),
                trainer=task.trainer,
                background=1 - share / len(task.parts),
                seed=seed,
            )
            if task.name != name and task.flags[2:]:
                _teach_blob(root / folder, task)
    return root


def with_blob(
    scan: Scan,
    finds: Sequence[str] = BLOB_LABELS,
    radii_mm: Sequence[float] = _ORGAN_RADII_MM,
    place: Sequence[float] = _ORGAN_PLACE,
) -> Scan:
    """The scan with a bright ellipsoid, in which the rough networks find these of `BLOB_LABELS`.

    Each gets a slab along the last axis, and may be found at the rim of a brighter one. The networks
    for the body and for MR find their one class anywhere in it. It must be small beside a window.
    """
    inside = _ellipsoid(scan, radii_mm, place)
    slices = np.flatnonzero(inside.any((0, 1)))
    values = np.zeros(scan.shape[2], np.float32)
    for name, slab in zip(finds, np.array_split(slices, len(finds)), strict=True):
        values[slab] = _ORGAN_HU + _BAND_HU * BLOB_LABELS.index(name)
    return Scan(np.where(inside, values, scan.voxels), scan.affine)


def with_organ(scan: Scan, scale: float = 1) -> Scan:
    """The scan with an ellipsoid of a spleen's size in it, brighter than any bone.

    It must be far smaller than a window, whose norms take off its mean.
    """
    inside = _ellipsoid(scan, [scale * mm for mm in _ORGAN_RADII_MM], _ORGAN_PLACE)
    return Scan(np.where(inside, np.float32(_ORGAN_HU), scan.voxels), scan.affine)


def _ellipsoid(scan: Scan, radii_mm: Sequence[float], place: Sequence[float]) -> Any:
    assert scan.affine is not None
    steps = np.linalg.norm(scan.affine[:3, :3], axis=0) / radii_mm
    sides = zip(scan.shape, place, steps, strict=True)
    x, y, z = np.ix_(*(((np.arange(n) - share * n) * step) ** 2 for n, share, step in sides))
    return x + y + z < 1


def teach_organ(dataset_folder: Path) -> None:
    """Have its class 1 be that ellipsoid alone, by way of one feature of the first and last stage.

    Untrained, each class lies all over the scan, and focused mode would have nothing to leave out.
    """
    with _head_on_brightness(dataset_folder, _ORGAN_HU, 7) as (head, bias):
        head[1], head[:, 0] = 0, 0
        head[1, 0], bias[1] = 6, -8


def _teach_blob(dataset_folder: Path, task: TotalSegmentatorTask) -> None:
    """Have the classes that tasks crop to win in bands of brightness, and no other class anywhere."""
    floor, band = (7, _BAND_HU / CT["std"]) if task.modality == "CT" else (2, 0)
    names = [name for name in (*BLOB_LABELS, "body_trunc") if name in task.labels]
    with _head_on_brightness(dataset_folder, 10 * _ORGAN_HU, floor, _FAINT / 8) as (head, bias):
        head[:], bias[:], bias[0] = 0, -100, 0
        for rank, name in enumerate(names if band else ["liver"]):
            value = task.labels.index(name) + 1
            head[value, 0], bias[value] = rank + 1, -(rank + 1) * (1 + band * rank / 2)


@contextlib.contextmanager
def _head_on_brightness(
    dataset_folder: Path, highest_hu: float, floor: float, faint: float = _FAINT
) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Yield the last layer, whose first input is now how far the normalised scan is over `floor`."""
    (file,) = dataset_folder.glob("*/fold_0/checkpoint_final.pth")
    own = json.loads((plans_file := file.parents[1] / "plans.json").read_text())
    own["foreground_intensity_properties_per_channel"]["0"]["percentile_99_5"] = highest_hu
    plans_file.write_text(json.dumps(own))
    checkpoint = torch.load(file, weights_only=False)
    state = checkpoint["network_weights"]  # in which a layer's other names share its tensors
    last = max(int(name.split(".")[2]) for name in state if name.startswith("decoder.stages."))
    blocks = [
        f"{stage}.convs.{n}"
        for stage in ("encoder.stages.0.0", f"decoder.stages.{last}")
        for n in (0, 1)
    ]
    for number, block in enumerate(blocks):
        weight = state[f"{block}.conv.weight"]
        weight[0] = state[f"{block}.conv.bias"][0] = 0
        weight[0, len(weight) if number == 2 else 0, 1, 1, 1] = faint  # the third reads the skip
        state[f"{block}.norm.weight"][0] = 1e-5**0.5 / faint
        state[f"{block}.norm.bias"][0] = 0 if number else -floor
    yield state[f"decoder.seg_layers.{last}.weight"], state[f"decoder.seg_layers.{last}.bias"]
    torch.save(checkpoint, file)
