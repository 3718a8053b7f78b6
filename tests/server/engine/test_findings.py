"""Which values and voxel sizes a model refuses, with a case on each side of every rule."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from monai_triton.core.findings.hounsfield import ClipRange, fault
from monai_triton.finding.reading import read_scan
from monai_triton_server.engine import findings
from monai_triton_server.engine.findings.hounsfield import summarise, window_of
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.ops.geometric import Reorient
from monai_triton_server.plan.ops.normalising import ClipAndScale, NormaliseChannels

SOFT, WIDE, BRAIN = ClipRange(-57, 164), ClipRange(-1000, 1500), ClipRange(0, 80)


def cause(voxels, window):
    return fault(summarise(torch.tensor(np.array(voxels, np.float32))[None]), window)


def padded(voxels, value):
    """With the corners that a scanner leaves outside its round field, and much air."""
    voxels = voxels.copy()
    voxels[:, : voxels.shape[1] // 3] = voxels.min()
    voxels[: len(voxels) // 9] = value
    return voxels


def in_much_air(voxels):
    return np.pad(
        voxels, [(n, n) for n in voxels.shape[:2]] + [(0, 0)], constant_values=voxels.min()
    )


WRONG = {
    "intercept lost": lambda v: v + 1024,
    "intercept lost, padded": lambda v: padded(v + 1024, -2000),
    "intercept lost, padded with air": lambda v: padded(v + 1024, -1024),
    "intercept twice": lambda v: v - 1024,
    "intercept twice, padded": lambda v: padded(v - 1024, -3024),
    "intercept twice, in much air": lambda v: in_much_air(v - 1000),
    "8 bits": lambda v: np.rint((v.clip(-125, 275) + 125) / 400 * 255),
    "0 to 1": lambda v: (v.clip(-125, 275) + 125) / 400,
    "z-scores": lambda v: (v - v.mean()) / v.std(),
    "slope lost": lambda v: v * 100,
    "zeros": lambda v: v * 0,
}
RIGHT = {
    "as it is": lambda v: v,
    "padded with -1024": lambda v: padded(v, -1024),
    "padded with -2048": lambda v: padded(v, -2048),
    "padded with -3024, in much air": lambda v: padded(in_much_air(v), -3024),
    "only air": lambda v: v * 0 - 1000,
    "with metal": lambda v: np.where(v == v.max(), 30_000, v),
}


@pytest.fixture(
    scope="module",
    params=[
        None,
        "scans/abdomen_3mm.nii.gz",
        "dicom/abdomen_slab_jpeg2000",
        "dicom/head_tilted_uneven",
    ],
)
def ct(request, flank):
    if not request.param:
        return flank.voxels.astype(np.float32)
    voxels = read_scan(request.getfixturevalue("data") / "data" / request.param).voxels
    step = len(voxels) // 100
    return voxels[::step, ::step].astype(np.float32)


def test_values_on_another_scale_are_refused_and_ordinary_ones_are_not(ct):
    for window in (SOFT, WIDE, BRAIN, None):
        assert [name for name, change in WRONG.items() if not cause(change(ct), window)] == []
        assert [name for name, change in RIGHT.items() if cause(change(ct), window)] == []


@pytest.mark.parametrize(
    ("clip", "window", "refused"),
    [
        ((-125, 275), SOFT, False),
        ((-57, 164), SOFT, False),
        ((0, 100), BRAIN, False),
        ((-1000, 3071), WIDE, False),
        ((-125, 275), WIDE, True),
        ((-125, 275), None, True),
        ((-30, 275), SOFT, True),
        ((-1000, 40), SOFT, True),
    ],
)
def test_clipping_counts_only_inside_the_models_window(ct, clip, window, refused):
    assert bool(cause(ct.clip(*clip), window)) == refused


def test_a_crop_with_no_air_passes_and_an_mr_does_not(data):
    ct, mr = (read_scan(data / f"data/scans/abdomen_{n}.nii.gz").voxels for n in ("3mm", "mr"))
    crop = ct[40:80, 25:50, :12]
    assert crop.min() >= -300 and not cause(crop, WIDE) and not cause(crop, None)
    assert mr.min() < 0 and all(cause(mr, window) for window in (SOFT, WIDE, BRAIN, None))


def test_an_intercept_applied_twice_is_seen_after_its_air_was_clipped(data):
    ct = read_scan(data / "data/scans/abdomen_3mm.nii.gz").voxels
    assert "applied twice" in cause((ct - 1024).clip(-1024), SOFT)


def test_only_the_first_channel_is_a_ct(flank):
    ct = torch.tensor(flank.voxels).float()
    assert not fault(summarise(torch.stack([ct, ct.abs() * 1000])), SOFT)


def test_the_window_is_the_one_that_the_plan_clips_to(spec):
    plan = compile_plan(spec)

    def after(*ops):
        return window_of(replace(plan, parts=(replace(plan.parts[0], prepare=ops),)))

    assert window_of(plan) == SOFT
    assert after(NormaliseChannels(channels=(ClipAndScale(low=-9, high=90, mean=0, std=1),))) == (
        -9,
        90,
    )
    assert after(NormaliseChannels(channels=("z_score",))) is None


@pytest.mark.parametrize(
    ("voxel_mm", "model_mm", "slices", "expected"),
    [
        ((0.8, 0.8, 20), (1.5, 1.5, 2), 40, []),
        ((0.15, 0.15, 0.2), (6, 6, 6), 40, []),
        ((0.02, 0.02, 0.02), (0.05, 0.05, 0.05), 40, []),
        ((0.02, 0.02, 0.02), None, 40, []),
        ((0.08, 0.08, 0.5), (1.5, 1.5, 2), 40, ["implausible_spacing"]),
        ((0.8, 0.8, 5), (800, 800, 800), 40, ["implausible_spacing"]),
        ((0.0008, 0.0008, 0.005), None, 40, ["implausible_spacing"]),
        ((800, 800, 5000), None, 40, ["implausible_spacing"]),
        ((1, 1, 1), (0.7, 0.7, 5), 1, ["assumed_spacing"]),
        ((1, 1, 1), (1, 1, 10), 1, []),
    ],
)
def test_a_voxel_size_is_judged_by_the_models_own(
    spec, flank, voxel_mm, model_mm, slices, expected
):
    plan = replace(compile_plan(spec), spacing_mm=model_mm)
    scan = torch.tensor(flank.voxels[None, :, :, :slices])
    grid = Grid(tuple(scan.shape[1:]), np.diag([*voxel_mm, 1.0]))
    assert [f["code"] for f in findings.about_scan(plan, scan, grid, placed=True)] == expected


@pytest.mark.parametrize("axis", range(3))
def test_blank_slices_count_inside_a_scan_and_not_at_its_ends(spec, ct, axis):
    def found(where):
        scan = torch.tensor(ct[None])
        scan[0].movedim(axis, 0)[where] = -1024
        grid = Grid(ct.shape, np.diag([2.0, 2, 3, 1]))
        return [f["code"] for f in findings.about_scan(compile_plan(spec), scan, grid, placed=True)]

    middle = ct.shape[axis] // 2
    assert (
        found(slice(middle, middle + 1)) == found(slice(middle - 2, middle + 3)) == ["blank_slices"]
    )
    assert found(slice(0, 0)) == found(slice(middle, None)) == found([0, 1, -1]) == []


@pytest.mark.parametrize(("order", "refused"), [("RAS", False), ("LAS", True)])
def test_a_picture_is_not_turned_by_a_guess(spec, flank, order, refused):
    plan = replace(compile_plan(spec), spacing_mm=None)
    plan = replace(plan, parts=(replace(plan.parts[0], prepare=(Reorient(order),)),))
    scan = torch.tensor(flank.voxels[None, :, :, :1])
    for placed, code in [(True, "assumed_spacing"), (False, "assumed_geometry")]:
        found = findings.about_scan(plan, scan, Grid((70, 58, 1), np.eye(4)), placed=placed)
        assert [finding["code"] for finding in found] == [code] * refused


def test_a_file_that_runs_into_zeros_is_refused_and_one_padded_with_them_is_not(spec, ct):
    def found(voxels):
        grid, scan = Grid(voxels.shape, np.diag([2.0, 2, 3, 1])), torch.tensor(voxels[None])
        return [f["code"] for f in findings.about_scan(compile_plan(spec), scan, grid, placed=True)]

    cut = ct.copy("F")
    cut.reshape(-1, order="F")[int(0.56 * ct.size) :] = 0
    assert found(cut) == ["blank_slices"] and found(np.pad(ct, (0, 3))) == []


def test_air_that_is_not_near_its_value_is_seen(data):
    ct = read_scan(data / "data/scans/abdomen_3mm.nii.gz").voxels
    assert cause(ct + 250, SOFT) == cause(ct / 2, SOFT) == "the air is not near -1000"
    assert not cause(ct.clip(-500), SOFT)
