"""Which of a manifest's columns hold a rater's references, such as `reference_anna`."""

import os
import re
from collections.abc import Sequence

from monai_triton.formats.drawn.paths import is_named_as_mask, reference_files

_HEADER = re.compile(r"reference(?:[\W_]+|(?=\d))(\w.*?)\W*", re.I | re.S)
_OF_SCANS = re.compile(r"(image|scan|series|study)s?([\W_\d].*)?", re.I)


def rater_named(header: str) -> str | None:
    """Return the rater that a column would be of, going by its name alone."""
    named = _HEADER.fullmatch(header)
    return named[1] if named and not _OF_SCANS.fullmatch(named[1]) else None


def rater_of(header: str, paths: Sequence[str]) -> str | None:
    """Return the rater's name, or None for a user's own column, such as `reference_date`.

    `paths` are the column's filled cells, taken as paths. Half of them must be masks.
    """
    if not ((rater := rater_named(header)) and paths):
        return None
    # A word such as `CT` may happen to be a folder's name, but then several cases share it.
    own_folders = len(set(paths)) == len(paths)
    masks = sum(
        is_named_as_mask(path)
        or bool(own_folders and os.path.isdir(path) and reference_files(path))
        for path in paths
    )
    return rater if 2 * masks >= len(paths) else None
