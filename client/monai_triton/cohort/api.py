"""A study from Python. Both calls give rows that `pandas.DataFrame` takes as they are."""

import os
import warnings
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from monai_triton.client import Client, _check_choice
from monai_triton.cohort.memory import FolderMemory
from monai_triton.cohort.record.table import typed_rows
from monai_triton.cohort.run import CohortRun, is_an_input, open_folder, prepare_study
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.send import Sender
from monai_triton.core.errors import MonaiTritonError
from monai_triton.core.findings import parse_accept
from monai_triton.core.report import MODES
from monai_triton.core.summary import some
from monai_triton.finding.discovery import OURS
from monai_triton.finding.found import FoundScan
from monai_triton.finding.inputs import Inputs
from monai_triton.finding.manifest.cases import Manifest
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
    series: str | Sequence[str] = (),
    mode: str | None = None,
    keep_largest: bool | None = None,
    labels: _Key | Iterable[_Key] | None = None,
    formats: str | Sequence[str] | None = None,
    version: int | None = None,
    jobs: int = 3,
    retry_failed: bool = False,
    overwrite: bool = False,
    accept: str | Iterable[str] = (),
    switch_model: bool = False,
    identify: bool = False,
) -> Generator[dict[str, Any], None, None]:
    """Segment a cohort into a results folder, as `monai-triton segment` does.

    The manifest and the options are checked at once; the work is done as the rows are taken. A
    row has the columns of results.csv for one case and label, and comes as soon as that case is
    done. A case that fails gives a row with an `error`. A fault that no case could get past, such
    as a server that is gone, is raised. Notices come as warnings.

    A folder stays on its model and version, and a setting that is None stays as the folder has it.

    Args:
        client: It names the servers and the model.
        scans: Files, folders, zips or globs; or else give `manifest`.
        out: The results folder. Cases that it already holds are not done again.
        manifest: A CSV file with the columns `case` and `image`.
        series: Which series of a DICOM study to take: a UID, or rules.
        mode: As in `Client.segment`.
        keep_largest: As in `Client.segment`.
        labels: As in `Client.segment`; `all` takes an earlier choice back.
        formats: Any of `nifti`, `nrrd`, `dicom-seg`, `rtstruct`, `dicom-sr` and `per-label`.
        version: As in `Client.segment`.
        jobs: The number of cases in flight.
        retry_failed: Whether to try bad scans again.
        overwrite: Whether to replace edited masks, and files that we did not write.
        accept: As in `Client.segment`. A case keeps what was accepted for its scan.
        switch_model: Whether a folder may take another model or version, which redoes its cases.
        identify: Whether patients' names and IDs go into the results, in their paths too.
    """
    typed = [os.fspath(scan) for scan in _several(scans)]
    formats = None if formats is None else tuple(dict.fromkeys(_several(formats)))
    _check_choice("mode", MODES[0] if mode is None else mode, MODES)
    for format in () if formats is None else formats or [""]:
        _check_choice("formats", format, OUTPUT_FORMATS)
    if not (typed or manifest) or jobs < 1:
        raise ValueError("a cohort needs scans or a manifest, and at least one job")
    if is_an_input(Path(out), typed):
        raise ValueError(f"{out} is an input; give the results a folder of their own")
    cases = Manifest(Path(manifest)) if manifest else None
    inputs = Inputs(typed, [], parse_rules(_several(series)), manifest=cases)
    settings = CohortSettings.of(
        model=client._model,
        mode=mode,
        keep_largest=keep_largest,
        formats=formats,
        switch_model=switch_model,
        identify=identify,
        overwrite=overwrite,
        version=version,
        retry_failed=retry_failed,
        labels=label_texts(labels),
        accept=parse_accept(accept),
    )
    sender, findings = prepare_study(client, inputs, study := FolderMemory(Path(out), settings))
    if left := [
        f"{item.name} ({item.reason})" for item in findings.not_read if item.reason != OURS
    ]:
        warnings.warn(f"not read: {some(left, 10)}", stacklevel=2)
    return _rows(sender, findings.scans, study, jobs)


def _rows(
    sender: Sender, scans: list[FoundScan], study: FolderMemory, jobs: int
) -> Generator[dict[str, Any], None, None]:
    out, left, cause = study.path, len(scans), None
    with open_folder(out, sender.settings) as folder:
        run = CohortRun(sender, folder, study)
        try:
            for outcome in run.start(scans, jobs):
                left, cause = left - 1, outcome.record.error if outcome.fatal else cause
                yield from typed_rows(outcome.record)
        finally:  # also when the caller stops early
            for notice in run.finish():
                warnings.warn(notice, stacklevel=2)
    if cause:
        raise MonaiTritonError(f"stopped with {left} case(s) to go: {cause}", "stopped")


def evaluate(
    results: _Path,
    *,
    reference: _Path | None = None,
    tolerance_mm: float = 2.0,
    match: Mapping[str, _Key | Iterable[_Key]] | None = None,
    corrected: bool = False,
    accept: str | None = None,
) -> list[dict[str, Any]]:
    """Score a results folder, as `monai-triton evaluate` does, and give evaluation.csv's rows.

    Every case has a row for each label and region. Those that could not be scored say why in `status` and
    `problem`, and a warning counts them.

    Args:
        results: The results folder.
        reference: A pattern such as `labels/{case}.nii.gz`, `labels/{case}` for a folder, or
            `labels/{case}/{label}.nii.gz`. None: as the manifest had them.
        tolerance_mm: For surface Dice.
        match: By label, its values or names in the references. Only these labels are scored.
            Under `ignore`, those that mark what nobody has annotated.
        corrected: Whether to score a corrected mask, in place of the model's own.
        accept: `other_scan` scores references that say they were drawn on another scan.
    """
    from monai_triton.cohort.evaluation.run import evaluate_folder  # SciPy is slow to import
    from monai_triton.cohort.evaluation.scoring import ABSENT

    matches = {name: [str(key) for key in _several(own)] for name, own in (match or {}).items()}
    pattern = None if reference is None else os.fspath(reference)
    done = evaluate_folder(
        Path(results), pattern, tolerance_mm, matches, corrected=corrected, accept=accept
    )
    unscored = (row.case for row in done.rows if row.dice is None and row.status != ABSENT)
    if left := list(dict.fromkeys(unscored)):
        done.notices.append(f"{len(left)} case(s) have rows without scores: {some(left, 10)}")
    for notice in done.notices:
        warnings.warn(notice, stacklevel=2)
    return [asdict(row) for row in done.rows]


def _several(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]
