"""Windows, blending and fast mode, against MONAI's sliding window inferer."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai.inferers import SlidingWindowInferer

from monai_triton_server.demo.phantom import make_phantom
from monai_triton_server.engine.geometry.boxes import maxima
from monai_triton_server.engine.tiling import blend, cells, fast
from monai_triton_server.engine.tiling.windows import Windows, air_windows, run_windows
from monai_triton_server.plan.tiling import Tiling
from tests.support import dice
from tests.support.engine import CPU, noise, segment, uneven, warned
from tests.support.strategies import seeded

shapes = st.tuples(*[st.integers(2, 30)] * 3)


@seeded
@given(
    shape=shapes,
    roi=st.tuples(*[st.integers(6, 14)] * 3),
    overlap=st.sampled_from([0, 0.25, 0.5, 0.625]),
    mode=st.sampled_from(["constant", "gaussian"]),
    padding=st.sampled_from(["constant", "replicate"]),
    slab_bytes=st.sampled_from([1, 100_000, 2**30]),
)
def test_blended_slabs_and_cells_are_monais_sliding_window(
    shape, roi, overlap, mode, padding, slab_bytes
):
    image = noise(1, *shape)
    image[:, shape[0] // 3 :] = 0  # air
    options = {
        "roi_size": roi,
        "sw_batch_size": 3,
        "overlap": overlap,
        "mode": mode,
        "padding_mode": padding,
    }
    windows = Windows.over(shape, Tiling(**options))
    results = run_windows(image, windows, uneven, 3, air_windows(image, windows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blend, "SLAB_BYTES", slab_bytes)
        slabs = [slab.clone() for _, slab in blend.blend(results, windows, 3, CPU)]
    expected = SlidingWindowInferer(**options)(image[None], uneven)[0]
    torch.testing.assert_close(torch.cat(slabs, 1 + windows.axis), expected, atol=1e-4, rtol=1e-4)
    windows, found = cells.in_cell_order(windows), torch.zeros_like(expected)
    results = run_windows(image, windows, uneven, 3, air_windows(image, windows))
    for box, scores in cells.blend_cells(results, windows, CPU):
        found[(..., *box)] += scores
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_scores_are_held_a_slab_at_a_time_however_long_the_scan():
    inferer = Tiling(roi_size=96)
    depths = {
        blend.slab_depth(Windows.over((300, 300, n), inferer), 105, blend.SLAB_BYTES)
        for n in (400, 4000)
    }
    assert depths == {96}


def test_fast_mode_cuts_a_large_body_into_tiles(spec, export, network, monkeypatch):
    phantom = make_phantom()
    monkeypatch.setattr(fast, "TILE_BYTES", 20 * 2**20)
    result = segment(spec, phantom.voxels, phantom.affine, network, export, mode="fast")
    assert result.mode == "fast" and 1 < result.windows["run"] < 12
    assert dice(result.mask[0], phantom.spleen) > 0.97


@pytest.mark.parametrize(("timidity", "mode"), [(5, "focused"), (30, "exact")])
def test_an_unsure_fast_pass_is_the_scout_for_monais_windows(spec, export, network, timidity, mode):
    phantom, sizes = make_phantom(), []

    def timid(windows):
        sizes.append(windows.shape[2:])
        return network(windows) / timidity

    result = segment(spec, phantom.voxels, phantom.affine, timid, export, mode="fast")
    assert result.mode == mode and "fast_fallback" in warned(result)
    assert set(sizes[1:]) == {(96, 96, 96)}, "no second scout"
    exact = segment(spec, phantom.voxels, phantom.affine, timid)
    assert torch.equal(result.mask, exact.mask)
    assert (result.windows["run"] < exact.windows["run"]) == (mode == "focused")


def test_a_network_without_fast_mode_runs_exact_windows_and_says_so(spec, network, flank):
    result = segment(spec, flank.voxels, flank.affine, network, mode="fast")
    assert result.mode == "exact" and "fast_unavailable" in warned(result)


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory")])
def test_running_out_of_memory_halves_the_batch(spec, network, error, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    phantom, sizes = make_phantom(), []

    def cramped(windows):
        sizes.append(len(windows))
        if len(windows) > 2:
            raise error
        return network(windows)

    assert (
        dice(segment(spec, phantom.voxels, phantom.affine, cramped).mask[0], phantom.spleen) > 0.97
    )
    assert sizes[0] == 4 and max(sizes[1:]) == 2


@seeded
@given(shape=shapes, roi=st.tuples(*[st.integers(6, 14)] * 3))
def test_boxes_that_share_sides_each_get_their_own_maximum(shape, roi):
    volume = torch.rand(shape)
    windows = Windows.over(shape, Tiling(roi_size=roi, overlap=0.5))
    boxes = [windows.in_image(start) for start in windows.starts]
    assert maxima(volume, boxes).tolist() == [volume[box].max().item() for box in boxes]


@pytest.mark.parametrize("axis", range(3))
def test_nnunets_slab_does_not_grow_with_a_scans_length(axis):
    tiling = Tiling(roi_size=64, step=0.5).for_folds(1, 118, (128, 128, 128))
    shape = [2000 if along == axis else 128 for along in range(3)]
    assert (tiling.slab_axis(shape), tiling.slab_axis((100, 200, 200))) == (axis, 0)


def test_folds_have_sums_of_their_own_only_while_those_are_small():
    tiling, shape = Tiling(roi_size=128, step=0.5), (400, 260, 260)
    kinds = ((5, 3), (5, 118), (1, 118))
    assert [tiling.for_folds(*kind, shape).half_sums for kind in kinds] == [5, 0, 1]
