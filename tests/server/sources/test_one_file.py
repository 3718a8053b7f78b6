"""A model as one YAML file."""

import re

import pytest
import torch
from monai.inferers import sliding_window_inference
from monai.networks.nets import UNet

from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.sources import find_source
from tests.support import ROOT, run
from tests.support.engine import CPU, noise

TEMPLATE = (ROOT / "server/monai_triton_server/sources/one_file/template.yaml").read_text()
SMALL = {"[16, 32, 64, 128, 256]": "[4, 8]", "[2, 2, 2, 2]": "[2]", "[96, 96, 96]": "[16, 16, 16]"}
NETWORK = re.search(
    r"network:\n(  .*\n)+",
    TEMPLATE.replace("[16, 32, 64, 128, 256]", "[4, 8]").replace("[2, 2, 2, 2]", "[2]"),
)[0]
WEIGHTS = "weights: best_metric_model.pth"


def unet(seed):
    torch.manual_seed(seed)
    return UNet(3, 1, 2, (4, 8), (2,), num_res_units=2, norm="batch").eval()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("one file")
    (folder / "runs").mkdir()
    for seed, name in enumerate(("best_metric_model.pth", "runs/1.pt", "runs/2.pt")):
        torch.save({"epoch": 1, "net": unet(seed).state_dict()}, folder / name)
    torch.save({"a": unet(1).state_dict(), "b": unet(0).state_dict()}, folder / "both.pt")
    torch.jit.script(unet(0)).save(folder / "model.ts")
    (folder / "nets_of_mine.py").write_text(
        "from monai.networks.nets import UNet\nclass Mine(UNet): pass"
    )
    return folder


def written(folder, edits=(), encoding="utf-8", newline="\n"):
    text = TEMPLATE
    for old, new in (*SMALL.items(), *dict(edits).items()):
        assert old in text
        text = text.replace(old, new, 1)
    (folder / "model.yaml").write_text(text, encoding, newline=newline)
    return folder / "model.yaml"


def read(file, trust=False):
    source = find_source(str(file), None, trust)
    return source.describe("n", False, None, print)[0], source.load().networks


def test_init_writes_the_file_and_replaces_none(tmp_path):
    run("monai-triton-server", "init", cwd=tmp_path)
    assert (tmp_path / "model.yaml").read_text() == TEMPLATE
    (tmp_path / "model.yaml").write_text("mine")
    assert "exists" in run("monai-triton-server", "init", cwd=tmp_path, status=1).stderr
    assert (tmp_path / "model.yaml").read_text() == "mine"


@pytest.mark.parametrize(
    ("edits", "saving"),
    [
        ({}, {"encoding": "utf-8-sig", "newline": "\r\n"}),
        ({"# Your model": "# Modèle"}, {"encoding": "utf-16"}),
        ({"strides: [2]": "strides: (2,)", "norm: batch": "norm: Norm.BATCH", "0.25": "25e-2"}, {}),
        ({"  UNet:\n": "    _target_: UNet\n", "Orientationd": "Orientation"}, {}),
        ({"mode: bilinear": "keys: [image, label], mode: [bilinear, nearest]"}, {}),
        ({"  - Orientationd": "  - LoadImaged\n  - EnsureChannelFirstd:\n  - Orientationd"}, {}),
        ({"{1: spleen}": "[background, spleen]", "CT  #": "ct  #"}, {}),
        ({"{1: spleen}": "{background: 0, spleen: 1}"}, {}),
        ({"format_version: 1": 'format_version: "1"', "{1: spleen}": '{"1": "spleen"}'}, {}),
        ({"0.25": '"0.25"', "[1.5, 1.5, 2.0]": '["1.5", "1.5", "2"]', "-57": "'-57'"}, {}),
        ({"clip: true": 'clip: "true"', "softmax: true": "softmax: 'True'"}, {}),
        ({WEIGHTS: "weights: runs\\..\\best_metric_model.pth"}, {}),
        ({WEIGHTS: "weights: both.pt\nweights_key: b"}, {}),
        ({NETWORK: "network: model.ts\n", WEIGHTS: ""}, {}),
        ({NETWORK: "", WEIGHTS: "weights: model.ts"}, {}),
    ],
)
def test_the_file_as_people_write_it_means_the_same(folder, edits, saving):
    expected, _ = read(written(folder))
    spec, (network,) = read(written(folder, edits, **saving))
    assert spec == expected and [label.name for label in spec.labels] == ["spleen"]
    assert spec.input.hounsfield and spec.preprocessing[1]["pixdim"] == [1.5, 1.5, 2]
    assert torch.equal(network(noise(1, 1, 8, 8, 8)), unet(0)(noise(1, 1, 8, 8, 8)))


@pytest.mark.parametrize("off", ['"false"', "'False'"])
def test_a_switch_in_quotes_is_off_when_it_says_so(folder, off):
    spec, _ = read(written(folder, {"clip: true": f"clip: {off}"}))
    assert spec.preprocessing[-1]["clip"] is False


@pytest.mark.parametrize("name", ["no", "01", "$HOME", "@spleen", "50%"])
def test_a_labels_name_stays_text(folder, name):
    written_as = name if name[0].isalnum() else f'"{name}"'
    assert read(written(folder, {"1: spleen": f"1: {written_as}"}))[0].labels[0].name == name


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("  UNet:", "  Unet2:", "did you mean UNet"),
        ("num_res_units", "num_res_unit", "did you mean num_res_units"),
        ("transforms:\n", "transfroms:\n", "did you mean transforms"),
        ("Spacingd:", "Spaceingd:", "did you mean Spacingd"),
        ("pixdim", "pix_dim", "did you mean pixdim"),
        ("mode: bilinear", "mode: bilnear", "did you mean bilinear"),
        ("axcodes: RAS", "axcodes: RAL", "such as RAS"),
        ("argmax: true", "arg_max: true", "did you mean argmax"),
        ("overlap", "overlapp", "did you mean overlap"),
        ("overlap: 0.25", "overlap: 25", "overlap"),
        ("mode: constant", "mode: gauss", "did you mean gaussian"),
        ("[16, 16, 16]", "[16, 16]", "3-D"),
        ("[1.5, 1.5, 2.0]", "(1.5, 1.5, 2.0)", "square brackets"),
        ("axcodes: RAS", 'keys: ("image", "label")', "square brackets"),
        ("axcodes: RAS", "axcodes=RAS", "with a colon"),
        ("{axcodes: RAS}", "{axcodes: RAS", "expected ','"),
        ("    norm: batch", "\tnorm: batch", "cannot start any token"),
        ("a_min: -57, ", "a_min: -57, a_min: 0, ", "a_min is given twice"),
        ("a_min: -57, ", "dtype: float32, ", "needs a_min"),
        ("Orientationd: {axcodes: RAS}", "RandFlipd: {prob: 0.5}", "for training"),
        ("Orientationd: {axcodes: RAS}", "TorchVisiond: {name: x}", "cannot be served"),
        ("norm: batch", "norm: $__import__('os')", "only values"),
        (WEIGHTS, "weights: best_model.pth", "did you mean best_metric_model.pth"),
        (WEIGHTS, "weights: both.pt", "several sets.*weights_key"),
        ("{1: spleen}", "{1: spleen, 2: liver}", "liver is label 2"),
        (
            "Orientationd: {axcodes: RAS}",
            "AsDiscreted: {keys: label, threshold: 1}",
            "only for the label",
        ),
        (
            "Orientationd: {axcodes: RAS}",
            "NormalizeIntensityd: {keys: [t2, adc]}",
            "several images",
        ),
        ("Orientationd: {axcodes: RAS}", "CropForegroundd: {source_key: label}", "without a label"),
        (
            "Orientationd: {axcodes: RAS}",
            "SpatialPadd: {spatial_size: 32, mode: constnt}",
            "constnt",
        ),
        ("clip: true", "clip: flase", "did you mean false"),
        ("[1.5, 1.5, 2.0]", "[1500, 1500, 2000]", "in millimetres"),
        ("{1: spleen}", "{1: liver tumor, 2: tumor}", "tumor is label 2"),
        ("# flips: [0, 1, 2]", "flips: [3]", "axes"),
        ("# ensemble: vote", "ensemble: vote", "list of weights"),
        ("format_version: 1", "format_version: 2", "upgrade"),
        ("  UNet:", "  nets_of_mine.Mine:", "--trust"),
    ],
)
def test_a_mistake_gets_its_line_and_the_nearest_name(folder, old, new, said):
    before = written(folder).read_text()
    file = written(folder, {old: new})
    line = before[: before.index(old)].count("\n") + 1
    with pytest.raises(MonaiTritonError, match=rf"^model.yaml, line {line}: .*{said}"):
        read(file)


@pytest.mark.parametrize("how", ["mean", "vote"])
def test_folds_and_flips_are_what_a_script_makes_of_them(folder, how):
    edits = {
        WEIGHTS: "weights: [best_metric_model.pth, runs/1.pt, runs/2.pt]",
        "# ensemble: vote": f"ensemble: {how}",
        "# flips: [0, 1, 2]": "flips: [2]",
        re.search(r"transforms:\n(  .*\n)+", TEMPLATE)[0]: "",
    }
    spec, networks = read(written(folder, edits))
    scan = noise(1, 20, 18, 17, low=-9, high=9)
    with torch.no_grad():
        mirrored = (lambda x, n=n: (n(x) + n(x.flip(4)).flip(4)) / 2 for n in map(unet, range(3)))
        scores = torch.cat([sliding_window_inference(scan[None], 16, 4, n) for n in mirrored])
    expected = scores.mean(0).argmax(0) if how == "mean" else scores.argmax(1).sum(0) > 1
    mask = Segmenter(compile_plan(spec), CPU)(ScanRequest(scan, None), networks).mask[0]
    assert (mask != expected).sum() <= 1 and 0.02 < expected.float().mean() < 0.98
    assert '"format_version": 4' in spec.dumps()


@pytest.mark.slow
def test_a_class_of_ones_own_is_served_with_trust(folder, tmp_path):
    file, said = written(folder, {"  UNet:": "  nets_of_mine.Mine:"}), []
    add(str(file), tmp_path, AddOptions(trust=True), said.append)
    assert "MONAI's own transforms and inferer" in "".join(said)
