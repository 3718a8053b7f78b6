"""Each row of the table of tasks, against TotalSegmentator's own tables."""

import re
import runpy

import numpy as np
import pytest

from benchmarks.nnunet import programs
from monai_triton_server.sources.totalsegmentator.tasks import TASKS
from tests.server.sources.oracles import require_oracles
from tests.support import ROOT


@pytest.fixture(scope="module")
def tables():
    require_oracles()
    files = (f"totalsegmentator/{name}.py" for name in ("map_to_binary", "map_tasks_config"))
    return {k: v for file in files for k, v in runpy.run_path(programs.ORACLES / file).items()}


def test_every_task_and_form_with_published_weights_is_there(tables):
    flags = {"fast": ("--fast",), "fastest": ("--fastest",), "default": ()}
    theirs = {
        ("--task", name, *flags[mode])
        for name, config in tables["TASK_CONFIGS"].items()
        for mode in config.get("sub_modes", ["default"])
        if not name.endswith("test")
    }
    assert sorted(task.flags for task in TASKS.values()) == sorted(theirs)


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_row_is_as_in_totalsegmentators_tables(task, tables):
    _, name, *form = task.flags
    own = tables["DEFAULT_CONFIG"] | tables["TASK_CONFIGS"][name]
    own |= own.get("sub_modes", {}).get(form[0][2:] if form else "default", {})
    numbers = np.atleast_1d(own["task_id"])
    weights = [tables["TASK_ID_WEIGHTS_CONFIGS"][number] for number in numbers]
    assert [(w["foldername"], w.get("version")) for w in weights] == [
        (dataset, task.release) for dataset in task.parts
    ]
    assert (task.release is None) == own["commercial"] == (name in tables["commercial_models"])
    assert (task.trainer, task.configuration) == (own["trainer"], own["model"])
    assert task.folds == (own["folds"] and tuple(map(str, own["folds"])))
    assert task.spacing_mm == (own["resample"] and tuple(np.broadcast_to(own["resample"], 3)))
    assert (task.modality == "MR") == (name.endswith("_mr") or name == "brain_aneurysm")

    assert dict(enumerate(task.labels, 1)) == tables["class_map"][name]
    dropped = list(tables["class_map"].get(f"{name}_auxiliary", ()))
    assert dropped == [len(task.labels) + 1 + n for n in range(task.dropped)]
    if len(numbers) > 1:
        parts, part_of = {
            "total": ("class_map_5_parts", "ct"),
            "total_v3": ("class_map_5_parts_total_v3", "ct_v3"),
            "total_mr": ("class_map_parts_mr", "mr"),
        }.get(name, (f"class_map_parts_{name}", name))
        names = [tables[parts][tables[f"map_taskid_to_partname_{part_of}"][n]] for n in numbers]
        assert names == [dict(enumerate(labels, 1)) for labels in task.parts.values()]

    assert sorted(task.crop.labels if task.crop else ()) == sorted(own["crop"] or ())
    if own["crop_model"]:
        assert (task.crop.task, [task.crop.margin_mm] * 3) == (own["crop_model"], own["crop_addon"])
    elif own["crop"]:  # as its python_api.py chooses
        rough = "total_3mm" if own["robust_crop"] else "total_6mm"
        rough = "total_mr_3mm" if name.endswith("_mr") else rough
        rough = "body_6mm" if "body_trunc" in own["crop"] else rough
        assert (task.crop.task, task.crop.margin_mm) == (rough, 20)
    if own["remove_outside"]:
        outside = (task.crop.task, tuple(own["remove_outside"]), own["remove_outside_dilation"])
        assert (task.confine.task, task.confine.labels, task.confine.margin_mm) == outside
    else:
        assert bool(task.confine) == (name == "vertebrae_pp_refined")


def documented(task):
    crop = ""
    if task.crop:
        labels = task.crop.labels
        names = "the lungs" if "lung" in labels[0] else ", ".join(f"`{name}`" for name in labels)
        crop = f"{names}, by `{task.crop.task}`"
    licence = (
        "" if task.licence == "Apache-2.0" or not task.release else f". Licence: {task.licence}"
    )
    cells = f"`{task.name}`", task.modality, len(task.labels), task.subject + licence, crop
    return f"| {' | '.join(map(str, cells))} |"


def test_the_manual_has_each_task_in_its_table():
    page = (ROOT / "docs/reference/totalsegmentator.md").read_text()
    for heading, is_open in (("### Open tasks", True), ("### Licensed tasks", False)):
        rows = re.findall(r"^\| `.*", page.split(heading)[1].split("\n#")[0], re.M)
        assert rows == [documented(t) for t in TASKS.values() if bool(t.release) == is_open]
