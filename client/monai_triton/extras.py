"""Imports that need one of the distribution's extras."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from monai_triton.core.errors import MonaiTritonError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Turn a failed import in the block into a message that names the extra to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MonaiTritonError(
            f"{purpose} needs {error.name}, which comes with the '{extra}' extra: "
            f"run pip install '.[{extra}]' in the monai-triton checkout",
            "missing_extra",
        ) from error


def extra_named_in(message: str) -> str | None:
    """Return the extra that a message of `needs_extra` names. A record keeps only the message."""
    match = re.search(r"which comes with the '(\w+)' extra", message)
    return match[1] if match else None
