"""The real nnU-Net and TotalSegmentator as references, and served models beside them."""

import json

import nibabel
import numpy as np
from PIL import Image

from benchmarks.nnunet import programs
from tests.support import lacking, run

# Or page faults would take most of their time.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**30)}
ON_CPU = ("-device", "cpu", "-npp", "0", "-nps", "0")


def require_oracles():
    if not (programs.ORACLES / "nnunetv2").is_dir():
        lacking("nnU-Net and TotalSegmentator are not installed: make oracles")


def labels_in(file):
    if file.suffix == ".png":
        return np.asarray(Image.open(file)).T
    return np.asarray(nibabel.load(file).dataobj).squeeze()


def theirs(command):
    require_oracles()
    run(*command.arguments, env=command.env | KEEP_MEMORY)
    return command.mask


def nnunet_mask(model, files, work, *flags):
    """With all the folds that there are, unless the flags name some."""
    folds = sorted(fold.name.removeprefix("fold_") for fold in model.glob("fold_*"))
    command = programs.nnunet_predict(model, files, work, *ON_CPU, "-f", *folds, *flags)
    return labels_in(theirs(command))


def assert_same_labels(found, expected, at_least):
    """Dice 0.995 for each label of over 300 voxels, of which there must be so many."""
    assert found.shape == expected.shape
    scores, differ = programs.dice_by_label(found, expected), (found != expected).mean()
    print(f"{len(scores)} labels, lowest Dice {scores.min():.5f}, {differ:.1e} differ")
    assert len(scores) >= at_least and scores.min() >= 0.995


def edit_json(file, change):
    content = json.loads(file.read_text())
    change(content)
    file.write_text(json.dumps(content))
