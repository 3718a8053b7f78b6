"""What the commands that run until Ctrl-C share: their options' types, and their log."""

import contextlib
import datetime
import math
import threading
from typing import Annotated

import typer

from monai_triton.cli import console

HOUR_S = 3600
_ONE_LINE = threading.Lock()

Host = Annotated[str, typer.Option(help="The address to listen on. 0.0.0.0: all.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0: a free one.")]


def finite(value: float) -> float:
    """A callback for an option that is a size or a time."""
    if not 0 <= value < math.inf:
        raise typer.BadParameter("it must be a number of 0 or more")
    return value


def log(line: str) -> None:
    """A line with its time, to stderr."""
    with _ONE_LINE, contextlib.suppress(OSError):  # a full disk or a closed pipe stops no work
        console.note(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S} {line}")
