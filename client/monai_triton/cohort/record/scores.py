"""What the page and the review know of the last evaluation, without scoring anything."""

import json
from dataclasses import asdict, dataclass

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, Seen
from monai_triton.cohort.record.records import (
    FORMAT_VERSION,
    check_version,
    parse_json,
    stated_reference,
)
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN

_FILE = f"{HIDDEN}/evaluation.json"


@dataclass(frozen=True)
class Scores:
    """The dictionaries are by stem."""

    seen: dict[str, Seen]
    lowest_dice: dict[str, float]
    references: dict[str, str | None]
    by_pattern: bool  # or else the references are as the manifest stated them
    matches: dict[str, list[str]]  # by label, as `--match` gave them
    html: str  # its section of the page

    @classmethod
    def read(cls, folder: Folder) -> "Scores | None":
        """None if there is no evaluation, or the user has deleted its table."""
        try:
            stored = parse_json((folder.path / _FILE).read_bytes())
            check_version(stored, folder.path / _FILE)
            return cls(**stored["scores"]) if (folder.path / EVALUATION).exists() else None
        except (OSError, LookupError, TypeError):
            return None

    def publish(self, folder: Folder, table: bytes) -> None:
        """Together with evaluation.csv."""
        stored = {"format_version": FORMAT_VERSION, "scores": asdict(self)}
        folder.publish(EVALUATION, table, {_FILE: json.dumps(stored).encode()})

    def hold_for(self, stem: str, masks: MaskFiles) -> bool:
        """Whether the case was scored, and with the mask and the reference that it has now."""
        same = self.by_pattern or self.references.get(stem) == stated_reference(masks.record)
        return same and stem in self.seen and masks.are_as(self.seen[stem])

    def outdated(self, folder: Folder) -> list[str]:
        """The stems that have changed, come or gone since."""
        stems = folder.all_records.keys()
        changed = [stem for stem in stems if not self.hold_for(stem, folder.masks(stem))]
        return sorted([*changed, *self.seen.keys() - stems])
