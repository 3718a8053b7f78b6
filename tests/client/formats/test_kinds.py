"""The table of volume formats."""

import sys
from types import SimpleNamespace

import numpy as np

from monai_triton.core.scan import Scan
from monai_triton.finding.reading import read_scan
from monai_triton.formats.kinds import VOLUME_FORMATS, VolumeFormat
from tests.support import run
from tests.support.cohort import AFFINE, block


def test_a_new_format_is_one_module_and_one_line(tmp_path, monkeypatch):
    module = SimpleNamespace(
        read=lambda file, limits: Scan(np.load(file.path), AFFINE), data_files=lambda file: []
    )
    monkeypatch.setitem(sys.modules, "monai_triton.formats.npy", module)
    monkeypatch.setitem(VOLUME_FORMATS, "npy", VolumeFormat("NumPy", b"\x93NUMPY", (".npy",)))
    np.save(tmp_path / "scan.npy", block().voxels)
    assert np.array_equal(read_scan(tmp_path).voxels, block().voxels)


def test_what_the_server_imports_needs_neither_dicom_nor_tritons_client():
    script = """
import sys
sys.modules |= dict.fromkeys(["SimpleITK", "pydicom", "tritonclient"])  # importing them now fails
from monai_triton.core import card, measures, model_info
from monai_triton.formats import files, nifti
print(files.File(None, content=b"NRRD0004").kind())
"""
    assert run(sys.executable, "-c", script).stdout == "nrrd\n"
