"""How well A's and B's masks of one scan agree, which gives that case's rows of agreement.csv."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from monai_triton.cohort.comparing.sides import ComparedFolder, LabelPair, ModelPair
from monai_triton.cohort.evaluation.pairs import PairScore
from monai_triton.cohort.evaluation.scoring import Score, checked_for_edit, measured, status_of
from monai_triton.cohort.record.records import Record
from monai_triton.cohort.stored import StoredCase
from monai_triton.cohort.structures import Structures
from monai_triton.core.errors import MonaiTritonError, ScanError
from monai_triton.core.geometry import same_grid, turned_like
from monai_triton.core.scan import Scan
from monai_triton.finding.names import hide
from monai_triton.formats.drawn.regions import DrawnRegion, regions_by_value, union

_CURES = {"no_model_mask": "; --corrected compares its correction"}


class ComparedCase(NamedTuple):
    """One scan's two records, and the agreement of each pair of labels."""

    a: Record
    b: Record
    names: tuple[str, str]  # what the case is called in A, and in B
    rows: list[PairScore]
    edited: tuple[bool, bool]  # whether A's and B's mask has a correction, whichever was compared


@dataclass(frozen=True)
class _Mask:
    """One side's regions on the grid that both share, or the error that it met."""

    record: Record
    edited: bool = False
    grid: Scan | None = None
    channels: Sequence[Mapping[int, DrawnRegion]] = ()
    error: MonaiTritonError | None = None

    @classmethod
    def read(cls, case: StoredCase, corrected: bool, grid: Scan | None) -> "_Mask":
        """Read the mask in the voxel order of `grid`, if the other side has given one."""
        edited = case.record.is_edited
        try:
            edited = checked_for_edit(case, corrected)
            voxels, own = case.exact_mask(corrected=corrected), case.grid
            grid, channels = grid or own, []
            assert own.affine is not None and grid.affine is not None
            for channel in voxels:
                turned, affine = turned_like(channel, own.affine, grid.affine)
                if turned.shape != grid.shape or not same_grid(grid.affine, affine, grid.shape):
                    raise ScanError("its mask does not lie on the other's grid", "other_grid")
                channels.append(regions_by_value(turned))
        except MonaiTritonError as error:
            return cls(case.record, edited, error=error)
        return cls(case.record, edited, grid, channels)

    def regions(
        self, labels: Sequence[tuple[str, ...]]
    ) -> dict[tuple[str, ...], DrawnRegion | None]:
        """Return the voxels of each group of labels that was segmented. A failure has none."""
        if self.error:
            return dict.fromkeys(labels)
        structures = Structures(self.record, {})
        segmented = set(structures.names)
        return {
            names: union([structures.in_mask(name, self.channels) for name in names])
            for names in labels
            if segmented.issuperset(names)
        }

    def without_volume(self, row: PairScore, letter: str) -> PairScore:
        """Return the row of a label that this side lacks. If it was not looked for, that is no 0 ml."""
        if not (self.error or self.record.lacks_organ):
            return row
        status = f"{'no_mask' if self.error else 'organ_not_found'}_{letter}"
        row = replace(row, volume_a_ml=None) if letter == "a" else replace(row, volume_b_ml=None)
        status = row.status if row.dice is None else status
        return replace(row, volume_difference_ml=None, status=status)


def compare_case(
    models: ModelPair, records: tuple[Record, Record], tolerance_mm: float, corrected: bool
) -> ComparedCase:
    """Return a case's rows. As in an evaluation, a side without a mask has missed what the other has."""
    sides, labels = (models.a.side, models.b.side), models.labels
    a, b = map(ComparedFolder.case, sides, records)
    names = sides[0].name_of(a.record), sides[1].name_of(b.record)
    first = _Mask.read(a, corrected, None)
    second = _Mask.read(b, corrected, first.grid)
    errors = {letter: m.error for letter, m in zip("AB", (first, second), strict=True) if m.error}
    causes = "; ".join(
        f"in {s}, {error}{_CURES.get(error.code, '')}" for s, error in errors.items()
    )
    problem = hide(causes, a.record.aliases | b.record.aliases) or None
    unusable = [status_of(error) for error in errors.values() if error.code != "no_mask"]
    grid, is_picture = first.grid or second.grid, a.record.is_picture or b.record.is_picture
    in_a, in_b = first.regions([p.a for p in labels]), second.regions([p.b for p in labels])

    def row(pair: LabelPair) -> PairScore:
        blank = Score(names[0], pair.names[0], tolerance_mm=tolerance_mm)
        if unusable or not grid:
            return PairScore.of(replace(blank, status=unusable[0] if unusable else "no_mask"))
        if pair.a not in in_a or pair.b not in in_b:
            return PairScore.of(replace(blank, status="not_segmented"))
        new = PairScore.of(measured(blank, (in_b[pair.b], in_a[pair.a]), None, grid, is_picture))
        new = new if in_a[pair.a] else first.without_volume(new, "a")
        return new if in_b[pair.b] else second.without_volume(new, "b")

    rows = [replace(row(pair), problem=problem) for pair in labels]
    return ComparedCase(a.record, b.record, names, rows, (first.edited, second.edited))
