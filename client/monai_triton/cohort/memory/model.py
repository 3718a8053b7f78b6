"""What a results folder remembers of one model: its version and its settings."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from monai_triton.cohort import edits
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.records import ModelId, Record
from monai_triton.cohort.record.verdicts import review_statuses
from monai_triton.cohort.settings import PREVIEW, PROBABILITIES, CohortSettings
from monai_triton.cohort.steps.write import kinds_of
from monai_triton.cohort.stored import LIMITS
from monai_triton.core.card import VersionCard
from monai_triton.core.contract import Limits
from monai_triton.core.errors import OutputError
from monai_triton.core.report import Method, ProbeReport
from monai_triton.finding.found import FoundScan
from monai_triton.formats.kinds import DICOM_FORMATS, DICOM_SR, OUTPUT_FORMATS


class OtherModelError(OutputError):
    """The run would replace results by those of another model, and was not asked to."""

    code = "other_model"


class ModelMemory:
    """One model of a run, and its records before the run. They fill in what the user leaves out.

    A case that has a result keeps its own settings, and a new case gets those that most cases have.
    """

    def __init__(self, folder: Folder, stated: CohortSettings, records: Sequence[Record]) -> None:
        """Raise if the user names another model or version than the results are of."""
        self._folder, self.stated, self.name = folder, stated, str(stated.model)
        self._results = [record for record in records if record.has_result]
        self._records = self._results or records
        usual = Counter(r.model for r in self._records if self._admits(r.model)).most_common(1)
        self.model: ModelId | None = usual[0][0] if usual else None
        if self.is_bound and not self.model:
            version, had = f" v{stated.version}" if stated.version else "", self._results[0].model
            adding = f". To add {self.name} to them, pass --model {had.name} --model {self.name}"
            raise self.refusal(f"not of {self.name}{version}", adding * (had.name != self.name))

    def _admits(self, model: ModelId) -> bool:
        stated = self.stated
        named = not stated.models or model.name == self.name
        return named and stated.version in (None, model.version)

    @property
    def is_bound(self) -> bool:
        """Whether the run must stay on the folder's version of the model."""
        return bool(self._results) and not self.stated.switch_model

    @property
    def version(self) -> int | None:
        """The version to call, or None for the newest."""
        return self.model.version if self.model and self.is_bound else self.stated.version

    def refusal(self, cause: str, cure: str = "") -> OtherModelError:
        """Return an error that counts what is at stake. `cause` follows the folder's model in it."""
        folder, results = self._folder, self._results
        models, reviews = dict.fromkeys(str(r.model) for r in results), review_statuses(folder)
        corrected = sum(r.is_edited or edits.has_changed(folder, r.name) for r in results)
        judged = sum(bool(reviews[r.name].verdict) for r in results if r.name in reviews)
        return OtherModelError(
            f"the results in {folder.path} are of {' and '.join(models)}, {cause}. "
            f"Nothing was sent. --switch-model would make all {len(results)} anew, set "
            f"{corrected} correction(s) aside and make {judged} verdict(s) stale. To keep them, "
            f"serve the folder's model and version, or choose another -o{cure}"
        )

    def pin(self, settings: CohortSettings, served: ProbeReport | None) -> CohortSettings:
        """Return a new case's settings, for the served model. Raise if that is not the folder's."""
        model = ModelId.of(served) if served else self.model
        assert model
        settings = replace(settings, pinned=model, method=served.get("method") if served else None)
        return self.held_to(settings.with_unstated(keep_largest=served and served["keep_largest"]))

    def held_to(self, settings: CohortSettings) -> CohortSettings:
        """Return pinned settings with the folder's usual ones. Raise if it has another model."""
        model = settings.pinned
        assert model
        if self.is_bound and model not in (record.model for record in self._results):
            raise self.refusal(f"but the server now has {model}")
        # A model that is new to the folder takes the mode and the formats of the others.
        others = self._records or [r for r in self._folder.records.values() if r.has_result]
        records = [r for r in self._records if r.model.name == model.name] or others
        used = Counter(tuple(_settings_of(record, model).items()) for record in records)
        return settings.with_unstated(**dict(used.most_common(1)[0][0])) if used else settings

    def settings_for(
        self, usual: CohortSettings, record: Record, found: FoundScan
    ) -> CohortSettings:
        """Return one case's settings: those of its result, or else the `usual` ones."""
        assert usual.pinned
        if record.has_result:
            stays = self._admits(record.model) and not usual.switch_model
            model = record.model if stays else usual.pinned
            return replace(usual, pinned=model).with_unstated(**_settings_of(record, model))
        # The others may be DICOM, and have formats that this scan cannot.
        possible = [f for f in usual.formats if found.series or f not in (*DICOM_FORMATS, DICOM_SR)]
        return usual.with_unstated(formats=tuple(possible) or ("nifti",))

    @property
    def takes(self) -> tuple[Limits, list[str]]:
        """The model's limits and channels, as far as the results show them with no server."""
        flat = any(record.is_picture for record in self._results if record.model == self.model)
        count = 1 + max(len(record.other_channels) for record in self._results)
        return replace(LIMITS, min_depth=1 if flat else 2), [f"image_{n + 1}" for n in range(count)]

    @property
    def method(self) -> Method | None:
        """How the model makes its masks, if the results say so."""
        own = (record.known_method for record in self._results if record.model == self.model)
        return next(filter(None, own), None)

    @property
    def card(self) -> VersionCard | None:
        """The model's card, as far as the results show it."""
        record = next((record for record in self._results if record.model == self.model), None)
        if not (record and record.report):
            return None
        labels = sorted(record.known_labels, key=lambda label: (label["channel"], label["value"]))
        return VersionCard(labels=labels, modes=[], weights=record.report["weights"])


def _settings_of(record: Record, model: ModelId) -> dict[str, Any]:
    """Return the settings that made a record, as far as they mean anything to this model."""
    used = record.made_from.settings
    kinds = kinds_of(record) if record.has_result else record.made_from.wanted
    general = {
        "mode": used.mode,
        "formats": tuple(format for format in OUTPUT_FORMATS if format in kinds) or ("nifti",),
        "preview": PREVIEW in kinds,
    }
    if record.model.name != model.name:
        return general
    return general | {
        "keep_largest": used.keep_largest,
        "labels": None if used.labels is None else tuple(used.labels),
        "probabilities": PROBABILITIES in kinds,
    }
