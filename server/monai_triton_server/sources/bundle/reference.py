"""Have MONAI run a bundle in another process, from a file to a file."""

import importlib.util
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import torch
import yaml
from monai.bundle import ConfigParser

from monai_triton_server.plan.ops.monai_step import NEVER_INVERTED
from monai_triton_server.sources import references
from monai_triton_server.sources.base import composed
from monai_triton_server.sources.bundle.config import Config, map_components, name_of, only, without
from monai_triton_server.sources.bundle.describe import ParsedBundle
from monai_triton_server.sources.bundle.steps import keys_of
from monai_triton_server.sources.bundle.weights import LoadedWeights
from monai_triton_server.sources.checkpoints import NUMPY_GLOBALS
from monai_triton_server.sources.references import ReferenceResult, ReferenceRunError

OWN_WORKFLOW = "the bundle's own MONAI workflow"
PARTS_ALONE = "MONAI's own transforms and inferer"
_RUNNER = Path(__file__).with_name("runner.py")
_FAILURE = "MONAI cannot run the model on that scan"
_SAVED = "output-mask"
_NAMING = ("writer", "output_format", "output_name_formatter", "folder_layout", "data_root_dir")
_WORKERS = ("num_workers", "persistent_workers", "prefetch_factor", "pin_memory")
_FOR_ANY_READER = ("_target_", "keys", "dtype", "image_only", "ensure_channel_first", "channel_dim")


@dataclass(frozen=True)
class BundleReference:
    """A `RunReference`. Only paths and the device are overridden; any other change is a caveat."""

    parsed: ParsedBundle
    loaded: LoadedWeights
    is_bundle: bool  # False for a YAML file, whose workflow was generated
    notes: Sequence[str]  # what was changed to read the bundle and its weights

    def __call__(self, files: Sequence[Path], folder: Path) -> ReferenceResult:
        """Run the bundle's own workflow or, where that cannot run here, only its parts."""
        workflow, caveats = self.parsed.workflow, list(self._caveats())
        if workflow.evaluator and workflow.dataset and self.is_bundle:
            try:
                return self._run(files, folder / "own", caveats, reduced=False)
            except ReferenceRunError as error:
                caveats.append(
                    f"its own workflow fails here ({error.cause}), so only its parts ran"
                )
        elif workflow.evaluator and self.is_bundle:
            caveats.append("its own dataset cannot be given a file, so only its parts ran")
        return self._run(files, folder / "parts", caveats, reduced=True)

    def _caveats(self) -> Iterator[str]:
        parsed = self.parsed
        yield from self.notes
        if self.loaded.stand_ins and self.is_bundle:
            yield "MONAI cannot load the checkpoint as it is, so it got the weights that were found in it"
        names = {step["_target_"] for step in (*parsed.before.steps, *parsed.after.steps)}
        if "Invertd" in names and names & {*NEVER_INVERTED} and self.is_bundle:
            yield "Invertd left NormalizeIntensityd alone, as it did before MONAI 1.6.2"
        if _needs_missing_itk(parsed.before.components):
            yield "NibabelReader stood in for ITKReader, which needs the itk extra"
        for statement in parsed.workflow.statements()[1]:
            yield f"what follows the evaluator's run is neither served nor compared: {statement}"

    def _run(
        self, files: Sequence[Path], folder: Path, caveats: list[str], reduced: bool
    ) -> ReferenceResult:
        workflow, bundle = self.parsed.workflow, self.parsed.workflow.bundle
        (folder / ".job").mkdir(parents=True)
        for entry in bundle.folder.iterdir() if self.is_bundle else ():  # for relative paths
            if not re.fullmatch(r"output(-.*)?|\.job|scores\.npz", entry.name):
                (folder / entry.name).symlink_to(entry)
        stand_ins = {}
        for number, (file, content) in enumerate(self.loaded.stand_ins.items()):
            stand_ins[str(file.resolve())] = copy = f".job/{number}.pt"
            torch.save(content, folder / copy)
        job = {
            "paths": [str(bundle.folder)] if bundle.trust else [],
            "evaluator": workflow.evaluator_id,
            "pred_keys": self.parsed.pred_keys,
            "classifies": not self.parsed.segmenting,
            "flips": bundle.recipe.flips,
            "output": bundle.recipe.output,
            "stand_ins": stand_ins,
            "numpy_globals": {n: f"{v.__module__}:{v.__name__}" for n, v in NUMPY_GLOBALS.items()},
        }
        config = self._config(self._data(files, folder), reduced)
        (folder / ".job/inference.yaml").write_text(yaml.safe_dump(config, sort_keys=False))
        (folder / ".job/metadata.json").write_text(json.dumps(bundle.metadata))
        (folder / ".job/job.json").write_text(json.dumps(job))
        variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONDONTWRITEBYTECODE": "1"}
        variables["TMPDIR"] = str(folder.absolute() / ".job")
        references.run_python(_FAILURE, [_RUNNER], folder, variables)
        with np.load(folder / "scores.npz") as kept:
            scores = references.ScoreSample.of(kept)
            result = kept["output"] if "output" in kept else next(folder.glob(f"{_SAVED}/*"), None)
            affine = kept.get("affine")
        if result is None:
            raise ReferenceRunError(_FAILURE, "it saved no mask")
        runner = PARTS_ALONE if reduced else OWN_WORKFLOW
        return ReferenceResult(runner, result, scores, tuple(caveats), affine=affine)

    def _data(self, files: Sequence[Path], folder: Path) -> Config:
        """Return the scan as the chain expects it: a file for each key, or all channels under one."""
        before, paths = self.parsed.before, [str(file) for file in files]
        readers = (c for c in before.components if name_of(c) == "LoadImaged")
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
        parsed, workflow = self.parsed, self.parsed.workflow
        parser = ConfigParser(map_components(self.loaded.config, self._for_proof))
        evaluator = workflow.evaluator_id
        if reduced:
            workflow.reduce(parser)
            key = parsed.before.key
            chain: list[Any] = [f"@{workflow.pre}"]
            if "LoadImage" not in str(parsed.before.components):
                reader = {"_target_": "LoadImaged", "keys": key, "ensure_channel_first": True}
                chain.insert(0, reader)
            if key != "image":
                chain.append({"_target_": "CopyItemsd", "keys": key, "names": "image"})
            dataset = {"_target_": "Dataset", "data": [data], "transform": composed(chain)}
            parser[f"{evaluator}::val_data_loader"] = {"_target_": "DataLoader", "dataset": dataset}
        else:
            parser[f"{workflow.dataset}::data"] = [data]
        if parsed.segmenting and not parsed.after.saver:
            saver = {"_target_": "SaveImaged", "keys": parsed.after.key, "output_dir": _SAVED}
            chain = [f"@{workflow.post}", saver | {"separate_folder": False}]
            if workflow.post == f"{evaluator}::postprocessing":
                chain[0] = parser[workflow.post]
            parser[f"{evaluator}::postprocessing"] = composed(chain)
        return dict(parser.get())

    def _for_proof(self, component: Config) -> Config:
        """Return the component, set to run in one process and to save the mask in a known place."""
        name, after = name_of(component), self.parsed.after
        if "DataLoader" in name:
            return without(component, *_WORKERS)
        if name == "LoadImaged" and _needs_missing_itk(component):
            return only(component, *_FOR_ANY_READER)
        if name != "SaveImaged":
            return component
        if not after.saver or component["output_dir"] != after.saver["output_dir"]:
            return without(component, *_NAMING)
        path = {"output_dir": _SAVED, "output_ext": ".nii.gz", "separate_folder": False}
        return without(component, *_NAMING, "meta_keys") | path | {"keys": after.key}


def _needs_missing_itk(components: object) -> bool:
    return "itkreader" in str(components).lower() and not importlib.util.find_spec("itk")
