"""What a repository remembers of the versions that `remove` took out of it."""

from pathlib import Path

from pydantic import PositiveInt

from monai_triton.core.errors import MonaiTritonError
from monai_triton_server.plan.stored import SpecError, VersionedJson

REMOVED = ".removed.json"


class Removed(VersionedJson):
    """The content of `.removed.json`, in the repository's root."""

    # By model. `add` counts on from here, so that a pinned number never means other weights.
    highest_version: dict[str, PositiveInt] = {}  # noqa: RUF012 (pydantic copies it)
    # The sha256 by MODEL/VERSION/FILE: what shows that `add` wrote a network whose caller is gone.
    networks: dict[str, str] = {}  # noqa: RUF012

    @classmethod
    def read(cls, repository: Path) -> "Removed":
        """Empty if nothing was ever removed."""
        file = repository / REMOVED
        try:
            return cls.parse(file.read_text("utf-8-sig", "replace"), str(file))
        except FileNotFoundError:
            return cls()
        except (OSError, SpecError) as error:
            raise MonaiTritonError(
                f"{error}. Restore that file, or delete it and let removed versions' numbers be "
                "used again"
            ) from error
