"""Have MONAI run a bundle in another process, from a file to a file."""

import importlib.util
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
import yaml
from monai.bundle import ConfigParser

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.ops.monai_step import NEVER_INVERTED
from monai_triton_server.sources.base import ReferenceResult, ScoreSample
from monai_triton_server.sources.bundle.config import TARGET, Config, map_components, step_name
from monai_triton_server.sources.bundle.describe import ParsedBundle
from monai_triton_server.sources.bundle.streams import keys_of
from monai_triton_server.sources.bundle.weights import LoadedWeights
from monai_triton_server.sources.bundle.workflow import EVALUATOR
from monai_triton_server.sources.checkpoints import NUMPY_GLOBALS

OWN_WORKFLOW = "the bundle's own MONAI workflow"
PARTS_ALONE = "MONAI's own transforms and inferer"
_RUNNER = Path(__file__).with_name("runner.py")
_SAVED = "output-mask"
_NAMING = ("writer", "output_format", "output_name_formatter", "folder_layout", "data_root_dir")


class _RunError(MonaiTritonError):
    """The other process has failed."""


@dataclass(frozen=True)
class BundleReference:
    """A `Reference`. Only paths and the device are overridden, and all else is a caveat."""

    reading: ParsedBundle
    loaded: LoadedWeights
    is_bundle: bool  # or else the workflow is one that we wrote

    def __call__(self, files: Sequence[Path], folder: Path) -> ReferenceResult:
        """By the bundle's own workflow or, where that cannot run here, by its parts."""
        workflow, caveats = self.reading.workflow, list(self._caveats())
        if workflow.evaluator and workflow.dataset and self.is_bundle:
            try:
                return self._run(files, folder / "own", caveats, reduced=False)
            except _RunError as error:
                caveats.append(f"its own workflow fails here ({error}), so only its parts ran")
        elif workflow.evaluator and self.is_bundle:
            caveats.append("its own dataset cannot be given a file, so only its parts ran")
        try:
            return self._run(files, folder / "parts", caveats, reduced=True)
        except _RunError as error:
            raise MonaiTritonError(
                f"MONAI cannot run {workflow.bundle.name} on that scan ({error}), so it was not "
                "added. Pass a scan that suits it with --check-scan, or add it unproved with "
                "--no-check."
            ) from error

    def _caveats(self) -> Iterator[str]:
        reading, bundle = self.reading, self.reading.workflow.bundle
        yield from (*bundle.updates, *self.loaded.notes)
        if self.loaded.stand_ins and self.is_bundle:
            yield "MONAI cannot load the checkpoint as it is, so it got the weights that were found in it"
        names = {step["_target_"] for step in (*reading.before.steps, *reading.after.steps)}
        if "Invertd" in names and names & {*NEVER_INVERTED} and self.is_bundle:
            yield "Invertd left NormalizeIntensityd alone, as it did before MONAI 1.6.2"
        if "itkreader" in str(reading.before.components).lower() and not _has_itk():
            yield "NibabelReader stood in for ITKReader, which needs the itk extra"
        for statement in reading.workflow.statements()[1]:
            yield f"what follows the evaluator's run is neither served nor compared: {statement}"

    def _run(
        self, files: Sequence[Path], folder: Path, caveats: list[str], reduced: bool
    ) -> ReferenceResult:
        workflow, bundle = self.reading.workflow, self.reading.workflow.bundle
        (folder / ".job").mkdir(parents=True)
        for entry in bundle.folder.iterdir() if self.is_bundle else ():  # for its relative paths
            if not re.fullmatch(r"output(-.*)?|\.job|scores\.npz", entry.name):
                (folder / entry.name).symlink_to(entry)
        stand_ins = {}
        for number, (file, content) in enumerate(self.loaded.stand_ins.items()):
            stand_ins[str(file.resolve())] = copy = f".job/{number}.pt"
            torch.save(content, folder / copy)
        job = {
            "config": ".job/inference.yaml",
            "metadata": ".job/metadata.json",
            "paths": [str(bundle.folder)] if bundle.trust else [],
            "evaluator": workflow.evaluator or EVALUATOR,
            "pred_keys": self.reading.pred_keys,
            "classifies": not self.reading.segmenting,
            "flips": bundle.recipe.flips,
            "output": bundle.recipe.output,
            "stand_ins": stand_ins,
            "numpy_globals": {n: f"{v.__module__}:{v.__name__}" for n, v in NUMPY_GLOBALS.items()},
        }
        config = self._config(self._data(files, folder), reduced)
        (folder / ".job/inference.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (folder / ".job/metadata.json").write_text(json.dumps(bundle.metadata))
        (folder / ".job/job.json").write_text(json.dumps(job))
        _run_runner(folder)
        with np.load(folder / "scores.npz") as kept:
            scores = ScoreSample(kept["values"], tuple(kept["shape"].tolist()), int(kept["step"]))
            result = kept["output"] if "output" in kept else next(folder.glob(f"{_SAVED}/*"), None)
            affine = kept.get("affine")
        if result is None:
            raise _RunError("it saved no mask")
        runner = PARTS_ALONE if reduced else OWN_WORKFLOW
        return ReferenceResult(runner, result, scores, tuple(caveats), affine=affine)

    def _data(self, files: Sequence[Path], folder: Path) -> Config:
        """The scan as the chain expects it: a file for each key, or all channels under one."""
        before, paths = self.reading.before, [str(file) for file in files]
        readers = (c for c in before.components if step_name(c[TARGET]) == "LoadImaged")
        data: Config = {key: paths[0] for reader in readers for key in keys_of(reader)}
        if len(before.inputs) > 1:
            return data | dict(zip(before.inputs, paths, strict=True))
        if before.channel_dim is not None:
            images: list[Any] = [nibabel.load(path) for path in paths]
            stack = np.stack([np.asarray(image.dataobj) for image in images], before.channel_dim)
            paths = [str(folder / ".job/channels.nii")]
            nibabel.save(nibabel.Nifti1Image(stack, images[0].affine), paths[0])
        return data | {before.inputs[0]: paths if paths[1:] else paths[0]}

    def _config(self, data: Config, reduced: bool) -> Config:
        reading, workflow = self.reading, self.reading.workflow
        parser = ConfigParser(map_components(self.loaded.config, self._with_our_paths))
        evaluator = workflow.evaluator or EVALUATOR
        if reduced:
            workflow.reduce(parser)
            key = reading.before.key
            chain: list[Any] = [f"@{workflow.pre}"]
            if "LoadImage" not in str(reading.before.components):
                chain.insert(
                    0, {"_target_": "LoadImaged", "keys": key, "ensure_channel_first": True}
                )
            if key != "image":
                chain.append({"_target_": "CopyItemsd", "keys": key, "names": "image"})
            dataset = {"_target_": "Dataset", "data": [data], "transform": _composed(chain)}
            parser[f"{evaluator}::val_data_loader"] = {"_target_": "DataLoader", "dataset": dataset}
        else:
            parser[f"{workflow.dataset}::data"] = [data]
        if reading.segmenting and not reading.after.saver:
            saver = {"_target_": "SaveImaged", "keys": reading.after.key, "output_dir": _SAVED}
            chain = [f"@{workflow.post}", saver | {"separate_folder": False}]
            if workflow.post == f"{evaluator}::postprocessing":
                chain[0] = parser[workflow.post]
            parser[f"{evaluator}::postprocessing"] = _composed(chain)
        return dict(parser.get())

    def _with_our_paths(self, component: Config) -> Config:
        name, after = step_name(component["_target_"]), self.reading.after
        if "DataLoader" in name:  # in this one process
            workers = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
            return {k: v for k, v in component.items() if k not in workers}
        if name == "LoadImaged" and "itkreader" in str(component).lower() and not _has_itk():
            kept = (
                "_target_",
                "keys",
                "dtype",
                "image_only",
                "ensure_channel_first",
                "channel_dim",
            )
            return {k: v for k, v in component.items() if k in kept}
        if name != "SaveImaged":
            return component
        if not after.saver or component["output_dir"] != after.saver["output_dir"]:
            return {k: v for k, v in component.items() if k not in _NAMING}
        path = {"output_dir": _SAVED, "output_ext": ".nii.gz", "separate_folder": False}
        own = {k: v for k, v in component.items() if k not in (*_NAMING, "meta_keys")}
        return own | path | {"keys": after.key}


def _composed(transforms: list[Any]) -> Config:
    return {"_target_": "Compose", "transforms": transforms}


def _has_itk() -> bool:
    return importlib.util.find_spec("itk") is not None


def _run_runner(folder: Path) -> None:
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
    environment["TMPDIR"] = str(folder.absolute() / ".job")
    done = subprocess.run(
        [sys.executable, _RUNNER, ".job/job.json"],
        cwd=folder,
        env=environment,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if done.returncode:
        # Python prints the innermost cause first, and MONAI wraps it in several of its own.
        raised = re.search(r"^[\w.]*(Error|Exception)\b.*", done.stderr, re.M)
        raise _RunError(raised[0][:300] if raised else f"it ended with status {done.returncode}")
