"""What a repository keeps of the versions that `remove` took out of it."""

from pathlib import Path

from pydantic import PositiveInt

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import SpecError, VersionedJson

REMOVED = ".removed.json"
# A backup is a file in the root, since Triton takes every folder there for a model.
# .gitignore and .dockerignore have this pattern too.
BACKUP_PATTERN = "removed-*.tar"


class Removed(VersionedJson):
    """The content of `.removed.json`, in the repository's root."""

    # By model. `add` counts on from here, so that a pinned number never means other weights.
    highest_version: dict[str, PositiveInt] = {}  # noqa: RUF012 (pydantic copies it)
    # The sha256 by MODEL/VERSION/FILE, by which a network is still known when its caller is gone.
    networks: dict[str, str] = {}  # noqa: RUF012

    @classmethod
    def read(cls, repository: Path) -> "Removed":
        """Read the record, which is empty if nothing was ever removed."""
        file = repository / REMOVED
        try:
            return cls.parse(file.read_bytes(), str(file))
        except FileNotFoundError:
            return cls()
        except (OSError, SpecError) as error:
            raise MonaiTritonError(
                f"{error}. Restore that file, or delete it and let removed versions' numbers be "
                "used again"
            ) from error
