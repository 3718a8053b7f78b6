"""Segment and score a cohort from Python. Both calls give rows that `pandas.DataFrame` takes as they are."""

import os
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from monai_triton.allowance import scans_at_once
from monai_triton.client import Client, _check_choice
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.memory.manifest import manifest_for
from monai_triton.cohort.preparing import is_an_input, prepare_folder
from monai_triton.cohort.record.table import typed_rows
from monai_triton.cohort.run import cohort_run
from monai_triton.cohort.settings import CohortSettings, Shard
from monai_triton.cohort.steps.send import Sender
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.findings import parse_accept
from monai_triton.core.report import MODES
from monai_triton.core.summary import some
from monai_triton.counting import counted
from monai_triton.finding.discovery import OURS
from monai_triton.finding.found import FoundScan
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.manifest.columns import parse_layout
from monai_triton.finding.selection import parse_rules
from monai_triton.formats.kinds import OUTPUT_FORMATS
from monai_triton.rpc.options import label_texts

_Path = str | os.PathLike[str]
_Key = str | int


def segment_cohort(
    client: Client,
    scans: _Path | Iterable[_Path] = (),
    *,
    out: _Path,
    manifest: _Path | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    sheet: str | None = None,
    models: str | Sequence[str] | None = None,
    merge: bool | None = None,
    series: str | Sequence[str] = (),
    mode: str | None = None,
    keep_largest: bool | None = None,
    labels: _Key | Iterable[_Key] | None = None,
    formats: str | Sequence[str] | None = None,
    version: int | None = None,
    jobs: int | None = None,
    shard: str | None = None,
    retry_failed: bool = False,
    overwrite: bool = False,
    accept: str | Iterable[str] = (),
    switch_model: bool = False,
    identify: bool = False,
) -> Generator[dict[str, Any], None, None]:
    """Segment a cohort into a results folder, as `monai-triton segment` does.

    The manifest and the options are checked at once, but the scans are segmented only as you take
    the rows. Closing the generator cancels the scans in flight. Notices come as Python warnings.

    A results folder keeps its models and their versions, and a setting that is None stays as the folder
    has it.

    Args:
        client: The client, which names the servers, and the model unless you give `models`.
        scans: Image files, DICOM folders, zips or globs. Give these or a `manifest`.
        out: The results folder. Cases that it already has are not segmented again.
        manifest: A CSV or .xlsx file with a row for each case, and the columns `case` and `image`.
        columns: The manifest's own names for columns, as in `{"image": "Path"}`. A list, as in
            `{"case": ["PatientID", "Visit"]}`, names a case by several.
        sheet: The manifest's sheet, if it has several.
        models: The models to run on each scan. To add one to a folder, name one of the folder's too.
            An empty list runs all of the folder's.
        merge: Whether to merge the models' masks too. Where they overlap, the later model wins.
        series: Which series of a DICOM study to take: a UID, or rules such as `modality=CT`.
        mode: `exact`, `focused` or `fast`. A new folder gets `exact`.
        keep_largest: Whether to keep only each label's largest part. By default the model decides.
        labels: The labels to segment, by name or by value. `all` takes an earlier choice back.
        formats: Any of `nifti`, `nrrd`, `dicom-seg`, `rtstruct`, `dicom-sr`, `per-label` and `stl`.
        version: The model's version. A new folder gets the newest.
        jobs: How many cases to work on at once. By default 3, or fewer in a small job.
        shard: A share of the cases, such as `3/8` for the third of 8 jobs that fill one folder.
        retry_failed: Whether to try again the scans that failed in an earlier run.
        overwrite: Whether to replace corrected masks, and your files that have an output's name.
        accept: The codes that are not to refuse a scan. Later runs remember them for that scan.
        switch_model: Whether the folder may take another model or version, and redo its cases.
        identify: Whether the results hold patients' names and IDs, study dates and accession numbers.

    Yields:
        The row of results.csv for each case, model and label, as soon as that case is done. A case that
        fails gives a row with an `error`.

    Raises:
        ValueError: An argument is wrong.
        ScanError: The manifest cannot be used, or the model has no such label or option.
        OutputError: The folder cannot be written, or its results are of another model.
        ServerError: The server does not answer, or lacks the model.
        MonaiTritonError: With the code `stopped`, if the run met a fault that no further case
            could get past, such as a lost server or a full disk.
    """
    typed = [os.fspath(scan) for scan in _several(scans)]
    formats = None if formats is None else tuple(dict.fromkeys(_several(formats)))
    _check_choice("mode", MODES[0] if mode is None else mode, MODES)
    for format in () if formats is None else formats or [""]:
        _check_choice("formats", format, OUTPUT_FORMATS)
    if not (typed or manifest) or (jobs is not None and jobs < 1):
        raise ValueError("a cohort needs scans or a manifest, and at least one job")
    if is_an_input(Path(out), typed):
        raise ValueError(f"{out} is an input; give the results a folder of their own")
    layout = parse_layout(columns or {}, sheet)
    cases = manifest_for(Path(out), Path(manifest) if manifest else None, layout)
    inputs = Inputs(typed, [], parse_rules(_several(series)), manifest=cases)
    settings = CohortSettings.of(
        models=tuple(dict.fromkeys(_several(client._model if models is None else models))),
        merge=merge,
        mode=mode,
        keep_largest=keep_largest,
        formats=formats,
        switch_model=switch_model,
        identify=identify,
        overwrite=overwrite,
        version=version,
        retry_failed=retry_failed,
        shard=Shard.parse(shard),
        labels=label_texts(labels),
        accept=parse_accept(accept),
    )
    memory = FolderMemory(Path(out), settings, client._model)
    sender, findings = prepare_folder(client, inputs, memory)
    left = [f"{item.name} ({item.reason})" for item in findings.not_read if item.reason != OURS]
    if left:
        warnings.warn(f"not read: {some(left, 10)}", stacklevel=2)
    return _rows(sender, findings.scans, memory, jobs or scans_at_once())


def _rows(
    sender: Sender, scans: list[FoundScan], memory: FolderMemory, jobs: int
) -> Generator[dict[str, Any], None, None]:
    cause, identify = None, sender.settings.identify
    warn = partial(warnings.warn, stacklevel=4)  # at the caller, past `cohort_run` and its `with`
    with cohort_run(sender, memory, scans, jobs, warn) as (share, outcomes):
        left = len(share)
        for of_scan in counted("Segmenting", outcomes, left):
            left -= 1
            for outcome in of_scan:
                cause = outcome.record.error if outcome.fatal else cause
                if not outcome.merged:
                    yield from typed_rows(outcome.record, outcome.model, identify=identify)
                elif outcome.record.error:
                    warnings.warn(outcome.record.error, stacklevel=2)
    if cause:
        raise MonaiTritonError(f"stopped with {left} case(s) to go: {cause}", "stopped")


class EvaluationRows(list[dict[str, Any]]):
    """The rows of evaluation.csv, as a list that also has those of rater_agreement.csv."""

    rater_agreement: list[dict[str, Any]]


def evaluate(
    results: _Path,
    *,
    reference: _Path | Iterable[_Path] | Mapping[str, _Path] | None = None,
    models: str | Sequence[str] = (),
    tolerance_mm: float = 2.0,
    match: Mapping[str, _Key | Iterable[_Key]] | None = None,
    corrected: bool = False,
    accept: str | None = None,
) -> EvaluationRows:
    """Score a results folder's masks against references, as `monai-triton evaluate` does.

    This writes evaluation.csv, index.html and the plots, and needs no server. With several raters,
    their agreement with each other goes to rater_agreement.csv. Notices come as Python warnings.

    Args:
        results: The results folder.
        reference: A pattern such as `labels/{case}.nii.gz`, `labels/{case}` for a folder, or
            `labels/{case}/{label}.nii.gz`. For several raters, put `{rater}` in the pattern, or give
            a pattern for each rater's name. By default the manifest's references are used.
        models: The models to score, if the folder has several. By default, all.
        tolerance_mm: How far apart two surfaces may be, and still agree in surface Dice.
        match: Each label's values or names in the references, as in `{"kidney": [2, 3]}`. Only
            these labels are scored. The key `ignore` gives those of what was not annotated.
        corrected: Whether to score corrected masks in place of the model's own.
        accept: With `other_scan`, references that say they are of another scan are scored too.

    Returns:
        The row of evaluation.csv for each case and each label or region, and for each rater. A row
        without scores says why in `status` and `problem`. The list's attribute `rater_agreement`
        has the rows of rater_agreement.csv.

    Raises:
        ValueError: An argument is wrong, or `match` names a label that the results lack.
        ScanError: No case has a reference, or the manifest has changed and needs a new run.
        OutputError: The folder is no results folder, is in use by a run, or cannot be written.
    """
    from monai_triton.cohort.evaluation.run import evaluate_folder  # SciPy is slow to import
    from monai_triton.cohort.evaluation.scoring import ABSENT, UNRELATED

    matches = {name: list(map(str, _several(keys))) for name, keys in (match or {}).items()}
    patterns: list[str] | dict[str, str]
    if isinstance(reference, Mapping):
        patterns = {str(rater): os.fspath(pattern) for rater, pattern in reference.items()}
    else:
        patterns = [] if reference is None else list(map(os.fspath, _several(reference)))
    done = evaluate_folder(
        Path(results), patterns, tolerance_mm, matches, corrected, accept, _several(models)
    )
    unscored = (
        row.case for row in done.rows if row.dice is None and row.status not in (ABSENT, UNRELATED)
    )
    if left := list(dict.fromkeys(unscored)):
        done.notices.append(f"{len(left)} case(s) have rows without scores: {some(left, 10)}")
    for notice in done.notices:
        warnings.warn(notice, stacklevel=2)
    rows = EvaluationRows(row.as_row(done.several) for row in done.rows)
    rows.rater_agreement = [row.as_row(done.several) for row in done.between_raters]
    return rows


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
