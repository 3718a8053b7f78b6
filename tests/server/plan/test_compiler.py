"""What `pipeline.json` compiles to, and what it may not hold."""

import json

import numpy as np
import pytest

from monai_triton_server.plan.compiler import compile_decoding, compile_plan
from monai_triton_server.plan.estimate import needed_bytes
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.labels import mask_labels
from monai_triton_server.plan.stored import PipelineSpec, SpecError
from tests.support.bundles import image, pred
from tests.support.engine import changed

ARGMAX, THRESHOLD = pred("AsDiscreted", argmax=True), pred("AsDiscreted", threshold=0.5)


def kinds(ops):
    return [type(op).__name__ for op in ops]


def test_the_spleen_model_needs_no_stock_step(spec, export):
    plan = compile_plan(spec, export)
    (part,) = plan.parts
    assert kinds(part.prepare) == ["Reorient", "Resample", "ScaleRange"]
    assert part.decode.streamed.rest == () and kinds(plan.finish) == ["KeepLargest"]
    assert (plan.spacing_mm, plan.modes) == ((1.5, 1.5, 2.0), ("exact", "fast", "focused"))


@pytest.mark.parametrize(
    "step",
    [
        image("Orientationd", as_closest_canonical=True),
        image("SpatialPadd", spatial_size=[8, 8, 8], value=3),
        image("ScaleIntensityRanged", a_min=0, a_max=1),
        image("GaussianSmoothd", sigma=1),
    ],
)
def test_what_no_op_covers_is_left_to_monai(spec, step):
    plan = compile_plan(changed(spec, preprocessing=(step,)))
    assert kinds(plan.parts[0].prepare) == ["MonaiStep"]


def test_a_lazy_step_is_run_at_once_as_in_monais_compose(spec):
    steps = tuple(step | {"lazy": True} for step in spec.preprocessing[:2])
    plan = compile_plan(changed(spec, preprocessing=steps))
    assert plan.parts[0].prepare[1].sampled(Grid((9, 9, 9), np.eye(4)))


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([ARGMAX], [(1, "b", 0), (2, "c", 0)]),
        ([THRESHOLD], [(1, "a", 0), (1, "b", 1), (1, "c", 2)]),
        ([ARGMAX | {"to_onehot": 3}], [(1, "a", 0), (1, "b", 1), (1, "c", 2)]),
        (
            [THRESHOLD, pred("LookupRegionsd", table=[0, 1, 0, 1, 4, 4, 4, 4])],
            [(1, "a outside c", 0), (4, "c", 0)],
        ),
    ],
)
def test_the_decoding_decides_the_labels(steps, expected):
    labels = mask_labels(compile_decoding(steps), 3, dict(enumerate("abc")))
    assert [(label.value, label.name, label.channel) for label in labels] == expected


def test_the_estimate_follows_the_plans_grids(spec):
    scan = Grid((512, 512, 300), np.diag([0.8, 0.8, 1.5, 1]))
    usual, cropped, finer, stock = (
        needed_bytes(compile_plan(changed(spec, preprocessing=steps)), scan)
        for steps in (
            spec.preprocessing,
            (image("CenterSpatialCropd", roi_size=[99, 99, 99]), *spec.preprocessing),
            (image("Spacingd", pixdim=[0.5, 0.5, 0.5]),),
            (*spec.preprocessing, image("Flipd")),  # so all the scores are held at once
        )
    )
    assert 512 * 512 * 300 * 4 < cropped < usual < stock < finer


@pytest.mark.parametrize(
    "target", ["os.system", "Lambdad", "SaveImaged", "LoadImaged", "RandFlipd", "Compose"]
)
def test_pipeline_json_may_name_only_harmless_transforms(spec, target):
    with pytest.raises(SpecError, match="cannot be served"):
        compile_plan(changed(spec, preprocessing=(image(target),)))


def test_a_newer_pipeline_json_asks_for_a_rebuilt_archive(spec):
    with pytest.raises(SpecError, match=r"rebuild monai\.tar\.gz"):
        PipelineSpec.parse(json.dumps(spec.model_dump() | {"format_version": 5}), "pipeline.json")


@pytest.mark.parametrize(
    ("version", "lacking"),
    [
        (1, {"flips", "folds", "parts", "as_stored"}),
        (2, {"parts", "as_stored"}),
        (3, {"as_stored"}),
    ],
)
def test_an_earlier_pipeline_json_is_read_as_todays(spec, version, lacking):
    content = json.loads(
        spec.dumps(), object_hook=lambda entry: {k: v for k, v in entry.items() if k not in lacking}
    )
    read = PipelineSpec.parse(json.dumps(content | {"format_version": version}), "pipeline.json")
    assert read == spec and json.loads(read.dumps())["format_version"] == 4
