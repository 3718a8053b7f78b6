"""Export a training set from Python."""

import os
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from monai_triton.cohort.exporting.run import ExportOptions, export_folder
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.rpc.options import label_texts

_Path = str | os.PathLike[str]


def export(
    results: _Path,
    *,
    out: _Path,
    accepted: bool = False,
    models: str | Sequence[str] = (),
    labels: str | int | Iterable[str | int] | None = None,
    channels: str | Sequence[str] = (),
    number_cases: _Path | None = None,
) -> list[dict[str, Any]]:
    """Write a results folder's scans and masks as a training set, as `monai-triton export` does.

    This needs no server, and changes nothing in the results. Notices come as Python warnings.

    Args:
        results: The results folder.
        out: A new or empty folder, or an earlier export of these results.
        accepted: Whether to take only the cases whose present mask was accepted in review.
        models: The models whose masks to take, if the folder has several. The later one wins where
            they overlap. By default, those that the folder merges.
        labels: The labels to export, by name or by value. By default, all.
        channels: A name for each channel, such as `CT`. By default, the scans' modality.
        number_cases: A CSV file outside `out`. The cases are then exported under random numbers,
            and this file keeps the key.

    Returns:
        A row for each case, with its `case`, `status`, `reason`, `exported_as`, `corrected` and
        `fold`. The status is `exported`, `left_out` or `failed`.

    Raises:
        ValueError: An argument is wrong, or is needed for these results.
        ScanError: No case could be exported.
        OutputError: `results` is no results folder, or `out` or the key cannot be used.
    """
    if isinstance(number_cases, bool):
        raise ValueError("number_cases takes the name of a CSV file, which is to keep the key")
    options = ExportOptions(
        accepted,
        [models] if isinstance(models, str) else models,
        label_texts(labels) or (),
        [channels] if isinstance(channels, str) else channels,
        None if number_cases is None else Path(number_cases),
    )
    done = export_folder(Path(results), Path(out), options)
    if not done.summary:
        causes = some([*done.notices, *done.problems], 10)
        raise ScanError(f"no case was exported: {causes}", "no_case")
    failed = [f"{len(done.problems)} case(s) failed: {some(done.problems)}"] * bool(done.problems)
    for notice in (*failed, *done.notices):
        warnings.warn(notice, stacklevel=2)
    return done.rows
