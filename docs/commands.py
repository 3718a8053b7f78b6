"""A MkDocs hook that puts each command's `--help` into the reference."""

from collections.abc import Iterator

import typer

import monai_triton.cli
import monai_triton_server.cli

PLACEHOLDER = "<!-- commands -->"
PROGRAMS = {
    "monai-triton": monai_triton.cli.app,
    "monai-triton-server": monai_triton_server.cli.app,
}


def sections() -> Iterator[str]:
    """A heading for each program, and one for each of its commands with that command's help."""
    for program, app in PROGRAMS.items():
        group = typer.main.get_group(app)
        yield f"## {program}\n\n{group.help}"
        for name, command in group.commands.items():
            if not command.hidden:
                context = typer.Context(command, info_name=f"{program} {name}", terminal_width=79)
                yield f"### {name}\n\n```text\n{command.get_help(context)}\n```"


def on_page_markdown(markdown: str, **_: object) -> str:
    """Fill in the placeholder. MkDocs calls this for every page."""
    return markdown.replace(PLACEHOLDER, "\n\n".join(sections()))
