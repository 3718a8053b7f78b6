"""`doctor`: what is wrong with this machine or this repository, and how to mend it."""

import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from monai_triton.allowance import usable_cores, usable_memory
from monai_triton.core.errors import MonaiTritonError
from monai_triton.extras import needs_extra
from monai_triton_server import gpu
from monai_triton_server.embedded import device, preflight, wheel
from monai_triton_server.embedded.preflight import Ports
from monai_triton_server.messages import Say
from monai_triton_server.packing.check import models_to_pack, read_stamp
from monai_triton_server.plan.stored import Compiled
from monai_triton_server.repository import layout
from monai_triton_server.repository.cuda_pool import pool_bytes
from monai_triton_server.repository.survey import check_servable, survey
from monai_triton_server.repository.transaction import leftovers
from monai_triton_server.runtimes import machine

_PACKAGES = ("monai-triton", "torch", "monai", "numpy", "tritonclient", "nvidia-pytriton")


def examine(repository: Path, ports: Ports, say: Say) -> bool:
    """Say one line for each check. Returns whether all passed."""
    checks: dict[str, Callable[[], str]] = {
        "platform": _platform,
        "versions": _versions,
        "/dev/shm": lambda: f"{preflight.check_shared_memory() / 1e9:.1f} GB free",
        "ports": lambda: _ports(ports),
        "allowance": lambda: f"{usable_cores()} core(s), {usable_memory() / 1e9:.1f} GB of memory",
        "GPU": _gpu,
        "weights": lambda: _weights(repository),
        "archive": lambda: check_archive(repository),
    }
    if repository.is_dir() and (compiled := _compiled_versions(repository)):
        checks["compiled"] = lambda: _compiled(compiled)
    well = True
    for name, check in checks.items():
        try:
            say(f"ok       {name}: {check()}")
        except MonaiTritonError as error:
            well = False
            say(f"PROBLEM  {name}: {error}")
    return well


def _ports(ports: Ports) -> str:
    with preflight.claimed_ports("127.0.0.1", ports) as free:
        return "{}, {} and {} are free".format(*free)


def _platform() -> str:
    wheel.check_platform()
    wheel.root()
    return f"the embedded server can run, with libpython from {wheel.libpython_folder() or 'the system'}"


def _versions() -> str:
    with needs_extra("server", "Serving"):
        versions = {name: importlib.metadata.version(name) for name in _PACKAGES}
    if not versions["numpy"].startswith("1."):
        raise MonaiTritonError(
            f"Triton 24.10 garbles tensors under NumPy {versions['numpy']}: pip install 'numpy<2'"
        )
    return ", ".join(f"{name} {version}" for name, version in versions.items())


def _gpu() -> str:
    found = device.examine()
    if found.problem:
        raise MonaiTritonError(f"there is a GPU, but it cannot be used: {found.problem}")
    if not found.name:
        return "none is visible, so models run on the CPU"
    import torch

    from monai_triton_server.engine.mask.components import cupy_fault

    if fault := cupy_fault(torch.device("cuda", found.index)):
        raise MonaiTritonError(f"CuPy does not work, so components are found on the CPU: {fault}")
    return f"{found.name}, CUDA {found.cuda}; torch and CuPy compute on it"


def _weights(repository: Path) -> str:
    entries = survey(repository)
    check_servable(repository, entries)
    problems = [line for entry in entries.values() for line in entry.complaints]
    problems += [
        f"{name} calls {network}, which is missing; add the model again."
        for name, entry in entries.items()
        for network in entry.networks
        if network not in entries
    ]
    if left := leftovers(repository):
        problems.append(
            f"{left[0]} is from an `add`, `remove` or `restore` that has not ended; the next "
            "one clears it."
        )
    if problems:
        raise MonaiTritonError(" ".join(f"{line.rstrip('.')}." for line in problems))
    unchecked = [
        f"{name}/{number}"
        for name, entry in entries.items()
        for number, version in entry.pipelines.items()
        if not version.network_file
    ]
    note = f"; no digest is recorded to check the network of {', '.join(unchecked)}"
    return f"{repository} has {', '.join(sorted(entries))}{note if unchecked else ''}"


def _compiled_versions(repository: Path) -> dict[str, Compiled]:
    return {
        f"{name}/{number}": version.export.compiled
        for name, entry in survey(repository).items()
        for number, version in entry.good.items()
        if version.export.compiled
    }


def _compiled(versions: dict[str, Compiled]) -> str:
    found, cards = device.examine(), gpu.cards()
    capability = cards[found.index].capability if found.name and cards else None
    problems = []
    for name, compiled in versions.items():
        with needs_extra("server", "Serving"):
            why = machine.misfit(compiled, capability)
        if why:
            outcome = "runs its portable file" if compiled.portable_file else "cannot be served"
            problems.append(f"{name} {outcome}, since {why}.")
    if problems:
        raise MonaiTritonError(" ".join([*problems, machine.COMPILE_AGAIN]))
    return f"{', '.join(versions)} can run on {machine.device_name(capability)} with this torch"


def check_archive(repository: Path) -> str:
    """Describe the repository's monai.tar.gz. Raises if a model lacks it, or it is out of date."""
    files = [model / layout.ARCHIVE for model in models_to_pack(repository)]
    mend = f"Run `monai-triton-server pack --repository {repository}`."
    if not any(file.exists() or file.is_symlink() for file in files):
        return "none; only NVIDIA's container needs one (`make env`)"
    if missing := [str(file) for file in files if not file.exists()]:
        raise MonaiTritonError(f"{', '.join(missing)} is missing. {mend}")
    try:
        stamp = read_stamp(files[0])
    except MonaiTritonError as error:
        raise MonaiTritonError(f"{error}. {mend}") from error
    if stamp["engine"] != layout.engine_digest():
        raise MonaiTritonError(f"{files[0]} holds another version of monai-triton. {mend}")
    pool = f"--cuda-memory-pool-byte-size=0:{pool_bytes(repository)}"
    return f"for Triton {stamp['triton']} ({stamp['flavour']}); on a GPU, start it with {pool}"
