"""What a results folder remembers: its models, and which record is each one's. Its records say it."""

import os
from collections import Counter
from pathlib import Path

from monai_triton.cohort.memory.model import ModelMemory, OtherModelError
from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.grouping import has_several_models
from monai_triton.cohort.record.merges import MergeOrder
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.settings import CohortSettings
from monai_triton.cohort.steps.find import Job
from monai_triton.core.errors import ScanError
from monai_triton.formats.files import plain_name


class FolderMemory:
    """The models of a run into a folder: those that the user names, or else the folder's own.

    Attributes:
        several: Whether each case has a record for each model. If not, it has one record, and
            `--switch-model` may give that to another model.
        abandoned: The stems of failures that the run drops, since no model of theirs is named and
            the folder has nothing else.
        merged: The models whose masks are merged, in their order.
    """

    def __init__(
        self, path: Path, stated: CohortSettings, default: str, loaded: Folder | None = None
    ) -> None:
        """Raise if the user names only models that the folder lacks. A new one gets `default`."""
        self.path, self.stated, folder = path, stated, loaded or Folder(path)
        if os.path.isdir(path) and not loaded:
            folder.load()
        records, named = list(folder.records.values()), stated.models
        self.abandoned: list[str] = []
        is_fresh = named and not any(r.has_result or r.model.name in named for r in records)
        if is_fresh and (len(named) > 1 or has_several_models(records)):
            self.abandoned, records = list(folder.records), []
        untagged = _names([record for record in records if not record.tag])
        held = list(dict.fromkeys([*untagged, *sorted(r.model.name for r in records if r.tag)]))
        self.several = len(named) > 1 or has_several_models(records)
        self._untagged = next(iter(untagged), None)
        self._check(held)
        names = named or (held if self.several else held[:1]) or [default]
        self.models = [
            ModelMemory(folder, own, [r for r in records if self._is_of(r, str(own.model))])
            for own in stated.for_each(names)
        ]
        self.merged = self._merged(MergeOrder.read(path).models if held else (), held)

    def renewed(self, folder: Folder) -> "FolderMemory":
        """Return what the folder remembers by now, since other jobs may have written to it."""
        now = FolderMemory(self.path, self.stated, self.names[0], folder)
        if sorted(now.names) != sorted(self.names):
            raise OtherModelError(
                f"another run has meanwhile given {self.path} the model {' and '.join(now.names)}, "
                f"and this one was to run {' and '.join(self.names)}. Nothing was sent"
            )
        now.models.sort(key=lambda model: self.names.index(model.name))
        return now

    def _is_of(self, record: Record, model: str) -> bool:
        return record.model.name == model or not self.several

    def _check(self, held: list[str]) -> None:
        named, models = self.stated.models, " and ".join(sorted(held))
        if self.several and held and named and set(held).isdisjoint(named):
            options = " ".join(f"--model {name}" for name in (held[0], *named))
            raise OtherModelError(
                f"the results in {self.path} are of {models}, not of {' or '.join(named)}. Nothing "
                f"was sent. To add a model, name one of the folder's too, as in {options}. "
                "--switch-model replaces a model only in a folder that was run with that one alone"
            )
        if self.stated.switch_model and not (named or self.several) and len(held) > 1:
            raise OtherModelError(
                f"the results in {self.path} are of {models}; say with --model which of them to "
                "switch to"
            )

    def _merged(self, recorded: tuple[str, ...], held: list[str]) -> tuple[str, ...]:
        named, merge = self.stated.models, self.stated.merge
        if merge and len(named) > 1:
            return named
        if merge and not recorded:
            raise ScanError(
                "--merge needs two or more models in order: name each with --model. Where they "
                "overlap, the later one wins",
                "parameter",
            )
        added = (name for name in named if name not in (*held, *recorded))
        return (*recorded, *added) if recorded and merge is not False else ()

    @property
    def names(self) -> list[str]:
        """The names of the run's models."""
        return [model.name for model in self.models]

    def record_of(self, job: Job, model: str) -> Record:
        """Return the record that a case had for a model before any work, or a blank one."""
        assert job.stem
        if own := next((record for record in job.records if self._is_of(record, model)), None):
            return own
        first = next((record for record in job.records if not record.tag), None)
        if not self.several or (model == self._untagged and not (first and first.has_result)):
            return first or Record.of(job.found, job.stem)
        return Record.of(job.found, job.stem, plain_name(model))


def _names(records: list[Record]) -> list[str]:
    """Return the models of the results, or else of the failures, the most used first."""
    results = [record for record in records if record.has_result] or records
    return [name for name, _ in Counter(record.model.name for record in results).most_common()]
