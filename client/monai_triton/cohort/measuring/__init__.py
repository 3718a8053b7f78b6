"""Measures of masks and their scans, with no server.

`results` and `elsewhere` give the `cases`. `rows` measures a case, by `runs`, `shapes` and
`intensities`. `run` leads each case's rows into the `tables`, which go to `publishing`.
"""

import os
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from monai_triton.cohort.measuring.options import PERCENTILES, Bounds, MeasureOptions
from monai_triton.core.summary import some

_Path = str | os.PathLike[str]


def measure(
    results: _Path | None = None,
    *,
    out: _Path | None = None,
    percentiles: float | Iterable[float] = PERCENTILES,
    hu: str | Bounds | Iterable[str | Bounds] = (),
    levels: str | Sequence[str] = (),
    parts: bool = False,
    slices: bool = False,
    formats: str | Sequence[str] = (),
    labels: str | int | Iterable[str | int] = (),
    models: str | Sequence[str] = (),
    scans: _Path | Iterable[_Path] = (),
    masks: _Path | None = None,
    manifest: _Path | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    sheet: str | None = None,
    series: str | Sequence[str] = (),
    accept: str | Iterable[str] = (),
    identify: bool = False,
) -> list[dict[str, Any]]:
    """Measure each label of each case, as `monai-triton measure` does.

    This writes measures.csv and measures_wide.csv. It needs no server, uses corrected masks, and
    changes no mask. Notices come as Python warnings.

    Args:
        results: A results folder. In its place, give a `manifest`, or `scans` with `masks`.
        out: The folder for the tables. By default it is the results folder.
        percentiles: The percentiles of intensity, from 0 to 100.
        hu: Ranges of Hounsfield units, such as `[(-29, 150), (None, -950)]`. They include their ends.
        levels: Labels such as `vertebrae_L3`, at whose middle slice each label's area is taken.
        parts: Whether to count each label's separate parts, and list them in measures_parts.csv.
        slices: Whether to list each label's area on each axial slice in measures_slices.csv.
        formats: With `stl`, each label also gets a mesh.
        labels: The labels to measure, by name or by value. By default, all.
        models: The models to measure, if the results folder has several. By default, all.
        scans: Image files, DICOM folders, zips or globs.
        masks: A pattern such as `labels/{case}.nii.gz`, or `labels/{case}` for a file for each label.
        manifest: A table with the columns `case`, `image` and `mask`.
        columns: The manifest's own names for those columns, as in `{"mask": "Drawn"}`.
        sheet: The manifest's sheet, if it has several.
        series: Which series of a DICOM study to take: a UID, or rules such as `modality=CT`.
        accept: The codes that are not to refuse a scan, such as `not_hounsfield`.
        identify: Whether the tables of `scans` or of a `manifest` name the patients.

    Returns:
        The row of measures.csv for each case and label, in which an empty cell is None. A case
        that cannot be measured gives a row with an `error`.

    Raises:
        ValueError: An argument is wrong, or names a label that no case has.
        ScanError: The manifest cannot be used, or no case has a mask.
        OutputError: The folder is no results folder, is in use by a run, or cannot be written.
    """
    from monai_triton.cohort.measuring.run import Asked, measure_all  # NumPy is slow to import

    pair = isinstance(hu, Sequence) and not any(isinstance(e, str | Iterable) for e in hu)
    options = MeasureOptions.of(
        percentiles=_several(percentiles),
        hu=[hu] if pair and hu else _several(hu),
        levels=_several(levels),
        parts=parts,
        slices=slices,
        formats=_several(formats),
        labels=list(map(str, _several(labels))),
        models=_several(models),
        accept=_several(accept),
    )
    folder, table, to = (None if path is None else Path(path) for path in (results, manifest, out))
    typed, pattern = [*map(os.fspath, _several(scans))], os.fspath(masks) if masks else None
    named = [
        f"{ours}={name}" for ours, names in (columns or {}).items() for name in _several(names)
    ]
    asked = Asked(folder, table, to, typed, pattern, _several(series), named, sheet, identify)
    done = measure_all(asked, options, with_rows=True)
    failed = [f"{len(done.errors)} error(s): {some(done.errors, 3)}"] * bool(done.errors)
    for notice in (*failed, *done.notices):
        warnings.warn(notice, stacklevel=2)
    return done.rows


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
