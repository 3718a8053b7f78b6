"""A model as one YAML file, in MONAI's own names. It is served as the bundle that it stands for."""

from pathlib import Path

from monai_triton_server.sources.one_file.source import OneFileSource


def find(text: str, scratch: Path, trust: bool) -> OneFileSource | None:
    """Return the model in the YAML file at this path, or None if there is no such file."""
    path = Path(text).expanduser()
    known = path.suffix.lower() in (".yaml", ".yml") and path.is_file()
    return OneFileSource(path, scratch, trust) if known else None
