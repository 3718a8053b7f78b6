"""An archive for each release, with what its users have stored. `make.py` writes them."""

import contextlib
import shutil
import tarfile
from pathlib import Path

import filelock

FOLDER = Path(__file__).parent
RELEASES = sorted(file.name.removesuffix(".tar.xz") for file in FOLDER.glob("*.tar.xz"))
LATER_RELEASES = RELEASES[1:]  # 0.1.0 had only bundles, and only `segment`


def unpack(release, folder):
    """Anywhere, as after a user has moved it all. The files keep their times."""
    with tarfile.open(FOLDER / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


@contextlib.contextmanager
def home_of(release):
    """The empty folder in which it was made. Records hold absolute paths, so that is a fixed one."""
    home = Path(f"/tmp/monai-triton-{release}")
    with filelock.FileLock(f"{home}.lock", mode=0o666):
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir(0o700)
        try:
            yield home
        finally:
            shutil.rmtree(home)
