"""The backup of a `remove`: a plain tar file of the removed folders, and then their manifest."""

import io
import shutil
import tarfile
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import IO, Annotated

from pydantic import Field

from monai_triton.core.digests import stream_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import VersionedJson
from monai_triton_server.removing.selection import MAY_BE_LINKS

_MANIFEST = "removal.json"


class BackupManifest(VersionedJson):
    """The content of `removal.json`. Paths are from the repository's root."""

    # Each is MODEL or MODEL/VERSION, in the order in which they were removed.
    folders: tuple[Annotated[str, Field(pattern=r"^[^./][^/]*(/[0-9]+)?$")], ...]
    contents: dict[str, str | None]  # each file's sha256; None for a folder or a link
    kept_networks: dict[str, str]  # the sha256 of each network file that is needed, and stayed
    configs: dict[str, str]  # of each model that lost only versions, as it was before


def write_backup(repository: Path, manifest: BackupManifest, stream: IO[bytes]) -> None:
    """Pack the manifest's contents. The manifest comes last, so a file that is cut short has none."""
    with tarfile.open(fileobj=stream, mode="w") as tar:
        for name in manifest.contents:
            tar.add(repository / name, name, recursive=False)
        text, member = manifest.dumps().encode(), tarfile.TarInfo(_MANIFEST)
        member.size, member.mode = len(text), 0o600
        tar.addfile(member, io.BytesIO(text))


class Backup:
    """An open backup, which was seen to be whole and to hold nothing outside its folders."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._members = {member.name: member for member in tar}
        manifest = self._members.get(_MANIFEST)
        if not (manifest and manifest.isfile()):
            raise MonaiTritonError("it is cut short, or `remove` did not write it")
        self.manifest = BackupManifest.parse(self.open(_MANIFEST).read(), _MANIFEST)
        del self._members[_MANIFEST]
        if self._members.keys() != self.manifest.contents.keys():
            raise MonaiTritonError("it holds other files than its manifest lists")
        for name in (*self.manifest.folders, *self._members):
            self._check(name)

    def _check(self, name: str) -> None:
        member, path = self._members.get(name), PurePath(name)
        parent = self._members.get(str(path.parent))
        if name in self.manifest.folders:
            in_place = member and member.isdir()
        else:
            in_place = parent and parent.isdir() and path.name != ".." and str(path) == name
        may_be_link = len(path.parts) == 2 and path.name in MAY_BE_LINKS
        if not (member and in_place) or (member.issym() and not may_be_link):
            raise MonaiTritonError(f"`remove` would not have packed {name}")
        is_file = not (member.isdir() or member.issym())
        if self.manifest.contents[name] != (stream_digest(self.open(name)) if is_file else None):
            raise MonaiTritonError(f"{name} in it is damaged")

    def members_in(self, folder: str) -> Sequence[tarfile.TarInfo]:
        """Return one of the manifest's folders and all that is in it, parents first."""
        names = sorted(name for name in self._members if PurePath(name).is_relative_to(folder))
        return [self._members[name] for name in names]

    def open(self, name: str) -> IO[bytes]:
        """Return the bytes of a packed file."""
        if not (stream := self._tar.extractfile(self._members[name])):
            raise MonaiTritonError(f"{name} in it is not a file")
        return stream

    def copy(self, name: str, target: IO[bytes]) -> None:
        """Write the bytes of a packed file to a stream."""
        shutil.copyfileobj(self.open(name), target)
