"""Which volumes of a study a draft marks: those that `--series` leaves, or the likeliest of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from monai_triton.core.errors import ScanError
from monai_triton.finding.selection import Rules, Series, Study

_AS_LONG = 0.8  # a volume this long, beside the longest, counts as covering the same


@dataclass(frozen=True)
class Marks:
    """The marked volumes of a study, and what its reader should look into."""

    series: Sequence[Series] = ()
    doubt: str = ""


def marks_of(
    study: Study, broken: Study, rules: Rules, of_patient: Sequence[Study] | None
) -> Marks:
    """Return what to mark among the sound volumes."""
    try:
        left = replace(rules, several=True).choose(study, of_patient)
    except ScanError as error:
        return Marks(doubt=str(error).partition(" (")[0])
    sound = [series for series in left if series not in broken]
    if not sound:
        return Marks(doubt="no series that could be meant is sound" * bool(left))
    if rules.several or rules.uids:
        return Marks(sound)
    best, *equal = _likeliest(sound)
    if best not in _likeliest(left):
        return Marks([best], "a likelier series is broken")
    return Marks([best], f"{len(equal)} other(s) are as likely" * bool(equal))


def _likeliest(study: Study) -> Study:
    """Prefer an original CT or MR, then an axial one, then a long one, and then the most slices."""

    def kind(series: Series) -> tuple[bool, ...]:
        return series.slices > 1, series.modality in ("CT", "MR"), not series.derived

    best_kind = max(map(kind, study))
    alike = [series for series in study if kind(series) == best_kind]
    # A length runs along each volume's own axis, so only those of one plane are compared.
    alike = [series for series in alike if series.plane == "axial"] or alike
    longest_mm = max(series.length_mm for series in alike)
    long = [series for series in alike if series.length_mm >= _AS_LONG * longest_mm]
    most = max(series.slices for series in long)
    return [series for series in long if series.slices == most]
