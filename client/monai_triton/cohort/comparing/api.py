"""Compare two results folders from Python."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from monai_triton.cohort.comparing.run import compare_folders
from monai_triton.cohort.comparing.tables import COLUMNS

_Path = str | os.PathLike[str]


def compare(
    a: _Path,
    b: _Path,
    out: _Path,
    *,
    model_a: str | None = None,
    model_b: str | None = None,
    match: Mapping[str, str | Iterable[str]] | None = None,
    tolerance_mm: float = 2.0,
    corrected: bool = False,
) -> dict[str, list[dict[str, Any]]]:
    """Compare the masks and the scores of two results folders, as `monai-triton compare` does.

    Cases are paired by their scans, and every difference is B minus A. Neither folder is changed,
    and no server is needed. Notices, and the cases that could not be compared, come as Python
    warnings.

    Args:
        a: A results folder.
        b: Another results folder, or the same one if it has several models.
        out: The folder for the tables, the plots and index.html.
        model_a: The model to take from `a`. By default, each that has a counterpart in `b`.
        model_b: The model to take from `b`.
        match: For labels of `a`, their names in `b`, as in `{"spleen": "Milz"}`. Several labels
            that are joined by `+` count as one.
        tolerance_mm: How far apart A's and B's surfaces may be, and still agree in surface Dice.
        corrected: Whether to compare corrected masks in place of the models' own.

    Returns:
        The rows of each table, by its name: `agreement`, `paired_scores`, `differences`,
        `most_different` and `unpaired`.

    Raises:
        ValueError: An argument is wrong, or names a model or a label that its folder lacks.
        ScanError: The folders have no scan or no label in common.
        OutputError: `a` or `b` is no results folder, or `out` cannot be used.
    """
    pairs = (match or {}).items()
    matches = {key: text if isinstance(text, str) else "+".join(text) for key, text in pairs}
    done = compare_folders(
        (Path(a), Path(b)), Path(out), (model_a, model_b), matches, tolerance_mm, corrected
    )
    for notice in (*done.problems, *done.notices):
        warnings.warn(notice, stacklevel=2)
    return {table: list(done.rows(table)) for table in COLUMNS}
