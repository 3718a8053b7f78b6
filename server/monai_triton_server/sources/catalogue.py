"""What `add` knows by name: the recipes and TotalSegmentator's tasks. This imports no torch."""

import difflib
import json
import re
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from monai_triton_server.messages import aligned
from monai_triton_server.sources.recipes import RECIPES
from monai_triton_server.sources.totalsegmentator.tasks import TASKS

_HEADINGS = ("MODEL", "MODALITY", "LABELS", "WEIGHTS", "LICENCE", "WHAT IT FINDS")


@dataclass(frozen=True)
class CatalogueEntry:
    """A model that can be added by its name."""

    name: str
    modality: str | None
    subject: str
    licence: str | None
    weights: Literal["downloaded", "included", "your own"]
    labels: tuple[str, ...]
    matching: tuple[str, ...] = ()  # the labels that a search has found


def entries() -> Iterator[CatalogueEntry]:
    """Yield the tasks, and then the recipes."""
    for name, task in TASKS.items():
        weights: Literal["downloaded", "your own"] = "downloaded" if task.release else "your own"
        yield CatalogueEntry(name, task.modality, task.subject, task.licence, weights, task.labels)
    yield from (_recipe(name, folder) for name, folder in RECIPES.items())


def _recipe(name: str, folder: Path) -> CatalogueEntry:
    metadata = json.loads((folder / "configs/metadata.json").read_bytes())
    tensors, recipe = metadata["network_data_format"], metadata["monai_triton"]
    classes = tensors["outputs"]["pred"]["channel_def"].values()
    included = (folder / "models").exists()
    return CatalogueEntry(
        name,
        tensors["inputs"]["image"].get("modality"),
        metadata["task"],
        metadata.get("license"),
        "included" if included else "downloaded" if "download" in recipe else "your own",
        tuple(label for label in classes if label != "background"),
    )


def search(text: str) -> Iterator[CatalogueEntry]:
    """Yield the models that have all the words in one label, or else in what is said of the model.

    The model whose name is the text comes with all its labels.
    """
    # A short word must begin one, or CT would find every rectus. A plural finds its singular.
    patterns = [
        re.compile(
            word.removesuffix("s") if len(word) > 4 else rf"\b{word.removesuffix('s') or word}"
        )
        for word in _plain(text).split()
    ]

    def has_all(*texts: str) -> bool:
        return all(pattern.search(_plain(" ".join(texts))) for pattern in patterns)

    for entry in entries():
        named = _plain(entry.name) == _plain(text)
        matching = entry.labels if named else tuple(filter(has_all, entry.labels))
        if matching or has_all(entry.name, entry.subject, entry.modality or ""):
            yield replace(entry, matching=matching)


def _plain(text: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", text.casefold()))


def table(found: Sequence[CatalogueEntry]) -> Iterator[str]:
    """Yield a line for each model, and below it the labels that match."""
    rows = [
        (e.name, e.modality or "", str(len(e.labels)), e.weights, e.licence or "", e.subject)
        for e in found
    ]
    heading, *lines = aligned([_HEADINGS, *rows])
    yield heading
    for entry, line in zip(found, lines, strict=True):
        yield line
        yield from (f"    {part}" for part in textwrap.wrap(", ".join(entry.matching), 96))


def suggestion(text: str) -> str:
    """Return the end of a message that offers the names nearest to the text, if any is near."""
    names = {name.casefold(): name for name in (*TASKS, *RECIPES)}
    near = [names[name] for name in difflib.get_close_matches(text.casefold(), names, 3, 0.75)]
    return f"; did you mean {' or '.join(near)}?" if near else ""
