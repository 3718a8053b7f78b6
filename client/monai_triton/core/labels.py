"""Which of a model's labels a request asks for. The client and the server read that alike."""

import difflib
from collections.abc import Sequence

from monai_triton.core.card import CardLabel
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some


def select_labels(labels: Sequence[CardLabel], wanted: Sequence[str]) -> list[CardLabel]:
    """Those that `wanted` names, by name or else by value, in the model's own order."""
    if not wanted:
        raise ScanError("labels must name at least one label", "parameter")
    chosen = [label for text in wanted for label in _named(labels, text)]
    return [label for label in labels if label in chosen]


def _named(labels: Sequence[CardLabel], text: str) -> list[CardLabel]:
    for found in (
        [label for label in labels if label["name"] == text],
        [label for label in labels if _loosely(label["name"]) == _loosely(text)],
        [label for label in labels if str(label["value"]) == text.strip()],
    ):
        if found:
            return found
    names = [label["name"] for label in labels]
    close = difflib.get_close_matches(text, names, 1)
    hint = f"did you mean {close[0]!r}?" if close else f"it has {some(names, 12)}"
    raise ScanError(f"the model has no label {text!r}; {hint}", "parameter")


def _loosely(name: str) -> list[str]:
    return name.casefold().replace("_", " ").split()
