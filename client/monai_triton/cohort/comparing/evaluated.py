"""One folder's last evaluation, read back from its table, and whether its scores still count."""

import csv
import io
import sys
from collections import Counter, defaultdict
from functools import cache
from typing import NamedTuple

from monai_triton.cohort.comparing.sides import ComparedFolder
from monai_triton.cohort.evaluation.files import table_file
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.record.scores import StoredScores
from monai_triton.cohort.record.storage import read_bytes
from monai_triton.cohort.structures import IGNORE, Structures
from monai_triton.core.digests import sha256
from monai_triton.core.errors import ScanError
from monai_triton.core.summary import some
from monai_triton.formats.drawn.matching import name_key
from monai_triton.formats.outputs.ours import EVALUATION

SCORES = ("dice", "hd95_mm", "surface_dice", "volume_error_ml")
DICE, SURFACE_DICE = SCORES.index("dice"), SCORES.index("surface_dice")

Values = tuple[float | None, ...]  # one for each of `SCORES`


class StoredRow(NamedTuple):
    """What a comparison needs of a row of evaluation.csv."""

    values: Values
    status: str
    reference_ml: float | None
    partly_annotated: bool


class Evaluated:
    """A folder's scores. Raises a `ScanError` if none of them may be compared."""

    def __init__(self, side: ComparedFolder, stored: StoredScores, corrected: bool) -> None:
        self.side, self.stored, self.tolerance_mm = side, stored, 0.0
        content = read_bytes(table := side.path / EVALUATION) or b""
        if sha256(content) != side.folder.shared.written.get(EVALUATION):
            raise ScanError(f"{table} has changed since it was written; run evaluate again")
        # By case, model and rater, and then by label. All are spelt as the table has them.
        self._rows: dict[tuple[str, str, str], dict[str, StoredRow]] = defaultdict(dict)
        edited = []
        for row in csv.DictReader(io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")):
            *values, reference_ml = (
                float(row[c]) if row[c] else None for c in (*SCORES, "reference_ml")
            )
            partly, status = row.get("partly_annotated") == "True", sys.intern(row["status"])
            own = self._rows[row["case"], row.get("model", ""), row.get("rater", "")]
            own[sys.intern(row["label"])] = StoredRow(tuple(values), status, reference_ml, partly)
            edited += [row["case"]] * (row["edited"] == "True")
            self.tolerance_mm = float(row["tolerance_mm"])
        # Leaving out only these cases would leave out the model's worst.
        if edited and stored.corrected != corrected:
            whose = "the corrected" if stored.corrected else "the model's own"
            raise ScanError(
                f"{table} is of {whose} masks of {some(list(dict.fromkeys(edited)))}; give "
                "--corrected to both evaluate and compare, or to neither"
            )
        self.raters = sorted({rater for own in stored.raters.values() for rater in own}) or [""]
        self._namesakes = Counter((r.case_name, r.tag) for r in side.folder.records.values())

    def holds_for(self, record: Record) -> bool:
        """Return whether the case was scored with the mask and the references that it has now."""
        return self.stored.hold_for(self.side.path, self.side.folder.masks(record.name))

    def digest(self, record: Record, rater: str) -> str | None:
        """Return the digest of the reference that a case was scored against."""
        reference = self.stored.against(record.name).get(rater)
        return reference.digest if reference else None

    def row(self, record: Record, rater: str, label: str) -> StoredRow | None:
        """Return a case's row for a label, if the table has one that is surely that case's."""
        if self._namesakes[record.case_name, record.tag] > 1:
            return None
        case, rater = _spelt("case", record.case_name), _spelt("rater", rater)
        for model in (_spelt("model", record.model.name), *[""] * (not record.tag)):
            if rows := self._rows.get((case, model, rater)):
                return rows.get(_spelt("label", label))
        return None

    def readings(self, structures: Structures, label: str) -> set[frozenset[object]]:
        """Return each set of names or values by which a label may have been found in a reference."""
        if typed := structures.typed_for(label):
            return {frozenset(map(name_key, typed))}
        own = [entry["value"] for entry in structures.labels if entry["name"] == label]
        values = structures.regions.get(label, own)
        return {frozenset([name_key(label)]), frozenset(name_key(str(v)) for v in values)}

    @property
    def ignored(self) -> set[str]:
        """What `--match` gave as not annotated."""
        matches = self.stored.matches.items()
        return {text for key, texts in matches if key.casefold() == IGNORE for text in texts}


@cache
def _spelt(column: str, text: str) -> str:
    """Return a text as it is read back from the table, which keeps cells from being formulas."""
    table = table_file([column, "end"], [{column: text, "end": None}]).decode()
    return list(csv.reader(io.StringIO(table, newline="")))[1][0]
