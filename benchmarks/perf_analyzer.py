"""NVIDIA's perf_analyzer: the one on PATH, or the one in the tritonclient wheel of Triton 24.10."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from monai_triton_server.embedded import wheel

_FOLDER = Path(__file__).parents[1] / "build" / "perf_analyzer"
_LIBRARIES = {"libb64.so.0d": "libb64-*", "libcudart.so.12": "libcudart-*"}


def _install() -> Path:
    program = _FOLDER / "perf_analyzer"
    if not program.exists():
        fetch = ("download", "--quiet", "--no-deps", "--dest", str(_FOLDER), "tritonclient==2.51.0")
        subprocess.run([sys.executable, "-m", "pip", *fetch], check=True, capture_output=True)
        with zipfile.ZipFile(next(_FOLDER.glob("*.whl"))) as archive:
            name = next(n for n in archive.namelist() if n.endswith("/perf_analyzer"))
            for library, pattern in _LIBRARIES.items():  # the server's wheel has both
                shutil.copy(
                    next(wheel.root().parents[1].glob(f"nvidia_pytriton.libs/{pattern}")),
                    _FOLDER / library,
                )
            program.write_bytes(archive.read(name))
        program.chmod(0o755)
    return program


def perf_analyzer(arguments: list[str]) -> str:
    """What NVIDIA's program prints. It is installed when first needed."""
    libraries = os.pathsep.join(filter(None, (os.environ.get("LD_LIBRARY_PATH"), str(_FOLDER))))
    done = subprocess.run(
        [shutil.which("perf_analyzer") or _install(), *arguments],
        env=os.environ | {"LD_LIBRARY_PATH": libraries},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=1800,
    )
    if done.returncode:
        raise RuntimeError(f"perf_analyzer failed:\n{done.stdout[-2000:]}")
    return done.stdout
