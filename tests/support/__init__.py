"""Helpers that several test files share."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import nibabel
import numpy as np
import psutil
import pytest
import tritonclient.grpc

from benchmarks.peers import free_port, listening
from benchmarks.serve import BIN, Serve, wait_until
from monai_triton_server.demo.phantom import centred_affine, make_phantom
from monai_triton_server.embedded import wheel

ROOT = Path(__file__).parents[2]
DEMO_BUNDLE = ROOT / "server/monai_triton_server/demo/bundle"


def dice(first, second):
    first, second = np.asarray(first) > 0, np.asarray(second) > 0
    assert first.shape == second.shape
    assert first.any() or second.any(), "two empty masks show nothing"
    return 2 * np.sum(first & second) / (first.sum() + second.sum())


def codes(report):
    return {warning["code"] for warning in report["warnings"]}


def left_flank(seed=0, shape=(70, 58, 40), spacing_mm=(2.25, 2.5, 4.0), **options):
    """The part of a phantom around its spleen: two windows, with unequal sizes and spacings."""
    return make_phantom(seed, shape, centred_affine(shape, spacing_mm, (-85, -28, 20)), **options)


def save_nifti(phantom, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    nibabel.save(nibabel.Nifti1Image(phantom.voxels, phantom.affine), path)
    return path


def lacking(what):
    """Skips the test. In CI, where nothing may be missing, it fails it."""
    (pytest.fail if os.environ.get("MONAI_TRITON_REQUIRE_TOOLS") else pytest.skip)(what)


def tool(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:{ROOT}/build/tools/bin")
    return found or lacking(f"{name} is not installed")


def run(*command, status=0, **options):
    """A program's result. Ours are found by name."""
    program = BIN / command[0] if str(command[0]).startswith("monai-triton") else command[0]
    arguments = [str(part) for part in (program, *command[1:])]
    result = subprocess.run(
        arguments, capture_output=True, text=True, errors="replace", timeout=3000, **options
    )
    assert status is None or result.returncode == status, (
        result.stdout[-3000:] + result.stderr[-3000:]
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


@contextlib.contextmanager
def background(*command, port, **options):
    """Another program, once it listens on `port`."""
    process = subprocess.Popen([str(part) for part in command], **options)
    try:
        wait_until(lambda: listening(port) or process.poll() is not None, 600)
        assert process.poll() is None, f"{command[0]} did not start"
        yield process
    finally:
        process.terminate()
        process.wait(60)


def shm_files():
    return set(os.listdir("/dev/shm"))


def registered(server):
    with tritonclient.grpc.InferenceServerClient(server.grpc_url.split("://")[1]) as raw:
        return set(raw.get_system_shared_memory_status().regions)


def snapshot(folder):
    """Every path below it, with a file's bytes."""
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@contextlib.contextmanager
def serving(repository):
    """The embedded server, killed at the end: stopping it in good order takes seconds."""
    with Serve(repository, repository.parent / "log") as server:
        yield server
        family = server.family()
        server.process.kill()
        wait_until(lambda: not any(map(is_alive, family)))


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextlib.contextmanager
def plain_triton(repository, folder, *flags):
    """The wheel's `tritonserver` with no launcher, run in `folder`. Gives its URL and its process."""
    wheel.write_backends(folder / "backends")
    port = free_port()
    command = [
        wheel.root() / "bin/tritonserver",
        f"--model-repository={repository}",
        f"--backend-directory={folder / 'backends'}",
        "--disable-auto-complete-config",
        "--grpc-address=127.0.0.1",
        f"--grpc-port={port}",
        "--allow-http=false",
        "--allow-metrics=false",
        *flags,
    ]
    with background(*command, port=port, env=wheel.environment(), cwd=folder) as process:
        yield f"grpc://127.0.0.1:{port}", process
