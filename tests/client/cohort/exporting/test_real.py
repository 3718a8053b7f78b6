"""Real scans, exported by the real command, which is killed once."""

import subprocess

import nibabel
import numpy as np
import pytest

from tests.client.cohort.exporting.reading import cases_of, read_json
from tests.support import BIN, run, tool, wait_until
from tests.support.dicom import itk_volume

pytestmark = pytest.mark.slow


def test_a_real_ct_equals_dcm2niixs_and_a_tilted_one_lies_on_its_mask(
    bright, export, data, dataset, tmp_path
):
    names = ["abdomen_512x512x109", "abdomen_slab_jpeg2000", "head_tilted_uneven"]
    series = [data / "data/dicom" / name for name in names]
    bright(*series, "-o", tmp_path / "out", "--format=dicom-seg")
    bright(series[2], "-o", tmp_path / "out", "--format=nifti")  # its SEG only comes close
    with subprocess.Popen([BIN / "monai-triton", "export", tmp_path / "out", "-o", dataset]) as job:
        wait_until(lambda: any(dataset.glob(".*/staged/*")), 120)
        job.kill()
    assert not (dataset / "dataset.json").exists()
    export()
    assert cases_of(dataset) == names and read_json(dataset)["channel_names"] == {"0": "CT"}
    assert not list(dataset.glob(".*/staged"))
    for name in names:
        image, affine = itk_volume(dataset / f"imagesTr/{name}_0000.nii.gz")
        mask, its = itk_volume(dataset / f"labelsTr/{name}.nii.gz")
        dice = 2 * (mask & (image > 50)).sum() / (mask.sum() + (image > 50).sum())
        assert np.array_equal(affine, its) and dice == 1
    run(tool("dcm2niix"), "-f", "theirs", "-o", tmp_path, series[0])
    ours = nibabel.load(dataset / f"imagesTr/{names[0]}_0000.nii.gz")
    theirs = nibabel.load(tmp_path / "theirs.nii")
    assert np.array_equal(ours.dataobj, theirs.dataobj)
    assert np.allclose(ours.affine, theirs.affine, atol=1e-3)
