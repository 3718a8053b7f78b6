"""A task as TotalSegmentator itself runs it, for `add`'s proof. Its usage reports are off."""

import json
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import torch

from monai_triton_server.plan.ops.resizing import steps_per_unit
from monai_triton_server.sources import references
from monai_triton_server.sources.nnunet.model import NnunetModel
from monai_triton_server.sources.references import ReferenceResult, RunReference
from monai_triton_server.sources.totalsegmentator.tasks import TotalSegmentatorTask

# Before 2.16 it resamples by a spline. Only its two oldest tasks are known to be as in 2.18 since then.
_EARLIEST, _EARLIEST_BY_TASK = (2, 18), {"total": (2, 16), "total_mr": (2, 16)}
_RUNNER = str(Path(__file__).with_name("runner.py"))


@dataclass(frozen=True)
class TaskReference:
    """TotalSegmentator with our copy of the `models` of a task's whole chain, by their datasets."""

    task: TotalSegmentatorTask
    models: Mapping[str, NnunetModel]

    def runs(self, step: float) -> tuple[RunReference | str, RunReference | None]:
        """Return the reference of the last stage alone, or why there is none, and of the chain."""
        task, earliest = self.task, _EARLIEST_BY_TASK.get(self.task.flags[1], _EARLIEST)
        if step != task.step:
            return f"TotalSegmentator runs {task.name} only with a step of {task.step}", None
        if tuple(map(int, _version().split(".")[:2])) < earliest:
            return "TotalSegmentator {}.{} or newer is not installed here".format(*earliest), None
        if not task.release:  # the command would want the user's key, which the proof does not read
            return self._last_stage, None
        if not task.chain[1:]:
            return self._command, None
        return self._last_stage, self._whole_chain if task.chain[2:] else self._command

    def _command(self, files: Sequence[Path], folder: Path) -> ReferenceResult:
        command = ["-m", "totalsegmentator.bin.TotalSegmentator", *self.task.flags, "--ml"]
        return self._run([*command, "--device", "cpu", "--nr_thr_saving", "1"], files[0], folder)

    def _last_stage(self, files: Sequence[Path], folder: Path) -> ReferenceResult:
        return self._run([_RUNNER, "last_stage", *self.task.flags], files[0], folder)

    def _whole_chain(self, files: Sequence[Path], folder: Path) -> ReferenceResult:
        done = self._run([_RUNNER, "whole_chain", *self.task.flags], files[0], folder)
        caveat = "its fault in naming the CPU to an earlier task was worked around"
        return replace(done, caveats=(*done.caveats, caveat))

    def _run(self, program: Sequence[str], scan: Path, folder: Path) -> ReferenceResult:
        """An MR of small values is scaled up first."""
        mask, caveats = folder / "mask.nii.gz", []
        if self.task.modality == "MR":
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
        for dataset, model in self.models.items():
            own = folder / "weights" / dataset / model.results.folder.name
            model.write_plain(own, len(model.networks))
        paths = {"TOTALSEG_HOME_DIR": str(folder), "TOTALSEG_WEIGHTS_PATH": str(folder / "weights")}
        paths["PYTHONPATH"] = references.search_path(sys.path)
        failure = "TotalSegmentator itself fails on the proof's scan"
        references.run_python(failure, [*program, "-i", scan, "-o", mask], folder, paths)
        return ReferenceResult(f"TotalSegmentator {_version()}", mask, None, tuple(caveats))


def _version() -> str:
    return references.installed_version("TotalSegmentator") or "0"
