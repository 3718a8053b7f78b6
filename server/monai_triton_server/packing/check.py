"""Try an archive as Triton will use it: unpacked elsewhere, and not activated."""

import itertools
import json
import subprocess
import tarfile
from pathlib import Path

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.packing.targets import TritonRelease
from monai_triton_server.repository import layout
from monai_triton_server.repository.survey import ModelFolder, survey

STAMP = "monai-triton.json"  # in the archive: what it was built for, and from which version

_TRIAL = """
import importlib, json, sys
import monai_triton_server, numpy, skimage.measure, torch, PIL.Image
for name in sys.argv[1:]:
    importlib.import_module(name)
if torch.version.cuda:
    import cupy, cupyx.scipy.ndimage
assert torch.ones(2).numpy().sum() == 2
print(json.dumps({
    "python": "%d.%d" % sys.version_info[:2], "numpy": numpy.__version__,
    "torch": torch.__version__, "cuda": torch.version.cuda, "package": monai_triton_server.__file__,
}))
"""


def check_archive(archive: Path, target: TritonRelease, scratch: Path) -> str:
    """Raise unless the archive suits the target. Returns the versions that it holds, as text."""
    scratch.mkdir()
    tar = subprocess.run(["tar", "-xf", archive, "-C", scratch], capture_output=True, text=True)
    if tar.returncode:
        raise MonaiTritonError(f"{archive.name} cannot be unpacked: {tar.stderr.strip()[:300]}")
    library = scratch / "lib" / "libstdc++.so.6"
    _require((scratch / "bin" / "activate").exists(), "it has no bin/activate")
    symbols = library.read_bytes() if library.exists() else b""
    _require(f"{target.glibcxx}\0".encode() in symbols, f"its libstdc++ lacks {target.glibcxx}")
    # The backend's own modules can be imported only by Triton.
    modules = [name for name, _ in layout.served_modules() if ".backend." not in name]
    trial = subprocess.run(
        [scratch / "bin" / "python", "-I", "-c", _TRIAL, *modules],
        env={"PATH": str(scratch / "bin"), "LD_LIBRARY_PATH": str(scratch / "lib")},
        capture_output=True,
        text=True,
    )
    _require(not trial.returncode, f"an import fails: {trial.stderr.strip()[-400:]}")
    found = json.loads(trial.stdout.splitlines()[-1])
    python, numpy, release = found["python"], found["numpy"], target.release
    _require(Path(found["package"]).is_relative_to(scratch.resolve()), "it lacks this package")
    _require(
        python == target.python, f"it has Python {python}, but {release} needs {target.python}"
    )
    _require((scratch / "lib" / f"libpython{python}.so.1.0").exists(), "it has no libpython")
    _require(target.takes_numpy_2 or numpy.startswith("1."), f"{release} cannot use NumPy {numpy}")
    _require(bool(found["cuda"]) != target.cpu, f"its torch is built for CUDA {found['cuda']}")
    cuda = f" for CUDA {found['cuda']}" if found["cuda"] else ""
    return f"Python {python}, NumPy {numpy}, torch {found['torch']}{cuda}"


def _require(holds: bool, problem: str) -> None:
    if not holds:
        raise MonaiTritonError(f"the packed environment is unfit: {problem}")


def read_stamp(archive: Path) -> dict[str, str]:
    """Read what the archive was built for. The stamp is packed first, so this is quick."""
    try:
        with tarfile.open(archive, "r|*") as tar:
            for entry in itertools.islice(tar, 16):
                if entry.name.endswith(STAMP) and (stream := tar.extractfile(entry)):
                    return dict(json.load(stream))
    except (tarfile.TarError, OSError, EOFError, ValueError) as error:
        raise MonaiTritonError(f"{archive} cannot be read: {error}") from error
    raise MonaiTritonError(f"{archive} was not built by monai-triton")


def models_to_pack(repository: Path) -> list[Path]:
    """Return the models that name the archive, but for hand-written ones with their own archive."""

    def has_its_own(model: ModelFolder) -> bool:
        if model.kind != "other" or not (model.folder / layout.ARCHIVE).exists():
            return False
        try:
            read_stamp(model.folder / layout.ARCHIVE)
        except MonaiTritonError:
            return True
        return False

    folders = sorted(m.folder for m in survey(repository).values() if not has_its_own(m))
    return [f for f in folders if layout.ARCHIVE.encode() in (f / layout.CONFIG).read_bytes()]
