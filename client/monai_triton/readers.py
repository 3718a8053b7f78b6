"""Readers' names. Two that are equal once `folded` are one reader's, and "" is the unnamed one's."""

import unicodedata
from collections.abc import Iterable

from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.files import folded

UNNAMED = "(unnamed)"  # stands for the unnamed reader among other readers' names
_LONGEST = 64
_UNPRINTABLE = ("Cc", "Cf", "Cs")  # Unicode's categories
_JOINERS = "\u200c\u200d"  # unprintable too, but Persian and Indic names need them


def reader_name(text: str) -> str:
    """Return a name that was typed, in the form in which it is stored. Only "" gives ""."""
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    if any(unicodedata.category(c) in _UNPRINTABLE and c not in _JOINERS for c in text.strip()):
        cause = "cannot hold a control character, such as a tab or a line break"
    elif len(name) > _LONGEST:
        cause = f"may have up to {_LONGEST} characters, but this one has {len(name)}"
    elif text and not any(map(str.isalnum, name)):
        cause = "needs a letter or a digit"
    elif folded(name) == UNNAMED:
        cause = f"cannot be {UNNAMED}, which stands for the reader who gave no name"
    else:
        return name
    raise MonaiTritonError(f"a reader's name {cause}", "parameter")


def first_spellings(names: Iterable[str]) -> dict[str, str]:
    """Return, for each of these names, the first of them that is the same reader's."""
    firsts: dict[str, str] = {}
    return {name: firsts.setdefault(folded(name), name) for name in dict.fromkeys(names)}
