"""TotalSegmentator's tasks: where their weights come from, how they are stored, and their proof."""

import functools
import http.server
import shutil
import threading
from dataclasses import replace
from pathlib import Path

import nibabel
import numpy as np
import pytest

from benchmarks.nnunet import programs, seeded
from monai_triton import Client, MonaiTritonError
from monai_triton.core.scan import Scan
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from monai_triton_server.plan.stored import Proof
from monai_triton_server.removing.removal import remove
from monai_triton_server.repository.survey import survey
from monai_triton_server.sources.totalsegmentator.tasks import TASKS
from tests.server.sources.oracles import nnunet_mask, require_oracles
from tests.server.sources.test_nnunet import described, same
from tests.server.sources.totalsegmentator.test_parity import Case, never_give, small_scan
from tests.support import dice, serving

PATCH, TINY = (32, 32, 32), (4, 8)
RELEASES = "monai_triton_server.sources.totalsegmentator.weights.RELEASES"


@pytest.fixture(autouse=True)
def own_folders(tmp_path, monkeypatch):
    monkeypatch.setenv("TOTALSEG_HOME_DIR", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("TOTALSEG_WEIGHTS_PATH", raising=False)


@pytest.fixture
def releases(tmp_path, monkeypatch):
    """A folder that stands for the makers' releases."""
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "host")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as host:
        threading.Thread(target=host.serve_forever, daemon=True).start()
        monkeypatch.setattr(RELEASES, f"http://127.0.0.1:{host.server_port}")
        yield tmp_path / "host"
        host.shutdown()


def test_weights_are_downloaded_once_or_taken_from_its_folder(releases, tmp_path):
    weights = seeded.write_task(tmp_path / "weights", "total_mr", PATCH)
    spec, networks, said = described("total_mr", tmp_path, weights=weights)
    assert "Wasserthal" in said and len(spec.parts) == 2 and spec.input.modality == "MR"
    with pytest.raises(MonaiTritonError, match=r"could not download .*Dataset850.*\n.*--weights"):
        described("total_mr", tmp_path)
    for name in TASKS["total_mr"].parts:
        file = shutil.make_archive(releases / "v2.5.0-weights" / name, "zip", weights, name)
    whole = (file := Path(file)).read_bytes()
    file.write_bytes(whole[:5000] + bytes(100) + whole[5100:])
    with pytest.raises(MonaiTritonError, match="not a whole zip"):
        described("total_mr", tmp_path)
    file.write_bytes(whole)
    results = [described("total_mr", tmp_path)]
    shutil.rmtree(releases)
    results.append(described("total_mr", tmp_path))
    shutil.rmtree(tmp_path / "cache")
    shutil.copytree(weights, tmp_path / "home/nnunet/results")
    results.append(described("total_mr", tmp_path))
    assert all(own == spec and all(map(same, nets, networks)) for own, nets, _ in results)
    with pytest.raises(MonaiTritonError, match="holds no Dataset852"):
        described("total_mr_3mm", tmp_path, weights=weights)


def test_a_licensed_task_is_never_downloaded_but_its_rough_network_is(releases, tmp_path):
    weights = seeded.write_task(tmp_path / "weights", "coronary_arteries", PATCH, TINY)
    (own,), (rough,) = (task.parts for task in TASKS["coronary_arteries"].chain)
    shutil.make_archive(releases / "v2.0.0-weights" / rough, "zip", weights, rough)
    shutil.rmtree(weights / rough)
    for given in (None, tmp_path):
        with pytest.raises(MonaiTritonError, match=f"needs a licence .* holds no {own}.*--weights"):
            described("coronary_arteries", tmp_path, weights=given)
    assert not (tmp_path / "cache").exists()
    spec, _, said = described("coronary_arteries", tmp_path, weights=weights / own)
    assert "from its makers, on request" in said and f"{rough}.zip" in said
    shutil.copytree(weights, tmp_path / "home/nnunet/results")
    assert described("coronary_arteries", tmp_path)[0] == spec


def test_a_task_runs_the_folds_that_totalsegmentator_runs(releases, tmp_path):
    weights = seeded.write_task(tmp_path / "weights", "aorta_annulus", PATCH, TINY)
    with pytest.raises(MonaiTritonError, match="runs the folds that TotalSegmentator runs"):
        described("aorta_annulus", tmp_path, weights=weights, folds=("0",))
    shutil.rmtree(next(weights.glob("*/*/fold_3")))
    with pytest.raises(MonaiTritonError, match="has no fold_3"):
        described("aorta_annulus", tmp_path, weights=weights)


@pytest.mark.ci
def test_tasks_store_their_rough_network_once_and_remove_takes_it_with_the_last(releases, tmp_path):
    def stages():
        return [name for name in survey(models, every_folder=True) if "_stage_" in name]

    models, weights = tmp_path / "models", tmp_path / "weights"
    options = AddOptions(weights=weights, check=False)
    for name, own in (("liver_vessels", {"step": 1, "keep_largest": True}), ("lung_nodules", {})):
        seeded.write_task(weights, name, PATCH, TINY)
        add(name, models, replace(options, **own), print)
    (stage,) = stages()
    assert stage.startswith("total_6mm_stage_") and survey(models)[stage].versions == (1,)
    about = survey(models)["liver_vessels"].good[1].about
    assert about.licence == "Apache-2.0" and about.citations[-1].endswith("abs/1902.09063")
    remove(models, "liver_vessels", None, print)
    assert stages() == [stage] and not survey(models)["lung_nodules"].problem
    shutil.rmtree(models / stage)  # by hand
    add("lung_nodules", models, options, print)
    assert stages() == [stage] and not survey(models)["lung_nodules"].problem
    remove(models, "lung_nodules", None, print)
    assert not survey(models, every_folder=True)
    for name in ("total_6mm", "lung_nodules"):
        add(name, models, options, print)
    assert not stages()
    assert survey(models)["lung_nodules"].good[3].spec.chain[1].network.model == "total_6mm_network"


@pytest.mark.slow
def test_total_gives_nnunets_probabilities_for_the_labels_that_are_asked_for(tmp_path):
    weights = seeded.write_task(tmp_path / "weights", "total", PATCH, TINY)
    add("total", tmp_path / "models", AddOptions(weights=weights, check=False), print)
    # On the networks' own grid, so that nnU-Net alone is the whole pipeline. It crops the zeros off.
    affine = centred_affine(shape := (50, 44, 36), (1.5, 1.5, 1.5))
    voxels = make_phantom(0, shape, affine * (4, 4, 4, 1)).voxels
    voxels[:3] = 0
    nibabel.save(nibabel.Nifti1Image(voxels, affine), scan := tmp_path / "scan.nii.gz")
    with serving(tmp_path / "models") as server, Client(server.grpc_url, model="total") as client:
        asked = {"probabilities": True, "accept": ["blank_slices"]}
        ours = client.segment(scan, labels=["liver", "heart", "aorta"], **asked)
        turned = Scan(voxels[::-1].repeat(2, 2), affine * (-1, 1, 0.5, 1))
        finer = client.segment(turned, labels="heart", **asked)
    expected = []
    for number, classes in ((291, [5]), (293, [1, 2])):  # the second is the narrowest part
        (model,), work = weights.glob(f"Dataset{number}*/*"), tmp_path / str(number)
        nnunet_mask(model, [scan], work, "-step_size", "0.8", "--save_probabilities")
        expected += [own.T for own in np.load(work / "out/case.npz")["probabilities"][classes]]
    assert np.abs(ours.probabilities - expected).max() < 0.005
    assert all(own.max() > 0.1 for own in expected)
    assert finer.probabilities.shape == (1, *turned.shape)
    assert finer.probabilities[0][finer.mask > 0].min() > 1 / 19 and finer.mask.any()
    assert finer.mask[finer.probabilities[0] > 0.51].all()


def proof_of(task, tmp_path, monkeypatch, case=None):
    require_oracles()
    monkeypatch.syspath_prepend(programs.ORACLES)
    weights = seeded.write_task(tmp_path / "weights", task, PATCH, TINY, least_mm=1.3)
    scans = (tmp_path / "scan.nii",) if case else ()
    for file in scans:
        nibabel.save(small_scan(case), file)
    add(task, tmp_path / "models", AddOptions(weights=weights, check_scan=scans), print)
    return survey(tmp_path / "models")[task].good[1].proof


@pytest.mark.slow
def test_add_proves_a_whole_chain_on_a_scan_that_has_the_organ(tmp_path, monkeypatch):
    proof = proof_of("liver_segments", tmp_path, monkeypatch, Case("liver_segments"))
    assert proof.is_conclusive and proof.labels_compared == 8 and not proof.caveats


@pytest.mark.slow
@pytest.mark.long
def test_add_proves_a_chain_of_three_stages(tmp_path, monkeypatch):
    proof = proof_of("teeth", tmp_path, monkeypatch, Case("teeth"))
    assert proof.is_conclusive and proof.labels_compared > 20 and "the CPU" in proof.caveats[0]


@pytest.mark.slow
@pytest.mark.long
def test_add_proves_stage_by_stage_if_the_crop_is_empty(tmp_path, monkeypatch):
    weights = seeded.write_task(tmp_path / "weights", "total_6mm", PATCH, TINY)
    never_give(weights, TASKS["total_6mm"], "liver")
    proof = proof_of("liver_segments", tmp_path, monkeypatch)
    assert proof.is_conclusive and proof.labels_compared > 5
    assert proof.caveats == ("the stage total_6mm was proved by itself",)


@pytest.mark.slow
@pytest.mark.long
def test_add_proves_a_licensed_task_without_a_key_and_names_a_stage_that_showed_nothing(
    tmp_path, monkeypatch
):
    proof = proof_of("heartchambers_highres", tmp_path, monkeypatch)
    assert proof.proved == "mask" and proof.labels_compared > 5 and not proof.is_conclusive
    assert proof.caveats == ("the stage total_3mm is not proved",)  # the phantom has no blob


@pytest.mark.slow
def test_some_labels_take_only_their_parts_and_focused_only_their_windows(tmp_path):
    weights = seeded.write_task(tmp_path / "weights", "total", (48, 48, 48), (8, 8))
    seeded.teach_organ(weights / next(iter(TASKS["total"].parts)))
    add("total", tmp_path / "models", AddOptions(weights=weights, check=False), print)
    affine = centred_affine(shape := (110, 90, 32), (-2.5, 2.4, 3))
    scan = seeded.with_organ(Scan(make_phantom(0, shape, affine).voxels, affine), 0.35)
    with serving(tmp_path / "models") as server, Client(server.grpc_url, model="total") as client:
        whole = client.segment(scan)
        rib = max(whole.report["labels"][91:], key=lambda label: label["voxels"])["value"]
        two, one = (client.segment(scan, labels=labels) for labels in (["spleen", rib], "spleen"))
        focused = client.segment(scan, labels="spleen", mode="focused")
    runs = [result.report["windows"]["run"] for result in (whole, two, one, focused)]
    assert runs[:3] == [5 * runs[2], 2 * runs[2], runs[2]] and runs[3] <= runs[2] / 2
    assert set(np.unique(two.mask)) == {0, 1, rib}
    assert np.array_equal(two.mask == rib, whole.mask == rib)  # nothing overwrites the last part
    assert np.array_equal(focused.mask, one.mask) and focused.report["mode"] == "focused"
    assert dice(one.mask, scan.voxels == scan.voxels.max()) > 0.9


@pytest.mark.slow
def test_add_proves_a_task_against_the_command(tmp_path, monkeypatch):
    require_oracles()
    monkeypatch.syspath_prepend(programs.ORACLES)
    weights = seeded.write_task(tmp_path / "weights", "total_mr", (48, 48, 48))
    add("total_mr", tmp_path / "models", AddOptions(weights=weights), print)
    proof = Proof.parse((tmp_path / "models/total_mr/1/proof.json").read_text(), "")
    assert proof.against == "TotalSegmentator 2.18.0" and proof.labels_compared > 20
    about = (tmp_path / "models/total_mr/1/about.json").read_text()
    assert all(text in about for text in ("ryai.230024", "radiol.241613", "Apache-2.0"))


@pytest.mark.slow
def test_an_mr_from_0_to_1_is_proved_against_the_command_on_1000_times_it(tmp_path, monkeypatch):
    require_oracles()
    monkeypatch.syspath_prepend(programs.ORACLES)
    weights = seeded.write_task(tmp_path / "weights", "total_mr_3mm", PATCH)
    affine = centred_affine(shape := (60, 50, 24), (2.5, 2.4, 4))
    voxels = np.float32(make_phantom(0, shape, affine).voxels.clip(-200, 300) + 200) / 500
    nibabel.save(nibabel.Nifti1Image(voxels, affine), scan := tmp_path / "unit.nii")
    add(
        "total_mr_3mm", tmp_path / "m", AddOptions("mr", weights=weights, check_scan=(scan,)), print
    )
    proof = Proof.parse((tmp_path / "m/mr/1/proof.json").read_text(), "")
    assert proof.is_conclusive and proof.labels_compared > 5 and "times 1,000" in proof.caveats[0]
