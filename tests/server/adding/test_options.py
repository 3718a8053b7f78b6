"""What `add` writes for its options, and what it refuses."""

import shutil
import zipfile

import pytest
import torch

from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add, add_spleen
from monai_triton_server.repository import files, layout
from monai_triton_server.repository.configs import ServingOptions
from monai_triton_server.sources import find_source
from tests.support import DEMO_BUNDLE, ROOT, run
from tests.support.bundles import checkout_models

WEIGHTS = DEMO_BUNDLE / "models/model.pt"
UNCHECKED = AddOptions(check=False)


def test_the_checked_in_models_are_what_add_writes_but_claim_no_weights(demo_repository, export):
    named = rf"\"demo\", \"sha256\": \"{export.weights.sha256}\""
    for name in (
        "spleen_seg/config.pbtxt",
        "spleen_seg/1/model.py",
        "spleen_seg/1/pipeline.json",
        "segmentation_3d/config.pbtxt",
    ):
        written = (demo_repository / name).read_text()
        assert (named in written) == (name == "spleen_seg/config.pbtxt")
        anonymous = written.replace(named, r"\"unknown\", \"sha256\": null")
        assert (ROOT / "models" / name).read_text() == anonymous, name


def described(source, tmp_path):
    bundle = find_source(str(source), tmp_path)
    spec, _ = bundle.describe("segmentation_3d", keep_largest=True, axis_order=None, say=print)
    return spec, bundle.bundle.resolved("network_def")


def test_the_published_recipe_has_the_checked_in_pipeline(spec, tmp_path):
    assert described("spleen_ct_segmentation", tmp_path)[0] == spec


def test_the_published_recipe_is_the_model_zoos_bundle(spec, data, tmp_path):
    theirs = described(data / "bundles/spleen_standin", tmp_path)
    assert theirs == described("spleen_ct_segmentation", tmp_path)


@pytest.mark.slow
def test_the_script_fills_a_checkouts_models_and_changes_no_tracked_file(tmp_path):
    models = checkout_models(tmp_path / "models")
    before = {f: f.read_bytes() for f in models.rglob("*") if f.is_file()}
    zipped = shutil.make_archive(tmp_path / "bundle", "zip", DEMO_BUNDLE.parent, "bundle")
    said = run(ROOT / "download_model_repo.sh", "--weights", zipped, "--repository", models)
    assert "exact: Dice 1.0000" in said.stdout and "fast: Dice" in said.stdout
    assert {f: f.read_bytes() for f in before} == before
    assert (models / "segmentation_3d/1/model.pt").exists()


def test_serving_options_reach_the_configs_and_an_owners_edits_survive(repository):
    file = repository / "spleen_seg/config.pbtxt"
    file.write_text(file.read_text().replace("600000000", "123"))
    serving = ServingOptions(gpus=(0, 1), instances=3, dynamic_batching=True)
    add(
        "demo",
        repository,
        AddOptions(
            "spleen_seg", "segmentation_3d", keep_largest=True, check=False, serving=serving
        ),
        print,
    )
    pipeline, network = (
        layout.read_config(repository / name) for name in ("spleen_seg", "segmentation_3d")
    )
    assert (
        pipeline.instance_group[0].count,
        pipeline.instance_group[0].gpus,
        network.instance_group[0].gpus,
    ) == (3, [0, 1], [0, 1])
    assert network.HasField("dynamic_batching")
    assert pipeline.parameters["max_input_voxels"].string_value == "123"


def test_a_changed_signature_is_refused(repository):
    with pytest.raises(MonaiTritonError, match="another signature"):
        add(
            "demo",
            repository,
            AddOptions("spleen_seg", "segmentation_3d", input_type="int16"),
            print,
        )
    assert files.versions(repository / "spleen_seg") == [1]


@pytest.mark.parametrize("name", ["../up", "a/b", "/tmp/x", ".hidden", "a b"])
def test_a_models_name_cannot_be_a_path(tmp_path, name):
    for options in (AddOptions(name), AddOptions("fine", name)):
        with pytest.raises(MonaiTritonError, match="cannot name a model"):
            add("demo", tmp_path / "models", options, print)


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as archive:
        archive.writestr("../escaped", "")
    with pytest.raises(MonaiTritonError, match="outside the archive"):
        find_source(str(tmp_path / "bundle.zip"), tmp_path)
    assert not (tmp_path / "escaped").exists()


def test_weights_cannot_run_code_and_must_fit(tmp_path):
    class Payload:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    torch.save({"model": Payload()}, tmp_path / "bad.pt")
    with pytest.raises(MonaiTritonError, match="cannot be read"):
        add_spleen(tmp_path / "models", str(tmp_path / "bad.pt"), print)
    with pytest.raises(MonaiTritonError, match="do not fit"):
        add_spleen(tmp_path / "models", str(WEIGHTS), print)
    assert not (tmp_path / "ran").exists() and not (tmp_path / "models").exists()
