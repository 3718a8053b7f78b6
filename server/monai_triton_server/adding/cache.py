"""A cache of exported and proved spleen models, so that `run` starts quickly and without torch.

Each is one zip, which is replaced whole and unpacked for each run. So runs need no lock, never see
each other's work half-done, and learn of damage from its checksums.
"""

import contextlib
import importlib.metadata
import json
import os
import shutil
import zipfile
from collections.abc import Mapping
from pathlib import Path

import monai_triton
import monai_triton_server
from monai_triton.core.atomic import atomic_write
from monai_triton.core.digests import file_digest, sha256
from monai_triton.core.errors import OutputError
from monai_triton.extras import needs_extra
from monai_triton_server.messages import Say
from monai_triton_server.user_cache import cache_folder

_PUBLISHED = "spleen_ct_segmentation"
_FORMAT_VERSION = 1
_RECORD = "record.json"
_KEPT = 8
_LIBRARIES = ("torch", "monai", "numpy")
_CONFIG = "configs/inference.*"


def spleen_repository(weights: str | None, repository: Path, say: Say) -> None:
    """Make a new `repository` with `spleen_seg`, as `add_spleen` would."""
    key = _key(weights)
    file = cache_folder() / "exported" / f"{key}.zip"
    if key and _unpack(file, key, repository):
        return
    with needs_extra("server", "The embedded server"):
        from monai_triton_server.adding.add import add_spleen

    say("Exporting the network, and proving it..." + (" Later runs reuse it." if key else ""))
    loaded = add_spleen(repository, weights, lambda _: None)
    if key and key == _key(weights):  # or else the files have changed meanwhile
        try:
            _pack(repository, {"key": key, "weights": loaded}, file)
        except OutputError as error:
            say(f"Warning: the model cannot be kept: {error}")


def _key(weights: str | None) -> str | None:
    """Return a digest of all that decides the export, but for the weights that the zip records.

    Returns None for a name that may get other weights from one day to the next.
    """
    given = Path(os.path.expanduser(weights or _PUBLISHED))
    if weights not in (None, "demo", _PUBLISHED) and not os.path.exists(given):
        return None
    try:
        # A bundle in the working directory takes the place of the published one.
        bundles = [
            config.parents[1] for root in (given, Path(_PUBLISHED)) for config in _configs(root)
        ]
        ours = [*monai_triton.__path__, *monai_triton_server.__path__]
        folders = [
            *map(Path, ours),
            *(b / part for b in bundles for part in ("configs", "scripts")),
        ]
        files = [*filter(Path.is_file, [given]), *(f for folder in folders for f in _files(folder))]
        facts = [
            *(_FORMAT_VERSION, os.getuid(), weights),
            [(str(file.resolve()), file_digest(file)) for file in files],
            [str(file) for bundle in bundles for file in _files(bundle / "models")],
            [importlib.metadata.version(name) for name in _LIBRARIES],
        ]
    except (OSError, importlib.metadata.PackageNotFoundError):  # the export will explain it
        return None
    return sha256(json.dumps(facts).encode())


def _configs(folder: Path) -> list[Path]:
    """Return the config of the bundle in this folder, or else those of the bundles below it."""
    return sorted(folder.glob(_CONFIG)) or sorted(folder.glob(f"*/{_CONFIG}"))


def _files(folder: Path) -> list[Path]:
    return sorted(f for f in folder.rglob("[!.]*") if f.is_file() and f.suffix != ".pyc")


def _unpack(file: Path, key: str, repository: Path) -> bool:
    try:
        # A model is code, so in a shared cache only the user's own will do.
        with file.open("rb") as stream, zipfile.ZipFile(stream) as archive:
            record = json.loads(archive.read(_RECORD))
            if (
                os.fstat(stream.fileno()).st_uid != os.getuid()
                or record["key"] != key
                or any(file_digest(path) != digest for path, digest in record["weights"].items())
            ):
                return False
            archive.extractall(repository, record["files"])
    except Exception:  # damage takes many forms, and the remedy for all is to export again
        shutil.rmtree(repository, ignore_errors=True)
        return False
    with contextlib.suppress(OSError):
        file.touch()
    return True


def _pack(repository: Path, record: Mapping[str, object], file: Path) -> None:
    names = [str(f.relative_to(repository)) for f in _files(repository)]
    with atomic_write(file) as partial, zipfile.ZipFile(partial, "w") as archive:
        archive.writestr(_RECORD, json.dumps({**record, "files": names}))
        for name in names:
            archive.write(repository / name, name)
    with contextlib.suppress(OSError):  # another run may be tidying too
        own = [f for f in file.parent.glob("*.zip") if f.stat().st_uid == os.getuid()]
        for old in sorted(own, key=lambda f: f.stat().st_mtime)[:-_KEPT]:
            old.unlink()
