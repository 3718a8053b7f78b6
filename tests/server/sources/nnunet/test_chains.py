"""What `add` makes of a cascade and of nnU-Net's choice of the best, and what it refuses."""

import json
import shutil
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch

from monai_triton import MonaiTritonError, ScanError
from monai_triton.core.contract import Limits
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.adding.draft import Draft, DraftStage
from monai_triton_server.engine.observer import CancelledError
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.estimate import needed_bytes
from monai_triton_server.plan.grid import Grid
from monai_triton_server.plan.stored import StoredStage
from monai_triton_server.sources import find_source
from tests.server.sources.nnunet.datasets import (
    CASCADE,
    FLAT,
    FULL,
    LOW,
    Dataset,
    choose,
    named,
    pickled,
)
from tests.server.sources.oracles import edit_json
from tests.server.sources.test_nnunet import edit_checkpoint
from tests.server.sources.test_nnunet_parity import REGIONS
from tests.support.engine import CPU, Follower, noise

ALL = (FLAT, FULL, LOW, CASCADE)
INFORMATION = "inference_information.json"
TRAINING = {own: {"folds": (0, 1, 2), "mirror_axes": (0,)} for own in ALL}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    return Dataset(training=TRAINING).write(tmp_path_factory.mktemp("results"), *ALL)


@pytest.fixture
def dataset(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "résultats/renamed")


class Drafted:
    """A source's chain as `add` would store it, with the networks as they are, and what was said."""

    def __init__(self, path, scratch, **options):
        self.lines, self.options = [], AddOptions(**options)
        source = find_source(str(path), scratch)
        source.select(self.options, self.lines.append)
        self.draft, self.networks = self._drafted(source, self.options)
        self.spec, self.plan, self.said = self.draft.spec, self.draft.plan, "\n".join(self.lines)
        self.title, self.weights = self.draft.trained.about.title, self.draft.weights

    def _drafted(self, source, options):
        stages, networks = [], []
        for stage in source.stages():
            own, theirs = self._drafted(stage.source, AddOptions())
            stored = StoredStage(name=stage.source.name, use=stage.use, pipeline=own.spec)
            stages, networks = [*stages, DraftStage(stored, own.weights)], networks + theirs
        draft = Draft(source, source.name, stages, None, options, self.lines.append)
        return draft, [*draft.trained.networks, *networks]

    @property
    def folds(self):
        return [spec.network.folds for spec in self.spec.chain]

    @property
    def unions(self):
        return [[op.values for op in plan.finish if op.together] for plan in self.plan.chain]

    def segment(self, observer=None, **request):
        scan = ScanRequest(
            noise(1, 20, 22, 18, low=-900, high=200), np.diag([2, 2, 3, 1]), **request
        )
        return Segmenter(self.plan, CPU)(scan, self.networks, observer)


def test_every_way_to_name_a_cascade_finds_its_first_stage(dataset, tmp_path):
    for own, unions in ((LOW, [1]), (CASCADE, [2])):
        choose(dataset, [own], unions)
    choose(dataset, [FLAT])
    expected = Drafted(dataset, tmp_path, configuration=CASCADE)
    (stage,) = expected.spec.stages
    assert stage.use.channels == (1, 2, 3) and not stage.use.averaged
    assert expected.unions == [[(2,)], []] and expected.spec.input.channels == ("c0",)
    assert expected.title == (
        "an nnU-Net of Dataset001_Seeded (3d_cascade_fullres, nnUNetTrainer, folds 0, 1, 2; "
        "after 3d_lowres, nnUNetTrainer, folds 0, 1, 2)"
    )
    export = shutil.make_archive(tmp_path / "export", "zip", dataset.parent)
    mine = (dataset / named(CASCADE)).rename(dataset / "mine")
    for found in (Drafted(export, tmp_path, configuration=CASCADE), Drafted(mine, tmp_path)):
        assert (found.spec, found.weights) == (expected.spec, expected.weights)
    assert Drafted(mine / "fold_1", tmp_path).folds == [1, 1]


def test_the_options_are_for_every_member(dataset, tmp_path):
    choose(dataset, [CASCADE, FLAT], folds=(0, 1))
    assert Drafted(dataset, tmp_path).folds == [2, 2, 2]
    for file in dataset.glob("*/fold_2/*.pth"):
        file.rename(file.with_name("checkpoint_best.pth"))
    given = {"mirror": False, "step": 0.9, "weights": Path("checkpoint_best.pth")}
    found = Drafted(dataset, tmp_path, folds=("2",), **given)
    assert [(s.network.folds, s.flips, s.inferer["step"]) for s in found.spec.chain] == [
        (1, (), 0.9)
    ] * 3
    assert all(f"{named(own)}: each window takes" in found.said for own in (FLAT, LOW, CASCADE))


def test_a_first_stage_may_have_other_folds(dataset, tmp_path):
    shutil.rmtree(dataset / named(LOW) / "fold_0")
    found = Drafted(dataset, tmp_path, configuration=CASCADE, folds=("0",))
    assert found.folds == [1, 2] and "has no fold 0, so it runs 1, 2" in found.said
    assert Drafted(dataset, tmp_path, configuration=CASCADE).folds == [3, 2]


@pytest.mark.parametrize("home", [None, PureWindowsPath(r"D:\nnUNet_results\Dataset001_Seeded")])
def test_the_choice_is_served_with_the_winners_post_processing_alone(dataset, tmp_path, home):
    for own in (FULL, FLAT):
        choose(dataset, [own], [3], (0, 1), home)
    found = Drafted(dataset, tmp_path)
    assert (found.draft.source.name, found.folds) == ("Dataset001_Seeded_2d", [2])
    assert found.unions == [[(3,)]] and f"chose {named(FLAT)}, with fold(s) 0, 1" in found.said
    choose(dataset, [FULL, FLAT], [[1, 2], 1], (0, 1), home)
    export = shutil.make_archive(tmp_path / "export", "zip", dataset.parent)
    for path in (dataset, dataset.parent, export):
        found = Drafted(path, tmp_path)
        assert found.draft.source.name == "Dataset001_Seeded_ensemble_2d_3d_fullres"
        assert found.unions == [[(1, 2), (1,)], []] and found.spec.stages[0].use.averaged
    assert found.title.startswith("an ensemble of nnU-Nets of Dataset001_Seeded (2d, nnUNetTrainer")
    for path, options in ((dataset, {"configuration": FULL}), (dataset / named(FULL), {})):
        alone = Drafted(path, tmp_path, **options)
        assert (alone.folds, alone.unions) == ([3], [[(3,)]])


@pytest.mark.parametrize("chosen", [(LOW, CASCADE), (CASCADE, LOW)])
def test_a_first_stage_that_is_a_member_too_is_there_once(dataset, tmp_path, chosen):
    choose(dataset, chosen)
    (stage,) = Drafted(dataset, tmp_path).spec.stages
    assert stage.use.averaged and stage.use.channels and stage.name.endswith(LOW)


def test_one_configuration_is_the_same_model_whatever_was_chosen(trained, tmp_path):
    dataset = tmp_path / "exported"
    shutil.copytree(trained / named(FULL), dataset / named(FULL))
    expected = Drafted(dataset, tmp_path)
    choose(dataset, [FULL], folds=(0,))
    assert Drafted(dataset, tmp_path).spec == expected.spec
    choose(dataset, [FLAT, FULL])
    shutil.rmtree(dataset / "ensembles")  # as nnU-Net exports one member
    found = Drafted(dataset, tmp_path)
    assert found.spec == expected.spec and f"{named(FLAT)} is missing" in found.said


def edit_plans(dataset, configuration, entry=None, **changes):
    def change(plans):
        (plans["configurations"][entry] if entry else plans).update(changes)

    edit_json(dataset / named(configuration) / "plans.json", change)


def edit_winner(dataset, **changes):
    edit_json(dataset / INFORMATION, lambda c: c["best_model_or_ensemble"].update(changes))


def remove(dataset, *configurations):
    for own in configurations:
        shutil.rmtree(dataset / named(own))


def steps_of(dataset):
    return next(dataset.glob("ensembles/*/postprocessing.pkl"))


def checkpoint_of(dataset, configuration):
    return dataset / named(configuration) / "fold_0/checkpoint_final.pth"


REFUSED = {
    "but .*__2d is missing": lambda d: remove(d, FLAT),
    "but .*__3d_cascade_fullres is missing": lambda d: remove(d, FULL, LOW, CASCADE),
    "first stage is missing: put the folder .*__3d_lowres": lambda d: remove(d, LOW),
    "__2d has no fold_0": lambda d: shutil.rmtree(checkpoint_of(d, FLAT).parent),
    "__3d_lowres has no fold_0": lambda d: checkpoint_of(d, LOW).unlink(),
    "__3d_lowres: the weights .* cannot be read": lambda d: checkpoint_of(d, LOW).write_text("x"),
    "__2d holds 3d_fullres, and no 2d": lambda d: shutil.copy(
        checkpoint_of(d, FULL), checkpoint_of(d, FLAT)
    ),
    "ensemble___.*postprocessing.pkl, is missing": lambda d: steps_of(d).unlink(),
    "postprocessing.pkl in ensemble___.* cannot be": lambda d: steps_of(d).write_bytes(b""),
    "a label 7 that it lacks": lambda d: steps_of(d).write_bytes(pickled([7])),
    "is of another model": lambda d: edit_winner(
        d, postprocessing_file=f"/r/{named(FLAT)}/crossval_results_folds_0/postprocessing.pkl"
    ),
    "selected_model_or_models": lambda d: edit_winner(d, selected_model_or_models=[]),
    f"{INFORMATION} cannot be read": lambda d: (d / INFORMATION).write_text("{"),
    "__2d and .* their labels differ": lambda d: edit_json(
        d / named(FLAT) / "dataset.json", lambda c: c["labels"].update(label_1=2, label_2=1)
    ),
    "__3d_lowres and .* their readers differ": lambda d: edit_plans(
        d, LOW, image_reader_writer="NibabelIOWithReorient"
    ),
    "a stage before itself": lambda d: edit_plans(d, CASCADE, CASCADE, previous_stage=CASCADE),
    "first stage's mask by mine": lambda d: edit_plans(d, CASCADE, FULL, resampling_fn_seg="mine"),
    "labels.order": lambda d: edit_plans(
        d, CASCADE, FULL, resampling_fn_seg_kwargs={"is_seg": True, "order": 3}
    ),
    "Mine is not known .* --same-network": lambda d: edit_checkpoint(
        d / named(LOW), lambda checkpoint: checkpoint.update(trainer_name="Mine")
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_chain_that_cannot_be_served_whole_is_refused_by_name(dataset, tmp_path, cause):
    choose(dataset, [FLAT, CASCADE], [1])
    REFUSED[cause](dataset)
    with pytest.raises(MonaiTritonError, match=cause):
        add(str(dataset), tmp_path / "models", AddOptions(check=False, axis_order="LAS"), print)
    assert not list(tmp_path.glob("models/*/config.pbtxt"))


def test_an_unchanged_chain_is_up_to_date_and_a_new_first_stage_is_not(dataset, tmp_path, capsys):
    choose(dataset, [CASCADE])
    options = AddOptions("m", check=False, axis_order="LAS")
    for outcome in ("1 was added", "1 is up to date", "2 was added"):
        if outcome[0] == "2":
            shutil.copy(
                dataset / named(LOW) / "fold_1/checkpoint_final.pth", checkpoint_of(dataset, LOW)
            )
        add(str(dataset), tmp_path / "models", options, print)
        assert f"m version {outcome}" in capsys.readouterr().out
    stored = json.loads((tmp_path / "models/m/2/pipeline.json").read_text())
    assert stored["stages"][0]["pipeline"]["preprocessing"][0]["axcodes"] == "LAS"


def test_an_ensemble_tells_its_progress_and_can_be_cancelled_in_any_member(dataset, tmp_path):
    choose(dataset, [FLAT, CASCADE])
    found, whole = Drafted(dataset, tmp_path, mirror=False), Follower()
    found.segment(whole)
    shares = [done / total for done, total in whole.progress]
    assert shares == sorted(shares) and shares[-1] == 1
    for patience in (1, len(shares) - 1):
        with pytest.raises(CancelledError):
            found.segment(Follower(patience))


def test_an_ensemble_of_regions_refuses_probabilities(tmp_path):
    dataset = Dataset(dataset=REGIONS).write(tmp_path, FLAT, FULL)
    choose(dataset, [FLAT, FULL])
    with pytest.raises(ScanError, match="do not come from probabilities"):
        Drafted(dataset, tmp_path).segment(probabilities=True)


def test_the_estimate_holds_each_members_scores_and_no_channel_for_each_label(tmp_path):
    dataset = Dataset(labels=40).write(tmp_path, FLAT, FULL, LOW, CASCADE)
    grid, needed = Grid((300, 300, 300), np.diag([2.7, 2.4, 3.5, 1])), {}
    for chosen in ((FULL,), (CASCADE,), (FLAT, FULL)):
        choose(dataset, chosen)
        found = Drafted(dataset, tmp_path)
        needed[chosen] = needed_bytes(found.plan, grid) / 300**3
    assert 4 < needed[CASCADE,] - needed[FULL,] < 40
    assert needed[FLAT, FULL] - needed[FULL,] >= 2 * 41 * 2
    limits = replace(Limits(), max_memory_bytes=int((needed[FULL,] + 100) * 300**3))
    scan = ScanRequest(torch.zeros(()).expand(1, *grid.shape), grid.affine)
    with pytest.raises(ScanError, match="max_memory_bytes"):
        Segmenter(found.plan, CPU, limits)(scan, found.networks)
