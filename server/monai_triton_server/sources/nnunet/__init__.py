"""Models that nnU-Net v2 has trained."""

from pathlib import Path

from monai_triton_server.sources.nnunet import folders
from monai_triton_server.sources.nnunet.selection import NnunetResults
from monai_triton_server.sources.nnunet.source import NnunetSource


def find(text: str, scratch: Path, trust: bool) -> NnunetSource | None:
    """Return the trained models in the folder or zip at this path."""
    found = folders.find(Path(text).expanduser())
    return NnunetSource(NnunetResults(text, found, scratch)) if found else None
