"""Write the locks in this folder anew: `python env/lock.py`. It needs micromamba and uv."""

import json
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
# Python, what conda installs beside it, and what pip installs beside requirements.in.
# PyPI has no CPU build of torch for Linux, and none for CUDA 12 after 2.10.
FLAVOURS = {
    "py310-cpu": ("3.10", ["numpy<2", "pytorch=2.10=cpu*"], []),
    "py312-cpu": ("3.12", ["numpy<2", "pytorch=2.13=cpu*"], []),
    "py310-cuda12": ("3.10", [], ["torch==2.10.0", "cupy-cuda12x==13.6.0"]),
    "py312-cuda12": ("3.12", [], ["torch==2.10.0", "cupy-cuda12x==13.6.0"]),
    "py312-cuda13": ("3.12", [], ["torch==2.13.0", "cupy-cuda13x==13.6.0"]),
}
PYPI_NAMES = {"pytorch": "torch", "typing_extensions": "typing-extensions"}


def output(*command: str, text: str = "") -> str:
    """What the command prints, given `text` as its input."""
    return subprocess.run(command, input=text, check=True, text=True, stdout=subprocess.PIPE).stdout


def lock(flavour: str, python: str, conda: list[str], pip: list[str]) -> None:
    """Write the conda and pip locks of one flavour of the archive."""
    solve = ("micromamba", "create", "--dry-run", "--json", "--name", "lock", "-c", "conda-forge")
    solved = json.loads(output(*solve, f"python={python}", "pip", "libstdcxx", *conda))
    packages = {p["name"]: p for p in solved["actions"]["LINK"]}
    pins = [f"{name}={p['version']}={p['build_string']}" for name, p in sorted(packages.items())]
    # conda-pack refuses an environment in which pip has replaced a file of conda's.
    owned = {PYPI_NAMES.get(name, name): p["version"] for name, p in packages.items()}
    wanted = [*pip, *([f"torch=={owned['torch']}"] if conda else [])]
    compiled = output(
        *("uv", "pip", "compile", "-", "--quiet", "--no-header", "--no-annotate"),
        *("--python-version", python, "--python-platform", "x86_64-manylinux_2_35"),
        text=(HERE / "requirements.in").read_text() + "\n".join(wanted),
    )
    unwanted = (
        *(f"{name}==" for name in owned),
        *(("nvidia-", "cuda-", "triton==") if conda else ()),
    )
    folder = HERE / flavour
    folder.mkdir(exist_ok=True)
    (folder / "conda.txt").write_text("\n".join(pins) + "\n")
    (folder / "pip.txt").write_text(
        "".join(f"{p}\n" for p in compiled.split() if not p.startswith(unwanted))
    )


if __name__ == "__main__":
    for name, flavour in FLAVOURS.items():
        lock(name, *flavour)
