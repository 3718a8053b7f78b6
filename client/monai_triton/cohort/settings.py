"""The options of a run, and of each of its cases."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from monai_triton.cohort.record.records import ModelId
from monai_triton.core.card import VersionCard, select_labels, split_labels
from monai_triton.core.contract import Limits
from monai_triton.core.errors import OutputError
from monai_triton.core.report import Method
from monai_triton.finding.found import FoundScan
from monai_triton.formats.drawn.paths import reference_files
from monai_triton.formats.kinds import DICOM_SR
from monai_triton.formats.outputs.access import OPEN, PRIVATE, allowed_mode

if TYPE_CHECKING:
    from monai_triton.finding.pacs import Pacs


_ALL_LABELS = ("all",)


@dataclass(frozen=True)
class CohortSettings:
    """The user's options, and what is added once the folder, the model and the scans are known."""

    model: str | None = None
    version: int | None = None
    mode: str = "exact"
    keep_largest: bool | None = None
    labels: tuple[str, ...] | None = None  # None: all of the model's
    formats: tuple[str, ...] = ("nifti",)
    preview: bool = False
    probabilities: bool = False
    accept: tuple[str, ...] = ()
    switch_model: bool = False
    overwrite: bool = False
    identify: bool = False
    retry_failed: bool = False
    store_in: "Pacs | None" = None
    stated: frozenset[str] = frozenset()  # the fields that the user gave
    pinned: ModelId | None = None  # in a results folder, the only model whose answer is taken
    method: Method | None = None  # what that model says of itself
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    channels: tuple[str, ...] = ()
    inputs: frozenset[Path] = frozenset()  # the real paths of those that an output could land on
    access: int = OPEN  # the most that the results may allow, as a folder's mode

    @classmethod
    def of(cls, **options: Any) -> "CohortSettings":
        """From the user's options, of which None is one that was not given."""
        stated = {name: value for name, value in options.items() if value is not None}
        return cls(**stated, stated=frozenset(stated))

    def with_unstated(self, **options: Any) -> "CohortSettings":
        """With these, where the user has given none."""
        new = replace(self, **{k: value for k, value in options.items() if k not in self.stated})
        possible = new.mode == "exact" or "probabilities" in self.stated
        return new if possible else replace(new, probabilities=False)

    @property
    def to_store(self) -> list[str]:
        """What a record's `stored` must name: the archive for the SEG, and once more for an SR."""
        if not self.store_in:
            return []
        url = self.store_in.url
        return [url, f"{url}#{DICOM_SR}"] if DICOM_SR in self.formats else [url]

    def with_labels_of(self, card: VersionCard | None) -> "CohortSettings":
        """Refuses labels that the model lacks, and spells each choice of them in one way."""
        if self.labels is None:
            return self
        offered, labels = card["labels"] if card else [], tuple(split_labels(self.labels, card))
        if labels == _ALL_LABELS and not any(label["name"] in labels for label in offered):
            return replace(self, labels=None)
        if labels and not card:  # only the server knows the names
            return replace(self, labels=tuple(sorted(set(labels))))
        if (chosen := select_labels(offered, labels)) == offered:
            return replace(self, labels=None)
        names = [label["name"] for label in chosen]
        by_name = select_labels(offered, names) == chosen  # two labels may share a name
        return replace(self, labels=tuple(sorted(set(names if by_name else labels))))

    def completed(self, limits: Limits, scans: Sequence[FoundScan], out: Path) -> "CohortSettings":
        """With the model's limits, and the scans and references near `out`, and who may read it."""
        out = Path(os.path.realpath(out))
        references = (scan.case.reference for scan in scans if scan.case and scan.case.reference)
        given = [
            *(path for scan in scans for path in scan.paths),
            *(file for path in references for file in reference_files(path)),
        ]
        paths = (Path(os.path.realpath(path)) for path in given)
        near = frozenset(p for p in paths if p.parent == out.parent or out in p.parents[:2])
        files = (path for scan in scans for path in scan.paths or [Path(scan.name)])
        in_pacs = any("://" in scan.name for scan in scans)
        access = PRIVATE if in_pacs else allowed_mode(files, out)
        return replace(self, limits=limits, inputs=near, access=access)

    def refuse_input(self, path: Path) -> None:
        """Raise if writing there would destroy any of the run's scans."""
        if Path(os.path.realpath(path)) in self.inputs:
            raise OutputError(f"{path} is an input, and is not overwritten")
