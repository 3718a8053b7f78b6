"""One of TotalSegmentator's tasks as a `Source`: nnU-Net models, on a grid that they share."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import nibabel
import torch
from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.plan.ops.resizing import ResizeByCentres, steps_per_unit
from monai_triton_server.plan.stored import (
    About,
    InputSpec,
    Label,
    PipelineSpec,
    SpecError,
    StoredPart,
)
from monai_triton_server.sources.axis_order import orientation_step
from monai_triton_server.sources.base import Description, Source, SourceOptions, TrainedModel
from monai_triton_server.sources.downloads import fetch_zip
from monai_triton_server.sources.nnunet import folders, network, steps
from monai_triton_server.sources.nnunet.model import NnunetModel
from monai_triton_server.sources.nnunet.reference import totalsegmentator_reference
from monai_triton_server.sources.nnunet.tasks import TotalSegmentatorTask
from monai_triton_server.sources.references import ReferenceResult, RunReference

RELEASES = "https://github.com/wasserth/TotalSegmentator/releases/download"
STEP = 0.8
_CREDIT = (
    "TotalSegmentator is the work of Wasserthal et al., University Hospital Basel (Apache-2.0), on "
    "nnU-Net by Isensee et al. Please cite both: https://github.com/wasserth/TotalSegmentator"
)
_CT_PAPER = (
    "Wasserthal J, Breit HC, Meyer MT, et al. TotalSegmentator: Robust Segmentation of 104 Anatomic "
    "Structures in CT Images. Radiol Artif Intell. 2023;5(5):e230024. doi:10.1148/ryai.230024"
)
_MR_PAPER = (
    "Akinci D'Antonoli T, Berger LK, Indrakanti AK, et al. TotalSegmentator MRI: Robust "
    "Sequence-independent Segmentation of Multiple Anatomic Structures in MRI. Radiology. "
    "2025;314(2):e241613. doi:10.1148/radiol.241613"
)


class TotalSegmentatorSource(Source):
    """A task, with weights from the user's folder, from TotalSegmentator's, or else downloaded."""

    def __init__(self, task: TotalSegmentatorTask, scratch: Path) -> None:
        self._task, self._scratch, self.name = task, scratch, task.name

    def select(self, selection: SourceOptions, say: Say) -> None:
        """Find or download the parts, whose plans are needed to describe the task."""
        if (
            selection.configuration
            or selection.weights_key
            or selection.folds not in (None, ("0",))
        ):
            raise MonaiTritonError(
                f"{self.name} has one configuration, with the one set of weights of fold 0"
            )
        say(_CREDIT)
        self._step = selection.step or STEP
        self._models = [self._part(name, selection.weights, say) for name in self._task.parts]

    def _part(self, dataset: str, given: Path | None, say: Say) -> NnunetModel:
        task, url = self._task, f"{RELEASES}/{self._task.release}/{dataset}.zip"
        home = Path(os.environ.get("TOTALSEG_HOME_DIR") or Path.home() / ".totalsegmentator")
        root = given or Path(os.environ.get("TOTALSEG_WEIGHTS_PATH") or home / "nnunet/results")
        places = [root / dataset, root / "nnunet/results" / dataset, root / f"{dataset}.zip"]
        place = next(filter(Path.exists, [root] if root.stem == dataset else places), None)
        if not place and given:
            raise MonaiTritonError(
                f"{given} holds no {dataset}, as a folder or a zip; it is at {url}"
            )
        say(f"Taking {place}." if place else f"Taking {url}.")
        name = f"{task.trainer}__nnUNetPlans__3d_fullres"
        found = [r for r in folders.find(place or fetch_zip(url)) if r.folder.name == name]
        if not found:
            raise MonaiTritonError(f"{place or url} holds no {name} with its plans and its fold")
        model = NnunetModel(found[0], found[0].folds(["0"], say), self._scratch)
        wanted, stated = len(task.parts[dataset]) + 1, model.dataset
        if stated.regions or stated.classes < wanted or len(stated.channel_names) > 1:
            raise SpecError(f"{dataset} must take one channel and give {wanted} classes")
        return model

    @property
    def _classes(self) -> int:
        """The classes of the widest part. All parts give as many, since they share a Triton model."""
        return max(model.dataset.classes for model in self._models)

    @override
    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> Description:
        if axis_order:
            raise SpecError(
                f"--axis-order and --like are for a model that does not reorient; {self.name} does"
            )
        task, own = self._task, [steps.NnunetSteps(model) for model in self._models]
        largest = max(own, key=lambda part: math.prod(part.window))
        values = {name: value for value, name in enumerate(task.labels, 1)}
        parts = [
            StoredPart(
                preprocessing=tuple(part.preprocessing()),
                values=(0, *map(values.__getitem__, names), *[0] * self._classes)[: self._classes],
                inferer=None if part.window == largest.window else part.inferer(self._step),
                reduced_scout=True,
            )
            for part, names in zip(own, task.parts.values(), strict=True)
        ]
        spacing_mm = (task.spacing_mm,) * 3
        spec = PipelineSpec(
            input=InputSpec(
                modality=task.modality,
                hounsfield=task.modality == "CT",
                typical_spacing_mm=spacing_mm,
            ),
            preprocessing=(orientation_step("RAS"), ResizeByCentres(spacing_mm=spacing_mm).step()),
            inferer=largest.inferer(self._step),
            network=largest.network(network_name, self._classes, len(parts)),
            postprocessing=tuple(steps.decoding(self._models[0].dataset)),
            labels=tuple(Label(value=value, name=name) for name, value in values.items()),
            keep_largest=keep_largest,
            parts=tuple(parts),
        )
        return spec, (1, *largest.window)

    def load(self, given: Path | None = None, key: str | None = None) -> TrainedModel:
        """Return a network for each part, with the weights that `select` has loaded."""
        networks = [network.widened(model.networks[0], self._classes) for model in self._models]
        reference = totalsegmentator_reference(self._task, self._models)
        if self._step != STEP:
            reference = f"TotalSegmentator runs only with a step of {STEP}"
        if callable(reference) and self._task.modality == "MR":
            reference = partial(_in_whole_numbers, reference)
        files = [model.files[0] for model in self._models]
        about = About(
            title=f"TotalSegmentator's task {self.name} ({self._task.release})",
            citations=(_CT_PAPER, *[_MR_PAPER] * (self._task.modality == "MR")),
            licence="Apache-2.0",
        )
        return TrainedModel(networks, files, reference, trained_in_half=True, about=about)


def _in_whole_numbers(
    reference: RunReference, files: Sequence[Path], folder: Path
) -> ReferenceResult:
    """Run the reference on an MR, scaled up if its values are too small to be cut to whole numbers."""
    image: Any = nibabel.load(files[0])
    voxels = image.get_fdata()
    if (factor := steps_per_unit(torch.from_numpy(voxels))) == 1:
        return reference(files, folder)
    scaled = nibabel.Nifti1Image(voxels * factor, image.affine, image.header, dtype=voxels.dtype)
    nibabel.save(scaled, file := folder / "scaled.nii")
    caveat = f"it got the scan times {factor:,.0f}, since it cuts values to whole numbers"
    return replace(reference([file], folder), caveats=(caveat,))
