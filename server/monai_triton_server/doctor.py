"""`doctor`: what is wrong with this machine or this repository, and how to mend it."""

import importlib.metadata
from collections.abc import Callable
from pathlib import Path

from monai_triton._extras import needs_extra
from monai_triton.errors import MonaiTritonError
from monai_triton_server.embedded import preflight, shadow, wheel
from monai_triton_server.embedded.preflight import Ports
from monai_triton_server.packing.check import read_stamp
from monai_triton_server.repository import layout

_PACKAGES = ("monai-triton", "torch", "monai", "numpy", "tritonclient", "nvidia-pytriton")


def examine(repository: Path, ports: Ports, say: Callable[[str], None]) -> bool:
    """Says one line for each check. Returns whether all passed."""
    checks: dict[str, Callable[[], str]] = {
        "platform": _platform,
        "versions": _versions,
        "/dev/shm": lambda: f"{preflight.check_shared_memory() / 1e9:.1f} GB free",
        "ports": lambda: "{http}, {grpc} and {metrics} are free".format(
            **vars(preflight.claim_ports("127.0.0.1", ports))
        ),
        "GPU": _gpu,
        "weights": lambda: _weights(repository),
        "archive": lambda: _archive(repository),
    }
    well = True
    for name, check in checks.items():
        try:
            say(f"ok       {name}: {check()}")
        except MonaiTritonError as error:
            well = False
            say(f"PROBLEM  {name}: {error}")
    return well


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
    if not wheel.has_gpu():
        return "none is visible, so models run on the CPU"
    import torch

    if not torch.cuda.is_available():
        raise MonaiTritonError(
            f"there is a GPU, but torch {torch.__version__} cannot use it. Install a build of torch "
            "for the CUDA version that nvidia-smi shows, or update the driver."
        )
    with needs_extra(f"cuda{str(torch.version.cuda)[:2]}", "The GPU path"):
        import cupy
    return f"{torch.cuda.get_device_name()}, CUDA {torch.version.cuda}, CuPy {cupy.__version__}"


def _weights(repository: Path) -> str:
    entries = shadow.survey(repository)
    shadow.check_servable(repository, entries)
    problems = [f"{name}: {entry.problem}" for name, entry in entries.items() if entry.problem]
    problems += [
        f"{name} calls {entry.network}, which is missing; add the bundle again."
        for name, entry in entries.items()
        if entry.network and entry.network not in entries
    ]
    if problems:
        raise MonaiTritonError(" ".join(problems))
    return f"{repository} has {', '.join(sorted(entries))}"


def _archive(repository: Path) -> str:
    files = [model / layout.ARCHIVE for model in layout.packed_models(repository)]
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
    return f"for Triton {stamp['triton']} ({stamp['flavour']})"
