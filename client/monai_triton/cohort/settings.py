"""What all the scans of one run share."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.core.contract import Limits
from monai_triton.core.errors import OutputError
from monai_triton.finding.found import Found

if TYPE_CHECKING:
    from monai_triton.finding.pacs import Pacs


@dataclass(frozen=True)
class Settings:
    """The user's options, and what `completed` adds once the model and the scans are known."""

    mode: str
    keep_largest: bool | None
    version: int | None
    formats: tuple[str, ...]
    preview: bool
    identify: bool
    retry_failed: bool
    overwrite: bool
    store_in: "Pacs | None"
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    inputs: frozenset[Path] = frozenset()  # the real paths of those that an output could land on

    def completed(self, limits: Limits, scans: Iterable[Found], out: Path) -> "Settings":
        """With the model's limits, and the scans' files that lie in `out` or beside it."""
        out = Path(os.path.realpath(out))
        paths = (Path(os.path.realpath(path)) for scan in scans for path in scan.paths)
        near = frozenset(path for path in paths if path.parent in (out, out.parent))
        return replace(self, limits=limits, inputs=near)

    def refuse_input(self, path: Path) -> None:
        """Raise if writing there would destroy any of the run's scans."""
        if Path(os.path.realpath(path)) in self.inputs:
            raise OutputError(f"{path} is an input, and is not overwritten")
