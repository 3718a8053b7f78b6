"""What a version says of how it makes its masks, and of its makers."""

import json
import shutil

import pytest

from benchmarks.nnunet import seeded
from monai_triton_server.engine.method import method_of
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import About, Label
from monai_triton_server.sources import find_source
from monai_triton_server.sources.base import SourceOptions
from tests.server.sources.oracles import edit_json
from tests.support.bundles import pred
from tests.support.engine import changed

NAMES = ("liver", "spleen", "kidney")


def about(source, scratch, given=None, **selection):
    (found := find_source(str(source), scratch)).select(SourceOptions(**selection), print)
    return found.load(given).about


@pytest.mark.parametrize(
    ("arguments", "labels", "together", "count"),
    [
        (None, None, False, 1),
        ({"applied_labels": [2]}, ["spleen"], False, 1),
        ({"applied_labels": [1, 3], "independent": False}, ["liver", "kidney"], True, 1),
        ({"applied_labels": 3, "num_components": 2}, ["kidney"], False, 2),
    ],
)
def test_it_names_the_labels_whose_largest_parts_are_kept(spec, arguments, labels, together, count):
    last = [pred("KeepLargestConnectedComponentd", **arguments)] if arguments else []
    own = changed(
        spec,
        network=spec.network.model_copy(update={"out_channels": 4}),
        labels=[Label(value=value, name=name) for value, name in enumerate(NAMES, 1)],
        postprocessing=[*spec.postprocessing, *last],
    )
    method = method_of(compile_plan(own), About())
    assert method["largest_parts"] == [{"labels": labels, "together": together, "count": count}]
    assert (method["windows"], method["step"]) == ([[96, 96, 96]], [0.5])


def test_a_bundles_licence_is_of_its_own_weights_only(quick, tmp_path):
    bundle = shutil.copytree(quick, tmp_path / "b")
    (bundle / "LICENSE").write_text("\n   Apache License\n  Version 2.0\n\nTERMS AND CONDITIONS\n")
    edit_json(bundle / "configs/metadata.json", lambda m: m.update(references=["Doe,\n 2020"]))
    own = about(bundle, tmp_path)
    assert own.licence.startswith("Apache License Version 2.0 (") and own.citations == (
        "Doe, 2020",
    )
    assert about(bundle, tmp_path, bundle / "models/model.pt") == About(citations=own.citations)


def test_nnunets_stand_in_for_a_licence_is_none(tmp_path):
    lazy = {"licence": "Whoever converted this dataset was lazy and didn't look it up!"}
    plans = seeded.plans((16, 16, 16), (1, 1, 1), (4, 8)) | {"plans_name": "nnUNetResEncUNetLPlans"}
    own = about(seeded.write_results(tmp_path, plans, seeded.dataset(1) | lazy), tmp_path)
    assert own.licence is None and "nnU-Net Revisited" in json.dumps(own.citations)
