"""Every task on the real server, from file to file beside TotalSegmentator, with seeded networks."""

import json
import sys
from dataclasses import dataclass
from pathlib import Path

import nibabel
import numpy as np
import pytest
import torch
from nibabel.orientations import axcodes2ornt, io_orientation, ornt_transform
from scipy.spatial.transform import Rotation

from benchmarks.nnunet import programs, seeded
from monai_triton import Client
from monai_triton.core.scan import Scan
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from monai_triton_server.engine.segment import ScanRequest, Segmenter
from monai_triton_server.plan.compiler import compile_plan
from monai_triton_server.sources.totalsegmentator.tasks import TASKS
from tests.server.sources.oracles import labels_in, theirs
from tests.server.sources.test_nnunet import described
from tests.support import codes, serving

ORDERS = ("RAS", "LPS", "PSL", "SLA", "LAI")
PATCH, FEATURES = (32, 32, 32), (8, 8)


@dataclass(frozen=True)
class Case:
    task: str
    order: str = "LPS"
    oblique: bool = False
    variant: str = ""  # `empty`: the scan lacks the organ. `no_L5`: the network never gives that

    @property
    def name(self):
        return f"{self.task}-{self.variant}".rstrip("-")

    @property
    def model(self):
        return self.name if self.variant == "no_L5" else self.task

    @property
    def weights(self):
        return "other_weights" if self.variant == "no_L5" else "weights"


def small_scan(case):
    """A whole phantom in 8 cm, with fractional values, and in one corner the organ to crop to."""
    shape, spacing_mm = (74, 78, 46), (1.1, 1.0, 1.6)
    voxels = make_phantom(0, shape, centred_affine(shape, np.multiply(spacing_mm, 4.5))).voxels
    voxels = voxels + np.random.default_rng(0).random(shape, np.float32)
    task, scan = TASKS[case.task], Scan(voxels, affine := centred_affine(shape, spacing_mm))
    if task.modality == "MR":
        scan = Scan(np.abs(voxels + 1000) / 4, affine)
    crops = [own.crop for own in task.chain if own.crop]
    if case.variant != "empty" and (crops or task.flags[2:]):
        wanted = crops[-1].labels if crops else ()
        finds = [name for name in seeded.BLOB_LABELS if name in wanted] or ["liver"]
        scan = seeded.with_blob(scan, finds, (10, 9, 11), (0.17, 0.8, 0.2))
    if case.oblique:
        affine[:3] = Rotation.from_euler("xz", (9, -14), degrees=True).as_matrix() @ affine[:3]
    image = nibabel.Nifti1Image(scan.voxels.astype(np.float32), affine)
    return image.as_reoriented(ornt_transform(io_orientation(affine), axcodes2ornt(case.order)))


def never_give(weights, task, label):
    (file,) = (weights / next(iter(task.parts))).glob("*/fold_0/*.pth")
    checkpoint = torch.load(file, weights_only=False)
    checkpoint["network_weights"]["decoder.seg_layers.0.bias"][task.labels.index(label) + 1] = -100
    torch.save(checkpoint, file)


IN_CI = (
    Case("trunk_cavities", "PSL", oblique=True),  # plain
    Case("liver_segments", "PSL"),  # cropped
    Case("liver_segments", variant="empty"),
    Case("lung_vessels"),  # a robust crop
    Case("headneck_muscles", "LAI"),  # several parts
    Case("teeth", "SLA"),  # three stages
    Case("body", "PSL"),
    Case("vertebrae_pp", "LAI", variant="no_L5"),  # counted downwards
    Case("vertebrae_pp_refined", "PSL"),  # counted upwards
    Case("heartchambers_highres", "SLA", oblique=True),  # resampled by nnU-Net alone, and confined
)
OTHERS = (
    Case("teeth", variant="empty"),  # so its middle stage takes the whole scan
    Case("abdominal_muscles", variant="empty"),
    # On an oblique scan, the last digit of a spacing decides how far TotalSegmentator grows vertebrae.
    *(
        Case(name, ORDERS[number % 5], oblique=number % 3 == 1 and name != "vertebrae_pp")
        for number, name in enumerate(TASKS)
        if name not in {case.name for case in IN_CI}
    ),
)
LONG = [pytest.mark.slow, pytest.mark.long]
CASES = [
    *(pytest.param(case, id=case.name, marks=pytest.mark.ci) for case in IN_CI),
    *(pytest.param(case, id=case.name, marks=LONG) for case in OTHERS),
]


@pytest.fixture(scope="module")
def work(request, tmp_path_factory):
    """One repository, and their masks, for the cases that this run has selected."""
    folder = tmp_path_factory.mktemp("tasks")
    items = (item for item in request.session.items if item.module is request.module)
    cases = [item.callspec.params["case"] for item in items]
    commands = []
    # A network that is a stage too has to be written as a rough one.
    for case in sorted(cases, key=lambda case: -len(TASKS[case.task].chain)):
        weights = folder / case.weights
        seeded.write_task(weights, case.task, PATCH, FEATURES, least_mm=1.3)
        if case.variant == "no_L5":
            never_give(weights, TASKS[case.task], "vertebrae_L5")
        nibabel.save(small_scan(case), scan := folder / f"{case.name}.nii")
        arguments = ["-i", str(scan), "-o", str(folder / f"{case.name}.theirs.nii.gz")]
        commands.append([str(weights), *arguments, *TASKS[case.task].flags])
        if not (folder / "models" / case.model).exists():
            options = AddOptions(case.model, weights=weights, check=False)
            add(case.task, folder / "models", options, print)
    driver = [sys.executable, Path(__file__).with_name("their_masks.py"), json.dumps(commands)]
    theirs(programs.totalsegmentator(folder / "link", folder, folder)._replace(arguments=driver))
    return folder


@pytest.fixture(scope="module")
def server(work):
    with serving(work / "models") as started:
        yield started


@pytest.mark.timeout(3000)
@pytest.mark.parametrize("case", CASES)
def test_a_task_gives_totalsegmentators_mask(case, work, server):
    task, file = TASKS[case.task], work / f"{case.name}.ours.nii.gz"
    with Client(server.grpc_url, model=case.model) as client:
        (result := client.segment(work / f"{case.name}.nii")).save(file)
    method = result.report["method"]
    assert (method["licence"], tuple(method["citations"])) == (task.licence, task.citations)
    found, expected = labels_in(file), labels_in(work / f"{case.name}.theirs.nii.gz")
    if case.variant == "empty" and case.task != "teeth":
        assert not expected.any() and not found.any()
        assert "organ_not_found" in codes(result.report)
        assert {label["volume_ml"] for label in result.report["labels"]} == {None}
        return
    labelled = np.count_nonzero(found) + np.count_nonzero(expected)
    dice = 2 * np.count_nonzero(found[found == expected]) / labelled
    each, shown = programs.dice_by_label(found, expected), len(np.unique(expected)) - 1
    print(f"{case.name}: Dice {dice:.5f}, and {each.min(initial=1):.5f} for the worst large label;")
    print(f"{shown} labels, {labelled // 2} voxels, of which {(found != expected).sum()} differ")
    assert dice >= 0.999 and each.min(initial=1) >= 0.995
    is_rough = any(task in other.chain[1:] for other in TASKS.values()) and task.flags[2:]
    is_spine = case.task.startswith("vertebrae_pp")
    assert labelled > 2000 and shown >= (
        1 if is_rough else 8 if is_spine else 0.6 * len(task.labels)
    )
    if task.crop and case.variant != "empty":
        sides = [np.ptp(places) + 1 for places in np.nonzero(expected)]
        assert np.prod(sides) < 0.6 * expected.size
        # An untrained network labels its whole crop, unless that is erased far from the organ.
        assert ("touches_crop" in codes(result.report)) != bool(task.confine)
    if task.cleanup and not is_rough:
        assert (without_cleanup(case, work) != expected).sum() > 1000
    if is_spine:  # there are fewer pieces than labels, so the count leaves one end of the spine out
        assert (1 in expected, 24 in expected) == (case.variant == "no_L5", not case.variant)


def without_cleanup(case, work):
    spec, networks, _ = described(case.task, work, weights=work / case.weights)
    image = nibabel.load(work / f"{case.name}.nii")
    request = ScanRequest(torch.tensor(image.get_fdata(dtype=np.float32))[None], image.affine)
    plan = compile_plan(spec.model_copy(update={"cleanup": ()}))
    return Segmenter(plan, torch.device("cpu"))(request, networks).mask[0].numpy()
