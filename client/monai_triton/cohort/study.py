"""What a results folder remembers: its model, version and settings. Its records say it all."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any

from monai_triton.cohort import edits
from monai_triton.cohort.record import verdicts
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import (
    ModelId,
    Record,
    has_result,
    known_labels,
    model_report,
)
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.write import PREVIEW, PROBABILITIES, kinds_of
from monai_triton.cohort.stored import LIMITS
from monai_triton.core.card import VersionCard
from monai_triton.core.contract import Limits
from monai_triton.core.errors import OutputError
from monai_triton.core.report import ProbeReport, SegmentationReport
from monai_triton.finding.found import FoundScan
from monai_triton.formats.kinds import DICOM_FORMATS, DICOM_SR, OUTPUT_FORMATS


class OtherModelError(OutputError):
    """The run would replace results by those of another model, and was not asked to."""

    code = "other_model"


class Study:
    """The folder before a run, beside what the user has stated. What is not stated stays as it is.

    So a case that has a result keeps its own model and settings, and a new one gets those of most.
    """

    def __init__(self, path: Path, stated: CohortSettings) -> None:
        """Raises if the user names another model than the folder's."""
        self.path, self.stated, self._folder = path, stated, Folder(path)
        if os.path.isdir(path):
            self._folder.look()
        records = list(self._folder.records.values())
        self._results = [record for record in records if has_result(record)]
        self._records = self._results or records
        own = [record for record in self._records if self._admits(_model(record))]
        usual = Counter(map(_model, own)).most_common(1)
        self.model: ModelId | None = usual[0][0] if usual else None
        if self._results and not own and not stated.switch_model:
            version = f" v{stated.version}" if stated.version else ""
            raise self.refusal(f"not of {self.name}{version}")
        names = {_model(record).name for record in self._results}
        if stated.switch_model and not stated.model and len(names) > 1:
            raise OtherModelError(
                f"the results in {path} are of {' and '.join(sorted(names))}; say with --model "
                "which of them to switch to"
            )

    def _admits(self, model: ModelId) -> bool:
        stated = self.stated
        return stated.model in (None, model.name) and stated.version in (None, model.version)

    @property
    def name(self) -> str | None:
        """Of the model to call, if the user or the folder has one."""
        models = [self.model] if self.model else map(_model, self._records)
        return self.stated.model or next((model.name for model in models), None)

    @property
    def is_bound(self) -> bool:
        """Whether the run must stay on the folder's model."""
        return bool(self._results) and not self.stated.switch_model

    @property
    def version(self) -> int | None:
        """The one to call. None: the newest."""
        return self.model.version if self.model and self.is_bound else self.stated.version

    def refusal(self, cause: str) -> OtherModelError:
        """Counts what is at stake. `cause` goes on from the name of the folder's model."""
        folder, models = self._folder, Counter(map(_model, self._results))
        corrected = sum(edits.is_edited(folder, stem) for stem in folder.records)
        judged = sum(bool(own.verdict) for own in verdicts.judgements(folder).values())
        return OtherModelError(
            f"the results in {folder.path} are of {' and '.join(map(str, models))}, {cause}. "
            f"Nothing was sent. --switch-model would make all {len(self._results)} anew, set "
            f"{corrected} correction(s) aside and make {judged} verdict(s) stale; or choose "
            "another -o"
        )

    def pin(self, settings: CohortSettings, served: ProbeReport | None) -> CohortSettings:
        """Those of a new case, with the model that answers. Raises if that is another."""
        model = ModelId.of(served) if served else self.model
        assert model
        if self.is_bound and model not in map(_model, self._results):
            raise self.refusal(f"but the server now has {model}")
        settings = replace(settings, pinned=model, method=served.get("method") if served else None)
        settings = settings.with_unstated(keep_largest=served and served["keep_largest"])
        own = [record for record in self._records if _model(record).name == model.name]
        ways = Counter(tuple(_way(record, model).items()) for record in own or self._records)
        return settings.with_unstated(**dict(ways.most_common(1)[0][0])) if ways else settings

    def settings_for(
        self, usual: CohortSettings, record: Record | None, found: FoundScan
    ) -> CohortSettings:
        """Those of one case. `record` is the one that it has, if any."""
        assert usual.pinned
        if record and has_result(record):
            stays = self._admits(_model(record)) and not usual.switch_model
            model = _model(record) if stays else usual.pinned
            return replace(usual, pinned=model).with_unstated(**_way(record, model))
        # The others may be DICOM, and have formats that this scan cannot.
        possible = [f for f in usual.formats if found.series or f not in (*DICOM_FORMATS, DICOM_SR)]
        return usual.with_unstated(formats=tuple(possible) or ("nifti",))

    @property
    def takes(self) -> tuple[Limits, list[str]]:
        """The model's limits and channels, as far as the results show them with no server."""
        flat = any(report["labels"][0]["volume_ml"] is None for report in self._reports)
        count = 1 + max(len(record.get("other_channels", ())) for record in self._results)
        return replace(LIMITS, min_depth=1 if flat else 2), [f"image_{n + 1}" for n in range(count)]

    @property
    def card(self) -> VersionCard:
        """The model's, as far as the results show it."""
        labels = known_labels(report := self._reports[0])
        labels.sort(key=lambda label: (label["channel"], label["value"]))
        return VersionCard(labels=labels, modes=[], weights=report["weights"])

    @property
    def _reports(self) -> list[SegmentationReport]:
        own = (model_report(record) for record in self._results if _model(record) == self.model)
        return [report for report in own if report]


def _model(record: Record) -> ModelId:
    return record["made_from"]["model"]


def _way(record: Record, model: ModelId) -> dict[str, Any]:
    """The settings that made it, as far as they mean anything to this model."""
    made_from = record["made_from"]
    kinds = kinds_of(record) if has_result(record) else made_from["wanted"]
    way = {
        "mode": made_from["settings"]["mode"],
        "formats": tuple(format for format in OUTPUT_FORMATS if format in kinds) or ("nifti",),
        "preview": PREVIEW in kinds,
    }
    if made_from["model"].name != model.name:
        return way
    labels = made_from["settings"].get("labels")
    return way | {
        "keep_largest": made_from["settings"]["keep_largest"],
        "labels": None if labels is None else tuple(labels),
        "probabilities": PROBABILITIES in kinds,
    }
