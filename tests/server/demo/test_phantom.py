"""Every other test trusts the phantom to know where its spleen is."""

import nibabel
import numpy as np

from monai_triton_server.demo.phantom import centred_affine, make_phantom


def test_the_spleen_is_one_organ_on_the_patients_left_on_any_grid():
    found = []
    for shape, spacing_mm in (((120, 100, 60), (3, 3, 4)), ((90, 150, 80), (-4, -2, 3))):
        phantom = make_phantom(0, shape, affine := centred_affine(shape, spacing_mm))
        places_mm = nibabel.affines.apply_affine(affine, np.argwhere(phantom.spleen))
        found.append([*places_mm.mean(0), len(places_mm) * abs(np.prod(spacing_mm)) / 1000])
        assert places_mm[:, 0].max() < 0 and 60 < np.median(phantom.voxels[phantom.spleen]) < 200
    assert np.allclose(*found, rtol=0.02, atol=0.5) and 100 < found[0][3] < 400
