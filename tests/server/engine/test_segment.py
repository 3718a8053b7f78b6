"""Admission, parts and folds, the observer, and measurement."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from monai_triton import ScanError
from monai_triton.core.contract import Limits
from monai_triton_server.engine import observer
from monai_triton_server.engine.mask.measure import measure
from monai_triton_server.engine.mask.regions import Mask
from monai_triton_server.engine.observer import CancelledError
from monai_triton_server.engine.segment import ScanRequest, Segmenter, admit
from monai_triton_server.engine.tiling import blend
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.ensemble import Mean
from monai_triton_server.plan.plan import Decode, Ensemble
from monai_triton_server.plan.stored import Label
from tests.support.bundles import image, pred
from tests.support.engine import CPU, Follower, by_monai, changed, noise, segment, uneven

SCAN, AFFINE = noise(1, 30, 26, 22, low=-57, high=164), np.diag([-1.4, 1.7, 2.1, 1])


@pytest.mark.parametrize("limit", ["max_input_voxels", "max_resampled_voxels", "max_memory_bytes"])
def test_limits_are_checked_before_any_voxel_is_touched(spec, limit):
    scan = torch.empty(512, 512, 100, device="meta")  # which has no voxels to touch
    with pytest.raises(ScanError, match=limit):
        segment(spec, scan, np.eye(4), None, limits=Limits(**{limit: 10**6}))


def test_a_whole_body_scan_is_within_the_default_limits_given_16_gb(spec):
    case = compile_plan(spec), 1, Grid((512, 512, 2000), np.diag([0.98, 0.98, 1.0, 1]))
    admit(*case, Limits(max_memory_bytes=16 * 2**30), CPU)
    with pytest.raises(ScanError, match="needs about"):
        admit(*case, Limits(max_memory_bytes=4 * 2**30), CPU)


def test_folds_and_flips_are_averaged(three_classes):
    def other(windows):
        return uneven(windows * 0.7)

    def mean(w):
        return sum(net(w) + net(w.flip(4)).flip(4) for net in (uneven, other)) / 4

    plan = compile_plan(three_classes)
    part = replace(plan.parts[0], networks=plan.networks * 2, mirror_axes=(2,))
    found = Segmenter(replace(plan, parts=(part,)), CPU)(ScanRequest(SCAN, AFFINE), [uneven, other])
    expected, alone = (by_monai(three_classes, SCAN, AFFINE, net) for net in (mean, uneven))
    assert (found.mask != expected).sum() <= 1 and (expected != alone).sum() > 100


def test_parts_are_merged_in_order_with_their_own_values(three_classes):
    def other(windows):
        return uneven(1 - windows)

    plan = compile_plan(three_classes)
    parts = (plan.parts[0], replace(plan.parts[0], label_map=(0, 300, 0)))
    plan = replace(plan, parts=parts, labels=(*plan.labels, Label(value=300, name="c")))
    found = Segmenter(plan, CPU)(ScanRequest(SCAN, AFFINE), [uneven, other])
    first, second = (by_monai(three_classes, SCAN, AFFINE, net) for net in (uneven, other))
    assert (found.mask != torch.where(second == 1, 300, first.long())).sum() <= 1
    assert [entry["voxels"] > 100 for entry in found.labels] == [True] * 3


def test_an_observer_gets_the_time_and_the_progress(three_classes):
    follower = Follower()
    windows = segment(three_classes, SCAN, AFFINE, uneven, observer=follower).windows["run"]
    done, totals = zip(*follower.progress, strict=True)
    assert len(done) > 2 and list(done) == sorted(set(done)) and {done[-1], *totals} == {windows}
    *stages, total = follower.seconds().values()
    assert min(stages) > 0 and sum(stages) == pytest.approx(total, abs=1e-4)


def test_a_long_way_back_counts_as_progress_and_can_be_cancelled(three_classes, monkeypatch):
    monkeypatch.setattr(observer, "_RESTORED_PER_VOXEL", 0.01)
    monkeypatch.setattr(blend, "_CPU_SLAB_BYTES", 1)
    follower, calls = Follower(), []

    def network(windows):
        calls.append(len(follower.progress))
        return uneven(windows)

    segment(three_classes, SCAN, AFFINE, network, observer=follower)
    done, totals = zip(*follower.progress, strict=True)
    assert list(done) == sorted(set(done)) and set(totals) == {done[-1]}
    assert done[calls[-1]] / totals[0] < 0.8 and len(done) > calls[-1] + 3
    with pytest.raises(CancelledError):
        segment(three_classes, SCAN, AFFINE, uneven, observer=Follower(len(done) - 2))


def test_an_observer_can_cancel(three_classes):
    calls = []
    with pytest.raises(CancelledError):
        segment(
            three_classes,
            SCAN,
            AFFINE,
            lambda w: calls.append(1) or uneven(w),
            observer=Follower(2),
        )
    assert len(calls) == 2


def test_measuring_gives_a_known_shapes_measures_and_changes_nothing():
    values = torch.zeros(1, 10, 12, 14, dtype=torch.uint8)
    values[0, 1:3, 2:5, 3:7] = values[0, 9, 11, 13] = 2
    scan, affine = values[0] * 5.0, np.diag([1.0, 2, 5, 1])
    mask, before = Mask(values, Grid((10, 12, 14), affine)), (values.clone(), scan.clone())
    (entry,) = measure(mask, [Label(value=2, name="two parts")], scan, affine)
    assert (entry["voxels"], entry["volume_ml"], entry["mean_intensity"]) == (25, 0.25, 10)
    assert (entry["extent_mm"], entry["touches_edge"]) == ([9, 20, 55], True)
    assert torch.equal(values, before[0]) and torch.equal(scan, before[1])


def test_the_removed_share_of_a_mask_off_the_scans_grid_counts_its_own_voxels(three_classes):
    scan = torch.zeros(1, 20, 20, 20)
    scan[:, 2:8, 2:4, 2:4] = scan[:, 12:14, 12:14, 12:14] = 1  # three parts to one
    largest = pred("KeepLargestConnectedComponentd", applied_labels=[1, 2])
    spec = changed(
        three_classes,
        preprocessing=(image("Resized", spatial_size=[40, 40, 40], mode="nearest"),),
        postprocessing=(pred("AsDiscreted", argmax=True), largest),
        mask_shape=(40, 40, 40),
    )
    result = segment(spec, scan, AFFINE, uneven, keep_largest=True)
    assert "25% of b lay apart" in str(result.warnings)


def test_many_labels_are_measured_as_each_is_alone():
    values = (noise(1, 21, 17, 13) * 9).to(torch.uint8)
    values[:, :4], values[values == 3] = 0, 0
    mask, scan = Mask(values, Grid((21, 17, 13), AFFINE)), noise(21, 17, 13, low=-900, high=900)
    labels = [Label(value=value, name=str(value)) for value in range(1, 8)]
    for label, entry in zip(labels, measure(mask, labels, scan, AFFINE), strict=True):
        inside = values[0] == label.value
        assert entry["voxels"] == inside.sum() and (entry["voxels"] == 0) == (label.value == 3)
        (alone,) = measure(mask, [label], scan, AFFINE)
        assert all(entry[key] == pytest.approx(alone[key], abs=0.011) for key in alone)


def test_progress_counts_the_folds_that_run_one_by_one(three_classes):
    plan, follower = compile_plan(three_classes), Follower()
    part = replace(plan.parts[0], networks=plan.networks * 3, ensemble=Ensemble(Decode(()), Mean()))
    Segmenter(replace(plan, parts=(part,)), CPU)(ScanRequest(SCAN, AFFINE), [uneven] * 3, follower)
    done, totals = zip(*follower.progress, strict=True)
    assert set(totals) == {done[-1]}


def test_progress_counts_every_part_fold_and_flip_from_the_start(three_classes):
    plan, follower = compile_plan(three_classes), Follower()
    part = replace(plan.parts[0], networks=plan.networks * 2, mirror_axes=(0, 2))
    segmenter = Segmenter(replace(plan, parts=(part,) * 3), CPU)
    windows = segmenter(ScanRequest(SCAN, AFFINE), [uneven] * 6, follower).windows["run"]
    done, totals = zip(*follower.progress, strict=True)
    assert set(totals) == {done[-1]} == {windows * 2 * 4} and max(np.diff(done)) <= 4
