"""One export: choose the cases, settle their classes and names, and replace the folder's set."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from monai_triton.cohort.exporting import cases as reading
from monai_triton.cohort.exporting import volumes
from monai_triton.cohort.exporting.choosing import Candidate, candidates
from monai_triton.cohort.exporting.classes import Classes
from monai_triton.cohort.exporting.folder import DatasetFolder
from monai_triton.cohort.exporting.folds import assign_folds
from monai_triton.cohort.exporting.lists import TrainingCase, describe, encode_lists
from monai_triton.cohort.exporting.naming import NumberKey, safe_names
from monai_triton.cohort.exporting.places import check_places
from monai_triton.cohort.record.added import is_identified
from monai_triton.cohort.record.folder import Folder
from monai_triton.core.errors import OutputError, cause_of
from monai_triton.core.summary import some
from monai_triton.counting import each_case
from monai_triton.finding.names import hide
from monai_triton.formats.outputs.access import allowed_mode
from monai_triton.formats.outputs.ours import HIDDEN

_NNUNET_NAME = re.compile(r"Dataset\d{3}_.+")
_T = TypeVar("_T")


@dataclass(frozen=True)
class ExportOptions:
    """The options of `monai_triton.export`."""

    accepted: bool = False
    models: Sequence[str] = ()
    labels: Sequence[str] = ()
    channels: Sequence[str] = ()
    key: Path | None = None


@dataclass
class ExportOutcome:
    """What an export has done. It has no summary if no case was exported."""

    rows: list[dict[str, Any]] = field(default_factory=list)
    summary: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)

    @property
    def problems(self) -> list[str]:
        """A line for each case that failed."""
        return [f"{r['case']}: {r['reason']}" for r in self.rows if r["status"] == "failed"]


def export_folder(results: Path, out: Path, options: ExportOptions) -> ExportOutcome:
    """Write the training set. A case that cannot be exported costs none of the others."""
    folder = Folder.read(results)
    check_places(folder, out, options.key)
    cases = candidates(folder, options.models, accepted=options.accepted)
    key = NumberKey(options.key) if options.key else None
    done = ExportOutcome(notices=folder.all_notices())
    with DatasetFolder(out, allowed_mode([results, results / HIDDEN], out)) as dataset:
        _check_earlier(dataset, _names(cases, key), key)
        outlines = _for_each("Reading", cases, lambda case: reading.outline(results, case))
        made = [report for each in outlines.values() for report in each.made]
        now = [report for each in outlines.values() for report in each.now]
        mixtures = [counts for each in outlines.values() for counts in each.mixtures]
        typed = options.labels if outlines else ()
        classes = Classes.of(made, now, mixtures, typed, nameless=bool(key))
        order = volumes.usual_order(each.order for each in outlines.values())
        if key:
            key.add([case.record for case in cases], results, {c.record.name for c in outlines})
        names = _names(cases, key)

        def stage(case: Candidate) -> TrainingCase:
            return reading.stage(results, case, names[case], classes, order, dataset)

        # In the order of the new names, since the files' times would show that of the old ones.
        ready = _for_each("Exporting", sorted(names, key=names.__getitem__), stage)
        lists, folds = _lists(ready, classes, options, done) if ready else ({}, {})
        left_out = {name for case, name in names.items() if case.status == "left_out"}
        if ready or left_out.intersection(dataset.earlier.cases):
            scans = {names[case]: case.record.scan_checksum for case in ready}
            dataset.commit(scans, lists, left_out, numbered=bool(key))
    aliases = not is_identified(folder)
    done.rows = [_row(case, ready.get(case), folds, aliases=aliases) for case in cases]
    done.notices += [*_left_out(cases), *_about_folder(dataset, is_set=bool(ready))]
    return done


def _for_each(
    title: str, cases: Sequence[Candidate], work: Callable[[Candidate], _T]
) -> dict[Candidate, _T]:
    """Do the work on the cases that are still in. One that fails is out, unless the disk failed."""

    def attempt(case: Candidate) -> _T | None:
        try:
            return work(case)
        except OutputError:
            raise
        except Exception as error:
            case.drop("failed", cause_of(error))
            return None

    cases = [case for case in cases if case.status == "exported"]
    outcomes = zip(cases, each_case(title, attempt, cases), strict=True)
    return {case: outcome for case, outcome in outcomes if outcome is not None}


def _names(cases: Sequence[Candidate], key: NumberKey | None) -> dict[Candidate, str]:
    """Return the exported names. With a key, only the cases that it lists have one."""
    if key:
        numbers = key.numbers_of([case.record for case in cases])
        return {case: numbers[case.record.name] for case in cases if case.record.name in numbers}
    return dict(zip(cases, safe_names([case.record.case_stem for case in cases]), strict=True))


def _check_earlier(
    dataset: DatasetFolder, names: dict[Candidate, str], key: NumberKey | None
) -> None:
    """Raise unless the folder's earlier export is of these cases, and is named in the same way."""
    earlier, path = dataset.earlier, dataset.path
    if earlier.numbered not in (None, bool(key)):
        how = "numbers; give --number-cases its key" if earlier.numbered else "their names"
        raise OutputError(f"{path} holds cases under {how}, or else choose another -o")
    if earlier.cases and set(earlier.cases).isdisjoint(names.values()):
        what = "other results, or with another key" if key else "other results"
        raise OutputError(f"{path} holds an export of {what}; choose another -o")


def _lists(
    ready: dict[Candidate, TrainingCase],
    classes: Classes,
    options: ExportOptions,
    done: ExportOutcome,
) -> tuple[dict[str, bytes], dict[str, int]]:
    """Return the JSON files and the folds, and tell `done` what is in them."""
    cases = list(ready.values())
    typed = [name.strip() for text in options.channels for name in text.split(",") if name.strip()]
    known = volumes.channel_names([case.modalities for case in cases], typed)
    channels = [name or f"image_{number}" for number, name in enumerate(known, 1)]
    patients = {
        case.name: case.patient or record.study_uid or record.scan_checksum or case.name
        for case, record in zip(cases, (each.record for each in ready), strict=True)
    }
    folds, count = assign_folds(patients), len(set(patients.values()))
    values = [f"{value} {name}" for value, name in enumerate(classes.titles) if value]
    done.summary += [
        f"{len(cases)} case(s); channels: {', '.join(channels)}; labels: {some(values, 12)}",
        describe(cases),
    ]
    if None in known:
        done.notices.append(
            "the scans do not show their modality, so nnU-Net will normalise each by its own mean "
            "and SD; name the channels with --channels, where CT gets nnU-Net's way for CT"
        )
    if drawn := [classes.names[key] for key in classes.drawn]:
        done.notices.append(
            f"only corrections have {some(drawn)}, so that is background in every mask where it "
            "was not drawn; --labels chooses what to export"
        )
    if folds and (unknown := sum(case.patient is None for case in cases)):
        done.notices.append(
            f"nothing tells the patient of {unknown} case(s), so two visits may lie in different "
            "folds; a manifest's column `patient` keeps them together"
        )
    if not folds and len(cases) > 1:
        done.notices.append("all the cases are of one patient, so they have no folds")
    splits = 1 < count < len(cases)  # else nnU-Net's own are as good
    return encode_lists(cases, channels, classes, folds, splits=splits), folds


def _row(
    case: Candidate, made: TrainingCase | None, folds: dict[str, int], *, aliases: bool
) -> dict[str, Any]:
    return {
        "case": case.record.case_name,
        "status": case.status,
        "reason": case.reason and hide(case.reason, case.record.aliases if aliases else {}),
        "exported_as": made.name if made else None,
        "corrected": made.corrected if made else None,
        "fold": folds.get(made.name) if made else None,
    }


def _left_out(cases: Sequence[Candidate]) -> list[str]:
    names = defaultdict(list)
    for case in (case for case in cases if case.status == "left_out"):
        names[case.reason].append(case.record.case_name)
    return [f"{len(own)} case(s) are left out as {why}: {some(own)}" for why, own in names.items()]


def _about_folder(dataset: DatasetFolder, *, is_set: bool) -> list[str]:
    notices = []
    if names := dataset.set_aside:
        notices.append(f"earlier files were set aside in {dataset.aside}: {some(names, 20)}")
    if dataset.earlier.cases and not (is_set or dataset.changed):
        notices.append(f"{dataset.path} still holds the earlier export")
    if is_set and dataset.earlier.cases and dataset.changed:
        notices.append("the set has changed, so remove any copy of it from nnUNet_preprocessed")
    if is_set and not _NNUNET_NAME.fullmatch(os.path.basename(os.path.abspath(dataset.path))):
        notices.append(
            "nnU-Net finds the set only in nnUNet_raw, and under a name such as Dataset001_Spleen"
        )
    return notices
