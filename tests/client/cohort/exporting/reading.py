"""An exported training set, read with nibabel, and verdicts given as the review page gives them."""

import contextlib
import json

import nibabel
import numpy as np
from nibabel.processing import resample_from_to

from monai_triton.cohort.review.cohort import CohortReview


def read_json(folder, name="dataset"):
    return json.loads((folder / f"{name}.json").read_text())


def on_grid(file, shape, affine):
    """A file's voxels on another grid, by where they lie in the patient."""
    moved = resample_from_to(nibabel.load(file), (shape, affine), order=0, mode="grid-constant")
    return np.asarray(moved.dataobj)


def cases_of(folder):
    """The set's cases, once it is seen that its files and all its lists agree on them."""
    names = sorted(file.name.removesuffix(".nii.gz") for file in folder.glob("labelsTr/*.nii.gz"))
    dataset, entries = read_json(folder), read_json(folder, "datalist")["training"]
    images = [f"{n}_{int(c):04}.nii.gz" for n in names for c in dataset["channel_names"]]
    assert sorted(file.name for file in folder.glob("imagesTr/*.nii.gz")) == sorted(images)
    assert [entry["label"] for entry in entries] == [f"labelsTr/{n}.nii.gz" for n in names]
    assert list(read_json(folder, "origin")["cases"]) == names
    assert dataset["numTraining"] == len(names)
    return names


def judge(results, **verdicts):
    with contextlib.closing(CohortReview(results, print)) as review:
        for case in review.listing()["cases"]:
            if case["id"] in verdicts:
                review.judge(case["id"], case["state"], verdicts[case["id"]], None, "")
