"""A classifier's transforms, against MONAI's."""

import numpy as np
import torch
from monai.data import MetaTensor
from monai.transforms import Compose

from monai_triton_server.engine.classify import Classifier
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import Label
from tests.support.bundles import image
from tests.support.engine import CPU, built, changed, noise


def test_a_classifier_may_cut_one_slice_out_of_a_volume(spec):
    cut = image("CenterSpatialCropd", roi_size=[6, 7, 1]), image("SqueezeDimd", dim=-1)
    steps, scan = (*cut, image("ScaleIntensityd")), noise(1, 8, 9, 10)
    plan = compile_plan(
        changed(spec, task="classification", preprocessing=steps, postprocessing=())
    )
    expected = Compose([built(step) for step in steps])({"image": MetaTensor(scan)})["image"]
    assert torch.equal(Classifier(plan, CPU).prepare(scan, np.eye(4)), expected.as_tensor())


def test_the_likeliest_class_wins_even_if_another_has_its_name(spec):
    names = ("benign", "malignant", "benign")
    labels = tuple(Label(value=value, name=name) for value, name in enumerate(names))
    plan = compile_plan(changed(spec, task="classification", postprocessing=(), labels=labels))
    assert Classifier(plan, CPU).read(torch.tensor([3.0, 2, 1])).label == "benign"
