"""A small study: scans whose mask is known, references that differ in a known way, and a manifest."""

import csv

import nibabel
import numpy as np

from tests.support import save_nifti
from tests.support.cohort import AFFINE, block


def write_manifest(file, *lines):
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open("w", newline="", encoding="utf-8") as stream:
        csv.writer(stream).writerows(lines)
    return file


def save_labels(voxels, file, affine=AFFINE):
    file.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(np.asarray(voxels, np.uint8), affine), file)
    return file


def shifted(seed):
    """The true mask, one voxel of 4 mm along. Its Dice is 1 - 1 / (5 + seed)."""
    return np.roll(block(seed).spleen, 1, 0)


def write_study(top, names=("001", "002", "003")):
    """Gives the manifest."""
    lines = [("case", "image", "reference", "site")]
    for seed, name in enumerate(names):
        save_nifti(block(seed), top / f"scans/s{seed}.nii.gz")
        save_labels(shifted(seed), top / f"labels/r{seed}.nii.gz")
        lines.append((name, f"scans/s{seed}.nii.gz", f"labels/r{seed}.nii.gz", f"0{seed}"))
    return write_manifest(top / "cases.csv", *lines)


def read_table(file):
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.DictReader(stream))


def column(folder, name, file="results.csv"):
    """By case."""
    return {row["case"]: row[name] for row in read_table(folder / file)}
