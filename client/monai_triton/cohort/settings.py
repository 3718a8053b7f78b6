"""What all the scans of one run share."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from monai_triton.core.card import VersionCard, select_labels, split_labels
from monai_triton.core.contract import Limits
from monai_triton.core.errors import OutputError
from monai_triton.core.model_info import ModelInfo
from monai_triton.finding.found import Found
from monai_triton.formats.kinds import DICOM_SR
from monai_triton.rpc.options import Options

if TYPE_CHECKING:
    from monai_triton.finding.pacs import Pacs


@dataclass(frozen=True)
class Settings:
    """The user's options, and what `completed` adds once the model and the scans are known."""

    mode: str
    keep_largest: bool | None
    formats: tuple[str, ...]
    preview: bool
    overwrite: bool
    version: int | None = None
    identify: bool = False
    retry_failed: bool = False
    store_in: "Pacs | None" = None
    labels: tuple[str, ...] | None = None  # None: all of the model's
    probabilities: bool = False
    accept: tuple[str, ...] = ()
    limits: Limits = Limits()  # noqa: RUF009 (it is frozen)
    inputs: frozenset[Path] = frozenset()  # the real paths of those that an output could land on

    @property
    def to_store(self) -> list[str]:
        """What a record's `stored` must name: the archive for the SEG, and once more for an SR."""
        if not self.store_in:
            return []
        url = self.store_in.url
        return [url, f"{url}#{DICOM_SR}"] if DICOM_SR in self.formats else [url]

    def checked(self, model: ModelInfo, card: VersionCard | None) -> "Settings":
        """Refuses what the model cannot give, and spells each choice of labels in one way."""
        offered = card["labels"] if card else []
        labels = None if self.labels is None else tuple(split_labels(self.labels, card))
        options = Options(self.mode, labels=labels, probabilities=self.probabilities)
        chosen = options.check(model, card)
        if labels is None or (card and chosen == offered):
            return replace(self, labels=None)
        names = [label["name"] for label in chosen]
        by_name = card and select_labels(offered, names) == chosen  # two labels may share a name
        return replace(self, labels=tuple(sorted(set(names if by_name else labels))))

    def completed(self, limits: Limits, scans: Sequence[Found], out: Path) -> "Settings":
        """With the model's limits, and the scans and references that lie near `out`."""
        out = Path(os.path.realpath(out))
        references = (scan.case.reference for scan in scans if scan.case and scan.case.reference)
        given = [*(path for scan in scans for path in scan.paths), *map(Path, references)]
        paths = (Path(os.path.realpath(path)) for path in given)
        near = frozenset(p for p in paths if p.parent == out.parent or out in p.parents[:2])
        return replace(self, limits=limits, inputs=near)

    def refuse_input(self, path: Path) -> None:
        """Raise if writing there would destroy any of the run's scans."""
        if Path(os.path.realpath(path)) in self.inputs:
            raise OutputError(f"{path} is an input, and is not overwritten")
