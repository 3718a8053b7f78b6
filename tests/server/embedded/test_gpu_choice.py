"""Which CUDA is installed and whether the GPU is used, for machines other than this one."""

import os
import sys

import pytest
import torch

from benchmarks.serve import FREE_PORTS
from monai_triton import MonaiTritonError
from monai_triton_server import gpu
from monai_triton_server.embedded.device import DeviceChoice, GpuTrial, choose
from monai_triton_server.gpu import ListedGpu
from tests.support import ROOT, run

V100, T4, H100 = ListedGpu("V100", 580, 7.0), ListedGpu("T4", 535, 7.5), ListedGpu("H100", 580, 9.0)
P100, STALE = ListedGpu("P100", 580, 6.0), ListedGpu("A100", 470)


@pytest.mark.parametrize(
    ("cards", "extra"),
    [
        ([], None),
        ([H100], "cuda13"),
        ([T4], "cuda12"),
        ([V100], "cuda12"),
        ([H100, V100], "cuda12"),
        ([H100, P100], "cuda13"),
        ([P100], None),
        ([STALE], None),
    ],
)
def test_the_extra_follows_the_driver_and_the_card(cards, extra):
    assert gpu.extra(cards) == extra


def test_hidden_cards_do_not_count():
    shown = {variable: gpu.shown([P100, H100], variable) for variable in (None, "1", "", "-1")}
    assert shown == {None: [P100, H100], "1": [H100], "": [], "-1": []}


@pytest.mark.parametrize(
    ("card", "opened", "cuda", "error", "cure"),
    [
        (T4, 1, "13.0", "driver too old", "EXTRAS=dev,cuda12"),
        (V100, 1, "13.0", "no kernel image", "EXTRAS=dev,cuda12"),
        (H100, 1, None, "not compiled with CUDA", "pip uninstall torch"),
        (P100, 1, "12.8", "no kernel image", "a newer card"),
        (STALE, 1, "12.8", "driver too old", "Update the driver"),
        (H100, 0, "13.0", "no GPUs", "--gpus all"),
        (H100, 1, "13.0", "busy or unavailable", "busy or unavailable"),
    ],
)
def test_each_problem_has_its_cure(card, opened, cuda, error, cure):
    assert cure in gpu.problem([card], opened, cuda, error)


def test_cuda_never_falls_back_and_auto_never_does_so_in_silence():
    assert gpu.problem([H100], 1, "13.0", None) is None
    assert choose("cuda", GpuTrial("H100")) == DeviceChoice(0, strict=True)
    assert choose("auto", GpuTrial()) == DeviceChoice(None)
    assert "run on the CPU: too old." in choose("auto", GpuTrial(problem="too old.")).warning
    for found, reason in (
        (GpuTrial(), "no GPU is visible"),
        (GpuTrial(problem="too old"), "too old"),
    ):
        with pytest.raises(MonaiTritonError, match=reason):
            choose("cuda", found)


def with_card(folder, driver, capability):
    """An environment whose nvidia-smi lists one card."""
    (folder / "nvidia-smi").write_text(
        f"#!/bin/sh\ncase $1 in *name) echo Tesla;; *driver*) echo {driver};; *) echo {capability};; esac\n"
    )
    (folder / "nvidia-smi").chmod(0o755)
    inherited = {
        k: v for k, v in os.environ.items() if not k.startswith(("MAKE", "CUDA_", "EXTRAS"))
    }
    return inherited | {"PATH": f"{folder}:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("driver", "capability", "extras"),
    [
        ("580.65.06", "8.9", "dev,cuda13"),
        ("550.54.15", "8.9", "dev,cuda12"),
        ("470.1", "N/A", "dev"),
    ],
)
def test_make_installs_that_extra(tmp_path, driver, capability, extras):
    command = ("make", "--dry-run", "--always-make", "install", f"PYTHON={sys.executable}")
    said = run(*command, cwd=ROOT, env=with_card(tmp_path, driver, capability))
    assert f"--editable '.[{extras}]'" in said.stdout


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine's GPU works")
@pytest.mark.slow
def test_the_commands_say_that_a_gpu_cannot_be_used(demo_repository, tmp_path):
    environment, repository = with_card(tmp_path, "470.1", "8.0"), ("--repository", demo_repository)
    doctor = run(
        "monai-triton-server", "doctor", *repository, *FREE_PORTS, env=environment, status=1
    )
    assert "PROBLEM  GPU" in doctor.stdout and "Update the driver" in doctor.stdout
    serve = ("monai-triton-server", "serve", *FREE_PORTS, "--repository", tmp_path, "--device")
    said = {d: run(*serve, d, env=environment, status=1).stderr for d in ("cuda", "auto", "cpu")}
    assert said["cuda"].startswith("error: --device cuda") and "Update the driver" in said["cuda"]
    assert said["auto"].startswith("Warning: there is a GPU") and "holds no model" in said["auto"]
    assert said["cpu"].startswith("error:") and "GPU" not in said["cpu"]
