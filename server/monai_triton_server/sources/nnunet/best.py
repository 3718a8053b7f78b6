"""What `nnUNetv2_find_best_configuration` has chosen, as a dataset's folder on any machine shows it."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PureWindowsPath

from pydantic import BaseModel, Field

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import explained
from monai_triton_server.sources.nnunet.folders import PICKLED, PathOrZip, TrainedFolder, unions_in
from monai_triton_server.sources.nnunet.plans import parsed

INFORMATION = "inference_information.json"
_ENSEMBLES = "ensembles"
_CURE = "Run nnUNetv2_find_best_configuration again, or choose with --configuration"


class _Selected(BaseModel):
    trainer: str
    plans_identifier: str
    configuration: str


class _Winner(BaseModel):
    selected_model_or_models: list[_Selected] = Field(min_length=1)
    postprocessing_file: str


class _Information(BaseModel, coerce_numbers_to_str=True):
    folds: list[str] = Field(min_length=1)
    best_model_or_ensemble: _Winner


@dataclass(frozen=True)
class BestConfiguration:
    """The configuration, or the ensemble's members, that won in the folder of a `dataset`."""

    dataset: PathOrZip
    names: tuple[str, ...]  # of the members' folders
    folds: tuple[str, ...]
    postprocessing: tuple[str, ...]  # the way from the dataset's folder to that file's

    @classmethod
    def read(cls, dataset: PathOrZip) -> "BestConfiguration":
        """Read the dataset's inference_information.json."""
        with explained(f"{INFORMATION} cannot be read"):
            content = json.loads((dataset / INFORMATION).read_bytes())
        given = parsed(_Information, content, INFORMATION)
        best = given.best_model_or_ensemble
        each = best.selected_model_or_models
        names = tuple(f"{m.trainer}__{m.plans_identifier}__{m.configuration}" for m in each)
        # The path is of the training machine. One of Windows reads either kind of slash.
        way = PureWindowsPath(best.postprocessing_file).parts[-3:-1]
        return cls(dataset, tuple(dict.fromkeys(names)), tuple(given.folds), way)

    def __str__(self) -> str:
        return "the ensemble of " * bool(self.names[1:]) + " and ".join(self.names)

    @property
    def has_ensemble_folder(self) -> bool:
        """Whether the chosen ensemble's folder is here. nnU-Net exports that only with its members."""
        return bool(self.names[1:]) and self._is_winners() and self._folder().exists()

    def members(self, found: Sequence[TrainedFolder]) -> list[TrainedFolder]:
        """Return the members' folders, of those that were `found` in the dataset's."""
        by_name = {results.folder.name: results for results in found}
        if missing := [name for name in self.names if name not in by_name]:
            raise self.refusal(f"{missing[0]} is missing, or has no trained fold")
        return [by_name[name] for name in self.names]

    def unions(self) -> list[tuple[int, ...]]:
        """Return the steps of the winner's post-processing."""
        file = "/".join((*self.postprocessing, PICKLED))
        if not self._is_winners():
            raise self.refusal(f"its post-processing, {file}, is of another model")
        if (unions := unions_in(self._folder(), pickle_first=True)) is None:
            raise self.refusal(f"its post-processing, {file}, is missing")
        return unions

    def refusal(self, cause: str) -> MonaiTritonError:
        """Return the error for a choice that cannot be served as it was made."""
        return MonaiTritonError(f"{INFORMATION} chooses {self}, but {cause}. {_CURE}")

    def _is_winners(self) -> bool:
        if len(self.postprocessing) < 2:
            return False
        outer, inner = self.postprocessing
        if self.names[1:]:
            return outer == _ENSEMBLES and set(inner.split("___")[1:-1]) == set(self.names)
        return outer == self.names[0] and inner.startswith("crossval_results")

    def _folder(self) -> PathOrZip:
        return self.dataset.joinpath(*self.postprocessing)
