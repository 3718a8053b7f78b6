"""Served cascades and ensembles against nnU-Net's own commands, from file to file."""

import json
import shutil
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch

from benchmarks.nnunet import programs
from monai_triton import Client, MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.engine.geometry.earlier_labels import EarlierLabels
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.grid import Grid
from monai_triton_server.repository.survey import survey
from tests.server.sources.nnunet.datasets import CASCADE, FLAT, FULL, LOW, Dataset, choose, named
from tests.server.sources.nnunet.test_chains import Drafted
from tests.server.sources.oracles import labels_in, nnunet_mask, require_oracles, theirs
from tests.server.sources.test_nnunet_parity import REGIONS, TRANSPOSED, resampling, turned
from tests.support import left_flank, run, save_nifti, serving
from tests.support.cohort import command
from tests.support.engine import CPU

SMALL = Dataset(
    plans=TRANSPOSED,
    schemes=("ZScoreNormalization",),
    shared={"use_mask_for_norm": [True]},
    training={LOW: {"mirror_axes": (2,)}},
)


def lowest_dice(found, expected, labels):
    scores = programs.dice_by_label(found, expected)
    print(f"lowest Dice {scores.min():.5f}; {(found != expected).sum()} of {found.size} differ")
    assert len(scores) >= labels
    return scores.min()


def predicted(dataset, configuration, files, work, *flags):
    """The folder that `nnUNetv2_predict` has filled, after any first stage's."""
    if configuration == CASCADE:
        flags += ("-prev_stage_predictions", str(predicted(dataset, LOW, files, work, *flags)))
    if not (out := work / configuration / "out").exists():
        nnunet_mask(dataset / named(configuration), files, out.parent, *flags)
    return out


def ensembled(dataset, configurations, files, work):
    outs = [predicted(dataset, own, files, work, "--save_probabilities") for own in configurations]
    flags = ("-i", *outs, "-o", work / "mean", "--save_npz")
    return theirs(programs.nnunet_tool("ensemble", dataset.parent, work / "mean", *flags))


def post_processed(dataset, out, steps):
    plans, final = next(dataset.glob("*/plans.json")), out.with_name("final")
    flags = ("-i", out, "-o", final, "-pp_pkl_file", steps, "-plans_json", plans)
    return theirs(programs.nnunet_tool("apply_postprocessing", dataset.parent, final, *flags))


def mask_in(folder):
    return labels_in(folder / "case.nii.gz")


def small_scan(file):
    """With thick slices, a margin of zeros, and more zeros in a corner and in a hole."""
    phantom = left_flank(shape=(50, 44, 14), spacing_mm=(2, 2.1, 7))
    phantom.voxels[:3] = phantom.voxels[:14, :12] = phantom.voxels[30:34, 20:25, 5:8] = 0
    return save_nifti(phantom, file)


def voxels_of(image):
    return torch.from_numpy(image.get_fdata(dtype=np.float32)[None].copy())


def misplace_labels(monkeypatch):
    prepare = EarlierLabels.prepare

    def shifted(labels, *arguments):
        return prepare(replace(labels, mask=torch.roll(labels.mask, 1, 1)), *arguments)

    monkeypatch.setattr(EarlierLabels, "prepare", shifted)


@pytest.mark.ci
def test_a_small_cascade_and_its_ensemble_with_its_first_stage(tmp_path, monkeypatch):
    dataset, models = SMALL.write(tmp_path / "results", LOW, CASCADE), tmp_path / "models"
    scan, steps = small_scan(tmp_path / "scan.nii.gz"), choose(dataset, [LOW, CASCADE], [[1, 2], 3])
    mean = ensembled(dataset, [LOW, CASCADE], [scan], tmp_path)
    final, second = post_processed(dataset, mean, steps), tmp_path / CASCADE / "out"
    shutil.copytree(second, dataset / named(LOW) / "fold_0/validation")  # it shows the voxel order
    add(str(dataset), models, AddOptions("best", check=False), print)
    add(str(dataset), models, AddOptions("cascade", check=False, configuration=CASCADE), print)
    assert len(list(models.glob("*_stage_*"))) == 1
    image = turned(nibabel.load(scan), "SLP")
    with serving(models) as server, Client(server.grpc_url, model="best") as client:
        cascade, best = client.segment(scan, model="cascade"), client.segment(scan)
        raw = client.segment(scan, keep_largest=False, probabilities=True)
        some = client.segment(scan, labels=["label_2"], mode="focused").mask
        other = client.segment(np.asarray(image.dataobj), affine=image.affine).mask
    for ours, folder in ((cascade, second), (raw, mean), (best, final)):
        assert lowest_dice(ours.mask, mask_in(folder), 2) >= 0.999
    assert lowest_dice(raw.mask, mask_in(second), 2) < 0.9 and (raw.mask != best.mask).sum() > 100
    expected = np.load(mean / "case.npz")["probabilities"][1:].transpose(0, 3, 2, 1)
    assert np.abs(raw.probabilities - expected).mean() < 1e-3 and not raw.probabilities[:, :3].any()
    assert np.array_equal(some, np.where(best.mask == 2, 2, 0)) and some.any()
    back = turned(nibabel.Nifti1Image(other, image.affine), nibabel.aff2axcodes(best.affine))
    assert np.array_equal(back.dataobj, best.mask)
    assert best.report["windows"]["run"] == cascade.report["windows"]["run"]

    # The check can fail: with a first stage that is one voxel off, the cascade is not nnU-Net's.
    misplace_labels(monkeypatch)
    wrong, image = Drafted(dataset, tmp_path, configuration=CASCADE), nibabel.load(scan)
    request = ScanRequest(voxels_of(image), image.affine)
    mask = Segmenter(wrong.plan, CPU)(request, wrong.networks).mask[0].numpy()
    assert lowest_dice(mask, mask_in(second), 2) < 0.99


PREPROCESS = """
import json, sys, numpy
from nnunetv2.utilities.plans_handling.plans_handler import PlansManager
plans = PlansManager(sys.argv[1] + "/plans.json")
own, dataset = plans.get_configuration("3d_cascade_fullres"), sys.argv[1] + "/dataset.json"
image, labels, _ = own.preprocessor_class().run_case(["scan.nii"], "first.nii", plans, own, dataset)
numpy.save("input", numpy.vstack([image, labels]))
"""


@pytest.mark.slow
def test_the_second_stage_gets_nnunets_input_where_the_first_has_labelled_zeros(tmp_path):
    require_oracles()
    model = SMALL.write(tmp_path / "results", LOW, CASCADE) / named(CASCADE)
    image = nibabel.load(small_scan(tmp_path / "scan.nii"))
    first = np.random.default_rng(0).choice(np.uint8([0, 0, 1, 2, 3]), image.shape)
    nibabel.save(nibabel.Nifti1Image(first, image.affine), tmp_path / "first.nii")
    run(sys.executable, "-c", PREPROCESS, model, cwd=tmp_path, env=programs.environment(tmp_path))
    expected, (part,) = np.load(tmp_path / "input.npy"), Drafted(model, tmp_path).plan.parts
    labels = EarlierLabels(torch.from_numpy(first)[None], (1, 2, 3))
    found = labels.prepare(part.prepare, voxels_of(image), Grid(image.shape, image.affine)).image
    assert np.array_equal(found[1], expected[1]) and -1 in expected[1]
    assert np.allclose(found[0], expected[0], atol=1e-4)


@pytest.fixture(scope="module")
def scans(data, tmp_path_factory):
    folder = tmp_path_factory.mktemp("scans")
    ct, mr = (nibabel.load(data / f"data/scans/abdomen_{n}.nii.gz") for n in ("3mm", "mr"))
    values, body = mr.get_fdata(dtype=np.float32), np.zeros(mr.shape, bool)
    body[9:-14, 6:-4, 1:] = values[9:-14, 6:-4, 1:] > np.median(values)  # with holes, and a margin
    images = {
        "ct": [ct.slicer[20:100, 10:90, 20:80]],
        "turned": [turned(ct.slicer[20:100, 10:90, 20:80], "SLP")],
        "thick slices": [ct.slicer[:, :, ::4]],
        "stripped": [nibabel.Nifti1Image(np.roll(values, c, 1) * body, mr.affine) for c in (0, 2)],
    }
    for kind, channels in images.items():
        for number, image in enumerate(channels):
            nibabel.save(image, folder / f"{kind} {number}.nii.gz")
    return {kind: sorted(folder.glob(f"{kind} *")) for kind in images}


USUAL = Dataset((32, 48, 40), (4.5, 3.8, 4.3), (8, 16, 16), labels=5)
MASKED_REGIONS = replace(
    USUAL,
    schemes=("ZScoreNormalization",) * 2,
    shared={"use_mask_for_norm": [True, False]},
    dataset=REGIONS,
    labels=3,
)
IN_TORCH = resampling("resample_torch_fornnunet") | {"resampling_fn_seg_kwargs": {"is_seg": True}}
FOLDS = {LOW: {"folds": (1, 2), "mirror_axes": (0, 1, 2)}, CASCADE: {"mirror_axes": (1,)}}
CHAINS = {
    "other folds and flips": (replace(USUAL, training=FOLDS), "ct", [CASCADE]),
    "thick slices, transposed": (replace(USUAL, plans=TRANSPOSED), "thick slices", [CASCADE]),
    "half as many voxels": (replace(USUAL, spacing_mm=(6, 6, 6)), "ct", [CASCADE]),
    "masked regions": (MASKED_REGIONS, "stripped", [CASCADE]),
    "a turned scan": (replace(USUAL, reader="NibabelIOWithReorient"), "turned", [CASCADE]),
    "torch's resampling": (replace(USUAL, shared=IN_TORCH), "thick slices", [CASCADE]),
    "2d and 3d": (replace(USUAL, plans=TRANSPOSED), "thick slices", [FLAT, FULL]),
    "2d and a cascade, of masked regions": (MASKED_REGIONS, "stripped", [FLAT, CASCADE]),
    "two 3d, turned": (replace(USUAL, reader="SimpleITKIOWithReorient"), "turned", [FULL, LOW]),
}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "scan", "chosen"), CHAINS.values(), ids=CHAINS)
def test_each_kind_of_chain(scans, tmp_path, kind, scan, chosen):
    needed = {*chosen, *[LOW] * (CASCADE in chosen)}
    dataset, files = kind.write(tmp_path / "results", *needed), scans[scan]
    if chosen[1:]:
        steps = choose(dataset, chosen, [[1, 2, 3]])
        out = post_processed(dataset, ensembled(dataset, chosen, files, tmp_path), steps)
    else:
        out = predicted(dataset, CASCADE, files, tmp_path)
    source, ours = dataset if chosen[1:] else dataset / named(CASCADE), tmp_path / "ours.nii.gz"
    options = AddOptions("ours", check=False, axis_order="as-stored")
    add(str(source), tmp_path / "models", options, print)
    with serving(tmp_path / "models") as server:
        command("segment", *files, "-o", ours, "--url", server.grpc_url, "--model", "ours")
    assert lowest_dice(labels_in(ours), mask_in(out), kind.labels - 1) >= 0.999


@pytest.fixture
def installed(monkeypatch):
    require_oracles()
    monkeypatch.syspath_prepend(programs.ORACLES)


@pytest.mark.slow
def test_the_proof_runs_the_whole_chain_and_notices_wrong_channels(
    installed, tmp_path, monkeypatch
):
    monkeypatch.setattr("monai_triton_server.sources.nnunet.reference._MOST_FLOPS", 1)
    costly = {LOW: {"folds": (0, 1), "mirror_axes": (0, 1)}}
    dataset = replace(SMALL, training=costly).write(tmp_path, FLAT, LOW, CASCADE)
    choose(dataset, [FLAT, CASCADE], [[1, 2, 3]])
    models, options = tmp_path / "models", AddOptions("m", axis_order="LAS")
    add(str(dataset), models, options, print)
    proof = survey(models)["m"].good[1].proof
    assert proof.proved == "mask" and proof.is_conclusive and proof.dice >= 0.999
    assert proof.score_error < 1e-2 and "2 flip(s) of 3d_lowres" in proof.caveats[0]

    misplace_labels(monkeypatch)
    with pytest.raises(MonaiTritonError, match=r"disagrees with nnU-Net .* the Dice of"):
        add(str(dataset / named(CASCADE)), models, replace(options, name="wrong"), print)


@pytest.mark.slow
@pytest.mark.long
def test_the_files_of_the_real_find_best_configuration_on_another_machine(installed, tmp_path):
    dataset, scan = SMALL.write(tmp_path / "results", FLAT, FULL), tmp_path / "scan.nii.gz"
    mean = ensembled(dataset, [FLAT, FULL], [small_scan(scan)], tmp_path)
    for own in (FLAT, FULL):
        shutil.copytree(tmp_path / own / "out", dataset / named(own) / "fold_0/validation")
    # With this truth the ensemble wins, and gains by post-processing.
    (steps := tmp_path / "steps.pkl").write_bytes(choose(dataset, [FLAT], [2]).read_bytes())
    truth = post_processed(dataset, mean, steps)
    shutil.copytree(truth, dataset / "gt_segmentations")
    shutil.copy(dataset / named(FULL) / "plans.json", dataset / "nnUNetPlans.json")
    flags = ("1", "-c", FLAT, FULL, "-f", "0")
    file = dataset / "inference_information.json"
    theirs(programs.nnunet_tool("find_best_configuration", dataset.parent, file, *flags))
    best = json.loads(file.read_text())["best_model_or_ensemble"]
    shutil.rmtree(truth)
    expected = mask_in(post_processed(dataset, mean, best["postprocessing_file"]))
    assert len(best["selected_model_or_models"]) == 2 and (expected != mask_in(mean)).sum() > 100

    copy = dataset.rename(tmp_path / "from the cluster")
    name = add(str(copy), tmp_path / "models", AddOptions(), print)
    with serving(tmp_path / "models") as server, Client(server.grpc_url, model=name) as client:
        result = client.segment(scan)
    assert lowest_dice(result.mask, expected, 2) >= 0.999 and result.report["proved"]
