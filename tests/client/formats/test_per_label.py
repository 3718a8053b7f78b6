"""A file for each label, from Python, read back by programs that did not write it."""

import zlib

import nibabel
import numpy as np
import pytest

from monai_triton import OutputError
from monai_triton.core.scan import Scan
from tests.support import save_nifti
from tests.support.cohort import AFFINE, block, command
from tests.support.dicom import itk_volume, posed, write_series
from tests.support.labels import relabelled


@pytest.fixture
def result(bright_client):
    return bright_client.segment(block().voxels, affine=AFFINE)


@pytest.mark.parametrize("order", ["C", "F"])
def test_every_label_gets_a_binary_file_on_the_scans_grid(result, tmp_path, order):
    mask = np.zeros((90, 101, 110), np.uint8, order=order)  # it is packed in four blocks
    mask[3:40, 7:9, :2], mask[50:, 20:, 50:60], mask[-1, -1, -1] = 1, 2, 4
    names = ["spleen", "vertebrae_L1", "absent", "rib_left_7"]
    files = relabelled(result, mask, names, Scan(mask, AFFINE)).save(tmp_path / "own", "per-label")
    assert files == [tmp_path / f"own/{name}.nii.gz" for name in names]
    for value, file in enumerate(files, 1):
        voxels, affine = itk_volume(file)
        assert voxels.dtype == np.uint8 and np.array_equal(voxels, mask == value)
        assert np.allclose(affine, AFFINE)
        one_member = zlib.decompressobj(31)  # which checks the checksum and the length
        size = nibabel.load(file).dataobj.offset + mask.size
        assert len(one_member.decompress(file.read_bytes())) == size
        assert one_member.eof and not one_member.unused_data
    said = command("segment", tmp_path, "--dry-run", status=1)
    assert said.stderr.count("not read (written by monai-triton)") == 4


def test_a_name_is_never_a_path_nor_another_labels(result, tmp_path):
    expected = {
        "a/b": "a_b~2",
        "a_b": "a_b",
        "Liver": "Liver",
        "liver": "liver~2",
        "liver~2": "liver_2",
        "../../up": "_.._up",
        "C:\\x\0": "C_x_",
        "..": "label",
        "aux": "_aux",
        "ER+": "ER+",
        "脾" * 200: "脾" * 50,
    }
    mask = (np.arange(result.mask.size) % 12).astype(np.uint8).reshape(result.mask.shape)
    relabelled(result, mask, expected).save(tmp_path / "a/b/own", "per-label")
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == len(expected)
    for value, name in enumerate(expected.values(), 1):
        found = nibabel.load(tmp_path / f"a/b/own/{name}.nii.gz").dataobj
        assert np.array_equal(found, mask == value)


def test_a_resampled_scan_lies_beside_the_folder(bright_client, tmp_path):
    phantom = posed("tilted")
    write_series(phantom.voxels, phantom.affine, tmp_path / "ct")
    label, scan = bright_client.segment(tmp_path / "ct").save(tmp_path / "own", "per-label")
    assert (label, scan) == (tmp_path / "own/spleen.nii.gz", tmp_path / "own_resampled.nii.gz")
    assert np.array_equal(itk_volume(label)[0], itk_volume(scan)[0] > 50)


def test_neither_the_scan_nor_a_file_is_replaced(bright_client, tmp_path):
    scan = save_nifti(block(), tmp_path / "spleen.nii.gz")
    result, before = bright_client.segment(scan), scan.read_bytes()
    with pytest.raises(OutputError, match="is an input"):
        result.save(tmp_path, "per-label")
    with pytest.raises(OutputError, match="is not a folder"):
        result.save(scan, "per-label")
    assert scan.read_bytes() == before
