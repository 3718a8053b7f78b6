"""A served model with TotalSegmentator's 117 labels, in every format at once."""

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk

from monai_triton_server.adding.add import AddOptions, add
from tests.client.test_other_models import FORMATS, linear_bundle, voxels_of
from tests.support import serving
from tests.support.bundles import pred
from tests.support.cohort import AFFINE, command, edit_mask, rows
from tests.support.dicom import assert_valid, write_series
from tests.support.labels import totalsegmentator_names

pytestmark = pytest.mark.slow

# A box for each label but the last, many of them at the scan's edge.
TRUTH = np.kron(np.r_[1:117, [0] * 4].reshape(5, 4, 6), np.ones((9, 9, 4))).astype(np.uint8)


def test_every_output_holds_all_labels_and_follows_an_edit(tmp_path):
    names, values = totalsegmentator_names("total"), np.arange(118)
    # Class k wins where the voxel is 10 k.
    scores, post = (values / 10, -(values**2) / 2), [pred("AsDiscreted", argmax=True)]
    bundle = linear_bundle(tmp_path / "total", *scores, ["background", *names], post)
    add(str(bundle), tmp_path / "models", AddOptions("total", check=False), print)
    write_series(TRUTH.astype(np.int16) * 10, AFFINE, tmp_path / "p")
    out, formats = tmp_path / "out", [*FORMATS, "--format=per-label", "--preview"]

    def assert_all_hold(mask):
        for value, name in enumerate(names, 1):
            assert np.array_equal(voxels_of(out / f"p_labels/{name}.nii.gz"), mask == value)
        assert np.array_equal(nibabel.load(out / "p_mask.nii.gz").dataobj, mask)
        assert_valid(out / "p_seg.dcm", mask, AFFINE)
        assert_valid(out / "p_rtstruct.dcm")
        nrrd = sitk.ReadImage(out / "p.seg.nrrd")
        assert np.array_equal(sitk.GetArrayFromImage(nrrd).T, mask)
        assert [nrrd.GetMetaData(f"Segment{n}_Name") for n in range(117)] == names
        table = [(row["label"], int(row["voxels"])) for row in rows(out)]
        assert table == [(name, np.sum(mask == value)) for value, name in enumerate(names, 1)]
        assert (out / "index.html").read_text().count("cut by the scan") == 1

    with serving(tmp_path / "models") as server:
        call = ("segment", tmp_path / "p", "-o", out, "--url", server.grpc_url, "--model=total")
        said = command(*call, *formats)
        assert said.stdout.count("p_labels") == said.stderr.count("cut by the scan") == 1
        assert_all_hold(TRUTH)
        edited = edit_mask(out / "p_mask.nii.gz", np.s_[20:24, 20:24, 10:12], 117)
        command(*call)
        assert_all_hold(edited)
