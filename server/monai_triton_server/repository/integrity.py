"""One version of a pipeline, and whether it and its network are still what `add` wrote.

Messages name files from the repository's root, since they may be sent to clients.
"""

from dataclasses import dataclass
from pathlib import Path

from monai_triton.errors import MonaiTritonError
from monai_triton_server.pipeline.spec import Export, PipelineSpec, SpecError, StoredT
from monai_triton_server.repository.files import EXPORT, PIPELINE, current_digest, versions


class DamagedError(MonaiTritonError):
    """A version cannot be trusted to give the masks that it was proved to give."""


@dataclass(frozen=True)
class PipelineVersion:
    folder: Path
    spec: PipelineSpec
    export: Export

    @classmethod
    def read(cls, folder: Path) -> "PipelineVersion":
        spec = read_spec(folder)
        if (folder / EXPORT).exists() or len(versions(folder.parent)) > 1:
            return cls(folder, spec, _read(Export, folder / EXPORT))
        # A checkout's only version, whose network the user may have put in place by hand.
        networks = versions(folder.parents[1] / spec.network.model)
        return cls(
            folder, spec, Export(network_version=networks[0] if len(networks) == 1 else None)
        )

    @property
    def network_version(self) -> int:
        """Never the newest, which belongs to another version of the pipeline."""
        return self.export.network_version or int(self.folder.name)

    @property
    def network_folder(self) -> Path:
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
    return _read(PipelineSpec, folder / PIPELINE)


def short(file: Path) -> str:
    """A version's file as MODEL/VERSION/NAME."""
    return "/".join(file.parts[-3:])


def _read(kind: type[StoredT], file: Path) -> StoredT:
    try:
        return kind.parse(file.read_text("utf-8-sig", "replace"), short(file))
    except FileNotFoundError as error:
        raise DamagedError(f"{short(file)} is missing") from error
    except OSError as error:
        raise DamagedError(f"{short(file)} cannot be read: {error.strerror}") from error
    except SpecError as error:
        raise DamagedError(str(error)) from error
