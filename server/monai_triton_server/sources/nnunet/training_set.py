"""What is left of a model's training set, and the voxel order of each of its cases."""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import explained
from monai_triton_server.sources.axis_order import Order, itk_affine, order_of, order_of_file
from monai_triton_server.sources.checkpoints import read_pickle
from monai_triton_server.sources.nnunet.folders import DATASET, PathOrZip, on_disk
from monai_triton_server.sources.nnunet.model import NnunetModel

_Cases = dict[str, Order]  # by name
_IDENTITY = ("labels", "channel_names", "numTraining")  # two datasets may have one name


def orders(model: NnunetModel, scratch: Path) -> tuple[str, list[Order]]:
    """Return where the training cases were found, and their orders. There may be no cases.

    A fold's validation masks are surely of this training, but may be of only a fifth of its cases.
    So another of nnU-Net's folders is preferred, if it agrees with those masks on their cases.
    """
    ending = str(model.results.read(DATASET).get("file_ending") or ".nii.gz")

    def of_image(file: PathOrZip) -> Order:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            return order_of_file(on_disk(file, Path(folder)))

    validated = _cases(model.results.validated(), ending, of_image)
    preprocessed, raw = (list(_homes(model, n)) for n in ("nnUNet_preprocessed", "nnUNet_raw"))
    pickled = (file.parent for home in preprocessed for file in sorted(home.glob("*/*.pkl")))
    places = [
        *((folder, ".pkl", _of_properties) for folder in dict.fromkeys(pickled)),
        *((home / "imagesTr", f"_0000{ending}", of_image) for home in raw),
        # Last, since nnU-Net does not insist that a label's header is its image's.
        *((home / "gt_segmentations", ending, of_image) for home in preprocessed),
    ]
    for folder, suffix, read in places:
        if (found := _cases([folder], suffix, read)) and validated.items() <= found.items():
            return str(folder), list(found.values())
    return "the folds' validation", list(validated.values())


def _homes(model: NnunetModel, kind: str) -> Iterator[Path]:
    """Yield the dataset's folders of this kind: by nnU-Net's variable, and beside the results."""
    roots, results = [os.environ.get(kind)], model.results.folder
    if isinstance(results, Path):
        roots += [str(parent / kind) for parent in results.parents[2:3]]
    own = model.results.read(DATASET)
    for home in dict.fromkeys(Path(root, model.plans.dataset_name) for root in roots if root):
        with contextlib.suppress(OSError, ValueError, TypeError):
            file = home / DATASET
            theirs = json.loads(file.read_bytes()) if file.exists() else {}
            if all(own[key] == theirs[key] for key in _IDENTITY if key in own and key in theirs):
                yield home


def _cases(folders: Iterable[PathOrZip], suffix: str, read: Callable[[PathOrZip], Order]) -> _Cases:
    """Return the order of each case in these folders. Files that cannot be read are left out."""
    found: _Cases = {}
    for folder in folders:
        with contextlib.suppress(OSError):
            for file in folder.iterdir():
                case = file.name.removesuffix(suffix)
                if file.name.endswith(suffix) and case not in found:
                    with contextlib.suppress(MonaiTritonError):
                        found[case] = read(file)
    return found


def _of_properties(file: PathOrZip) -> Order:
    """Return the order in a preprocessed case's pickle, which keeps the image's geometry."""
    with explained(str(file)):
        kept = read_pickle(file.read_bytes())
        if turned_from := kept.get("sitk_stuff", {}).get("original_orientation"):
            return str(turned_from)  # for other plans, whose reader reorients
        if "sitk_stuff" in kept:
            affine = itk_affine(kept["sitk_stuff"]["direction"])
        else:
            affine = kept["nibabel_stuff"]["original_affine"]
        return order_of(affine, kept.get("shape_before_cropping", (2, 2, 2)))
