"""What nnU-Net does around its network, as the steps of a `pipeline.json`."""

import math
from typing import Any

from monai_triton_server.messages import explained
from monai_triton_server.plan import stored
from monai_triton_server.plan.labels import name_outside
from monai_triton_server.plan.ops.decoding import PaintRegions
from monai_triton_server.plan.ops.label_resizing import ResizeWithLabels
from monai_triton_server.plan.ops.monai_step import IMAGE_KEY
from monai_triton_server.plan.ops.normalising import ClipAndScale, NormaliseChannels, Scheme
from monai_triton_server.plan.ops.resizing import CropNonzero, PermuteAxes, ResizeByFaces
from monai_triton_server.plan.stored import SpecError, Step, validating
from monai_triton_server.sources.axis_order import orientation_step
from monai_triton_server.sources.base import gpu_batch, pred_step
from monai_triton_server.sources.nnunet.model import NnunetModel
from monai_triton_server.sources.nnunet.plans import DatasetJson

_PICTURES, _TIFF = "NaturalImage2DIO", "Tiff3DIO"
_REORIENTING = ("NibabelIOWithReorient", "SimpleITKIOWithReorient")
_READERS = ("SimpleITKIO", "NibabelIO", _TIFF, _PICTURES, *_REORIENTING)
_SCHEMES: dict[str, Scheme] = {
    "ZScoreNormalization": "z_score",
    "RescaleTo01Normalization": "range",
    "RGBTo01Normalization": "bytes",
    "NoNormalization": "none",
}
_NO_RESAMPLING = "no_resampling_hack"
_SCIPY, _TORCH = "resample_data_or_seg_to_shape", "resample_torch_fornnunet"
# The arguments of each resampling that must be as they are by default.
_USUAL = {"is_seg": False, "separate_z_anisotropy_threshold": 3, "order_z": 0}
_USUAL_IN_TORCH = {"mode": "linear", "aniso_axis_mode": "nearest-exact"}
_VOXELS_IN_A_CALL = 2**21


class NnunetSteps:
    """The steps of one model. The plans' sizes are in the network's axis order, a step's in the scan's."""

    def __init__(self, model: NnunetModel) -> None:
        self._model, self._configuration = model, model.configuration
        reader, patch = model.plans.image_reader_writer, model.configuration.patch_size
        if reader not in _READERS:
            raise SpecError(f"the reader {reader} cannot be served; {', '.join(_READERS)} can")
        self.reorients, self.pictures = reader in _REORIENTING, reader == _PICTURES
        self.has_orientation = reader not in (_PICTURES, _TIFF)  # whether its files can state one
        # Every reader reverses the file's axes.
        self._axes = [2 - axis for axis in model.plans.transpose_forward]
        self._slice_axis = 0 if len(patch) == 2 else None
        self.window = [1, *patch][-3:]
        if self.pictures and (len(patch), self._axes[0]) != (2, 2):
            raise SpecError(f"a model that reads pictures must be 2d, not {len(patch)}d")
        if self.pictures:  # the engine holds a picture with its short axis last
            self._axes, self._slice_axis, self.window = [*self._axes[1:], 2], 2, [*patch, 1]

    def input(self) -> stored.InputSpec:
        """Return the images that the model takes."""
        given = self._model.dataset.channels(self._configuration.normalization_schemes)
        names = [name.replace(",", " ") for name in given]
        modality = {"CT": "CT", "MR": "MR", "MRI": "MR"}.get(names[0].strip().upper())
        median = self._model.plans.original_median_spacing_after_transp[0]
        spacing = self._in_scan_order([min(median, 10), *self._configuration.spacing][-3:])
        return stored.InputSpec(
            channels=tuple(
                f"{n} {c}".strip() if names.count(n) > 1 or not n else n
                for c, n in enumerate(names)
            ),
            spatial_dims=2 if self.pictures else 3,
            modality=modality,
            hounsfield=modality == "CT",
            typical_spacing_mm=(1, 1, 1) if self.pictures else spacing,
        )

    def preprocessing(self) -> list[Step]:
        """Return the steps before the network. nnU-Net transposes first; doing so last is cheaper."""
        channels = range(len(self._model.dataset.channel_names))
        with validating("plans.json cannot be served"):
            ops = [
                CropNonzero(),
                NormaliseChannels(channels=tuple(map(self._scheme, channels))),
                *self._resizing(),
                PermuteAxes.model_validate({"axes": self._axes}),
            ]
        return [*([orientation_step("RAS")] if self.reorients else []), *(op.step() for op in ops)]

    def inferer(self, step: float) -> Step:
        """Return the inferer, whose windows are `step` of a side apart."""
        inferer = {"_target_": stored.EVEN_WINDOWS, "roi_size": self.window, "step": step}
        # On the CPU, torch has a slow way for a single small window. Large ones take much memory.
        inferer["sw_batch_size"] = min(max(_VOXELS_IN_A_CALL // math.prod(self.window), 1), 4)
        return inferer if self._slice_axis is None else inferer | {"slice_axis": self._slice_axis}

    def network(self, name: str, classes: int, folds: int) -> stored.NetworkRef:
        """Return how to call a Triton model of this `name` on the model's windows."""
        batch = gpu_batch(self.window, self._model.input_channels + classes)
        return stored.NetworkRef(model=name, out_channels=classes, gpu_batch=batch, folds=folds)

    def flips(self, mirror_axes: tuple[int, ...]) -> list[int]:
        """Return the windows' axes that correspond to the network's `mirror_axes`."""
        sides = [axis for axis in range(3) if axis != self._slice_axis]
        return sorted({sides[axis] for axis in mirror_axes})

    def _in_scan_order(self, sizes: list[Any]) -> tuple[Any, Any, Any]:
        x, y, z = (sizes[self._axes.index(axis)] for axis in range(3))
        return x, y, z

    def _scheme(self, channel: int) -> Scheme:
        with explained(f"plans.json has no valid normalisation for channel {channel}"):
            name = self._configuration.normalization_schemes[channel]
            masked = self._configuration.use_mask_for_norm[channel]
            if name == "CTNormalization":
                seen = self._model.plans.intensities[channel]
                low, high = seen["percentile_00_5"], seen["percentile_99_5"]
                return ClipAndScale(low=low, high=high, mean=seen["mean"], std=seen["std"])
        if (scheme := _SCHEMES.get(name)) is None:
            raise SpecError(f"the normalisation {name} is not nnU-Net's, and cannot be served")
        return "masked_z_score" if scheme == "z_score" and masked else scheme

    def _resizing(self) -> list[ResizeByFaces]:
        given = self._configuration
        forth, back = given.resampling_fn_data_kwargs, given.resampling_fn_probabilities_kwargs
        function, other = given.resampling_fn_data, given.resampling_fn_probabilities
        if function == other == _NO_RESAMPLING or (self.pictures and given.spacing == [1, 1]):
            return []
        if self.pictures:
            raise SpecError(
                f"pictures that are resampled, here to {given.spacing}, cannot be served"
            )
        if not {function, other} <= {_SCIPY, _TORCH}:
            raise SpecError(f"resampling by {function}, and back by {other}, cannot be served")
        _require_usual(forth)
        _require_usual(back)
        spacing = self._in_scan_order([None, *given.spacing][-3:])
        ways = {"there": _interpolation(function, forth), "back": _interpolation(other, back)}
        if not given.previous_stage:
            return [ResizeByFaces.model_validate({"spacing_mm": spacing, **ways})]
        function, arguments = given.resampling_fn_seg or "nothing", given.resampling_fn_seg_kwargs
        if function not in (_SCIPY, _TORCH):
            raise SpecError(f"resampling the first stage's mask by {function} cannot be served")
        _require_usual(
            {"is_seg": False} | arguments, is_seg=True, memefficient_seg_resampling=False
        )
        labels = {"labels": _interpolation(function, arguments), "axes": self._axes}
        return [ResizeWithLabels.model_validate({"spacing_mm": spacing, **ways, **labels})]


def _require_usual(arguments: dict[str, Any], **otherwise: object) -> None:
    for name, usual in (_USUAL | _USUAL_IN_TORCH | otherwise).items():
        if arguments.get(name, usual) != usual:
            raise SpecError(f"resampling with {name} {arguments[name]} cannot be served")


def _interpolation(function: str, arguments: dict[str, Any]) -> dict[str, Any]:
    if function == _TORCH:
        return {"order": 1, "by_slice": arguments.get("force_separate_z"), "rounding": "torch"}
    by_slice = arguments.get("force_separate_z", False)
    return {"order": arguments.get("order", 3), "by_slice": by_slice}


def decoding(dataset: DatasetJson) -> list[Step]:
    """Return the steps that take the scores back to the scan's grid, and make labels there."""
    back = pred_step("Invertd", orig_keys=IMAGE_KEY, nearest_interp=False)
    if dataset.regions:
        return [back, PaintRegions(values=tuple(dataset.regions_class_order or ())).step()]
    return [back, pred_step("AsDiscreted", argmax=True)]


def labels(dataset: DatasetJson) -> tuple[stored.Label, ...]:
    """Return the mask's labels. A region's label is what the later regions leave of that region."""
    names: dict[int, list[str]] = {}
    if regions := list((dataset.regions or {}).items()):
        for at, value in enumerate(dataset.regions_class_order or ()):
            name, members = regions[at]
            covering = [other for other, values in regions[at + 1 :] if values & members]
            names.setdefault(value, []).append(name_outside(name, covering))
    else:
        for value in range(dataset.classes):
            names[value] = [name for name, members in dataset.members.items() if members == {value}]
        if not all(names.values()):
            raise SpecError("the labels in dataset.json must count from 0 without a gap")
    return tuple(stored.Label(value=v, name=" and ".join(names[v])) for v in sorted(names) if v)
