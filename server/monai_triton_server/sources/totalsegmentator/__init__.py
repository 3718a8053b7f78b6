"""TotalSegmentator's tasks by name. The catalogue reads `tasks`, so torch is imported only in `find`."""

from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton_server.sources.totalsegmentator.tasks import TASKS

if TYPE_CHECKING:
    from monai_triton_server.sources.base import Source


def find(text: str, scratch: Path, trust: bool) -> "Source | None":
    """Return the task of this name, unless the working directory has a bundle of that name."""
    from monai_triton_server.sources.bundle.config import config_file
    from monai_triton_server.sources.totalsegmentator.source import TotalSegmentatorSource

    known = text in TASKS and not config_file(Path(text))
    return TotalSegmentatorSource(TASKS[text], scratch) if known else None
