"""The packed environment, and installs outside the checkout."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile

import grimp
import numpy as np
import pytest
import requests
import torch

from monai_triton import Client, MonaiTritonError
from monai_triton.rpc import progress
from monai_triton.rpc.connection import Deadline
from monai_triton_server.adding.add import AddOptions, add, add_spleen
from monai_triton_server.cli import doctor
from monai_triton_server.embedded import wheel
from monai_triton_server.packing import pack
from monai_triton_server.packing.check import check_archive
from monai_triton_server.packing.targets import TritonRelease
from monai_triton_server.repository import layout
from monai_triton_server.runtimes import RUNTIMES
from tests.server.sources.test_bundles import CHAINS, prepare, scan_for, worst_dice
from tests.support import ROOT, background, dice, free_port, run
from tests.support.bundles import add_quick, checkout_models
from tests.support.stock import stock_mask
from tests.support.study import write_study


@pytest.mark.parametrize(
    ("release", "flavour", "cupy"),
    [
        ("24.10", "py310-cuda12", "12"),
        ("24.11", "py312-cuda12", "12"),
        ("25.07", "py312-cuda12", "12"),
        ("25.08", "py312-cuda13", "13"),
        ("26.07", "py312-cuda13", "13"),
    ],
)
def test_each_release_gets_its_python_numpy_and_cuda(release, flavour, cupy):
    assert TritonRelease(release).flavour == flavour
    pins = (TritonRelease(release).locks / "pip.txt").read_text()
    assert f"cupy-cuda{cupy}x==" in pins and "numpy==1." in pins and "monai==" in pins
    assert (
        f"python=3.{flavour[3:5]}."
        in (TritonRelease(release, cpu=True).locks / "conda.txt").read_text()
    )


def test_packing_says_what_it_lacks(repository, monkeypatch):
    run("monai-triton-server", "pack", "--repository", repository, "--triton", "21.12", status=2)
    monkeypatch.setattr(os, "environ", {"PATH": ""})
    with pytest.raises(MonaiTritonError, match=r"micromamba, mamba or conda.*https://"):
        pack.pack(repository, TritonRelease("24.10"), print)


def test_the_engines_digest_covers_all_that_a_model_imports():
    graph = grimp.build_graph("monai_triton", "monai_triton_server", cache_dir=None)
    entries = [f"monai_triton_server.backend.{name}" for name in ("model", "runtimes")]
    entries += [runtime.loader.split(":")[0] for runtime in RUNTIMES.values()]
    imported = set(entries).union(*map(graph.find_upstream_modules, entries))
    assert "monai_triton_server.engine.segment" in imported
    packages = {module for module in imported if graph.find_children(module)}
    empty = {module for module in packages if not graph.find_modules_directly_imported_by(module)}
    assert imported - empty <= {name for name, _ in layout.served_modules()}


def write_archive(file, members):
    with tarfile.open(file, "w:gz") as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return file


def test_the_check_refuses_an_old_libstdcxx(tmp_path):
    archive = write_archive(
        tmp_path / "a.tar.gz", {"bin/activate": b"", "lib/libstdc++.so.6": b"GLIBCXX_3.4.30\0"}
    )
    with pytest.raises(MonaiTritonError, match=r"lacks GLIBCXX_3\.4\.33"):
        check_archive(archive, TritonRelease("25.01"), tmp_path / "scratch")


def test_models_share_one_archive_and_doctor_sees_that_it_is_stale(quick, repository):
    write_archive(
        repository / "spleen_seg/monai.tar.gz", {"bin/monai-triton.json": b'{"engine": "old"}'}
    )
    add_quick(quick, repository)
    assert (repository / "a/monai.tar.gz").samefile(repository / "spleen_seg/monai.tar.gz")
    with pytest.raises(MonaiTritonError, match=r"another version.*pack"):
        doctor.check_archive(repository)


@pytest.mark.ci
def test_plain_tritonserver_loads_the_unedited_models_from_the_cpu_archive(client, flank, tmp_path):
    models = checkout_models(tmp_path / "models")
    add_spleen(models, "demo", print, check=False)
    voxels, affine = scan_for(2, flank)
    bundle = prepare(tmp_path / "regions", voxels, affine, **CHAINS["regions"])
    add(str(bundle), models, AddOptions(check=False), print)
    from tests.server.sources.test_recipes import picture, small_classifier

    torch.jit.script(small_classifier(2, 1, 6)).save(tmp_path / "classifier.ts")
    add("mednist_class", models, AddOptions(weights=tmp_path / "classifier.ts"), print)
    print(
        run(
            "monai-triton-server", "pack", "--repository", models, "--cpu", "--triton", "24.10"
        ).stdout
    )
    archive = models / "spleen_seg/monai.tar.gz"
    assert not archive.is_symlink() and "for Triton 24.10" in doctor.check_archive(models)
    assert archive.stat().st_mode == (models / "spleen_seg/config.pbtxt").stat().st_mode
    assert (models / "spleen_seg/config.pbtxt").read_text() == (
        ROOT / "models/spleen_seg/config.pbtxt"
    ).read_text()
    wheel.write_backends(tmp_path / "backends", "3.10")
    # Unpacked, because two backends that unpack at once race for the working directory.
    (runtime_environment := tmp_path / "backends/pytorch/pb_exec_env_model.py.tar.gz").mkdir()
    run("tar", "-xf", archive, "-C", runtime_environment)
    # As in NVIDIA's image, where it names a folder with another NumPy.
    (tmp_path / "dali/numpy").mkdir(parents=True)
    (tmp_path / "dali/numpy/__init__.py").write_text("raise ImportError('the wrong NumPy')")
    bare = {
        "PATH": "/usr/bin:/bin",
        "PYTHONPATH": str(tmp_path / "dali"),
        "LD_LIBRARY_PATH": str(wheel.root().parents[1] / "nvidia_pytriton.libs"),
    }
    port = free_port()
    command = [
        wheel.root() / "bin/tritonserver",
        f"--model-repository={models}",
        f"--backend-directory={tmp_path}/backends",
    ]
    command += [
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--allow-http=false",
        "--allow-metrics=false",
    ]
    with background(*command, port=port, env=bare), Client(f"grpc://127.0.0.1:{port}") as packed:
        masks = [c.segment(flank.voxels, affine=flank.affine).mask for c in (packed, client)]
        regions = packed.segment(voxels, affine=affine, model="regions").mask
        connection = packed._replicas.all[0].connection
        assert progress.ask(connection, Deadline(10), model="regions")["model_steps"] > 0
        assert (
            len(
                packed.classify(
                    picture(tmp_path / "a.jpg", 0, (64, 64)), model="mednist_class"
                ).probabilities
            )
            == 6
        )
    assert np.array_equal(*masks) and dice(masks[0], flank.spleen) > 0.95
    assert worst_dice(regions, stock_mask(bundle, voxels, affine))[0] >= 0.999

    for model in layout.models_in(models):
        if model.name != "spleen_seg":
            shutil.rmtree(model)
    stored = models / "spleen_seg/1/pipeline.json"
    stored.write_text(json.dumps(json.loads(stored.read_text()) | {"format_version": 99}))
    assert "rebuild monai.tar.gz" in run(*command, env=bare, status=1).stderr


def new_environment(folder, *requirements):
    run(sys.executable, "-m", "venv", folder)
    run(
        folder / "bin/pip",
        "install",
        "--quiet",
        "--constraint",
        ROOT / "constraints.txt",
        *requirements,
    )
    return folder / "bin"


@pytest.mark.slow
@pytest.mark.long
def test_installs_from_a_wheel_and_from_git(server, flank, tmp_path):
    run(
        sys.executable,
        "-m",
        "hatchling",
        "build",
        "--target",
        "wheel",
        "--directory",
        tmp_path,
        cwd=ROOT,
    )
    (built,) = tmp_path.glob("*.whl")
    programs = new_environment(tmp_path / "venv", built)
    assert "torch" not in run(programs / "pip", "list").stdout
    assert "spleen_seg" in run(programs / "monai-triton", "models", "--url", server.grpc_url).stdout
    assert (
        "'server' extra"
        in run(programs / "monai-triton-server", "demo", status=1, cwd=tmp_path).stderr
    )
    command, out = programs / "monai-triton", tmp_path / "out"
    study = ("--manifest", write_study(tmp_path), "--url", server.grpc_url, "--model=bright")
    run(command, "segment", *study, "-o", out)
    assert "3 of 3 cases scored" in run(command, "evaluate", out).stdout
    assert "Measured 3 case(s)" in run(command, "measure", out).stdout
    assert "'mesh' extra" in run(command, "measure", out, "--format=stl", status=1).stderr
    run(command, "compare", out, out, "-o", tmp_path / "comparison")
    run(command, "export", out, "-o", tmp_path / "Dataset001_Study")
    run(command, "manifest", tmp_path / "scans", "-o", tmp_path / "draft.xlsx")
    assert "'web' extra" in run(command, "review", out, status=1).stderr
    new_environment(tmp_path / "venv", f"{built}[web]")
    review = (command, "review", out, "--port", port := free_port())
    with background(*review, port=port, stdout=subprocess.PIPE, text=True) as process:
        url = process.stdout.readline().rpartition(" at ")[2].split()[0]
        assert b"class Viewer" in requests.get(f"{url}viewer.js").content
    for requirement in (f"{built}[server]", f"monai-triton[server] @ git+file://localhost{ROOT}"):
        run(programs / "pip", "uninstall", "--yes", "monai-triton")
        new_environment(tmp_path / "venv", requirement)
        assert (
            "Dice against the phantom's truth: 0.9"
            in run(programs / "monai-triton-server", "demo", cwd=tmp_path).stdout
        )
    locks = "from monai_triton_server.packing import targets; print(targets.TritonRelease('24.10').locks)"
    assert run(programs / "python", "-c", locks, cwd=tmp_path).stdout.startswith(str(tmp_path))
