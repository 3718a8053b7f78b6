"""Models that nnU-Net v2 has trained, and TotalSegmentator's among them."""

from pathlib import Path

from monai_triton_server.sources.bundle.config import config_file
from monai_triton_server.sources.nnunet import folders
from monai_triton_server.sources.nnunet.source import NnunetSource
from monai_triton_server.sources.nnunet.tasks import TASKS
from monai_triton_server.sources.nnunet.totalsegmentator import TotalSegmentatorSource


def find(text: str, scratch: Path, trust: bool) -> NnunetSource | TotalSegmentatorSource | None:
    """Return the trained models in the folder or zip at this path, or else the task of this name."""
    path = Path(text).expanduser()
    if found := folders.find(path):
        return NnunetSource(text, found, scratch)
    known = text in TASKS and not config_file(path)
    return TotalSegmentatorSource(TASKS[text], scratch) if known else None
