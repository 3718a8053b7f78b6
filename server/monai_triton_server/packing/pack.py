"""Build the environment from its locks, pack it, check it, and give it to a repository's models."""

import json
import os
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

import conda_pack

import monai_triton
import monai_triton_server
from monai_triton.allowance import usable_cores
from monai_triton.client import DEFAULT_MODEL
from monai_triton.core.atomic import atomic_write
from monai_triton.core.contract import PROGRESS_MODEL
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.messages import Say
from monai_triton_server.packing.check import STAMP, check_archive, models_to_pack
from monai_triton_server.packing.targets import NEWEST, TritonRelease
from monai_triton_server.repository import layout, upgrades
from monai_triton_server.repository.survey import survey
from monai_triton_server.runtimes import RUNTIMES
from monai_triton_server.user_cache import cache_folder

# NVIDIA's image sets PYTHONPATH to a folder with a NumPy of its own, which Python would prefer to
# the archive's. This line runs when Python starts, and moves those folders to the end.
OWN_PACKAGES_FIRST = (
    "import os, sys; sys.path[:] = (lambda path, given: sorted(path, key=lambda p: p in given))"
    "(sys.path, [os.path.abspath(p) for p in os.environ.get('PYTHONPATH', '').split(':') if p])\n"
)


def find_conda() -> str:
    """Return the first of micromamba, mamba and conda that is installed."""
    for name in ("micromamba", "mamba", "conda"):
        variable = f"{name.removeprefix('micro').upper()}_EXE"
        if found := shutil.which(name) or os.environ.get(variable):
            return found
    raise MonaiTritonError(
        "packing needs micromamba, mamba or conda, and none is on PATH. micromamba is a single "
        "file: https://mamba.readthedocs.io/en/latest/installation/micromamba-installation.html"
    )


def _check_runtimes(repository: Path, target: TritonRelease) -> None:
    """Refuse a release that cannot run one of the networks."""
    for name, model in survey(repository).items():
        key = layout.runtime_of(model.config) if model.config and model.kind == "network" else None
        if key and target.release < (runtime := RUNTIMES[key]).first_triton:
            raise MonaiTritonError(
                f"{name} is in {runtime.title}'s format, which needs Triton {runtime.first_triton} "
                f"or later, not {target.release}. Pack for such a release, or remove the model and "
                f"add it without --runtime {key}."
            )


def pack(repository: Path, target: TritonRelease, say: Say) -> None:
    """Write the archive for the repository's models. A failure leaves the old one in place."""
    if os.uname()[::4] != ("Linux", "x86_64"):
        raise MonaiTritonError("the environment is for Linux on x86-64, and must be built there")
    models = [model for model in models_to_pack(repository) if model.name != PROGRESS_MODEL]
    if not models:
        raise MonaiTritonError(f"no model in {repository} names {layout.ARCHIVE}")
    _check_runtimes(repository, target)
    conda = find_conda()
    if target.release > NEWEST:
        say(f"Warning: assuming that {target.release} needs what {NEWEST}, the newest known, does.")
    # One real file, which Triton unpacks once for all the models that link to it.
    archive = min(models, key=lambda model: model.name != DEFAULT_MODEL) / layout.ARCHIVE
    cache_folder().mkdir(parents=True, exist_ok=True)  # /tmp is often too small
    with tempfile.TemporaryDirectory(prefix="pack-", dir=cache_folder()) as work:
        prefix = Path(work) / "env"
        say(f"Installing {target.flavour} for Triton {target.release}...")
        _install(conda, prefix, target)
        with atomic_write(archive, suffix=".tar.gz") as partial:
            say("Packing...")
            _pack(prefix, partial)
            # conda-pack leaves it readable by its owner alone, and Triton may run as another user.
            shutil.copymode(archive.with_name(layout.CONFIG), partial)
            shutil.rmtree(prefix)  # so that the check cannot lean on it
            say("Checking...")
            contents = check_archive(partial, target, Path(work) / "elsewhere")
    models.append(_write_progress_model(repository))
    for link in {model / layout.ARCHIVE for model in models} - {archive}:
        link.unlink(missing_ok=True)
        link.symlink_to(layout.link_to(archive))
    upgrades.add_missing_cards(repository, say)
    say(f"Wrote {archive} ({archive.stat().st_size / 1e6:,.0f} MB): {contents}.")


def _write_progress_model(repository: Path) -> Path:
    """Copy in the model that tells clients their progress, whose code is in the archive."""
    source = Path(monai_triton_server.__path__[0], "backend", "models", PROGRESS_MODEL)
    bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, repository / PROGRESS_MODEL, ignore=bytecode, dirs_exist_ok=True)
    return repository / PROGRESS_MODEL


def _install(conda: str, prefix: Path, target: TritonRelease) -> None:
    packages = ("--override-channels", "-c", "conda-forge", "--file", target.locks / "conda.txt")
    _run(conda, "create", "--yes", "--quiet", "--prefix", prefix, *packages)
    pip = (prefix / "bin" / "python", "-I", "-m", "pip")
    _run(*pip, "install", "--quiet", "--no-deps", "--requirement", target.locks / "pip.txt")
    site = prefix / "lib" / f"python{target.python}" / "site-packages"
    # Copied: an installed package has no source to build, and conda-pack refuses an editable one.
    for package in (monai_triton, monai_triton_server):
        bytecode = shutil.ignore_patterns("__pycache__")
        shutil.copytree(package.__path__[0], site / package.__name__, ignore=bytecode)
    (site / "monai-triton.pth").write_text(OWN_PACKAGES_FIRST)
    stamp = {"triton": target.release, "flavour": target.flavour, "engine": layout.engine_digest()}
    (prefix / "bin" / STAMP).write_text(json.dumps(stamp))


def _run(*command: str | Path) -> None:
    environment = os.environ | {"PYTHONNOUSERSITE": "1"}
    done = subprocess.run(command, text=True, capture_output=True, env=environment)
    if done.returncode:
        program, output = Path(command[0]).name, (done.stdout + done.stderr).strip()[-1500:]
        raise MonaiTritonError(f"{program} could not install the environment:\n{output}")


def _pack(prefix: Path, archive: Path) -> None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that it finds no package cache of conda's
            environment = conda_pack.CondaEnv.from_prefix(str(prefix))
        environment.files.sort(key=lambda file: not file.target.endswith(STAMP))
        environment.pack(
            str(archive), format="tar.gz", compress_level=3, n_threads=usable_cores(), force=True
        )
    except conda_pack.CondaPackException as error:
        raise MonaiTritonError(f"conda-pack failed: {error}") from error
