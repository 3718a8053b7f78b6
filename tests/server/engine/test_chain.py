"""The progress, cancelling and the limits of a whole chain."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import binary_dilation

from monai_triton import ScanError
from monai_triton.core.contract import Limits
from monai_triton_server.engine.observer import CancelledError
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.estimate import needed_bytes
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.stored import SpecError, StageUse, StoredStage, Vicinity
from monai_triton_server.sources import find_source
from tests.support.engine import CPU, Follower, changed
from tests.support.thresholds import AFFINE, body, written

REQUEST = ScanRequest(torch.from_numpy(body().voxels)[None], AFFINE)
AROUND = Vicinity(labels=("organ",), margin_mm=10)


def read(folder, name, starts):
    source = find_source(str(written(folder, name, starts)), folder)
    return source.describe(name, False, None, print)[0], source.load().networks[0]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chain")
    return read(folder, "rough", {"organ": 50, "spot": 200}), read(folder, "fine", {"all": -500})


def chained(models, use=None, rough=(), fine=()):
    (first, first_network), (last, last_network) = models
    use, first = use or StageUse(crop=AROUND), changed(first, **dict(rough))
    stages = (StoredStage(name="rough", use=use, pipeline=first),)
    return compile_plan(changed(last, stages=stages, **dict(fine))), [last_network, first_network]


def resampled(models, mm):
    step = {"_target_": "Spacingd", "keys": "image", "pixdim": [mm] * 3}
    return {"preprocessing": (*models[0][0].preprocessing, step)}


def test_the_progress_goes_through_all_stages_and_any_can_be_cancelled(models):
    plan, networks = chained(models)
    result = Segmenter(plan, CPU)(REQUEST, networks, follower := Follower())
    shares = [done / total for done, total in follower.progress]
    assert len(shares) == result.windows["run"] == 3 * 3 * 2 + 1
    assert all(a < b for a, b in itertools.pairwise(shares)) and shares[-1] == 1
    for calls in (2, len(shares) - 1):  # in the first stage, and just before the last
        with pytest.raises(CancelledError):
            Segmenter(plan, CPU)(REQUEST, networks, Follower(patience=calls))


def test_a_stage_that_is_too_large_is_refused_before_any_network_runs(models):
    plan, _ = chained(models, rough=resampled(models, 0.5))
    alone = needed_bytes(replace(plan, stages=()), Grid(body().voxels.shape, AFFINE))
    for limits in (Limits(max_memory_bytes=2 * alone), Limits(max_resampled_voxels=10**6)):
        with pytest.raises(ScanError, match="over the limit"):
            Segmenter(plan, CPU, limits)(REQUEST, [pytest.fail] * 2)


def test_a_cropped_model_is_held_to_the_limits_by_its_crop_and_not_by_the_scan(models):
    plan, networks = chained(models, fine=resampled(models, 2))
    # At 2 mm the scan has about 209,000 voxels, and the crop 11,000.
    assert Segmenter(plan, CPU, Limits(max_resampled_voxels=20_000))(REQUEST, networks).mask.any()
    with pytest.raises(ScanError, match="max_resampled_voxels"):
        Segmenter(plan, CPU, Limits(max_resampled_voxels=5_000))(REQUEST, networks)


def test_a_scan_that_only_an_earlier_stage_minds_is_refused(models):
    anything = changed(models[1][0].input, modality=None, hounsfield=False)
    plan, networks = chained(models, fine={"input": anything})
    with pytest.raises(ScanError, match="needs Hounsfield units"):
        Segmenter(plan, CPU)(replace(REQUEST, scan=REQUEST.scan + 1024, accept=()), networks)


def test_a_stage_that_takes_the_channels_in_another_order_is_refused(models):
    def taking(*channels):
        return {"input": changed(models[0][0].input, channels=channels)}

    chained(models, rough=taking("T1", "T2"), fine=taking("t1", "second"))
    with pytest.raises(SpecError, match="it takes the channels t1, t2, and the model t2, t1"):
        chained(models, rough=taking("T1", "T2"), fine=taking("t2", "t1"))


def test_labels_are_confined_to_so_many_steps_from_the_earlier_ones(models):
    plan, networks = chained(models, StageUse(confine=AROUND))
    mask = Segmenter(plan, CPU)(REQUEST, networks).mask[0].numpy()
    assert np.array_equal(mask, binary_dilation(body().voxels == 100, iterations=2))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"modality": "MR"}, "it is for MR, and the model for CT"),
        ({"channels": ("a", "b")}, "2 channel"),
    ],
)
def test_a_stage_for_other_scans_is_refused(models, change, message):
    with pytest.raises(SpecError, match=f"rough cannot be a stage: .*{message}"):
        chained(models, rough={"input": changed(models[0][0].input, **change)})
