"""The `monai-triton` command."""

from monai_triton.cli import console
from monai_triton.cli.commands import app, segment

__all__ = ["app", "console", "main", "segment"]


def main() -> None:
    """The entry point."""
    console.run_app(app)
