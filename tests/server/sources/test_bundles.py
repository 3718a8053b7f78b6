"""Other people's bundles, through real Triton, against stock MONAI."""

import json
import re
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy.spatial.transform import Rotation

from benchmarks.memory import PeakMemory
from benchmarks.serve import Serve
from monai_triton import Client, MonaiTritonError, ScanError
from monai_triton_server import sources
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import Phantom, centred_affine, make_phantom
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import PipelineSpec, Proof
from monai_triton_server.repository.configs import ServingOptions
from monai_triton_server.sources.base import Recipe, TrainedModel
from monai_triton_server.sources.references import ReferenceResult
from tests.support import (
    ROOT,
    dice,
    is_alive,
    left_flank,
    run,
    save_nifti,
    serving,
    tool,
)
from tests.support.bundles import (
    TINY_UNET,
    WINDOWS,
    bright_bundle,
    image,
    invert,
    pred,
    seed_weights,
    write_bundle,
)
from tests.support.cohort import command
from tests.support.engine import segment
from tests.support.stock import stock_mask

RAS, SPACING = image("Orientationd", axcodes="RAS"), image("Spacingd", pixdim=[3, 3.1, 3.3])
WINDOW = image("ScaleIntensityRanged", a_min=-200, a_max=200, b_min=-3, b_max=3, clip=True)
SOFTMAX, ARGMAX = pred("Activationsd", softmax=True), pred("AsDiscreted", argmax=True)
REGIONS = [pred("Activationsd", sigmoid=True), invert(False), pred("AsDiscreted", threshold=0.5)]
SIMPLE = {"_target_": "SimpleInferer"}
SMALL = WINDOWS | {"roi_size": [16, 16, 16]}
CHAINS = {
    "many_labels": {
        "pre": [
            RAS,
            image("Spacingd", pixdim=[4.5, 4.4, 5]),
            image("NormalizeIntensityd", nonzero=True),
        ],
        "post": [SOFTMAX, ARGMAX, invert(True)],
        "inferer": SMALL | {"mode": "gaussian", "padding_mode": "replicate", "overlap": 0.3},
        "classes": 300,
        "network": TINY_UNET | {"norm": "instance"},  # spares `add` most of its trials
    },
    "regions": {"pre": [RAS, SPACING, WINDOW], "post": REGIONS, "inputs": 2},
    "table": {
        "pre": [WINDOW],
        "post": [
            *REGIONS,
            pred("Lambdad", func="$lambda x: torch.where(x[[2]] > 0, 4, x[[0]] + x[[1]])"),
        ],
    },
    "zero_background": {
        "pre": [
            RAS,
            image("Spacingd", pixdim=[4.5, 2.5, 3]),
            image("NormalizeIntensityd", nonzero=True, channel_wise=True),
            image("CropForegroundd", source_key="image", margin=2),
        ],
        "post": [ARGMAX, invert(True)],
    },
    "spaced_first": {
        "pre": [
            image("Spacingd", pixdim=[2.5] * 3),
            RAS,
            image("NormalizeIntensityd", nonzero=True),
        ],
        "post": [SOFTMAX, invert(False), ARGMAX],
    },
    "cropped": {
        "pre": [RAS, SPACING, WINDOW, image("CropForegroundd", source_key="image")],
        "post": [SOFTMAX, invert(False), ARGMAX],
    },
    "filtered": {
        "pre": [RAS, SPACING, WINDOW],
        "post": [
            ARGMAX,
            pred("KeepLargestConnectedComponentd", applied_labels=[1, 2]),
            invert(False),
        ],
    },
    "resized": {
        "pre": [RAS, WINDOW, image("Resized", spatial_size=[32, 32, 24])],
        "post": [ARGMAX],
        "inferer": SIMPLE,
    },
}


def scan_for(channels, phantom):
    """In an order and with flips that are not RAS."""
    turned = nibabel.Nifti1Image(phantom.voxels, phantom.affine).as_reoriented(
        np.array([[1, -1], [0, -1], [2, 1]])
    )
    voxels = np.asarray(turned.dataobj)
    return np.stack([np.roll(voxels, 2 * c, 0) for c in range(channels)]), turned.affine


def prepare(folder, voxels, affine, **chain):
    write_bundle(folder, **chain)
    seed_weights(folder, folder / "models/model.pt", voxels, affine)
    return folder


def worst_dice(mask, expected):
    mask = mask.reshape(expected.shape)
    sized = [
        (c, v)
        for c, plane in enumerate(expected)
        for v in np.unique(plane)
        if v and (plane == v).sum() > 300
    ]
    assert len(sized) > 1, "the weights must give several labels"
    return min(dice(mask[c] == v, expected[c] == v) for c, v in sized), len(sized)


def test_add_needs_nothing_of_a_source_but_its_interface(spec, tmp_path, monkeypatch):
    class Threshold:
        """Everything above 50 HU, which the spec's window maps to 107 / 221."""

        name, recipe = "threshold", Recipe()

        def select(self, selection, say):
            assert selection.folds is None

        def axis_order(self, stated, say):
            return stated

        def stages(self):
            return ()

        def describe(self, network_name, *_):
            network = spec.network.model_copy(update={"model": network_name})
            steps = {"preprocessing": spec.preprocessing[-1:], "postprocessing": (ARGMAX,)}
            return spec.model_copy(update={"network": network, **steps}), (1, 96, 96, 32)

        def load(self, given, key):
            network = torch.nn.Conv3d(1, 2, 1).requires_grad_(False)
            network.weight[:, 0, 0, 0, 0] = torch.tensor([0, 1])
            network.bias[:] = torch.tensor([107.5 / 221, 0])
            return TrainedModel([network.eval()], [ROOT / "LICENSE"], self.reference)

        def reference(self, files, folder):
            scan = nibabel.load(files[0])
            mask = nibabel.Nifti1Image((scan.get_fdata() > 50).astype("B"), scan.affine)
            nibabel.save(mask, folder / "mask.nii")
            return ReferenceResult("a threshold", folder / "mask.nii", None)

    monkeypatch.setattr(sources, "FINDERS", (lambda *_: Threshold(), *sources.FINDERS))
    assert add("anything", tmp_path, AddOptions(), (said := []).append) == "threshold"
    assert any(line.startswith("exact: Dice 1.0000") for line in said)


@pytest.mark.parametrize("check", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", ["table", "cropped", "filtered", "resized"])
def test_each_kind_of_chain_agrees_with_stock_monai(flank, tmp_path, name, check):
    """In process, on the files that `add` wrote; TestServed serves the other two chains."""
    voxels, affine = scan_for(CHAINS[name].get("inputs", 1), flank)
    bundle = prepare(tmp_path / name, voxels, affine, **CHAINS[name])
    add(str(bundle), tmp_path / "models", AddOptions(check=check), print)
    spec = PipelineSpec.parse((tmp_path / f"models/{name}/1/pipeline.json").read_text(), "")
    network = torch.jit.load(tmp_path / f"models/{name}_network/1/model.pt")
    result = segment(spec, voxels, affine, network)
    assert worst_dice(result.mask.numpy(), stock_mask(bundle, voxels, affine))[0] >= 0.999
    assert spec.keep_largest == (name == "filtered") == any(e["removed_ml"] for e in result.labels)
    assert compile_plan(spec).any_axis_order == (name != "table")


def skull_stripped(flank):
    """An oblique one, in float32's digits, as a file has them."""
    voxels, affine = scan_for(1, flank)
    x, y, z = np.ix_(*(np.linspace(-1.2, 1.2, size) ** 2 for size in voxels.shape[1:]))
    affine[:3] = Rotation.from_rotvec([0.1, 0.05, 0.02]).as_matrix() @ affine[:3]
    return np.where(x + y + z < 1, voxels.clip(-200) + 500, 0), affine.astype("f").astype(float)


@pytest.mark.parametrize(
    ("reader", "order"),
    [
        pytest.param("ITKReader", None, marks=pytest.mark.slow),
        pytest.param("NibabelReader", "RAS", marks=pytest.mark.slow),
        pytest.param("ITKReader", "LPS", marks=pytest.mark.ci),
    ],
)
def test_the_proof_holds_on_a_zero_background_however_their_reader_rounds(
    flank, tmp_path, reader, order
):
    (voxels, affine), chain = skull_stripped(flank), CHAINS["zero_background"]
    pre = chain["pre"][bool(order) :]
    bundle = prepare(tmp_path / "b", voxels, affine, **chain | {"pre": pre})
    config = bundle / "configs/inference.json"
    config.write_text(config.read_text().replace('Imaged",', f'Imaged", "reader": "{reader}",'))
    scan = save_nifti(Phantom(voxels[0], None, affine), tmp_path / "scan.nii")
    add(str(bundle), tmp_path / "models", AddOptions(check_scan=(scan,), axis_order=order), print)
    proof = Proof.parse((tmp_path / "models/b/1/proof.json").read_text(), "")
    assert proof.score_error < 1e-4 and proof.dice >= 0.9999


@pytest.mark.slow
def test_a_stated_axis_order_makes_a_bundle_independent_of_it(flank, tmp_path):
    bundle, said = (
        prepare(
            tmp_path / "b",
            flank.voxels[None],
            flank.affine,
            pre=[WINDOW],
            post=[ARGMAX],
            inferer=SIMPLE,
        ),
        [],
    )
    add(str(bundle), tmp_path / "models", AddOptions("plain", check=False), said.append)
    assert any("--axis-order" in line for line in said)
    add(str(bundle), tmp_path / "models", AddOptions("ordered", axis_order="lps"), said.append)
    assert any("exact: Dice 1.0000" in line for line in said)
    spec = json.loads((tmp_path / "models/ordered/1/pipeline.json").read_text())
    assert (spec["preprocessing"][0]["axcodes"], spec["postprocessing"][-1]["_target_"]) == (
        "LPS",
        "Invertd",
    )


@pytest.mark.parametrize(
    ("chain", "cause"),
    [
        ({"pre": [image("scripts.mine.Sharpend")]}, r"scripts\.mine\.Sharpend cannot be served"),
        ({"pre": [image("Lambdad", func="$lambda x: x")]}, "Lambdad cannot be served"),
        ({"post": [*REGIONS, pred("Lambdad", func="$lambda x: x[[0]].flip(1)")]}, "not a table"),
        ({"post": [SOFTMAX]}, "scores and not a mask"),
        ({"inferer": {"_target_": "PatchInferer"}}, "PatchInferer cannot be served"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, chain, cause):
    bundle = write_bundle(tmp_path / "b", **{"pre": [RAS], "post": [ARGMAX]} | chain)
    with pytest.raises(MonaiTritonError, match=cause):
        add(str(bundle), tmp_path / "models", AddOptions(), print)


def test_scripts_run_only_with_trust(quick, tmp_path):
    bundle = shutil.copytree(quick, tmp_path / "b")
    (bundle / "own_script.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    config = bundle / "configs/inference.json"
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"imports": ["$import own_script"]})
    )
    with pytest.raises(MonaiTritonError, match="--trust"):
        add(str(bundle), tmp_path / "models", AddOptions(check=False), print)
    assert not (tmp_path / "ran").exists()
    add(str(bundle), tmp_path / "models", AddOptions(check=False, trust=True), print)
    assert (tmp_path / "ran").exists()


@pytest.mark.ci
class TestServed:
    @pytest.fixture(scope="class")
    @classmethod
    def folder(cls, flank, tmp_path_factory):
        folder = tmp_path_factory.mktemp("bundles")
        for name in ("regions", "many_labels"):
            prepare(folder / name, *scan_for(CHAINS[name].get("inputs", 1), flank), **CHAINS[name])
            add(str(folder / name), folder / "models", AddOptions(check=False), print)
        for name in ("zero_background", "spaced_first"):
            prepare(folder / name, *skull_stripped(flank), **CHAINS[name])
            add(str(folder / name), folder / "models", AddOptions(check=False), print)
        tuned = ServingOptions(dynamic_batching=True, tensorrt=True)
        options = AddOptions(
            "spleen_seg",
            check=False,
            input_type="int16",
            runtime="onnx",
            file_endpoint=True,
            serving=tuned,
        )
        add(str(bright_bundle(folder / "bright")), folder / "models", options, print)
        return folder

    @pytest.fixture(scope="class")
    @classmethod
    def other(cls, folder):
        with serving(folder / "models") as server:
            yield server

    @pytest.mark.parametrize("name", ["zero_background", "spaced_first"])
    def test_a_skull_stripped_scan_gets_monais_mask_where_zeros_are_not_normalised(
        self, other, folder, flank, tmp_path, name
    ):
        """New voxels lie on old ones, where MONAI's rounding leaves the background not quite zero."""
        voxels, affine = skull_stripped(flank)
        with Client(other.grpc_url, model=name) as client:
            result = client.segment(
                save_nifti(Phantom(voxels[0], None, affine), tmp_path / "a.nii")
            )
        assert worst_dice(result.mask, stock_mask(folder / name, voxels, affine))[0] >= 0.9999

    def test_over_255_labels_come_as_uint16(self, other, folder, flank):
        voxels, affine = scan_for(1, flank)
        with Client(other.grpc_url, model="many_labels") as client:
            result = client.segment(voxels[0], affine=affine)
        assert result.mask.dtype == np.uint16 and 255 < result.mask.max() < 300
        assert (
            worst_dice(result.mask, stock_mask(folder / "many_labels", voxels, affine))[0] >= 0.999
        )
        assert result.report["labels"][255]["name"] == "organ 256"

    def test_channels_come_as_files_on_one_grid_and_regions_as_channels(
        self, other, folder, flank, tmp_path
    ):
        voxels, affine = scan_for(2, flank)
        files = [
            save_nifti(Phantom(v, None, affine), tmp_path / f"{c}.nii")
            for c, v in enumerate(voxels)
        ]
        formats = ("--format", "nifti", "--format", "nrrd")
        command(
            "segment",
            *files,
            "-o",
            tmp_path / "out",
            "--model",
            "regions",
            "--url",
            other.http_url,
            *formats,
        )
        mask = np.moveaxis(np.asarray(nibabel.load(tmp_path / "out/0_mask.nii.gz").dataobj), 3, 0)
        assert worst_dice(mask, stock_mask(folder / "regions", voxels, affine)) == (
            pytest.approx(1, abs=1e-3),
            3,
        )
        assert np.array_equal(
            sitk.GetArrayFromImage(sitk.ReadImage(tmp_path / "out/0.seg.nrrd")).T, mask
        )
        save_nifti(
            Phantom(voxels[1], None, affine @ centred_affine((3, 1, 1), (1, 1, 1))), files[1]
        )
        with Client(other.grpc_url, model="regions") as client:
            with pytest.raises(ScanError, match="do not lie on one grid"):
                client.segment(files)
            with pytest.raises(ScanError, match="takes 2 channel"):
                client.segment(files[0])

    def test_onnx_and_int16_give_the_right_mask_and_nothing_is_rounded(self, other, folder, flank):
        with Client(other.grpc_url) as onnx:
            for mode in ("exact", "focused", "fast"):
                result = onnx.segment(flank.voxels.astype(float), affine=flank.affine, mode=mode)
                assert dice(result.mask, flank.voxels > 50) >= 0.9995
            for lossy in (flank.voxels + 0.5, flank.voxels + 40000.0, flank.voxels * np.nan):
                with pytest.raises(ScanError, match="without loss"):
                    onnx.segment(lossy, affine=flank.affine)
        assert '"tensorrt"' in (folder / "models/spleen_seg_network/config.pbtxt").read_text()

    def test_the_documented_curl_lines_return_a_mask_file(self, other, flank, tmp_path):
        tool("curl")
        (script,) = [
            s
            for s in re.findall(
                r"```sh\n(.*?)```", (ROOT / "docs/reference/wire-contract.md").read_text(), re.S
            )
            if "curl" in s
        ]
        script = script.replace("http://localhost:8000", other.http_url)
        voxels, affine = scan_for(1, flank)
        voxels = np.pad(voxels[0], [(0, 130)] * 3, constant_values=-1000)
        voxels -= np.random.default_rng(0).integers(0, 200, voxels.shape, np.int16) * (voxels < 0)
        file = save_nifti(Phantom(voxels, None, affine), tmp_path / "ct.nii.gz")
        assert file.stat().st_size > 4 * 2**20 and "application/octet-stream" in script
        run("sh", "-ec", script, cwd=tmp_path)
        mask = nibabel.load(tmp_path / "mask.nii.gz")
        assert np.array_equal(mask.affine, affine) and np.array_equal(mask.dataobj, voxels > 50)
        assert (
            json.loads(mask.header.extensions[0].content)["labels"][0]["voxels"]
            == mask.get_fdata().sum()
        )
        (tmp_path / "ct.nii.gz").write_text("no scan")
        assert run("sh", "-ec", script, cwd=tmp_path, status=None).returncode
        assert "not an image" in (tmp_path / "reply").read_text()

    @pytest.mark.parametrize("path", ["models/spleen_seg_file/infer", "health/live"])
    def test_100_mb_that_curl_calls_a_form_leave_the_server_running(self, other, tmp_path, path):
        (tmp_path / "body").write_bytes(b"a" * 100_000_000)
        triton = other.child("tritonserver")
        post = ("--data-binary", "@body", "-H", "Inference-Header-Content-Length: 0")
        said = run(tool("curl"), "-sS", *post, f"{other.http_url}/v2/{path}", cwd=tmp_path)
        assert "error" in json.loads(said.stdout) and is_alive(triton)


ZOO = {
    "segmentation_template": (1, (64, 56, 40), (2.25, 2.5, 4)),
    "wholeBody_ct_segmentation": (1, (90, 70, 44), (1.93, 2.17, 3.11)),
    "brats_mri_segmentation": (4, (70, 58, 40), (2.25, 2.5, 4)),
    "pediatric_abdominal_ct_segmentation": (1, (90, 62, 50), (1.93, 2.17, 4.11)),
    "swin_unetr_btcv_segmentation": (1, (90, 62, 44), (1.93, 2.17, 4.11)),
    "prostate_mri_anatomy": (1, (90, 70, 18), (0.71, 0.71, 3.1)),
    "ventricular_short_axis_3label": (1, (150, 131, 9), (1.37, 1.37, 8)),
}


@pytest.mark.parametrize(
    "name",
    [pytest.param(n, marks=pytest.mark.ci if "template" in n else pytest.mark.slow) for n in ZOO],
)
def test_model_zoo_bundles_agree_with_stock_monai(data, tmp_path, name):
    channels, shape, spacing_mm = ZOO[name]
    voxels, affine = scan_for(channels, left_flank(1, shape, spacing_mm))
    bundle = data / "zoo-configs" / name
    weights = seed_weights(bundle, tmp_path / "weights.pt", voxels, affine)
    add_to = ("--repository", tmp_path / "models", "--weights", weights)
    print(run("monai-triton-server", "add", bundle, *add_to).stdout)
    proof = json.loads((tmp_path / "models" / name / "1/proof.json").read_text())
    assert (proof["proved"], proof["against"]) == ("mask", "the bundle's own MONAI workflow")
    with (
        Serve(tmp_path / "models", tmp_path / "log") as server,
        Client(server.grpc_url, model=name) as client,
    ):
        result = client.segment(voxels, affine=affine)
    score, labels = worst_dice(result.mask, stock_mask(bundle, voxels, affine, weights))
    print(
        f"{name}: lowest Dice {score:.5f} over {labels} labels; {[e['name'] for e in result.report['labels'][:3]]}"
    )
    assert score >= 0.99
    if "swin" in name:  # traced, and a trace bakes its device in unless that is undone
        network = torch.jit.load(tmp_path / f"models/{name}_network/1/model.pt")
        assert "Device = prim::Constant" not in str(network.inlined_graph)


def test_the_model_zoos_interactive_bundle_is_refused(data, tmp_path):
    with pytest.raises(
        MonaiTritonError, match=r"OrientationGuidanceMultipleLabelDeepEditd .* prompts"
    ):
        add(
            str(data / "zoo-configs/spleen_deepedit_annotation"),
            tmp_path / "models",
            AddOptions(),
            print,
        )


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.timeout(3000)
def test_105_classes_on_a_long_scan_fit_in_6_gb(data, tmp_path):
    name = "wholeBody_ct_segmentation"
    bundle, sample = data / "zoo-configs" / name, left_flank(1, *ZOO[name][1:])
    weights = seed_weights(bundle, tmp_path / "weights.pt", sample.voxels[None], sample.affine)
    add(str(bundle), tmp_path / "models", AddOptions("body", weights=weights, check=False), print)
    shape = (512, 512, 397)
    phantom = make_phantom(0, shape, centred_affine(shape, (0.8, 0.8, 1.5)))
    with (
        Serve(tmp_path / "models", tmp_path / "log") as server,
        Client(server.grpc_url, model="body", timeout=3000) as client,
        PeakMemory(server.family) as memory,
    ):
        result = client.segment(phantom.voxels, affine=phantom.affine)
    print(
        f"peak {memory.peak / 1e9:.2f} GB, idle {memory.idle / 1e9:.2f} GB",
        result.report["seconds"],
    )
    assert sum(entry["voxels"] > 0 for entry in result.report["labels"]) > 30
    assert memory.peak < 6e9
