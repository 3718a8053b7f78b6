"""One version of a pipeline, and whether it and its network are still what `add` wrote.

Messages name files from the repository's root, since they may be sent to clients.
"""

import contextlib
import functools
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import cast

from monai_triton.core.digests import current_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan import stored
from monai_triton_server.plan.stored import (
    About,
    Export,
    PipelineSpec,
    Proof,
    VersionedJson,
    VersionedJsonT,
)
from monai_triton_server.repository.files import ABOUT, CONFIG, EXPORT, PIPELINE, PROOF, versions

# Set by a launcher that loads a model again without a version that has failed.
FAIL_DAMAGED_VARIABLE = "MONAI_TRITON_FAIL_DAMAGED"


class DamagedError(MonaiTritonError):
    """A version cannot be trusted to give the masks that it was proved to give."""

    code = "damaged"


@dataclass(frozen=True)
class PipelineVersion:
    """A version's folder, and the records in it."""

    folder: Path
    spec: PipelineSpec
    export: Export
    about: About = field(default_factory=About)

    @classmethod
    def read(cls, folder: Path) -> "PipelineVersion":
        """Read a version's records. Raises `DamagedError` if one is missing or unreadable."""
        spec = read_record(PipelineSpec, folder / PIPELINE)
        about = read_record(About, folder / ABOUT) if (folder / ABOUT).exists() else About()
        if spec.stages or (folder / EXPORT).exists() or len(versions(folder.parent)) > 1:
            export = read_record(Export, folder / EXPORT)
            if len(export.chain) != len(spec.chain):
                raise DamagedError(f"{short_name(folder / EXPORT)} is not of this {PIPELINE}")
            return cls(folder, spec, export, about)
        # A checkout's only version, whose network the user may have put in place by hand.
        return cls(folder, spec, Export(), about)

    @property
    def chain(self) -> list["PipelineVersion"]:
        """This version, and then each of its stages as if that were the version."""
        stages = zip(self.spec.chain[1:], self.export.chain[1:], strict=True)
        return [self, *(PipelineVersion(self.folder, spec, export) for spec, export in stages)]

    @property
    def proof(self) -> Proof | None:
        """The record of the proof, if there is a readable one. Serving does not depend on it."""
        return read_if_whole(Proof, self.folder / PROOF)

    @property
    def network_version(self) -> int:
        """The number of the network's version: the recorded one, or else this version's own."""
        return self.export.network_version or int(self.folder.name)

    @property
    def network_folder(self) -> Path:
        """The folder of the network's version that this version calls."""
        return self.folder.parents[1] / self.spec.network.model / str(self.network_version)

    @property
    def network_file(self) -> Path | None:
        """The network's file, or None if no name and digest are recorded."""
        recorded = self.export.network_file
        return self.network_folder / recorded.name if recorded else None

    def check_network(self) -> None:
        """Raise `DamagedError` if one of the network's files is there, and is not the recorded one."""
        if not (file := self.network_file):
            return
        chosen = self.network_setting("default_model_filename")
        if chosen and chosen not in (recorded.name for recorded in self.export.files):
            raise DamagedError(
                f"{self.spec.network.model}'s config names another file than {short_name(file)}"
            )
        for recorded in self.export.files:
            self._check_file(self.network_folder / recorded.name, recorded.sha256)

    def network_setting(self, name: str) -> str | None:
        """Return the first value of a field in the network's config, if that has it and can be read."""
        # Found by pattern, since the packed environment has no protobuf to parse a config with.
        pattern = rf"""^[^#\n]*\b{name}\s*:\s*(?:["']([^"']+)|(\w+))"""
        with contextlib.suppress(OSError):
            config = (self.network_folder.parent / CONFIG).read_text("utf-8", "replace")
            if found := re.search(pattern, config, re.M):
                return found[1] or found[2]
        return None

    def _check_file(self, file: Path, sha256: str) -> None:
        try:
            found = current_digest(file)
        except FileNotFoundError:
            return
        except OSError as error:
            raise DamagedError(f"{short_name(file)} cannot be read: {error.strerror}") from error
        if found != sha256:
            raise DamagedError(
                f"{short_name(file)} is not the network that {'/'.join(self.folder.parts[-2:])} was "
                "exported with: it was replaced, or not copied whole"
            )


def read_if_whole(kind: type[VersionedJsonT], file: Path) -> VersionedJsonT | None:
    """Read a record, or return None if it is missing or damaged."""
    try:
        return read_record(kind, file)
    except DamagedError:
        return None


def has_digest(file: Path, sha256: str) -> bool:
    """Whether the file is there, can be read, and has this digest."""
    try:
        return file.is_file() and current_digest(file) == sha256
    except OSError:
        return False


def short_name(file: Path) -> str:
    """Return the name of a version's file as MODEL/VERSION/NAME."""
    return "/".join(file.parts[-3:])


def read_record(kind: type[VersionedJsonT], file: Path) -> VersionedJsonT:
    """Read one of a version's JSON files. Raises `DamagedError`."""
    try:
        return cast(VersionedJsonT, _parsed(kind, file.read_bytes(), short_name(file)))
    except FileNotFoundError as error:
        raise DamagedError(f"{short_name(file)} is missing") from error
    except OSError as error:
        raise DamagedError(f"{short_name(file)} cannot be read: {error.strerror}") from error
    except stored.SpecError as error:
        raise DamagedError(str(error)) from error


# The embedded server looks at every model twice a second, on the cores that the networks need.
@functools.lru_cache(1024)
def _parsed(kind: type[VersionedJson], content: bytes, name: str) -> VersionedJson:
    return kind.parse(content, name)
