"""Where nnU-Net's files lie, in a folder or a zip: configurations, their folds, and checkpoints."""

import json
import os
import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say, explained
from monai_triton_server.sources.bundle.config import config_file
from monai_triton_server.sources.checkpoints import names_in_zip, read_pickle
from monai_triton_server.sources.nnunet.plans import PostprocessingJson, parsed

PathOrZip = Path | zipfile.Path

PLANS, DATASET, FINAL = "plans.json", "dataset.json", "checkpoint_final.pth"
_POSTPROCESSING, PICKLED = "postprocessing.json", "postprocessing.pkl"
_KEEP_LARGEST = (
    "nnunetv2.postprocessing.remove_connected_components."
    "remove_all_but_largest_component_from_segmentation"
)
_FOLD = re.compile(r"fold_(\d+|all)")
_DEEPEST = 3  # a folder around nnUNet_results' datasets, which hold the configurations


@dataclass(frozen=True)
class TrainedFolder:
    """The folder of one trained configuration, which nnU-Net names TRAINER__PLANS__CONFIGURATION."""

    folder: PathOrZip
    fold: str | None = None  # the fold that the user's path names
    checkpoint: str = FINAL
    configuration: str | None = None  # as the user has named it
    dataset: PathOrZip | None = None  # the folder around it, unless the user's path is its own

    @property
    def named(self) -> tuple[str, str]:
        """The trainer and the configuration, as far as the folder's name tells."""
        parts = self.folder.name.split("__")
        return parts[0] if len(parts) > 2 else "", self.configuration or parts[-1]

    @property
    def trained_folds(self) -> list[str]:
        """The folds that have a folder, whether or not their training has finished."""
        return _folds(self.folder)

    def read(self, name: str) -> Any:
        """Read a JSON file of the configuration's folder."""
        return _read_json(self.folder, name)

    def folds(self, wanted: Sequence[str] | None, say: Say) -> list[str]:
        """Return the folds `wanted`. The default is the finished numbered folds, or else `all`."""
        there = _folds(self.folder)
        finished = [fold for fold in there if self.checkpoint_of(fold).exists()]
        if not finished:
            others = {f.name for k in there for f in (self.folder / f"fold_{k}").iterdir()}
            other = min((name for name in others if re.fullmatch(r"[^.].*\.pth", name)), default="")
            hint = f"; --weights {other} takes that instead" if other else ""
            raise MonaiTritonError(f"no fold of {self.folder.name} has a {self.checkpoint}{hint}")
        if wanted := wanted or (self.fold and [self.fold]):
            if missing := [fold for fold in wanted if fold not in finished]:
                raise MonaiTritonError(
                    f"{self.folder.name} has no fold_{missing[0]}/{self.checkpoint}; its folds are "
                    f"{', '.join(finished)}"
                )
            return [fold for fold in finished if fold in wanted]
        for fold in (fold for fold in there if fold not in finished):
            say(f"Warning: fold_{fold} has no {self.checkpoint}, and is left out.")
        return [fold for fold in finished if fold != "all"] or finished

    def checkpoint_of(self, fold: str) -> PathOrZip:
        """Return where a fold's checkpoint lies."""
        return self.folder / f"fold_{fold}" / self.checkpoint

    def validated(self) -> list[PathOrZip]:
        """Return the folders of the masks that nnU-Net has made of its training set, in any fold."""
        folders = [self.folder / f"fold_{fold}" / "validation" for fold in _folds(self.folder)]
        return [folder for folder in (*folders, *self._cross_validations()) if folder.exists()]

    def largest_parts(self, folds: Sequence[str]) -> list[tuple[int, ...]]:
        """Return the `unions` of the post-processing for these folds, else for the most folds."""
        own = "crossval_results_folds_" + "_".join(folds)
        inner = self._cross_validations()
        inner.sort(key=lambda f: (f.name == own, len(f.name), f.name), reverse=True)
        each = map(unions_in, (*inner, self.folder))
        return next((unions for unions in each if unions is not None), [])

    def _cross_validations(self) -> list[PathOrZip]:
        return [f for f in _folders(self.folder) if f.name.startswith("crossval_results")]


def unions_in(folder: PathOrZip, *, pickle_first: bool = False) -> list[tuple[int, ...]] | None:
    """Return the `unions` of the post-processing that is stored in a folder, if any is."""
    has_json = (folder / _POSTPROCESSING).exists()
    if (folder / PICKLED).exists() and (pickle_first or not has_json):
        with explained(f"the {PICKLED} in {folder.name} cannot be served"):
            names, given = read_pickle((folder / PICKLED).read_bytes(), [_KEEP_LARGEST])
            plain = json.loads(json.dumps(given, default=lambda number: number.tolist()))
        stored = {"postprocessing_fns": names, "postprocessing_kwargs": plain}
    elif has_json:
        stored = _read_json(folder, _POSTPROCESSING)
    else:
        return None
    what = f"the post-processing in {folder.name}"
    return parsed(PostprocessingJson, stored, what).unions if stored or pickle_first else []


def _read_json(folder: PathOrZip, name: str) -> Any:
    with explained(f"{name} in {folder.name} cannot be read"):
        return json.loads((folder / name).read_bytes())


def on_disk(file: PathOrZip, scratch: Path) -> Path:
    """Return the file's path. A file that lies in a zip is first copied to `scratch`."""
    if isinstance(file, Path):
        return file
    copy = Path(tempfile.mkdtemp(dir=scratch), file.name)
    with explained(f"{file} cannot be unpacked"), file.open("rb") as packed, copy.open("wb") as to:
        shutil.copyfileobj(packed, to)
    return copy


def find(path: Path) -> list[TrainedFolder]:
    """Return the configurations at or under `path`, which may also be a fold or a checkpoint."""
    whole = Path(os.path.abspath(path))  # a fold or a checkpoint may be a link to another disk
    fold = whole.parent if whole.suffix == ".pth" and whole.is_file() else whole
    if (named := _FOLD.fullmatch(fold.name)) and (fold.parent / PLANS).exists():
        return [TrainedFolder(fold.parent, named[1], FINAL if fold == whole else whole.name)]
    if not (path.is_dir() or zipfile.is_zipfile(path)):
        return []
    with explained(f"{path} cannot be read"):
        if path.is_file() and any(name.endswith(f"\\{PLANS}") for name in names_in_zip(path)):
            raise MonaiTritonError(f"{path} has backslashes between its folders; unpack it first")
        root = whole if path.is_dir() else zipfile.Path(path)
        found = _trained(root, _DEEPEST)
        return [
            TrainedFolder(own, dataset=None if own is root else parent_of(own)) for own in found
        ]


def parent_of(folder: PathOrZip) -> PathOrZip:
    """Return the folder around this one, in a zip or on the disk."""
    return cast(PathOrZip, folder.parent)


def _trained(folder: PathOrZip, depth: int) -> Iterator[PathOrZip]:
    if config_file(folder):  # a MONAI bundle
        return
    if _folds(folder) and (folder / "plans.pkl").exists() and not (folder / PLANS).exists():
        raise MonaiTritonError(f"{folder} is from nnU-Net v1, and only v2's models can be served")
    if _folds(folder) and ((folder / PLANS).exists() or (folder / DATASET).exists()):
        yield folder
    elif depth:
        for inner in _folders(folder):
            # Skip what the user may not read, such as lost+found or a colleague's dataset.
            if not isinstance(inner, Path) or os.access(inner, os.R_OK | os.X_OK):
                yield from _trained(inner, depth - 1)


def _folders(folder: PathOrZip) -> list[PathOrZip]:
    inner: list[PathOrZip] = [entry for entry in folder.iterdir() if entry.is_dir()]
    return sorted((f for f in inner if not f.name.startswith((".", "__"))), key=lambda f: f.name)


def _folds(folder: PathOrZip) -> list[str]:
    found = [match[1] for inner in _folders(folder) if (match := _FOLD.fullmatch(inner.name))]
    return sorted(found, key=lambda fold: (len(fold), fold))
