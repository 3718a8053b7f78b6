"""The engine's parts against stock MONAI, with a local network in place of BLS."""

import json

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.inferers import SlidingWindowInferer
from monai.transforms import Compose, Orientation, ScaleIntensityRange, Spacing

from monai_triton import ScanError
from monai_triton.core.contract import Limits
from monai_triton_server.demo.phantom import make_phantom
from monai_triton_server.engine import memory
from monai_triton_server.engine.geometry import resample
from monai_triton_server.engine.geometry.preprocess import FusedResample
from monai_triton_server.engine.mask import restore
from monai_triton_server.engine.segment import Segmenter
from monai_triton_server.engine.tiling import blend, cells, fast
from monai_triton_server.engine.tiling.windows import Inferer, Windows, air_windows, run_windows
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.stored import Export, Label, PipelineSpec, SpecError
from tests.support import codes, dice
from tests.support.strategies import affines

CPU = torch.device("cpu")
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)
shapes = st.tuples(*[st.integers(2, 30)] * 3)


def segment(spec, phantom, network, export=None, **options):
    segmenter = Segmenter(
        spec, export or Export(), CPU, options.pop("limits", None), fused=options.pop("fused", True)
    )
    return segmenter(torch.from_numpy(phantom.voxels)[None], phantom.affine, network, **options)


@seeded
@given(shape=shapes, affine=affines())
def test_fused_resample_is_monais_three_transforms(spec, shape, affine):
    scan = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0)) * 400 - 150
    chain = Compose(
        [
            Orientation("RAS"),
            Spacing((1.5, 1.5, 2.0)),
            ScaleIntensityRange(-57, 164, 0, 1, clip=True),
        ]
    )
    expected = chain(MetaTensor(scan, affine=torch.tensor(affine)))
    fused = FusedResample(spec)
    route = fused.route(Grid(shape, affine))
    assert np.allclose(route.grid.affine, expected.affine, atol=1e-6)
    for chunk_values in (500, 2**22):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(resample, "_CPU_CHUNK_VALUES", chunk_values)
            torch.testing.assert_close(
                fused((scan, route)), expected.as_tensor(), atol=2e-6, rtol=0
            )


def uneven(windows):
    """Three classes, whose scores depend on the place in the window, so that blending shows."""
    ramp = torch.linspace(-0.2, 0.2, windows.shape[-1], device=windows.device)
    return 4 * torch.cat(
        [1 - windows, windows + ramp, 2.5 * windows - 1.2 + ramp[:, None].mean()], 1
    )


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
    image = torch.rand(1, *shape, generator=torch.Generator().manual_seed(0))
    image[:, shape[0] // 3 :] = 0  # air
    options = {
        "roi_size": roi,
        "sw_batch_size": 3,
        "overlap": overlap,
        "mode": mode,
        "padding_mode": padding,
    }
    windows = Windows.like_monai(shape, Inferer(**options))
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


def test_many_classes_are_blended_by_cells_into_the_same_mask(three_classes, monkeypatch):
    post = (three_classes.postprocessing[0], *three_classes.postprocessing[:0:-1])  # argmax first
    spec = three_classes.model_copy(
        update={"postprocessing": (*post[:2], post[2] | {"nearest_interp": True})}
    )
    scan = torch.rand(1, 37, 30, 41, generator=torch.Generator().manual_seed(0)) * 221 - 57
    affine = np.diag([1.5, 1.5, 2, 1])
    expected = Segmenter(spec, Export(), CPU, fused=False)(scan, affine, uneven).mask
    monkeypatch.setattr(blend, "SLAB_BYTES", 1)
    monkeypatch.setattr(blend, "_Ring", None)
    found = Segmenter(spec, Export(), CPU)(scan, affine, uneven).mask
    assert len(expected.unique()) == 3 and (found != expected).sum() <= 2


@pytest.fixture(scope="module")
def three_classes(spec):
    return spec.model_copy(
        update={
            "inferer": spec.inferer | {"roi_size": [16, 16, 16]},
            "network": spec.network.model_copy(update={"out_channels": 3}),
            "labels": (Label(value=1, name="a"), Label(value=2, name="b")),
            "keep_largest": False,
        }
    )


@seeded
@given(shape=st.tuples(*[st.integers(8, 24)] * 3), affine=affines())
def test_slabwise_restore_is_monais_invert_and_argmax(three_classes, shape, affine):
    scan = torch.full((1, *shape), -1000.0)
    scan[:, 2:, :-3, 1:7] = (
        torch.rand(shape[0] - 2, shape[1] - 3, 6, generator=torch.Generator().manual_seed(0)) * 400
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(blend, "SLAB_BYTES", 1)
        patch.setattr(restore, "_CHUNK_VALUES", 2000)
        ours, stock = (
            Segmenter(three_classes, Export(), CPU, fused=f)(scan, affine, uneven).mask
            for f in (True, False)
        )
    assert stock.any()
    assert (ours != stock).sum() <= 1


@pytest.mark.parametrize(
    "spacing_mm", [(0.75, -0.75, 1), (-0.78125, -0.78125, 2.5), (2.25, 3.75, -5)]
)
def test_nearest_inversion_breaks_ties_as_monai_does(three_classes, spacing_mm):
    softmax, invert, argmax = three_classes.postprocessing
    nearest = three_classes.model_copy(
        update={"postprocessing": (softmax, argmax, invert | {"nearest_interp": True})}
    )
    scan = torch.rand(1, 60, 53, 21, generator=torch.Generator().manual_seed(0)) * 200
    affine = np.diag([*spacing_mm, 1.0])
    affine[:3, 3] = (225.1, -200.3, 17)
    ours, stock = (
        Segmenter(nearest, Export(), CPU, fused=f)(scan, affine, uneven).mask for f in (True, False)
    )
    assert len(stock.unique()) == 3 and torch.equal(ours, stock)


def test_scores_are_held_a_slab_at_a_time_however_long_the_scan():
    inferer = Inferer(roi_size=96)
    depths = {
        blend.slab_depth(Windows.like_monai((300, 300, n), inferer), 105, blend.SLAB_BYTES)
        for n in (400, 4000)
    }
    assert depths == {96}


def test_fast_mode_cuts_a_large_body_into_tiles(spec, export, network, monkeypatch):
    phantom = make_phantom()
    monkeypatch.setattr(fast, "TILE_BYTES", 20 * 2**20)
    result = segment(spec, phantom, network, export, mode="fast")
    assert result.report["mode"] == "fast" and 1 < result.report["windows"]["run"] < 12
    assert dice(result.mask[0], phantom.spleen) > 0.97


def test_an_unsure_fast_pass_falls_back_to_exact_windows(spec, export, network, flank):
    def timid(windows):
        return network(windows) / 10

    result = segment(spec, flank, timid, export, mode="fast")
    assert result.report["mode"] == "exact" and "fast_fallback" in codes(result.report)
    assert torch.equal(result.mask, segment(spec, flank, timid).mask)


def test_a_network_without_fast_mode_runs_exact_windows_and_says_so(spec, network, flank):
    report = segment(spec, flank, network, mode="fast").report
    assert report["mode"] == "exact" and "fast_unavailable" in codes(report)


@pytest.mark.parametrize("error", [MemoryError(), torch.OutOfMemoryError("CUDA out of memory")])
def test_running_out_of_memory_halves_the_batch(spec, network, error, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 4)
    phantom, sizes = make_phantom(), []

    def cramped(windows):
        sizes.append(len(windows))
        if len(windows) > 2:
            raise error
        return network(windows)

    assert dice(segment(spec, phantom, cramped).mask[0], phantom.spleen) > 0.97
    assert sizes[0] == 4 and max(sizes[1:]) == 2


@pytest.mark.parametrize("fused", [True, False])
def test_a_skipped_inversion_is_an_error_even_when_the_shapes_match(spec, network, fused):
    without = tuple(step for step in spec.postprocessing if step["_target_"] != "Invertd")
    segmenter = Segmenter(
        spec.model_copy(update={"postprocessing": without}), Export(), CPU, fused=fused
    )
    with pytest.raises(SpecError, match="back to the scan's grid"):
        segmenter(torch.zeros(1, 20, 20, 20), np.diag([-1.5, 1.5, 2, 1]), network)


@pytest.mark.parametrize("limit", ["max_input_voxels", "max_resampled_voxels", "max_memory_bytes"])
def test_limits_are_checked_before_any_voxel_is_touched(spec, limit):
    segmenter = Segmenter(spec, Export(), CPU, Limits(**{limit: 10**6}))
    with pytest.raises(ScanError, match=limit):  # a meta tensor has no voxels to touch
        segmenter(torch.empty(1, 512, 512, 100, device="meta"), np.eye(4), None)


def test_a_whole_body_scan_is_within_the_default_limits(spec):
    segmenter = Segmenter(spec, Export(), CPU, Limits(max_memory_bytes=16 * 2**30))
    assert segmenter._admit(1, Grid((512, 512, 2000), np.diag([0.98, 0.98, 1.0, 1])))


@pytest.mark.parametrize(
    ("membership", "file"),
    [("0::/a/b", "a/memory.max"), ("4:memory:/docker/x", "memory/memory.limit_in_bytes")],
)
def test_memory_heeds_the_cgroup(tmp_path, membership, file):
    for path, text in (("proc/self/cgroup", membership), (f"sys/fs/cgroup/{file}", "123456789\n")):
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    assert memory.host_bytes(tmp_path) == 123456789


@pytest.mark.parametrize(
    "target", ["os.system", "Lambdad", "SaveImaged", "LoadImaged", "RandFlipd", "Compose", None]
)
def test_pipeline_json_may_name_only_harmless_transforms(spec, target):
    changed = spec.model_copy(update={"preprocessing": ({"_target_": target, "keys": "image"},)})
    with pytest.raises(SpecError, match="cannot be served"):
        Segmenter(changed, Export(), CPU)


def test_a_newer_pipeline_json_asks_for_a_rebuilt_archive(spec):
    with pytest.raises(SpecError, match=r"rebuild monai\.tar\.gz"):
        PipelineSpec.parse(json.dumps(spec.model_dump() | {"format_version": 2}), "pipeline.json")
