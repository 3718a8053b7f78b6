"""Random chains of geometric ops, against MONAI's own transforms there and its `Invertd` back."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from monai.data import MetaTensor
from monai.transforms import Compose, Invertd

from monai_triton_server.engine.geometry import prepare, resample
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops import exact_resampling
from tests.support.bundles import image
from tests.support.engine import built, changed, noise
from tests.support.strategies import affines, seeded

AXCODES = [
    "".join(order)
    for ends in itertools.product("LR", "PA", "IS")
    for order in itertools.permutations(ends)
]


def three(values):
    return st.lists(values, min_size=3, max_size=3)


def step(name, **arguments):
    return st.fixed_dictionaries(arguments).map(lambda drawn: image(name, **drawn))


sizes, method = three(st.integers(4, 24)), st.sampled_from(["symmetric", "end"])
# Not round ones: between those, voxels lie exactly half-way, and rounding noise picks the nearest.
spacings = st.integers(0, 999).map(lambda n: np.random.default_rng(n).uniform(1.2, 3.5, 3).tolist())
COMPOSING = st.one_of(
    step("Orientationd", axcodes=st.sampled_from(AXCODES)),
    step("Spacingd", pixdim=spacings),
    step("CenterSpatialCropd", roi_size=sizes),
    step("SpatialPadd", spatial_size=sizes, method=method),
    step("BorderPadd", spatial_border=three(st.integers(0, 3))),
    step("DivisiblePadd", k=st.integers(2, 8), method=method),
    step("ResizeWithPadOrCropd", spatial_size=sizes, method=method),
)
# These need the voxels, or run as MONAI's own, so a chain is sampled in pieces around them.
BETWEEN = st.one_of(
    step(
        "CropForegroundd",
        source_key=st.just("image"),
        margin=st.integers(0, 4),
        allow_smaller=st.booleans(),
    ),
    step("Flipd", spatial_axis=st.integers(0, 2)),
    step("SpatialPadd", spatial_size=sizes, mode=st.just("replicate")),
    st.just(image("ScaleIntensityRanged", a_min=-1, a_max=2, b_min=-2, b_max=4, clip=True)),
)
shapes = st.tuples(*[st.integers(7, 18)] * 3)


def both_ways(spec, steps, shape, affine):
    scan = -noise(1, *shape) - 0.1
    scan[:, 1:-2, 2:-1, 1:-1] *= -1  # the foreground
    ops = compile_plan(changed(spec, preprocessing=tuple(steps))).parts[0].prepare
    ours = prepare.prepare(ops, scan, Grid(shape, affine))
    assume(ours and min(ours.grid.shape) > 1)
    chain = Compose([built(step) for step in steps])
    monais = chain({"image": MetaTensor(scan, affine=torch.tensor(affine))})["image"]
    assert np.allclose(ours.grid.affine, monais.affine, atol=1e-5)
    torch.testing.assert_close(ours.image, monais.as_tensor(), atol=2e-5, rtol=0)
    scores = noise(2, *monais.shape[1:])
    for nearest in (False, True):
        invert = Invertd("pred", chain, "image", nearest_interp=nearest)
        expected = invert({"pred": MetaTensor(scores), "image": monais})["pred"]
        found, grid = ours.restore(scores, nearest=nearest)
        assert grid.shape == shape and np.allclose(grid.affine, affine, atol=1e-5)
        torch.testing.assert_close(found, expected.as_tensor(), atol=2e-5, rtol=0)


@settings(seeded, max_examples=150)
@given(steps=st.lists(COMPOSING, min_size=1, max_size=5), shape=shapes, affine=affines((1, 3)))
def test_any_chain_is_one_sampling_there_and_one_back(spec, steps, shape, affine):
    calls = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(resample, "_CPU_CHUNK_VALUES", 500)
        for name in ("resampled_copy", "resample"):
            real = getattr(prepare, name)
            patch.setattr(prepare, name, lambda *a, n=name, f=real: (calls.append(n), f(*a))[1])
        both_ways(spec, steps, shape, affine)
    assert calls == ["resampled_copy", "resample", "resample"]  # linear, and nearest


@settings(seeded, max_examples=100)
@given(
    steps=st.lists(st.one_of(COMPOSING, BETWEEN), min_size=2, max_size=5),
    shape=shapes,
    affine=affines((1, 3)),
)
def test_other_steps_may_lie_between(spec, steps, shape, affine):
    both_ways(spec, steps, shape, affine)


# Between these, new voxels lie on old ones. MONAI keeps a spacing within 0.001 mm of the one asked for.
round_mm = three(st.sampled_from([0.5, 0.8, 1.0, 1.0005, 1.5, 3.0]))
MAGNIFYING = [
    image("NormalizeIntensityd", nonzero=True, channel_wise=True),
    image("StdShiftIntensityd", factor=1, nonzero=True),
    image("CropForegroundd", source_key="image"),
    image("ThresholdIntensityd", threshold=0, cval=-5),
    image("CastToTyped", dtype="int16"),
]


@settings(seeded, max_examples=100)
@given(
    later=st.sampled_from(MAGNIFYING),
    spacing=step("Spacingd", pixdim=round_mm, dtype=st.sampled_from(["float64", "float32"])),
    own_mm=round_mm,
    shape=shapes,
    affine=affines((1, 1)),
)
def test_a_zero_background_is_resampled_to_the_bit_where_a_later_step_can_tell(
    spec, later, spacing, own_mm, shape, affine
):
    scan, affine = torch.zeros(2, *shape), (affine * (*own_mm, 1)).astype("f").astype(float)
    scan[:, 2:-2, 3:-2, 2:-3] = noise(2, *np.subtract(shape, (4, 5, 5)), low=50, high=900).round()
    steps = (image("Orientationd", axcodes="RAS"), spacing, later)
    ops = compile_plan(changed(spec, preprocessing=steps)).parts[0].prepare
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(exact_resampling, "_VOXELS_PER_THREAD", 200)
        ours = prepare.prepare(ops, scan, Grid(shape, affine))
    assume(ours and min(ours.grid.shape) > 1)
    chain = Compose([built(step) for step in steps])
    monais = chain({"image": MetaTensor(scan.clone(), affine=torch.tensor(affine))})["image"]
    assert torch.equal(ours.image, monais.as_tensor().float())


@settings(seeded, max_examples=150)
@given(
    spacing=step("Spacingd", pixdim=three(st.sampled_from([0.8, 1.0, 1.5, 2.0]))),
    later=st.lists(COMPOSING.filter(lambda drawn: drawn["_target_"] != "Spacingd"), max_size=1),
    own_mm=three(st.sampled_from([0.5, 0.625, 0.75, 1.0, 2.5, 3.0])),
    shape=shapes,
    affine=affines((1, 1)),
)
def test_a_voxel_midway_between_two_gets_the_one_that_monai_takes(
    spec, spacing, later, own_mm, shape, affine
):
    steps = [image("Orientationd", axcodes="RAS"), spacing, *later]
    both_ways(spec, steps, shape, (affine * (*own_mm, 1)).astype("f").astype(float))
