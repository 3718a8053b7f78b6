"""The proof can fail, and says what it has not shown."""

import json
import shutil
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch
from nibabel.orientations import io_orientation

from monai_triton import MonaiTritonError
from monai_triton_server.adding import check_scan
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.sources.bundle.source import BundleSource
from tests.support import save_nifti, snapshot
from tests.support.bundles import (
    edit_config,
    image,
    invert,
    loader,
    pred,
    with_workflow,
    write_bundle,
)

# Its labels depend on each voxel alone, so that a flip or another spacing hardly shows in the mask.
NETWORK = {"_target_": "torch.nn.Conv3d", "kernel_size": 1}
PRE = [image("Orientationd", axcodes="RAS"), image("Spacingd", pixdim=[2.5, 2.6, 3])]
POST = [pred("Activationsd", softmax=True), invert(False), pred("AsDiscreted", argmax=True)]


def weights(*levels):
    """A voxel gets the class whose level is nearest."""
    centres = torch.tensor(levels) / 100
    return {"weight": centres.view(3, 1, 1, 1, 1) / 50, "bias": -(centres**2)}


@pytest.fixture
def bundle(tmp_path):
    folder = write_bundle(tmp_path / "b", PRE, POST, network=NETWORK)
    (folder / "models").mkdir()
    torch.save(
        {"model": weights(0, 300, 700), "ema": weights(0, 400, 650)}, folder / "models/model.pt"
    )
    return with_workflow(folder, evaluator={"val_handlers": [loader("model.pt", "ema")]})


def added(bundle, **options):
    said = []
    add(str(bundle), bundle.parent / "models", AddOptions(**options), said.append)
    return "\n".join(said), json.loads((bundle.parent / "models/b/1/proof.json").read_text())


def test_the_scan_is_asymmetric_uneven_and_permuted(spec, network, tmp_path):
    made = check_scan.synthetic_scan(compile_plan(spec), (96, 96, 96), network, None, tmp_path)
    file = nibabel.load(made.reference_files[0])
    assert len(set(file.shape)) == len(set(file.header.get_zooms())) == 3
    assert (io_orientation(file.affine)[:, 0] != range(3)).all()


def step_changed(at, **arguments):
    return lambda spec: {
        "preprocessing": tuple(
            s | arguments if i == at else s for i, s in enumerate(spec.preprocessing)
        )
    }


SWAP = pred("MapLabelValued", orig_labels=[1, 2], target_labels=[2, 1])
PLANTED = {
    "swapped weights": None,
    "a flipped axis": step_changed(0, axcodes="LAS"),
    "another spacing": step_changed(1, pixdim=[2.5, 2.6, 2.8]),
    "swapped labels": lambda spec: {"postprocessing": (*spec.postprocessing, SWAP)},
}


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(fault, marks=pytest.mark.slow if number else pytest.mark.ci)
        for number, fault in enumerate(PLANTED)
    ],
)
def test_a_planted_fault_is_refused(bundle, monkeypatch, fault):
    describe, load = BundleSource.describe, BundleSource.load

    def misread(source, *arguments):
        spec, shape = describe(source, *arguments)
        return spec.model_copy(update=PLANTED[fault](spec)), shape

    def misloaded(source, *arguments):
        return replace(load(source, *arguments), networks=load(source, None, "model").networks)

    monkeypatch.setattr(
        BundleSource, *(("describe", misread) if PLANTED[fault] else ("load", misloaded))
    )
    with pytest.raises(
        MonaiTritonError, match="disagrees with the bundle's own MONAI workflow"
    ) as refusal:
        added(bundle)
    print(refusal.value)
    assert not (bundle.parent / "models").exists()


@pytest.mark.ci
def test_a_version_gains_its_proof_and_the_bundle_is_left_as_it_was(bundle):
    (bundle / "eval").mkdir()
    (bundle / "eval/channel0_trans.nii.gz").write_text("an earlier result")
    before = snapshot(bundle)
    add(str(bundle), bundle.parent / "models", AddOptions(check=False), print)
    said, proof = added(bundle)
    assert "exact: Dice 1.0000" in said and "version 1 is up to date" in said
    assert (proof["proved"], proof["labels_compared"], proof["caveats"]) == ("mask", 2, [])
    assert r"\"proved\": \"mask\"" in (bundle.parent / "models/b/config.pbtxt").read_text()
    assert snapshot(bundle) == before


@pytest.mark.slow
def test_empty_masks_prove_only_the_scores_until_a_scan_shows_more(bundle, flank, tmp_path):
    torch.save(weights(0, 9000, 20000), bundle / "models/model.pt")
    said, proof = added(bundle)
    assert "proves nothing" in said and "--check-scan" in said and "Dice" not in said
    assert (proof["proved"], proof["dice"]) == ("scores", None)
    bright = replace(flank, voxels=np.float32(flank.voxels) * 100)
    _, proof = added(bundle, check_scan=(save_nifti(bright, tmp_path / "Doe^Jane.nii.gz"),))
    assert (proof["proved"], proof["scan"]) == ("mask", "given") and "Jane" not in str(proof)


@pytest.mark.slow
def test_a_workflow_that_would_clear_its_results_is_stopped_and_its_parts_are_proved(bundle):
    (bundle / "results").mkdir()
    (bundle / "results/mine.nii").write_text("an earlier result")
    clear = "$shutil.rmtree(@bundle_root + '/results', ignore_errors=True)"
    before = snapshot(edit_config(bundle, imports=["$import shutil"], initialize=[clear]))
    said, proof = added(bundle)
    assert proof["against"] == "MONAI's own transforms and inferer" and proof["proved"] == "mask"
    assert "would change results" in proof["caveats"][0] and "would change results" in said
    assert snapshot(bundle) == before


@pytest.mark.slow
def test_a_mask_that_invertd_leaves_on_the_networks_grid_is_proved_by_its_affine(bundle):
    config = json.loads((bundle / "configs/inference.json").read_text())
    del config["postprocessing"]["transforms"][1]["orig_keys"]
    _, proof = added(
        edit_config(bundle, **config | {"network": "$torch.nn.DataParallel(@network_def)"})
    )
    assert proof["dice"] > 0.999 and proof["caveats"] == []


@pytest.mark.slow
@pytest.mark.parametrize("resample", [False, True])
@pytest.mark.parametrize(
    "step", [image("Spacingd", pixdim=[1.4, 1.4, 2.2]), image("Resized", spatial_size=[32, 24, 16])]
)
def test_a_voxel_midway_between_two_may_have_either_label(bundle, tmp_path, step, resample):
    config = json.loads((bundle / "configs/inference.json").read_text())
    config["preprocessing"]["transforms"][-1] = step
    del config["postprocessing"]["transforms"][1]
    config["postprocessing"]["transforms"][-1]["resample"] = resample
    voxels = np.random.default_rng(0).uniform(-200, 900, (49, 36, 24)).astype(np.float32)
    affine = nibabel.affines.from_matvec(np.diag([-0.7, 0.7, 1.1]), [111.3, -87.9, 402.7])
    nibabel.save(nibabel.Nifti1Image(voxels, affine), scan := tmp_path / "scan.nii")
    _, proof = added(edit_config(bundle, **config), check_scan=(scan,))
    assert proof["dice"] > 0.999 and proof["labels_compared"] == 2


@pytest.mark.slow
def test_weights_that_an_expression_loads_are_proved_by_that_expression(bundle, tmp_path):
    statement = (
        "$@network.load_state_dict(torch.load(open('models/model.pt', 'rb'), 'cuda')['ema'])"
    )
    copy = shutil.copytree(bundle, tmp_path / "other/b")
    _, proof = added(with_workflow(copy, evaluator={"val_handlers": None}, initialize=[statement]))
    assert (proof["against"], proof["caveats"]) == ("the bundle's own MONAI workflow", [])
