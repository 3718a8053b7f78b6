"""All that a bundle says is served as MONAI runs it, or refused by name. In this process."""

import json

import nibabel
import numpy as np
import pytest
import torch
from monai.bundle import ConfigParser

from monai_triton import MonaiTritonError, ScanError
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.steps import axis_order
from monai_triton_server.plan.stored import PipelineSpec
from monai_triton_server.sources import find_source
from tests.support.bundles import (
    WINDOWS,
    image,
    invert,
    loader,
    pred,
    untrained,
    with_workflow,
    write_bundle,
)
from tests.support.engine import CPU, noise

CONV = {"_target_": "torch.nn.Conv3d", "kernel_size": [3, 1, 5], "padding": "same"}
FLAT = {"_target_": "torch.nn.Conv2d", "kernel_size": [3, 5], "padding": "same"}
RAS, SPACING = image("Orientationd", axcodes="RAS"), image("Spacingd", pixdim=[1.7, 2.3, 2.9])
SCALE = image("ScaleIntensityRanged", a_min=-300, a_max=300, b_min=-3, b_max=3, clip=True)
SOFTMAX, SIGMOID = pred("Activationsd", softmax=True), pred("Activationsd", sigmoid=True)
ARGMAX, HALF = pred("AsDiscreted", argmax=True), pred("AsDiscreted", threshold=0.5)
LARGEST = pred("KeepLargestConnectedComponentd")
SMALL = WINDOWS | {"roi_size": [12, 12, 12], "mode": "gaussian"}
AFFINE = np.array([[0, -2.1, 0, 9], [0, 0, 2.6, 5], [-1.9, 0, 0, 7], [0, 0, 0, 1]])
NAMES = {"channel_def": {"0": "background", "1": "a", "2": "b"}}
FOLDS = ["p0", "p1", "p2"]


def bundle_of(
    folder,
    pre=(RAS, SCALE),
    post=(ARGMAX,),
    network=CONV,
    output=NAMES,
    inferer=SMALL,
    inputs=1,
    classes=3,
    **workflow,
):
    write_bundle(folder, pre, list(post), inferer, inputs, classes, network, output)
    (folder / "models").mkdir()
    for seed, name in enumerate(("model", "fold1", "fold2")):
        torch.manual_seed(seed)
        torch.save(untrained(folder).state_dict(), folder / f"models/{name}.pt")
    return with_workflow(folder, **workflow)


def chain(*transforms):
    return {"_target_": "Compose", "transforms": list(transforms)}


def ensemble():
    files = ("model.pt", "fold1.pt", "fold2.pt")
    loaders = [loader(file, network=f"$@networks[{at}]") for at, file in enumerate(files)]
    evaluator = {"_target_": "EnsembleEvaluator", "network": None, "networks": "@networks"}
    return {
        "imports": ["$import copy"],
        "networks": "$[copy.deepcopy(@network) for _ in range(3)]",
        "evaluator": evaluator | {"pred_keys": FOLDS, "val_handlers": loaders},
    }


def each(step):
    return step | {"keys": FOLDS}


def join(kind, keys=FOLDS, **arguments):
    return {"_target_": kind, "keys": keys, "output_key": "pred", **arguments}


def scans(count=1, shape=(22, 19, 16)):
    voxels = noise(count, *shape, low=-300, high=300)
    voxels[:, :3], voxels[:, :, -2:] = -1000, -1000
    return voxels


def affine_of(voxels):
    """MONAI's 2-D transforms read only the upper left of it."""
    return AFFINE if voxels.shape[3] > 1 else np.diag([-2.1, 1.9, 3, 1])


def ours(folder, voxels, **request):
    source = find_source(str(folder), None)
    spec = PipelineSpec.parse(source.describe("n", False, None, print)[0].dumps(), "")
    segmenter = Segmenter(compile_plan(spec), CPU)
    return segmenter(
        ScanRequest(voxels.clone(), affine_of(voxels), **request), source.load().networks
    )


def monais(folder, voxels, out, keys=("image",)):
    """The file that the bundle's own evaluator saves, channels first."""
    parser = ConfigParser(json.loads((folder / "configs/inference.json").read_text()))
    data = {key: str(out / f"{key}.nii") for key in keys}
    for file, channel in zip(data.values(), voxels.numpy(), strict=True):
        nibabel.save(
            nibabel.Nifti1Image(
                channel[..., 0] if channel.shape[2] == 1 else channel, affine_of(voxels)
            ),
            file,
        )
    parser.update({"bundle_root": str(folder), "output_dir": str(out / "saved")})
    parser["evaluator::val_data_loader::dataset::data"] = [data]
    for key in ("initialize", "run"):
        parser.get_parsed_content(key, default=None)
    saved = nibabel.load(next((out / "saved").iterdir())).get_fdata()
    return np.moveaxis(saved.reshape(*voxels.shape[1:], -1), -1, 0)


def assert_same(result, expected):
    assert result.mask.shape == expected.shape and len(np.unique(expected)) > 1
    assert (result.mask.numpy() != expected).sum() <= 2


LAMBDA = "$lambda x: torch.where(x == 2, 300, x)"
SERVED = {
    "a threshold for the foreground": {
        "pre": [
            image("CropForegroundd", source_key="image", select_fn="$lambda x: x >= -299.5"),
            RAS,
            SPACING,
            SCALE,
        ],
        "post": [SOFTMAX, invert(False), ARGMAX],
    },
    "a crop by a copy": {
        "pre": [
            RAS,
            image("CopyItemsd", names="raw"),
            SCALE | {"b_min": 1},
            image("CropForegroundd", source_key="raw", select_fn="$lambda x: x != -1000"),
        ],
        "post": [ARGMAX, invert(True)],
    },
    "two windows of one scan": {
        "pre": [
            RAS,
            image("CopyItemsd", names="wide"),
            SCALE,
            SCALE | {"keys": "wide", "a_min": -900},
            image("ConcatItemsd", keys=["wide", "image"], name="image"),
        ],
        "post": [ARGMAX, invert(True)],
        "inputs": 2,
    },
    "a repeated channel": {"pre": [SCALE, image("RepeatChanneld", repeats=3)], "inputs": 3},
    "a cast": {
        "pre": [
            SCALE,
            image("EnsureTyped", dtype="$torch.int16"),
            image("ToTensord", dtype="$torch.half"),
            SCALE | {"a_min": -3, "a_max": 3},
        ]
    },
    "stock steps": {
        "pre": [
            image("GaussianSmoothd", sigma=[0.5, 1, 0.7]),
            image("HistogramNormalized", min=-9, max=9),
            image("MedianSmoothd", radius=1),
        ],
        "post": [SOFTMAX, pred("GaussianSmoothd", sigma=0.6), ARGMAX, pred("FillHolesd")],
    },
    "mapped values": {"post": [ARGMAX, invert(True), pred("Lambdad", func=LAMBDA)]},
    "filtered, then mapped": {
        "post": [
            ARGMAX,
            LARGEST,
            pred("MapLabelValued", orig_labels=[1, 2], target_labels=[7, 1]),
            invert(True),
        ]
    },
    "a weighted mean": {
        "post": [join("MeanEnsembled", FOLDS[::-1], weights=[1, 2, 5]), invert(False), ARGMAX],
        **ensemble(),
    },
    "a mean of probabilities": {
        "pre": [RAS, SPACING, SCALE],
        "post": [each(SOFTMAX), join("MeanEnsembled"), invert(False), ARGMAX],
        **ensemble(),
    },
    "a weighted mean of probabilities on the scan's grid": {
        "pre": [RAS, SPACING, SCALE],
        "post": [
            each(SOFTMAX),
            each(invert(False)),
            join("MeanEnsembled", weights=[1, 2, 5]),
            ARGMAX,
        ],
        **ensemble(),
    },
    "a mean of probabilities that are made on the scan's grid": {
        "pre": [RAS, SPACING, SCALE],
        "post": [each(invert(False)), each(SOFTMAX), join("MeanEnsembled"), ARGMAX],
        **ensemble(),
    },
    "a vote": {
        "post": [each(ARGMAX), join("VoteEnsembled", num_classes=3), invert(True)],
        **ensemble(),
    },
    "a vote on the scan's grid": {
        "pre": [RAS, SPACING, SCALE],
        "post": [
            each(SOFTMAX),
            each(invert(False)),
            each(ARGMAX),
            join("VoteEnsembled", num_classes=3),
        ],
        **ensemble(),
    },
    "a vote of regions": {
        "post": [each(SIGMOID), each(HALF), join("VoteEnsembled"), invert(True)],
        "output": {"channel_def": {"0": "a", "1": "b", "2": "c"}},
        **ensemble(),
    },
    **{
        f"slices along {axis}": {
            "pre": [RAS, SPACING, SCALE],
            "post": [SOFTMAX, invert(False), ARGMAX],
            "network": FLAT,
            "inferer": SMALL
            | {"_target_": "SliceInferer", "roi_size": [12, 30], "spatial_dim": axis},
        }
        for axis in range(3)
    },
}


@pytest.mark.parametrize("kind", SERVED)
def test_the_mask_is_the_one_that_the_bundles_evaluator_saves(tmp_path, kind):
    given = {
        "post": [ARGMAX] if RAS not in SERVED[kind].get("pre", [RAS]) else [ARGMAX, invert(True)]
    }
    bundle = bundle_of(tmp_path / "b", **given | SERVED[kind])
    assert_same(ours(bundle, scans()), monais(bundle, scans(), tmp_path))


@pytest.mark.parametrize("inferer", [{"_target_": "SimpleInferer"}, SMALL | {"roi_size": [12, 14]}])
def test_a_2d_image_goes_through_2d_transforms(tmp_path, inferer):
    pre = [
        SCALE,
        image("GaussianSmoothd", sigma=0.6),
        image("Spacingd", pixdim=[1.7, 1.3]),
        image("Resized", spatial_size=[30, 24], mode="bilinear"),
    ]
    post = [SOFTMAX, invert(False), ARGMAX, pred("FillHolesd")]
    bundle, flat = (
        bundle_of(tmp_path / "b", pre, post, FLAT, inferer=inferer),
        scans(1, (22, 19, 1)),
    )
    result = ours(bundle, flat, contour=True)
    assert_same(result, monais(bundle, flat, tmp_path))
    assert 0 < result.contour.sum() < result.mask.count_nonzero()
    with pytest.raises(ScanError, match="one 2-D image"):
        ours(bundle, scans())


def test_several_keys_are_channels_with_steps_of_their_own(tmp_path):
    both = {"keys": ["t2", "adc"]}
    pre = chain(
        image("LoadImaged", ensure_channel_first=True) | both,
        image("ResampleToMatchd", keys="adc", key_dst="t2"),
        RAS | both,
        SCALE | {"keys": "adc"},
        image("CropForegroundd", source_key="t2", select_fn="$lambda x: x > -500") | both,
        SPACING | both | {"mode": ["bilinear", "bilinear"]},
        image("ScaleIntensityd", minv=-2, maxv=2) | both,
        image("ConcatItemsd", keys=["adc", "t2"], name="image"),
    )
    post = [SOFTMAX, invert(False) | {"orig_keys": "t2"}, ARGMAX]
    bundle, voxels = bundle_of(tmp_path / "b", post=post, inputs=2, preprocessing=pre), scans(2)
    voxels[1, :5] = -1000
    assert_same(ours(bundle, voxels), monais(bundle, voxels, tmp_path, ("adc", "t2")))
    assert find_source(str(bundle), None).describe("n", False, None, print)[0].input.channels == (
        "adc",
        "t2",
    )


@pytest.mark.parametrize(
    "fill",
    [
        image("SignalFillEmptyd", replacement=-1000),
        image("Lambdad", func="$lambda x: torch.nan_to_num(x, -1000)"),
    ],
)
def test_nan_is_taken_only_if_it_is_filled_before_it_spreads(tmp_path, fill):
    voxels = scans()
    voxels[0, 5:9, 5:9] = torch.nan
    bundle = bundle_of(tmp_path / "b", [RAS, fill, SPACING, SCALE], [ARGMAX, invert(True)])
    result = ours(bundle, voxels)
    assert_same(result, monais(bundle, voxels, tmp_path))
    json.dumps(result.labels, allow_nan=False)
    with pytest.raises(ScanError, match="NaN"):
        ours(bundle_of(tmp_path / "late", [image("NormalizeIntensityd"), fill]), voxels)


@pytest.mark.parametrize(
    ("pre", "matters"),
    [
        ([SCALE, image("CropForegroundd", source_key="image", margin=1), RAS], False),
        ([SPACING | {"pixdim": [2, 2, 2]}, RAS], False),
        ([SPACING, RAS], True),
        ([image("Flipd", spatial_axis=0), RAS], True),
    ],
)
def test_a_late_orientation_counts_unless_an_earlier_step_tells_the_axes_apart(
    tmp_path, pre, matters
):
    spec, _ = find_source(str(bundle_of(tmp_path / "b", pre)), None).describe(
        "n", False, None, print
    )
    assert axis_order(spec) == (None if matters else "RAS")


def names(*listed):
    return {"channel_def": dict(enumerate(listed))}


MAPPED = pred("MapLabelValued", orig_labels=[1, 2], target_labels=[5, 9])


@pytest.mark.parametrize(
    ("post", "classes", "output", "expected"),
    [
        ([SIGMOID, HALF], 1, names("background", "a"), [(0, 1, "a")]),
        ([SIGMOID, HALF], 1, names("a"), [(0, 1, "a")]),
        ([SIGMOID, HALF], 2, names("background", "a", "b"), [(0, 1, "a"), (1, 1, "b")]),
        ([SIGMOID, HALF], 2, {"channel_def": {1: "a", 2: "b"}}, [(0, 1, "a"), (1, 1, "b")]),
        ([ARGMAX, MAPPED | {"target_labels": [0, 1]}], 3, names("bg", "b"), [(0, 1, "b")]),
        ([SOFTMAX, HALF], 2, names("background", "a"), [(0, 1, "a")]),
        (
            [SIGMOID, HALF, pred("Lambdad", func="$lambda x: x * 255")],
            1,
            names("a"),
            [(0, 255, "a")],
        ),
        ([ARGMAX | {"to_onehot": 3}], 3, NAMES, [(0, 1, "a"), (0, 2, "b")]),
        ([ARGMAX, pred("AsDiscreted", to_onehot=3), LARGEST], 3, NAMES, [(0, 1, "a"), (0, 2, "b")]),
        ([ARGMAX, MAPPED], 3, NAMES, [(0, 5, "a"), (0, 9, "b")]),
        (
            [ARGMAX, MAPPED],
            3,
            {"channel_def": {0: "bg", 5: "a", 9: "b"}},
            [(0, 5, "a"), (0, 9, "b")],
        ),
        ([ARGMAX, MAPPED | {"target_labels": [2, 1]}], 3, NAMES, [(0, 1, "b"), (0, 2, "a")]),
        ([ARGMAX, MAPPED | {"target_labels": [4, 4]}], 3, NAMES, [(0, 4, "a and b")]),
        ([ARGMAX, pred("LabelFilterd", applied_labels=[2])], 3, NAMES, [(0, 2, "b")]),
        ([ARGMAX, pred("LabelToMaskd", select_labels=[2])], 3, NAMES, [(0, 1, "b")]),
    ],
)
def test_labels_keep_the_bundles_values_and_names(tmp_path, post, classes, output, expected):
    bundle = bundle_of(tmp_path / "b", [SCALE], post, output=output, classes=classes)
    result, saved = ours(bundle, scans()), monais(bundle, scans(), tmp_path)
    assert [(e["channel"], e["value"], e["name"]) for e in result.labels] == expected
    # Where MONAI saves a channel for the background too, each label is one of the others.
    apart = len(saved) > len(result.mask)
    for at, entry in enumerate(result.labels):
        theirs = saved[at + 1] == 1 if apart else saved[entry["channel"]] == entry["value"]
        assert entry["voxels"] == theirs.sum() > 0
        assert np.array_equal(result.mask[entry["channel"]] == entry["value"], theirs)


def test_names_that_seem_to_skip_the_background_are_refused(tmp_path):
    with pytest.raises(MonaiTritonError, match="names class 0 liver, and has no name for class 2"):
        ours(bundle_of(tmp_path / "a", post=[ARGMAX], output=names("liver", "tumour")), scans())
    result = ours(bundle_of(tmp_path / "b", post=[ARGMAX], output=names("bg", "liver")), scans())
    assert [entry["name"] for entry in result.labels] == ["liver", "label 2"]


def test_a_statement_that_may_change_the_saved_mask_is_refused(tmp_path):
    tidy = ["$print('saved in', @output_dir)", "$torch.cuda.empty_cache()", "$@writer.close()"]
    assert ours(bundle_of(tmp_path / "a", finalize=tidy), scans()).mask.any()
    later = ["$@evaluator.run()", "$cleaning.fill_holes(@output_dir)"]
    with pytest.raises(MonaiTritonError, match=r"may change the mask.*fill_holes"):
        ours(bundle_of(tmp_path / "b", run=later), scans())


def test_what_keeping_the_largest_part_removes_is_booked_to_the_final_label(tmp_path):
    plain, mapped = (
        ours(bundle_of(tmp_path / str(at), post=[ARGMAX, LARGEST, *more]), scans()).labels
        for at, more in enumerate([[], [MAPPED]])
    )
    assert [e["removed_ml"] for e in mapped] == [e["removed_ml"] for e in plain] != [0, 0]


FILE = "@bundle_root + '/models/both.pt'"


@pytest.mark.parametrize(
    "workflow",
    [
        {"evaluator": {"val_handlers": [loader("both.pt", "ema")]}},
        {"evaluator": {"val_handlers": [loader("model.pt", _disabled_=True), loader("fold1.pt")]}},
        {
            "evaluator": {"val_handlers": None},
            "initialize": [f"$@network.load_state_dict(torch.load({FILE})['ema'])"],
        },
        {
            "evaluator": {"val_handlers": None},
            "run": [
                "$@network_def.load_state_dict(torch.load('models/fold1.pt', 'cuda:0', weights_only=False))",
                "$@evaluator.run()",
            ],
        },
        {
            "evaluator": {"val_handlers": None},
            "one": loader("model.pt"),
            "two": loader("fold1.pt"),
            "initialize": ["$@one(@evaluator) if False else @two(@evaluator)"],
        },
        {
            "evaluator": {"val_handlers": None},
            "network_def": "$torch.jit.load(@bundle_root + '/models/whole.ts')",
        },
    ],
)
def test_the_weights_are_those_that_the_bundle_loads(tmp_path, workflow):
    bundle = bundle_of(tmp_path / "b")
    network, models = untrained(bundle), bundle / "models"
    wrong, right = torch.load(models / "model.pt"), torch.load(models / "fold1.pt")
    torch.save({"model": wrong, "ema": right, "dice": np.float32(1)}, models / "both.pt")
    network.load_state_dict(right)
    torch.jit.script(network).save(models / "whole.ts")
    metadata = {"inputs": {"image": {"num_channels": 1}}, "outputs": {"pred": {"num_channels": 3}}}
    (bundle / "configs/metadata.json").write_text(json.dumps({"network_data_format": metadata}))
    (found,) = find_source(str(with_workflow(bundle, **workflow)), None).load().networks
    assert torch.equal(found.weight, right["weight"])


def test_a_key_or_a_file_that_the_user_names_takes_the_place_of_the_bundles(tmp_path):
    bundle = bundle_of(tmp_path / "b")
    wrong, right = (torch.load(bundle / f"models/{name}.pt") for name in ("model", "fold1"))
    torch.save({"model": wrong, "ema": right}, bundle / "models/both.pt")
    statement = f"$@network.load_state_dict(torch.load({FILE})['model'])"
    with_workflow(bundle, evaluator={"val_handlers": None}, initialize=[statement])
    assert torch.equal(
        find_source(str(bundle), None).load(key="ema").networks[0].bias, right["bias"]
    )
    inner = {"val_handlers": [loader("model.pt", network="@network_def")]}
    with_workflow(
        bundle, evaluator=inner, initialize=[], network="$torch.nn.Sequential(@network_def)"
    )
    (found,) = find_source(str(bundle), None).load(bundle / "models/fold1.pt").networks
    assert torch.equal(found[0].bias, right["bias"])


def reading(**options):
    return {"preprocessing": chain(image("LoadImaged", **options), image("EnsureChannelFirstd"))}


@pytest.mark.parametrize(
    ("given", "named"),
    [
        (reading(reader="ITKReader", reverse_indexing=True), "reverse_indexing"),
        (
            reading(reader={"_target_": "ITKReader", "affine_lps_to_ras": False}),
            "affine_lps_to_ras",
        ),
        (reading(reader="PydicomReader", swap_ij=False), "swap_ij"),
        (reading(reader="scripts.Mine"), "reader scripts.Mine"),
        (reading(channel_dim=1), "channel_dim"),
        (
            {
                "pre": [
                    image(
                        "CropForegroundd", source_key="image", select_fn="$lambda x: x > x.mean()"
                    )
                ]
            },
            "select_fn",
        ),
        (
            {
                "pre": [
                    image("LoadImaged", keys="label"),
                    image("CropForegroundd", source_key="label"),
                ]
            },
            "source_key",
        ),
        ({"pre": [image("Transposed", indices=[0, 3, 1, 2])]}, "Transposed"),
        ({"pre": [image("EnsureTyped", track_meta=False), SPACING]}, "track_meta"),
        ({"post": [invert(False) | {"post_func": "$lambda x: -x"}, ARGMAX]}, "post_func"),
        ({"post": [invert(False) | {"transform": chain(SCALE)}, ARGMAX]}, "lacks Orientationd"),
        ({"post": [pred("Lambdad", func="$lambda x: -x"), ARGMAX]}, "Lambdad"),
        ({"post": [ARGMAX, pred("Lambdad", func="$lambda x: x == x.max()")]}, "Lambdad"),
        ({"post": [ARGMAX, MAPPED | {"target_labels": [-1, 2]}]}, "MapLabelValued"),
        ({"post": [join("MeanEnsembled", FOLDS[:2]), ARGMAX], **ensemble()}, "MeanEnsembled"),
        ({"inferer": SMALL | {"with_coord": True}}, "with_coord"),
        ({"evaluator": {"prepare_batch": "$lambda *a: a"}}, "prepare_batch"),
        ({"evaluator": {"mode": "train"}}, "mode"),
        ({"evaluator": {"_target_": "scripts.Mine"}}, "evaluator scripts.Mine"),
        (
            {"evaluator": {"val_handlers": [{"_target_": "PostProcessing", "transform": LARGEST}]}},
            "PostProcessing",
        ),
        (
            {
                "evaluator": {"val_handlers": None},
                "initialize": [
                    "$@network.load_state_dict({'bias': torch.load('models/model.pt')['bias']}, strict=False)"
                ],
            },
            "no weights for weight",
        ),
        ({"pre": [image("Spacingd", pixdim=["1.5", 1, 1])]}, "Spacingd needs a pixdim"),
    ],
)
def test_what_is_not_served_is_refused_by_name(tmp_path, given, named):
    with pytest.raises(MonaiTritonError, match=named):
        ours(bundle_of(tmp_path / "b", **given), scans())


def test_the_chain_is_the_evaluators_whatever_it_is_called(tmp_path):
    own = chain(image("LoadImaged", as_closest_canonical=True), image("EnsureChannelFirstd"), SCALE)
    dataset = {"_target_": "Dataset", "data": [], "transform": "@mine"}
    evaluator = {"val_data_loader": {"_target_": "DataLoader", "dataset": dataset}}
    bundle = bundle_of(tmp_path / "b", pre=[], mine=own, evaluator=evaluator)
    usual = bundle_of(tmp_path / "usual", post=[ARGMAX, invert(True)])
    assert_same(ours(bundle, scans()), monais(usual, scans(), tmp_path))


@pytest.mark.parametrize(
    ("post", "more"),
    [
        ([SOFTMAX, invert(False)], {}),
        ([invert(False), SOFTMAX], {}),
        ([SOFTMAX, invert(True)], {}),
        ([each(SOFTMAX), join("MeanEnsembled"), invert(False)], ensemble()),
        ([join("MeanEnsembled"), SOFTMAX, invert(False)], ensemble()),
        ([each(SOFTMAX), each(invert(False)), join("MeanEnsembled")], ensemble()),
        ([each(invert(False)), join("MeanEnsembled"), SOFTMAX], ensemble()),
    ],
)
def test_probabilities_are_what_the_bundle_has_before_its_argmax(tmp_path, post, more):
    pre = [RAS, SPACING, SCALE]
    bundle = bundle_of(tmp_path / "b", pre, [*post, ARGMAX, MAPPED], **more)
    expected = monais(bundle_of(tmp_path / "scores", pre, post, **more), scans(), tmp_path)
    everything = ours(bundle, scans(), probabilities=True)
    assert np.abs(everything.probabilities.numpy() - expected[1:]).max() < 1e-3 < expected.std()
    one = ours(bundle, scans(), probabilities=True, labels=["b"])
    assert torch.equal(one.probabilities, everything.probabilities[1:])
    assert torch.equal(one.mask, everything.mask * (everything.mask == 9))
    assert one.labels == everything.labels[1:] and one.labels[0]["voxels"]


def test_a_vote_has_no_probabilities(tmp_path):
    with pytest.raises(ScanError, match="do not come from probabilities"):
        ours(bundle_of(tmp_path / "b", **SERVED["a vote"]), scans(), probabilities=True)
