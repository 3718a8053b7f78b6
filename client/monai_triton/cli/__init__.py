"""The `monai-triton` command."""

from monai_triton.cli import console
from monai_triton.cli.commands import app

__all__ = ["app", "main"]


def main() -> None:
    """Run the command with the process's arguments."""
    console.run_app(app)
