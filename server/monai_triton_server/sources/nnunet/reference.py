"""nnU-Net's own predictor and ensembling, on a model with all its stages, for `add`'s proof."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import STOOD_IN
from monai_triton_server.sources import references
from monai_triton_server.sources.nnunet.members import TRAINERS, NnunetMember
from monai_triton_server.sources.nnunet.model import is_stock
from monai_triton_server.sources.references import ReducedRun, ReferenceResult

# A proof runs on the CPU. With more work than this in a window, it would take many minutes.
_MOST_FLOPS = 2e12
_RUNNER = Path(__file__).with_name("runner.py")


@dataclass(frozen=True)
class NnunetReference:
    """Runs the chain that ends in `last`, and then keeps the largest part of each of the `unions`."""

    last: NnunetMember
    unions: Sequence[tuple[int, ...]]

    def __call__(self, files: Sequence[Path], folder: Path) -> ReferenceResult:
        """Run nnU-Net. nnUNetTrainer may stand in for a trainer that is not in doubt."""
        members, models, caveats = list(dict.fromkeys(self.last.chain)), [], []
        reduced: dict[NnunetMember, ReducedRun] = {}
        for number, member in enumerate(members):
            model, mirror_axes, folds = member.model, member.mirror_axes, len(member.model.folds)
            if self._is_costly(member):
                folds, mirror_axes = 1, mirror_axes[-1:]
                reduced[member] = ReducedRun(folds, tuple(member.steps.flips(mirror_axes)))
                whose = f" of {model.training.configuration}" if members[1:] else ""
                caveats.append(
                    f"to save minutes, both ran only fold {model.folds[0]} and "
                    f"{2 ** len(mirror_axes)} flip(s){whose}; any other fold's network was compared alone"
                )
            model.write_plain(folder / f"model{number}", folds)
            models.append(
                {
                    "trainer": model.training.trainer,
                    "may_stand_in": not member.doubt,
                    "folds": folds,
                    "mirror_axes": mirror_axes,
                    "step": member.step,
                    "first_stage": member.first_stage and members.index(member.first_stage),
                }
            )
        partners = [members.index(partner) for partner in self.last.partners]
        job = {"files": list(map(str, files)), "models": models, "partners": partners}
        (folder / "job.json").write_text(json.dumps(job | {"unions": self.unions}))
        _run(folder)
        for number, member in enumerate(members):
            if (folder / f"model{number}/lacks_trainer").exists():
                if member.doubt:
                    raise MonaiTritonError(member.doubt)
                trainer, same = (
                    member.model.training.trainer,
                    "whose network nnUNetTrainer builds too",
                )
                caveats.append(f"it lacks {trainer}, {same if is_stock(trainer) else STOOD_IN}")
        with np.load(folder / "scores.npz") as kept:
            scores = references.ScoreSample.of(kept)
        name, mask = f"nnU-Net {references.installed_version('nnunetv2')}", folder / "mask.nii.gz"
        runs = [reduced.get(member) for member in self.last.chain]
        return ReferenceResult(name, mask, scores, tuple(dict.fromkeys(caveats)), runs)

    def _is_costly(self, member: NnunetMember) -> bool:
        """The scan is about one of the last network's windows, of which a 2-D network runs each slice."""
        passes = len(member.model.folds) << len(member.mirror_axes)
        slices = self.last.steps.window[0] if member.steps.window[0] == 1 else 1
        return passes > 2 and passes * slices * member.model.window_flops > _MOST_FLOPS


def _run(folder: Path) -> None:
    paths = dict.fromkeys(("nnUNet_raw", "nnUNet_preprocessed", "nnUNet_results"), str(folder))
    paths["PYTHONPATH"] = references.search_path(sys.path)
    if trainers := os.environ.get(TRAINERS):
        paths[TRAINERS] = references.search_path(trainers.split(os.pathsep))
    references.run_python("nnU-Net itself fails on the proof's scan", [_RUNNER], folder, paths)
