"""From scores to labels, against stock MONAI."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st

from monai_triton_server.engine.geometry.resample import resample
from monai_triton_server.engine.mask import restore
from monai_triton_server.engine.tiling import blend
from monai_triton_server.plan.ops.decoding import Argmax
from monai_triton_server.plan.plan import StreamedDecode
from monai_triton_server.plan.sampling import Sampling, Taps
from monai_triton_server.plan.stored import SpecError
from tests.support.bundles import image
from tests.support.engine import by_monai, changed, noise, segment, uneven
from tests.support.strategies import affines, seeded


def argmax_first(spec):
    softmax, invert, argmax = spec.postprocessing
    return changed(spec, postprocessing=(softmax, argmax, invert | {"nearest_interp": True}))


def test_many_classes_are_blended_by_cells_into_the_same_mask(three_classes, monkeypatch):
    case = argmax_first(three_classes), noise(1, 37, 30, 41, low=-57, high=164)
    case += np.diag([1.5, 1.5, 2, 1]), uneven
    monkeypatch.setattr(blend, "SLAB_BYTES", 1)
    monkeypatch.setattr(blend, "_Ring", None)
    expected = by_monai(*case)
    assert len(expected.unique()) == 3 and (segment(*case).mask != expected).sum() <= 2


@seeded
@given(
    shape=st.tuples(*[st.integers(8, 24)] * 3),
    affine=affines(),
    more=st.sampled_from(
        [
            [],
            [image("CropForegroundd", source_key="image", margin=1)],
            [image("ResizeWithPadOrCropd", spatial_size=[30, 9, 20])],
            [image("Spacingd", pixdim=[2.3, 1.1, 3]), image("Orientationd", axcodes="ILP")],
        ]
    ),
)
def test_slabwise_restore_is_monais_invert_and_argmax(three_classes, shape, affine, more):
    scan = torch.full((1, *shape), -1000.0)
    scan[:, 2:, :-3, 1:-1] = noise(shape[0] - 2, shape[1] - 3, shape[2] - 2, high=400)
    spec = changed(three_classes, preprocessing=(*three_classes.preprocessing, *more))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blend, "SLAB_BYTES", 1)
        patch.setattr(restore, "_CHUNK_VALUES", 2000)
        ours = segment(spec, scan, affine, uneven).mask
    stock = by_monai(spec, scan, affine, uneven)
    assert stock.any() and (ours != stock).sum() <= 1


@pytest.mark.parametrize("in_half", [False, True])
@pytest.mark.parametrize("offset", [-9.0, 0.0, 700.0])
def test_leaving_out_the_classes_that_cannot_win_changes_no_label(monkeypatch, in_half, offset):
    """Far from zero, half precision makes many scores equal, and the first of those wins."""
    coarse, shape = noise(1, 30, 3, 3, 2, low=-4, high=4), (44, 36, 32)
    scores = F.interpolate(coarse, (11, 9, 8), mode="trilinear").mul(64).round()[0] / 64 + offset
    # With these scores and a scale of 4, every interpolation is exact in float32.
    dense = F.interpolate(scores[None], shape, mode="trilinear")[0]
    expected = (dense.half() if in_half else dense).argmax(0)
    taps = tuple(Taps.linear((np.arange(n) + 0.5) / 4 - 0.5, n // 4) for n in shape)
    sampled, mask = [], torch.zeros(1, *shape, dtype=torch.uint8)
    monkeypatch.setattr(restore, "_CHUNK_VALUES", 8000)
    monkeypatch.setattr(
        restore, "resample", lambda s, how: sampled.append(len(s)) or resample(s, how)
    )
    how = StreamedDecode(None, Argmax(), in_half=in_half)
    restore.SlabRestore(Sampling((0, 1, 2), taps), 0, how, mask).add(0, scores)
    assert len(expected.unique()) > 10 and torch.equal(mask[0].long(), expected)
    assert offset > 0 or np.median(sampled) < 20


@pytest.mark.parametrize(
    "spacing_mm", [(0.75, -0.75, 1), (-0.78125, -0.78125, 2.5), (2.25, 3.75, -5)]
)
def test_nearest_inversion_breaks_ties_as_monai_does(three_classes, spacing_mm):
    affine = np.diag([*spacing_mm, 1.0])
    affine[:3, 3] = (225.1, -200.3, 17)
    case = argmax_first(three_classes), noise(1, 60, 53, 21, high=200), affine, uneven
    stock = by_monai(*case)
    assert len(stock.unique()) == 3 and torch.equal(segment(*case).mask, stock)


@pytest.mark.parametrize("first", [image("Orientationd", axcodes="RAS"), image("Flipd")])
def test_a_skipped_inversion_is_an_error_even_when_the_shapes_match(three_classes, first):
    spec = changed(
        three_classes, preprocessing=(first,), postprocessing=three_classes.postprocessing[::2]
    )
    with pytest.raises(SpecError, match="back to the scan's grid"):
        segment(spec, torch.zeros(20, 20, 20), np.diag([-1.5, 1.5, 2, 1]), uneven)
