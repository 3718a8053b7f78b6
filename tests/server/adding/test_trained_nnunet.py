"""A model that nnU-Net's own commands have planned and trained, on dcm2niix's files."""

import json
import shutil
import sys

import nibabel
import numpy as np
import pytest
from nibabel.processing import resample_from_to

from benchmarks.nnunet import programs
from monai_triton import Client
from tests.server.sources.oracles import nnunet_mask, require_oracles
from tests.support import dice, run, serving, tool
from tests.support.cohort import AFFINE
from tests.support.dicom import write_series

pytestmark = [pytest.mark.slow, pytest.mark.long]

DATASET, CASES = "Dataset001_Front", 5
TRAINERS = """
from nnunetv2.training.nnUNetTrainer.variants.data_augmentation.nnUNetTrainerNoDA import (
    nnUNetTrainerNoDA,
)

class Brief(nnUNetTrainerNoDA):
    def initialize(self):
        self.num_epochs, self.num_iterations_per_epoch, self.num_val_iterations_per_epoch = 1, 30, 1
        super().initialize()
"""


def converted(seed, folder):
    """A series, dcm2niix's file of it, and on that file's grid the front half of a bright ball.

    Nothing in the values tells the front from the back, so a network must go by the voxel order.
    """
    random = np.random.default_rng(seed)
    x, y, z = (
        np.indices((24, 24, 16)) - random.integers((9, 9, 7), (15, 15, 9))[:, None, None, None]
    )
    ball = (x / 7) ** 2 + (y / 7) ** 2 + (z / 6) ** 2 < 1
    voxels = np.where(ball, 150, -50) + random.normal(0, 10, ball.shape)
    voxels[[0, -1]] = -1000
    write_series(voxels.astype(np.int16), AFFINE, folder / "dicom")
    run(tool("dcm2niix"), "-z", "y", "-f", "ct", "-o", folder, folder / "dicom")
    image = nibabel.load(folder / "ct.nii.gz")
    assert nibabel.aff2axcodes(image.affine) == ("L", "A", "S")
    ball = image.get_fdata() > 50
    front = ball & (np.indices(ball.shape)[1] > np.argwhere(ball)[:, 1].mean() + 0.5)
    return folder / "dicom", folder / "ct.nii.gz", front


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The configuration's folder, and the environment of its training."""
    require_oracles()
    root = tmp_path_factory.mktemp("trained")
    raw = root / "raw" / DATASET
    for folder in (raw / "imagesTr", raw / "labelsTr", root / "trainers"):
        folder.mkdir(parents=True)
    for seed in range(CASES):
        _, file, front = converted(seed, root / f"case{seed}")
        shutil.copyfile(file, raw / f"imagesTr/case{seed}_0000.nii.gz")
        label = nibabel.Nifti1Image(front.astype(np.uint8), nibabel.load(file).affine)
        nibabel.save(label, raw / f"labelsTr/case{seed}.nii.gz")
    dataset = {"channel_names": {"0": "CT"}, "labels": {"background": 0, "front": 1}}
    dataset |= {"numTraining": CASES, "file_ending": ".nii.gz"}
    (raw / "dataset.json").write_text(json.dumps(dataset))
    (root / "trainers/brief.py").write_text(TRAINERS)
    env = programs.environment(root / "results") | {
        "nnUNet_raw": str(root / "raw"),
        "nnUNet_preprocessed": str(root / "preprocessed"),
        "nnUNet_extTrainer": str(root / "trainers"),
        "nnUNet_def_n_proc": "1",
    }
    for workers, name, *arguments in (
        (1, "nnUNetv2_plan_and_preprocess", "-d", 1, "-c", "3d_fullres", "-npfp", 1, "-np", 1),
        (0, "nnUNetv2_train", 1, "3d_fullres", 0, "-tr", "Brief", "-device", "cpu"),
    ):
        env["nnUNet_n_proc_DA"] = str(workers)
        run(sys.executable, programs.ORACLES / "bin" / name, *arguments, env=env)
    return root / "results" / DATASET / "Brief__nnUNetPlans__3d_fullres", env


def in_las(result, affine):
    """A mask of the series on the grid of dcm2niix's file, by where its voxels lie."""
    mask = nibabel.Nifti1Image(result.mask, AFFINE)
    return np.asarray(resample_from_to(mask, (mask.shape, affine), order=0).dataobj)


def test_it_gives_the_same_anatomy_from_dicom_as_from_nifti(trained, tmp_path, monkeypatch):
    (model, env), models = trained, tmp_path / "models"
    dicom, file, front = converted(CASES, tmp_path / "new case")
    add = ("monai-triton-server", "add", model, "--repository", models, "--name")
    monkeypatch.setenv("nnUNet_extTrainer", env["nnUNet_extTrainer"])
    run(*add, "found", env=programs.environment(tmp_path))
    run(*add, "unturned", "--axis-order=as-stored", "--same-network", "--no-check")
    theirs, affine = nnunet_mask(model, [file], tmp_path), nibabel.load(file).affine
    with serving(models) as server, Client(server.grpc_url, model="found") as client:
        from_file, from_dicom = client.segment(file), client.segment(dicom)
        unturned = client.segment(dicom, model="unturned")
    print("truth", dice(theirs, front), "unturned", dice(in_las(unturned, affine), front))
    assert dice(theirs, front) > 0.7 and dice(from_file.mask, theirs) > 0.995
    assert np.array_equal(in_las(from_dicom, affine), from_file.mask)
    assert dice(in_las(unturned, affine), front) < 0.3
    assert from_dicom.report["proved"] and not unturned.report["proved"]


@pytest.mark.parametrize("kept", ["nnUNet_preprocessed", "nnUNet_raw"])
def test_either_of_nnunets_folders_shows_the_order(trained, tmp_path, kept):
    model, env = trained
    bare = shutil.copytree(model, tmp_path / "bare", ignore=shutil.ignore_patterns("validation"))
    said = run(
        *("monai-triton-server", "add", bare, "--repository", tmp_path / "models"),
        *("--same-network", "--no-check"),
        env=programs.environment(tmp_path) | {kept: env[kept]},
    ).stdout
    assert f"turned to LAS, the order of {CASES} image(s)" in said and "gt_segm" not in said
