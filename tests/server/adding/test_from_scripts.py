"""A model's YAML file as people copy it from a training script, for this MONAI and earlier ones."""

import pytest
import torch
from monai.networks import nets
from monai.networks.nets.swin_unetr import PatchMerging

from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.plan.stored import Proof
from monai_triton_server.sources import find_source
from tests.support.bundles import TINY_UNET, image, pred, with_workflow, write_bundle
from tests.support.engine import noise

WINDOW = "window: [32, 32, 32]"
SAMPLE = noise(1, 1, 32, 32, 32)
UNETR = (
    "UNETR: {in_channels: 1, out_channels: 2, img_size: 32, feature_size: 2, hidden_size: 12, "
    "mlp_dim: 8, num_heads: 2, pos_embed: perceptron}"
)
SWIN = "SwinUNETR: {img_size: [64, 64, 64], in_channels: 1, out_channels: 2, feature_size: 12}"
PLUS = "BasicUNetPlusPlus: {features: [2, 2, 2, 2, 2, 2], deep_supervision: %s}"
SIGMOID = (  # as a refusal advises it
    "postprocessing: "
    "[Activationsd: {sigmoid: true}, Invertd: {nearest_interp: false}, AsDiscreted: {threshold: 0.5}]"
)


def written(folder, *lines, network=None, state=None, channels=1, classes=3):
    conv = f"torch.nn.Conv3d: {{in_channels: {channels}, out_channels: {classes}, kernel_size: 1}}"
    torch.save(state or torch.nn.Conv3d(channels, classes, 1).state_dict(), folder / "w.pt")
    head = [f"network: {{{network or conv}}}", "weights: w.pt"]
    (folder / "m.yaml").write_text("\n".join([*head, *lines]))
    return folder / "m.yaml"


def described(file):
    return find_source(str(file), None).describe("n", False, None, print)[0]


def loaded(file, trust=False):
    """Its network, and what `add` would say of it."""
    trained = find_source(str(file), None, trust).load()
    return trained.networks[0], "\n".join(trained.changes)


def steps(*listed, under="transforms"):
    return f"{under}: [{', '.join(listed)}]"


def unetr():
    return nets.UNETR(1, 2, 32, 2, 12, 8, 2, proj_type="perceptron").eval()


def without(state, part):
    assert any(part in name for name in state)
    return {name: tensor for name, tensor in state.items() if part not in name}


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda state: without(state, "cross_attn"), "lacks vit.blocks.0.norm_cross_attn"),  # 1.3
        (lambda state: state | {"vit.blocks.3.cross_attn.to_q.weight": noise(2)}, "to_q"),  # 1.4
        (lambda state: state | {"vit.patch_embedding.cls_token": noise(2)}, "cls_token"),  # 0.8
    ],
)
def test_an_earlier_unetr_gives_its_own_scores(tmp_path, change, said):
    state = change((trained := unetr()).state_dict())
    both = {"best": state, "last": state}
    network, notes = loaded(written(tmp_path, WINDOW, network=UNETR, state=both))
    assert torch.equal(network(SAMPLE), trained(SAMPLE))
    assert said in notes and "pos_embed was taken as proj_type" in notes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda s: without(without(s, "cross_attn"), "blocks.4.norm2"), "lack vit.blocks.4.norm2"),
        (lambda s: without(s, "encoder1.layer.conv3"), "lack encoder1.layer.conv3"),
        (lambda s: without(s, "out.conv.conv.bias"), "lack out.conv.conv.bias"),
        (lambda s: s | {"encoder1.layer.conv1.conv.bias": noise(2)}, "network lacks encoder1"),
    ],
)
def test_a_layer_that_runs_must_be_on_both_sides(tmp_path, change, cause):
    with pytest.raises(MonaiTritonError, match=cause):
        loaded(written(tmp_path, WINDOW, network=UNETR, state=change(unetr().state_dict())))


@pytest.mark.parametrize("supervised", [True, False])
def test_the_heads_of_deep_supervision_may_be_on_either_side(tmp_path, supervised):
    sizes = {"spatial_dims": 3, "in_channels": 1, "out_channels": 2, "kernel_size": [3] * 4}
    sizes |= {"strides": [1, 2, 2, 2], "upsample_kernel_size": [2] * 3, "filters": [2] * 4}
    trained = nets.DynUNet(**sizes, deep_supervision=supervised).eval()
    text = f"DynUNet: {sizes | {'deep_supervision': not supervised}}"
    network, notes = loaded(written(tmp_path, WINDOW, network=text, state=trained.state_dict()))
    assert torch.equal(network(SAMPLE), trained(SAMPLE)) and "no mask depends on" in notes


def test_a_swin_unetr_with_an_img_size_merges_patches_as_it_was_trained_to(tmp_path):
    state = nets.SwinUNETR(1, 2, feature_size=12).state_dict()
    network, notes = loaded(written(tmp_path, "window: 64", network=SWIN, state=state))
    merging, x = network.swinViT.layers1[0].downsample, noise(1, 2, 2, 2, 12)
    cube = x[0]
    as_in_1_4 = [cube[0, 0, 0], cube[1, 0, 0], cube[0, 1, 0], cube[0, 0, 1]]
    as_in_1_4 += [cube[1, 0, 1], cube[0, 1, 0], cube[0, 0, 1], cube[1, 1, 1]]
    expected = merging.reduction(merging.norm(torch.cat(as_in_1_4)))
    assert torch.allclose(merging(x).flatten(), expected, atol=1e-6) and "img_size" in notes
    assert not torch.allclose(PatchMerging.forward(merging, x).flatten(), expected, atol=1e-2)


def test_dimensions_are_spatial_dims_unless_the_two_differ(tmp_path):
    state = nets.UNet(2, 1, 2, (2, 2), (2,)).state_dict()
    text = (
        "Unet: {dimensions: 2, in_channels: 1, out_channels: 2, channels: [2, 2], strides: [2]%s}"
    )
    assert described(written(tmp_path, network=text % "", state=state)).input.spatial_dims == 2
    with pytest.raises(MonaiTritonError, match=r"line 1: .*now called spatial_dims"):
        described(written(tmp_path, network=text % ", spatial_dims: 3", state=state))


SPACING = "Spacingd: {pixdim: [2, 2, 3], %s}"
PLAIN = SPACING % "mode: bilinear"
PADDED = "SpatialPadd: {spatial_size: [8, 8, 8], %s}"


@pytest.mark.parametrize(
    ("copied", "meant"),
    [
        (["AddChanneld: {keys: [image, label]}", PLAIN], [PLAIN]),
        (["AddChannel", "AsChannelFirstd", "ToTensord", PLAIN], [PLAIN]),
        ([SPACING % "mode: bilinear, meta_key_postfix: meta_dict"], [PLAIN]),
        ([SPACING % "keys: [image, label_path], mode: [bilinear, nearest]"], [PLAIN]),
        ([SPACING % "keys: [liver, t2], mode: [nearest, bilinear]"], [PLAIN]),
        ([SPACING % "keys: [t2, ct_mask, vessels], mode: [bilinear, nearest, nearest]"], [PLAIN]),
        ([SPACING % "keys: [Keys.LABEL, Keys.IMAGE], mode: [nearest, bilinear]"], [PLAIN]),
        ([SPACING % "keys: [organ, img], mode: bilinear"], [PLAIN]),
        (
            [SPACING % "keys: [image, label], mode: [nearest, bilinear]"],
            [SPACING % "mode: nearest"],
        ),
        ([SPACING % "keys: image, mode: [bilinear, nearest]"], [PLAIN]),
        ([SPACING % "mode: [bilinear, nearest]"], [PLAIN]),
        ([SPACING % "mode: [nearest, bilinear]"], [PLAIN]),
        ([SPACING % "mode: [0, 3]"], [SPACING % "mode: 3"]),
        (
            [SPACING % "mode: [nearest, bilinear], align_corners: [null, true]"],
            [SPACING % "mode: bilinear, align_corners: true"],
        ),
        ([PADDED % "mode: [edge, constant]"], [PADDED % "mode: edge"]),
        (
            [PADDED % "mode: [constant, edge]", SPACING % "mode: [nearest, bilinear]"],
            [PADDED % "mode: edge", PLAIN],
        ),
        (["CastToTyped: {dtype: [np.uint8, np.float32]}", PLAIN], [PLAIN]),
        (
            ["Orientationd: {keys: [a, b], axcodes: RAS}", "ScaleIntensityd: {keys: b}"],
            ["Orientationd: {axcodes: RAS}", "ScaleIntensityd"],
        ),
        (
            ["Flipd: {keys: [image, label], spatial_axis: [0, 2]}"],
            ["Flipd: {spatial_axis: [0, 2]}"],
        ),
    ],
)
def test_transforms_from_a_script_are_the_images(tmp_path, copied, meant):
    expected = described(written(tmp_path, steps(*meant)))
    assert described(written(tmp_path, steps(*copied))) == expected and expected.preprocessing


@pytest.mark.parametrize(
    ("copied", "meant"),
    [
        ("threshold_values: true", "threshold: 0.5"),
        ("threshold_values: true, logit_thresh: 0.3", "threshold: 0.3"),
        ("argmax: true, to_onehot: true, n_classes: 3", "argmax: true, to_onehot: 3"),
        ("argmax: true, to_onehot: false, threshold_values: false", "argmax: true"),
        ("keys: [organ, y_pred], argmax: [false, true]", "argmax: true"),
        ("argmax: [false, true], to_onehot: true, num_classes: 3", "argmax: true, to_onehot: 3"),
    ],
)
def test_as_discreted_from_a_script_is_the_predictions(tmp_path, copied, meant):
    found, expected = (
        described(written(tmp_path, steps(f"AsDiscreted: {{{given}}}", under="postprocessing")))
        for given in (copied, meant)
    )
    assert found == expected


@pytest.mark.parametrize(
    ("copied", "channels", "cause"),
    [
        ([SPACING % "keys: [t2, prior, label], mode: [bilinear, nearest, nearest]"], 2, "several"),
        ([SPACING % "keys: [t2, prior_mask, label]"], 2, "several"),
        ([SPACING % "mode: [bilinear, 3, nearest]"], 2, "mode differs between images"),
        ([SPACING % "keys: [image, label], mode: [3, 1, 0]"], 1, "mode has 3 values for 2 keys"),
        (["Flipd: {keys: [image, mask]}", "ConcatItemsd: {keys: [image, mask]}"], 2, "several"),
        (["Flipd: {keys: [image, organ]}", "FillHolesd: {keys: organ}"], 1, "only for the label"),
        (["CropForegroundd: {keys: [image, organ], source_key: organ}"], 1, "without a label"),
        (["CropForegroundd: {source_key: label_path}"], 1, "without a label"),
    ],
)
def test_what_is_not_for_the_whole_image_is_refused(tmp_path, copied, channels, cause):
    stacked = steps(SPACING % "keys: [image, label_path], mode: [bilinear, nearest]")
    assert described(written(tmp_path, stacked, channels=channels)).preprocessing
    with pytest.raises(MonaiTritonError, match=f"line 3: .*{cause}"):
        described(written(tmp_path, steps(*copied), channels=channels))


@pytest.mark.parametrize(
    "labels",
    [
        "{0: TC, 1: WT, 2: ET}",
        "{TC: 0, WT: 1, ET: 2}",
        "[TC, WT, ET]",
        "{1: TC, 2: WT, 3: ET}",
        "{0: non-enhancing tumour, 1: oedema, 2: enhancing tumour}",
        "{0: TC, 1: WT, 2: ET}\npostprocessing: [AsDiscreted: {argmax: true}]",
    ],
)
def test_a_structure_that_the_argmax_would_drop_is_refused(tmp_path, labels):
    with pytest.raises(MonaiTritonError, match=r"line 3: .*background.*sigmoid: true.*threshold"):
        described(written(tmp_path, f"labels: {labels}"))


@pytest.mark.parametrize("first", ["Back_Ground", "__background__", "BKG", "other", "no tumour"])
@pytest.mark.parametrize("form", ["{0: %s, 1: a, 2: b}", "[%s, a, b]"])
def test_a_background_has_many_names(tmp_path, form, first):
    spec = described(written(tmp_path, f"labels: {form % first}"))
    assert [(label.value, label.name) for label in spec.labels] == [(1, "a"), (2, "b")]


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["labels: {0: air, 1: WT, 2: ET}", SIGMOID], ["air", "WT", "ET"]),
        (["labels: [TC, WT, ET]", SIGMOID], ["TC", "WT", "ET"]),
        (["labels: [normal, TC, WT, ET]", SIGMOID], ["TC", "WT", "ET"]),
        (["labels: [air, bone]"], ["air", "bone"]),
    ],
)
def test_a_first_structure_that_is_kept_keeps_its_name(tmp_path, lines, expected):
    assert [label.name for label in described(written(tmp_path, *lines)).labels] == expected


def test_of_a_list_the_one_tensor_is_taken_and_of_several_none_is_guessed(tmp_path):
    trained = nets.BasicUNetPlusPlus(features=[2] * 6, deep_supervision=True).eval()
    state, heads = trained.state_dict(), trained(SAMPLE)
    for supervised, line, head in ((False, "", 3), (True, "output: -1", 3), (True, "output: 0", 0)):
        network, _ = loaded(written(tmp_path, WINDOW, line, network=PLUS % supervised, state=state))
        assert torch.equal(network(SAMPLE), heads[head])
    for line, cause in (("", "several tensors .* `output: 3`"), ("output: 4", "are 0, 1, 2, 3")):
        with pytest.raises(MonaiTritonError, match=cause):
            loaded(written(tmp_path, WINDOW, line, network=PLUS % True, state=state))


class Heads(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = torch.nn.Conv3d(1, 2, 1)
        self.conv.load_state_dict(
            {"weight": torch.tensor([0.0, 1]).view(2, 1, 1, 1, 1), "bias": torch.tensor([400.0, 0])}
        )

    def forward(self, x):
        scores = self.conv(x)
        return {"coarse": -scores[:, :, ::2, ::2, ::2], "seg": scores, "class": x.mean((2, 3, 4))}


def scripted(folder):
    torch.jit.script(Heads()).save(folder / "heads.ts")
    order = steps("Orientationd: {axcodes: RAS}")
    (folder / "m.yaml").write_text(f"network: heads.ts\nflips: [0]\n{WINDOW}\n{order}")
    return folder / "m.yaml"


def test_of_a_dictionary_the_scores_of_the_windows_size_are_taken(tmp_path):
    assert torch.equal(loaded(scripted(tmp_path))[0](SAMPLE), Heads()(SAMPLE)["seg"])


def test_add_says_what_it_changed_without_a_proof_too(tmp_path):
    said, copied = [], steps("AddChanneld", SPACING % "mode: [bilinear, nearest]")
    add(str(written(tmp_path, copied)), tmp_path / "models", AddOptions(check=False), said.append)
    notes = [line for line in said if line.startswith("Note: ")]
    assert len(notes) == 2 and "AddChanneld" in notes[0] and "bilinear" in notes[1]


@pytest.mark.slow
def test_a_scripts_last_step_and_its_devices_do_not_stop_the_proof(tmp_path):
    said, window = [], "window: {roi_size: 32, sw_device: cuda:7, device: device}"
    copied = steps(PLAIN, "EnsureTyped: {device: device}", "ToTensord: {keys: [image, label]}")
    add(str(written(tmp_path, copied, window)), tmp_path / "models", AddOptions(), said.append)
    assert any("with MONAI's own transforms" in line for line in said)


def earlier_bundle(folder):
    network = {name.replace("spatial_dims", "dimensions"): v for name, v in TINY_UNET.items()}
    pre = [image("Orientationd", axcodes="RAS", meta_key_postfix="meta_dict")]
    write_bundle(folder, pre, [pred("AsDiscreted", threshold_values=True)], network=network)
    (folder / "models").mkdir()
    torch.save(
        nets.UNet(3, 1, 3, (4, 8), (2,), norm="batch").state_dict(), folder / "models/model.pt"
    )
    return with_workflow(folder)


def earlier_unetr(folder):
    return written(folder, WINDOW, network=UNETR, state=without(unetr().state_dict(), "cross_attn"))


def earlier_swin_unetr(folder):
    state = nets.SwinUNETR(1, 2, feature_size=12).state_dict()
    return written(folder, "window: 64", network=SWIN, state=state)


def plus_plus(folder):
    state = nets.BasicUNetPlusPlus(features=[2] * 6).state_dict()
    return written(folder, WINDOW, network=PLUS % False, state=state)


def test_a_bundle_is_brought_up_to_date_in_the_same_way(tmp_path):
    notes = loaded(bundle := earlier_bundle(tmp_path))[1]
    assert described(bundle).postprocessing[0]["threshold"] == 0.5
    assert all(old in notes for old in ("dimensions", "meta_key_postfix", "threshold_values"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "runtime"),
    [
        *((make, "torchscript") for make in (earlier_bundle, earlier_unetr, earlier_swin_unetr)),
        *((make, runtime) for make in (scripted, plus_plus) for runtime in ("torchscript", "onnx")),
    ],
)
def test_the_proof_holds_and_each_change_is_said_once(tmp_path, make, runtime):
    said = []
    add(str(make(tmp_path)), tmp_path / "served", AddOptions("m", runtime=runtime), said.append)
    proof = Proof.parse((tmp_path / "served/m/1/proof.json").read_text(), "")
    assert proof.is_conclusive and "fails here" not in str(proof.caveats)
    assert [said.count(f"Note: {caveat}.") for caveat in proof.caveats] == [1] * len(proof.caveats)
