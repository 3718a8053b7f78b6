"""How the commands tell their user of progress, and of errors in other people's code."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from monai_triton.core.errors import MonaiTritonError

Say = Callable[[str], None]  # takes one line for the user


def megabytes(size_bytes: int) -> str:
    """Return a size as people read it, such as 19.3 MB."""
    return f"{size_bytes / 1e6:,.1f} MB"


@contextmanager
def explained(what: str) -> Iterator[None]:
    """Turn any error in the block into one line: `what`, and the innermost of its causes."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    except MonaiTritonError:
        raise
    except Exception as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
            if isinstance(cause, MonaiTritonError):  # ours, which MONAI has wrapped
                raise cause from None
        text = " ".join(str(cause).split())[:400]
        raise MonaiTritonError(f"{what}: {type(cause).__name__}: {text}") from error


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """Return a line for each row of a table, with its cells in columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
