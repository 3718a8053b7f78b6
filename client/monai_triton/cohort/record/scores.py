"""What the page and the review know of the last evaluation, without scoring anything."""

import contextlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path

from monai_triton.cohort.record.folder import Folder
from monai_triton.cohort.record.masks import MaskFiles, MaskIdentity, current_digest
from monai_triton.cohort.record.records import Record, in_cohort
from monai_triton.cohort.record.storage import check_version, parse_json, sha256
from monai_triton.core.errors import MonaiTritonError
from monai_triton.formats.drawn.paths import named_files, reference_files
from monai_triton.formats.files import File, reading
from monai_triton.formats.kinds import VOLUME_FORMATS
from monai_triton.formats.outputs.ours import EVALUATION, HIDDEN
from monai_triton.formats.volumes import codec

FORMAT_VERSION = 1
_FILE = f"{HIDDEN}/evaluation.json"
_HEADERS = (".hdr", ".mhd", ".nhdr")


@dataclass(frozen=True)
class StoredScores:
    """The dictionaries are by stem."""

    folder: Path
    seen: dict[str, MaskIdentity]
    lowest_dice: dict[str, float]
    references: dict[str, str | None]
    by_pattern: bool  # or else the references are as the manifest stated them
    matches: dict[str, list[str]]  # by label, as `--match` gave them
    html: str  # its section of the page
    digests: dict[str, str | None] = field(default_factory=dict)  # as `reference_digest` gave them
    corrected: bool = False
    any_scan: bool = False  # whether `other_scan` was accepted

    @classmethod
    def read(cls, folder: Folder) -> "StoredScores | None":
        """None if there is no evaluation, or the user has deleted its table."""
        try:
            stored = parse_json((folder.path / _FILE).read_bytes())
            check_version(stored, folder.path / _FILE, FORMAT_VERSION)
            return (
                cls(folder.path, **stored["scores"])
                if (folder.path / EVALUATION).exists()
                else None
            )
        except (OSError, LookupError, TypeError):
            return None

    def publish(self, folder: Folder, table: bytes) -> None:
        """Together with evaluation.csv. The last one is kept if it answered another question."""
        earlier = StoredScores.read(folder)
        if difference := earlier and earlier._difference(self):
            folder.changes.copy_aside(EVALUATION)
            folder.notices.append(
                f"the last evaluation was {difference}; its table is kept as "
                f"{folder.changes.aside / EVALUATION}"
            )
        scores = {name: value for name, value in asdict(self).items() if name != "folder"}
        stored = {"format_version": FORMAT_VERSION, "scores": scores}
        folder.shared.publish(EVALUATION, table, {_FILE: json.dumps(stored).encode()})

    def _difference(self, new: "StoredScores") -> str | None:
        if self.corrected != new.corrected:
            return "of the corrected masks" if self.corrected else "of the model's own masks"
        if any(stem not in self.digests for stem in self.lowest_dice):
            return "by an earlier release"
        if any(new.digests.get(s) != self.digests[s] for s in self.lowest_dice if s in new.seen):
            return "against other references"
        if not {self.digests[stem] for stem in self.lowest_dice} <= {*new.digests.values()}:
            return "of other cases"  # a case that was only renamed has its reference still
        return "with another --match" if self.lowest_dice and self.matches != new.matches else None

    def hold_for(self, stem: str, masks: MaskFiles) -> bool:
        """Whether the case was scored, and with the mask and the reference that it has now."""
        return (
            stem in self.seen
            and masks.match(self.seen[stem])
            and self._has_same_reference(stem, masks.record)
        )

    def _has_same_reference(self, stem: str, record: Record) -> bool:
        """One that is out of reach, as when the folder was passed on, has not changed."""
        then = self.references.get(stem)
        now = then if self.by_pattern else record.stated_reference
        path = record.relocated(self.folder, now, reference_files) if now else ""
        if stem in self.digests and (digest := reference_digest(path)):
            return digest == self.digests[stem]
        try:  # 0.2.0 kept no digests
            scored_at = os.path.getmtime(self.folder / _FILE)
            return now == then and all(
                os.path.getmtime(f) <= scored_at for f in reference_files(path)
            )
        except OSError:
            return False

    def outdated(self, folder: Folder) -> list[str]:
        """The stems that have changed, come or gone since."""
        stems = in_cohort(folder.all_records).keys()
        changed = [stem for stem in stems if not self.hold_for(stem, folder.masks(stem))]
        return sorted([*changed, *self.seen.keys() - stems])


def reference_digest(path: str) -> str | None:
    """Of all its files, with their names where there are several. None if it has none."""
    files = named_files(path)
    digests = sorted((name * (len(files) > 1), _digest(f)) for f, name in files.items())
    return sha256(repr(digests).encode()) if files else None


def _digest(path: Path) -> str:
    """With the files that hold its voxels, since two raters' headers may be the same."""
    files = [file := File(path)]
    with contextlib.suppress(MonaiTritonError), reading(file):
        if path.suffix.lower() in _HEADERS and (kind := file.kind()) in VOLUME_FORMATS:
            files += codec(str(kind)).data_files(file)
    return "".join(str(current_digest(str(own.path))) for own in files)
