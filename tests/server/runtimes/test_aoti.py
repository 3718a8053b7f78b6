"""Compiled networks: what `add` writes, what runs them, and what happens on another machine."""

import json
import os
import shutil
import zipfile
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from PIL import Image

from benchmarks.nnunet import seeded
from monai_triton import Client, MonaiTritonError
from monai_triton.core.digests import file_digest
from monai_triton_server.adding.add import AddOptions, add
from monai_triton_server.cli import doctor
from monai_triton_server.embedded import shadow, wheel
from monai_triton_server.embedded.preflight import Ports
from monai_triton_server.embedded.server import EmbeddedServer
from monai_triton_server.engine.scores import came_from_half
from monai_triton_server.packing.pack import pack
from monai_triton_server.packing.targets import TritonRelease
from monai_triton_server.repository import layout
from monai_triton_server.repository.survey import survey
from monai_triton_server.runtimes import RUNTIMES, probes
from monai_triton_server.runtimes.aoti import loading
from monai_triton_server.runtimes.aoti.exporting import AotiExporter
from monai_triton_server.runtimes.base import LoadJob
from monai_triton_server.runtimes.torchscript.exporting import TorchScriptExporter
from tests.server.runtimes.test_export import exporter_of
from tests.support import dice, lacking, left_flank, run, save_nifti
from tests.support.bundles import (
    SEGRESNET,
    WINDOWS,
    image,
    pred,
    quick_bundle,
    seed_weights,
    untrained,
    write_bundle,
)
from tests.support.stock import stock_mask

AOTI = AddOptions("a", runtime="aoti")
PACKAGE, WINDOW = "a_network/1/model.pt2", (32, 24, 16)
OTHER_MACHINES = {
    "torch 2.9.0": {"torch": "2.9.0"},
    "avx10_9": {"instruction_sets": ["avx10_9"]},
    "compute capability 9.0": {"gpu_capability": 9.0},
}

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="`add` would compile for the GPU")


@pytest.fixture(scope="module")
def compiler():
    if not shutil.which("g++"):
        lacking("g++")


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    """It has group norms, and layers of one voxel, for which torch changes kernels with the batch."""
    folder, scan = tmp_path_factory.mktemp("aoti") / "b", left_flank()
    quick_bundle(folder, SEGRESNET, WINDOWS | {"roi_size": WINDOW})
    seed_weights(folder, folder / "models/model.pt", scan.voxels[None], scan.affine)
    return folder


@pytest.fixture(scope="module")
def compiled(bundle, compiler):
    add(str(bundle), bundle.parent / "models", AOTI, print)
    return bundle.parent / "models"


@pytest.fixture
def models(compiled, tmp_path):
    return shutil.copytree(compiled, tmp_path / "models")


def as_if_compiled(models, **facts):
    """Change what the package was compiled for, in both of its records."""
    file, export = models / PACKAGE, json.loads((models / "a/1/export.json").read_text())
    export["compiled"] |= facts
    with zipfile.ZipFile(file) as package:
        members = {name: package.read(name) for name in package.namelist()}
    with zipfile.ZipFile(file, "w") as package:
        for name, content in members.items():
            if name.endswith("metadata.json"):
                record = {loading.RECORD_KEY: json.dumps(export["compiled"])}
                content = json.dumps(json.loads(content) | record)
            package.writestr(name, content)
    export["network_file"]["sha256"] = file_digest(file)
    (models / "a/1/export.json").write_text(json.dumps(export))


def load(file, log=print):
    cpu = torch.device("cpu")
    return loading.AotiNetwork(LoadJob(file, ["INPUT__0"], ["OUTPUT__0"], {}, cpu, print, log))


def scores_of(network, batch):
    with torch.inference_mode():
        return network({"INPUT__0": batch})[0]


def original(bundle):
    network = untrained(bundle)
    network.load_state_dict(torch.load(bundle / "models/model.pt"))
    return network


def test_without_a_compiler_add_refuses_before_it_reads_the_source(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)
    with pytest.raises(MonaiTritonError, match=r"needs a C\+\+ compiler, and g\+\+ was not found"):
        add(str(tmp_path / "nowhere"), tmp_path / "models", AOTI, print)
    assert not list(tmp_path.iterdir())


def test_folds_and_inputs_of_any_size_are_refused(tmp_path, compiler):
    whole = quick_bundle(tmp_path / "whole", inferer={"_target_": "SimpleInferer"})
    plans = seeded.plans((32, 48, 32), (3, 2, 2))
    folds = seeded.write_results(tmp_path, plans, seeded.dataset(2), None, (0, 1))
    for source, cause in ((whole, "no windows of a fixed size"), (folds, "several folds")):
        with pytest.raises(MonaiTritonError, match=cause):
            add(str(source), tmp_path / "models", AOTI, print)
    assert not (tmp_path / "models").exists()


@pytest.mark.parametrize(
    ("text", "runtime", "file"),
    [
        ('platform: "torch_aoti"', "aoti", "model.pt2"),
        ('platform: "torch_aoti" backend: "pytorch"', "aoti", "model.pt2"),
        ('platform: "pytorch_libtorch"', "torchscript", "model.pt"),
        ('backend: "pytorch"', "torchscript", "model.pt"),
        ('backend: "python"', None, "model.py"),
    ],
)
def test_a_config_names_its_runtime_as_triton_reads_it(text, runtime, file):
    config = layout.parse_config(text)
    assert (layout.runtime_of(config), layout.model_file(config)) == (runtime, file)
    assert len(set(map(wheel.stand_in, RUNTIMES))) == len(RUNTIMES)


@pytest.mark.slow
class TestACompiledModel:
    def test_it_is_proved_and_has_the_config_that_tritons_backend_takes(self, compiled):
        config, version = layout.read_config(compiled / "a_network"), survey(compiled)["a"].good[1]
        assert config.platform == "torch_aoti" and not config.model_warmup
        tensors = [(t.name, *t.dims) for t in (*config.input, *config.output)]
        assert tensors == [("INPUT__0", 1, *WINDOW), ("OUTPUT__0", 3, *WINDOW)]
        assert [file.name for file in version.export.files] == ["model.pt", "model.pt2"]
        assert version.proof.proved == "mask" and version.proof.dice > 0.999

    @pytest.mark.parametrize("threads", [1, 3])
    def test_any_batch_gives_the_originals_scores(self, bundle, compiled, threads):
        network, before = load(compiled / PACKAGE), torch.get_num_threads()
        batch = probes.noise(2 * loading.read_record(compiled / PACKAGE).most_batch + 1, 1, *WINDOW)
        expected = original(bundle)(batch)
        torch.set_num_threads(threads)
        try:
            for count in (1, 2, 17, len(batch)):
                assert probes.agree(scores_of(network, batch[:count]), expected[:count])
        finally:
            torch.set_num_threads(before)
        assert network.form == "aoti"
        with pytest.raises(RuntimeError, match="compiled for float32 inputs of size"):
            scores_of(network, batch[..., :8])

    def test_its_code_uses_no_instruction_that_its_record_leaves_out(self, compiled, tmp_path):
        with zipfile.ZipFile(compiled / PACKAGE) as package:
            (library,) = (name for name in package.namelist() if name.endswith(".so"))
            code = run("objdump", "-d", package.extract(library, tmp_path)).stdout
        needed = loading.read_record(compiled / PACKAGE).instruction_sets
        assert "avx2" in needed or "%ymm" not in code
        assert "avx512f" in needed or not any(r in code for r in ("%zmm", "%k1", "%ymm16"))

    def test_it_is_served_with_no_compiler_beside_a_torchscript_model(
        self, bundle, models, flank, monkeypatch
    ):
        add(str(bundle), models, AddOptions("plain", check=False), print)
        (programs := models.parent / "bin").mkdir()
        (programs / "bash").symlink_to(shutil.which("bash"))  # which starts Triton's models
        monkeypatch.setenv("PATH", str(programs))
        lines = []
        with EmbeddedServer(models, log=lines.append) as server, Client(server.grpc_url) as client:
            results = {
                model: client.segment(flank.voxels, affine=flank.affine, model=model)
                for model in ("a", "plain")
            }
            focused = client.segment(flank.voxels, affine=flank.affine, model="a", mode="focused")
        expected = stock_mask(bundle, flank.voxels[None], flank.affine)[0]
        assert all((result.mask != expected).mean() < 1e-4 for result in results.values())
        assert dice(focused.mask, expected) > 0.99
        assert (results["a"].report["form"], results["a"].report["precision"]) == (
            "aoti",
            "float32",
        )
        assert results["plain"].report["form"] == "native"
        assert not [line for line in lines if "cannot be used" in line]

    @pytest.mark.parametrize("cause", OTHER_MACHINES)
    def test_on_another_machine_the_portable_file_runs_and_add_compiles_again(
        self, bundle, models, cause
    ):
        as_if_compiled(models, **OTHER_MACHINES[cause])
        with mock.patch("torch._C._aoti.AOTIModelPackageLoader") as machine_code:
            network = load(models / PACKAGE, (lines := []).append)
        window = probes.noise(1, 1, *WINDOW)
        assert probes.agree(scores_of(network, window), original(bundle)(window))
        assert network.form != "aoti" and not machine_code.called
        assert cause in lines[0] and "model.pt runs in its place" in lines[0]
        assert not doctor.examine(models, Ports(0, 0, 0), (said := []).append)
        assert said[-1].startswith("PROBLEM  compiled: a/1 runs its portable") and cause in said[-1]
        with (
            mock.patch.object(AotiExporter, "export", side_effect=InterruptedError),
            pytest.raises(InterruptedError),
        ):
            add(str(bundle), models, AOTI, print)

    def test_on_this_machine_it_is_up_to_date(self, bundle, models):
        add(str(bundle), models, AOTI, (said := []).append)
        assert "version 1 is up to date" in said[-1]
        doctor.examine(models, Ports(0, 0, 0), said.append)
        assert said[-1] == "ok       compiled: a/1 can run on the CPU with this torch"

    def test_code_that_gives_other_scores_gives_way(self, bundle, models):
        other = torch.jit.script(torch.nn.Conv3d(1, 3, 1))
        other.save(file := models / "a_network/1/model.pt")
        as_if_compiled(models, portable_file={"name": file.name, "sha256": file_digest(file)})
        assert load(models / PACKAGE, (lines := []).append).form != "aoti"
        assert "wrong scores" in lines[0]

    def test_a_replaced_portable_file_is_damage_and_never_runs(self, models):
        torch.jit.script(torch.nn.Conv3d(1, 3, 1)).save(models / "a_network/1/model.pt")
        assert "model.pt is not the network" in survey(models)["a"].damaged[1]
        assert load(models / PACKAGE).form == "aoti"
        as_if_compiled(models, torch="2.9.0")
        with pytest.raises(MonaiTritonError, match=r"torch 2\.9\.0.*run its `add` again"):
            load(models / PACKAGE)

    def test_the_commands_list_remove_restore_and_run_it(self, models, flank, tmp_path):
        def manage(*arguments):
            command = ("monai-triton-server", *arguments, "--repository", models)
            return run(*command, env=os.environ | {"TMPDIR": str(temporary)}).stdout

        (temporary := tmp_path / "t").mkdir()
        before = {file.name: file.read_bytes() for file in (models / "a_network/1").iterdir()}
        assert manage("list").splitlines()[1].split()[:2] == ["a", "1"]
        manage("remove", "a")
        assert not (models / "a_network").exists()
        manage("restore", *models.glob("removed-*.tar"))
        assert {f.name: f.read_bytes() for f in (models / "a_network/1").iterdir()} == before
        scan = save_nifti(flank, tmp_path / "scan.nii.gz")
        manage("run", scan, "--model", "a", "-o", tmp_path / "mask.nii.gz")
        assert (tmp_path / "mask.nii.gz").exists() and not list(temporary.rglob("*.so"))

    def test_pack_refuses_a_triton_that_cannot_batch_it(self, models):
        with pytest.raises(MonaiTritonError, match=r"needs Triton 26\.06 or later, not 26\.05"):
            pack(models, TritonRelease("26.05"), print)

    def test_where_triton_runs_the_package_itself_the_pipeline_checks_it(
        self, models, flank, monkeypatch
    ):
        """The private copy keeps the platform here, as the config does on NVIDIA's server."""

        def keeping_platform(entry, gpu, adapt=shadow._config):
            config = adapt(entry, gpu)
            config.platform = entry.config.platform
            return config

        record = json.loads((models / "a/1/export.json").read_text())
        scores = record["compiled"]["sample_scores"]
        for version, facts in {
            2: OTHER_MACHINES["avx10_9"],
            3: {"sample_scores": [scores[0], *scores[:0:-1]]},
        }.items():
            folder = shutil.copytree(models / "a/1", models / f"a/{version}")
            changed = record | {"compiled": record["compiled"] | facts}
            (folder / "export.json").write_text(json.dumps(changed))
        monkeypatch.setattr(shadow, "_config", keeping_platform)
        said = []
        with EmbeddedServer(models, say=said.append) as server, Client(server.grpc_url) as client:
            options = {"affine": flank.affine, "model": "a"}
            assert client.segment(flank.voxels, version=1, **options).mask.any()
            with pytest.raises(MonaiTritonError, match=r"wrong scores.*pytorch_libtorch"):
                client.segment(flank.voxels, version=3, **options)
        assert any("avx10_9" in line and "pytorch_libtorch" in line for line in said)

    def test_the_way_out_runs_the_portable_file(self, bundle, models, flank):
        as_if_compiled(models, torch="2.9.0")
        config = models / "a_network/config.pbtxt"
        config.write_text(config.read_text().replace("torch_aoti", "pytorch_libtorch"))
        with EmbeddedServer(models) as server, Client(server.grpc_url, model="a") as client:
            mask = client.segment(flank.voxels, affine=flank.affine).mask
        assert (mask != stock_mask(bundle, flank.voxels[None], flank.affine)[0]).mean() < 1e-4


@pytest.mark.slow
def test_a_classifier_is_compiled_even_by_a_torch_without_torchscript(tmp_path, compiler):
    network = {"_target_": "DenseNet", "spatial_dims": 2, "init_features": 4, "growth_rate": 2}
    pre = [image("Resized", spatial_size=[24, 24]), image("CenterSpatialCropd", roi_size=[20, 16])]
    bundle = write_bundle(
        tmp_path / "b",
        [*pre, image("ScaleIntensityd")],
        [pred("Activationsd", softmax=True)],
        {"_target_": "SimpleInferer"},
        network=network | {"block_config": [1]},
        output={"format": "classification", "channel_def": {"0": "x", "1": "y", "2": "z"}},
    )
    (bundle / "models").mkdir()
    torch.save(untrained(bundle).state_dict(), bundle / "models/model.pt")
    models, said = tmp_path / "models", []
    with mock.patch.object(TorchScriptExporter, "write", side_effect=RuntimeError("it is gone")):
        add(str(bundle), models, AOTI, said.append)
    assert "no model.pt can be written (it is gone)" in " ".join(said)
    assert [file.name for file in (models / "a_network/1").iterdir()] == ["model.pt2"]
    assert survey(models)["a"].good[1].proof.proved == "scores"
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (40, 30), "u1")).save(
        picture := tmp_path / "picture.png"
    )
    with EmbeddedServer(models) as server, Client(server.grpc_url, model="a") as client:
        assert client.classify(picture).label in "xyz"
    as_if_compiled(models, torch="2.9.0")
    with (
        pytest.raises(MonaiTritonError, match=r"torch 2\.9\.0.*run its `add` again"),
        EmbeddedServer(models),
    ):
        pass


class Fused(torch.nn.Sequential):
    """Its last steps fuse with the cast to float32, and large inputs overflow half precision."""

    def __init__(self):
        super().__init__(torch.nn.Conv3d(1, 2, 1), torch.nn.LeakyReLU(0.3))
        torch.nn.init.constant_(self[0].weight, -3.3)


@pytest.mark.slow
@torch.no_grad()
def test_half_precision_shows_in_the_scores_and_gives_way_when_it_overflows(
    spec, tmp_path, compiler, monkeypatch
):
    """A GPU's precision, compiled for the CPU."""
    monkeypatch.setattr(probes, "tolerance_on", lambda _: 2e-2)
    monkeypatch.setattr(probes, "agree_at_load", lambda *scores: probes.agree(*scores[:2], 2e-2))
    network, exporter = Fused().eval(), exporter_of(spec, "aoti")
    portable, half = exporter._write_portable(network, tmp_path / "model.pt")
    assert half
    replace(exporter, half=True, portable_file=portable).write(
        network, tmp_path / "model.pt2", None
    )
    loaded, window = load(tmp_path / "model.pt2"), probes.noise(1, 1, 32, 32, 32)
    assert came_from_half(scores_of(loaded, window)) and loaded.form == "aoti"
    scores = scores_of(loaded, window * 1e5)
    assert probes.agree(scores, network(window * 1e5)) and not came_from_half(scores)
    assert loaded.form != "aoti"
