"""What a pipeline's process imports, and that it is all that its steps need."""

import subprocess
import sys

import pytest

from monai_triton_server.plan.steps import run_on_torch_alone
from tests.support.engine import changed

REHEARSE = """
import sys, torch
from monai_triton_server.backend.tasks.imports import import_monai
from monai_triton_server.plan.stored import PipelineSpec
spec = PipelineSpec.model_validate_json(sys.argv[1])
import_monai(spec)
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.plan.compiler import compile_plan
rehearse(compile_plan(spec), torch.device("cpu"))
print(*sys.modules)
import PIL.Image
"""
BEFORE = {
    "Resized": {"spatial_size": [12, 12, 12]},
    "Spacingd": {"pixdim": [2, 2, 2], "mode": "nearest"},
    "CropForegroundd": {"source_key": "image", "mode": "edge"},
    "BorderPadd": {"spatial_border": 1, "mode": "edge"},
    "DivisiblePadd": {"k": 4, "mode": "reflect"},
    "SpatialPadd": {"spatial_size": 20, "mode": "edge"},
    "CenterSpatialCropd": {"roi_size": 18},
    "ResizeWithPadOrCropd": {"spatial_size": 19, "mode": "edge"},
    "NormalizeIntensityd": {},
    "ScaleIntensityd": {},
    "ThresholdIntensityd": {"threshold": 0.1},
}


def steps(key, arguments):
    return tuple({"_target_": name, "keys": key, **given} for name, given in arguments.items())


@pytest.mark.parametrize(
    ("before", "after", "lean"),
    [
        (BEFORE, {"KeepLargestConnectedComponentd": {"applied_labels": [1]}}, True),
        ({"Spacingd": {"pixdim": [2, 2, 2], "mode": 3}}, {}, False),
        ({}, {"KeepLargestConnectedComponentd": {"connectivity": 1}}, False),
        ({}, {"FillHolesd": {}}, False),
    ],
)
@pytest.mark.slow
def test_scipy_is_imported_only_for_steps_that_use_it(spec, before, after, lean):
    spec = changed(
        spec,
        preprocessing=(*spec.preprocessing, *steps("image", before)),
        postprocessing=(*spec.postprocessing, *steps("pred", after)),
    )
    assert run_on_torch_alone(spec) == lean
    command = [sys.executable, "-c", REHEARSE, spec.dumps()]
    loaded = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.split()
    assert "monai" in loaded and "matplotlib" not in loaded
    assert ("scipy" not in loaded) == lean


def test_a_filter_on_several_channels_needs_scikit_image(spec):
    def chain(*order):
        given = {
            "cut": ("AsDiscreted", {"threshold": 0.5}),
            "filter": ("KeepLargestConnectedComponentd", {"applied_labels": [1]}),
            "argmax": ("AsDiscreted", {"argmax": True}),
        }
        after = [steps("pred", dict([given[name]]))[0] for name in order]
        return changed(spec, postprocessing=after)

    assert run_on_torch_alone(chain("cut", "argmax", "filter"))
    assert not run_on_torch_alone(chain("cut", "filter", "argmax"))
