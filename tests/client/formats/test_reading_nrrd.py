"""NRRD headers that ITK does not write, and alone would misread."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from monai_triton import ScanError
from monai_triton.finding.reading import read_scan


@pytest.mark.parametrize(
    ("fields", "to_ras_mm", "guessed"),
    [
        ("space: RAS", (1, 1, 1), False),
        ("Space: left-anterior-superior", (-1, 1, 1), False),
        ('space: RAST\nspace units: "mm" "mm" "mm" "ms"', (1, 1, 1), False),
        ("space: LAST", (-1, 1, 1), False),
        ("space: LPST", (-1, -1, 1), False),
        ("space: scanner-xyz", (-1, -1, 1), True),
        ("space: 3D-left-handed", (-1, -1, 1), True),
        ("space dimension: 3", (-1, -1, 1), True),
        ('space: LPS\nspace units: "mm" "mm" "mm"', (-1, -1, 1), False),
        ('space: LPS\nspace units: "cm" "cm" "cm"', (-10, -10, 10), False),
        ('space: RAS\nspace units: "microns" "um" "µm"', (1e-3, 1e-3, 1e-3), False),
        ('space: RAS\nspace units: "mm" "mm" "m"', None, False),
    ],
)
def test_a_nrrds_space_and_units_are_heeded(tmp_path, fields, to_ras_mm, guessed):
    axes = "dimension: 3\nsizes: 4 5 6"
    grid = "(10,0,0) (0,20,0) (0,0,30)\nspace origin: (7,8,9)"
    if "ST" in fields:  # a space with time
        axes = "dimension: 4\nsizes: 4 5 6 1"
        grid = "(10,0,0,0) (0,20,0,0) (0,0,30,0) (0,0,0,1)\nspace origin: (7,8,9,0)"
    header = f"NRRD0005\ntype: uchar\n{axes}\nencoding: raw\n{fields}\nspace directions: {grid}\n\n"
    (tmp_path / "scan.nrrd").write_bytes(header.encode() + bytes(120))
    if to_ras_mm is None:
        with pytest.raises(ScanError, match="different units"):
            read_scan(tmp_path / "scan.nrrd")
        return
    scan = read_scan(tmp_path / "scan.nrrd")
    stated = nibabel.affines.from_matvec(np.diag([10, 20, 30]), (7, 8, 9))
    assert np.allclose(scan.affine, np.diag([*to_ras_mm, 1]) @ stated)
    assert [warning["code"] for warning in scan.warnings] == ["no_orientation"] * guessed
    if "ST" in fields and "units" not in fields:  # ITK's converter carries the space along
        sitk.WriteImage(sitk.ReadImage(tmp_path / "scan.nrrd"), tmp_path / "scan.mha")
        assert np.allclose(read_scan(tmp_path / "scan.mha").affine, scan.affine)
