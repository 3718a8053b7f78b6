"""The backup of a `remove`: a plain tar file of the removed folders, and then their manifest."""

import io
import tarfile
from pathlib import Path, PurePath
from typing import IO, Annotated

from pydantic import Field

from monai_triton.core.digests import stream_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import VersionedJson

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


def check_backup(tar: tarfile.TarFile) -> BackupManifest:
    """Return a backup's manifest. Raises if the backup is damaged, or could write elsewhere."""
    if tar.getnames()[-1:] != [_MANIFEST] or not (stream := tar.extractfile(_MANIFEST)):
        raise MonaiTritonError("it is cut short, or `remove` did not write it")
    manifest, found = BackupManifest.parse(stream.read(), _MANIFEST), {}
    for member in tar.getmembers()[:-1]:
        parts = PurePath(member.name).parts
        if ".." in parts or (member.issym() and len(parts) != 2):
            raise MonaiTritonError(f"`remove` would not have packed {member.name}")
        stream = None if member.issym() else tar.extractfile(member)
        found[member.name] = stream_digest(stream) if stream else None
    if differing := dict(found.items() ^ manifest.contents.items()):
        raise MonaiTritonError(f"{min(differing)} in it is damaged")
    return manifest
