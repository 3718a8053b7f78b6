"""A release's masks, corrected in today's review."""

import nibabel
import numpy as np

from tests.client.web.review.test_routes import entries, opened
from tests.client.web.review.test_strokes import CORNER, strokes_on, with_corner
from tests.support.cohort import block
from tests.support.study import column


def test_a_saved_mask_has_a_way_back_to_the_models(stored):
    results, models = stored / "study/results", block(1).spleen
    before = (results / "002_mask.nii.gz").read_bytes()
    with opened(results) as cohort:
        cohort.save(strokes_on(cohort, "002", CORNER), [])
        kept = cohort.models_mask("002", entries(cohort)["002"]["state"])
    assert np.array_equal(nibabel.load(results / "002_mask.nii.gz").dataobj, with_corner(models))
    assert np.array_equal(kept[0], models)
    assert (results / "model_masks/002_mask.nii.gz").read_bytes() == before
    assert column(results, "edited_by")["002"] == "Anna"
