"""The server inside the `nvidia-pytriton` wheel, and what it needs around it to run."""

import ctypes.util
import importlib.util
import os
import platform
import re
import shutil
import sys
import sysconfig
from pathlib import Path

from monai_triton.allowance import thread_variables
from monai_triton.core.errors import MonaiTritonError
from monai_triton.extras import needs_extra
from monai_triton_server.runtimes import RUNTIMES

STUB = "triton_python_backend_stub"
_PYTHONS = ("3.10", "3.11", "3.12")
_PYTHON = "{}.{}".format(*sys.version_info)
_GLIBC = (2, 35)
# For glibc's malloc: no per-thread caches, whose small blocks keep freed tensors from merging, so
# that the heap grows; and huge pages, which make the first write to a new tensor cheap.
_MALLOC = "glibc.malloc.tcache_count=0:glibc.malloc.hugetlb=1"
_STAND_IN = """from monai_triton_server.backend.model import ServedNetwork
class TritonPythonModel(ServedNetwork):
    runtime = {!r}
"""


def check_platform() -> None:
    """Refuse a system or a Python that the wheel was not built for."""
    libc, version = platform.libc_ver()
    recent = libc == "glibc" and tuple(int(n) for n in version.split(".")[:2]) >= _GLIBC
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not recent:
        raise MonaiTritonError(
            "the embedded server needs Linux on x86-64 with glibc 2.35 or newer (WSL2 will do); "
            f"this is {platform.system()} on {platform.machine()} {libc} {version}".strip()
            + ". Run the server in NVIDIA's container, and the client here."
        )
    if _PYTHON not in _PYTHONS:
        raise MonaiTritonError(
            f"the embedded server needs Python {_PYTHONS[0]} to {_PYTHONS[-1]}, not {_PYTHON}"
        )


def root() -> Path:
    """Return the wheel's folder, with `bin/tritonserver` and its Python backend."""
    with needs_extra("server", "The embedded server"):
        # Not imported: only its files are used.
        spec = importlib.util.find_spec("pytriton")
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(name="nvidia-pytriton")
    return Path(spec.origin).parent / "tritonserver"


def libpython_folder() -> Path | None:
    """Return the folder of this Python's shared library, or None if the system's loader finds it."""
    name = f"libpython{_PYTHON}.so.1.0"
    for folder in (Path(sys.base_prefix) / "lib", sysconfig.get_config_var("LIBDIR")):
        if folder and (Path(folder) / name).exists():
            return Path(folder)
    if ctypes.util.find_library(f"python{_PYTHON}"):
        return None
    raise MonaiTritonError(
        f"Triton's Python backend needs {name}, which this Python lacks. Install it "
        f"(apt install libpython{_PYTHON}), or use a Python built with --enable-shared."
    )


def environment(*libraries: Path) -> dict[str, str]:
    """Return Triton's environment, in which its models find this Python and its library."""

    def first(variable: str, *folders: Path | None) -> str:
        return os.pathsep.join(str(f) for f in (*folders, os.environ.get(variable)) if f)

    own = root().parents[1] / "nvidia_pytriton.libs"
    return os.environ | {
        **thread_variables(),
        "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", _MALLOC),
        # Triton starts each model with bash, and waits for ever if the PATH has none.
        "PATH": first("PATH", Path(sys.executable).parent) + os.pathsep + os.defpath,
        "LD_LIBRARY_PATH": first("LD_LIBRARY_PATH", own, libpython_folder(), *libraries),
    }


def write_backends(folder: Path, python: str = _PYTHON) -> None:
    """Write the runtimes' stand-ins, and copy the Python backend: Triton refuses links there."""
    shutil.copytree(root() / "backends" / "python", folder / "python")
    stub = root() / "python_backend_stubs" / python / STUB
    Path(shutil.copy(stub, folder / "python")).chmod(0o755)
    for name in RUNTIMES:
        (folder / stand_in(name)).mkdir()
        (folder / stand_in(name) / "model.py").write_text(_STAND_IN.format(name))


def stand_in(runtime: str) -> str:
    """Return the backend that stands in for a runtime. A shared backend's name goes to the first."""
    backend = RUNTIMES[runtime].backend
    first = next(name for name, other in RUNTIMES.items() if other.backend == backend)
    return backend if runtime == first else f"{backend}_{runtime}"


def link_driver(folder: Path) -> Path:
    """Make a folder with `libcuda.so`. Triton opens that name, which only the CUDA toolkit installs."""
    folder.mkdir()
    loaded = Path("/proc/self/maps").read_text()  # counting the GPUs has loaded the driver
    if found := re.search(r"/\S*/libcuda\.so\S*", loaded):
        (folder / "libcuda.so").symlink_to(found[0])
    return folder
