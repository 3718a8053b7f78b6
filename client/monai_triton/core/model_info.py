"""What a served model takes and gives, as its config publishes it."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from monai_triton.core import contract
from monai_triton.core.card import ModelCard, VersionCard
from monai_triton.core.contract import Limits
from monai_triton.core.errors import ScanError, ServerError
from monai_triton.core.report import ReportWarning, warning
from monai_triton.core.scan import Scan


@dataclass(frozen=True)
class ModelInfo:
    """A model's config, as far as a request depends on it."""

    name: str
    parameters: dict[str, str]
    types: dict[str, str]  # by tensor, as the protocol names them
    dims: dict[str, tuple[int, ...]]
    gpus: frozenset[int] = frozenset()  # that it runs on, as the server numbers them

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "ModelInfo":
        """Read config.pbtxt as JSON, which is how Triton gives it to clients and to models."""
        tensors = [*config.get("input", []), *config.get("output", [])]
        groups = config.get("instance_group", [])
        return cls(
            config["name"],
            {k: v.get("string_value", "") for k, v in config.get("parameters", {}).items()},
            {t["name"]: t["data_type"].removeprefix("TYPE_") for t in tensors},
            {t["name"]: tuple(int(n) for n in t["dims"]) for t in tensors},
            frozenset(n for group in groups for n in group.get("gpus", [])),
        )

    @cached_property
    def card(self) -> ModelCard:
        """The model's card, as its parameters state it."""
        try:
            return ModelCard.from_parameters(self.parameters)
        except ValueError:
            if "task" in self.parameters:  # our model, whose owner must hear of a mistyped limit
                raise
            return ModelCard()

    @property
    def limits(self) -> Limits:
        """The limits on the size of a scan."""
        return self.card.limits

    @property
    def channels(self) -> list[str]:
        """The names of the input's channels, of which there is at least one."""
        return list(self.card.channels or ["image"])

    def dtype(self, tensor: str) -> np.dtype[Any]:
        """Return the NumPy type of an input or an output."""
        return np.dtype(self.types[tensor].lower().replace("fp", "float"))

    def require_task(self, task: str) -> None:
        """Refuse a model that the client cannot use for this task."""
        if self.card.task != task:
            raise ServerError(f"{self.name} is not a {task} model; see `monai-triton models`")
        if task == "segmentation" and contract.AFFINE not in self.types:
            raise ServerError(
                f"{self.name} keeps the tutorial's contract: its mask is not on the scan's grid, "
                "so only the tutorial's own clients can use it"
            )

    def fitted(self, scan: Scan) -> Scan:
        """Return a 2-D image in the form that this model takes, where that changes no value."""
        voxels, channels = scan.voxels, len(self.channels)
        if scan.picture and channels == 1 < scan.channels == 3 and (voxels == voxels[0]).all():
            return replace(scan, voxels=voxels[0])  # grey, but stored in colour
        if scan.opaque and channels == scan.channels + 1:  # it was trained with the alpha
            colours = voxels.reshape(-1, *scan.shape)
            return replace(scan, voxels=np.concatenate([colours, np.full_like(colours[:1], 255)]))
        array = not scan.files and scan.header is None and not scan.flat
        if array and self.limits.takes_2d and voxels.ndim == 3 and len(voxels) == channels > 1:
            return replace(scan, voxels=voxels[..., None], flat=True)
        return scan

    def check(self, scan: Scan) -> None:
        """Refuse, before anything is sent, what the server would refuse or what would be altered."""
        self.limits.check_shape(tuple(scan.voxels.shape))
        if scan.channels != len(self.channels):
            raise ScanError(
                f"{self.name} takes {len(self.channels)} channel(s) ({', '.join(self.channels)}), "
                f"but this is {contract.format_shape(scan.voxels.shape)}",
                "channels",
            )
        if scan.affine is not None:
            contract.check_affine(scan.affine)
            if self.card.spacing_mm:
                self.limits.check_resampled(scan.shape, scan.affine, self.card.spacing_mm)
        if self.types[contract.IMAGE] == "INT16" and not _fits_int16(scan.voxels):
            raise ScanError(
                f"{self.name} takes int16, which cannot hold this scan's values without loss; "
                "round them, or use a model that takes fp32",
                "lossy",
            )

    def minds_order_of(self, scan: Scan) -> bool:
        """Return whether the scan is DICOM, which has no voxel order, and a version may need one."""
        return scan.dicom and not self.card.any_axis_order

    def warnings(self, scan: Scan, version: VersionCard | None = None) -> list[ReportWarning]:
        """Return the findings that speak against this scan for this version of the model."""
        mismatch = self.card.mismatch(scan.modality)
        found = [warning("wrong_modality", mismatch)] if mismatch else []
        # Where the card does not say, only a 2-D image is known to need no order.
        known = version["axis_order"] if version and "axis_order" in version else 1 in scan.shape
        if self.minds_order_of(scan) and not known:
            message = (
                f"the mask of {self.name} depends on a scan's voxel order, and it is not known in "
                "which order it needs DICOM. Add the model again with --like TRAINING_IMAGE or "
                "--axis-order, or convert the series as its training set was converted"
            )
            found.append(warning("voxel_order", message))
        return found


def _fits_int16(voxels: Any) -> bool:
    kind = str(voxels.dtype).removeprefix("torch.")
    if kind in ("int16", "int8", "uint8", "bool"):
        return True
    in_range = bool(voxels.min() >= -(2**15)) and bool(voxels.max() < 2**15)
    return in_range and ("int" in kind or bool((voxels == voxels.round()).all()))
