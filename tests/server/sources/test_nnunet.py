"""What `add` makes of nnU-Net's files as users have them, and what it refuses."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.nnunet import programs, seeded
from monai_triton import MonaiTritonError
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.engine import memory
from monai_triton_server.engine.rehearsal import rehearse
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.plan.stored import PipelineSpec, Proof
from monai_triton_server.sources import find_source
from monai_triton_server.sources.base import SourceOptions
from monai_triton_server.sources.nnunet import steps
from tests.server.sources.oracles import edit_json, require_oracles
from tests.support import run
from tests.support.engine import CPU, noise, segment, warned

CHECKPOINT = "fold_0/checkpoint_final.pth"


def small(root, patch=(16, 24, 16), dataset=None, **training):
    plans = seeded.plans(patch, (3, 2.5, 2)[-len(patch) :], features=(4, 8))
    return seeded.write_results(root, plans, dataset or seeded.dataset(2), **training)


@pytest.fixture
def model(tmp_path):
    return small(tmp_path / "résultats 1", folds=(0, 1, "all"), mirror_axes=(0, 1, 2))


def described(source, scratch, **selection):
    """The spec, the folds' networks, and what was said."""
    found, said = find_source(str(source), scratch), []
    found.select(SourceOptions(**selection), said.append)
    spec, _ = found.describe("network", False, None, said.append)
    return spec, found.load().networks, "\n".join(said)


def edit_checkpoint(model, change, name=CHECKPOINT):
    checkpoint = torch.load(model / name, weights_only=False)
    change(checkpoint)
    torch.save(checkpoint, model / name)


def edit_configuration(model, **changes):
    edit_json(
        model / "plans.json", lambda plans: plans["configurations"]["3d_fullres"].update(changes)
    )


def same(first, second):
    pairs = zip(first.state_dict().values(), second.state_dict().values(), strict=True)
    return all(torch.equal(a, b) for a, b in pairs)


def test_the_defaults_are_nnunets_and_each_option_has_its_price(model, tmp_path):
    spec, networks, said = described(model, tmp_path)
    assert (len(networks), spec.flips, spec.inferer["step"]) == (2, (0, 1, 2), 0.5)
    for price in (
        "--folds 0 takes 1/2",
        "--no-mirror takes 1/8",
        "8 of a median scan's 27 windows",
    ):
        assert price in said
    spec, (alone,), _ = described(model, tmp_path, folds=("1",), mirror=False, step=1)
    assert (spec.flips, spec.inferer["step"]) == ((), 1) and same(alone, networks[1])
    stored = PipelineSpec.parse(spec.dumps(), "")
    assert stored.format_version == 4 and stored.dumps() == spec.dumps()


def test_every_way_to_name_the_results_gives_the_same_model(model, tmp_path):
    spec, networks, _ = described(model, tmp_path)
    for name in ("plans.json", "dataset.json"):  # as an editor on Windows saves them
        (model / name).write_text((model / name).read_text(), "utf-8-sig", newline="\r\n")
    export = shutil.make_archive(tmp_path / "export", "zip", model.parents[1])
    with zipfile.ZipFile(export, "a") as archive:
        archive.writestr(f"__MACOSX/{model.parent.name}/{model.name}/fold_0/._plans.json", "")
    flat = shutil.make_archive(tmp_path / "flat", "zip", model)
    for source in (model.parent, model.parents[1], export, flat):
        found, own, _ = described(source, tmp_path)
        assert found == spec and all(map(same, own, networks))
    for source in (model / "fold_1", model / "fold_1/checkpoint_final.pth"):
        (alone,) = described(source, tmp_path)[1]
        assert same(alone, networks[1])


def test_old_names_stripped_checkpoints_and_compiled_weights_are_read(model, tmp_path):
    _, (expected,), _ = described(model, tmp_path, folds=("0",))

    def strip(checkpoint):
        weights = {f"_orig_mod.{k}": v for k, v in checkpoint["network_weights"].items()}
        checkpoint.clear()
        checkpoint["network_weights"] = weights

    edit_checkpoint(model, strip)
    old = {"modality": {"0": "CT"}, "labels": {"background": "0", "b": "2", "a": "1", "ignore": 3}}
    (model / "dataset.json").write_text(json.dumps(old))
    plans = model / "plans.json"
    plans.write_text(plans.read_text().replace("per_channel", "by_modality"))
    spec, (found,), _ = described(model, tmp_path, folds=("0",))
    assert same(found, expected) and spec.flips == () and spec.input.hounsfield
    assert [(label.value, label.name) for label in spec.labels] == [(1, "a"), (2, "b")]


def test_several_configurations_and_unfinished_folds_are_named(model, tmp_path):
    small(model.parents[1], (24, 16))
    with pytest.raises(MonaiTritonError, match="--configuration: 2d, 3d_fullres"):
        described(model.parent, tmp_path)
    assert described(model.parent, tmp_path, configuration="2d")[0].inferer["slice_axis"] == 0
    (model / CHECKPOINT).rename(model / "fold_0/checkpoint_best.pth")
    assert "fold_0 has no checkpoint_final.pth" in described(model, tmp_path)[2]
    with pytest.raises(MonaiTritonError, match="its folds are 1, all"):
        described(model, tmp_path, folds=("0", "1"))
    for fold in ("fold_1", "fold_all"):
        shutil.rmtree(model / fold)
    (model / "fold_0/._checkpoint_best.pth").touch()
    with pytest.raises(MonaiTritonError, match="--weights checkpoint_best"):
        described(model, tmp_path)
    assert len(described(model, tmp_path, weights=Path("checkpoint_best.pth"))[1]) == 1


def test_weights_are_a_name_or_lie_in_a_fold_which_may_be_a_link(model, tmp_path, monkeypatch):
    (expected,) = described(model, tmp_path, folds=("1",))[1]
    (model / "fold_1").rename(elsewhere := tmp_path / "scratch disk")
    (model / "fold_1").symlink_to(elsewhere)
    (found,) = described(model, tmp_path, weights=model / "fold_1/checkpoint_final.pth")[1]
    assert same(found, expected)
    monkeypatch.chdir(elsewhere)
    with pytest.raises(MonaiTritonError, match="is not in a fold of"):
        described(model, tmp_path, weights=Path("./checkpoint_final.pth"))


def test_a_renamed_folder_goes_by_its_checkpoint_or_by_the_option(model, tmp_path):
    model = model.rename(tmp_path / "mine")
    spec = described(model, tmp_path, configuration="3d_fullres", folds=("0",))[0]
    with pytest.raises(MonaiTritonError, match="holds 3d_fullres, and no 2d"):
        described(model, tmp_path, configuration="2d")
    edit_checkpoint(model, lambda checkpoint: checkpoint.pop("init_args"))
    assert described(model, tmp_path, configuration="3d_fullres", folds=("0",))[0] == spec


def test_keep_largest_follows_the_stored_post_processing(model, tmp_path):
    stored = {
        "postprocessing_fns": ["remove_all_but_largest_component_from_segmentation"],
        "postprocessing_kwargs": [{"labels_or_regions": [[2, 1], 2]}],
    }
    (model / "postprocessing.json").write_text(json.dumps(stored))
    (source := find_source(str(model), tmp_path)).select(SourceOptions(), print)
    plan = compile_plan(source.describe("network", True, None, print)[0])
    assert [op.values for op in plan.finish] == [(1, 2), (1,), (2,)]


def test_a_pickle_alone_is_read_and_not_run(model, tmp_path):
    (folder := model / "crossval_results_folds_0_1").mkdir()
    steps = [{"labels_or_regions": [np.int64(2), 1]}, {"labels_or_regions": (np.uint8(2),)}]
    name = b"nnunetv2.postprocessing.remove_connected_components\n"
    name += b"remove_all_but_largest_component_from_segmentation"
    content = pickle.dumps(([len, len], steps), 2).replace(b"__builtin__\nlen", name)
    (folder / "postprocessing.pkl").write_bytes(content)
    plan = compile_plan(described(model, tmp_path)[0])
    assert plan.keep_largest and [op.values for op in plan.finish] == [(1, 2), (2,)]
    (folder / "postprocessing.pkl").write_bytes(pickle.dumps(([], [])))
    assert not described(model, tmp_path)[0].keep_largest
    (folder / "postprocessing.pkl").write_bytes(pickle.dumps(([Marks(tmp_path / "ran")], [{}])))
    with pytest.raises(MonaiTritonError, match=r"names numpy\S*savetxt, which is not run"):
        described(model, tmp_path)
    assert not (tmp_path / "ran").exists()


def test_channels_may_be_named_by_their_keys(tmp_path):
    plans = seeded.plans((16, 16, 16), (1, 1, 1), (4, 8), ["CTNormalization"] * 2)
    dataset = seeded.dataset(2) | {"channel_names": {"PET": "CT", "CT": "CT"}}
    spec, *_ = described(seeded.write_results(tmp_path, plans, dataset), tmp_path)
    assert spec.input.channels == ("PET", "CT") and not spec.input.hounsfield


ELEVEN = [f"b{100 * number}" for number in range(11)]
Z_SCORE, NO_NORM = "ZScoreNormalization", "NoNormalization"


@pytest.mark.parametrize(
    ("names", "schemes", "expected"),
    [
        ({"2": "T2", "1": "noNorm"}, [Z_SCORE, NO_NORM], ["T2", "noNorm"]),
        ({"1": "T2", "0": "noNorm"}, [Z_SCORE, NO_NORM], ["T2", "noNorm"]),
        ({"2": "T2", "1": "ADC"}, [Z_SCORE] * 2, ["T2", "ADC"]),
        ({"5": "CT", "0": "PET"}, ["CTNormalization", Z_SCORE], ["CT", "PET"]),
        ({"0": "T2", "1": "ADC"}, [NO_NORM, Z_SCORE], ["T2", "ADC"]),  # plans edited by hand
        (dict(enumerate(ELEVEN)), [Z_SCORE] * 11, ELEVEN),
        (dict(sorted(enumerate(ELEVEN), key=lambda pair: str(pair[0]))), [Z_SCORE] * 11, ELEVEN),
    ],
)
def test_a_channels_name_goes_with_its_file_and_normalisation(tmp_path, names, schemes, expected):
    plans = seeded.plans((16, 16, 16), (1, 1, 1), (4, 8), schemes)
    dataset = seeded.dataset(2) | {"channel_names": names}
    spec, _, said = described(seeded.write_results(tmp_path, plans, dataset), tmp_path)
    assert list(spec.input.channels) == expected and f"{expected[1]} (_0001)" in said
    assert spec.input.hounsfield == (expected[0] == "CT")


def test_the_rehearsal_of_a_2d_model_with_fine_pixels_is_small(tmp_path, monkeypatch):
    plans = seeded.plans((16, 16), (0.02, 0.02), features=(4, 8))
    spec, *_ = described(seeded.write_results(tmp_path, plans, seeded.dataset(2)), tmp_path)
    monkeypatch.setattr(memory, "usable_memory", lambda: 2**24)
    low, high = rehearse(compile_plan(spec), CPU)
    assert low < 0 < high


def test_a_variance_that_half_precision_cannot_hold_keeps_the_network_in_full(tmp_path):
    def widen(checkpoint):
        weights = checkpoint["network_weights"]
        weights["encoder.stages.0.0.convs.0.norm.running_var"].fill_(1e6)

    edit_checkpoint(model := small(tmp_path, trainer="nnUNetTrainerBN"), widen)
    add(str(model), tmp_path / "models", AddOptions("m", check=False), print)
    assert json.loads((tmp_path / "models/m/1/export.json").read_text())["half_on_gpu"] is False


def test_a_zip_with_backslashes_is_named(model, tmp_path):
    with zipfile.ZipFile(tmp_path / "windows.zip", "w") as archive:
        archive.write(model / "plans.json", f"{model.name}\\plans.json")
    with pytest.raises(MonaiTritonError, match="backslashes"):
        described(tmp_path / "windows.zip", tmp_path)


@pytest.mark.parametrize("sides", [2, 3])
def test_plans_in_microns_are_warned_of(tmp_path, sides):
    plans = seeded.plans([16] * sides, [100] * sides, features=(4, 8))
    plans["original_median_spacing_after_transp"] = [100] * 3
    spec, (network,), _ = described(
        seeded.write_results(tmp_path, plans, seeded.dataset(2)), tmp_path
    )
    for mm, doubted in ((0.09, True), (11, False)):
        result = segment(spec, noise(20, 20, 20), np.diag([mm, mm, mm, 1]), network)
        assert ("implausible_spacing" in warned(result)) == doubted


def test_a_region_is_named_for_what_the_later_ones_leave(tmp_path):
    labels = {"background": 0, "kidney": [1, 2, 3], "mass": [2, 3], "tumour": 2, "vein": 4}
    dataset = seeded.dataset(0) | {"labels": labels, "regions_class_order": [1, 3, 2, 4]}
    spec, *_ = described(small(tmp_path, dataset=dataset), tmp_path)
    names = ["kidney outside mass and tumour", "tumour", "mass outside tumour", "vein"]
    assert [label.name for label in spec.labels] == names


def architecture(model, name=None, **arguments):
    def change(plans):
        own = plans["configurations"]["3d_fullres"]["architecture"]
        own["arch_kwargs"] |= arguments
        own["network_class_name"] = name or own["network_class_name"]

    edit_json(model / "plans.json", change)


def with_another_head(checkpoint):
    checkpoint["trainer_name"] = "OrganTrainer"
    checkpoint["network_weights"]["decoder.organs.weight"] = torch.zeros(3)


REFUSED = {
    "OrganTrainer builds a network of its own": lambda m: edit_checkpoint(m, with_another_head),
    "nnUNet_Primus_M_Trainer builds": lambda m: edit_checkpoint(
        m, lambda checkpoint: checkpoint.update(trainer_name="nnUNet_Primus_M_Trainer")
    ),
    "the network my.Net cannot": lambda m: architecture(m, "my.Net"),
    "the class pathlib.Path": lambda m: architecture(m, nonlin="pathlib.Path"),
    "the normalisation Mine": lambda m: edit_configuration(m, normalization_schemes=["Mine"]),
    "preprocessor_name.*not Mine": lambda m: edit_configuration(m, preprocessor_name="Mine"),
    "resampling by mine": lambda m: edit_configuration(m, resampling_fn_data="mine"),
    "order_z 3": lambda m: edit_configuration(m, resampling_fn_data_kwargs={"order_z": 3}),
    "patch_size": lambda m: edit_configuration(m, patch_size=[15, 24, 16]),
    "no configuration 3d_fullres from 3d_fullres": lambda m: edit_configuration(
        m, inherits_from="3d_fullres"
    ),
    "this training's": lambda m: (m / "dataset.json").write_text(json.dumps(seeded.dataset(3))),
    "dataset.json in .* cannot be read: FileNotFound": lambda m: (m / "dataset.json").unlink(),
    "plans.json in .* cannot be read": lambda m: (m / "plans.json").write_text("{"),
    "checkpoint_final.pth cannot be read": lambda m: (m / CHECKPOINT).write_bytes(b"version https"),
    "nnUNetTrainer on 3d_fullres with mirroring .0., and fold_0 of": lambda m: edit_checkpoint(
        shutil.copytree(m / "fold_0", m / "fold_1"),
        lambda checkpoint: checkpoint.update(inference_allowed_mirroring_axes=(0,)),
        "checkpoint_final.pth",
    ),
    "nnU-Net v1": lambda m: (m / "plans.json").rename(m / "plans.pkl"),
    "not dilate": lambda m: (m / "postprocessing.json").write_text(
        json.dumps({"postprocessing_fns": ["dilate"], "postprocessing_kwargs": []})
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_served_is_refused_by_name(tmp_path, cause):
    REFUSED[cause](model := small(tmp_path / "results"))
    with pytest.raises(MonaiTritonError, match=cause):
        add(str(model), tmp_path / "models", AddOptions(check=False), print)
    assert not list(tmp_path.glob("models/*/config.pbtxt"))


def test_nnunets_options_are_refused_for_other_models(tmp_path):
    with pytest.raises(MonaiTritonError, match="are for nnU-Net's models"):
        add("demo", tmp_path, AddOptions(mirror=False), print)


class Marks:
    """Unpickling it in the usual way writes a file."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return np.savetxt, (str(self.file), [0])


def test_without_nnunet_your_own_trainer_needs_your_word_and_no_pickle_runs(tmp_path, capsys):
    model = small(tmp_path / "results", trainer="nnUNetTrainerMine")
    edit_checkpoint(model, lambda checkpoint: checkpoint.update(logging=Marks(tmp_path / "ran")))
    for check in (True, False):
        with pytest.raises(MonaiTritonError, match=r"nnUNetTrainerMine is not .* --same-network"):
            add(str(model), tmp_path / "models", AddOptions(check=check), print)
    assert not list(tmp_path.glob("models/*/config.pbtxt"))
    name = add(str(model), tmp_path / "models", AddOptions(same_network=True), print)
    said = capsys.readouterr().out
    assert "not proved against its makers' code, since nnunetv2 is not installed" in said
    assert name == "Dataset001_Seeded_3d_fullres" and not (tmp_path / "ran").exists()
    assert not (tmp_path / "models" / name / "1/proof.json").exists()


@pytest.fixture
def installed(monkeypatch):
    require_oracles()
    monkeypatch.syspath_prepend(programs.ORACLES)


@pytest.mark.slow
def test_the_command_proves_against_nnunet_which_gets_no_pickle(tmp_path):
    require_oracles()
    model = small(
        tmp_path / "results", folds=(0, 1, 2), mirror_axes=(0, 2), trainer="nnUNetTrainerMine"
    )
    edit_checkpoint(model, lambda checkpoint: checkpoint.update(logging=Marks(tmp_path / "ran")))
    flags = ("--repository", tmp_path / "models", "--name", "m", "--folds", "0,2", "--step", "0.7")
    command, env = ("monai-triton-server", "add", model, *flags), programs.environment(tmp_path)
    assert "--same-network" in run(*command, env=env, status=1).stderr
    said = run(*command, "--same-network", env=env).stdout
    proof = Proof.parse((tmp_path / "models/m/1/proof.json").read_text(), "")
    assert (proof.proved, proof.against, proof.labels_compared) == ("mask", "nnU-Net 2.8.1", 2)
    assert "it lacks nnUNetTrainerMine" in said and not proof.is_conclusive
    assert not (tmp_path / "ran").exists()


TRAINERS = """
from torch import nn
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

class Longer(nnUNetTrainer):
    pass

class WithGelu(nnUNetTrainer):
    @staticmethod
    def build_network_architecture(plans_manager, *arguments, **named):
        built = nnUNetTrainer.build_network_architecture(plans_manager, *arguments, **named)
        for block in list(built.modules()):
            if hasattr(block, "all_modules") and hasattr(block, "nonlin"):
                block.all_modules[-1] = nn.GELU()
        return built
"""


@pytest.mark.slow
def test_your_own_trainer_is_proved_by_its_own_class(installed, tmp_path, monkeypatch):
    (tmp_path / "trainers").mkdir()
    (tmp_path / "trainers/mine.py").write_text(TRAINERS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("nnUNet_extTrainer", "trainers")
    add(str(small(tmp_path, trainer="Longer")), tmp_path / "models", AddOptions("m"), print)
    assert Proof.parse((tmp_path / "models/m/1/proof.json").read_text(), "").is_conclusive
    other = small(tmp_path, trainer="WithGelu")
    with pytest.raises(MonaiTritonError, match="disagrees with nnU-Net"):
        add(str(other), tmp_path / "models", AddOptions("n", same_network=True), print)


@pytest.mark.slow
@pytest.mark.parametrize("reader", ["SimpleITKIO", "NaturalImage2DIO"])
def test_a_costly_2d_model_is_proved_with_one_fold(installed, tmp_path, monkeypatch, reader):
    monkeypatch.setattr("monai_triton_server.sources.nnunet.reference._MOST_FLOPS", 1)
    plans = seeded.plans((48, 32), (1, 1), schemes=["ZScoreNormalization"], reader=reader)
    model = seeded.write_results(tmp_path, plans, seeded.dataset(2, ["MR"]), None, (0, 1), (0, 1))
    order = "LAS" if reader == "SimpleITKIO" else None
    add(str(model), tmp_path / "models", AddOptions("m", axis_order=order), print)
    proof = Proof.parse((tmp_path / "models/m/1/proof.json").read_text(), "")
    assert proof.proved == "mask" and proof.score_error < 1e-3 and "only fold 0" in proof.caveats[0]


@pytest.mark.slow
def test_the_proof_refuses_a_wrong_step(installed, tmp_path, monkeypatch):
    monkeypatch.setattr(steps.NnunetSteps, "flips", lambda *_: [1])
    with pytest.raises(MonaiTritonError, match="disagrees with nnU-Net"):
        add(str(small(tmp_path, mirror_axes=(0,))), tmp_path / "models", AddOptions("m"), print)
    assert not (tmp_path / "models/m").exists()


@pytest.mark.slow
def test_plans_that_name_the_preset_res_enc_l_are_served_and_proved(tmp_path, monkeypatch):
    require_oracles()
    monkeypatch.syspath_prepend(programs.ORACLES)
    plans = seeded.plans((64, 32, 32), (2, 2, 2))
    preset = {"network_class_name": "ResEncL", "arch_kwargs": None, "_kw_requires_import": None}
    plans["configurations"]["3d_fullres"]["architecture"] = preset
    model = seeded.write_results(tmp_path, plans, seeded.dataset(2), trainer="PretrainedTrainer")
    add(str(model), tmp_path / "models", AddOptions("m"), print)
    assert Proof.parse((tmp_path / "models/m/1/proof.json").read_text(), "").proved == "mask"
