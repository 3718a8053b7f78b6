"""Served models against `nnUNetv2_predict` and the `TotalSegmentator` command, from file to file."""

import json
import shutil
import sys
from dataclasses import dataclass, field

import nibabel
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from PIL import Image

from benchmarks.nnunet import programs, seeded
from monai_triton import Client
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan import tiling
from monai_triton_server.plan.compiler import compile_plan
from tests.server.sources.oracles import assert_same_labels, labels_in, nnunet_mask, theirs
from tests.server.sources.test_nnunet import described
from tests.support import left_flank, run, save_nifti, serving
from tests.support.cohort import command
from tests.support.engine import CPU

SLOW = pytest.mark.slow


def segmented(source, files, folder, *flags, **options):
    """The mask that `add` and `segment` give, through Triton."""
    given = AddOptions("ours", check=False, axis_order="as-stored", **options)
    add(str(source), folder / "models", given, print)
    with serving(folder / "models") as server:
        out = folder / "ours.nii.gz"
        command("segment", *files, "-o", out, "--url", server.grpc_url, "--model", "ours", *flags)
    return labels_in(out)


def saved(image, file):
    nibabel.save(image, file)
    return file


def turned(image, order):
    return image.as_reoriented(ornt_transform(io_orientation(image.affine), axcodes2ornt(order)))


@pytest.fixture(scope="module")
def real(data, tmp_path_factory):
    """Each kind of scan, as a file for each channel."""
    from monai_triton.finding.reading import read_scan

    folder = tmp_path_factory.mktemp("scans")
    ct, mr = (nibabel.load(data / f"data/scans/abdomen_{n}.nii.gz") for n in ("3mm", "mr"))
    series = read_scan(data / "data/dicom/abdomen_512x512x109")
    fine = nibabel.Nifti1Image(np.asarray(series.voxels, np.int16), series.affine)
    values, body = mr.get_fdata(dtype=np.float32), np.zeros(mr.shape, bool)
    body[9:-14, 6:-4, 1:] = values[9:-14, 6:-4, 1:] > np.median(values)  # with holes, and a margin
    pet = np.roll(ct.get_fdata(dtype=np.float32).clip(0) / 20, 5, 0)
    images = {
        "ct": [ct],
        "ct in another order": [turned(ct, "SLP")],
        "thick slices": [fine.slicer[60:400:2, 100:400:2, 20:100:3]],
        "fine ct": [fine.slicer[:220, 130:310, 40:75]],
        "ct and pet": [ct, nibabel.Nifti1Image(pet, ct.affine)],
        "mr": [mr],
        "three stripped mr": [
            nibabel.Nifti1Image(np.roll(values, 2 * c, 1) * body, mr.affine) for c in range(3)
        ],
    }
    files = {
        kind: [saved(image, folder / f"{kind} {c}.nii.gz") for c, image in enumerate(channels)]
        for kind, channels in images.items()
    }
    slice_ = (fine.get_fdata()[:, 30:470, 60].clip(-200, 310) + 200) / 2
    Image.fromarray(slice_.T.astype(np.uint8)).save(folder / "grey.png")
    colours = np.stack([slice_.T, slice_.T[::-1], 255 - slice_.T], -1)
    Image.fromarray(colours.astype(np.uint8)).save(folder / "colour.png")
    return files | {"picture": [folder / "grey.png"], "colours": [folder / "colour.png"]}


def published(data, name, configuration):
    """A real project's plans, with few features in each stage."""
    plans = json.loads((data / "nnunet-plans" / name / "plans.json").read_text())
    for own in plans["configurations"].values():
        if "architecture" in own:
            own["architecture"]["arch_kwargs"]["features_per_stage"] = [4, 8, 8, 8, 8, 8]
        elif "UNet_class_name" in own:
            own |= {"UNet_base_num_features": 8, "unet_max_num_features": 16}
    file = data / "nnunet-plans" / name / "dataset.json"
    dataset = json.loads(file.read_text()) if file.exists() else seeded.dataset(1, ["CT", "CT"])
    return plans, dataset, configuration


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "configuration", "scan", "labels"),
    [
        ("flare23", "3d_fullres", "ct", 14),
        ("flare23", "3d_lowres", "ct in another order", 14),
        ("flare23", "2d", "thick slices", 14),
        ("panorama_pancreas", "3d_fullres", "thick slices", 1),
        ("panorama_pancreas", "2d", "ct", 1),
        ("autopet3_resenc", "3d_fullres_bs8", "ct and pet", 1),
        ("stenunet_2d", "2d", "picture", 1),
    ],
)
def test_published_plans(data, real, tmp_path, name, configuration, scan, labels):
    model = seeded.write_results(tmp_path / "results", *published(data, name, configuration))
    expected = nnunet_mask(model, real[scan], tmp_path)
    assert_same_labels(segmented(model, real[scan], tmp_path), expected, labels)


@dataclass
class Case:
    scan: str
    patch: tuple = (32, 48, 40)
    spacing_mm: tuple = (5.5, 3.8, 4.3)
    schemes: tuple = ("CTNormalization",)
    reader: str = "SimpleITKIO"
    plans: dict = field(default_factory=dict)
    configuration: dict = field(default_factory=dict)
    dataset: dict = field(default_factory=dict)
    training: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)
    flags: tuple = ()
    labels: int = 5

    def write(self, root):
        plans = seeded.plans(self.patch, self.spacing_mm, schemes=self.schemes, reader=self.reader)
        next(iter(plans["configurations"].values())).update(self.configuration)
        dataset = seeded.dataset(self.labels, [f"c{n}" for n in range(len(self.schemes))])
        return seeded.write_results(
            root, plans | self.plans, dataset | self.dataset, **self.training
        )


def resampling(name, **arguments):
    kinds = [f"resampling_fn_{kind}" for kind in ("data", "seg", "probabilities")]
    return dict.fromkeys(kinds, name) | {f"{kind}_kwargs": arguments for kind in kinds}


Z_SCORE = ("ZScoreNormalization",)
TRANSPOSED = {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
REGIONS = {
    "labels": {"background": 0, "whole": [1, 2, 3], "core": [2, 3], "enhancing": 3, "ignore": 4},
    "regions_class_order": [1, 2, 3],
}
ENSEMBLE = {"folds": (0, 1, 2), "mirror_axes": (0, 1, 2)}
CASES = {
    "folds and flips": Case("ct", spacing_mm=(7.5, 5.5, 6.5), training=ENSEMBLE, labels=14),
    "fewer of them": Case(
        "mr",
        schemes=Z_SCORE,
        training=ENSEMBLE,
        options={"folds": ("0", "2"), "mirror": False, "step": 0.9},
        flags=("-f", "0", "2", "--disable_tta", "-step_size", "0.9"),
    ),
    "a transpose": Case("thick slices", plans=TRANSPOSED, training={"mirror_axes": (0, 1)}),
    "a transposed 2d": Case(
        "mr", (16, 48), (3.7, 4.2), Z_SCORE, plans=TRANSPOSED, training={"mirror_axes": (1,)}
    ),
    "nibabel reorients": Case("ct in another order", reader="NibabelIOWithReorient"),
    "itk reorients": Case(
        "ct in another order", reader="SimpleITKIOWithReorient", plans=TRANSPOSED
    ),
    "thick slices wanted": Case("ct", (16, 48, 48), (13, 4, 4), reader="NibabelIO"),
    "regions, masked": Case(
        "three stripped mr",
        schemes=(*Z_SCORE, "RescaleTo01Normalization", "NoNormalization"),
        configuration={"use_mask_for_norm": [True, False, False]},
        dataset=REGIONS,
        training={"folds": (0, 1)},
        labels=3,
    ),
    "regions, not resampled": Case(
        "ct", configuration=resampling("no_resampling_hack"), dataset=REGIONS, labels=3
    ),
    "torch's resampling": Case(
        "thick slices", configuration=resampling("resample_torch_fornnunet")
    ),
    "batch norm": Case("ct", training={"trainer": "nnUNetTrainerBN"}, labels=2),
    "many classes": Case("thick slices", spacing_mm=(4, 2.4, 2.7), labels=117),
    "colours": Case(
        "colours",
        (96, 128),
        (1, 1),
        ("RGBTo01Normalization",) * 3,
        "NaturalImage2DIO",
        dataset={"file_ending": ".png"},
        training={"mirror_axes": (0, 1)},
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_each_kind_of_model(real, tmp_path, case):
    model, files = case.write(tmp_path / "results"), real[case.scan]
    expected = nnunet_mask(model, files, tmp_path, *case.flags)
    found = segmented(model, files, tmp_path, **case.options)
    assert_same_labels(found, expected, case.labels if case.labels < 20 else 80)


@pytest.mark.ci
def test_a_small_case_with_its_post_processing_and_probabilities(tmp_path):
    case = Case(
        "",
        (16, 32, 24),
        (3.5, 2.4, 2.7),
        plans=TRANSPOSED,
        training={"folds": (0, 1), "mirror_axes": (2,)},
        labels=3,
    )
    model, phantom = (
        case.write(tmp_path / "results"),
        left_flank(shape=(50, 44, 14), spacing_mm=(2, 2.1, 7)),
    )
    phantom.voxels[:3] = 0
    scan, unions = save_nifti(phantom, tmp_path / "scan.nii.gz"), [[1, 2, 3], 2]
    raw = nnunet_mask(model, [scan], tmp_path, "--save_probabilities")
    cleaned = post_processed(model, unions, tmp_path)
    shutil.copytree(tmp_path / "out", model / "fold_0/validation")  # which shows the voxel order
    add(str(model.parent), tmp_path / "models", AddOptions("ours", check=False), print)
    with serving(tmp_path / "models") as server, Client(server.grpc_url, model="ours") as client:
        result = client.segment(scan, keep_largest=False, probabilities=True)
        assert_same_labels(result.mask, raw, 3)
        assert_same_labels(client.segment(scan).mask, cleaned, 2)
    assert (raw != cleaned).sum() > 100
    expected = np.load(tmp_path / "out/case.npz")["probabilities"][1:].transpose(0, 3, 2, 1)
    assert np.abs(result.probabilities - expected).mean() < 1e-3 and not expected[:, :3].any()
    assert not result.probabilities[:, :3].any()


@pytest.mark.slow
def test_folds_that_are_averaged_first_to_save_memory(real, tmp_path, monkeypatch):
    model = Case("ct", training={"folds": (0, 1)}).write(tmp_path / "results")
    expected = nnunet_mask(model, real["ct"], tmp_path)
    monkeypatch.setattr(tiling, "FOLD_SUMS_BYTES", 0)
    spec, networks, _ = described(model, tmp_path)
    scan = nibabel.load(*real["ct"])
    request = ScanRequest(
        torch.from_numpy(scan.get_fdata(dtype=np.float32)[None].copy()), scan.affine
    )
    assert_same_labels(
        Segmenter(compile_plan(spec), CPU)(request, networks).mask[0].numpy(), expected, 5
    )


def post_processed(model, unions, folder):
    """Store these steps with the model, and have nnU-Net apply them to its result."""
    name = "remove_all_but_largest_component_from_segmentation"
    (stored := model / "crossval_results_folds_0_1").mkdir()
    program = f"""
import pickle, nibabel, numpy
from nnunetv2.postprocessing.remove_connected_components import apply_postprocessing, {name}
mask = numpy.asarray(nibabel.load("out/case.nii.gz").dataobj)
steps = [{name}] * 2, [dict(labels_or_regions=union) for union in {unions}]
with open({str(stored / "postprocessing.pkl")!r}, "wb") as file:
    pickle.dump(steps, file)
numpy.save("cleaned", apply_postprocessing(mask, *steps))
"""
    run(sys.executable, "-c", program, cwd=folder, env=programs.environment(folder))
    return np.load(folder / "cleaned.npy")


@pytest.mark.parametrize(
    ("task", "flags", "scan", "labels"),
    [
        pytest.param("total", (), "fine ct", 80, marks=[SLOW, pytest.mark.long]),
        pytest.param("total_3mm", ("--fast",), "ct in another order", 90, marks=SLOW),
        pytest.param("total_3mm", ("--fast",), "thick slices", 70, marks=SLOW),
        pytest.param("total_mr", ("--task", "total_mr"), "mr", 30, marks=SLOW),
        pytest.param(
            "total_mr_3mm", ("--task", "total_mr", "--fast"), "mr", 10, marks=pytest.mark.ci
        ),
    ],
)
def test_totalsegmentators_tasks(real, tmp_path, task, flags, scan, labels):
    weights = seeded.write_task(tmp_path / "weights", task, (48, 64, 56))
    own = programs.totalsegmentator(weights, *real[scan], tmp_path, "--ml", "-d", "cpu", *flags)
    expected = labels_in(theirs(own))
    assert_same_labels(segmented(task, real[scan], tmp_path, weights=weights), expected, labels)
