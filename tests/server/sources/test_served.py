"""Bundles that once went wrong, and each kind of model: through real Triton, against MONAI's own run."""

import json
import sys

import nibabel
import numpy as np
import pytest
import torch
import tritonclient.grpc as grpc

from monai_triton import Client, MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.repository.configs import ServingOptions
from monai_triton_server.runtimes import probes
from tests.support import codes, dice, run, serving
from tests.support.bundles import (
    TINY_UNET,
    WINDOWS,
    edit_config,
    image,
    invert,
    loader,
    pred,
    quick_bundle,
    seed_weights,
    untrained,
    with_workflow,
    write_bundle,
)
from tests.support.cohort import command

RUN_BUNDLE = "import json, sys; from monai.bundle import run; run(**json.loads(sys.argv[1]))"


def by_monai(bundle, out, **overrides):
    """The file of `monai.bundle.run`, in another process."""
    config = {"config_file": bundle / "configs/inference.json", "bundle_root": bundle}
    run(
        sys.executable,
        "-c",
        RUN_BUNDLE,
        json.dumps(config | {"output_dir": out} | overrides, default=str),
    )
    return nibabel.load(next(out.rglob("*.nii.gz"))).get_fdata()


# The organ's value and voxels. None: the mask is compared with MONAI's, where that can run.
CASES = {
    "weights_named_by_bundle/bundle": (1, 2251),
    "label_names/bundle": (1, 2251),
    "label_names/bundle_onehot": (1, 2251),
    "label_values_mapped/bundle": (5, 2251),
    "checkpoint_key_and_prefix/bundle": (1, None),
    "checkpoint_key_and_prefix/bundle_lightning": (1, None),
    "checkpoint_numpy_metric/bundle": (1, 2251),
    "torchscript_network_def/bundle": (1, 2251),
    "torchscript_network_def/bundle_both": (1, 2251),
    "several_keys/bundle": (1, 2251),
    "several_keys/bundle_ensemble": (1, 2251),
    "crop_foreground/bundle": (1, None),
    "crop_foreground/bundle_threshold": (1, None),
    "nan_with_fill_step/bundle": (1, None),
}


@pytest.mark.slow
class TestCases:
    @pytest.fixture(scope="class")
    @classmethod
    def client(cls, data, tmp_path_factory):
        models = tmp_path_factory.mktemp("cases") / "models"
        for case in CASES:
            add(str(data / "cases" / case), models, AddOptions(case.replace("/", ".")), print)
        with serving(models) as server, Client(server.grpc_url) as client:
            yield client

    @pytest.mark.parametrize("case", CASES)
    def test_a_case_gives_its_right_result(self, client, data, tmp_path, case):
        bundle, name, (value, voxels) = data / "cases" / case, case.replace("/", "."), CASES[case]
        scan = next(bundle.parent.glob("ct.nii.gz"), data / "cases/label_names/ct.nii.gz")
        result = client.segment([scan] * 2 if case == "several_keys/bundle" else scan, model=name)
        (label,) = result.report["labels"]
        print(case, result, codes(result.report))
        assert (label["name"], label["value"], result.mask.ndim) == ("organ", value, 3)
        assert result.report["axis_order"] and result.report["proved"]
        if voxels:
            assert (result.mask == value).sum() == label["voxels"] == voxels
        elif "lightning" not in case:
            assert dice(result.mask, by_monai(bundle, tmp_path, scan=scan)) >= 0.999
        (card,) = (model["card"] for model in client.models() if model["name"] == name)
        proof = card["versions"]["1"]["proof"]
        assert (proof["proved"], proof["against"]) == ("mask", "the bundle's own MONAI workflow")

    def test_a_readers_option_is_refused_by_name(self, data, tmp_path):
        with pytest.raises(MonaiTritonError, match="reverse_indexing"):
            add(str(data / "cases/reader_reverse_indexing/bundle"), tmp_path, AddOptions(), print)


FOLDS = [f"p{fold}" for fold in range(5)]
PRE = [
    image("Orientationd", axcodes="RAS"),
    image("Spacingd", pixdim=[3.3, 3.4, 2.6]),
    image("ScaleIntensityd", minv=-9, maxv=9),
]
SOFTMAX, ARGMAX = pred("Activationsd", softmax=True), pred("AsDiscreted", argmax=True)
POST = [SOFTMAX, invert(False), ARGMAX]
FLAT = TINY_UNET | {"spatial_dims": 2}
JOINED = {"keys": FOLDS, "output_key": "pred"}
BOTH = {"keys": ["t1", "t2"]}
FLIPPING = (
    "$lambda x, net: @windows(x, lambda w: sum(net(w.flip(d)).flip(d) "
    "for d in ([], [2], [4], [2, 4])) / 4)"
)
KINDS = {
    "mean": {"post": [pred("MeanEnsembled", **JOINED), *POST]},
    "mean_of_probabilities": {
        "post": [SOFTMAX | {"keys": FOLDS}, pred("MeanEnsembled", **JOINED), *POST[1:]]
    },
    "vote": {
        "post": [
            ARGMAX | {"keys": FOLDS},
            pred("VoteEnsembled", num_classes=3, **JOINED),
            invert(True),
        ]
    },
    "flips": {},
    "keys": {"inputs": 2, "post": [SOFTMAX, invert(False) | {"orig_keys": "t1"}, ARGMAX]},
    "slices": {
        "network": FLAT,
        "inferer": WINDOWS | {"_target_": "SliceInferer", "roi_size": [48, 32], "spatial_dim": 2},
    },
    "2d": {
        "network": FLAT,
        "pre": [PRE[-1], image("Resized", spatial_size=[128, 96], mode="bilinear")],
        "inferer": {"_target_": "SimpleInferer"},
    },
    "stock_steps": {
        "pre": [
            *PRE[:2],
            image("GaussianSharpend"),
            image("ScaleIntensityRangePercentilesd", lower=1, upper=99, b_min=-9, b_max=9),
        ],
        "post": [
            SOFTMAX,
            pred("GaussianSmoothd", sigma=0.5),
            *POST[1:],
            pred("RemoveSmallObjectsd", min_size=5),
        ],
    },
}


def write_kind(folder, kind, scan):
    """The bundle, and the files that it is to get."""
    given = {"pre": PRE, "post": POST} | KINDS[kind]
    voxels, affine, files = scan.get_fdata(dtype="f"), scan.affine, []
    voxels = voxels[..., 10] if kind == "2d" else voxels
    channels = np.stack([voxels, np.sqrt(voxels.clip(0))][: given.get("inputs", 1)])
    plain = write_bundle(folder / "plain", **given | {"post": POST})
    bundle = write_bundle(folder / kind, **given)
    for at, channel in enumerate(channels):
        files.append(folder / f"scan{at}.nii.gz")
        nibabel.save(nibabel.Nifti1Image(channel, affine), files[-1])
    ensemble = "Ensembled" in str(given["post"])
    for seed, name in enumerate(FOLDS if ensemble else ["model"]):
        seed_weights(plain, bundle / f"models/{name}.pt", channels, affine, seed)
    if ensemble:
        loaders = [loader(f"{key}.pt", network=f"$@networks[{at}]") for at, key in enumerate(FOLDS)]
        evaluator = {"_target_": "EnsembleEvaluator", "network": None, "networks": "@networks"}
        evaluator |= {"pred_keys": FOLDS, "val_handlers": loaders}
        copies = "$[copy.deepcopy(@network) for _ in range(5)]"
        return with_workflow(
            bundle, evaluator=evaluator, networks=copies, imports=["$import copy"]
        ), files
    if kind == "keys":
        steps = [image("LoadImaged", ensure_channel_first=True), *PRE]
        steps = [*(step | BOTH for step in steps), image("ConcatItemsd", name="image") | BOTH]
        edit_config(bundle, preprocessing={"_target_": "Compose", "transforms": steps})
        return with_workflow(bundle, [{"t1": str(files[0]), "t2": str(files[1])}]), files
    if kind == "flips":
        file = bundle / "configs/metadata.json"
        file.write_text(
            json.dumps(json.loads(file.read_text()) | {"monai_triton": {"flips": [0, 2]}})
        )
    return with_workflow(bundle), files


@pytest.mark.slow
class TestKinds:
    @pytest.fixture(scope="class")
    @classmethod
    def served(cls, data, tmp_path_factory):
        folder, scan = (
            tmp_path_factory.mktemp("kinds"),
            nibabel.load(data / "data/scans/abdomen_mr.nii.gz"),
        )
        made = {kind: write_kind(folder / kind, kind, scan) for kind in KINDS}
        for bundle, _ in made.values():
            add(str(bundle), folder / "models", AddOptions(), print)
        with serving(folder / "models") as server:
            yield server.grpc_url, made

    @pytest.mark.parametrize("kind", KINDS)
    def test_a_kind_agrees_with_monais_own_run(self, served, tmp_path, kind):
        url, (bundle, files) = served[0], served[1][kind]
        overrides = {"scan": files[0]} | (
            {"windows": WINDOWS, "inferer": FLIPPING} if kind == "flips" else {}
        )
        expected = by_monai(bundle, tmp_path / "monai", **overrides)
        maps = ["--probabilities"] if kind not in ("vote", "stock_steps") else []
        command("segment", *files, "-o", tmp_path / "out", "--url", url, "--model", kind, *maps)
        mask = nibabel.load(tmp_path / "out/scan0_mask.nii.gz").get_fdata()
        lowest = min(dice(mask == value, expected == value) for value in (1, 2))
        print(f"{kind}: Dice {lowest:.5f}; voxels {np.bincount(expected.astype(int).ravel())}")
        assert lowest >= 0.999 and min((expected == value).sum() for value in (0, 1, 2)) > 300
        if maps:
            post = json.loads((bundle / "configs/inference.json").read_text())["postprocessing"]
            post["transforms"].remove(ARGMAX)
            expected = by_monai(bundle, tmp_path / "scores", postprocessing=post, **overrides)
            found = nibabel.load(tmp_path / "out/scan0_probabilities.nii.gz").get_fdata()
            apart = np.abs(found.squeeze() - expected.squeeze()[..., 1:]).max()
            print(
                f"{kind}: probabilities within {apart:.1g}, of {found.min():.2f} to {found.max():.2f}"
            )
            assert apart <= 0.01 < np.ptp(found) / 10


@pytest.mark.ci
def test_one_file_holds_the_folds_and_each_window_of_a_batch_gets_its_own(tmp_path):
    quick = quick_bundle(tmp_path / "quick")
    (tmp_path / "folds.yaml").write_text(
        "network:\n  UNet: {spatial_dims: 3, in_channels: 1, out_channels: 3, channels: [4, 8], strides: [2]}\n"
        "weights: [quick/models/model.pt, quick/other.pt]\nwindow: [32, 32, 32]\n"
    )
    options = AddOptions(check=False, serving=ServingOptions(dynamic_batching=True))
    add(str(tmp_path / "folds.yaml"), tmp_path / "models", options, print)
    folds = [untrained(quick), untrained(quick)]
    for fold, file in zip(folds, ("models/model.pt", "other.pt"), strict=True):
        fold.load_state_dict(torch.load(quick / file))
    windows, chosen = probes.noise(3, 1, 32, 32, 32), np.int32([[1], [0], [0]])
    with serving(tmp_path / "models") as server, Client(server.grpc_url, model="folds") as client:
        mask = client.segment(windows[0, 0].numpy(), affine=np.eye(4)).mask
        inputs = [
            grpc.InferInput("INPUT__0", windows.shape, "FP32"),
            grpc.InferInput("FOLD__1", [3, 1], "INT32"),
        ]
        for tensor, values in zip(inputs, (windows.numpy(), chosen), strict=True):
            tensor.set_data_from_numpy(values)
        with grpc.InferenceServerClient(server.grpc_url.split("://")[1]) as raw:
            scores = raw.infer("folds_network", inputs).as_numpy("OUTPUT__0")
    expected = torch.cat([folds[1](windows[:1]), folds[0](windows[1:])])
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert (mask != sum(fold(windows[:1]) for fold in folds)[0].argmax(0).numpy()).sum() <= 1
