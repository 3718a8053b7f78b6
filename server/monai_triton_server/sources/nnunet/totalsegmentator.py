"""One of TotalSegmentator's tasks as a `Source`: nnU-Net models, on a grid that they share."""

import copy
import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import nibabel
import torch
from typing_extensions import override

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.plan import stored
from monai_triton_server.plan.ops.resizing import ResizeByCentres, steps_per_unit
from monai_triton_server.sources import references
from monai_triton_server.sources.axis_order import TAKES_NO_ORDER, orientation_step
from monai_triton_server.sources.base import Description, Source, SourceOptions, TrainedModel
from monai_triton_server.sources.downloads import fetch_zip
from monai_triton_server.sources.nnunet import folders, steps
from monai_triton_server.sources.nnunet.model import NnunetModel
from monai_triton_server.sources.nnunet.tasks import TotalSegmentatorTask
from monai_triton_server.sources.references import ReferenceResult

RELEASES = "https://github.com/wasserth/TotalSegmentator/releases/download"
STEP = 0.8
_EARLIEST = (2, 16)  # earlier releases of TotalSegmentator resample by a spline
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
        other_folds = selection.folds not in (None, ("0",))
        if selection.configuration or selection.weights_key or other_folds:
            raise MonaiTritonError(
                f"{self.name} has one configuration, with the one set of weights of fold 0"
            )
        say(_CREDIT)
        self._step = selection.step or STEP
        self._models = [self._part(name, selection.weights, say) for name in self._task.parts]
        # All parts give as many classes as the widest, since they share a Triton model.
        self._classes = max(model.dataset.classes for model in self._models)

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
            raise stored.SpecError(f"{dataset} must take one channel and give {wanted} classes")
        return model

    @override
    def describe(
        self, network_name: str, keep_largest: bool, axis_order: str | None, say: Say
    ) -> Description:
        if axis_order:
            raise stored.SpecError(TAKES_NO_ORDER)
        task, own = self._task, [steps.NnunetSteps(model) for model in self._models]
        largest = max(own, key=lambda part: math.prod(part.window))
        values = {name: value for value, name in enumerate(task.labels, 1)}
        parts = [
            stored.StoredPart(
                preprocessing=tuple(part.preprocessing()),
                values=(0, *map(values.__getitem__, names), *[0] * self._classes)[: self._classes],
                inferer=None if part.window == largest.window else part.inferer(self._step),
                reduced_scout=True,
            )
            for part, names in zip(own, task.parts.values(), strict=True)
        ]
        spacing_mm = (task.spacing_mm,) * 3
        spec = stored.PipelineSpec(
            input=stored.InputSpec(
                modality=task.modality,
                hounsfield=task.modality == "CT",
                typical_spacing_mm=spacing_mm,
            ),
            preprocessing=(orientation_step("RAS"), ResizeByCentres(spacing_mm=spacing_mm).step()),
            inferer=largest.inferer(self._step),
            network=largest.network(network_name, self._classes, len(parts)),
            postprocessing=tuple(steps.decoding(self._models[0].dataset)),
            labels=tuple(stored.Label(value=value, name=name) for name, value in values.items()),
            keep_largest=keep_largest,
            parts=tuple(parts),
        )
        return spec, (1, *largest.window)

    def load(self, given: Path | None = None, key: str | None = None) -> TrainedModel:
        """Return a network for each part, with the weights that `select` has loaded."""
        networks = [_widened(model.networks[0], self._classes) for model in self._models]
        self._version = references.installed_version("TotalSegmentator") or "0"
        reference: references.RunReference | str = self._run_command
        if self._step != STEP:
            reference = f"TotalSegmentator runs only with a step of {STEP}"
        elif tuple(map(int, self._version.split(".")[:2])) < _EARLIEST:
            reference = "TotalSegmentator {}.{} or newer is not installed here".format(*_EARLIEST)
        files = [model.files[0] for model in self._models]
        about = stored.About(
            title=f"TotalSegmentator's task {self.name} ({self._task.release})",
            citations=(_CT_PAPER, *[_MR_PAPER] * (self._task.modality == "MR")),
            licence="Apache-2.0",
        )
        return TrainedModel(networks, files, reference, trained_in_half=True, about=about)

    def _run_command(self, files: Sequence[Path], folder: Path) -> ReferenceResult:
        """Run TotalSegmentator with its usage reports off. An MR of small values is scaled up."""
        scan, mask, caveats = files[0], folder / "mask.nii.gz", []
        if self._task.modality == "MR":
            image: Any = nibabel.load(scan)
            voxels = image.get_fdata()
            if (factor := steps_per_unit(torch.from_numpy(voxels))) != 1:
                scaled = nibabel.Nifti1Image(
                    voxels * factor, image.affine, image.header, dtype=voxels.dtype
                )
                nibabel.save(scaled, scan := folder / "scaled.nii")
                caveats.append(
                    f"it got the scan times {factor:,.0f}, since it cuts values to whole numbers"
                )
        config = {"totalseg_id": "proof", "send_usage_stats": False, "prediction_counter": 0}
        (folder / "config.json").write_text(json.dumps(config))
        for dataset, model in zip(self._task.parts, self._models, strict=True):
            model.write_plain(folder / "weights" / dataset / model.results.folder.name, 1)
        paths = {"TOTALSEG_HOME_DIR": str(folder), "TOTALSEG_WEIGHTS_PATH": str(folder / "weights")}
        paths["PYTHONPATH"] = references.search_path(sys.path)
        command = ["-m", "totalsegmentator.bin.TotalSegmentator", *self._task.flags, "--ml"]
        command += ["--device", "cpu", "--nr_thr_saving", "1", "-i", str(scan), "-o", str(mask)]
        failure = "TotalSegmentator itself fails on the proof's scan"
        references.run_python(failure, command, folder, paths)
        return ReferenceResult(f"TotalSegmentator {self._version}", mask, None, tuple(caveats))


def _widened(network: Any, classes: int) -> Any:
    """Return a copy with more classes. The new ones repeat the background's score, so never win."""
    network = copy.deepcopy(network)
    head = network.decoder.seg_layers[-1]
    rows = torch.tensor([*range(head.out_channels), *[0] * (classes - head.out_channels)])
    head.weight, head.bias = (
        torch.nn.Parameter(p.detach()[rows]) for p in (head.weight, head.bias)
    )
    head.out_channels = classes
    return network
