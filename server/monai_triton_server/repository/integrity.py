"""One version of a pipeline, and whether it and its network are still what `add` wrote.

Messages name files from the repository's root, since they may be sent to clients.
"""

import contextlib
import re
from dataclasses import dataclass, field
from pathlib import Path

from monai_triton.core.digests import current_digest
from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import (
    About,
    Export,
    PipelineSpec,
    Proof,
    SpecError,
    VersionedJsonT,
)
from monai_triton_server.repository.files import (
    ABOUT,
    CONFIG,
    EXPORT,
    PIPELINE,
    PROOF,
    versions,
)

# Set by a launcher that loads a model again without a version that has failed.
FAIL_DAMAGED_VARIABLE = "MONAI_TRITON_FAIL_DAMAGED"
# Found by pattern, since the packed environment has no protobuf to parse a config with.
_DEFAULT_FILE = re.compile(rb"""^[^#\n]*default_model_filename\s*:\s*["']([^"']+)""", re.M)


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
        """Raises `DamagedError` if a record is missing or unreadable."""
        spec = read_spec(folder)
        about = _read(About, folder / ABOUT) if (folder / ABOUT).exists() else About()
        if (folder / EXPORT).exists() or len(versions(folder.parent)) > 1:
            return cls(folder, spec, _read(Export, folder / EXPORT), about)
        # A checkout's only version, whose network the user may have put in place by hand.
        return cls(folder, spec, Export(), about)

    @property
    def proof(self) -> Proof | None:
        """None if there is no record of one that can be read. Serving does not depend on it."""
        try:
            return _read(Proof, self.folder / PROOF)
        except DamagedError:
            return None

    @property
    def network_version(self) -> int:
        """The recorded one, or else the one with this version's own number."""
        return self.export.network_version or int(self.folder.name)

    @property
    def network_folder(self) -> Path:
        """Of the network's version that this one calls."""
        return self.folder.parents[1] / self.spec.network.model / str(self.network_version)

    @property
    def network_file(self) -> Path | None:
        """None if the record is too old to name it."""
        recorded = self.export.network_file
        return self.network_folder / recorded.name if recorded else None

    def check_network(self) -> None:
        """Raises if the network's file is there, and is not the recorded one."""
        file, recorded = self.network_file, self.export.network_file
        if not (file and recorded):
            return
        with contextlib.suppress(OSError):
            chosen = _DEFAULT_FILE.search((file.parents[1] / CONFIG).read_bytes())
            if chosen and chosen[1] != recorded.name.encode():
                raise DamagedError(
                    f"{self.spec.network.model}'s config names another file than {short(file)}"
                )
        try:
            found = current_digest(file)
        except FileNotFoundError:
            return
        except OSError as error:
            raise DamagedError(f"{short(file)} cannot be read: {error.strerror}") from error
        if found != recorded.sha256:
            raise DamagedError(
                f"{short(file)} is not the network that {'/'.join(self.folder.parts[-2:])} was "
                "exported with: it was replaced, or not copied whole"
            )


def read_spec(folder: Path) -> PipelineSpec:
    """The pipeline.json in a version's folder. Raises `DamagedError`."""
    return _read(PipelineSpec, folder / PIPELINE)


def short(file: Path) -> str:
    """A version's file as MODEL/VERSION/NAME."""
    return "/".join(file.parts[-3:])


def _read(kind: type[VersionedJsonT], file: Path) -> VersionedJsonT:
    try:
        return kind.parse(file.read_text("utf-8-sig", "replace"), short(file))
    except FileNotFoundError as error:
        raise DamagedError(f"{short(file)} is missing") from error
    except OSError as error:
        raise DamagedError(f"{short(file)} cannot be read: {error.strerror}") from error
    except SpecError as error:
        raise DamagedError(str(error)) from error
