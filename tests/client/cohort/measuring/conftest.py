import pytest

import monai_triton
from tests.client.cohort.measuring.bodies import NAMES, STRAIGHT, save


@pytest.fixture
def measured(tmp_path):
    """Saves a scan and its labels, and gives their rows by label. The tables are in `m`."""

    def measure(ct, voxels, affine=STRAIGHT, names=NAMES, **options):
        scan = save(ct, tmp_path / "ct.nii", affine)
        mask = save(voxels, tmp_path / "labels.nii", affine, names)
        rows = monai_triton.measure(scans=scan, masks=mask, out=tmp_path / "m", **options)
        return {row["label"]: row for row in rows}

    return measure
