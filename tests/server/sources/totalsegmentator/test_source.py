"""TotalSegmentator's recipes: where their weights come from, their labels, and their parts."""

import functools
import http.server
import shutil
import threading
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
from monai_triton_server.sources.totalsegmentator.tasks import TASKS
from tests.server.sources.oracles import require_oracles
from tests.server.sources.test_nnunet import described, same
from tests.support import dice, serving

PATCH = (32, 32, 32)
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
