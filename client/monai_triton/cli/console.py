"""How `monai-triton` and `monai-triton-server` start, print and end."""

import contextlib
import datetime
import io
import os
import re
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import Annotated, TextIO

import typer

from monai_triton.allowance import limit_threads
from monai_triton.core import VERSION
from monai_triton.core.errors import MonaiTritonError
from monai_triton.extras import extra_named_in

_LOGGING = threading.Lock()


def say(text: str, file: TextIO | None = None) -> None:
    """Print a line. Names and DICOM text may hold control characters, which are escaped."""
    safe = re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)
    print(safe, file=file, flush=True)


def note(text: str) -> None:
    """Print a line to stderr, where everything goes that is not a result."""
    say(text, sys.stderr)


def log(line: str) -> None:
    """Print a line of a service's log to stderr, with the time."""
    with _LOGGING, contextlib.suppress(OSError):  # a full disk or a closed pipe stops no work
        note(f"{datetime.datetime.now():%Y-%m-%d %H:%M:%S} {line}")


def _show_version(asked: bool) -> None:
    if asked:
        print(f"monai-triton {VERSION}")
        raise typer.Exit


def _common_options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


def new_app(purpose: str) -> typer.Typer:
    """Return a program that has --version and plain help, and no commands yet."""
    return typer.Typer(
        callback=_common_options,
        help=purpose,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,  # Rich would double the time that --help takes
        pretty_exceptions_enable=False,
    )


def _end(number: int, _: object) -> None:
    """End the program, unless it is ending: SLURM repeats its SIGTERM while a table is being written."""
    error = sys.exc_info()[1]
    while error and not isinstance(error, SystemExit):
        error = error.__context__
    if not error:
        sys.exit(128 + number)


def run_app(app: typer.Typer) -> None:
    """Run a program. A `MonaiTritonError` ends it with status 1, and SIGTERM acts as Ctrl-C."""
    signal.signal(signal.SIGTERM, _end)
    limit_threads()
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may hold what the terminal cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    try:
        app()
    except MonaiTritonError as error:
        for line in f"error: {error}".split("\n"):
            note(line)
        sys.exit(1)


@contextlib.contextmanager
def wrong_call() -> Iterator[None]:
    """Report a `ValueError` in the block as a mistake in the arguments, with status 2."""
    from monai_triton.core.errors import TokenError

    try:
        yield
    except TokenError as error:  # it may come from the environment, where usage is no help
        print(f"error: {error}", file=sys.stderr)
        raise typer.Exit(2) from error
    except ValueError as error:
        raise typer.BadParameter(str(error)) from error


def tell_outcome(problems: Iterable[str], summary: Iterable[str], notices: Iterable[str]) -> None:
    """Print what came of a command that reads a results folder. Only the summary goes to stdout."""
    errors = ErrorPrinter()
    for problem in problems:
        errors.tell(f"error: {problem}")
    for line in summary:
        say(line)
    for notice in notices:
        note(f"note: {notice}")


class ErrorPrinter:
    """Prints errors. A missing extra is named only once, however many scans fail for it."""

    def __init__(self) -> None:
        self._extras: set[str] = set()

    def tell(self, line: str) -> None:
        """Print an error's line to stderr, unless it asks for an extra that was named already."""
        if (extra := extra_named_in(line)) not in self._extras:
            note(line)
        self._extras |= {extra} if extra else set()
